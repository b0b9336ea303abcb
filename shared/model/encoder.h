/* What encoders are written with: layers whose rows all see one another, and which have biases,
 * layer norms and a GELU. They keep no KV. */
#pragma once

#include "model/family.h"

/* Two rows of a tensor table: a module's matrix and its bias, or a layer norm's two arrays. The
 * names are literals. Old checkpoints call the latter gamma and beta. */
/* clang-format off */
#define AFFINE_ROWS(weight, bias, use, rows, columns, module, gguf_module)                      \
    {weight, use, rows, columns, module ".weight", .gguf = gguf_module ".weight"},              \
    {bias, AS_ARRAY, rows, 1, module ".bias", .gguf = gguf_module ".bias"}
#define LAYER_NORM_ROWS(weight, bias, width, module, gguf_module)                               \
    {weight, AS_ARRAY, width, 1, module ".weight", gguf_module ".weight", .joined = module ".gamma"}, \
    {bias, AS_ARRAY, width, 1, module ".bias", gguf_module ".bias", .joined = module ".beta"}
/* clang-format on */

/* Of vectors as wide as the weight. The output may be the input. */
void pass_layer_norm(const Pass *pass, Weight weight, Weight bias, const float *input,
                     float *output);

/* As pass_linear(), with that bias. */
void pass_affine(const Pass *pass, Weight weight, Weight bias, LinearOp op);

/* The two halves of a layer, without their norms, which may come before or after. Each adds its
 * result to the residual. `shape` needs no input, output or rows. */
void pass_encoder_attention(const Pass *pass, const LayerPlan *layer, const float *input,
                            EncoderAttentionOp shape);
void pass_gelu_mlp(const Pass *pass, const LayerPlan *layer, const float *input, LinearMode gelu);

/* The first of those from after pass_qkv(), where the pass's rows are only the queries of `op`. */
void pass_encoder_queries(const Pass *pass, const LayerPlan *layer, EncoderAttentionOp op);

/* The form of GELU that transformers knows by the name under `key`, which is "gelu" by default. */
bool config_gelu(const json_object *json, const char *key, LinearMode *gelu, Error *error);
