#include "cuts.h"

enum { TOKEN_BYTES = 4, IMAGE_TOKENS = 512 }; /* guesses, which only space the cuts */

void cuts_plan(HistoryCuts *cuts, const MessageMark *marks, size_t count, int context) {
    size_t first = 0, spacing = (size_t)context / 4 * TOKEN_BYTES, passed = 0;
    while (first < count && marks[first].kind == MARK_SYSTEM)
        first++;
    Cut last = {0}, next = {0};
    for (size_t i = first + 1; i < count; i++) {
        const MessageMark *before = &marks[i - 1];
        passed +=
            marks[i].start - before->start + (size_t)before->images * IMAGE_TOKENS * TOKEN_BYTES;
        if (before->kind == MARK_USER)
            next = (Cut){before->start, marks[i].start, 0};
        if (marks[i].kind != MARK_USER && marks[i].kind != MARK_TURN)
            continue;
        next.rest = marks[i].start;
        last = marks[i].kind == MARK_USER ? (Cut){.rest = next.rest} : next;
        if (passed < spacing)
            continue;
        cuts->items = array_grow(cuts->items, (size_t)cuts->high, sizeof last);
        cuts->items[cuts->high++] = last;
        last.rest = passed = 0;
    }
    if (last.rest) {
        cuts->items = array_grow(cuts->items, (size_t)cuts->high, sizeof last);
        cuts->items[cuts->high++] = last;
    }
    cuts->head = cuts->high ? marks[first].start : 0;
}

void cuts_free(HistoryCuts *cuts) {
    free(cuts->items);
    buffer_free(&cuts->whole);
    *cuts = (HistoryCuts){0};
}

bool cuts_try_next(HistoryCuts *cuts, bool fits, Buffer *prompt) {
    if (fits)
        cuts->high = cuts->tried;
    else
        cuts->low = MIN(cuts->tried + 1, cuts->high);
    if (cuts->low == cuts->tried && cuts->high == cuts->tried) {
        cuts_free(cuts);
        return false;
    }
    if (!cuts->tried) {
        cuts->whole = *prompt;
        *prompt = (Buffer){0};
    }
    cuts->tried = (cuts->low + cuts->high) / 2;
    Cut cut = cuts->items[cuts->tried - 1];
    const char *whole = cuts->whole.data;
    buffer_truncate(prompt, 0);
    buffer_add(prompt, whole, cuts->head);
    buffer_add(prompt, whole + cut.user_start, cut.user_end - cut.user_start);
    buffer_add(prompt, whole + cut.rest, cuts->whole.length - cut.rest);
    return true;
}
