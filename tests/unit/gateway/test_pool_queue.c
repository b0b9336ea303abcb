/* Here a text's ids are its bytes, and an input's result is the sum of its ids. */
#include "play.h"
#include "services/gateway/sched/pool_queue.h"

enum { ROWS = 32, LONGEST = 40, MOST_INPUTS = 300 };

static float results[8][MOST_INPUTS];

static void start_pooling(void) {
    start();
    peers.model.task = TASK_EMBED;
    peers.model.width = 1;
    peers.model.pool_rows = ROWS;
}

/* Input i is `length` times the id 1 + i % 100. */
static void submit_texts(int c, int count, int length, int priority) {
    Request request = {.kind = PROMPT_POOLED,
                       .priority = priority,
                       .inputs = {count, .settings.max_tokens = LONGEST,
                                  .lengths = xcalloc(count, sizeof(uint32_t)), .width = 1,
                                  .values = results[c]}};
    for (int i = 0; i < count; i++) {
        request.inputs.lengths[i] = length;
        memset(buffer_extend(&request.inputs.texts, length), 1 + i % 100, length);
    }
    scheduler_submit(scheduler, &request, on_event, &clients[c]);
}

static void reply(const Sent *to, pb_size_t body, Buffer *payload) {
    Envelope envelope = {.request = to->envelope.request, .which_body = body};
    scheduler_receive(scheduler, &(Message){to->peer, &envelope, payload->data, payload->length});
    buffer_free(payload);
}

static void encode(const Sent *piece) {
    int count = piece->envelope.encode_batch.count;
    const uint32_t *lengths = (const uint32_t *)piece->payload.data;
    Buffer payload = {0};
    for (int i = 0; i < count; i++) {
        int32_t length = lengths[i] > LONGEST ? 0 : lengths[i];
        buffer_add(&payload, &(InputHeader){length, length, lengths[i]}, sizeof(InputHeader));
    }
    const char *text = (const char *)(lengths + count);
    for (int i = 0; i < count; text += lengths[i++])
        for (uint32_t at = 0; at < lengths[i] && lengths[i] <= LONGEST; at++)
            buffer_add(&payload, &(int32_t){text[at]}, sizeof(int32_t));
    reply(piece, Envelope_encoded_batch_tag, &payload);
}

static void submit_encoded(int c, int count, int length, int priority) {
    submit_texts(c, count, length, priority);
    encode(EXPECT(TOKENIZER, encode_batch));
}

static void compute(const Sent *pass) {
    PackedInputs inputs;
    ck_assert(inputs_unpack(pass->payload.data, pass->payload.length, pass->envelope.pool_job.count,
                            &inputs));
    ck_assert(inputs.tokens <= ROWS || inputs.count == 1);
    Buffer payload = {0};
    for (int i = 0; i < inputs.count; i++) {
        float sum = 0;
        for (int at = 0; at < inputs.headers[i].length; at++)
            sum += *inputs.ids++;
        buffer_add(&payload, &sum, sizeof sum);
    }
    reply(pass, Envelope_pooled_tag, &payload);
}

static void serve_the_rest(void) {
    while (read_count < sent_count) {
        const Sent *next = &sent[read_count++];
        (next->envelope.which_body == Envelope_pool_job_tag ? compute : encode)(next);
    }
    ck_assert(scheduler_is_idle(scheduler));
}

static void check_results(int c, int count, int length) {
    ck_assert(clients[c].finished && clients[c].usage.prompt_tokens == count * length);
    for (int i = 0; i < count; i++)
        ck_assert_float_eq(results[c][i], length * (1 + i % 100));
}

TEST(inputs_go_in_bounded_pieces_and_passes_to_every_worker) {
    start_pooling();
    join(PREFILL_2, ROLE_PREFILL);
    submit_texts(0, MOST_INPUTS, 10, 0);
    for (int left = MOST_INPUTS; left > 0; left -= PIECE_INPUTS) {
        const Sent *piece = EXPECT(TOKENIZER, encode_batch);
        ck_assert_int_eq(piece->envelope.encode_batch.count, MIN(left, PIECE_INPUTS));
        expect_silence();
        encode(piece);
    }
    const Sent *passes[2 * WORKER_PASSES];
    for (int i = 0; i < 2 * WORKER_PASSES; i++)
        passes[i] = EXPECT(i % 2 ? PREFILL_2 : PREFILL, pool_job);
    expect_silence();
    for (int i = 2 * WORKER_PASSES - 1; i >= 0; i--)
        compute(passes[i]);
    serve_the_rest();
    check_results(0, MOST_INPUTS, 10);
}

TEST(pieces_go_to_a_busy_tokenizer_by_rank) {
    start_pooling();
    for (int c = 0; c < TOKENIZER_PIECES + 2; c++)
        submit_texts(c, 1 + c, 1, c > TOKENIZER_PIECES ? -1 : 0);
    const Sent *first = EXPECT(TOKENIZER, encode_batch);
    read_count += TOKENIZER_PIECES - 1;
    expect_silence();
    encode(first);
    ck_assert_int_eq(EXPECT(TOKENIZER, encode_batch)->envelope.encode_batch.count,
                     TOKENIZER_PIECES + 2);
}

TEST(small_requests_share_a_pass_and_pass_a_corpus_after_the_urgent) {
    start_pooling();
    submit_encoded(0, 20, ROWS + 1, 0);
    const Sent *first = EXPECT(PREFILL, pool_job), *second = EXPECT(PREFILL, pool_job);
    for (int c = 1; c <= 4; c++)
        submit_encoded(c, c, 2, c == 4 ? -1 : 0);
    compute(first);
    const Sent *urgent = EXPECT(PREFILL, pool_job);
    compute(second);
    const Sent *shared = EXPECT(PREFILL, pool_job);
    ck_assert(urgent->envelope.pool_job.count == 4 && shared->envelope.pool_job.count == 1 + 2 + 3);
    submit_encoded(5, 2, 2, 0);
    compute(urgent);
    compute(shared);
    ck_assert_int_eq(sent[read_count].envelope.pool_job.count, 1); /* the corpus goes on */
    for (int c = 1; c <= 4; c++)
        check_results(c, c, 2);
    serve_the_rest();
    check_results(0, 20, ROWS + 1);
}

TEST(a_corpus_has_a_turn_among_urgent_requests) {
    start_pooling();
    submit_encoded(0, 3, ROWS, 0);
    const Sent *first = EXPECT(PREFILL, pool_job);
    EXPECT(PREFILL, pool_job);
    submit_encoded(1, 100, ROWS / 2, -1);
    pass_seconds(AGEING_MS / 1000);
    compute(first);
    ck_assert_int_eq(EXPECT(PREFILL, pool_job)->envelope.pool_job.count, 1);
}

TEST_EACH(a_bad_input_is_refused_by_its_index_before_any_is_computed, 2) {
    start_pooling();
    Request request = {.kind = PROMPT_POOLED,
                       .inputs = {3, .settings.max_tokens = LONGEST, .width = 1,
                                  .lengths = xmemdup((uint32_t[]){1, 1, _i ? 0 : 41}, 12)}};
    memset(buffer_extend(&request.inputs.texts, 43), 1, 43);
    scheduler_submit(scheduler, &request, on_event, client);
    serve_the_rest();
    ck_assert_int_eq(sent[sent_count - 1].envelope.which_body, Envelope_encode_batch_tag);
    ck_assert_int_eq(client->fault.kind, _i ? FAULT_INVALID : FAULT_CONTEXT);
    ck_assert_str_eq(client->fault.field, "input[2]");
}

TEST(a_client_that_leaves_gets_no_more_passes) {
    start_pooling();
    submit_encoded(0, 20, ROWS, 0);
    int sent_before = sent_count;
    scheduler_cancel(scheduler, client);
    serve_the_rest();
    ck_assert(sent_count == sent_before && !client->finished && !client->failed);
}

TEST_EACH(work_goes_on_from_a_service_that_is_dead_or_silent, 2) {
    start_pooling();
    submit_texts(0, 20, 10, 0);
    EXPECT(TOKENIZER, encode_batch);
    join(TOKENIZER_2, ROLE_TOKENIZER);
    EXPECT(TOKENIZER_2, ask_vocabulary);
    send_vocabulary_as(TOKENIZER_2, EOS, 0);
    holders[TOKENIZER].presence = _i ? PRESENCE_SILENT : PRESENCE_DEAD;
    scheduler_check(scheduler);
    encode(EXPECT(TOKENIZER_2, encode_batch));
    const Sent *lost = EXPECT(PREFILL, pool_job);
    compute(EXPECT(PREFILL, pool_job));
    EXPECT(PREFILL, pool_job);
    holders[PREFILL].presence = _i ? PRESENCE_SILENT : PRESENCE_DEAD;
    scheduler_check(scheduler);
    join(PREFILL_2, ROLE_PREFILL);
    compute(lost); /* too late */
    serve_the_rest();
    check_results(0, 20, 10);
    ck_assert_int_eq(peers.resumes, 3);
}

TEST(a_request_whose_workers_stay_away_fails) {
    start_pooling();
    submit_encoded(0, 1, 1, 0);
    dead[PREFILL] = true;
    pass_seconds(2);
    ck_assert(client->fault.kind == FAULT_UNAVAILABLE && scheduler_is_idle(scheduler));
}

TEST(a_failure_of_a_shared_pass_reaches_only_the_request_that_causes_it) {
    start_pooling();
    submit_encoded(0, 2, ROWS, 0);
    const Sent *first = EXPECT(PREFILL, pool_job), *second = EXPECT(PREFILL, pool_job);
    submit_encoded(1, 1, 1, 0);
    submit_encoded(2, 2, 1, 0);
    compute(first);
    compute(second);
    const Sent *shared = EXPECT(PREFILL, pool_job);
    ANSWER(shared, failure, .text = "no");
    const Sent *alone = EXPECT(PREFILL, pool_job);
    ANSWER(alone, failure, .text = "no");
    serve_the_rest();
    ck_assert(clients[1].failed && clients[1].fault.kind == FAULT_INTERNAL);
    check_results(2, 2, 1);
}

TEST(a_request_that_faults_two_workers_fails) {
    start_pooling();
    submit_encoded(0, 1, 1, 0);
    join(PREFILL_2, ROLE_PREFILL);
    for (int i = 0; i < 2; i++) {
        const Sent *pass = EXPECT(i ? PREFILL_2 : PREFILL, pool_job);
        holders[pass->peer].record.note = (DeathNote){true, 1, {pass->envelope.request}};
        dead[pass->peer] = true;
        scheduler_check(scheduler);
    }
    assert_contains(client->fault.error.text, "made the prefill service fail twice");
}

TEST(a_request_fails_if_the_model_comes_back_as_another) {
    start_pooling();
    submit_texts(0, 1, 1, 0);
    const Sent *piece = EXPECT(TOKENIZER, encode_batch);
    peers.model.width = 2;
    encode(piece);
    expect_silence();
    ck_assert(client->fault.kind == FAULT_UNAVAILABLE && scheduler_is_idle(scheduler));

    peers.model.width = 1;
    peers.model.task = TASK_RERANK;
    submit_texts(1, 1, 1, 0);
    expect_silence();
    assert_contains(clients[1].fault.error.text, "replaced");
}
