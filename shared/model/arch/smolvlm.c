/* SmolVLM, which is Idefics3: a Llama, and a SigLIP tower that sees an image in square tiles. One
 * matrix turns each square of patches into a token. */
#include "base/memory.h"
#include "llama.h"
#include "model/tower_type.h"

/* The text model */

static bool configure_text(const json_object *json, ModelConfig *config, Error *error) {
    const char *type = json_text(json, "model_type", "llama");
    return strcmp(type, "llama") == 0
               ? llama_configure(json, config, error)
               : error_set(error, "a text model of the type \"%.64s\" is not supported", type);
}

#define IN_COMMON                                                                                  \
    .text_type = "llama", .positions = 2048, .configure = configure_text,                          \
    .networks[NETWORK_TARGET] = {llama_tensors, llama_layer_tensors, .layer = llama_layer}

const Family idefics3_family = {.type = "idefics3", IN_COMMON};
const Family smolvlm_family = {.type = "smolvlm", IN_COMMON};

/* The tower's settings */

enum { LONGEST_EDGE = 4096, MAX_TILES = 6 /* along a side: the vocabulary names no more */ };

static bool set_tiles(TowerConfig *c, int longest_edge, bool splits, Error *error) {
    ImageProcessor *p = &c->processor;
    p->scheme = IMAGES_TILED;
    p->tile = c->side * p->patch;
    p->longest_edge = MIN(longest_edge, MAX_TILES * p->tile);
    p->splits = splits;
    return c->side % p->merge == 0 ||
           error_set(error, "%d patches can't be merged %d at a time", c->side, p->merge);
}

static bool configure(const TowerSettings *settings, TowerConfig *c, Error *error) {
    const json_object *json = settings->vision, *processor = settings->processor;
    int tile, longest_edge;
    c->processor.filter = RESAMPLE_LANCZOS;
    c->epsilon = (float)json_number(json, "layer_norm_eps", 1e-6);
    if (!config_count(json, "hidden_size", 1152, 1 << 13, &c->hidden, error) ||
        !config_count(json, "intermediate_size", 3072, 1 << 15, &c->intermediate, error) ||
        !config_count(json, "num_hidden_layers", 12, MAX_TOWER_LAYERS, &c->layers, error) ||
        !config_count(json, "num_attention_heads", 16, 256, &c->heads, error) ||
        !config_count(json, "image_size", 224, MAX_TILE, &tile, error) ||
        !config_count(json, "patch_size", 32, MAX_PATCH, &c->processor.patch, error) ||
        !config_count(settings->model, "scale_factor", 2, MAX_MERGE, &c->processor.merge, error) ||
        (json_member(json, "hidden_act") &&
         !config_gelu(json, "hidden_act", &c->activation, error)))
        return false;
    c->side = tile / c->processor.patch;
    const json_object *size = json_member(processor, "size");
    if (size && !json_member(size, "longest_edge"))
        return error_set(error, "the image processor's \"size\" needs a \"longest_edge\"");
    return (config_expect_count(json_member(processor, "max_image_size"), "longest_edge",
                                c->side * c->processor.patch, error) &&
            config_count(size, "longest_edge", 4 * tile, LONGEST_EDGE, &longest_edge, error) &&
            tower_read_colours(processor, &c->processor, error) &&
            set_tiles(c, longest_edge, json_flag(processor, "do_image_splitting", true), error)) ||
           error_wrap(error, "the image processor");
}

static bool configure_gguf(const Container *mmproj, const Container *model, TowerConfig *c,
                           Error *error) {
    (void)model;
    int longest_edge;
    c->processor.filter = RESAMPLE_LANCZOS;
    return config_count(mmproj->gguf, "clip.vision.projector.scale_factor", 2, MAX_MERGE,
                        &c->processor.merge, error) &&
           config_count(mmproj->gguf, "clip.vision.preproc_image_size",
                        4 * c->side * c->processor.patch, LONGEST_EDGE, &longest_edge, error) &&
           set_tiles(c, longest_edge, true, error);
}

/* The tower */

static void tensors(Planner *planner, TowerPlan *t) {
    const TowerConfig *c = &t->config;
    int d = c->hidden;
    const TensorRow table[] = {
        AFFINE_ROWS(&t->patches, &t->patches_bias, AS_MATRIX, d, tower_patch_values(c),
                    "vision_model.embeddings.patch_embedding", "v.patch_embd"),
        {&t->positions, AS_ARRAY, c->side * c->side, d,
         "vision_model.embeddings.position_embedding.weight", .gguf = "v.position_embd.weight"},
        LAYER_NORM_ROWS(&t->norm, &t->norm_bias, d, "vision_model.post_layernorm", "v.post_ln"),
        {&t->projector[0], AS_MATRIX, c->output, d * tower_token_patches(c),
         "connector.modality_projection.proj.weight", .gguf = "mm.model.fc.weight"},
        {0},
    };
    planner_add(planner, table);
}

static void layer_tensors(Planner *planner, const TowerConfig *c, LayerPlan *l) {
    int d = c->hidden, f = c->intermediate;
    const TensorRow table[] = {
        LAYER_NORM_ROWS(&l->input_norm, &l->input_norm_bias, d, "layer_norm1", "ln1"),
        {l->qkv_proj, AS_MATRIX, d, d, "self_attn.q_proj.weight", .gguf = "attn_q.weight"},
        {l->qkv_proj, AS_MATRIX, d, d, "self_attn.k_proj.weight", .gguf = "attn_k.weight"},
        {l->qkv_proj, AS_MATRIX, d, d, "self_attn.v_proj.weight", .gguf = "attn_v.weight"},
        {&l->qkv_bias, AS_ARRAY, d, 1, "self_attn.q_proj.bias", .gguf = "attn_q.bias"},
        {&l->qkv_bias, AS_ARRAY, d, 1, "self_attn.k_proj.bias", .gguf = "attn_k.bias"},
        {&l->qkv_bias, AS_ARRAY, d, 1, "self_attn.v_proj.bias", .gguf = "attn_v.bias"},
        AFFINE_ROWS(&l->o_proj, &l->o_bias, AS_MATRIX, d, d, "self_attn.out_proj", "attn_out"),
        LAYER_NORM_ROWS(&l->mlp_norm, &l->mlp_norm_bias, d, "layer_norm2", "ln2"),
        {0},
    };
    const TensorRow mlp[] = {
        AFFINE_ROWS(l->mlp_in, &l->mlp_in_bias, AS_MATRIX, f, d, "mlp.fc1", "ffn_up"),
        AFFINE_ROWS(&l->mlp_out, &l->mlp_out_bias, AS_MATRIX, d, f, "mlp.fc2", "ffn_down"),
        {0},
    };
    /* llama.cpp's converter once gave these two each other's names, as published files still do. */
    const TensorRow swapped[] = {
        AFFINE_ROWS(l->mlp_in, &l->mlp_in_bias, AS_MATRIX, f, d, "mlp.fc1", "ffn_down"),
        AFFINE_ROWS(&l->mlp_out, &l->mlp_out_bias, AS_MATRIX, d, f, "mlp.fc2", "ffn_up"),
        {0},
    };
    const Tensor *up = planner_find(planner, "ffn_up.weight");
    planner_add(planner, table);
    planner_add(planner, up && up->shape[0] != f ? swapped : mlp);
}

/* The patches come in the order of its pixel shuffle already. */
static void project(const Pass *pass, const TowerPlan *t, const float *input, float *scratch,
                    float *output) {
    (void)scratch;
    pass_linear(pass, t->projector[0], (LinearOp){.input = input, .output = output});
}

const TowerType smolvlm_tower = {
    .model_types = KEYS("idefics3", "smolvlm"),
    .projector = "idefics3",
    .gguf_model_type = "llama",
    .prefixes = KEYS("model."),
    .layers = "vision_model.encoder.layers",
    .witness = "vision_model.embeddings.patch_embedding.weight",
    .configure = configure,
    .configure_gguf = configure_gguf,
    .tensors = tensors,
    .layer_tensors = layer_tensors,
    .project = project,
};
