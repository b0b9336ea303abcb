#include "engine/pooler.h"

#include "base/profile.h"
#include "model/batcher.h"
#include "model/forward.h"

enum { MARK_START, MARK_END };

struct Pooler {
    Model model; /* with this process's pages */
    Workspace workspace;
    Forward forward;
    Batcher batcher;
    int chunk_rows, pass_rows;
    int32_t *pages; /* 0, 1, 2 and so on */
    int page_count;

    IdList indices; /* on the host: the arrays of `texts`, and `pooled_rows` */
    int32_t *device_indices;
    PackedTexts texts;
    const int32_t *pooled_rows; /* the first or last row of each input */
    float *hidden;              /* [rows][hidden], of a decoder */
    float *pooled;              /* [inputs][hidden] */
    float *vectors;             /* the same, on the host */

    float *direction, bias; /* a reranker's logit is bias + direction . vector */

    /* How far the inputs have come */
    size_t first_id; /* of the first that is not done */
    int computed;    /* its tokens that have their KV */
    int next_layer;  /* of an encoder's pass */
};

static const ModelConfig *config_of(const Pooler *p) {
    return &p->model.plan.config;
}

/* Packing */

/* Only the first input of a pass may be cut, since only its pages are the same in the next. */
static void pack(Pooler *p, const PoolProgress *progress) {
    Batcher *batcher = &p->batcher;
    bool is_encoder = config_of(p)->is_encoder;
    const int32_t *ids = progress->inputs.ids + p->first_id;
    batcher_begin(batcher);
    for (int i = progress->done, page = 0; i < progress->inputs.count; i++) {
        int length = progress->inputs.headers[i].length;
        int past = i == progress->done ? p->computed : 0, rows = length - past;
        int pages = is_encoder ? 0 : CEIL_DIV(length, PAGE_TOKENS);
        int room = p->pass_rows - batcher->batch.row_count;
        if (i > progress->done && (rows > room || page + pages > p->page_count ||
                                   batcher->batch.sequence_count == batcher->max_sequences))
            break;
        batcher_add_sequence(batcher, p->pages + page, past, NO_SLOT, false);
        batcher_add_chain(batcher, ids + past, is_encoder ? rows : MIN(rows, room));
        page += pages;
        ids += length;
    }
}

static void add_index(Pooler *p, int32_t index) {
    ids_add(&p->indices, &index, 1);
}

static const int32_t *next_array(const Pooler *p) {
    return p->device_indices + p->indices.count;
}

/* RoBERTa gives its padding token a position of its own, wherever it stands, and has no second
 * token type. */
static void add_encoder_indices(Pooler *p, const InputHeader *headers) {
    const ModelConfig *config = config_of(p);
    const Row *rows = p->batcher.rows, *end = rows + p->batcher.batch.row_count;
    int padding = config->first_position - 1, position = 0;
    p->texts.positions = next_array(p);
    for (const Row *row = rows; row < end; row++) {
        position = row->index ? position : config->first_position;
        add_index(p, row->token == padding ? padding : position++);
    }
    bool has_second = config->token_types > 1 && !config->first_position;
    p->texts.token_types = next_array(p);
    for (const Row *row = rows; row < end; row++)
        add_index(p, has_second && row->index >= headers[row->sequence].second);
}

static void send_pass(Pooler *p, const PoolProgress *progress) {
    const Batch *batch = batcher_send(&p->batcher);
    const Sequence *sequences = p->batcher.sequences;
    bool takes_last = config_of(p)->pipeline.pooling == POOLING_LAST;
    p->indices.count = 0;
    p->texts.starts = next_array(p);
    for (int s = 0; s < batch->sequence_count; s++)
        add_index(p, sequences[s].first_row);
    add_index(p, batch->row_count);
    p->pooled_rows = next_array(p);
    for (int s = 0; s < batch->sequence_count; s++)
        add_index(p, sequences[s].first_row + (takes_last ? sequences[s].row_count - 1 : 0));
    if (config_of(p)->is_encoder)
        add_encoder_indices(p, progress->inputs.headers + progress->done);
    p->model.backend->write(p->model.backend, p->device_indices, p->indices.ids,
                            p->indices.count * sizeof(int32_t));
}

/* Passes */

/* Both give the hidden vectors, or NULL if there is more to do before them. */
static const float *add_encoder_step(Pooler *p) {
    const Batch *batch = &p->batcher.batch;
    int layers = config_of(p)->layers, first = p->next_layer;
    int end = MIN(first + MAX(layers * p->chunk_rows / batch->row_count, 1), layers);
    forward_encoder(&p->forward, &p->batcher.ops, batch, &p->texts, first, end);
    p->next_layer = end % layers;
    return p->next_layer ? NULL : p->forward.residual;
}

static const float *add_decoder_step(Pooler *p, int first_length) {
    forward_target(&p->forward, &p->batcher.ops, &p->batcher.batch, p->hidden);
    p->computed = (p->computed + p->batcher.sequences->row_count) % first_length;
    return p->computed ? NULL : p->hidden;
}

/* Gives where each input's vector will be. A mean is still a sum. */
static const float *add_pooling(Pooler *p, const float *hidden) {
    const ModelConfig *config = config_of(p);
    GatherOp op = {.table = hidden,
                   .output = p->pooled,
                   .rows = p->batcher.batch.sequence_count,
                   .width = config->hidden};
    if (config->pipeline.pooling == POOLING_MEAN)
        op.starts = p->texts.starts;
    else
        op.indices = p->pooled_rows;
    ops_add(&p->batcher.ops, (Op){OP_GATHER, .gather = op});
    return forward_pooler(&p->forward, &p->batcher.ops, p->pooled, op.rows);
}

static double dot(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

/* sentence-transformers normalises a vector before it cuts it. */
static void write_result(const Pooler *p, const float *vector, int length, float *result) {
    const ModelConfig *config = config_of(p);
    const Pipeline *pipeline = &config->pipeline;
    if (pipeline->task == TASK_RERANK) {
        *result = (float)(1 / (1 + exp(-(p->bias + dot(p->direction, vector, config->hidden)))));
        return;
    }
    double divisor = pipeline->normalizes ? fmax(sqrt(dot(vector, vector, config->hidden)), 1e-12)
                     : pipeline->pooling == POOLING_MEAN ? length
                                                         : 1;
    for (int i = 0, width = pooling_width(config); i < width; i++)
        result[i] = (float)(vector[i] / divisor);
}

static bool take_results(Pooler *p, const float *pooled, PoolProgress *progress, Error *error) {
    Backend *backend = p->model.backend;
    size_t count = p->batcher.batch.sequence_count, hidden = config_of(p)->hidden;
    if (!backend->read(backend, p->vectors, pooled, count * hidden * sizeof(float), error))
        return false;
    size_t width = pooling_width(config_of(p));
    for (size_t s = 0; s < count; s++, progress->done++) {
        REQUIRE(progress->done < progress->inputs.count);
        int length = progress->inputs.headers[progress->done].length;
        write_result(p, p->vectors + s * hidden, length,
                     progress->results + progress->done * width);
        p->first_id += length;
    }
    if (progress->done == progress->inputs.count)
        pooler_drop(p);
    return true;
}

bool pooler_step(Pooler *p, PoolProgress *progress, Error *error) {
    Backend *backend = p->model.backend;
    const Batch *batch = &p->batcher.batch;
    profile_begin("chunk", 0);
    backend->mark(backend, MARK_START);
    if (!p->next_layer) {
        pack(p, progress);
        send_pass(p, progress);
    }
    profile_describe("%d tokens of %d inputs", batch->row_count, batch->sequence_count);
    const float *hidden =
        config_of(p)->is_encoder
            ? add_encoder_step(p)
            : add_decoder_step(p, progress->inputs.headers[progress->done].length);
    const float *pooled = hidden ? add_pooling(p, hidden) : NULL;
    batcher_run(&p->batcher);
    backend->mark(backend, MARK_END);
    bool ok = pooled ? take_results(p, pooled, progress, error) : backend->finish(backend, error);
    profile_end();
    progress->device_ms += ok ? backend->ms_between(backend, MARK_START, MARK_END) : 0;
    return ok;
}

void pooler_drop(Pooler *p) {
    p->first_id = p->computed = p->next_layer = 0;
}

bool pooler_check(const Pooler *p, const PackedInputs *inputs, Error *error) {
    int vocab = config_of(p)->vocab, longest = p->model.plan.longest_input;
    for (int i = 0; i < inputs->count; i++)
        if (inputs->headers[i].length < 1 || inputs->headers[i].length > longest)
            return error_set(error, "an input has %d tokens, and the model takes from 1 to %d",
                             inputs->headers[i].length, longest);
    for (size_t i = 0; i < inputs->tokens; i++)
        if (inputs->ids[i] < 0 || inputs->ids[i] >= vocab)
            return error_set(error, "token %d is outside the model's vocabulary of %d",
                             inputs->ids[i], vocab);
    return true;
}

/* Starting */

/* A classifier's one row, or the head's row for "yes" less that for "no". */
static bool read_direction(Pooler *p, Error *error) {
    const ModelPlan *plan = &p->model.plan;
    const Pipeline *pipeline = &plan->config.pipeline;
    Backend *backend = p->model.backend;
    int hidden = plan->config.hidden;
    batcher_begin(&p->batcher);
    batcher_add_sequence(&p->batcher, p->pages, 0, NO_SLOT, false);
    batcher_add_chain(&p->batcher, (int32_t[]){pipeline->yes, pipeline->no}, 2);
    op_run(backend, (Op){OP_EMBED, .embed = {forward_head(&p->forward), batcher_send(&p->batcher),
                                             .output = p->pooled}});
    if (!backend->read(backend, p->vectors, p->pooled, 2 * sizeof(float) * hidden, error))
        return false;
    p->direction = xcalloc(hidden, sizeof(float));
    for (int i = 0; i < hidden; i++)
        p->direction[i] = p->vectors[i] - (pipeline->reads_logits ? p->vectors[hidden + i] : 0);
    const char *bias = (char *)p->model.pools[POOL_WEIGHTS].base + plan->encoder.head_bias.offset;
    return !plan->encoder.head_bias.rows ||
           backend->read(backend, &p->bias, bias, sizeof p->bias, error);
}

/* So that a worker joins only with a device that has run its kernels. */
static bool warm_up(Pooler *p, Error *error) {
    AUTO_FREE float *result = xcalloc(pooling_width(config_of(p)), sizeof *result);
    PoolProgress progress = {{&(InputHeader){1, 1, 1}, &(int32_t){0}, 1, 1}, .results = result};
    while (!progress.done)
        if (!pooler_step(p, &progress, error))
            return false;
    return true;
}

Pooler *pooler_new(const Model *model, const Options *options, Error *error) {
    const ModelPlan *plan = &model->plan;
    Pooler *p = xcalloc(1, sizeof *p);
    Workspace *workspace = &p->workspace;
    p->model = *model;
    workspace->backend = model->backend;
    p->chunk_rows = prefill_chunk_rows(options, plan, model->backend);
    p->pass_rows = pooling_pass_rows(options, plan, model->backend);
    p->page_count = lease_least_pages(plan->longest_input);
    p->pages = xcalloc(p->page_count, sizeof *p->pages);
    for (int i = 0; i < p->page_count; i++)
        p->pages[i] = i;

    int rows = pooling_most_rows(options, plan, model->backend, plan->longest_input);
    int inputs = plan->config.is_encoder ? MAX_ENCODER_BATCH : MAX_POOLING_DECODER_BATCH;
    size_t vector_bytes = plan->config.hidden * sizeof(float);
    forward_init(&p->forward, &p->model, workspace, rows, 0);
    forward_check_attention(&p->forward);
    batcher_init(&p->batcher, workspace, rows, inputs);
    p->device_indices = workspace_add(workspace, 2 * (rows + inputs) + 1, sizeof(int32_t));
    p->pooled = workspace_add(workspace, inputs, vector_bytes);
    p->vectors = xcalloc(inputs, vector_bytes);
    if (!plan->config.is_encoder) {
        KvPool kv = model_kv(model);
        p->model.pools[POOL_PAGES].base =
            workspace_add(workspace, p->page_count, kv_page_bytes(&kv));
        p->hidden = workspace_add(workspace, rows, vector_bytes);
    }
    if (workspace_check(workspace, error) &&
        (plan->config.pipeline.task != TASK_RERANK || read_direction(p, error)) &&
        (model->backend->is_host || warm_up(p, error)))
        return p;
    pooler_free(p);
    return NULL;
}

void pooler_free(Pooler *p) {
    if (!p)
        return;
    batcher_free(&p->batcher);
    workspace_free(&p->workspace);
    ids_free(&p->indices);
    free(p->pages);
    free(p->vectors);
    free(p->direction);
    free(p);
}
