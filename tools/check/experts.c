/* The cases of mixtures of experts. */
#include <math.h>

#include "base/memory.h"
#include "cases.h"

/* Routing */

static void observe_choices(Harness *harness, const RouteOp *op, bool only_validity) {
    int count = op->rows * op->chosen;
    ExpertChoice *choices = xcalloc(count, sizeof *choices);
    float *experts = xcalloc(count, sizeof *experts), *weights = xcalloc(count, sizeof *weights);
    harness_read(harness, choices, op->choices, count * sizeof *choices);
    float faults = 0;
    for (int i = 0; i < count; i++) {
        experts[i] = (float)choices[i].expert;
        weights[i] = choices[i].weight;
        faults += choices[i].expert < 0 || choices[i].expert >= op->experts;
        for (int earlier = i - i % op->chosen; earlier < i; earlier++)
            faults += choices[earlier].expert == choices[i].expert;
    }
    harness_observe_host(harness, "repeated or unknown experts", &faults, 1, 1, 0);
    if (!only_validity) {
        harness_observe_host(harness, "experts", experts, op->rows, op->chosen, 0);
        harness_observe_host(harness, "weights", weights, op->rows, op->chosen,
                             harness->bounds.fp32);
    }
    free(weights);
    free(experts);
    free(choices);
}

void route_case(Harness *harness, const void *argument) {
    const RouteShape *shape = argument;
    int count = shape->rows * shape->stride;
    float *logits = random_floats(&harness->random, count, -3, 3);
    for (int i = 0; i < count; i++) {
        if (i % shape->stride >= shape->experts)
            logits[i] = 100;
        else if (shape->scores == SCORES_TIED)
            logits[i] = i < shape->stride ? 0 : roundf(logits[i]);
        else if (shape->scores == SCORES_HUGE)
            logits[i] += i / shape->stride % 2 ? 200 : -200;
        else if (shape->scores == SCORES_NAN && (i < shape->stride || logits[i] > -2))
            logits[i] = i / shape->stride % 2 ? -INFINITY : NAN;
    }
    RouteOp op = {harness_upload(harness, logits, count * sizeof *logits),
                  shape->rows,
                  shape->stride,
                  shape->experts,
                  shape->chosen,
                  .softmax_over_all = shape->over_all};
    op.scales = shape->scaled ? harness_random(harness, op.experts, 0.5f, 1.5f) : NULL;
    op.choices = harness_allocate(harness, sizeof(ExpertChoice) * op.rows * op.chosen);
    harness_add(harness, (Op){OP_ROUTE, .route = op});
    harness_run_timed(harness);
    observe_choices(harness, &op, shape->scores == SCORES_NAN);
    free(logits);
}

static void check_routes(Suite *suite) {
    static const char *const names[] = {"distinct", "tied", "huge", "nan"};
    static const RouteShape shapes[] = {
        {1, 257, 256, 8, false, false, SCORES_DISTINCT},
        {70, 32, 32, 8, false, true, SCORES_DISTINCT},
        {5, 128, 128, 8, true, false, SCORES_DISTINCT},
        {3, MAX_EXPERTS, MAX_EXPERTS, MAX_CHOSEN_EXPERTS, true, true, SCORES_TIED},
        {9, 7, 5, 5, false, false, SCORES_TIED},
        {4, 48, 33, 1, true, false, SCORES_HUGE},
        {6, 40, 40, 8, false, false, SCORES_NAN}};
    for (const RouteShape *s = shapes; s < shapes + COUNT_OF(shapes); s++)
        suite_check(suite, route_case, s, "route rows=%d %d of %d %s", s->rows, s->chosen,
                    s->experts, names[s->scores]);
}

/* The experts */

static int draw_expert(Random *random, const ExpertsCase *test, int choice) {
    switch (test->load) {
    case LOAD_RAGGED: { /* half of the draws take the last expert, a quarter the next, and so on */
        int halvings = __builtin_ctzll(random_next(random) | 1ull << 63);
        return MAX(test->experts - 1 - halvings, 1);
    }
    case LOAD_SAME:
        return (test->experts - 2 + choice) % test->experts;
    default:
        return random_below(random, test->experts);
    }
}

static const ExpertChoice *draw_choices(Harness *harness, const ExpertsCase *test) {
    ExpertChoice *choices = xcalloc(test->rows, test->chosen * sizeof *choices);
    ExpertChoice *choice = choices;
    for (int r = 0; r < test->rows; r++) {
        bool taken[MAX_EXPERTS] = {0};
        for (int i = 0; i < test->chosen; i++, choice++) {
            do
                choice->expert = draw_expert(&harness->random, test, i);
            while (taken[choice->expert]);
            taken[choice->expert] = true;
            choice->weight = random_between(&harness->random, 0.2f, 1);
        }
    }
    const ExpertChoice *device =
        harness_upload(harness, choices, sizeof *choices * test->rows * test->chosen);
    free(choices);
    return device;
}

static ExpertStack draw_stack(Harness *harness, const ExpertsCase *test, Format format, int rows,
                              int columns) {
    ExpertStack stack = {harness_stack(harness, format, test->experts, rows, columns),
                         .wide_input = true};
    stack.bias = test->bias ? harness_random(harness, stack.matrix.rows, -1, 1) : NULL;
    return stack;
}

/* All but its choices. */
static ExpertsOp draw_experts(Harness *harness, const ExpertsCase *test) {
    size_t count = (size_t)test->rows * test->hidden;
    ExpertsOp op = {.glu = {test->glu, 1.702f, 0.8f},
                    .rows = test->rows,
                    .experts = test->experts,
                    .chosen = test->chosen,
                    .epsilon = 1e-5f,
                    .adds = test->adds,
                    .scale = test->scale};
    bool is_split = test->gate != test->up;
    if (is_split)
        op.gate = draw_stack(harness, test, test->gate, test->inner, test->hidden);
    op.up = draw_stack(harness, test, test->up, (2 - is_split) * test->inner, test->hidden);
    op.down = draw_stack(harness, test, test->down, test->hidden, test->inner);
    float *input = harness_random(harness, count, -1.7f, 1.7f);
    op.input = input;
    op.output = test->adds ? input : harness_allocate(harness, count * sizeof(float));
    op.norm = test->norm ? harness_random(harness, test->hidden, 0.5f, 1.5f) : NULL;
    if (test->shared) {
        op.shared = harness_random(harness, count, -1, 1);
        op.shared_gate_stride = 3;
        op.shared_gates = harness_random(harness, 3 * (size_t)test->rows, -3, 3) + 1;
    }
    op.scratch =
        harness_allocate(harness, harness->backend->experts_scratch_bytes(harness->backend, &op));
    return op;
}

/* Two GEMMs, and a gate between them whose large factors multiply the errors of small ones. */
static void observe_output(Harness *harness, const ExpertsCase *test, const float *output, int rows,
                           int width) {
    bool is_coded = MAX(test->gate, MAX(test->up, test->down)) >= FORMAT_Q8;
    const Bounds *bounds = &harness->bounds;
    float bound = 3 * (test->up == FORMAT_Q8 ? bounds->q8_linear
                       : is_coded            ? bounds->coded_linear
                                             : bounds->float_linear);
    harness_observe(harness, "output", output, rows, width, bound);
    harness_bound_typical(harness, bound / 4);
}

void experts_case(Harness *harness, const void *argument) {
    const ExpertsCase *test = argument;
    Matrix touched = {test->down, 3 * test->chosen * test->hidden, test->inner, NULL};
    int draws = harness_choose_copies(harness, matrix_copy_bytes(harness->backend, touched));
    harness->copies = 1; /* of the weights: other choices keep the cache cold */
    ExpertsOp op = draw_experts(harness, test);
    harness->copies = draws = CEIL_DIV(draws, test->rows);
    for (int i = 0; i < draws; i++) {
        op.choices = draw_choices(harness, test);
        harness_add(harness, (Op){OP_EXPERTS, .experts = op});
    }
    harness_run_timed(harness);
    observe_output(harness, test, op.output, op.rows, test->hidden);
}

/* As a pass has them, which a backend may fuse: routing and the experts, twice on one scratch
 * buffer, the second time for fewer rows; and then the next layer's first GEMM. */
static void routed_experts(Harness *harness, const void *argument) {
    const ExpertsCase *test = argument;
    ExpertsOp op = draw_experts(harness, test);
    RouteOp routing = {.stride = op.experts + 1, .experts = op.experts, .chosen = op.chosen};
    routing.choices = harness_allocate(harness, sizeof(ExpertChoice) * op.rows * op.chosen);
    op.choices = routing.choices;
    for (int i = 0; i < 2; i++) {
        routing.rows = op.rows = i ? CEIL_DIV(test->rows, 3) : test->rows;
        routing.logits = harness_random(harness, (size_t)op.rows * routing.stride, -2, 2);
        op.shared_gates = routing.logits + op.experts;
        op.shared_gate_stride = routing.stride;
        harness_add(harness, (Op){OP_ROUTE, .route = routing});
        harness_add(harness, (Op){OP_EXPERTS, .experts = op});
    }
    LinearOp next = {harness_matrix(harness, FORMAT_BF16, 40, test->hidden, 1, 1), op.output,
                     op.norm, .rows = op.rows, .epsilon = op.epsilon};
    next.output = harness_allocate(harness, sizeof(float) * next.rows * next.matrix.rows);
    harness_add(harness, (Op){OP_LINEAR, .linear = next});
    observe_output(harness, test, op.output, test->rows, test->hidden);
    observe_output(harness, test, next.output, next.rows, next.matrix.rows);
    observe_choices(harness, &routing, false);
}

static void check_case(Suite *suite, Case *run, ExpertsCase test) {
    static const char *const loads[] = {"even", "ragged", "same"};
    static const char *const glus[] = {"silu", "gelu", "clamped"};
    suite_check(suite, run, &test, "%sexperts %s,%s,%s rows=%d %d of %d %s size=%dx%d %s%s%s%s%s",
                run == routed_experts ? "routed " : "", format_name(test.gate),
                format_name(test.up), format_name(test.down), test.rows, test.chosen, test.experts,
                loads[test.load], test.hidden, test.inner, glus[test.glu], test.norm ? " norm" : "",
                test.bias ? " bias" : "", test.shared ? " shared" : "", test.adds ? " adds" : "");
}

/* Every format gets a round, and a prefill that puts many rows on one expert and none on another.
 * Sizes are ragged against bands where the format's blocks allow. */
static void check_format(Suite *suite, Format format) {
    int unit = MAX(format_info(format)->block_weights, MATRIX_COLUMN_UNIT);
    ExpertsCase test = {
        format, format, format, .experts = 3, .chosen = 2, .norm = format % 2, .adds = format % 3};
    test.hidden = unit > 64 ? unit : 128 + unit;
    test.inner = format % 2 ? ROUND_UP(96, unit) : unit;
    test.rows = 1 + format % 4;
    check_case(suite, experts_case, test);
    test.rows = 67;
    test.chosen = 1;
    test.load = LOAD_RAGGED;
    check_case(suite, experts_case, test);
}

void check_experts(Suite *suite) {
    check_routes(suite);
    for (int format = 0; format < FORMAT_COUNT; format++)
        check_format(suite, format);

    static const Format usual[] = {FORMAT_BF16, FORMAT_Q8, FORMAT_NVFP4, FORMAT_MXFP4};
    static const int heights[] = {1, 16, 33, 150};
    for (int i = 0; i < 12; i++) {
        Format format = usual[(i + i / 4) % 4];
        check_case(
            suite, i % 3 ? experts_case : routed_experts,
            (ExpertsCase){format, format, format, heights[i % 4], .experts = 7, .chosen = 1 + i / 4,
                          .hidden = i % 2 ? 64 : 160, .inner = i % 2 ? 96 : 32, .load = i % 3,
                          .glu = i / 2 % 3, .norm = i % 5, .bias = i / 2 % 3 == GLU_CLAMPED,
                          .shared = i % 2 == 0, .adds = i % 5 < 3, .scale = i % 5 % 2 ? 0.22f : 0});
    }
    for (int rows = 3; rows < 100; rows += 67) {
        check_case(suite, experts_case,
                   (ExpertsCase){FORMAT_Q4_K, FORMAT_IQ4_XS, FORMAT_Q5_0, rows, 3, 2, 256, 160,
                                 .glu = GLU_GELU, .norm = true});
        check_case(suite, experts_case,
                   (ExpertsCase){FORMAT_FP8, FORMAT_BF16, FORMAT_NVFP4, rows, 3, 2, 64, 32,
                                 .glu = GLU_CLAMPED, .bias = true, .adds = true});
    }
    check_case(suite, routed_experts,
               (ExpertsCase){FORMAT_Q8, FORMAT_Q8, FORMAT_Q8, 9, MAX_EXPERTS, MAX_CHOSEN_EXPERTS,
                             32, 32, .norm = true, .adds = true});

    /* These follow the start-up checks of gemm.c, which may have turned a conversion off. */
    for (Format f = FORMAT_NVFP4; suite->backend->check_gemms && f <= FORMAT_FP8; f++)
        suite_check(suite, experts_case, &(ExpertsCase){f, f, f, 5, 3, 2, 160, .inner = 64},
                    "checked %s experts", format_name(f));

    static const ExpertsCase large[] = {
        {FORMAT_NVFP4, FORMAT_NVFP4, FORMAT_NVFP4, 16, 256, 8, 2048, 512, .shared = true},
        {FORMAT_Q4_K, FORMAT_Q4_K, FORMAT_Q6_K, 300, 32, 8, 1024, 512, .norm = true},
        {FORMAT_MXFP4, FORMAT_MXFP4, FORMAT_MXFP4, 70, 8, 4, 2880, 2880, .bias = true}};
    for (size_t i = 0; suite->large && i < COUNT_OF(large); i++)
        check_case(suite, experts_case, large[i]);
}
