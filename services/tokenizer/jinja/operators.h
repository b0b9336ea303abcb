/* Python's operators. */
#pragma once

#include "run.h"

/* In groups of equal precedence. */
typedef enum {
    OP_EQUAL,
    OP_UNEQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,

    OP_ADD,
    OP_SUBTRACT,

    OP_CONCAT,

    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,

    OP_POWER,

    OP_SIGN, /* unary + or -, as 1 or -1 times a number */
} Operator;

extern const char *const operator_spellings[];

Value operator_apply(Run *run, Operator operation, Value left, Value right);

__attribute__((noreturn)) void operator_refuse(Run *run, Operator operation, Value left,
                                               Value right);

bool values_equal(Run *run, Value a, Value b);

/* -1, 0 or 1; NaN when a NaN is compared. Fails on types that have no order. */
double values_order(Run *run, Value a, Value b);
