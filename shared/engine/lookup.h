/* Drafts from the context: what followed the latest tokens where they came before, in one request's
 * prompt and reply. It does no I/O, and knows nothing of other requests. */
#pragma once

#include <stdint.h>

typedef struct Lookup Lookup;

typedef struct {
    int32_t token;
    int32_t parent;    /* an earlier proposal, or -1 */
    float probability; /* given its parent */
} Proposal;

Lookup *lookup_new(void);
void lookup_free(Lookup *lookup); /* NULL is fine */

/* Extends the text, and learns from the last of the ids how far its matches can be trusted. */
void lookup_add(Lookup *lookup, const int32_t *ids, int count);

/* It never proposes that token of the text, such as an image's placeholder. -1 is none. */
void lookup_shun(Lookup *lookup, int32_t token);

/* Text that the syntax forces; not part of the text. A -1 among the ids parts two phrases. */
void lookup_add_phrase(Lookup *lookup, const int32_t *ids, int count);

/* The likeliest tree of continuations of the text followed by `path` (which may be empty, and is
 * not kept), likeliest paths first: at most `most` nodes, and none whose path is less likely than
 * `least`. Returns their count. The time depends on that count, not on the text. */
int lookup_propose(Lookup *lookup, const int32_t *path, int path_length, int most, float least,
                   Proposal *out);
