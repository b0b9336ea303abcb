/* A model's dimensions and flags, from config.json or from a GGUF file's metadata. */
#pragma once

#include "model/pipeline.h"
#include "model/rope.h"

enum { MAX_LAYERS = 128, MAX_CONSTANTS = 8 };

/* The member of config.json that asks for random weights in place of a checkpoint's. */
#define RANDOM_WEIGHTS_KEY "coppice_random_weights"

typedef struct {
    int kv_heads, dim;
} HeadShape;

typedef struct {
    int family;    /* its index in `families`, which is the same in every process of a build */
    char type[24]; /* the family's */
    int vocab, hidden, intermediate, layers, max_positions;
    int heads, kv_heads, head_dim;
    int window; /* of the layers that slide: the tokens that a row sees, its own included */
    bool is_sliding[MAX_LAYERS];
    HeadShape sliding_heads; /* which in most families are as the others' */
    Rope ropes[2];           /* by `is_sliding` */
    int shared_kv_layers; /* the last so many read the KV of the last earlier one of their kind */
    int key_heads, value_heads;               /* of Gated DeltaNet; 0 in an attention-only model */
    bool is_delta[MAX_LAYERS];                /* else the layer has attention */
    int experts, chosen_experts, expert_size; /* of a mixture, or 0; the last is an inner size */
    bool is_dense[MAX_LAYERS];                /* in a mixture: the layer has only an MLP */
    bool softmax_over_all;                    /* see RouteOp */
    bool gated_attention, qk_norm, tied_embeddings;
    bool norm_adds_one; /* norms multiply by 1 + weight */
    bool random_weights;
    float epsilon;
    Glu glu;                        /* of MLPs and experts */
    float logit_cap;                /* 0, or see SoftCapOp */
    float constants[MAX_CONSTANTS]; /* that only the family's own file gives a meaning */

    Pipeline pipeline;
    bool is_encoder;
    /* Of an encoder */
    LinearMode gelu;
    int token_types;
    int first_position; /* rows of its table before that of the first token: see bert.c */
} ModelConfig;

/* Whether it embeds or reranks. */
static inline bool config_pools(const ModelConfig *config) {
    return config->pipeline.task != TASK_GENERATE;
}

static inline HeadShape config_head_shape(const ModelConfig *config, bool is_sliding) {
    return is_sliding ? config->sliding_heads : (HeadShape){config->kv_heads, config->head_dim};
}

/* These refuse, by name, whatever the forward pass would get wrong. */
bool config_read(const char *folder, ModelConfig *config, Error *error);
bool config_parse(const json_object *root, ModelConfig *config, Error *error);
bool config_from_gguf(const Container *container, ModelConfig *config, Error *error);

/* Refuses a model that pools, for the tools that measure generation. */
bool config_check_generates(const ModelConfig *config, Error *error);

/* For a family's own keys. */

enum { NO_DEFAULT = -1 };

/* A whole number from 1 to `most`. */
bool config_count(const json_object *json, const char *key, int fallback, int most, int *out,
                  Error *error);

/* From 1e-6 to 1e6. */
bool config_factor(const json_object *json, const char *key, float fallback, float *out,
                   Error *error);

/* The KV heads and the size of a head, under those keys or else as `usual`. */
bool config_heads(const json_object *json, const char *kv_key, const char *dim_key, HeadShape usual,
                  const ModelConfig *config, HeadShape *out, Error *error);

/* Reads "sliding_window", once `is_sliding` has the family's own pattern. */
bool config_window(const json_object *json, ModelConfig *config, Error *error);

/* Lets "layer_types" replace that pattern. It is done after `configure` in any case. */
bool config_layer_types(const json_object *json, ModelConfig *config, Error *error);

/* `key` comes after the architecture's name. NULL when absent. */
json_object *config_gguf_value(const Container *container, const char *key);

/* Makes the model a mixture. `size_key` gives the inner size of an expert. */
bool config_experts(const json_object *json, const char *size_key, ModelConfig *config,
                    Error *error);

/* These pass a key that is absent. */
bool config_expect_count(const json_object *json, const char *key, int expected, Error *error);
bool config_expect_silu(const json_object *json, const char *key, Error *error);
