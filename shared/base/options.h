/* The server's options. `coppice serve` and every service read the same table: each option is a
 * flag (--kv-dtype) and a variable (COPPICE_KV_DTYPE), and the flag wins. */
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "base/error.h"
#include "base/log.h"

enum { MAX_CONTEXT = 262144, MAX_WORKERS = 16, MAX_BATCH = 64, MAX_MODELS = 8 };
enum { MAX_NAMED_VALUES = 48 };

typedef enum { BACKEND_AUTO, BACKEND_CUDA, BACKEND_CPU } BackendChoice;
typedef enum { QUANT_AUTO, QUANT_NVFP4, QUANT_Q8, QUANT_FP8, QUANT_NONE, QUANT_Q6, QUANT_Q5 } Quant;
typedef enum { KV_FP8, KV_F16, KV_AUTO /* an option only: never in a plan */ } KvType;
typedef enum { SPECULATION_AUTO, SPECULATION_MTP, SPECULATION_OFF } Speculation;
typedef enum { SHARING_AUTO, SHARING_CUDA_IPC, SHARING_CUDA_VMM, SHARING_HOST } SharingChoice;
typedef enum { ACTIVATIONS_AUTO, ACTIVATIONS_F16, ACTIVATIONS_NARROW } Activations;
typedef enum { SWITCH_ON, SWITCH_OFF, SWITCH_AUTO } Switch;

typedef struct {
    int steps, top_k, nodes; /* all 0: the decode worker chooses */
} TreeShape;

/* --OPTION NAME=VALUE */
typedef struct {
    short option, model;
    const char *text;
} NamedValue;

/* Texts last as long as the process, and are NULL when unset. A size or count of 0 means
 * "choose for me". */
typedef struct Options {
    const char *model, *host, *run_dir, *api_key, *cuda_library, *cpu_kernels, *chat_template;
    const char *cors_origins, *request_defaults, *revision, *disk_cache, *power_sensors;
    const char *weight_cache;
    const char *allowed_hosts, *published_host, *only_model, *mmproj;
    int port, threads, context, prefill_workers, decode_workers, prefill_chunk, max_batch;
    int max_image_tokens;                         /* 0 turns images off */
    int drain_timeout, hang_timeout, idle_unload; /* seconds */
    uint64_t memory, disk_cache_size, weight_cache_size;
    BackendChoice backend;
    Quant quant;
    KvType kv_type;
    Activations activations;
    SharingChoice sharing;
    Speculation speculation;
    TreeShape draft_tree;
    Switch prefix_cache, reasoning, cuda_graphs, cuda_overlap;
    LogLevel log_level;
    LogFormat log_format;
    uint64_t given, flagged; /* a bit for each option, for the functions below */

    /* Every --model. `model` is the source of the one at `model_index`. */
    struct {
        const char *name, *source; /* the name is NULL unless one was given */
    } models[MAX_MODELS];
    int model_count, model_index;
    NamedValue named[MAX_NAMED_VALUES];
    int named_count;
    const char *server_dir; /* see service/models.h */
} Options;

/* Reads the `arguments` after a program or subcommand, whose syntax may take no options. Either
 * way, a variable that looks meant for Coppice and is no option's is refused. For --help it prints
 * that and exits, as argp does; a syntax with no flags and no epilogue gets the list of options. */
struct Syntax;
bool command_parse(const struct Syntax *syntax, int count, char **arguments, Error *error);

/* The same where there is nothing but options. */
bool options_parse(Options *options, int count, char **arguments, Error *error);

/* By its flag or its variable, and by its flag. `name` is an option's, without the dashes. */
bool options_was_given(const Options *options, const char *name);
bool options_had_flag(const Options *options, const char *name);

/* Several models */

static inline bool options_has_several(const Options *options) {
    return options->model_count > 1;
}

/* The options with that model's named values. Unless it `shares` them, the unnamed values of what
 * depends on a checkpoint, such as --context and --quant, give way to the defaults. */
Options options_of_model(const Options *options, int index, bool shares);

/* Forgets every model but the first, whose named values become plain ones. */
void options_keep_first(Options *options);

/* Whether the value of that option names this model. */
bool options_was_named(const Options *options, const char *name);

/* model_list.c */

/* MODEL or NAME=MODEL; and a variable's list of those, with commas between. */
bool options_add_model(Options *options, const char *text, Error *error);
bool options_add_models(Options *options, const char *text, Error *error);

/* What clients call a model: the one at `model_index`, or at another. */
const char *options_model_name(const Options *options);
const char *options_name_at(const Options *options, int index);

/* The same for logs and labels, and so NULL for a server's only model. */
const char *options_model_label(const Options *options);

/* By its name or else its source, in any letter case; -1 if there is none. */
int options_find_model(const Options *options, const char *name, size_t length);

/* The same for what a person has typed, with an error that lists the names. */
bool options_require_model(const Options *options, const char *name, int *index, Error *error);

/* A child's command line: `first`, which ends with NULL, and then flags for the options as they are
 * now, but for the key, which `ps` would show. It ends with NULL, and one free() releases it. */
const char **options_command(const Options *options, const char *const *first);
