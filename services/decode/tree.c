#include "tree.h"

typedef struct {
    float probability; /* of the path to the node */
    int depth, children;
} Growth;

void tree_grow(Tree *tree, int32_t root, const Guesses *guesses, int nodes, float least) {
    Growth growth[MAX_TREE_NODES] = {{.probability = 1}};
    *tree = (Tree){.count = 1, .tokens = {root}, .parents = {NO_PARENT}};
    while (tree->count < nodes) {
        int parent = NO_PARENT;
        float best = least;
        for (int node = tree->count - 1; node >= 0; node--) {
            const Growth *g = &growth[node];
            if (g->depth == guesses->steps || g->children == guesses->width)
                continue;
            float probability = g->probability * guesses->at[g->depth][g->children].probability;
            if (probability >= best) {
                best = probability;
                parent = node;
            }
        }
        if (parent == NO_PARENT)
            return;
        Growth *g = &growth[parent];
        tree->tokens[tree->count] = guesses->at[g->depth][g->children++].token;
        tree->parents[tree->count] = parent;
        growth[tree->count++] = (Growth){.probability = best, .depth = g->depth + 1};
    }
}

int tree_find_child(const Tree *tree, int node, int32_t token) {
    for (int child = node + 1; child < tree->count; child++)
        if (tree->parents[child] == node && tree->tokens[child] == token)
            return child;
    return -1;
}
