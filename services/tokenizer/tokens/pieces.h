/* WordPiece and Unigram: the models that cut a word into pieces from a list. */
#pragma once

#include "vocabulary.h"

/* This bounds the work for each byte of a text. */
enum { LONGEST_PIECE = 511 };

typedef struct {
    /* A trie of the pieces, breadth first, so that the children of node n are the nodes from
     * first_child[n] up to first_child[n + 1]. Node 0 is the root. */
    int32_t *first_child, *ids; /* an id is -1 where no piece ends */
    uint8_t *labels;
    int32_t unknown;

    /* WordPiece */
    int32_t continuation; /* the node of the prefix of all pieces but a word's first, or -1 */
    size_t longest_word;  /* in characters */

    /* Unigram, by id */
    double *scores, unknown_score;
    uint16_t *lengths;
} PieceModel;

/* `model` is that of tokenizer.json, which `vocabulary` was loaded from. Keeps nothing of it. */
bool pieces_load(PieceModel *pieces, Arena *arena, const Vocab *vocabulary, json_object *model,
                 Error *error);

/* Both append the word's ids. */
void wordpiece_encode(const PieceModel *pieces, Text word, IdList *out);
void unigram_encode(const PieceModel *pieces, Text word, IdList *out);
