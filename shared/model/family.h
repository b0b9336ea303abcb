/* What a family of models is made of, and what it is written with. Each is one file in arch/: its
 * config keys, its tensor tables and its layer. */
#pragma once

#include "model/forward.h"
#include "model/recipe.h"

/* Tensor tables */

/* Rows that follow one another with the same `weight` are joined into it, so they have the same
 * `columns`. If they are matrices, it has MAX_PARTS. A table ends with no weight.
 *
 * A name with a "*", which stands for an expert's number, makes the weight a stack of the config's
 * experts. `rows` are then one expert's, and a GGUF or joined tensor is [experts][rows][columns].
 */
typedef struct {
    Weight *weight;
    TensorUse use;
    int rows, columns;                /* an array has one column */
    const char *name, *gguf;          /* after the prefix of the network or the layer */
    const char *joined, *gguf_joined; /* of a first row: one tensor for all, which is tried first */
    bool alternates;       /* the joined tensor of safetensors has a row of each in turn */
    bool is_transposed;    /* and is [columns][rows], if it holds floats */
    const char *gguf_else; /* the whole name of a tensor that stands in, if it is absent */
} TensorRow;

typedef struct Planner Planner;
typedef void LayerTensors(Planner *planner, const ModelConfig *config, LayerPlan *layer);

/* Sets the prefix of the safetensors names that follow: the first of a list, which ends with NULL,
 * that has the row's tensor, or else the last. False if the checkpoint lacks that tensor. */
bool planner_enter(Planner *planner, const char *const *prefixes, const TensorRow *row);

bool planner_is_gguf(const Planner *planner);

/* The tensor of that name, after the prefix, or NULL. */
const Tensor *planner_find(const Planner *planner, const char *name);

/* Marks as of no use the tensors whose names, after the prefix, begin with one of a list. That ends
 * with NULL. */
void planner_leave_out(Planner *planner, const char *const *beginnings);

/* The one number, not 0, in the tensor that a row names; 1 if there is no such tensor. */
float planner_factor(Planner *planner, const TensorRow *row);

/* Finds and checks each tensor, and gives each weight a format and a place. */
void planner_add(Planner *planner, const TensorRow *rows);

/* The network's layers, under "layers.N." or its `layer_prefix`, and "blk.N.". */
void planner_add_layers(Planner *planner, int count);

/* Passes */

/* A pass as it is being written. `residual` is its stream of hidden vectors. */
typedef struct {
    const Forward *forward;
    OpList *ops;
    int rows;
    const ModelConfig *config;
    const Batch *batch;     /* NULL in the head */
    const Network *network; /* likewise */
    const float *previous;  /* a drafter's other input; see forward_mtp() */
    const int32_t *gather;
    const PackedTexts *texts; /* of an encoder */
} Pass;

/* NULL if the model lacks it. */
const float *pass_array(const Pass *pass, Weight weight);

/* These two complete an operation, and add it. Unless `op` says otherwise, a norm is of the pass's
 * hidden vectors, and its output is contiguous. */
void pass_norm(const Pass *pass, Weight weight, NormOp op);
void pass_linear(const Pass *pass, Weight weight, LinearOp op);

/* Of `op` it reads the input, the norm and the output, in which the layer's queries, keys and
 * values lie side by side. */
void pass_qkv(const Pass *pass, const LayerPlan *layer, LinearOp op);

/* output = scale * table[token], and the same for the residual and the embedding, where the
 * rows of images get theirs. */
void pass_look_up(const Pass *pass, Weight table, float scale, float *output);
void pass_embed(const Pass *pass, float scale);

/* These three read the residual through the layer's norm, and give what its `o_proj` or `mlp_out`
 * is to read. Attention multiplies its scores by `scale`, or with 0 by 1 / sqrt(head_dim). */
const float *pass_attention(const Pass *pass, const LayerPlan *layer, float scale);
const float *pass_delta_net(const Pass *pass, const LayerPlan *layer);
const float *pass_swiglu(const Pass *pass, const LayerPlan *layer);

/* residual += scale * weight(input) */
void pass_add(const Pass *pass, Weight weight, const float *input, float scale);

/* Chooses each row's experts, from the residual through `norm`. `scale` multiplies the logits. */
void pass_route(const Pass *pass, const LayerPlan *layer, Weight norm, float scale);

/* Completes the operation with the layer's experts and the choices of pass_route(), and adds it. */
void pass_experts(const Pass *pass, const LayerPlan *layer, ExpertsOp op);

/* residual += scale * mlp(norm(residual)), with the layer's MLP, its experts, or both. */
void pass_mlp(const Pass *pass, const LayerPlan *layer, float scale);

/* Families */

/* A network runs `input`, `layer` for each of its layers, and its final norm. */
typedef struct {
    void (*tensors)(Planner *planner, ModelPlan *plan, Network *network);
    LayerTensors *layer_tensors;     /* for planner_add_layers() */
    void (*input)(const Pass *pass); /* fills the residual; NULL for the plain embedding */
    void (*layer)(const Pass *pass, const LayerPlan *layer);
    const char *layer_prefix; /* NULL for "layers." */
} NetworkType;

typedef struct {
    const char *type; /* config.json's "model_type" */
    const char
        *text_type; /* NULL, or that of the text model, which `type` nests in "text_config" */
    const char *gguf_type; /* GGUF's "general.architecture"; NULL refuses GGUF */
    bool gguf_pairs_rows;  /* its converter interleaves the halves of each query and key head */
    bool pools;            /* its tensor tables serve a checkpoint that embeds or reranks */
    bool is_encoder;       /* see encoder.h; it does nothing else */
    bool qk_norm;
    bool has_layer_kinds; /* those that slide have their own heads and RoPE */

    /* transformers' defaults */
    int positions;
    int head_dim;         /* 0: an even share of the hidden size */
    float rotary_share;   /* of a head; 0 if RoPE always covers the whole */
    const char *defaults; /* NULL, or any others as a JSON object */

    /* Its own keys, or NULL. They may include some that are refused in other families. `configure`
     * finds their types checked, and the dimensions read. */
    const ConfigKey *keys;
    const char *mlp_key; /* NULL, or what stands for "intermediate_size" */
    /* NULL, or adds the keys that GGUF implies. */
    bool (*complete_gguf)(const Container *container, json_object *json, Error *error);
    bool (*configure)(const json_object *json, ModelConfig *config, Error *error);

    NetworkType networks[NETWORK_COUNT];
    float (*logit_scale)(const ModelConfig *config); /* NULL for 1 */
} Family;

/* arch/table.c has the list, which ends with NULL. */
extern const Family *const families[];

static inline const Family *family_of(const ModelConfig *config) {
    return families[config->family];
}
