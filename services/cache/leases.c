#include "leases.h"

#include <math.h>
#include <string.h>
#include <sys/queue.h>

#include "base/buffer.h"
#include "base/log.h"
#include "radix.h"
#include "service/bus.h"
#include "service/rank.h"

/* A restore that fails removes the entry at fault, and a shorter prefix may then be whole. */
enum { MOST_RESTORES = 3 };

/* A snapshot that prefill has yet to take. */
typedef struct {
    NewSnapshot snapshot;
    bool is_late; /* planned after the lease was sent, so prefill may be past it already */
} SnapshotPlan;

/* A request for a lease, from its Acquire to its release. */
typedef struct Claim {
    uint64_t request;
    Acquire acquire;
    IdList ids; /* until prefill is over */

    bool is_following; /* it waits for a prefix that another is computing */
    bool granted;
    bool is_set_aside; /* its worker is silent */
    bool is_reclaimed; /* it has been asked for back */
    /* While its pages and slot are filled from the disk. It is then granted afresh. */
    const Transfer *restore;
    int restores;             /* that it has begun */
    bool announced, has_news; /* the lease has been sent; it is to be sent, maybe again */
    int announced_pages;      /* in the lease as it was last sent */
    uint64_t number;          /* from radix_reuse() */
    int computed;             /* as far as is known here */
    /* These hold a reference to every page and slot that they name. */
    Lease lease; /* without its snapshots */
    SnapshotPlan plans[MAX_SNAPSHOTS];
    int plan_count;
    int kept_slot; /* the snapshot for the next turn of a conversation that goes on, or NO_SLOT */
    TAILQ_ENTRY(Claim) link;
} Claim;

struct LeaseManager {
    LeaseConfig config;
    Storage storage;
    Radix *radix;
    TAILQ_HEAD(, Claim) claims; /* by rank */
    LeaseGranted *granted;
    void *context;
    uint64_t restored; /* prefixes so far */
};

static Prefix prefix_of(const Claim *claim, const int32_t *ids) {
    return (Prefix){claim->acquire.salt, ids};
}

static bool is_more_urgent(const Claim *claim, const Claim *other) {
    return rank_is_more_urgent(claim->acquire.rank, other->acquire.rank);
}

/* The last token is always computed, as its hidden vector gives the first of the reply. */
static int reusable_length(const Claim *claim) {
    return (int)claim->ids.count - 1 - claim->acquire.recomputed;
}

LeaseManager *leases_new(const LeaseConfig *config, LeaseGranted *granted, void *context) {
    LeaseManager *manager = xcalloc(1, sizeof *manager);
    *manager = (LeaseManager){.config = *config,
                              .storage = {blocks_new(config->pages), blocks_new(config->slots)},
                              .granted = granted,
                              .context = context};
    manager->radix = radix_new(&manager->storage, config->hybrid);
    TAILQ_INIT(&manager->claims);
    return manager;
}

static void drop_sources(LeaseManager *manager, Lease *lease) {
    if (lease->partial_page >= 0)
        blocks_drop(&manager->storage.pages, lease->partial_page);
    if (lease->source_slot != NO_SLOT)
        blocks_drop(&manager->storage.slots, lease->source_slot);
    lease->partial_page = -1;
    lease->source_slot = NO_SLOT;
}

static void drop_pages(LeaseManager *manager, Lease *lease) {
    while (lease->pages_count > 0)
        blocks_drop(&manager->storage.pages, lease->pages[--lease->pages_count]);
}

static void drop_lease(LeaseManager *manager, Claim *claim) {
    drop_sources(manager, &claim->lease);
    for (int i = 0; i < claim->plan_count; i++)
        blocks_drop(&manager->storage.slots, claim->plans[i].snapshot.slot);
    if (claim->kept_slot != NO_SLOT)
        blocks_drop(&manager->storage.slots, claim->kept_slot);
    drop_pages(manager, &claim->lease);
    blocks_drop(&manager->storage.slots, claim->lease.slot);
}

static void end_claim(LeaseManager *manager, Claim *claim) {
    if (claim->granted)
        drop_lease(manager, claim);
    TAILQ_REMOVE(&manager->claims, claim, link);
    ids_free(&claim->ids);
    free(claim);
}

/* All but those of gateway `keep`, which may be -1. */
static void end_claims(LeaseManager *manager, int64_t keep) {
    for (Claim *claim = TAILQ_FIRST(&manager->claims), *next; claim; claim = next) {
        next = TAILQ_NEXT(claim, link);
        if (gateway_of(claim->request) != keep)
            end_claim(manager, claim);
    }
}

void leases_free(LeaseManager *manager) {
    end_claims(manager, -1);
    radix_free(manager->radix);
    blocks_free(&manager->storage.pages);
    blocks_free(&manager->storage.slots);
    free(manager);
}

/* Planning snapshots */

/* Keeps the plans ascending. Does nothing if no slot can be had for `bid`. */
static void plan_snapshot(LeaseManager *manager, Claim *claim, int position, Purpose purpose,
                          double bid) {
    if (position <= claim->computed || position >= (int)claim->ids.count ||
        claim->plan_count == MAX_SNAPSHOTS)
        return;
    for (int i = 0; i < claim->plan_count; i++)
        if (claim->plans[i].snapshot.position == position)
            return;
    if (!radix_free_slot(manager->radix, bid))
        return;
    int at = claim->plan_count++;
    for (; at > 0 && claim->plans[at - 1].snapshot.position > position; at--)
        claim->plans[at] = claim->plans[at - 1];
    claim->plans[at] = (SnapshotPlan){
        {position, blocks_take(&manager->storage.slots), purpose, claim->number}, claim->announced};
    claim->has_news = true;
}

/* Where the request's next turn is expected to part from it. Of a raw prompt nothing is known, but
 * that it may be sent again. */
static int next_turn_of(const Claim *claim) {
    int count = claim->acquire.snapshot_positions_count;
    return count ? claim->acquire.snapshot_positions[count - 1] : (int)claim->ids.count - 1;
}

/* For a hybrid's claim that has just been granted: in the order of their worth, for when slots run
 * out. The first position is the one that other conversations share. */
static void plan_snapshots(LeaseManager *manager, Claim *claim, PrefixMatch match) {
    const int32_t *wanted = claim->acquire.snapshot_positions;
    int next_turn = next_turn_of(claim);
    plan_snapshot(manager, claim, next_turn, FOR_NEXT_TURN,
                  match.is_next_turn ? INFINITY
                                     : radix_bid(FOR_NEXT_TURN, next_turn - match.length));
    if (match.is_next_turn && claim->plan_count) {
        claim->kept_slot = claim->plans[0].snapshot.slot;
        blocks_hold(&manager->storage.slots, claim->kept_slot);
    }
    if (match.shared - match.length >= BRANCH_TOKENS)
        plan_snapshot(manager, claim, match.shared, FOR_SEVERAL,
                      radix_bid(FOR_SEVERAL, match.shared - match.length));
    for (int i = 0; i < claim->acquire.snapshot_positions_count - 1; i++) {
        int previous = MAX(match.length, i ? wanted[i - 1] : 0);
        plan_snapshot(manager, claim, wanted[i], FOR_ANYBODY,
                      radix_bid(FOR_ANYBODY, wanted[i] - previous));
    }
}

/* Sharing a prefix that is still being computed */

static int common_length(const Claim *leader, const Claim *follower) {
    if (strcmp(leader->acquire.salt, follower->acquire.salt) != 0)
        return 0;
    int length = 0, most = MIN((int)leader->ids.count - 1, reusable_length(follower));
    while (length < most && leader->ids.ids[length] == follower->ids.ids[length])
        length++;
    return length;
}

static int last_plan_within(const Claim *claim, int length) {
    int position = 0;
    for (int i = 0; i < claim->plan_count && claim->plans[i].snapshot.position <= length; i++)
        position = claim->plans[i].snapshot.position;
    return position;
}

/* Whether another request is about to compute or restore much more of this one's prompt than the
 * `cached` tokens, or the rest of that. A hybrid's is asked for a snapshot where the two part. */
static bool find_leader(LeaseManager *manager, const Claim *claim, int cached) {
    if (!manager->config.reuse)
        return false;
    int coming = 0; /* tokens that some leader will make reusable */
    Claim *leader;
    TAILQ_FOREACH(leader, &manager->claims, link) {
        bool may_lead = leader->granted && (leader->restore || !is_more_urgent(claim, leader));
        int common = may_lead ? common_length(leader, claim) : 0;
        if (common <= leader->computed)
            continue;
        if (leader->restore) {
            common = MIN(common, leader->restore->length);
        } else if (manager->config.hybrid) {
            int best = MAX(MAX(cached, coming), last_plan_within(leader, common));
            if (common - best >= BRANCH_TOKENS)
                plan_snapshot(manager, leader, common, FOR_SEVERAL, INFINITY);
            common = last_plan_within(leader, common);
        }
        coming = MAX(coming, common);
    }
    return coming - cached >= (claim->is_following ? 1 : BRANCH_TOKENS);
}

/* Beginning transfers */

/* The tokens to restore, or 0 if the disk has not much more than the `cached` ones. */
static int length_to_restore(const LeaseManager *manager, const Claim *claim, int cached) {
    const Disk *disk = &manager->storage.disk;
    int most = reusable_length(claim);
    if (!disk->match || claim->restores == MOST_RESTORES || most - cached < BRANCH_TOKENS)
        return 0;
    int length = disk->match(disk->context, prefix_of(claim, claim->ids.ids), most);
    return length - cached >= BRANCH_TOKENS ? length : 0;
}

static void begin_restore(LeaseManager *manager, Claim *claim, int length) {
    const Lease *lease = &claim->lease;
    Transfer *restore =
        transfer_new(claim->acquire.salt, length, manager->config.hybrid ? lease->slot : NO_SLOT);
    restore->is_restore = true;
    restore->first_page = lease->cached / PAGE_TOKENS;
    memcpy(restore->ids, claim->ids.ids, length * sizeof *restore->ids);
    memcpy(restore->pages, lease->pages, transfer_page_count(restore) * sizeof *restore->pages);
    claim->restore = restore;
    claim->restores++;
    storage_begin_transfer(&manager->storage, restore);
}

/* Whether a worker that got the lease as it is now could write to something in transfer. Eviction
 * never waits for the disk: the next holder does. */
static bool is_pinned(const LeaseManager *manager, const Claim *claim) {
    const Lease *lease = &claim->lease;
    for (int i = 0; i < claim->plan_count; i++)
        if (manager->storage.slots.pins[claim->plans[i].snapshot.slot])
            return true;
    int first_new = MAX(claim->announced_pages, lease->cached / PAGE_TOKENS);
    for (int i = first_new; i < (int)lease->pages_count; i++)
        if (manager->storage.pages.pins[lease->pages[i]])
            return true;
    return !claim->announced && manager->storage.slots.pins[lease->slot] > 0;
}

/* Granting */

/* The longest reusable prefix. Its pages are listed in the lease, but not held. */
static PrefixMatch match_of(const LeaseManager *manager, Claim *claim) {
    return radix_match(manager->radix, prefix_of(claim, claim->ids.ids), reusable_length(claim),
                       claim->lease.pages);
}

static void hold_prefix(LeaseManager *manager, Lease *lease, PrefixMatch match) {
    lease->cached = match.length;
    lease->source_slot = match.slot;
    lease->pages_count = (pb_size_t)(match.length / PAGE_TOKENS);
    lease->partial_page = match.length % PAGE_TOKENS ? lease->pages[lease->pages_count] : -1;
    for (int i = 0; i < CEIL_DIV(match.length, PAGE_TOKENS); i++)
        blocks_hold(&manager->storage.pages, lease->pages[i]);
    if (match.slot != NO_SLOT)
        blocks_hold(&manager->storage.slots, match.slot);
}

/* A burst of requests must not empty the cache, only to wait for the workers. Those would put less
 * urgent leases aside. */
static bool is_early(const LeaseManager *manager, const Claim *claim) {
    int ahead = 0;
    const Claim *other;
    TAILQ_FOREACH(other, &manager->claims, link)
        ahead += other->granted && !other->is_set_aside && !is_more_urgent(claim, other);
    return claim->acquire.busy_leases &&
           ahead >= MAX(claim->acquire.busy_leases, manager->config.slots / 2);
}

/* Whether the slots for a lease can be had. */
static bool has_slots(const LeaseManager *manager, const Claim *claim, PrefixMatch match) {
    bool has_company = false;
    const Claim *other;
    TAILQ_FOREACH(other, &manager->claims, link)
        has_company |= other->granted && !other->is_set_aside;
    /* A conversation that goes on would rather wait than go without its next snapshot. */
    bool needs_two = has_company && match.is_next_turn && next_turn_of(claim) > match.length;
    return leases_spare_slots(manager) >= 1 + needs_two;
}

static int missing_pages(const Claim *claim) {
    return lease_pages(claim->acquire.capacity) - claim->lease.pages_count;
}

static void take_pages(LeaseManager *manager, Claim *claim) {
    Lease *lease = &claim->lease;
    radix_free_pages(manager->radix, missing_pages(claim));
    while (missing_pages(claim) > 0)
        lease->pages[lease->pages_count++] = blocks_take(&manager->storage.pages);
    lease->capacity = claim->acquire.capacity;
}

static void take_room(LeaseManager *manager, Claim *claim) {
    take_pages(manager, claim);
    radix_free_slot(manager->radix, INFINITY);
    claim->lease.slot = blocks_take(&manager->storage.slots);
    claim->computed = claim->lease.cached;
    claim->granted = true;
}

/* For a claim that lacks room. No lease is asked for in vain, when all of them would not do. */
static void reclaim_for(const LeaseManager *manager, const Claim *claim) {
    int pages = leases_spare_pages(manager);
    Claim *last = NULL, *other;
    TAILQ_FOREACH(other, &manager->claims, link) {
        if (!other->announced || other->is_set_aside)
            continue;
        if (other->is_reclaimed)
            return;
        if (is_more_urgent(claim, other))
            last = other, pages += other->lease.pages_count;
    }
    if (!last || pages < missing_pages(claim))
        return;
    last->is_reclaimed = true;
    manager->granted(manager->context, last->request, NULL);
}

/* False when there is no room. */
static bool try_to_grant(LeaseManager *manager, Claim *claim) {
    if (is_early(manager, claim))
        return false;
    Lease *lease = &claim->lease;
    PrefixMatch match = match_of(manager, claim);
    hold_prefix(manager, lease, match);
    if (!radix_can_spare_pages(manager->radix, missing_pages(claim)) ||
        !has_slots(manager, claim, match)) {
        reclaim_for(manager, claim);
        drop_sources(manager, lease);
        drop_pages(manager, lease);
        return false;
    }
    int on_disk = length_to_restore(manager, claim, match.length);
    if (on_disk) {
        take_room(manager, claim);
        begin_restore(manager, claim, on_disk);
        return true;
    }
    if (manager->config.reuse && match.length < reusable_length(claim))
        log_debug("a prompt of %zu tokens parts from the cache at token %d, and reuses %d",
                  claim->ids.count, match.shared, match.length);
    claim->number =
        radix_reuse(manager->radix, prefix_of(claim, claim->ids.ids), match.length,
                    claim->acquire.snapshot_positions, claim->acquire.snapshot_positions_count);
    take_room(manager, claim);
    claim->has_news = true;
    if (manager->config.hybrid && manager->config.reuse)
        plan_snapshots(manager, claim, match);
    return true;
}

static void announce(const LeaseManager *manager, Claim *claim) {
    Lease lease = claim->lease;
    for (const SnapshotPlan *plan = claim->plans; plan < claim->plans + claim->plan_count; plan++)
        lease.snapshots[lease.snapshots_count++] =
            (PlannedSnapshot){plan->snapshot.position, plan->snapshot.slot};
    claim->announced = true;
    claim->announced_pages = lease.pages_count;
    claim->has_news = false;
    manager->granted(manager->context, claim->request, &lease);
}

/* False when there is no room. */
static bool try_to_extend(LeaseManager *manager, Claim *claim) {
    if (!claim->announced || claim->is_set_aside ||
        claim->lease.capacity == claim->acquire.capacity)
        return true;
    if (!radix_can_spare_pages(manager->radix, missing_pages(claim))) {
        reclaim_for(manager, claim);
        return false;
    }
    take_pages(manager, claim);
    claim->has_news = true;
    return true;
}

/* Serves the claims from `first` on that have its priority: leases that grow, and then new ones.
 * Gives the first claim of the next priority, or NULL once there is no room. */
static Claim *grant_priority(LeaseManager *manager, Claim *first) {
    Claim *end = first;
    for (; end && !is_more_urgent(first, end); end = TAILQ_NEXT(end, link))
        if (!try_to_extend(manager, end))
            return NULL;
    for (Claim *claim = first; claim != end; claim = TAILQ_NEXT(claim, link)) {
        if (claim->granted)
            continue;
        claim->is_following = find_leader(manager, claim, match_of(manager, claim).length);
        if (!claim->is_following && !try_to_grant(manager, claim))
            return NULL;
    }
    return end;
}

/* Room is given strictly in order, so that small requests can't starve a large one. A request that
 * waits for a leader holds nobody up. Leases are sent last, with all that followers asked. */
static void grant_waiting(LeaseManager *manager) {
    Claim *claim = TAILQ_FIRST(&manager->claims);
    while (claim)
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): removal does update the list head */
        claim = grant_priority(manager, claim);
    TAILQ_FOREACH(claim, &manager->claims, link) {
        if (claim->has_news && !is_pinned(manager, claim))
            announce(manager, claim);
    }
}

static void insert_claim(LeaseManager *manager, Claim *claim) {
    Claim *later = TAILQ_FIRST(&manager->claims);
    while (later && later->acquire.rank <= claim->acquire.rank)
        later = TAILQ_NEXT(later, link);
    if (later)
        TAILQ_INSERT_BEFORE(later, claim, link);
    else
        TAILQ_INSERT_TAIL(&manager->claims, claim, link);
}

void leases_acquire(LeaseManager *manager, uint64_t request, const Acquire *acquire,
                    const int32_t *ids, int count) {
    REQUIRE(count > 0 && count <= acquire->capacity &&
            lease_least_pages(acquire->capacity) <= manager->config.pages);
    Claim *claim = xcalloc(1, sizeof *claim);
    claim->request = request;
    claim->acquire = *acquire;
    claim->kept_slot = NO_SLOT;
    ids_add(&claim->ids, ids, count);
    insert_claim(manager, claim);
    grant_waiting(manager);
}

static Claim *find_claim(const LeaseManager *manager, uint64_t request) {
    Claim *claim = TAILQ_FIRST(&manager->claims);
    while (claim && claim->request != request)
        claim = TAILQ_NEXT(claim, link);
    return claim;
}

void leases_extend(LeaseManager *manager, uint64_t request, int capacity) {
    REQUIRE(lease_least_pages(capacity) <= manager->config.pages);
    Claim *claim = find_claim(manager, request);
    if (!claim || !claim->announced)
        return;
    claim->acquire.capacity = MAX(claim->acquire.capacity, capacity);
    grant_waiting(manager);
}

void leases_rerank(LeaseManager *manager, uint64_t request, uint64_t rank) {
    Claim *claim = find_claim(manager, request);
    if (!claim || claim->acquire.rank == rank)
        return;
    TAILQ_REMOVE(&manager->claims, claim, link);
    claim->acquire.rank = rank;
    insert_claim(manager, claim);
    grant_waiting(manager);
}

/* Publishing */

/* Ends the plans that prefill has reached. */
static void settle_plans(LeaseManager *manager, Claim *claim, const Publish *publish,
                         const int32_t *ids, int count) {
    int kept = 0;
    for (const SnapshotPlan *plan = claim->plans; plan < claim->plans + claim->plan_count; plan++) {
        const NewSnapshot *snapshot = &plan->snapshot;
        if (snapshot->position > count) {
            claim->plans[kept++] = *plan;
            continue;
        }
        bool is_confirmed =
            snapshot->position == count && publish->slot_is_current && !publish->release;
        if (is_confirmed || !plan->is_late)
            radix_insert_snapshot(manager->radix, prefix_of(claim, ids), claim->lease.pages,
                                  snapshot);
        blocks_drop(&manager->storage.slots, snapshot->slot);
    }
    claim->plan_count = kept;
    if (!kept && claim->announced_pages == claim->lease.pages_count)
        claim->has_news = false; /* a pinned slot has kept it back until too late */
}

static void index_computed(LeaseManager *manager, Claim *claim, const Publish *publish,
                           const int32_t *ids, int count) {
    const Lease *lease = &claim->lease;
    if (!manager->config.hybrid) {
        radix_insert(manager->radix, prefix_of(claim, ids), count, lease->pages);
        return;
    }
    settle_plans(manager, claim, publish, ids, count);
    if (publish->release && publish->slot_is_current)
        radix_insert_snapshot(manager->radix, prefix_of(claim, ids), lease->pages,
                              &(NewSnapshot){count, lease->slot, FOR_ECHO, claim->number});
}

void leases_publish(LeaseManager *manager, uint64_t request, const Publish *publish,
                    const int32_t *ids, int count) {
    Claim *claim = find_claim(manager, request);
    if (!claim)
        return;
    /* With nothing computed, not even the partial page has been copied. */
    if (claim->announced && count > claim->lease.cached) {
        REQUIRE(count <= claim->lease.capacity);
        if (manager->config.reuse)
            index_computed(manager, claim, publish, ids, count);
        drop_sources(manager, &claim->lease); /* only the first chunk reads them */
        claim->computed = count;
        if (count >= (int)claim->ids.count)
            ids_free(&claim->ids);
    }
    if (publish->set_aside && claim->announced) {
        claim->is_set_aside = true;
        ids_free(&claim->ids); /* so it leads nobody */
    }
    if (publish->release)
        end_claim(manager, claim);
    grant_waiting(manager);
}

void leases_abandon(LeaseManager *manager, uint32_t keep) {
    end_claims(manager, keep);
    grant_waiting(manager);
}

/* The disk */

void leases_use_disk(LeaseManager *manager, const Disk *disk) {
    REQUIRE(manager->config.reuse);
    manager->storage.disk = *disk;
}

void leases_set_time(LeaseManager *manager, double now_ms) {
    manager->storage.now_ms = now_ms;
}

bool leases_save_idle(LeaseManager *manager, double used_by_ms) {
    return radix_offer_idle(manager->radix, used_by_ms);
}

static void index_restored(LeaseManager *manager, const Transfer *restore, int length) {
    Prefix prefix = transfer_prefix(restore);
    if (!manager->config.hybrid) {
        radix_insert(manager->radix, prefix, length, restore->pages);
        return;
    }
    REQUIRE(length == restore->length);
    uint64_t maker = UINT64_MAX - manager->restored++; /* no request's, and no other snapshot's */
    radix_insert_snapshot(manager->radix, prefix, restore->pages,
                          &(NewSnapshot){length, restore->slot, FOR_ANYBODY, maker});
}

void leases_end_transfer(LeaseManager *manager, const Transfer *transfer, int restored) {
    storage_pin(&manager->storage, transfer, -1);
    Claim *claim = TAILQ_FIRST(&manager->claims);
    while (claim && claim->restore != transfer)
        claim = TAILQ_NEXT(claim, link);
    if (claim) {
        if (restored > claim->lease.cached)
            index_restored(manager, transfer, restored);
        drop_lease(manager, claim);
        claim->granted = false;
        claim->restore = NULL;
    }
    grant_waiting(manager);
}

bool leases_awaits_disk(const LeaseManager *manager) {
    const Claim *claim;
    TAILQ_FOREACH(claim, &manager->claims, link) {
        if (claim->restore || claim->has_news)
            return true;
    }
    return false;
}

void leases_wind_up(LeaseManager *manager) {
    end_claims(manager, -1);
    radix_forget_offers(manager->radix);
}

/* Use of the pools */

static PoolUse use_of(const BlockPool *pool, int spare) {
    return (PoolUse){pool->total, pool->total - spare, spare - pool->free_count};
}

void leases_report(const LeaseManager *manager, CacheVitals *vitals) {
    vitals->has_pages = vitals->has_slots = true;
    vitals->pages = use_of(&manager->storage.pages, leases_spare_pages(manager));
    vitals->slots = use_of(&manager->storage.slots, leases_spare_slots(manager));
}

int leases_spare_pages(const LeaseManager *manager) {
    return radix_spare_pages(manager->radix);
}

int leases_spare_slots(const LeaseManager *manager) {
    return radix_spare_slots(manager->radix);
}
