#include "grammar/pattern.h"

#include <ctype.h>
#include <string.h>

#include "base/memory.h"
#include "grammar/charset.h"

enum { MAX_PATTERN_BYTES = 4096, MAX_GROUP_DEPTH = 64, MAX_REPEATS = 100000 };

enum { IGNORES_CASE = 1, DOT_TAKES_ALL = 2, VERBOSE = 4, NO_EFFECT = 8 };

typedef struct {
    Store *store;
    const char *text;
    size_t length, at;
    int depth, look_aheads; /* so far, beyond the leading ones */
    unsigned flags;
    bool is_wide; /* what is being read may match too much, but not too little; else the reverse */
    PatternUse use;
    const char *fault;
} PatternParser;

static bool more(const PatternParser *parser) {
    return !parser->fault && parser->at < parser->length;
}

static bool sees(const PatternParser *parser, const char *word) {
    return more(parser) && strlen(word) <= parser->length - parser->at &&
           memcmp(parser->text + parser->at, word, strlen(word)) == 0;
}

static bool take(PatternParser *parser, const char *word) {
    bool found = sees(parser, word);
    parser->at += found ? strlen(word) : 0;
    return found;
}

static void fail(PatternParser *parser, const char *fault) {
    parser->fault = parser->fault ? parser->fault : fault;
}

static uint32_t take_character(PatternParser *parser) {
    if (more(parser))
        return dfa_read_character(parser->text, parser->length, &parser->at);
    fail(parser, "it ends too soon");
    return 0;
}

static const Term *new_term(PatternParser *parser, Term term) {
    return store_copy(parser->store, &term, sizeof term);
}

/* Frees the set. */
static const Term *set_term(PatternParser *parser, Buffer *set) {
    charset_finish(set);
    Term term = {SET, .ranges = store_copy(parser->store, set->data, set->length),
                 .range_count = set->length / sizeof(CodeRange)};
    buffer_free(set);
    return new_term(parser, term);
}

/* Characters and classes */

/* So many digits, or any number of them in braces. */
static uint32_t take_hex(PatternParser *parser, int count) {
    bool has_braces = take(parser, "{");
    uint32_t value = 0;
    do {
        uint32_t digit = take_character(parser);
        value = 16 * value + (digit <= '9' ? digit : digit + 9) % 16;
        if (digit > 'f' || !isxdigit((int)digit) || value > LAST_CODE_POINT)
            fail(parser, "an escape is malformed");
    } while (!parser->fault && (has_braces ? !take(parser, "}") : --count));
    return parser->fault ? 0 : value;
}

static void take_property(PatternParser *parser, Buffer *set, bool wide) {
    char name[64] = {0};
    bool has_braces = take(parser, "{");
    for (size_t length = 0; !parser->fault && (has_braces ? !take(parser, "}") : !length);) {
        uint32_t code = take_character(parser);
        if (length + 1 == sizeof name || code > 'z' ||
            !(isalnum((int)code) || code == '_' || code == '='))
            fail(parser, "a Unicode property is malformed");
        else
            name[length++] = (char)code;
    }
    if (!parser->fault && !charset_add_property(parser->store, set, name, wide))
        fail(parser, "it has an unknown Unicode property");
}

/* After the backslash and the letter, whose capital stands for all other characters. */
static void take_shorthand(PatternParser *parser, Buffer *set, int letter) {
    Buffer members = {0};
    bool negated = isupper(letter), wide = parser->is_wide != negated;
    if (tolower(letter) == 'p')
        take_property(parser, &members, wide);
    else
        charset_add_shorthand(parser->store, &members, tolower(letter), wide);
    if (parser->flags & IGNORES_CASE && letter == 'P')
        charset_add_cases(parser->store, &members, wide);
    charset_take(set, &members, negated);
}

/* Adds one character, which it gives, or a class such as \d, for which it gives minus its letter.
 */
static int32_t take_member(PatternParser *parser, Buffer *set) {
    static const char letters[] = "tnvfr";
    bool escaped = take(parser, "\\");
    uint32_t code = take_character(parser);
    if (escaped && code < 0x80 && isalnum((int)code)) {
        if (strchr("dswp", tolower((int)code)))
            return take_shorthand(parser, set, (int)code), -(int32_t)code;
        if (code == 'x' || code == 'u' || code == 'U')
            code = take_hex(parser, code == 'x' ? 2 : code == 'u' ? 4 : 8);
        else if (strchr(letters, (int)code))
            code = '\t' + (uint32_t)(strchr(letters, (int)code) - letters);
        else if (code == '0' && !(more(parser) && isdigit((uint8_t)parser->text[parser->at])))
            code = 0;
        else
            fail(parser, "it has a back-reference, a word boundary or an unknown escape");
    }
    charset_add(set, code, code);
    return (int32_t)code;
}

/* After the opening bracket. Every dialect takes all characters for [\s\S] and its like. */
static void take_class(PatternParser *parser, Buffer *set) {
    Buffer members = {0};
    bool negated = take(parser, "^"), has_shorthand[128] = {0};
    parser->is_wide ^= negated;
    if (parser->use == MATCHED_WHOLE && take(parser, "]"))
        charset_add(&members, ']', ']');
    while (!parser->fault && !take(parser, "]")) {
        if (parser->use == MATCHED_WHOLE && sees(parser, "[:"))
            fail(parser, "it has a POSIX class");
        int32_t first = take_member(parser, &members);
        if (first < 0) {
            has_shorthand[-first] = true;
            if (tolower(-first) != 'p' && has_shorthand[-first ^ ('a' - 'A')])
                charset_add(&members, 0, LAST_CODE_POINT);
        }
        if (first < 0 || sees(parser, "-]") || !take(parser, "-"))
            continue;
        int32_t last = take_member(parser, &members);
        if (last < 0)
            charset_add(&members, '-', '-');
        else if (last < first)
            fail(parser, "a range runs backwards");
        else
            charset_add(&members, (uint32_t)first, (uint32_t)last);
    }
    if (parser->flags & IGNORES_CASE)
        charset_add_cases(parser->store, &members, parser->is_wide);
    parser->is_wide ^= negated;
    charset_take(set, &members, negated);
}

static const Term *take_set(PatternParser *parser) {
    Buffer set = {0};
    if (take(parser, "[")) {
        take_class(parser, &set);
    } else if (!take(parser, ".")) {
        int32_t code = take_member(parser, &set);
        if (parser->flags & IGNORES_CASE && (code >= 0 || code == -'p'))
            charset_add_cases(parser->store, &set, parser->is_wide);
    } else if (parser->flags & DOT_TAKES_ALL) {
        charset_add(&set, 0, LAST_CODE_POINT);
    } else {
        charset_add_shorthand(parser->store, &set, '.', parser->is_wide);
    }
    return set_term(parser, &set);
}

/* Groups and repeats */

static void skip_layout(PatternParser *parser) {
    for (bool in_comment = false; parser->flags & VERBOSE && more(parser); parser->at++) {
        uint8_t byte = (uint8_t)parser->text[parser->at];
        in_comment = byte == '#' || (in_comment && byte != '\n');
        if (!in_comment && !isspace(byte))
            return;
    }
}

/* Takes the likes of "(?i-s" and then `closer`, or nothing. */
static bool take_flags(PatternParser *parser, const char *closer) {
    size_t start = parser->at;
    unsigned flags = parser->flags;
    if (!take(parser, "(?"))
        return false;
    for (bool clears = false; !take(parser, closer);) {
        clears |= take(parser, "-");
        if (take(parser, "m") && !clears)
            fail(parser, "it has the flag m");
        unsigned flag = take(parser, "i")   ? IGNORES_CASE
                        : take(parser, "s") ? DOT_TAKES_ALL
                        : take(parser, "x") ? VERBOSE
                        : take(parser, "u") ? NO_EFFECT
                                            : 0;
        if (!flag && !sees(parser, closer)) {
            parser->at = start;
            return false;
        }
        flags = clears ? flags & ~flag : flags | flag;
    }
    parser->flags = flags;
    return true;
}

static const Term *take_choice(PatternParser *parser);

/* After what opens it. `outer` are the flags that hold again after it. */
static const Term *take_group(PatternParser *parser, unsigned outer) {
    if (++parser->depth > MAX_GROUP_DEPTH)
        fail(parser, "its groups nest too deeply");
    const Term *inside = take_choice(parser);
    if (!take(parser, ")"))
        fail(parser, "a group is not closed");
    parser->depth--;
    parser->flags = outer;
    return inside;
}

static const Term *take_look_ahead(PatternParser *parser, bool wanted) {
    parser->is_wide ^= !wanted;
    const Term *inside = take_group(parser, parser->flags);
    parser->is_wide ^= !wanted;
    return inside;
}

/* Python's $ also matches before a last newline. */
static const Term *dollar(PatternParser *parser) {
    static const Term end = {.kind = END}, newline = {WORD, .word = "\n"};
    static const Term maybe = {REPEAT, &newline, .most = 1};
    static const Term last_line = {SEQUENCE, &maybe, .right = &end};
    return parser->is_wide ? &last_line : &end;
}

static const Term *take_atom(PatternParser *parser) {
    unsigned flags = parser->flags;
    if (take(parser, "^") || take(parser, "\\A")) {
        if (parser->look_aheads)
            fail(parser, "it has a ^ inside or after a look-ahead");
        return new_term(parser, (Term){.kind = START});
    }
    if (take(parser, "$"))
        return dollar(parser);
    if (take(parser, "\\Z") || take(parser, "\\z"))
        return new_term(parser, (Term){.kind = END});
    bool wanted = take(parser, "(?=");
    if (wanted || take(parser, "(?!")) {
        parser->look_aheads++;
        return new_term(
            parser, (Term){wanted ? AHEAD : NOT_AHEAD, .left = take_look_ahead(parser, wanted)});
    }
    if (sees(parser, "(?<=") || sees(parser, "(?<!"))
        fail(parser, "it has a look-behind");
    if (take(parser, "(?<") || take(parser, "(?P<")) {
        while (!parser->fault && take_character(parser) != '>')
            continue;
        return take_group(parser, flags);
    }
    if (take_flags(parser, ")"))
        return new_term(parser, (Term){.kind = EMPTY});
    if (take_flags(parser, ":"))
        return take_group(parser, flags);
    if (sees(parser, "(?"))
        fail(parser, "it has an unknown flag or kind of group");
    if (take(parser, "("))
        return take_group(parser, flags);
    if (sees(parser, "*") || sees(parser, "+") || sees(parser, "?"))
        fail(parser, "it repeats nothing, or has a possessive repeat");
    return take_set(parser);
}

static int take_count(PatternParser *parser) {
    int count = ENDLESS;
    while (more(parser) && isdigit((unsigned char)parser->text[parser->at])) {
        count = 10 * MAX(count, 0) + parser->text[parser->at++] - '0';
        if (count > MAX_REPEATS)
            fail(parser, "a count is too large");
    }
    return count;
}

static bool take_quantifier(PatternParser *parser, int *least, int *most) {
    size_t start = parser->at;
    *least = sees(parser, "+");
    *most = sees(parser, "?") ? 1 : ENDLESS;
    if (take(parser, "*") || take(parser, "+") || take(parser, "?"))
        return true;
    bool lacks_least = parser->use == MATCHED_WHOLE && sees(parser, "{,");
    if (take(parser, "{") && (*least = lacks_least ? 0 : take_count(parser)) != ENDLESS) {
        *most = take(parser, ",") ? take_count(parser) : *least;
        if (*most != ENDLESS && *most < *least)
            fail(parser, "a count runs backwards");
        if (take(parser, "}"))
            return true;
    }
    parser->at = start;
    return false;
}

static const Term *take_sequence(PatternParser *parser) {
    const Term *sequence = new_term(parser, (Term){.kind = EMPTY});
    for (skip_layout(parser); more(parser) && !sees(parser, "|") && !sees(parser, ")");
         skip_layout(parser)) {
        int look_aheads = parser->look_aheads;
        const Term *term = take_atom(parser);
        Term repeat = {REPEAT, .left = term};
        skip_layout(parser);
        if (take_quantifier(parser, &repeat.least, &repeat.most)) {
            take(parser, "?"); /* a lazy repeat matches the same strings */
            if (repeat.most == ENDLESS && parser->look_aheads > look_aheads)
                fail(parser, "it repeats a look-ahead without end");
            term = new_term(parser, repeat);
        }
        sequence = new_term(parser, (Term){SEQUENCE, sequence, .right = term});
    }
    return sequence;
}

static const Term *take_choice(PatternParser *parser) {
    const Term *choice = take_sequence(parser);
    while (take(parser, "|"))
        choice = new_term(parser, (Term){CHOICE, choice, .right = take_sequence(parser)});
    return choice;
}

static const Dfa *automaton_of(PatternParser *parser, const Term *term, bool anchored) {
    return parser->fault ? NULL : dfa_of_term(parser->store, term, anchored);
}

/* ^[a-z]{1,255}$ is the common way to bound a length. As ^[a-z]*$ and that length, it doesn't
 * multiply the states of a format or another pattern. */
static const Term *without_count(PatternParser *parser, const Term *whole, Pattern *lengths) {
    const Term *parts[3], *rest = whole;
    for (size_t i = COUNT_OF(parts); i--; rest = rest->left) {
        if (rest->kind != SEQUENCE)
            return whole;
        parts[i] = rest->right;
    }
    const Term *repeat = parts[1];
    if (rest->kind != EMPTY || parts[0]->kind != START || parts[2]->kind != END ||
        repeat->kind != REPEAT || repeat->left->kind != SET || repeat->most == ENDLESS)
        return whole;
    lengths->least = (uint32_t)repeat->least;
    lengths->most = (uint32_t)repeat->most;
    const Term *any = new_term(parser, (Term){REPEAT, repeat->left, .most = ENDLESS});
    const Term *start = new_term(parser, (Term){SEQUENCE, parts[0], .right = any});
    return new_term(parser, (Term){SEQUENCE, start, .right = parts[2]});
}

/* Between ^ and $, in the form that without_count() looks for. */
static const Term *anchored(PatternParser *parser, const Term *term) {
    static const Term empty = {.kind = EMPTY}, start = {.kind = START}, end = {.kind = END};
    static const Term opening = {SEQUENCE, &empty, .right = &start};
    if (term->kind == SEQUENCE && term->left->kind == EMPTY)
        term = term->right;
    const Term *begun = new_term(parser, (Term){SEQUENCE, &opening, .right = term});
    return new_term(parser, (Term){SEQUENCE, begun, .right = &end});
}

/* Look-aheads at the very start are the usual kind, and cost less as patterns of their own. */
static const Dfa *take_pattern(PatternParser *parser, Pattern *lengths) {
    const Dfa *ahead = &dfa_anything;
    while (take_flags(parser, ")"))
        continue;
    bool looks_ahead = (sees(parser, "^(?=") || sees(parser, "^(?!")) && take(parser, "^");
    for (bool wanted; looks_ahead && ((wanted = take(parser, "(?=")) || take(parser, "(?!"));) {
        const Dfa *inside = automaton_of(parser, take_look_ahead(parser, wanted), true);
        ahead = (wanted ? dfa_both : dfa_without)(parser->store, ahead, inside);
    }
    const Term *term = looks_ahead ? take_sequence(parser) : take_choice(parser);
    if (more(parser))
        fail(parser, sees(parser, ")") ? "a group is not opened"
                                       : "it has a look-ahead in one of its alternatives");
    bool is_whole = parser->use == MATCHED_WHOLE;
    if (is_whole || parser->use == FOUND_BY_ALL)
        term = without_count(parser, term, lengths);
    if (is_whole)
        term = without_count(parser, anchored(parser, term), lengths);
    return dfa_both(parser->store, ahead, automaton_of(parser, term, looks_ahead || is_whole));
}

const Pattern *pattern_compile(Store *store, const char *text, size_t length, PatternUse use,
                               const char **fault) {
    PatternParser parser = {
        .store = store, .text = text, .length = length, .is_wide = use == FOUND_BY_ANY, .use = use};
    if (length > MAX_PATTERN_BYTES)
        fail(&parser, "it is longer than 4096 bytes");
    void **memo = store_memo(store, (char)('0' + use), text, length);
    Pattern pattern = {.most = UINT32_MAX};
    if (!*memo && (pattern.dfa = take_pattern(&parser, &pattern)))
        *memo = store_copy(store, &pattern, sizeof pattern);
    *fault = parser.fault ? parser.fault : "it is too complex";
    return *memo;
}

const Dfa *pattern_builtin(Store *store, const char *text) {
    const char *fault;
    const Pattern *pattern = pattern_compile(store, text, strlen(text), FOUND_BY_ALL, &fault);
    REQUIRE(!pattern || (!pattern->least && pattern->most == UINT32_MAX));
    return pattern ? pattern->dfa : NULL;
}
