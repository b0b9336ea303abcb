/* A template's source as tokens, with comments gone and white space control applied. */
#pragma once

#include "run.h"

typedef enum {
    TOKEN_END,
    TOKEN_TEXT,
    TOKEN_OPEN_OUTPUT, /* {{ */
    TOKEN_OPEN_TAG,    /* {% */
    TOKEN_CLOSE,       /* }} or %} */
    TOKEN_WORD,        /* a name or a keyword */
    TOKEN_OPERATOR,
    TOKEN_LITERAL, /* a string or a number */
} TokenKind;

typedef struct Token {
    TokenKind kind;
    int line;
    Text text;   /* as spelled */
    Value value; /* of a literal */
    struct Token *next;
} Token;

/* The first token. The last is TOKEN_END, which is its own `next`. */
const Token *lexer_scan(Run *run, Text source);
