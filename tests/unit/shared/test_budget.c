#include "base/memory.h"
#include "cpu/cpu.h"
#include "engine/budget.h"
#include "engine/sizes.h"
#include "tests/unit/unit.h"

#define GIB(count) ((size_t)(count) << 30)

/* Qwen3.6-27B at NVFP4. */
static bool plan_27b(Options options, size_t free_bytes, Budget *budget, Error *error) {
    static Model model = {.plan = {.config = {.vocab = 248320,
                                              .hidden = 5120,
                                              .intermediate = 17408,
                                              .max_positions = 262144,
                                              .kv_heads = 4,
                                              .head_dim = 256,
                                              .key_heads = 16,
                                              .value_heads = 48},
                                   .networks[NETWORK_DRAFTER].layer_count = 1,
                                   .attention_layers = 16,
                                   .delta_layers = 48,
                                   .weight_bytes = GIB(15)}};
    model.backend = cpu_backend_open("auto", 1, error);
    options.max_batch = 4;
    options.prefill_workers = options.decode_workers = 1;
    bool ok = budget_plan(&model, &options, free_bytes, budget, error);
    model.backend->close(model.backend);
    return ok;
}

TEST(a_large_machine_gets_a_few_contexts_and_no_more) {
    Budget budget;
    Error error;
    ck_assert(plan_27b((Options){0}, GIB(120), &budget, &error));
    ck_assert_int_eq(budget.context, 32768);
    ck_assert_int_eq(budget.pages, 4 * lease_least_pages(32768));
    ck_assert_int_eq(budget.slots, 21);
}

TEST(a_cap_shrinks_the_pools) {
    Budget budget;
    Error error;
    ck_assert(plan_27b((Options){.memory = GIB(19)}, GIB(120), &budget, &error));
    ck_assert_int_ge(budget.pages, lease_least_pages(32768));
    ck_assert_int_gt(budget.slots, LEAST_SLOTS);
    size_t page = (size_t)PAGE_TOKENS * 34816, slot = 156913664;
    ck_assert_uint_lt(budget.pages * page + budget.slots * slot, GIB(4));
}

TEST(what_does_not_fit_is_refused_with_the_numbers) {
    Budget budget;
    Error error;
    ck_assert(!plan_27b((Options){0}, GIB(16), &budget, &error));
    assert_contains(error.text, "weights 15.00");
    assert_contains(error.text, "this machine has only 16.00 GiB");
    ck_assert(!plan_27b((Options){.memory = GIB(8)}, GIB(120), &budget, &error));
    assert_contains(error.text, "--memory allows 8.00 GiB");
}

TEST(on_a_jetson_the_memory_option_overrides_what_seems_free) {
    static Model model = {
        .plan = {.config = {.vocab = 1, .max_positions = 64, .kv_heads = 1, .head_dim = 64},
                 .attention_layers = 1}};
    Error error;
    Budget budget;
    Options options = {.max_batch = 1, .prefill_workers = 1, .decode_workers = 1, .memory = GIB(1)};
    model.backend = cpu_backend_open("auto", 1, &error);
    ck_assert(!budget_plan(&model, &options, 1 << 20, &budget, &error));
    model.backend->gpu.integrated = true;
    ck_assert(budget_plan(&model, &options, 1 << 20, &budget, &error));
    options.memory = GIB(1 << 20); /* more than is installed */
    ck_assert(!budget_plan(&model, &options, 1 << 20, &budget, &error));
    assert_contains(error.text, "say how much with --memory");
    model.backend->close(model.backend);
}
