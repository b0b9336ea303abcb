/* How to draft, and a request as the drafter and the MTP head see it. */
#pragma once

#include "base/buffer.h"
#include "engine/draft_vocab.h"
#include "engine/estimates.h"
#include "engine/lookup.h"

typedef struct {
    int pass_rows, tree_rows; /* the most, in all and for one request */
    bool uses_head, uses_text;
    bool remembers;  /* a request starts from the rates that the last one learned */
    TreeShape fixed; /* with steps: the head's trees have this shape, and nothing else is used */
    int draft_vocabs, common_rows, draft_vocab_rows;
    bool few_shapes; /* row counts are rounded, and steps go in runs */
    Mixture mixture;
    /* Both NULL, or costs to plan with instead of this machine's. */
    const CostModel *pass_costs, *step_costs;
} DraftPolicy;

typedef struct {
    /* The caller's, kept up to date between rounds. */
    const IdList *ids;    /* all but the last have KV */
    const int32_t *pages; /* with room for MAX_TREE_NODES entries after the ids */
    int vocab_limit, tokens_left;
    int rope_shift;      /* see Sequence */
    int32_t image_token; /* 0, or 1 + the id that stands for an image's tokens in the ids */
    Stops stops;
    /* The last `behind` ids have no MTP row yet. `before` gives, for each, the row of the caller's
     * hidden vectors that belongs to the token before it. */
    int behind;
    int32_t before[MAX_TREE_NODES];

    /* The drafter's. */
    AcceptanceModel acceptance;
    Lookup *lookup;          /* or NULL */
    DraftVocab *draft_vocab; /* or NULL */
    Draft *draft;            /* this round's, on the host */
    int step_rows;           /* in each of the head's next steps */
    int nodes;               /* in this round's tree */
} Drafting;

typedef struct {
    Drafting *const *at;
    int count;
} Draftings;

/* The root's position. */
static inline int drafting_past(const Drafting *drafting) {
    return (int)drafting->ids->count - 1;
}

/* A pass of `rows` rows over all the requests. */
static inline Load load_of(Draftings all, int rows) {
    Load load = {all.count, .rows = rows};
    for (int i = 0; i < all.count; i++)
        load.entries += drafting_past(all.at[i]);
    return load;
}
