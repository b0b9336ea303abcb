/* Llama: grouped-query attention with RoPE, and a SwiGLU MLP, each behind an RMS norm. */
#include "llama.h"

#include <math.h>

#include "base/memory.h"

/* Qwen's windows count only with "use_sliding_window". Llama has no such switch. */
bool llama_configure(const json_object *json, ModelConfig *config, Error *error) {
    static const char *const windows[] = {"sliding_window", "attention_chunk_size"};
    for (size_t i = 0; i < COUNT_OF(windows); i++)
        if (json_number(json, windows[i], INFINITY) < config->max_positions)
            return error_set(error, "\"%s\" is not supported", windows[i]);
    return true;
}

void llama_projection_tensors(Planner *planner, const ModelConfig *c, LayerPlan *l) {
    int d = c->hidden, q = c->heads * c->head_dim, kv = c->kv_heads * c->head_dim;
    const TensorRow table[] = {
        {&l->input_norm, AS_NORM, d, 1, "input_layernorm.weight", .gguf = "attn_norm.weight"},
        {l->qkv_proj, AS_QUERIES, q, d, "self_attn.q_proj.weight", .gguf = "attn_q.weight",
         .gguf_joined = "attn_qkv.weight"},
        {l->qkv_proj, AS_KEYS, kv, d, "self_attn.k_proj.weight", .gguf = "attn_k.weight"},
        {l->qkv_proj, AS_VALUES, kv, d, "self_attn.v_proj.weight", .gguf = "attn_v.weight"},
        {&l->o_proj, AS_MATRIX, d, q, "self_attn.o_proj.weight", .gguf = "attn_output.weight"},
        {0},
    };
    planner_add(planner, table);
}

void llama_bias_tensors(Planner *planner, const ModelConfig *c, LayerPlan *l) {
    int q = c->heads * c->head_dim, kv = c->kv_heads * c->head_dim;
    const TensorRow table[] = {
        {&l->qkv_bias, AS_ARRAY, q, 1, "self_attn.q_proj.bias", .gguf = "attn_q.bias",
         .gguf_joined = "attn_qkv.bias"},
        {&l->qkv_bias, AS_ARRAY, kv, 1, "self_attn.k_proj.bias", .gguf = "attn_k.bias"},
        {&l->qkv_bias, AS_ARRAY, kv, 1, "self_attn.v_proj.bias", .gguf = "attn_v.bias"},
        {0},
    };
    planner_add(planner, table);
}

void llama_attention_tensors(Planner *planner, const ModelConfig *c, LayerPlan *l) {
    const TensorRow table[] = {
        {&l->mlp_norm, AS_NORM, c->hidden, 1, "post_attention_layernorm.weight",
         .gguf = "ffn_norm.weight"},
        {0},
    };
    llama_projection_tensors(planner, c, l);
    planner_add(planner, table);
}

void llama_mlp_tensors(Planner *planner, const ModelConfig *c, LayerPlan *l) {
    int d = c->hidden, f = c->intermediate;
    const TensorRow table[] = {
        {l->mlp_in, AS_SWIGLU, f, d, "mlp.gate_proj.weight", .gguf = "ffn_gate.weight"},
        {l->mlp_in, AS_SWIGLU, f, d, "mlp.up_proj.weight", .gguf = "ffn_up.weight"},
        {&l->mlp_out, AS_MATRIX, d, f, "mlp.down_proj.weight", .gguf = "ffn_down.weight"},
        {0},
    };
    planner_add(planner, table);
}

void llama_layer_tensors(Planner *planner, const ModelConfig *c, LayerPlan *l) {
    llama_attention_tensors(planner, c, l);
    llama_mlp_tensors(planner, c, l);
}

const char *const llama_prefixes[] = {"model.language_model.", "language_model.model.",
                                      "model.text_model.", "model.", NULL};

void llama_tensors(Planner *planner, ModelPlan *plan, Network *network) {
    static const char *const head_prefixes[] = {"language_model.", "", NULL};
    int d = plan->config.hidden, v = plan->config.vocab;
    const TensorRow table[] = {
        {&plan->embedding, AS_EMBEDDING, v, d, "embed_tokens.weight", .gguf = "token_embd.weight"},
        {&network->norm, AS_NORM, d, 1, "norm.weight", .gguf = "output_norm.weight"},
        {&plan->frequencies, AS_FREQUENCIES, .rows = MAX_HEAD_DIM, .columns = 1},
        {0},
    };
    const TensorRow head[] = {
        {&plan->head, AS_HEAD, v, d, "lm_head.weight", .gguf = "output.weight"},
        {0},
    };
    const TensorRow classifier[] = {{&plan->head, AS_EXACT, 1, d, .name = "score.weight"}, {0}};
    const Pipeline *pipeline = &plan->config.pipeline;
    /* What only embeds may be saved as the bare model. */
    planner_enter(planner, pipeline->task == TASK_EMBED ? KEYS("model.", "") : llama_prefixes,
                  table);
    planner_add(planner, table);
    planner_add_layers(planner, plan->config.layers);
    planner_enter(planner, head_prefixes, head);
    if (pipeline->task == TASK_GENERATE || pipeline->reads_logits)
        planner_add(planner, head);
    else if (pipeline->task == TASK_RERANK)
        planner_add(planner, classifier);
}

void llama_layer(const Pass *pass, const LayerPlan *layer) {
    const float *attended = pass_attention(pass, layer, 0);
    pass_add(pass, layer->o_proj, attended, 1);
    pass_mlp(pass, layer, 1);
}

const Family llama_family = {
    .type = "llama",
    .gguf_type = "llama",
    .gguf_pairs_rows = true,
    .positions = 2048,
    .configure = llama_configure,
    .networks[NETWORK_TARGET] = {llama_tensors, llama_layer_tensors, .layer = llama_layer},
};
