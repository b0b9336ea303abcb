#include "model/pipeline.h"

#include <ctype.h>
#include <math.h>

#include "base/json.h"
#include "checkpoint/hub_cache.h"
#include "model/family.h"

enum { MAX_MODULES = 16, MAX_TOKEN_ID = 1 << 20 };

/* A folder, and its config.json. */
typedef struct {
    const char *path;
    const json_object *config;
} Folder;

/* Checks one file's object, and adds what it says. */
typedef bool FileReader(const json_object *json, Pipeline *pipeline, Error *error);

/* A file that is absent passes, unless it is required. */
static bool read_file(const char *folder, const char *name, bool is_required, FileReader *read,
                      Pipeline *pipeline, Error *error) {
    FilePath path = file_path("%s/%s", folder, name);
    if (!is_required && !file_exists(path.text))
        return true;
    AUTO_PUT json_object *json = json_read_object(path.text, error);
    return json && (read(json, pipeline, error) || error_wrap(error, "%s", path.text));
}

static bool is_listed(const char *name, const char *const *list) {
    while (*list && strcmp(*list, name) != 0)
        list++;
    return *list;
}

/* One that is false, null or empty asks for nothing. */
static bool refuse_others(const json_object *json, const char *const *known, Error *error) {
    json_object_object_foreach(json, key, value) {
        if (!is_listed(key, known) && json_is_true(value))
            return error_set(error, "\"%.64s\" is not supported", key);
    }
    return true;
}

static bool expect_text(const json_object *json, const char *key, const char *expected,
                        Error *error) {
    return !json_member(json, key) || json_is(json_member(json, key), expected) ||
           error_set(error, "only a \"%s\" of \"%s\" is supported here", key, expected);
}

/* Modules */

/* By the newer spelling and the older. Those without a Pooling are not implemented. */
static const struct {
    const char *name, *flag;
} pooling_modes[] = {[POOLING_MEAN] = {"mean", "pooling_mode_mean_tokens"},
                     [POOLING_FIRST] = {"cls", "pooling_mode_cls_token"},
                     [POOLING_LAST] = {"lasttoken", "pooling_mode_lasttoken"}};

const char *pooling_name(Pooling pooling) {
    return pooling_modes[pooling].name;
}

static bool read_pooling(const json_object *json, Pipeline *pipeline, Error *error) {
    const char *const *flags =
        KEYS("include_prompt", pooling_modes[0].flag, pooling_modes[1].flag, pooling_modes[2].flag);
    if (!json_check_types(json, json_type_boolean, flags, error) ||
        !refuse_others(json,
                       KEYS("pooling_mode", "embedding_dimension", "word_embedding_dimension",
                            flags[0], flags[1], flags[2], flags[3]),
                       error))
        return false;
    if (!json_flag(json, "include_prompt", true))
        return error_set(error, "an \"include_prompt\" of false is not supported");
    json_object *mode = json_member(json, "pooling_mode");
    mode = json_count(mode) == 1 ? json_item(mode, 0) : mode;
    int count = 0;
    for (size_t i = 0; i < COUNT_OF(pooling_modes); i++) {
        if (mode ? json_is(mode, pooling_modes[i].name)
                 : json_flag(json, pooling_modes[i].flag, false)) {
            pipeline->pooling = (Pooling)i;
            count++;
        }
    }
    if (mode && !count)
        return error_set(error,
                         "the pooling mode %.64s is not supported; mean, cls and lasttoken are",
                         json_object_to_json_string(mode));
    pipeline->task = TASK_EMBED;
    return count <= 1 || error_set(error, "several pooling modes at once are not supported");
}

static bool read_normalize(const json_object *json, Pipeline *pipeline, Error *error) {
    (void)pipeline;
    return expect_text(json, "module_input_name", "sentence_embedding", error) &&
           expect_text(json, "module_output_name", "sentence_embedding", error);
}

static bool read_token_id(const json_object *json, const char *key, int32_t *id, Error *error) {
    const json_object *value = json_typed(json, key, json_type_int);
    *id = value ? json_object_get_int(value) : -1;
    return (*id >= 0 && *id < MAX_TOKEN_ID) || error_set(error, "\"%s\" must be a token's id", key);
}

static bool read_logit_score(const json_object *json, Pipeline *pipeline, Error *error) {
    pipeline->task = TASK_RERANK;
    pipeline->reads_logits = true;
    return read_token_id(json, "true_token_id", &pipeline->yes, error) &&
           read_token_id(json, "false_token_id", &pipeline->no, error);
}

/* The caller puts *modules, which is NULL if the folder lists none. */
static bool open_modules(const char *folder, json_object **modules, Error *error) {
    FilePath path = file_path("%s/" MODULES_FILE, folder);
    if (!file_exists(path.text))
        return true;
    AUTO(buffer_free) Buffer text = {0};
    if (!file_read_text(path.text, &text, error))
        return false;
    if (!json_parse(buffer_text(&text), text.length, modules, error))
        return error_wrap(error, "%s", path.text);
    size_t count = json_count(*modules);
    if (count < 1 || count > MAX_MODULES)
        return error_set(error, "%s must list from 1 to %d modules", path.text, MAX_MODULES);
    for (size_t i = 0; i < count; i++) {
        const json_object *module = json_item(*modules, i);
        const char *place = json_text(module, "path", NULL);
        if (!place || !json_text(module, "type", NULL) ||
            (*place && (!hub_is_plain_path(place) || strchr(place, '/'))))
            return error_set(error,
                             "%s: module %zu needs a \"type\", and a folder's name as \"path\"",
                             path.text, i);
    }
    return true;
}

static FilePath module_file(const json_object *module) {
    return file_path("%s/config.json", json_text(module, "path", ""));
}

/* The library has moved its classes between packages, but kept their names. */
static bool module_is(const json_object *module, const char *name) {
    const char *type = json_text(module, "type", ""), *library = "sentence_transformers.";
    return strncmp(type, library, strlen(library)) == 0 &&
           strcmp(strrchr(type, '.') + 1, name) == 0;
}

static bool read_modules(const char *folder, const json_object *modules, Pipeline *pipeline,
                         Error *error) {
    for (size_t i = 0; i < json_count(modules); i++) {
        const json_object *module = json_item(modules, i);
        FilePath file = module_file(module);
        bool ok;
        if (i == 0 && module_is(module, "Transformer")) {
            ok = !*json_text(module, "path", "") ||
                 error_set(error,
                           "%s/" MODULES_FILE ": a Transformer in a folder of its own is "
                           "not supported",
                           folder);
        } else if (i == 1 && module_is(module, "Pooling")) {
            ok = read_file(folder, file.text, true, read_pooling, pipeline, error);
        } else if (i == 1 && module_is(module, "LogitScore")) {
            ok = read_file(folder, file.text, true, read_logit_score, pipeline, error);
        } else if (pipeline->task == TASK_EMBED && module_is(module, "Normalize")) {
            ok = read_file(folder, file.text, false, read_normalize, pipeline, error);
            pipeline->normalizes = true;
        } else {
            ok = error_set(error,
                           "%s/" MODULES_FILE ": the module \"%.100s\" is not supported there; a "
                           "Transformer is, and after it Pooling and Normalize, or LogitScore",
                           folder, json_text(module, "type", ""));
        }
        if (!ok)
            return false;
    }
    return true;
}

bool pipeline_list_files(const char *folder, Buffer *names, Error *error) {
    AUTO_PUT json_object *modules = NULL;
    if (!open_modules(folder, &modules, error))
        return false;
    if (modules) {
        names_add(names, TRANSFORMER_FILE);
        names_add(names, SETTINGS_FILE);
    }
    for (size_t i = 0; i < json_count(modules); i++)
        if (*json_text(json_item(modules, i), "path", ""))
            names_add(names, module_file(json_item(modules, i)).text);
    return true;
}

/* Settings. The tokenizer reads those of the text: its case and its prompts. */

static bool read_tokenizer_limit(const json_object *json, Pipeline *pipeline, Error *error) {
    /* transformers writes 1e30 for none. */
    return !(json_number(json, "model_max_length", INFINITY) <= MAX_POSITIONS) ||
           config_count(json, "model_max_length", 0, MAX_POSITIONS, &pipeline->max_tokens, error);
}

static bool read_transformer(const json_object *json, Pipeline *pipeline, Error *error) {
    const char *task = pipeline->task == TASK_EMBED ? "feature-extraction"
                       : pipeline->reads_logits     ? "text-generation"
                                                    : "sequence-classification";
    if (pipeline->task == TASK_EMBED &&
        json_member(json_member(json, "modality_config"), "message"))
        return error_set(error, "embedding through a chat template (\"message\" in "
                                "\"modality_config\") is not supported");
    return refuse_others(json,
                         KEYS("max_seq_length", "do_lower_case", "transformer_task",
                              "modality_config", "module_output_name", "unpad_inputs"),
                         error) &&
           expect_text(json, "transformer_task", task, error) &&
           (!json_member(json, "max_seq_length") ||
            config_count(json, "max_seq_length", 0, MAX_POSITIONS, &pipeline->max_tokens, error));
}

static bool read_settings(const json_object *json, Pipeline *pipeline, Error *error) {
    bool embeds = pipeline->task == TASK_EMBED;
    return expect_text(json, "model_type", embeds ? "SentenceTransformer" : "CrossEncoder",
                       error) &&
           (!embeds || !json_member(json, "truncate_dim") ||
            config_count(json, "truncate_dim", 0, 1 << 15, &pipeline->dimensions, error));
}

/* Qwen3-Reranker */

static bool file_has(const Folder *model, const char *name, const char *words) {
    AUTO(buffer_free) Buffer text = {0};
    return file_read_text(file_path("%s/%s", model->path, name).text, &text, &(Error){0}) &&
           strstr(buffer_text(&text), words);
}

/* As first released, its files are a chat model's, and only its name tells them apart. In the hub's
 * cache, that is two folders up. */
static bool is_called_reranker(const Folder *model) {
    AUTO_FREE char *path = realpath(model->path, NULL);
    char *name = path ? strrchr(path, '/') : NULL;
    if (name && hub_is_hex(name + 1, HUB_COMMIT_DIGITS)) {
        for (int up = 0; up < 2 && name; up++) {
            *name = '\0';
            name = strrchr(path, '/');
        }
    }
    return json_flag(model->config, RERANKER_KEY, name && strcasestr(name, "qwen3-reranker"));
}

/* The tokenizer writes only that model's prompt, and another would give scores with no meaning. */
static bool check_prompt(const Folder *model, Error *error) {
    static const char *const files[] = {"chat_template.jinja", "tokenizer_config.json"};
    const char *judge = "Judge whether the Document meets the requirements based on the Query";
    for (size_t i = 0; i < COUNT_OF(files); i++)
        if (file_has(model, files[i], judge))
            return true;
    return is_called_reranker(model) ||
           error_set(error,
                     "%s: a decoder is supported as a reranker only with Qwen3-Reranker's prompt; "
                     "if it was trained on that, set \"" RERANKER_KEY "\" in its config.json",
                     model->path);
}

/* Looks for the word as a key with a number, which spares parsing a vocabulary of many megabytes. A
 * quote inside a token comes after a backslash, and so not after a comma. */
static bool find_token(const char *vocabulary, const char *word, int32_t *id, Error *error) {
    AUTO_FREE char *key = xasprintf("\"%s\"", word);
    for (const char *at = vocabulary; (at = strstr(at + 1, key));) {
        const char *before = at - 1, *after = at + strlen(key);
        while (before > vocabulary && isspace((unsigned char)*before))
            before--;
        after += strspn(after, " \t\r\n");
        if (!strchr(",{", *before) || *after != ':')
            continue;
        char *end;
        long number = strtol(after + 1, &end, 10);
        if (end > after + 1 && number >= 0 && number < MAX_TOKEN_ID) {
            *id = (int32_t)number;
            return true;
        }
    }
    return error_set(error, "a reranker's vocabulary needs the token %s", key);
}

static bool find_answers(const Folder *model, Pipeline *pipeline, Error *error) {
    FilePath path = file_path("%s/tokenizer.json", model->path);
    AUTO(buffer_free) Buffer text = {0};
    if (!file_read_text(path.text, &text, error))
        return false;
    pipeline->task = TASK_RERANK;
    pipeline->reads_logits = true;
    buffer_add(&text, " ", 1); /* so that it is never empty */
    return (find_token(text.data, "yes", &pipeline->yes, error) &&
            find_token(text.data, "no", &pipeline->no, error)) ||
           error_wrap(error, "%s", path.text);
}

/* The whole */

static bool is_encoder(const Folder *model) {
    for (int i = 0; families[i]; i++)
        if (json_is(json_member(model->config, "model_type"), families[i]->type))
            return families[i]->is_encoder;
    return false;
}

static bool check_labels(const Folder *model, Error *error) {
    size_t listed = json_member_count(json_member(model->config, "id2label"));
    double labels = listed ? (double)listed : json_number(model->config, "num_labels", 2);
    return labels == 1 ||
           error_set(error, "%s: a classifier of %.0f labels is not supported; a reranker has one",
                     model->path, labels);
}

/* Where no module says what it is for. An encoder gets mean pooling, as in sentence-transformers.
 */
static bool infer_task(const Folder *model, Pipeline *pipeline, Error *error) {
    json_object *architecture = json_item(json_member(model->config, "architectures"), 0);
    if (strstr(json_object_get_string(architecture) ?: "", "ForSequenceClassification")) {
        pipeline->task = TASK_RERANK;
        return check_labels(model, error);
    }
    if (is_encoder(model))
        pipeline->task = TASK_EMBED;
    else if (is_called_reranker(model))
        return find_answers(model, pipeline, error);
    return true;
}

bool pipeline_read(const char *path, Pipeline *pipeline, Error *error) {
    *pipeline = (Pipeline){TASK_GENERATE};
    FilePath config_path = file_path("%s/config.json", path);
    if (!file_exists(config_path.text))
        return true;
    AUTO_PUT json_object *config = json_read_object(config_path.text, error), *modules = NULL;
    Folder model = {path, config};
    if (!config || !open_modules(path, &modules, error) ||
        !read_modules(path, modules, pipeline, error) ||
        (pipeline->task == TASK_GENERATE && !infer_task(&model, pipeline, error)))
        return false;
    if (pipeline->task == TASK_GENERATE)
        return true;
    if (pipeline->task == TASK_RERANK) {
        pipeline->pooling = is_encoder(&model) ? POOLING_FIRST : POOLING_LAST;
        if (!is_encoder(&model) && !check_prompt(&model, error))
            return false;
    }
    return read_file(path, "tokenizer_config.json", false, read_tokenizer_limit, pipeline, error) &&
           (!modules ||
            (read_file(path, TRANSFORMER_FILE, false, read_transformer, pipeline, error) &&
             read_file(path, SETTINGS_FILE, false, read_settings, pipeline, error)));
}
