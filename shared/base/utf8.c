#include "base/utf8.h"

#include <string.h>

/* How many of the leading bytes are a character or its start: at least 1. The character is `whole`
 * when it is valid and complete. The ranges are those of table 3-7 in the Unicode standard. */
static size_t measure_character(const char *text, size_t available, bool *whole) {
    const unsigned char *bytes = (const unsigned char *)text;
    unsigned char lead = bytes[0];
    *whole = lead < 0x80;
    if (lead < 0xC2 || lead > 0xF4)
        return 1;
    size_t needed = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4, length = 1;
    unsigned char low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned char high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    while (length < needed && length < available && bytes[length] >= low && bytes[length] <= high) {
        length++;
        low = 0x80, high = 0xBF;
    }
    *whole = length == needed;
    return length;
}

size_t utf8_valid_length(const char *text, size_t length) {
    size_t at = 0;
    while (at < length) {
        uint64_t word = ~0ULL; /* ASCII passes eight bytes at a time */
        if (length - at >= sizeof word)
            memcpy(&word, text + at, sizeof word);
        bool whole = true;
        size_t width = word & 0x8080808080808080ULL
                           ? measure_character(text + at, length - at, &whole)
                           : sizeof word;
        if (!whole)
            break;
        at += width;
    }
    return at;
}

size_t utf8_add_repaired(Buffer *out, const char *bytes, size_t length, bool ended) {
    size_t at = 0;
    while (at < length) {
        bool whole;
        size_t width = measure_character(bytes + at, length - at, &whole);
        if (whole)
            buffer_add(out, bytes + at, width);
        else if (ended || at + width < length)
            buffer_add_text(out, "\xEF\xBF\xBD");
        else
            break;
        at += width;
    }
    return at;
}
