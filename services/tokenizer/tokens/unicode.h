/* The `tokenizers` library, whose ids models are trained on, splits by Unicode 16, normalises by
 * Unicode 9, takes BERT's classes from Unicode 8 and changes case by Unicode 17. PCRE2 and utf8proc
 * follow other versions, and this makes up the difference. */
#pragma once

#include "../text/text.h"
#include "base/buffer.h"

/* The text as a pattern should see it: each letter, mark and number newer than Unicode 14 is
 * replaced by an old one of as many bytes. The result is `text` itself, or lies in `storage`, which
 * starts empty. */
Text unicode_for_patterns(Text text, Buffer *storage);

typedef enum { FORM_NFD, FORM_NFC, FORM_NFKD, FORM_NFKC } NormalForm;

/* The result is `text` itself, or lies in `storage`, which starts empty. */
Text unicode_normalize(Text text, NormalForm form, Buffer *storage);

/* Of the grapheme cluster that begins at `at`. */
size_t grapheme_end(Text text, size_t at);

bool is_bert_control(int32_t character);     /* categories Cc, Cf and Co */
bool is_bert_accent(int32_t character);      /* Mn */
bool is_bert_punctuation(int32_t character); /* P, and every symbol of ASCII */

/* One character for one, which leaves out the dot that U+0130 keeps. */
int32_t unicode_lower(int32_t character);
