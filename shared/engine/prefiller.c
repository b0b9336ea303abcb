#include "engine/prefiller.h"

#include "base/clock.h"
#include "base/profile.h"
#include "engine/scorer.h"
#include "engine/vision.h"
#include "model/batcher.h"
#include "model/forward.h"

enum { MARK_START, MARK_END };

struct Prefiller {
    const Model *model;
    Workspace workspace;
    Forward forward;
    Batcher batcher;
    /* [1 + chunk][hidden]: a spare vector, then the pass's output. Read from the top, it gives each
     * row the previous token's vector, as the MTP head wants, once hand_over() has mended the
     * seams. */
    float *hidden;
    float *zeros;   /* on the host: what precedes position 0 */
    Vision *vision; /* NULL without a tower */
    float *logits;  /* [scored_rows_at_once()][vocab] */
    Scorer scorer;
};

Prefiller *prefiller_new(const Model *model, int chunk_rows, Error *error) {
    Prefiller *p = xcalloc(1, sizeof *p);
    size_t width = model->plan.config.hidden;
    p->model = model;
    p->workspace.backend = model->backend;
    forward_init(&p->forward, model, &p->workspace, chunk_rows, 0);
    forward_check_attention(&p->forward);
    batcher_init(&p->batcher, &p->workspace, chunk_rows, MAX_PREFILL_BATCH);
    p->hidden = workspace_add(&p->workspace, 1 + chunk_rows, width * sizeof(float));
    p->logits = workspace_add(&p->workspace, scored_rows_at_once(&model->plan.config),
                              model->plan.config.vocab * sizeof(float));
    scorer_init(&p->scorer, &p->workspace, model->plan.config.vocab);
    if (plan_has_tower(&model->plan))
        p->vision = vision_new(model, &p->workspace, chunk_rows);
    p->zeros = xcalloc(width, sizeof(float));
    if (workspace_check(&p->workspace, error))
        return p;
    prefiller_free(p);
    return NULL;
}

void prefiller_free(Prefiller *p) {
    if (!p)
        return;
    vision_free(p->vision);
    batcher_free(&p->batcher);
    workspace_free(&p->workspace);
    free(p->zeros);
    free(p);
}

/* Images */

static Chunk next_chunk(const Prompt *prompt, int rows) {
    int start = prompt->computed;
    return (Chunk){prompt->ids, prompt->images, start, MIN(prompt->count, start + rows)};
}

bool prompt_has_image_within(const Prompt *prompt, int rows) {
    Chunk chunk = next_chunk(prompt, rows);
    for (int i = 0; i < prompt->images.count; i++)
        if (chunk_has_image(&chunk, &prompt->images.items[i]))
            return true;
    return false;
}

bool prompt_is_inside_image(const Prompt *prompt) {
    return prompt_has_image_within(prompt, 0);
}

static const PromptImage *missing_image(const Prefiller *p, const Prompt *prompt) {
    Chunk chunk = next_chunk(prompt, p->forward.max_rows);
    return p->vision ? vision_missing(p->vision, &chunk) : NULL;
}

const PromptImage *prefiller_prepare(Prefiller *p, Prompt *first, Error *error) {
    if (first->images.count && !p->vision) {
        error_format(error, "the server has started again without its vision tower");
        return first->images.items;
    }
    const PromptImage *image = missing_image(p, first);
    if (!image)
        return NULL;
    double start = clock_ms();
    bool ok = vision_open(p->vision, first->images, image, error);
    first->encode_ms += (float)(clock_ms() - start);
    return ok ? NULL : image;
}

static bool encode(const Prefiller *p, Prompt *prompt, Error *error) {
    Backend *backend = p->model->backend;
    double start = clock_ms();
    profile_begin("encode image", 0);
    prompt->images_encoded += vision_step(p->vision);
    bool ok = backend->finish(backend, error);
    profile_end();
    prompt->encode_ms += (float)(clock_ms() - start);
    return ok;
}

/* Passes */

static void add_prompt(Prefiller *p, const Prompt *prompt) {
    const Lease *lease = prompt->lease;
    int start = prompt->computed;
    int rows = MIN(prompt->count - start, p->forward.max_rows - p->batcher.batch.row_count);
    REQUIRE(rows > 0);
    Sequence *sequence = batcher_add_sequence(&p->batcher, lease->pages, start, lease->slot, false);
    sequence->rope_shift = prompt->rope_shift;
    if (start == lease->cached)
        sequence->source_slot = lease->source_slot;
    if (start == lease->cached && lease->partial_page >= 0)
        model_copy_page(p->model, lease->pages[start / PAGE_TOKENS], lease->partial_page);
    for (size_t i = 0; i < lease->snapshots_count; i++) {
        int row = lease->snapshots[i].position - 1 - start;
        if (row >= 0 && row < rows)
            sequence->snapshots[sequence->snapshot_count++] =
                (SnapshotPoint){sequence->first_row + row, lease->snapshots[i].slot};
    }
    batcher_add_chain(&p->batcher, prompt->ids + start, rows);
    Chunk chunk = next_chunk(prompt, rows);
    REQUIRE(!sequence->first_row || !prompt_has_image_within(prompt, rows));
    if (p->vision && prompt->images.count)
        vision_place(p->vision, &chunk, p->batcher.rows + sequence->first_row);
}

/* Comes before hand_over(), which overwrites some of the pass's output. */
static bool score(Prefiller *p, Prompt *prompt, const Sequence *sequence, Error *error) {
    size_t width = p->model->plan.config.hidden;
    const float *output = p->hidden + (1 + sequence->first_row) * width;
    int rows = MIN(sequence->row_count, prompt->scored_rows - prompt->computed);
    int step = scored_rows_at_once(&p->model->plan.config);
    for (int row = 0; row < rows; row += step) {
        Scoring scoring = {p->logits, .tokens = prompt->ids + prompt->computed + row + 1,
                           MIN(step, rows - row), prompt->vocab_limit, prompt->top_logprobs};
        forward_logits(&p->forward, &p->batcher.ops, output + row * width, scoring.count,
                       p->logits);
        batcher_run(&p->batcher);
        if (!scorer_run(&p->scorer, scoring, &prompt->logprobs, error))
            return false;
    }
    return true;
}

/* Takes the vector before the sequence from its source slot, and then gives its slots theirs. That
 * overwrites the last output of the sequence before, which must have been handed over already. */
static void hand_over(const Prefiller *p, const Sequence *sequence) {
    const Model *model = p->model;
    size_t width = model->plan.config.hidden;
    float *before = p->hidden + sequence->first_row * width, *output = p->hidden + width;
    if (plan_has_mtp(&model->plan) && sequence->source_slot == NO_SLOT)
        model->backend->write(model->backend, before, p->zeros, width * sizeof(float));
    else if (plan_has_mtp(&model->plan))
        model_copy_hidden(model, before, model_slot_hidden(model, sequence->source_slot));
    for (int i = 0; i < sequence->snapshot_count; i++)
        model_copy_hidden(model, model_slot_hidden(model, sequence->snapshots[i].slot),
                          output + sequence->snapshots[i].row * width);
    model_copy_hidden(model, model_slot_hidden(model, sequence->slot),
                      before + sequence->row_count * width);
}

/* Each bucket of lengths costs a GPU a graph, and its padding some arithmetic. A chunk of 1,024 has
 * 31, and none takes a pass from the decode GEMM. */
static int bucket_of(int rows) {
    if (rows <= MAX_TREE_NODES)
        return batcher_round_rows(rows);
    return ROUND_UP(rows, MAX(32, tuning_rows(rows) / 16));
}

bool prefiller_run(Prefiller *p, Prompt *const *prompts, int count, Error *error) {
    const ModelPlan *plan = &p->model->plan;
    Backend *backend = p->model->backend;
    Batcher *batcher = &p->batcher;
    if (missing_image(p, prompts[0]))
        return encode(p, prompts[0], error);
    profile_begin("chunk", 0);
    backend->mark(backend, MARK_START);
    batcher_begin(batcher);
    for (int s = 0; s < count; s++)
        add_prompt(p, prompts[s]);
    int tokens = batcher->batch.row_count;
    if (!backend->is_host) /* with graphs or without, so that both give the same bits */
        batcher_pad(batcher, MIN(bucket_of(tokens), p->forward.max_rows));
    const Batch *batch = batcher_send(batcher);
    if (count == 1)
        profile_describe("%d tokens after %d", tokens, prompts[0]->computed);
    else
        profile_describe("%d tokens of %d requests", tokens, count);
    Chunk first = next_chunk(prompts[0], p->forward.max_rows);
    p->forward.images = prompt_has_image_within(prompts[0], p->forward.max_rows)
                            ? vision_rows(p->vision, &first, tokens, batch->row_count)
                            : (ImageRows){0};

    forward_target(&p->forward, &batcher->ops, batch, p->hidden + plan->config.hidden);
    batcher_replay(batcher);
    bool ok = true;
    for (int s = 0; ok && s < count; s++)
        ok = score(p, prompts[s], &batcher->sequences[s], error);
    for (int s = 0; s < count; s++)
        hand_over(p, &batcher->sequences[s]);
    if (plan_has_mtp(plan)) {
        forward_mtp(&p->forward, &batcher->ops, batch, p->hidden, NULL, NULL);
        batcher_replay(batcher);
    }
    backend->mark(backend, MARK_END);
    ok = ok && backend->finish(backend, error);
    profile_end();
    for (int s = 0; ok && s < count; s++) {
        int rows = batcher->sequences[s].row_count;
        prompts[s]->computed += rows;
        prompts[s]->device_ms +=
            backend->ms_between(backend, MARK_START, MARK_END) * (float)rows / (float)tokens;
    }
    return ok;
}
