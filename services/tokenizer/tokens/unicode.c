#include "unicode.h"

#include <ctype.h>
#include <utf8proc.h>

/* Versions */

enum { FIRST_WIDE_LEAD = 0xE0 }; /* all the characters here take three bytes or four */

typedef struct {
    int32_t first, last;
} Range;

/* Added in Unicode 15 to 16. The letters include the first two lists. */
static const Range new_capitals[] = {
    {0x1C89, 0x1C89}, {0xA7CB, 0xA7CC}, {0xA7DA, 0xA7DA}, {0xA7DC, 0xA7DC}, {0x10D50, 0x10D65},
};
static const Range new_small_letters[] = {
    {0x1C8A, 0x1C8A}, {0xA7CD, 0xA7CD}, {0xA7DB, 0xA7DB}, {0x10D70, 0x10D85}, {0x1DF25, 0x1DF2A},
};
static const Range new_letters[] = {
    {0x1C89, 0x1C8A},   {0xA7CB, 0xA7CD},   {0xA7DA, 0xA7DC},   {0x105C0, 0x105F3},
    {0x10D4A, 0x10D65}, {0x10D6F, 0x10D85}, {0x10EC2, 0x10EC4}, {0x1123F, 0x11240},
    {0x11380, 0x11389}, {0x1138B, 0x1138B}, {0x1138E, 0x1138E}, {0x11390, 0x113B5},
    {0x113B7, 0x113B7}, {0x113D1, 0x113D1}, {0x113D3, 0x113D3}, {0x11BC0, 0x11BE0},
    {0x11F02, 0x11F02}, {0x11F04, 0x11F10}, {0x11F12, 0x11F33}, {0x1342F, 0x1342F},
    {0x13441, 0x13446}, {0x13460, 0x143FA}, {0x16100, 0x1611D}, {0x16D40, 0x16D6C},
    {0x18CFF, 0x18CFF}, {0x1B132, 0x1B132}, {0x1B155, 0x1B155}, {0x1DF25, 0x1DF2A},
    {0x1E030, 0x1E06D}, {0x1E4D0, 0x1E4EB}, {0x1E5D0, 0x1E5ED}, {0x1E5F0, 0x1E5F0},
    {0x2B739, 0x2B739}, {0x2EBF0, 0x2EE5D}, {0x31350, 0x323AF},
};
static const Range new_marks[] = {
    {0x897, 0x897},     {0xCF3, 0xCF3},     {0xECE, 0xECE},     {0x10D69, 0x10D6D},
    {0x10EFC, 0x10EFF}, {0x11241, 0x11241}, {0x113B8, 0x113C0}, {0x113C2, 0x113C2},
    {0x113C5, 0x113C5}, {0x113C7, 0x113CA}, {0x113CC, 0x113D0}, {0x113D2, 0x113D2},
    {0x113E1, 0x113E2}, {0x11F00, 0x11F01}, {0x11F03, 0x11F03}, {0x11F34, 0x11F3A},
    {0x11F3E, 0x11F42}, {0x11F5A, 0x11F5A}, {0x13440, 0x13440}, {0x13447, 0x13455},
    {0x1611E, 0x1612F}, {0x1E08F, 0x1E08F}, {0x1E4EC, 0x1E4EF}, {0x1E5EE, 0x1E5EF},
};
static const Range new_numbers[] = {
    {0x10D40, 0x10D49}, {0x116D0, 0x116E3}, {0x11BF0, 0x11BF9}, {0x11F50, 0x11F59},
    {0x16130, 0x16139}, {0x16D70, 0x16D79}, {0x1CCF0, 0x1CCF9}, {0x1D2C0, 0x1D2D3},
    {0x1E4F0, 0x1E4F9}, {0x1E5F1, 0x1E5FA},
};

/* Marks and composites added since Unicode 9; and U+11A7, which older utf8procs take for an empty
 * Hangul final and swallow. Normalisation passes them through, and moves nothing across them. */
static const Range inert[] = {
    {0x7FD, 0x7FD},     {0x897, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
    {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},
    {0x1715, 0x1715},   {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},
    {0x105C0, 0x105FF}, {0x10D00, 0x10D8F}, {0x10E80, 0x10EFF}, {0x10F46, 0x10F50},
    {0x10F82, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11380, 0x113FF},
    {0x1145E, 0x1145E}, {0x11839, 0x1183A}, {0x11900, 0x1195F}, {0x119E0, 0x119E0},
    {0x11A34, 0x11A34}, {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D45},
    {0x11D97, 0x11D97}, {0x11F41, 0x11F42}, {0x16100, 0x1613F}, {0x16D40, 0x16D7F},
    {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE},
    {0x1E2EC, 0x1E2EF}, {0x1E4EC, 0x1E4EF}, {0x1E5EE, 0x1E5EF},
};

/* Characters with a compatibility decomposition, added since Unicode 9. */
static const Range new_variants[] = {
    {0x32FF, 0x32FF},   {0xA7F1, 0xA7F4},   {0xAB69, 0xAB69},   {0x10781, 0x107BA},
    {0x1CCD6, 0x1CCF9}, {0x1E030, 0x1E06D}, {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9},
};

/* In Unicode 8, these ranges had no punctuation, non-spacing marks or format characters. */
static const Range unclassed[] = {
    {0x61D, 0x61D},     {0x7FD, 0x7FD},     {0x890, 0x8E2},     {0x9FD, 0x9FE},
    {0xA76, 0xA76},     {0xAFA, 0xAFF},     {0xB55, 0xB55},     {0xC04, 0xC3C},
    {0xC77, 0xC77},     {0xC84, 0xC84},     {0xD00, 0xD00},     {0xD3B, 0xD3C},
    {0xD81, 0xD81},     {0xEBA, 0xEBA},     {0xECE, 0xECE},     {0x180F, 0x1886},
    {0x1ABF, 0x1AEB},   {0x1B4E, 0x1B4F},   {0x1B7D, 0x1B7F},   {0x1DF6, 0x1DFB},
    {0x2E43, 0x2E5D},   {0xA82C, 0xA82C},   {0xA8C5, 0xA8C5},   {0xA8FF, 0xA8FF},
    {0xA9BD, 0xA9BD},   {0x10D24, 0x10F89}, {0x11070, 0x11074}, {0x110C2, 0x110CD},
    {0x111CF, 0x111CF}, {0x1123E, 0x11241}, {0x1133B, 0x1133B}, {0x113BB, 0x1145E},
    {0x11660, 0x1166C}, {0x116B9, 0x116B9}, {0x1182F, 0x11FFF}, {0x12FF1, 0x1612F},
    {0x16D6D, 0x16F4F}, {0x16FE2, 0x16FE4}, {0x1CF00, 0x1CF46}, {0x1E000, 0x1E6F5},
    {0x1E944, 0x1E95F},
};

/* Capitals added since Unicode 14, with the small letter of the first. */
static const struct {
    Range capitals;
    int32_t small;
} new_cases[] = {
    {{0x1C89, 0x1C89}, 0x1C8A},    {{0xA7CB, 0xA7CB}, 0x264},  {{0xA7CC, 0xA7CC}, 0xA7CD},
    {{0xA7CE, 0xA7CE}, 0xA7CF},    {{0xA7D2, 0xA7D2}, 0xA7D3}, {{0xA7D4, 0xA7D4}, 0xA7D5},
    {{0xA7DA, 0xA7DA}, 0xA7DB},    {{0xA7DC, 0xA7DC}, 0x19B},  {{0x10D50, 0x10D65}, 0x10D70},
    {{0x16EA0, 0x16EB8}, 0x16EBB},
};

static int compare_with_range(const void *character, const void *range) {
    int32_t code = *(const int32_t *)character;
    return (code > ((const Range *)range)->last) - (code < ((const Range *)range)->first);
}

#define IS_IN(ranges, character)                                                                   \
    bsearch(&(character), ranges, COUNT_OF(ranges), sizeof(Range), compare_with_range)

static const char *old_equivalent(int32_t character) {
    bool four_bytes = character > 0xFFFF;
    if (IS_IN(new_letters, character)) {
        if (IS_IN(new_capitals, character))
            return four_bytes ? "\U00010400" : "\u1E00";
        if (IS_IN(new_small_letters, character))
            return four_bytes ? "\U00010428" : "\u1E01";
        return four_bytes ? "\U00010000" : "\u1200";
    }
    if (IS_IN(new_marks, character))
        return four_bytes ? "\U000101FD" : "\u0900";
    return IS_IN(new_numbers, character) ? "\U000104A0" : NULL;
}

Text unicode_for_patterns(Text text, Buffer *storage) {
    for (size_t at = 0; at < text.length;) {
        if ((uint8_t)text.bytes[at] < FIRST_WIDE_LEAD) {
            at++;
            continue;
        }
        size_t start = at;
        const char *old = old_equivalent(text_next(text, &at));
        if (!old)
            continue;
        if (!storage->length)
            buffer_add(storage, text.bytes, text.length);
        memcpy(storage->data + start, old, at - start);
    }
    return storage->length ? text_from(storage->data, text.length, text.origin) : text;
}

size_t grapheme_end(Text text, size_t at) {
    int32_t state = 0, previous = text_next(text, &at);
    for (size_t next = at; at < text.length; at = next) {
        int32_t character = text_next(text, &next);
        if (character >= 0x897 &&
            (IS_IN(new_marks, character) || (character >= 0x1ACF && character <= 0x1AEB)))
            character = 0x300; /* a mark of Unicode 15 to 17 */
        if ((previous | character) < 0x80
                ? previous != '\r' || character != '\n'
                : utf8proc_grapheme_break_stateful(previous, character, &state))
            break;
        previous = character;
    }
    return at;
}

static utf8proc_category_t bert_category(int32_t character) {
    if (character == 0x166D || character == 0x111C9)
        return UTF8PROC_CATEGORY_PO;
    if (character == 0x1734 || character == 0x1171E)
        return UTF8PROC_CATEGORY_MN;
    return IS_IN(unclassed, character) ? UTF8PROC_CATEGORY_CN : utf8proc_category(character);
}

bool is_bert_control(int32_t character) {
    if (character < 0xA0)
        return character < ' ' || character >= 0x7F;
    utf8proc_category_t category = bert_category(character);
    return category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_CO;
}

bool is_bert_accent(int32_t character) {
    return character >= 0x300 && bert_category(character) == UTF8PROC_CATEGORY_MN;
}

bool is_bert_punctuation(int32_t character) {
    if (character < 0x80)
        return ispunct(character);
    utf8proc_category_t category = bert_category(character);
    return category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO;
}

int32_t unicode_lower(int32_t character) {
    if (character < 0x80)
        return character >= 'A' && character <= 'Z' ? character + ('a' - 'A') : character;
    for (size_t i = 0; i < COUNT_OF(new_cases) && character >= new_cases[i].capitals.first; i++)
        if (character <= new_cases[i].capitals.last)
            return new_cases[i].small + character - new_cases[i].capitals.first;
    return utf8proc_tolower(character);
}

/* Normal forms. utf8proc decomposes and composes. The marks between are ordered here, because its
 * own sort takes quadratic time on a long run of them. */

enum {
    FIRST_MARK_LEAD = 0xCC, /* of U+0300; text below that is in form C as it stands */
    CHARACTER_BITS = 21,
    MAX_DECOMPOSITION = 18,
};

static int combining_class(int32_t character) {
    return character < 0x300 ? 0 : utf8proc_get_property(character)->combining_class;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* By class, keeping the order within one. */
static void sort_marks(int32_t *marks, size_t count) {
    AUTO_FREE uint64_t *keys = xmalloc(count * sizeof *keys);
    for (size_t i = 0; i < count; i++)
        keys[i] = (uint64_t)combining_class(marks[i]) << 56 | (uint64_t)i << CHARACTER_BITS |
                  (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] & ((1 << CHARACTER_BITS) - 1));
}

/* Moves the decomposed characters to `out`. */
static void flush(IdList *characters, bool composes, Buffer *out) {
    if (!characters->count)
        return;
    int32_t *all = characters->ids;
    for (size_t start = 0, end; start < characters->count; start = end + 1) {
        for (end = start; end < characters->count && combining_class(all[end]);)
            end++;
        if (end - start > 1)
            sort_marks(all + start, end - start);
    }
    ptrdiff_t count = (ptrdiff_t)characters->count;
    if (composes)
        count = utf8proc_normalize_utf32(all, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (ptrdiff_t i = 0; i < count; i++) {
        uint8_t bytes[4];
        buffer_add(out, bytes, (size_t)utf8proc_encode_char(all[i], bytes));
    }
    characters->count = 0;
}

static size_t skip_below(Text text, size_t at, uint8_t lead) {
    while (at < text.length && (uint8_t)text.bytes[at] < lead)
        at++;
    return at;
}

Text unicode_normalize(Text text, NormalForm form, Buffer *storage) {
    bool composes = form == FORM_NFC || form == FORM_NFKC;
    bool is_loose = form == FORM_NFKD || form == FORM_NFKC;
    uint8_t lead = form == FORM_NFC ? FIRST_MARK_LEAD : 0x80;
    size_t done = 0, at = skip_below(text, 0, lead);
    if (at == text.length)
        return text;
    AUTO(ids_free) IdList characters = {0};
    for (; at < text.length; at = skip_below(text, done, lead)) {
        if (at > done)
            text_previous(text, &at); /* a mark may join the letter before it */
        buffer_add(storage, text.bytes + done, at - done);
        do {
            size_t start = at;
            int32_t character = text_next(text, &at), parts[MAX_DECOMPOSITION];
            if (IS_IN(inert, character) || (is_loose && IS_IN(new_variants, character))) {
                flush(&characters, composes, storage);
                buffer_add(storage, text.bytes + start, at - start);
                continue;
            }
            ptrdiff_t count = utf8proc_decompose_char(
                character, parts, MAX_DECOMPOSITION,
                UTF8PROC_DECOMPOSE | (is_loose ? UTF8PROC_COMPAT : 0), NULL);
            REQUIRE(count > 0 && count <= MAX_DECOMPOSITION);
            ids_add(&characters, parts, (size_t)count);
        } while (at < text.length && (uint8_t)text.bytes[at] >= lead);
        flush(&characters, composes, storage);
        done = at;
    }
    buffer_add(storage, text.bytes + done, text.length - done);
    return text_from(storage->data, storage->length, text.origin);
}
