/* JSON Schema's `pattern` and a reply's regex, which are regular expressions as far as they are
 * regular. */
#pragma once

#include "grammar/automaton.h"

typedef struct {
    const Dfa *dfa;
    uint32_t least, most; /* characters, where that saves the automaton from counting */
} Pattern;

/* Where the dialects disagree, as charset.h says, a string may match in some and not in others. */
typedef enum {
    FOUND_BY_ALL,    /* the strings in which every dialect finds a match */
    FOUND_UNCOUNTED, /* the same, with all of it in `dfa` */
    FOUND_BY_ANY,    /* those in which some dialect may, also all in `dfa` */
    MATCHED_WHOLE,   /* by every dialect, with Python's reading of the syntax */
} PatternUse;

/* NULL, with *fault set to the reason, for back-references, word boundaries, look-behinds, and
 * look-aheads under * or +. */
const Pattern *pattern_compile(Store *store, const char *text, size_t length, PatternUse use,
                               const char **fault);

/* For a pattern of our own, which fails only if the work runs out. It must not be of the form
 * ^X{m,n}$. */
const Dfa *pattern_builtin(Store *store, const char *text);
