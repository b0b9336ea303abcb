#include "text.h"

#include "base/utf8.h"

bool span_equals(Span span, const char *text) {
    return strlen(text) == span.length && memcmp(span.data, text, span.length) == 0;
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
    utf8_add_repaired(&valid, text.data, text.length, true);
    buffer_add_byte(out, '"');
    for (size_t i = 0; i < valid.length; i++)
        text_add_escaped(out, valid.data[i]);
    buffer_add_byte(out, '"');
    buffer_free(&valid);
}
