#include "grammar/constraint.h"

#include <string.h>

#include "base/memory.h"
#include "grammar/walk.h"

enum { CACHED_MASKS = 128 };

typedef struct {
    Place place;
    bool closing, allows_all;
    uint64_t used; /* when, last */
    uint32_t *bits;
} CachedMask;

struct Constraint {
    Grammar grammar;
    Machine machine;
    Walker walker;
    const Lexicon *lexicon;
    IdList stop_tokens;
    CachedMask masks[CACHED_MASKS];
    uint64_t clock;
};

bool constraint_check(const char *json, size_t length, Error *error) {
    Grammar grammar;
    bool ok = grammar_compile(&grammar, json, length, error);
    grammar_free(&grammar);
    return ok;
}

Constraint *constraint_new(const char *json, size_t length, Lexicon *lexicon,
                           const int32_t *stop_tokens, int stop_count, Error *error) {
    Constraint *constraint = xcalloc(1, sizeof *constraint);
    const Grammar *grammar = constraint->machine.grammar = &constraint->grammar;
    constraint->lexicon = lexicon;
    for (int i = 0; i < stop_count; i++)
        if (stop_tokens[i] >= 0 && stop_tokens[i] < lexicon->count)
            ids_push(&constraint->stop_tokens, stop_tokens[i]);
    bool ok = grammar_compile(&constraint->grammar, json, length, error);
    if (ok && !constraint->stop_tokens.count && (grammar->answer || grammar->tools.count))
        ok = error_set(error, "a constrained reply needs a stop token to end with");
    if (ok)
        return constraint;
    constraint_free(constraint);
    return NULL;
}

void constraint_free(Constraint *constraint) {
    if (!constraint)
        return;
    for (int i = 0; i < CACHED_MASKS; i++)
        free(constraint->masks[i].bits);
    ids_free(&constraint->stop_tokens);
    walker_free(&constraint->walker);
    machine_free(&constraint->machine);
    grammar_free(&constraint->grammar);
    free(constraint);
}

ConstraintState constraint_start(Constraint *constraint) {
    return (ConstraintState){machine_start(&constraint->machine), 0};
}

static bool is_stop(const Constraint *constraint, int32_t token) {
    for (size_t i = 0; i < constraint->stop_tokens.count; i++)
        if (constraint->stop_tokens.ids[i] == token)
            return true;
    return false;
}

static bool is_closing(const Constraint *constraint, ConstraintState state) {
    return state.thought >= constraint->grammar.thinking_budget &&
           machine_prose(&constraint->machine, state.place).in_reasoning;
}

/* At the budget a character is finished, then the line, then </think> in the fewest tokens. */
static void mark_closing(const Constraint *constraint, Prose prose, uint32_t *mask) {
    bool finishes = false;
    for (int byte = prose.lowest; byte && byte <= prose.highest; byte++) {
        int32_t token = lexicon_longest_prefix(constraint->lexicon, (char[]){(char)byte, 0});
        finishes |= token >= 0;
        if (token >= 0)
            mask_set(mask, token);
    }
    int32_t closer = lexicon_longest_prefix(constraint->lexicon, prose.closer);
    if (!finishes && closer >= 0)
        mask_set(mask, closer);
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

static void mark_allowed(Constraint *constraint, Place place, bool closing, uint32_t *mask) {
    const Lexicon *lexicon = constraint->lexicon;
    Machine *machine = &constraint->machine;
    Prose prose = machine_prose(machine, place);
    uint32_t room, kept = machine->pool.count;
    bool open = !closing && machine_is_open(machine, place, &room);
    pool_truncate(&machine->pool, kept);
    if (open)
        lexicon_mask_plain(lexicon, room, mask);
    else
        memset(mask, 0, lexicon->words * sizeof *mask);
    if (closing)
        mark_closing(constraint, prose, mask);
    else
        walker_mark(&constraint->walker, machine, place, open ? &lexicon->not_plain : &lexicon->all,
                    mask);
    for (size_t i = 0; prose.is_free && !closing && i < lexicon->words; i++)
        mask[i] |= lexicon->textless[i];
    for (int32_t token = 0; prose.after_call && token < lexicon->count; token++)
        if (begins_words(lexicon, token))
            mask_set(mask, token);

    const IdList *stops = &constraint->stop_tokens;
    for (size_t i = 0; i < stops->count; i++)
        mask_clear(mask, stops->ids[i]);
    /* Only a vocabulary that lacks some byte can leave nothing to write. Then the reply ends. */
    size_t empty = 0;
    while (empty < lexicon->words && !mask[empty])
        empty++;
    if (empty == lexicon->words || (!closing && machine_may_end(machine, place)))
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
    bool closing = is_closing(constraint, state);
    CachedMask *oldest = constraint->masks;
    for (CachedMask *mask = oldest; mask < constraint->masks + CACHED_MASKS; mask++) {
        if (mask->place == state.place && mask->closing == closing) {
            mask->used = MAX(mask->used, now);
            return mask;
        }
        oldest = mask->used < oldest->used ? mask : oldest;
    }
    uint32_t *bits = oldest->bits;
    bits = bits ? bits : xmalloc(constraint->lexicon->words * sizeof *bits);
    mark_allowed(constraint, state.place, closing, bits);
    *oldest =
        (CachedMask){state.place, closing, allows_all(bits, constraint->lexicon->count), now, bits};
    return oldest;
}

const uint32_t *constraint_mask(Constraint *constraint, ConstraintState state) {
    const CachedMask *mask = cached_mask(constraint, state, constraint->clock += 2);
    return mask->allows_all ? NULL : mask->bits;
}

bool constraint_step(Constraint *constraint, ConstraintState *state, int32_t token) {
    Machine *machine = &constraint->machine;
    if (token < 0 || token >= constraint->lexicon->count)
        return false;
    bool stops = is_stop(constraint, token);
    if ((stops || is_closing(constraint, *state)) &&
        !mask_has(cached_mask(constraint, *state, MAX(constraint->clock, 1) - 1)->bits, token))
        return false;
    if (stops) {
        state->place = machine_ended(machine);
        return true;
    }
    size_t length;
    const uint8_t *text = lexicon_text(constraint->lexicon, token, &length);
    Prose prose = machine_prose(machine, state->place);
    uint32_t kept = machine->pool.count;
    Place place = length || prose.is_free ? state->place : 0;
    for (size_t i = 0; place && i < length; i++)
        place = machine_step(machine, place, text[i]);
    if (!place) {
        pool_truncate(&machine->pool, kept);
        if (!prose.after_call || !begins_words(constraint->lexicon, token))
            return false;
        place = machine_ended(machine);
    }
    state->place = machine_settle(machine, place);
    state->thought += prose.in_reasoning && state->thought < INT32_MAX;
    return true;
}
