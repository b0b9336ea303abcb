/* An HTTP server: libmicrohttpd on our event loop, with what that leaves out. It notices a client
 * that leaves while it waits, lets one that is still uploading read its refusal, and bounds the
 * memory of all connections together. Whoever is slowest makes room for the others. Each request
 * gets an id, and a line in the log when it ends. */
#pragma once

#include <event2/event.h>

#include "request_id.h"

/* An agent sends every screenshot of a conversation again with each turn. */
enum { MAX_BODY_BYTES = 32 << 20, MAX_BODY_BYTES_WITH_IMAGES = 100 << 20 };

typedef struct HttpServer HttpServer;
typedef struct Connection Connection;

/* It counts against the server's bound until it is freed, and may outlive its exchange. */
typedef struct {
    Buffer text; /* which any thread may read */
    HttpServer *server;
    size_t charged;
} Body;

void body_free(Body *body);

typedef enum {
    BODY_OK,
    BODY_TOO_LARGE, /* as it came */
    BODY_NO_ROOM,   /* dropped, for the sake of other bodies */
} BodyStatus;

typedef void ExchangeHook(void *context);

/* One request and its response. It may not be used once the response has ended or the client has
 * left. */
typedef struct {
    const char *method, *path; /* GET for HEAD too */
    BodyStatus body_status;
    size_t declared_bytes;  /* of the body, or 0 */
    size_t most_body_bytes; /* MAX_BODY_BYTES, unless on_head raises it */
    RequestId id;

    /* For its line in the access log. The path is not logged as it came, since it could be any
     * text. */
    char route[96];
    const char *fault; /* the name of one, or NULL */

    /* Private. */
    TraceParent parent;
    char sent_method[16];
    size_t received_bytes, response_bytes;
    Connection *connection;
    Body *body;      /* while it is kept and has not been taken */
    bool is_handled; /* it has gone to on_request */

    ExchangeHook *on_leave, *on_silence; /* while it is deferred */
    void *context;
    struct event *hang_up, *keep_alive;

    Buffer headers; /* names and values in turn, each with its NUL */
    int status;     /* 0 until the response begins */
    Buffer whole;
    struct evbuffer *stream;
    size_t unsent; /* as charged */
} Exchange;

typedef void HttpHandler(void *context, Exchange *exchange);

typedef struct {
    const char *host;
    int port;
    /* Before any of the body is read. It may send the response, or call exchange_keep_body(). */
    HttpHandler *on_head;
    /* After the body, unless on_head has responded. Must respond, or call exchange_defer(). */
    HttpHandler *on_request;
    void *context;
} HttpConfig;

HttpServer *http_listen(struct event_base *events, const HttpConfig *config, Error *error);

/* Sends what can be sent at once. Every Body that was taken must have been freed. */
void http_close(HttpServer *server);

/* Where it listens, in numbers. */
const char *http_address(const HttpServer *server);

/* The request */

Span exchange_header(const Exchange *exchange, const char *name); /* `data` is NULL if absent */

/* Of the query string, decoded. NULL if absent; else the caller frees it. */
char *exchange_argument(const Exchange *exchange, const char *name);

/* Otherwise the body is read and dropped. */
void exchange_keep_body(Exchange *exchange);
Body *exchange_take_body(Exchange *exchange);

/* The response */

/* The response will come later. If the client leaves first, `on_leave` is called instead, in a
 * later turn of the loop. */
void exchange_defer(Exchange *exchange, ExchangeHook *on_leave, void *context);

void exchange_add_header(Exchange *exchange, const char *name, const char *value);

/* The whole response. It takes over `body`, and leaves it empty. `content_type` may be NULL. */
void exchange_send(Exchange *exchange, int status, const char *content_type, Buffer *body);
void exchange_send_json(Exchange *exchange, int status, Buffer *json);

/* A deferred response of server-sent events. After each second without any, `on_silence` must send
 * some. A client that falls too far behind is cut off, as if it had left. */
void exchange_begin_events(Exchange *exchange, ExchangeHook *on_silence);
void exchange_send_events(Exchange *exchange, Span events);
void exchange_end_events(Exchange *exchange);
