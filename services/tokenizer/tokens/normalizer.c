#include "normalizer.h"

#include <openssl/evp.h>
#include <utf8proc.h>

#include "base/utf8.h"
#include "unicode.h"

enum { MAX_STEPS = 32, LONGEST_REPLACEMENT = 64 };

typedef enum {
    STEP_CLEAN,
    STEP_SPACE_IDEOGRAPHS,
    STEP_DROP_ACCENTS,
    STEP_LOWERCASE,
    STEP_FORM,
    STEP_STRIP,
    STEP_REPLACE,
    STEP_PRECOMPILED,
} StepKind;

/* SentencePiece's rules: a double-array trie, whose values are offsets of strings. */
typedef struct {
    const uint32_t *units;
    size_t unit_count;
    Text strings;    /* each is ended by a NUL */
    bool keeps[128]; /* the ASCII characters that have no rule of their own */
} CharsMap;

struct NormalizerStep {
    StepKind kind;
    NormalForm form;
    TrimSides sides;
    Regex regex;
    Text content;
    CharsMap map;
};

/* A text with some of its parts replaced, in order. Nothing is copied until one is. */
typedef struct {
    Text text;
    Buffer *out;
    size_t done;
} Rewrite;

static void replace_part(Rewrite *rewrite, size_t start, size_t end, const char *bytes,
                         size_t length) {
    if (rewrite->out->length <= MAX_TEXT_BYTES) { /* else the result is refused */
        buffer_add(rewrite->out, rewrite->text.bytes + rewrite->done, start - rewrite->done);
        buffer_add(rewrite->out, bytes, length);
    }
    rewrite->done = end;
}

static Text rewritten(Rewrite *rewrite) {
    if (!rewrite->done)
        return rewrite->text;
    replace_part(rewrite, rewrite->text.length, rewrite->text.length, "", 0);
    return text_from(buffer_text(rewrite->out), rewrite->out->length, rewrite->text.origin);
}

/* Steps that take a character at a time */

/* The CJK blocks that BERT sets apart. Its own list starts extension E too late. */
static bool is_ideograph(int32_t c) {
    return (c >= 0x3400 && c <= 0x4DBF) || (c >= 0x4E00 && c <= 0x9FFF) ||
           (c >= 0xF900 && c <= 0xFAFF) || (c >= 0x20000 && c <= 0x2A6DF) ||
           (c >= 0x2A700 && c <= 0x2B81F) || (c >= 0x2B920 && c <= 0x2CEAF) ||
           (c >= 0x2F800 && c <= 0x2FA1F);
}

/* What takes the character's place, or NULL to keep it. `spare` starts as zeros. */
static const char *replacement_of(StepKind kind, int32_t character, char spare[static 8]) {
    if (kind == STEP_CLEAN) {
        bool is_break = character == '\t' || character == '\n' || character == '\r';
        if (!is_break && (is_bert_control(character) || character == 0xFFFD))
            return "";
        return is_unicode_space(character) ? " " : NULL;
    }
    if (kind == STEP_DROP_ACCENTS)
        return is_bert_accent(character) ? "" : NULL;
    if (kind == STEP_SPACE_IDEOGRAPHS) {
        if (!is_ideograph(character))
            return NULL;
        spare[0] = spare[1 + utf8proc_encode_char(character, (uint8_t *)spare + 1)] = ' ';
        return spare;
    }
    int32_t small = unicode_lower(character);
    if (small == character)
        return NULL;
    utf8proc_encode_char(small, (uint8_t *)spare);
    return character == 0x130 ? "i\u0307" : spare;
}

static Text replace_characters(StepKind kind, Text text, Buffer *out) {
    Rewrite rewrite = {text, out, 0};
    for (size_t at = 0; at < text.length;) {
        uint8_t byte = (uint8_t)text.bytes[at];
        if (byte >= ' ' && byte < 0x7F && (kind != STEP_LOWERCASE || byte < 'A' || byte > 'Z')) {
            at++;
            continue;
        }
        size_t start = at;
        char spare[8] = {0};
        const char *replacement = replacement_of(kind, text_next(text, &at), spare);
        if (replacement)
            replace_part(&rewrite, start, at, replacement, strlen(replacement));
    }
    return rewritten(&rewrite);
}

Text lower_case(Text text, Buffer *storage) {
    return replace_characters(STEP_LOWERCASE, text, storage);
}

/* Precompiled */

static size_t unit_offset(uint32_t unit) {
    return (size_t)(unit >> 10) << (unit & 0x200 ? 8 : 0);
}

/* The string of the shortest rule that the key starts with, or NULL. */
static const char *find_rule(const CharsMap *map, Text key) {
    size_t node = unit_offset(map->units[0]);
    for (size_t i = 0; i < key.length && key.bytes[i]; i++) {
        uint8_t byte = (uint8_t)key.bytes[i];
        node ^= byte;
        if (node >= map->unit_count || (map->units[node] & 0x800000FF) != byte)
            return NULL;
        bool has_value = map->units[node] & 0x100;
        node ^= unit_offset(map->units[node]);
        if (has_value) {
            size_t value = node < map->unit_count ? map->units[node] & INT32_MAX : SIZE_MAX;
            bool is_sound =
                value < map->strings.length && (map->strings.bytes[value] & 0xC0) != 0x80;
            return is_sound ? map->strings.bytes + value : NULL;
        }
    }
    return NULL;
}

static bool apply_rule(const CharsMap *map, Rewrite *rewrite, size_t start, size_t end) {
    const char *rule = find_rule(map, text_slice(rewrite->text, start, end));
    if (rule)
        replace_part(rewrite, start, end, rule, strlen(rule));
    return rule;
}

/* As in the `tokenizers` library and unlike in SentencePiece, a rule for the start of a short
 * grapheme replaces all of it, and a longer one is taken a character at a time. */
static Text apply_chars_map(const CharsMap *map, Text text, Buffer *out) {
    Rewrite rewrite = {text, out, 0};
    for (size_t start = 0, end; start < text.length; start = end) {
        const uint8_t *here = (const uint8_t *)text.bytes + start;
        end = start + 1;
        if (end < text.length && (here[0] | here[1]) < 0x80 && map->keeps[here[0]])
            continue;
        end = grapheme_end(text, start);
        if ((end - start < 6 && apply_rule(map, &rewrite, start, end)) || end - start == 1)
            continue;
        for (size_t at = start, next = start; at < end; at = next) {
            text_next(text, &next);
            apply_rule(map, &rewrite, at, next);
        }
    }
    return rewritten(&rewrite);
}

/* In base64: the trie's size in bytes, the trie, and the strings. */
static bool load_chars_map(CharsMap *map, Arena *arena, Text base64, Error *error) {
    uint32_t *words = arena_zeroed(arena, base64.length / 4 + 2, sizeof *words);
    int bytes =
        EVP_DecodeBlock((uint8_t *)words, (const uint8_t *)base64.bytes, (int)base64.length);
    size_t trie_end = sizeof *words + words[0];
    if (bytes < 0 || !words[0] || words[0] % sizeof *words || trie_end > (size_t)bytes)
        return error_set(error, "the normalizer's precompiled_charsmap is damaged");
    Text strings = text_from((char *)words + trie_end, (size_t)bytes - trie_end, ORIGIN_TRUSTED);
    *map = (CharsMap){words + 1, words[0] / sizeof *words, strings, {0}};
    for (char byte = ' '; byte < 0x7F; byte++)
        map->keeps[(int)byte] = !find_rule(map, text_from(&byte, 1, ORIGIN_TRUSTED));
    return utf8_valid_length(strings.bytes, strings.length) == strings.length ||
           error_set(error, "the normalizer's precompiled_charsmap is not UTF-8");
}

/* The steps together */

static bool replace_matches(const NormalizerStep *step, Text *text, Buffer *out, Error *error) {
    Rewrite rewrite = {*text, out, 0};
    for (size_t start, end = 0; end < text->length;) {
        if (!regex_find(&step->regex, *text, end, &start, &end, error))
            return false;
        if (start < end)
            replace_part(&rewrite, start, end, step->content.bytes, step->content.length);
    }
    *text = rewritten(&rewrite);
    return true;
}

static bool apply_step(const NormalizerStep *step, Text *text, Buffer *out, Error *error) {
    if (step->kind == STEP_REPLACE)
        return replace_matches(step, text, out, error);
    *text = step->kind == STEP_FORM          ? unicode_normalize(*text, step->form, out)
            : step->kind == STEP_STRIP       ? text_trim(*text, step->sides, is_unicode_space)
            : step->kind == STEP_PRECOMPILED ? apply_chars_map(&step->map, *text, out)
                                             : replace_characters(step->kind, *text, out);
    return true;
}

bool normalizer_apply(const Normalizer *normalizer, Text *text, Buffer *storage, Error *error) {
    for (size_t i = 0; i < normalizer->count; i++) {
        Buffer out = {0};
        bool ok = apply_step(&normalizer->steps[i], text, &out, error);
        if (out.data) {
            buffer_free(storage);
            *storage = out;
        }
        if (!ok)
            return false;
        if (out.length > MAX_TEXT_BYTES)
            return error_set(error, "a normalised text is longer than %d bytes", MAX_TEXT_BYTES);
    }
    return true;
}

static NormalizerStep *new_step(Normalizer *normalizer, StepKind kind) {
    normalizer->steps[normalizer->count].kind = kind;
    return &normalizer->steps[normalizer->count++];
}

enum { MOST_BERT_STEPS = 5 };

static void add_bert(Normalizer *normalizer, json_object *step) {
    bool lowers = json_flag(step, "lowercase", true);
    if (json_flag(step, "clean_text", true))
        new_step(normalizer, STEP_CLEAN);
    if (json_flag(step, "handle_chinese_chars", true))
        new_step(normalizer, STEP_SPACE_IDEOGRAPHS);
    if (json_flag(step, "strip_accents", lowers)) {
        new_step(normalizer, STEP_FORM)->form = FORM_NFD;
        new_step(normalizer, STEP_DROP_ACCENTS);
    }
    if (lowers)
        new_step(normalizer, STEP_LOWERCASE);
}

static bool add_replace(Normalizer *normalizer, Arena *arena, json_object *step, Error *error) {
    Text content = text_of_json(json_member(step, "content"));
    NormalizerStep *replace = new_step(normalizer, STEP_REPLACE);
    replace->content = text_from(text_terminated(arena, content), content.length, ORIGIN_TRUSTED);
    if (!json_typed(step, "content", json_type_string) || content.length > LONGEST_REPLACEMENT)
        return error_set(error, "Replace needs a content of at most %d bytes", LONGEST_REPLACEMENT);
    return regex_load(&replace->regex, json_member(step, "pattern"), error) &&
           (!regex_may_match_nothing(&replace->regex) ||
            error_set(error, "Replace is not supported with a pattern that can match nothing"));
}

bool normalizer_add(Normalizer *normalizer, Arena *arena, json_object *step, Error *error) {
    static const char *const forms[] = {
        [FORM_NFD] = "NFD", [FORM_NFC] = "NFC", [FORM_NFKD] = "NFKD", [FORM_NFKC] = "NFKC"};
    const char *type = json_text(step, "type", "");
    if (!normalizer->steps)
        normalizer->steps = xcalloc(MAX_STEPS + MOST_BERT_STEPS, sizeof *normalizer->steps);
    if (normalizer->count >= MAX_STEPS)
        return error_set(error, "more than %d normalizers are not supported", MAX_STEPS);
    if (!json_check_types(step, json_type_boolean,
                          KEYS("clean_text", "handle_chinese_chars", "strip_accents", "lowercase",
                               "strip_left", "strip_right"),
                          error))
        return false;
    for (NormalForm form = 0; form < COUNT_OF(forms); form++)
        if (strcmp(type, forms[form]) == 0) {
            new_step(normalizer, STEP_FORM)->form = form;
            return true;
        }
    if (strcmp(type, "Replace") == 0)
        return add_replace(normalizer, arena, step, error);
    if (strcmp(type, "Precompiled") == 0)
        return load_chars_map(&new_step(normalizer, STEP_PRECOMPILED)->map, arena,
                              text_of_json(json_member(step, "precompiled_charsmap")), error);
    if (strcmp(type, "BertNormalizer") == 0)
        add_bert(normalizer, step);
    else if (strcmp(type, "Lowercase") == 0)
        new_step(normalizer, STEP_LOWERCASE);
    else if (strcmp(type, "Strip") == 0)
        new_step(normalizer, STEP_STRIP)->sides =
            (json_flag(step, "strip_left", true) ? TRIM_START : 0) |
            (json_flag(step, "strip_right", true) ? TRIM_END : 0);
    else
        return error_set(error, "the normalizer '%.200s' is not supported", type);
    return true;
}

void normalizer_free(Normalizer *normalizer) {
    for (size_t i = 0; i < normalizer->count; i++)
        regex_free(&normalizer->steps[i].regex);
    free(normalizer->steps);
}
