#include "model/encoder.h"

#include "base/memory.h"

void pass_layer_norm(const Pass *p, Weight weight, Weight bias, const float *input, float *output) {
    LayerNormOp op = {.input = input,
                      .weight = pass_array(p, weight),
                      .bias = pass_array(p, bias),
                      .output = output,
                      .rows = p->rows,
                      .width = weight.rows,
                      .epsilon = p->config->epsilon};
    ops_add(p->ops, (Op){OP_LAYER_NORM, .layer_norm = op});
}

void pass_affine(const Pass *p, Weight weight, Weight bias, LinearOp op) {
    op.bias = pass_array(p, bias);
    pass_linear(p, weight, op);
}

void pass_encoder_attention(const Pass *p, const LayerPlan *layer, const float *input,
                            EncoderAttentionOp shape) {
    pass_qkv(p, layer, (LinearOp){.input = input, .output = p->forward->projected});
    shape.input = p->forward->projected;
    shape.rows = p->rows;
    pass_encoder_queries(p, layer, shape);
}

void pass_encoder_queries(const Pass *p, const LayerPlan *layer, EncoderAttentionOp op) {
    const Forward *f = p->forward;
    op.output = f->mixed;
    ops_add(p->ops, (Op){OP_ENCODER_ATTENTION, .encoder_attention = op});
    pass_affine(p, layer->o_proj, layer->o_bias,
                (LinearOp){.input = f->mixed, .output = f->residual, .mode = LINEAR_ADD});
}

void pass_gelu_mlp(const Pass *p, const LayerPlan *layer, const float *input, LinearMode gelu) {
    const Forward *f = p->forward;
    pass_affine(p, layer->mlp_in[0], layer->mlp_in_bias,
                (LinearOp){.input = input, .output = f->projected, .mode = gelu});
    pass_affine(p, layer->mlp_out, layer->mlp_out_bias,
                (LinearOp){.input = f->projected, .output = f->residual, .mode = LINEAR_ADD});
}

bool config_gelu(const json_object *json, const char *key, LinearMode *gelu, Error *error) {
    static const struct {
        const char *name;
        LinearMode mode;
    } forms[] = {{"gelu", LINEAR_GELU},
                 {"gelu_new", LINEAR_GELU_TANH},
                 {"gelu_fast", LINEAR_GELU_TANH},
                 {"gelu_pytorch_tanh", LINEAR_GELU_TANH}};
    const char *name = json_text(json, key, "gelu");
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        if (strcmp(name, forms[i].name) == 0) {
            *gelu = forms[i].mode;
            return true;
        }
    }
    return error_set(error, "a \"%s\" of \"%.64s\" is not supported", key, name);
}
