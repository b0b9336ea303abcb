/* The table in options.c, for option_sources.c. Others use options.h. */
#pragma once

#include <stddef.h>

#include "base/options.h"

enum { MAX_OPTIONS = 64 };

typedef enum {
    KIND_TEXT,
    KIND_NAME, /* a text that may also be auto or off, in any case */
    KIND_FOLDER,
    KIND_KEY,
    KIND_COUNT,
    KIND_TOKENS, /* a count that may end in k, for 1024 */
    KIND_CHOICE,
    KIND_SIZE,
    KIND_TREE,
} OptionKind;

/* Whether a value may be given as NAME=VALUE, for one model. */
typedef enum {
    SCOPE_SERVER,
    SCOPE_MODEL,
    SCOPE_CHECKPOINT, /* and what suits a chat model would not suit an encoder */
} Scope;

typedef struct {
    const char *name;
    const char *value; /* for --help; a choice takes its words from here, in enum order */
    const char *fallback;
    OptionKind kind;
    size_t offset;
    int least, most;
    const char *help;
    Scope scope;
} Option;

extern const Option option_table[];
extern const size_t option_count;

#define EACH_OPTION(option)                                                                        \
    for (const Option *option = option_table; option < option_table + option_count; option++)

void option_set_default(Options *options, const Option *option);

/* Any text that was given for an option. */
bool option_take_text(Options *options, const Option *option, const char *text, Error *error);
