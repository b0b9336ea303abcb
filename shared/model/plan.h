/* Where everything lies in the three shared pools. The cache makes the plan and sends it, as it is,
 * to workers of the same version, which therefore never open the checkpoint. */
#pragma once

#include "checkpoint/config.h"

/* A matrix in the backend's layout, or a plain FP32 array. It has no rows if the model lacks it. */
typedef struct {
    Format format;
    int rows, columns;
    uint64_t offset; /* in the weight pool */
} Weight;

typedef struct {
    bool is_delta;
    int index; /* among the layers of its kind: its place in a page or a slot */
    Weight mixer_norm;
    Weight mixer_in;                                /* q | k | v, and for DeltaNet | z */
    Weight mixer_bias, q_norm, k_norm;              /* attention */
    Weight gates, conv, decay, dt_bias, delta_norm; /* DeltaNet */
    Weight mixer_out;
    Weight mlp_norm, mlp_in /* gate and up */, mlp_out;
} LayerPlan;

typedef struct {
    Weight embedding_norm, hidden_norm, fc, norm;
    LayerPlan layer; /* its KV follows the target's in each page */
} MtpPlan;

typedef struct {
    ModelConfig config;
    Weight embedding, norm, head, frequencies;
    LayerPlan layers[MAX_LAYERS];
    bool has_mtp;
    MtpPlan mtp;
    int attention_layers, delta_layers; /* of the target */
    KvType kv_type;
    uint64_t weight_bytes;
} ModelPlan;

typedef enum { POOL_WEIGHTS, POOL_PAGES, POOL_SLOTS, POOL_COUNT } PoolIndex;

static inline KvPool plan_kv_pool(const ModelPlan *plan, void *pages) {
    return (KvPool){pages, plan->kv_type, plan->attention_layers + plan->has_mtp,
                    plan->config.kv_heads, plan->config.head_dim};
}

/* A slot begins with the hidden vector of its last token; the recurrent state follows. */
static inline StatePool plan_state_pool(const ModelPlan *plan, void *slots) {
    const ModelConfig *config = &plan->config;
    size_t offset = (config->hidden * sizeof(float) + 255) / 256 * 256;
    StatePool pool = {slots, 0, offset, plan->delta_layers, config->key_heads, config->value_heads};
    pool.slot_bytes = offset + pool.layers * delta_layer_floats(&pool) * sizeof(float);
    return pool;
}
