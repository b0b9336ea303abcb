#include "text.h"

#include <utf8proc.h>

#include "base/buffer.h"

/* The length of the longest prefix that is valid UTF-8. */
static size_t valid_prefix(const char *bytes, size_t length) {
    size_t at = 0;
    while (at < length) {
        uint64_t word = ~0ULL;
        if (length - at >= sizeof word)
            memcpy(&word, bytes + at, sizeof word);
        int32_t character;
        ptrdiff_t width = word & 0x8080808080808080ULL
                              ? utf8proc_iterate((const uint8_t *)bytes + at,
                                                 (ptrdiff_t)(length - at), &character)
                              : (ptrdiff_t)sizeof word;
        if (width < 0)
            break;
        at += (size_t)width;
    }
    return at;
}

static bool is_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

/* How many bytes one U+FFFD stands for: all that could have begun a character. */
static size_t broken_width(const char *bytes, size_t length) {
    size_t width = 1;
    for (; width < MIN(length, 3); width++) {
        uint8_t completed[4] = {0x80, 0x80, 0x80, 0x80};
        int32_t character;
        memcpy(completed, bytes, width + 1);
        if (utf8proc_iterate(completed, sizeof completed, &character) < 0)
            break;
    }
    return width;
}

Text text_repaired(Arena *arena, const char *bytes, size_t length, Origin origin) {
    REQUIRE(length <= MAX_TEXT_BYTES);
    size_t at = valid_prefix(bytes, length);
    if (at == length)
        return text_from(length ? bytes : "", length, origin);
    Buffer repaired = {0};
    buffer_add(&repaired, bytes, at);
    while (at < length) {
        buffer_add_text(&repaired, "\uFFFD");
        at += broken_width(bytes + at, length - at);
        size_t valid = valid_prefix(bytes + at, length - at);
        buffer_add(&repaired, bytes + at, valid);
        at += valid;
    }
    Text text =
        text_from(arena_copy(arena, repaired.data, repaired.length), repaired.length, origin);
    buffer_free(&repaired);
    return text;
}

bool text_is_trusted(Text text) {
    return text.origins ? !memchr(text.origins, ORIGIN_CLIENT, text.length)
                        : text.origin == ORIGIN_TRUSTED;
}

bool text_starts_with(Text text, Text part) {
    return part.length <= text.length && text_equal(text_slice(text, 0, part.length), part);
}

bool text_ends_with(Text text, Text part) {
    return part.length <= text.length &&
           text_equal(text_slice(text, text.length - part.length, text.length), part);
}

ptrdiff_t text_find(Text text, Text part, size_t from) {
    const char *found = memmem(text.bytes + from, text.length - from, part.bytes, part.length);
    return found ? found - text.bytes : -1;
}

int32_t text_next(Text text, size_t *offset) {
    const uint8_t *bytes = (const uint8_t *)text.bytes + *offset;
    int32_t character = *bytes;
    ptrdiff_t width = character < 0x80
                          ? 1
                          : utf8proc_iterate(bytes, text.length - (ptrdiff_t)*offset, &character);
    REQUIRE(width > 0);
    *offset += (size_t)width;
    return character;
}

int32_t text_previous(Text text, size_t *offset) {
    while (is_continuation(text.bytes[--*offset])) {
    }
    size_t start = *offset;
    return text_next(text, &start);
}

size_t text_count_characters(Text text) {
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++)
        count += !is_continuation(text.bytes[i]);
    return count;
}

bool is_unicode_space(int32_t character) {
    if (character <= 0x85)
        return character == ' ' || (character >= '\t' && character <= '\r') || character == 0x85;
    utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool is_python_space(int32_t character) {
    return is_unicode_space(character) || (character >= 0x1C && character <= 0x1F);
}

Text text_trim(Text text, TrimSides sides, CharacterClass *is_trimmed) {
    size_t start = 0, end = text.length;
    for (size_t at = start; sides & TRIM_START && at < end && is_trimmed(text_next(text, &at));)
        start = at;
    for (size_t at = end; sides & TRIM_END && at > start && is_trimmed(text_previous(text, &at));)
        end = at;
    return text_slice(text, start, end);
}
