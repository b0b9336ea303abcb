/* Runs a grammar a symbol at a time: a byte, or the token of a tag. A place in the reply is a set
 * of stacks, one for each reading that is still possible, and each of them can be brought to an
 * end. Frames and sets are kept once in a pool, so a place is a number, and equal places are equal
 * numbers. */
#pragma once

#include "grammar/grammar.h"

typedef struct {
    const Grammar *grammar;
    unsigned tag_tokens; /* as TagTokens.present */
    InternPool pool;
    IdList next; /* the frames that a step has led to */
    int spare;   /* how many more readings the step may open */

    /* A distinct string makes a new place of every text. For a mask, one that is already new may
     * forget its text, and then nothing can follow its closing quote. */
    bool may_forget, forgot;
} Machine;

typedef uint32_t Place; /* 0 is none */

enum { TAG_SYMBOL = 256 }; /* plus a ControlTag */

Place machine_start(Machine *machine);
Place machine_step(Machine *machine, Place place, int symbol);
bool machine_may_end(const Machine *machine, Place place);

/* The place after the end. */
Place machine_ended(Machine *machine);

/* Between tokens: drops the readings that would make masks or memory too costly. */
Place machine_settle(Machine *machine, Place place);

/* Whether plain text may follow if it has at most *room characters, and only then. */
bool machine_is_open(Machine *machine, Place place, uint32_t *room);

typedef struct {
    bool is_free; /* in reasoning or free text */
    bool in_reasoning;
    bool in_label;           /* where the text that opens reasoning may go on */
    bool may_reason;         /* in reasoning, or where it could still open */
    bool after_blank;        /* in reasoning */
    bool after_call;         /* where only another call may follow, or the end */
    const char *closer;      /* the end of the line, or then what is missing of TAG_END_THINK */
    uint8_t lowest, highest; /* the next byte of an unfinished character; else 0 */
} Prose;

Prose machine_prose(const Machine *machine, Place place);

void machine_free(Machine *machine);
