#include "base/version.h"
#include "play.h"

TEST(readiness_needs_every_service_and_the_vocabulary) {
    Fault fault;
    start_alone(2);
    join(TOKENIZER, ROLE_TOKENIZER);
    join(CACHE, ROLE_CACHE);
    join_as(PREFILL, ROLE_PREFILL, "another");
    join(DECODE, ROLE_DECODE);
    send_vocabulary(1);
    ck_assert(!peers_is_ready(&peers, false, &fault));
    assert_contains(fault.error.text, "waiting for: tokenizer, prefill.");
    send_vocabulary(0);
    join(PREFILL_2, ROLE_PREFILL);
    ck_assert(peers_is_ready(&peers, false, &fault));
    ck_assert(!peers_is_ready(&peers, true, &fault));
    join(DECODE_2, ROLE_DECODE);
    ck_assert(peers_is_ready(&peers, true, &fault));
    dead[DECODE] = true;
    scheduler_check(scheduler);
    join(DECODE, ROLE_DECODE); /* a Hello that was still on its way */
    ck_assert_ptr_null(peers_find(&peers, DECODE));
    ck_assert(peers_is_ready(&peers, true, &fault)); /* now one of each is enough */
    dead[DECODE_2] = true;
    scheduler_check(scheduler);
    ck_assert(!peers_is_ready(&peers, true, &fault) && peers_is_ready(&peers, false, &fault));
}

TEST(a_request_visits_each_service_and_publishes_before_it_ends) {
    start();
    Request request = {.kind = PROMPT_CHAT, .max_tokens = 50};
    scheduler_submit(scheduler, &request, on_event, client);
    const Sent *encode = EXPECT(TOKENIZER, encode);
    ck_assert(encode->envelope.encode.chat && !client->accepted);
    Envelope encoded = {.request = encode->envelope.request,
                        .which_body = Envelope_encoded_tag,
                        .encoded = {.snapshot_positions_count = 1,
                                    .snapshot_positions = {2},
                                    .phrases_count = 2,
                                    .phrases = {7, -1}}};
    scheduler_receive(scheduler, &(Message){TOKENIZER, &encoded, (int32_t[]){1, 2, 3}, 12});
    ck_assert(client->accepted);
    ck_assert_int_eq(sent[read_count].envelope.acquire.capacity, 53);
    ck_assert_int_eq(sent[read_count].envelope.acquire.snapshot_positions[0], 2);

    const Sent *job = reach_decode(DECODE, 1);
    const DecodeJob *decode = &job->envelope.decode_job;
    ck_assert(decode->prompt_length == 3 && decode->max_tokens == 50);
    ck_assert(decode->vocab_limit == VOCABULARY && decode->stop_tokens_count == 1);
    ck_assert(decode->phrases_count == 2 && decode->phrases[0] == 7 && decode->phrases[1] == -1);
    generate(job, "h");
    generate(job, "i\x80");
    ANSWER(job, decode_done, DECODE_STOPPED, 5);
    expect_release(job, 5, true);
    ck_assert_int_eq(client->sent_before_end, sent_count);
    ck_assert(client->finished && client->finish == FINISH_STOP);
    ck_assert_str_eq(client->content.data, "hi");
    ck_assert(client->usage.cached_tokens == 1 && client->usage.reply_tokens == 3);
    ck_assert(client->usage.drafted == 6 && client->usage.accepted == 4);
    ck_assert(client->usage.prompt_device_ms == 8 && client->usage.draft_device_ms == 2 &&
              client->usage.verify_device_ms == 10);
}

TEST(a_prompt_must_leave_room_and_the_reply_is_clamped_to_it) {
    start();
    submit(&clients[1], CONTEXT, 1, NULL);
    ck_assert(!clients[1].accepted && clients[1].fault.kind == FAULT_CONTEXT);
    expect_silence();
    submit(client, CONTEXT - 1, 32000, NULL);
    const Sent *job = reach_decode(DECODE, 0);
    ck_assert_int_eq(job->envelope.decode_job.max_tokens, 1);
    generate(job, "x");
    ANSWER(job, decode_done, DECODE_LENGTH, CONTEXT - 1);
    ck_assert(client->finished && client->finish == FINISH_LENGTH);
}

static void generate_many(const Sent *job, int tokens) {
    for (int i = 0; i < tokens / 8; i++)
        generate(job, "12345678");
}

TEST(a_lease_is_extended_while_its_reply_goes_on) {
    enum { HALF = LEASE_REPLY_TOKENS / 2, MOST = 3 * HALF + 8 };
    start();
    submit(client, 10, MOST, NULL);
    const Sent *job = reach_decode(DECODE, 0);
    for (int step = 1; step <= 2; step++) {
        generate_many(job, HALF - 8);
        expect_silence();
        generate_many(job, 8);
        const Sent *asked = EXPECT(CACHE, acquire);
        int capacity = asked->envelope.acquire.capacity;
        ck_assert(asked->envelope.request == job->envelope.request && !asked->ids.count);
        ck_assert_int_eq(capacity, 10 + MIN(MOST, (step + 2) * HALF));
        ANSWER(asked, lease, .capacity = capacity);
        const Sent *told = EXPECT(DECODE, decode_job);
        ck_assert(!told->ids.count && told->envelope.decode_job.lease.capacity == capacity);
    }
    generate_many(job, HALF + 8);
    ANSWER(job, decode_done, DECODE_LENGTH, 9 + MOST);
    expect_release(job, 9 + MOST, true);
    ck_assert(client->finished && client->content.length == MOST);
}

TEST(a_long_reply_that_gets_no_more_room_goes_on_under_a_new_lease) {
    start();
    submit(client, 10, LEASE_REPLY_TOKENS + 2, NULL);
    const Sent *first = reach_decode(DECODE, 4);
    ck_assert_int_eq(first->envelope.decode_job.max_tokens, LEASE_REPLY_TOKENS);
    generate_many(first, LEASE_REPLY_TOKENS);
    EXPECT(CACHE, acquire);
    ANSWER(first, decode_done, DECODE_LENGTH, LEASE_REPLY_TOKENS + 9);
    expect_release(first, LEASE_REPLY_TOKENS + 9, true);

    const Sent *second = reach_decode(DECODE, LEASE_REPLY_TOKENS + 9);
    ck_assert_uint_ne(second->envelope.request, first->envelope.request);
    ck_assert_uint_eq(second->ids.count, LEASE_REPLY_TOKENS + 10);
    ck_assert_int_eq(second->envelope.decode_job.prompt_length, 10);
    ck_assert_int_eq(second->envelope.decode_job.max_tokens, 2);
    generate(second, "ab");
    ANSWER(second, decode_done, DECODE_LENGTH, LEASE_REPLY_TOKENS + 11);
    ck_assert(client->finished && client->finish == FINISH_LENGTH);
    ck_assert_uint_eq(client->content.length, LEASE_REPLY_TOKENS + 2);
    ck_assert_int_eq(client->usage.cached_tokens, 4);
}

TEST(a_stop_string_holds_the_lease_until_the_worker_is_done) {
    start();
    submit(client, 10, 0, "FIN");
    const Sent *job = reach_decode(DECODE, 0);
    generate(job, "42 F");
    generate(job, "IN m");
    EXPECT(DECODE, cancel);
    generate(job, "ore");
    expect_silence();
    ANSWER(job, decode_done, DECODE_CANCELLED, 20);
    expect_release(job, 20, true);
    ck_assert(client->finished && client->finish == FINISH_STOP);
    ck_assert_str_eq(client->content.data, "42 ");
    ck_assert_str_eq(client->stop.data, "FIN");
    ck_assert_int_eq(client->usage.reply_tokens, 6);
}

TEST(leaving_the_queue_cancels_that_request_alone) {
    start();
    submit(client, 10, 0, NULL);
    const Sent *running = reach_decode(DECODE, 0);
    submit(&clients[1], 10, 0, NULL);
    const Sent *waiting = EXPECT(CACHE, acquire);
    scheduler_cancel(scheduler, &clients[1]);
    expect_release(waiting, 0, false);
    ANSWER(waiting, lease, .capacity = 99); /* crosses the release */
    expect_silence();
    generate(running, "ok");
    ck_assert_str_eq(client->content.data, "ok");
}

TEST_EACH(leaving_during_prefill_keeps_what_was_computed, 2) {
    int computed = _i ? 10 : 6;
    start();
    submit(client, 10, 0, NULL);
    const Sent *job = reach_prefill(PREFILL, 0);
    scheduler_cancel(scheduler, client);
    EXPECT(PREFILL, cancel);
    expect_silence();
    ANSWER(job, prefill_done, .computed = computed, .slot_is_current = true);
    expect_release(job, (size_t)computed, true);
    expect_silence();
    ck_assert(!client->finished && !client->failed);
}

TEST(progress_reaches_the_cache_and_a_changed_lease_reaches_prefill) {
    start();
    submit(client, 10, 0, NULL);
    const Sent *job = reach_prefill(PREFILL, 0), *acquire = job - 1;
    ANSWER(acquire, lease, .snapshots_count = 1, .snapshots = {{6, 3}});
    const Sent *change = EXPECT(PREFILL, prefill_job);
    ck_assert(change->ids.count == 0 && change->envelope.prefill_job.lease.snapshots[0].slot == 3);
    ANSWER(job, prefill_done, .computed = 6, .slot_is_current = true, .goes_on = true);
    const Sent *publish = EXPECT(CACHE, publish);
    ck_assert(publish->ids.count == 6 && publish->envelope.publish.slot_is_current &&
              !publish->envelope.publish.release);
    expect_silence();

    ANSWER(job, prefill_done, .computed = 10, .slot_is_current = true);
    ck_assert(!EXPECT(CACHE, publish)->envelope.publish.slot_is_current);
    EXPECT(DECODE, decode_job);
    ANSWER(acquire, lease, .snapshots_count = 1); /* too late */
    expect_silence();
}

TEST(a_failure_ends_one_request_and_frees_its_lease) {
    start();
    submit(client, 10, 0, NULL);
    const Sent *job = reach_decode(DECODE, 0);
    submit(&clients[1], 10, 0, NULL);
    reach_decode(DECODE, 0);
    ANSWER(job, failure, false, "no luck");
    expect_release(job, 0, false);
    ck_assert(client->failed && client->fault.kind == FAULT_INTERNAL && !clients[1].failed);
    assert_contains(client->fault.error.text, "decode service failed: no luck");
}

TEST(decode_fills_a_batch_and_prefill_spreads_out) {
    static const uint64_t workers[] = {DECODE, DECODE, DECODE_2, DECODE_2};
    start();
    join(PREFILL_2, ROLE_PREFILL);
    join_decode(DECODE_2);
    for (size_t i = 0; i < COUNT_OF(workers); i++) {
        submit(&clients[i], 10, 0, NULL);
        reach_decode(workers[i], 0);
    }
    for (int i = 0; i < 4; i++) {
        submit(&clients[10 + i], 10, 0, NULL);
        reach_prefill(i % 2 ? PREFILL_2 : PREFILL, 0);
    }
}

TEST(those_that_wait_for_a_place_get_it_in_order_at_any_worker) {
    const Sent *running[BATCH];
    fill_the_batch(running);
    generate(running[1], "cd");
    ANSWER(running[1], decode_done, DECODE_LENGTH, 14);
    expect_release(running[1], 14, true);
    ck_assert_uint_eq(EXPECT(DECODE, decode_job)->ids.count, 12);
    expect_silence();
    join(DECODE_2, ROLE_DECODE);
    EXPECT(DECODE_2, vocabulary);
    ck_assert_uint_eq(EXPECT(DECODE_2, decode_job)->ids.count, 13);
}

TEST_EACH(a_reply_that_starts_again_keeps_its_place_unless_it_lacks_room, 2) {
    const Sent *running[BATCH];
    fill_the_batch(running);
    ANSWER(running[0], decode_done, DECODE_CANCELLED, 11);
    expect_release(running[0], 11, true);
    ck_assert_uint_eq(sent[read_count].envelope.acquire.rank, rank_of(0, 1));
    if (_i) {
        EXPECT(CACHE, acquire);
        for (int i = 0; i < 3; i++)
            scheduler_check(scheduler);
    } else {
        finish_prefill(11);
    }
    ck_assert_int_eq(EXPECT(DECODE, decode_job)->envelope.decode_job.prompt_length, _i ? 12 : 10);
    expect_silence();
}

TEST(a_prompt_counts_until_the_tokenizer_is_done_with_it) {
    start();
    scheduler_submit(scheduler, &(Request){.kind = PROMPT_TEXT}, on_event, client);
    const Sent *encode = EXPECT(TOKENIZER, encode);
    scheduler_cancel(scheduler, client);
    ck_assert(!scheduler_is_idle(scheduler));
    ANSWER(encode, encoded, .in_reasoning = false);
    ck_assert(scheduler_is_idle(scheduler));
    expect_silence();
}

TEST(a_full_queue_refuses_until_there_is_room) {
    start();
    for (int i = 0; i <= MAX_REQUESTS; i++)
        submit(&clients[i], 1, 0, NULL);
    Client *last = &clients[MAX_REQUESTS];
    ck_assert(!last[-1].failed && last->failed && last->fault.kind == FAULT_BUSY);
    scheduler_cancel(scheduler, client);
    *last = (Client){0};
    submit(last, 1, 0, NULL);
    ck_assert(last->accepted);
}

TEST(a_dead_workers_request_resumes_on_another) {
    start();
    join_decode(DECODE_2);
    submit(client, 10, 4, NULL);
    const Sent *first = reach_decode(DECODE, 0);
    generate(first, "ab");
    dead[DECODE] = true;
    scheduler_check(scheduler);
    expect_release(first, 0, false);
    generate(first, "late");
    const Sent *second = reach_decode(DECODE_2, 8);
    ck_assert(second->ids.count == 12 && second->envelope.decode_job.max_tokens == 2);
    generate(second, "cd");
    ANSWER(second, decode_done, DECODE_LENGTH, 13);
    ck_assert_str_eq(client->content.data, "abcd");
}

TEST_EACH(a_request_waits_for_a_missing_worker_but_not_for_ever, 2) {
    start();
    submit(client, 10, 0, NULL);
    const Sent *acquire = EXPECT(CACHE, acquire);
    dead[PREFILL] = true;
    ANSWER(acquire, lease, .capacity = 99);
    pass_seconds(1);
    ANSWER(acquire, lease, .capacity = 99, .snapshots_count = 1);
    expect_silence();
    if (_i) {
        join(PREFILL_2, ROLE_PREFILL);
        ck_assert_int_eq(EXPECT(PREFILL_2, prefill_job)->envelope.prefill_job.lease.snapshots_count,
                         1);
        ck_assert_int_eq(peers.restarts[ROLE_PREFILL], 1);
        return;
    }
    pass_seconds(1);
    expect_release(acquire, 0, false);
    ck_assert(client->failed && client->fault.kind == FAULT_UNAVAILABLE);
    assert_contains(client->fault.error.text, "prefill");
    ck_assert(!peers_is_ready(&peers, false, &(Fault){0}));
}

TEST_EACH(a_prompt_goes_to_the_next_tokenizer, 2) {
    start();
    Request request = {.kind = PROMPT_TEXT};
    buffer_add_text(&request.prompt, "text");
    scheduler_submit(scheduler, &request, on_event, client);
    const Sent *first = EXPECT(TOKENIZER, encode);
    dead[TOKENIZER] = _i;
    holders[TOKENIZER].presence = PRESENCE_SILENT;
    scheduler_check(scheduler);
    join(TOKENIZER_2, ROLE_TOKENIZER);
    EXPECT(TOKENIZER_2, ask_vocabulary);
    send_vocabulary_as(TOKENIZER_2, EOS, 0);
    ck_assert_str_eq(EXPECT(TOKENIZER_2, encode)->payload.data, "text");
    ANSWER(first, failure, true, "late");
    ck_assert(!client->failed);
}

TEST(a_request_has_the_stop_tokens_of_the_tokenizer_that_encoded_it) {
    start();
    submit(client, 10, 0, NULL);
    const Sent *acquire = EXPECT(CACHE, acquire);
    dead[TOKENIZER] = true;
    scheduler_check(scheduler);
    Request waiting = {.kind = PROMPT_TEXT};
    buffer_add_text(&waiting.prompt, "text");
    scheduler_submit(scheduler, &waiting, on_event, &clients[1]);
    join(TOKENIZER_2, ROLE_TOKENIZER);
    EXPECT(TOKENIZER_2, ask_vocabulary);
    send_vocabulary_as(TOKENIZER_2, '.', 0);
    Envelope encoded = {.request = EXPECT(TOKENIZER_2, encode)->envelope.request,
                        .which_body = Envelope_encoded_tag};

    ANSWER(acquire, lease, .capacity = acquire->envelope.acquire.capacity);
    const Sent *prefill = EXPECT(PREFILL, prefill_job);
    ANSWER(prefill, prefill_done, .computed = 10);
    EXPECT(CACHE, publish);
    ck_assert_int_eq(EXPECT(DECODE, decode_job)->envelope.decode_job.stop_tokens[0], EOS);
    scheduler_receive(scheduler, &(Message){TOKENIZER_2, &encoded, (int32_t[]){1, 2, 3}, 12});
    ck_assert_int_eq(reach_decode(DECODE, 0)->envelope.decode_job.stop_tokens[0], '.');
}

TEST(a_dead_cache_takes_its_workers_and_requests_wait_while_the_next_loads) {
    start();
    submit(client, 10, 0, NULL);
    const Sent *job = reach_decode(DECODE, 0);
    generate(job, "ab");
    dead[CACHE] = true;
    take_lock(CACHE_2, ROLE_CACHE, PHASE_STARTING);
    pass_seconds(5);
    EXPECT(DECODE, cancel);
    generate(job, "late");
    ck_assert_ptr_null(peers_first(&peers, ROLE_DECODE));
    join(CACHE_2, ROLE_CACHE);
    ck_assert_uint_eq(EXPECT(CACHE_2, acquire)->ids.count, 12);
    ck_assert(!client->failed && peers.resumes == 1);
}

TEST_EACH(a_silent_workers_lease_is_held_until_it_is_given_back_or_the_worker_is_dead, 2) {
    start();
    submit(client, 10, 4, NULL);
    const Sent *first = reach_decode(DECODE, 0);
    generate(first, "ab");
    holders[DECODE].presence = PRESENCE_SILENT;
    scheduler_check(scheduler);
    expect_silence(); /* there is nowhere to go */

    join(DECODE_2, ROLE_DECODE);
    EXPECT(DECODE_2, vocabulary);
    EXPECT(DECODE, cancel);
    const Publish *publish = &EXPECT(CACHE, publish)->envelope.publish;
    ck_assert(publish->set_aside && !publish->release);
    const Sent *second = reach_decode(DECODE_2, 8);
    generate(first, "late");
    generate(second, "cd");
    ANSWER(second, decode_done, DECODE_LENGTH, 13);
    expect_release(second, 13, true);
    ck_assert_str_eq(client->content.data, "abcd");
    pass_seconds(2);
    expect_silence();

    dead[DECODE] = _i;
    if (!_i)
        ANSWER(first, decode_done, DECODE_CANCELLED, 15);
    scheduler_check(scheduler);
    expect_release(first, 0, false);
    expect_silence();
}

static void die(uint64_t peer, bool faulted, const Sent *job, const Sent *other) {
    holders[peer].record.note = (DeathNote){
        faulted, other ? 2 : 1, {job->envelope.request, other ? other->envelope.request : 0}};
    dead[peer] = true;
    scheduler_check(scheduler);
    expect_release(job, 0, false);
}

TEST_EACH(two_faults_fail_a_request_and_kills_do_not, 2) {
    start();
    join_decode(DECODE_2);
    join_decode(DECODE_3);
    submit(client, 10, 0, NULL);
    die(DECODE, _i, reach_decode(DECODE, 0), NULL);
    die(DECODE_2, _i, reach_decode(DECODE_2, 0), NULL);
    ck_assert(client->failed == _i && kills == 2 * !_i);
    if (_i)
        assert_contains(client->fault.error.text, "made the decode service fail twice");
    else
        ck_assert(!reach_decode(DECODE_3, 0)->envelope.decode_job.alone);
    expect_silence();
}

TEST(a_fault_in_a_batch_counts_against_nobody_but_each_runs_alone_for_a_while) {
    start();
    join_decode(DECODE_2);
    join_decode(DECODE_3);
    submit(client, 10, 0, NULL);
    const Sent *first = reach_decode(DECODE, 0);
    submit(&clients[1], 10, 0, NULL);
    die(DECODE, true, first, reach_decode(DECODE, 0));
    scheduler_cancel(scheduler, &clients[1]);
    sent_count = read_count + 1; /* leaves the first one's Acquire */

    const Sent *trial = reach_decode(DECODE_2, 0);
    ck_assert(trial->envelope.decode_job.alone);
    die(DECODE_2, true, trial, NULL);
    trial = reach_decode(DECODE_3, 0);
    ck_assert_int_eq(trial->envelope.decode_job.max_tokens, TRIAL_TOKENS);
    for (int i = 0; i < TRIAL_TOKENS; i++)
        generate(trial, "x");
    ANSWER(trial, decode_done, DECODE_LENGTH, 9 + TRIAL_TOKENS);
    expect_release(trial, 9 + TRIAL_TOKENS, true);
    ck_assert(!reach_decode(DECODE_3, 0)->envelope.decode_job.alone && !client->failed);
}

TEST(a_worker_that_leaves_hands_over_what_it_has_computed) {
    start();
    join_decode(DECODE_2);
    submit(client, 10, 0, NULL);
    const Sent *job = reach_decode(DECODE, 0);
    leave(DECODE);
    EXPECT(DECODE, cancel);
    generate(job, "abc");
    ANSWER(job, decode_done, DECODE_CANCELLED, 12);
    expect_release(job, 12, true);
    ck_assert_uint_eq(reach_decode(DECODE_2, 12)->ids.count, 13);
    scheduler_check(scheduler);
    EXPECT(DECODE, dismiss);
    ck_assert_str_eq(client->content.data, "abc");
}

TEST(the_last_of_a_role_stays_for_the_requests_that_were_running) {
    start();
    submit(client, 10, 1, NULL);
    const Sent *early = reach_decode(DECODE, 0);
    leave(PREFILL);
    leave(DECODE);
    submit(&clients[1], 10, 0, NULL);
    const Sent *late = reach_decode(DECODE, 0);
    leave(TOKENIZER);
    EXPECT(TOKENIZER, dismiss);
    generate(early, "a");
    ANSWER(early, decode_done, DECODE_LENGTH, 10);
    expect_release(early, 10, true);
    scheduler_check(scheduler);
    EXPECT(PREFILL, dismiss);
    ck_assert_uint_eq(EXPECT(DECODE, cancel)->envelope.request, late->envelope.request);
}

TEST(old_leases_are_abandoned_only_when_no_worker_can_hold_an_old_job) {
    take_lock(DECODE_2, ROLE_DECODE, PHASE_SERVING); /* paused, so it does not join */
    start();
    Envelope echo = {.which_body = Envelope_abandon_tag, .abandon.keep = peers.gateway};
    ck_assert(abandons[PREFILL] && abandons[DECODE]);
    deliver(PREFILL, &echo);
    deliver(DECODE, &echo);
    scheduler_check(scheduler);
    join_decode(DECODE_2);
    scheduler_check(scheduler);
    ck_assert_int_eq(abandons[CACHE], 0);
    deliver(DECODE_2, &echo);
    scheduler_check(scheduler);
    ck_assert_int_eq(abandons[CACHE], 1);
    submit(client, 10, 0, NULL);
    ck_assert_uint_eq(EXPECT(CACHE, acquire)->envelope.request >> 32, peers.gateway);
}

/* As a chat, whose prompt the tokenizer makes these bytes. */
static void submit_chat(Request request, const char *prompt, bool in_reasoning) {
    request.kind = PROMPT_CHAT;
    scheduler_submit(scheduler, &request, on_event, client);
    Envelope encoded = {.request = EXPECT(TOKENIZER, encode)->envelope.request,
                        .which_body = Envelope_encoded_tag,
                        .encoded.in_reasoning = in_reasoning};
    int32_t ids[32];
    for (size_t i = 0; prompt[i]; i++)
        ids[i] = (unsigned char)prompt[i];
    scheduler_receive(scheduler,
                      &(Message){TOKENIZER, &encoded, ids, strlen(prompt) * sizeof *ids});
}

/* Leaves the first two at decode, and the third paused. */
static void start_three_choices(const Sent *jobs[3]) {
    start();
    Request request = {.choices = 3, .max_tokens = 2, .sampling.seed = 7};
    buffer_add_text(&request.salt, "ours");
    submit_chat(request, "abc", false);
    for (int i = 0; i < 2; i++) {
        jobs[i] = EXPECT(CACHE, acquire);
        ck_assert_str_eq(jobs[i]->envelope.acquire.salt, "ours");
    }
    for (int i = 0; i < 2; i++) {
        ANSWER(jobs[i], lease, .cached = 2 * i);
        const Sent *prefill = EXPECT(PREFILL, prefill_job);
        ANSWER(prefill, prefill_done, .computed = 3);
        EXPECT(CACHE, publish);
        jobs[i] = EXPECT(DECODE, decode_job);
    }
}

TEST(choices_have_their_own_seeds_and_one_usage) {
    const Sent *jobs[3];
    start_three_choices(jobs);
    join(DECODE_2, ROLE_DECODE);
    EXPECT(DECODE_2, vocabulary);
    jobs[2] = reach_decode(DECODE_2, 2);
    uint64_t seeds[3];
    for (int i = 2; i >= 0; i--) {
        ck_assert(!client->finished);
        seeds[i] = jobs[i]->envelope.decode_job.sampling.seed;
        generate(jobs[i], "xy");
        ANSWER(jobs[i], decode_done, DECODE_LENGTH, 4);
    }
    ck_assert(seeds[0] == 7 && seeds[1] != 7 && seeds[2] != 7 && seeds[1] != seeds[2]);
    ck_assert(client->finished && client->choices_finished == 3);
    const Usage *usage = &client->usage;
    ck_assert(usage->prompt_tokens == 3 && usage->cached_tokens == 0 && usage->reply_tokens == 6);
}

TEST_EACH(a_failure_or_a_disconnect_ends_every_choice, 2) {
    const Sent *jobs[3];
    start_three_choices(jobs);
    if (_i) {
        ANSWER(jobs[0], failure, false, "no luck");
        expect_release(jobs[0], 0, false);
    } else {
        scheduler_cancel(scheduler, client);
        ck_assert_uint_eq(EXPECT(DECODE, cancel)->envelope.request, jobs[0]->envelope.request);
    }
    ck_assert_uint_eq(EXPECT(DECODE, cancel)->envelope.request, jobs[1]->envelope.request);
    ANSWER(jobs[1], decode_done, DECODE_CANCELLED, 3);
    expect_release(jobs[1], 3, true);
    ck_assert(client->failed == _i && !client->choices_finished);
    scheduler_free(scheduler);
}

TEST(a_choice_gives_way_to_another_request_and_goes_on_after_it) {
    const Sent *jobs[3];
    start_three_choices(jobs);
    ANSWER(jobs[1], generated, .tokens_count = 1, .tokens = {'\n'}, .replaces_stop = true);
    submit(&clients[1], 10, 1, NULL);
    const Sent *acquire = EXPECT(CACHE, acquire);
    ck_assert_uint_eq(EXPECT(DECODE, cancel)->envelope.request, jobs[1]->envelope.request);
    ANSWER(jobs[1], decode_done, DECODE_CANCELLED, 3);
    expect_release(jobs[1], 3, true);
    expect_silence();
    ANSWER(acquire, lease, .capacity = 11);
    const Sent *prefill = EXPECT(PREFILL, prefill_job);
    ANSWER(prefill, prefill_done, .computed = 10);
    EXPECT(CACHE, publish);
    const Sent *other = EXPECT(DECODE, decode_job);
    generate(other, "y");
    ANSWER(other, decode_done, DECODE_LENGTH, 10);
    expect_release(other, 10, true);
    const Sent *again = reach_decode(DECODE, 3);
    ck_assert(again->ids.count == 4 && again->envelope.decode_job.max_tokens == 1);
    ck_assert_int_eq(again->envelope.decode_job.replaced_stop, 3);
    ck_assert(again->envelope.decode_job.sampling.seed ==
              jobs[1]->envelope.decode_job.sampling.seed);
}

TEST(choices_give_up_their_room_to_a_request_that_has_none) {
    start();
    join_decode(DECODE_2);
    submit_chat((Request){.choices = 2}, "abc", false);
    EXPECT(CACHE, acquire);
    const Sent *second = &sent[read_count];
    ANSWER(second - 1, lease, .capacity = 99);
    ANSWER(second, lease, .capacity = 99);
    submit(&clients[1], 10, 1, NULL);
    read_count = sent_count;
    pass_seconds(1);
    ck_assert_uint_eq(EXPECT(PREFILL, cancel)->envelope.request, second->envelope.request);
    expect_silence();
}

TEST(a_later_choice_goes_behind_the_requests_that_wait) {
    start();
    submit(&clients[1], 10, 0, NULL);
    reach_decode(DECODE, 0);
    submit_chat((Request){.choices = 9, .max_tokens = 1}, "abc", false);
    const Sent *first = reach_decode(DECODE, 0);
    submit(&clients[2], 20, 0, NULL);
    const Sent *acquire = EXPECT(CACHE, acquire);
    generate(first, "x");
    ANSWER(first, decode_done, DECODE_LENGTH, 3);
    expect_release(first, 3, true);
    ck_assert_uint_gt(EXPECT(CACHE, acquire)->envelope.acquire.rank,
                      acquire->envelope.acquire.rank);
}

TEST(each_choice_takes_a_place_in_the_queue) {
    start();
    for (int i = 0; i < 3; i++)
        scheduler_submit(scheduler, &(Request){.choices = MAX_REQUESTS / 2}, on_event, &clients[i]);
    ck_assert(!clients[1].failed && clients[2].failed && clients[2].fault.kind == FAULT_BUSY);
}

static const struct {
    const char *prompt;
    bool in_reasoning;
    const char *constraint;
} budgets[] = {
    {"a<think>\n", true,
     "{\"thinking_budget\":4,\"may_think\":false,\"in_reasoning\":true,\"call_format\":\"xml\"}"},
    {"a", false,
     "{\"thinking_budget\":4,\"may_think\":true,\"in_reasoning\":false,\"call_format\":\"xml\"}"},
    {"a<think></think>\n\n", false, ""},
};

TEST_EACH(a_budget_follows_the_ids_if_the_reply_can_think, COUNT_OF(budgets)) {
    start();
    submit_chat((Request){.constraint = json_tokener_parse("{\"thinking_budget\": 4}")},
                budgets[_i].prompt, budgets[_i].in_reasoning);
    const Sent *job = reach_decode(DECODE, 0);
    ck_assert_int_eq(job->envelope.decode_job.constraint_bytes, strlen(budgets[_i].constraint));
    ck_assert_str_eq(job->payload.data + strlen(budgets[_i].prompt) * sizeof(int32_t),
                     budgets[_i].constraint);
}

TEST(reasoning_tokens_are_counted_up_to_the_closing_tag) {
    start();
    submit_chat((Request){0}, "<think>", true);
    const Sent *job = reach_decode(DECODE, 0);
    generate(job, "hm</think>42\x80");
    ANSWER(job, decode_done, DECODE_STOPPED, 19);
    ck_assert(client->usage.reasoning_tokens == 10 && client->usage.reply_tokens == 13);
}

TEST(missing_logprobs_fail_the_request) {
    start();
    submit_chat((Request){.logprobs = true}, "a", false);
    generate(reach_decode(DECODE, 0), "b");
    ck_assert(client->failed && client->fault.kind == FAULT_INTERNAL);
    EXPECT(DECODE, cancel);
}
