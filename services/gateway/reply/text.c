#include "text.h"

bool span_equals(Span span, const char *text) {
    return strlen(text) == span.length && memcmp(span.data, text, span.length) == 0;
}

/* How many bytes at `at` are a character or its start: at least 1. The character is `whole` when
 * it is valid and complete. The ranges are those of table 3-7 in the Unicode standard. */
static size_t measure_character(Span text, size_t at, bool *whole) {
    const unsigned char *bytes = (const unsigned char *)text.data + at;
    unsigned char lead = bytes[0];
    *whole = lead < 0x80;
    if (lead < 0xC2 || lead > 0xF4)
        return 1;
    size_t needed = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4, length = 1;
    unsigned char low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned char high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    while (length < needed && at + length < text.length && bytes[length] >= low &&
           bytes[length] <= high) {
        length++;
        low = 0x80, high = 0xBF;
    }
    *whole = length == needed;
    return length;
}

size_t text_valid_length(Span text) {
    size_t at = 0;
    while (at < text.length) {
        bool whole;
        size_t length = measure_character(text, at, &whole);
        if (!whole)
            break;
        at += length;
    }
    return at;
}

size_t text_add_repaired(Buffer *out, Span bytes, bool ended) {
    size_t at = 0;
    while (at < bytes.length) {
        bool whole;
        size_t length = measure_character(bytes, at, &whole);
        if (whole)
            buffer_add(out, bytes.data + at, length);
        else if (ended || at + length < bytes.length)
            buffer_add_text(out, "\xEF\xBF\xBD");
        else
            break;
        at += length;
    }
    return at;
}

void text_add_escaped(Buffer *out, char byte) {
    static const char plain[] = "\"\\\n\r\t", letters[] = "\"\\nrt";
    const char *found = byte ? strchr(plain, byte) : NULL;
    if (found)
        buffer_add(out, (char[]){'\\', letters[found - plain]}, 2);
    else if ((unsigned char)byte < 0x20)
        buffer_printf(out, "\\u%04x", byte);
    else
        buffer_add_byte(out, byte);
}

void text_add_quoted(Buffer *out, Span text) {
    Buffer valid = {0};
    text_add_repaired(&valid, text, true);
    buffer_add_byte(out, '"');
    for (size_t i = 0; i < valid.length; i++)
        text_add_escaped(out, valid.data[i]);
    buffer_add_byte(out, '"');
    buffer_free(&valid);
}
