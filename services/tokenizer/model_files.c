#include "model_files.h"

#include <math.h>
#include <stdio.h>

#include "base/file.h"
#include "checkpoint/gguf.h"

/* What a GGUF file says about text, put as a model's folder would put it. */

#define KEY(name) "tokenizer.ggml." name

enum { TOKEN_NORMAL = 1, TOKEN_UNKNOWN, TOKEN_CONTROL, TOKEN_USER_DEFINED, TOKEN_UNUSED };

/* GGUF has only the name of a pre-tokenizer. These are what the models' tokenizer.json holds. */
#define WORDS(letters, digits, others)                                                             \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?" letters "+|" digits "| ?[^\\s" others    \
    "]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

#define CAPITALS "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define SMALL_LETTERS "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define CASED(letters) "[^\\r\\n\\p{L}\\p{N}]?" letters "(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
#define O200K                                                                                      \
    CASED(CAPITALS "*" SMALL_LETTERS "+")                                                          \
    CASED(CAPITALS "+" SMALL_LETTERS "*")                                                          \
    "\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

typedef struct {
    const char *name, *pattern; /* the second may be NULL */
    bool then_gpt2, nfc, ignore_merges, adds_bos, byte_fallback;
} PreTokenizer;

static const PreTokenizer pre_tokenizers[] = {
    {"qwen35", WORDS("[\\p{L}\\p{M}]", "\\p{N}", "\\p{L}\\p{M}\\p{N}"), .nfc = true},
    {"qwen2", WORDS("\\p{L}", "\\p{N}", "\\p{L}\\p{N}"), .nfc = true},
    {"llama-bpe", WORDS("\\p{L}", "\\p{N}{1,3}", "\\p{L}\\p{N}"), .ignore_merges = true,
     .adds_bos = true},
    {"smollm", "\\p{N}", .then_gpt2 = true},
    {"refact", .then_gpt2 = true}, /* Granite 3 */
    {"gpt-4o", O200K, .ignore_merges = true},
};

/* This one is a tokenizer model of its own. */
static const PreTokenizer gemma4 = {"gemma4", .adds_bos = true, .byte_fallback = true};

typedef struct {
    Arena *arena;
    const GgufMetadata *metadata;
    json_object *values;                          /* the metadata's */
    json_object *tokenizer, *config, *generation; /* the files being made */
    BpeLists *lists;
    Error *error;
} GgufText;

static const char *json_word(bool flag) {
    return flag ? "true" : "false";
}

static json_object *new_string(const GgufText *reader, const char *bytes, size_t length) {
    Text text = text_repaired(reader->arena, bytes, length, ORIGIN_TRUSTED);
    return json_object_new_string_len(text.bytes, (int)text.length);
}

/* It outlasts the metadata. */
static Text new_text(const GgufText *reader, const char *bytes, size_t length) {
    return text_repaired(reader->arena, arena_copy(reader->arena, bytes, length), length,
                         ORIGIN_TRUSTED);
}

/* Tokens */

static const PreTokenizer *find_pre_tokenizer(const GgufText *reader) {
    const char *model = json_text(reader->values, KEY("model"), "none");
    const char *name = json_text(reader->values, KEY("pre"), "default");
    if (strcmp(model, gemma4.name) == 0)
        return &gemma4;
    if (strcmp(model, "gpt2") != 0) {
        error_format(reader->error, "the tokenizer '%.64s' is not supported, only gpt2 and gemma4",
                     model);
        return NULL;
    }
    for (size_t i = 0; i < COUNT_OF(pre_tokenizers); i++)
        if (strcmp(name, pre_tokenizers[i].name) == 0)
            return &pre_tokenizers[i];
    error_format(reader->error,
                 "the pre-tokenizer '%.64s' is not supported, only qwen35, qwen2, llama-bpe, "
                 "smollm, refact and gpt-4o",
                 name);
    return NULL;
}

static bool open_array(const GgufText *reader, const char *key, GgufArray *out) {
    *out = gguf_array(reader->metadata, key);
    return out->count <= MAX_TOKENS ||
           error_set(reader->error, "key %s: it has too many items", key);
}

/* Only an added token is named: some files give an ordinary one, such as a comma, as their BOS.
 * Converters keep one of the original's stop tokens, so the others are known by their spelling. */
static void note_added(const GgufText *reader, json_object *token, int64_t id) {
    static const char *const names[][2] = {
        {"bos_token", KEY("bos_token_id")},       {"eos_token", KEY("eos_token_id")},
        {"unk_token", KEY("unknown_token_id")},   {"pad_token", KEY("padding_token_id")},
        {"sep_token", KEY("seperator_token_id")}, {"mask_token", KEY("mask_token_id")}};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (json_number(reader->values, names[i][1], -1) == (double)id)
            json_set(reader->config, names[i][0], token);
    for (const char *const *stop = KEYS("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>",
                                        "<|end_of_text|>", "<eos>");
         *stop; stop++)
        if (json_is(json_member(token, "content"), *stop))
            json_append(json_member(reader->generation, "eos_token_id"), json_member(token, "id"));
}

/* Unused tokens only pad the list to the embeddings' rows. Left out, they are never sampled. */
static bool read_tokens(const GgufText *reader) {
    GgufArray tokens, types = gguf_array(reader->metadata, KEY("token_type"));
    if (!open_array(reader, KEY("tokens"), &tokens))
        return false;
    json_object *added = json_put_array(reader->tokenizer, "added_tokens");
    BpeLists *lists = reader->lists;
    lists->spellings = arena_zeroed(reader->arena, tokens.count, sizeof(Text));
    const char *bytes;
    size_t length;
    for (int64_t id = 0, type; gguf_next_text(&tokens, &bytes, &length); id++) {
        if (!gguf_next_integer(&types, &type))
            return error_set(reader->error, "key %s: it lacks a number for each token",
                             KEY("token_type"));
        if (type >= TOKEN_UNKNOWN && type <= TOKEN_USER_DEFINED) {
            if (json_count(added) == MAX_ADDED_TOKENS)
                return error_set(reader->error, "there are too many added tokens");
            json_object *token =
                arena_json(reader->arena, "{'id': %d, 'special': %s, 'normalized': false}", (int)id,
                           json_word(type != TOKEN_USER_DEFINED));
            json_object_object_add(token, "content", new_string(reader, bytes, length));
            json_append(added, token);
            note_added(reader, token, id);
        } else if (type != TOKEN_UNUSED && !memchr(bytes, '\0', length)) {
            lists->spellings[id] = new_text(reader, bytes, length);
            lists->count = (int32_t)id + 1;
        }
    }
    return lists->count || error_set(reader->error, "key %s: it holds no tokens", KEY("tokens"));
}

static bool read_merges(const GgufText *reader) {
    GgufArray merges;
    if (!open_array(reader, KEY("merges"), &merges))
        return false;
    BpeLists *lists = reader->lists;
    lists->merges = arena_zeroed(reader->arena, merges.count, sizeof(Text));
    const char *bytes;
    for (size_t length; gguf_next_text(&merges, &bytes, &length);)
        lists->merges[lists->merge_count++] = new_text(reader, bytes, length);
    return lists->merge_count ||
           error_set(reader->error, "key %s: it holds no merges", KEY("merges"));
}

/* If `flag` says so, appends the piece of a TemplateProcessing for the token that `key` names. */
static bool add_framing(const GgufText *reader, json_object *processor, const char *flag,
                        bool fallback, const char *key) {
    if (json_member(reader->values, flag) && !json_typed(reader->values, flag, json_type_boolean))
        return error_set(reader->error, "key %s: it is no boolean", flag);
    if (json_flag(reader->values, flag, fallback)) {
        json_append(json_member(processor, "single"),
                    arena_json(reader->arena, "{'SpecialToken': {'id': '%s'}}", key));
        json_object *token = json_put_object(json_member(processor, "special_tokens"), key);
        json_append(json_put_array(token, "ids"), json_member(reader->values, key));
    }
    return true;
}

static void describe_splitting(const GgufText *reader, const PreTokenizer *pre) {
    Arena *arena = reader->arena;
    if (pre->byte_fallback) {
        json_set(
            reader->tokenizer, "normalizer",
            arena_json(arena,
                       "{'type': 'Replace', 'pattern': {'String': ' '}, 'content': '" SPACE_MARK
                       "'}"));
        return;
    }
    json_set(reader->tokenizer, "normalizer",
             pre->nfc ? arena_json(arena, "{'type': 'NFC'}") : NULL);
    json_object *sequence = arena_json(arena, "{'type': 'Sequence'}"),
                *steps = json_put_array(sequence, "pretokenizers");
    if (pre->pattern) {
        json_append(steps, arena_json(arena, "{'type': 'Split', 'behavior': 'Isolated'}"));
        json_put_text(json_put_object(json_item(steps, 0), "pattern"), "Regex", pre->pattern);
    }
    json_append(steps, arena_json(arena, "{'type': 'ByteLevel', 'use_regex': %s}",
                                  json_word(pre->then_gpt2)));
    json_set(reader->tokenizer, "pre_tokenizer", sequence);
}

static bool describe_tokenizer(const GgufText *reader, const PreTokenizer *pre) {
    json_object *file = reader->tokenizer;
    describe_splitting(reader, pre);
    json_set_all(
        file, arena_json(reader->arena,
                         "{'model': {'ignore_merges': %s, 'byte_fallback': %s}, 'post_processor': "
                         "{'type': 'TemplateProcessing', 'single': [], 'special_tokens': {}}}",
                         json_word(pre->ignore_merges), json_word(pre->byte_fallback)));
    json_object *processor = json_member(file, "post_processor");
    if (!add_framing(reader, processor, KEY("add_bos_token"), pre->adds_bos, KEY("bos_token_id")))
        return false;
    json_append(json_member(processor, "single"), arena_json(reader->arena, "{'Sequence': null}"));
    return add_framing(reader, processor, KEY("add_eos_token"), false, KEY("eos_token_id")) &&
           read_tokens(reader) && read_merges(reader);
}

/* Settings */

static void describe_generation(const GgufText *reader) {
    static const char *const names[][2] = {
        {"temperature", "general.sampling.temp"},
        {"top_k", "general.sampling.top_k"},
        {"top_p", "general.sampling.top_p"},
        {"min_p", "general.sampling.min_p"},
        {"repetition_penalty", "general.sampling.penalty_repeat"},
        {"mirostat", "general.sampling.mirostat"},
        {"xtc_probability", "general.sampling.xtc_probability"}};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        json_set(reader->generation, names[i][0], json_member(reader->values, names[i][1]));
    json_object *stops = json_put_array(reader->generation, "eos_token_id");
    for (const char *const *key =
             KEYS(KEY("eos_token_id"), KEY("eot_token_id"), KEY("eom_token_id"));
         *key; key++)
        if (json_member(reader->values, *key))
            json_append(stops, json_member(reader->values, *key));
}

static bool add_template(const GgufText *reader, json_object *list, const char *name,
                         const char *key) {
    json_object *given = json_member(reader->values, key);
    if (!json_object_is_type(given, json_type_string))
        return !given || error_set(reader->error, "key %s: it is no string", key);
    json_object *entry = arena_json(reader->arena, "{'name': '%s'}", name);
    json_object_object_add(
        entry, "template",
        new_string(reader, text_of_json(given).bytes, text_of_json(given).length));
    json_append(list, entry);
    return true;
}

/* The JSON files that a folder would have in place of that GGUF file, as an object by name.
 * The tokens and merges go in `lists` instead. */
static json_object *gguf_restate(Arena *arena, const char *path, BpeLists *lists, Error *error) {
    AUTO(gguf_free) GgufMetadata metadata = {0};
    if (!gguf_read_metadata(path, &metadata, error))
        return NULL;
    json_object *files = arena_object(arena, NULL);
    GgufText reader = {arena,
                       &metadata,
                       metadata.values,
                       json_put_object(files, "tokenizer.json"),
                       json_put_object(files, "tokenizer_config.json"),
                       json_put_object(files, "generation_config.json"),
                       lists,
                       error};
    json_object *templates = json_put_array(reader.config, "chat_template");
    describe_generation(&reader);
    const PreTokenizer *pre = find_pre_tokenizer(&reader);
    bool ok = pre && describe_tokenizer(&reader, pre) &&
              add_template(&reader, templates, "default", "tokenizer.chat_template") &&
              add_template(&reader, templates, "tool_use", "tokenizer.chat_template.tool_use");
    return ok || error_wrap(error, "%s", path) ? files : NULL;
}

/* The files */

const char *model_path(const ModelFiles *model, const char *name) {
    if (model->restated)
        return model->path;
    size_t bytes = strlen(model->path) + strlen(name) + 2;
    char *path = arena_take(model->arena, bytes);
    snprintf(path, bytes, "%s/%s", model->path, name);
    return path;
}

json_object *model_read_file(const ModelFiles *model, const char *name, Error *error) {
    const char *path = model_path(model, name);
    if (model->restated || (strcmp(name, "tokenizer.json") != 0 && !file_exists(path)))
        return arena_object(model->arena, json_member(model->restated, name));
    return arena_keep(model->arena, json_read_object(path, error));
}

/* tokenizer_config.json, or special_tokens_map.json, which has some of the same keys. */
static bool check_config(json_object *config, Error *error) {
    for (const char *const *name = special_token_names; *name; name++)
        if (json_member(config, *name) && !token_content(json_member(config, *name)))
            return error_set(error, "%s must be a string, or a mapping with a content", *name);
    return json_check_types(config, json_type_object, KEYS("added_tokens_decoder"), error) &&
           json_check_types(config, json_type_array, KEYS("additional_special_tokens"), error) &&
           json_check_types(config, json_type_boolean, KEYS("split_special_tokens"), error) &&
           (!json_flag(config, "split_special_tokens", false) ||
            error_set(error, "split_special_tokens is not supported"));
}

static bool read_config(const ModelFiles *model, const char *name, json_object **out,
                        Error *error) {
    return (*out = model_read_file(model, name, error)) &&
           (check_config(*out, error) || error_wrap(error, "%s", model_path(model, name)));
}

static void take_members(json_object *object, json_object *from, const char *const *keys) {
    for (json_object *member; *keys; keys++)
        if (json_object_object_get_ex(from, *keys, &member))
            json_set(object, *keys, member);
}

bool model_open(ModelFiles *model, Arena *arena, const char *path, Error *error) {
    *model = (ModelFiles){.arena = arena, .path = path};
    model->lists = file_is_folder(path) ? NULL : arena_zeroed(arena, 1, sizeof(BpeLists));
    if ((model->lists && !(model->restated = gguf_restate(arena, path, model->lists, error))) ||
        !(model->tokenizer = model_read_file(model, "tokenizer.json", error)) ||
        !read_config(model, "tokenizer_config.json", &model->config, error))
        return false;
    /* As in transformers, two older files count only without this, and then win. */
    if (json_member(model->config, "added_tokens_decoder"))
        return true;
    json_object *map, *added;
    if (!read_config(model, "special_tokens_map.json", &map, error) ||
        !(added = model_read_file(model, ADDED_TOKENS_FILE, error)))
        return false;
    take_members(model->config, map, special_token_names);
    take_members(model->config, map, KEYS("additional_special_tokens", "extra_special_tokens"));
    json_set(model->config, ADDED_TOKENS_FILE, added);
    return true;
}

/* Templates */

/* Blank lines before the first tag or after the last are an editor's, and would be in every prompt.
 * The first are left to Jinja's own "-", so that errors keep their line numbers. */
static Text without_margins(Buffer *file) {
    static const char *const tags[][2] = {{"{{", "}}"}, {"{%", "%}"}, {"{#", "#}"}};
    Text inside = text_trim(text_from(buffer_text(file), file->length, ORIGIN_TRUSTED), TRIM_BOTH,
                            is_python_space);
    size_t start = (size_t)(inside.bytes - buffer_text(file));
    bool starts_with_tag = false;
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        starts_with_tag |= text_starts_with(inside, text_of(tags[i][0]));
        if (text_ends_with(inside, text_of(tags[i][1])))
            buffer_truncate(file, start + inside.length);
    }
    if (starts_with_tag && inside.length > 2 && !strchr("+-", inside.bytes[2]) &&
        memchr(file->data, '\n', start)) {
        buffer_extend(file, 1);
        memmove(file->data + start + 3, file->data + start + 2, file->length - start - 3);
        file->data[start + 2] = '-';
    }
    return text_from(buffer_text(file), file->length, ORIGIN_TRUSTED);
}

static bool read_jinja(Arena *arena, const char *path, TemplateSource *out, Error *error) {
    AUTO(buffer_free) Buffer file = {0};
    if (!file_read_utf8(path, &file, error))
        return false;
    if (file.length > MAX_TEXT_BYTES)
        return error_set(error, "%s is too large", path);
    *out = (TemplateSource){path, without_margins(&file)};
    out->text.bytes = text_terminated(arena, out->text);
    return true;
}

/* A config's "chat_template" is the default one, or a list of named ones. */
static bool template_in_config(json_object *config, const char *path, const char *name,
                               TemplateSource *out, Error *error) {
    json_object *given = json_member(config, "chat_template");
    if (given && !json_object_is_type(given, json_type_string) &&
        !json_object_is_type(given, json_type_array))
        return error_set(error, "%s: chat_template is neither a string nor a list", path);
    json_object *found = strcmp(name, "default") == 0 ? given : NULL;
    for (size_t i = 0; i < json_count(given); i++)
        if (json_is(json_member(json_item(given, i), "name"), name))
            found = json_member(json_item(given, i), "template");
    *out = (TemplateSource){json_object_is_type(found, json_type_string) ? path : NULL,
                            text_of_json(found)};
    return true;
}

bool model_find_template(const ModelFiles *model, const char *name, TemplateSource *out,
                         Error *error) {
    *out = (TemplateSource){0};
    /* As in transformers, template files replace all that the configs hold. */
    const char *path = model_path(model, "chat_template.jinja");
    if (!model->restated && file_exists(path)) {
        if (strcmp(name, "default") != 0)
            path = model_path(model, "additional_chat_templates/tool_use.jinja");
        return !file_exists(path) || read_jinja(model->arena, path, out, error);
    }
    bool is_apart = !json_member(model->config, "chat_template");
    const char *file = is_apart ? "chat_template.json" : "tokenizer_config.json";
    json_object *config = is_apart ? model_read_file(model, file, error) : model->config;
    return config && template_in_config(config, model_path(model, file), name, out, error);
}

bool model_read_own_template(Arena *arena, const char *path, TemplateSource *out, Error *error) {
    const char *extension = strrchr(path, '.');
    if (!extension || strcasecmp(extension, ".json") != 0)
        return read_jinja(arena, path, out, error);
    json_object *config = arena_keep(arena, json_read_object(path, error));
    return config && template_in_config(config, path, "default", out, error) &&
           (out->path || error_set(error, "%s holds no chat_template", path));
}

/* Generation */

bool add_stop_token(VocabularyInfo *info, int32_t id, Error *error) {
    bool skipped = id < 0 || id >= info->count;
    for (size_t i = 0; i < info->stop_tokens_count; i++)
        skipped |= info->stop_tokens[i] == id;
    if (skipped)
        return true;
    if (info->stop_tokens_count == COUNT_OF(info->stop_tokens))
        return error_set(error, "more than %zu stop tokens are not supported",
                         COUNT_OF(info->stop_tokens));
    info->stop_tokens[info->stop_tokens_count++] = id;
    return true;
}

/* A config has one id or a list. */
static bool add_stop_tokens(VocabularyInfo *info, json_object *config, Error *error) {
    json_object *given = json_member(config, "eos_token_id");
    bool is_list = json_object_is_type(given, json_type_array), ok = true;
    for (size_t i = 0; ok && i < (is_list ? json_count(given) : given != NULL); i++) {
        json_object *id = is_list ? json_item(given, i) : given;
        ok = json_object_is_type(id, json_type_int)
                 ? add_stop_token(info, json_object_get_int(id), error)
                 : error_set(error, "eos_token_id holds %s",
                             json_type_phrase(json_object_get_type(id)));
    }
    return ok;
}

static bool require_off(json_object *config, const char *const *names, double off, Error *error) {
    for (; *names; names++)
        if (json_is_true(json_member(config, *names)) && json_number(config, *names, NAN) != off)
            return error_set(error, "%s is not supported; remove it to serve the model without it",
                             *names);
    return true;
}

/* Settings of transformers' and llama.cpp's that change which token is drawn, and that the sampler
 * lacks. Each is off when it is absent, empty, 0 or false, and a factor also at 1. */
static bool refuse_unsupported(json_object *config, Error *error) {
    const char *const *factors =
        KEYS("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty");
    const char *const *others = KEYS(
        "top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "no_repeat_ngram_size",
        "min_new_tokens", "exponential_decay_length_penalty", "bad_words_ids", "suppress_tokens",
        "begin_suppress_tokens", "sequence_bias", "stop_strings", "mirostat", "xtc_probability");
    return require_off(config, factors, 1, error) && require_off(config, others, 0, error);
}

/* Drawn from its whole distribution, a small model soon loses the thread. top_k, top_p and min_p
 * are three ways to cut the tail, so a checkpoint that chooses any of them gets no other. */
static bool read_sampling(json_object *config, Sampling *sampling, Error *error) {
    bool cuts = false;
    for (const char *const *name = KEYS("top_k", "top_p", "min_p"); *name; name++)
        cuts |= json_member(config, *name) != NULL;
    float top_k;
    const struct {
        const char *name;
        float *place, fallback, least, most;
    } settings[] = {
        {"temperature", &sampling->temperature, 0.7f, 0, 1e3f},
        {"top_k", &top_k, cuts ? 0 : 40, -1, 1e9f},
        {"top_p", &sampling->top_p, cuts ? 1 : 0.9f, 0, 1},
        {"min_p", &sampling->min_p, cuts ? 0 : 0.05f, 0, 1},
        {"repetition_penalty", &sampling->repetition_penalty, 1, 1e-3f, 1e3f},
        {"presence_penalty", &sampling->presence_penalty, 0, -2, 2},
        {"frequency_penalty", &sampling->frequency_penalty, 0, -2, 2},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        json_object *given = json_member(config, settings[i].name);
        if (given && !json_is_number(given))
            return error_set(error, "%s must be a number, not %s", settings[i].name,
                             json_type_phrase(json_object_get_type(given)));
        *settings[i].place = (float)json_number(config, settings[i].name, settings[i].fallback);
        if (!(*settings[i].place >= settings[i].least && *settings[i].place <= settings[i].most))
            return error_set(error, "%s must be a number from %g to %g", settings[i].name,
                             settings[i].least, settings[i].most);
    }
    if (top_k != floorf(top_k))
        return error_set(error, "top_k must be a whole number");
    sampling->top_k = MAX((int32_t)top_k, 0);
    if (!json_flag(config, "do_sample", true))
        sampling->temperature = 0;
    return json_check_types(config, json_type_boolean, KEYS("do_sample"), error) &&
           refuse_unsupported(config, error);
}

bool model_read_generation(const ModelFiles *model, const Vocab *vocabulary, VocabularyInfo *info,
                           Error *error) {
    json_object *generation = model_read_file(model, "generation_config.json", error);
    json_object *config = generation ? model_read_file(model, "config.json", error) : NULL;
    if (!config)
        return false;
    info->has_defaults = true;
    int32_t id = -1;
    for (const char *const *name = KEYS("bos_token", "eos_token"); *name; name++) {
        Text token = text_of_json(token_content(json_member(model->config, *name)));
        id = vocabulary_find_added(vocabulary, token);
        if (token.length && id < 0) /* transformers would make up an id that the model never saw */
            return error_set(error,
                             "%s lacks '%.*s', the %s of tokenizer_config.json or "
                             "special_tokens_map.json",
                             model_path(model, "tokenizer.json"), TEXT_SHOWN(token), *name);
    }
    add_stop_token(info, id, error); /* the eos_token's */
    /* Checkpoints from before generation_config.json keep their defaults in config.json. */
    bool is_old = !json_member_count(generation);
    if (!add_stop_tokens(info, generation, error) ||
        (!is_old && !read_sampling(generation, &info->defaults, error)))
        return error_wrap(error, "%s", model_path(model, "generation_config.json"));
    if (!add_stop_tokens(info, config, error) ||
        !add_stop_tokens(info, json_member(config, "text_config"), error) ||
        (is_old && !read_sampling(config, &info->defaults, error)))
        return error_wrap(error, "%s", model_path(model, "config.json"));
    return true;
}
