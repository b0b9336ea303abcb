/* What a program is told: its command line and its variables. A flag
 * has a value, `--name value` or `--name=value`, unless it is a switch.
 *
 * Texts come without the blanks around them, such as the CR of a script or a .env from Windows, and
 * last as long as the process. For the main thread. */
#pragma once

#include "base/buffer.h"

const char *argument_trim(const char *text);
const char *argument_part(const char *text, size_t length); /* trimmed too */
const char *argument_keep(char *text);                      /* takes over one from the heap */
bool argument_asks_for_help(const char *text);

/* NULL if it is unset or blank, since Compose may pass an unset variable as an empty one. */
const char *variable_read(const char *name);

/* Where Coppice keeps what outlasts a server, by XDG_STATE_HOME. NULL for a user with no home. The
 * caller frees it. */
char *state_folder(void);

/* Finds what a misspelled name was meant to be. Set the first two members, and offer each name. */
typedef struct {
    const char *typed;
    size_t length;
    const char *best; /* NULL while none is near */
    int edits;        /* from `typed` to that, but for letter case, and - against _ */
} Suggestion;

void suggestion_offer(Suggestion *suggestion, const char *name);

/* Whole command lines */

enum { MAX_FLAG_REPEATS = 16 };

/* The values of a flag that may be given more than once. */
typedef struct {
    const char *texts[MAX_FLAG_REPEATS];
    int count;
} Repeats;

/* Exactly one of the targets is set, and holds the default. */
typedef struct {
    const char *name, *value, *help;
    const char **text;
    int *count;     /* 1 or more */
    double *number; /* 0 or more */
    Repeats *repeats;
    bool *is_on; /* a switch, whose `value` is empty */
} Flag;

typedef struct Syntax {
    const char *usage; /* the head of --help */
    const Flag *flags; /* ends with an empty entry */

    /* Each of these may be NULL. */
    const char **operand;    /* takes the one argument that is no flag */
    Buffer *operands;        /* or takes any number of them, each after a space */
    struct Options *options; /* takes the other flags, as options of the server */
    const char *epilogue;    /* the foot of --help */
    bool operand_is_model;   /* the operand stands for a --model */
    bool takes_models;       /* otherwise it has the last --model, or the first of COPPICE_MODEL */
} Syntax;

/* Fills the targets of the syntax, and of `more` flags. At --help it sets *help, and stops. */
bool arguments_scan(const Syntax *syntax, const Flag *more, int count, char **arguments, bool *help,
                    Error *error);
