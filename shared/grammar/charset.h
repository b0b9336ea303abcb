/* Sets of characters for patterns. A set is a Buffer of CodeRange.
 *
 * ECMAScript, Python and Rust disagree on what \w or \s holds, and so do versions of Unicode. Such
 * a set therefore has a narrow form, whose characters they all put in it, and a `wide` one, which
 * has every character that any of them does. */
#pragma once

#include "grammar/automaton.h"

void charset_add(Buffer *set, uint32_t first, uint32_t last);

/* Sorts and joins the ranges, as a Term needs them. */
void charset_finish(Buffer *set);

/* Moves the characters of `part`, or all the others, into the set. Frees `part`. */
void charset_take(Buffer *set, Buffer *part, bool negated);

/* `letter` is d, s or w, or a dot. */
void charset_add_shorthand(Store *store, Buffer *set, int letter, bool wide);

/* What \p{NAME} stands for. False if PCRE2 does not know the name. */
bool charset_add_property(Store *store, Buffer *set, const char *name, bool wide);

/* Adds the other case of each letter in the set. */
void charset_add_cases(Store *store, Buffer *set, bool wide);
