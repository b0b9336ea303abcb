#include "base/random.h"
#include "service/rank.h"
#include "services/prefill/queue.h"
#include "tests/unit/unit.h"

enum { CHUNK = 10, LONGEST = 1000 };

static const int32_t ids[LONGEST];

static void add_job(PrefillQueue *queue, int request, const PrefillJob *job, int count) {
    queue_add(queue, request, job, ids, count, (PromptImages){0});
}

/* A request's number is its rank. */
static void add(PrefillQueue *queue, int request, int cached, int count) {
    add_job(queue, request, &(PrefillJob){.lease.cached = cached, .rank = request}, count);
}

/* Gives a bit for each request in it. */
static uint64_t run_pass(PrefillQueue *queue) {
    QueuedPrompt *pass[MAX_PREFILL_BATCH];
    uint64_t requests = 0;
    for (int i = 0, room = queue->chunk_rows, count = queue_next_pass(queue, pass); i < count;
         i++) {
        Prompt *prompt = &pass[i]->prompt;
        int rows = MIN(room, prompt->count - prompt->computed);
        ck_assert_int_gt(rows, 0);
        room -= rows;
        prompt->computed += rows;
        requests |= 1ULL << pass[i]->request % 64;
        if (prompt->computed == prompt->count)
            queue_drop(queue, pass[i]);
    }
    return requests;
}

TEST_EACH(a_short_suffix_waits_for_at_most_one_chunk, 8) {
    enum { SHORT = 9 };
    Random random = {.seed = _i};
    PrefillQueue queue = {.chunk_rows = CHUNK};
    for (int request = 0; request < 5; request++)
        add(&queue, request, 0, LONGEST - random_below(&random, 500));
    for (int i = 0; i < _i; i++)
        run_pass(&queue);
    add(&queue, SHORT, LONGEST - CHUNK, LONGEST);
    ck_assert(run_pass(&queue) == 1 << SHORT || run_pass(&queue) == 1 << SHORT);
    queue_abandon(&queue, -1);
}

TEST_EACH(a_stream_of_short_prompts_does_not_stop_a_long_one_that_came_at_any_time, 2) {
    PrefillQueue queue = {.chunk_rows = CHUNK};
    add_job(&queue, 0, &(PrefillJob){.rank = _i ? UINT32_MAX : 0}, LONGEST);
    for (int chunk = 1; queue_find(&queue, 0); chunk++) {
        ck_assert_int_le(chunk, 3 * LONGEST / CHUNK);
        if (LIST_NEXT(LIST_FIRST(&queue.prompts), link) == NULL)
            add(&queue, chunk, 0, CHUNK);
        run_pass(&queue);
    }
    queue_abandon(&queue, -1);
}

TEST_EACH(every_job_gets_a_chunk_in_two_laps, 8) {
    enum { COUNT = 6 };
    Random random = {.seed = _i};
    PrefillQueue queue = {.chunk_rows = CHUNK};
    int served_at[COUNT] = {0};
    for (int request = 0; request < COUNT; request++)
        add(&queue, request, 0, 1 + random_below(&random, LONGEST));
    for (int chunk = 1; !LIST_EMPTY(&queue.prompts); chunk++) {
        for (uint64_t served = run_pass(&queue); served; served &= served - 1) {
            int request = __builtin_ctzll(served);
            ck_assert_int_le(chunk - served_at[request], 2 * (intmax_t)COUNT);
            served_at[request] = chunk;
        }
    }
}

TEST(prompts_of_like_length_end_by_rank_though_the_lowest_is_longest_and_came_last) {
    PrefillQueue queue = {.chunk_rows = CHUNK};
    for (int request = 2; request >= 0; request--)
        add(&queue, request, 0, LONGEST - 50 * request);
    for (int request = 0; request < 3; request++) {
        while (queue_find(&queue, request))
            run_pass(&queue);
        ck_assert(request == 2 || queue_find(&queue, request + 1));
    }
}

TEST(spare_rows_go_by_rank_to_prompts_that_end_in_them) {
    static const int lengths[] = {2, LONGEST, 5, 4, 3};
    PrefillQueue queue = {.chunk_rows = CHUNK};
    for (int request = COUNT_OF(lengths) - 1; request >= 0; request--)
        add(&queue, request, 0, lengths[request]);
    ck_assert_uint_eq(run_pass(&queue), 1 << 0 | 1 << 2 | 1 << 4);
    ck_assert_uint_eq(run_pass(&queue), 1 << 3);
    queue_abandon(&queue, -1);
}

TEST(only_the_most_urgent_prompts_are_computed_and_none_that_is_held) {
    PrefillQueue queue = {.chunk_rows = CHUNK, .hold = rank_of(0, 0)};
    add_job(&queue, 0, &(PrefillJob){.rank = rank_of(0, 1)}, 1);
    add_job(&queue, 1, &(PrefillJob){.rank = rank_of(0, 2)}, 1);
    ck_assert(!queue_has_work(&queue));
    add_job(&queue, 2, &(PrefillJob){.rank = rank_of(-1, 3)}, 3 * CHUNK + 1);
    for (int i = 0; i < 4; i++)
        ck_assert(queue_has_work(&queue) && run_pass(&queue) == 1 << 2);
    ck_assert(!queue_has_work(&queue));
    queue_rerank(&queue, queue_find(&queue, 1), rank_of(-1, 2));
    ck_assert(queue_has_work(&queue) && run_pass(&queue) == 1 << 1);
    queue_abandon(&queue, 0);
    ck_assert(queue_has_work(&queue) && run_pass(&queue) == 1 << 0);
}

TEST(a_pass_holds_no_more_prompts_than_the_prefiller_takes) {
    PrefillQueue queue = {.chunk_rows = LONGEST};
    for (int request = 0; request <= MAX_PREFILL_BATCH; request++)
        add(&queue, request, 0, 1);
    ck_assert_uint_eq(run_pass(&queue), (1 << MAX_PREFILL_BATCH) - 1);
    ck_assert_uint_eq(run_pass(&queue), 1 << MAX_PREFILL_BATCH);
}

TEST_EACH(a_suspect_neither_takes_others_along_nor_joins_them, 3) {
    PrefillQueue queue = {.chunk_rows = CHUNK};
    for (int request = 0; request < 3; request++)
        add_job(&queue, request, &(PrefillJob){.rank = request, .alone = request == _i}, 1);
    uint64_t first = run_pass(&queue), second = run_pass(&queue);
    ck_assert_uint_eq(_i ? second : first, 1 << _i);
    ck_assert(LIST_EMPTY(&queue.prompts));
}

static void add_with_image(PrefillQueue *queue, int request, int count, int start, int end) {
    PromptImage image = {.start = start, .end = end};
    queue_add(queue, request, &(PrefillJob){.rank = request}, ids, count,
              prompt_images_at(&image, 1));
}

TEST(an_image_is_not_interrupted_by_another_but_text_goes_on) {
    PrefillQueue queue = {.chunk_rows = CHUNK};
    QueuedPrompt *pass[MAX_PREFILL_BATCH];
    add_with_image(&queue, 0, 10 * CHUNK, 2, 4 * CHUNK - 1);
    queue_next_pass(&queue, pass); /* a step of encoding, which computes no rows */
    add_with_image(&queue, 1, 4, 1, 3);
    add(&queue, 2, 0, 1);
    while (queue_find(&queue, 0)->prompt.computed < 4 * CHUNK)
        ck_assert_uint_eq(run_pass(&queue) & 1 << 1, 0);
    ck_assert(!queue_find(&queue, 2));
    ck_assert(run_pass(&queue) == 1 << 1 || run_pass(&queue) == 1 << 1);
    queue_abandon(&queue, -1);
}

TEST(a_more_urgent_image_interrupts_another) {
    PrefillQueue queue = {.chunk_rows = CHUNK};
    add_with_image(&queue, 0, 10 * CHUNK, 2, 9 * CHUNK);
    queue_rerank(&queue, queue_find(&queue, 0), rank_of(1, 0));
    run_pass(&queue);
    add_with_image(&queue, 1, 4, 1, 3);
    ck_assert_uint_eq(run_pass(&queue), 1 << 1);
    ck_assert_uint_eq(run_pass(&queue), 1 << 0);
    queue_abandon(&queue, -1);
}

TEST(spare_rows_go_to_no_image) {
    PrefillQueue queue = {.chunk_rows = CHUNK};
    add(&queue, 0, 0, 1);
    add_with_image(&queue, 1, 4, 1, 3);
    ck_assert_uint_eq(run_pass(&queue), 1 << 0);
    ck_assert_uint_eq(run_pass(&queue), 1 << 1);
}
