/* The table of options, and their values as text. */
#include "base/option_table.h"

#include <ctype.h>
#include <inttypes.h>
#include <stddef.h>
#include <string.h>
#include <utf8proc.h>

#include "base/arguments.h"
#include "base/file.h"
#include "base/memory.h"

/* Values */

/* Each of these would lock every client out. */
static bool check_key(const char *text, Error *error) {
    const utf8proc_uint8_t *rest = (const utf8proc_uint8_t *)text;
    for (int place = 1; *rest; place++) {
        utf8proc_int32_t code;
        rest += utf8proc_iterate(rest, -1, &code);
        /* Separators and controls: a pasted no-break space, say. */
        utf8proc_category_t category = utf8proc_category(code);
        if (code < 0 || (code != ' ' && category >= UTF8PROC_CATEGORY_ZS))
            return error_set(error, "its character %d is not printable", place);
    }
    return !strstr(text, " #") ||
           error_set(error, "it ends in a comment; give that a line of its own");
}

/* Reads a whole number and moves *text past it. */
static bool scan_count(const char **text, int least, int most, int *out) {
    if (!isdigit((unsigned char)**text))
        return false;
    char *end;
    long number = strtol(*text, &end, 10);
    *text = end;
    *out = (int)number;
    return number >= least && number <= most;
}

static bool parse_count(const Option *option, const char *text, int *count, Error *error) {
    bool ok = scan_count(&text, 0, option->most, count);
    if (ok && option->kind == KIND_TOKENS && tolower((unsigned char)*text) == 'k')
        text++, *count *= 1024;
    return (ok && !*text && *count >= option->least && *count <= option->most) ||
           error_set(error, "expected a whole number from %d to %d%s", option->least, option->most,
                     option->kind == KIND_TOKENS ? ", where 4k is 4096" : "");
}

/* Empty past the last. It ends at a | or a NUL. */
static const char *choice_at(const Option *option, int index) {
    const char *choice = option->value;
    while (index-- > 0)
        choice = strchr(choice, '|') ? strchr(choice, '|') + 1 : "";
    return choice;
}

static bool parse_choice(const Option *option, const char *text, int *index, Error *error) {
    Suggestion meant = {.typed = text, .length = strlen(text)};
    AUTO_FREE char *words = xstrdup(option->value);
    char *rest = words;
    *index = 0;
    for (const char *choice; (choice = strsep(&rest, "|")); ++*index) {
        if (strcasecmp(choice, text) == 0)
            return true;
        suggestion_offer(&meant, choice);
    }
    return meant.best ? error_set(error, "expected %s; did you mean %s?", option->value, meant.best)
                      : error_set(error, "expected %s", option->value);
}

static bool parse_size(const char *text, uint64_t *bytes, Error *error) {
    static const char units[] = "KMGT";
    char *end;
    double size = strtod(text, &end);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        size *= (double)(1ULL << (10 * (unit - units + 1)));
        end += 1 + (end[1] == 'i');
    }
    end += toupper((unsigned char)*end) == 'B';
    if (*end || !(size >= 1 && size < 1e18))
        return error_set(error, "expected a size such as 512M or 24G");
    *bytes = (uint64_t)size;
    return true;
}

static bool parse_tree(const char *text, TreeShape *shape, Error *error) {
    *shape = (TreeShape){0};
    return strcasecmp(text, "auto") == 0 ||
           (scan_count(&text, 1, 32, &shape->steps) && *text++ == '/' &&
            scan_count(&text, 1, 8, &shape->top_k) && *text++ == '/' &&
            scan_count(&text, 2, 64, &shape->nodes) && !*text) ||
           error_set(error, "expected auto, or steps (1 to 32), top-k (1 to 8) and nodes (2 to 64) "
                            "as in 8/2/16");
}

static bool parse_value(Options *options, const Option *option, const char *text, Error *error) {
    void *field = (char *)options + option->offset;
    OptionKind kind = option->kind;
    if (kind == KIND_COUNT || kind == KIND_TOKENS)
        return parse_count(option, text, field, error);
    if (kind == KIND_CHOICE)
        return parse_choice(option, text, field, error);
    if (kind == KIND_SIZE)
        return parse_size(text, field, error);
    if (kind == KIND_TREE)
        return parse_tree(text, field, error);
    /* As a folder's name, "off" would turn the disk cache on. */
    if (kind == KIND_FOLDER && (!strcasecmp(text, "on") || !strcasecmp(text, "off")))
        return error_set(error, "expected a folder; leave the option out for none");
    if (kind == KIND_NAME)
        text = !strcasecmp(text, "auto") ? "auto" : !strcasecmp(text, "off") ? "off" : text;
    *(const char **)field = text;
    if (!*text)
        return error_set(error, "expected %s", option->value);
    return kind != KIND_KEY || check_key(text, error);
}

/* The text that parses to the field, or NULL if it is unset or the key. The caller frees it. */
static char *print_value(const Options *options, const Option *option) {
    const void *field = (const char *)options + option->offset;
    const int *number = field;
    const uint64_t *size = field;
    const TreeShape *tree = field;
    const char *const *text = field, *choice;
    switch (option->kind) {
    case KIND_COUNT:
    case KIND_TOKENS:
        return *number >= option->least ? xasprintf("%d", *number) : NULL;
    case KIND_CHOICE:
        choice = choice_at(option, *number);
        return xasprintf("%.*s", (int)strcspn(choice, "|"), choice);
    case KIND_SIZE:
        return *size ? xasprintf("%" PRIu64, *size) : NULL;
    case KIND_TREE:
        return tree->steps ? xasprintf("%d/%d/%d", tree->steps, tree->top_k, tree->nodes)
                           : xstrdup("auto");
    default:
        return *text && option->kind != KIND_KEY ? xstrdup(*text) : NULL;
    }
}

/* The table */

#define TEXT(field) .kind = KIND_TEXT, offsetof(Options, field), 0, 0
#define COUNT(field, least, most) .kind = KIND_COUNT, offsetof(Options, field), least, most
#define TOKENS(field, least, most) .kind = KIND_TOKENS, offsetof(Options, field), least, most
#define CHOICE(field) .kind = KIND_CHOICE, offsetof(Options, field), 0, 0
#define OTHER(field, which) .kind = which, offsetof(Options, field), 0, 0

/* --model is first, since other values may name a model. */
const Option option_table[] = {
    {"model", "MODEL", NULL, TEXT(model),
     "a folder, a GGUF file, or a Hugging Face name; repeat it to serve several, and "
     "give NAME=MODEL to name one"},
    {"revision", "NAME", "main", TEXT(revision), "branch, tag or commit of a model given by name",
     SCOPE_MODEL},
    {"host", "ADDRESS", "127.0.0.1", TEXT(host), "address to listen on"},
    {"port", "N", "8080", COUNT(port, 1, 65535), "port to listen on"},
    {"api-key", "KEY", NULL, OTHER(api_key, KIND_KEY),
     "required of clients on every route but /health"},
    {"cors-origins", "LIST", NULL, TEXT(cors_origins),
     "origins whose web pages may call the API, with commas between; * for any"},
    {"allowed-hosts", "LIST", NULL, TEXT(allowed_hosts),
     "names that clients may call this server by, besides local ones; * for any"},
    {"published-host", "ADDRESS", NULL, TEXT(published_host),
     "in a container, the address that the port is published on"},
    {"request-defaults", "JSON", NULL, TEXT(request_defaults),
     "values for fields that a request leaves out, such as {\"temperature\": 0.6}", SCOPE_MODEL},
    {"run-dir", "DIR", NULL, TEXT(run_dir), "private folder for sockets and locks"},
    {"backend", "auto|cuda|cpu", "auto", CHOICE(backend), "where the model runs"},
    {"threads", "N", NULL, COUNT(threads, 1, 1024),
     "CPU threads for all workers together; by default one a core"},
    {"memory", "SIZE", NULL, OTHER(memory, KIND_SIZE),
     "cap for all services together, such as 24G; a Jetson takes it as free"},
    {"quant", "auto|nvfp4|q8|fp8|none|q6|q5", "auto", CHOICE(quant),
     "format that 16-bit weights are converted to; auto is the first of q8, q6 and q5 that fits",
     SCOPE_CHECKPOINT},
    {"activations", "auto|f16|narrow", "auto", CHOICE(activations),
     "in a GPU's prefill; narrow is 4 or 8 bits, which auto takes for a checkpoint made for them",
     SCOPE_CHECKPOINT},
    {"kv-dtype", "fp8|f16|auto", "auto", CHOICE(kv_type),
     "format of the KV cache; auto takes fp8 where the model's keys suit it", SCOPE_CHECKPOINT},
    {"context", "N", NULL, TOKENS(context, 2, MAX_CONTEXT),
     "most tokens in a prompt and its reply, such as 8k; by default the model's, up to 32k, or "
     "what fits",
     SCOPE_CHECKPOINT},
    {"max-image-tokens", "N", "2048", TOKENS(max_image_tokens, 0, 16384),
     "larger images are scaled down to this; 0 turns images off, and loads no vision tower",
     SCOPE_MODEL},
    {"mmproj", "FILE", NULL, TEXT(mmproj),
     "the vision tower of a GGUF model; by default the mmproj file beside it", SCOPE_CHECKPOINT},
    {"speculation", "auto|mtp|off", "auto", CHOICE(speculation),
     "auto: every lossless method; mtp: the model's MTP head alone", SCOPE_MODEL},
    {"draft-tree", "auto|STEPS/TOP_K/NODES", "auto", OTHER(draft_tree, KIND_TREE),
     "a fixed shape for draft trees, such as 8/2/16", SCOPE_MODEL},
    {"prefix-cache", "on|off", "on", CHOICE(prefix_cache), "reuse prefixes across requests",
     SCOPE_MODEL},
    {"disk-cache", "DIR", NULL, OTHER(disk_cache, KIND_FOLDER),
     "folder that keeps prefixes across restarts"},
    {"disk-cache-size", "SIZE", "16G", OTHER(disk_cache_size, KIND_SIZE),
     "most that the disk cache holds"},
    {"weight-cache", "DIR|auto|off", "auto", OTHER(weight_cache, KIND_NAME),
     "folder that keeps converted weights for the next start; auto is ~/.cache/coppice/weights"},
    {"weight-cache-size", "SIZE", "32G", OTHER(weight_cache_size, KIND_SIZE),
     "most that the weight cache holds"},
    {"reasoning", "on|off|auto", "auto", CHOICE(reasoning),
     "thinking, where a request doesn't say; auto leaves it to the chat template", SCOPE_MODEL},
    {"chat-template", "FILE", NULL, TEXT(chat_template), "a Jinja template in place of the model's",
     SCOPE_CHECKPOINT},
    {"prefill-workers", "N", "1", COUNT(prefill_workers, 1, MAX_WORKERS), "prefill processes"},
    {"decode-workers", "N", "1", COUNT(decode_workers, 1, MAX_WORKERS), "decode processes"},
    {"prefill-chunk", "N", NULL, TOKENS(prefill_chunk, 1, 8192),
     "most tokens in one prefill pass; by default 1024 on a GPU and 256 on a CPU (512 for MoE)",
     SCOPE_MODEL},
    {"max-batch", "N", NULL, COUNT(max_batch, 1, MAX_BATCH),
     "most requests in one decode worker's pass; by default 4 on a GPU and 8 on a CPU",
     SCOPE_MODEL},
    {"drain-timeout", "SECONDS", "30", COUNT(drain_timeout, 0, 86400),
     "how long running requests may go on after SIGTERM"},
    {"hang-timeout", "SECONDS", "120", COUNT(hang_timeout, 1, 86400),
     "a service that makes no progress for this long exits"},
    {"idle-unload", "SECONDS", NULL, COUNT(idle_unload, 1, 31536000),
     "give a model's memory back after this long without a request; the next loads it again"},
    {"only-model", "NAME", NULL, TEXT(only_model),
     "for a service that you start yourself: which of several models it serves; by default each"},
    {"cpu-kernels", "NAME", "auto", OTHER(cpu_kernels, KIND_NAME),
     "auto, avx512vnni, avx512, avx2, i8mm, dotprod or portable"},
    {"cuda-library", "FILE", NULL, TEXT(cuda_library),
     "the CUDA backend; by default ../lib/libcoppice-cuda.so from the programs"},
    {"cuda-graphs", "on|off", "on", CHOICE(cuda_graphs), "replay passes as CUDA graphs"},
    {"cuda-overlap", "on|off", "on", CHOICE(cuda_overlap),
     "from sm_90, start each kernel before the last one ends: programmatic dependent launch"},
    {"sharing", "auto|cuda-ipc|cuda-vmm|host", "auto", CHOICE(sharing),
     "how the services share a GPU's memory; auto takes the first that works"},
    {"power-sensors", "auto|off|DIR", "auto", OTHER(power_sensors, KIND_NAME),
     "where a Jetson's power rails are; auto is /sys/class/hwmon, and off spares NVML too"},
    {"log-level", "debug|info|warning|error", "info", CHOICE(log_level), "least level to log"},
    {"log-format", "text|json", "text", CHOICE(log_format), "json is an object on each line"},
};

const size_t option_count = COUNT_OF(option_table);

_Static_assert(COUNT_OF(option_table) <= MAX_OPTIONS, "Options.given has a bit for each");

static uint64_t bit_of(const char *name) {
    const Option *option = option_table;
    while (strcmp(option->name, name) != 0)
        REQUIRE(++option < option_table + COUNT_OF(option_table));
    return 1ULL << (option - option_table);
}

bool options_was_given(const Options *options, const char *name) {
    return options->given & bit_of(name);
}

bool options_had_flag(const Options *options, const char *name) {
    return options->flagged & bit_of(name);
}

/* Values for one model */

void option_set_default(Options *options, const Option *option) {
    void *field = (char *)options + option->offset;
    if (option->fallback)
        REQUIRE(parse_value(options, option, option->fallback, &(Error){0}));
    else if (option->kind == KIND_COUNT || option->kind == KIND_TOKENS)
        *(int *)field = 0;
    else
        *(const char **)field = NULL;
    options->given &= ~bit_of(option->name);
}

Options options_of_model(const Options *options, int index, bool shares) {
    Options own = *options;
    own.model_index = index;
    if (options_has_several(options))
        own.model = options->models[index].source;
    EACH_OPTION(option)
        if (!shares && option->scope == SCOPE_CHECKPOINT)
            option_set_default(&own, option);
    for (const NamedValue *value = own.named; value < own.named + own.named_count; value++) {
        if (value->model == index) {
            REQUIRE(parse_value(&own, &option_table[value->option], value->text, &(Error){0}));
            own.given |= 1ULL << value->option;
        }
    }
    return own;
}

void options_keep_first(Options *options) {
    *options = options_of_model(options, 0, true);
    options->model_count = MIN(options->model_count, 1);
    options->named_count = 0;
}

bool options_was_named(const Options *options, const char *name) {
    bool was = false;
    for (int i = 0; i < options->named_count; i++)
        was |= options->named[i].model == options->model_index &&
               1ULL << options->named[i].option == bit_of(name);
    return was;
}

/* The model that a text names as NAME=, or -1. */
static int model_named_by(const Options *options, const char *text) {
    text += strspn(text, " ");
    const char *equals = strchr(text, '=');
    return equals ? options_find_model(options, text, (size_t)(equals - text)) : -1;
}

static bool add_value(Options *options, const Option *option, const char *text, Error *error) {
    int model = model_named_by(options, text);
    if (model < 0) {
        options->given |= bit_of(option->name);
        if (parse_value(options, option, text, error))
            return true;
        if (strchr(text, '=') && options->model_count)
            options_require_model(options, argument_part(text, strcspn(text, "=")), &model, error);
        return false;
    }
    if (options->named_count == MAX_NAMED_VALUES)
        return error_set(error, "at most %d values may name a model", MAX_NAMED_VALUES);
    const char *value = argument_trim(strchr(text, '=') + 1);
    options->named[options->named_count++] =
        (NamedValue){(short)(option - option_table), (short)model, value};
    return parse_value(&(Options){0}, option, value, error);
}

/* A comma parts two values only before a model's name, since JSON has commas of its own. */
static bool add_values(Options *options, const Option *option, const char *text, Error *error) {
    for (const char *comma = text; (comma = strchr(comma, ',')); comma++) {
        if (model_named_by(options, comma + 1) < 0)
            continue;
        if (!add_value(options, option, argument_part(text, (size_t)(comma - text)), error))
            return false;
        text = comma + 1;
    }
    return add_value(options, option, argument_trim(text), error);
}

bool option_take_text(Options *options, const Option *option, const char *text, Error *error) {
    if (option->scope != SCOPE_SERVER)
        return add_values(options, option, text, error);
    options->given |= bit_of(option->name);
    if (option->offset != offsetof(Options, model))
        return parse_value(options, option, text, error);
    return (options_had_flag(options, option->name) ? options_add_model
                                                    : options_add_models)(options, text, error);
}

/* A child's command line */

/* `name` may be NULL. */
static void add_flag(Buffer *words, const Option *option, const char *name, const char *text) {
    buffer_add_text(words, "--");
    names_add(words, option->name);
    if (name)
        buffer_printf(words, "%s=", name);
    names_add(words, text);
}

/* One that was given as its default is written too: the child may inherit a variable against it. */
const char **options_command(const Options *options, const char *const *first) {
    Buffer words = {0};
    for (; *first; first++)
        names_add(&words, *first);
    Options defaults = {0};
    EACH_OPTION(option) {
        REQUIRE(!option->fallback || parse_value(&defaults, option, option->fallback, &(Error){0}));
        AUTO_FREE char *text = print_value(options, option),
                       *usual = print_value(&defaults, option);
        bool is_model = option->offset == offsetof(Options, model);
        if (is_model && options_has_several(options))
            for (int i = 0; i < options->model_count; i++)
                add_flag(&words, option, options->models[i].name, options->models[i].source);
        else if (text &&
                 (!usual || strcmp(text, usual) != 0 || options_was_given(options, option->name)))
            add_flag(&words, option, is_model ? options->models[0].name : NULL, text);
        for (int i = 0; i < options->named_count; i++)
            if (&option_table[options->named[i].option] == option)
                add_flag(&words, option, options_name_at(options, options->named[i].model),
                         options->named[i].text);
    }
    return (const char **)names_to_array(&words);
}
