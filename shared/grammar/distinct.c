/* uniqueItems, and the keys that minProperties counts. Each such value has one spelling, so texts
 * are compared. A text is a chain of links in the pool, and so is a list of texts: equal texts are
 * equal numbers, and a text's number is above those of its beginnings. */
#include "base/memory.h"
#include "grammar/frame.h"

/* A way to a new text that follows an earlier one for longer is not looked for. */
enum { LONGEST_SEARCH = 512 };

typedef struct {
    uint32_t before; /* 0 at the start */
    uint32_t last;   /* a symbol, or a text */
} Link;

static uint32_t chain(Machine *machine, uint32_t before, uint32_t last) {
    return pool_add(&machine->pool, &(Link){before, last}, sizeof(Link));
}

static Link link_at(const Machine *machine, uint32_t id) {
    return *(const Link *)pool_bytes(&machine->pool, id);
}

/* Whether the text is one of the list, or with `as_start`, also whether one begins with it. */
static bool is_among(const Machine *machine, uint32_t list, uint32_t text, bool as_start) {
    for (; list; list = link_at(machine, list).before) {
        uint32_t other = link_at(machine, list).last;
        while (as_start && other > text)
            other = link_at(machine, other).before;
        if (other == text)
            return true;
    }
    return false;
}

uint32_t distinct_end(Machine *machine) {
    return frame_keep(machine, (Frame){.kind = FRAME_END, .depth = 1, .blanks = NO_BLANKS});
}

static bool is_end(const Machine *machine, uint32_t id) {
    return frame_at(machine, id).kind == FRAME_END;
}

static bool is_whole(const Machine *machine, const Frame *inner) {
    return frame_may_end(inner) && is_end(machine, inner->parent);
}

/* Replaces the list by the frames that the symbol leads to. */
static void step_aside(Machine *machine, Frame inner, int symbol, IdList *frames) {
    IdList outer = machine->next;
    int spare = machine->spare;
    machine->next = *frames;
    machine->next.count = 0;
    frame_advance(machine, inner, symbol);
    *frames = machine->next;
    machine->next = outer;
    machine->spare = spare;
}

/* Every reading can be brought to an end, so it is enough to get off the earlier texts. */
static bool leads_to_new(Machine *machine, uint32_t id, uint32_t text, uint32_t written,
                         int depth) {
    Frame inner = frame_at(machine, id);
    if (!is_among(machine, written, text, true))
        return true;
    if ((inner.kind == FRAME_END || is_whole(machine, &inner)) &&
        !is_among(machine, written, text, false))
        return true;
    AUTO(ids_free) IdList frames = {0};
    for (int symbol = 0;
         inner.kind != FRAME_END && depth < LONGEST_SEARCH && symbol < TAG_SYMBOL + TAG_COUNT;
         symbol++) {
        step_aside(machine, inner, symbol, &frames);
        for (size_t i = 0; i < frames.count; i++)
            if (leads_to_new(machine, (uint32_t)frames.ids[i],
                             chain(machine, text, (uint32_t)symbol), written, depth + 1))
                return true;
    }
    return false;
}

/* An array begins as if it had a -0, which is the only second spelling of an integer. */
bool distinct_wrap(Machine *machine, Frame *frame, uint32_t parent, const Frame *container) {
    uint32_t written = frame_seen(machine, container).written;
    if (!written && container->kind == FRAME_ARRAY)
        written = chain(machine, 0, chain(machine, chain(machine, 0, '-'), '0'));
    Frame outer = {.parent = parent, .kind = FRAME_DISTINCT, .blanks = frame->blanks};
    frame->blanks = NO_BLANKS;
    outer.distinct.inner = frame_keep(machine, *frame);
    outer.distinct.written = written;
    *frame = outer;
    return leads_to_new(machine, outer.distinct.inner, 0, written, 0);
}

/* The stack, with that list in its first array or object. */
static Frame with_written(Machine *machine, Frame frame, uint32_t written) {
    if (frame.kind == FRAME_ARRAY || frame.kind == FRAME_OBJECT) {
        Seen seen = frame_seen(machine, &frame);
        seen.written = written;
        frame.seen = seen_keep(machine, frame.rule, &seen);
    } else {
        frame.parent =
            frame_keep(machine, with_written(machine, frame_at(machine, frame.parent), written));
    }
    return frame;
}

static Frame after_text(Machine *machine, const Frame *frame) {
    return with_written(machine, frame_at(machine, frame->parent),
                        chain(machine, frame->distinct.written, frame->distinct.text));
}

void distinct_advance(Machine *machine, Frame frame, int symbol) {
    Frame inner = frame_at(machine, frame.distinct.inner);
    uint32_t written = frame.distinct.written;
    if (machine->may_forget && distinct_is_new(&frame) && inner.kind == FRAME_STRING &&
        !((const StringRule *)inner.rule)->raw) {
        machine->forgot = true;
        frame_advance(machine, inner, symbol);
        return;
    }
    AUTO(ids_free) IdList frames = {0};
    step_aside(machine, inner, symbol, &frames);
    for (size_t i = 0; i < frames.count; i++) {
        Frame next = frame;
        uint32_t id = next.distinct.inner = (uint32_t)frames.ids[i];
        uint32_t text = next.distinct.text = chain(machine, frame.distinct.text, (uint32_t)symbol);
        next.flags = distinct_is_new(&frame) || !is_among(machine, written, text, true);
        if (distinct_is_new(&next) || leads_to_new(machine, id, text, written, 0))
            frame_emit(machine, is_end(machine, id) ? after_text(machine, &next) : next);
    }
    if (is_whole(machine, &inner) &&
        (distinct_is_new(&frame) || !is_among(machine, written, frame.distinct.text, false)))
        frame_advance(machine, after_text(machine, &frame), symbol);
}
