/* Which prefixes of the tree are offered to the disk. */
#include <string.h>

#include "base/memory.h"
#include "radix_nodes.h"

void radix_save_evicted(Radix *radix, TransferTaker *taker, void *context) {
    radix->taker = taker;
    radix->taker_context = context;
}

void radix_set_time(Radix *radix, double now_ms) {
    radix->now_ms = now_ms;
}

void node_forget_offers(Node *node) {
    node->is_offered = false;
    Snapshot *snapshot;
    LIST_FOREACH(snapshot, &node->snapshots, in_node) {
        snapshot->is_offered = false;
    }
}

void radix_forget_offers(Radix *radix) {
    Node *node;
    TAILQ_FOREACH(node, &radix->by_age, by_age) {
        node_forget_offers(node);
    }
}

/* The end of a reply is not worth its bytes: many clients never send the reply back unchanged, and
 * for the others the snapshot before it leaves only the reply to compute. */
static bool snapshot_is_due(const Snapshot *snapshot) {
    return !snapshot->is_offered && snapshot->purpose != FOR_NOBODY &&
           snapshot->purpose != FOR_ECHO && snapshot_position(snapshot) >= PAGE_TOKENS;
}

/* In a dense model, a run of whole pages is offered by its last. */
static bool node_is_due(const Radix *radix, const Node *node) {
    if (radix->needs_snapshots || node->is_offered || node->count < PAGE_TOKENS)
        return false;
    const Node *child;
    LIST_FOREACH(child, &node->children, sibling) {
        if (child->count == PAGE_TOKENS)
            return false;
    }
    return true;
}

static Transfer *offer_path(Node *last, int length, int slot) {
    const Node *first = last;
    while (first->start > 0)
        first = first->parent;
    Transfer *save = transfer_new(first->salt, length, slot);
    save->used_ms = last->used_ms;
    for (Node *node = last; node->parent; node = node->parent) {
        memcpy(save->ids + node->start, node->tokens,
               MIN(PAGE_TOKENS, length - node->start) * sizeof *save->ids);
        save->pages[node->start / PAGE_TOKENS] = node->page;
        node->is_offered = true;
    }
    return save;
}

static Transfer *offer_node(Node *node) {
    return offer_path(node, node->start + PAGE_TOKENS, NO_SLOT);
}

static Transfer *offer_snapshot(Snapshot *snapshot) {
    snapshot->is_offered = true;
    return offer_path(snapshot->node, snapshot_position(snapshot), snapshot->slot);
}

void radix_offer_snapshot(Radix *radix, Snapshot *snapshot) {
    if (radix->taker && snapshot_is_due(snapshot))
        radix->taker(radix->taker_context, offer_snapshot(snapshot));
}

void radix_offer_leaf(Radix *radix, Node *leaf) {
    if (radix->taker && node_is_due(radix, leaf))
        radix->taker(radix->taker_context, offer_node(leaf));
    Snapshot *snapshot;
    LIST_FOREACH(snapshot, &leaf->snapshots, in_node) {
        radix_offer_snapshot(radix, snapshot);
    }
}

static Snapshot *first_due_snapshot(const Node *node) {
    Snapshot *snapshot, *first = NULL;
    LIST_FOREACH(snapshot, &node->snapshots, in_node) {
        if (snapshot_is_due(snapshot) && (!first || snapshot->length < first->length))
            first = snapshot;
    }
    return first;
}

/* On one path the earlier snapshot comes first, as it may serve for a later one too. */
Transfer *radix_offer_idle(Radix *radix, double used_by_ms) {
    Node *node;
    TAILQ_FOREACH_REVERSE(node, &radix->by_age, NodesByAge, by_age) {
        if (node->used_ms > used_by_ms || radix->pages->references[node->page] > 1)
            continue;
        if (node_is_due(radix, node))
            return offer_node(node);
        Snapshot *snapshot = first_due_snapshot(node);
        if (snapshot)
            return offer_snapshot(snapshot);
    }
    return NULL;
}
