#include "model_files.h"

#include <stdio.h>

#include "base/file.h"
#include "value_json.h"

static const char *model_path(Arena *arena, const char *folder, const char *name) {
    size_t bytes = strlen(folder) + strlen(name) + 2;
    char *path = arena_take(arena, bytes);
    snprintf(path, bytes, "%s/%s", folder, name);
    return path;
}

static bool read_optional(Arena *arena, const char *folder, const char *name, Value *out,
                          Error *error) {
    const char *path = model_path(arena, folder, name);
    *out = value_items(VALUE_DICT, NULL, 0);
    return !file_exists(path) || value_from_file(arena, path, out, error);
}

static bool read_tokenizer_config(Arena *arena, const char *folder, Value *out, Error *error) {
    Value map;
    if (!read_optional(arena, folder, "tokenizer_config.json", out, error) ||
        !read_optional(arena, folder, "special_tokens_map.json", &map, error))
        return false;
    for (const char *const *name = special_token_names; *name; name++)
        if (dict_get(*out, *name).kind == VALUE_UNDEFINED)
            dict_put(arena, out, text_of(*name), special_token(map, *name));
    return true;
}

/* Templates */

static bool read_jinja(Arena *arena, const char *path, Text *out, Error *error) {
    if (!text_from_file(arena, path, out, error))
        return false;
    /* Blank lines after the last tag are an editor's, and would end every prompt. */
    Text trimmed = text_trim(*out, TRIM_END, is_python_space);
    if (text_ends_with(trimmed, text_of("%}")) || text_ends_with(trimmed, text_of("#}")))
        *out = trimmed;
    return true;
}

/* A config's "chat_template" is the default one, or a list of named ones. */
static bool template_in_config(Value config, const char *path, const char *name,
                               TemplateSource *out, Error *error) {
    Value given = dict_get(config, "chat_template");
    if (!value_is_absent(given) && given.kind != VALUE_STRING && given.kind != VALUE_LIST)
        return error_set(error, "%s: chat_template is neither a string nor a list", path);
    Value found = strcmp(name, "default") == 0 ? given : UNDEFINED;
    for (size_t i = 0; i < list_count(given); i++)
        if (value_is(dict_get(given.items[i], "name"), name))
            found = dict_get(given.items[i], "template");
    if (found.kind == VALUE_STRING)
        *out = (TemplateSource){path, found.text};
    return true;
}

static bool find_template(Arena *arena, const char *folder, Value tokenizer_config,
                          const char *name, TemplateSource *out, Error *error) {
    *out = (TemplateSource){0};
    /* As in transformers, template files replace all that the configs hold. */
    const char *path = model_path(arena, folder, "chat_template.jinja");
    if (file_exists(path)) {
        if (strcmp(name, "default") != 0)
            path = model_path(arena, folder, "additional_chat_templates/tool_use.jinja");
        out->path = file_exists(path) ? path : NULL;
        return !out->path || read_jinja(arena, path, &out->text, error);
    }
    const char *file = "tokenizer_config.json";
    Value config = tokenizer_config;
    if (value_is_absent(dict_get(config, "chat_template"))) {
        file = "chat_template.json";
        if (!read_optional(arena, folder, file, &config, error))
            return false;
    }
    return template_in_config(config, model_path(arena, folder, file), name, out, error);
}

bool model_read_folder(Arena *arena, const char *folder, bool with_templates, ModelText *out,
                       Error *error) {
    *out = (ModelText){.tokenizer.path = model_path(arena, folder, "tokenizer.json"),
                       .generation.path = model_path(arena, folder, "generation_config.json"),
                       .config.path = model_path(arena, folder, "config.json")};
    if (!value_from_file(arena, out->tokenizer.path, &out->tokenizer.content, error) ||
        !read_tokenizer_config(arena, folder, &out->tokenizer_config, error) ||
        !read_optional(arena, folder, "generation_config.json", &out->generation.content, error) ||
        !read_optional(arena, folder, "config.json", &out->config.content, error))
        return false;
    Value config = out->tokenizer_config;
    return !with_templates ||
           (find_template(arena, folder, config, "default", &out->plain, error) &&
            find_template(arena, folder, config, "tool_use", &out->for_tools, error));
}

bool model_read_own_template(Arena *arena, const char *path, TemplateSource *out, Error *error) {
    *out = (TemplateSource){0};
    const char *extension = strrchr(path, '.');
    if (extension && strcasecmp(extension, ".json") == 0) {
        Value config;
        return value_from_file(arena, path, &config, error) &&
               template_in_config(config, path, "default", out, error) &&
               (out->path || error_set(error, "%s holds no chat_template", path));
    }
    out->path = path;
    return read_jinja(arena, path, &out->text, error);
}

/* Generation */

/* `ids` is one id or a list. One that the tokenizer lacks is never sampled, and so left out. */
static bool add_stop_tokens(VocabularyInfo *info, Value ids, Error *error) {
    Value list =
        ids.kind == VALUE_LIST ? ids : value_items(VALUE_LIST, &ids, !value_is_absent(ids));
    for (size_t i = 0; i < list.count; i++) {
        Value id = list.items[i];
        if (id.kind != VALUE_INTEGER)
            return error_set(error, "eos_token_id holds %s", value_type_name(id));
        bool skipped = id.integer < 0 || id.integer >= info->count;
        for (size_t j = 0; j < info->stop_tokens_count; j++)
            skipped |= info->stop_tokens[j] == id.integer;
        if (skipped)
            continue;
        if (info->stop_tokens_count == COUNT_OF(info->stop_tokens))
            return error_set(error, "more than %zu stop tokens are not supported",
                             COUNT_OF(info->stop_tokens));
        info->stop_tokens[info->stop_tokens_count++] = (int32_t)id.integer;
    }
    return true;
}

static bool read_sampling(Value config, Sampling *sampling, Error *error) {
    float top_k;
    const struct {
        const char *name;
        float *place, fallback, least, most;
    } settings[] = {
        {"temperature", &sampling->temperature, 1, 0, 1e3f},
        {"top_k", &top_k, 0, -1, 1e9f},
        {"top_p", &sampling->top_p, 1, 0, 1},
        {"min_p", &sampling->min_p, 0, 0, 1},
        {"repetition_penalty", &sampling->repetition_penalty, 1, 1e-3f, 1e3f},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        Value given = dict_get(config, settings[i].name);
        if (!value_is_absent(given) &&
            !(value_is_number(given) && value_to_double(given) >= settings[i].least &&
              value_to_double(given) <= settings[i].most))
            return error_set(error, "%s must be a number from %g to %g", settings[i].name,
                             settings[i].least, settings[i].most);
        *settings[i].place =
            value_is_absent(given) ? settings[i].fallback : (float)value_to_double(given);
    }
    sampling->top_k = MAX((int32_t)top_k, 0);
    Value do_sample = dict_get(config, "do_sample");
    if (!value_is_absent(do_sample) && !value_is_true(do_sample))
        sampling->temperature = 0;
    return true;
}

bool model_read_generation(const ModelText *model, const Vocabulary *vocabulary,
                           VocabularyInfo *info, Error *error) {
    Value generation = model->generation.content, config = model->config.content;
    Value eos = special_token(model->tokenizer_config, "eos_token");
    info->count = vocabulary->count;
    info->has_defaults = true;
    if (eos.kind == VALUE_STRING &&
        !add_stop_tokens(info, value_integer(vocabulary_find_added(vocabulary, eos.text)), error))
        return false;
    /* Checkpoints from before generation_config.json keep their defaults in config.json. */
    if (!add_stop_tokens(info, dict_get(generation, "eos_token_id"), error) ||
        (generation.count && !read_sampling(generation, &info->defaults, error)))
        return error_wrap(error, "%s", model->generation.path);
    if (!add_stop_tokens(info, dict_get(config, "eos_token_id"), error) ||
        !add_stop_tokens(info, dict_get(dict_get(config, "text_config"), "eos_token_id"), error) ||
        (!generation.count && !read_sampling(config, &info->defaults, error)))
        return error_wrap(error, "%s", model->config.path);
    return true;
}
