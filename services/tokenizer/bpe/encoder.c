#include "encoder.h"

enum { MEMO_BYTES = 16 << 20, MEMO_SHORTEST = 16 };

/* TemplateProcessing's `single` lists the special tokens before and after the text. */
static bool load_post_processor(void *context, Value step, Text type, Error *error) {
    Encoder *encoder = context;
    if (text_is(type, "ByteLevel"))
        return true; /* it only adjusts offsets */
    if (!text_is(type, "TemplateProcessing"))
        return error_set(error, "the post_processor '%.*s' is not supported", TEXT_SHOWN(type));
    Value pieces = dict_get(step, "single");
    IdList *side = &encoder->before;
    for (size_t i = 0; i < list_count(pieces); i++) {
        Value name = dict_get(dict_get(pieces.items[i], "SpecialToken"), "id");
        if (name.kind != VALUE_STRING) {
            side = &encoder->after;
            continue;
        }
        const Value *token = dict_find(dict_get(step, "special_tokens"), name.text);
        Value ids = token ? dict_get(*token, "ids") : UNDEFINED;
        Value id = list_count(ids) == 1 ? ids.items[0] : UNDEFINED;
        if (id.kind != VALUE_INTEGER || id.integer < 0 || id.integer >= encoder->vocabulary.count)
            return error_set(error, "the post_processor's '%.*s' is not one known token",
                             TEXT_SHOWN(name.text));
        ids_push(side, (int32_t)id.integer);
    }
    return true;
}

Encoder *encoder_load(Value file, Value config, Error *error) {
    Encoder *encoder = xcalloc(1, sizeof *encoder);
    if (!vocabulary_load(&encoder->vocabulary, file, config, error) ||
        !(encoder->splitter = splitter_load(file, error)) ||
        !for_each_step(dict_get(file, "post_processor"), "processors", load_post_processor, encoder,
                       error)) {
        encoder_free(encoder);
        return NULL;
    }
    for (size_t i = 0; i < encoder->vocabulary.added_count; i++) {
        const AddedToken *token = &encoder->vocabulary.added[i];
        encoder->opens_added[token->normalized][(uint8_t)token->content.bytes[0]] = true;
        encoder->has_normalized |= token->normalized;
    }
    encoder->words = words_new(&encoder->vocabulary);
    encoder->memo = memo_new(MEMO_BYTES);
    return encoder;
}

void encoder_free(Encoder *encoder) {
    if (!encoder)
        return;
    vocabulary_free(&encoder->vocabulary);
    splitter_free(encoder->splitter);
    words_free(encoder->words);
    memo_free(encoder->memo);
    ids_free(&encoder->before);
    ids_free(&encoder->after);
    free(encoder);
}

/* A segment is the text between two added tokens. Its ids depend on nothing outside it. */
static bool encode_segment(Encoder *encoder, Text segment, IdList *out, Error *error) {
    bool worth_memo = segment.length >= MEMO_SHORTEST;
    if (!segment.length || (worth_memo && memo_recall(encoder->memo, segment, out)))
        return true;
    size_t start = out->count;
    encoder->fresh_bytes += segment.length;
    if (!splitter_encode(encoder->splitter, segment, encoder->words, out, error))
        return false;
    if (worth_memo && out->count > start)
        memo_store(encoder->memo, segment, out->ids + start, out->count - start);
    return true;
}

/* The longest added token that `text` begins with. */
static const AddedToken *added_at_start(const Vocabulary *vocabulary, Text text, bool normalized) {
    bool trusted = text_is_trusted(text_slice(text, 0, 1));
    for (size_t i = 0; i < vocabulary->added_count; i++) {
        const AddedToken *token = &vocabulary->added[i];
        if (token->normalized == normalized && (trusted || !token->control) &&
            text_starts_with(text, token->content) &&
            (!token->control || text_is_trusted(text_slice(text, 0, token->content.length))))
            return token;
    }
    return NULL;
}

static bool encode_around_added(Encoder *encoder, Text text, bool normalized, IdList *out,
                                Error *error);

static bool encode_gap(Encoder *encoder, Text gap, bool normalized, IdList *out, Error *error) {
    return !normalized && encoder->has_normalized
               ? encode_around_added(encoder, gap, true, out, error)
               : encode_segment(encoder, gap, out, error);
}

static bool encode_around_added(Encoder *encoder, Text text, bool normalized, IdList *out,
                                Error *error) {
    const bool *opens = encoder->opens_added[normalized];
    size_t done = 0;
    for (size_t at = 0; at < text.length; at++) {
        if (!opens[(uint8_t)text.bytes[at]])
            continue;
        Text rest = text_slice(text, at, text.length);
        const AddedToken *token = added_at_start(&encoder->vocabulary, rest, normalized);
        if (!token)
            continue;
        Text gap = text_slice(text, done, at);
        rest = text_slice(rest, token->content.length, rest.length);
        if (token->takes_space & TRIM_START)
            gap = text_trim(gap, TRIM_END, is_unicode_space);
        if (token->takes_space & TRIM_END)
            rest = text_trim(rest, TRIM_START, is_unicode_space);
        if (!encode_gap(encoder, gap, normalized, out, error))
            return false;
        ids_push(out, token->id);
        done = text.length - rest.length;
        at = done - 1;
    }
    return encode_gap(encoder, text_slice(text, done, text.length), normalized, out, error);
}

bool encoder_encode(Encoder *encoder, Text text, IdList *out, Error *error) {
    return encode_around_added(encoder, text, false, out, error);
}

bool encoder_encode_framed(Encoder *encoder, Text text, IdList *out, Error *error) {
    ids_add(out, encoder->before.ids, encoder->before.count);
    bool ok = encoder_encode(encoder, text, out, error);
    ids_add(out, encoder->after.ids, encoder->after.count);
    return ok;
}
