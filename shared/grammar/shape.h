/* A compiled schema. A shape is a plain union: $ref, allOf and anyOf are multiplied out, and
 * enums are checked against the keywords beside them. Shapes may form cycles. */
#pragma once

#include "chat/markup.h"
#include "grammar/numeral.h"
#include "grammar/spelling.h"

enum {
    MAX_NESTING = 48,         /* of the arrays and objects that are written */
    MAX_LITERAL_NESTING = 15, /* and within an enum's value; the reply's parser takes both */
    MAX_ALTERNATIVES = 128,
    MAX_MEMBERS = 1024,
    NEVER = MAX_NESTING + 1, /* the height of what can't be written */
};

/* The work that compiling may take. Real schemas need about 2 for each of their bytes. */
enum { COMPILE_WORK = 2000000, COMPILE_WORK_PER_BYTE = 16 };

typedef struct Shape Shape;

/* Stands for TAG_QUOTE in a word. No UTF-8 has it. */
#define QUOTE_MARK "\xFF"

/* Fixed bytes to choose among: a value of an enum, the key of a member, or the name of a tool. */
typedef struct {
    const char *text;
    uint32_t length;
    uint32_t rank;      /* a member's place in the schema; a value's branch */
    json_object *json;  /* a value */
    const char *name;   /* of a member */
    Shape *value;       /* what follows a key or a tool's name */
    bool required;      /* of a member */
    uint32_t waits_for; /* 1 + the rank of a member that must come first, or 0 */
} Word;

typedef struct {
    Word *items; /* sorted by their text */
    uint32_t count;
} Words;

/* Members that are not listed, and whose keys match the same of a schema's patterns. */
typedef struct {
    const StringRule *keys;
    const StringRule *bare_keys; /* those of them that SYNTAX_GEMMA does not quote, or NULL */
    Shape *value;
    bool suffices; /* it has keys enough for the fewest members that the object may have */
} OtherMembers;

typedef enum { FORM_NUMBER, FORM_STRING, FORM_ARRAY, FORM_OBJECT } FormKind;

typedef struct Form {
    FormKind kind;
    ArgumentSyntax syntax;
    struct Form *next;
    uint32_t branch;      /* which way through the schema's choices led here */
    uint32_t height;      /* the least nesting of a value */
    uint32_t least, most; /* items or members */
    /* Of items after the prefix, or of members that are not listed and match no pattern. */
    Shape *others;
    /* No two items are equal; or the keys of other members differ, until there are `least`. Such
     * values have one spelling each. */
    bool distinct;
    union {
        NumberRange range;
        struct {
            const StringRule *string;
            const StringRule *plausible; /* those and, under a format, others that may be valid */
        };
        struct {
            Shape **prefix;
            uint32_t prefix_count;
        };
        struct {
            Words members;
            uint32_t ranks, required_count;
            OtherMembers *unlisted; /* the kinds that are written */
            uint32_t unlisted_count;
            bool lists_members; /* and says nothing of others */
            bool has_patterns;
            bool ordered;
        };
    };
} Form;

struct Shape {
    Words literals;
    Form *forms;
    uint32_t height;
    Shape *next;           /* of all the grammar's */
    json_object **schemas; /* a value fits them all */
    size_t schema_count;
    json_object *one_of; /* a schema among them whose branches must exclude each other */
    bool negates_one_of; /* they don't, so each is joined with the negations of the others */
    bool expanded, is_listed;
};

typedef enum {
    SCHEMA_FALSE,
    SCHEMA_TRUE,
    SCHEMA_STRING,
    SCHEMA_NO_MEMBERS,
    SCHEMA_SCALAR
} FixedSchema;

typedef struct {
    Store store;
    Shape *first, *last;
    json_object *kept;  /* an array: each FixedSchema, then what was copied or taken apart */
    int64_t spare_work; /* which tools that are not strict spend in place of the store's */
} Shapes;

/* Shapes point into the JSON that they are made from, but only while they are being made. */
void shapes_init(Shapes *shapes, int64_t work);
void shapes_free(Shapes *shapes);

Shape *shape_new(Shapes *shapes);

/* Only listed shapes are expanded and measured. A new one is listed. */
void shapes_list(Shapes *shapes, Shape *shape);
void shapes_unlist_after(Shapes *shapes, Shape *last);

/* Adds a copy, at the end. */
Form *shape_add_form(Shapes *shapes, Shape *shape, const Form *form);

/* Whether a string or number may fit one of the shape's forms. Its literals are not looked at. */
bool shape_forms_admit(const Shape *shape, json_object *value);

/* Whether members of at most that height can fill the object, once it has `count`. Only the listed
 * ones from that rank on are counted, and the others if they suffice. */
bool form_can_fill(const Form *form, uint32_t count, uint32_t rank, uint32_t height);

/* Sets every height, which shows what can be written at all, and how deep. */
void shapes_measure(Shapes *shapes);

/* Whether it is certain that no value written by one branch fits another. */
bool shape_branches_exclude(Store *store, const Shape *shape);

/* Follows required members down to the shape that makes this one impossible. */
const Shape *shape_culprit(const Shape *shape);

/* As JSON Schema compares: 1 is 1.0. */
bool same_value(Store *store, json_object *a, json_object *b);

/* Adds a Word with a copy of the text to an array of them, and empties the text. */
void words_add(Store *store, Buffer *words, Buffer *text, Word word);
/* Orders Words by their text, then their rank, for qsort(). */
int words_compare(const void *left, const void *right);
/* Frees the array. */
Words words_finish(Store *store, Buffer *words);

/* Narrows [*low, *high), whose words share `at` bytes, to those with `byte` next. */
bool words_narrow(const Words *words, uint32_t *low, uint32_t *high, uint32_t at, int byte);
