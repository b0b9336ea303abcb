/* BERT: an encoder with learnt positions, and a layer norm after each sum. RoBERTa and XLM-RoBERTa
 * count positions from the id of their padding token, and name their classifier otherwise. */
#include "base/memory.h"
#include "model/encoder.h"

/* Config */

static const ConfigKey keys[] = {
    {"add_cross_attention", .type = json_type_boolean},
    {"auto_map", .type = json_type_object},
    {"hidden_act", .type = json_type_string},
    {"is_decoder", .type = json_type_boolean},
    {"layer_norm_eps", .type = json_type_double},
    {"pad_token_id", .type = json_type_int},
    {"position_embedding_type", .type = json_type_string},
    {"type_vocab_size", .type = json_type_double},
    {0},
};

static bool configure(const json_object *json, ModelConfig *c, Error *error) {
    /* With "auto_map", the checkpoint brings code of its own. */
    static const char *const refused[] = {"add_cross_attention", "auto_map", "is_decoder"};
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        if (json_is_true(json_member(json, refused[i])))
            return error_set(error, "\"%s\" is not supported in an encoder", refused[i]);
    const char *positions = json_text(json, "position_embedding_type", "absolute");
    if (strcmp(positions, "absolute") != 0)
        return error_set(error, "a \"position_embedding_type\" of \"%.64s\" is not supported",
                         positions);
    c->epsilon = (float)json_number(json, "layer_norm_eps", 1e-12);
    if (!(c->epsilon > 0 && c->epsilon < 1))
        return error_set(error, "\"layer_norm_eps\" must be between 0 and 1");
    /* The table of positions is read whole, in FP32. */
    int most = (1 << 28) / c->hidden;
    return config_count(json, "max_position_embeddings", c->max_positions, most, &c->max_positions,
                        error) &&
           config_count(json, "type_vocab_size", 2, 64, &c->token_types, error) &&
           config_gelu(json, "hidden_act", &c->gelu, error);
}

static bool configure_roberta(const json_object *json, ModelConfig *c, Error *error) {
    double padding = json_number(json, "pad_token_id", 1);
    if (!configure(json, c, error))
        return false;
    if (!(padding >= 0 && padding + 1 < c->max_positions))
        return error_set(error, "\"pad_token_id\" leaves no positions");
    c->first_position = (int)padding + 1;
    c->max_positions -= c->first_position;
    return true;
}

/* Tensors */

static void layer_tensors(Planner *planner, const ModelConfig *c, LayerPlan *l) {
    int d = c->hidden, f = c->intermediate;
    const TensorRow table[] = {
        {l->qkv_proj, AS_MATRIX, d, d, .name = "attention.self.query.weight"},
        {l->qkv_proj, AS_MATRIX, d, d, .name = "attention.self.key.weight"},
        {l->qkv_proj, AS_ENCODER_VALUES, d, d, .name = "attention.self.value.weight"},
        {&l->qkv_bias, AS_ARRAY, d, 1, .name = "attention.self.query.bias"},
        {&l->qkv_bias, AS_ARRAY, d, 1, .name = "attention.self.key.bias"},
        {&l->qkv_bias, AS_ARRAY, d, 1, .name = "attention.self.value.bias"},
        AFFINE_ROWS(&l->o_proj, &l->o_bias, AS_MATRIX, d, d, "attention.output.dense", ),
        LAYER_NORM_ROWS(&l->input_norm, &l->input_norm_bias, d, "attention.output.LayerNorm", ),
        AFFINE_ROWS(l->mlp_in, &l->mlp_in_bias, AS_MATRIX, f, d, "intermediate.dense", ),
        AFFINE_ROWS(&l->mlp_out, &l->mlp_out_bias, AS_MATRIX, d, f, "output.dense", ),
        LAYER_NORM_ROWS(&l->mlp_norm, &l->mlp_norm_bias, d, "output.LayerNorm", ),
        {0},
    };
    planner_add(planner, table);
}

static const char *const root[] = {"", NULL};

/* Leaves the planner at the prefix of the encoder. */
static void encoder_tensors(Planner *planner, ModelPlan *plan) {
    static const char *const prefixes[] = {"bert.", "roberta.", "", NULL};
    const ModelConfig *c = &plan->config;
    EncoderPlan *e = &plan->encoder;
    int d = c->hidden;
    const TensorRow table[] = {
        {&plan->embedding, AS_EMBEDDING, c->vocab, d, .name = "embeddings.word_embeddings.weight"},
        {&e->positions, AS_ARRAY, c->first_position + c->max_positions, d,
         .name = "embeddings.position_embeddings.weight"},
        {&e->token_types, AS_ARRAY, c->token_types, d,
         .name = "embeddings.token_type_embeddings.weight"},
        LAYER_NORM_ROWS(&e->norm, &e->norm_bias, d, "embeddings.LayerNorm", ),
        {0},
    };
    planner_enter(planner, root, table);
    planner_leave_out(planner, KEYS("cls.")); /* of pre-training */
    planner_enter(planner, prefixes, table);
    planner_add(planner, table);
    planner_add_layers(planner, c->layers);
    planner_enter(planner, prefixes, table);
    planner_leave_out(planner, KEYS("embeddings.position_ids", "pooler."));
}

static void bert_tensors(Planner *planner, ModelPlan *plan, Network *network) {
    (void)network;
    EncoderPlan *e = &plan->encoder;
    int d = plan->config.hidden;
    const TensorRow pooler[] = {
        AFFINE_ROWS(&e->pooler, &e->pooler_bias, AS_EXACT, d, d, "pooler.dense", ), {0}};
    const TensorRow classifier[] = {
        AFFINE_ROWS(&plan->head, &e->head_bias, AS_EXACT, 1, d, "classifier", ), {0}};
    encoder_tensors(planner, plan);
    if (plan->config.pipeline.task == TASK_RERANK) {
        planner_add(planner, pooler);
        planner_enter(planner, root, classifier);
        planner_add(planner, classifier);
    }
}

static void roberta_tensors(Planner *planner, ModelPlan *plan, Network *network) {
    (void)network;
    EncoderPlan *e = &plan->encoder;
    int d = plan->config.hidden;
    const TensorRow classifier[] = {
        AFFINE_ROWS(&e->pooler, &e->pooler_bias, AS_EXACT, d, d, "classifier.dense", ),
        AFFINE_ROWS(&plan->head, &e->head_bias, AS_EXACT, 1, d, "classifier.out_proj", ),
        {0},
    };
    encoder_tensors(planner, plan);
    planner_enter(planner, root, classifier);
    if (plan->config.pipeline.task == TASK_RERANK)
        planner_add(planner, classifier);
}

/* Passes */

static void add_rows(const Pass *pass, Weight table, const int32_t *indices) {
    GatherOp op = {.table = pass_array(pass, table),
                   .indices = indices,
                   .output = pass->forward->residual,
                   .rows = pass->rows,
                   .width = table.columns,
                   .adds = true};
    ops_add(pass->ops, (Op){OP_GATHER, .gather = op});
}

static void input(const Pass *pass) {
    const EncoderPlan *e = &pass->forward->model->plan.encoder;
    float *residual = pass->forward->residual;
    pass_embed(pass, 1);
    add_rows(pass, e->token_types, pass->texts->token_types);
    add_rows(pass, e->positions, pass->texts->positions);
    pass_layer_norm(pass, e->norm, e->norm_bias, residual, residual);
}

static void layer(const Pass *pass, const LayerPlan *l) {
    float *residual = pass->forward->residual;
    pass_encoder_attention(pass, l, residual,
                           (EncoderAttentionOp){.starts = pass->texts->starts,
                                                .sequences = pass->batch->sequence_count,
                                                .max_rows = pass->batch->max_rows,
                                                .heads = pass->config->heads,
                                                .head_dim = pass->config->head_dim});
    pass_layer_norm(pass, l->input_norm, l->input_norm_bias, residual, residual);
    pass_gelu_mlp(pass, l, residual, pass->config->gelu);
    pass_layer_norm(pass, l->mlp_norm, l->mlp_norm_bias, residual, residual);
}

#define ENCODER(name, configure_it, tensors)                                                       \
    {                                                                                              \
        .type = name, .is_encoder = true, .pools = true, .positions = 512, .keys = keys,           \
        .configure = configure_it,                                                                 \
        .networks[NETWORK_TARGET] = {tensors, layer_tensors, input, layer, "encoder.layer."},      \
    }

const Family bert_family = ENCODER("bert", configure, bert_tensors);
const Family roberta_family = ENCODER("roberta", configure_roberta, roberta_tensors);
const Family xlm_roberta_family = ENCODER("xlm-roberta", configure_roberta, roberta_tensors);
