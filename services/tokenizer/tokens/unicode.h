/* The `tokenizers` library, whose ids models are trained on, splits by Unicode 16 and normalises
 * by Unicode 9. PCRE2 and utf8proc follow other versions, and this makes up the difference. */
#pragma once

#include "../text/text.h"
#include "base/buffer.h"

/* The text as a pattern should see it: each letter, mark and number newer than Unicode 14 is
 * replaced by an old one of as many bytes. The result is `text` itself, or lies in `storage`, which
 * starts empty. */
Text unicode_for_patterns(Text text, Buffer *storage);

/* Normalisation form C. The result is `text` itself, or lies in `storage`, which starts empty. */
Text nfc_normalize(Text text, Buffer *storage);
