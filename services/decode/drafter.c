#include "drafter.h"

#include "base/memory.h"
#include "worker/sizes.h"

DraftPolicy draft_policy(const Options *options, const Model *model) {
    if (decode_tree_rows(options, &model->plan) == 1)
        return (DraftPolicy){.shape.nodes = 1};
    if (options->draft_tree.nodes)
        return (DraftPolicy){.shape = options->draft_tree};
    /* On a GPU a pass costs the same for 1 row or 16. On a CPU each row costs arithmetic, and each
     * step a read of the output head, so only likely drafts pay. */
    DraftPolicy policy = {.shape = {.steps = 8, .top_k = 2, .nodes = AUTO_TREE_NODES}};
    if (model->backend->is_host) {
        policy.least_chain = 0.6f;
        policy.least_node = 0.3f;
    }
    return policy;
}

/* Adds the first `rows` of the rows that the stream is behind by. They overwrite those that the
 * last round made from draft hidden vectors. */
static void add_missing_rows(Engine *e, const Stream *stream, int rows) {
    int first = (int)stream->ids.count - stream->behind;
    batcher_add_sequence(&e->batcher, stream->job.lease.pages, first, NO_SLOT, false);
    batcher_add_chain(&e->batcher, stream->ids.ids + first, rows);
    for (int i = 0; i < rows; i++)
        ids_push(&e->gather, engine_lane_start(e, stream) + i);
}

void drafter_settle(Engine *e, const Stream *stream) {
    if (!e->model->plan.has_mtp || stream->behind < 2)
        return;
    batcher_begin(&e->batcher);
    add_missing_rows(e, stream, stream->behind - 1);
    forward_mtp(&e->forward, batcher_send(&e->batcher), e->carried, engine_send_gather(e), NULL);
}

/* Runs the batch so far, and leaves each sequence's last hidden vector in `chains`. */
static void run_step(Engine *e, const float *previous) {
    const Batch *batch = batcher_send(&e->batcher);
    forward_mtp(&e->forward, batch, previous, engine_send_gather(e), e->hidden);
    for (int s = 0; s < batch->sequence_count; s++) {
        const Sequence *sequence = &e->batcher.sequences[s];
        ids_push(&e->gather, sequence->first_row + sequence->row_count - 1);
    }
    forward_gather(&e->forward, e->hidden, engine_send_gather(e), batch->sequence_count, e->chains);
}

static bool wants_step(const DraftPolicy *policy, const Stream *stream) {
    const Guesses *guesses = &stream->guesses;
    float likelihood = 1;
    for (int step = 0; step < guesses->steps; step++)
        likelihood *= guesses->at[step][0].probability;
    int deepest = MIN(policy->shape.steps, MIN(policy->shape.nodes, stream->tokens_left) - 1);
    return guesses->steps < deepest && likelihood >= policy->least_chain;
}

/* Follows each stream's likeliest token, one step for all of them at a time. */
static bool run_chains(Engine *e, const DraftPolicy *policy, Stream *const *streams, int count,
                       Error *error) {
    Stream *active[MAX_BATCH];
    batcher_begin(&e->batcher);
    for (int s = 0; s < count; s++) {
        active[s] = streams[s];
        add_missing_rows(e, streams[s], streams[s]->behind);
    }
    int limit = streams[0]->job.vocab_limit, width = MIN(policy->shape.top_k, limit);
    for (const float *previous = e->carried; count > 0; previous = e->chains) {
        run_step(e, previous);
        if (!engine_rank(e, e->chains, count, width, limit, error))
            return false;
        batcher_begin(&e->batcher);
        int going_on = 0;
        for (int s = 0; s < count; s++) {
            Stream *stream = active[s];
            Guesses *guesses = &stream->guesses;
            const Candidate *best = e->best + (size_t)s * width;
            guesses->width = width;
            memcpy(guesses->at[guesses->steps++], best, width * sizeof *best);
            if (!wants_step(policy, stream))
                continue;
            batcher_add_sequence(&e->batcher, stream->job.lease.pages,
                                 stream_past(stream) + guesses->steps, NO_SLOT, false);
            batcher_add_chain(&e->batcher, &best->token, 1);
            ids_push(&e->gather, s);
            active[going_on++] = stream;
        }
        count = going_on;
    }
    return true;
}

bool drafter_draft(Engine *e, const DraftPolicy *policy, Stream *const *streams, int count,
                   Error *error) {
    for (int s = 0; s < count; s++)
        streams[s]->guesses.steps = 0;
    if (policy->shape.steps > 0 && !run_chains(e, policy, streams, count, error))
        return false;
    for (int s = 0; s < count; s++) {
        Stream *stream = streams[s];
        tree_grow(&stream->tree, stream->ids.ids[stream_past(stream)], &stream->guesses,
                  policy->shape.nodes, policy->least_node);
    }
    return true;
}
