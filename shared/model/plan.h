/* Where everything lies in the three shared pools. The cache makes the plan and sends it, as it is,
 * to workers of the same build, which therefore never open the checkpoint. */
#pragma once

#include "image/processor.h"
#include "model/config.h"

/* A matrix in the backend's layout, or a plain FP32 array. It has no rows if the model lacks it. */
typedef struct {
    Format format;
    int rows, columns;
    int experts;     /* 0, or it is an ExpertStack of so many, each with `rows` rows */
    uint64_t offset; /* in the weight pool */
    bool wide_input; /* see LinearOp */
    /* 0, or for act-order: so many bytes after `offset` is the order in which its columns are held,
     * as NormOp takes it. */
    uint64_t order_at;
} Weight;

/* The rows that it takes in the pool. */
static inline int weight_held_rows(Weight weight) {
    return weight.experts ? weight.experts * expert_stride(weight.rows) : weight.rows;
}

static inline uint64_t weight_parameters(Weight weight) {
    return (uint64_t)weight.rows * weight.columns * (weight.experts ? weight.experts : 1);
}

/* Matrices with one input are fused, as far as they agree in format, `wide_input` and order. So
 * they make one part or several, in order, and the parts after the last have no rows. */
enum { MAX_PARTS = 3 };

/* The shape of all the parts together, in the first's format. */
static inline Weight plan_whole(const Weight parts[MAX_PARTS]) {
    Weight whole = parts[0];
    for (int i = 1; i < MAX_PARTS; i++)
        whole.rows += parts[i].rows;
    return whole;
}

enum {
    OWN_MATRICES = 2,
    OWN_ARRAYS = 7,
    LAYER_MATRICES = 3 * MAX_PARTS + OWN_MATRICES + 5,
    LAYER_WEIGHTS = LAYER_MATRICES + OWN_ARRAYS + 21,
};

/* Only the family's own file gives a meaning to `output_scale` and to the `own_` weights. */
typedef struct {
    bool is_delta, is_sliding;
    KvInput kv_input;
    int index;                    /* among the layers of its kind: its place in a page or a slot */
    bool is_sparse;               /* it has experts, and an MLP only beside them */
    int sparse_index;             /* among such layers */
    float key_scale, value_scale; /* see AttentionOp */
    float output_scale;
    union {
        Weight weights[LAYER_WEIGHTS]; /* the matrices, and then the arrays; some have no rows */
        struct {
            Weight qkv_proj[MAX_PARTS]; /* q | k | v, and for DeltaNet | z */
            Weight gates;               /* DeltaNet */
            Weight o_proj;
            Weight mlp_in[MAX_PARTS]; /* one part as LINEAR_SWIGLU has it, or gate and then up */
            Weight mlp_out;
            Weight router; /* a row for each expert, and one more for a gated, shared one */
            Weight experts_in[MAX_PARTS], experts_out; /* as the MLP's */
            Weight own_matrices[OWN_MATRICES];

            Weight input_norm, o_bias, mlp_norm;
            Weight qkv_bias, q_norm, k_norm, v_norm, sinks; /* attention */
            Weight conv, decay, dt_bias, delta_norm;        /* DeltaNet */
            Weight router_bias, expert_scales, experts_in_bias[2], experts_out_bias;
            Weight input_norm_bias, mlp_norm_bias, mlp_in_bias, mlp_out_bias; /* encoders */
            Weight own_arrays[OWN_ARRAYS];
        };
    };
} LayerPlan;

_Static_assert(offsetof(LayerPlan, input_norm) == offsetof(LayerPlan, weights[LAYER_MATRICES]) &&
                   offsetof(LayerPlan, own_arrays[OWN_ARRAYS]) ==
                       offsetof(LayerPlan, weights[LAYER_WEIGHTS]),
               "the counts follow the members");

/* A model is several networks, which share its embedding, its head and its pools. The target gives
 * the answers, and the drafter, an MTP head, guesses them. */
typedef enum { NETWORK_TARGET, NETWORK_DRAFTER, NETWORK_COUNT } NetworkIndex;

typedef struct {
    int first_layer, layer_count; /* in the plan's; it has none if the model lacks it */
    /* These join a token to a hidden vector: to another network's, or to make each layer's input.
     */
    Weight embedding_norm, hidden_norm, fc, layer_embedding;
    Weight norm; /* after the last layer */
} Network;

/* What an encoder has outside its layers, beside the plan's embedding. */
typedef struct {
    Weight positions, token_types, norm, norm_bias; /* which make its input */
    Weight pooler, pooler_bias, head_bias;          /* of a classifier, whose head has one row */
} EncoderPlan;

/* A vision tower is a network too, with a shape of its own and no KV. It turns the patches of an
 * image into embeddings for the others. Its widths are padded to MATRIX_COLUMN_UNIT with zeros. */
enum { MAX_TOWER_LAYERS = 48 };

typedef struct {
    int type; /* its index in `tower_types` */
    int hidden, intermediate, layers, heads;
    int output; /* the text model's hidden size */
    int side;   /* of its square of learned positions */
    int frames; /* copies of a patch in the input of `patches` */
    float epsilon;
    LinearMode activation;
    float rope_theta; /* 0 without RoPE */
    /* Of the text model's multimodal RoPE, which interleaves the axes: the pairs of each. */
    int rope_sections[ROPE_AXES];
    ImageProcessor processor;
} TowerConfig;

static inline int tower_token_patches(const TowerConfig *config) {
    return config->processor.merge * config->processor.merge;
}

static inline int tower_patch_values(const TowerConfig *config) {
    return 3 * config->frames * config->processor.patch * config->processor.patch;
}

typedef struct {
    TowerConfig config; /* with no layers if the model takes no images */
    Weight patches, patches_bias, positions;
    Weight second_frame; /* adds to `patches`, in a file that keeps the frames apart */
    LayerPlan layers[MAX_TOWER_LAYERS];
    Weight norm, norm_bias, projector[2], projector_bias[2];
} TowerPlan;

enum { MAX_PLAN_LAYERS = MAX_LAYERS + 1 };

typedef struct {
    ModelConfig config;
    Weight embedding, head;
    Weight frequencies; /* [2][MAX_HEAD_DIM / 2], by `is_sliding` */
    Network networks[NETWORK_COUNT];
    EncoderPlan encoder;
    LayerPlan layers[MAX_PLAN_LAYERS]; /* of each network in turn; their KV is in that order too */
    int layer_count;
    TowerPlan tower;
    /* Of the target. The first two count those that store KV, without a window and with one. */
    int attention_layers, sliding_layers, delta_layers, sparse_layers;
    bool cyclic_heads;   /* see StatePool */
    int ordered_columns; /* the most that a matrix with act-order has */
    KvType kv_type;
    uint64_t weight_bytes;
    int longest_input; /* of a model that pools, once the cache has seen what fits */
} ModelPlan;

static inline bool plan_has_mtp(const ModelPlan *plan) {
    return plan->networks[NETWORK_DRAFTER].layer_count > 0;
}

static inline bool plan_has_tower(const ModelPlan *plan) {
    return plan->tower.config.layers > 0;
}

typedef enum { POOL_WEIGHTS, POOL_PAGES, POOL_SLOTS, POOL_COUNT } PoolIndex;

/* A page holds the layers without a window, and then those with one. */
static inline KvPool plan_kv_part(const ModelPlan *plan, void *pages, bool is_sliding) {
    KvPool parts[2];
    for (int i = 0; i < 2; i++) {
        HeadShape shape = config_head_shape(&plan->config, i);
        int layers = i ? plan->sliding_layers : plan->attention_layers + plan_has_mtp(plan);
        parts[i] = (KvPool){pages, plan->kv_type, layers, shape.kv_heads, .head_dim = shape.dim};
    }
    KvPool part = parts[is_sliding];
    part.other_bytes = kv_page_bytes(&parts[!is_sliding]);
    part.pages = pages && is_sliding ? (char *)pages + part.other_bytes : pages;
    return part;
}

/* The part that starts a page, and so serves for whole pages too. */
static inline KvPool plan_kv_pool(const ModelPlan *plan, void *pages) {
    return plan_kv_part(plan, pages, false);
}

/* A slot begins with the hidden vector of its last token; the recurrent state follows. */
static inline StatePool plan_state_pool(const ModelPlan *plan, void *slots) {
    const ModelConfig *config = &plan->config;
    size_t offset = (config->hidden * sizeof(float) + 255) / 256 * 256;
    StatePool pool = {slots,
                      0,
                      offset,
                      plan->delta_layers,
                      config->key_heads,
                      config->value_heads,
                      plan->cyclic_heads};
    pool.slot_bytes = offset + pool.layers * delta_layer_floats(&pool) * sizeof(float);
    return pool;
}
