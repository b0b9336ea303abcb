#include "model/config.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "model/family.h"

enum { MAX_GROUP = 32 };

/* What is read for every family. */
static const ConfigKey model_keys[] = {
    {"hidden_size", json_type_double, "embedding_length", .gguf_needs = true},
    {"intermediate_size", json_type_double, .gguf = "feed_forward_length"},
    {"num_local_experts", json_type_double, .gguf = "expert_count"},
    {"num_experts_per_tok", json_type_double, .gguf = "expert_used_count"},
    {"moe_intermediate_size", json_type_double, .gguf = "expert_feed_forward_length"},
    {"shared_expert_intermediate_size", json_type_double,
     .gguf = "expert_shared_feed_forward_length"},
    {"num_hidden_layers", json_type_double, "block_count", .gguf_needs = true},
    {"max_position_embeddings", json_type_double, .gguf = "context_length"},
    {"num_attention_heads", json_type_double, "attention.head_count", .gguf_needs = true},
    {"num_key_value_heads", json_type_double, .gguf = "attention.head_count_kv"},
    {"head_dim", json_type_double, .gguf = "attention.key_length"},
    {"rms_norm_eps", json_type_double, "attention.layer_norm_rms_epsilon", .gguf_needs = true},
    {"rope_theta", json_type_double, .gguf = "rope.freq_base"},
    /* GGUF's is a count: see restate_rope(). */
    {"partial_rotary_factor", json_type_double, .gguf = "rope.dimension_count"},
    {RANDOM_WEIGHTS_KEY, .type = json_type_boolean},
    {"attention_bias", .type = json_type_boolean},
    {"attention_chunk_size", .type = json_type_double},
    {"hidden_act", .type = json_type_string},
    {"is_causal", .type = json_type_boolean},
    {"layer_types", .type = json_type_array},
    {"mlp_bias", .type = json_type_boolean},
    {"model_type", .type = json_type_string},
    {"original_max_position_embeddings", .type = json_type_double},
    {"per_layer_config", .type = json_type_object},
    {"rope_parameters", .type = json_type_object},
    {"rope_scaling", .type = json_type_object},
    {"sliding_window", .type = json_type_double},
    {"text_config", .type = json_type_object},
    {"tie_word_embeddings", .type = json_type_boolean},
    {"transformers_weights", .type = json_type_string},
    {"use_sliding_window", .type = json_type_boolean},
    {0},
};

/* By config.json's name for it, or by GGUF's. -1 if there is none. */
static int find_family(const char *type, bool is_gguf, Error *error) {
    AUTO(buffer_free) Buffer known = {0};
    for (int i = 0; families[i]; i++) {
        const char *name = is_gguf ? families[i]->gguf_type : families[i]->type;
        const char *alias = is_gguf ? NULL : families[i]->text_type;
        if (!name)
            continue;
        if (strcmp(type, name) == 0 || (alias && strcmp(type, alias) == 0))
            return i;
        buffer_printf(&known, "%s%s", !known.length ? "" : families[i + 1] ? ", " : " and ", name);
    }
    error_format(error, "the %s \"%.64s\" is not supported; %s are",
                 is_gguf ? "architecture" : "model type", type, known.data);
    return -1;
}

/* config.json */

/* Whether it is among the family's own keys, by either name. */
static bool family_reads(const Family *family, const char *name) {
    for (const ConfigKey *key = family->keys; key && key->key; key++)
        if (strcmp(key->key, name) == 0 || (key->gguf && strcmp(key->gguf, name) == 0))
            return true;
    return false;
}

bool config_count(const json_object *json, const char *key, int fallback, int most, int *out,
                  Error *error) {
    if (!config_check_types(json, (ConfigKey[]){{key, .type = json_type_double}, {0}}, error))
        return false;
    double value = json_number(json, key, fallback);
    if (!json_member(json, key) && fallback == NO_DEFAULT)
        return error_set(error, "\"%s\" is missing", key);
    if (!(value >= 1 && value <= most && value == floor(value)))
        return error_set(error, "\"%s\" must be a whole number from 1 to %d", key, most);
    *out = (int)value;
    return true;
}

bool config_factor(const json_object *json, const char *key, float fallback, float *out,
                   Error *error) {
    double value = json_number(json, key, fallback);
    if (!(value >= 1e-6 && value <= 1e6))
        return error_set(error, "\"%s\" must be from 1e-6 to 1e6", key);
    *out = (float)value;
    return true;
}

bool config_expect_count(const json_object *json, const char *key, int expected, Error *error) {
    return json_number(json, key, expected) == expected ||
           error_set(error, "only a \"%s\" of %d is supported", key, expected);
}

bool config_expect_silu(const json_object *json, const char *key, Error *error) {
    const char *name = json_text(json, key, "silu");
    return strcmp(name, "silu") == 0 || strcmp(name, "swish") == 0 ||
           error_set(error, "a \"%s\" of \"%s\" is not supported", key, name);
}

/* Of a matrix's columns. */
static bool read_width(const json_object *json, const char *key, int most, int *out, Error *error) {
    return config_count(json, key, NO_DEFAULT, most, out, error) &&
           (*out % MATRIX_COLUMN_UNIT == 0 ||
            error_set(error, "\"%s\" must be a multiple of %d", key, MATRIX_COLUMN_UNIT));
}

static const char *either_key(const json_object *json, const char *usual, const char *other) {
    return !json_member(json, usual) && json_member(json, other) ? other : usual;
}

bool config_experts(const json_object *json, const char *size_key, ModelConfig *c, Error *error) {
    return config_count(json, either_key(json, "num_local_experts", "num_experts"), NO_DEFAULT,
                        MAX_EXPERTS, &c->experts, error) &&
           config_count(json, either_key(json, "num_experts_per_tok", "top_k_experts"), NO_DEFAULT,
                        MIN(c->experts, MAX_CHOSEN_EXPERTS), &c->chosen_experts, error) &&
           read_width(json, size_key, 1 << 15, &c->expert_size, error);
}

bool config_heads(const json_object *json, const char *kv_key, const char *dim_key, HeadShape usual,
                  const ModelConfig *c, HeadShape *out, Error *error) {
    if (!config_count(json, kv_key, usual.kv_heads, c->heads, &out->kv_heads, error) ||
        !config_count(json, dim_key, usual.dim, 1 << 15, &out->dim, error))
        return false;
    if (c->is_encoder)
        return (out->kv_heads == c->heads && out->dim * c->heads == c->hidden &&
                out->dim % 8 == 0 && out->dim <= MAX_ENCODER_HEAD_DIM) ||
               error_set(error,
                         "an encoder's heads must share \"hidden_size\" evenly, in multiples of 8 "
                         "up to %d",
                         MAX_ENCODER_HEAD_DIM);
    if (out->dim < 64 || out->dim > MAX_HEAD_DIM || __builtin_popcount(out->dim) != 1)
        return error_set(error, "heads of size %d are not supported; 64, 128, 256 and 512 are",
                         out->dim);
    return (c->heads % out->kv_heads == 0 && c->heads / out->kv_heads <= MAX_GROUP) ||
           error_set(error, "%d attention heads can't share %d key-value heads", c->heads,
                     out->kv_heads);
}

bool config_window(const json_object *json, ModelConfig *c, Error *error) {
    return (!json_member(json, "sliding_window") && !memchr(c->is_sliding, true, c->layers)) ||
           config_count(json, "sliding_window", NO_DEFAULT, MAX_POSITIONS, &c->window, error);
}

static bool read_dimensions(const json_object *json, const Family *family, ModelConfig *c,
                            Error *error) {
    if (!config_count(json, "vocab_size", NO_DEFAULT, 1 << 20, &c->vocab, error) ||
        !read_width(json, "hidden_size", 1 << 15, &c->hidden, error) ||
        !read_width(json, family->mlp_key ?: "intermediate_size", 1 << 17, &c->intermediate,
                    error) ||
        !config_count(json, "num_hidden_layers", NO_DEFAULT, MAX_LAYERS, &c->layers, error) ||
        !config_count(json, "max_position_embeddings", family->positions, MAX_POSITIONS,
                      &c->max_positions, error) ||
        !config_count(json, "num_attention_heads", NO_DEFAULT, 256, &c->heads, error) ||
        !config_heads(json, "num_key_value_heads", "head_dim",
                      (HeadShape){c->heads, family->head_dim ?: c->hidden / c->heads}, c,
                      &c->sliding_heads, error))
        return false;
    c->kv_heads = c->sliding_heads.kv_heads;
    c->head_dim = c->sliding_heads.dim;
    c->epsilon = (float)json_number(json, "rms_norm_eps", 1e-6);
    return (c->epsilon > 0 && c->epsilon < 1) ||
           error_set(error, "\"rms_norm_eps\" must be between 0 and 1");
}

static bool refuse_variants(const json_object *json, const Family *family, Error *error) {
    static const char *const flags[] = {"attention_bias", "mlp_bias", "use_sliding_window"};
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (json_flag(json, flags[i], false) && !family_reads(family, flags[i]))
            return error_set(error, "\"%s\" is not supported", flags[i]);
    if (family->is_encoder)
        return true;
    if (!json_flag(json, "is_causal", true))
        return error_set(error, "an \"is_causal\" of false is not supported");
    const json_object *by_layer = json_member(json, "per_layer_config");
    if (by_layer && json_object_object_length(by_layer) &&
        !family_reads(family, "per_layer_config"))
        return error_set(error, "\"per_layer_config\" is not supported");
    return config_expect_silu(json, "hidden_act", error);
}

bool config_layer_types(const json_object *json, ModelConfig *c, Error *error) {
    const json_object *types = json_member(json, "layer_types");
    if (types && json_count(types) != (size_t)c->layers)
        return error_set(error, "\"layer_types\" must list %d layers", c->layers);
    for (int i = 0; types && i < c->layers; i++) {
        const char *type = json_object_get_string(json_object_array_get_idx(types, i)) ?: "";
        c->is_delta[i] = c->key_heads && strcmp(type, "linear_attention") == 0;
        c->is_sliding[i] = c->window && strcmp(type, "sliding_attention") == 0;
        if (!c->is_delta[i] && !c->is_sliding[i] && strcmp(type, "full_attention") != 0)
            return error_set(
                error, "\"layer_types\" gives layer %d the type \"%.64s\", which is not supported",
                i, type);
    }
    return true;
}

static bool read_ropes(const json_object *json, const Family *family, ModelConfig *c,
                       Error *error) {
    static const char *const layer_types[] = {"full_attention", "sliding_attention"};
    int positions = c->max_positions;
    for (int is_sliding = 0; is_sliding <= family->has_layer_kinds; is_sliding++) {
        RopeUse use = {c->type, family->has_layer_kinds ? layer_types[is_sliding] : NULL,
                       config_head_shape(c, is_sliding).dim, family->rotary_share, positions};
        if (!rope_read(json, &use, &c->ropes[is_sliding], error))
            return false;
        c->max_positions = MAX(c->max_positions, use.positions);
    }
    if (!family->has_layer_kinds)
        c->ropes[true] = c->ropes[false];
    return true;
}

/* A null stands for the default only of an object: a window of null is none. */
static json_object *with_defaults(const json_object *json, const Family *family) {
    json_object *whole = json_tokener_parse(family->defaults ?: "{}");
    json_object_object_foreach(json, key, value) {
        if (value || !json_typed(whole, key, json_type_object))
            json_object_object_add(whole, key, json_object_get(value));
    }
    return whole;
}

bool config_parse(const json_object *root, ModelConfig *config, Error *error) {
    const char *type = json_text(root, "model_type", "");
    int index = config_check_types(root, model_keys, error) ? find_family(type, false, error) : -1;
    if (index < 0)
        return false;
    const char *weights = json_text(root, "transformers_weights", "model.safetensors");
    if (strcmp(weights, "model.safetensors") != 0 &&
        strcmp(weights, "model.safetensors.index.json") != 0)
        return error_set(error, "\"transformers_weights\" is not supported");

    const Family *family = families[index];
    bool nests = family->text_type && strcmp(type, family->type) == 0;
    AUTO_PUT json_object *json =
        with_defaults((nests ? json_member(root, "text_config") : NULL) ?: root, family);
    *config = (ModelConfig){.family = index,
                            .qk_norm = family->qk_norm,
                            .is_encoder = family->is_encoder,
                            .pipeline.task = family->is_encoder ? TASK_EMBED : TASK_GENERATE,
                            .random_weights = json_flag(root, RANDOM_WEIGHTS_KEY, false),
                            .tied_embeddings = json_flag(root, "tie_word_embeddings", false) ||
                                               json_flag(json, "tie_word_embeddings", false)};
    snprintf(config->type, sizeof config->type, "%s", family->type);
    return config_check_types(json, model_keys, error) &&
           config_check_types(json, family->keys, error) &&
           read_dimensions(json, family, config, error) && refuse_variants(json, family, error) &&
           (!family->configure || family->configure(json, config, error)) &&
           config_layer_types(json, config, error) &&
           (family->is_encoder || read_ropes(json, family, config, error));
}

static bool check_pipeline(const ModelConfig *c, Error *error) {
    const Pipeline *pipeline = &c->pipeline;
    if (!config_pools(c))
        return true;
    if (!family_of(c)->pools)
        return error_set(
            error, "embedding or reranking with the model type \"%s\" is not supported", c->type);
    if (!c->is_encoder && pipeline->pooling != POOLING_LAST)
        return error_set(error, "a decoder with the pooling mode \"%s\" is not supported",
                         pooling_name(pipeline->pooling));
    if (pipeline->reads_logits && c->is_encoder)
        return error_set(error, "an encoder with LogitScore is not supported");
    return MAX(pipeline->yes, pipeline->no) < c->vocab ||
           error_set(error, "the reranker's two tokens must be in its vocabulary of %d", c->vocab);
}

bool config_read(const char *folder, ModelConfig *config, Error *error) {
    AUTO_FREE char *path = xasprintf("%s/config.json", folder);
    AUTO_PUT json_object *root = json_read_object(path, error);
    return root && (config_parse(root, config, error) || error_wrap(error, "%s", path)) &&
           pipeline_read(folder, &config->pipeline, error) &&
           (check_pipeline(config, error) || error_wrap(error, "%s", folder));
}

bool config_check_generates(const ModelConfig *config, Error *error) {
    return !config_pools(config) ||
           error_set(error, "this takes a model that generates text, and that one %s",
                     pipeline_verb(&config->pipeline));
}

/* GGUF: its metadata is restated as the config.json that it came from, so that one reader checks
 * both. */

typedef struct {
    const Container *container;
    const char *architecture;
    const Family *family;
} GgufKeys;

json_object *config_gguf_value(const Container *container, const char *key) {
    const char *architecture = json_text(container->gguf, "general.architecture", "");
    return json_member(container->gguf, tensor_name("%s.%s", architecture, key).text);
}

static json_object *value_of(const GgufKeys *keys, const char *key) {
    return config_gguf_value(keys->container, key);
}

static double number_of(const GgufKeys *keys, const char *key, double fallback) {
    json_object *value = value_of(keys, key);
    return json_is_number(value) ? json_object_get_double(value) : fallback;
}

/* For each type of layer but full attention, a list that says which are of it. */
static const struct {
    const char *flags, *type;
} layer_lists[] = {{"attention.recurrent_layers", "linear_attention"},
                   {"attention.sliding_window_pattern", "sliding_attention"}};

/* Of what is read outside the tables of keys, where another type would pass as absent. */
static bool check_gguf_types(const GgufKeys *keys, Error *error) {
    static const char *const numbers[] = {"attention.sliding_window", "nextn_predict_layers",
                                          "rope.scale_linear", "rope.scaling.factor"};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (value_of(keys, numbers[i]) && !isfinite(number_of(keys, numbers[i], NAN)))
            return error_set(error, "\"%s.%s\" must be one number", keys->architecture, numbers[i]);
    for (size_t i = 0; i < COUNT_OF(layer_lists); i++) {
        const json_object *flags = value_of(keys, layer_lists[i].flags);
        const json_object *first = json_item(flags, 0);
        if (flags && !json_is_number(first) && !json_object_is_type(first, json_type_boolean))
            return error_set(error, "\"%s.%s\" must have a flag for each layer", keys->architecture,
                             layer_lists[i].flags);
    }
    return true;
}

static bool refuse_gguf_variants(const GgufKeys *keys, Error *error) {
    /* Converters write "yarn_attn_factor" for two keys, of which one replaces and one multiplies.
     */
    static const struct {
        const char *key;
        double plain;
    } variants[] = {{"attention.sliding_window", 0},
                    {"rope.scaling.attn_factor", 1},
                    {"rope.scaling.yarn_attn_factor", NAN},
                    {"rope.scaling.yarn_ext_factor", 1},
                    {"rope.scaling.yarn_log_multiplier", 0}};
    const json_object *causal = value_of(keys, "attention.causal");
    if (causal &&
        !(json_object_is_type(causal, json_type_boolean) && json_object_get_boolean(causal)))
        return error_set(error, "\"%s.attention.causal\" must be true", keys->architecture);
    if (number_of(keys, "pooling_type", 0) != 0)
        return error_set(error,
                         "GGUF files that embed or rerank (\"%s.pooling_type\") are not supported; "
                         "give the safetensors checkpoint",
                         keys->architecture);
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        const char *key = variants[i].key;
        if (value_of(keys, key) && number_of(keys, key, NAN) != variants[i].plain &&
            !family_reads(keys->family, key))
            return error_set(error, "\"%s.%s\" is not supported", keys->architecture, key);
    }
    return !json_member(keys->container->gguf, "prism.hadamard.version") ||
           error_set(error, "rotated weights (\"prism.hadamard\") are not supported");
}

/* A key that may list a value for each layer, which is for the family to restate. */
static bool is_by_layer(const GgufKeys *keys, const ConfigKey *key) {
    return keys->family->has_layer_kinds && (strcmp(key->key, "intermediate_size") == 0 ||
                                             strcmp(key->key, "num_key_value_heads") == 0);
}

static bool copy_keys(const GgufKeys *keys, const ConfigKey *table, json_object *json,
                      Error *error) {
    for (const ConfigKey *key = table; key && key->key; key++) {
        json_object *value = key->gguf ? value_of(keys, key->gguf) : NULL;
        if ((!value && !key->gguf_needs) || (is_by_layer(keys, key) && json_count(value)))
            continue;
        if (!value || (key->type == json_type_double && !isfinite(number_of(keys, key->gguf, NAN))))
            return error_set(error, "\"%s.%s\" %s", keys->architecture, key->gguf,
                             value ? "must be one number" : "is missing");
        json_object_object_add(json, key->key, json_object_get(value));
    }
    return true;
}

static void restate_layers(const GgufKeys *keys, json_object *json) {
    double layers =
        json_number(json, "num_hidden_layers", 0) - number_of(keys, "nextn_predict_layers", 0);
    json_put_number(json, "num_hidden_layers", layers);
    for (size_t list = 0; list < COUNT_OF(layer_lists); list++) {
        const json_object *flags = value_of(keys, layer_lists[list].flags);
        json_object *types = flags ? json_put_array(json, "layer_types") : NULL;
        for (size_t i = 0; i < json_count(flags) && (double)i < layers; i++) {
            bool is_set = json_object_get_boolean(json_object_array_get_idx(flags, i));
            json_object_array_add(
                types, json_object_new_string(is_set ? layer_lists[list].type : "full_attention"));
        }
    }
}

static const ConfigKey yarn_keys[] = {
    {"factor", json_type_double, "rope.scaling.factor", .gguf_needs = true},
    {"original_max_position_embeddings", json_type_double,
     .gguf = "rope.scaling.original_context_length"},
    {"beta_fast", json_type_double, .gguf = "rope.scaling.yarn_beta_fast"},
    {"beta_slow", json_type_double, .gguf = "rope.scaling.yarn_beta_slow"},
    {"truncate", json_type_boolean, .gguf = "rope.scaling.yarn_truncate"},
    {0},
};

static bool restate_rope(const GgufKeys *keys, json_object *json, Error *error) {
    double even_split =
        json_number(json, "hidden_size", 0) / MAX(json_number(json, "num_attention_heads", 1), 1);
    double head_dim = MAX(json_number(json, "head_dim", floor(even_split)), 1);
    json_put_number(json, "head_dim", head_dim); /* whatever the family's default */
    json_put_number(json, "partial_rotary_factor",
                    number_of(keys, "rope.dimension_count", head_dim) / head_dim);

    json_object *rope = json_put_object(json, "rope_parameters");
    const char *scaling = json_object_get_string(value_of(keys, "rope.scaling.type")) ?: "linear";
    double factor = number_of(keys, "rope.scaling.factor", number_of(keys, "rope.scale_linear", 1));
    if (strcmp(scaling, "yarn") == 0) {
        json_put_text(rope, "rope_type", scaling);
        return copy_keys(keys, yarn_keys, rope, error);
    }
    bool is_plain = strcmp(scaling, "none") == 0 ||
                    (strcmp(scaling, "linear") == 0 && (factor == 0 || factor == 1));
    return is_plain || error_set(error, "the RoPE type \"%.32s\" is not supported", scaling);
}

/* So that an error of config_parse() speaks of the file's own key. */
static void rename_keys(const GgufKeys *keys, const ConfigKey *table, Error *error) {
    for (const ConfigKey *key = table; key && key->key; key++) {
        Error before = *error;
        const char *at = key->gguf ? strstr(before.text, key->key) : NULL;
        if (at && at > before.text && at[-1] == '"')
            error_format(error, "%.*s%s.%s%s", (int)(at - before.text), before.text,
                         keys->architecture, key->gguf, at + strlen(key->key));
    }
}

static bool read_metadata(const Container *container, ModelConfig *config, Error *error) {
    const char *architecture = json_text(container->gguf, "general.architecture", "");
    int index = find_family(architecture, true, error);
    if (index < 0)
        return false;
    const Family *family = families[index];
    GgufKeys keys = {container, architecture, family};
    const Tensor *embedding = container_find(container, "token_embd.weight");
    if (!embedding || embedding->rank != 2)
        return error_set(error, "tensor token_embd.weight is missing, or is no matrix");

    AUTO_PUT json_object *json = json_object_new_object();
    json_put_text(json, "model_type", family->type);
    json_put_number(json, "vocab_size", (double)embedding->shape[0]);
    bool ok = check_gguf_types(&keys, error) && refuse_gguf_variants(&keys, error) &&
              copy_keys(&keys, model_keys, json, error) &&
              copy_keys(&keys, family->keys, json, error);
    if (ok)
        restate_layers(&keys, json);
    ok = ok && restate_rope(&keys, json, error) &&
         (!family->complete_gguf || family->complete_gguf(container, json, error));
    if (ok && !(ok = config_parse(json, config, error))) {
        rename_keys(&keys, family->keys, error);
        rename_keys(&keys, model_keys, error);
        rename_keys(&keys, yarn_keys, error);
    }
    return ok && (config->experts || number_of(&keys, "expert_count", 0) == 0 ||
                  error_set(error, "\"%s.expert_count\" is not supported", keys.architecture));
}

bool config_from_gguf(const Container *container, ModelConfig *config, Error *error) {
    if (!read_metadata(container, config, error))
        return error_wrap(error, "%s", container->tensors.shards[0].path);
    const Tensor *long_rope = container_find(container, "rope_factors_long.weight");
    if (long_rope)
        return tensor_refuse(long_rope, error, "the RoPE type \"longrope\" is not supported");
    config->tied_embeddings = !container_find(container, "output.weight");
    config->norm_adds_one = false; /* the converter has added it */
    const Tensor *divisors = container_find(container, "rope_freqs.weight");
    return !divisors || rope_divide(&config->ropes[false], divisors, error);
}
