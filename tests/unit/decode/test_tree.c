#include "services/decode/tree.h"
#include "tests/unit/unit.h"

static const Guesses guesses = {.steps = 3,
                                .width = 2,
                                .at = {{{10, 0, 0.6f}, {11, 0, 0.35f}},
                                       {{20, 0, 0.9f}, {21, 0, 0.05f}},
                                       {{30, 0, 0.5f}, {31, 0, 0.4f}}}};

TEST(the_likeliest_paths_come_first) {
    Tree tree;
    tree_grow(&tree, 7, &guesses, 7, 0);
    ck_assert_int_eq(tree.count, 7);
    ck_assert_mem_eq(tree.tokens, ((int32_t[]){7, 10, 20, 11, 20, 30, 31}), 7 * sizeof(int32_t));
    ck_assert_mem_eq(tree.parents, ((int[]){NO_PARENT, 0, 1, 0, 3, 2, 2}), 7 * sizeof(int));
    ck_assert_int_eq(tree_find_child(&tree, 3, 20), 4);
    ck_assert_int_eq(tree_find_child(&tree, 0, 20), -1);
}

TEST(growth_ends_with_the_guesses_or_the_likelihood) {
    Tree tree;
    tree_grow(&tree, 7, &guesses, MAX_TREE_NODES, 0);
    ck_assert_int_eq(tree.count, 1 + 2 + 4 + 8);
    tree_grow(&tree, 7, &guesses, MAX_TREE_NODES, 0.5f);
    ck_assert_int_eq(tree.count, 3);
}
