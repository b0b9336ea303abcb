#include "tests/unit/engine/rig.h"

#include <math.h>
#include <xxhash.h>

#include "base/memory.h"
#include "cpu/cpu.h"
#include "model/load.h"
#include "tests/unit/unit.h"

#define MUST(call) ck_assert_msg(call, "%s", error.text)

enum { RANDOM_TREE_NODES = 24 };

struct Rig {
    RigConfig config;
    Model model;
    Ledger *ledger;
    Prefiller *prefiller;
    Decoder *decoder;
    Call *calls; /* a request's number is its index */
};

/* A logit bias makes the decoder read each row that it samples from. */
static bool (*plain_read)(Backend *, void *, const void *, size_t, Error *);
static const float *logit_row;
static Buffer row_hashes;

static bool hashing_read(Backend *self, void *host, const void *device, size_t bytes,
                         Error *error) {
    bool ok = plain_read(self, host, device, bytes, error);
    if (host == logit_row) {
        float sum = 0;
        for (size_t i = 0; i < bytes / sizeof sum; i++)
            sum += logit_row[i];
        ck_assert(isfinite(sum));
        buffer_add(&row_hashes, &(uint64_t){XXH3_64bits(host, bytes)}, sizeof(uint64_t));
    }
    return ok;
}

static void on_lease(void *context, uint64_t request, const Lease *lease) {
    Call *call = &((Rig *)context)->calls[request];
    call->lease = *lease;
    call->cached = lease->cached;
    call->granted = true;
}

Rig *rig_open(const RigConfig *config) {
    Rig *rig = xcalloc(1, sizeof *rig);
    Model *model = &rig->model;
    Error error;
    Options options = {.quant = config->quant,
                       .kv_type = config->kv_type,
                       .speculation = config->tree.steps ? SPECULATION_MTP : SPECULATION_OFF};
    rig->config = *config;
    MUST(model->backend = cpu_backend_open(config->kernels, config->threads, &error));
    Checkpoint *checkpoint = checkpoint_open(config->folder, model->backend, &options, &error);
    MUST(checkpoint);
    model->plan = checkpoint->plan;
    MUST(model_create_pools(model, config->pages, config->slots, &error));
    MUST(checkpoint_load(checkpoint, model->backend, model->pools[POOL_WEIGHTS].base, 0, &error));
    checkpoint_close(checkpoint);
    for (int i = POOL_PAGES; i <= POOL_SLOTS; i++) /* NaNs, in every format */
        memset(model->pools[i].base, 0xFF, model->pools[i].handle.bytes);

    DraftPolicy policy = {.shape = model->plan.has_mtp ? config->tree : (TreeShape){0}};
    policy.shape.nodes = MAX(policy.shape.nodes, RANDOM_TREE_NODES);
    LedgerConfig ledger = {config->pages, config->slots, model->plan.delta_layers > 0,
                           config->reuse};
    rig->ledger = ledger_new(&ledger, on_lease, rig);
    MUST(rig->prefiller = prefiller_new(model, config->chunk, &error));
    MUST(rig->decoder = decoder_new(model, policy, RIG_STREAMS, &error));
    plain_read = model->backend->read;
    model->backend->read = hashing_read;
    return rig;
}

void rig_close(Rig *rig) {
    ck_assert_int_eq(ledger_spare_pages(rig->ledger), rig->config.pages);
    ck_assert_int_eq(ledger_spare_slots(rig->ledger), rig->config.slots);
    decoder_free(rig->decoder);
    prefiller_free(rig->prefiller);
    ledger_free(rig->ledger);
    model_close(&rig->model);
    free(rig);
}

const ModelConfig *rig_model(const Rig *rig) {
    return &rig->model.plan.config;
}

/* Streams are sampled in the batch's order, so each takes its hashes from the front. */
static void collect(Call *call) {
    size_t bytes = call->stream->news.tokens_count * sizeof(uint64_t);
    buffer_add(&call->logits, row_hashes.data, bytes);
    buffer_drop_front(&row_hashes, bytes);
    call->accepted += call->stream->news.accepted;
}

static void begin(Rig *rig, int request) {
    Call *call = &rig->calls[request];
    int count = (int)call->ids.count;
    Error error;
    Prompt prompt = {&call->lease, call->ids.ids, count, call->lease.cached};
    while (prompt.computed < count)
        MUST(prefiller_step(rig->prefiller, &prompt, &error));
    ledger_publish(rig->ledger, request, &(Publish){0}, call->ids.ids, count);

    DecodeJob job = {.lease = call->lease,
                     .prompt_length = count,
                     .max_tokens = call->max_tokens,
                     .vocab_limit = rig_model(rig)->vocab,
                     .sampling = {.temperature = call->temperature,
                                  .top_p = 1,
                                  .repetition_penalty = 1,
                                  .logit_bias_count = 1},
                     .stop_tokens_count = 1,
                     .stop_tokens = {call->stop_token}};
    call->stream = stream_new(request, &job, call->ids.ids, count);
    MUST(decoder_admit(rig->decoder, call->stream, &error));
    collect(call);
}

static int finish_ended(Rig *rig) {
    int finished = 0;
    for (int s = rig->decoder->count - 1; s >= 0; s--) {
        Stream *stream = rig->decoder->streams[s];
        if (!stream->ended)
            continue;
        Error error;
        MUST(decoder_retire(rig->decoder, stream, &error));
        IdList *ids = &rig->calls[stream->request].ids;
        ids_add(ids, stream->ids.ids + ids->count, stream->ids.count - ids->count);
        ledger_publish(rig->ledger, stream->request, &(Publish){true, true}, ids->ids,
                       stream_past(stream));
        stream_free(stream);
        finished++;
    }
    return finished;
}

/* A stretch of the true text, with wrong branches before, among and after its nodes. */
static void plant_tree(Stream *stream, const IdList *truth, int vocab, Random *random) {
    Tree *tree = &stream->tree;
    int nodes = 1 + random_below(random, RANDOM_TREE_NODES), tip = 0;
    size_t next = stream->ids.count;
    for (tree->count = 1; tree->count < nodes; tree->count++) {
        bool is_true = next < truth->count && random_below(random, 3) == 0;
        tree->parents[tree->count] = is_true ? tip : random_below(random, tree->count);
        tree->tokens[tree->count] = is_true ? truth->ids[next++] : random_below(random, vocab);
        tip = is_true ? tree->count : tip;
    }
}

static void run_round(Rig *rig, Random *random) {
    Decoder *decoder = rig->decoder;
    Error error;
    MUST(decoder_draft(decoder, &error));
    for (int s = 0; s < decoder->count; s++) {
        Stream *stream = decoder->streams[s];
        Call *call = &rig->calls[stream->request];
        if (stream->ids.count == call->ids.count + 1)
            call->first_guesses = stream->guesses;
        if (call->truth)
            plant_tree(stream, call->truth, rig_model(rig)->vocab, random);
    }
    MUST(decoder_verify(decoder, &error));
    for (int s = 0; s < decoder->count; s++)
        collect(&rig->calls[decoder->streams[s]->request]);
}

void rig_run(Rig *rig, Call *calls, int count, Random *random) {
    rig->calls = calls;
    logit_row = rig->decoder->engine.logit_row;
    for (int i = 0; i < count; i++) {
        calls[i].acquire.capacity = (int)calls[i].ids.count + calls[i].max_tokens;
        ledger_acquire(rig->ledger, i, &calls[i].acquire, calls[i].ids.ids,
                       (int)calls[i].ids.count);
    }
    for (int begun = 0, finished = 0; finished < count; finished += finish_ended(rig)) {
        bool may_begin = begun < count && calls[begun].granted && decoder_has_room(rig->decoder);
        ck_assert_msg(may_begin || rig->decoder->count > 0, "a call waits for ever");
        if (may_begin && (rig->decoder->count == 0 || random_below(random, 2)))
            begin(rig, begun++);
        else
            run_round(rig, random);
    }
}

void call_free(Call *call) {
    ids_free(&call->ids);
    buffer_free(&call->logits);
}
