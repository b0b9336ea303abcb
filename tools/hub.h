/* One model on the Hugging Face hub, or on the mirror that HF_ENDPOINT names. */
#pragma once

#include "base/json.h"
#include "checkpoint/hub_cache.h"
#include "http.h"

typedef struct {
    const char *model; /* OWNER/NAME */
    char *endpoint, *token;
    Http *http;
    char commit[HUB_COMMIT_DIGITS + 1]; /* after hub_list() */
    json_object *files;                 /* after hub_list(): a file's name to its entry */
} Hub;

typedef struct {
    const char *name;
    const char *checksum; /* hex: SHA-256 of a large file, git's SHA-1 of a small one */
    uint64_t size;
} HubFile;

void hub_open(Hub *hub, const char *model);
void hub_close(Hub *hub);

/* Lists the top folder of that commit, or of the newest if it is NULL. */
bool hub_list(Hub *hub, const char *commit, Error *error);

bool hub_has_file(const Hub *hub, const char *name);
bool hub_has_suffix(const Hub *hub, const char *suffix);
bool hub_describe(const Hub *hub, const char *name, HubFile *file, Error *error);

/* Sends the file's bytes from `offset` on to the sink, or all of them with status 200. *retry says
 * whether a failure may pass. */
bool hub_read(Hub *hub, const char *name, uint64_t offset, HttpSink *sink, void *context,
              bool *retry, Error *error);
