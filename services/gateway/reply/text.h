/* Spans of bytes, and JSON strings. */
#pragma once

#include <string.h>

#include "base/buffer.h"

typedef struct {
    const char *data;
    size_t length;
} Span;

static inline Span span_of(const Buffer *buffer) {
    return (Span){buffer_text(buffer), buffer->length};
}

static inline Span span_of_text(const char *text) {
    return (Span){text, strlen(text)};
}

bool span_equals(Span span, const char *text);

static inline bool is_blank(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* Appends one byte of a JSON string, escaped if it must be. */
void text_add_escaped(Buffer *out, char byte);

/* Appends a JSON string, which is valid whatever the bytes are. */
void text_add_quoted(Buffer *out, Span text);
