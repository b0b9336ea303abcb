/* Strings of a set and a length, a byte at a time: quoted as in JSON, or raw. Either is valid
 * UTF-8. A byte is taken only if some string that fits begins so. */
#pragma once

#include "grammar/automaton.h"

#define UNLIMITED UINT32_MAX

typedef struct {
    const Dfa *dfa;
    uint32_t least, most; /* in code points */
    bool raw;
    bool canonical; /* only what must be escaped is, and never by \u */
    /* [least + 1][states]: the fewest characters that end the string, after so many have led to
     * that state. UNLIMITED if none do. */
    const uint32_t *shortest;
    const bool *open; /* [states]: any plain text may follow, if the length allows */
} StringRule;

/* It is quoted. NULL if `dfa` is, or the work runs out. */
const StringRule *spelling_rule(Store *store, const Dfa *dfa, uint32_t least, uint32_t most);

/* The same strings as a quoted rule has, but raw. */
static inline const StringRule *spelling_raw(const StringRule *quoted) {
    return quoted + 1;
}

/* The strings of a quoted rule that have such a spelling, each with that alone. NULL as above. */
const StringRule *spelling_canonical(Store *store, const StringRule *quoted);

/* True only if the rule has that many strings. */
bool spelling_has_at_least(const StringRule *rule, uint32_t count);

bool spelling_is_possible(const StringRule *rule);
bool spelling_admits(const StringRule *rule, const char *text, size_t length);

/* Plain characters are those that end nothing, in a string of either kind or in free text. */
static inline bool is_plain(uint32_t code_point) {
    return code_point >= ' ' && code_point != '"' && code_point != '\\' &&
           (code_point < '<' || code_point > '>');
}

/* How much of a string has been read; zeroed at first. It has no padding, as it is hashed. */
typedef struct {
    uint32_t phase, state, count;
    uint32_t partial, missing; /* an unfinished character's bits, and its bytes or digits to come */
    uint32_t high_surrogate;
} Spelling;

typedef enum { SPELLING_REFUSED, SPELLING_TAKEN, SPELLING_CLOSED } SpellingStep;

SpellingStep spelling_step(const StringRule *rule, Spelling *spelling, int byte);

/* Whether a raw string may end here. */
bool spelling_is_whole(const StringRule *rule, const Spelling *spelling);

/* Whether all plain text of up to *room characters may follow, and no longer plain text. */
bool spelling_is_open(const StringRule *rule, const Spelling *spelling, uint32_t *room);
