#include "worker/worker.h"

#include <unistd.h>

#include "base/memory.h"
#include "worker/attach.h"
#include "worker/turn.h"

typedef struct {
    Service *service;
    const WorkerKind *kind;
    void *state;
    Turn turn;
    struct event *next_step;
} Worker;

static void schedule_step(const Worker *worker) {
    if (worker->kind->has_work(worker->state) && !evtimer_pending(worker->next_step, NULL))
        evtimer_add(worker->next_step, &(struct timeval){0});
}

static void on_step(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    Worker *worker = argument;
    if (!worker->kind->has_work(worker->state))
        return;
    Error error;
    turn_take(&worker->turn);
    bool ok = worker->kind->step(worker->state, &error);
    turn_give(&worker->turn);
    if (ok)
        schedule_step(worker);
    else
        service_fail(worker->service, &error);
}

static void on_message(void *context, const Message *message) {
    Worker *worker = context;
    worker->kind->handle(worker->state, message);
    schedule_step(worker);
}

/* Mappings would keep the dead cache's memory alive beside its successor's. */
static void on_cache_gone(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    service_fail(argument, &(Error){"the cache has gone, and its memory must go with it"});
}

static bool work(Worker *worker, const Model *model, int connection, Error *error) {
    Service *service = worker->service;
    worker->state = worker->kind->start(service, model, error);
    if (!worker->state)
        return false;
    if (model->backend->is_host)
        worker->turn = turn_open(service->options.run_dir);
    worker->next_step = evtimer_new(service->events, on_step, worker);
    struct event *watch = event_new(service->events, connection, EV_READ, on_cache_gone, service);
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
    Model *model = xcalloc(1, sizeof *model);
    int connection;
    bool ok = attach_to_cache(service, model, &connection, error);
    if (connection >= 0) {
        ok = work(&(Worker){service, kind, .turn.fd = -1}, model, connection, error);
        close(connection);
    }
    model_close(model);
    free(model);
    return ok;
}
