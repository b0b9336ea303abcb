/* Takes a request from HTTP through its dialect to the scheduler, and its events back. Whatever
 * grows with the request (parsing, reading, freeing, a list of its tokens) runs off the event loop,
 * and what the scheduler's requests hold together has a bound. */
#include <malloc.h>

#include "../api/reading.h"
#include "base/clock.h"
#include "base/random.h"
#include "routes.h"

enum {
    /* Of the requests that hold more than SMALL_REQUEST_BYTES. MAX_REQUESTS bounds the others. */
    LARGE_REQUEST_BUDGET = 256 << 20,
    SMALL_REQUEST_BYTES = 1 << 20,

    MAPPED_BYTES = 128 << 10, /* larger blocks grow in place, and leave no holes */
    SPARE_HEAP_BYTES = 2 << 20,
};

/* A model as it was when a request arrived, for the reading, which is off the loop. */
typedef struct {
    ModelTask task;
    bool is_ready;
    Capabilities capabilities; /* if it is */
    Fault fault;               /* if not */
} Candidate;

/* One request. While a step runs off the loop, the loop touches only the first group. */
typedef struct {
    Api *api;
    Exchange *exchange; /* NULL once the client has left */
    bool is_scheduled;  /* the scheduler has events for it */
    bool is_streaming;  /* the status has been sent */
    bool needs_workers; /* it counts among its model's requests */
    int holds;          /* the response, and the scheduler's Request */

    /* Reading */
    RequestId id;
    const Route *route;
    Body *body;
    Candidate candidates[MAX_MODELS];
    ServedModel *model; /* once it is chosen */
    double arrived_at;
    size_t history_bytes; /* of the stored conversation that it continues, once that is known */
    bool is_postponed;    /* to the thread for so many bytes */
    bool is_read;
    Fault fault;

    /* These may share JSON values, whose counts of references are not atomic. So they are freed
     * together. */
    Request request;
    Response response;
    size_t held_bytes;

    /* Of a request whose only event is written off the loop. */
    Event result;
    IdList ids;
    Usage usage;
    Buffer result_json;
} Listener;

void relay_send_fault(Exchange *exchange, const Dialect *dialect, const Fault *fault) {
    if (fault->kind == FAULT_BUSY || fault->kind == FAULT_UNAVAILABLE)
        exchange_add_header(exchange, "Retry-After", "1");
    if (fault->kind == FAULT_KEY)
        exchange_add_header(exchange, "WWW-Authenticate", "Bearer");
    Buffer json = {0};
    dialect->write_fault(fault, &json);
    exchange_send_json(exchange, fault_names[fault->kind].status, &json);
}

/* Ending */

static size_t large_part(size_t bytes) {
    return bytes > SMALL_REQUEST_BYTES ? bytes : 0;
}

/* Off the loop. */
static void free_contents(void *context) {
    Listener *listener = context;
    request_free(&listener->request);
    response_free(&listener->response);
    listener->api->large_bytes -= large_part(listener->held_bytes);
    listener->held_bytes = 0;
}

static void release(Listener *listener) {
    if (--listener->holds == 0)
        offload_run(listener->api->offload, listener->held_bytes, free_contents, free, listener);
}

static void take_back(void *context, const Request *request) {
    Listener *listener = context;
    listener->request = *request;
    release(listener);
}

static void end_response(Listener *listener) {
    listener->api->unanswered--;
    if (listener->needs_workers)
        served_release(listener->model);
    release(listener);
}

/* A step that is off the loop goes on, and finds the client gone when it returns. */
static void on_leave(void *context) {
    Listener *listener = context;
    listener->exchange = NULL;
    if (!listener->is_scheduled)
        return;
    log_set_model(options_model_label(&listener->model->setup.options));
    scheduler_cancel(listener->model->scheduler, listener);
    log_set_model(NULL);
    end_response(listener);
}

/* Events */

static void on_silence(void *context) {
    Listener *listener = context;
    AUTO(buffer_free) Buffer text = {0};
    response_keep_alive(&listener->response, &text);
    exchange_send_events(listener->exchange, span_of(&text));
}

/* Off the loop: the context limits neither a list of tokens nor one of vectors. */
static void write_result(void *context) {
    Listener *listener = context;
    response_write(&listener->response, &listener->result, &listener->result_json);
    ids_free(&listener->ids);
}

static void send_result(void *context) {
    Listener *listener = context;
    if (listener->exchange)
        exchange_send_json(listener->exchange, 200, &listener->result_json);
    buffer_free(&listener->result_json);
    end_response(listener);
}

static void send_event(Listener *listener, const Event *event) {
    Exchange *exchange = listener->exchange;
    if (event->kind == EVENT_FAILED)
        exchange->fault = fault_names[event->fault->kind].label;
    if (event->kind == EVENT_ACCEPTED && listener->response.streamed) {
        exchange_begin_events(exchange, on_silence);
        listener->is_streaming = true;
    }
    if (event->kind == EVENT_FAILED && !listener->is_streaming) {
        relay_send_fault(exchange, listener->response.dialect, event->fault);
        return;
    }
    AUTO(buffer_free) Buffer text = {0};
    response_write(&listener->response, event, &text);
    if (listener->is_streaming)
        exchange_send_events(exchange, span_of(&text));
    if (event_is_last(event) && listener->is_streaming)
        exchange_end_events(exchange);
    else if (event_is_last(event))
        exchange_send_json(exchange, 200, &text);
}

static void on_event(void *context, const Event *event) {
    Listener *listener = context;
    listener->is_scheduled = !event_is_last(event);
    if (event->kind == EVENT_ENCODED || event->kind == EVENT_POOLED) {
        listener->result = (Event){event->kind, .ids = &listener->ids, .usage = &listener->usage};
        if (event->ids)
            ids_add(&listener->ids, event->ids->ids, event->ids->count);
        else
            listener->usage = *event->usage;
        size_t bytes = event->ids ? event->ids->count * sizeof(int32_t) : listener->held_bytes;
        offload_run(listener->api->offload, bytes, write_result, send_result, listener);
        return;
    }
    if (event->kind == EVENT_FAILED)
        listener->api->monitor->faults[event->fault->kind]++;
    if (listener->exchange)
        send_event(listener, event);
    if (event_is_last(event))
        end_response(listener);
}

/* Reading */

static bool check_running(const Api *api, Fault *fault) {
    if (api->is_stopping)
        *fault = fault_of_stop();
    return !api->is_stopping;
}

static bool reserve_memory(Listener *listener) {
    const RequestImages *images = &listener->request.images;
    size_t files = 0;
    for (int i = 0; i < images->count; i++)
        files += images->files[i].bytes.length;
    size_t text = listener->body->text.length - MIN(files / 3 * 4, listener->body->text.length);
    text += listener->history_bytes;
    /* The text is in the prompt, and again in a message or in a response that repeats it. */
    size_t bytes = files + 2 * text + json_memory(listener->request.tools) +
                   json_memory(listener->request.constraint) + listener->request.inputs.bytes;
    if (bytes > LARGE_REQUEST_BUDGET)
        return fault_set(
            &listener->fault, FAULT_TOO_LARGE,
            "The request, with its tools or results, would take more than %d MiB of memory.",
            LARGE_REQUEST_BUDGET >> 20);
    listener->held_bytes = bytes;
    size_t large = large_part(bytes);
    size_t others = atomic_fetch_add(&listener->api->large_bytes, large);
    return !large || others + large <= LARGE_REQUEST_BUDGET ||
           fault_set(&listener->fault, FAULT_BUSY,
                     "Large requests already hold the %d MiB that they may. Try again shortly.",
                     LARGE_REQUEST_BUDGET >> 20);
}

/* The one that the body names, or else the first that can answer. */
static bool choose_model(Listener *listener, Field body) {
    static const char *const tasks[] = {"generates text", "embeds texts", "reranks documents"};
    const ServedModels *models = &listener->api->models;
    const Route *route = listener->route;
    ServedModel *model = served_find(models, field_text(field_member(body, "model")));
    for (int i = 0; !model && i < models->count; i++)
        model = route->models & 1u << listener->candidates[i].task ? &models->all[i] : NULL;
    listener->model = model ?: models->all;
    REQUIRE(listener->model);
    const Candidate *chosen = &listener->candidates[listener->model - models->all];
    if (!(route->models & 1u << chosen->task)) {
        listener->fault =
            fault_of(FAULT_INVALID, "The model %.200s %s, and %s needs one that %s.%s",
                     listener->model->name, tasks[chosen->task], route->path,
                     tasks[__builtin_ctz(route->models)],
                     model ? "" : " This server has none: add one with --model.");
        strcpy(listener->fault.field, "model");
        return false;
    }
    if (!chosen->is_ready)
        listener->fault = chosen->fault;
    return chosen->is_ready;
}

/* A request refers to the presets, so it has its own. */
static bool read_for_model(Listener *listener, Field body) {
    const ServedModel *model = listener->model;
    const char *defaults = model->setup.options.request_defaults;
    AUTO_PUT json_object *presets = defaults ? presets_parse(defaults, &(Error){0}) : NULL;
    REQUIRE(presets || !defaults);
    Capabilities *capabilities =
        &listener->candidates[model->setup.options.model_index].capabilities;
    capabilities->presets = presets;
    listener->response.model = model->name;
    return request_read_parsed(listener->route->read, body, capabilities, &listener->request,
                               &listener->response);
}

/* A short body may continue a long conversation, and must not hold up other short ones. */
static bool postpone(Listener *listener, Field body) {
    bool is_known = listener->history_bytes;
    StoredResponse *previous = response_store_hold(
        listener->response.store, field_text(field_member(body, "previous_response_id")));
    listener->history_bytes = response_store_history_bytes(previous);
    response_store_release(previous);
    listener->is_postponed = !is_known && listener->history_bytes > SMALL_WORK_BYTES;
    return listener->is_postponed;
}

/* Off the loop. */
static void read_body(void *context) {
    Listener *listener = context;
    Field body = {0};
    listener->is_postponed = false;
    listener->is_read = check_running(listener->api, &listener->fault) &&
                        field_parse(span_of(&listener->body->text), &body, &listener->fault) &&
                        !postpone(listener, body) && choose_model(listener, body) &&
                        read_for_model(listener, body) && reserve_memory(listener);
    json_object_put(body.value);
    if (!listener->is_read && !listener->is_postponed)
        free_contents(listener);
}

static void schedule(Listener *listener) {
    Request *request = &listener->request;
    request->id = listener->id;
    request->give_back = take_back;
    request->owner = listener;
    listener->holds++;
    if (!request->encode_only)
        request->trace = trace_begin(&listener->model->stats, listener->route->path,
                                     listener->response.id, listener->arrived_at);
    listener->needs_workers = !request->encode_only;
    if (listener->needs_workers)
        served_hold(&listener->api->models, listener->model);
    listener->is_scheduled = true;
    log_set_model(options_model_label(&listener->model->setup.options));
    scheduler_submit(listener->model->scheduler, request, on_event, listener);
    log_set_model(NULL);
    /* So it is logged and counted like any other that is cancelled. */
    if (!listener->exchange)
        on_leave(listener);
}

static void on_read(void *context) {
    Listener *listener = context;
    if (listener->is_postponed) {
        offload_run(listener->api->offload, listener->body->text.length + listener->history_bytes,
                    read_body, on_read, listener);
        return;
    }
    body_free(listener->body);
    if (listener->is_read && check_running(listener->api, &listener->fault))
        schedule(listener);
    else
        on_event(listener, &(Event){.kind = EVENT_FAILED, .fault = &listener->fault});
}

static void describe_model(const ServedModel *model, Candidate *candidate) {
    candidate->task = model->peers.model.task;
    candidate->is_ready = served_is_ready(model, false, &candidate->fault);
    if (candidate->is_ready)
        candidate->capabilities = peers_capabilities(&model->peers);
}

void relay_submit(Api *api, Exchange *exchange, const Route *route) {
    Listener *listener = xmalloc(sizeof *listener);
    *listener = (Listener){.api = api,
                           .exchange = exchange,
                           .holds = 1,
                           .id = exchange->id,
                           .route = route,
                           .body = exchange_take_body(exchange),
                           .arrived_at = clock_ms(),
                           .response = {.dialect = route->dialect,
                                        .id = random_entropy(),
                                        .created = time(NULL),
                                        .store = routes_store(api, exchange)}};
    for (int i = 0; i < api->models.count; i++)
        describe_model(&api->models.all[i], &listener->candidates[i]);
    api->unanswered++;
    exchange_defer(exchange, on_leave, listener);
    offload_run(api->offload, listener->body->text.length, read_body, on_read, listener);
}

/* Giving memory back. By itself glibc returns only the top of a heap, and less and less of that
 * once it has seen large blocks. */

static void trim(void *api) {
    (void)api;
    malloc_trim(0);
}

static void on_trimmed(void *api) {
    ((Api *)api)->is_trimming = false;
}

void relay_trim(Api *api) {
    if (!api->is_trimming)
        offload_run(api->offload, SIZE_MAX, trim, on_trimmed, api);
    api->is_trimming = true;
}

void relay_open(Api *api, struct event_base *events) {
    mallopt(M_MMAP_THRESHOLD, MAPPED_BYTES);
    mallopt(M_TRIM_THRESHOLD, SPARE_HEAP_BYTES);
    mallopt(M_MXFAST, 0); /* small blocks that are not merged would pin a thread's heap */
    api->offload = offload_new(events);
}

void relay_stop(Api *api) {
    api->is_stopping = true;
    offload_finish(api->offload);
}
