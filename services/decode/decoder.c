#include "decoder.h"

#include "base/memory.h"

Decoder *decoder_new(const Model *model, DraftPolicy policy, int max_streams, Error *error) {
    Decoder *decoder = xcalloc(1, sizeof *decoder);
    decoder->policy = policy;
    if (engine_init(&decoder->engine, model, max_streams, policy.shape.nodes, error))
        return decoder;
    decoder_free(decoder);
    return NULL;
}

void decoder_free(Decoder *decoder) {
    engine_free(&decoder->engine);
    free(decoder);
}

static float *carried_vector(const Engine *e, const Stream *stream, int index) {
    return e->carried +
           (size_t)(engine_lane_start(e, stream) + index) * e->model->plan.config.hidden;
}

static int ranks_needed(const Stream *stream) {
    return MAX(1, sampler_needs_top(&stream->sampler));
}

/* Adds the token that `row` of the last engine_rank() gives, which ranked k a row. */
static bool choose_token(Engine *e, Stream *stream, size_t row, int k, Error *error) {
    Backend *backend = e->model->backend;
    Sampler *sampler = &stream->sampler;
    int position = (int)stream->ids.count;
    if (sampler_needs_top(sampler)) {
        stream_add_token(stream, sampler_choose_top(sampler, e->best + row * k, position));
        return true;
    }
    if (!backend->read(backend, e->logit_row, e->logits + row * e->model->plan.config.vocab,
                       sampler->vocab * sizeof(float), error))
        return false;
    stream_add_token(stream, sampler_choose_row(sampler, e->logit_row, position));
    return true;
}

static int free_lane(const Decoder *decoder) {
    uint64_t taken = 0;
    for (int s = 0; s < decoder->count; s++)
        taken |= 1ULL << decoder->streams[s]->lane;
    return __builtin_ctzll(~taken);
}

bool decoder_admit(Decoder *decoder, Stream *stream, Error *error) {
    Engine *e = &decoder->engine;
    REQUIRE(decoder_has_room(decoder));
    stream->lane = free_lane(decoder);
    stream->behind = 1;
    stream->news = (Generated){0};
    decoder->streams[decoder->count++] = stream;

    float *hidden = carried_vector(e, stream, 0);
    model_copy_hidden(e->model, hidden, model_slot_hidden(e->model, stream->job.lease.slot));
    int k = ranks_needed(stream);
    return engine_rank(e, hidden, 1, k, stream->job.vocab_limit, error) &&
           choose_token(e, stream, 0, k, error);
}

static const Batch *send_trees(Decoder *decoder) {
    Batcher *batcher = &decoder->engine.batcher;
    batcher_begin(batcher);
    for (int s = 0; s < decoder->count; s++) {
        const Stream *stream = decoder->streams[s];
        const Tree *tree = &stream->tree;
        /* A lone root is always accepted, so it runs as a chain and needs no commit. */
        batcher_add_sequence(batcher, stream->job.lease.pages, stream_past(stream),
                             stream->job.lease.slot, tree->count > 1);
        for (int node = 0; node < tree->count; node++)
            batcher_add_row(batcher, tree->tokens[node], tree->parents[node]);
    }
    return batcher_send(batcher);
}

/* Walks down from the root for as long as the chosen token is one of the drafts. */
static bool accept_path(Engine *e, Stream *stream, int first_row, int k, Path *path, Error *error) {
    stream->news = (Generated){.rounds = 1, .drafted = stream->tree.count - 1};
    path->length = 0;
    for (int node = 0; node >= 0 && !stream->ended;) {
        path->rows[path->length++] = first_row + node;
        if (!choose_token(e, stream, first_row + node, k, error))
            return false;
        node = tree_find_child(&stream->tree, node, stream->ids.ids[stream_past(stream)]);
    }
    stream->news.accepted = path->length - 1;
    stream->behind = path->length;
    ids_add(&e->gather, path->rows, path->length);
    forward_gather(&e->forward, e->hidden, engine_send_gather(e), path->length,
                   carried_vector(e, stream, 0));
    return true;
}

bool decoder_draft(Decoder *decoder, Error *error) {
    return drafter_draft(&decoder->engine, &decoder->policy, decoder->streams, decoder->count,
                         error);
}

bool decoder_verify(Decoder *decoder, Error *error) {
    Engine *e = &decoder->engine;
    const Batch *batch = send_trees(decoder);
    forward_target(&e->forward, batch, e->hidden);
    int k = 1;
    for (int s = 0; s < decoder->count; s++)
        k = MAX(k, ranks_needed(decoder->streams[s]));
    /* The limit comes from the tokenizer, so all streams have the same. */
    if (!engine_rank(e, e->hidden, batch->row_count, k, decoder->streams[0]->job.vocab_limit,
                     error))
        return false;

    Path paths[MAX_BATCH];
    for (int s = 0; s < decoder->count; s++) {
        const Sequence *sequence = &e->batcher.sequences[s];
        if (!accept_path(e, decoder->streams[s], sequence->first_row, k, &paths[s], error))
            return false;
        if (!sequence->is_tree)
            paths[s].length = 0;
    }
    if (batch->has_tree) {
        e->model->backend->write(e->model->backend, e->paths, paths, decoder->count * sizeof(Path));
        forward_commit(&e->forward, batch, e->paths);
    }
    return true;
}

bool decoder_retire(Decoder *decoder, Stream *stream, Error *error) {
    Engine *e = &decoder->engine;
    int kept = 0;
    for (int s = 0; s < decoder->count; s++)
        if (decoder->streams[s] != stream)
            decoder->streams[kept++] = decoder->streams[s];
    decoder->count = kept;

    drafter_settle(e, stream);
    model_copy_hidden(e->model, model_slot_hidden(e->model, stream->job.lease.slot),
                      carried_vector(e, stream, stream->behind - 1));
    return e->model->backend->finish(e->model->backend, error);
}
