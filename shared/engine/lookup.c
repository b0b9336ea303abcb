#include "engine/lookup.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "engine/ngram_index.h"

/* How likely each token that a match offers is to come next. It is a softmax over those tokens and
 * "none of them", of a weighted sum of features. The weights start at fixed values, and follow the
 * request's own text by gradient descent. */

/* Lengths and counts enter as logarithms. */
enum {
    BIAS,
    LENGTH,     /* of the token's longest match */
    IS_LONGEST, /* no other token has a longer one */
    IS_WHOLE,   /* it spans the whole context */
    ECHOES,     /* around that match, as after a changed name or number */
    COUNT,      /* of its matches in the text */
    AGE,        /* of the newest, as a share of the text */
    PHRASE,     /* the length of its longest match in a phrase */
    /* These are the same for all the tokens, and so weigh them against "none". */
    RIVALS,
    LONGEST,
    LONGEST_RIVALS,
    FEATURE_COUNT,
};

enum { MAX_GUESSES = 2 * MAX_MATCHES };

/* The likeliest weights for the replies in the first 10 conversations of MLPerf's agentic trace. */
static const float first_weights[FEATURE_COUNT] = {
    [BIAS] = -1.92f,    [LENGTH] = 1.10f,          [IS_LONGEST] = 0.81f,
    [IS_WHOLE] = 1.25f, [ECHOES] = 0.34f,          [COUNT] = 0.37f,
    [AGE] = -0.60f,     [PHRASE] = 1.35f,          [RIVALS] = -0.29f,
    [LONGEST] = -0.51f, [LONGEST_RIVALS] = -0.67f,
};

/* What differs most between kinds of text is how often any match is right. */
static const float learning_rate = 0.005f, bias_learning_rate = 0.05f;
static const float max_score = 14; /* nothing is certain, and nothing overflows */

typedef struct {
    int32_t token;
    float probability;
    float features[FEATURE_COUNT];
} Guess;

struct Lookup {
    NgramIndex text, phrases;
    int32_t shunned; /* or -1 */
    float weights[FEATURE_COUNT];
    float logs[MAX_GUESSES + 1]; /* log2 of the index */
    Guess guesses[MAX_GUESSES];  /* for the latest context */
    int guess_count;
    float *chances; /* of each proposal's whole path */
    int chance_capacity;
};

/* What the matches say of one token. */
typedef struct {
    int32_t token;
    int length, echoes, count, distance, phrase_length;
} Evidence;

typedef struct {
    Evidence items[MAX_GUESSES];
    int count;
} Offered;

static Evidence *evidence_for(Offered *offered, int32_t token, int text_length) {
    for (int i = 0; i < offered->count; i++)
        if (offered->items[i].token == token)
            return &offered->items[i];
    offered->items[offered->count] = (Evidence){.token = token, .distance = text_length};
    return &offered->items[offered->count++];
}

static void gather(Offered *offered, const Lookup *lookup, const Context *context) {
    const NgramIndex *text = &lookup->text, *phrases = &lookup->phrases;
    NgramMatch matches[MAX_MATCHES];
    int text_length = index_length(text);
    offered->count = 0;
    for (const NgramMatch *match = matches, *end = matches + index_find(text, context, matches);
         match < end; match++) {
        if (match->token == lookup->shunned)
            continue;
        Evidence *evidence = evidence_for(offered, match->token, text_length);
        evidence->count++;
        evidence->distance = MIN(evidence->distance, match->distance);
        if (match->length > evidence->length)
            evidence->length = match->length, evidence->echoes = 0;
        if (match->length == evidence->length)
            evidence->echoes = MAX(evidence->echoes, match->echoes);
    }
    for (const NgramMatch *match = matches, *end = matches + index_find(phrases, context, matches);
         match < end; match++) {
        Evidence *evidence = evidence_for(offered, match->token, text_length);
        evidence->phrase_length = MAX(evidence->phrase_length, match->length);
        evidence->length = MAX(evidence->length, match->length);
    }
}

/* Sets the guesses. */
static void guess_after(Lookup *lookup, const Context *context) {
    Offered offered;
    gather(&offered, lookup, context);
    int longest = 0, longest_rivals = 0;
    for (int i = 0; i < offered.count; i++)
        longest = MAX(longest, offered.items[i].length);
    for (int i = 0; i < offered.count; i++)
        longest_rivals += offered.items[i].length == longest;

    const float *logs = lookup->logs;
    float per_token = 1 / (float)(index_length(&lookup->text) + 1), total = 1; /* "none" scores 0 */
    for (int i = 0; i < offered.count; i++) {
        const Evidence *evidence = &offered.items[i];
        Guess *guess = &lookup->guesses[i];
        float *features = guess->features, score = 0;
        features[BIAS] = 1;
        features[LENGTH] = logs[evidence->length];
        features[IS_LONGEST] = (float)(evidence->length == longest);
        features[IS_WHOLE] = (float)(evidence->length == CONTEXT_TOKENS);
        features[ECHOES] = logs[evidence->echoes + 1];
        features[COUNT] = logs[evidence->count + 1];
        features[AGE] = log2f((float)(evidence->distance + 1) * per_token) / 4;
        features[PHRASE] = logs[evidence->phrase_length + 1];
        features[RIVALS] = logs[offered.count];
        features[LONGEST] = logs[longest];
        features[LONGEST_RIVALS] = logs[longest_rivals];
        for (int f = 0; f < FEATURE_COUNT; f++)
            score += lookup->weights[f] * features[f];
        guess->token = evidence->token;
        guess->probability = expf(MIN(score, max_score));
        total += guess->probability;
    }
    lookup->guess_count = offered.count;
    for (int i = 0; i < offered.count; i++)
        lookup->guesses[i].probability /= total;
}

/* `token` is what came after the context of the guesses. */
static void learn(Lookup *lookup, int32_t token) {
    for (int i = 0; i < lookup->guess_count; i++) {
        const Guess *guess = &lookup->guesses[i];
        float surprise = (float)(guess->token == token) - guess->probability;
        for (int f = 0; f < FEATURE_COUNT; f++)
            lookup->weights[f] +=
                (f == BIAS ? bias_learning_rate : learning_rate) * surprise * guess->features[f];
    }
}

/* The text */

enum { LESSON_TOKENS = 32 }; /* each costs a search, and a prompt's end is most like its reply */

Lookup *lookup_new(void) {
    Lookup *lookup = xcalloc(1, sizeof *lookup);
    lookup->shunned = -1;
    memcpy(lookup->weights, first_weights, sizeof first_weights);
    for (int i = 0; i <= MAX_GUESSES; i++)
        lookup->logs[i] = log2f((float)MAX(i, 1));
    return lookup;
}

void lookup_free(Lookup *lookup) {
    if (!lookup)
        return;
    index_free(&lookup->text);
    index_free(&lookup->phrases);
    free(lookup->chances);
    free(lookup);
}

void lookup_add(Lookup *lookup, const int32_t *ids, int count) {
    int skipped = MAX(count - LESSON_TOKENS, 0);
    index_add(&lookup->text, ids, skipped);
    for (int i = skipped; i < count; i++) {
        Context context = index_context(&lookup->text);
        guess_after(lookup, &context);
        learn(lookup, ids[i]);
        index_add(&lookup->text, ids + i, 1);
    }
}

void lookup_shun(Lookup *lookup, int32_t token) {
    lookup->shunned = token;
}

void lookup_add_phrase(Lookup *lookup, const int32_t *ids, int count) {
    index_add(&lookup->phrases, ids, count);
    index_add(&lookup->phrases, &(int32_t){INDEX_GAP}, 1);
}

/* Proposing a tree */

/* `context`, followed by `count` ids. */
static Context followed_by(const Context *context, const int32_t *ids, int count) {
    Context longer;
    int taken = MIN(count, CONTEXT_TOKENS), kept = CONTEXT_TOKENS - taken;
    memcpy(longer.ids, context->ids + taken, (size_t)kept * sizeof *ids);
    for (int i = 0; i < taken; i++)
        longer.ids[kept + i] = ids[count - taken + i];
    return longer;
}

/* The best nodes so far, likeliest first. A child is less likely than its parent, so it lands
 * behind every node that has been expanded, and their numbers never change. */
typedef struct {
    Proposal *nodes;
    float *chances;
    int count, most;
    float least;
} Ranking;

static Context context_at(const Context *root, const Ranking *ranking, int node) {
    int32_t path[CONTEXT_TOKENS];
    int start = CONTEXT_TOKENS;
    for (; node >= 0 && start > 0; node = ranking->nodes[node].parent)
        path[--start] = ranking->nodes[node].token;
    return followed_by(root, path + start, CONTEXT_TOKENS - start);
}

static void rank(Ranking *ranking, Proposal proposal) {
    float chance =
        proposal.probability * (proposal.parent < 0 ? 1 : ranking->chances[proposal.parent]);
    bool is_full = ranking->count == ranking->most;
    if (chance < ranking->least || (is_full && chance <= ranking->chances[ranking->most - 1]))
        return;
    int at = is_full ? ranking->most - 1 : ranking->count++;
    for (; at > 0 && ranking->chances[at - 1] < chance; at--) {
        ranking->nodes[at] = ranking->nodes[at - 1];
        ranking->chances[at] = ranking->chances[at - 1];
    }
    ranking->nodes[at] = proposal;
    ranking->chances[at] = chance;
}

int lookup_propose(Lookup *lookup, const int32_t *path, int path_length, int most, float least,
                   Proposal *out) {
    if (most > lookup->chance_capacity) {
        lookup->chance_capacity = most;
        lookup->chances = xrealloc(lookup->chances, (size_t)most * sizeof(float));
    }
    Context end = index_context(&lookup->text), root = followed_by(&end, path, path_length);
    Ranking ranking = {out, lookup->chances, .most = most, .least = least};
    for (int node = -1; node < MIN(ranking.count, most - 1); node++) {
        Context context = context_at(&root, &ranking, node);
        guess_after(lookup, &context);
        for (const Guess *next = lookup->guesses; next < lookup->guesses + lookup->guess_count;
             next++)
            rank(&ranking, (Proposal){next->token, node, next->probability});
    }
    return ranking.count;
}
