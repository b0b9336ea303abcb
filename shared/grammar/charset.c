#include "grammar/charset.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <pthread.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"

static size_t range_count(const Buffer *set) {
    return set->length / sizeof(CodeRange);
}

void charset_add(Buffer *set, uint32_t first, uint32_t last) {
    buffer_add(set, &(CodeRange){first, last}, sizeof(CodeRange));
}

static int compare_ranges(const void *a, const void *b) {
    return (int)((const CodeRange *)a)->first - (int)((const CodeRange *)b)->first;
}

void charset_finish(Buffer *set) {
    CodeRange *ranges = (CodeRange *)set->data;
    if (!set->length)
        return;
    qsort(ranges, range_count(set), sizeof *ranges, compare_ranges);
    size_t last = 0;
    for (size_t i = 1; i < range_count(set); i++)
        if (ranges[i].first <= ranges[last].last + 1)
            ranges[last].last = MAX(ranges[last].last, ranges[i].last);
        else
            ranges[++last] = ranges[i];
    buffer_truncate(set, (last + 1) * sizeof *ranges);
}

void charset_take(Buffer *set, Buffer *part, bool negated) {
    charset_finish(part);
    uint32_t next = 0;
    for (size_t i = 0; i < range_count(part); i++) {
        CodeRange range = ((const CodeRange *)part->data)[i];
        if (!negated)
            charset_add(set, range.first, range.last);
        else if (next < range.first)
            charset_add(set, next, range.first - 1);
        next = range.last + 1;
    }
    if (negated && next <= LAST_CODE_POINT)
        charset_add(set, next, LAST_CODE_POINT);
    buffer_free(part);
}

/* Unicode's properties. PCRE2 has their tables, and gives them up by searching a text of all
 * characters. Outside these ranges, none is assigned or all are private. */

static const CodeRange searched[] = {
    {0, FIRST_SURROGATE - 1}, {LAST_SURROGATE + 1, 0x323AF}, {0xE0000, 0xE01EF}};
static Buffer all_characters;

enum { SEARCH_WORK = 40000 };

static void write_all_characters(void) {
    for (size_t i = 0; i < COUNT_OF(searched); i++)
        for (uint32_t code = searched[i].first; code <= searched[i].last; code++) {
            uint8_t bytes[4];
            buffer_add(&all_characters, bytes, (size_t)utf8proc_encode_char((int32_t)code, bytes));
        }
}

static void search(pcre2_code *runs, Buffer *set) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, write_all_characters);
    const char *text = all_characters.data;
    pcre2_jit_compile(runs, PCRE2_JIT_COMPLETE);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    REQUIRE(match);
    const PCRE2_SIZE *found = pcre2_get_ovector_pointer(match);
    for (size_t at = 0; pcre2_match(runs, (PCRE2_SPTR)text, all_characters.length, at,
                                    PCRE2_NO_UTF_CHECK, match, NULL) >= 0;) {
        size_t start = found[0], last = found[1] - 1;
        while ((text[last] & 0xC0) == 0x80)
            last--;
        at = found[1];
        charset_add(set, dfa_read_character(text, at, &start), dfa_read_character(text, at, &last));
    }
    pcre2_match_data_free(match);
}

/* Adds what PCRE2's class [members] holds. False if it is no class. */
static bool add_class(Store *store, Buffer *set, const char *members) {
    void **memo = store_memo(store, 'u', members, strlen(members));
    if (!*memo) {
        AUTO_FREE char *pattern = xasprintf("[%s]++", members);
        pcre2_code *runs = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF,
                                         &(int){0}, &(PCRE2_SIZE){0}, NULL);
        if (!runs)
            return false;
        AUTO(buffer_free) Buffer found = {0};
        if (store_spend(store, SEARCH_WORK))
            search(runs, &found);
        pcre2_code_free(runs);
        Term term = {SET, .ranges = store_copy(store, found.data, found.length),
                     .range_count = range_count(&found)};
        if (!store_spend(store, 0))
            return true; /* nothing more can be made */
        *memo = store_copy(store, &term, sizeof term);
    }
    const Term *term = *memo;
    if (store_spend(store, term->range_count))
        buffer_add(set, term->ranges, term->range_count * sizeof(CodeRange));
    return true;
}

/* A later Unicode may put any character that is not yet assigned into the set. */
static bool add_widened(Store *store, Buffer *set, const char *members) {
    AUTO_FREE char *more = xasprintf("%s\\p{Cn}", members);
    charset_add(set, searched[1].last + 1, searched[2].first - 1);
    charset_add(set, searched[2].last + 1, LAST_CODE_POINT);
    return add_class(store, set, more);
}

bool charset_add_property(Store *store, Buffer *set, const char *name, bool wide) {
    static const char *const long_names[][2] = {{"Letter", "L"},
                                                {"Uppercase_Letter", "Lu"},
                                                {"Lowercase_Letter", "Ll"},
                                                {"Mark", "M"},
                                                {"Number", "N"},
                                                {"Decimal_Number", "Nd"},
                                                {"Symbol", "S"},
                                                {"Punctuation", "P"},
                                                {"Separator", "Z"}};
    const char *value = strchr(name, '=');
    if (value && (strstr(name, "gc=") == name || strstr(name, "General_Category=") == name))
        name = value + 1;
    for (size_t i = 0; i < COUNT_OF(long_names); i++)
        name = strcmp(name, long_names[i][0]) == 0 ? long_names[i][1] : name;
    /* To PCRE2, a script's bare name also takes what the script shares with others. */
    AUTO_FREE char *plain = xasprintf("\\p{%s}", name), *script = xasprintf("\\p{sc=%s}", name);
    return wide ? add_widened(store, set, plain)
                : add_class(store, set, script) || add_class(store, set, plain);
}

void charset_add_shorthand(Store *store, Buffer *set, int letter, bool wide) {
    static const CodeRange word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const CodeRange spaces[] = {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},
                                       {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029},
                                       {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
    static const CodeRange more_spaces[] = {{0x1C, 0x1F}, {0x85, 0x85}, {0xFEFF, 0xFEFF}};
    static const CodeRange line_ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    if (letter == 's') {
        buffer_add(set, spaces, sizeof spaces);
        buffer_add(set, more_spaces, wide ? sizeof more_spaces : 0);
    } else if (letter == '.') {
        Buffer ends = {0};
        buffer_add(&ends, line_ends, wide ? sizeof *line_ends : sizeof line_ends);
        charset_take(set, &ends, true);
    } else if (!wide) {
        buffer_add(set, word, letter == 'w' ? sizeof word : sizeof *word);
    } else if (letter == 'w') {
        add_widened(store, set,
                    "\\p{L}\\p{N}\\p{M}\\p{Pc}\\x{200C}\\x{200D}\\x{24B6}-\\x{24E9}"
                    "\\x{1F130}-\\x{1F189}");
    } else {
        add_class(store, set, "\\p{Nd}\\x{10000}-\\x{1EFFF}"); /* where new digits are put */
    }
}

/* Case */

enum { LAST_CASED = 0x1E943, LAST_IRREGULAR = 0x212B };

/* The letter that is this one's other case, and whose other case it is; or else itself. */
static int32_t other_case(int32_t code) {
    int32_t small = utf8proc_tolower(code), capital = utf8proc_toupper(code);
    return small != code && utf8proc_toupper(small) == code       ? small
           : capital != code && utf8proc_tolower(capital) == code ? capital
                                                                  : code;
}

/* Some engines take such a letter as the Kelvin sign for one of a pair, and others don't. */
static void add_irregular_cases(Store *store, Buffer *set) {
    AUTO(buffer_free) Buffer more = {0};
    charset_finish(set);
    const CodeRange *ranges = (const CodeRange *)set->data;
    for (int32_t code = 0x80; code <= LAST_IRREGULAR && store_spend(store, 1); code++) {
        int32_t kin = utf8proc_tolower(utf8proc_toupper(code));
        if (kin == code || other_case(code) != code)
            continue;
        uint32_t family[] = {(uint32_t)code, (uint32_t)kin, (uint32_t)other_case(kin)};
        bool is_in = false;
        for (size_t i = 0; i < COUNT_OF(family); i++) {
            size_t at = ranges_seek(ranges, range_count(set), family[i]);
            is_in |= at < range_count(set) && ranges[at].first <= family[i];
        }
        for (size_t i = 0; is_in && i < COUNT_OF(family); i++)
            charset_add(&more, family[i], family[i]);
    }
    buffer_add(set, more.data, more.length);
}

void charset_add_cases(Store *store, Buffer *set, bool wide) {
    charset_finish(set);
    for (size_t i = 0, count = range_count(set); i < count; i++) {
        CodeRange range = ((const CodeRange *)set->data)[i];
        for (uint32_t code = range.first;
             code <= MIN(range.last, LAST_CASED) && store_spend(store, 1); code++) {
            uint32_t other = (uint32_t)other_case((int32_t)code);
            if (other < range.first || other > range.last)
                charset_add(set, other, other);
        }
    }
    if (wide)
        add_irregular_cases(store, set);
}
