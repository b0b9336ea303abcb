/* A request and its response, and the bounds on the memory of all of them. */
#include <event2/buffer.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/log.h"
#include "connection.h"
#include "service/timer.h"

enum {
    /* Of all bodies together. Large ones leave the rest to those that are still small. */
    BODY_BUDGET = 160 << 20,
    LARGE_BODY_BUDGET = 128 << 20,
    SMALL_BODY_BYTES = 1 << 20,
    BODY_OVERHEAD = 4 << 10, /* so that their number has a bound too */

    MAX_UNSENT_BYTES = 8 << 20, /* of a stream: some 40,000 tokens */
    UNSENT_BUDGET = 128 << 20,  /* of all responses together */
    STREAM_BLOCK_BYTES = 16 << 10,
    KEEP_ALIVE_MS = 1000,
};

/* Bounds on memory */

void exchange_charge_unsent(Exchange *exchange, size_t bytes) {
    exchange->connection->server->unsent_bytes += bytes - exchange->unsent;
    exchange->unsent = bytes;
}

static void drop_body(Exchange *exchange, BodyStatus why) {
    body_free(exchange->body);
    exchange->body = NULL;
    exchange->body_status = why;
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
    exchange_charge_unsent(exchange, bytes);
    /* One response may be larger than the budget, and a small one is no reason to end it. */
    HttpServer *server = connection->server;
    while (bytes > KERNEL_UNSENT_BYTES && server->unsent_bytes > UNSENT_BUDGET) {
        Exchange *slowest = costliest(server, unsent_bytes, exchange);
        if (!slowest)
            break;
        log_request(LOG_WARNING, &slowest->id,
                    "cut off the slowest of the clients that left %d MiB of responses unread",
                    UNSENT_BUDGET >> 20);
        connection_cut_off(slowest->connection);
    }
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
        connection_drop(connection);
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
    connection_resume(exchange->connection);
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
    connection_resume(exchange->connection);
}

void exchange_send_events(Exchange *exchange, Span events) {
    if (!events.length || exchange->connection->is_dropped)
        return;
    if (exchange->unsent > MAX_UNSENT_BYTES) {
        log_request(LOG_WARNING, &exchange->id,
                    "cut off a client that left %d MiB of its stream unread",
                    MAX_UNSENT_BYTES >> 20);
        connection_cut_off(exchange->connection);
        return;
    }
    REQUIRE(evbuffer_add(exchange->stream, events.data, events.length) == 0);
    exchange->response_bytes += events.length;
    hold_unsent(exchange, evbuffer_get_length(exchange->stream));
    timer_start(exchange->keep_alive, KEEP_ALIVE_MS);
    connection_resume(exchange->connection);
}

void exchange_end_events(Exchange *exchange) {
    end_deferral(exchange);
    connection_resume(exchange->connection);
}

/* From the head to the end */

static ssize_t read_stream(void *argument, uint64_t position, char *out, size_t room) {
    (void)position;
    Exchange *exchange = argument;
    if (exchange->connection->is_dropped)
        return MHD_CONTENT_READER_END_WITH_ERROR;
    int bytes = evbuffer_remove(exchange->stream, out, room);
    exchange_charge_unsent(exchange, evbuffer_get_length(exchange->stream));
    if (!bytes && !exchange->on_leave)
        return MHD_CONTENT_READER_END_OF_STREAM;
    if (!bytes)
        connection_suspend(exchange->connection);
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

enum MHD_Result exchange_advance(Connection *connection, const char *method, const char *target,
                                 const char *piece, size_t *piece_bytes) {
    const HttpServer *server = connection->server;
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
    connection_suspend(connection);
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

void exchange_end(Connection *connection, enum MHD_RequestTerminationCode why) {
    if (connection->began_ms)
        log_access(connection, why);
    connection->began_ms = 0;
    Exchange *exchange = connection->exchange;
    if (!exchange)
        return;
    if (exchange->on_leave)
        exchange->on_leave(exchange->context);
    end_deferral(exchange);
    exchange_charge_unsent(exchange, 0);
    body_free(exchange->body);
    buffer_free(&exchange->headers);
    buffer_free(&exchange->whole);
    if (exchange->stream)
        evbuffer_free(exchange->stream);
    free(exchange);
    connection->exchange = NULL;
    connection->since_ms = clock_ms();
}
