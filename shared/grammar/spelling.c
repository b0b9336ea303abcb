#include "grammar/spelling.h"

#include <ctype.h>
#include <string.h>

#include "base/memory.h"

enum {
    AT_START,
    BETWEEN_CHARACTERS,
    IN_CHARACTER,
    IN_COUNTED_CHARACTER, /* whose last bytes make no difference to the state */
    AFTER_BACKSLASH,
    IN_HEX,
    BEFORE_LOW_BACKSLASH,
    BEFORE_LOW_U,
};

enum { FIRST_LOW_SURROGATE = 0xDC00, FIRST_ASTRAL = 0x10000 };

static bool only_surrogates(uint32_t first, uint32_t last) {
    return first >= FIRST_SURROGATE && last <= LAST_SURROGATE;
}

/* One more than the least of `row` over the states that follow this one. */
static uint32_t one_step_more(const Dfa *dfa, uint32_t state, const uint32_t *row) {
    uint32_t best = UNLIMITED;
    const DfaEdge *edge = dfa_edge(dfa, state, 0);
    for (uint32_t first = 0; first <= LAST_CODE_POINT; first = edge++->last + 1)
        if (!only_surrogates(first, edge->last) && row[edge->to] != UNLIMITED)
            best = MIN(best, row[edge->to] + 1);
    return best;
}

static const uint32_t *find_shortest(Store *store, const Dfa *dfa, uint32_t least) {
    size_t states = dfa->state_count;
    if (!store_spend(store, (size_t)least * dfa->edge_count))
        return NULL;
    uint32_t *table = store_new(store, (least + 1) * states, sizeof *table);
    uint32_t *row = table + least * states;
    for (size_t state = 0; state < states; state++)
        row[state] = dfa->states[state].accepts ? 0 : UNLIMITED;
    for (bool changed = true; changed && store_spend(store, dfa->edge_count / 2);) {
        changed = false;
        for (uint32_t state = dfa->state_count; state--;) {
            uint32_t steps = one_step_more(dfa, state, row);
            changed |= steps < row[state];
            row[state] = MIN(row[state], steps);
        }
    }
    for (; row > table; row -= states)
        for (uint32_t state = 0; state < states; state++)
            (row - states)[state] = one_step_more(dfa, state, row);
    return table;
}

static bool has_plain(uint32_t first, uint32_t last) {
    uint32_t code_point = MAX(first, ' ');
    while (code_point <= last && !is_plain(code_point))
        code_point++;
    return code_point <= last && !only_surrogates(first, last);
}

/* Under a greatest length, plain text must lead only to states that accept. */
static bool stays_open(const StringRule *rule, uint32_t state) {
    const Dfa *dfa = rule->dfa;
    const uint32_t *shortest = rule->shortest + (size_t)rule->least * dfa->state_count;
    uint32_t allowed = rule->most == UNLIMITED ? UNLIMITED - 1 : 0;
    const DfaEdge *edge = dfa_edge(dfa, state, 0);
    for (uint32_t first = 0; first <= LAST_CODE_POINT; first = edge++->last + 1)
        if (has_plain(first, edge->last) && (!rule->open[edge->to] || shortest[edge->to] > allowed))
            return false;
    return true;
}

static void find_open(Store *store, StringRule *rule) {
    uint32_t states = rule->dfa->state_count;
    bool *open = memset(store_new(store, states, sizeof *open), true, states);
    rule->open = open;
    for (bool changed = true; changed && store_spend(store, rule->dfa->edge_count / 2);) {
        changed = false;
        for (uint32_t state = states; state--;)
            if (open[state] && !stays_open(rule, state)) {
                open[state] = false;
                changed = true;
            }
    }
}

const StringRule *spelling_rule(Store *store, const Dfa *dfa, uint32_t least, uint32_t most) {
    uintptr_t key[] = {(uintptr_t)dfa, least, most};
    void **memo = store_memo(store, 's', key, sizeof key);
    if (dfa && !*memo) {
        StringRule rule = {dfa, least, most, .shortest = find_shortest(store, dfa, least)};
        if (rule.shortest)
            find_open(store, &rule);
        StringRule pair[] = {rule, rule};
        pair[1].raw = true;
        if (store_spend(store, 0))
            *memo = store_copy(store, pair, sizeof pair);
    }
    return *memo;
}

const StringRule *spelling_canonical(Store *store, const StringRule *quoted) {
    static const CodeRange need_hex[] = {{0, 7}, {0x0B, 0x0B}, {0x0E, 0x1F}};
    static const Term one = {SET, .ranges = need_hex, .range_count = COUNT_OF(need_hex)};
    const Dfa *dfa = dfa_without(store, quoted->dfa, dfa_of_term(store, &one, false));
    const StringRule *rule = spelling_rule(store, dfa, quoted->least, quoted->most);
    StringRule *pair = rule ? store_copy(store, rule, 2 * sizeof *rule) : NULL;
    if (pair)
        pair->canonical = true;
    return pair;
}

static bool can_end(const StringRule *rule, uint32_t state, uint32_t count) {
    size_t row = MIN(count, rule->least);
    uint32_t steps = rule->shortest[row * rule->dfa->state_count + state];
    return steps != UNLIMITED && count <= rule->most && steps <= rule->most - count;
}

bool spelling_is_possible(const StringRule *rule) {
    return can_end(rule, 0, 0);
}

/* Follows one path, along which each edge multiplies the strings by its width. */
bool spelling_has_at_least(const StringRule *rule, uint32_t count) {
    enum { LONGEST_PATH = 256 };
    uint64_t ended = 0, going_on = spelling_is_possible(rule);
    for (uint32_t state = 0, length = 0; going_on && length < LONGEST_PATH; length++) {
        if (ended + going_on >= count)
            return true;
        ended += length >= rule->least && rule->dfa->states[state].accepts ? going_on : 0;
        const DfaEdge *edge = dfa_edge(rule->dfa, state, 0);
        uint32_t widest = 0;
        for (uint32_t first = 0; first < FIRST_SURROGATE; first = edge++->last + 1) {
            uint32_t width = MIN(edge->last + 1, FIRST_SURROGATE) - first;
            if (width > widest && can_end(rule, edge->to, length + 1)) {
                widest = width;
                state = edge->to;
            }
        }
        going_on *= widest;
    }
    return ended >= count;
}

bool spelling_admits(const StringRule *rule, const char *text, size_t length) {
    size_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += (text[i] & 0xC0) != 0x80;
    return rule->least <= count && count <= rule->most && dfa_matches(rule->dfa, text, length);
}

/* Whether any character from `first` to `last` may come next. */
static bool may_follow(const StringRule *rule, const Spelling *spelling, uint32_t first,
                       uint32_t last) {
    if (first > last)
        return false;
    const DfaEdge *edge = dfa_edge(rule->dfa, spelling->state, first);
    for (; first <= last; first = edge++->last + 1)
        if (!only_surrogates(first, MIN(last, edge->last)) &&
            can_end(rule, edge->to, spelling->count + 1))
            return true;
    return false;
}

/* Counting stops where it no longer matters, so that the inside of a string is one state. */
static bool add_character(const StringRule *rule, Spelling *spelling, uint32_t code_point) {
    uint32_t state = dfa_edge(rule->dfa, spelling->state, code_point)->to;
    uint32_t count = spelling->count + 1;
    *spelling = (Spelling){.phase = BETWEEN_CHARACTERS,
                           .state = state,
                           .count = rule->most == UNLIMITED ? MIN(count, rule->least) : count};
    return can_end(rule, state, count);
}

/* `partial` has a character's leading bits; `shortest` is the first that needs so many bytes. */
static bool add_bits(const StringRule *rule, Spelling *spelling, uint32_t shortest) {
    uint32_t missing = spelling->missing, first = spelling->partial << 6 * missing;
    uint32_t last = first + (1u << 6 * missing) - 1;
    bool all_valid = first >= shortest && last <= LAST_CODE_POINT &&
                     (last < FIRST_SURROGATE || first > LAST_SURROGATE);
    if (!all_valid || dfa_edge(rule->dfa, spelling->state, first)->last < last) {
        spelling->phase = IN_CHARACTER;
        return may_follow(rule, spelling, MAX(first, shortest), MIN(last, LAST_CODE_POINT));
    }
    bool fits = add_character(rule, spelling, first);
    spelling->phase = missing ? IN_COUNTED_CHARACTER : BETWEEN_CHARACTERS;
    spelling->missing = missing;
    return fits;
}

static bool add_first_byte(const StringRule *rule, Spelling *spelling, uint32_t byte) {
    static const uint32_t shortest[] = {0, 0x80, 0x800, FIRST_ASTRAL};
    if (byte < 0x80)
        return add_character(rule, spelling, byte);
    if (byte < 0xC2 || byte > 0xF4)
        return false;
    spelling->missing = 1 + (byte >= 0xE0) + (byte >= 0xF0);
    spelling->partial = byte & (0x3Fu >> spelling->missing);
    return add_bits(rule, spelling, shortest[spelling->missing]);
}

static bool add_later_byte(const StringRule *rule, Spelling *spelling, uint32_t byte) {
    if ((byte & 0xC0) != 0x80)
        return false;
    spelling->missing--;
    if (spelling->phase == IN_COUNTED_CHARACTER) {
        spelling->phase = spelling->missing ? IN_COUNTED_CHARACTER : BETWEEN_CHARACTERS;
        return true;
    }
    /* Only after E0 and F0 are the leading bits all zero, and an overlong form possible. */
    uint32_t shortest = spelling->partial ? 0 : spelling->missing == 1 ? 0x800 : FIRST_ASTRAL;
    spelling->partial = spelling->partial << 6 | (byte & 0x3F);
    return add_bits(rule, spelling, shortest);
}

static uint32_t of_surrogates(uint32_t high, uint32_t low) {
    return FIRST_ASTRAL + ((high - FIRST_SURROGATE) << 10) + (low - FIRST_LOW_SURROGATE);
}

/* Surrogates come only in pairs. */
static bool add_hex_digit(const StringRule *rule, Spelling *spelling, uint32_t byte) {
    if (!isxdigit((int)byte))
        return false;
    spelling->partial = 16 * spelling->partial + (byte <= '9' ? byte : byte + 9) % 16;
    uint32_t missing = --spelling->missing, high = spelling->high_surrogate;
    uint32_t first = spelling->partial << 4 * missing, last = first + (1u << 4 * missing) - 1;
    if (high) {
        if (last < FIRST_LOW_SURROGATE || first > LAST_SURROGATE)
            return false;
        first = of_surrogates(high, MAX(first, FIRST_LOW_SURROGATE));
        last = of_surrogates(high, MIN(last, LAST_SURROGATE));
    } else if (last >= FIRST_SURROGATE && first < FIRST_LOW_SURROGATE &&
               may_follow(rule, spelling,
                          of_surrogates(MAX(first, FIRST_SURROGATE), FIRST_LOW_SURROGATE),
                          of_surrogates(MIN(last, FIRST_LOW_SURROGATE - 1), LAST_SURROGATE))) {
        if (!missing) {
            spelling->phase = BEFORE_LOW_BACKSLASH;
            spelling->high_surrogate = first;
        }
        return true;
    }
    return may_follow(rule, spelling, first, last) &&
           (missing || add_character(rule, spelling, first));
}

static const char escape_letters[] = "/\"\\bfnrt", escape_meanings[] = "/\"\\\b\f\n\r\t";

static bool may_escape(const StringRule *rule, const Spelling *spelling) {
    if (!rule->canonical)
        return may_follow(rule, spelling, 0, LAST_CODE_POINT);
    const char *meaning = escape_meanings + 1;
    while (*meaning && !may_follow(rule, spelling, (uint32_t)*meaning, (uint32_t)*meaning))
        meaning++;
    return *meaning;
}

static bool add_escape(const StringRule *rule, Spelling *spelling, int byte) {
    if (rule->canonical && (byte == 'u' || byte == '/'))
        return false;
    if (byte == 'u') {
        spelling->phase = IN_HEX;
        spelling->partial = 0;
        spelling->missing = 4;
        return true;
    }
    const char *letter =
        byte && spelling->phase == AFTER_BACKSLASH ? strchr(escape_letters, byte) : NULL;
    return letter &&
           add_character(rule, spelling, (uint32_t)escape_meanings[letter - escape_letters]);
}

static bool is_between_characters(const StringRule *rule, const Spelling *spelling) {
    return spelling->phase == BETWEEN_CHARACTERS || (rule->raw && spelling->phase == AT_START);
}

bool spelling_is_whole(const StringRule *rule, const Spelling *spelling) {
    return is_between_characters(rule, spelling) && spelling->count >= rule->least &&
           rule->dfa->states[spelling->state].accepts;
}

static bool add_byte(const StringRule *rule, Spelling *spelling, int byte) {
    if (is_between_characters(rule, spelling)) {
        if (rule->raw || byte != '\\')
            return (rule->raw || byte >= ' ') && add_first_byte(rule, spelling, (uint32_t)byte);
        spelling->phase = AFTER_BACKSLASH;
        return may_escape(rule, spelling);
    }
    switch (spelling->phase) {
    case AT_START:
        spelling->phase = BETWEEN_CHARACTERS;
        return byte == '"';
    case BEFORE_LOW_BACKSLASH:
        spelling->phase = BEFORE_LOW_U;
        return byte == '\\';
    case AFTER_BACKSLASH:
    case BEFORE_LOW_U:
        return add_escape(rule, spelling, byte);
    case IN_HEX:
        return add_hex_digit(rule, spelling, (uint32_t)byte);
    default:
        return add_later_byte(rule, spelling, (uint32_t)byte);
    }
}

SpellingStep spelling_step(const StringRule *rule, Spelling *spelling, int byte) {
    if (byte == '"' && !rule->raw && spelling->phase == BETWEEN_CHARACTERS)
        return spelling_is_whole(rule, spelling) ? SPELLING_CLOSED : SPELLING_REFUSED;
    return add_byte(rule, spelling, byte) ? SPELLING_TAKEN : SPELLING_REFUSED;
}

bool spelling_is_open(const StringRule *rule, const Spelling *spelling, uint32_t *room) {
    *room = rule->most == UNLIMITED ? UNLIMITED : rule->most - spelling->count;
    return is_between_characters(rule, spelling) && rule->open[spelling->state];
}
