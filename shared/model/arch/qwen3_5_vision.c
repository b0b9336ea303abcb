/* The vision tower of Qwen3.5 and 3.6. It sees an image whole, with learned positions that are
 * stretched over it and with 2-D RoPE, and an MLP merges each square of patches into a token. */
#include <math.h>

#include "base/memory.h"
#include "model/tower_type.h"

/* Settings */

enum { ROPE_THETA = 10000 };

/* Qwen's own, for an mmproj file or a folder that has no settings of the processor. */
static void set_usual(TowerConfig *c) {
    c->processor.scheme = IMAGES_WHOLE;
    c->processor.filter = RESAMPLE_BICUBIC;
    c->processor.least_pixels = 1 << 16;
    c->processor.most_pixels = 1 << 24;
    c->rope_theta = ROPE_THETA;
}

static bool read_sections(const json_object *list, TowerConfig *c, Error *error) {
    static const int usual[ROPE_AXES] = {11, 11, 10};
    for (int axis = 0; axis < ROPE_AXES; axis++) {
        const json_object *pairs = json_item(list, axis);
        c->rope_sections[axis] = list ? json_object_get_int(pairs) : usual[axis];
        if (list && (!json_object_is_type(pairs, json_type_int) || c->rope_sections[axis] < 0))
            return error_set(error, "the sections of multimodal RoPE must be three counts");
    }
    return true;
}

static bool read_processor(const json_object *json, TowerConfig *c, Error *error) {
    static const float clip_mean[] = {0.48145466f, 0.4578275f, 0.40821073f},
                       clip_deviation[] = {0.26862954f, 0.26130258f, 0.27577711f};
    ImageProcessor *p = &c->processor;
    for (int i = 0; i < 3; i++) { /* transformers' defaults are Qwen2-VL's */
        p->mean[i] = 255 * clip_mean[i];
        p->deviation[i] = 255 * clip_deviation[i];
    }
    const json_object *size = json_member(json, "size");
    int least, most;
    return config_expect_count(json, "patch_size", p->patch, error) &&
           config_expect_count(json, "merge_size", p->merge, error) &&
           config_expect_count(json, "temporal_patch_size", c->frames, error) &&
           config_count(size, "shortest_edge", 56 * 56, INT32_MAX, &least, error) &&
           config_count(size, "longest_edge", 28 * 28 * 1280, INT32_MAX, &most, error) &&
           config_count(json, "min_pixels", least, INT32_MAX, &p->least_pixels, error) &&
           config_count(json, "max_pixels", most, INT32_MAX, &p->most_pixels, error) &&
           tower_read_colours(json, p, error);
}

static bool configure(const TowerSettings *settings, TowerConfig *c, Error *error) {
    const json_object *json = settings->vision, *text = json_member(settings->model, "text_config");
    const json_object *rope =
        json_member(text, "rope_scaling") ?: json_member(text, "rope_parameters");
    int positions;
    set_usual(c);
    c->epsilon = 1e-6f;
    if (!config_count(json, "hidden_size", 1152, 1 << 13, &c->hidden, error) ||
        !config_count(json, "intermediate_size", 4304, 1 << 15, &c->intermediate, error) ||
        !config_count(json, "depth", 27, MAX_TOWER_LAYERS, &c->layers, error) ||
        !config_count(json, "num_heads", 16, 256, &c->heads, error) ||
        !config_count(json, "num_position_embeddings", 2304, 1 << 16, &positions, error) ||
        !config_count(json, "patch_size", 16, MAX_PATCH, &c->processor.patch, error) ||
        !config_count(json, "spatial_merge_size", 2, MAX_MERGE, &c->processor.merge, error) ||
        !config_count(json, "temporal_patch_size", 2, 4, &c->frames, error) ||
        !config_factor(json_member(json, "rope_parameters"), "rope_theta", ROPE_THETA,
                       &c->rope_theta, error) ||
        (json_member(json, "hidden_act") &&
         !config_gelu(json, "hidden_act", &c->activation, error)) ||
        !read_sections(json_member(rope, "mrope_section"), c, error))
        return false;
    c->side = (int)sqrt(positions);
    return !settings->processor || read_processor(settings->processor, c, error) ||
           error_wrap(error, "the image processor");
}

static bool configure_gguf(const Container *mmproj, const Container *model, TowerConfig *c,
                           Error *error) {
    const json_object *taps = json_member(mmproj->gguf, "clip.vision.is_deepstack_layers");
    for (size_t i = 0; i < json_count(taps); i++)
        if (json_is_true(json_item(taps, i)))
            return error_set(error, "Qwen3-VL's DeepStack is not supported");
    set_usual(c);
    return config_count(mmproj->gguf, "clip.vision.spatial_merge_size", 2, MAX_MERGE,
                        &c->processor.merge, error) &&
           read_sections(config_gguf_value(model, "rope.dimension_sections"), c, error);
}

/* Tensors */

static void tensors(Planner *planner, TowerPlan *t) {
    const TowerConfig *c = &t->config;
    int d = c->hidden, merged = d * tower_token_patches(c), pixels = tower_patch_values(c);
    const TensorRow table[] = {
        AFFINE_ROWS(&t->patches, &t->patches_bias, AS_MATRIX, d, pixels, "patch_embed.proj",
                    "v.patch_embd"),
        {&t->positions, AS_ARRAY, c->side * c->side, d, "pos_embed.weight",
         .gguf = "v.position_embd.weight"},
        LAYER_NORM_ROWS(&t->norm, &t->norm_bias, d, "merger.norm", "v.post_ln"),
        AFFINE_ROWS(&t->projector[0], &t->projector_bias[0], AS_MATRIX, merged, merged,
                    "merger.linear_fc1", "mm.0"),
        AFFINE_ROWS(&t->projector[1], &t->projector_bias[1], AS_MATRIX, c->output, merged,
                    "merger.linear_fc2", "mm.2"),
        {0},
    };
    /* GGUF has a matrix for each of the two frames. */
    const TensorRow second_frame[] = {
        {&t->second_frame, AS_MATRIX, d, pixels, .gguf = "v.patch_embd.weight.1"},
        {0},
    };
    planner_add(planner, table);
    if (planner_is_gguf(planner))
        planner_add(planner, second_frame);
}

static void layer_tensors(Planner *planner, const TowerConfig *c, LayerPlan *l) {
    int d = c->hidden, f = c->intermediate;
    const TensorRow table[] = {
        LAYER_NORM_ROWS(&l->input_norm, &l->input_norm_bias, d, "norm1", "ln1"),
        {l->qkv_proj, AS_MATRIX, 3 * d, d, "attn.qkv.weight", .gguf = "attn_qkv.weight"},
        {&l->qkv_bias, AS_ARRAY, 3 * d, 1, "attn.qkv.bias", .gguf = "attn_qkv.bias"},
        AFFINE_ROWS(&l->o_proj, &l->o_bias, AS_MATRIX, d, d, "attn.proj", "attn_out"),
        LAYER_NORM_ROWS(&l->mlp_norm, &l->mlp_norm_bias, d, "norm2", "ln2"),
        AFFINE_ROWS(l->mlp_in, &l->mlp_in_bias, AS_MATRIX, f, d, "mlp.linear_fc1", "ffn_up"),
        AFFINE_ROWS(&l->mlp_out, &l->mlp_out_bias, AS_MATRIX, d, f, "mlp.linear_fc2", "ffn_down"),
        {0},
    };
    planner_add(planner, table);
}

/* The projector */

static void project(const Pass *pass, const TowerPlan *t, const float *input, float *scratch,
                    float *output) {
    pass_affine(pass, t->projector[0], t->projector_bias[0],
                (LinearOp){.input = input, .output = scratch, .mode = LINEAR_GELU});
    pass_affine(pass, t->projector[1], t->projector_bias[1],
                (LinearOp){.input = scratch, .output = output});
}

const TowerType qwen3_5_tower = {
    .model_types = KEYS("qwen3_5", "qwen3_5_moe"),
    .projector = "qwen3vl_merger",
    .prefixes = KEYS("model.visual.", "visual.", "model.language_model.visual."),
    .layers = "blocks",
    .witness = "patch_embed.proj.weight",
    .configure = configure,
    .configure_gguf = configure_gguf,
    .tensors = tensors,
    .layer_tensors = layer_tensors,
    .project = project,
};
