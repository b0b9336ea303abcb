/* Reasoning, free text and the wrapping of calls. Tags count where the reply's parser takes them.
 */
#include <string.h>

#include "base/memory.h"
#include "grammar/frame.h"

enum {
    FRESH = 1 << 0, /* nothing but blanks so far, so <think> would open reasoning */
    REASONING = 1 << 1,
    LINE_START = 1 << 2,
    AFTER_CALL = 1 << 3,
};

enum { MAX_LEADING_BLANKS = 64, MAX_LEADING_NEWLINES = 2 };

typedef enum { OPEN_THINK, CLOSE_THINK, OPEN_CALL, BARE_FUNCTION, TAG_COUNT } Tag;

static const char *const tags[TAG_COUNT] = {"<think>", "</think>", "<tool_call>", "<function="};

/* In a frame of prose, `low` has a bit for each tag of which `at` bytes have been read, `count`
 * the blanks while it is fresh, and `high` and `missing` an unfinished character's last byte and
 * the number of those to come. */
static Frame frame_of(FrameKind kind, unsigned flags) {
    return (Frame){.kind = kind, .blanks = NO_BLANKS, .flags = (uint8_t)flags};
}

static Frame answer_frame(const Grammar *grammar, unsigned flags) {
    return frame_of(grammar_allows_text(grammar) ? FRAME_PROSE : FRAME_LEAD, flags | LINE_START);
}

Frame turn_start(const Grammar *grammar) {
    return grammar->in_reasoning ? frame_of(FRAME_PROSE, REASONING)
                                 : answer_frame(grammar, grammar->may_think ? FRESH : 0);
}

static Frame tool_name(const Grammar *grammar) {
    Frame name = frame_of(FRAME_TOOL, 0);
    name.high = grammar->tools.count;
    return name;
}

static Frame after_call_tag(Machine *machine) {
    const char *opening = machine->grammar->xml ? "\n<function=" : "\n{\"name\": \"";
    return frame_fixed(opening, frame_keep(machine, tool_name(machine->grammar)));
}

static void advance_tool_name(Machine *machine, Frame name, int byte) {
    const Grammar *grammar = machine->grammar;
    if (!words_narrow(&grammar->tools, &name.low, &name.high, name.at++, byte))
        return;
    const Word *tool = &grammar->tools.items[name.low];
    if (tool->length > name.at) {
        frame_emit(machine, name);
        return;
    }
    Frame rest = grammar->one_call              ? frame_of(FRAME_END, 0)
                 : grammar_allows_text(grammar) ? frame_of(FRAME_PROSE, 0)
                                                : frame_of(FRAME_LEAD, AFTER_CALL);
    Frame closing =
        frame_fixed(grammar->xml ? "\n</tool_call>" : "}\n</tool_call>", frame_keep(machine, rest));
    frame_emit(machine, (Frame){tool->value, frame_keep(machine, closing), FRAME_VALUE,
                                .blanks = grammar->xml ? NO_BLANKS : 0});
}

static void advance_lead(Machine *machine, Frame lead, int byte) {
    const Grammar *grammar = machine->grammar;
    if (byte == '\n') {
        if (++lead.count <= MAX_LEADING_NEWLINES)
            frame_emit(machine, lead);
    } else if (byte == '<') {
        if (lead.flags & FRESH) {
            uint32_t reasoning = frame_keep(machine, frame_of(FRAME_PROSE, REASONING));
            frame_advance(machine, frame_fixed(tags[OPEN_THINK], reasoning), byte);
        }
        if (grammar->tools.count) {
            uint32_t call = frame_keep(machine, after_call_tag(machine));
            frame_advance(machine, frame_fixed(tags[OPEN_CALL], call), byte);
        }
    } else if (grammar->answer && !(lead.flags & AFTER_CALL)) {
        uint32_t end = frame_keep(machine, frame_of(FRAME_END, 0));
        frame_advance(machine, (Frame){grammar->answer, end, FRAME_VALUE, .blanks = NO_BLANKS},
                      byte);
    }
}

static unsigned tags_that_count(const Grammar *grammar, unsigned flags) {
    if (flags & REASONING)
        return 1u << CLOSE_THINK;
    bool calls = grammar->tools.count;
    return (flags & FRESH ? 1u << OPEN_THINK : 0) | (calls ? 1u << OPEN_CALL : 0) |
           (calls && grammar->xml && flags & LINE_START ? 1u << BARE_FUNCTION : 0);
}

static Frame after_tag(Machine *machine, Tag tag) {
    return tag == OPEN_THINK    ? frame_of(FRAME_PROSE, REASONING)
           : tag == CLOSE_THINK ? answer_frame(machine->grammar, 0)
           : tag == OPEN_CALL   ? after_call_tag(machine)
                                : tool_name(machine->grammar);
}

/* Any byte may come. Characters are followed only so that a budget ends reasoning between two. */
static void advance_prose(Machine *machine, const Frame *prose, int byte) {
    const Grammar *grammar = machine->grammar;
    Frame next = frame_of(FRAME_PROSE, prose->flags & REASONING);
    unsigned begun = byte == '<' ? tags_that_count(grammar, prose->flags) : prose->low;
    uint32_t at = byte == '<' ? 0 : prose->at;
    for (Tag tag = 0; tag < TAG_COUNT; tag++) {
        if (!(begun >> tag & 1) || tags[tag][at] != byte)
            continue;
        if (!tags[tag][at + 1]) {
            frame_emit(machine, after_tag(machine, tag));
            return;
        }
        next.low |= 1u << tag;
        next.at = at + 1;
    }
    if (prose->flags & FRESH && byte && strchr(" \t\r\n", byte) &&
        prose->count < MAX_LEADING_BLANKS) {
        next.flags |= FRESH;
        next.count = prose->count + 1;
    }
    if (byte == '\n') {
        next.flags |= LINE_START;
    } else if (next.flags & REASONING && byte >= 0xC2 && byte <= 0xF4) {
        next.missing = 1 + (byte >= 0xE0) + (byte >= 0xF0);
        next.high = (uint32_t)byte;
    } else if ((byte & 0xC0) == 0x80 && prose->missing) {
        next.missing = prose->missing - 1;
    }
    frame_emit(machine, next);
}

void turn_advance(Machine *machine, Frame frame, int byte) {
    if (frame.kind == FRAME_TOOL)
        advance_tool_name(machine, frame, byte);
    else if (frame.kind == FRAME_LEAD)
        advance_lead(machine, frame, byte);
    else if (frame.kind == FRAME_PROSE)
        advance_prose(machine, &frame, byte);
}

/* A reply that ends in reasoning has no answer, and the parser would take calls out of it. */
bool turn_may_end(const Grammar *grammar, const Frame *frame) {
    if (frame->flags & REASONING)
        return grammar_allows_text(grammar) && !grammar->tools.count;
    return frame->kind == FRAME_PROSE || frame->kind == FRAME_END || frame->flags & AFTER_CALL;
}

Prose turn_prose(const Frame *frame) {
    if (frame->kind != FRAME_PROSE)
        return (Prose){.after_call = frame->kind == FRAME_LEAD && frame->flags & AFTER_CALL};
    Prose prose = {true, frame->flags & REASONING, .closer = tags[CLOSE_THINK]};
    /* Templates put the tag on a line of its own, and the next turn reuses only what they write. */
    if (prose.in_reasoning)
        prose.closer = frame->at || frame->flags & LINE_START ? prose.closer + frame->at : "\n";
    if (frame->missing) {
        prose.lowest = frame->high == 0xE0 ? 0xA0 : frame->high == 0xF0 ? 0x90 : 0x80;
        prose.highest = frame->high == 0xED ? 0x9F : frame->high == 0xF4 ? 0x8F : 0xBF;
    }
    return prose;
}
