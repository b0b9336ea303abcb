/* A client of any OpenAI-compatible server. */
#pragma once

#include "http.h"
#include "reply.h"

typedef struct {
    const char *url, *api_key, *model; /* NULL for the default */
    int timeout_seconds;               /* for one reply; 0 for none */
    const volatile sig_atomic_t *cancel;
} ClientConfig;

/* Entries of a Flag table that fill a ClientConfig. */
/* clang-format off */
#define SERVER_FLAGS(config)                                                                       \
    {"--url", "URL", "the server (default: http://127.0.0.1:8080)", .text = &(config).url},        \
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
void client_init(Client *client, const ClientConfig *config);

/* A Coppice server's /status, which the caller releases, or NULL. */
json_object *client_get_status(Client *client, Error *error);

/* The body of a streamed request for a reply to `messages`. The caller adds to it and releases it.
 */
json_object *client_new_request(const Client *client, json_object *messages);

/* `session` is optional printable ASCII, by which a router can keep a conversation together. */
bool client_chat(Client *client, json_object *request, const char *session, Reply *reply,
                 Latency *latency, Error *error);

/* A message of plain text. The caller releases it. */
json_object *client_message(const char *role, const char *text, size_t length);
