#include "bench.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../cli/results.h"
#include "../hub/download.h"
#include "base/clock.h"
#include "base/memory.h"
#include "base/version.h"
#include "checkpoint/hub_cache.h"
#include "engine/budget.h"
#include "engine/tuned.h"
#include "model/device.h"
#include "model/recipe.h"
#include "model/synthetic.h"

enum {
    NAME_WIDTH = 13,
    MAX_SAMPLES = 1024,
    LIMIT_FIGURES = 8, /* enough for the two seconds that a Jetson's clocks take to rise */
};

/* Options */

static bool wants_a_fitting_shape(const Bench *bench) {
    return bench->synthetic && strcasecmp(bench->synthetic, BENCH_FITTING) == 0;
}

static bool check_choices(const Bench *bench, Error *error) {
    /* --synthetic overrules COPPICE_MODEL. */
    if (bench->synthetic && options_had_flag(&bench->options, "model"))
        return error_set(error, "give --model or --synthetic, not both");
    if (bench->prompt_tokens > MAX_CONTEXT)
        return error_set(error, "--prompt-tokens may be at most %d", MAX_CONTEXT);
    if (bench->new_tokens >= bench->prompt_tokens)
        return error_set(error, "--new-tokens (%d) must be less than --prompt-tokens (%d)",
                         bench->new_tokens, bench->prompt_tokens);
    return !bench->synthetic || wants_a_fitting_shape(bench) ||
           synthetic_config(bench->synthetic, &(ModelConfig){0}, error);
}

bool bench_parse(Bench *bench, Syntax syntax, int count, char **arguments, Error *error) {
    *bench = (Bench){.prompt_tokens = BENCH_PROMPT_TOKENS,
                     .new_tokens = BENCH_NEW_TOKENS,
                     .working_set_mb = BENCH_WORKING_SET_MB,
                     .seconds = BENCH_SECONDS,
                     .error = error};
    syntax.options = &bench->options;
    syntax.epilogue =
        "\nThe options of `coppice serve` apply too, such as --model, --backend and --quant.";
    return command_parse(&syntax, count, arguments, error) && check_choices(bench, error);
}

/* Timing work on the device, with warm clocks */

double median(double *values, int count) {
    qsort(values, count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

/* Times `count` rounds, back to back. After a lead-in, the first mark doesn't wait for the host. */
static bool sample(Bench *bench, TimedWork *work, void *context, bool lead_in, int count,
                   double *times) {
    Backend *backend = bench->model.backend;
    if (lead_in)
        work(context);
    backend->mark(backend, 0);
    for (int i = 0; i < count; i++) {
        work(context);
        backend->mark(backend, i + 1);
    }
    if (!bench_check(bench, backend->finish(backend, bench->error)))
        return false;
    for (int i = 0; i < count; i++)
        times[i] = backend->ms_between(backend, i, i + 1);
    return bench_is_running(bench);
}

double bench_measure(Bench *bench, TimedWork *work, void *context) {
    double times[MAX_SAMPLES], budget = bench->seconds * 1000;
    /* The first round allocates scratch and loads code, and counts only if it is the only one. */
    if (!bench_is_running(bench) || !sample(bench, work, context, false, 1, times))
        return NAN;
    int count = 0, at_once = (int)fmin(1 + budget / times[0], MARK_COUNT - 1);
    for (double start = clock_ms();
         budget > 0 && (!count || clock_ms() - start < budget) && count + at_once <= MAX_SAMPLES;
         count += at_once)
        if (!sample(bench, work, context, !bench->model.backend->is_host, at_once, times + count))
            return NAN;
    return median(times, MAX(count, 1));
}

bool bench_has_room(Bench *bench, const Harness *harness) {
    if (harness->missing_bytes && !bench->failed)
        bench_check(bench, error_set(bench->error,
                                     "the device has no room for %zu MB more; lower --working-set",
                                     CEIL_DIV(harness->missing_bytes, 1000000)));
    return bench_is_running(bench);
}

static double best_rate(Bench *bench, char *to, const char *from, size_t bytes) {
    MemoryTransfer transfer = {bench->model.backend, bench->threads, to, from, bytes};
    double least_ms = NAN;
    for (int i = 0; i < LIMIT_FIGURES; i++)
        least_ms = fmin(least_ms, bench_measure(bench, transfer_memory, &transfer));
    return (to ? 2e3 : 1e3) * (double)bytes / least_ms;
}

/* Mapped weights may lie in huge pages, which are read faster. */
static char *allocate_huge(Harness *harness, size_t bytes) {
    char *memory = harness_allocate(harness, bytes);
    if (!memory)
        return NULL;
    madvise(memory - (uintptr_t)memory % getpagesize(), bytes, MADV_HUGEPAGE);
    return memset(memory, 1, bytes);
}

/* It also brings the clocks up. */
static void measure_limits(Bench *bench) {
    Harness harness = {bench->model.backend, .timer = &(CaseTimer){0}};
    size_t bytes = ROUND_UP(bench->working_set_mb * (size_t)1000000, 256);
    const char *from = harness.backend->is_host
                           ? allocate_huge(&harness, bytes)
                           : harness_allocate_state(&harness, bytes, FORMAT_F32);
    char *to = harness_allocate(&harness, bytes);
    if (bench_has_room(bench, &harness)) {
        bench->read_rate = best_rate(bench, NULL, from, bytes);
        bench->copy_rate = best_rate(bench, to, from, bytes);
    }
    harness_close(&harness);
}

/* Opening and closing */

Checkpoint *bench_open_checkpoint(const char *synthetic, const Backend *backend,
                                  const Options *options, Error *error) {
    ModelConfig config;
    if (synthetic)
        return synthetic_config(synthetic, &config, error)
                   ? checkpoint_random(&config, backend, options)
                   : NULL;
    AUTO_FREE char *folder = download_if_missing(options->model, options->revision, error)
                                 ? checkpoint_locate(options->model, options->revision, error)
                                 : NULL;
    Checkpoint *checkpoint = folder ? checkpoint_open(folder, backend, options, error) : NULL;
    if (checkpoint && config_check_generates(&checkpoint->plan.config, error))
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

/* The largest whose server fits beside this process, or else the smallest. */
static const char *choose_shape(Bench *bench) {
    enum { REPLY_TOKENS = 1024, OWN_BYTES = 1 << 30 };
    static const char *const names[] = {SYNTHETIC_27B, "qwen3.5-9b", "qwen3.5-2b", "qwen3.5-0.8b"};
    Model *model = &bench->model;
    Options options = bench->options;
    options.context = options.context ?: MIN(bench->prompt_tokens + REPLY_TOKENS, MAX_CONTEXT);
    size_t free_bytes = model->backend->free_bytes(model->backend), i = 0;
    for (Error why; i + 1 < COUNT_OF(names); i++) {
        Checkpoint *checkpoint = bench_open_checkpoint(names[i], model->backend, &options, &why);
        model->plan = checkpoint->plan;
        checkpoint_close(checkpoint);
        if (budget_plan(model, &options, MAX(free_bytes, OWN_BYTES) - OWN_BYTES, &(Budget){0},
                        &why))
            break;
        printf("%s does not fit in the %.1f GB that are free\n", names[i],
               (double)free_bytes / 1e9);
    }
    return names[i];
}

static void describe(const Bench *bench, Format format) {
    const Backend *backend = bench->model.backend;
    const char *name = bench->synthetic ? bench->synthetic : bench->options.model;
    const char *kv = bench->model.plan.kv_type == KV_FP8 ? "fp8" : "f16";
    json_object *results = bench->results;
    json_put_text(results, "version", coppice_version);
    json_put_text(results, "model", name);
    json_put_text(results, "weights", format_name(format));
    json_put_text(results, "kv", kv);
    json_put_text(results, "backend", backend->name);
    json_put_text(results, "device", backend->description);
    json_put_number(results, "copy_gb_per_s", bench->copy_rate / 1e9);
    json_put_number(results, "read_gb_per_s", bench->read_rate / 1e9);
    printf("%s%s, %s weights, %s KV, on %s: %s\n", bench->synthetic ? "synthetic " : "", name,
           format_name(format), kv, backend->name, backend->description);
    printf("copy bandwidth %.1f GB/s, counting bytes read and bytes written; reading alone %.1f\n",
           bench->copy_rate / 1e9, bench->read_rate / 1e9);
    fflush(stdout);
}

/* A benchmark's format must not depend on the memory that is free. The targets are for NVFP4. */
static void fix_quant(Bench *bench, Quant quant) {
    if (bench->options.quant == QUANT_AUTO)
        bench->options.quant = quant;
}

static bool open_device(Bench *bench) {
    if (bench->synthetic)
        fix_quant(bench, QUANT_NVFP4);
    if (!results_check_path(bench->json_path, bench->error))
        return false;
    bench->model.backend = device_open(bench->options.backend, &bench->options, bench->error);
    if (!bench->model.backend)
        return false;
    tuned_apply(bench->model.backend);
    if (wants_a_fitting_shape(bench))
        bench->synthetic = choose_shape(bench);
    Checkpoint *checkpoint = bench_open_checkpoint(bench->synthetic, bench->model.backend,
                                                   &bench->options, bench->error);
    if (!checkpoint)
        return false;
    if (!checkpoint_is_quantised(checkpoint))
        fix_quant(bench, QUANT_Q8);
    bench->model.plan = checkpoint->plan;
    Format format = checkpoint->format;
    checkpoint_close(checkpoint);
    bench->cancel = terminal_catch_interrupt();
    measure_limits(bench);
    if (bench_is_running(bench))
        describe(bench, format);
    return true;
}

bool bench_open(Bench *bench) {
    log_configure("bench", bench->options.log_level);
    static const sig_atomic_t never; /* Ctrl-C is caught only after the download */
    bench->cancel = &never;
    bench->results = json_object_new_object();
    bench->threads = threads_new(bench->options.threads);
    return bench_check(bench, open_device(bench)) && bench_is_running(bench);
}

Status bench_close(Bench *bench) {
    if (bench_is_running(bench))
        bench_check(bench, results_write(bench->json_path, bench->results, bench->error));
    json_object_put(bench->results);
    threads_free(bench->threads);
    model_close(&bench->model);
    if (*bench->cancel)
        error_format(bench->error, "interrupted");
    return *bench->cancel ? STATUS_INTERRUPTED : bench->failed ? STATUS_FAILED : STATUS_OK;
}

/* Results */

json_object *bench_add_row(Bench *bench, const char *table, const char *name) {
    json_object *row = json_object_new_object();
    json_object_array_add(
        json_member(bench->results, table) ?: json_put_array(bench->results, table), row);
    json_put_text(row, "name", name);
    return row;
}

void bench_put_traffic(const Bench *bench, json_object *row, double bytes, double ms) {
    double rate = bytes / ms * 1e3;
    json_put_number(row, "ms", ms);
    json_put_number(row, "bytes", bytes);
    json_put_number(row, "gb_per_s", rate / 1e9);
    json_put_number(row, "share_of_copy", rate / bench->copy_rate);
}

void bench_print_heading(const char *title, const Column *columns) {
    printf("%-*s", NAME_WIDTH, title);
    for (const Column *column = columns; column->key; column++)
        printf(" %*s", column->width, column->heading);
}

void bench_print_row(const json_object *row, const Column *columns) {
    printf("%-*s", NAME_WIDTH, json_text(row, "name", ""));
    for (const Column *column = columns; column->key; column++)
        printf(" %*s", column->width,
               cell_of(figure(row, column->key) * column->scale, column->decimals).text);
}

/* Energy */

static Energy read_energy(const Stretch *stretch) {
    if (stretch->meter || !stretch->client->is_coppice)
        return meter_read(stretch->meter);
    json_object *status = client_get_status(stretch->client, NULL, &(Error){0});
    const json_object *figures = json_member(status, "energy");
    Energy energy = {.joules = json_number(figures, "joules", NAN),
                     .seconds = json_number(figures, "seconds", NAN)};
    snprintf(energy.source, sizeof energy.source, "%s", json_text(figures, "source", ""));
    json_object_put(status);
    return energy;
}

/* The readings lie outside the timed stretch, so a slow answer can't spoil their cover of it. */
Stretch stretch_begin(Client *client, Meter *meter) {
    Stretch stretch = {.client = client, .meter = meter};
    stretch.before = read_energy(&stretch);
    stretch.began_ms = clock_ms();
    return stretch;
}

void stretch_end(Stretch *stretch) {
    double seconds = (clock_ms() - stretch->began_ms) / 1e3;
    stretch->after = read_energy(stretch);
    stretch->watts = energy_mean_watts(&stretch->before, &stretch->after, seconds);
    stretch->joules = stretch->watts * seconds;
}

json_object *stretch_put_energy(json_object *results, const Stretch *stretch, double tokens) {
    if (isnan(stretch->watts))
        return NULL;
    json_object *energy = json_put_object(results, "energy");
    json_put_text(energy, "source", stretch->after.source);
    json_put_number(energy, "watts", stretch->watts);
    json_put_number(energy, "joules", stretch->joules);
    json_put_number(energy, "tokens_per_joule", tokens / stretch->joules);
    return energy;
}
