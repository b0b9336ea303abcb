/* The prefill worker. After each pass it tells how far its jobs have come, and reads messages. */
#include <string.h>

#include "engine/worker.h"
#include "pooling.h"
#include "queue.h"

typedef struct {
    Service *service;
    Prefiller *prefiller;
    PrefillQueue queue;
    QueuedPrompt *pass[MAX_PREFILL_BATCH]; /* the next */
    int pass_count;
} Prefill;

static void report(const Prefill *prefill, QueuedPrompt *queued, PrefillDone done) {
    Envelope envelope = {
        .request = queued->request, .which_body = Envelope_prefill_done_tag, .prefill_done = done};
    /* A snapshot may lie before the end of the rows that were scored. */
    Buffer *logprobs = &queued->prompt.logprobs;
    bool is_latest = done.computed == queued->prompt.computed;
    bus_send(prefill->service->gateway, 0, &envelope, logprobs->data,
             is_latest ? logprobs->length : 0);
    if (is_latest)
        buffer_free(logprobs);
}

static void end_job(Prefill *prefill, QueuedPrompt *queued) {
    const Prompt *prompt = &queued->prompt;
    report(prefill, queued,
           (PrefillDone){.computed = prompt->computed,
                         .slot_is_current = prompt->computed > prompt->lease->cached,
                         .device_ms = prompt->device_ms,
                         .images_encoded = prompt->images_encoded,
                         .encode_ms = prompt->encode_ms});
    queue_drop(&prefill->queue, queued);
}

static void handle(void *state, const Message *message) {
    Prefill *prefill = state;
    const Envelope *envelope = message->envelope;
    const PrefillJob *job = &envelope->prefill_job;
    QueuedPrompt *queued = queue_find(&prefill->queue, envelope->request);
    int count;
    const int32_t *ids = message_ids(message, &count);
    if (envelope->which_body == Envelope_prefill_job_tag && count > 0) {
        queue_add(&prefill->queue, envelope->request, job, ids, count, message_images(message));
    } else if (envelope->which_body == Envelope_prefill_job_tag && queued) {
        queued->job.lease.snapshots_count = job->lease.snapshots_count;
        memcpy(queued->job.lease.snapshots, job->lease.snapshots, sizeof job->lease.snapshots);
        queue_rerank(&prefill->queue, queued, job->rank);
    } else if (envelope->which_body == Envelope_hold_tag) {
        prefill->queue.hold = envelope->hold.rank;
    } else if (envelope->which_body == Envelope_cancel_tag && queued) {
        end_job(prefill, queued);
    }
}

static bool has_work(const void *state) {
    return queue_has_work(&((const Prefill *)state)->queue);
}

/* After a pass that began at token `start` of the prompt. */
static void report_progress(Prefill *prefill, QueuedPrompt *queued, int start) {
    const Lease *lease = &queued->job.lease;
    int end = queued->prompt.computed;
    for (size_t i = 0; i < lease->snapshots_count; i++) {
        int position = lease->snapshots[i].position;
        if (position > start && position <= end)
            report(prefill, queued,
                   (PrefillDone){.computed = position, .slot_is_current = true, .goes_on = true});
    }
    if (end == queued->prompt.count)
        end_job(prefill, queued);
    else if (end > start)
        report(prefill, queued, (PrefillDone){.computed = end, .goes_on = true});
}

static void refuse_image(Prefill *prefill, QueuedPrompt *queued, const PromptImage *image,
                         const Error *error) {
    Envelope envelope = {.request = queued->request,
                         .which_body = Envelope_failure_tag,
                         .failure = {.bad_request = true, .image = 1 + image->number}};
    snprintf(envelope.failure.text, sizeof envelope.failure.text, "%.500s", error->text);
    bus_send(prefill->service->gateway, 0, &envelope, NULL, 0);
    queue_drop(&prefill->queue, queued);
}

static bool prepare_step(void *state) {
    Prefill *prefill = state;
    QueuedPrompt **pass = prefill->pass;
    uint64_t requests[MAX_PREFILL_BATCH];
    prefill->pass_count = queue_next_pass(&prefill->queue, pass);
    for (int i = 0; i < prefill->pass_count; i++)
        requests[i] = pass[i]->request;
    death_set_requests(requests, prefill->pass_count);
    Error error;
    const PromptImage *broken = prefiller_prepare(prefill->prefiller, &pass[0]->prompt, &error);
    if (broken)
        refuse_image(prefill, pass[0], broken, &error);
    return !broken;
}

static bool step(void *state, Error *error) {
    Prefill *prefill = state;
    Prompt *prompts[MAX_PREFILL_BATCH] = {0};
    int starts[MAX_PREFILL_BATCH], count = prefill->pass_count;
    for (int i = 0; i < count; i++) {
        prompts[i] = &prefill->pass[i]->prompt;
        starts[i] = prompts[i]->computed;
    }
    if (!prefiller_run(prefill->prefiller, prompts, count, error))
        return false;
    for (int i = 0; i < count; i++)
        report_progress(prefill, prefill->pass[i], starts[i]);
    return true;
}

static bool abandon(void *state, uint32_t keep) {
    queue_abandon(&((Prefill *)state)->queue, keep);
    return true;
}

static void *start(Service *service, const Model *model, Error *error) {
    int chunk_rows = prefill_chunk_rows(&service->options, &model->plan, model->backend);
    model->backend->max_replayed_launches = MAX_PREFILL_LAUNCHES;
    Prefill prefill = {service, prefiller_new(model, chunk_rows, error),
                       .queue.chunk_rows = chunk_rows};
    return prefill.prefiller ? xmemdup(&prefill, sizeof prefill) : NULL;
}

static void stop(void *state) {
    Prefill *prefill = state;
    queue_abandon(&prefill->queue, -1);
    prefiller_free(prefill->prefiller);
    free(prefill);
}

static bool run(Service *service, Error *error) {
    return worker_run(service,
                      &(WorkerKind){start, handle, has_work, step, abandon, .stop = stop,
                                    .prepare_step = prepare_step, .pooling = &pooling_worker},
                      error);
}

int main(int argc, char **argv) {
    return service_main(ROLE_PREFILL, argc, argv, run);
}
