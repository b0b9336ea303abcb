/* Making bytes valid UTF-8. */
#pragma once

#include "base/buffer.h"

/* The length of the longest prefix that is valid. */
size_t utf8_valid_length(const char *text, size_t length);

/* Adds the bytes, with one U+FFFD for each run that could have begun a character but is none.
 * Unless the text has `ended`, an unfinished last character is left. Returns the bytes taken. */
size_t utf8_add_repaired(Buffer *out, const char *bytes, size_t length, bool ended);
