#include "checkpoint/gguf_name.h"

#include <ctype.h>
#include <string.h>

#include "base/memory.h"

static const char EXTENSION[] = ".gguf", NUMBERS[] = "-#####-of-#####", MTP_PREFIX[] = "mtp-";
static const char USUAL_TAG[] = "Q4_K_M", MMPROJ[] = "mmproj";
enum { EXTENSION_BYTES = sizeof EXTENSION - 1, NUMBERS_BYTES = sizeof NUMBERS - 1 };

/* Shards */

bool gguf_is_named(const char *path) {
    size_t length = strlen(path);
    return length > EXTENSION_BYTES && strcasecmp(path + length - EXTENSION_BYTES, EXTENSION) == 0;
}

GgufName gguf_name_parse(const char *path) {
    GgufName whole = {strlen(path) - (gguf_is_named(path) ? EXTENSION_BYTES : 0), 1, 1};
    if (!gguf_is_named(path) || whole.stem < NUMBERS_BYTES)
        return whole;
    const char *numbers = path + whole.stem - NUMBERS_BYTES;
    for (size_t i = 0; i < NUMBERS_BYTES; i++)
        if (NUMBERS[i] == '#' ? !isdigit((unsigned char)numbers[i]) : numbers[i] != NUMBERS[i])
            return whole;
    GgufName shard = {whole.stem - NUMBERS_BYTES, (int)strtol(numbers + 1, NULL, 10),
                      (int)strtol(strrchr(numbers, '-') + 1, NULL, 10)};
    return shard.number >= 1 && shard.number <= shard.count ? shard : whole;
}

FilePath gguf_shard_path(const char *path, int number) {
    GgufName name = gguf_name_parse(path);
    if (name.count == 1)
        return file_path("%s", path);
    return file_path("%.*s-%05d-of-%05d%s", (int)name.stem, path, number, name.count,
                     path + name.stem + NUMBERS_BYTES);
}

/* Folders */

/* `below` is empty, or ends in a slash. */
static void list_below(const char *folder, const char *below, int depth, Buffer *names) {
    AUTO(buffer_free) Buffer entries = {0};
    file_list_folder(file_path("%s/%s", folder, below).text, &entries);
    FOR_EACH_NAME(name, &entries) {
        if (name[0] != '.' && gguf_is_named(name))
            names_add(names, file_path("%s%s", below, name).text);
        else if (name[0] != '.' && depth > 0)
            list_below(folder, file_path("%s%s/", below, name).text, depth - 1, names);
    }
}

void gguf_list_folder(const char *folder, int depth, Buffer *names) {
    list_below(folder, "", depth, names);
}

/* Tags */

static bool starts_with(const char *text, const char *start) {
    return strncasecmp(text, start, strlen(start)) == 0;
}

static bool is_model(const char *path) {
    static const char *const others[] = {MTP_PREFIX, "dflash-", "dspark-", "imatrix"};
    const char *name = basename(path);
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (starts_with(name, others[i]))
            return false;
    return gguf_is_named(name) && gguf_name_parse(name).number == 1 && !strcasestr(name, MMPROJ) &&
           !strcasestr(name, ".imatrix.gguf");
}

int gguf_count_models(const Buffer *names) {
    int count = 0;
    FOR_EACH_NAME(name, names)
        count += is_model(name);
    return count;
}

/* Where the type starts: the stem's last word, with the UD- that marks Unsloth's own mixes. */
static size_t type_start(const char *path) {
    size_t start = gguf_name_parse(path).stem, mark = strlen("-UD-");
    while (start > 0 && !strchr("-./", path[start - 1]))
        start--;
    return start >= mark && starts_with(path + start - mark, "-UD-") ? start - mark + 1 : start;
}

typedef enum { FIT_NONE, FIT_WORD, FIT_TYPE, FIT_FILE } TagFit;

static TagFit fit_of(const char *path, const char *tag) {
    size_t stem = gguf_name_parse(path).stem, length = strlen(tag);
    TagFit fit = FIT_NONE;
    for (const char *at = path; (at = strcasestr(at, tag)); at++) {
        size_t start = at - path;
        bool ends_name = start + length == stem || !at[length];
        if (ends_name && (start == 0 || at[-1] == '/'))
            return FIT_FILE;
        if (ends_name && start == type_start(path))
            return FIT_TYPE;
        if ((start == 0 || strchr("-./_", at[-1])) && at[length] && strchr("-./", at[length]))
            fit = FIT_WORD;
    }
    return fit;
}

bool gguf_fits_exactly(const char *name, const char *tag) {
    return fit_of(name, *tag ? tag : USUAL_TAG) >= FIT_TYPE;
}

static void add_choice(Buffer *list, const char *text, size_t length) {
    buffer_printf(list, "%s%.*s", list->length ? ", " : "", (int)length, text);
}

const char *gguf_choose(const Buffer *names, const char *tag, Error *error) {
    bool any_will_do = !*tag && gguf_count_models(names) == 1;
    const char *chosen = NULL;
    AUTO(buffer_free) Buffer types = {0}, equals = {0};
    TagFit best = FIT_WORD;
    int count = 0;
    FOR_EACH_NAME(name, names) {
        if (!is_model(name))
            continue;
        add_choice(&types, name + type_start(name), gguf_name_parse(name).stem - type_start(name));
        TagFit fit = any_will_do ? FIT_FILE : fit_of(name, *tag ? tag : USUAL_TAG);
        if (fit > best) {
            best = fit;
            count = 0;
            buffer_truncate(&equals, 0);
        }
        if (fit == best) {
            chosen = name;
            count++;
            add_choice(&equals, name, strlen(name));
        }
    }
    if (!types.length)
        error_format(error, "it has no GGUF file of a model");
    else if (count > 1)
        error_format(error, "several files fit; put one after the colon: %s", equals.data);
    else if (count == 0 && *tag)
        error_format(error, "it has no %s, only %s", tag, types.data);
    else if (count == 0)
        error_format(error, "put one of its types after a colon: %s", types.data);
    return count == 1 ? chosen : NULL;
}

const char *gguf_choose_mtp(const Buffer *names, const char *model) {
    const char *own = basename(model), *chosen = NULL;
    size_t folder = own - model, most_shared = 0;
    FOR_EACH_NAME(path, names) {
        if (strncmp(path, model, folder) != 0 || !starts_with(path + folder, MTP_PREFIX) ||
            strchr(path + folder, '/') || !gguf_is_named(path) || gguf_name_parse(path).number != 1)
            continue;
        const char *name = path + folder + strlen(MTP_PREFIX);
        size_t shared = 0,
               named = type_start(name) ? type_start(name) - 1 : gguf_name_parse(name).stem;
        while (name[shared] && strncasecmp(name + shared, own + shared, 1) == 0)
            shared++;
        if (shared >= named && shared > most_shared) {
            chosen = path;
            most_shared = shared;
        }
    }
    return chosen;
}

/* The letters and digits of the first `length` bytes, less "mmproj". */
static void add_plain(Buffer *plain, const char *name, size_t length) {
    for (size_t i = 0; i < length; i++) {
        if (starts_with(name + i, MMPROJ))
            i += strlen(MMPROJ) - 1;
        else if (isalnum((unsigned char)name[i]))
            buffer_add_byte(plain, name[i]);
    }
}

/* They are named as mmproj-F16, mmproj-model-f16, mmproj-MODEL-Q8_0, MODEL.mmproj-f16 or
 * MODEL-f16-mmproj. 0 for another model's. */
static size_t rank_mmproj(const char *name, const char *model) {
    static const char *const types[] = {"f32", "q80", "bf16", "f16"}; /* as add_plain() has them */
    AUTO(buffer_free) Buffer own = {0}, wanted = {0};
    add_plain(&own, name, gguf_name_parse(name).stem);
    add_plain(&wanted, model, strlen(model));
    size_t type = 0;
    for (size_t i = 0; !type && i < COUNT_OF(types); i++) {
        size_t length = strlen(types[i]);
        if (own.length >= length && starts_with(own.data + own.length - length, types[i])) {
            buffer_truncate(&own, own.length - length);
            type = i + 1;
        }
    }
    if (strcasecmp(buffer_text(&own), "model") == 0)
        buffer_truncate(&own, 0);
    return starts_with(buffer_text(&wanted), buffer_text(&own))
               ? 1 + own.length * (COUNT_OF(types) + 1) + type
               : 0;
}

const char *gguf_choose_mmproj(const Buffer *names, const char *model) {
    const char *chosen = NULL;
    size_t best = 0;
    FOR_EACH_NAME(path, names) {
        const char *name = basename(path);
        bool is_near = strncmp(path, model, name - path) == 0; /* beside it, or above */
        size_t rank = is_near && gguf_is_named(name) && strcasestr(name, MMPROJ)
                          ? rank_mmproj(name, basename(model))
                          : 0;
        if (rank > best) {
            chosen = path;
            best = rank;
        }
    }
    return chosen;
}
