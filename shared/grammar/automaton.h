/* Sets of strings, as finite automata over code points. A function that makes a Dfa gives NULL
 * if the store's work runs out, or if it is given NULL. */
#pragma once

#include "grammar/store.h"

enum { LAST_CODE_POINT = 0x10FFFF, FIRST_SURROGATE = 0xD800, LAST_SURROGATE = 0xDFFF };

typedef struct {
    uint32_t last; /* it takes the code points after the previous edge's, up to this one */
    uint32_t to;
} DfaEdge;

typedef struct {
    uint32_t first_edge; /* its edges run on until one reaches LAST_CODE_POINT */
    bool accepts;
} DfaState;

typedef struct {
    const DfaState *states; /* the first is the start */
    const DfaEdge *edges;
    uint32_t state_count, edge_count;
} Dfa;

extern const Dfa dfa_anything;

const DfaEdge *dfa_edge(const Dfa *dfa, uint32_t state, uint32_t code_point);
bool dfa_matches(const Dfa *dfa, const char *text, size_t length);
bool dfa_is_empty(const Dfa *dfa);

const Dfa *dfa_both(Store *store, const Dfa *a, const Dfa *b);
const Dfa *dfa_without(Store *store, const Dfa *a, const Dfa *b);

/* Reads the character at *at of valid UTF-8, and moves on. */
uint32_t dfa_read_character(const char *text, size_t length, size_t *at);

/* Regular expressions, as trees */

typedef struct {
    uint32_t first, last;
} CodeRange;

/* Of ranges that ascend and don't overlap, the first that reaches the code point; else `count`. */
size_t ranges_seek(const CodeRange *ranges, size_t count, uint32_t code_point);

typedef enum { EMPTY, SET, WORD, SEQUENCE, CHOICE, REPEAT, START, END, AHEAD, NOT_AHEAD } TermKind;

enum { ENDLESS = -1 };

typedef struct Term {
    TermKind kind;
    const struct Term *left, *right; /* a repeat or a look-ahead has only the left */
    int least, most;
    const CodeRange *ranges; /* of a set: they ascend and don't overlap */
    size_t range_count;
    const char *word;
} Term;

/* The strings in which the term matches: at their start if it is `anchored`, or else anywhere. */
const Dfa *dfa_of_term(Store *store, const Term *term, bool anchored);
