/* Draft trees. The root is the last token chosen, which has no KV yet. */
#pragma once

#include "backend/ops.h"

enum { MAX_DRAFT_STEPS = 32, MAX_DRAFT_WIDTH = 8 };

typedef struct {
    int count;
    int32_t tokens[MAX_TREE_NODES];
    int parents[MAX_TREE_NODES]; /* earlier nodes; NO_PARENT for the root */
} Tree;

/* The best tokens at each step of one greedy chain of drafts. */
typedef struct {
    int steps, width;
    Candidate at[MAX_DRAFT_STEPS][MAX_DRAFT_WIDTH];
} Guesses;

/* Grows the likeliest paths first, to at most `nodes`, none of them less likely than `least`. */
void tree_grow(Tree *tree, int32_t root, const Guesses *guesses, int nodes, float least);

/* The child of `node` that holds `token`, or -1. */
int tree_find_child(const Tree *tree, int node, int32_t token);
