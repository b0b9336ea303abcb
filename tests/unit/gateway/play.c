#include "play.h"

#include "base/version.h"

Peers peers;
Scheduler *scheduler;
Sent sent[MAX_ADMITTED + 8];
int sent_count, read_count;
bool dead[PEERS];
Holder holders[PEERS];
int abandons[PEERS], kills;
Client clients[MAX_ADMITTED + 1], *const client = clients;

static bool record(void *context, uint64_t peer, const Envelope *envelope, const void *payload,
                   size_t bytes) {
    (void)context;
    if (dead[peer])
        return false;
    if (envelope->which_body == Envelope_abandon_tag) {
        ck_assert_uint_eq(envelope->abandon.keep, peers.gateway);
        return ++abandons[peer];
    }
    if (envelope->which_body == Envelope_welcome_tag)
        return true;
    REQUIRE(sent_count < (int)COUNT_OF(sent));
    Sent *entry = &sent[sent_count++];
    *entry = (Sent){.peer = peer, .envelope = *envelope};
    buffer_add(&entry->payload, payload, bytes);
    if (envelope->which_body == Envelope_decode_job_tag)
        bytes -= (size_t)envelope->decode_job.constraint_bytes;
    ids_add(&entry->ids, payload, bytes / sizeof(int32_t));
    return true;
}

static Holder look(void *context, Role role, uint64_t peer) {
    (void)context, (void)role;
    Holder holder = holders[peer];
    if (dead[peer])
        holder.presence = PRESENCE_DEAD;
    return holder;
}

static Holder *list(void *context, int *count) {
    (void)context;
    Holder *living = xcalloc(PEERS, sizeof *living);
    *count = 0;
    for (int peer = 0; peer < PEERS; peer++)
        if (holders[peer].record.boot_id && !dead[peer])
            living[(*count)++] = holders[peer];
    return living;
}

static void note_kill(void *context, const Holder *victim) {
    (void)context, (void)victim;
    kills++;
}

void on_event(void *listener, const Event *event) {
    Client *receiver = listener;
    ck_assert(!receiver->finished && !receiver->failed);
    receiver->accepted |= event->kind == EVENT_ACCEPTED;
    receiver->sent_before_end = sent_count;
    for (size_t i = 0; event->pieces && i < event->pieces->count; i++)
        buffer_add_text(&receiver->content, event->pieces->items[i].text.data);
    receiver->choices_finished += event->kind == EVENT_FINISHED;
    if (event->kind == EVENT_FINISHED && event->usage) {
        buffer_add(&receiver->stop, event->stop.data, event->stop.length);
        receiver->finished = true;
        receiver->finish = event->finish;
        receiver->usage = *event->usage;
    } else if (event->kind == EVENT_POOLED) {
        ck_assert(!receiver->accepted); /* it is the only event */
        receiver->finished = true;
        receiver->usage = *event->usage;
    } else if (event->kind == EVENT_FAILED) {
        receiver->failed = true;
        receiver->fault = *event->fault;
    }
}

const Sent *expect(uint64_t peer, pb_size_t body) {
    ck_assert_int_lt(read_count, sent_count);
    const Sent *next = &sent[read_count++];
    ck_assert_int_eq(next->envelope.which_body, body);
    ck_assert_uint_eq(next->peer, peer);
    return next;
}

void expect_silence(void) {
    ck_assert_int_eq(read_count, sent_count);
}

void expect_release(const Sent *job, size_t ids, bool slot_is_current) {
    const Sent *publish = EXPECT(CACHE, publish);
    ck_assert_uint_eq(publish->envelope.request, job->envelope.request);
    ck_assert(publish->envelope.publish.release);
    ck_assert_int_eq(publish->envelope.publish.slot_is_current, slot_is_current);
    ck_assert_uint_eq(publish->ids.count, ids);
}

void deliver(uint64_t peer, const Envelope *envelope) {
    scheduler_receive(scheduler, &(Message){.peer = peer, .envelope = envelope});
}

void take_lock(uint64_t peer, Role role, ServicePhase phase) {
    holders[peer] = (Holder){role, PRESENCE_LIVE, {.boot_id = peer, .phase = phase}};
}

void join_as(uint64_t peer, Role role, const char *build) {
    take_lock(peer, role, PHASE_SERVING);
    Envelope envelope = {
        .which_body = Envelope_hello_tag,
        .hello = {.role = role, .max_batch = BATCH, .model = {"cpu", CONTEXT, 2 * VOCABULARY}}};
    snprintf(envelope.hello.version, sizeof envelope.hello.version, "%s", coppice_version);
    snprintf(envelope.hello.build, sizeof envelope.hello.build, "%s", build);
    deliver(peer, &envelope);
}

void join(uint64_t peer, Role role) {
    join_as(peer, role, coppice_build);
}

void send_vocabulary_as(uint64_t peer, int32_t stop_token, size_t missing_bytes) {
    struct {
        uint32_t offsets[VOCABULARY + 1];
        char special[VOCABULARY], bytes[VOCABULARY];
    } __attribute__((packed)) table = {0};
    for (int id = 0; id < VOCABULARY; id++)
        table.offsets[id + 1] = (uint32_t)id + 1, table.bytes[id] = (char)id;
    Envelope envelope = {.which_body = Envelope_vocabulary_tag,
                         .vocabulary = {.count = VOCABULARY,
                                        .has_reasoning = true,
                                        .stop_tokens_count = 1,
                                        .stop_tokens = {stop_token}}};
    scheduler_receive(scheduler, &(Message){peer, &envelope, &table, sizeof table - missing_bytes});
}

void send_vocabulary(size_t missing_bytes) {
    send_vocabulary_as(TOKENIZER, EOS, missing_bytes);
}

void start_alone(int decode_workers) {
    log_configure("gateway", LOG_ERROR);
    peers_init(
        &peers, &(Transport){record, look, list, note_kill, NULL},
        &(Options){.prefill_workers = 1, .decode_workers = decode_workers, .hang_timeout = 1});
    scheduler = scheduler_new(&peers);
}

void join_decode(uint64_t peer) {
    join(peer, ROLE_DECODE);
    ck_assert_int_eq(EXPECT(peer, vocabulary)->envelope.vocabulary.count, VOCABULARY);
    join(peer, ROLE_DECODE); /* a later Hello */
    expect_silence();
}

void start(void) {
    start_alone(1);
    join(TOKENIZER, ROLE_TOKENIZER);
    EXPECT(TOKENIZER, ask_vocabulary);
    send_vocabulary(0);
    join(CACHE, ROLE_CACHE);
    join(PREFILL, ROLE_PREFILL);
    join_decode(DECODE);
}

void submit(Client *sender, int prompt_length, int max_tokens, const char *stop) {
    Request request = {.kind = PROMPT_IDS, .max_tokens = max_tokens};
    for (int i = 0; i < prompt_length; i++)
        ids_push(&request.ids, 'p');
    if (stop)
        buffer_add_text(&request.stops.items[request.stops.count++], stop);
    scheduler_submit(scheduler, &request, on_event, sender);
}

const Sent *reach_prefill(uint64_t worker, int cached) {
    const Sent *acquire = EXPECT(CACHE, acquire);
    ANSWER(acquire, lease, .cached = cached, .capacity = acquire->envelope.acquire.capacity);
    return EXPECT(worker, prefill_job);
}

void finish_prefill(int cached) {
    const Sent *job = reach_prefill(PREFILL, cached);
    ANSWER(job, prefill_done, .computed = (int)job->ids.count, .device_ms = 8);
    const Sent *publish = EXPECT(CACHE, publish);
    ck_assert(!publish->envelope.publish.release);
    ck_assert_uint_eq(publish->ids.count, job->ids.count);
}

const Sent *reach_decode(uint64_t worker, int cached) {
    finish_prefill(cached);
    return EXPECT(worker, decode_job);
}

void generate(const Sent *job, const char *text) {
    Envelope envelope = {
        .request = job->envelope.request,
        .which_body = Envelope_generated_tag,
        .generated = {.rounds = 1, .drafted = 3, .accepted = 2, .draft_ms = 1, .verify_ms = 5}};
    for (; *text; text++)
        envelope.generated.tokens[envelope.generated.tokens_count++] = (unsigned char)*text;
    deliver(job->peer, &envelope);
}

void pass_seconds(int seconds) {
    for (int i = 0; i < seconds * 1000 / CHECK_MS; i++)
        scheduler_check(scheduler);
}

void leave(uint64_t peer) {
    Envelope envelope = {.which_body = Envelope_hello_tag,
                         .hello = peers_find(&peers, peer)->hello};
    envelope.hello.leaving = true;
    deliver(peer, &envelope);
}

void fill_the_batch(const Sent *running[BATCH]) {
    start();
    for (int i = 0; i < BATCH + 2; i++) {
        submit(&clients[i], 10 + i, 4, NULL);
        finish_prefill(0);
        if (i < BATCH)
            generate(running[i] = EXPECT(DECODE, decode_job), "ab");
    }
    expect_silence();
}
