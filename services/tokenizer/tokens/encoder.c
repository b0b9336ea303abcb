/* Added tokens cut a text into segments, the pre_tokenizer cuts a segment into words, and merges
 * make tokens of a word. The sections go from the inside out. */
#include "encoder.h"

#include "base/utf8.h"
#include "unicode.h"

/* Words */

enum { WORD_MEMO_BYTES = 1 << 20, LONGEST_MEMO_WORD = 30 };
enum { FIRST_WINDOW = 4096 }; /* of a long word, in units: 32 of the longest tokens known */

/* A token of the word, in a linked list; -1 ends it, and is the id of one that was merged away. */
typedef struct {
    int32_t id, previous, next;
} Symbol;

typedef struct {
    const Vocab *vocabulary;
    Symbol *symbols;
    uint64_t *heap; /* rank << 32 | position, least first; entries may be out of date */
    size_t heap_count;
} Merger;

static void heap_push(Merger *merger, uint64_t entry) {
    size_t at = merger->heap_count++;
    for (; at && merger->heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
        merger->heap[at] = merger->heap[(at - 1) / 2];
    merger->heap[at] = entry;
}

static uint64_t heap_pop(Merger *merger) {
    uint64_t *heap = merger->heap, least = heap[0], last = heap[--merger->heap_count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < merger->heap_count; at = child) {
        child += child + 1 < merger->heap_count && heap[child + 1] < heap[child];
        if (heap[child] >= last)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return least;
}

/* The rank of merging the symbol at `position` with the next, or -1. */
static int32_t rank_at(const Merger *merger, int32_t position) {
    const Symbol *left = &merger->symbols[position];
    return left->id < 0 || left->next < 0 ? -1
                                          : vocabulary_merge_rank(merger->vocabulary, left->id,
                                                                  merger->symbols[left->next].id);
}

static void offer_pair(Merger *merger, int32_t position) {
    int32_t rank = position < 0 ? -1 : rank_at(merger, position);
    if (rank >= 0)
        heap_push(merger, (uint64_t)rank << 32 | (uint64_t)position);
}

/* A token's position stays that of the first that it was merged from, and the list begins at 0. */
static void merge_all(Merger *merger, const int32_t *units, int32_t count) {
    const Merge *merges = merger->vocabulary->merges;
    Symbol *symbols = merger->symbols;
    for (int32_t i = 0; i < count; i++)
        symbols[i] = (Symbol){units[i], i - 1, i + 1 < count ? i + 1 : -1};
    for (int32_t i = 0; i < count; i++)
        offer_pair(merger, i);
    while (merger->heap_count) {
        uint64_t entry = heap_pop(merger);
        int32_t position = (int32_t)(entry & INT32_MAX), rank = rank_at(merger, position);
        if (rank < 0 || merges[rank].result != merges[entry >> 32].result)
            continue;
        Symbol *left = &symbols[position], *right = &symbols[left->next];
        left->id = merges[rank].result;
        left->next = right->next;
        right->id = -1;
        if (left->next >= 0)
            symbols[left->next].previous = position;
        offer_pair(merger, left->previous);
        offer_pair(merger, position);
    }
}

/* Merges `window` units at a time, so that a long word takes linear time and can be left early.
 * A row of tokens is a word's encoding exactly if each neighbouring pair is the encoding of its own
 * units, as pairs within a window are. So each window begins with the last token kept from the one
 * before, and must give that token again. False if it does not: the window was too small. */
static bool merge_windows(Merger *merger, const int32_t *units, size_t count, size_t window,
                          size_t most, IdList *out) {
    const Symbol *symbols = merger->symbols;
    for (size_t start = 0, merged = 0; out->count <= most;) {
        bool is_last = count - start <= window;
        /* In a run of one pattern, the last window's tokens serve again. */
        if (!start || is_last || memcmp(units + start, units + merged, window * sizeof *units) != 0)
            merge_all(merger, units + (merged = start), (int32_t)MIN(window, count - start));
        if (!start)
            ids_push(out, symbols[0].id);
        else if (symbols[0].id != out->ids[out->count - 1])
            return false;
        int32_t at = 0, settled = (int32_t)(is_last ? window : window - window / 8);
        while (symbols[at].next >= 0 && symbols[at].next < settled)
            ids_push(out, symbols[at = symbols[at].next].id);
        if (is_last || !at)
            return is_last;
        start += (size_t)at;
    }
    return true;
}

/* The tokens that merging begins from, which the caller frees. Like the `tokenizers` library, it
 * skips a byte that has no token. */
static int32_t *units_of(const Vocab *vocabulary, Text word, size_t *count) {
    int32_t *units = xmalloc(word.length * sizeof *units);
    *count = 0;
    for (size_t at = 0, end = 0; at < word.length; at = end) {
        text_next(word, &end);
        int32_t whole =
            vocabulary->byte_fallback ? vocabulary_find(vocabulary, text_slice(word, at, end)) : -1;
        if (whole >= 0)
            units[(*count)++] = whole;
        for (; whole < 0 && at < end; at++) {
            units[*count] = vocabulary->byte_tokens[(uint8_t)word.bytes[at]];
            *count += units[*count] >= 0;
        }
    }
    return units;
}

static void encode_afresh(const Vocab *vocabulary, Text word, size_t most, IdList *out) {
    int32_t whole = vocabulary->ignore_merges ? vocabulary_find(vocabulary, word) : -1;
    if (whole >= 0) {
        ids_push(out, whole);
        return;
    }
    size_t count, before = out->count;
    AUTO_FREE int32_t *units = units_of(vocabulary, word, &count);
    bool done = !count;
    for (size_t window = MIN(FIRST_WINDOW, count); !done; window = MIN(8 * window, count)) {
        /* Each merge takes one entry from the heap and adds at most two, which bounds its size. */
        Merger merger = {vocabulary, xmalloc(window * sizeof(Symbol)),
                         xmalloc(2 * window * sizeof(uint64_t)), 0};
        out->count = before;
        done = merge_windows(&merger, units, count, window, most, out);
        free(merger.symbols);
        free(merger.heap);
    }
}

/* Appends the word's ids, and may stop once `out` has more than `most`. */
static void encode_word(Encoder *encoder, Text word, size_t most, IdList *out) {
    size_t start = out->count;
    bool worth_memo = word.length <= LONGEST_MEMO_WORD;
    if (worth_memo && memo_recall(encoder->words, word, out))
        return;
    encode_afresh(&encoder->vocabulary, word, most, out);
    if (worth_memo && out->count > start && out->count <= most)
        memo_store(encoder->words, word, out->ids + start, out->count - start);
}

/* The normalizer and the pre_tokenizer */

static bool pcre_failure(Error *error, const char *what, int code) {
    PCRE2_UCHAR reason[160];
    pcre2_get_error_message(code, reason, sizeof reason);
    return error_set(error, "the pre_tokenizer's pattern %s: %s", what, (const char *)reason);
}

typedef struct {
    Encoder *encoder;
    Text text, shown; /* pieces are of the second, and words of the first */
    size_t most;
    IdList *out;
    Error *error;
} SplitJob;

static bool split(const SplitJob *job, int stage, Text piece) {
    Encoder *encoder = job->encoder;
    if (stage == encoder->pattern_count) {
        size_t start = (size_t)(piece.bytes - job->shown.bytes);
        if (piece.length)
            encode_word(encoder, text_slice(job->text, start, start + piece.length), job->most,
                        job->out);
        return true;
    }
    for (size_t at = 0; at < piece.length && job->out->count <= job->most;) {
        int code =
            pcre2_match(encoder->patterns[stage], (PCRE2_SPTR)piece.bytes, piece.length, at,
                        PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, encoder->match, encoder->limits);
        if (code == PCRE2_ERROR_NOMATCH)
            return split(job, stage + 1, text_slice(piece, at, piece.length));
        if (code < 0)
            return pcre_failure(job->error, "can't split this text", code);
        const PCRE2_SIZE *found = pcre2_get_ovector_pointer(encoder->match);
        size_t start = found[0], end = found[1];
        if (!split(job, stage + 1, text_slice(piece, at, start)) ||
            !split(job, stage + 1, text_slice(piece, start, end)))
            return false;
        at = end;
    }
    return true;
}

/* For a text that holds no added tokens. Fails if a pattern gives up. */
static bool encode_words(Encoder *encoder, Text text, size_t most, IdList *out, Error *error) {
    AUTO(buffer_free) Buffer normalized = {0}, shown = {0};
    if (encoder->nfc)
        text = nfc_normalize(text, &normalized);
    if (encoder->marks_spaces && text_has(text, SPACE_MARK)) { /* the two are one to the model */
        add_without_marks(&normalized, text);
        text = text_from(normalized.data, normalized.length, text.origin);
    }
    SplitJob job = {encoder, text, unicode_for_patterns(text, &shown), most, out, error};
    return split(&job, 0, job.shown);
}

/* Segments */

enum { MEMO_BYTES = 16 << 20, MEMO_SHORTEST = 16 };
enum { BYTES_PER_TOKEN = 8 }; /* more than ordinary text has */

/* Normalising comes before the first id, so a huge segment is first tried in part. */
static bool overflows_early(Encoder *encoder, Text segment, size_t most, IdList *out) {
    size_t start = out->count;
    for (size_t tokens = most + 1; tokens && tokens < segment.length / (2 * BYTES_PER_TOKEN);
         tokens *= 4) {
        size_t end = utf8_valid_length(segment.bytes, tokens * BYTES_PER_TOKEN);
        encode_words(encoder, text_slice(segment, 0, end), most, out, &(Error){0});
        if (out->count > most)
            return true;
        out->count = start;
    }
    return false;
}

/* A segment is the text between two added tokens. Its ids depend on nothing outside it. */
static bool encode_segment(Encoder *encoder, Text segment, size_t most, IdList *out, Error *error) {
    bool worth_memo = segment.length >= MEMO_SHORTEST;
    if (!segment.length || (worth_memo && memo_recall(encoder->segments, segment, out)))
        return true;
    if (overflows_early(encoder, segment, most, out))
        return true;
    size_t start = out->count;
    encoder->fresh_bytes += segment.length;
    if (!encode_words(encoder, segment, most, out, error))
        return false;
    if (worth_memo && out->count > start && out->count <= most)
        memo_store(encoder->segments, segment, out->ids + start, out->count - start);
    return true;
}

static bool encode_around_added(Encoder *encoder, size_t stage, Text text, size_t most, IdList *out,
                                Error *error) {
    if (out->count > most)
        return true;
    if (stage == COUNT_OF(encoder->finders))
        return encode_segment(encoder, text, most, out, error);
    size_t at;
    for (const AddedToken *token; (token = added_find(&encoder->finders[stage], text, &at));) {
        Text before = text_slice(text, 0, at);
        text = text_slice(text, at + token->content.length, text.length);
        if (token->takes_space & TRIM_START)
            before = text_trim(before, TRIM_END, is_unicode_space);
        if (token->takes_space & TRIM_END)
            text = text_trim(text, TRIM_START, is_unicode_space);
        if (!encode_around_added(encoder, stage + 1, before, most, out, error))
            return false;
        if (out->count > most)
            return true;
        ids_push(out, token->id);
    }
    return encode_around_added(encoder, stage + 1, text, most, out, error);
}

bool encoder_encode(Encoder *encoder, Text text, size_t most, IdList *out, Error *error) {
    return encode_around_added(encoder, 0, text, most, out, error);
}

bool encoder_encode_framed(Encoder *encoder, Text text, size_t most, IdList *out, Error *error) {
    ids_add(out, encoder->before.ids, encoder->before.count);
    bool ok = encoder_encode(encoder, text, most, out, error);
    ids_add(out, encoder->after.ids, encoder->after.count);
    return ok;
}

/* Loading */

/* What ByteLevel splits by when `use_regex` is on. */
static const char gpt2_pattern[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

typedef bool StepLoader(Encoder *encoder, json_object *step, const char *type, Error *error);

/* Calls `load` on a part of tokenizer.json, or on each step if it is a Sequence, which lists them
 * under `steps_key`. */
static bool for_each_step(json_object *part, const char *steps_key, StepLoader *load,
                          Encoder *encoder, Error *error) {
    const char *type = json_text(part, "type", "");
    if (strcmp(type, "Sequence") != 0)
        return !part || load(encoder, part, type, error);
    json_object *steps = json_member(part, steps_key);
    bool ok = json_check_types(part, json_type_array, KEYS(steps_key), error);
    for (size_t i = 0; ok && i < json_count(steps); i++)
        ok = for_each_step(json_item(steps, i), steps_key, load, encoder, error);
    return ok;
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

static bool add_pattern(Encoder *encoder, Text pattern, Error *error) {
    if (encoder->pattern_count == MAX_PATTERNS)
        return error_set(error, "more than %d pre_tokenizers are not supported", MAX_PATTERNS);
    Buffer translated = {0};
    translate_pattern(pattern, &translated);
    int code;
    PCRE2_SIZE offset;
    pcre2_code *compiled = pcre2_compile(
        (PCRE2_SPTR)buffer_text(&translated), translated.length,
        PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &code, &offset, NULL);
    buffer_free(&translated);
    if (!compiled)
        return pcre_failure(error, "is not supported", code);
    pcre2_jit_compile(compiled, PCRE2_JIT_COMPLETE); /* without a JIT, PCRE2 interprets */
    encoder->patterns[encoder->pattern_count++] = compiled;
    return true;
}

static bool is_about_spaces(json_object *step) {
    return json_is(json_member(json_member(step, "pattern"), "String"), " ");
}

static bool load_normalizer(Encoder *encoder, json_object *step, const char *type, Error *error) {
    if (encoder->vocabulary.byte_fallback) {
        encoder->marks_spaces = strcmp(type, "Replace") == 0 && is_about_spaces(step) &&
                                json_is(json_member(step, "content"), SPACE_MARK);
        return encoder->marks_spaces ||
               error_set(error,
                         "with model.byte_fallback, the normalizer '%.200s' is not supported, only "
                         "a Replace of spaces by U+2581",
                         type);
    }
    encoder->nfc = true;
    return strcmp(type, "NFC") == 0 ||
           error_set(error, "the normalizer '%.200s' is not supported", type);
}

static bool load_pre_tokenizer(Encoder *encoder, json_object *step, const char *type,
                               Error *error) {
    if (encoder->marks_spaces) /* Gemma's splits at spaces, of which none are left */
        return (strcmp(type, "Split") == 0 && is_about_spaces(step) &&
                !json_flag(step, "invert", false)) ||
               error_set(error,
                         "with model.byte_fallback, the pre_tokenizer '%.200s' is not supported",
                         type);
    if (encoder->byte_level)
        return error_set(error, "the pre_tokenizer '%.200s' is not supported after ByteLevel",
                         type);
    if (!json_check_types(step, json_type_boolean,
                          KEYS("individual_digits", "add_prefix_space", "use_regex"), error))
        return false;
    if (strcmp(type, "Digits") == 0) {
        bool each = json_flag(step, "individual_digits", false);
        return add_pattern(encoder, text_of(each ? "\\p{N}" : "\\p{N}+"), error);
    }
    if (strcmp(type, "Split") == 0) {
        json_object *pattern = json_typed(json_member(step, "pattern"), "Regex", json_type_string);
        if (!pattern || !json_is(json_member(step, "behavior"), "Isolated"))
            return error_set(error, "Split is supported only with a Regex and behavior Isolated");
        return add_pattern(encoder, text_of_json(pattern), error);
    }
    if (strcmp(type, "ByteLevel") != 0)
        return error_set(error, "the pre_tokenizer '%.200s' is not supported", type);
    if (json_flag(step, "add_prefix_space", false))
        return error_set(error, "ByteLevel's add_prefix_space is not supported");
    encoder->byte_level = true;
    return !json_flag(step, "use_regex", true) ||
           add_pattern(encoder, text_of(gpt2_pattern), error);
}

/* TemplateProcessing's `single` lists the special tokens before and after the text. */
static bool load_post_processor(Encoder *encoder, json_object *step, const char *type,
                                Error *error) {
    if (strcmp(type, "ByteLevel") == 0)
        return true; /* it only adjusts offsets */
    if (strcmp(type, "TemplateProcessing") != 0)
        return error_set(error, "the post_processor '%.200s' is not supported", type);
    if (!json_check_types(step, json_type_array, KEYS("single"), error))
        return false;
    json_object *pieces = json_member(step, "single");
    IdList *side = &encoder->before;
    for (size_t i = 0; i < json_count(pieces); i++) {
        const char *name = json_text(json_member(json_item(pieces, i), "SpecialToken"), "id", NULL);
        if (!name) {
            side = &encoder->after;
            continue;
        }
        json_object *ids =
            json_member(json_member(json_member(step, "special_tokens"), name), "ids");
        int32_t id = json_object_get_int(json_item(ids, 0));
        if (json_count(ids) != 1 || !json_object_is_type(json_item(ids, 0), json_type_int) ||
            id < 0 || id >= encoder->vocabulary.count)
            return error_set(error, "the post_processor's '%.200s' is not one known token", name);
        ids_push(side, id);
    }
    return true;
}

bool encoder_load(Encoder *encoder, Arena *arena, json_object *file, json_object *config,
                  Error *error) {
    *encoder = (Encoder){.match = pcre2_match_data_create(1, NULL),
                         .limits = pcre2_match_context_create(NULL),
                         .words = memo_new(WORD_MEMO_BYTES),
                         .segments = memo_new(MEMO_BYTES)};
    REQUIRE(encoder->match && encoder->limits);
    pcre2_set_match_limit(encoder->limits, UINT32_MAX); /* a word may be as long as the text */
    if (!vocabulary_load(&encoder->vocabulary, arena, file, config, error))
        return false;
    const AddedToken *added = encoder->vocabulary.added;
    for (size_t i = 0; i < encoder->vocabulary.added_count; i++)
        added_insert(&encoder->finders[added[i].normalized], arena, added[i]);
    return for_each_step(json_member(file, "normalizer"), "normalizers", load_normalizer, encoder,
                         error) &&
           (encoder->marks_spaces || !encoder->vocabulary.byte_fallback ||
            error_set(error, "model.byte_fallback is supported only with a normalizer that "
                             "replaces spaces by U+2581")) &&
           for_each_step(json_member(file, "pre_tokenizer"), "pretokenizers", load_pre_tokenizer,
                         encoder, error) &&
           (encoder->byte_level || encoder->marks_spaces ||
            error_set(error, "a tokenizer without the ByteLevel pre_tokenizer is not supported")) &&
           for_each_step(json_member(file, "post_processor"), "processors", load_post_processor,
                         encoder, error);
}

void encoder_free(Encoder *encoder) {
    for (int i = 0; i < encoder->pattern_count; i++)
        pcre2_code_free(encoder->patterns[i]);
    pcre2_match_data_free(encoder->match);
    pcre2_match_context_free(encoder->limits);
    memo_free(encoder->words);
    memo_free(encoder->segments);
    ids_free(&encoder->before);
    ids_free(&encoder->after);
}
