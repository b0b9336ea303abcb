/* One model on the Hugging Face hub, or on the mirror that HF_ENDPOINT names. */
#pragma once

#include "../client/http.h"
#include "base/json.h"
#include "checkpoint/hub_cache.h"

typedef struct {
    const char *model;    /* OWNER/NAME */
    const char *folder;   /* the model's, in the cache */
    const char *revision; /* as hub_list() was given it */
    char *endpoint, *token;
    Http *http;
    bool is_hasty;                      /* makes no second try, as what is cached will do */
    bool previews;                      /* of the weights, only the headers are fetched */
    bool may_pass;                      /* the last request's failure */
    char commit[HUB_COMMIT_DIGITS + 1]; /* after hub_list() */
    json_object *files; /* after hub_list(): a file's or a folder's name to its entry */
} Hub;

typedef struct {
    const char *name;
    const char *checksum; /* hex: SHA-256 of a large file, git's SHA-1 of a small one */
    uint64_t size;
} HubFile;

/* Whether the user has forbidden the network. */
bool hub_is_offline(void);

/* Fails for a token file that is not text. Close the hub either way. */
bool hub_open(Hub *hub, const HubName *name, Error *error);
void hub_close(Hub *hub);

/* Finds the commit of a branch, a tag or a commit, and lists its top folder. */
bool hub_list(Hub *hub, const char *revision, Error *error);

/* Lists the other folders too. */
bool hub_list_all(Hub *hub, Error *error);

/* Does that, and appends the paths of the GGUF files, if they are plain. */
bool hub_list_gguf(Hub *hub, Buffer *names, Error *error);

bool hub_has_file(const Hub *hub, const char *name);
bool hub_has_folder(const Hub *hub, const char *name);
bool hub_describe(const Hub *hub, const char *name, HubFile *file, Error *error);

/* Extends `start`, which holds the file's first bytes, to `length` of them. They are not verified.
 */
bool hub_read_start(Hub *hub, const HubFile *file, uint64_t length, Buffer *start, Error *error);

/* The cache's blobs */

bool blob_is_cached(const Hub *hub, const HubFile *file);

/* The bytes that blob_fetch() would still have to write in the model's cache folder. */
uint64_t blob_bytes_missing(const Hub *hub, const HubFile *file);

/* Makes sure of FOLDER/blobs/CHECKSUM. `label` heads the progress bar. */
bool blob_fetch(Hub *hub, const HubFile *file, const char *label, Error *error);
