/* The types that a JSON schema names, itself or by reference. The XML form of a call does not quote
 * strings, so the grammar that writes one and the parser that reads it must agree on them. */
#pragma once

#include <stdint.h>

#include "base/json.h"

enum {
    IS_STRING = 1 << 0,
    IS_INTEGER = 1 << 1,
    IS_FRACTION = 1 << 2,
    IS_BOOLEAN = 1 << 3,
    IS_NULL = 1 << 4,
    IS_OBJECT = 1 << 5,
    IS_ARRAY = 1 << 6,
    IS_NUMBER = IS_INTEGER | IS_FRACTION,
    IS_ANYTHING = (1 << 7) - 1,
};

/* What the schema's own `type` allows, or 0. Unknown names are skipped, and set *has_unknown if
 * that is given. */
unsigned types_named(const json_object *schema, bool *has_unknown);

/* Whether it is `true` or {}. */
bool schema_says_nothing(json_object *schema);

/* By its spelling: 2.0 is IS_NUMBER, and 2 IS_INTEGER. */
unsigned types_of_value(const json_object *value);

/* Of the schema's $ref. NULL unless it has one that points into `root`. */
json_object *reference_target(json_object *root, const json_object *schema);

typedef struct {
    bool declared; /* it is listed by name */
    unsigned
        types;    /* that any branch mentions, or all if it names none; 0 if it is not described */
    bool depends; /* on other arguments, which choose a branch of the schema */
} Parameter;

/* Looks through $ref, anyOf, oneOf and allOf. `key` is NULL for one that is not listed. It spends
 * from *work as a Store does, and gives up when that has run out. */
Parameter types_of_parameter(json_object *parameters, const char *key, int64_t *work);
