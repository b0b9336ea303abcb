/* A command line, an argument at a time. Every flag has a value: `--name value` or `--name=value`.
 */
#pragma once

#include <stdbool.h>

typedef struct {
    char **texts;
    int count;
} Arguments;

typedef enum { ARGUMENT_HELP, ARGUMENT_FLAG, ARGUMENT_OPERAND } ArgumentKind;

typedef struct {
    ArgumentKind kind;
    const char *text;
    int name_length;   /* up to any = */
    const char *value; /* a flag's; NULL if the line ends without it */
} Argument;

/* Takes the first off the list, which is not empty, together with its value. */
Argument arguments_take(Arguments *rest);

/* Whether it is the flag of that name, which has no dashes before it. */
bool argument_is(const Argument *argument, const char *name);
