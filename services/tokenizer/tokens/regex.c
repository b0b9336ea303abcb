#include "regex.h"

#include "base/buffer.h"

static bool pcre_failure(Error *error, const char *what, int code) {
    PCRE2_UCHAR reason[160];
    pcre2_get_error_message(code, reason, sizeof reason);
    return error_set(error, "the tokenizer's pattern %s: %s", what, (const char *)reason);
}

/* PCRE2's \s takes U+180E, and that of the `tokenizers` library does not, so it is spelled out. */
static void translate_pattern(Text pattern, Buffer *out) {
    static const char space[] = "\\t-\\r\\x{85}\\p{Z}";
    bool in_class = false;
    for (size_t i = 0; i < pattern.length; i++) {
        char byte = pattern.bytes[i];
        if (byte != '\\' || i + 1 == pattern.length) {
            in_class = byte == '[' || (in_class && byte != ']');
            buffer_add_byte(out, byte);
            continue;
        }
        char letter = pattern.bytes[++i];
        if (letter == 's')
            buffer_printf(out, in_class ? "%s" : "[%s]", space);
        else if (letter == 'S' && !in_class)
            buffer_printf(out, "[^%s]", space);
        else
            buffer_add(out, &pattern.bytes[i - 1], 2);
    }
}

static bool compile(Regex *regex, Text pattern, uint32_t options, Error *error) {
    AUTO(buffer_free) Buffer translated = {0};
    if (options & PCRE2_LITERAL) {
        buffer_add(&translated, pattern.bytes, pattern.length);
    } else {
        translate_pattern(pattern, &translated);
        options |= PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C;
    }
    int code;
    PCRE2_SIZE offset;
    *regex = (Regex){pcre2_compile((PCRE2_SPTR)buffer_text(&translated), translated.length,
                                   PCRE2_UTF | options, &code, &offset, NULL),
                     pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL)};
    REQUIRE(regex->match && regex->limits);
    if (!regex->code)
        return pcre_failure(error, "is not supported", code);
    pcre2_set_match_limit(regex->limits, UINT32_MAX);   /* a word may be as long as the text */
    pcre2_jit_compile(regex->code, PCRE2_JIT_COMPLETE); /* without a JIT, PCRE2 interprets */
    return true;
}

bool regex_compile(Regex *regex, Text pattern, Error *error) {
    return compile(regex, pattern, PCRE2_MULTILINE, error);
}

/* Since version 2.0 of the file, a Regex names its syntax. In Oniguruma's, ^ and $ match at every
 * line. */
bool regex_load(Regex *regex, json_object *pattern, Error *error) {
    json_object *literal = json_typed(pattern, "String", json_type_string);
    json_object *given = json_member(pattern, "Regex");
    json_object *source = json_member(given, "pattern") ? json_member(given, "pattern") : given;
    const char *syntax = json_text(given, "syntax", "oniguruma");
    if (literal)
        return compile(regex, text_of_json(literal), PCRE2_LITERAL, error);
    if (!json_object_is_type(source, json_type_string))
        return error_set(error, "a pattern must have a Regex or a String");
    if (strcmp(syntax, "oniguruma") == 0)
        return regex_compile(regex, text_of_json(source), error);
    return strcmp(syntax, "fancy_regex") == 0
               ? compile(regex, text_of_json(source), PCRE2_DOLLAR_ENDONLY, error)
               : error_set(error, "the pattern syntax '%.200s' is not supported", syntax);
}

void regex_free(Regex *regex) {
    pcre2_code_free(regex->code);
    pcre2_match_data_free(regex->match);
    pcre2_match_context_free(regex->limits);
}

bool regex_may_match_nothing(const Regex *regex) {
    uint32_t may;
    pcre2_pattern_info(regex->code, PCRE2_INFO_MATCHEMPTY, &may);
    return may;
}

bool regex_find(const Regex *regex, Text text, size_t at, size_t *start, size_t *end,
                Error *error) {
    int code = pcre2_match(regex->code, (PCRE2_SPTR)text.bytes, text.length, at,
                           PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, regex->match, regex->limits);
    const PCRE2_SIZE *found = pcre2_get_ovector_pointer(regex->match);
    *start = code < 0 ? text.length : found[0];
    *end = code < 0 ? text.length : found[1];
    return code >= 0 || code == PCRE2_ERROR_NOMATCH ||
           pcre_failure(error, "can't split this text", code);
}
