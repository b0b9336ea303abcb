#include "http.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/listener.h>
#include <fcntl.h>
#include <math.h>
#include <microhttpd.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "service/timer.h"

enum {
    MAX_CONNECTIONS = 1024,
    SPARE_DESCRIPTORS = 128, /* for the rest of the process */
    /* All that the library keeps for a connection: a head of 64 KiB, and what is read ahead. */
    CONNECTION_BYTES = 80 << 10,

    /* Of all bodies together. Large ones leave the rest to those that are still small. */
    BODY_BUDGET = 160 << 20,
    LARGE_BODY_BUDGET = 128 << 20,
    SMALL_BODY_BYTES = 1 << 20,
    BODY_OVERHEAD = 4 << 10, /* so that their number has a bound too */

    MAX_UNSENT_BYTES = 8 << 20, /* of a stream: some 40,000 tokens */
    UNSENT_BUDGET = 128 << 20,  /* of all responses together */
    KERNEL_UNSENT_BYTES = 128 << 10,
    STREAM_BLOCK_BYTES = 16 << 10,

    IDLE_SECONDS = 120, /* for a client that sends nothing when it should, or takes nothing */
    KEEP_ALIVE_MS = 1000,
    SWEEP_MS = 1000,
    CLOSING_RUNS = 256,
};

struct HttpServer {
    struct event_base *events;
    HttpConfig config;
    char address[NI_MAXHOST];
    struct evconnlistener *listener;
    struct MHD_Daemon *daemon;
    struct event *readable, *due, *sweep;

    LIST_HEAD(, Connection) connections;
    int connection_count, max_connections;
    size_t body_bytes, unsent_bytes;
    bool is_closing;
};

struct Connection {
    LIST_ENTRY(Connection) link;
    HttpServer *server;
    int fd;
    struct MHD_Connection *peer; /* until it lingers */
    struct event *lingering;
    Exchange *exchange;
    double since_ms; /* when it began to wait for its client: for a head, a body or a read */
    double began_ms; /* when the first line of its request came; 0 between requests */
    char client[INET6_ADDRSTRLEN + 16]; /* with any scope */
    bool is_suspended, is_dropped;
    bool is_cut_off; /* by us, to make room */
};

/* Running the library. It sends and closes only while it runs, and can't be run from its own
 * callbacks. */

/* True if it has more to do at once. */
static bool run(HttpServer *server) {
    MHD_run(server->daemon);
    MHD_UNSIGNED_LONG_LONG ms;
    if (MHD_get_timeout(server->daemon, &ms) != MHD_YES)
        return false;
    timer_start(server->due, (int64_t)ms);
    return ms == 0;
}

static void on_due(evutil_socket_t fd, short what, void *server) {
    (void)fd, (void)what;
    run(server);
}

/* Only from the library's callbacks. It then neither watches the socket nor times it out. */
static void suspend(Connection *connection) {
    MHD_suspend_connection(connection->peer);
    connection->is_suspended = true;
}

static void resume(Connection *connection) {
    if (!connection->is_suspended)
        return;
    connection->is_suspended = false;
    MHD_resume_connection(connection->peer);
    event_active(connection->server->readable, EV_READ, 0);
}

/* Bounds on memory */

static void charge_unsent(Exchange *exchange, size_t bytes) {
    exchange->connection->server->unsent_bytes += bytes - exchange->unsent;
    exchange->unsent = bytes;
}

static void drop_body(Exchange *exchange, BodyStatus why) {
    body_free(exchange->body);
    exchange->body = NULL;
    exchange->body_status = why;
}

/* The connection ends, and is freed, in a later run. */
static void drop(Connection *connection) {
    if (connection->is_dropped)
        return;
    connection->is_dropped = true;
    connection->server->connection_count--;
    if (connection->exchange)
        charge_unsent(connection->exchange, 0);
    shutdown(connection->fd, SHUT_RDWR);
    resume(connection);
}

static void cut_off(Connection *connection) {
    connection->is_cut_off = true;
    drop(connection);
}

static size_t uploaded_bytes(const Exchange *exchange) {
    return exchange->body && !exchange->is_handled ? exchange->body->charged : 0;
}

static size_t unsent_bytes(const Exchange *exchange) {
    return exchange->unsent;
}

/* By bytes times their age, so a stalled client goes before a brisk one, and a small request goes
 * last. NULL if none but `spared` holds any. */
static Exchange *costliest(const HttpServer *server, size_t (*bytes_of)(const Exchange *),
                           const Exchange *spared) {
    Exchange *worst = NULL;
    double now = clock_ms(), most = 0;
    Connection *connection;
    LIST_FOREACH(connection, &server->connections, link) {
        Exchange *exchange = connection->exchange;
        if (!exchange || exchange == spared)
            continue;
        double cost = (double)bytes_of(exchange) * (now - connection->since_ms + 1);
        if (cost > most)
            worst = exchange, most = cost;
    }
    return worst;
}

/* A body is charged for what has come, so a length that is only declared takes no room. */
static void receive(Exchange *exchange, const char *data, size_t bytes) {
    Body *body = exchange->body;
    HttpServer *server = body->server;
    if (body->text.length + bytes > exchange->most_body_bytes) {
        drop_body(exchange, BODY_TOO_LARGE);
        return;
    }
    buffer_add(&body->text, data, bytes);
    server->body_bytes += body->text.length + BODY_OVERHEAD - body->charged;
    body->charged = body->text.length + BODY_OVERHEAD;
    size_t budget = body->text.length > SMALL_BODY_BYTES ? LARGE_BODY_BUDGET : BODY_BUDGET;
    while (exchange->body && server->body_bytes > budget)
        drop_body(costliest(server, uploaded_bytes, NULL), BODY_NO_ROOM);
}

/* A slow reader holds up nobody: its response waits in memory. */
static void hold_unsent(Exchange *exchange, size_t bytes) {
    Connection *connection = exchange->connection;
    if (connection->is_dropped)
        return;
    if (!exchange->unsent)
        connection->since_ms = clock_ms();
    charge_unsent(exchange, bytes);
    /* One response may be larger than the budget, and a small one is no reason to end it. */
    HttpServer *server = connection->server;
    while (bytes > KERNEL_UNSENT_BYTES && server->unsent_bytes > UNSENT_BUDGET) {
        Exchange *slowest = costliest(server, unsent_bytes, exchange);
        if (!slowest)
            break;
        log_request(LOG_WARNING, &slowest->id,
                    "cut off the slowest of the clients that left %d MiB of responses unread",
                    UNSENT_BUDGET >> 20);
        cut_off(slowest->connection);
    }
}

/* Of the connections that wait for their clients, the one that has waited longest; but any that
 * has no request under way before those that have. NULL if all are being served. */
static Connection *most_idle(const HttpServer *server) {
    Connection *best = NULL, *connection;
    LIST_FOREACH(connection, &server->connections, link) {
        if (connection->is_dropped || (connection->exchange && connection->exchange->on_leave))
            continue;
        if (!best ||
            (!connection->exchange == !best->exchange ? connection->since_ms < best->since_ms
                                                      : !connection->exchange))
            best = connection;
    }
    return best;
}

/* Requests */

char *exchange_argument(const Exchange *exchange, const char *name) {
    const char *sent =
        MHD_lookup_connection_value(exchange->connection->peer, MHD_GET_ARGUMENT_KIND, name);
    char *text = sent ? xstrdup(sent) : NULL;
    if (text)
        MHD_http_unescape(text);
    return text;
}

Span exchange_header(const Exchange *exchange, const char *name) {
    const char *value =
        MHD_lookup_connection_value(exchange->connection->peer, MHD_HEADER_KIND, name);
    Span text = value ? span_of_text(value) : (Span){0};
    while (text.length && is_blank(text.data[text.length - 1]))
        text.length--;
    return text;
}

void exchange_keep_body(Exchange *exchange) {
    exchange->body = xmemdup(&(Body){.server = exchange->connection->server}, sizeof(Body));
}

Body *exchange_take_body(Exchange *exchange) {
    Body *body = exchange->body;
    exchange->body = NULL;
    return body;
}

void body_free(Body *body) {
    if (!body)
        return;
    body->server->body_bytes -= body->charged;
    buffer_free(&body->text);
    free(body);
}

/* Responses */

static void on_hang_up(evutil_socket_t fd, short what, void *connection) {
    (void)what;
    if (poll(&(struct pollfd){.fd = fd, .events = POLLRDHUP}, 1, 0) > 0)
        drop(connection);
}

void exchange_defer(Exchange *exchange, ExchangeHook *on_leave, void *context) {
    Connection *connection = exchange->connection;
    exchange->on_leave = on_leave;
    exchange->context = context;
    /* By edge, since a pipelined request stays unread. EV_CLOSED would miss a reset. */
    exchange->hang_up = event_new(connection->server->events, connection->fd,
                                  EV_READ | EV_ET | EV_PERSIST, on_hang_up, connection);
    REQUIRE(exchange->hang_up && event_add(exchange->hang_up, NULL) == 0);
}

static void end_deferral(Exchange *exchange) {
    if (exchange->hang_up)
        event_free(exchange->hang_up);
    if (exchange->keep_alive)
        event_free(exchange->keep_alive);
    exchange->hang_up = exchange->keep_alive = NULL;
    exchange->on_leave = NULL;
}

void exchange_add_header(Exchange *exchange, const char *name, const char *value) {
    buffer_add(&exchange->headers, name, strlen(name) + 1);
    buffer_add(&exchange->headers, value, strlen(value) + 1);
}

void exchange_send(Exchange *exchange, int status, const char *content_type, Buffer *body) {
    if (content_type)
        exchange_add_header(exchange, "Content-Type", content_type);
    exchange_add_header(exchange, "X-Content-Type-Options", "nosniff");
    exchange->status = status;
    exchange->whole = *body;
    exchange->response_bytes = body->length;
    *body = (Buffer){0};
    end_deferral(exchange);
    hold_unsent(exchange, exchange->whole.length);
    resume(exchange->connection);
}

void exchange_send_json(Exchange *exchange, int status, Buffer *json) {
    exchange_send(exchange, status, "application/json", json);
}

static void on_keep_alive(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    Exchange *exchange = argument;
    exchange->on_silence(exchange->context);
}

void exchange_begin_events(Exchange *exchange, ExchangeHook *on_silence) {
    exchange_add_header(exchange, "Content-Type", "text/event-stream");
    exchange_add_header(exchange, "Cache-Control", "no-cache");
    exchange_add_header(exchange, "X-Accel-Buffering", "no"); /* for nginx */
    exchange->status = MHD_HTTP_OK;
    exchange->stream = evbuffer_new();
    REQUIRE(exchange->stream);
    exchange->on_silence = on_silence;
    exchange->keep_alive =
        evtimer_new(exchange->connection->server->events, on_keep_alive, exchange);
    timer_start(exchange->keep_alive, KEEP_ALIVE_MS);
    resume(exchange->connection);
}

void exchange_send_events(Exchange *exchange, Span events) {
    if (!events.length || exchange->connection->is_dropped)
        return;
    if (exchange->unsent > MAX_UNSENT_BYTES) {
        log_request(LOG_WARNING, &exchange->id,
                    "cut off a client that left %d MiB of its stream unread",
                    MAX_UNSENT_BYTES >> 20);
        cut_off(exchange->connection);
        return;
    }
    REQUIRE(evbuffer_add(exchange->stream, events.data, events.length) == 0);
    exchange->response_bytes += events.length;
    hold_unsent(exchange, evbuffer_get_length(exchange->stream));
    timer_start(exchange->keep_alive, KEEP_ALIVE_MS);
    resume(exchange->connection);
}

void exchange_end_events(Exchange *exchange) {
    end_deferral(exchange);
    resume(exchange->connection);
}

/* The library's callbacks */

static Connection *connection_of(struct MHD_Connection *peer) {
    return MHD_get_connection_info(peer, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

static ssize_t read_stream(void *argument, uint64_t position, char *out, size_t room) {
    (void)position;
    Exchange *exchange = argument;
    if (exchange->connection->is_dropped)
        return MHD_CONTENT_READER_END_WITH_ERROR;
    int bytes = evbuffer_remove(exchange->stream, out, room);
    charge_unsent(exchange, evbuffer_get_length(exchange->stream));
    if (!bytes && !exchange->on_leave)
        return MHD_CONTENT_READER_END_OF_STREAM;
    if (!bytes)
        suspend(exchange->connection);
    return bytes;
}

static enum MHD_Result queue_response(Exchange *exchange) {
    struct MHD_Response *response =
        exchange->stream
            ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES, read_stream,
                                                exchange, NULL)
            : MHD_create_response_from_buffer(exchange->whole.length, exchange->whole.data,
                                              MHD_RESPMEM_PERSISTENT);
    REQUIRE(response);
    for (size_t at = 0; at < exchange->headers.length;) {
        const char *name = exchange->headers.data + at, *value = name + strlen(name) + 1;
        MHD_add_response_header(response, name, value); /* which refuses a line break */
        at += strlen(name) + strlen(value) + 2;
    }
    enum MHD_Result result =
        MHD_queue_response(exchange->connection->peer, (unsigned)exchange->status, response);
    MHD_destroy_response(response);
    return result;
}

/* A client that takes us for a proxy sends a whole URL. */
static const char *path_of(const char *target) {
    const char *authority = *target == '/' ? NULL : strstr(target, "://");
    return authority ? strchrnul(authority + strlen("://"), '/') : target;
}

static void identify(Exchange *exchange, const char *method) {
    exchange->parent = trace_parent_parse(exchange_header(exchange, "traceparent"));
    exchange->id = request_id_choose(exchange_header(exchange, "X-Request-Id"), &exchange->parent);
    exchange_add_header(exchange, "X-Request-Id", exchange->id.text);
    if (!method[strspn(method, "ABCDEFGHIJKLMNOPQRSTUVWXYZ")])
        snprintf(exchange->sent_method, sizeof exchange->sent_method, "%s", method);
}

/* Also makes the library tell of the request's end, even if it refuses the rest of the head. */
static void *on_first_line(void *server, const char *target, struct MHD_Connection *peer) {
    (void)server, (void)target;
    connection_of(peer)->began_ms = clock_ms();
    return NULL;
}

static enum MHD_Result begin_exchange(Connection *connection, const char *method,
                                      const char *target) {
    Exchange *exchange = connection->exchange = xmalloc(sizeof *exchange);
    *exchange = (Exchange){.method = strcmp(method, "HEAD") == 0 ? "GET" : method,
                           .path = path_of(target),
                           .connection = connection};
    connection->since_ms = clock_ms();
    identify(exchange, method);
    const char *declared = exchange_header(exchange, "Content-Length").data;
    exchange->declared_bytes = declared ? strtoull(declared, NULL, 10) : 0;
    exchange->most_body_bytes = MAX_BODY_BYTES;
    const HttpConfig *config = &connection->server->config;
    config->on_head(config->context, exchange);
    /* A response at this point skips the body, and so ends the connection. */
    bool has_body = exchange->declared_bytes || exchange_header(exchange, "Transfer-Encoding").data;
    return exchange->status && has_body ? queue_response(exchange) : MHD_YES;
}

/* Called for the head, for each piece of the body, and then until it has given a response. None
 * can be given in the middle of a body. */
static enum MHD_Result on_progress(void *argument, struct MHD_Connection *peer, const char *target,
                                   const char *method, const char *version, const char *piece,
                                   size_t *piece_bytes, void **state) {
    (void)version, (void)state;
    const HttpServer *server = argument;
    Connection *connection = connection_of(peer);
    Exchange *exchange = connection->exchange;
    if (connection->is_dropped || (server->is_closing && !(exchange && exchange->status)))
        return MHD_NO;
    if (!exchange)
        return begin_exchange(connection, method, target);
    if (*piece_bytes) {
        if (exchange->body)
            receive(exchange, piece, *piece_bytes);
        exchange->received_bytes += *piece_bytes;
        *piece_bytes = 0;
        return MHD_YES;
    }
    if (!exchange->status && !exchange->is_handled) {
        exchange->is_handled = true;
        server->config.on_request(server->config.context, exchange);
    }
    if (exchange->status)
        return queue_response(exchange);
    suspend(connection);
    return MHD_YES;
}

/* A request with no status gets nginx's for a client that has left. One whose head the library
 * refused, or that never came whole, has no exchange. */
static void log_access(const Connection *connection, enum MHD_RequestTerminationCode why) {
    const Exchange *exchange = connection->exchange ?: &(Exchange){0};
    const char *end = !connection->exchange                           ? "bad_head"
                      : why == MHD_REQUEST_TERMINATED_COMPLETED_OK    ? ""
                      : why == MHD_REQUEST_TERMINATED_TIMEOUT_REACHED ? "timed_out"
                      : connection->is_cut_off                        ? "cut_off"
                                                                      : "disconnected";
    log_fields(
        LOG_INFO,
        LOG_FIELDS({"method", .text = exchange->sent_method}, {"path", .text = exchange->route},
                   {"status", .number = connection->exchange ? exchange->status ?: 499 : NAN},
                   {"fault", .text = exchange->fault ?: ""}, {"end", .text = end},
                   {"duration_ms", .number = round(10 * (clock_ms() - connection->began_ms)) / 10},
                   {"request_bytes", .number = (double)exchange->received_bytes},
                   {"response_bytes", .number = (double)exchange->response_bytes},
                   {"client", .text = connection->client},
                   {"trace_id", .text = exchange->parent.trace_id},
                   {"request_id", .text = exchange->id.text}),
        "access");
}

static void end_exchange(Connection *connection, enum MHD_RequestTerminationCode why) {
    if (connection->began_ms)
        log_access(connection, why);
    connection->began_ms = 0;
    Exchange *exchange = connection->exchange;
    if (!exchange)
        return;
    if (exchange->on_leave)
        exchange->on_leave(exchange->context);
    end_deferral(exchange);
    charge_unsent(exchange, 0);
    body_free(exchange->body);
    buffer_free(&exchange->headers);
    buffer_free(&exchange->whole);
    if (exchange->stream)
        evbuffer_free(exchange->stream);
    free(exchange);
    connection->exchange = NULL;
    connection->since_ms = clock_ms();
}

static void on_completed(void *server, struct MHD_Connection *peer, void **state,
                         enum MHD_RequestTerminationCode why) {
    (void)server, (void)state;
    end_exchange(connection_of(peer), why);
}

/* Routes are matched as they were sent, which is how a proxy in front has judged them. */
static size_t keep_escapes(void *argument, struct MHD_Connection *peer, char *text) {
    (void)argument, (void)peer;
    return strlen(text);
}

/* Connections */

static void free_connection(Connection *connection) {
    if (connection->lingering) {
        event_free(connection->lingering);
        close(connection->fd);
    }
    connection->server->connection_count -= !connection->is_dropped;
    LIST_REMOVE(connection, link);
    free(connection);
}

static void on_lingering(evutil_socket_t fd, short what, void *connection) {
    char unread[64 << 10];
    ssize_t bytes = what & EV_READ ? read(fd, unread, sizeof unread) : 0;
    if (bytes == 0 || (bytes < 0 && errno != EAGAIN))
        free_connection(connection);
}

/* Closing on an upload would reset the connection, and the client would lose its response. So we
 * keep the socket, and drop what comes until the client closes it. */
static void linger(Connection *connection) {
    if (connection->is_dropped ||
        (connection->fd = fcntl(connection->fd, F_DUPFD_CLOEXEC, 0)) < 0) {
        free_connection(connection);
        return;
    }
    shutdown(connection->fd, SHUT_WR);
    connection->lingering = event_new(connection->server->events, connection->fd,
                                      EV_READ | EV_PERSIST, on_lingering, connection);
    timer_start(connection->lingering, IDLE_SECONDS * 1000L);
}

static void on_connection(void *argument, struct MHD_Connection *peer, void **context,
                          enum MHD_ConnectionNotificationCode code) {
    HttpServer *server = argument;
    if (code == MHD_CONNECTION_NOTIFY_CLOSED) {
        end_exchange(*context, MHD_REQUEST_TERMINATED_WITH_ERROR);
        linger(*context);
        return;
    }
    Connection *connection = *context = xmalloc(sizeof *connection);
    *connection = (Connection){
        .server = server,
        .fd = MHD_get_connection_info(peer, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
        .peer = peer,
        .since_ms = clock_ms()};
    getnameinfo(MHD_get_connection_info(peer, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr,
                sizeof(struct sockaddr_in6), connection->client, sizeof connection->client, NULL, 0,
                NI_NUMERICHOST);
    LIST_INSERT_HEAD(&server->connections, connection, link);
    server->connection_count++;
}

/* The library misses a close that arrives together with the last bytes of an unfinished request.
 * And it frees some closed connections only in a run after those that are older have gone. */
static void on_sweep(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    HttpServer *server = argument;
    Connection *connection;
    LIST_FOREACH(connection, &server->connections, link) {
        char byte;
        if (!(connection->exchange && connection->exchange->status) &&
            recv(connection->fd, &byte, 1, MSG_PEEK | MSG_DONTWAIT) == 0)
            drop(connection);
    }
    if (!LIST_EMPTY(&server->connections))
        run(server);
}

static bool make_room(HttpServer *server) {
    Connection *idle = most_idle(server);
    if (idle && idle->lingering)
        free_connection(idle);
    else if (idle)
        cut_off(idle);
    /* Now, since the listener does not yield while clients keep coming. */
    run(server);
    return idle;
}

static void on_accept(struct evconnlistener *listener, evutil_socket_t fd, struct sockaddr *address,
                      int address_bytes, void *argument) {
    (void)listener;
    HttpServer *server = argument;
    if (server->connection_count < server->max_connections || make_room(server))
        MHD_add_connection(server->daemon, fd, address, (socklen_t)address_bytes);
    else
        close(fd);
}

/* Listening */

static void resume_accepting(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    evconnlistener_enable(argument);
}

/* Out of descriptors, the listener would stay readable and spin the loop. */
static void on_accept_error(struct evconnlistener *listener, void *argument) {
    (void)argument;
    log_warning("can't accept a connection: %s", strerror(errno));
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting, listener,
                    &(struct timeval){.tv_sec = 1});
}

static bool bind_port(HttpServer *server, const char *host, int port, Error *error) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *addresses;
    int status =
        getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (status != 0)
        return error_set(error, "can't listen on --host %s: %s", host, gai_strerror(status));
    /* A name such as localhost may have an address of a family that this machine lacks. */
    int cause = 0;
    for (struct addrinfo *at = addresses; at && !server->listener && cause != EADDRINUSE;
         at = at->ai_next) {
        getnameinfo(at->ai_addr, at->ai_addrlen, server->address, sizeof server->address, NULL, 0,
                    NI_NUMERICHOST);
        server->listener = evconnlistener_new_bind(server->events, on_accept, server,
                                                   LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_EXEC |
                                                       LEV_OPT_CLOSE_ON_FREE,
                                                   SOMAXCONN, at->ai_addr, (int)at->ai_addrlen);
        cause = errno;
    }
    freeaddrinfo(addresses);
    if (!server->listener && cause == EADDRINUSE)
        return error_set(error, "port %d on %s is already in use; choose another with --port", port,
                         host);
    return server->listener ||
           error_set(error, "can't listen on port %d of %s: %s", port, host, strerror(cause));
}

const char *http_address(const HttpServer *server) {
    return server->address;
}

/* The usual soft limit on descriptors is too low. */
static int allow_connections(void) {
    struct rlimit limit;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    rlim_t wanted = MIN(limit.rlim_max, MAX_CONNECTIONS + SPARE_DESCRIPTORS);
    if (limit.rlim_cur < wanted)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){wanted, limit.rlim_max});
    return MAX((int)wanted - SPARE_DESCRIPTORS, (int)wanted / 2);
}

static struct MHD_Daemon *start_daemon(HttpServer *server) {
    // clang-format off
    return MHD_start_daemon(
        MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL,
        on_progress, server,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, server,
        MHD_OPTION_NOTIFY_COMPLETED, on_completed, server,
        MHD_OPTION_URI_LOG_CALLBACK, on_first_line, server,
        MHD_OPTION_UNESCAPE_CALLBACK, keep_escapes, NULL,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_BYTES,
        MHD_OPTION_CONNECTION_LIMIT, 2U * MAX_CONNECTIONS, /* ours comes first */
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_SECONDS,
        MHD_OPTION_END);
    // clang-format on
}

HttpServer *http_listen(struct event_base *events, const HttpConfig *config, Error *error) {
    HttpServer *server =
        xmemdup(&(HttpServer){.events = events, .config = *config}, sizeof *server);
    if (!bind_port(server, config->host, config->port, error)) {
        free(server);
        return NULL;
    }
    /* Accepted sockets inherit these. */
    int fd = evconnlistener_get_fd(server->listener);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){KERNEL_UNSENT_BYTES}, sizeof(int));

    server->max_connections = allow_connections();
    server->daemon = start_daemon(server);
    REQUIRE(server->daemon);
    int epoll = MHD_get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    server->readable = event_new(events, epoll, EV_READ | EV_PERSIST, on_due, server);
    REQUIRE(server->readable && event_add(server->readable, NULL) == 0);
    server->due = evtimer_new(events, on_due, server);
    server->sweep = timer_every(events, SWEEP_MS, on_sweep, server);
    evconnlistener_set_error_cb(server->listener, on_accept_error);
    return server;
}

void http_close(HttpServer *server) {
    evconnlistener_free(server->listener);
    server->is_closing = true;
    for (int runs = 0; runs < CLOSING_RUNS && run(server);)
        runs++;
    for (Connection *connection = LIST_FIRST(&server->connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, link);
        if (connection->lingering)
            free_connection(connection);
        else
            cut_off(connection);
    }
    MHD_stop_daemon(server->daemon);
    event_free(server->sweep);
    event_free(server->due);
    event_free(server->readable);
    free(server);
}
