#include "radix.h"

#include <string.h>
#include <sys/queue.h>

typedef struct RadixNode RadixNode;

typedef struct Snapshot {
    RadixNode *node;
    int length; /* of the node's tokens that it covers, from 1 */
    int slot;
    Purpose purpose;
    /* Requests, on the tree's clock. */
    uint64_t maker;
    uint64_t heir;      /* the one that goes on from here, and will take a later snapshot; or 0 */
    uint64_t used_at;   /* the last to make it or start from it */
    uint64_t wanted_at; /* the last to do that or to name it */
    bool is_offered;    /* to the disk, since its node was last used */
    LIST_ENTRY(Snapshot) in_node, in_tree;
} Snapshot;

/* Only a full node has children. Siblings may begin alike: texts that part inside a page each have
 * their own copy of it. But none is the start of another. */
struct RadixNode {
    RadixNode *parent;
    char *salt;             /* in a child of the root */
    int start, count, page; /* `start` is the position of the first token */
    int32_t tokens[PAGE_TOKENS];
    double used_ms;
    bool is_offered;      /* in an attention-only model, as a snapshot is */
    RadixNode **children; /* by salt, and then by tokens: there may be one for each conversation */
    int child_count;
    LIST_HEAD(, Snapshot) snapshots;
    TAILQ_ENTRY(RadixNode) by_age;
};

struct Radix {
    Storage *storage;
    BlockPool *pages, *slots; /* the storage's */
    bool needs_snapshots;
    RadixNode root;
    /* Least recently used first, and a child before its parent. */
    TAILQ_HEAD(NodesByAge, RadixNode) by_age;
    LIST_HEAD(, Snapshot) snapshots;
    uint64_t clock; /* counts requests */
};

static int snapshot_position(const Snapshot *snapshot) {
    return snapshot->node->start + snapshot->length;
}

/* Where a child with those tokens is, or would go. Only the root's have a salt. */
static int child_index(const RadixNode *parent, const char *salt, const int32_t *tokens,
                       int count) {
    int low = 0, high = parent->child_count;
    while (low < high) {
        int middle = (low + high) / 2;
        const RadixNode *child = parent->children[middle];
        int order = child->salt ? strcmp(child->salt, salt) : 0;
        if (!order)
            order = memcmp(child->tokens, tokens, MIN(child->count, count) * sizeof *tokens);
        if ((order ?: child->count - count) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void add_child(RadixNode *parent, int index, RadixNode *child) {
    parent->children = xrealloc(parent->children, (parent->child_count + 1) * sizeof(RadixNode *));
    memmove(parent->children + index + 1, parent->children + index,
            (parent->child_count++ - index) * sizeof(RadixNode *));
    parent->children[index] = child;
}

static void remove_child(RadixNode *parent, const RadixNode *child) {
    int index = child_index(parent, child->salt, child->tokens, child->count);
    REQUIRE(parent->children[index] == child);
    memmove(parent->children + index, parent->children + index + 1,
            (--parent->child_count - index) * sizeof(RadixNode *));
}

Radix *radix_new(Storage *storage, bool needs_snapshots) {
    Radix *radix = xmalloc(sizeof *radix);
    *radix = (Radix){storage, &storage->pages, &storage->slots, .needs_snapshots = needs_snapshots};
    TAILQ_INIT(&radix->by_age);
    return radix;
}

static void remove_snapshot(Radix *radix, Snapshot *snapshot) {
    LIST_REMOVE(snapshot, in_node);
    LIST_REMOVE(snapshot, in_tree);
    blocks_drop(radix->slots, snapshot->slot);
    free(snapshot);
}

static bool is_useless(const Radix *radix, const RadixNode *node) {
    return radix->needs_snapshots && node->parent && !node->child_count &&
           LIST_EMPTY(&node->snapshots);
}

/* Removes a leaf, and the ancestors that served only to reach it. */
static void remove_leaf(Radix *radix, RadixNode *node) {
    REQUIRE(!node->child_count);
    for (Snapshot *snapshot = LIST_FIRST(&node->snapshots), *next; snapshot; snapshot = next) {
        next = LIST_NEXT(snapshot, in_node);
        remove_snapshot(radix, snapshot);
    }
    do {
        RadixNode *parent = node->parent;
        remove_child(parent, node);
        TAILQ_REMOVE(&radix->by_age, node, by_age);
        blocks_drop(radix->pages, node->page);
        free(node->children);
        free(node->salt);
        free(node);
        node = parent;
    } while (is_useless(radix, node));
}

void radix_free(Radix *radix) {
    while (!TAILQ_EMPTY(&radix->by_age)) {
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): removal does update the list head */
        remove_leaf(radix, TAILQ_FIRST(&radix->by_age));
    }
    free(radix->root.children);
    free(radix);
}

/* Matching and reuse */

static void node_forget_offers(RadixNode *node) {
    node->is_offered = false;
    Snapshot *snapshot;
    LIST_FOREACH(snapshot, &node->snapshots, in_node)
        snapshot->is_offered = false;
}

static void touch_path(Radix *radix, RadixNode *node) {
    for (; node->parent; node = node->parent) {
        node->used_ms = radix->storage->now_ms;
        node_forget_offers(node);
        TAILQ_REMOVE(&radix->by_age, node, by_age);
        TAILQ_INSERT_TAIL(&radix->by_age, node, by_age);
    }
}

static int common_length(const RadixNode *node, Prefix prefix, int count) {
    if (node->salt && strcmp(node->salt, prefix.salt) != 0)
        return 0;
    int length = 0;
    while (length < node->count && node->start + length < count &&
           node->tokens[length] == prefix.ids[node->start + length])
        length++;
    return length;
}

typedef struct {
    PrefixMatch match;
    RadixNode *node;    /* that holds the last reusable token */
    Snapshot *snapshot; /* if the model needs one */
} Place;

static bool is_for_a_turn(const Snapshot *snapshot) {
    return snapshot->purpose == FOR_ECHO || snapshot->purpose == FOR_NEXT_TURN;
}

static void consider(const Radix *radix, RadixNode *node, int common, Place *best) {
    best->match.shared = MAX(best->match.shared, node->start + common);
    if (!radix->needs_snapshots && node->start + common > best->match.length) {
        best->node = node;
        best->match.length = node->start + common;
    }
    Snapshot *snapshot;
    LIST_FOREACH(snapshot, &node->snapshots, in_node) {
        int position = node->start + snapshot->length;
        if (snapshot->length <= common && position > best->match.length)
            *best = (Place){{position, snapshot->slot, best->match.shared, is_for_a_turn(snapshot)},
                            node,
                            snapshot};
    }
}

static Place find(const Radix *radix, Prefix prefix, int count) {
    Place best = {.match.slot = NO_SLOT};
    const RadixNode *parent = &radix->root;
    for (int start = 0; parent && start < count; start += PAGE_TOKENS) {
        /* The longest match is a neighbour. The last snapshot may be in any sibling, but then there
         * are no more of those than slots. */
        int first = 0, end = parent->child_count;
        if (!radix->needs_snapshots) {
            int index = child_index(parent, prefix.salt, prefix.ids + start,
                                    MIN(PAGE_TOKENS, count - start));
            first = MAX(index - 1, 0), end = MIN(index + 1, end);
        }
        RadixNode *whole = NULL;
        for (int i = first; i < end; i++) {
            RadixNode *child = parent->children[i];
            int common = common_length(child, prefix, count);
            consider(radix, child, common, &best);
            if (common == PAGE_TOKENS)
                whole = child;
        }
        parent = whole;
    }
    return best;
}

PrefixMatch radix_match(const Radix *radix, Prefix prefix, int count, int32_t *pages) {
    Place place = find(radix, prefix, count);
    for (const RadixNode *node = place.node; node && node->parent; node = node->parent)
        pages[node->start / PAGE_TOKENS] = node->page;
    return place.match;
}

/* Of the two snapshots that a request leaves for its next turn, that turn needs only one. */
static void start_from(Radix *radix, Snapshot *source) {
    if (is_for_a_turn(source)) {
        Snapshot *other;
        LIST_FOREACH(other, &radix->snapshots, in_tree) {
            if (other->maker == source->maker && is_for_a_turn(other))
                other->purpose = FOR_NOBODY;
        }
        source->purpose = FOR_NEXT_TURN;
    } else if (source->heir || source->purpose == FOR_NOBODY) {
        source->purpose = FOR_SEVERAL;
    }
    source->heir = source->used_at = source->wanted_at = radix->clock;
}

static void want(const Radix *radix, Snapshot *snapshot, bool for_next_turn) {
    snapshot->wanted_at = radix->clock;
    if (for_next_turn)
        snapshot->used_at = radix->clock;
    if (snapshot->purpose == FOR_SEVERAL)
        return;
    if (for_next_turn)
        snapshot->purpose = FOR_NEXT_TURN;
    else if (snapshot->heir == radix->clock)
        snapshot->purpose = FOR_SEVERAL;
    else if (snapshot->purpose == FOR_NOBODY)
        snapshot->purpose = FOR_ANYBODY;
}

uint64_t radix_reuse(Radix *radix, Prefix prefix, int length, const int32_t *wanted,
                     int wanted_count) {
    radix->clock++;
    Place source = find(radix, prefix, length);
    if (source.node)
        touch_path(radix, source.node);
    if (source.snapshot)
        start_from(radix, source.snapshot);
    for (int i = 0; i < wanted_count; i++) {
        Place place = wanted[i] <= length ? find(radix, prefix, wanted[i]) : (Place){0};
        if (place.snapshot && place.match.length == wanted[i]) {
            touch_path(radix, place.node);
            want(radix, place.snapshot, i == wanted_count - 1);
        }
    }
    return radix->clock;
}

/* Insertion */

/* The child that holds the next page of the prefix, which is made or lengthened if need be. */
static RadixNode *descend(Radix *radix, RadixNode *parent, int start, Prefix prefix, int count,
                          int page) {
    int length = MIN(PAGE_TOKENS, count - start);
    int index = child_index(parent, prefix.salt, prefix.ids + start, length);
    if (index < parent->child_count &&
        common_length(parent->children[index], prefix, count) == length)
        return parent->children[index];
    blocks_hold(radix->pages, page);
    RadixNode *child = index ? parent->children[index - 1] : NULL;
    if (child && common_length(child, prefix, count) == child->count) {
        blocks_drop(radix->pages, child->page);
    } else {
        child = xcalloc(1, sizeof *child);
        child->parent = parent;
        child->salt = start ? NULL : xstrdup(prefix.salt);
        child->start = start;
        add_child(parent, index, child);
        TAILQ_INSERT_TAIL(&radix->by_age, child, by_age);
    }
    child->page = page;
    child->count = length;
    memcpy(child->tokens, prefix.ids + start, length * sizeof *child->tokens);
    return child;
}

static void add_snapshot(Radix *radix, RadixNode *node, const NewSnapshot *taken) {
    Snapshot *snapshot = xmalloc(sizeof *snapshot);
    *snapshot = (Snapshot){.node = node,
                           .length = taken->position - node->start,
                           .slot = taken->slot,
                           .purpose = taken->purpose,
                           .maker = taken->maker,
                           .used_at = radix->clock,
                           .wanted_at = radix->clock};
    blocks_hold(radix->slots, taken->slot);
    LIST_INSERT_HEAD(&node->snapshots, snapshot, in_node);
    LIST_INSERT_HEAD(&radix->snapshots, snapshot, in_tree);
}

static RadixNode *insert_path(Radix *radix, Prefix prefix, int count, const int32_t *pages) {
    RadixNode *node = &radix->root;
    for (int start = 0; start < count; start += PAGE_TOKENS)
        node = descend(radix, node, start, prefix, count, pages[start / PAGE_TOKENS]);
    touch_path(radix, node);
    return node;
}

void radix_insert(Radix *radix, Prefix prefix, int count, const int32_t *pages) {
    REQUIRE(!radix->needs_snapshots);
    insert_path(radix, prefix, count, pages);
}

void radix_insert_snapshot(Radix *radix, Prefix prefix, const int32_t *pages,
                           const NewSnapshot *snapshot) {
    REQUIRE(radix->needs_snapshots && snapshot->position > 0);
    if (find(radix, prefix, snapshot->position).match.length == snapshot->position)
        return;
    Snapshot *older;
    LIST_FOREACH(older, &radix->snapshots, in_tree) {
        if (snapshot->purpose == FOR_NEXT_TURN && older->heir == snapshot->maker &&
            older->purpose != FOR_SEVERAL)
            older->purpose = FOR_NOBODY;
    }
    add_snapshot(radix, insert_path(radix, prefix, snapshot->position, pages), snapshot);
}

/* Offers to the disk */

void radix_forget_offers(Radix *radix) {
    RadixNode *node;
    TAILQ_FOREACH(node, &radix->by_age, by_age)
        node_forget_offers(node);
}

/* The end of a reply is not worth its bytes: many clients never send the reply back unchanged, and
 * for the others the snapshot before it leaves only the reply to compute. */
static bool snapshot_is_due(const Snapshot *snapshot) {
    return !snapshot->is_offered && snapshot->purpose != FOR_NOBODY &&
           snapshot->purpose != FOR_ECHO && snapshot_position(snapshot) >= PAGE_TOKENS;
}

static void offer_path(Radix *radix, RadixNode *last, int length, int slot) {
    const RadixNode *first = last;
    while (first->start > 0)
        first = first->parent;
    Transfer *save = transfer_new(first->salt, length, slot);
    save->used_ms = last->used_ms;
    for (RadixNode *node = last; node->parent; node = node->parent) {
        memcpy(save->ids + node->start, node->tokens,
               MIN(PAGE_TOKENS, length - node->start) * sizeof *save->ids);
        save->pages[node->start / PAGE_TOKENS] = node->page;
        node->is_offered = true;
    }
    storage_begin_transfer(radix->storage, save);
}

static bool offer_snapshot(Radix *radix, Snapshot *snapshot) {
    if (!radix->storage->disk.begin || !snapshot_is_due(snapshot))
        return false;
    snapshot->is_offered = true;
    offer_path(radix, snapshot->node, snapshot_position(snapshot), snapshot->slot);
    return true;
}

/* In an attention-only model, a run of whole pages is offered by its last. */
static bool offer_node(Radix *radix, RadixNode *node) {
    if (!radix->storage->disk.begin || radix->needs_snapshots || node->is_offered ||
        node->count < PAGE_TOKENS)
        return false;
    for (int i = 0; i < node->child_count; i++) {
        if (node->children[i]->count == PAGE_TOKENS)
            return false;
    }
    offer_path(radix, node, node->start + PAGE_TOKENS, NO_SLOT);
    return true;
}

static Snapshot *first_due_snapshot(const RadixNode *node) {
    Snapshot *snapshot, *first = NULL;
    LIST_FOREACH(snapshot, &node->snapshots, in_node) {
        if (snapshot_is_due(snapshot) && (!first || snapshot->length < first->length))
            first = snapshot;
    }
    return first;
}

/* On one path the earlier snapshot comes first, as it may serve for a later one too. */
bool radix_offer_idle(Radix *radix, double used_by_ms) {
    RadixNode *node;
    TAILQ_FOREACH_REVERSE(node, &radix->by_age, NodesByAge, by_age) {
        if (node->used_ms > used_by_ms || radix->pages->references[node->page] > 1)
            continue;
        Snapshot *snapshot = first_due_snapshot(node);
        if (snapshot ? offer_snapshot(radix, snapshot) : offer_node(radix, node))
            return true;
    }
    return false;
}

/* Eviction */

/* A conversation is live for this many requests for each slot. */
enum { LIVE_REQUESTS_PER_SLOT = 2 };

/* Eviction takes the lowest first. A conversation's turn makes as many snapshots spent as it takes
 * new ones, so it costs the others nothing, however long they pause. */
typedef enum { SPENT, SPARE, NEEDED } Need;

static bool is_expected(Purpose purpose) {
    return purpose == FOR_NEXT_TURN || purpose == FOR_SEVERAL;
}

static Need need_of(const Radix *radix, const Snapshot *snapshot) {
    if (snapshot->purpose == FOR_NOBODY)
        return SPENT;
    uint64_t lifetime = (uint64_t)radix->slots->total * LIVE_REQUESTS_PER_SLOT;
    bool is_live = radix->clock - snapshot->used_at <= lifetime;
    return is_expected(snapshot->purpose) && is_live ? NEEDED : SPARE;
}

static Need need_of_leaf(const Radix *radix, const RadixNode *leaf) {
    Need need = SPENT;
    const Snapshot *snapshot;
    LIST_FOREACH(snapshot, &leaf->snapshots, in_node)
        need = MAX(need, need_of(radix, snapshot));
    return need;
}

/* The least recently used of the lowest need. A leaf that a lease holds frees nothing itself, so it
 * comes last, but it may be in the way of pages that do. */
static RadixNode *leaf_to_evict(const Radix *radix) {
    RadixNode *leaf, *least = TAILQ_FIRST(&radix->by_age);
    int least_need = NEEDED + 1;
    TAILQ_FOREACH(leaf, &radix->by_age, by_age) {
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): removal does update the list head */
        if (leaf->child_count || radix->pages->references[leaf->page] > 1)
            continue;
        int need = (int)need_of_leaf(radix, leaf);
        if (need == SPENT)
            return leaf;
        if (need < least_need)
            least = leaf, least_need = need;
    }
    return least;
}

void radix_free_pages(Radix *radix, int count) {
    while (radix->pages->free_count < count && !TAILQ_EMPTY(&radix->by_age)) {
        RadixNode *leaf = leaf_to_evict(radix);
        offer_node(radix, leaf);
        Snapshot *snapshot;
        LIST_FOREACH(snapshot, &leaf->snapshots, in_node)
            offer_snapshot(radix, snapshot);
        remove_leaf(radix, leaf);
    }
}

/* The last snapshot within the first `count` tokens of `node`, or 0. It may lie in a sibling that
 * begins alike. */
static int last_snapshot_within(const RadixNode *node, int count) {
    int last = 0;
    for (int i = 0; i < node->parent->child_count; i++) {
        const RadixNode *sibling = node->parent->children[i];
        if (node->salt && strcmp(node->salt, sibling->salt) != 0)
            continue;
        const Snapshot *other;
        LIST_FOREACH(other, &sibling->snapshots, in_node) {
            if (other->length <= count &&
                memcmp(node->tokens, sibling->tokens, other->length * sizeof *node->tokens) == 0)
                last = MAX(last, snapshot_position(other));
        }
    }
    return last;
}

/* The tokens that would have to be computed again without it. */
static int tokens_saved(const Snapshot *snapshot) {
    const RadixNode *node = snapshot->node;
    int previous = last_snapshot_within(node, snapshot->length - 1);
    while (!previous && (node = node->parent)->parent)
        previous = last_snapshot_within(node, PAGE_TOKENS);
    return snapshot_position(snapshot) - previous;
}

/* That a new snapshot will be wanted. */
static double chance_of(Purpose purpose) {
    return is_expected(purpose) ? 1 : 0.5;
}

double radix_bid(Purpose purpose, int tokens) {
    return is_expected(purpose) || tokens >= BRANCH_TOKENS ? chance_of(purpose) * tokens : 0;
}

/* The tokens that a snapshot is expected to save; all hold the same bytes. Its chance of being
 * wanted falls with the square of its age, and not exponentially, so that a long conversation
 * outlasts many short ones while its user is away. */
static double worth_of(const Radix *radix, const Snapshot *snapshot, int tokens) {
    double age = 1 + (double)(radix->clock - snapshot->wanted_at) / (radix->slots->total / 4.0);
    return chance_of(snapshot->purpose) * tokens / (age * age);
}

bool radix_free_slot(Radix *radix, double bid) {
    if (radix->slots->free_count > 0)
        return true;
    Snapshot *snapshot, *least = NULL;
    Need least_need = NEEDED;
    double least_worth = bid;
    LIST_FOREACH(snapshot, &radix->snapshots, in_tree) {
        if (radix->slots->references[snapshot->slot] > 1)
            continue;
        int tokens = tokens_saved(snapshot);
        double worth = worth_of(radix, snapshot, tokens);
        /* One that saves much is weighed with the needed ones, which may save next to nothing. */
        Need need = need_of(radix, snapshot);
        if (need == SPARE && tokens >= BRANCH_TOKENS)
            need = NEEDED;
        if (need < least_need || (need == least_need && worth < least_worth))
            least = snapshot, least_need = need, least_worth = worth;
    }
    if (!least)
        return false;
    RadixNode *node = least->node;
    offer_snapshot(radix, least);
    remove_snapshot(radix, least);
    if (is_useless(radix, node))
        remove_leaf(radix, node);
    return true;
}

static int count_spare_pages(const Radix *radix, int enough) {
    int spare = radix->pages->free_count;
    for (const RadixNode *node = TAILQ_FIRST(&radix->by_age); node && spare < enough;
         node = TAILQ_NEXT(node, by_age))
        spare += radix->pages->references[node->page] == 1;
    return spare;
}

int radix_spare_pages(const Radix *radix) {
    return count_spare_pages(radix, radix->pages->total);
}

bool radix_can_spare_pages(const Radix *radix, int count) {
    return count_spare_pages(radix, count) >= count;
}

int radix_spare_slots(const Radix *radix) {
    int spare = radix->slots->free_count;
    const Snapshot *snapshot;
    LIST_FOREACH(snapshot, &radix->snapshots, in_tree)
        spare += radix->slots->references[snapshot->slot] == 1;
    return spare;
}
