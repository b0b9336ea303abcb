#include "routes.h"

#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"
#include "base/version.h"
#include "bus/service.h"
#include "openai/openai.h"

static void send_and_free(Exchange *exchange, int status, Buffer *json) {
    exchange_send_json(exchange, status, span_of(json));
    buffer_free(json);
}

static void send_fault(Exchange *exchange, const Fault *fault) {
    if (fault->kind == FAULT_BUSY || fault->kind == FAULT_UNAVAILABLE)
        exchange_add_header(exchange, "Retry-After", "1");
    if (fault->kind == FAULT_KEY)
        exchange_add_header(exchange, "WWW-Authenticate", "Bearer");
    Buffer json = {0};
    openai_write_fault(fault, &json);
    send_and_free(exchange, openai_fault_status(fault), &json);
}

/* Routes that go through the scheduler */

typedef struct {
    Scheduler *scheduler;
    Exchange *exchange;
    Completion completion;
    bool streaming; /* the status has been sent */
} Listener;

static void free_listener(Listener *listener) {
    pieces_free(&listener->completion.whole);
    free(listener);
}

static void on_leave(void *context) {
    Listener *listener = context;
    scheduler_cancel(listener->scheduler, listener);
    free_listener(listener);
}

static void on_event(void *context, const Event *event) {
    Listener *listener = context;
    Exchange *exchange = listener->exchange;
    bool last = event->kind != EVENT_ACCEPTED && event->kind != EVENT_PIECES;
    if (event->kind == EVENT_ACCEPTED && listener->completion.streamed) {
        exchange_begin_events(exchange);
        listener->streaming = true;
    }

    Buffer text = {0};
    if (event->kind != EVENT_FAILED)
        openai_write_event(&listener->completion, event, &text);
    else if (listener->streaming)
        openai_write_stream_fault(event->fault, &text);

    if (listener->streaming) {
        exchange_send_events(exchange, span_of(&text));
        if (last)
            exchange_end_events(exchange);
    } else if (event->kind == EVENT_FAILED) {
        send_fault(exchange, event->fault);
    } else if (last) {
        exchange_send_json(exchange, 200, span_of(&text));
    }
    buffer_free(&text);
    if (last)
        free_listener(listener);
}

static void submit(const Api *api, Exchange *exchange, RequestReader *read) {
    Capabilities model = roster_capabilities(api->roster);
    Completion completion = {
        .model = api->options->model, .id = random_entropy(), .created = time(NULL)};
    Request request = {0};
    Field body;
    Fault fault;
    if (field_parse(exchange_body(exchange), &body, &fault) &&
        read(&body, &model, &request, &completion)) {
        Listener *listener = xmalloc(sizeof *listener);
        *listener = (Listener){api->scheduler, exchange, completion, false};
        exchange_defer(exchange, on_leave, listener);
        scheduler_submit(api->scheduler, &request, on_event, listener);
    } else {
        send_fault(exchange, &fault);
    }
    request_free(&request);
    json_object_put(body.value);
}

/* Routes that the gateway answers alone */

static void serve_models(const Api *api, Exchange *exchange) {
    Buffer json = {0};
    openai_write_models(api->options->model, api->roster->model.context, api->started, &json);
    send_and_free(exchange, 200, &json);
}

static void write_service(Role role, int pid, const char *version, const char *refusal,
                          Buffer *out) {
    buffer_printf(out, "{\"role\":\"%s\",\"pid\":%d,\"version\":", role_name(role), pid);
    text_add_quoted(out, span_of_text(version));
    if (refusal)
        buffer_printf(out, ",\"refused\":\"%s\"", refusal);
    buffer_add_byte(out, '}');
}

static void serve_health(const Api *api, Exchange *exchange) {
    const Roster *roster = api->roster;
    Fault fault;
    bool ready = roster_is_ready(roster, true, &fault);
    Buffer json = {0};
    buffer_printf(&json, "{\"status\":\"%s\",\"version\":\"%s\",\"backend\":",
                  ready ? "ok" : "unavailable", coppice_version);
    if (*roster->model.backend)
        text_add_quoted(&json, span_of_text(roster->model.backend));
    else
        buffer_add_text(&json, "null");
    if (!ready)
        buffer_printf(&json, ",\"detail\":\"%s\"", fault.error.text);
    buffer_add_text(&json, ",\"services\":[");
    write_service(ROLE_GATEWAY, getpid(), coppice_version, NULL, &json);
    for (int i = 0; i < roster->count; i++) {
        const Hello *hello = &roster->members[i].hello;
        buffer_add_byte(&json, ',');
        write_service(hello->role, hello->pid, hello->version, roster->members[i].refusal, &json);
    }
    buffer_add_text(&json, "]}");
    send_and_free(exchange, ready ? 200 : 503, &json);
}

/* Dispatch */

typedef struct {
    const char *method, *path;
    RequestReader *read; /* this or `serve` */
    void (*serve)(const Api *api, Exchange *exchange);
    bool always_open; /* with no key, and before the server is ready */
} Route;

static const Route routes[] = {
    {"POST", "/v1/chat/completions", .read = openai_read_chat},
    {"POST", "/v1/completions", .read = openai_read_completion},
    {"POST", "/tokenize", .read = openai_read_tokenize},
    {"GET", "/v1/models", .serve = serve_models},
    {"GET", "/health", .serve = serve_health, .always_open = true},
};

/* Takes the same time wherever a guess goes wrong. */
static bool has_key(const Exchange *exchange, const char *key) {
    static const char scheme[] = "Bearer ";
    const char *header = exchange_header(exchange, "Authorization");
    if (!header || strncasecmp(header, scheme, strlen(scheme)) != 0)
        return false;
    const char *given = header + strlen(scheme);
    size_t length = strlen(key), difference = strlen(given) ^ length;
    for (size_t i = 0; given[i]; i++)
        difference |= (unsigned char)(given[i] ^ key[i % length]);
    return !difference;
}

static bool admit(const Api *api, const Route *route, Exchange *exchange, Fault *fault) {
    const char *key = api->options->api_key;
    if (key && !(route && route->always_open) && !has_key(exchange, key))
        return fault_set(fault, FAULT_KEY,
                         "The API key is missing or wrong. Send 'Authorization: Bearer KEY'.");
    if (!route)
        return fault_set(fault, FAULT_ROUTE, "There is no route %.200s.", exchange_path(exchange));
    if (strcmp(route->method, exchange_method(exchange)) != 0) {
        exchange_add_header(exchange, "Allow", route->method);
        return fault_set(fault, FAULT_METHOD, "%s takes only %s.", route->path, route->method);
    }
    if (exchange_body_length(exchange) > MAX_BODY_BYTES)
        return fault_set(fault, FAULT_TOO_LARGE, "The body is larger than %d MiB.",
                         MAX_BODY_BYTES >> 20);
    return route->always_open || roster_is_ready(api->roster, false, fault);
}

void routes_handle(void *context, Exchange *exchange) {
    const Api *api = context;
    const Route *route = NULL;
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (strcmp(routes[i].path, exchange_path(exchange)) == 0)
            route = &routes[i];
    Fault fault;
    if (!admit(api, route, exchange, &fault))
        send_fault(exchange, &fault);
    else if (route->read)
        submit(api, exchange, route->read);
    else
        route->serve(api, exchange);
}
