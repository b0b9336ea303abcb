/* What radix.c and radix_offers.c share. */
#pragma once

#include <sys/queue.h>

#include "backend/batch.h"
#include "radix.h"

typedef struct Node Node;

typedef struct Snapshot {
    Node *node;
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
 * their own copy of it. */
struct Node {
    Node *parent;
    char *salt;             /* in a child of the root */
    int start, count, page; /* `start` is the position of the first token */
    int32_t tokens[PAGE_TOKENS];
    double used_ms;
    bool is_offered; /* in a dense model, as a snapshot is */
    LIST_HEAD(, Node) children;
    LIST_HEAD(, Snapshot) snapshots;
    LIST_ENTRY(Node) sibling;
    TAILQ_ENTRY(Node) by_age;
};

struct Radix {
    Stock *pages, *slots;
    bool needs_snapshots;
    Node root;
    /* Least recently used first, and a child before its parent. */
    TAILQ_HEAD(NodesByAge, Node) by_age;
    LIST_HEAD(, Snapshot) snapshots;
    uint64_t clock; /* counts requests */
    double now_ms;
    TransferTaker *taker; /* of what is evicted, or NULL */
    void *taker_context;
};

static inline int snapshot_position(const Snapshot *snapshot) {
    return snapshot->node->start + snapshot->length;
}

void node_forget_offers(Node *node);

/* Before they are evicted. */
void radix_offer_snapshot(Radix *radix, Snapshot *snapshot);
void radix_offer_leaf(Radix *radix, Node *leaf);
