/* Jobs run in the order in which they came. The gateway keeps the rest, so it decides that. */
#include "pooling.h"

#include <sys/queue.h>

#include "engine/pooler.h"

typedef struct QueuedJob {
    uint64_t request;
    void *payload;
    PoolProgress progress;
    TAILQ_ENTRY(QueuedJob) link;
} QueuedJob;

typedef struct {
    Service *service;
    Pooler *pooler;
    size_t width;
    TAILQ_HEAD(, QueuedJob) jobs;
} PoolingWorker;

static void drop_job(PoolingWorker *worker, QueuedJob *job) {
    if (job == TAILQ_FIRST(&worker->jobs))
        pooler_drop(worker->pooler);
    TAILQ_REMOVE(&worker->jobs, job, link);
    free(job->payload);
    free(job->progress.results);
    free(job);
}

static void handle(void *state, const Message *message) {
    PoolingWorker *worker = state;
    const Envelope *envelope = message->envelope;
    if (envelope->which_body != Envelope_pool_job_tag)
        return;
    QueuedJob *job = xcalloc(1, sizeof *job);
    job->request = envelope->request;
    job->payload = xmemdup(message->payload, message->payload_bytes);
    TAILQ_INSERT_TAIL(&worker->jobs, job, link);
    PackedInputs *inputs = &job->progress.inputs;
    Error error = {"a job's payload does not hold its inputs"};
    if (inputs_unpack(job->payload, message->payload_bytes, envelope->pool_job.count, inputs) &&
        inputs->count > 0 && pooler_check(worker->pooler, inputs, &error)) {
        job->progress.results = xcalloc(inputs->count, worker->width * sizeof(float));
    } else {
        bus_send_failure(worker->service->gateway, 0, job->request, true, &error);
        drop_job(worker, job);
    }
}

static bool has_work(const void *state) {
    return !TAILQ_EMPTY(&((const PoolingWorker *)state)->jobs);
}

static void answer(const PoolingWorker *worker, const QueuedJob *job) {
    const PoolProgress *progress = &job->progress;
    size_t count = progress->done * worker->width, finite = 0;
    while (finite < count && isfinite(progress->results[finite]))
        finite++;
    Envelope envelope = {.request = job->request,
                         .which_body = Envelope_pooled_tag,
                         .pooled.device_ms = progress->device_ms};
    Bus *gateway = worker->service->gateway;
    if (finite == count)
        bus_send(gateway, 0, &envelope, progress->results, count * sizeof(float));
    else
        bus_send_failure(gateway, 0, job->request, false,
                         &(Error){"the model gave a number that is not finite"});
}

static bool step(void *state, Error *error) {
    PoolingWorker *worker = state;
    QueuedJob *job = TAILQ_FIRST(&worker->jobs);
    death_set_requests(&job->request, 1);
    if (!pooler_step(worker->pooler, &job->progress, error))
        return false;
    if (job->progress.done == job->progress.inputs.count) {
        answer(worker, job);
        drop_job(worker, job);
    }
    return true;
}

/* All but those of gateway `keep`, which may be -1. */
static void drop_jobs(PoolingWorker *worker, int64_t keep) {
    for (QueuedJob *job = TAILQ_FIRST(&worker->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (gateway_of(job->request) != keep)
            drop_job(worker, job);
    }
}

static bool abandon(void *state, uint32_t keep) {
    drop_jobs(state, keep);
    return true;
}

static void *start(Service *service, const Model *model, Error *error) {
    Pooler *pooler = pooler_new(model, &service->options, error);
    if (!pooler)
        return NULL;
    PoolingWorker *worker = xmalloc(sizeof *worker);
    *worker = (PoolingWorker){service, pooler, .width = pooling_width(&model->plan.config)};
    TAILQ_INIT(&worker->jobs);
    return worker;
}

static void stop(void *state) {
    PoolingWorker *worker = state;
    drop_jobs(worker, -1);
    pooler_free(worker->pooler);
    free(worker);
}

const WorkerKind pooling_worker = {start, handle, has_work, step, abandon, .stop = stop};
