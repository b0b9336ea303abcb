#include "checkpoint/config.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

enum { REQUIRED = -1, MAX_GROUP = 32 };

static const struct {
    const char *type;
    bool hybrid, qk_norm, qkv_bias;
} families[] = {
    {"qwen3_5", .hybrid = true, .qk_norm = true},
    {"qwen3_5_text", .hybrid = true, .qk_norm = true},
    {"qwen3", .qk_norm = true},
    {"qwen2", .qkv_bias = true},
    {"llama", .hybrid = false},
};

static bool read_count(const json_object *json, const char *key, int fallback, int most, int *out,
                       Error *error) {
    double value = json_member(json, key) ? json_number(json, key, 0) : fallback;
    if (!json_member(json, key) && fallback == REQUIRED)
        return error_set(error, "\"%s\" is missing", key);
    if (!(value >= 1 && value <= most && value == floor(value)))
        return error_set(error, "\"%s\" must be a whole number from 1 to %d", key, most);
    *out = (int)value;
    return true;
}

static bool expect_count(const json_object *json, const char *key, int expected, Error *error) {
    return json_number(json, key, expected) == expected ||
           error_set(error, "only a \"%s\" of %d is supported", key, expected);
}

static bool read_dimensions(const json_object *json, ModelConfig *c, Error *error) {
    if (!read_count(json, "vocab_size", REQUIRED, 1 << 20, &c->vocab, error) ||
        !read_count(json, "hidden_size", REQUIRED, 1 << 15, &c->hidden, error) ||
        !read_count(json, "intermediate_size", REQUIRED, 1 << 17, &c->intermediate, error) ||
        !read_count(json, "num_hidden_layers", REQUIRED, MAX_LAYERS, &c->layers, error) ||
        !read_count(json, "max_position_embeddings", 32768, 1 << 30, &c->max_positions, error) ||
        !read_count(json, "num_attention_heads", REQUIRED, 256, &c->heads, error) ||
        !read_count(json, "num_key_value_heads", c->heads, c->heads, &c->kv_heads, error) ||
        !read_count(json, "head_dim", c->hidden / c->heads, 1 << 15, &c->head_dim, error))
        return false;
    if (c->head_dim != 64 && c->head_dim != 128 && c->head_dim != 256)
        return error_set(error, "heads of size %d are not supported; 64, 128 and 256 are",
                         c->head_dim);
    if (c->heads % c->kv_heads != 0 || c->heads / c->kv_heads > MAX_GROUP)
        return error_set(error, "%d attention heads can't share %d key-value heads", c->heads,
                         c->kv_heads);
    if (c->hidden % MATRIX_COLUMN_UNIT != 0 || c->intermediate % MATRIX_COLUMN_UNIT != 0)
        return error_set(error, "\"hidden_size\" and \"intermediate_size\" must be multiples of %d",
                         MATRIX_COLUMN_UNIT);
    c->epsilon = (float)json_number(json, "rms_norm_eps", 1e-6);
    return (c->epsilon > 0 && c->epsilon < 1) ||
           error_set(error, "\"rms_norm_eps\" must be between 0 and 1");
}

static bool refuse_variants(const json_object *json, Error *error) {
    static const char *const flags[] = {"attention_bias", "mlp_bias", "use_sliding_window"};
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (json_flag(json, flags[i], false))
            return error_set(error, "\"%s\" is not supported", flags[i]);
    static const char *const activations[] = {"hidden_act", "output_gate_type"};
    for (size_t i = 0; i < COUNT_OF(activations); i++) {
        const char *name = json_text(json, activations[i], "silu");
        if (strcmp(name, "silu") != 0 && strcmp(name, "swish") != 0)
            return error_set(error, "a \"%s\" of \"%s\" is not supported", activations[i], name);
    }
    return true;
}

static bool read_hybrid(const json_object *json, ModelConfig *c, Error *error) {
    int interval;
    if (!read_count(json, "linear_num_key_heads", REQUIRED, 256, &c->key_heads, error) ||
        !read_count(json, "linear_num_value_heads", REQUIRED, 256, &c->value_heads, error) ||
        !read_count(json, "full_attention_interval", 4, MAX_LAYERS, &interval, error) ||
        !expect_count(json, "linear_key_head_dim", DELTA_DIM, error) ||
        !expect_count(json, "linear_value_head_dim", DELTA_DIM, error) ||
        !expect_count(json, "linear_conv_kernel_dim", CONV_TAPS, error))
        return false;
    if (c->value_heads % c->key_heads != 0)
        return error_set(error, "%d linear value heads can't share %d key heads", c->value_heads,
                         c->key_heads);
    c->gated_attention = json_flag(json, "attn_output_gate", true);
    c->norm_adds_one = true;

    const json_object *types = json_member(json, "layer_types");
    if (types && json_count(types) != (size_t)c->layers)
        return error_set(error, "\"layer_types\" must list %d layers", c->layers);
    for (int i = 0; i < c->layers; i++) {
        const char *type = (i + 1) % interval == 0 ? "full_attention" : "linear_attention";
        if (types)
            type = json_object_get_string(json_object_array_get_idx(types, i));
        c->is_delta[i] = type && strcmp(type, "linear_attention") == 0;
        if (!c->is_delta[i] && !(type && strcmp(type, "full_attention") == 0))
            return error_set(error, "layer %d has the unknown type \"%s\"", i, type ? type : "");
    }
    return true;
}

/* Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between. */
static double stretch_llama3(const json_object *rope, double frequency) {
    double factor = json_number(rope, "factor", 8), low = json_number(rope, "low_freq_factor", 1);
    double high = json_number(rope, "high_freq_factor", 4);
    double turns =
        json_number(rope, "original_max_position_embeddings", 8192) * frequency / (2 * M_PI);
    double kept = fmin(1, fmax(0, (turns - low) / (high - low)));
    return frequency * (kept + (1 - kept) / factor);
}

static bool read_rope(const json_object *json, ModelConfig *c, Error *error) {
    const json_object *rope = json_member(json, "rope_parameters");
    if (!rope)
        rope = json_member(json, "rope_scaling");
    double theta = json_number(rope, "rope_theta", json_number(json, "rope_theta", 10000));
    double share = json_number(rope, "partial_rotary_factor",
                               json_number(json, "partial_rotary_factor", c->key_heads ? 0.25 : 1));
    const char *type = json_text(rope, "rope_type", json_text(rope, "type", "default"));
    bool llama3 = strcmp(type, "llama3") == 0;
    if (!llama3 && strcmp(type, "default") != 0)
        return error_set(error, "the RoPE type \"%s\" is not supported", type);
    if (!(share > 0 && share <= 1) || (int)(c->head_dim * share) % 2 != 0)
        return error_set(error, "\"partial_rotary_factor\" must leave an even part of a head");
    c->rotary_dim = (int)(c->head_dim * share);
    for (int i = 0; i < c->rotary_dim / 2; i++) {
        double frequency = pow(theta, -2.0 * i / c->rotary_dim);
        c->frequencies[i] = (float)(llama3 ? stretch_llama3(rope, frequency) : frequency);
        if (!isfinite(c->frequencies[i]))
            return error_set(error, "\"rope_theta\" and its scaling must be positive");
    }
    return true;
}

bool config_parse(const json_object *root, ModelConfig *config, Error *error) {
    const char *type = json_text(root, "model_type", "");
    size_t family = 0;
    while (family < COUNT_OF(families) && strcmp(type, families[family].type) != 0)
        family++;
    if (family == COUNT_OF(families))
        return error_set(
            error, "the model type \"%s\" is not supported; qwen3_5, qwen3, qwen2 and llama are",
            type);

    const json_object *text = json_typed(root, "text_config", json_type_object);
    const json_object *json = text ? text : root;
    *config = (ModelConfig){.qk_norm = families[family].qk_norm,
                            .qkv_bias = families[family].qkv_bias,
                            .random_weights = json_flag(root, RANDOM_WEIGHTS_KEY, false),
                            .tied_embeddings = json_flag(root, "tie_word_embeddings", false) ||
                                               json_flag(json, "tie_word_embeddings", false)};
    snprintf(config->type, sizeof config->type, "%s", families[family].hybrid ? "qwen3_5" : type);
    return read_dimensions(json, config, error) && refuse_variants(json, error) &&
           (!families[family].hybrid || read_hybrid(json, config, error)) &&
           read_rope(json, config, error);
}

bool config_read(const char *folder, ModelConfig *config, Error *error) {
    char *path = xasprintf("%s/config.json", folder);
    json_object *root = json_read_object(path, error);
    bool ok = root && (config_parse(root, config, error) || error_wrap(error, "%s", path));
    json_object_put(root);
    free(path);
    return ok;
}
