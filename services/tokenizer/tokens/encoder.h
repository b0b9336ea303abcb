/* Text to token ids, as the `tokenizers` library gives them. */
#pragma once

#include "frame.h"
#include "memo.h"
#include "normalizer.h"
#include "pieces.h"

enum { MAX_PATTERNS = 8 };
enum { BYTES_PER_TOKEN = 8 }; /* more than ordinary text has */

typedef struct {
    Vocab vocabulary;
    uint64_t fresh_bytes; /* of all the text so far that the memo did not have */

    Frames frames;
    bool lowers; /* set before any text: a Lowercase comes before the file's own normalizer */

    /* Private. */
    Memo *words, *segments;
    AddedFinder finders[2]; /* the tokens that are not `normalized` are cut out first */

    /* For a BPE. Each pattern cuts the pieces of the one before into its matches and the rest. */
    bool nfc, marks_spaces, byte_level;
    Regex patterns[MAX_PATTERNS];
    int pattern_count;

    /* For WordPiece and Unigram. Text is cut at white space and punctuation, and then Metaspace
     * writes its spaces as SPACE_MARK, puts one in front, and cuts before each. */
    Normalizer normalizer;
    bool cuts_at_space, cuts_at_punctuation, has_metaspace, prepends_mark, cuts_at_mark;
    PieceModel pieces;
} Encoder;

/* `file` is tokenizer.json and `config` tokenizer_config.json. Keeps nothing of either. What is not
 * supported is refused by name, and the file's `truncation` and `padding` are not read. Free it
 * after a failure too, and before the arena. */
bool encoder_load(Encoder *encoder, Arena *arena, json_object *file, const BpeLists *lists,
                  json_object *config, Error *error);
void encoder_free(Encoder *encoder);

/* Appends the text's ids, but may stop anywhere once `out` has more than `most`. A control token
 * counts only where all its bytes are trusted. */
bool encoder_encode(Encoder *encoder, Text text, size_t most, IdList *out, Error *error);

/* The same, between the tokens that the tokenizer adds to a whole text, such as Llama 3's BOS. */
bool encoder_encode_framed(Encoder *encoder, Text text, size_t most, IdList *out, Error *error);
