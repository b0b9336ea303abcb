/* "truncation": "auto". A history that is too long loses its oldest messages, but never the system
 * messages that open it, or the user's message that those which remain are answering.
 *
 * Only the tokenizer knows what fits, so the least cut is found by bisection. Cuts lie about a
 * quarter of the context apart, counted from the start. A conversation therefore keeps one cut, and
 * its cached prefix, for many turns. */
#pragma once

#include "../reply/text.h"

/* What follows the head of the prompt: a user's message, which may be none, and all from `rest`. */
typedef struct {
    size_t user_start, user_end, rest;
} Cut;

/* A zeroed one never cuts. */
typedef struct {
    Cut *items; /* cut i is items[i - 1], and 0 is none */
    size_t head;
    int low, high; /* the cuts that may yet be the one */
    int tried;
    Buffer whole; /* the prompt, once a cut has been tried */
} HistoryCuts;

/* A message in the JSON of a prompt. */
typedef struct {
    size_t start;
    enum {
        MARK_SYSTEM,
        MARK_USER,
        MARK_TURN,
        MARK_OTHER
    } kind; /* a turn begins with an assistant's */
    int images;
} MessageMark;

void cuts_plan(HistoryCuts *cuts, const MessageMark *marks, size_t count, int context);
void cuts_free(HistoryCuts *cuts);

/* Takes whether the prompt fits. True if it has changed it, to be tried in turn. */
bool cuts_try_next(HistoryCuts *cuts, bool fits, Buffer *prompt);
