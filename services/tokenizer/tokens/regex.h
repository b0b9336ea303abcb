/* The patterns of tokenizer.json, run by PCRE2. */
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "../text/text.h"

/* A zeroed one may be freed. */
typedef struct {
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *limits;
} Regex;

bool regex_compile(Regex *regex, Text pattern, Error *error);

/* From a step's "pattern", which holds a "Regex" or a literal "String". */
bool regex_load(Regex *regex, json_object *pattern, Error *error);
void regex_free(Regex *regex);

bool regex_may_match_nothing(const Regex *regex);

/* The first match from `at` on that is not empty. Without one, both ends are the text's length.
 * Fails if PCRE2 gives up. */
bool regex_find(const Regex *regex, Text text, size_t at, size_t *start, size_t *end, Error *error);
