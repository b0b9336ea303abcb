#include "parser.h"

#include "template.h"

enum { MAX_SOURCE_BYTES = 1 << 20 };

Node *parser_node(Parser *parser, NodeKind kind, Node *a, Node *b) {
    Node *node = run_take(parser->run, 1, sizeof *node);
    *node = (Node){.kind = kind, .line = parser->run->line, .name = text_of(""), .a = a, .b = b};
    return node;
}

Node *parser_constant(Parser *parser, Value value) {
    Node *node = parser_node(parser, NODE_CONSTANT, NULL, NULL);
    node->value = value;

    return node;
}

const Token *parser_advance(Parser *parser) {
    const Token *token = parser->token;
    parser->token = token->next;
    parser->run->line = token->line;
    return token;
}

bool token_is(const Token *token, const char *spelling) {
    return (token->kind == TOKEN_WORD || token->kind == TOKEN_OPERATOR) &&
           text_is(token->text, spelling);
}

bool parser_take(Parser *parser, const char *spelling) {
    return token_is(parser->token, spelling) && parser_advance(parser);
}

void parser_unexpected(Parser *parser, const char *expected) {
    const Token *token = parser_advance(parser);
    if (token->kind == TOKEN_END)
        run_fail(parser->run, "expected %s before the end", expected);
    run_fail(parser->run, "expected %s, not '%.*s'", expected, TEXT_SHOWN(token->text));
}

void parser_expect(Parser *parser, const char *spelling) {
    if (!parser_take(parser, spelling))
        parser_unexpected(parser, spelling);
}

Text parser_word(Parser *parser) {
    if (parser->token->kind != TOKEN_WORD)
        parser_unexpected(parser, "a name");
    return parser_advance(parser)->text;
}

bool parser_has_item(Parser *parser, bool is_first, const char *closer) {
    if (!is_first && !parser_take(parser, ",")) {
        parser_expect(parser, closer);
        return false;
    }
    return !parser_take(parser, closer);
}

Node *parse_variable(Parser *parser) {
    Text name = parser_word(parser);
    ListBuilder *symbols = &parser->symbols;
    size_t symbol = 0;
    while (symbol < symbols->count && !text_equal(symbols->items[symbol].text, name))
        symbol++;
    run_spend(parser->run, symbol);
    if (symbol == symbols->count)
        list_add(symbols, value_string(name));
    Node *node = parser_node(parser, NODE_VARIABLE, NULL, NULL);
    node->name = name;
    node->symbol = (int)symbol;
    return node;
}

/* Statements */

static void close_tag(Parser *parser) {
    if (parser->token->kind != TOKEN_CLOSE)
        parser_unexpected(parser, "the end of the tag");
    parser_advance(parser);
}

static Node *parse_statement(Parser *parser);

static bool ends_body(const Token *token) {
    return token->kind == TOKEN_END ||
           (token->kind == TOKEN_OPEN_TAG &&
            (token_is(token->next, "else") || token_is(token->next, "elif") ||
             text_starts_with(token->next->text, text_of("end"))));
}

static Node *parse_statements(Parser *parser) {
    Node *first = NULL, **tail = &first;
    run_enter(parser->run);
    for (; !ends_body(parser->token); tail = &(*tail)->next)
        *tail = parse_statement(parser);
    run_leave(parser->run);
    return first;
}

/* From the end of one tag to the name in the tag that ends its body. */
static Node *parse_body(Parser *parser) {
    close_tag(parser);
    Node *body = parse_statements(parser);
    parser_advance(parser);
    return body;
}

/* A body with variables of its own. */
static Node *parse_scope(Parser *parser, bool in_loop) {
    bool was_in_loop = parser->in_loop, was_in_scope = parser->in_scope;
    parser->in_loop = in_loop;
    parser->in_scope = true;
    Node *body = parse_body(parser);
    parser->in_loop = was_in_loop;
    parser->in_scope = was_in_scope;
    return body;
}

static Node *parse_if(Parser *parser) {
    run_enter(parser->run);
    Node *node = parser_node(parser, NODE_IF, parse_tuple(parser, false), NULL);
    node->b = parse_body(parser);
    if (parser_take(parser, "elif")) {
        node->c = parse_if(parser);
    } else {
        if (parser_take(parser, "else"))
            node->c = parse_body(parser);
        parser_expect(parser, "endif");
    }
    run_leave(parser->run);
    return node;
}

static Node *parse_targets(Parser *parser) {
    bool bracketed = parser_take(parser, "(");
    Node *first = parse_variable(parser);
    for (Node *last = first; parser_take(parser, ","); last = last->next)
        last->next = parse_variable(parser);
    if (bracketed)
        parser_expect(parser, ")");
    return first;
}

static Node *parse_for(Parser *parser) {
    Node *node = parser_node(parser, NODE_FOR, NULL, NULL);
    node->list = parse_targets(parser);
    parser_expect(parser, "in");
    node->a = parse_tuple(parser, false);
    if (parser_take(parser, "if"))
        node->condition = parse_expression(parser);
    if (parser_take(parser, "recursive"))
        run_fail(parser->run, "a 'recursive' loop is not supported");
    node->b = parse_scope(parser, true);
    if (parser_take(parser, "else"))
        node->c = parse_scope(parser, parser->in_loop);
    parser_expect(parser, "endfor");
    return node;
}

static Node *parse_set(Parser *parser) {
    Node *node = parser_node(parser, NODE_SET, NULL, NULL);
    if (token_is(parser->token->next, ".")) {
        node->b = parse_variable(parser);
        parser_advance(parser);
        node->name = parser_word(parser);
    } else {
        node->list = parse_targets(parser);
    }
    if (parser_take(parser, "=")) {
        node->a = parse_tuple(parser, true);
        return node;
    }
    Node *capture = parser_node(parser, NODE_CAPTURE, NULL, NULL);
    node->a = parse_filters(parser, capture);
    capture->list = parse_scope(parser, false);
    parser_expect(parser, "endset");
    return node;
}

static Node *parse_macro(Parser *parser) {
    if (parser->in_scope)
        run_fail(parser->run, "a 'macro' inside a loop or another macro is not supported");
    Node *node = parse_variable(parser), **tail = &node->list;
    node->kind = NODE_MACRO;
    if (builtin_find(builtin_functions, node->name))
        run_fail(parser->run, "a macro can't be named '%.*s'", TEXT_SHOWN(node->name));
    parser_expect(parser, "(");
    for (; parser_has_item(parser, tail == &node->list, ")"); tail = &(*tail)->next) {
        *tail = parse_variable(parser);
        if (parser_take(parser, "="))
            (*tail)->a = parse_expression(parser);
    }
    node->b = parse_scope(parser, false);
    parser_expect(parser, "endmacro");
    list_add(&parser->defined, (Value){.kind = VALUE_CALLABLE, .macro = node});
    return node;
}

/* It marks the assistant's words for training, and writes its body. */
static Node *parse_generation(Parser *parser) {
    Node *capture = parser_node(parser, NODE_CAPTURE, NULL, NULL);
    capture->list = parse_scope(parser, false);
    parser_expect(parser, "endgeneration");
    return parser_node(parser, NODE_OUTPUT, capture, NULL);
}

static Node *parse_tag(Parser *parser) {
    static const struct {
        const char *name;
        Node *(*parse)(Parser *);
    } tags[] = {{"if", parse_if},
                {"for", parse_for},
                {"set", parse_set},
                {"macro", parse_macro},
                {"generation", parse_generation}};
    Text name = parser_word(parser);
    for (size_t i = 0; i < COUNT_OF(tags); i++)
        if (text_is(name, tags[i].name))
            return tags[i].parse(parser);
    if (!text_is(name, "break") && !text_is(name, "continue"))
        run_fail(parser->run, "the tag '%.*s' is not supported", TEXT_SHOWN(name));
    if (!parser->in_loop)
        run_fail(parser->run, "'%.*s' is outside a loop", TEXT_SHOWN(name));
    return parser_node(parser, text_is(name, "break") ? NODE_BREAK : NODE_CONTINUE, NULL, NULL);
}

static Node *parse_statement(Parser *parser) {
    const Token *token = parser_advance(parser);
    if (token->kind == TOKEN_TEXT)
        return parser_node(parser, NODE_OUTPUT, parser_constant(parser, value_string(token->text)),
                           NULL);
    Node *node = token->kind == TOKEN_OPEN_TAG
                     ? parse_tag(parser)
                     : parser_node(parser, NODE_OUTPUT, parse_tuple(parser, true), NULL);
    close_tag(parser);
    return node;
}

static void check_calls(const Parser *parser) {
    for (size_t i = 0; i < parser->called.count; i++) {
        const Node *call = parser->called.items[i].macro;
        bool defined = false;
        for (size_t j = 0; j < parser->defined.count; j++)
            defined |= parser->defined.items[j].macro->symbol == call->symbol;
        parser->run->line = call->line;
        run_spend(parser->run, parser->defined.count);
        if (!defined)
            run_fail(parser->run, "the function '%.*s' is not supported", TEXT_SHOWN(call->name));
    }
}

typedef struct {
    Run run;
    Text source;
    Template *template;
} Compilation;

static void compile(void *context) {
    Compilation *job = context;
    Run *run = &job->run;
    Parser parser = {.run = run,
                     .token = lexer_scan(run, job->source),
                     .symbols.run = run,
                     .called.run = run,
                     .defined.run = run};
    list_add(&parser.symbols, value_string(text_of("loop"))); /* LOOP_SYMBOL */
    job->template->body = parse_statements(&parser);
    if (parser_advance(&parser)->kind != TOKEN_END)
        run_fail(run, "'%.*s' belongs to no open tag", TEXT_SHOWN(parser.token->text));
    check_calls(&parser);
    job->template->symbols = list_value(&parser.symbols);
}

Template *template_compile(Text source, Error *error) {
    if (source.length > MAX_SOURCE_BYTES) {
        error_format(error, "the template is longer than %d bytes", MAX_SOURCE_BYTES);
        return NULL;
    }
    Compilation job = {.source = source, .template = xcalloc(1, sizeof(Template))};
    if (run_guarded(&job.run, &job.template->arena, source.length, compile, &job, error))
        return job.template;
    template_free(job.template);
    return NULL;
}

void template_free(Template *template) {
    if (template)
        arena_free(&template->arena);
    free(template);
}
