/* The machine's stack frames: machine.c has those of JSON and of arguments, and turn.c those of
 * the reply around them. */
#pragma once

#include <string.h>

#include "grammar/machine.h"

typedef enum {
    FRAME_FIXED,    /* rule: the text, in which a tag is its token if it has one */
    FRAME_VALUE,    /* a Shape that has not begun */
    FRAME_LITERAL,  /* Words */
    FRAME_NUMBER,   /* a NumberRange */
    FRAME_STRING,   /* a StringRule */
    FRAME_ARRAY,    /* a Form, after an item */
    FRAME_OBJECT,   /* a Form, after a member */
    FRAME_KEY,      /* a Form, in the key of a listed member */
    FRAME_DISTINCT, /* in an item or a key that must differ from those before it */
    FRAME_TOOL,     /* in a tool's name */
    FRAME_LIST,     /* after a call in a list */
    FRAME_HEADER,   /* before a message of Harmony that is enforced */
    FRAME_LEAD, /* before a call, or an answer that is enforced; rule: the StringRule of a regex */
    FRAME_PROSE,
    FRAME_END,
} FrameKind;

enum { NO_BLANKS = 41 }; /* a gap is a space, or a newline and up to 40 spaces or tabs */

/* It is hashed, so it has no padding, and the union is zeroed by way of its first member. */
typedef struct {
    const void *rule;
    uint32_t parent; /* what goes on when this has ended */
    uint8_t kind;
    uint8_t depth;  /* the arrays and objects around what it reads */
    uint8_t blanks; /* of the gap before it, so far */
    uint8_t flags;
    union {
        struct {
            uint32_t at, low, high; /* bytes read, and the words that begin so */
            uint32_t count;         /* items or members, as far as it matters */
            uint32_t seen;          /* a Seen in the pool, or 0 */
            uint32_t missing;       /* required members */
        };
        struct {
            Markdown markdown, before_tag;
            uint8_t watched, matched;   /* a bit for each tag that has begun, and its bytes */
            bool tag_leads;             /* it began its line */
            uint8_t leading;            /* the blanks that the reply begins with */
            uint8_t lead_byte, missing; /* of an unfinished character */
            uint8_t labelled;           /* with LABEL: the bytes of before_reasoning so far */
        } prose;
        struct {
            uint32_t inner;   /* the frame that reads it, whose stack ends at distinct_end() */
            uint32_t text;    /* so far */
            uint32_t written; /* those before it */
        } distinct;
        Numeral numeral;
        Spelling spelling;
    };
} Frame;

_Static_assert(sizeof(Frame) == sizeof(void *) + 8 + sizeof(Numeral), "a frame has padding");

/* What an array or object has had. The pool holds only as much of it as is needed. */
typedef struct {
    uint32_t written; /* the texts of its distinct items or keys */
    uint8_t ranks[MAX_MEMBERS / 8];
} Seen;

static inline uint32_t frame_keep(Machine *machine, Frame frame) {
    return pool_add(&machine->pool, &frame, sizeof frame);
}

static inline Frame frame_at(const Machine *machine, uint32_t id) {
    return *(const Frame *)pool_bytes(&machine->pool, id);
}

static inline Frame frame_fixed(const char *text, uint32_t parent) {
    return (Frame){text, parent, FRAME_FIXED, .blanks = NO_BLANKS};
}

/* `text` and then `next`; only that, if the text is empty or NULL. */
static inline Frame frame_before(Machine *machine, const char *text, Frame next) {
    return text && *text ? frame_fixed(text, frame_keep(machine, next)) : next;
}

static inline Seen frame_seen(const Machine *machine, const Frame *frame) {
    Seen seen = {0};
    if (frame->seen)
        memcpy(&seen, pool_bytes(&machine->pool, frame->seen),
               pool_length(&machine->pool, frame->seen));
    return seen;
}

static inline uint32_t seen_keep(Machine *machine, const Form *form, const Seen *seen) {
    size_t bytes = form->kind == FORM_OBJECT ? CEIL_DIV(form->ranks, 8) : 0;
    return pool_add(&machine->pool, seen, offsetof(Seen, ranks) + bytes);
}

/* How many bytes at the start of `text` the symbol stands for; 0 if it does not come there. */
size_t symbol_match(const Machine *machine, const char *text, int symbol);

/* Adds a reading to the machine's next place. */
void frame_emit(Machine *machine, Frame frame);

/* Adds the readings that the symbol leads to. */
void frame_advance(Machine *machine, Frame frame, int symbol);

/* Whether it is a value that has no closer of its own, and is whole. */
bool frame_may_end(const Frame *frame);

/* The parent for a frame that is to be wrapped. */
uint32_t distinct_end(Machine *machine);

/* Holds *frame to texts that are new to `container`, the array or object that lies at or below
 * `parent`. False if it has none. */
bool distinct_wrap(Machine *machine, Frame *frame, uint32_t parent, const Frame *container);
void distinct_advance(Machine *machine, Frame frame, int symbol);

/* Whether its text no longer begins any earlier one. */
static inline bool distinct_is_new(const Frame *frame) {
    return frame->flags;
}

void turn_advance(Machine *machine, Frame frame, int symbol);
bool turn_may_end(const Frame *frame);
Frame turn_start(const Grammar *grammar);
Prose turn_prose(const Grammar *grammar, const Frame *frame);
