/* What a reply may be: the JSON that constraint.h describes, compiled. */
#pragma once

#include "grammar/shape.h"

typedef struct {
    Shapes shapes;
    Words tools;         /* each name, with the shape of its arguments */
    const Shape *answer; /* NULL unless the answer may be JSON */
    /* With a regex, the answer's texts; and those of them that don't look like reasoning. */
    const StringRule *text, *first_text;
    const CallMarkup *markup;
    bool calls_required, free_calls, one_call, in_reasoning, may_think;
    int32_t thinking_budget; /* INT32_MAX for none */
} Grammar;

/* Its shapes must be freed even after a refusal. */
bool grammar_compile(Grammar *grammar, const char *json, size_t length, Error *error);

static inline bool grammar_has_format(const Grammar *grammar) {
    return grammar->answer || grammar->text;
}

static inline bool grammar_allows_text(const Grammar *grammar) {
    return !grammar_has_format(grammar) && !grammar->calls_required;
}
