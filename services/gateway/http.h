/* An HTTP server over libevent's, which adds what that leaves out: noticing a client that leaves
 * while it waits, timeouts that spare a quiet stream, a timer that keeps one alive, a bound on what
 * a slow reader costs, and CORS. */
#pragma once

#include <event2/event.h>

#include "text.h"

enum { MAX_BODY_BYTES = 32 << 20 };

typedef struct HttpServer HttpServer;

/* One request and its response. It is freed when the response ends or the client leaves. */
typedef struct Exchange Exchange;

/* Must end the response, or call exchange_defer(). */
typedef void HttpHandler(void *context, Exchange *exchange);

typedef struct {
    const char *host;
    int port;
    const char *origins; /* as --cors-origins; may be NULL */
    HttpHandler *handler;
    void *context;
    /* The refusal of a request that is too large to be read. */
    void (*write_too_large)(const char *path, Buffer *json);
} HttpConfig;

HttpServer *http_listen(struct event_base *events, const HttpConfig *config, Error *error);
void http_close(HttpServer *server);

/* Whether only this machine can connect. */
bool http_is_private(const HttpServer *server);

/* Either may be NULL. */
bool http_allows_origin(const char *origins, const char *origin);

/* The request. */
const char *exchange_method(const Exchange *exchange); /* GET (for HEAD too), POST, or "" */
const char *exchange_path(const Exchange *exchange);
const char *exchange_header(const Exchange *exchange, const char *name); /* or NULL */
size_t exchange_body_length(const Exchange *exchange);
Span exchange_body(const Exchange *exchange);

typedef void ExchangeHook(void *context);

/* The response will come later. If the client leaves first, `on_leave` is called instead. */
void exchange_defer(Exchange *exchange, ExchangeHook *on_leave, void *context);

void exchange_add_header(Exchange *exchange, const char *name, const char *value);

/* The whole response. */
void exchange_send(Exchange *exchange, int status, const char *content_type, Span body);
void exchange_send_json(Exchange *exchange, int status, Span json);

/* A deferred response of server-sent events. After each second without any, `on_silence` must send
 * some. */
void exchange_begin_events(Exchange *exchange, ExchangeHook *on_silence);
/* A client that falls too far behind is cut off, and `on_leave` follows in a later turn. */
void exchange_send_events(Exchange *exchange, Span events);
void exchange_end_events(Exchange *exchange);
