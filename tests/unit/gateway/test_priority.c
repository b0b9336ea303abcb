#include "play.h"

static void submit_as(Client *sender, int priority) {
    Request request = {.kind = PROMPT_IDS, .priority = priority, .max_tokens = 50};
    for (int i = 0; i < 20; i++)
        ids_push(&request.ids, 'u');
    scheduler_submit(scheduler, &request, on_event, sender);
}

static void expect_hold(uint64_t worker, uint64_t rank) {
    ck_assert_uint_eq(EXPECT(worker, hold)->envelope.hold.rank, rank);
}

static void end_prefill(const Sent *job) {
    ANSWER(job, prefill_done, .computed = (int)job->ids.count);
    EXPECT(CACHE, publish);
}

static void give_first_token(const Sent *job) {
    ANSWER(job, generated, .tokens_count = 1, .tokens = {'!'});
}

TEST(an_urgent_request_takes_the_last_place_and_gives_it_back) {
    const Sent *running[BATCH];
    fill_the_batch(running);
    submit_as(&clients[4], -1);
    const Sent *prefill = reach_prefill(PREFILL, 0);
    expect_hold(DECODE, rank_of(0, 0));
    end_prefill(prefill);
    ck_assert_uint_eq(EXPECT(DECODE, cancel)->envelope.request, running[1]->envelope.request);
    scheduler_check(scheduler); /* one place is enough */
    expect_silence();

    ANSWER(running[1], decode_done, DECODE_CANCELLED, 12);
    expect_release(running[1], 12, true);
    const Sent *again = EXPECT(CACHE, acquire), *urgent = EXPECT(DECODE, decode_job);
    ck_assert(again->ids.count == 13 && again->envelope.acquire.rank == rank_of(0, 2));
    ck_assert_uint_eq(urgent->ids.count, 20);
    expect_hold(DECODE, 0);
    ANSWER(again, lease, .cached = 12);
    prefill = EXPECT(PREFILL, prefill_job);
    expect_hold(PREFILL, rank_of(0, 0));
    give_first_token(urgent);
    expect_hold(PREFILL, 0);
    end_prefill(prefill);
    expect_silence();

    generate(urgent, "\x80");
    ANSWER(urgent, decode_done, DECODE_STOPPED, 21);
    expect_release(urgent, 21, true);
    const Sent *resumed = EXPECT(DECODE, decode_job); /* ahead of the two that waited before */
    ck_assert(resumed->ids.count == 13 && resumed->envelope.decode_job.prompt_length == 11);
    generate(resumed, "cd");
    ck_assert_str_eq(clients[1].content.data, "abcd");
}

TEST(a_less_urgent_request_gets_a_place_after_those_that_came_later) {
    const Sent *running[BATCH];
    fill_the_batch(running);
    scheduler_cancel(scheduler, &clients[2]);
    scheduler_cancel(scheduler, &clients[3]);
    read_count = sent_count;
    submit_as(&clients[4], INT32_MAX);
    finish_prefill(0);
    submit(&clients[5], 7, 4, NULL);
    finish_prefill(0);
    expect_silence();
    generate(running[0], "cd");
    ANSWER(running[0], decode_done, DECODE_LENGTH, 13);
    expect_release(running[0], 13, true);
    ck_assert_uint_eq(EXPECT(DECODE, decode_job)->ids.count, 7);
}

TEST_EACH(a_lease_that_the_cache_reclaims_is_given_back_and_asked_for_again, 2) {
    const Sent *running[BATCH];
    fill_the_batch(running);
    const Sent *job = _i ? running[0] : &sent[sent_count - 1]; /* or one that awaits a place */
    deliver(CACHE,
            &(Envelope){.request = job->envelope.request, .which_body = Envelope_reclaim_tag});
    if (_i) {
        EXPECT(DECODE, cancel);
        ANSWER(job, decode_done, DECODE_CANCELLED, 11);
    }
    expect_release(job, _i ? 11 : 0, _i);
    ck_assert_uint_eq(EXPECT(CACHE, acquire)->envelope.acquire.rank, rank_of(0, _i ? 1 : 4));
}

TEST(a_lease_is_given_back_though_its_prefill_ends_before_the_cancel_comes) {
    start();
    submit_as(client, 0);
    const Sent *job = reach_prefill(PREFILL, 0);
    deliver(CACHE,
            &(Envelope){.request = job->envelope.request, .which_body = Envelope_reclaim_tag});
    EXPECT(PREFILL, cancel);
    ANSWER(job, prefill_done, .computed = 20, .slot_is_current = true);
    expect_release(job, 20, true);
    reach_decode(DECODE, 19);
}

TEST(a_full_queue_has_a_reserve_for_more_urgent_requests) {
    start();
    for (int i = 0; i < MAX_REQUESTS; i++)
        submit_as(client, 0);
    submit_as(&clients[1], 0);
    submit_as(&clients[2], 1);
    for (int i = MAX_REQUESTS; i < MAX_ADMITTED; i++)
        submit_as(client, -1);
    submit_as(&clients[3], -2);
    ck_assert(!client->failed);
    for (int i = 1; i <= 3; i++)
        ck_assert(clients[i].failed && clients[i].fault.kind == FAULT_BUSY);
}

TEST(a_request_that_has_waited_long_has_a_turn_that_none_can_take) {
    start();
    const Sent *urgent[BATCH];
    submit_as(&clients[0], 5);
    const Sent *asked = EXPECT(CACHE, acquire);
    for (int i = 0; i < BATCH; i++) {
        submit_as(&clients[1 + i], -1);
        give_first_token(urgent[i] = reach_decode(DECODE, 0));
    }
    pass_seconds(AGEING_MS / 1000 - 1);
    expect_silence();
    pass_seconds(1);
    const Sent *update = EXPECT(CACHE, acquire);
    ck_assert(!update->ids.count && update->envelope.acquire.rank == rank_of(-1, 1));
    submit_as(&clients[3], -1);
    finish_prefill(0);
    ANSWER(asked, lease, .capacity = 70);
    end_prefill(EXPECT(PREFILL, prefill_job));
    pass_seconds(2 * AGEING_MS / 1000); /* its turn has not begun */
    expect_silence();

    generate(urgent[0], "\x80");
    ANSWER(urgent[0], decode_done, DECODE_STOPPED, 21);
    expect_release(urgent[0], 21, true);
    const Sent *aged = EXPECT(DECODE, decode_job);
    ck_assert_uint_eq(aged->envelope.request, asked->envelope.request);
    give_first_token(aged);
    pass_seconds(TURN_MS / 1000 - 1);
    expect_silence();
    pass_seconds(1);
    ck_assert_uint_eq(EXPECT(CACHE, acquire)->envelope.acquire.rank, rank_of(5, 1));
    ck_assert_uint_eq(EXPECT(DECODE, cancel)->envelope.request, aged->envelope.request);
}
