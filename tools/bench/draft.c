/* `coppice bench draft`: what each way of drafting gets from a pass, on a trace's recorded replies.
 * The real drafter makes each tree, and the reply on record says which of its nodes are accepted.
 * It plans as it would on a Thor, for Qwen3.6-27B or another shape. */
#include <string.h>

#include "../cli/command.h"
#include "../cli/terminal.h"
#include "backend/sampling.h"
#include "base/memory.h"
#include "engine/drafter.h"
#include "engine/sizes.h"
#include "model/recipe.h"
#include "model/synthetic.h"
#include "model/traffic.h"
#include "recorded.h"

/* The projection's assumptions, which are the kernels' design targets. */
#define THOR_GB_PER_SECOND 240.0
#define THOR_EFFICIENCY 0.88
#define THOR_COST_OF_16_MORE_ROWS 0.15

typedef struct {
    const char *name;
    Speculation speculation;
    TreeShape tree;
    bool without_head;
} DraftMode;

/* The first is the tree of NVIDIA's MLPerf submission, which the others are compared with. */
static const DraftMode modes[] = {
    {"fixed", SPECULATION_MTP, {8, 2, 16}, false},
    {"mtp", SPECULATION_MTP, {0}, false},
    {"auto", SPECULATION_AUTO, {0}, false},
    {"context", SPECULATION_AUTO, {.nodes = 16}, true},
};

enum { MODE_COUNT = COUNT_OF(modes) };

typedef struct {
    int turns;
    double tokens; /* generated, with each turn's first */
    double rounds, nodes, steps, waits;
    double weight_bytes; /* at the shape's sizes */
    double thor_ms;      /* a projection */
} DraftTotals;

enum { TYPICAL_ENTRIES = 13500, NOISE_STARTS = 1 << 16 };

/* One mode, with or without noise. */
typedef struct {
    const DraftMode *mode;
    double deviation; /* of the noise on each of the head's logits; only a host can add it */
    ForcedTarget *target;
    Model model;
    Workspace workspace;
    Forward forward;
    Batcher batcher;
    Drafter *drafter;
    bool has_head;
    float *noise; /* or NULL */
    Random random;
    Checkpoint *large; /* of the shape, for counting bytes */
    DraftTotals totals;
} Simulation;

/* What the shape would read on a Thor */

typedef enum {
    READ_FIRST_TOKEN,
    READ_PASS,
    READ_CATCH_UP,
    READ_STEP,
    READ_DRAFT_VOCAB_STEP
} ReadKind;

static Traffic traffic_of(const ModelPlan *plan, ReadKind read, int entries) {
    uint64_t head = traffic_of_weight(plan->head);
    Traffic step = traffic_of_mtp(plan, entries);
    switch (read) {
    case READ_FIRST_TOKEN:
        return (Traffic){.weights = head};
    case READ_PASS:
        return traffic_of_pass(plan, entries);
    case READ_CATCH_UP:
        return (Traffic){
            .weights = traffic_of_weight(plan->networks[NETWORK_DRAFTER].fc) +
                       traffic_of_weight(plan_whole(plan->layers[plan->config.layers].qkv_proj))};
    default:
        step.weights += read == READ_STEP ? head : DRAFT_VOCAB_ROWS * traffic_of_head_row(plan);
        return step;
    }
}

static double thor_ms(Traffic traffic) {
    return (double)traffic_moved(traffic) / (THOR_GB_PER_SECOND * THOR_EFFICIENCY * 1e6);
}

static CostModel thor_costs(const ModelPlan *plan, ReadKind read, int entries) {
    Traffic traffic = traffic_of(plan, read, entries);
    bool is_routed = read == READ_PASS && plan->sparse_layers;
    double ms = thor_ms(traffic),
           bytes_ms = is_routed ? thor_ms((Traffic){.weights = traffic.weights}) : 0;
    return costs_given(ms - bytes_ms, ms * THOR_COST_OF_16_MORE_ROWS / 16, bytes_ms);
}

static void count(Simulation *s, ReadKind read, int times, int rows, int entries) {
    const ModelPlan *plan = &s->large->plan;
    CostModel costs = thor_costs(plan, read, entries);
    double weights = (double)traffic_of(plan, read, entries).weights;
    double bytes = weights + traffic_of_more_rows(plan, rows);
    s->totals.weight_bytes += times * bytes;
    s->totals.thor_ms +=
        times * costs_ms(&costs, (Load){1, rows, entries, .bytes = bytes / weights});
}

static void count_round(Simulation *s, DraftStats stats, int nodes, int entries) {
    count(s, READ_PASS, 1, nodes, entries);
    count(s, READ_CATCH_UP, s->has_head && stats.steps == 0, 1, entries);
    count(s, READ_STEP, stats.whole_steps, 1, entries);
    count(s, READ_DRAFT_VOCAB_STEP, stats.draft_vocab_steps, 1, entries);
    s->totals.rounds++;
    s->totals.nodes += nodes;
    s->totals.steps += stats.steps;
    s->totals.waits += 1 + stats.waits;
}

/* Noise. While a simulation with noise plays, it goes through each list that the backend is given,
 * and changes the logits before a top-k. */

static Simulation *playing;
static void (*plain_run)(Backend *self, const OpList *list, int first, int end);

static void run_with_noise(Backend *self, const OpList *list, int first, int end) {
    for (int at = first; at < end; at++) {
        const TopKOp *op = &list->ops[at].top_k;
        for (size_t row = 0; list->ops[at].kind == OP_TOP_K && row < (size_t)op->rows; row++) {
            float *logits = (float *)op->logits + row * op->stride;
            const float *noise = playing->noise + random_below(&playing->random, NOISE_STARTS);
            for (int i = 0; i < op->limit; i++)
                logits[i] += noise[i];
        }
        plain_run(self, list, at, at + 1);
    }
}

static float *gaussians(int count, double deviation, Random *random) {
    float *values = xmalloc(count * sizeof *values);
    for (int i = 0; i < count; i++) {
        double radius = sqrt(-2 * log1p(-random_to_unit(random_next(random))));
        values[i] =
            (float)(deviation * radius * cos(2 * M_PI * random_to_unit(random_next(random))));
    }
    return values;
}

/* Simulating a turn */

static void simulation_free(Simulation *s) {
    drafter_free(s->drafter);
    batcher_free(&s->batcher);
    workspace_free(&s->workspace);
    checkpoint_close(s->large);
    free(s->noise);
}

/* Free it either way. */
static bool simulation_init(Simulation *s, ForcedTarget *target, const DraftMode *mode,
                            double noise, const ModelConfig *shape, Error *error) {
    *s = (Simulation){mode, noise, .target = target};
    Model *model = &s->model;
    *model = target->model;
    if (mode->without_head) /* only the drafter sees this plan */
        model->plan.networks[NETWORK_DRAFTER] = (Network){0};
    s->has_head = plan_has_mtp(&model->plan);
    if (noise > 0)
        s->noise = gaussians(model->plan.config.vocab + NOISE_STARTS, noise, &s->random);

    s->large = checkpoint_random(shape, NULL, &(Options){.quant = QUANT_NVFP4});
    Options options = {.speculation = mode->speculation, .draft_tree = mode->tree, .max_batch = 1};
    DraftPolicy policy = draft_policy(&options, model);
    CostModel pass = thor_costs(&s->large->plan, READ_PASS, TYPICAL_ENTRIES);
    CostModel step = thor_costs(
        &s->large->plan, policy.draft_vocabs ? READ_DRAFT_VOCAB_STEP : READ_STEP, TYPICAL_ENTRIES);
    policy.pass_costs = &pass;
    policy.step_costs = &step;
    policy.few_shapes = true;
    policy.mixture = mixture_of(&s->large->plan);

    int rows = head_rows(1, policy.pass_rows);
    s->workspace.backend = model->backend;
    forward_init(&s->forward, model, &s->workspace, rows, 0);
    batcher_init(&s->batcher, &s->workspace, rows, 1);
    float *logits = workspace_add(&s->workspace, rows, model->plan.config.vocab * sizeof(float));
    s->drafter = drafter_new(
        &(DraftContext){&s->workspace, &s->forward, &s->batcher, target->hidden, logits, 1},
        &policy);
    return workspace_check(&s->workspace, error);
}

/* `ids` ends with the root, which is the reply's token `at`. */
static bool play_round(Simulation *s, Drafting *drafting, IdList *ids, const IdList *reply, int at,
                       Error *error) {
    Backend *backend = s->model.backend;
    Draftings all = {&drafting, 1};
    if (!drafter_draft(s->drafter, all, error))
        return false;
    int past = drafting_past(drafting), nodes = drafting->nodes;
    batcher_begin(&s->batcher);
    const Sequence *sequence =
        batcher_add_sequence(&s->batcher, drafting->pages, past, NO_SLOT, true);
    batcher_add_blank_tree(&s->batcher, ids->ids[past], nodes);
    const Batch *batch = batcher_send(&s->batcher);
    if (nodes > 1)
        drafter_cut(s->drafter, &s->batcher.ops, batch);
    batcher_run(&s->batcher);
    Row rows[MAX_TREE_NODES];
    if (!backend->read(backend, rows, batch->rows, nodes * sizeof *rows, error))
        return false;

    Sampler until_the_end = {.tokens_left = (int)reply->count - 1 - at};
    Path path;
    Chosen chosen;
    walk_begin(&path, &chosen);
    for (int row = 0; row != NO_NODE;) {
        int next = at + 1 + chosen.count;
        drafting->before[chosen.count] = next; /* after the prompt's row, the token before it */
        row = walk_on(rows, sequence, &until_the_end, row, reply->ids[next], &path, &chosen);
    }
    ids_add(ids, chosen.tokens, chosen.count);
    drafting->behind = chosen.count;
    count_round(s, drafter_learn(s->drafter, all, 0), nodes, past);
    return true;
}

/* For the turn that the target has just read. */
static bool simulation_play(Simulation *s, const RecordedTurn *turn, int vocab_limit,
                            Error *error) {
    const IdList *reply = &turn->reply;
    IdList ids = {0};
    ids_add(&ids, turn->prompt.ids, turn->prompt.count);
    ids_push(&ids, reply->ids[0]);
    /* The drafter is not told how long the reply is. */
    Drafting drafting = {.ids = &ids,
                         .pages = s->target->lease.pages,
                         .vocab_limit = vocab_limit,
                         .tokens_left = MAX_CONTEXT,
                         .stops = {1, {reply->ids[reply->count - 1]}},
                         .behind = 1};
    Backend *backend = s->model.backend;
    playing = s;
    plain_run = backend->run;
    backend->run = s->noise ? run_with_noise : plain_run;
    drafter_join(s->drafter, &drafting, turn->phrases.ids, turn->phrases.count);
    bool ok = true;
    while (ok && ids.count < turn->prompt.count + reply->count)
        ok =
            play_round(s, &drafting, &ids, reply, (int)(ids.count - turn->prompt.count) - 1, error);
    drafter_leave(s->drafter, &drafting);
    backend->run = plain_run;
    ids_free(&ids);

    count(s, READ_FIRST_TOKEN, 1, 1, 0);
    s->totals.turns++;
    s->totals.tokens += (double)reply->count;
    return ok;
}

/* The command */

typedef struct {
    Selection selection;
    const char *model, *mode_names, *shape_name;
    int every;
    double noise;

    bool wanted[MODE_COUNT];
    ModelConfig shape;
    Options options;
    Recording recording;
    ForcedTarget target;
    bool needs_target, was_interrupted;
    Simulation simulations[2 * MODE_COUNT]; /* those without noise come first */
    int count;
} DraftBench;

static bool choose_modes(DraftBench *bench, Error *error) {
    for (const char *name = bench->mode_names; name;) {
        size_t length = strcspn(name, ","), m = 0;
        while (m < MODE_COUNT &&
               (strlen(modes[m].name) != length || memcmp(modes[m].name, name, length) != 0))
            m++;
        if (m == MODE_COUNT)
            return error_set(error, "--modes: '%.*s' is not fixed, mtp, auto or context",
                             (int)length, name);
        bench->wanted[m] = true;
        name = name[length] ? name + length + 1 : NULL;
    }
    return true;
}

static bool record(DraftBench *bench, Error *error) {
    return selection_load(&bench->selection, error) &&
           recording_make(&bench->recording, &bench->options, &bench->selection, error) &&
           (bench->recording.count > 0 || error_set(error, "no turn has a reply on record"));
}

static bool prepare(DraftBench *bench, Error *error) {
    const Model *model = &bench->target.model;
    if (bench->noise > 0 && !model->backend->is_host)
        return error_set(error, "--noise needs the CPU backend: set COPPICE_BACKEND=cpu");
    for (int i = 0; i < 2 * MODE_COUNT; i++) {
        const DraftMode *mode = &modes[i % MODE_COUNT];
        bool is_noisy = i >= MODE_COUNT, wanted = bench->wanted[i % MODE_COUNT];
        bool has_head = plan_has_mtp(&model->plan) && !mode->without_head;
        bool lacks_head = !has_head && mode->speculation == SPECULATION_MTP;
        if (lacks_head && wanted)
            return error_set(error, "the mode '%s' needs a model with an MTP head", mode->name);
        if (lacks_head || (bench->mode_names && !wanted) ||
            (is_noisy && !(has_head && bench->noise > 0)))
            continue;
        bench->needs_target |= has_head;
        if (!simulation_init(&bench->simulations[bench->count++], &bench->target, mode,
                             is_noisy * bench->noise, &bench->shape, error))
            return false;
    }
    return true;
}

static bool play_turn(DraftBench *bench, int index, Error *error) {
    const Recording *recording = &bench->recording;
    const RecordedTurn *turn = &recording->turns[index];
    const RecordedTurn *next = bench->every < recording->count - index ? turn + bench->every : NULL;
    bool ok = !bench->needs_target || forced_target_read(&bench->target, turn, next, error);
    int limit = MIN(recording->vocabulary, bench->target.model.plan.config.vocab);
    for (int i = 0; ok && i < bench->count; i++)
        ok = simulation_play(&bench->simulations[i], turn, limit, error);
    return ok;
}

static bool play(DraftBench *bench, Error *error) {
    volatile sig_atomic_t *interrupted = terminal_catch_interrupt();
    int turns = (bench->recording.count - 1) / bench->every + 1;
    Progress progress = progress_start(0, turns);
    bool ok = true;
    for (int done = 0; ok && done < turns; done++) {
        progress_show(&progress, done, "%d of %d turns", done, turns);
        bench->was_interrupted = *interrupted;
        ok = bench->was_interrupted
                 ? error_set(error, "interrupted after %d of %d turns", done, turns)
                 : play_turn(bench, done * bench->every, error);
    }
    progress_clear(&progress);
    return ok;
}

static void print_report(const DraftBench *bench) {
    const Simulation *first = bench->simulations;
    terminal_write(stdout, bench->options.model, strlen(bench->options.model));
    printf(": %d turns, %.0f recorded tokens\n\n", first->totals.turns, first->totals.tokens);
    puts("mode     noise tokens/round  nodes  steps  waits GB/token  vs fixed Thor ms/turn");
    const DraftTotals *fixed = NULL; /* with the same noise */
    for (const Simulation *s = first; s < first + bench->count; s++) {
        const DraftTotals *t = &s->totals;
        double rounds = MAX(t->rounds, 1);
        printf("%-8s %5.1f %12.2f %6.1f %6.1f %6.1f %8.3f ", s->mode->name, s->deviation,
               (t->tokens - t->turns) / rounds, t->nodes / rounds, t->steps / rounds,
               t->waits / rounds, t->weight_bytes / t->tokens / 1e9);
        fixed = s->mode == &modes[0] ? t : fixed;
        if (fixed)
            printf("%8.2fx", fixed->weight_bytes / t->weight_bytes);
        else
            printf("%9s", "-");
        printf(" %12.0f\n", t->thor_ms / t->turns);
    }
    printf(
        "\nGB/token counts the weights that %s would read in NVFP4, at this model's "
        "acceptance.\nThor ms/turn is a PROJECTION of decode time, not a measurement: weights, KV "
        "and state at\n%.0f%% of %.0f GB/s, and %.0f%% more for each 16 rows of a pass after the "
        "first 16.\n",
        bench->shape_name, 100 * THOR_EFFICIENCY, THOR_GB_PER_SECOND,
        100 * THOR_COST_OF_16_MORE_ROWS);
    if (bench->shape.experts)
        puts("Rows are taken to choose their experts independently, which is the worst case.");
}

static bool run(DraftBench *bench, Error *error) {
    bool ok = record(bench, error) &&
              forced_target_open(&bench->target, &bench->options, &bench->recording, error) &&
              prepare(bench, error) && play(bench, error);
    if (ok)
        print_report(bench);
    for (int i = 0; i < bench->count; i++)
        simulation_free(&bench->simulations[i]);
    forced_target_close(&bench->target);
    recording_free(&bench->recording);
    selection_free(&bench->selection);
    return ok;
}

Status draft_command(int count, char **arguments, Error *error) {
    DraftBench bench = {.shape_name = SYNTHETIC_27B, .every = 1};
    const Flag flags[] = {
        {"--model", "MODEL", "a folder, or a Hugging Face name in the cache", .text = &bench.model},
        SELECTION_FLAGS(bench.selection),
        {"--every", "N", "of those, take every Nth", .count = &bench.every},
        {"--modes", "LIST", "of fixed, mtp, auto and context (default: all that the model has)",
         .text = &bench.mode_names},
        {"--shape", "NAME", "plan and project for " SYNTHETIC_27B " (default) or " SYNTHETIC_35B,
         .text = &bench.shape_name},
        {"--noise", "DEVIATION", "also run with this much noise on each logit of the MTP head",
         .number = &bench.noise},
        {0},
    };
    Syntax syntax = {
        "coppice bench draft TRACE --model MODEL [options]\n\nRuns the drafter over a "
        "trace's recorded replies. The server's COPPICE_* variables\nchoose the backend, "
        "threads and formats.",
        flags, .operand = &bench.selection.path};
    if (!command_parse(&syntax, count, arguments, error))
        return STATUS_USAGE;
    if (!choose_modes(&bench, error) || !synthetic_config(bench.shape_name, &bench.shape, error) ||
        !options_parse(&bench.options, 0, NULL, error))
        return STATUS_USAGE;
    bench.options.model = bench.model ? bench.model : bench.options.model;
    bench.options.speculation = SPECULATION_AUTO;
    if (!bench.selection.path || !bench.options.model) {
        error_format(error, "no %s given: coppice bench draft TRACE --model MODEL",
                     bench.selection.path ? "model" : "trace");
        return STATUS_USAGE;
    }
    return run(&bench, error)      ? STATUS_OK
           : bench.was_interrupted ? STATUS_INTERRUPTED
                                   : STATUS_FAILED;
}
