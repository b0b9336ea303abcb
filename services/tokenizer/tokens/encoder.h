/* Text to token ids, as the `tokenizers` library gives them for a BPE. */
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "memo.h"
#include "vocabulary.h"

enum { MAX_PATTERNS = 8 };

typedef struct {
    Vocab vocabulary;
    uint64_t fresh_bytes; /* of all the text so far that the memo did not have */

    /* Private. */
    bool nfc, marks_spaces, byte_level;
    /* Each pattern cuts the pieces of the one before into its matches and the text between. */
    pcre2_code *patterns[MAX_PATTERNS];
    int pattern_count;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    Memo *words, *segments;
    IdList before, after;   /* what the post_processor puts around a text */
    AddedFinder finders[2]; /* the tokens that are not `normalized` are cut out first */
} Encoder;

/* `file` is tokenizer.json and `config` tokenizer_config.json. Keeps nothing of either. What is not
 * supported is refused by name. Free it after a failure too, and before the arena. */
bool encoder_load(Encoder *encoder, Arena *arena, json_object *file, json_object *config,
                  Error *error);
void encoder_free(Encoder *encoder);

/* Appends the text's ids, but may stop anywhere once `out` has more than `most`. A control token
 * counts only where all its bytes are trusted. */
bool encoder_encode(Encoder *encoder, Text text, size_t most, IdList *out, Error *error);

/* The same, between the tokens that the tokenizer adds to a whole text, such as Llama 3's BOS. */
bool encoder_encode_framed(Encoder *encoder, Text text, size_t most, IdList *out, Error *error);
