#include "base/memory.h"
#include "service/rank.h"
#include "tests/unit/unit.h"
#include "world.h"

TEST(an_attention_only_prefix_is_reused_to_the_token) {
    open_world((LeaseConfig){32, 4, .hybrid = false, .reuse = true});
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
    open_world((LeaseConfig){32, 8, .hybrid = true, .reuse = true});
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
    open_world((LeaseConfig){32, 8, .hybrid = _i, .reuse = false});
    add_run(&world.clients[0].ids, 1, 150);
    ck_assert_int_eq(serve(0, 100) + serve(0, 100), 0);
    close_world();
}

enum { SYSTEM = 100, TURNS = 20, MOST_TURN_TOKENS = 90, OPENER = 3, REPLY = 40 };

/* As in a tool loop, the next prompt parts from this one just before its end. */
static void ask_next_turn(int c, Random *random) {
    IdList *ids = &world.clients[c].ids;
    if (ids->count == 0) {
        add_run(ids, 100, SYSTEM);
        add_run(ids, c, 50);
    }
    add_run(ids, c, 1 + random_below(random, MOST_TURN_TOKENS));
    int parting = (int)ids->count;
    add_run(ids, 500, OPENER);
    acquire_at(c, REPLY, (int32_t[]){SYSTEM, SYSTEM + 50, parting}, 3);
}

static void answer_turn(int c) {
    decode(c, 999);
    world.clients[c].ids.count -= OPENER + REPLY;
}

/* A slot for each conversation and for the system message, and two for the turn that runs. */
TEST_EACH(interleaved_conversations_each_keep_their_snapshot, 12) {
    Random random = {.seed = _i};
    int count = 2 + _i % (CLIENTS - 1);
    open_world((LeaseConfig){MOST_PAGES, count + 3, .hybrid = true, .reuse = true});
    for (int turn = 0; turn < TURNS; turn++) {
        for (int i = 0, first = _i % 2 * random_below(&random, count); i < count; i++) {
            int c = (first + i) % count, parted = (int)world.clients[c].ids.count;
            ask_next_turn(c, &random);
            if (turn > 0)
                ck_assert_int_eq(world.clients[c].lease.cached, parted);
            prefill(c);
            answer_turn(c);
        }
    }
    close_world();
}

TEST_EACH(conversations_that_run_at_once_each_keep_their_snapshot, 6) {
    enum { COUNT = 4 };
    Random random = {.seed = _i};
    open_world((LeaseConfig){MOST_PAGES, 3 * COUNT + 1, .hybrid = true, .reuse = true});
    int parted[COUNT] = {0};
    for (int step = 0; step < 2 * COUNT * TURNS; step++) {
        int c = random_below(&random, COUNT);
        Client *client = &world.clients[c];
        if (client->stage == IDLE) {
            parted[c] = (int)client->ids.count;
            ask_next_turn(c, &random);
        } else if (client->stage == LEASED) {
            ck_assert_int_ge(client->lease.cached, parted[c]);
            prefill(c);
        } else if (client->stage == PREFILLED) {
            answer_turn(c);
        }
    }
    close_world();
}

/* The pages hold the conversations as they end, and one turn's reply and tree. */
TEST_EACH(dropped_replies_give_up_their_pages_first, 6) {
    enum { COUNT = 4 };
    int needed = 0;
    for (int pass = 0; pass < 2; pass++) {
        Random random = {.seed = _i};
        int pages = pass ? needed + 3 : MOST_PAGES;
        open_world((LeaseConfig){pages, MOST_SLOTS, .hybrid = true, .reuse = true});
        for (int turn = 0; turn < COUNT * TURNS; turn++) {
            int c = turn % COUNT, parted = (int)world.clients[c].ids.count;
            ask_next_turn(c, &random);
            ck_assert_int_ge(world.clients[c].lease.cached, parted);
            prefill(c);
            answer_turn(c);
        }
        for (int c = 0; c < COUNT; c++)
            needed += CEIL_DIV((int)world.clients[c].ids.count, PAGE_TOKENS);
        close_world();
    }
}

TEST(a_busy_conversation_costs_a_paused_one_nothing) {
    Random random = {.seed = 1};
    open_world((LeaseConfig){MOST_PAGES, 8, .hybrid = true, .reuse = true});
    for (int turn = 0; turn < 104; turn++) {
        int c = turn >= 3 && turn < 103, parted = (int)world.clients[c].ids.count;
        ask_next_turn(c, &random);
        ck_assert_int_ge(world.clients[c].lease.cached, parted);
        prefill(c);
        answer_turn(c);
    }
    close_world();
}

TEST(a_turn_waits_for_a_slot_rather_than_take_a_running_conversations) {
    Random random = {.seed = 1};
    open_world((LeaseConfig){MOST_PAGES, 4, .hybrid = true, .reuse = true});
    int parted[2];
    for (int c = 0; c < 2; c++) {
        add_run(&world.clients[c].ids, c, 1000); /* outweighs the earlier snapshots */
        ask_next_turn(c, &random);
        prefill(c);
        answer_turn(c);
    }
    for (int turn = 0; turn < 3; turn++) {
        for (int c = 0; c < 2; c++) {
            parted[c] = (int)world.clients[c].ids.count;
            ask_next_turn(c, &random);
        }
        for (int c = 0; c < 2; c++) {
            ck_assert_int_eq(world.clients[c].lease.cached, parted[c]);
            prefill(c);
            ck_assert(c == 1 || world.clients[1].stage == WAITING);
            answer_turn(c);
        }
    }
    close_world();
}

TEST(single_turns_that_fill_the_slots_leave_room_for_a_new_system_message) {
    open_world((LeaseConfig){MOST_PAGES, 6, .hybrid = true, .reuse = true});
    IdList *ids = &world.clients[0].ids;
    for (int i = 0; i < 40; i++) {
        ids->count = 0;
        add_run(ids, i / 20, 200);
        add_run(ids, 10 + i, 50);
        acquire_at(0, 10, (int32_t[]){200, 247}, 2);
        ck_assert_int_eq(world.clients[0].lease.cached, i % 20 ? 200 : 0);
        prefill(0);
        decode(0, 999);
    }
    close_world();
}

static void ask_short_chat(int c, int32_t id, int length) {
    world.clients[c].ids.count = 0;
    add_run(&world.clients[c].ids, id, length);
    acquire(c, 10, length - OPENER);
}

static void serve_short_chats(int32_t first_id, int count, int length) {
    for (int i = 0; i < count; i++) {
        ask_short_chat(1, first_id + i, length);
        prefill(1);
        decode(1, 999);
    }
}

static const struct {
    int before, between, length;
} chatter[] = {{30, 0, 25}, {0, 30, 25}, {30, 30, 25}, {30, 30, 120}, {0, 60, 25}};

/* A tool loop, then the user's next message, at which the template drops the loop's reasoning. */
TEST_EACH(short_chats_cost_a_long_conversation_nothing, COUNT_OF(chatter)) {
    open_world((LeaseConfig){MOST_PAGES, 21, .hybrid = true, .reuse = true});
    serve_short_chats(1000, chatter[_i].before, chatter[_i].length);
    IdList *ids = &world.clients[0].ids;
    add_run(ids, 1, 1300);
    for (int turn = 0; turn < 3; turn++) {
        int parted = turn ? (int)ids->count : 0;
        add_run(ids, 2, 400);
        acquire_at(0, REPLY, (int32_t[]){250, 1300, (int)ids->count - 1}, 3);
        ck_assert_int_eq(world.clients[0].lease.cached, MAX(parted - 1, 0));
        prefill(0);
        decode(0, 999);
        ids->count -= REPLY;
        serve_short_chats(2000 + 100 * turn, chatter[_i].between, chatter[_i].length);
    }
    ids->count = 1300;
    add_run(ids, 3, 900);
    ck_assert_int_eq(serve(0, 0), 1300);
    close_world();
}

TEST(a_long_conversation_that_never_comes_back_makes_way) {
    open_world((LeaseConfig){MOST_PAGES, 4, .hybrid = true, .reuse = true});
    add_run(&world.clients[0].ids, 1, 3000);
    serve(0, 2990);
    serve_short_chats(1000, 40, 25);
    ck_assert_int_eq(serve(0, 2990), 0);
    close_world();
}

TEST(a_burst_that_must_wait_for_the_workers_evicts_no_long_conversation) {
    open_world((LeaseConfig){MOST_PAGES, 6, .hybrid = true, .reuse = true});
    world.busy_leases = 2;
    add_run(&world.clients[0].ids, 1, 1300);
    serve(0, 1290);
    for (int c = 1; c < CLIENTS; c++)
        ask_short_chat(c, 1000 + c, 25);
    for (int c = 1; c < CLIENTS; c++) {
        ck_assert(c > 4 || world.clients[c + 1].stage == LEASED);
        prefill(c);
        decode(c, 999);
    }
    ck_assert_int_eq(serve(0, 1290), 1290);
    close_world();
}

static void ask_with_prefix(int c, int shared, int own) {
    add_run(&world.clients[c].ids, 100, shared);
    add_run(&world.clients[c].ids, c, own);
    acquire(c, 10, 0);
}

static void prefill_all(Random *random) {
    for (int left = CLIENTS; left > 0;) {
        int c = random_below(random, CLIENTS);
        if (world.clients[c].stage != LEASED)
            continue;
        hear_news(&world.clients[c]);
        prefill_chunk(c, 1 + random_below(random, 200));
        left -= world.clients[c].stage == PREFILLED;
    }
}

TEST_EACH(a_prefix_that_arrives_several_times_is_computed_once, 16) {
    Random random = {.seed = _i};
    open_world((LeaseConfig){MOST_PAGES, MOST_SLOTS, .hybrid = _i % 2, .reuse = true});
    int shared = 100 + random_below(&random, 900), own = _i / 2 % 2 * random_below(&random, 300);
    for (int c = 0; c < CLIENTS; c++)
        ask_with_prefix(c, shared, own);
    prefill_all(&random);
    /* Each computes at least its last token. */
    ck_assert_int_eq(world.prefilled, shared + own + (CLIENTS - 1) * MAX(own, 1));
    close_world();
}

TEST_EACH(a_follower_waits_only_for_what_it_shares_and_holds_nobody_up, 2) {
    open_world((LeaseConfig){MOST_PAGES, MOST_SLOTS, .hybrid = _i, .reuse = true});
    ask_with_prefix(0, 300, 2000);
    ask_with_prefix(1, 300, 20);
    ask_with_prefix(2, 30, 20);
    ck_assert(world.clients[1].stage == WAITING && world.clients[2].stage == LEASED);
    hear_news(&world.clients[0]);
    prefill_chunk(0, 200);
    ck_assert_int_eq(world.clients[1].stage, WAITING);
    prefill_chunk(0, 200);
    ck_assert(world.clients[1].stage == LEASED && world.clients[1].lease.cached == 300);
    prefill(1);
    close_world();
}

TEST_EACH(followers_go_on_from_where_their_leader_was_cancelled, 4) {
    int computed = _i / 2 * 150;
    open_world((LeaseConfig){MOST_PAGES, MOST_SLOTS, .hybrid = _i % 2, .reuse = true});
    for (int c = 0; c < 3; c++)
        ask_with_prefix(c, 500, 20);
    if (computed)
        prefill_chunk(0, computed);
    release(0);
    ck_assert(world.clients[1].stage == LEASED && world.clients[1].lease.cached == computed);
    ck_assert_int_eq(world.clients[2].stage, WAITING);
    prefill(1);
    ck_assert(world.clients[2].stage == LEASED && world.clients[2].lease.cached == 500);
    close_world();
}

/* The chunk ends at the parting, or past it, before the worker hears. */
TEST_EACH(a_snapshot_that_is_asked_too_late_is_not_trusted, 2) {
    open_world((LeaseConfig){MOST_PAGES, MOST_SLOTS, .hybrid = true, .reuse = true});
    ask_with_prefix(0, 300, 2000);
    ask_with_prefix(1, 300, 20);
    prefill_chunk(0, 300 + _i);
    ck_assert(world.clients[1].stage == LEASED && world.clients[1].lease.cached == 0);
    close_world();
}

TEST_EACH(a_tenant_neither_reuses_nor_waits_for_anothers_prefix, 2) {
    open_world((LeaseConfig){MOST_PAGES, MOST_SLOTS, .hybrid = _i, .reuse = true});
    for (int c = 0; c < 3; c++) {
        world.clients[c].tenant = c == 1 ? 'b' : 'a';
        ask_with_prefix(c, 300, 20);
    }
    ck_assert(world.clients[1].stage == LEASED && world.clients[2].stage == WAITING);
    release(1);
    prefill(0);
    ck_assert_int_eq(world.clients[2].lease.cached, 300);
    for (int c = 3; c < 5; c++) {
        world.clients[c].tenant = c == 3 ? 'b' : 0;
        ask_with_prefix(c, 300, 20);
        ck_assert(world.clients[c].stage == LEASED && world.clients[c].lease.cached == 0);
    }
    close_world();
}

TEST(full_pools_make_requests_wait_in_order) {
    open_world((LeaseConfig){lease_least_pages(600), 4, .hybrid = true, .reuse = true});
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

TEST(room_goes_to_the_lowest_rank) {
    open_world((LeaseConfig){lease_least_pages(600), 4, .hybrid = true, .reuse = true});
    for (int c = 0; c < 3; c++) {
        world.clients[c].rank = 9 - c;
        add_run(&world.clients[c].ids, c, 400);
        acquire(c, 1, 0);
    }
    release(0);
    ck_assert(world.clients[1].stage == WAITING && world.clients[2].stage == LEASED);
    close_world();
}

static void acquire_as(int c, int priority, int tokens) {
    world.clients[c].rank = rank_of(priority, c);
    add_run(&world.clients[c].ids, c, tokens);
    acquire(c, 1, 0);
}

TEST(an_urgent_request_reclaims_leases_from_the_last_until_it_has_room) {
    open_world((LeaseConfig){3 * lease_pages(201), 8, .hybrid = true, .reuse = true});
    const Client *clients = world.clients;
    for (int c = 0; c < 3; c++)
        acquire_as(c, 0, 200);
    acquire_as(3, 0, 200);
    ck_assert(clients[3].stage == WAITING && !clients[2].is_reclaimed);
    acquire_as(4, -1, 400);
    for (int c = 2; c >= 1; c--) {
        ck_assert(clients[c].is_reclaimed && !clients[c - 1].is_reclaimed);
        release(c);
    }
    ck_assert(clients[4].stage == LEASED && clients[3].stage == WAITING);
    acquire_as(5, -1, 400); /* for which the one that is left would not do */
    ck_assert(clients[5].stage == WAITING && !clients[0].is_reclaimed);
    leases_rerank(world.leases, 3, rank_of(-1, 3));
    ck_assert(clients[0].is_reclaimed);
    release(0);
    ck_assert(clients[3].stage == LEASED);
    close_world();
}

TEST(an_urgent_request_waits_for_no_leader_burst_or_extension_that_is_less_so) {
    open_world((LeaseConfig){lease_least_pages(1200), 4, .hybrid = false, .reuse = true});
    world.busy_leases = 2;
    acquire_as(0, 0, 300);
    acquire_as(1, 0, 100);
    prefill(1);
    extend(1, 1100);
    add_run(&world.clients[2].ids, 0, 300);
    acquire_as(2, -1, 1);
    ck_assert(world.clients[2].stage == LEASED && !world.clients[1].is_reclaimed);
    close_world();
}

TEST_EACH(a_lease_is_extended_in_place_and_ahead_of_those_that_wait, 2) {
    open_world((LeaseConfig){lease_least_pages(900), 8, .hybrid = _i, .reuse = true});
    Client *growing = &world.clients[0];
    for (int c = 0; c < 3; c++)
        add_run(&world.clients[c].ids, c, 100);
    acquire(0, 10, 0);
    acquire(1, 300, 0);
    prefill(0);
    extend(0, 200);
    ck_assert_int_eq(growing->lease.capacity, 300);
    extend(0, 600);
    acquire(2, 1, 0); /* which would fit */
    ck_assert(growing->lease.capacity == 300 && world.clients[2].stage == WAITING);
    release(1);
    ck_assert(growing->lease.capacity == 700 && world.clients[2].stage == LEASED);
    decode(0, 999);
    add_run(&growing->ids, 5, 1);
    release(2);
    ck_assert_int_eq(serve(0, 0), 700);
    close_world();
}

TEST_EACH(abandoning_ends_the_old_gateways_claims_and_keeps_what_they_published, 2) {
    const uint64_t new_gateway = 7ULL << 32;
    open_world((LeaseConfig){lease_least_pages(600), 4, .hybrid = _i, .reuse = true});
    for (int c = 0; c < 3; c++)
        add_run(&world.clients[c].ids, c % 2, 400 + c);
    acquire(0, 1, 0);
    prefill(0);
    acquire(1, 1, 0);
    world.clients[2].stage = WAITING;
    leases_acquire(world.leases, new_gateway + 2, &(Acquire){.capacity = 410},
                   world.clients[2].ids.ids, 402);
    CacheVitals vitals = {0};
    leases_report(world.leases, &vitals);
    ck_assert(vitals.pages.total == 12 && vitals.pages.leased == 8 && vitals.pages.cached == 0);
    ck_assert(vitals.slots.leased == 1 && vitals.slots.cached == _i);

    leases_abandon(world.leases, new_gateway >> 32);
    ck_assert(world.clients[1].stage == WAITING && world.clients[2].stage == LEASED);
    ck_assert_int_eq(world.clients[2].lease.cached, 400 - _i);
    leases_abandon(world.leases, 8);
    leases_report(world.leases, &vitals);
    ck_assert(vitals.pages.leased == 0 && vitals.pages.cached == 7);
    ck_assert(vitals.slots.leased == 0 && vitals.slots.cached == _i);
    close_world();
}

TEST_EACH(no_order_of_events_gives_wrong_data_a_stall_or_a_leak, 24) {
    Random random = {.seed = _i};
    open_tight_world(_i % 2, _i / 2);
    int cached = 0;
    for (int step = 0; step < 3000; step++) {
        cached += act_at_random(&random);
        ck_assert(!is_stalled());
    }
    ck_assert_int_gt(cached, 1000);
    close_world();
}
