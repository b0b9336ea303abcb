/* `coppice quantize`: an NVFP4 checkpoint, named and shaped as ModelOpt's are, from a 16-bit one.
 * Matrices pass through memory a band at a time. Each expert's become tensors of their own. */
#include <fnmatch.h>
#include <stdatomic.h>
#include <string.h>

#include "../cli/command.h"
#include "../cli/terminal.h"
#include "base/floats.h"
#include "base/memory.h"
#include "base/threads.h"
#include "calibration.h"
#include "checkpoint/safetensors.h"
#include "output.h"

enum { BAND_ROWS = 16, COPY_BYTES = 1 << 20 };

/* The cache clips keys and values only past this many times the largest that calibration saw. E4M3
 * is a float, so that costs no precision but among its subnormals. */
static const float CACHE_HEADROOM = 2;

/* Where a matrix of the source goes: indices in the archive, or NOT_WRITTEN. */
typedef struct {
    int weight, block_scales, tensor_scale, input_scale; /* if it is quantised */
    int cache_scale;                                     /* if it makes keys or values */
} Outputs;

enum { NOT_WRITTEN = -1 };

typedef struct {
    const Checkpoint *checkpoint;
    Outputs **outputs;  /* for each of its recipes, [expert][source] */
    bool *is_quantised; /* for each of its tensors */
    int *copies;        /* likewise: where it goes as it is */
    Archive archive;
    int matrices; /* that are quantised */
} Conversion;

/* The layout */

static const TensorSet *tensors_of(const Conversion *c) {
    return &c->checkpoint->container->tensors;
}

static Outputs *outputs_of(const Conversion *c, const Recipe *recipe, int source, int expert) {
    return &c->outputs[recipe - c->checkpoint->recipes][expert * recipe->source_count + source];
}

/* The name of a matrix, without its last part. */
static TensorName module_of(const Recipe *recipe, int source, int expert) {
    TensorName module = recipe_name(recipe, source, expert);
    *strrchr(module.text, '.') = '\0';
    return module;
}

/* An embedding has no other rows to average its rounding out. */
static bool is_quantizable(const Recipe *recipe) {
    TensorUse use = recipe->uses[0];
    return recipe_is_matrix(recipe) && use != AS_EMBEDDING && !use_is_exact(use);
}

/* A glob may also name a module that holds all of a stack's experts. */
static bool has_module(const Recipe *recipe, const char *glob) {
    for (int i = 0; i < recipe->source_count; i++)
        for (int expert = 0; expert < recipe_experts(recipe); expert++)
            if (fnmatch(glob, module_of(recipe, i, expert).text, 0) == 0)
                return true;
    int length = (int)strcspn(recipe->names[0], "*") - 1;
    TensorName stack = tensor_name("%s%.*s", recipe->prefix, length, recipe->names[0]);
    return recipe->weight.experts && fnmatch(glob, stack.text, 0) == 0;
}

/* Other engines hold all of a layer's experts in one format. */
static void keep_whole_layers(const Checkpoint *checkpoint, bool *kept) {
    bool keeps_experts[MAX_PLAN_LAYERS] = {0};
    const Recipe *recipes = checkpoint->recipes;
    for (int r = 0; r < checkpoint->recipe_count; r++)
        if (recipes[r].weight.experts)
            keeps_experts[recipes[r].layer] |= kept[r];
    for (int r = 0; r < checkpoint->recipe_count; r++)
        if (recipes[r].weight.experts)
            kept[r] = keeps_experts[recipes[r].layer];
}

static bool mark_kept(const Checkpoint *checkpoint, const char *keep, bool *kept, Error *error) {
    AUTO_FREE char *globs = keep ? xstrdup(keep) : NULL;
    for (char *rest = globs; rest;) {
        const char *glob = strsep(&rest, ",");
        bool matches = false;
        for (int r = 0; r < checkpoint->recipe_count; r++) {
            const Recipe *recipe = &checkpoint->recipes[r];
            if (recipe_is_matrix(recipe) && has_module(recipe, glob))
                matches = kept[r] = true;
        }
        if (!matches)
            return error_set(error, "--keep: '%s' matches no module with a matrix", glob);
    }
    keep_whole_layers(checkpoint, kept);
    return true;
}

/* Adds MODULE.LEAF: a matrix of bytes, or with no `columns` a scalar float. */
static int add_to_module(Conversion *c, TensorName module, const char *leaf, const char *dtype,
                         int rows, int columns) {
    TensorName name = tensor_name("%s.%s", module.text, leaf);
    Tensor tensor = {.name = name.text,
                     .rank = columns ? 2 : 0,
                     .shape = {rows, columns},
                     .bytes = columns ? (uint64_t)rows * columns : sizeof(float)};
    snprintf(tensor.dtype, sizeof tensor.dtype, "%s", dtype);
    return archive_add(&c->archive, tensor);
}

static Outputs plan_source(Conversion *c, const Recipe *recipe, int index, int expert,
                           bool quantizes, bool is_calibrated) {
    Outputs out = {NOT_WRITTEN, NOT_WRITTEN, NOT_WRITTEN, NOT_WRITTEN, NOT_WRITTEN};
    const StoredMatrix *source = recipe_source(recipe, index, expert);
    TensorUse use = recipe->uses[index];
    TensorName module = module_of(recipe, index, expert);
    if (is_calibrated && (use == AS_KEYS || use == AS_VALUES))
        out.cache_scale =
            add_to_module(c, module, use == AS_KEYS ? "k_scale" : "v_scale", "F32", 0, 0);
    if (!quantizes)
        return out;
    c->matrices++;
    c->is_quantised[source->codes - tensors_of(c)->tensors] = true;
    out.weight = add_to_module(c, module, "weight", "U8", source->rows, source->columns / 2);
    out.block_scales = add_to_module(c, module, "weight_scale", "F8_E4M3", source->rows,
                                     source->columns / NVFP4_BLOCK);
    out.tensor_scale = add_to_module(c, module, "weight_scale_2", "F32", 0, 0);
    if (is_calibrated)
        out.input_scale = add_to_module(c, module, "input_scale", "F32", 0, 0);
    return out;
}

/* Such as the KV scales of a 16-bit checkpoint, which calibration replaces. */
static bool is_superseded(const Tensor *tensor, bool is_calibrated) {
    const char *leaf = strrchr(tensor->name, '.');
    return is_calibrated && leaf &&
           (strcmp(leaf, ".k_scale") == 0 || strcmp(leaf, ".v_scale") == 0 ||
            strcmp(leaf, ".input_scale") == 0);
}

/* Chooses what to quantise, and lays the archive out. `keep` is NULL, or globs with commas between,
 * for modules that stay as they are. Free the conversion either way. */
static bool conversion_plan(Conversion *c, const Checkpoint *checkpoint, const char *keep,
                            bool is_calibrated, Error *error) {
    *c = (Conversion){.checkpoint = checkpoint};
    const TensorSet *set = tensors_of(c);
    c->outputs = xcalloc(checkpoint->recipe_count, sizeof(Outputs *));
    c->is_quantised = xcalloc(set->count, sizeof(bool));
    c->copies = xcalloc(set->count, sizeof(int));
    AUTO_FREE bool *kept = xcalloc(checkpoint->recipe_count, sizeof *kept);
    bool ok = mark_kept(checkpoint, keep, kept, error);
    for (int r = 0; ok && r < checkpoint->recipe_count; r++) {
        const Recipe *recipe = &checkpoint->recipes[r];
        if (!recipe_is_matrix(recipe))
            continue;
        c->outputs[r] = xcalloc(recipe_experts(recipe), recipe->source_count * sizeof(Outputs));
        for (int expert = 0; expert < recipe_experts(recipe); expert++)
            for (int i = 0; i < recipe->source_count; i++)
                *outputs_of(c, recipe, i, expert) = plan_source(
                    c, recipe, i, expert, is_quantizable(recipe) && !kept[r], is_calibrated);
    }
    for (size_t i = 0; i < set->count; i++)
        c->copies[i] = c->is_quantised[i] || is_superseded(&set->tensors[i], is_calibrated)
                           ? NOT_WRITTEN
                           : archive_add(&c->archive, set->tensors[i]);
    return ok && (c->matrices > 0 || error_set(error, "--keep leaves nothing to quantise"));
}

static void conversion_free(Conversion *c) {
    archive_close(&c->archive);
    for (int r = 0; c->outputs && r < c->checkpoint->recipe_count; r++)
        free(c->outputs[r]);
    free(c->outputs);
    free(c->is_quantised);
    free(c->copies);
}

/* The tensors */

/* Work on one matrix, or on a tensor that is copied, shared among the threads. */
typedef struct {
    const Conversion *conversion;
    Threads *threads;
    const volatile sig_atomic_t *cancel;
    Progress progress;
    double bytes_done;

    size_t tensor;
    StoredMatrix source;
    const Outputs *outputs;
    const float *importance;
    float tensor_scale;
    float *largest; /* of each thread */

    atomic_bool failed;
    Error *error; /* written by the first task to fail */
} TensorJob;

static void fail(TensorJob *job, const Error *error) {
    if (!atomic_exchange(&job->failed, true))
        *job->error = *error;
}

static bool goes_on(TensorJob *job) {
    if (*job->cancel)
        fail(job, &(Error){"interrupted"});
    return !job->failed;
}

/* As FP32, with no rows after a failure. The caller frees it. */
static Band read_band(TensorJob *job, int index) {
    const StoredMatrix *source = &job->source;
    Band band =
        band_new(FORMAT_F32, MIN(BAND_ROWS, source->rows - index * BAND_ROWS), source->columns);
    Error error;
    if (goes_on(job) && !stored_read(source, index * BAND_ROWS, &band, &error))
        fail(job, &error);
    band.rows = job->failed ? 0 : band.rows;
    return band;
}

static void put(TensorJob *job, int tensor, uint64_t first, const void *data, size_t bytes) {
    Error error;
    if (tensor != NOT_WRITTEN && !job->failed &&
        !archive_write(&job->conversion->archive, tensor, first, data, bytes, &error))
        fail(job, &error);
}

static void put_scalar(TensorJob *job, int tensor, float value) {
    put(job, tensor, 0, &value, sizeof value);
}

static void measure_band(void *context, int index, int thread) {
    TensorJob *job = context;
    AUTO(band_free) Band band = read_band(job, index);
    job->largest[thread] =
        fmaxf(job->largest[thread], search_largest(band.codes, band.rows * band.columns));
}

static void encode_band(void *context, int index, int thread) {
    (void)thread;
    TensorJob *job = context;
    AUTO(band_free) Band band = read_band(job, index);
    size_t rows = band.rows, first_row = (size_t)index * BAND_ROWS;
    size_t code_bytes = band.columns / 2, scale_bytes = band.columns / NVFP4_BLOCK;
    AUTO_FREE uint8_t *codes = xmalloc(rows * code_bytes), *scales = xmalloc(rows * scale_bytes);
    for (size_t r = 0; r < rows; r++)
        search_encode_row((float *)band.codes + r * band.columns, job->importance, band.columns,
                          job->tensor_scale, codes + r * code_bytes, scales + r * scale_bytes);
    put(job, job->outputs->weight, first_row * code_bytes, codes, rows * code_bytes);
    put(job, job->outputs->block_scales, first_row * scale_bytes, scales, rows * scale_bytes);
}

static void copy_piece(void *context, int piece, int thread) {
    (void)thread;
    TensorJob *job = context;
    const Tensor *tensor = &tensors_of(job->conversion)->tensors[job->tensor];
    uint64_t first = (uint64_t)piece * COPY_BYTES;
    size_t bytes = MIN(tensor->bytes - first, COPY_BYTES);
    AUTO_FREE void *data = xmalloc(bytes);
    Error error;
    if (goes_on(job) && !tensor_read_raw(tensor, first, bytes, data, &error))
        fail(job, &error);
    put(job, job->conversion->copies[job->tensor], first, data, bytes);
}

static void for_each_band(TensorJob *job, const StoredMatrix *source, Task *task) {
    Error error;
    job->source = *source;
    if (stored_fetch(&job->source, &error))
        threads_run(job->threads, CEIL_DIV(source->rows, BAND_ROWS), task, job);
    else
        fail(job, &error);
    stored_release(&job->source);
}

static void note_progress(TensorJob *job, uint64_t bytes) {
    job->bytes_done += (double)bytes;
    progress_show(&job->progress, job->bytes_done, "quantising: %.1f of %.1f GB",
                  job->bytes_done / 1e9, job->progress.total / 1e9);
}

/* Matrices that share an input share their outer scale too: other engines fuse them under one. Each
 * expert has its own, and all have one input scale. */
static void quantize_matrices(TensorJob *job, const Recipe *recipe, int expert,
                              const Activity *activity) {
    int threads = threads_count(job->threads);
    job->largest = xcalloc(threads, sizeof(float));
    for (int i = 0; i < recipe->source_count; i++)
        for_each_band(job, recipe_source(recipe, i, expert), measure_band);
    job->tensor_scale = search_tensor_scale(search_largest(job->largest, threads));
    free(job->largest);

    AUTO_FREE float *importance = calibration_importance(activity, expert, recipe->weight.columns);
    job->importance = importance;
    for (int i = 0; i < recipe->source_count; i++) {
        const StoredMatrix *source = recipe_source(recipe, i, expert);
        job->outputs = outputs_of(job->conversion, recipe, i, expert);
        for_each_band(job, source, encode_band);
        put_scalar(job, job->outputs->tensor_scale, job->tensor_scale);
        if (activity)
            put_scalar(job, job->outputs->input_scale,
                       search_tensor_scale(activity->largest_input));
        note_progress(job, source->rows * format_code_bytes(source->format, source->columns));
    }
}

static void put_cache_scales(TensorJob *job, const Recipe *recipe, const Activity *layer) {
    for (int i = 0; i < recipe->source_count; i++) {
        float largest = recipe->uses[i] == AS_KEYS ? layer->largest_key : layer->largest_value;
        float scale = largest * CACHE_HEADROOM / E4M3_MAX;
        put_scalar(job, outputs_of(job->conversion, recipe, i, 0)->cache_scale,
                   isnormal(scale) ? scale : 1);
    }
}

/* Fills the archive, which has been created. `activities` is NULL unless it is calibrated. */
static bool conversion_run(Conversion *c, const Activity *activities, int threads,
                           const volatile sig_atomic_t *cancel, Error *error) {
    const TensorSet *set = tensors_of(c);
    double total = 0;
    for (size_t i = 0; i < set->count; i++)
        total += (double)set->tensors[i].bytes;
    TensorJob job = {c, threads_new(threads), cancel, progress_start(0, total), .error = error};
    for (int r = 0, queries = 0; !job.failed && r < c->checkpoint->recipe_count; r++) {
        const Recipe *recipe = &c->checkpoint->recipes[r];
        if (!recipe_is_matrix(recipe))
            continue;
        queries = recipe->uses[0] == AS_QUERIES ? r : queries;
        if (activities)
            put_cache_scales(&job, recipe, &activities[queries]);
        bool quantizes = outputs_of(c, recipe, 0, 0)->weight != NOT_WRITTEN;
        for (int expert = 0; quantizes && !job.failed && expert < recipe_experts(recipe); expert++)
            quantize_matrices(&job, recipe, expert, activities ? &activities[r] : NULL);
    }
    for (; !job.failed && job.tensor < set->count; job.tensor++) {
        if (c->is_quantised[job.tensor])
            continue;
        uint64_t bytes = set->tensors[job.tensor].bytes;
        threads_run(job.threads, (int)CEIL_DIV(bytes, COPY_BYTES), copy_piece, &job);
        note_progress(&job, bytes);
    }
    progress_clear(&job.progress);
    threads_free(job.threads);
    return !job.failed;
}

/* A JSON list of the modules whose matrices are not quantised. */
static json_object *conversion_excluded_modules(const Conversion *c) {
    const TensorSet *set = tensors_of(c);
    json_object *modules = json_object_new_array();
    const char *last = ""; /* fused experts are two tensors of one module, and neighbours */
    for (size_t i = 0; i < set->count; i++) {
        const Tensor *tensor = &set->tensors[i];
        const char *leaf = strrchr(tensor->name, '.');
        if (!leaf || c->is_quantised[i] || tensor->rank < (strcmp(leaf, ".weight") == 0 ? 2 : 3))
            continue;
        int length = (int)(leaf - tensor->name);
        if (strlen(last) == (size_t)length && strncmp(last, tensor->name, length) == 0)
            continue;
        json_object *module = json_object_new_string_len(tensor->name, length);
        json_object_array_add(modules, module);
        last = json_object_get_string(module);
    }
    if (c->checkpoint->plan.config.tied_embeddings && !tensors_find(set, "lm_head.weight"))
        json_object_array_add(modules, json_object_new_string("lm_head"));
    return modules;
}

/* The command */

enum { DEFAULT_TOKENS = 32768 };

typedef struct {
    const char *output, *calibration, *keep;
    int tokens;
    bool is_w4a4;

    Options options;
    Staging staging;
    Layerwise model;
    Corpus corpus;
    Conversion conversion;
    Activity *activities;
} QuantizeRun;

static bool check_source(const QuantizeRun *run, Error *error) {
    const Container *container = run->model.checkpoint->container;
    const char *name = run->options.model;
    if (!container)
        return error_set(error, "%s has random weights, and no tensors to quantise", name);
    if (container->gguf)
        return error_set(error, "%s is a GGUF file; give the 16-bit safetensors checkpoint", name);
    const ModelConfig *config = &run->model.checkpoint->plan.config;
    if (run->calibration && config_pools(config))
        return error_set(error, "--calibration is for models that generate text, and %s %s", name,
                         pipeline_verb(&config->pipeline));
    return !container->is_quantised ||
           error_set(error, "%s is quantised already; give the 16-bit checkpoint", name);
}

/* All that can fail quickly, before the hours that calibration may take. */
static bool prepare(QuantizeRun *run, Error *error) {
    if (!staging_open(&run->staging, run->output, error) ||
        !layerwise_open(&run->model, &run->options, error) || !check_source(run, error))
        return false;
    const Checkpoint *checkpoint = run->model.checkpoint;
    return conversion_plan(&run->conversion, checkpoint, run->keep, run->calibration, error) &&
           (!run->calibration || corpus_read(&run->corpus, run->calibration, run->tokens,
                                             &run->options, &checkpoint->plan.config, error)) &&
           archive_create(&run->conversion.archive, run->staging.path, SAFETENSORS_FILE, error);
}

static bool write_checkpoint(QuantizeRun *run, Error *error) {
    if (run->calibration && !(run->activities = calibration_run(&run->model, &run->corpus, error)))
        return false;
    AUTO_PUT json_object *excluded = conversion_excluded_modules(&run->conversion);
    const ModelConfig *config = &run->model.checkpoint->plan.config;
    Metadata metadata = {.excluded = excluded,
                         .is_calibrated = run->calibration,
                         .is_w4a4 = run->is_w4a4,
                         .has_own_head = !config->tied_embeddings,
                         .is_qwen3_reranker =
                             config->pipeline.task == TASK_RERANK && !config->is_encoder};
    /* config.json comes last, so that what a killed run leaves does not load. */
    return conversion_run(&run->conversion, run->activities, run->options.threads,
                          run->model.cancel, error) &&
           staging_flush(&run->staging, error) &&
           metadata_write(run->model.path, run->staging.path, &metadata, error) &&
           staging_commit(&run->staging, error);
}

static void report(const QuantizeRun *run) {
    terminal_write(stdout, run->staging.target, strlen(run->staging.target));
    printf(": %.1f MB, %d matrices in NVFP4, ", (double)run->conversion.archive.bytes / 1e6,
           run->conversion.matrices);
    if (run->calibration)
        printf("W4A%d, calibrated on %zu tokens in %zu samples\n", run->is_w4a4 ? 4 : 16,
               run->corpus.ids.count, run->corpus.lengths.count);
    else
        puts("W4A16, not calibrated");
}

static Status quantize(QuantizeRun *run, Error *error) {
    signal(SIGXFSZ, SIG_IGN); /* the write fails instead, as on a full disk */
    bool ok = prepare(run, error) && write_checkpoint(run, error);
    if (ok)
        report(run);
    calibration_free(run->activities, run->model.checkpoint);
    conversion_free(&run->conversion);
    corpus_free(&run->corpus);
    layerwise_close(&run->model);
    staging_close(&run->staging);
    return ok ? STATUS_OK : layerwise_was_stopped(&run->model) ? STATUS_INTERRUPTED : STATUS_FAILED;
}

/* `flags` are options of the server too, and it is they that check the values. */
static bool read_options(Options *options, const Flag *flags, Error *error) {
    char *arguments[32];
    int count = 0;
    for (const Flag *flag = flags; flag->name; flag++) {
        if (*flag->text) {
            arguments[count++] = (char *)flag->name;
            arguments[count++] = (char *)*flag->text;
        }
    }
    return options_parse(options, count, arguments, error);
}

Status quantize_command(int count, char **arguments, Error *error) {
    QuantizeRun run = {0};
    enum { OWN_FLAGS = 4 };
    const char *given[8] = {0};
    const Flag flags[] = {
        {"--output", "DIR", "the new checkpoint's folder, which must not exist",
         .text = &run.output},
        {"--calibration", "FILE", "chats (.jsonl) or text like those that the model will serve",
         .text = &run.calibration},
        {"--tokens", "N", "most tokens to calibrate on (default: 32768)", .count = &run.tokens},
        {"--keep", "LIST", "modules to leave unquantised, as globs: 'lm_head,mtp.*'",
         .text = &run.keep},
        {"--model", "MODEL", "a folder, or a Hugging Face name", .text = &given[0]},
        {"--revision", "REVISION", "its branch, tag or commit", .text = &given[1]},
        {"--context", "N", "most tokens in one sample (default: 2048)", .text = &given[2]},
        {"--reasoning", "on|off|auto", "thinking, in the calibration's chats", .text = &given[3]},
        {"--chat-template", "FILE", "a Jinja template for those chats", .text = &given[4]},
        {"--backend", "auto|cuda|cpu", "where calibration runs (default: auto)", .text = &given[5]},
        {"--threads", "N", "by default one a core", .text = &given[6]},
        {"--activations", "f16|narrow",
         "narrow marks it as W4A4: on Blackwell, faster and less accurate", .text = &given[7]},
        {0},
    };
    Syntax syntax = {"coppice quantize --model MODEL --output DIR [options]\n\nWrites an NVFP4 "
                     "checkpoint in ModelOpt's format, from a 16-bit one.",
                     .flags = flags};
    if (!command_parse(&syntax, count, arguments, error) ||
        !read_options(&run.options, flags + OWN_FLAGS, error))
        return STATUS_USAGE;
    run.is_w4a4 = given[7] && run.options.activations == ACTIVATIONS_NARROW; /* not by variable */
    const char *fault = !run.options.model               ? "no --model given"
                        : !run.output || !*run.output    ? "no --output given"
                        : run.tokens && !run.calibration ? "--tokens needs --calibration"
                        : run.is_w4a4 && !run.calibration
                            ? "--activations narrow needs --calibration"
                            : NULL;
    if (fault)
        return usage_error(error, "%s; --help lists the options", fault);
    run.tokens = run.tokens ? run.tokens : DEFAULT_TOKENS;
    layerwise_ask_for_exact(&run.options);
    run.options.speculation = SPECULATION_MTP; /* so that the plan has the head */
    run.options.backend = run.calibration ? run.options.backend : BACKEND_CPU;
    return quantize(&run, error);
}
