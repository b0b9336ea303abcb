#include "http.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "oversize.h"

enum {
    MAX_UNSENT_BYTES = 8 << 20, /* of a stream: some 40,000 tokens */
    MAX_READ_AHEAD = 64 << 10,  /* of a client's next request, during a response */
};

/* For a client that sends nothing when it should, or takes nothing of its response. */
static const struct timeval idle_timeout = {.tv_sec = 120};
static const struct timeval keep_alive_period = {.tv_sec = 1};

struct HttpServer {
    struct event_base *events;
    struct evhttp *http;
    HttpConfig config;
    bool is_private;
};

struct Exchange {
    HttpServer *server;
    struct evhttp_request *request;
    ExchangeHook *on_leave, *on_silence;
    void *context;
    struct event *keep_alive;
    bool is_cut_off;
};

bool http_allows_origin(const char *origins, const char *origin) {
    while (origins && origin && *origins) {
        size_t length = strcspn(origins, ", ");
        size_t bare = length - (length && origins[length - 1] == '/');
        if ((length == 1 && *origins == '*') ||
            (bare && bare == strlen(origin) && strncasecmp(origins, origin, bare) == 0))
            return true;
        origins += length + (origins[length] != '\0');
    }
    return false;
}

static struct evhttp_request *conclude(Exchange *exchange);

/* Adds the headers of CORS. True if that is the whole answer: a preflight carries no key. */
static bool answer_for_browser(Exchange *exchange) {
    const char *origins = exchange->server->config.origins;
    const char *origin = exchange_header(exchange, "Origin");
    if (origins)
        exchange_add_header(exchange, "Vary", "Origin");
    if (!http_allows_origin(origins, origin))
        return false;
    exchange_add_header(exchange, "Access-Control-Allow-Origin", origin);
    exchange_add_header(exchange, "Access-Control-Expose-Headers", "Retry-After");
    if (evhttp_request_get_command(exchange->request) != EVHTTP_REQ_OPTIONS)
        return false;
    const char *asked = exchange_header(exchange, "Access-Control-Request-Headers");
    if (asked)
        exchange_add_header(exchange, "Access-Control-Allow-Headers", asked);
    exchange_add_header(exchange, "Access-Control-Allow-Methods", "GET, POST");
    exchange_add_header(exchange, "Access-Control-Max-Age", "600");
    evhttp_send_reply(conclude(exchange), HTTP_NOCONTENT, NULL, NULL);
    return true;
}

static void on_request(struct evhttp_request *request, void *argument) {
    HttpServer *server = argument;
    Exchange *exchange = xcalloc(1, sizeof *exchange);
    *exchange = (Exchange){.server = server, .request = request};
    if (!answer_for_browser(exchange))
        server->config.handler(server->config.context, exchange);
}

static void resume_accepting(evutil_socket_t fd, short what, void *listener) {
    (void)fd, (void)what;
    evconnlistener_enable(listener);
}

/* Out of descriptors, the listener would stay readable and spin the loop. */
static void on_accept_error(struct evconnlistener *listener, void *argument) {
    (void)argument;
    log_warning("can't accept a connection: %s", strerror(errno));
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting, listener,
                    &(struct timeval){.tv_sec = 1});
}

static struct evconnlistener *bind_port(struct event_base *events, const char *host, int port,
                                        Error *error) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *addresses;
    int status =
        getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (status != 0) {
        error_format(error, "can't listen on --host %s: %s", host, gai_strerror(status));
        return NULL;
    }
    /* A name such as localhost may have an address of a family that this machine lacks. */
    struct evconnlistener *listener = NULL;
    int cause = 0;
    for (struct addrinfo *address = addresses; address && !listener && cause != EADDRINUSE;
         address = address->ai_next) {
        listener = evconnlistener_new_bind(
            events, NULL, NULL, LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_CLOSE_ON_FREE,
            SOMAXCONN, address->ai_addr, (int)address->ai_addrlen);
        cause = errno;
    }
    freeaddrinfo(addresses);
    if (!listener && cause == EADDRINUSE)
        error_format(error, "port %d on %s is already in use; choose another with --port", port,
                     host);
    else if (!listener)
        error_format(error, "can't listen on port %d of %s: %s", port, host, strerror(cause));
    return listener;
}

static bool is_loopback(struct evconnlistener *listener) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } address = {.v6 = {0}};
    getsockname(evconnlistener_get_fd(listener), &address.any, &(socklen_t){sizeof address});
    return address.any.sa_family == AF_INET
               ? ntohl(address.v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET
               : IN6_IS_ADDR_LOOPBACK(&address.v6.sin6_addr);
}

HttpServer *http_listen(struct event_base *events, const HttpConfig *config, Error *error) {
    struct evconnlistener *listener = bind_port(events, config->host, config->port, error);
    if (!listener)
        return NULL;
    /* Accepted sockets inherit it. */
    setsockopt(evconnlistener_get_fd(listener), IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    evconnlistener_set_error_cb(listener, on_accept_error);

    HttpServer *server = xcalloc(1, sizeof *server);
    *server = (HttpServer){events, evhttp_new(events), *config, is_loopback(listener)};
    REQUIRE(server->http && evhttp_bind_listener(server->http, listener));
    evhttp_set_gencb(server->http, on_request, server);
    evhttp_set_bevcb(server->http, oversize_new_socket, &server->config);
    evhttp_set_allowed_methods(server->http, UINT16_MAX);
    evhttp_set_timeout_tv(server->http, &idle_timeout);
    evhttp_set_max_headers_size(server->http, MAX_HEAD_BYTES);
    /* libevent's own refusal is a web page, so it is only the backstop for chunked bodies. */
    evhttp_set_max_body_size(server->http, 2L * MAX_BODY_BYTES);
    evhttp_set_flags(server->http, EVHTTP_SERVER_LINGERING_CLOSE);
    return server;
}

void http_close(HttpServer *server) {
    evhttp_free(server->http);
    free(server);
}

bool http_is_private(const HttpServer *server) {
    return server->is_private;
}

const char *exchange_method(const Exchange *exchange) {
    enum evhttp_cmd_type method = evhttp_request_get_command(exchange->request);
    if (method == EVHTTP_REQ_GET || method == EVHTTP_REQ_HEAD)
        return "GET";
    return method == EVHTTP_REQ_POST ? "POST" : "";
}

const char *exchange_path(const Exchange *exchange) {
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(exchange->request);
    const char *path = uri ? evhttp_uri_get_path(uri) : NULL;
    return path ? path : "";
}

const char *exchange_header(const Exchange *exchange, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(exchange->request), name);
}

size_t exchange_body_length(const Exchange *exchange) {
    return evbuffer_get_length(evhttp_request_get_input_buffer(exchange->request));
}

Span exchange_body(const Exchange *exchange) {
    const void *bytes = evbuffer_pullup(evhttp_request_get_input_buffer(exchange->request), -1);
    return (Span){bytes ? bytes : "", exchange_body_length(exchange)};
}

static void free_exchange(Exchange *exchange) {
    if (exchange->keep_alive)
        event_free(exchange->keep_alive);
    free(exchange);
}

static void on_close(struct evhttp_connection *connection, void *argument) {
    (void)connection;
    Exchange *exchange = argument;
    exchange->on_leave(exchange->context);
    /* A request that libevent has detached is ours to free, and this is how. */
    if (!evhttp_request_get_connection(exchange->request))
        evhttp_send_reply_end(exchange->request);
    free_exchange(exchange);
}

void exchange_defer(Exchange *exchange, ExchangeHook *on_leave, void *context) {
    exchange->on_leave = on_leave;
    exchange->context = context;
    struct evbuffer *body = evhttp_request_get_input_buffer(exchange->request);
    evbuffer_drain(body, evbuffer_get_length(body));
    struct evhttp_connection *connection = evhttp_request_get_connection(exchange->request);
    evhttp_connection_set_closecb(connection, on_close, exchange);

    /* Only reading shows a disconnect. libevent's read callback must be off meanwhile: it ends the
     * process if a pipelined request arrives in this state. */
    struct bufferevent *socket = evhttp_connection_get_bufferevent(connection);
    bufferevent_data_cb on_write;
    bufferevent_event_cb on_event;
    void *argument;
    bufferevent_getcb(socket, NULL, &on_write, &on_event, &argument);
    bufferevent_setcb(socket, NULL, on_write, on_event, argument);
    bufferevent_setwatermark(socket, EV_READ, 0, MAX_READ_AHEAD);
    bufferevent_set_timeouts(socket, NULL, &idle_timeout);
    bufferevent_enable(socket, EV_READ);
}

/* Undoes exchange_defer(), since the connection may serve more requests. */
static struct evhttp_request *conclude(Exchange *exchange) {
    struct evhttp_request *request = exchange->request;
    struct evhttp_connection *connection = evhttp_request_get_connection(request);
    struct bufferevent *socket = evhttp_connection_get_bufferevent(connection);
    evhttp_connection_set_closecb(connection, NULL, NULL);
    bufferevent_setwatermark(socket, EV_READ, 0, 0);
    bufferevent_set_timeouts(socket, &idle_timeout, &idle_timeout);
    free_exchange(exchange);
    return request;
}

void exchange_add_header(Exchange *exchange, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(exchange->request), name, value);
}

void exchange_send(Exchange *exchange, int status, const char *content_type, Span body) {
    exchange_add_header(exchange, "Content-Type", content_type);
    exchange_add_header(exchange, "X-Content-Type-Options", "nosniff");
    struct evhttp_request *request = conclude(exchange);
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add(evhttp_request_get_output_buffer(request), body.data, body.length);
    const char *reason = status == 429 ? "Too Many Requests" : NULL; /* libevent knows the rest */
    evhttp_send_reply(request, status, reason, NULL);
}

void exchange_send_json(Exchange *exchange, int status, Span json) {
    exchange_send(exchange, status, "application/json", json);
}

static void on_keep_alive(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    Exchange *exchange = argument;
    exchange->on_silence(exchange->context);
}

void exchange_begin_events(Exchange *exchange, ExchangeHook *on_silence) {
    exchange->on_silence = on_silence;
    exchange_add_header(exchange, "Content-Type", "text/event-stream");
    exchange_add_header(exchange, "Cache-Control", "no-cache");
    exchange_add_header(exchange, "X-Accel-Buffering", "no"); /* for nginx */
    /* HTTP/1.0 can end a stream only by closing, and for 1.1 this header changes nothing. */
    const char *connection = exchange_header(exchange, "Connection");
    if (connection && strcasecmp(connection, "keep-alive") == 0)
        evhttp_remove_header(evhttp_request_get_input_headers(exchange->request), "Connection");
    evhttp_send_reply_start(exchange->request, HTTP_OK, NULL);
    exchange->keep_alive = evtimer_new(exchange->server->events, on_keep_alive, exchange);
    REQUIRE(exchange->keep_alive);
    evtimer_add(exchange->keep_alive, &keep_alive_period);
}

/* A slow reader holds up nobody: its reply waits in memory. */
void exchange_send_events(Exchange *exchange, Span events) {
    if (!events.length || exchange->is_cut_off)
        return;
    struct bufferevent *socket =
        evhttp_connection_get_bufferevent(evhttp_request_get_connection(exchange->request));
    if (evbuffer_get_length(bufferevent_get_output(socket)) > MAX_UNSENT_BYTES) {
        log_warning("cut off a client that left %d MiB of its stream unread",
                    MAX_UNSENT_BYTES >> 20);
        shutdown(bufferevent_getfd(socket), SHUT_RDWR);
        exchange->is_cut_off = true;
        return;
    }
    struct evbuffer *chunk = evbuffer_new();
    REQUIRE(chunk && evbuffer_add(chunk, events.data, events.length) == 0);
    evhttp_send_reply_chunk(exchange->request, chunk);
    evbuffer_free(chunk);
    evtimer_add(exchange->keep_alive, &keep_alive_period);
}

void exchange_end_events(Exchange *exchange) {
    evhttp_send_reply_end(conclude(exchange));
}
