/* `coppice doctor --tune`. A pass of the model shows which choices the backend asks for, and each
 * in turn gets the candidate that makes the whole pass fastest. So a candidate is timed as it would
 * serve: in a graph, fused with its neighbours, and with weights that no cache holds. */
#include <math.h>

#include "../bench/bench.h"
#include "base/clock.h"
#include "base/random.h"
#include "doctor.h"
#include "engine/budget.h"
#include "engine/sizes.h"
#include "engine/tuned.h"
#include "model/batcher.h"
#include "model/device.h"
#include "model/forward.h"
#include "model/load.h"
#include "model/synthetic.h"

enum {
    LEAST_RUNS = 3, /* a list is run, then captured, and only then merely replayed */
    MOST_RUNS = 8,
    ENOUGH_MS = 300,
    PAST_SLOT = 0, /* which no pass changes */
    SPARE_SLOT,
    SLOTS,
};

/* Of a pass's time. A smaller gain may be noise. */
static const double LEAST_GAIN = 0.002;

/* Of a pass's output, as a share of its size. With 4-bit activations or experts, another order of
 * summing can give a tenth or two, and unrelated numbers give 1.4. */
static const double MOST_DIFFERENCE = 0.5;

typedef struct {
    Options options;
    Model model;
    Workspace workspace;
    Forward forward;
    Batcher batcher;
    IdList pages;
    int past, max_rows, tree_rows;
    float *hidden, *logits;
    float *output, *expected; /* on the host: `hidden` of the last pass, and with the defaults */
    double deadline;
    const volatile sig_atomic_t *cancel;
    bool failed;
    Error *error;
} Tuner;

static bool is_running(const Tuner *t) {
    return !t->failed && !*t->cancel && clock_ms() < t->deadline;
}

/* Passes */

/* Up to `tree_rows` make a tree, with its logits, and more a chain. */
static void issue(Tuner *t, int rows) {
    Batcher *batcher = &t->batcher;
    bool decodes = rows <= t->tree_rows, is_tree = decodes && rows > 1;
    batcher_begin(batcher);
    batcher_add_sequence(batcher, t->pages.ids, t->past, is_tree ? PAST_SLOT : SPARE_SLOT, is_tree)
        ->source_slot = PAST_SLOT;
    for (int i = 0; i < rows; i++)
        batcher_add_row(batcher, (int32_t)(random_at(1, i) % t->model.plan.config.vocab),
                        is_tree && i ? (i - 1) / 2 : i - 1);
    forward_target(&t->forward, &batcher->ops, batcher_send(batcher), t->hidden);
    if (decodes)
        forward_logits(&t->forward, &batcher->ops, t->hidden, rows, t->logits);
    batcher_replay(batcher);
}

/* The least milliseconds of a few runs, or NaN. Only the choices that they ask for `was_asked`. */
static double measure(Tuner *t, int rows) {
    Backend *backend = t->model.backend;
    size_t bytes = sizeof(float) * rows * t->model.plan.config.hidden;
    for (int i = 0; i < backend->tuning.count; i++)
        backend->tuning.all[i].was_asked = false;
    backend->tuning.has_changed = true; /* since a graph asks for none */
    double least = NAN, spent = 0;
    for (int run = 0; run < LEAST_RUNS || (run < MOST_RUNS && spent < ENOUGH_MS); run++) {
        if (!is_running(t))
            return NAN;
        backend->mark(backend, 0);
        issue(t, rows);
        backend->mark(backend, 1);
        t->failed = !backend->read(backend, t->output, t->hidden, bytes, t->error);
        double ms = backend->ms_between(backend, 0, 1);
        least = fmin(least, ms);
        spent += ms;
    }
    return t->failed ? NAN : least;
}

static bool output_agrees(const Tuner *t, int rows) {
    double differences = 0, squares = 0;
    for (size_t i = 0; i < (size_t)rows * t->model.plan.config.hidden; i++) {
        differences += pow(t->output[i] - t->expected[i], 2);
        squares += pow(t->expected[i], 2);
    }
    return differences <= MOST_DIFFERENCE * MOST_DIFFERENCE * squares;
}

/* Choosing */

/* NaN if it is wrong. */
static double try_candidate(Tuner *t, int rows, const Tunable *choice, int candidate) {
    tuning_set(&t->model.backend->tuning, choice->name, choice->candidates, candidate);
    double ms = measure(t, rows);
    if (t->failed)
        error_prepend(t->error, "with candidate %d for '%s'", candidate, choice->name);
    if (isnan(ms) || output_agrees(t, rows))
        return ms;
    printf("  %s: candidate %d gives other results, so it is left out; report this as a bug\n",
           choice->name, candidate);
    return NAN;
}

/* `usual_ms` is the time of the pass with the default. */
static void choose(Tuner *t, int rows, Tunable choice, double usual_ms) {
    int best = choice.usual;
    double best_ms = usual_ms;
    for (int candidate = 0; candidate < choice.candidates && is_running(t); candidate++) {
        double ms = candidate == choice.usual ? NAN : try_candidate(t, rows, &choice, candidate);
        if (ms < best_ms)
            best = candidate, best_ms = ms;
    }
    if (best != choice.usual && is_running(t)) /* again, as the clocks may have risen meanwhile */
        usual_ms = fmin(usual_ms, try_candidate(t, rows, &choice, choice.usual));
    if (best_ms > (1 - LEAST_GAIN) * usual_ms)
        best = choice.usual, best_ms = usual_ms;
    bool is_whole = is_running(t);
    tuning_set(&t->model.backend->tuning, choice.name, choice.candidates,
               is_whole ? best : UNTUNED);
    if (is_whole && best == choice.usual)
        printf("  %s: the default, %d\n", choice.name, best);
    else if (is_whole)
        printf("  %s: %d for %d, saving %.3f ms\n", choice.name, best, choice.usual,
               usual_ms - best_ms);
    fflush(stdout);
}

static const Tunable *next_choice(const Tuning *tuning) {
    for (const Tunable *each = tuning->all; each && each < tuning->all + tuning->count; each++)
        if (each->was_asked && each->chosen == UNTUNED && each->candidates > 1)
            return each;
    return NULL;
}

/* False if it was cut short. */
static bool tune_pass(Tuner *t, int rows) {
    printf("%s of %d rows\n", rows <= t->tree_rows ? "verification" : "prefill", rows);
    fflush(stdout);
    double first_ms = measure(t, rows), ms = first_ms;
    memcpy(t->expected, t->output, sizeof(float) * rows * t->model.plan.config.hidden);
    for (const Tunable *choice;
         is_running(t) && (choice = next_choice(&t->model.backend->tuning));) {
        choose(t, rows, *choice, ms);
        ms = measure(t, rows);
    }
    if (is_running(t))
        printf("  the pass took %.3f ms, and now takes %.3f\n", first_ms, ms);
    return is_running(t);
}

/* Those that take most of an agent's turn come first, in case the time runs out. */
static void tune_passes(Tuner *t) {
    static const int order[] = {512, 16, 256, 32, 1024, 128, 64, 8, 1, 4, 2, 2048, 4096, 8192};
    const Backend *backend = t->model.backend;
    bool is_whole = true;
    for (size_t i = 0; is_whole && i < COUNT_OF(order); i++) {
        int rows = MIN(order[i], t->max_rows);
        if (tuning_rows(rows) != order[i])
            continue;
        is_whole = tune_pass(t, rows);
        Error error; /* what was found before a fault still holds */
        if (!tuned_write(backend, t->failed ? &error : t->error))
            t->failed = true, is_whole = false;
    }
    if (!is_whole && !t->failed && !*t->cancel)
        puts("The time is up, so the other choices stay as they were; --minutes gives more.");
    if (!t->failed)
        printf("Saved in %s, which a server reads when it starts.\n", tuned_path(backend).text);
}

/* Opening */

/* In the format that a server would choose. */
static bool load(Tuner *t, const char *synthetic, int prompt_tokens) {
    Model *model = &t->model;
    Options *options = &t->options;
    Checkpoint *checkpoint = bench_open_checkpoint(synthetic, model->backend, options, t->error);
    size_t free_bytes = model->backend->free_bytes(model->backend);
    Budget budget;
    bool ok = checkpoint && budget_settle(model, checkpoint, options, free_bytes, t->error) &&
              (budget_plan(model, options, free_bytes, &budget, t->error) ||
               error_wrap(t->error, "tuning loads the model, so stop any server first"));
    if (ok) {
        t->tree_rows = MIN(decode_pass_rows(options, &model->plan, model->backend), MAX_TREE_NODES);
        t->max_rows = MAX(prefill_chunk_rows(options, &model->plan, model->backend), PAGE_TOKENS);
        t->past = MIN(prompt_tokens, MAX(budget.context - t->max_rows, 0));
        while ((int)t->pages.count < lease_pages(t->past + t->max_rows))
            ids_push(&t->pages, (int32_t)t->pages.count);
        printf("%s%s, %s weights, after %d tokens, on %s\n", synthetic ? "synthetic " : "",
               synthetic ?: options->model, format_name(checkpoint->format), t->past,
               model->backend->description);
        fflush(stdout);
    }
    ok = ok && model_create_pools(model, (int)t->pages.count, SLOTS, t->error) &&
         checkpoint_load(checkpoint, model->backend, model->pools[POOL_WEIGHTS].base,
                         options->threads, t->error);
    checkpoint_close(checkpoint);
    return ok;
}

/* The context is one computed page, over and over. */
static bool prepare(Tuner *t) {
    const Model *model = &t->model;
    size_t row_bytes = model->plan.config.hidden * sizeof(float);
    int rows = t->max_rows;
    t->workspace.backend = model->backend;
    forward_init(&t->forward, model, &t->workspace, rows, t->tree_rows);
    forward_check_attention(&t->forward);
    batcher_init(&t->batcher, &t->workspace, rows, 1);
    t->hidden = workspace_add(&t->workspace, rows, row_bytes);
    t->logits =
        workspace_add(&t->workspace, t->tree_rows, model->plan.config.vocab * sizeof(float));
    t->output = xcalloc(rows, row_bytes);
    t->expected = xcalloc(rows, row_bytes);
    if (!workspace_check(&t->workspace, t->error))
        return false;
    batcher_begin(&t->batcher);
    batcher_add_sequence(&t->batcher, t->pages.ids, 0, PAST_SLOT, false)->source_slot = NO_SLOT;
    for (int i = 0; i < PAGE_TOKENS; i++)
        batcher_add_row(&t->batcher, i % model->plan.config.vocab, i - 1);
    forward_target(&t->forward, &t->batcher.ops, batcher_send(&t->batcher), t->hidden);
    batcher_run(&t->batcher);
    for (int page = 1; page < (int)t->pages.count; page++)
        model_copy_page(model, page, 0);
    return model->backend->finish(model->backend, t->error);
}

Status doctor_tune(const DoctorFlags *flags, Error *error) {
    log_configure("doctor", flags->options.log_level);
    AUTO_FREE Tuner *t = xmemdup(&(Tuner){flags->options, .error = error}, sizeof *t);
    const char *synthetic = flags->synthetic ?: t->options.model ? NULL : SYNTHETIC_27B;
    if (synthetic && t->options.quant == QUANT_AUTO)
        t->options.quant = QUANT_NVFP4; /* as in the benchmarks */
    Backend *backend = t->model.backend = device_open(t->options.backend, &t->options, error);
    bool ok = backend &&
              (!backend->is_host || error_set(error, "only a GPU has anything to tune")) &&
              tuned_write(backend, error) && /* or minutes would be lost */
              load(t, synthetic, flags->prompt_tokens ?: BENCH_PROMPT_TOKENS) && prepare(t);
    if (ok) {
        t->cancel = terminal_catch_interrupt();
        t->deadline = clock_ms() + 60e3 * flags->minutes;
        tune_passes(t);
    }
    free(t->output);
    free(t->expected);
    ids_free(&t->pages);
    batcher_free(&t->batcher);
    workspace_free(&t->workspace);
    model_close(&t->model);
    if (ok && *t->cancel)
        return error_format(error, "interrupted"), STATUS_INTERRUPTED;
    return ok && !t->failed ? STATUS_OK : STATUS_FAILED;
}
