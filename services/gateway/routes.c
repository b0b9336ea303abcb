#include "routes.h"

#include <string.h>

#include "anthropic/anthropic.h"
#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"
#include "bus/timer.h"
#include "monitor/reports.h"
#include "openai/openai.h"
#include "page/page.h"
#include "responses/responses.h"

typedef struct {
    const char *method, *path;
    const Dialect *dialect;
    RequestReader *read; /* this or `serve` */
    void (*serve)(const Api *api, Exchange *exchange);
    bool needs_no_key, needs_no_services;
} Route;

static void send_and_free(Exchange *exchange, int status, Buffer *json) {
    exchange_send_json(exchange, status, span_of(json));
    buffer_free(json);
}

static void send_fault(Exchange *exchange, const Dialect *dialect, const Fault *fault) {
    if (fault->kind == FAULT_BUSY || fault->kind == FAULT_UNAVAILABLE)
        exchange_add_header(exchange, "Retry-After", "1");
    if (fault->kind == FAULT_KEY)
        exchange_add_header(exchange, "WWW-Authenticate", "Bearer");
    Buffer json = {0};
    int status = dialect->write_fault(fault, &json);
    send_and_free(exchange, status, &json);
}

static void count_fault(const Api *api, const Fault *fault) {
    api->monitor->tally.faults[fault->kind]++;
}

/* Routes that go through the scheduler */

typedef struct {
    const Api *api;
    Exchange *exchange;
    const Dialect *dialect;
    Response response;
    bool streaming; /* the status has been sent */
} Listener;

static void free_listener(Listener *listener) {
    if (listener->response.state)
        listener->dialect->free_state(listener->response.state);
    free(listener);
}

static void on_leave(void *context) {
    Listener *listener = context;
    scheduler_cancel(listener->api->scheduler, listener);
    free_listener(listener);
}

static void on_silence(void *context) {
    Listener *listener = context;
    Buffer text = {0};
    if (listener->dialect->write_keep_alive)
        listener->dialect->write_keep_alive(&listener->response, &text);
    else
        buffer_add_text(&text, ": keep-alive\n\n");
    exchange_send_events(listener->exchange, span_of(&text));
    buffer_free(&text);
}

static void on_event(void *context, const Event *event) {
    Listener *listener = context;
    Exchange *exchange = listener->exchange;
    bool last = event_is_last(event);
    if (event->kind == EVENT_FAILED)
        count_fault(listener->api, event->fault);
    if (event->kind == EVENT_ACCEPTED && listener->response.streamed) {
        exchange_begin_events(exchange, on_silence);
        listener->streaming = true;
    }

    Buffer text = {0};
    if (listener->streaming || event->kind != EVENT_FAILED)
        listener->dialect->write_event(&listener->response, event, &text);

    if (listener->streaming) {
        exchange_send_events(exchange, span_of(&text));
        if (last)
            exchange_end_events(exchange);
    } else if (event->kind == EVENT_FAILED) {
        send_fault(exchange, listener->dialect, event->fault);
    } else if (last) {
        exchange_send_json(exchange, 200, span_of(&text));
    }
    buffer_free(&text);
    if (last)
        free_listener(listener);
}

Capabilities routes_capabilities(const Api *api) {
    Capabilities model = roster_capabilities(api->roster);
    model.presets = api->presets;
    return model;
}

static void submit(const Api *api, Exchange *exchange, const Route *route) {
    double arrived_at = clock_ms();
    Capabilities model = routes_capabilities(api);
    Listener *listener = xmalloc(sizeof *listener);
    *listener = (Listener){
        .api = api,
        .exchange = exchange,
        .dialect = route->dialect,
        .response = {.model = api->options->model, .id = random_entropy(), .created = time(NULL)}};
    Request request = {0};
    Field body;
    Fault fault;
    bool ok = field_parse(exchange_body(exchange), &body, &fault) &&
              route->read(&body, &model, &request, &listener->response);
    json_object_put(body.value);
    if (ok) {
        if (!request.encode_only)
            request.visit =
                visit_begin(&api->monitor->tally, route->path, listener->response.id, arrived_at);
        exchange_defer(exchange, on_leave, listener);
        scheduler_submit(api->scheduler, &request, on_event, listener);
    } else {
        count_fault(api, &fault);
        send_fault(exchange, route->dialect, &fault);
        free_listener(listener);
    }
    request_free(&request);
}

/* Routes that the gateway answers alone */

static void serve_models(const Api *api, Exchange *exchange) {
    Buffer json = {0};
    openai_write_models(api->options->model, api->roster->model.context, api->monitor->started,
                        &json);
    send_and_free(exchange, 200, &json);
}

static void serve_health(const Api *api, Exchange *exchange) {
    Buffer json = {0};
    bool ready = monitor_write_health(api->monitor, &json);
    send_and_free(exchange, ready ? 200 : 503, &json);
}

static void serve_status(const Api *api, Exchange *exchange) {
    Buffer json = {0};
    monitor_write_status(api->monitor, &json);
    exchange_add_header(exchange, "Cache-Control", "no-store");
    send_and_free(exchange, 200, &json);
}

static void serve_metrics(const Api *api, Exchange *exchange) {
    Buffer text = {0};
    monitor_write_metrics(api->monitor, &text);
    exchange_send(exchange, 200, "text/plain; version=0.0.4; charset=utf-8", span_of(&text));
    buffer_free(&text);
}

static void serve_page(const Api *api, Exchange *exchange) {
    (void)api;
    page_send(exchange, 200);
}

/* A browser can't send a key for the address that is typed in. So that refusal's body is the page,
 * which asks for the key. */
static bool refuse_with_page(const Route *route, Exchange *exchange, const Fault *fault) {
    const char *accepted = exchange_header(exchange, "Accept");
    if (fault->kind != FAULT_KEY || !route || route->serve != serve_page || !accepted ||
        !strstr(accepted, "text/html"))
        return false;
    exchange_add_header(exchange, "WWW-Authenticate", "Bearer");
    page_send(exchange, 401);
    return true;
}

/* Dispatch */

static const Route routes[] = {
    {"POST", "/v1/chat/completions", &openai_dialect, .read = openai_read_chat},
    {"POST", "/v1/completions", &openai_dialect, .read = openai_read_completion},
    {"POST", "/v1/responses", &responses_dialect, .read = responses_read},
    {"POST", "/v1/responses/input_tokens", &responses_dialect, .read = responses_read_count},
    {"POST", "/v1/messages", &anthropic_dialect, .read = anthropic_read_message},
    {"POST", "/v1/messages/count_tokens", &anthropic_dialect, .read = anthropic_read_count},
    {"POST", "/tokenize", &openai_dialect, .read = openai_read_tokenize},
    {"GET", "/v1/models", &openai_dialect, .serve = serve_models},
    {"GET", "/health", &openai_dialect, .serve = serve_health, .needs_no_key = true,
     .needs_no_services = true},
    {"GET", "/metrics", &openai_dialect, .serve = serve_metrics, .needs_no_services = true},
    {"GET", "/status", &openai_dialect, .serve = serve_status, .needs_no_services = true},
    {"GET", "/", &openai_dialect, .serve = serve_page, .needs_no_services = true},
};

/* That of the route at `path`, or else of one above it. */
static const Dialect *dialect_at(const char *path) {
    for (const Route *route = routes; route < routes + COUNT_OF(routes); route++) {
        size_t length = strlen(route->path);
        if (strncmp(route->path, path, length) == 0 && (!path[length] || path[length] == '/'))
            return route->dialect;
    }
    return &openai_dialect;
}

/* Takes the same time wherever a guess goes wrong. */
static bool is_key(const char *given, const char *key) {
    size_t length = strlen(key), difference = strlen(given) ^ length;
    for (size_t i = 0; given[i]; i++)
        difference |= (unsigned char)(given[i] ^ key[i % length]);
    return !difference;
}

static bool has_key(const Exchange *exchange, const char *key) {
    static const char scheme[] = "Bearer ";
    const char *bearer = exchange_header(exchange, "Authorization");
    const char *plain = exchange_header(exchange, "x-api-key");
    return (plain && is_key(plain, key)) ||
           (bearer && strncasecmp(bearer, scheme, strlen(scheme)) == 0 &&
            is_key(bearer + strlen(scheme), key));
}

static bool refuse_size(Fault *fault) {
    return fault_set(fault, FAULT_TOO_LARGE, "The body is larger than %d MiB.",
                     MAX_BODY_BYTES >> 20);
}

void routes_write_too_large(const char *path, Buffer *json) {
    Fault fault;
    refuse_size(&fault);
    dialect_at(path)->write_fault(&fault, json);
}

static bool admit(const Api *api, const Route *route, Exchange *exchange, Fault *fault) {
    const char *key = api->options->api_key;
    if (key && !(route && route->needs_no_key) && !has_key(exchange, key))
        return fault_set(fault, FAULT_KEY,
                         "The API key is missing or wrong. Send 'Authorization: Bearer KEY' or "
                         "'x-api-key: KEY'.");
    if (!route)
        return fault_set(fault, FAULT_ROUTE, "There is no route %.200s.", exchange_path(exchange));
    if (strcmp(route->method, exchange_method(exchange)) != 0) {
        exchange_add_header(exchange, "Allow", route->method);
        return fault_set(fault, FAULT_METHOD, "%s takes only %s.", route->path, route->method);
    }
    if (exchange_body_length(exchange) > MAX_BODY_BYTES)
        return refuse_size(fault);
    return route->needs_no_services || roster_is_ready(api->roster, false, fault);
}

void routes_handle(void *context, Exchange *exchange) {
    const Api *api = context;
    const Route *route = NULL;
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (strcmp(routes[i].path, exchange_path(exchange)) == 0)
            route = &routes[i];
    Fault fault;
    if (!admit(api, route, exchange, &fault)) {
        count_fault(api, &fault);
        if (!refuse_with_page(route, exchange, &fault))
            send_fault(exchange, dialect_at(exchange_path(exchange)), &fault);
    } else if (route->read) {
        submit(api, exchange, route);
    } else {
        route->serve(api, exchange);
    }
}

static void on_sampling(evutil_socket_t fd, short what, void *monitor) {
    (void)fd, (void)what;
    monitor_tick(monitor);
}

void routes_open(Api *api, struct event_base *events) {
    api->monitor = monitor_new(api->options, api->roster);
    api->sampling = timer_every(events, SAMPLE_MS, on_sampling, api->monitor);
}

void routes_close(Api *api) {
    event_free(api->sampling);
    monitor_free(api->monitor);
}
