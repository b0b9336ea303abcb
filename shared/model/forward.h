/* The forward pass, written once over backend.h. Each function adds its operations to
 * `ops`, for the caller to run. Activations are in device memory. */
#pragma once

#include "model/device.h"
#include "model/model.h"

/* For a pass that has tokens of images. Row r starts as embeddings[sources[r]], once the embeddings
 * of all the rows' ids have been put at `text`, which is a part of that table. */
typedef struct {
    const float *embeddings;
    float *text;
    const int32_t *sources;
    const uint8_t *rope_axes; /* see AttentionOp */
} ImageRows;

/* The activations of one pass. */
typedef struct {
    const Model *model;
    int max_rows;
    float *residual;     /* [rows][hidden] */
    float *projected;    /* qkv_proj's output, an MLP's inner layer, or the MTP head's input */
    float *mixed;        /* the output of attention, of DeltaNet or of a shared expert */
    float *gates;        /* DeltaNet's b and a, or a router's logits */
    float *ordered;      /* the input of a matrix with act-order */
    float *layer_inputs; /* [rows][layers][...], where each layer has an input of its own */
    TreeState tree_state;

    /* After forward_target(): [sparse_layers][the batch's rows][chosen_experts]. The MTP head keeps
     * its own beyond those. */
    ExpertChoice *choices;
    void *experts_scratch;

    ImageRows images; /* the caller's to set; zeros for text alone */
} Forward;

/* What the experts add to the activations of a pass. */
size_t forward_experts_bytes(const Model *model, int max_rows);

/* Passes with trees have at most `max_tree_rows` rows. The weights must be loaded: the backend
 * checks its GEMMs on them. */
void forward_init(Forward *forward, const Model *model, Workspace *workspace, int max_rows,
                  int max_tree_rows);

/* What forward_init() does for each shape of matrix, with up to so many rows. */
void forward_check_gemm(const Forward *f, Weight weight, int rows);

/* For prefill: has the backend check and time its attention over the whole context. */
void forward_check_attention(const Forward *f);

/* Runs the model. `hidden` [rows][hidden] receives the output of the final norm. */
void forward_target(const Forward *forward, OpList *ops, const Batch *batch, float *hidden);

/* The texts of an encoder's batch, one for each sequence. */
typedef struct {
    const int32_t *starts;                  /* see EncoderAttentionOp */
    const int32_t *positions, *token_types; /* for each row, a row of the table */
} PackedTexts;

/* Runs an encoder's layers [first, end), from the tokens or from where it left off. The residual
 * holds their output. */
void forward_encoder(const Forward *forward, OpList *ops, const Batch *batch,
                     const PackedTexts *texts, int first, int end);

/* Gives what the head reads: `pooled` [rows][hidden] itself, or after a classifier's first layer.
 */
const float *forward_pooler(const Forward *forward, OpList *ops, const float *pooled, int rows);

/* Runs the MTP head. Row r pairs its token with previous[gather[r]], the hidden vector of the token
 * before it, and is stored at its own token's position: so a page depends only on its own tokens,
 * and position 0 is never attended to. With no `hidden` it only stores keys and values. */
void forward_mtp(const Forward *forward, OpList *ops, const Batch *batch, const float *previous,
                 const int32_t *gather, float *hidden);

/* `logits` is [rows][vocab]. */
void forward_logits(const Forward *forward, OpList *ops, const float *hidden, int rows,
                    float *logits);

/* Moves the KV of a path of each tree in the last forward_target() to its place. */
void forward_commit(const Forward *forward, OpList *ops, const Batch *batch, const Path *paths);

/* Advances each sequence's state along its pending path, with no pass. */
void forward_advance(const Forward *forward, OpList *ops, const Batch *batch);

/* The matrix of forward_logits(). */
Matrix forward_head(const Forward *forward);

/* to[r] = from[gather[r]], for hidden vectors. */
void forward_gather(const Forward *forward, OpList *ops, const float *from, const int32_t *gather,
                    int rows, float *to);
