/* A model's tokens, and a BPE's merges. Each token is kept as the bytes that it stands for. */
#pragma once

#include "../text/text.h"
#include "base/buffer.h"

/* Added tokens are searched one by one while loading. */
enum { MAX_TOKENS = 1 << 22, MAX_ADDED_TOKENS = 1 << 14 };

/* What a vocabulary with byte fallback, such as Gemma's, has for a space: U+2581. */
#define SPACE_MARK "\u2581"

typedef struct {
    int32_t left, right, result;
} Merge;

/* A token that is cut out of the text before the model sees it. */
typedef struct {
    Text content;
    int32_t id;
    bool special;    /* replies leave it out */
    bool control;    /* client text can't spell it: all but runs of white space */
    bool normalized; /* looked for only between the tokens that are not */
    TrimSides takes_space;
} AddedToken;

typedef enum { VOCAB_BPE, VOCAB_WORDPIECE, VOCAB_UNIGRAM } VocabKind;

typedef struct {
    VocabKind kind;
    int32_t count;
    uint32_t *offsets; /* [count + 1], into `bytes`; an unused id is empty */
    char *bytes;
    bool drops_first_space; /* the space that a text's first token begins with is not the text's */
    AddedToken *added;
    size_t added_count;

    /* The rest is a BPE's. */
    int32_t byte_tokens[256]; /* -1 where the vocabulary lacks the byte */
    bool byte_fallback; /* merges begin from characters, and bytes serve only where one has no token
                         */
    bool ignore_merges; /* a word that is a token is taken whole */

    /* Open-addressed tables, in which -1 is free. */
    Merge *merges;                      /* by rank */
    int32_t *merge_slots, *token_slots; /* ranks by pair; ids by bytes, without added tokens */
    size_t slot_mask;
} Vocab;

/* Older checkpoints list added tokens in this file. A config holds its object under this key. */
#define ADDED_TOKENS_FILE "added_tokens.json"

/* A BPE's tokens and merges as GGUF lists them. As JSON they would take most of a start. */
typedef struct {
    Text *spellings; /* by id; NULL bytes for none */
    Text *merges;    /* each "left right" */
    int32_t count, merge_count;
} BpeLists;

/* `file` is tokenizer.json and `config` tokenizer_config.json. `lists` is NULL, or stands for the
 * file's model.vocab and model.merges. Keeps nothing of them. */
bool vocabulary_load(Vocab *vocabulary, Arena *arena, json_object *file, const BpeLists *lists,
                     json_object *config, Error *error);

Text vocabulary_token(const Vocab *vocabulary, int32_t id);

/* By id, how `vocab`, the model.vocab that was loaded, spells each token; NULL bytes for none. The
 * caller frees the list. */
Text *vocabulary_spellings(const Vocab *vocabulary, json_object *vocab);

/* Appends the text, with a space for each SPACE_MARK. */
void add_without_marks(Buffer *out, Text text);

/* Each is -1 when there is none. The first and the last are for a BPE. */
int32_t vocabulary_find(const Vocab *vocabulary, Text bytes);
int32_t vocabulary_find_added(const Vocab *vocabulary, Text content);
int32_t vocabulary_merge_rank(const Vocab *vocabulary, int32_t left, int32_t right);

/* The settings of tokenizer_config.json that name a special token, such as "eos_token". */
extern const char *const special_token_names[];

/* The string that such a setting gives, in either of its forms; else NULL. */
json_object *token_content(json_object *setting);

/* Finding added tokens in a text */

typedef struct TrieNode TrieNode;

/* A zeroed one is empty. */
typedef struct {
    TrieNode *roots[256]; /* by first byte */
    size_t count;
} AddedFinder;

/* Keeps a copy of the token, but not of its content. */
void added_insert(AddedFinder *finder, Arena *arena, AddedToken token);

/* The first token in the text, and the longest of those that start there, or NULL. A control token
 * counts only where all its bytes are trusted. */
const AddedToken *added_find(const AddedFinder *finder, Text text, size_t *offset);
