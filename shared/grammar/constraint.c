#include "grammar/constraint.h"

#include <ctype.h>
#include <string.h>

#include "base/memory.h"
#include "grammar/lexicon.h"
#include "grammar/machine.h"

/* Finds the tokens that a machine takes, by walking their trie. Each step is worked out once in
 * a walk and then looked up, and all that the walk adds to the machine is forgotten after it. */

enum { UNKNOWN, DEAD, FIRST_ROW, MAX_ROWS = 4096 };

/* Scratch memory, kept between walks. A zeroed one is ready for use. */
typedef struct {
    uint16_t (*rows)[256]; /* the row that each byte leads to */
    Place *places;         /* of each row */
    uint32_t row_count, row_capacity;
    uint16_t *row_of; /* by place; believed only if that row has the place */
    size_t row_of_count;
} Walker;

/* The walk so far, at one depth of the trie. */
typedef struct {
    uint32_t row; /* UNKNOWN once the rows have run out */
    Place place;
    uint32_t pool_count; /* what the pool must keep for it, if it has no row */
} Level;

static uint32_t row_for(Walker *walker, Place place) {
    if (!place)
        return DEAD;
    uint32_t row = place < walker->row_of_count ? walker->row_of[place] : UNKNOWN;
    if (row >= FIRST_ROW && row < walker->row_count && walker->places[row] == place)
        return row;
    if (walker->row_count == MAX_ROWS)
        return UNKNOWN;
    if (place >= walker->row_of_count) {
        free(walker->row_of); /* some places get a second row, which does no harm */
        walker->row_of_count = 2 * (size_t)place + 1024;
        walker->row_of = xcalloc(walker->row_of_count, sizeof *walker->row_of);
    }
    if (walker->row_count >= walker->row_capacity) {
        walker->row_capacity = MAX(64, 2 * walker->row_capacity);
        walker->rows = xrealloc(walker->rows, walker->row_capacity * sizeof *walker->rows);
        walker->places = xrealloc(walker->places, walker->row_capacity * sizeof(Place));
    }
    row = walker->row_count++;
    memset(walker->rows[row], UNKNOWN, sizeof walker->rows[row]);
    walker->places[row] = place;
    return walker->row_of[place] = (uint16_t)row;
}

/* `kept` is what the pool must keep for the rows. Beyond it, only the present path is kept. */
static uint32_t work_out(Walker *walker, Machine *machine, Level *from, int byte, uint32_t *kept) {
    bool had_rows = walker->row_count < MAX_ROWS;
    pool_truncate(&machine->pool, from->row ? *kept : from->pool_count);
    Place place = machine_step(machine, from->row ? walker->places[from->row] : from->place, byte);
    uint32_t row = from->row || !place ? row_for(walker, place) : UNKNOWN;
    if (had_rows)
        *kept = machine->pool.count;
    if (from->row)
        walker->rows[from->row][byte] = (uint16_t)row;
    from[1] = (Level){row, place, machine->pool.count};
    return row;
}

/* Sets the bits of the tokens that may follow `place`. */
static void walker_mark(Walker *walker, Machine *machine, Place place, const TokenTrie *trie,
                        uint32_t *mask) {
    uint32_t before = machine->pool.count, kept = before;
    AUTO_FREE Level *levels = xmalloc((trie->depth + 1) * sizeof *levels);
    walker->row_count = FIRST_ROW;
    levels[0].row = row_for(walker, place);
    for (uint32_t i = 0; i < trie->count;) {
        const TokenNode *node = &trie->nodes[i];
        Level *from = &levels[node->depth];
        uint32_t row = from->row ? walker->rows[from->row][node->byte] : UNKNOWN;
        if (row == UNKNOWN)
            row = work_out(walker, machine, from, node->byte, &kept);
        if (row == DEAD) {
            i = node->skip;
            continue;
        }
        from[1].row = row;
        if (node->token >= 0)
            mask_set(mask, node->token);
        i++;
    }
    pool_truncate(&machine->pool, before);
}

/* Constraints */

enum { CACHED_MASKS = 128 };

/* What holds besides the grammar. A forced end of the reasoning goes through these, and
 * writes what the template will, so that the next turn finds the reply in the cache. */
typedef enum {
    STAGE_FREE,
    STAGE_LAST_THOUGHT, /* the last token within the budget */
    STAGE_CLOSER,       /* up to the end of TAG_END_THINK */
    STAGE_ANSWER,       /* after the gap: a token that is no blank, and does not reason again */
    STAGE_GAP,          /* one for each byte of it */
} MaskStage;

typedef struct {
    Place place;
    MaskStage stage;
    bool allows_all;
    uint64_t used; /* when, last */
    uint32_t *bits;
} CachedMask;

struct Constraint {
    Grammar grammar;
    Machine machine;
    Walker walker;
    const Lexicon *lexicon;
    IdList stop_tokens;
    Buffer gap;       /* after_reasoning, and all that an answer's header shares with reasoning's */
    uint8_t reopener; /* the byte after that which would open reasoning, or 0 */
    CachedMask masks[CACHED_MASKS];
    uint64_t clock;
};

bool constraint_check(const char *json, size_t length, Error *error) {
    Grammar grammar;
    bool ok = grammar_compile(&grammar, json, length, error);
    shapes_free(&grammar.shapes);
    return ok;
}

Constraint *constraint_new(const char *json, size_t length, Lexicon *lexicon,
                           const int32_t *stop_tokens, int stop_count, Error *error) {
    Constraint *constraint = xcalloc(1, sizeof *constraint);
    const Grammar *grammar = constraint->machine.grammar = &constraint->grammar;
    constraint->lexicon = lexicon;
    constraint->machine.tag_tokens = lexicon->tags.present;
    for (int i = 0; i < stop_count; i++)
        if (stop_tokens[i] >= 0 && stop_tokens[i] < lexicon->count)
            ids_push(&constraint->stop_tokens, stop_tokens[i]);
    bool ok = grammar_compile(&constraint->grammar, json, length, error);
    if (ok && !constraint->stop_tokens.count &&
        (grammar_has_format(grammar) || grammar->tools.count))
        ok = error_set(error, "a constrained reply needs a stop token to end with");
    for (ControlTag tag = 0; ok && tag < TAG_COUNT; tag++)
        if (lexicon->tags.present >> tag & 1
                ? !grammar->markup->tags[tag] ||
                      strcmp(grammar->markup->tags[tag], lexicon->markup->tags[tag]) != 0
                : grammar->markup->has_own_tags && tag >= TAG_CALL && grammar->markup->tags[tag])
            ok = error_set(error, "the vocabulary's tags are not those of the format '%s'",
                           grammar->markup->name);
    if (!ok) {
        constraint_free(constraint);
        return NULL;
    }
    const char *reasoning = grammar->markup->before_reasoning,
               *answer = grammar->markup->before_answer;
    buffer_add_text(&constraint->gap, grammar->markup->after_reasoning);
    for (; *answer && *answer == *reasoning; answer++, reasoning++)
        buffer_add_byte(&constraint->gap, *answer);
    constraint->reopener = *answer ? (uint8_t)*reasoning : 0;
    return constraint;
}

void constraint_free(Constraint *constraint) {
    if (!constraint)
        return;
    for (int i = 0; i < CACHED_MASKS; i++)
        free(constraint->masks[i].bits);
    ids_free(&constraint->stop_tokens);
    buffer_free(&constraint->gap);
    free(constraint->walker.rows);
    free(constraint->walker.places);
    free(constraint->walker.row_of);
    machine_free(&constraint->machine);
    shapes_free(&constraint->grammar.shapes);
    free(constraint);
}

ConstraintState constraint_start(Constraint *constraint) {
    return (ConstraintState){.place = machine_start(&constraint->machine)};
}

/* Masks */

static bool is_stop(const Constraint *constraint, int32_t token) {
    for (size_t i = 0; i < constraint->stop_tokens.count; i++)
        if (constraint->stop_tokens.ids[i] == token)
            return true;
    return false;
}

static MaskStage stage_of(const Constraint *constraint, ConstraintState state) {
    int32_t left = constraint->grammar.thinking_budget - state.thought;
    if (state.closing || left > 1)
        return state.closing;
    Prose prose = machine_prose(&constraint->machine, state.place);
    if (!prose.in_reasoning || prose.in_label)
        return STAGE_FREE;
    return left == 1 ? STAGE_LAST_THOUGHT : STAGE_CLOSER;
}

static bool is_forced(MaskStage stage) {
    return stage == STAGE_CLOSER || stage >= STAGE_GAP;
}

/* A character is finished, then the line, then the tag and the gap in the fewest tokens. */
static void mark_forced(const Constraint *constraint, Prose prose, MaskStage stage,
                        uint32_t *mask) {
    const Lexicon *lexicon = constraint->lexicon;
    bool finishes = false;
    for (int byte = prose.lowest; byte && byte <= prose.highest; byte++) {
        int32_t token = lexicon_longest_prefix(lexicon, (char[]){(char)byte, 0});
        finishes |= token >= 0;
        if (token >= 0)
            mask_set(mask, token);
    }
    int32_t closer = lexicon_longest_prefix(
        lexicon, stage == STAGE_CLOSER ? prose.closer : &constraint->gap.data[stage - STAGE_GAP]);
    if (!finishes && closer >= 0)
        mask_set(mask, closer);
}

static void clear_bad_endings(const Lexicon *lexicon, Prose prose, uint32_t *mask) {
    for (size_t i = 0; i < lexicon->words; i++)
        mask[i] &= ~lexicon->ends_badly[i];
    int32_t newline = lexicon_longest_prefix(lexicon, "\n");
    if (newline >= 0 && !prose.after_blank)
        mask_set(mask, newline);
}

static void clear_bad_beginnings(const Constraint *constraint, uint32_t *mask) {
    const Lexicon *lexicon = constraint->lexicon;
    for (int32_t token = 0; token < lexicon->count; token++) {
        size_t length;
        const uint8_t *text = lexicon_text(lexicon, token, &length);
        if (!length || isspace(*text) || (constraint->reopener && *text == constraint->reopener))
            mask_clear(mask, token);
    }
    if (lexicon->markup->thinks_anywhere && lexicon->tags.present >> TAG_THINK & 1)
        mask_clear(mask, lexicon->tags.ids[TAG_THINK]);
}

/* 0 if the grammar refuses the token's text. */
static Place place_after(Constraint *constraint, Place place, int32_t token) {
    Machine *machine = &constraint->machine;
    size_t length;
    const uint8_t *text = lexicon_text(constraint->lexicon, token, &length);
    if (!length)
        return machine_prose(machine, place).is_free ? place : 0;
    ControlTag tag = tag_of_token(&constraint->lexicon->tags, token);
    Place as_tag = tag < TAG_COUNT ? machine_step(machine, place, TAG_SYMBOL + (int)tag) : 0;
    if (as_tag || (tag < TAG_COUNT && constraint->grammar.markup->has_own_tags))
        return as_tag;
    for (size_t i = 0; place && i < length; i++)
        place = machine_step(machine, place, text[i]);
    return place;
}

/* A model that would go on in words after its call has no more calls to make. Forbidding the words
 * would push it into one, so their first token is allowed, and ends the reply. */
static bool begins_words(const Lexicon *lexicon, int32_t token) {
    size_t length, at = 0;
    const uint8_t *text = lexicon_text(lexicon, token, &length);
    while (at < length && text[at] == '\n')
        at++;
    return at == length || text[at] != '<';
}

static void mark_by_grammar(Constraint *constraint, Place place, Prose prose, uint32_t *mask) {
    const Lexicon *lexicon = constraint->lexicon;
    Machine *machine = &constraint->machine;
    uint32_t room, kept = machine->pool.count;
    bool open = machine_is_open(machine, place, &room);
    if (open)
        lexicon_mask_plain(lexicon, room, mask);
    for (ControlTag tag = 0; tag < TAG_COUNT; tag++)
        if (lexicon->tags.present >> tag & 1 &&
            place_after(constraint, place, lexicon->tags.ids[tag]))
            mask_set(mask, lexicon->tags.ids[tag]);
    pool_truncate(&machine->pool, kept);
    machine->forgot = false;
    machine->may_forget = !open;
    if (!open)
        walker_mark(&constraint->walker, machine, place, &lexicon->all, mask);
    machine->may_forget = false;
    if (open || machine->forgot)
        walker_mark(&constraint->walker, machine, place, &lexicon->not_plain, mask);
    for (size_t i = 0; prose.is_free && i < lexicon->words; i++)
        mask[i] |= lexicon->textless[i];
    for (int32_t token = 0; prose.after_call && token < lexicon->count; token++)
        if (begins_words(lexicon, token))
            mask_set(mask, token);
}

static void mark_allowed(Constraint *constraint, Place place, MaskStage stage, uint32_t *mask) {
    const Lexicon *lexicon = constraint->lexicon;
    Machine *machine = &constraint->machine;
    Prose prose = machine_prose(machine, place);
    memset(mask, 0, lexicon->words * sizeof *mask);
    if (is_forced(stage))
        mark_forced(constraint, prose, stage, mask);
    else
        mark_by_grammar(constraint, place, prose, mask);
    if (stage == STAGE_LAST_THOUGHT)
        clear_bad_endings(lexicon, prose, mask);
    if (stage == STAGE_ANSWER)
        clear_bad_beginnings(constraint, mask);

    const IdList *stops = &constraint->stop_tokens;
    for (size_t i = 0; i < stops->count; i++)
        mask_clear(mask, stops->ids[i]);
    /* Only a vocabulary that lacks some byte can leave nothing to write. Then the reply ends. */
    size_t empty = 0;
    while (empty < lexicon->words && !mask[empty])
        empty++;
    if (empty == lexicon->words ||
        (stage < STAGE_CLOSER && (prose.in_reasoning || machine_may_end(machine, place))))
        for (size_t i = 0; i < stops->count; i++)
            mask_set(mask, stops->ids[i]);
}

static bool allows_all(const uint32_t *mask, int count) {
    int full = 0;
    while (full < count / 32 && mask[full] == UINT32_MAX)
        full++;
    return full == count / 32 && (count % 32 == 0 || mask[full] == (1u << count % 32) - 1);
}

/* A step looks one up as of just before the last mask, so that it never replaces that one. */
static CachedMask *cached_mask(Constraint *constraint, ConstraintState state, uint64_t now) {
    MaskStage stage = stage_of(constraint, state);
    CachedMask *oldest = constraint->masks;
    for (CachedMask *mask = oldest; mask < constraint->masks + CACHED_MASKS; mask++) {
        if (mask->bits && mask->place == state.place && mask->stage == stage) {
            mask->used = MAX(mask->used, now);
            return mask;
        }
        oldest = mask->used < oldest->used ? mask : oldest;
    }
    uint32_t *bits = oldest->bits;
    bits = bits ? bits : xmalloc(constraint->lexicon->words * sizeof *bits);
    mark_allowed(constraint, state.place, stage, bits);
    *oldest =
        (CachedMask){state.place, stage, allows_all(bits, constraint->lexicon->count), now, bits};
    return oldest;
}

const uint32_t *constraint_mask(Constraint *constraint, ConstraintState state) {
    const CachedMask *mask = cached_mask(constraint, state, constraint->clock += 2);
    return mask->allows_all ? NULL : mask->bits;
}

bool constraint_may_bind(const Constraint *constraint, ConstraintState state, int ahead) {
    const Grammar *grammar = &constraint->grammar;
    Prose prose = machine_prose(&constraint->machine, state.place);
    return grammar_has_format(grammar) || grammar->tools.count || state.closing ||
           (prose.may_reason && grammar->thinking_budget - state.thought <= ahead + 1);
}

/* Steps */

static MaskStage stage_after(const Constraint *constraint, MaskStage stage, Place place,
                             int32_t token) {
    size_t length;
    lexicon_text(constraint->lexicon, token, &length);
    if (!is_forced(stage))
        return STAGE_FREE;
    if (machine_prose(&constraint->machine, place).in_reasoning)
        return stage;
    if (constraint->grammar.text && !constraint->reopener)
        return STAGE_FREE; /* the grammar has the gap, and the answer may be blank */
    size_t written = stage == STAGE_CLOSER ? 0 : stage - STAGE_GAP + length;
    return written < constraint->gap.length ? STAGE_GAP + written : STAGE_ANSWER;
}

static void step_by_stop(Constraint *constraint, ConstraintState *state, MaskStage stage) {
    Machine *machine = &constraint->machine;
    Prose prose = machine_prose(machine, state->place);
    if (stage < STAGE_CLOSER && prose.in_reasoning && !machine_may_end(machine, state->place))
        state->closing = STAGE_CLOSER;
    else
        *state = (ConstraintState){machine_ended(machine), state->thought, STAGE_FREE};
}

bool constraint_step(Constraint *constraint, ConstraintState *state, int32_t token) {
    Machine *machine = &constraint->machine;
    if (token < 0 || token >= constraint->lexicon->count)
        return false;
    bool stops = is_stop(constraint, token);
    MaskStage stage = stage_of(constraint, *state);
    Prose prose = machine_prose(machine, state->place);
    if ((stage != STAGE_FREE || (stops && !prose.is_free)) &&
        !mask_has(cached_mask(constraint, *state, MAX(constraint->clock, 1) - 1)->bits, token))
        return false;
    if (stops) {
        step_by_stop(constraint, state, stage);
        return true;
    }
    uint32_t kept = machine->pool.count;
    Place place = place_after(constraint, state->place, token);
    if (!place) {
        pool_truncate(&machine->pool, kept);
        if (!prose.after_call || !begins_words(constraint->lexicon, token))
            return false;
        place = machine_ended(machine);
    }
    state->place = machine_settle(machine, place);
    state->thought += prose.in_reasoning && !prose.in_label && state->thought < INT32_MAX;
    state->closing = (uint8_t)stage_after(constraint, stage, state->place, token);
    return true;
}

int32_t constraint_take(Constraint *constraint, ConstraintState *state, int32_t token) {
    if (!constraint_step(constraint, state, token) || !is_stop(constraint, token) ||
        !state->closing)
        return token;
    const uint32_t *mask = constraint_mask(constraint, *state);
    int32_t first = 0;
    while (mask && !mask_has(mask, first))
        first++;
    constraint_step(constraint, state, first);
    return first;
}
