#include "engine/worker.h"

#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/profile.h"
#include "base/version.h"
#include "engine/admission.h"
#include "engine/probe.h"
#include "engine/tuned.h"
#include "engine/turn.h"
#include "model/device.h"
#include "service/local.h"
#include "service/timer.h"

enum { RETRY_MS = 20 };

typedef struct {
    Service *service;
    const WorkerKind *kind;
    Model model;
    void *state;
    Turn turn;
    int connection; /* to the cache; becomes readable when that has gone */
    struct event *next_step;
    uint32_t gateway, last_gateway; /* by their Abandons; 0 for none */
    bool owes_echo;

    /* While it attaches. */
    Bus *cache;
    bool has_asked, has_failed;
    Error *error;
} Worker;

/* Getting the plan and the pools from the cache */

static bool has_event(int fd, short event) {
    return poll(&(struct pollfd){fd, event, 0}, 1, 0) > 0;
}

/* If so, this stops the service. */
static bool cache_has_gone(const Worker *worker) {
    if (!has_event(worker->connection, POLLRDHUP))
        return false;
    service_start_again(worker->service, "the cache has gone, and its memory must go with it");
    return true;
}

static void ask(Worker *worker) {
    Service *service = worker->service;
    if (!service_check_peers(service, worker->error) ||
        !admission_claim(service, NULL, worker->error)) {
        worker->has_failed = true;
        event_base_loopbreak(service->events);
        return;
    }
    Envelope envelope = {.which_body = Envelope_attach_tag};
    snprintf(envelope.attach.version, sizeof envelope.attach.version, "%s", coppice_version);
    snprintf(envelope.attach.build, sizeof envelope.attach.build, "%s", coppice_build);
    worker->has_asked = bus_send(worker->cache, 0, &envelope, NULL, 0);
}

/* Asks for the plan only once the descriptors are waiting. If the two then come from different
 * caches, the first has died, and the connection says so. */
static void try_to_ask(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    Worker *worker = argument;
    if (worker->connection < 0)
        worker->connection = local_connect(worker->service->options.run_dir, POOLS_SOCKET);
    if (worker->connection < 0)
        return;
    worker->service->lock.record->has_pools = true; /* before it looks whether the cache is there */
    if (!cache_has_gone(worker) && !worker->has_asked && has_event(worker->connection, POLLIN))
        ask(worker);
}

static bool explain_failure(const Backend *backend, PoolKind kind, Error *error) {
    Error cause = *error;
    if (!backend->is_host)
        error_format(error,
                     "can't map the cache's memory by %s: %s. All services must use one GPU. %s",
                     pool_kind_name(kind), cause.text, probe_advice(kind));
    return false;
}

static bool map_pools(Worker *worker, const Attached *attached) {
    Model *model = &worker->model;
    BackendChoice choice = strcmp(attached->backend, "cuda") == 0 ? BACKEND_CUDA : BACKEND_CPU;
    model->backend = device_open(choice, &worker->service->options, worker->error);
    if (!model->backend || !admission_claim(worker->service, model, worker->error))
        return false;
    int fds[MAX_DESCRIPTORS], count = descriptors_receive(worker->connection, fds);
    if (count < 0)
        return error_set(worker->error, "the cache went away before sharing its memory");
    for (int i = 0; i < POOL_COUNT; i++) {
        const SharedPool *shared = &attached->pools[i];
        PoolHandle handle = {(PoolKind)shared->kind, shared->bytes, i < count ? fds[i] : -1, {0}};
        memcpy(handle.ipc_handle, shared->ipc_handle, sizeof handle.ipc_handle);
        if (!model->backend->pool_attach(model->backend, &handle, &model->pools[i], worker->error))
            return explain_failure(model->backend, handle.kind, worker->error);
    }
    return true;
}

static void on_answer(void *context, const Message *message) {
    Worker *worker = context;
    const Envelope *envelope = message->envelope;
    worker->has_failed = true;
    if (envelope->which_body == Envelope_failure_tag) {
        error_format(worker->error, "%s", envelope->failure.text);
    } else if (envelope->which_body != Envelope_attached_tag ||
               message->payload_bytes != sizeof(ModelPlan)) {
        error_format(worker->error, "the cache gave no plan of the model");
    } else {
        memcpy(&worker->model.plan, message->payload, sizeof(ModelPlan));
        worker->has_failed = !map_pools(worker, &envelope->attached) && !cache_has_gone(worker);
    }
    event_base_loopbreak(worker->service->events);
}

/* Waits for the cache, however long it loads, and fails if that is of another build or model, or
 * the worker doesn't fit in memory. If the service is stopped meanwhile, or the cache dies, the
 * result is true and the service `is_stopped`. */
static bool attach(Worker *worker, Error *error) {
    Service *service = worker->service;
    worker->error = error;
    BusConfig config = {service->events, service->options.run_dir, role_name(ROLE_CACHE), on_answer,
                        worker};
    worker->cache = bus_connect(&config, service->boot_id, error);
    if (!worker->cache)
        return false;
    struct event *retry = timer_every(service->events, RETRY_MS, try_to_ask, worker);
    service_run(service);
    event_free(retry);
    bus_close(worker->cache);
    return !worker->has_failed;
}

/* The loop */

static void schedule_step(const Worker *worker) {
    if (worker->kind->has_work(worker->state) && !evtimer_pending(worker->next_step, NULL))
        evtimer_add(worker->next_step, &(struct timeval){0});
}

static void echo_when_abandoned(Worker *worker) {
    if (!worker->owes_echo || !worker->kind->abandon(worker->state, worker->gateway))
        return;
    Envelope echo = {.which_body = Envelope_abandon_tag, .abandon.keep = worker->gateway};
    bus_send(worker->service->gateway, 0, &echo, NULL, 0);
    worker->owes_echo = false;
}

/* False if no fast path can be to blame. */
static bool report_fault(const Worker *worker, bool at_start) {
    Backend *backend = worker->model.backend;
    FaultReport report = {backend->is_host ? 0 : backend->suspect_paths(backend), at_start};
    return report.suspects &&
           send(worker->connection, &report, sizeof report, MSG_NOSIGNAL) == sizeof report;
}

static void on_step(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    Worker *worker = argument;
    if (!worker->kind->has_work(worker->state))
        return;
    if (worker->kind->prepare_step && !worker->kind->prepare_step(worker->state)) {
        death_set_requests(NULL, 0);
        schedule_step(worker);
        return;
    }
    Error error;
    profile_begin("turn", 0);
    turn_take(&worker->turn);
    profile_end();
    double start = clock_ms();
    bool ok = worker->kind->step(worker->state, &error);
    worker->service->hello.busy_seconds += (clock_ms() - start) / 1000;
    turn_give(&worker->turn);
    if (ok) {
        death_set_requests(NULL, 0);
        echo_when_abandoned(worker);
        schedule_step(worker);
    } else if (!cache_has_gone(worker)) { /* which a GPU takes badly */
        report_fault(worker, false);
        service_fail(worker->service, &error);
    }
}

static void on_message(void *context, const Message *message) {
    Worker *worker = context;
    const Envelope *envelope = message->envelope;
    if (envelope->which_body == Envelope_abandon_tag) {
        if (envelope->abandon.keep != worker->gateway)
            worker->last_gateway = worker->gateway;
        worker->gateway = envelope->abandon.keep;
        worker->owes_echo = true;
        echo_when_abandoned(worker);
    } else if (!worker->last_gateway || gateway_of(envelope->request) != worker->last_gateway) {
        /* A dead gateway's last jobs can be read after its successor's first message. */
        worker->kind->handle(worker->state, message);
    }
    schedule_step(worker);
}

static void on_cache_gone(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    cache_has_gone(argument);
}

/* Starting */

/* Runs the worker's kernels on a few tokens, with pages and a slot of its own. */
static bool warm_up(const Worker *worker, Error *error) {
    static const int32_t ids[2];
    const Model *model = &worker->model;
    KvPool kv = model_kv(model);
    AUTO(workspace_free) Workspace memory = {.backend = model->backend};
    Lease lease = {.capacity = PAGE_TOKENS,
                   .pages_count = 2,
                   .pages = {0, 1},
                   .partial_page = -1,
                   .source_slot = NO_SLOT};
    AUTO_FREE Model *own = xmemdup(model, sizeof *model);
    own->pools[POOL_PAGES].base = workspace_add(&memory, lease.pages_count, kv_page_bytes(&kv));
    own->pools[POOL_SLOTS].base = workspace_add(&memory, 1, model_states(model).slot_bytes);
    own->plan.tower.config.layers = 0; /* which would only take memory */
    Prompt prompt = {&lease, ids, .count = COUNT_OF(ids)};
    Prefiller *prefiller =
        workspace_check(&memory, error) ? prefiller_new(own, prompt.count, error) : NULL;
    bool ok = prefiller && prefiller_step(prefiller, &prompt, error);
    prefiller_free(prefiller);
    return ok && (!worker->kind->warm_up ||
                  worker->kind->warm_up(own, &worker->service->options, &prompt, error));
}

/* Makes the worker's state, and with it the checks of the fast paths. */
static bool prepare(Worker *worker, Error *error) {
    Backend *backend = worker->model.backend;
    FastPaths avoided;
    if (recv(worker->connection, &avoided, sizeof avoided, MSG_WAITALL) != sizeof avoided)
        return error_set(error, "the cache went away before sharing its memory");
    if (!backend->is_host) {
        backend->avoid_paths(backend, avoided);
        tuned_apply(backend);
        if (!config_pools(&worker->model.plan.config) && !warm_up(worker, error))
            return false;
    }
    worker->state = worker->kind->start(worker->service, &worker->model, error);
    if (worker->state && !backend->finish(backend, error)) {
        worker->kind->stop(worker->state);
        return false;
    }
    return worker->state;
}

/* After a fault, every call of CUDA fails until the process ends. False if the next would fare no
 * better. */
static bool start_again(Worker *worker, Error *error) {
    if (cache_has_gone(worker))
        return true;
    if (worker->model.backend->finish(worker->model.backend, error) || !report_fault(worker, true))
        return false;
    error_prepend(error, "starting again without a fast path");
    service_start_again(worker->service, error->text);
    return true;
}

static bool work(Worker *worker, Error *error) {
    Service *service = worker->service;
    if (config_pools(&worker->model.plan.config) && !(worker->kind = worker->kind->pooling))
        return error_set(error, "a model that embeds or reranks needs no decode worker");
    if (!prepare(worker, error))
        return start_again(worker, error);
    worker->turn = turn_open(service->options.server_dir);
    worker->next_step = evtimer_new(service->events, on_step, worker);
    struct event *watch =
        event_new(service->events, worker->connection, EV_READ, on_cache_gone, worker);
    REQUIRE(worker->next_step && watch && event_add(watch, NULL) == 0);

    bool ok = service_join(service, on_message, worker, error);
    if (ok)
        service_run(service);

    event_free(watch);
    event_free(worker->next_step);
    turn_close(&worker->turn);
    worker->kind->stop(worker->state);
    return ok;
}

bool worker_run(Service *service, const WorkerKind *kind, Error *error) {
    Worker *worker = xmalloc(sizeof *worker);
    *worker = (Worker){service, kind, .turn.fd = -1, .connection = -1};
    bool ok = attach(worker, error) && (service->is_stopped || work(worker, error));
    model_close(&worker->model);
    file_close(&worker->connection);
    service->lock.record->has_pools = false;
    free(worker);
    return ok;
}
