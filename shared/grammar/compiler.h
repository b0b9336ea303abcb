/* JSON Schema -> shapes. compiler.c multiplies a schema out into branches, each a list of schemas
 * whose own keywords must all hold, with the help of logic.c for conditions and negations. branch.c
 * makes one branch's literals and forms, and members.c those of objects. */
#pragma once

#include "grammar/pattern.h"
#include "grammar/shape.h"

typedef struct {
    json_object *schema;
    const char *name;
} Keyword;

typedef struct {
    Shapes *shapes;
    json_object *root; /* what $ref and an error's place are relative to */
    bool ordered;      /* members are written in the schema's order */
    bool gemma;        /* values are in SYNTAX_GEMMA, and not in JSON */
    Error *error;
    bool is_lenient; /* a refusal fills only `refused` */
    Keyword refused;
    bool in_distinct; /* the items of a uniqueItems are being expanded */
} Compiler;

/* The shape of the root. Heights are left to shapes_measure(). */
Shape *compiler_run(Compiler *compiler);

/* These fill the error, and are false. */
bool compiler_refuse(Compiler *compiler, json_object *schema, const char *keyword,
                     const char *reason);
bool compiler_too_complex(Compiler *compiler);

/* The one shape of the values that fit all the schemas. It may not be expanded yet. */
Shape *compiler_shape(Compiler *compiler, json_object *const *schemas, size_t count);

/* A failure leaves the shape as it was. */
bool compiler_expand(Compiler *compiler, Shape *shape);

/* For a shape whose forms are used at once, and so can't wait for compiler_run() to separate the
 * branches of a oneOf. */
bool compiler_expand_now(Compiler *compiler, Shape *shape);

/* Conditions and negations are restated as schemas of our own, which live as long as the shapes. */

/* Gives a list of schemas that hold exactly if the schema's `not`, `if` and dependencies do, and
 * with `one_of`, its `oneOf`; or NULL if it has none. A simple `not` is left to the branch. */
bool logic_restate(Compiler *compiler, json_object *schema, bool one_of, json_object **list);

/* What the schema's `not` has under `keyword`, if it is a simple one and has that; else NULL. */
json_object *logic_simple_not(json_object *schema, const char *keyword);

/* The keyword that a schema of our own restates; NULL for a client's. */
const Keyword *logic_origin(json_object *schema);

enum { MAX_BRANCH_SCHEMAS = 256 };

typedef struct {
    Compiler *compiler;
    Shape *shape;
    uint32_t number;
    json_object *schemas[MAX_BRANCH_SCHEMAS];
    size_t count;
    Keyword choice;  /* the last anyOf or oneOf that led here */
    Buffer literals; /* the shape's Words so far */
} Branch;

bool branch_add_to_shape(Branch *branch);

/* The same for a branch without `enum` and `const`, whose types are known. */
bool branch_add_types(Branch *branch, unsigned types);

/* For members.c */

static inline Store *store_of(const Branch *branch) {
    return &branch->compiler->shapes->store;
}

bool branch_has(const Branch *branch, const char *keyword);

/* Blames the first of its schemas that has the keyword, and is false. */
bool branch_refuse(const Branch *branch, const char *keyword, const char *reason);

/* The tightest of each of the two keywords. */
bool branch_read_counts(const Branch *branch, const char *minimum, const char *maximum,
                        uint32_t *least, uint32_t *most);

/* NULL after a refusal, which blames that keyword of the schema. */
const Pattern *branch_pattern(const Branch *branch, Keyword source, const char *text, size_t length,
                              PatternUse use);

bool branch_add_form(const Branch *branch, Shape *into, Form *form);
bool branch_add_object(const Branch *branch, Shape *into);

/* A string, and a key with its colon, in the compiler's syntax. */
void branch_write_string(const Branch *branch, Buffer *out, json_object *string);
void branch_write_key(const Branch *branch, Buffer *out, const char *name);

/* The strings that are one of the words' names. */
const Dfa *dfa_of_names(Store *store, const Words *words);

/* The rule's strings that a pattern of our own matches. `longest` is 0 for no limit. */
const StringRule *rule_narrowed(Store *store, const StringRule *rule, const char *pattern,
                                uint32_t longest);
