#include "ledger.h"

#include <sys/queue.h>

#include "backend/batch.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "radix.h"

/* A place where prompts have been seen to part gets a snapshot if it is this far past the last. */
enum { BRANCH_TOKENS = 64 };

typedef struct Claim {
    uint64_t request;
    Acquire acquire;
    IdList ids; /* until it is granted */
    bool granted;
    Lease lease; /* holds a reference to every page and slot that it names */
    TAILQ_ENTRY(Claim) link;
} Claim;

struct Ledger {
    LedgerConfig config;
    Stock pages, slots;
    Radix *radix;
    TAILQ_HEAD(, Claim) claims; /* oldest first */
    LeaseGranted *granted;
    void *context;
};

static int pages_for(int capacity) {
    return CEIL_DIV(capacity + MAX_TREE_NODES, PAGE_TOKENS);
}

int ledger_least_pages(int context) {
    return pages_for(context) + 1;
}

Ledger *ledger_new(const LedgerConfig *config, LeaseGranted *granted, void *context) {
    Ledger *ledger = xcalloc(1, sizeof *ledger);
    *ledger = (Ledger){.config = *config,
                       .pages = stock_new(config->pages),
                       .slots = stock_new(config->slots),
                       .granted = granted,
                       .context = context};
    ledger->radix = radix_new(&ledger->pages, &ledger->slots, config->hybrid);
    TAILQ_INIT(&ledger->claims);
    return ledger;
}

static void drop_sources(Ledger *ledger, Lease *lease) {
    if (lease->partial_page >= 0)
        stock_drop(&ledger->pages, lease->partial_page);
    if (lease->source_slot != NO_SLOT)
        stock_drop(&ledger->slots, lease->source_slot);
    lease->partial_page = -1;
    lease->source_slot = NO_SLOT;
}

static void drop_snapshots(Ledger *ledger, Lease *lease) {
    while (lease->snapshots_count > 0)
        stock_drop(&ledger->slots, lease->snapshots[--lease->snapshots_count].slot);
}

static void drop_pages(Ledger *ledger, Lease *lease) {
    while (lease->pages_count > 0)
        stock_drop(&ledger->pages, lease->pages[--lease->pages_count]);
}

static void end_claim(Ledger *ledger, Claim *claim) {
    if (claim->granted) {
        drop_sources(ledger, &claim->lease);
        drop_snapshots(ledger, &claim->lease);
        drop_pages(ledger, &claim->lease);
        stock_drop(&ledger->slots, claim->lease.slot);
    }
    TAILQ_REMOVE(&ledger->claims, claim, link);
    ids_free(&claim->ids);
    free(claim);
}

void ledger_free(Ledger *ledger) {
    for (Claim *claim = TAILQ_FIRST(&ledger->claims), *next; claim; claim = next) {
        next = TAILQ_NEXT(claim, link);
        end_claim(ledger, claim);
    }
    radix_free(ledger->radix);
    stock_free(&ledger->pages);
    stock_free(&ledger->slots);
    free(ledger);
}

/* Starts the lease from the longest reusable prefix. The last token is always computed, as its
 * hidden vector gives the first of the reply. */
static Match hold_prefix(Ledger *ledger, Claim *claim) {
    Lease *lease = &claim->lease;
    Match match =
        radix_match(ledger->radix, claim->ids.ids, (int)claim->ids.count - 1, lease->pages);
    lease->cached = match.length;
    lease->source_slot = match.slot;
    lease->pages_count = (pb_size_t)(match.length / PAGE_TOKENS);
    lease->partial_page = match.length % PAGE_TOKENS ? lease->pages[lease->pages_count] : -1;
    for (int i = 0; i < CEIL_DIV(match.length, PAGE_TOKENS); i++)
        stock_hold(&ledger->pages, lease->pages[i]);
    if (match.slot != NO_SLOT)
        stock_hold(&ledger->slots, match.slot);
    return match;
}

/* Keeps the lease's snapshots ascending. Does nothing if no slot can be had. */
static void plan_snapshot(Ledger *ledger, Lease *lease, int position, int count) {
    if (position <= lease->cached || position >= count || lease->snapshots_count == MAX_SNAPSHOTS)
        return;
    for (size_t i = 0; i < lease->snapshots_count; i++)
        if (lease->snapshots[i].position == position)
            return;
    radix_free_slots(ledger->radix, 1);
    if (ledger->slots.free_count == 0)
        return;
    size_t at = lease->snapshots_count++;
    for (; at > 0 && lease->snapshots[at - 1].position > position; at--)
        lease->snapshots[at] = lease->snapshots[at - 1];
    lease->snapshots[at] = (PlannedSnapshot){position, stock_take(&ledger->slots)};
}

/* The deepest first, as it matters most when slots run out. */
static void plan_snapshots(Ledger *ledger, Claim *claim, Match match) {
    const Acquire *acquire = &claim->acquire;
    int count = (int)claim->ids.count;
    if (acquire->snapshot_positions_count == 0) /* nothing is known but that it may be sent again */
        plan_snapshot(ledger, &claim->lease, count - 1, count);
    for (int i = acquire->snapshot_positions_count - 1; i >= 0; i--)
        plan_snapshot(ledger, &claim->lease, acquire->snapshot_positions[i], count);
    if (match.shared - match.length >= BRANCH_TOKENS)
        plan_snapshot(ledger, &claim->lease, match.shared, count);
}

static bool try_to_grant(Ledger *ledger, Claim *claim) {
    Lease *lease = &claim->lease;
    Match match = hold_prefix(ledger, claim);
    int new_pages = pages_for(claim->acquire.capacity) - lease->pages_count;
    if (ledger_spare_pages(ledger) < new_pages || ledger_spare_slots(ledger) < 1) {
        drop_sources(ledger, lease);
        drop_pages(ledger, lease);
        return false;
    }
    radix_reuse(ledger->radix, claim->ids.ids, match.length, claim->acquire.snapshot_positions,
                claim->acquire.snapshot_positions_count);
    radix_free_pages(ledger->radix, new_pages);
    radix_free_slots(ledger->radix, 1);
    for (int i = 0; i < new_pages; i++)
        lease->pages[lease->pages_count++] = stock_take(&ledger->pages);
    lease->slot = stock_take(&ledger->slots);
    lease->capacity = claim->acquire.capacity;
    if (ledger->config.hybrid && ledger->config.reuse)
        plan_snapshots(ledger, claim, match);

    claim->granted = true;
    ids_free(&claim->ids);
    ledger->granted(ledger->context, claim->request, lease);
    return true;
}

/* Strictly in order, so that small requests can't starve a large one. */
static void grant_waiting(Ledger *ledger) {
    Claim *claim;
    TAILQ_FOREACH(claim, &ledger->claims, link) {
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): removal does update the list head */
        if (!claim->granted && !try_to_grant(ledger, claim))
            return;
    }
}

void ledger_acquire(Ledger *ledger, uint64_t request, const Acquire *acquire, const int32_t *ids,
                    int count) {
    REQUIRE(count > 0 && count <= acquire->capacity &&
            ledger_least_pages(acquire->capacity) <= ledger->config.pages);
    Claim *claim = xcalloc(1, sizeof *claim);
    claim->request = request;
    claim->acquire = *acquire;
    ids_add(&claim->ids, ids, count);
    TAILQ_INSERT_TAIL(&ledger->claims, claim, link);
    grant_waiting(ledger);
}

static void index_lease(Ledger *ledger, const Lease *lease, bool with_own_slot, const int32_t *ids,
                        int count) {
    PlannedSnapshot taken[MAX_SNAPSHOTS + 1];
    int taken_count = 0;
    for (size_t i = 0; i < lease->snapshots_count && lease->snapshots[i].position <= count; i++)
        taken[taken_count++] = lease->snapshots[i];
    if (with_own_slot && ledger->config.hybrid)
        taken[taken_count++] = (PlannedSnapshot){count, lease->slot};
    radix_insert(ledger->radix, ids, count, lease->pages, taken, taken_count);
}

void ledger_publish(Ledger *ledger, uint64_t request, const Publish *publish, const int32_t *ids,
                    int count) {
    Claim *claim = TAILQ_FIRST(&ledger->claims);
    while (claim && claim->request != request)
        claim = TAILQ_NEXT(claim, link);
    if (!claim)
        return;
    Lease *lease = &claim->lease;
    /* With nothing computed, not even the partial page has been copied. */
    if (claim->granted && count > lease->cached) {
        REQUIRE(count <= lease->capacity);
        if (ledger->config.reuse)
            index_lease(ledger, lease, publish->release && publish->slot_is_current, ids, count);
        drop_sources(ledger, lease); /* prefill is over */
        drop_snapshots(ledger, lease);
    }
    if (publish->release)
        end_claim(ledger, claim);
    grant_waiting(ledger);
}

int ledger_spare_pages(const Ledger *ledger) {
    return radix_spare_pages(ledger->radix);
}

int ledger_spare_slots(const Ledger *ledger) {
    return radix_spare_slots(ledger->radix);
}
