/* Expressions, from the tightest binding to the loosest. Built-ins are looked up here, and their
 * arguments matched to their parameters. */
#include "parser.h"

static Node *parse_items(Parser *parser, ValueKind kind, const char *closer) {
    Node *node = parser_node(parser, NODE_ITEMS, NULL, NULL), **tail = &node->list;
    node->value.kind = kind;
    for (; parser_has_item(parser, tail == &node->list, closer); tail = &(*tail)->next) {
        *tail = parse_expression(parser);
        if (kind == VALUE_DICT) {
            parser_expect(parser, ":");
            tail = &(*tail)->next;
            *tail = parse_expression(parser);
        }
    }
    return node;
}

/* None, if no bracket follows. */
static Node *parse_arguments(Parser *parser) {
    Node *first = NULL, **tail = &first;
    if (!parser_take(parser, "("))
        return NULL;
    for (; parser_has_item(parser, !first, ")"); tail = &(*tail)->next) {
        if (parser_take(parser, "*") || parser_take(parser, "**"))
            run_fail(parser->run, "arguments unpacked with '*' or '**' are not supported");
        *tail = parser_node(parser, NODE_ARGUMENT, NULL, NULL);
        if (token_is(parser->token->next, "=")) {
            (*tail)->name = parser_word(parser);
            parser_advance(parser);
        }
        (*tail)->a = parse_expression(parser);
    }
    return first;
}

static Node *apply_builtin(Parser *parser, const Builtin *builtin, Node *subject, Node *arguments) {
    Node *node = parser_node(parser, NODE_BUILTIN, subject, NULL);
    node->builtin = builtin;
    node->list = arguments;
    int position = 0;
    for (Node *argument = arguments; argument; argument = argument->next) {
        argument->slot = builtin_slot(parser->run, builtin, argument->name, position);
        if (!argument->name.length && argument->a->kind == NODE_CONSTANT && builtin->applies &&
            position == builtin->applied_at)
            builtin_applied(parser->run, builtin, argument->a->value);
        position += !argument->name.length;
    }
    return node;
}

static Node *parse_name(Parser *parser) {
    if (parser_take(parser, "true") || parser_take(parser, "True"))
        return parser_constant(parser, value_bool(true));
    if (parser_take(parser, "false") || parser_take(parser, "False"))
        return parser_constant(parser, value_bool(false));
    if (parser_take(parser, "none") || parser_take(parser, "None"))
        return parser_constant(parser, NONE);
    Node *node = parse_variable(parser);
    if (!token_is(parser->token, "("))
        return node;
    const Builtin *function = builtin_find(builtin_functions, node->name);
    if (function)
        return apply_builtin(parser, function, NULL, parse_arguments(parser));
    node->kind = NODE_CALL;
    node->list = parse_arguments(parser);
    list_add(&parser->called, (Value){.kind = VALUE_CALLABLE, .macro = node});
    return node;
}

static Node *parse_primary(Parser *parser) {
    if (parser->token->kind == TOKEN_WORD)
        return parse_name(parser);
    if (parser->token->value.kind == VALUE_STRING) {
        TextBuilder joined = {.run = parser->run};
        while (parser->token->value.kind == VALUE_STRING)
            builder_add(&joined, parser_advance(parser)->value.text);
        return parser_constant(parser, value_string(builder_text(&joined)));
    }
    if (parser->token->kind == TOKEN_LITERAL)
        return parser_constant(parser, parser_advance(parser)->value);
    if (parser_take(parser, "["))
        return parse_items(parser, VALUE_LIST, "]");
    if (parser_take(parser, "{"))
        return parse_items(parser, VALUE_DICT, "}");
    if (!parser_take(parser, "("))
        parser_unexpected(parser, "an expression");
    if (parser_take(parser, ")"))
        return parser_constant(parser, value_items(VALUE_TUPLE, NULL, 0));
    Node *inner = parse_tuple(parser, true);
    parser_expect(parser, ")");
    return inner;
}

static Node *parse_bound(Parser *parser) {
    return token_is(parser->token, ":") || token_is(parser->token, "]")
               ? parser_constant(parser, NONE)
               : parse_expression(parser);
}

static Node *parse_subscript(Parser *parser, Node *subject) {
    Node *start = token_is(parser->token, ":") ? parse_bound(parser) : parse_expression(parser);
    Node *node = parser_node(parser, NODE_ITEM, subject, start);
    if (parser_take(parser, ":")) {
        node->kind = NODE_SLICE;
        node->list = start;
        start->next = parse_bound(parser);
        start->next->next =
            parser_take(parser, ":") ? parse_bound(parser) : parser_constant(parser, NONE);
    }
    parser_expect(parser, "]");
    return node;
}

static Node *parse_attribute(Parser *parser, Node *subject) {
    if (parser->token->value.kind == VALUE_INTEGER)
        return parser_node(parser, NODE_ITEM, subject, parse_primary(parser));
    Text name = parser_word(parser);
    if (token_is(parser->token, "(")) {
        const Builtin *method = builtin_require(parser->run, builtin_methods, name);
        return apply_builtin(parser, method, subject, parse_arguments(parser));
    }
    Node *node = parser_node(parser, NODE_ATTRIBUTE, subject, NULL);
    node->name = name;
    return node;
}

static Node *parse_postfix(Parser *parser, Node *node) {
    for (;;) {
        if (parser_take(parser, "."))
            node = parse_attribute(parser, node);
        else if (parser_take(parser, "["))
            node = parse_subscript(parser, node);
        else if (parser_take(parser, "("))
            run_fail(parser->run, "calling the result of an expression is not supported");
        else
            return node;
    }
}

/* As in `x is divisibleby 3`. */
static bool is_bare_argument(const Token *token) {
    static const char *const keywords[] = {"and", "or", "if", "else", "is"};
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (token_is(token, keywords[i]))
            return false;
    return token->kind == TOKEN_WORD || token->kind == TOKEN_LITERAL || token_is(token, "[") ||
           token_is(token, "{");
}

static Node *parse_test(Parser *parser, Node *subject) {
    bool negated = parser_take(parser, "not");
    const Builtin *test = builtin_require(parser->run, builtin_tests, parser_word(parser));
    Node *arguments =
        is_bare_argument(parser->token)
            ? parser_node(parser, NODE_ARGUMENT, parse_postfix(parser, parse_primary(parser)), NULL)
            : parse_arguments(parser);
    Node *node = apply_builtin(parser, test, subject, arguments);
    return negated ? parser_node(parser, NODE_NOT, node, NULL) : node;
}

Node *parse_filters(Parser *parser, Node *subject) {
    for (;;) {
        if (parser_take(parser, "|")) {
            const Builtin *filter =
                builtin_require(parser->run, builtin_filters, parser_word(parser));
            subject = apply_builtin(parser, filter, subject, parse_arguments(parser));
        } else if (parser_take(parser, "is")) {
            subject = parse_test(parser, subject);
        } else {
            return subject;
        }
    }
}

static Node *binary(Parser *parser, Operator operation, Node *left, Node *right) {
    Node *node = parser_node(parser, NODE_BINARY, left, right);
    node->operation = operation;
    return node;
}

static Node *parse_signed(Parser *parser) {
    int sign = parser_take(parser, "-") ? -1 : parser_take(parser, "+") ? 1 : 0;
    run_enter(parser->run);
    Node *node = sign ? binary(parser, OP_SIGN, parser_constant(parser, value_integer(sign)),
                               parse_signed(parser))
                      : parse_postfix(parser, parse_primary(parser));
    run_leave(parser->run);
    return node;
}

/* Takes one of the operators from `first` to `last`. */
static bool take_operator(Parser *parser, Operator first, Operator last, Operator *taken) {
    for (*taken = first; *taken <= last; ++*taken)
        if (parser_take(parser, operator_spellings[*taken]))
            return true;
    return false;
}

/* Each level joins from the left, even `**`, as in Jinja. */
static Node *parse_arithmetic(Parser *parser, size_t level) {
    static const Operator levels[][2] = {{OP_ADD, OP_SUBTRACT},
                                         {OP_CONCAT, OP_CONCAT},
                                         {OP_MULTIPLY, OP_MODULO},
                                         {OP_POWER, OP_POWER}};
    if (level == COUNT_OF(levels))
        return parse_filters(parser, parse_signed(parser));
    Node *node = parse_arithmetic(parser, level + 1);
    for (Operator taken; take_operator(parser, levels[level][0], levels[level][1], &taken);) {
        if (taken == OP_MODULO && node->value.kind == VALUE_STRING)
            run_fail(parser->run, "formatting a string with '%%' is not supported");
        node = binary(parser, taken, node, parse_arithmetic(parser, level + 1));
    }
    return node;
}

/* `a < b < c` is `a < b and b < c`. */
static Node *parse_comparison(Parser *parser) {
    Node *left = parse_arithmetic(parser, 0), *all = NULL;
    for (;;) {
        bool negated = token_is(parser->token->next, "in") && parser_take(parser, "not");
        Operator taken;
        if (!take_operator(parser, OP_EQUAL, OP_IN, &taken))
            return all ? all : left;
        Node *right = parse_arithmetic(parser, 0), *one = binary(parser, taken, left, right);
        if (negated)
            one = parser_node(parser, NODE_NOT, one, NULL);
        all = all ? parser_node(parser, NODE_AND, all, one) : one;
        left = right;
    }
}

static Node *parse_not(Parser *parser) {
    run_enter(parser->run);
    Node *node = parser_take(parser, "not") ? parser_node(parser, NODE_NOT, parse_not(parser), NULL)
                                            : parse_comparison(parser);
    run_leave(parser->run);
    return node;
}

static Node *parse_and(Parser *parser) {
    Node *node = parse_not(parser);
    while (parser_take(parser, "and"))
        node = parser_node(parser, NODE_AND, node, parse_not(parser));
    return node;
}

static Node *parse_or(Parser *parser) {
    Node *node = parse_and(parser);
    while (parser_take(parser, "or"))
        node = parser_node(parser, NODE_OR, node, parse_and(parser));
    return node;
}

Node *parse_expression(Parser *parser) {
    run_enter(parser->run);
    Node *node = parse_or(parser);
    while (parser_take(parser, "if")) {
        node = parser_node(parser, NODE_CONDITIONAL, parse_or(parser), node);
        node->c = parser_take(parser, "else") ? parse_expression(parser)
                                              : parser_constant(parser, UNDEFINED);
    }
    run_leave(parser->run);
    return node;
}

Node *parse_tuple(Parser *parser, bool conditionals) {
    Node *(*parse_item)(Parser *) = conditionals ? parse_expression : parse_or;
    Node *last = parse_item(parser);
    if (!token_is(parser->token, ","))
        return last;
    Node *tuple = parser_node(parser, NODE_ITEMS, NULL, NULL);
    tuple->value.kind = VALUE_TUPLE;
    tuple->list = last;
    while (parser_take(parser, ",") && parser->token->kind != TOKEN_CLOSE &&
           !token_is(parser->token, ")"))
        last = last->next = parse_item(parser);
    return tuple;
}
