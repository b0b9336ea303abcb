/* A cursor over text that may still be growing. A match that runs into the end sets `starved`:
 * more text could change the outcome, so the parser must wait and try again. Since it acts only on
 * outcomes that can't change, any split of the text gives the same result. */
#pragma once

#include "../text.h"

typedef struct {
    Span text;
    size_t at;
    bool ended; /* no more will come, so nothing starves */
    bool starved;
} Scan;

/* Each moves past what it matched, and stays put when it is false. */
bool scan_word(Scan *scan, const char *word);
bool scan_byte(Scan *scan, char *byte);

/* `word`, after any white space. */
bool scan_token(Scan *scan, const char *word);

/* Any white space and then the end of the text. */
bool scan_end(Scan *scan);

/* `opener` after any white space, then a short name on one line, then `closer`. */
bool scan_name(Scan *scan, const char *opener, char closer, Span *name);

/* Is false, so that a failed match reads `return ... || scan_back(scan, start)`. */
static inline bool scan_back(Scan *scan, size_t at) {
    scan->at = at;
    return false;
}

static inline Span scan_since(const Scan *scan, size_t start) {
    return (Span){scan->text.data + start, scan->at - start};
}
