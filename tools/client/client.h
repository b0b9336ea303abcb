/* A client of any OpenAI-compatible server. */
#pragma once

#include "../cli/server_name.h"
#include "base/json.h"
#include "http.h"

/* A streamed chat completion, put together from its server-sent events */

enum { MAX_TOOL_CALLS = 256 };

typedef enum { PART_REASONING, PART_CONTENT, PART_CALL_NAME, PART_CALL_ARGUMENTS } TextKind;

/* Hears each piece of text as it arrives. */
typedef void ReplyListener(void *context, TextKind part, const char *text, size_t length);

typedef struct {
    Buffer id, name, arguments;
} ToolCall;

/* Starts zeroed, but for the listener. */
typedef struct {
    ReplyListener *listener; /* optional */
    void *context;

    Buffer reasoning, content, finish_reason;
    ToolCall calls[MAX_TOOL_CALLS];
    int call_count;
    json_object *usage, *timings; /* the last that the server sent, or NULL */
    bool begun;                   /* some reasoning, content or tool call has arrived */
    bool done;                    /* [DONE] has arrived */

    Buffer line, event; /* private: the unfinished ones */
} Reply;

/* Takes the next bytes of the stream, cut anywhere. Fails on a bad event or an error event. */
bool reply_feed(Reply *reply, const char *data, size_t bytes, Error *error);

/* At the end of the stream. Fails if it stopped short. */
bool reply_finish(Reply *reply, Error *error);

/* The reply as an assistant message. The caller releases it. */
json_object *reply_message(const Reply *reply);

void reply_free(Reply *reply);

/* Requests */

typedef struct {
    const char *url, *run_dir, *api_key, *model; /* NULL for the default */
    int timeout_seconds;                         /* for one reply; 0 for none */
    const volatile sig_atomic_t *cancel;
} ClientConfig;

/* Entries of a Flag table that fill a ClientConfig. */
/* clang-format off */
#define SERVER_FLAGS(config)                                                                       \
    SERVER_NAME_FLAGS(&(config).url, &(config).run_dir),                                           \
    {"--api-key", "KEY", "its key (default: COPPICE_API_KEY)", .text = &(config).api_key}
#define CLIENT_FLAGS(config)                                                                       \
    SERVER_FLAGS(config),                                                                          \
    {"--model", "NAME", "the name in requests (default: the server's)", .text = &(config).model}
/* clang-format on */

typedef struct {
    ClientConfig config;
    char *base_url; /* ends in /v1 */
    char *model;
    bool is_coppice;
    Http *http;
} Client;

/* From the sending of a request. */
typedef struct {
    double first_ms; /* to the first reasoning, content or tool call; NaN if there was none */
    double total_ms;
} Latency;

/* Fails if the server can't be reached, or refuses the key. Close the client either way. */
bool client_open(Client *client, const ClientConfig *config, Error *error);
void client_close(Client *client);

/* In place of client_open(), where no model is needed. It sends nothing. */
bool client_init(Client *client, const ClientConfig *config, Error *error);

/* A Coppice server's /status, which the caller releases, or NULL. */
json_object *client_get_status(Client *client, const char *model /* or NULL */, Error *error);

/* The body of a streamed request for a reply to `messages`. The caller adds to it and releases it.
 */
json_object *client_new_request(const Client *client, json_object *messages);

/* `session` is optional printable ASCII, by which a router can keep a conversation together. */
bool client_chat(Client *client, json_object *request, const char *session, Reply *reply,
                 Latency *latency, Error *error);

/* A message of plain text. The caller releases it. */
json_object *client_message(const char *role, const char *text, size_t length);
