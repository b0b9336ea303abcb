#include "world.h"

#include "base/memory.h"
#include "service/rank.h"
#include "tests/unit/unit.h"

World world;

static void on_lease(void *context, uint64_t request, const Lease *lease) {
    (void)context;
    Client *client = &world.clients[(uint32_t)request];
    if (!lease) {
        ck_assert(client->stage >= LEASED && !client->is_reclaimed);
        client->is_reclaimed = true;
        return;
    }
    if (client->stage == PREFILLED) {
        size_t known = client->lease.pages_count * sizeof *lease->pages;
        ck_assert_mem_eq(lease->pages, client->lease.pages, known);
        client->lease = *lease;
        return;
    }
    client->has_news = client->stage == LEASED;
    if (client->has_news) {
        client->news = *lease;
        return;
    }
    ck_assert_int_eq(client->stage, WAITING);
    ck_assert_int_lt(lease->cached, client->ids.count);
    client->lease = *lease;
    client->computed = lease->cached;
    client->stage = LEASED;
}

void open_world(LeaseConfig config) {
    world.config = config;
    world.leases = leases_new(&config, on_lease, NULL);
}

void acquire_with(int c, Acquire message) {
    Client *client = &world.clients[c];
    client->stage = WAITING;
    client->is_reclaimed = false;
    client->computed = 0;
    message.salt[0] = client->tenant;
    message.rank = client->rank;
    message.busy_leases = world.busy_leases;
    leases_acquire(world.leases, c, &message, client->ids.ids, (int)client->ids.count);
}

void acquire_at(int c, int room, const int32_t *snapshots, int count) {
    Acquire message = {.capacity = (int)world.clients[c].ids.count + room,
                       .snapshot_positions_count = (pb_size_t)count};
    memcpy(message.snapshot_positions, snapshots, count * sizeof *snapshots);
    acquire_with(c, message);
}

void acquire(int c, int room, int snapshot) {
    acquire_at(c, room, &snapshot, snapshot > 0);
}

void extend(int c, int room) {
    leases_extend(world.leases, c, (int)world.clients[c].ids.count + room);
}

/* Checks all that the client has computed, and goes on to `end`. */
static void compute(Client *client, int end) {
    const Lease *lease = &client->lease;
    int from = client->computed, slot = from == lease->cached ? lease->source_slot : lease->slot;
    uint64_t hash = (uint64_t)client->tenant;
    for (int i = 0; i < end; i++) {
        uint64_t *entry = &world.pages[lease->pages[i / PAGE_TOKENS]][i % PAGE_TOKENS];
        hash = random_at(hash, client->ids.ids[i]);
        REQUIRE(i >= from || *entry == hash);
        REQUIRE(i != from - 1 || !world.config.hybrid || world.slots[slot] == hash);
        if (i >= from)
            *entry = hash;
        for (size_t s = 0; i >= from && s < lease->snapshots_count; s++)
            if (lease->snapshots[s].position == i + 1)
                world.slots[lease->snapshots[s].slot] = hash;
    }
    world.slots[lease->slot] = hash;
    client->computed = end;
}

void hear_news(Client *client) {
    if (client->has_news) {
        client->lease.snapshots_count = client->news.snapshots_count;
        memcpy(client->lease.snapshots, client->news.snapshots, sizeof client->news.snapshots);
    }
    client->has_news = false;
}

void prefill_chunk(int c, int rows) {
    Client *client = &world.clients[c];
    const Lease *lease = &client->lease;
    int start = client->computed, end = MIN(start + rows, (int)client->ids.count);
    ck_assert_int_eq(client->stage, LEASED);
    if (start == lease->cached && lease->partial_page >= 0)
        memcpy(world.pages[lease->pages[lease->cached / PAGE_TOKENS]],
               world.pages[lease->partial_page], sizeof world.pages[0]);
    compute(client, end);
    world.prefilled += end - start;
    for (size_t s = 0; s < lease->snapshots_count; s++) {
        int position = lease->snapshots[s].position;
        if (position > start && position <= end)
            leases_publish(world.leases, c, &(Publish){.slot_is_current = true}, client->ids.ids,
                           position);
    }
    if (end == (int)client->ids.count)
        client->stage = PREFILLED;
    leases_publish(world.leases, c, &(Publish){0}, client->ids.ids, end);
}

void prefill(int c) {
    hear_news(&world.clients[c]);
    prefill_chunk(c, MOST_PAGES * PAGE_TOKENS);
}

void release(int c) {
    Client *client = &world.clients[c];
    bool is_current = client->stage >= LEASED && client->computed > client->lease.cached;
    client->stage = IDLE;
    leases_publish(world.leases, c, &(Publish){.release = true, .slot_is_current = is_current},
                   client->ids.ids, client->computed);
}

void add_run(IdList *ids, int32_t id, int count) {
    for (int i = 0; i < count; i++)
        ids_push(ids, id);
}

/* Fills the room, and scribbles past it as a rejected draft does. */
void decode(int c, int32_t id) {
    Client *client = &world.clients[c];
    int from = (int)client->ids.count, capacity = client->lease.capacity;
    add_run(&client->ids, id, capacity - from);
    compute(client, capacity);
    for (int i = capacity; i < capacity + MAX_TREE_NODES; i++)
        world.pages[client->lease.pages[i / PAGE_TOKENS]][i % PAGE_TOKENS] = 0;
    release(c);
}

int serve(int c, int snapshot) {
    size_t count = world.clients[c].ids.count;
    acquire(c, 40, snapshot);
    prefill(c);
    decode(c, 999);
    world.clients[c].ids.count = count;
    return world.clients[c].lease.cached;
}

void close_world(void) {
    for (int c = 0; c < CLIENTS; c++) {
        release(c);
        ids_free(&world.clients[c].ids);
    }
    ck_assert_int_eq(leases_spare_pages(world.leases), world.config.pages);
    ck_assert_int_eq(leases_spare_slots(world.leases), world.config.slots);
    leases_free(world.leases);
}

void open_tight_world(bool hybrid, int slack) {
    open_world((LeaseConfig){lease_least_pages(700) + slack * 5, LEAST_SLOTS + slack * 2,
                             .hybrid = hybrid, .reuse = true});
}

static void ask_at_random(int c, Random *random) {
    IdList *ids = &world.clients[c].ids, next = {0};
    const IdList *model = &world.clients[random_below(random, CLIENTS)].ids;
    size_t kept = random_below(random, 2) ? model->count : (size_t)random_below(random, 500);
    ids_add(&next, model->ids, MIN(kept, MIN(model->count, 500)));
    add_run(&next, random_below(random, 3), 1 + random_below(random, 100));
    ids_free(ids);
    *ids = next;
    world.clients[c].tenant = random_below(random, 4) ? 0 : 'a';
    int order = random_below(random, 4);
    world.clients[c].rank = rank_of(order / 2, order);
    world.busy_leases = random_below(random, 3);
    acquire(c, random_below(random, 100), random_below(random, (int)ids->count));
}

int act_at_random(Random *random) {
    int c = random_below(random, CLIENTS), cached = 0;
    Client *client = &world.clients[c];
    if (client->stage == IDLE) {
        ask_at_random(c, random);
    } else if (random_below(random, client->is_reclaimed ? 2 : 12) == 0) {
        release(c);
    } else if (client->stage == LEASED) {
        cached = client->computed == client->lease.cached ? client->lease.cached : 0;
        if (random_below(random, 3))
            hear_news(client);
        prefill_chunk(c, 1 + random_below(random, 300));
    } else if (client->stage == PREFILLED && random_below(random, 2)) {
        extend(c, random_below(random, 100));
    } else if (client->stage == PREFILLED) {
        decode(c, random_below(random, 3));
    }
    return cached;
}

bool is_stalled(void) {
    int holding = 0, waiting = 0;
    for (int c = 0; c < CLIENTS; c++) {
        holding += world.clients[c].stage >= LEASED;
        waiting += world.clients[c].stage == WAITING;
    }
    return holding == 0 && waiting > 0;
}
