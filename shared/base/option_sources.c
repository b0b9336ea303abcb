/* Where options come from: flags, which win over variables, which win over the file of --config. */
#include <ctype.h>
#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#include "base/arguments.h"
#include "base/config_file.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/option_table.h"

#define PREFIX "COPPICE_"
#define CONFIG_VARIABLE PREFIX "CONFIG"

/* Variables */

typedef struct {
    char name[48];
} Variable;

static Variable variable_of(const char *option) {
    Variable variable;
    snprintf(variable.name, sizeof variable.name, PREFIX "%s", option);
    for (char *c = variable.name; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
    return variable;
}

/* Kubernetes and Docker's links describe a service called coppice, or coppice-anything, to every
 * container beside it. One of these even has an option's name: COPPICE_PORT=tcp://10.0.0.7:8080. */
static bool is_another_programs(const char *name, const char *value) {
    static const char *const patterns[][2] = {
        {PREFIX "TEST_*", "*"}, /* docs/reference/testing.md */
        {"*_SERVICE_@(HOST|PORT|PORT_*)", "*"},
        {"*_PORT", "@(tcp|udp|sctp)://*"},
        {"*_PORT_+([0-9])_@(TCP|UDP|SCTP)*", "*"},
        {"*_NAME", "/*/[Cc]oppice*"},
        {"*_ENV_*", "*"},
    };
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        if (fnmatch(patterns[i][0], name, FNM_EXTMATCH) == 0 &&
            fnmatch(patterns[i][1], value, FNM_EXTMATCH) == 0)
            return true;
    return false;
}

/* Without the prefix, a name is taken for ours only if it is within a slip of one. */
static bool check_variable(const char *name, Error *error) {
    size_t mark = file_mark_bytes(name, strlen(name));
    const char *bare = name + mark + strspn(name + mark, " \t"), *rest = strpbrk(bare, "_-");
    if (!rest)
        return true;
    Suggestion head = {.typed = bare, .length = (size_t)(rest - bare)};
    Suggestion tail = {.typed = rest + 1, .length = strlen(rest + 1)};
    suggestion_offer(&head, "coppice");
    if (!head.best || head.edits > 1 || tolower((unsigned char)*bare) != 'c')
        return true;
    if (strcmp(name, CONFIG_VARIABLE) == 0)
        return true;
    suggestion_offer(&tail, "config");
    EACH_OPTION(option) {
        if (strcmp(name, variable_of(option->name).name) == 0)
            return true;
        suggestion_offer(&tail, option->name);
    }
    bool has_prefix = strncmp(bare, PREFIX, strlen(PREFIX)) == 0;
    if (!has_prefix && (!tail.best || head.edits + tail.edits > 1))
        return true;
    if (mark)
        return error_set(error,
                         "a byte-order mark stands before the variable %s; save its file as "
                         "UTF-8 without one",
                         bare);
    if (!tail.best)
        return error_set(error, "unknown variable '%s'; `coppice serve --help` lists the options",
                         name);
    return error_set(error, "unknown variable '%s'; did you mean %s?", name,
                     variable_of(tail.best).name);
}

static bool check_variables(Error *error) {
    for (char **entry = environ; *entry; entry++) {
        AUTO_FREE char *name = xasprintf("%.*s", (int)strcspn(*entry, "="), *entry);
        if (!is_another_programs(name, getenv(name) ?: "") && !check_variable(name, error))
            return false;
    }
    return true;
}

/* Flags and variables as options */

/* `source` is a variable's name, or a flag's without its `dashes`. A key is never repeated. */
static bool blame(const Option *option, const char *dashes, const char *source, const char *text,
                  Error *error) {
    if (option->kind == KIND_KEY)
        return error_wrap(error, "%s%s", dashes, source);
    return error_wrap(error, "%s%s '%.200s'", dashes, source, text);
}

/* Of a flag that can't be repeated, the last counts. */
static bool apply_flag(const Syntax *syntax, const Option *option, const Repeats *values,
                       Error *error) {
    bool repeats = option->scope != SCOPE_SERVER ||
                   (option->offset == offsetof(Options, model) && syntax->takes_models);
    syntax->options->flagged |= 1ULL << (option - option_table);
    for (int i = repeats ? 0 : values->count - 1; i < values->count; i++)
        if (!option_take_text(syntax->options, option, values->texts[i], error))
            return blame(option, "--", option->name, values->texts[i], error);
    return true;
}

static bool has_variable(const Option *option) {
    Variable variable = variable_of(option->name);
    const char *text = variable_read(variable.name);
    return text && !is_another_programs(variable.name, text);
}

static bool apply_variable(Options *options, const Option *option, const char *name, Error *error) {
    const char *text = variable_read(name), *raw = getenv(name);
    if (!text && raw && *raw && option->kind == KIND_KEY)
        return error_set(error,
                         "%s holds only blanks, such as the CR of a file from Windows; give it a "
                         "key, or unset it to serve without one",
                         name);
    if (!text || !has_variable(option))
        return true;
    if (strchr("\"'", text[0]) && text[1] && text[strlen(text) - 1] == text[0])
        error_format(error, "remove its quotes, which `docker run --env-file` and `env` keep");
    else if (option_take_text(options, option, text, error))
        return true;
    return blame(option, "", name, text, error);
}

/* The configuration file */

static const Flag config_flag = {"--config", "FILE",
                                 .help = "options as lines of `name = value`; a variable wins over "
                                         "the file, and a flag over both"};

static bool check_entry(const ConfigFile *file, const ConfigEntry *entry, Error *error) {
    Suggestion meant = {.typed = entry->name, .length = strlen(entry->name)};
    const Option *known = NULL;
    EACH_OPTION(option) {
        known = strcmp(option->name, entry->name) == 0 ? option : known;
        suggestion_offer(&meant, option->name);
    }
    if (!known && meant.best)
        return error_set(error, "unknown option '%s'; did you mean %s?", entry->name, meant.best);
    if (!known)
        return error_set(error, "unknown option '%.100s'; `coppice serve --help` lists them",
                         entry->name);
    for (const ConfigEntry *earlier = file->entries; earlier < entry; earlier++) {
        bool may_repeat = known->scope == SCOPE_SERVER
                              ? known->offset == offsetof(Options, model)
                              : strchr(entry->value, '=') || strchr(earlier->value, '=');
        if (!may_repeat && strcmp(earlier->name, entry->name) == 0)
            return error_set(error, "%s is set on line %d too", entry->name, earlier->line);
    }
    return true;
}

/* Children get the result as flags. They must not read the file again: it may have changed, and it
 * may hold the key. */
static bool read_config(ConfigFile *file, const char *flag, Error *error) {
    const char *path = flag ?: variable_read(CONFIG_VARIABLE);
    if (!path)
        return true;
    if (!*path)
        return error_set(error, "--config: expected FILE");
    path = argument_keep(xstrdup(path));
    unsetenv(CONFIG_VARIABLE);
    if (!config_file_read(file, path, error))
        return false;
    for (const ConfigEntry *entry = file->entries; entry < file->entries + file->count; entry++)
        if (!check_entry(file, entry, error))
            return error_wrap(error, "%s:%d", path, entry->line);
    return true;
}

static bool apply_config(Options *options, const Option *option, const ConfigFile *file,
                         Error *error) {
    for (const ConfigEntry *entry = file->entries; entry < file->entries + file->count; entry++) {
        if (strcmp(entry->name, option->name) != 0 ||
            option_take_text(options, option, entry->value, error))
            continue;
        blame(option, "", option->name, entry->value, error);
        return error_wrap(error, "%s:%d", file->path, entry->line);
    }
    return true;
}

/* Whole command lines */

static void print_flag(const Flag *flag) {
    printf("  %s%s%s\n        %s\n", flag->name, *flag->value ? " " : "", flag->value, flag->help);
}

static void print_help(const Syntax *syntax) {
    printf("usage: %s\n\n", syntax->usage);
    for (const Flag *flag = syntax->flags; flag && flag->name; flag++)
        print_flag(flag);
    if (syntax->epilogue)
        puts(syntax->epilogue);
    if (syntax->flags || syntax->epilogue)
        return;
    print_flag(&config_flag);
    EACH_OPTION(option)
        printf(option->fallback ? "  --%s %s%s\n        %s (default: %s)\n"
                                : "  --%s %s%s\n        %s\n",
               option->name, option->scope == SCOPE_SERVER ? "" : "[NAME=]", option->value,
               option->help, option->fallback);
    puts("\nEach option is also a variable: --kv-dtype is COPPICE_KV_DTYPE. A value after NAME= is "
         "for that model alone.");
}

/* `coppice serve MODEL` */
static bool take_model_operand(const Syntax *syntax, Repeats *models, Error *error) {
    if (!syntax->operand_is_model || !*syntax->operand)
        return true;
    if (models->count)
        return error_set(error, "unexpected argument '%s' beside --model; repeat that for several",
                         *syntax->operand);
    models->texts[models->count++] = *syntax->operand;
    return true;
}

bool command_parse(const Syntax *syntax, int count, char **arguments, Error *error) {
    Options *options = syntax->options;
    Repeats values[MAX_OPTIONS] = {0};
    Flag flags[MAX_OPTIONS + 2] = {0};
    const char *config_path = NULL;
    for (size_t i = 0; options && i < option_count; i++)
        flags[i] = (Flag){option_table[i].name, option_table[i].value, .repeats = &values[i]};
    if (options) {
        *options = (Options){0};
        flags[option_count] = (Flag){config_flag.name, config_flag.value, .text = &config_path};
    }
    bool help = false, ok = arguments_scan(syntax, flags, count, arguments, &help, error);
    if (help) {
        print_help(syntax);
        exit(0);
    }
    ConfigFile file = {0};
    ok = ok && take_model_operand(syntax, &values[0], error) && check_variables(error) &&
         (!options || read_config(&file, config_path, error));
    for (size_t i = 0; ok && options && i < option_count; i++) {
        const Option *option = &option_table[i];
        if (option->fallback)
            option_set_default(options, option);
        ok = values[i].count
                 ? apply_flag(syntax, option, &values[i], error)
                 : apply_variable(options, option, variable_of(option->name).name, error);
        if (ok && !values[i].count && !has_variable(option))
            ok = apply_config(options, option, &file, error);
    }
    if (ok && options && !syntax->takes_models)
        options_keep_first(options);
    return ok;
}

bool options_parse(Options *options, int count, char **arguments, Error *error) {
    return command_parse(&(Syntax){"[options]", .options = options}, count, arguments, error);
}
