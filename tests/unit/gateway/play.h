/* Plays the other four services, and the clients, for the tests of the scheduler. */
#pragma once

#include "services/gateway/sched/scheduler.h"
#include "tests/unit/unit.h"

enum {
    TOKENIZER = 1,
    CACHE,
    PREFILL,
    DECODE,
    PREFILL_2,
    DECODE_2,
    DECODE_3,
    TOKENIZER_2,
    CACHE_2,
    PEERS
};
enum { CONTEXT = 5000, EOS = 128, VOCABULARY = 129, BATCH = 2 }; /* below EOS, id = byte */

typedef struct {
    uint64_t peer;
    Envelope envelope;
    IdList ids;
    Buffer payload;
} Sent;

typedef struct {
    Buffer content;
    bool accepted, finished, failed;
    Finish finish;
    Usage usage;
    Fault fault;
    int sent_before_end, choices_finished;
    Buffer stop;
} Client;

extern Peers peers;
extern Scheduler *scheduler;
extern Sent sent[MAX_ADMITTED + 8];
extern int sent_count, read_count;
extern bool dead[PEERS];
extern Holder holders[PEERS]; /* of those with a boot id */
extern int abandons[PEERS], kills;
extern Client clients[MAX_ADMITTED + 1], *const client;

#define EXPECT(peer, body) expect(peer, Envelope_##body##_tag)
#define ANSWER(to, body, ...)                                                                      \
    deliver((to)->peer, &(Envelope){.request = (to)->envelope.request,                             \
                                    .which_body = Envelope_##body##_tag,                           \
                                    .body = {__VA_ARGS__}})

void on_event(void *listener, const Event *event);
const Sent *expect(uint64_t peer, pb_size_t body);
void expect_silence(void);
void expect_release(const Sent *job, size_t ids, bool slot_is_current);
void deliver(uint64_t peer, const Envelope *envelope);
void take_lock(uint64_t peer, Role role, ServicePhase phase);
void join_as(uint64_t peer, Role role, const char *build);
void join(uint64_t peer, Role role);
void send_vocabulary_as(uint64_t peer, int32_t stop_token, size_t missing_bytes);
void send_vocabulary(size_t missing_bytes);
void start_alone(int decode_workers);
void join_decode(uint64_t peer);
void start(void);
void submit(Client *sender, int prompt_length, int max_tokens, const char *stop);
const Sent *reach_prefill(uint64_t worker, int cached);
void finish_prefill(int cached);
const Sent *reach_decode(uint64_t worker, int cached);
void generate(const Sent *job, const char *text);
void pass_seconds(int seconds);
void leave(uint64_t peer);

/* Leaves the first two clients in the batch, and the next two waiting for a place. */
void fill_the_batch(const Sent *running[BATCH]);
