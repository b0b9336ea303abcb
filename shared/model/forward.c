#include "model/forward.h"

#include "base/memory.h"
#include "model/family.h"

/* NULL for a weight that the model lacks. */
static void *data_of(const Forward *f, Weight weight) {
    return weight.rows ? (char *)f->model->pools[POOL_WEIGHTS].base + weight.offset : NULL;
}

static Matrix matrix_of(const Forward *f, Weight weight) {
    return (Matrix){weight.format, weight_held_rows(weight), weight.columns, data_of(f, weight)};
}

/* With no `f`, it has no data. */
static ExpertStack stack_of(const Forward *f, Weight weight, Weight bias) {
    return (ExpertStack){
        {weight.format, weight_held_rows(weight), weight.columns, f ? data_of(f, weight) : NULL},
        f ? data_of(f, bias) : NULL,
        weight.wide_input};
}

static ExpertsOp with_experts(ExpertsOp op, const Forward *f, const ModelConfig *config,
                              const LayerPlan *layer) {
    bool is_split = layer->experts_in[1].rows;
    if (is_split)
        op.gate = stack_of(f, layer->experts_in[0], layer->experts_in_bias[0]);
    op.up = stack_of(f, layer->experts_in[is_split], layer->experts_in_bias[is_split]);
    op.down = stack_of(f, layer->experts_out, layer->experts_out_bias);
    op.glu = config->glu;
    op.experts = config->experts;
    op.chosen = config->chosen_experts;
    return op;
}

static size_t experts_scratch_bytes(const Model *model, int rows) {
    const ModelPlan *plan = &model->plan;
    size_t bytes = 0;
    for (const LayerPlan *layer = plan->layers; layer < plan->layers + plan->layer_count; layer++) {
        ExpertsOp op = with_experts((ExpertsOp){.rows = rows}, NULL, &plan->config, layer);
        if (layer->is_sparse)
            bytes = MAX(bytes, model->backend->experts_scratch_bytes(model->backend, &op));
    }
    return bytes;
}

static size_t choices_bytes(const ModelPlan *plan, int rows) {
    size_t layers = plan->sparse_layers + plan->networks[NETWORK_DRAFTER].layer_count;
    return layers * rows * plan->config.chosen_experts * sizeof(ExpertChoice);
}

size_t forward_experts_bytes(const Model *model, int max_rows) {
    return experts_scratch_bytes(model, max_rows) + choices_bytes(&model->plan, max_rows);
}

void forward_check_gemm(const Forward *f, Weight weight, int rows) {
    Backend *backend = f->model->backend;
    Matrix matrix = matrix_of(f, weight);
    Error warning;
    if (backend->check_gemms && weight.rows &&
        !backend->check_gemms(backend, &matrix, rows, &warning))
        log_warning("%s", warning.text);
}

/* Has the backend check its GEMMs on the first matrix of each shape. */
static void check_gemms(const Forward *f, int max_tree_rows) {
    const ModelPlan *plan = &f->model->plan;
    AUTO_FREE Weight *weights =
        xcalloc(LAYER_MATRICES * plan->layer_count + NETWORK_COUNT + 1, sizeof *weights);
    Weight *end = weights;
    for (int i = 0; i < plan->layer_count; i++, end += LAYER_MATRICES)
        memcpy(end, plan->layers[i].weights, LAYER_MATRICES * sizeof *end);
    for (int i = 0; i < NETWORK_COUNT; i++)
        *end++ = plan->networks[i].fc;
    *end++ = plan->head;
    for (const Weight *weight = weights; weight < end; weight++) {
        const Weight *first = weights;
        while (first->format != weight->format || first->rows != weight->rows ||
               first->columns != weight->columns || first->experts != weight->experts)
            first++;
        /* Only trees need logits, and a stack shares only its format's conversion with GEMMs. */
        int rows = weight == end - 1 ? MAX(max_tree_rows, 1) : weight->experts ? 1 : f->max_rows;
        if (first == weight)
            forward_check_gemm(f, *weight, rows);
    }
}

void forward_check_attention(const Forward *f) {
    const ModelPlan *plan = &f->model->plan;
    Backend *backend = f->model->backend;
    AttentionOp op = {.kv = plan_kv_part(plan, NULL, false), .heads = plan->config.heads};
    Error finding = {0};
    if (op.kv.layers && backend->check_attention &&
        !backend->check_attention(backend, &op, f->max_rows, &finding))
        log_warning("%s", finding.text);
    else if (finding.text[0])
        log_info("%s", finding.text);
}

void forward_init(Forward *forward, const Model *model, Workspace *workspace, int max_rows,
                  int max_tree_rows) {
    const ModelPlan *plan = &model->plan;
    const ModelConfig *config = &plan->config;
    int layer_inputs = plan->networks[NETWORK_TARGET].layer_embedding.columns;
    int projected = MAX(layer_inputs, 2 * config->hidden), mixed = config->hidden;
    int gates = 2 * config->value_heads;
    for (const LayerPlan *layer = plan->layers; layer < plan->layers + plan->layer_count; layer++) {
        projected = MAX(projected, MAX(plan_whole(layer->qkv_proj).rows, layer->mlp_out.columns));
        mixed = MAX(mixed, layer->o_proj.columns);
        gates = MAX(gates, layer->router.rows);
    }
    StatePool states = model_states(model);
    size_t column = max_rows * sizeof(float),
           tree_state_rows = (size_t)states.layers * max_tree_rows;
    *forward = (Forward){.model = model, .max_rows = max_rows, .tree_state.rows = max_tree_rows};
    forward->residual = workspace_add(workspace, config->hidden, column);
    forward->projected = workspace_add(workspace, projected, column);
    forward->mixed = workspace_add(workspace, mixed, column);
    if (plan->ordered_columns)
        forward->ordered = workspace_add(workspace, plan->ordered_columns, column);
    if (layer_inputs)
        forward->layer_inputs = workspace_add(workspace, layer_inputs, column);
    forward->gates = workspace_add(workspace, gates, column);
    if (config->experts) {
        forward->choices = workspace_add(workspace, choices_bytes(plan, max_rows), 1);
        forward->experts_scratch =
            workspace_add(workspace, experts_scratch_bytes(model, max_rows), 1);
    }
    forward->tree_state.data =
        workspace_add(workspace, tree_state_rows, model->backend->tree_state_row_bytes(&states));
    if (model->backend->check_gemms && !workspace->missing_bytes)
        check_gemms(forward, max_tree_rows);
}

/* Operations */

const float *pass_array(const Pass *p, Weight weight) {
    return data_of(p->forward, weight);
}

void pass_look_up(const Pass *p, Weight table, float scale, float *output) {
    REQUIRE(p->rows <= p->forward->max_rows);
    EmbedOp op = {matrix_of(p->forward, table), p->batch, output, scale == 1 ? 0 : scale};
    ops_add(p->ops, (Op){OP_EMBED, .embed = op});
}

void pass_embed(const Pass *p, float scale) {
    const Forward *f = p->forward;
    pass_look_up(p, f->model->plan.embedding, scale, f->images.text ?: f->residual);
    if (f->images.text)
        forward_gather(f, p->ops, f->images.embeddings, f->images.sources, p->rows, f->residual);
}

void pass_norm(const Pass *p, Weight weight, NormOp op) {
    op.weight = data_of(p->forward, weight);
    op.rows = op.rows ? op.rows : p->rows;
    op.width = op.width ? op.width : p->config->hidden;
    op.output_stride = op.output_stride ? op.output_stride : op.width;
    op.epsilon = p->config->epsilon;
    ops_add(p->ops, (Op){OP_NORM, .norm = op});
}

/* Gives an operation its input, normalised if it wants that, in the order of the matrix's columns.
 */
static void order_input(const Pass *p, Weight weight, LinearOp *op) {
    NormOp norm = {.input = op->input,
                   .weight = op->norm,
                   .order = (int32_t *)((char *)data_of(p->forward, weight) + weight.order_at),
                   .output = p->forward->ordered,
                   .rows = p->rows,
                   .width = weight.columns,
                   .output_stride = weight.columns,
                   .epsilon = p->config->epsilon};
    ops_add(p->ops, (Op){OP_NORM, .norm = norm});
    op->input = norm.output;
    op->norm = NULL;
}

void pass_linear(const Pass *p, Weight weight, LinearOp op) {
    if (weight.order_at)
        order_input(p, weight, &op);
    op.matrix = matrix_of(p->forward, weight);
    op.wide_input = weight.wide_input;
    op.rows = p->rows;
    op.epsilon = p->config->epsilon;
    op.scale = op.scale == 1 ? 0 : op.scale; /* which a backend need not multiply by */
    ops_add(p->ops, (Op){OP_LINEAR, .linear = op});
}

void pass_qkv(const Pass *p, const LayerPlan *layer, LinearOp op) {
    const float *bias = pass_array(p, layer->qkv_bias);
    int width = plan_whole(layer->qkv_proj).rows;
    for (int part = 0, at = 0; at < width; at += layer->qkv_proj[part++].rows)
        pass_linear(p, layer->qkv_proj[part],
                    (LinearOp){.input = op.input,
                               .norm = op.norm,
                               .bias = bias ? bias + at : NULL,
                               .output = op.output + at,
                               .output_stride = layer->qkv_proj[1].rows ? width : 0});
}

/* projected = qkv_proj(norm(residual)) */
static void project(const Pass *p, const LayerPlan *layer) {
    const Forward *f = p->forward;
    pass_qkv(p, layer,
             (LinearOp){.input = f->residual,
                        .norm = data_of(f, layer->input_norm),
                        .output = f->projected});
}

/* With no `output` it only stores keys and values. */
static void attend(const Pass *p, const LayerPlan *layer, float scale, float *output) {
    const Forward *f = p->forward;
    const ModelPlan *plan = &f->model->plan;
    const Rope *rope = &p->config->ropes[layer->is_sliding];
    project(p, layer);
    AttentionOp op = {.batch = p->batch,
                      .kv = plan_kv_part(plan, f->model->pools[POOL_PAGES].base, layer->is_sliding),
                      .layer = layer->index,
                      .heads = p->config->heads,
                      .input = f->projected,
                      .kv_input = layer->kv_input,
                      .gated = p->config->gated_attention,
                      .q_norm = data_of(f, layer->q_norm),
                      .k_norm = data_of(f, layer->k_norm),
                      .v_norm = data_of(f, layer->v_norm),
                      .epsilon = p->config->epsilon,
                      .frequencies = pass_array(p, plan->frequencies) +
                                     (layer->is_sliding ? MAX_HEAD_DIM / 2 : 0),
                      .rope_axes = f->images.rope_axes,
                      .rotary_dim = rope->dim,
                      .rope_scale = rope->scale,
                      .window = layer->is_sliding ? p->config->window : 0,
                      .sinks = data_of(f, layer->sinks),
                      .first_entry = p->network == &plan->networks[NETWORK_DRAFTER],
                      .scale = scale,
                      .output = output,
                      .key_scale = layer->key_scale,
                      .value_scale = layer->value_scale};
    ops_add(p->ops, (Op){OP_ATTENTION, .attention = op});
}

const float *pass_attention(const Pass *p, const LayerPlan *layer, float scale) {
    attend(p, layer, scale, p->forward->mixed);
    return p->forward->mixed;
}

const float *pass_delta_net(const Pass *p, const LayerPlan *layer) {
    const Forward *f = p->forward;
    REQUIRE(!p->batch->has_tree || p->rows <= f->tree_state.rows);
    project(p, layer);
    pass_linear(p, layer->gates,
                (LinearOp){.input = f->residual,
                           .norm = data_of(f, layer->input_norm),
                           .output = f->gates});
    DeltaOp op = {.batch = p->batch,
                  .states = model_states(f->model),
                  .layer = layer->index,
                  .input = f->projected,
                  .gates = f->gates,
                  .conv = data_of(f, layer->conv),
                  .decay = data_of(f, layer->decay),
                  .dt_bias = data_of(f, layer->dt_bias),
                  .norm = data_of(f, layer->delta_norm),
                  .epsilon = p->config->epsilon,
                  .tree_state = f->tree_state,
                  .output = f->mixed};
    ops_add(p->ops, (Op){OP_DELTA, .delta = op});
    return f->mixed;
}

/* glu(gate(x), up(x)). Gate and up are one matrix, or two. */
const float *pass_swiglu(const Pass *p, const LayerPlan *layer) {
    const Forward *f = p->forward;
    bool is_split = layer->mlp_in[1].rows;
    LinearOp op = {
        .input = f->residual, .norm = data_of(f, layer->mlp_norm), .output = f->projected};
    if (is_split)
        pass_linear(p, layer->mlp_in[0], op);
    op.mode = is_split ? LINEAR_GATED : LINEAR_SWIGLU;
    op.glu = p->config->glu;
    pass_linear(p, layer->mlp_in[is_split], op);
    return f->projected;
}

void pass_add(const Pass *p, Weight weight, const float *input, float scale) {
    pass_linear(
        p, weight,
        (LinearOp){
            .input = input, .output = p->forward->residual, .mode = LINEAR_ADD, .scale = scale});
}

static ExpertChoice *choices_of(const Pass *p, const LayerPlan *layer) {
    const Forward *f = p->forward;
    size_t rows = layer->sparse_index < f->model->plan.sparse_layers ? p->rows : f->max_rows;
    return f->choices + layer->sparse_index * rows * p->config->chosen_experts;
}

static void score_experts(const Pass *p, const LayerPlan *layer, Weight norm, float scale) {
    const Forward *f = p->forward;
    pass_linear(p, layer->router,
                (LinearOp){.input = f->residual,
                           .norm = data_of(f, norm),
                           .bias = data_of(f, layer->router_bias),
                           .output = f->gates,
                           .scale = scale});
}

static void choose_experts(const Pass *p, const LayerPlan *layer) {
    const Forward *f = p->forward;
    RouteOp op = {.logits = f->gates,
                  .rows = p->rows,
                  .stride = layer->router.rows,
                  .experts = p->config->experts,
                  .chosen = p->config->chosen_experts,
                  .softmax_over_all = p->config->softmax_over_all,
                  .scales = data_of(f, layer->expert_scales),
                  .choices = choices_of(p, layer)};
    ops_add(p->ops, (Op){OP_ROUTE, .route = op});
}

void pass_route(const Pass *p, const LayerPlan *layer, Weight norm, float scale) {
    score_experts(p, layer, norm, scale);
    choose_experts(p, layer);
}

void pass_experts(const Pass *p, const LayerPlan *layer, ExpertsOp op) {
    op = with_experts(op, p->forward, p->config, layer);
    op.rows = p->rows;
    op.choices = choices_of(p, layer);
    op.epsilon = p->config->epsilon;
    op.scale = op.scale == 1 ? 0 : op.scale;
    op.scratch = p->forward->experts_scratch;
    ops_add(p->ops, (Op){OP_EXPERTS, .experts = op});
}

void pass_mlp(const Pass *p, const LayerPlan *layer, float scale) {
    const Forward *f = p->forward;
    if (!layer->is_sparse) {
        pass_add(p, layer->mlp_out, pass_swiglu(p, layer), scale);
        return;
    }
    ExpertsOp op = {.input = f->residual,
                    .norm = data_of(f, layer->mlp_norm),
                    .adds = true,
                    .scale = scale,
                    .output = f->residual};
    score_experts(p, layer, layer->mlp_norm, 1); /* next to a GEMM with the same input */
    if (layer->mlp_out.rows) {
        pass_linear(p, layer->mlp_out,
                    (LinearOp){.input = pass_swiglu(p, layer), .output = f->mixed});
        op.shared = f->mixed;
        op.shared_gates = f->gates + p->config->experts;
        op.shared_gate_stride = layer->router.rows;
    }
    choose_experts(p, layer);
    pass_experts(p, layer, op);
}

/* Passes */

static Pass begin(const Forward *f, OpList *ops, int rows) {
    return (Pass){f, ops, rows, .config = &f->model->plan.config};
}

/* With no `hidden`, the last layer only stores its keys and values. */
static void add_network(Pass p, NetworkIndex index, const Batch *batch, float *hidden) {
    const ModelPlan *plan = &p.forward->model->plan;
    const NetworkType *type = &family_of(p.config)->networks[index];
    p.batch = batch;
    p.network = &plan->networks[index];
    if (type->input)
        type->input(&p);
    else
        pass_embed(&p, 1);
    const LayerPlan *layer = plan->layers + p.network->first_layer;
    for (int i = 0; i < p.network->layer_count - !hidden; i++)
        type->layer(&p, layer++);
    if (hidden)
        pass_norm(&p, p.network->norm, (NormOp){.input = p.forward->residual, .output = hidden});
    else
        attend(&p, layer, 0, NULL);
}

void forward_target(const Forward *f, OpList *ops, const Batch *batch, float *hidden) {
    add_network(begin(f, ops, batch->row_count), NETWORK_TARGET, batch, hidden);
}

void forward_encoder(const Forward *f, OpList *ops, const Batch *batch, const PackedTexts *texts,
                     int first, int end) {
    Pass p = begin(f, ops, batch->row_count);
    const NetworkType *type = &family_of(p.config)->networks[NETWORK_TARGET];
    p.batch = batch;
    p.texts = texts;
    if (first == 0)
        type->input(&p);
    for (int i = first; i < end; i++)
        type->layer(&p, &f->model->plan.layers[i]);
}

const float *forward_pooler(const Forward *f, OpList *ops, const float *pooled, int rows) {
    const EncoderPlan *e = &f->model->plan.encoder;
    if (!e->pooler.rows)
        return pooled;
    Pass p = begin(f, ops, rows);
    pass_linear(
        &p, e->pooler,
        (LinearOp){.input = pooled, .bias = data_of(f, e->pooler_bias), .output = f->mixed});
    ops_add(ops, (Op){OP_SOFT_CAP, .soft_cap = {f->mixed, rows, e->pooler.rows, 1}}); /* tanh */
    return f->mixed;
}

void forward_mtp(const Forward *f, OpList *ops, const Batch *batch, const float *previous,
                 const int32_t *gather, float *hidden) {
    Pass p = begin(f, ops, batch->row_count);
    p.previous = previous;
    p.gather = gather;
    add_network(p, NETWORK_DRAFTER, batch, hidden);
}

void forward_logits(const Forward *f, OpList *ops, const float *hidden, int rows, float *logits) {
    Pass p = begin(f, ops, rows);
    const Family *family = family_of(p.config);
    float scale = family->logit_scale ? family->logit_scale(p.config) : 1;
    pass_linear(&p, f->model->plan.head,
                (LinearOp){.input = hidden, .output = logits, .scale = scale});
    SoftCapOp capping = {logits, rows, p.config->vocab, p.config->logit_cap};
    if (capping.cap)
        ops_add(ops, (Op){OP_SOFT_CAP, .soft_cap = capping});
}

void forward_commit(const Forward *f, OpList *ops, const Batch *batch, const Path *paths) {
    const ModelPlan *plan = &f->model->plan;
    for (int is_sliding = 0; is_sliding < 2; is_sliding++) {
        CommitOp op = {batch, paths,
                       plan_kv_part(plan, f->model->pools[POOL_PAGES].base, is_sliding),
                       is_sliding ? plan->sliding_layers : plan->attention_layers};
        if (op.kv_layers)
            ops_add(ops, (Op){OP_COMMIT, .commit = op});
    }
}

void forward_advance(const Forward *f, OpList *ops, const Batch *batch) {
    ops_add(ops, (Op){OP_ADVANCE, .advance = {batch, model_states(f->model), f->tree_state}});
}

Matrix forward_head(const Forward *f) {
    return matrix_of(f, f->model->plan.head);
}

void forward_gather(const Forward *f, OpList *ops, const float *from, const int32_t *gather,
                    int rows, float *to) {
    Pass p = begin(f, ops, rows);
    pass_norm(&p, (Weight){0}, (NormOp){.input = from, .gather = gather, .output = to});
}
