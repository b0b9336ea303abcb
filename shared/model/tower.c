/* A tile goes through stages: its embedding, two for each layer, and the projector. A stage goes a
 * block of rows at a time. Only attention reads other rows, and only the keys and values that the
 * stage before has written, so a token's bits don't depend on the blocks or the steps. */
#include "model/tower.h"

#include "base/memory.h"
#include "model/tower_type.h"

/* Attention packs all the keys again for each block, so a short block wastes time. */
enum { LEAST_BLOCK = 256, HOST_BLOCK = 1024, GPU_BLOCK = 4096 };
enum { TAPS = 4 }; /* of the bilinear interpolation between learned positions */

typedef struct {
    /* For the whole tile */
    float *residual, *qkv, *rotary;
    int32_t *starts;
    /* For a block */
    float *mixed, *inner; /* the second holds pixels and the projector's layers too */
    float *tokens, *ordered, *tap_weights;
    int32_t *indices; /* of taps, or of the ring's rows */
} TowerBuffers;

struct Tower {
    const TowerPlan *plan;
    Forward forward;    /* of a block */
    ModelConfig config; /* has only the epsilon */
    OpList ops;
    TowerBuffers buffers;
    void *staging; /* on the host, for a block */
    double step_flops;

    const Tiles *tiles;
    float *ring;
    int ring_rows, first_row;
    int patches, block; /* rows in a tile, and in a block */
    int tile, stage, row;
};

/* Memory */

static int most_patches(const TowerConfig *c) {
    return processor_tile_tokens(&c->processor) * tower_token_patches(c);
}

/* In whole tokens. */
static int largest_block(const Model *model) {
    const TowerConfig *c = &model->plan.tower.config;
    int rows = ROUND_UP(model->backend->is_host ? HOST_BLOCK : GPU_BLOCK, tower_token_patches(c));
    return MIN(rows, most_patches(c));
}

static int inner_width(const TowerPlan *t) {
    int widest = MAX(t->patches.columns, t->layers[0].mlp_out.columns);
    return MAX(widest, t->config.hidden);
}

/* Adds to *bytes, and with no workspace does no more. */
static void *take(Workspace *workspace, size_t rows, size_t width, size_t *bytes) {
    *bytes += rows * width * sizeof(float);
    return workspace && width ? workspace_add(workspace, rows, width * sizeof(float)) : NULL;
}

static size_t allocate(const Model *model, Workspace *workspace, TowerBuffers *a) {
    const TowerPlan *t = &model->plan.tower;
    const TowerConfig *c = &t->config;
    size_t patches = most_patches(c), block = largest_block(model), d = c->hidden, bytes = 0;
    a->residual = take(workspace, patches, d, &bytes);
    a->qkv = take(workspace, patches, 3 * d, &bytes);
    a->rotary = take(workspace, patches, c->rope_theta ? d / c->heads : 0, &bytes);
    a->starts = take(workspace, 1, 2, &bytes);
    a->mixed = take(workspace, block, d, &bytes);
    a->inner = take(workspace, block, inner_width(t), &bytes);
    a->tokens = take(workspace, block / tower_token_patches(c), c->output, &bytes);
    a->ordered = take(workspace, block, model->plan.ordered_columns, &bytes);
    a->tap_weights = take(workspace, block, TAPS, &bytes);
    a->indices = take(workspace, block, TAPS, &bytes);
    return bytes;
}

static size_t staging_bytes(const Model *model) {
    size_t width = MAX(model->plan.tower.patches.columns, MAX_ENCODER_HEAD_DIM);
    return largest_block(model) * width * sizeof(float);
}

/* The backend has its own copies of a block's widest input, and of the keys and values. */
size_t tower_bytes(const Model *model) {
    const TowerPlan *t = &model->plan.tower;
    size_t copies = (size_t)largest_block(model) * inner_width(t) +
                    (size_t)most_patches(&t->config) * 2 * t->config.hidden;
    return allocate(model, NULL, &(TowerBuffers){0}) + staging_bytes(model) +
           copies * sizeof(float);
}

Tower *tower_new(const Model *model, Workspace *workspace, double step_flops) {
    const TowerPlan *t = &model->plan.tower;
    const LayerPlan *l = t->layers;
    Tower *tower = xmalloc(sizeof *tower);
    *tower = (Tower){t, .config.epsilon = t->config.epsilon,
                     .staging = xmalloc(staging_bytes(model)), .step_flops = step_flops};
    allocate(model, workspace, &tower->buffers);
    int rows = largest_block(model), tokens = rows / tower_token_patches(&t->config);
    tower->forward = (Forward){model, rows, .projected = tower->buffers.inner,
                               .mixed = tower->buffers.mixed, .ordered = tower->buffers.ordered};
    const Weight matrices[] = {t->patches, l->qkv_proj[0], l->o_proj, l->mlp_in[0], l->mlp_out};
    for (size_t i = 0; !workspace->missing_bytes && i < COUNT_OF(matrices); i++)
        forward_check_gemm(&tower->forward, matrices[i], rows);
    for (size_t i = 0; !workspace->missing_bytes && i < COUNT_OF(t->projector); i++)
        forward_check_gemm(&tower->forward, t->projector[i], tokens);
    return tower;
}

void tower_free(Tower *tower) {
    if (!tower)
        return;
    ops_free(&tower->ops);
    free(tower->staging);
    free(tower);
}

/* What the host gives a block */

static void send(const Tower *tower, void *device, size_t words) {
    Backend *backend = tower->forward.model->backend;
    backend->write(backend, device, tower->staging, words * sizeof(float));
}

static PatchPlace place_of(const Tower *tower, int row) {
    return patch_place(&tower->plan->config.processor, &tower->tiles->layout, tower->row + row);
}

static void send_pixels(const Tower *tower, int rows) {
    const TowerConfig *c = &tower->plan->config;
    size_t width = tower->plan->patches.columns, used = tower_patch_values(c);
    float *values = tower->staging;
    for (int row = 0; row < rows; row++, values += width) {
        tiles_read_patch(&c->processor, tower->tiles, tower->tile, tower->row + row, c->frames,
                         values);
        memset(values + used, 0, (width - used) * sizeof *values);
    }
    send(tower, tower->buffers.inner, rows * width);
}

/* The two learned positions around patch `at` of `count`, where the ends meet the ends. */
typedef struct {
    int indices[2];
    float weights[2];
} AxisTaps;

static AxisTaps taps_at(int at, int count, int side) {
    float place = (float)at * (float)(side - 1) / (float)MAX(count - 1, 1);
    int before = (int)place;
    float past = place - (float)before;
    return (AxisTaps){{before, MIN(before + 1, side - 1)}, {1 - past, past}};
}

static void send_taps(const Tower *tower, int rows) {
    const TowerConfig *c = &tower->plan->config;
    const ImageLayout *layout = &tower->tiles->layout;
    Backend *backend = tower->forward.model->backend;
    size_t count = (size_t)rows * TAPS;
    int32_t *indices = tower->staging;
    float *weights = (float *)tower->staging + count;
    for (int row = 0; row < rows; row++) {
        PatchPlace place = place_of(tower, row);
        AxisTaps x = taps_at(place.x, layout->across * c->processor.merge, c->side),
                 y = taps_at(place.y, layout->down * c->processor.merge, c->side);
        for (int i = 0; i < TAPS; i++) {
            indices[row * TAPS + i] = y.indices[i / 2] * c->side + x.indices[i % 2];
            weights[row * TAPS + i] = y.weights[i / 2] * x.weights[i % 2];
        }
    }
    send(tower, tower->buffers.indices, count);
    backend->write(backend, tower->buffers.tap_weights, weights, count * sizeof *weights);
}

/* The first half of a head's pairs turns with the patch's row, and the second with its column. */
static void send_rotary(const Tower *tower, int rows) {
    const TowerConfig *c = &tower->plan->config;
    size_t dim = c->hidden / c->heads, pairs = dim / 2, each = pairs / 2;
    float frequencies[MAX_ENCODER_HEAD_DIM / 4], *values = tower->staging;
    for (size_t i = 0; i < each; i++)
        frequencies[i] = (float)pow(c->rope_theta, -(double)i / (double)each);
    for (int row = 0; row < rows; row++, values += dim) {
        PatchPlace place = place_of(tower, row);
        for (size_t i = 0; i < each; i++) {
            sincosf((float)place.y * frequencies[i], &values[pairs + i], &values[i]);
            sincosf((float)place.x * frequencies[i], &values[pairs + each + i], &values[each + i]);
        }
    }
    send(tower, tower->buffers.rotary + tower->row * dim, rows * dim);
}

/* The stages. The residual of `pass` is the block's part of the tile's. */

static void embed(const Tower *tower, const Pass *pass) {
    float *residual = pass->forward->residual;
    const TowerPlan *t = tower->plan;
    const TowerBuffers *a = &tower->buffers;
    memcpy(tower->staging, (int32_t[]){0, tower->patches}, 2 * sizeof(int32_t));
    send(tower, a->starts, 2);
    send_pixels(tower, pass->rows);
    send_taps(tower, pass->rows);
    if (a->rotary)
        send_rotary(tower, pass->rows);
    pass_affine(pass, t->patches, t->patches_bias,
                (LinearOp){.input = a->inner, .output = residual});
    if (t->second_frame.rows)
        pass_linear(pass, t->second_frame,
                    (LinearOp){.input = a->inner, .output = residual, .mode = LINEAR_ADD});
    GatherOp op = {.table = pass_array(pass, t->positions),
                   .terms = TAPS,
                   .indices = a->indices,
                   .weights = a->tap_weights,
                   .output = residual,
                   .rows = pass->rows,
                   .width = t->config.hidden,
                   .adds = true};
    ops_add(pass->ops, (Op){OP_GATHER, .gather = op});
}

static const float *normalise(const Pass *pass, Weight weight, Weight bias) {
    pass_layer_norm(pass, weight, bias, pass->forward->residual, pass->forward->mixed);
    return pass->forward->mixed;
}

static void begin_layer(const Tower *tower, const Pass *pass, const LayerPlan *l) {
    size_t width = 3 * (size_t)tower->plan->config.hidden;
    pass_qkv(pass, l,
             (LinearOp){.input = normalise(pass, l->input_norm, l->input_norm_bias),
                        .output = tower->buffers.qkv + tower->row * width});
}

static void finish_layer(const Tower *tower, const Pass *pass, const LayerPlan *l) {
    const TowerConfig *c = &tower->plan->config;
    pass_encoder_queries(pass, l,
                         (EncoderAttentionOp){.input = tower->buffers.qkv,
                                              .starts = tower->buffers.starts,
                                              .rows = tower->patches,
                                              .sequences = 1,
                                              .max_rows = tower->patches,
                                              .heads = c->heads,
                                              .head_dim = c->hidden / c->heads,
                                              .rotary = tower->buffers.rotary,
                                              .first_query = tower->row,
                                              .queries = pass->rows});
    pass_gelu_mlp(pass, l, normalise(pass, l->mlp_norm, l->mlp_norm_bias), c->activation);
}

static void make_tokens(const Tower *tower, Pass pass) {
    const TowerPlan *t = tower->plan;
    const TowerBuffers *a = &tower->buffers;
    const float *patches = normalise(&pass, t->norm, t->norm_bias);
    int each = tower_token_patches(&t->config);
    int first = tower->first_row + (tower->tile * tower->patches + tower->row) / each;
    pass.rows /= each;
    tower_types[t->config.type]->project(&pass, t, patches, a->inner, a->tokens);
    for (int i = 0; i < pass.rows; i++)
        ((int32_t *)tower->staging)[i] = (first + i) % tower->ring_rows;
    send(tower, a->indices, pass.rows);
    GatherOp op = {.table = a->tokens,
                   .targets = a->indices,
                   .output = tower->ring,
                   .rows = pass.rows,
                   .width = t->config.output};
    ops_add(pass.ops, (Op){OP_GATHER, .gather = op});
}

/* Steps */

static int last_stage(const Tower *tower) {
    return 2 * tower->plan->config.layers + 1;
}

static double stage_row_flops(const Tower *tower, int stage) {
    const TowerPlan *t = tower->plan;
    double d = t->config.hidden;
    if (stage == 0)
        return 2.0 * (double)(weight_parameters(t->patches) + weight_parameters(t->second_frame));
    if (stage == last_stage(tower))
        return 2.0 *
               (double)(weight_parameters(t->projector[0]) + weight_parameters(t->projector[1])) /
               tower_token_patches(&t->config);
    return 2 * d * (stage % 2 ? 3 * d : 2.0 * tower->patches + d + 2.0 * t->config.intermediate);
}

void tower_begin(Tower *tower, const Tiles *tiles, float *ring, int ring_rows, int first_row) {
    const TowerConfig *c = &tower->plan->config;
    int each = tower_token_patches(c), tokens = tiles->layout.across * tiles->layout.down;
    tower->tiles = tiles;
    tower->ring = ring;
    tower->ring_rows = ring_rows;
    tower->first_row = first_row;
    tower->patches = tokens * each;
    tower->tile = tower->stage = tower->row = 0;
    REQUIRE(tower->patches <= most_patches(c));
    double affordable = fmax(tower->step_flops / stage_row_flops(tower, 2), LEAST_BLOCK);
    int blocks = CEIL_DIV(tokens, (int)fmin(affordable, tower->forward.max_rows) / each);
    tower->block = CEIL_DIV(tokens, blocks) * each;
}

static void run_block(Tower *tower, int rows) {
    const TowerPlan *t = tower->plan;
    Pass pass = {&tower->forward, &tower->ops, rows, .config = &tower->config};
    tower->forward.residual = tower->buffers.residual + (size_t)tower->row * t->config.hidden;
    if (tower->stage == 0)
        embed(tower, &pass);
    else if (tower->stage == last_stage(tower))
        make_tokens(tower, pass);
    else
        (tower->stage % 2 ? begin_layer : finish_layer)(tower, &pass,
                                                        &t->layers[(tower->stage - 1) / 2]);
    ops_run(tower->forward.model->backend, &tower->ops);
    tower->ops.count = 0;
}

bool tower_step(Tower *tower) {
    for (double spent = 0; tower->tile < tower->tiles->layout.tiles;) {
        int rows = MIN(tower->block, tower->patches - tower->row);
        double flops = rows * stage_row_flops(tower, tower->stage);
        if (spent > 0 && spent + flops > tower->step_flops)
            return false;
        spent += flops;
        run_block(tower, rows);
        tower->row = (tower->row + rows) % tower->patches;
        if (!tower->row)
            tower->stage = (tower->stage + 1) % (last_stage(tower) + 1);
        tower->tile += !tower->row && !tower->stage;
    }
    return true;
}
