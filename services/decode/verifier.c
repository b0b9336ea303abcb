#include "verifier.h"

#include <string.h>

#include "backend/sampling.h"
#include "base/memory.h"

enum { RESULT_BYTES = sizeof(Path) + sizeof(Chosen) };

void verifier_init(Verifier *verifier, Workspace *workspace, float *logits, int rows, int vocab,
                   int max_streams) {
    *verifier = (Verifier){.backend = workspace->backend,
                           .op = {.logits = logits, .stride = vocab},
                           .paths = xcalloc(max_streams, RESULT_BYTES)};
    verifier->settings =
        workspace_add(workspace, max_streams, sizeof(Sampler) + vocab * sizeof(Alteration));
    verifier->results = workspace_add(workspace, max_streams, RESULT_BYTES);
    verifier->masks = workspace_add(workspace, rows, (1 + CEIL_DIV(vocab, 32)) * sizeof(uint32_t));
    verifier->spare_logits = workspace_add(workspace, rows, vocab * sizeof(float));
    scorer_init(&verifier->scorer, workspace, vocab);
    verifier->op.ranked = workspace_add(workspace, rows, MAX_TOP_K * sizeof(Candidate));
}

void verifier_free(Verifier *verifier) {
    buffer_free(&verifier->staging);
    free(verifier->paths);
}

void verifier_prepare(Verifier *verifier, Stream *const *streams, int count) {
    AcceptOp *op = &verifier->op;
    verifier->count = count;
    op->limit = streams[0]->job.vocab_limit; /* the tokenizer's, so the same for all */
    op->k = 1;
    op->alters = false;
    op->masks = NULL;
    op->samplers = (const Sampler *)verifier->settings;
    op->alterations = (const Alteration *)(op->samplers + count);
    op->paths = (Path *)verifier->results;
    op->chosen = (Chosen *)(op->paths + count);

    bool wants_raw = false;
    buffer_truncate(&verifier->staging, 0);
    for (int s = 0, alterations = 0; s < count; s++) {
        Sampler sampler = stream_sampler(streams[s]);
        sampler.first_alteration = alterations;
        alterations += sampler.alteration_count;
        buffer_add(&verifier->staging, &sampler, sizeof sampler);
        int kept = kept_count(&sampler, op->limit);
        op->k = kept <= MAX_TOP_K ? MAX(op->k, kept) : op->k;
        op->alters |= sampler.alteration_count || has_penalties(&sampler);
        op->masks = stream_needs_masks(streams[s]) ? verifier->masks : op->masks;
        wants_raw |= streams[s]->job.logprobs;
    }
    for (int s = 0; s < count; s++) {
        const Buffer *alterations = &streams[s]->alterations;
        buffer_add(&verifier->staging, alterations->data, alterations->length);
    }
    verifier->backend->write(verifier->backend, verifier->settings, verifier->staging.data,
                             verifier->staging.length);
    verifier->raw_logits =
        wants_raw && (op->alters || op->masks) ? verifier->spare_logits : op->logits;
}

static void mask_stops(uint32_t *mask, const int32_t *tokens, int count, int limit) {
    for (int i = 0; i < count; i++)
        if (tokens[i] >= 0 && tokens[i] < limit)
            mask[tokens[i] / 32] &= ~(1u << tokens[i] % 32);
}

/* Fills `mask` with what is `allowed`, or NULL for all, less the tokens that would end the reply.
 * False if that leaves none. */
static bool mask_ending(const DecodeJob *job, const uint32_t *allowed, uint32_t *mask) {
    int limit = job->vocab_limit, token = 0;
    for (int i = 0; i < CEIL_DIV(limit, 32); i++)
        mask[i] = allowed ? allowed[i] : UINT32_MAX;
    mask_stops(mask, job->stop_tokens, job->stop_tokens_count, limit);
    mask_stops(mask, job->own_stop_tokens, job->own_stop_tokens_count, limit);
    while (token < limit && !is_allowed(mask, token))
        token++;
    return token < limit;
}

/* A node that the constraint refuses is never reached, so it and those below it need no mask. */
static void add_masks(Buffer *masks, const Row *rows, const Sequence *sequence, Stream *stream,
                      size_t mask_bytes) {
    Constraint *constraint = stream->constraint;
    ConstraintState states[MAX_TREE_NODES] = {stream->state};
    bool reachable[MAX_TREE_NODES] = {true};
    int owed[MAX_TREE_NODES] = {stream_tokens_owed(stream)};
    AUTO_FREE uint32_t *unending = owed[0] > 0 ? xmalloc(mask_bytes) : NULL;
    for (int node = 0; node < sequence->row_count; node++) {
        int row = sequence->first_row + node, parent = rows[row].parent - sequence->first_row;
        if (node > 0) {
            states[node] = states[parent];
            owed[node] = owed[parent] - 1;
            reachable[node] =
                reachable[parent] &&
                (!constraint || constraint_step(constraint, &states[node], rows[row].token));
        }
        if (!reachable[node])
            continue;
        const uint32_t *mask = constraint ? constraint_mask(constraint, states[node]) : NULL;
        if (unending && owed[node] > 0 && mask_ending(&stream->job, mask, unending))
            mask = unending;
        if (mask) {
            ((uint32_t *)masks->data)[row] = (uint32_t)(masks->length / sizeof *mask);
            buffer_add(masks, mask, mask_bytes);
        }
    }
}

void verifier_send_masks(Verifier *verifier, const Batcher *batcher, Stream *const *streams) {
    Buffer *masks = &verifier->staging;
    size_t index_bytes = batcher->batch.row_count * sizeof(uint32_t);
    buffer_truncate(masks, 0);
    memset(buffer_extend(masks, index_bytes), 0, index_bytes);
    for (int s = 0; s < verifier->count; s++)
        if (stream_needs_masks(streams[s]))
            add_masks(masks, batcher->rows, &batcher->sequences[s], streams[s],
                      CEIL_DIV(verifier->op.limit, 32) * sizeof(uint32_t));
    verifier->backend->write(verifier->backend, verifier->masks, masks->data, masks->length);
}

const Path *verifier_add(Verifier *verifier, OpList *ops, const Batch *batch) {
    size_t bytes = sizeof(float) * batch->row_count * verifier->op.stride;
    if (verifier->raw_logits != verifier->op.logits)
        ops_add(ops, (Op){OP_COPY, .copy = {verifier->spare_logits, verifier->op.logits, bytes}});
    verifier->op.batch = batch;
    ops_add(ops, (Op){OP_ACCEPT, .accept = verifier->op});
    return verifier->op.paths;
}

bool verifier_fetch(Verifier *verifier, Error *error) {
    verifier->chosen = (const Chosen *)(verifier->paths + verifier->count);
    return verifier->backend->read(verifier->backend, verifier->paths, verifier->results,
                                   (size_t)verifier->count * RESULT_BYTES, error);
}

bool verifier_score(const Verifier *verifier, Stream *stream, const int32_t *rows, Error *error) {
    const DecodeJob *job = &stream->job;
    if (!job->logprobs)
        return true;
    buffer_truncate(&stream->logprobs, 0);
    return scorer_run(&verifier->scorer,
                      (Scoring){verifier->raw_logits, rows, stream->news.tokens,
                                stream->news.tokens_count, job->vocab_limit, job->top_logprobs},
                      &stream->logprobs, error);
}
