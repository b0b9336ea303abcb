#include "base/buffer.h"
#include "base/memory.h"
#include "base/random.h"
#include "engine/lookup.h"
#include "engine/ngram_index.h"
#include "tests/unit/unit.h"

enum { MOST = 63, MAX_TEXT = 200 };

/* Each character is a token. */
static int to_ids(const char *text, int32_t ids[MAX_TEXT]) {
    int count = 0;
    for (; text[count]; count++)
        ids[count] = (unsigned char)text[count];
    return count;
}

static Lookup *lookup_of(const char *text, const char *phrase) {
    int32_t ids[MAX_TEXT];
    Lookup *lookup = lookup_new();
    lookup_add_phrase(lookup, ids, to_ids(phrase, ids));
    lookup_add(lookup, ids, to_ids(text, ids));
    return lookup;
}

/* How much of `wanted` a tree of `most` nodes holds, after the text and `path`. */
static int drafted(Lookup *lookup, const char *path, int most, const char *wanted) {
    int32_t ids[MAX_TEXT];
    Proposal tree[MOST];
    int count = lookup_propose(lookup, ids, to_ids(path, ids), most, 0, tree), length = 0;
    for (int i = 0, node = -1; i < count; i++)
        if (tree[i].parent == node && tree[i].token == wanted[length])
            node = i, length++;
    return length;
}

static void add_random(Lookup *lookup, Random *random, int count, int alphabet, IdList *text) {
    for (int i = 0; i < count; i++)
        ids_push(text, random_below(random, alphabet));
    lookup_add(lookup, text->ids + text->count - count, count);
}

TEST(new_text_gets_no_proposal) {
    Lookup *empty = lookup_new(), *fresh = lookup_of("abcdef", "");
    Proposal tree[MOST];
    ck_assert_int_eq(lookup_propose(empty, NULL, 0, MOST, 0, tree), 0);
    ck_assert_int_eq(lookup_propose(fresh, NULL, 0, MOST, 0, tree), 0);
    lookup_free(empty);
    lookup_free(fresh);
}

TEST(a_longer_match_beats_a_newer_one) {
    Lookup *lookup = lookup_of("src/main.c; lib/maTH; cat src/ma", "");
    ck_assert_int_eq(drafted(lookup, "", 4, "in.c"), 4);
    lookup_free(lookup);
}

TEST(a_placeholder_is_not_proposed) {
    Lookup *lookup = lookup_of("look at this ####; look at", "");
    ck_assert_int_eq(drafted(lookup, "", MOST, " this ####"), 10);
    lookup_shun(lookup, '#');
    ck_assert_int_eq(drafted(lookup, "", MOST, " this ####"), 6);
    lookup_free(lookup);
}

TEST(equal_matches_make_a_branch) {
    Lookup *lookup = lookup_of("[open ABC] (open XYZ) {open ", "");
    ck_assert_int_ge(drafted(lookup, "", 24, "ABC"), 2);
    ck_assert_int_ge(drafted(lookup, "", 24, "XYZ"), 2);
    lookup_free(lookup);
}

TEST(a_path_is_followed_and_not_kept) {
    Lookup *lookup = lookup_of("abcdefgh 12345678 .", "");
    ck_assert_int_eq(drafted(lookup, "a path of more than thirty-two tokens: 1234", 4, "5678"), 4);
    ck_assert_int_eq(drafted(lookup, "abcd", 4, "efgh"), 4);
    ck_assert_int_eq(lookup_propose(lookup, NULL, 0, MOST, 0, (Proposal[MOST]){0}), 0);
    lookup_free(lookup);
}

TEST(a_phrase_is_drafted_to_its_end_and_no_further) {
    Lookup *lookup = lookup_of("Hi.<", "<cal=run>");
    lookup_add_phrase(lookup, (int32_t[]){'X', 'Y', -1, 'Z', 'W', -1}, 6);
    Proposal tree[MOST];
    ck_assert_int_eq(drafted(lookup, "", MOST, "cal=run>X"), 8);
    ck_assert_int_eq(lookup_propose(lookup, (int32_t[]){'X'}, 1, MOST, 0, tree), 1);
    lookup_free(lookup);
}

TEST(a_repeat_is_followed_past_the_end_of_the_text) {
    enum { COUNT = 200000 };
    int32_t *ids = xcalloc(COUNT, sizeof *ids);
    Lookup *lookup = lookup_new();
    lookup_add(lookup, ids, COUNT);
    Proposal tree[MOST];
    ck_assert_int_eq(lookup_propose(lookup, NULL, 0, MOST, 0.5f, tree), MOST);
    ck_assert(tree[MOST - 1].token == 0 && tree[MOST - 1].parent == MOST - 2);
    lookup_free(lookup);
    free(ids);
}

/* Short matches abound in random text, and one in `alphabet` is right. */
TEST(it_learns_not_to_trust_matches_that_fail) {
    enum { ALPHABET = 12, TRIALS = 500 };
    Random random = {1, 0};
    IdList text = {0};
    Lookup *lookup = lookup_new();
    add_random(lookup, &random, 1000, ALPHABET, &text);
    float sum = 0;
    for (int i = -TRIALS; i < TRIALS; i++) {
        Proposal best;
        if (i >= 0 && lookup_propose(lookup, NULL, 0, 1, 0, &best))
            sum += best.probability;
        add_random(lookup, &random, 1, ALPHABET, &text);
    }
    ck_assert(sum / TRIALS > 0.5f / ALPHABET && sum / TRIALS < 2.0f / ALPHABET);
    lookup_free(lookup);
    ids_free(&text);
}

TEST_EACH(a_tree_is_ordered_and_a_smaller_one_is_its_start, 20) {
    Random random = {(uint64_t)_i, 0};
    IdList text = {0};
    Lookup *lookup = lookup_new();
    for (int step = 0; step < 20; step++) {
        add_random(lookup, &random, 1 + random_below(&random, 100), 2 + _i, &text);
        Proposal tree[MOST], part[MOST];
        float chances[MOST], given_away[1 + MOST] = {0}, least = random_between(&random, 0, 0.1f);
        int count = lookup_propose(lookup, NULL, 0, MOST, 0, tree), likely = 0;
        for (int i = 0; i < count; i++) {
            int parent = tree[i].parent;
            ck_assert(parent >= -1 && parent < i && tree[i].probability > 0);
            chances[i] = tree[i].probability * (parent < 0 ? 1 : chances[parent]);
            ck_assert(i == 0 || chances[i] <= chances[i - 1]);
            ck_assert((given_away[1 + parent] += tree[i].probability) < 1);
            likely += chances[i] >= least;
            for (int j = 0; j < i; j++)
                ck_assert(tree[j].parent != parent || tree[j].token != tree[i].token);
        }
        int most = random_below(&random, MOST);
        ck_assert_int_eq(lookup_propose(lookup, NULL, 0, most, least, part), MIN(most, likely));
        ck_assert(memcmp(tree, part, (size_t)MIN(most, likely) * sizeof *part) == 0);
    }
    lookup_free(lookup);
    ids_free(&text);
}

static int agreeing(const IdList *text, int position) {
    int length = 0;
    while (length < MIN(position, CONTEXT_TOKENS) &&
           text->ids[position - 1 - length] == text->ids[text->count - 1 - (size_t)length])
        length++;
    return length;
}

TEST_EACH(the_index_reports_true_matches_as_it_grows, 10) {
    Random random = {(uint64_t)_i, 0};
    IdList text = {0};
    NgramIndex index = {0};
    while (text.count < 3000) {
        int count = 8 + random_below(&random, 60), old = (int)text.count;
        int source = old > 200 ? random_below(&random, old - 100) : -1;
        for (int i = 0; i < count; i++)
            ids_push(&text, random_below(&random, 50));
        for (int i = 0; source >= 0 && i < count; i++)
            ids_push(&text, text.ids[source + i]);
        index_add(&index, text.ids + old, (int)text.count - old);

        Context context = index_context(&index);
        NgramMatch matches[MAX_MATCHES];
        bool has_source = source < 0;
        for (int i = index_find(&index, &context, matches) - 1; i >= 0; i--) {
            int position = (int)text.count - matches[i].distance;
            ck_assert_int_eq(matches[i].token, text.ids[position]);
            ck_assert_int_eq(matches[i].length, agreeing(&text, position));
            has_source |= position == source + count;
        }
        ck_assert(has_source);
    }
    index_free(&index);
    ids_free(&text);
}
