/* The ledger over pretend pools, in which a page entry or a slot holds a hash of its prefix. */
#include "backend/batch.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "base/random.h"
#include "services/cache/ledger.h"
#include "tests/unit/unit.h"

enum { MOST_PAGES = 256, MOST_SLOTS = 32, CLIENTS = 6 };

typedef struct {
    IdList ids;
    Lease lease;
    enum { IDLE, WAITING, LEASED, PREFILLED } stage;
} Client;

static struct {
    LedgerConfig config;
    Ledger *ledger;
    uint64_t pages[MOST_PAGES][PAGE_TOKENS], slots[MOST_SLOTS];
    Client clients[CLIENTS];
} world;

static void on_lease(void *context, uint64_t request, const Lease *lease) {
    (void)context;
    ck_assert_int_eq(world.clients[request].stage, WAITING);
    world.clients[request].lease = *lease;
    world.clients[request].stage = LEASED;
}

static void open_world(LedgerConfig config) {
    world.config = config;
    world.ledger = ledger_new(&config, on_lease, NULL);
}

static void acquire(int c, int room, int snapshot) {
    Client *client = &world.clients[c];
    client->stage = WAITING;
    Acquire message = {(int)client->ids.count + room, snapshot > 0, {snapshot}};
    ledger_acquire(world.ledger, c, &message, client->ids.ids, (int)client->ids.count);
}

/* Checks all before `from`, and computes the rest. */
static void compute(const Client *client, int from, int state_slot) {
    const Lease *lease = &client->lease;
    uint64_t hash = 0;
    for (int i = 0; i < (int)client->ids.count; i++) {
        uint64_t *entry = &world.pages[lease->pages[i / PAGE_TOKENS]][i % PAGE_TOKENS];
        hash = random_at(hash, client->ids.ids[i]);
        REQUIRE(i >= from || *entry == hash);
        REQUIRE(i != from - 1 || !world.config.hybrid || world.slots[state_slot] == hash);
        *entry = hash;
        for (size_t s = 0; client->stage == LEASED && s < lease->snapshots_count; s++)
            if (lease->snapshots[s].position == i + 1)
                world.slots[lease->snapshots[s].slot] = hash;
    }
    world.slots[lease->slot] = hash;
}

static void prefill(int c) {
    Client *client = &world.clients[c];
    const Lease *lease = &client->lease;
    ck_assert_int_eq(client->stage, LEASED);
    ck_assert_int_lt(lease->cached, client->ids.count);
    if (lease->partial_page >= 0)
        memcpy(world.pages[lease->pages[lease->cached / PAGE_TOKENS]],
               world.pages[lease->partial_page], sizeof world.pages[0]);
    compute(client, lease->cached, lease->source_slot);
    client->stage = PREFILLED;
    ledger_publish(world.ledger, c, &(Publish){0}, client->ids.ids, (int)client->ids.count);
}

static void release(int c) {
    Client *client = &world.clients[c];
    int computed = client->stage == PREFILLED ? (int)client->ids.count : 0;
    client->stage = IDLE;
    ledger_publish(world.ledger, c, &(Publish){true, computed > 0}, client->ids.ids, computed);
}

static void add_run(IdList *ids, int32_t id, int count) {
    for (int i = 0; i < count; i++)
        ids_push(ids, id);
}

/* Fills the room, and scribbles past it as a rejected draft does. */
static void decode(int c, int32_t id) {
    Client *client = &world.clients[c];
    int from = (int)client->ids.count, capacity = client->lease.capacity;
    add_run(&client->ids, id, capacity - from);
    compute(client, from, client->lease.slot);
    for (int i = capacity; i < capacity + MAX_TREE_NODES; i++)
        world.pages[client->lease.pages[i / PAGE_TOKENS]][i % PAGE_TOKENS] = 0;
    release(c);
}

/* A whole request, whose reply is then dropped from the history. Gives the tokens cached. */
static int serve(int c, int snapshot) {
    size_t count = world.clients[c].ids.count;
    acquire(c, 40, snapshot);
    prefill(c);
    decode(c, 999);
    world.clients[c].ids.count = count;
    return world.clients[c].lease.cached;
}

static void close_world(void) {
    for (int c = 0; c < CLIENTS; c++) {
        release(c);
        ids_free(&world.clients[c].ids);
    }
    ck_assert_int_eq(ledger_spare_pages(world.ledger), world.config.pages);
    ck_assert_int_eq(ledger_spare_slots(world.ledger), world.config.slots);
    ledger_free(world.ledger);
}

TEST(a_dense_prefix_is_reused_to_the_token) {
    open_world((LedgerConfig){32, 4, .hybrid = false, .reuse = true});
    IdList *ids = &world.clients[0].ids;
    add_run(ids, 1, 150);
    ck_assert_int_eq(serve(0, 0), 0);
    ck_assert_int_eq(serve(0, 0), 149);
    ids->ids[70] = 2;
    ck_assert_int_eq(serve(0, 0), 70);
    ids->ids[70] = 1;
    ck_assert_int_eq(serve(0, 0), 149);
    close_world();
}

TEST(a_hybrid_prefix_is_reused_to_a_snapshot) {
    open_world((LedgerConfig){32, 8, .hybrid = true, .reuse = true});
    IdList *ids = &world.clients[0].ids;
    add_run(ids, 1, 300);
    ck_assert_int_eq(serve(0, 100), 0);
    ids->ids[200] = 2;
    ck_assert_int_eq(serve(0, 100), 100);
    ids->ids[200] = 3;
    ck_assert_int_eq(serve(0, 100), 200); /* where prompts were seen to part */
    add_run(ids, 999, 41);
    ck_assert_int_eq(serve(0, 100), 340); /* the end of the last reply */
    close_world();
}

TEST_EACH(nothing_is_reused_when_the_cache_is_off, 2) {
    open_world((LedgerConfig){32, 8, .hybrid = _i, .reuse = false});
    add_run(&world.clients[0].ids, 1, 150);
    ck_assert_int_eq(serve(0, 100) + serve(0, 100), 0);
    close_world();
}

TEST(interleaved_conversations_each_keep_their_snapshot) {
    open_world((LedgerConfig){MOST_PAGES, 12, .hybrid = true, .reuse = true});
    for (int turn = 0; turn < 25; turn++) {
        for (int c = 0; c < 4; c++) {
            IdList *ids = &world.clients[c].ids;
            int parted = (int)ids->count;
            add_run(ids, c, 60 + 10 * c);
            int snapshot = (int)ids->count;
            add_run(ids, 500, 3);
            ck_assert_int_eq(serve(c, snapshot), parted);
            ids->count = snapshot;
        }
    }
    close_world();
}

TEST(full_pools_make_requests_wait_in_order) {
    open_world((LedgerConfig){ledger_least_pages(600), 4, .hybrid = true, .reuse = true});
    for (int c = 0; c < 3; c++) {
        add_run(&world.clients[c].ids, c, c < 2 ? 400 : 1);
        acquire(c, 1, 0);
    }
    ck_assert_int_eq(world.clients[1].stage, WAITING);
    ck_assert_int_eq(world.clients[2].stage, WAITING); /* though it would fit */
    release(0);
    ck_assert_int_eq(world.clients[1].stage, LEASED);
    ck_assert_int_eq(world.clients[2].stage, LEASED);
    close_world();
}

static void ask_at_random(int c, Random *random) {
    IdList *ids = &world.clients[c].ids, next = {0};
    const IdList *model = &world.clients[random_below(random, CLIENTS)].ids;
    size_t kept = random_below(random, 2) ? model->count : (size_t)random_below(random, 500);
    ids_add(&next, model->ids, MIN(kept, MIN(model->count, 500)));
    add_run(&next, random_below(random, 3), 1 + random_below(random, 100));
    ids_free(ids);
    *ids = next;
    acquire(c, random_below(random, 100), random_below(random, (int)ids->count));
}

TEST_EACH(no_order_of_events_gives_wrong_data_a_stall_or_a_leak, 16) {
    Random random = {.seed = _i};
    open_world((LedgerConfig){ledger_least_pages(700) + _i / 2 * 5, LEAST_SLOTS + _i / 2 * 2,
                              .hybrid = _i % 2, .reuse = true});
    int cached = 0;
    for (int step = 0; step < 3000; step++) {
        int c = random_below(&random, CLIENTS), holding = 0, waiting = 0;
        Client *client = &world.clients[c];
        if (client->stage == IDLE) {
            ask_at_random(c, &random);
        } else if (random_below(&random, 12) == 0) {
            release(c);
        } else if (client->stage == LEASED) {
            cached += client->lease.cached;
            prefill(c);
        } else if (client->stage == PREFILLED) {
            decode(c, random_below(&random, 3));
        }
        for (c = 0; c < CLIENTS; c++) {
            holding += world.clients[c].stage >= LEASED;
            waiting += world.clients[c].stage == WAITING;
        }
        ck_assert(holding > 0 || waiting == 0);
    }
    ck_assert_int_gt(cached, 1000);
    close_world();
}
