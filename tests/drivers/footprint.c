/* footprint [SHAPE] OPTION...
 *
 * What a prefill and a decode worker allocate on the GPU at a synthetic shape, by default
 * Qwen3.6-27B's, on an emulated device that runs nothing. Prints a line for each: the bytes
 * allocated, those that the cache's budget allows for them, and its allowance for the whole worker.
 */
#include "engine/budget.h"
#include "engine/prefiller.h"
#include "engine/sizes.h"
#include "model/device.h"
#include "model/load.h"
#include "model/synthetic.h"
#include "services/decode/decoder.h"

enum { CONTEXT = 32768 };

static Lease lease = {.partial_page = -1, .source_slot = NO_SLOT};
static int32_t ids[CONTEXT];

/* There are no results to check. */
static bool trust_products(Backend *self, const Matrix *matrix, int max_rows, Error *warning) {
    (void)self, (void)matrix, (void)max_rows, (void)warning;
    return true;
}

/* Both leave in `left` the device's free bytes at the worker's largest. */
typedef bool Exercise(const Model *model, const Options *options, size_t *left, Error *error);

static bool prefill(const Model *model, const Options *options, size_t *left, Error *error) {
    int chunk_rows = prefill_chunk_rows(options, &model->plan, model->backend);
    Prefiller *prefiller = prefiller_new(model, chunk_rows, error);
    bool ok = prefiller;
    for (int rows = 1; ok && rows < 2 * chunk_rows; rows *= 2)
        ok = prefiller_step(prefiller, &(Prompt){&lease, ids, CONTEXT, .computed = CONTEXT - rows},
                            error);
    Prompt prompts[MAX_PREFILL_BATCH], *batch[MAX_PREFILL_BATCH];
    for (int i = 0; i < MAX_PREFILL_BATCH; i++) {
        prompts[i] =
            (Prompt){&lease, ids, CONTEXT, .computed = CONTEXT - chunk_rows / MAX_PREFILL_BATCH};
        batch[i] = &prompts[i];
    }
    ok = ok && prefiller_run(prefiller, batch, MAX_PREFILL_BATCH, error);
    *left = model->backend->free_bytes(model->backend);
    prefiller_free(prefiller);
    return ok;
}

static void verify(Decoder *d, int trees, int nodes) {
    batcher_begin(&d->batcher);
    for (int i = 0; i < trees; i++) {
        batcher_add_sequence(&d->batcher, lease.pages, CONTEXT - nodes, 0, nodes > 1);
        batcher_add_blank_tree(&d->batcher, 0, nodes);
    }
    const Batch *batch = batcher_send(&d->batcher);
    forward_target(&d->forward, &d->batcher.ops, batch, d->hidden);
    forward_logits(&d->forward, &d->batcher.ops, d->hidden, batch->row_count, d->logits);
    ops_add(&d->batcher.ops,
            (Op){OP_TOP_K, .top_k = {d->logits, batch->row_count, d->model->plan.config.vocab,
                                     d->model->plan.config.vocab, MAX_TOP_K, NULL}});
    batcher_run(&d->batcher);
}

static bool decode(const Model *model, const Options *options, size_t *left, Error *error) {
    DraftPolicy policy = draft_policy(options, model);
    int streams = decode_streams(options, model->backend);
    Decoder *decoder = decoder_new(model, &policy, streams, error);
    if (!decoder)
        return false;
    verify(decoder, 1, policy.tree_rows);
    verify(decoder, streams, policy.pass_rows / streams);
    *left = model->backend->free_bytes(model->backend);
    decoder_free(decoder);
    return model->backend->finish(model->backend, error);
}

static bool report(Exercise *exercise, const char *shape, const Options *options, Error *error) {
    static Model model;
    ModelConfig config;
    model.backend = device_open(BACKEND_CUDA, options, error);
    if (!model.backend || !synthetic_config(shape, &config, error))
        return false;
    model.backend->check_gemms = trust_products;
    Checkpoint *checkpoint = checkpoint_random(&config, model.backend, options);
    model.plan = checkpoint->plan;
    checkpoint_close(checkpoint);
    bool ok = model_create_pools(&model, 1, 1, error);
    size_t before = model.backend->free_bytes(model.backend), left;
    ok = ok && exercise(&model, options, &left, error);
    if (ok) {
        Footprints all = budget_footprints(&model, options);
        Footprint allowed = exercise == prefill ? all.prefill : all.decode;
        printf("%zu %.0f %.0f\n", before - left, allowed.buffers, allowed.buffers + allowed.driver);
    }
    model_close(&model);
    return ok;
}

int main(int argc, char **argv) {
    Options options;
    Error error;
    int first = 1 + (argc > 1 && argv[1][0] != '-');
    const char *shape = first > 1 ? argv[1] : SYNTHETIC_27B;
    if (options_parse(&options, argc - first, argv + first, &error) &&
        report(prefill, shape, &options, &error) && report(decode, shape, &options, &error))
        return 0;
    log_error("%s", error.text);
    return 1;
}
