/* Qwen3: Llama, with a norm on each head's queries and keys. Its mixtures have experts in place of
 * the MLP, in all layers or in some. */
#include "qwen.h"

/* Config */

static const ConfigKey mixture_keys[] = {
    {"decoder_sparse_step", .type = json_type_double},
    {"mlp_only_layers", .type = json_type_array},
    {"norm_topk_prob", .type = json_type_boolean},
    {"use_sliding_window", .type = json_type_boolean},
    {0},
};

static bool configure_mixture(const json_object *json, ModelConfig *c, Error *error) {
    int step;
    if (!qwen2_windows_from(0, json, c, error) ||
        !config_experts(json, "moe_intermediate_size", c, error) ||
        !config_count(json, "decoder_sparse_step", 1, MAX_LAYERS, &step, error))
        return false;
    c->softmax_over_all = !json_flag(json, "norm_topk_prob", false);
    for (int i = 0; i < c->layers; i++)
        c->is_dense[i] = (i + 1) % step != 0;
    const json_object *dense = json_member(json, "mlp_only_layers");
    for (size_t i = 0; i < json_count(dense); i++) {
        const json_object *item = json_object_array_get_idx(dense, i);
        if (!json_object_is_type(item, json_type_int))
            return error_set(error, "\"mlp_only_layers\" must list the numbers of layers");
        int layer = json_object_get_int(item);
        if (layer >= 0 && layer < c->layers)
            c->is_dense[layer] = true;
    }
    return true;
}

/* The converter drops the key, and llama.cpp always normalises, as every release does. */
static bool complete_gguf(const Container *container, json_object *json, Error *error) {
    (void)container, (void)error;
    json_object_object_add(json, "norm_topk_prob", json_object_new_boolean(true));
    return true;
}

/* Tensors */

void qwen3_expert_tensors(Planner *planner, const ModelConfig *c, LayerPlan *l) {
    int d = c->hidden, f = c->expert_size;
    const TensorRow table[] = {
        {l->experts_in, AS_SWIGLU, f, d, "mlp.experts.*.gate_proj.weight",
         .gguf = "ffn_gate_exps.weight", .joined = "mlp.experts.gate_up_proj",
         .gguf_joined = "ffn_gate_up_exps.weight"},
        {l->experts_in, AS_SWIGLU, f, d, "mlp.experts.*.up_proj.weight",
         .gguf = "ffn_up_exps.weight"},
        {&l->experts_out, AS_MATRIX, d, f, "mlp.experts.*.down_proj.weight",
         .gguf = "ffn_down_exps.weight", .joined = "mlp.experts.down_proj"},
        {0},
    };
    planner_add(planner, table);
}

static void layer_tensors(Planner *planner, const ModelConfig *c, LayerPlan *l) {
    int h = c->head_dim;
    const TensorRow table[] = {
        {&l->q_norm, AS_NORM, h, 1, "self_attn.q_norm.weight", .gguf = "attn_q_norm.weight"},
        {&l->k_norm, AS_KEY_NORM, h, 1, "self_attn.k_norm.weight", .gguf = "attn_k_norm.weight"},
        {0},
    };
    const TensorRow router[] = {
        {&l->router, AS_ROUTER, c->experts, c->hidden, "mlp.gate.weight",
         .gguf = "ffn_gate_inp.weight"},
        {0},
    };
    llama_attention_tensors(planner, c, l);
    if (l->is_sparse) {
        planner_add(planner, router);
        qwen3_expert_tensors(planner, c, l);
    } else {
        llama_mlp_tensors(planner, c, l);
    }
    planner_add(planner, table);
}

const Family qwen3_family = {
    .type = "qwen3",
    .gguf_type = "qwen3",
    .pools = true,
    .qk_norm = true,
    .positions = 32768,
    .head_dim = 128,
    .defaults = QWEN2_DEFAULTS,
    .keys = qwen2_keys,
    .configure = qwen2_configure,
    .networks[NETWORK_TARGET] = {llama_tensors, layer_tensors, .layer = llama_layer},
};

const Family qwen3_moe_family = {
    .type = "qwen3_moe",
    .gguf_type = "qwen3moe",
    .qk_norm = true,
    .positions = 32768,
    .defaults = QWEN2_DEFAULTS,
    .keys = mixture_keys,
    .complete_gguf = complete_gguf,
    .configure = configure_mixture,
    .networks[NETWORK_TARGET] = {llama_tensors, layer_tensors, .layer = llama_layer},
};
