/* What the two halves of the parser share: parser.c reads statements, expressions.c the rest. */
#pragma once

#include "lexer.h"
#include "syntax.h"

typedef struct {
    Run *run;
    const Token *token; /* the next to be read */
    ListBuilder symbols;
    ListBuilder called, defined; /* macros: the nodes of calls, and of definitions */
    bool in_loop, in_scope;      /* may break; is below the top level */
} Parser;

Node *parse_expression(Parser *parser);

/* An expression, or several with commas between. Without `conditionals` it stops at an `if`. */
Node *parse_tuple(Parser *parser, bool conditionals);

/* The filters and tests that follow `subject`. */
Node *parse_filters(Parser *parser, Node *subject);

Node *parse_variable(Parser *parser);

Node *parser_node(Parser *parser, NodeKind kind, Node *a, Node *b);
Node *parser_constant(Parser *parser, Value value);
const Token *parser_advance(Parser *parser);

/* These are about a word or an operator. */
bool token_is(const Token *token, const char *spelling);
bool parser_take(Parser *parser, const char *spelling);
void parser_expect(Parser *parser, const char *spelling);

Text parser_word(Parser *parser);
__attribute__((noreturn)) void parser_unexpected(Parser *parser, const char *expected);

/* Before each item of a list with commas. Takes `closer` and returns false at its end. */
bool parser_has_item(Parser *parser, bool is_first, const char *closer);
