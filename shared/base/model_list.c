/* The list of a server's models in its Options, and their names. */
#include "base/arguments.h"
#include "base/file.h"
#include "base/options.h"

const char *options_name_at(const Options *options, int index) {
    return options->models[index].name
               ?: options_has_several(options) ? options->models[index].source
                                               : options->model;
}

const char *options_model_name(const Options *options) {
    return options_name_at(options, options->model_index);
}

const char *options_model_label(const Options *options) {
    return options_has_several(options) ? options_model_name(options) : NULL;
}

static bool is_called(const char *known, const char *name, size_t length) {
    return strlen(known) == length && strncasecmp(known, name, length) == 0;
}

int options_find_model(const Options *options, const char *name, size_t length) {
    for (int i = 0; i < options->model_count; i++)
        if (is_called(options->models[i].name ?: options->models[i].source, name, length))
            return i;
    for (int i = 0; i < options->model_count; i++)
        if (is_called(options->models[i].source, name, length))
            return i;
    return -1;
}

bool options_require_model(const Options *options, const char *name, int *index, Error *error) {
    if ((*index = options_find_model(options, name, strlen(name))) >= 0)
        return true;
    AUTO(buffer_free) Buffer names = {0};
    for (int i = 0; i < options->model_count; i++)
        buffer_printf(&names, "%s%s", i ? ", " : "", options_name_at(options, i));
    return error_set(error, "no model is named '%.100s'; the server has %s", name,
                     buffer_text(&names));
}

/* Where the source starts in NAME=MODEL. A path is never taken apart, if it looks like one or
 * exists. */
static const char *source_in(const char *text) {
    const char *equals = strchr(text, '=');
    return equals && !strchr("/.", *text) && !file_exists(text) ? argument_trim(equals + 1) : text;
}

bool options_add_model(Options *options, const char *text, Error *error) {
    const char *source = source_in(text);
    const char *name = source == text ? NULL : argument_part(text, strcspn(text, "="));
    if (!*source || (name && !*name))
        return error_set(error, "expected MODEL or NAME=MODEL");
    if (options->model_count == MAX_MODELS)
        return error_set(error, "a server has at most %d models", MAX_MODELS);
    for (int i = 0; i < options->model_count; i++)
        if (strcasecmp(options->models[i].name ?: options->models[i].source, name ?: source) == 0)
            return error_set(error, "two models are named %s; name each with NAME=MODEL",
                             name ?: source);
    options->models[options->model_count].name = name;
    options->models[options->model_count++].source = source;
    options->model = options->models[0].source;
    return true;
}

bool options_add_models(Options *options, const char *text, Error *error) {
    if (!strchr(text, ',') || file_exists(source_in(text)))
        return options_add_model(options, text, error);
    for (size_t length; *text; text += length + (text[length] == ',')) {
        const char *item = argument_part(text, length = strcspn(text, ","));
        if (*item && !options_add_model(options, item, error))
            return false;
    }
    return true;
}
