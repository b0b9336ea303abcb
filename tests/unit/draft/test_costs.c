#include <math.h>

#include "base/memory.h"
#include "base/random.h"
#include "engine/estimates.h"
#include "tests/unit/unit.h"

static double cpu_ms(Load load) {
    return 30 + 5 * load.rows + load.entries * load.rows * 4e-4;
}

static double gpu_ms(Load load) {
    return 70 + load.entries * 2e-4 + 0.9 * MAX(load.rows - 32, 0);
}

static Load random_load(Random *random) {
    return (Load){1, 1 << random_below(random, 7), 1000 + random_below(random, 20000), .bytes = 0};
}

TEST_EACH(the_fit_ignores_jitter_and_stalls, 2) {
    double (*ms)(Load) = _i ? gpu_ms : cpu_ms;
    Random random = {.seed = _i};
    CostModel costs = {0};
    for (int pass = 0; pass < 300; pass++) {
        Work work = {0};
        Load load = random_load(&random);
        work_add(&work, load);
        costs_learn(&costs, &work,
                    ms(load) * (pass % 40 ? random_between(&random, 0.9f, 1.1f) : 50));
    }
    for (int i = 0; i < 50; i++) {
        Load load = random_load(&random);
        ck_assert_double_lt(fabs(costs_ms(&costs, load) / ms(load) - 1), 0.08);
    }
}

TEST(passes_that_were_timed_together_are_told_apart) {
    Random random = {0};
    CostModel costs = {0};
    for (int run = 0; run < 200; run++) {
        Work work = {0};
        double ms = 0;
        for (int step = random_below(&random, 4); step >= 0; step--) {
            Load load = {1, 1 + random_below(&random, 4), 5000, .bytes = 0};
            work_add(&work, load);
            ms += cpu_ms(load);
        }
        costs_learn(&costs, &work, ms);
    }
    for (Load load = {1, 1, 5000, .bytes = 0}; load.rows <= 4; load.rows++)
        ck_assert_double_lt(fabs(costs_ms(&costs, load) / cpu_ms(load) - 1), 0.01);
}

TEST(a_time_of_zero_or_nan_leaves_a_usable_fit) {
    CostModel costs = {0};
    Work work = {0};
    work_add(&work, (Load){1, 1, 10, .bytes = 0});
    costs_learn(&costs, &work, 0);
    costs_learn(&costs, &work, NAN);
    ck_assert_double_gt(costs_ms(&costs, (Load){1, 1, 10, .bytes = 0}), 0);
}

TEST(more_requests_say_nothing_of_what_drafts_cost) {
    CostModel costs = {0};
    for (int pass = 0; pass < 100; pass++) {
        Work work = {0};
        int requests = 1 + pass % 8;
        work_add(&work, (Load){requests, requests, 1000.0 * requests, .bytes = 0});
        costs_learn(&costs, &work, 1 + 5 * requests);
    }
    ck_assert_double_eq(costs_ms(&costs, (Load){4, 8, 4000, .bytes = 0}),
                        costs_ms(&costs, (Load){4, 4, 4000, .bytes = 0}));
}

TEST(a_mixture_is_priced_by_its_bytes_before_any_tree_has_run) {
    CostModel costs = {0};
    Work work = {0};
    work_add(&work, (Load){1, 1, 1000, .bytes = 1});
    costs_learn(&costs, &work, 10);
    ck_assert_double_eq_tol(costs_ms(&costs, (Load){1, 4, 1000, .bytes = 2}), 20, 1e-6);
}

enum { LAYERS = 8, EXPERTS = 64, CHOSEN = 4, REQUESTS = 3, TREE = 4 };

/* Roots choose at random. A draft keeps three of its root's four experts. */
static double observe_a_pass(RoutingModel *model, Random *random) {
    ExpertChoice choices[LAYERS * REQUESTS * TREE][CHOSEN];
    for (size_t row = 0; row < COUNT_OF(choices); row++)
        for (int i = 0; i < CHOSEN; i++)
            choices[row][i].expert = row % TREE && i > 0
                                         ? choices[row - 1][i].expert
                                         : random_below(random, EXPERTS / CHOSEN) * CHOSEN + i;
    return routing_observe(model, *choices, (int[]){TREE, TREE, TREE}, REQUESTS);
}

TEST(the_bytes_of_a_tree_are_learnt_from_its_routing) {
    RoutingModel model = {.mixture = {LAYERS, EXPERTS, CHOSEN, 0.1}};
    double by_chance = routing_bytes(&model, REQUESTS, REQUESTS * TREE), seen = 0;
    double touched = EXPERTS * (1 - pow(1 - (double)CHOSEN / EXPERTS, REQUESTS * TREE));
    ck_assert_double_eq_tol(by_chance, 1 + 0.1 * (touched - CHOSEN), 1e-9);
    double roots_alone = routing_bytes(&model, REQUESTS, REQUESTS);

    Random random = {0};
    for (int pass = 0; pass < 100; pass++)
        seen += observe_a_pass(&model, &random) / 100;
    ck_assert_double_lt(seen, 0.6 * by_chance);
    ck_assert_double_eq_tol(routing_bytes(&model, REQUESTS, REQUESTS * TREE) / seen, 1, 0.02);
    ck_assert_double_eq_tol(routing_bytes(&model, REQUESTS, REQUESTS) / roots_alone, 1, 0.03);
    ck_assert_double_eq(routing_bytes(&model, 1, 1), 1);
}
