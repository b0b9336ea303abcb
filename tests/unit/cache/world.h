/* The lease manager over pretend pools, in which a page entry or a slot holds a hash of its prefix.
 * Clients play the gateway and the workers, and check all that they are given. */
#pragma once

#include "backend/batch.h"
#include "base/buffer.h"
#include "base/random.h"
#include "services/cache/leases.h"

enum { MOST_PAGES = 256, MOST_SLOTS = 32, CLIENTS = 6 };

typedef struct {
    IdList ids;
    Lease lease; /* as the worker knows it */
    Lease news;  /* a changed one, on its way there */
    bool has_news, is_reclaimed;
    char tenant; /* its salt, which the hashes start from */
    int computed;
    uint64_t rank;
    enum { IDLE, WAITING, LEASED, PREFILLED } stage;
} Client;

typedef struct {
    LeaseConfig config;
    LeaseManager *leases;
    uint64_t pages[MOST_PAGES][PAGE_TOKENS], slots[MOST_SLOTS];
    Client clients[CLIENTS];
    int busy_leases;
    int prefilled; /* tokens, by all together */
} World;

extern World world;

void open_world(LeaseConfig config);

/* With `slack` 0, the pools just hold the longest request of act_at_random(). */
void open_tight_world(bool hybrid, int slack);

/* Releases every client, and checks that nothing has leaked. */
void close_world(void);

void add_run(IdList *ids, int32_t id, int count);

/* The steps of client `c`'s request. */
void acquire_with(int c, Acquire message);
void acquire_at(int c, int room, const int32_t *snapshots, int count);
void acquire(int c, int room, int snapshot);
void extend(int c, int room);
void hear_news(Client *client);
void prefill_chunk(int c, int rows);
void prefill(int c);
void decode(int c, int32_t id);
void release(int c);

/* A whole request, whose reply is then dropped from the history. Gives the tokens cached. */
int serve(int c, int snapshot);

/* One client does the next thing, or gives up. Gives the cached tokens of a prefill that begins. */
int act_at_random(Random *random);

/* Whether clients wait while none holds a lease. */
bool is_stalled(void);
