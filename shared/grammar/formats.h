/* JSON Schema's `format`, as patterns. docs/reference/constraints.md lists the formats. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Validators disagree at a format's edges, so it is held between two sets of strings. */
typedef struct {
    const char *name;
    const char *written;   /* what they all accept */
    const char *plausible; /* has all that any accepts; NULL if that is `written` */
    const char *local;     /* or NULL: for a schema whose pattern or length leaves no time zone */
    uint32_t longest;      /* that is written, in characters; 0 for no limit */
} StringFormat;

/* NULL for one that is only an annotation. `has_pattern`: of the schema that names it. */
const StringFormat *format_named(const char *name, bool has_pattern);
