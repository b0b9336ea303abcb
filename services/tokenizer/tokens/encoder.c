/* Added tokens cut a text into segments, the pre_tokenizer cuts a segment into words, and the model
 * makes tokens of a word. The sections go from the inside out. */
#include "encoder.h"

#include "base/utf8.h"
#include "bpe.h"
#include "unicode.h"

/* Words */

enum { LONGEST_MEMO_WORD = 30 };

/* Appends the word's ids, and may stop once `out` has more than `most`. */
static void encode_word(Encoder *encoder, Text word, size_t most, IdList *out) {
    size_t start = out->count;
    VocabKind kind = encoder->vocabulary.kind;
    bool worth_memo = word.length <= LONGEST_MEMO_WORD && kind != VOCAB_WORDPIECE;
    if (worth_memo && memo_recall(encoder->words, word, out))
        return;
    if (kind == VOCAB_BPE)
        bpe_encode(&encoder->vocabulary, word, most, out);
    else if (kind == VOCAB_WORDPIECE)
        wordpiece_encode(&encoder->pieces, word, out);
    else
        unigram_encode(&encoder->pieces, word, out);
    if (worth_memo && out->count > start && out->count <= most)
        memo_store(encoder->words, word, out->ids + start, out->count - start);
}

/* The normalizer and the pre_tokenizer */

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
        size_t start, end;
        if (!regex_find(&encoder->patterns[stage], piece, at, &start, &end, job->error))
            return false;
        if (!split(job, stage + 1, text_slice(piece, at, start)) ||
            !split(job, stage + 1, text_slice(piece, start, end)))
            return false;
        at = end;
    }
    return true;
}

/* Fails if a pattern gives up. */
static bool split_by_patterns(Encoder *encoder, Text text, size_t most, IdList *out, Error *error) {
    AUTO(buffer_free) Buffer normalized = {0}, shown = {0};
    if (encoder->nfc)
        text = unicode_normalize(text, FORM_NFC, &normalized);
    if (encoder->marks_spaces && text_has(text, SPACE_MARK)) { /* the two are one to the model */
        add_without_marks(&normalized, text);
        text = text_from(normalized.data, normalized.length, text.origin);
    }
    SplitJob job = {encoder, text, unicode_for_patterns(text, &shown), most, out, error};
    return split(&job, 0, job.shown);
}

/* `marked` is space to work in. */
static void split_at_marks(Encoder *encoder, Text text, Buffer *marked, size_t most, IdList *out) {
    if (!encoder->has_metaspace) {
        encode_word(encoder, text, most, out);
        return;
    }
    buffer_truncate(marked, 0);
    if (encoder->prepends_mark && text.bytes[0] != ' ' &&
        !text_starts_with(text, text_of(SPACE_MARK)))
        buffer_add_text(marked, SPACE_MARK);
    for (size_t start = 0, end; start < text.length; start = end + 1) {
        end = text_until(text, " ", start);
        buffer_add(marked, text.bytes + start, end - start);
        buffer_add_text(marked, end < text.length ? SPACE_MARK : "");
    }
    text = text_from(marked->data, marked->length, text.origin);
    for (size_t start = 0, end; start < text.length && out->count <= most; start = end) {
        end = encoder->cuts_at_mark ? text_until(text, SPACE_MARK, start + 1) : text.length;
        encode_word(encoder, text_slice(text, start, end), most, out);
    }
}

static bool split_at_spaces(Encoder *encoder, Text text, size_t most, IdList *out, Error *error) {
    (void)error;
    AUTO(buffer_free) Buffer marked = {0};
    size_t start = 0;
    for (size_t at = 0, next = 0; encoder->cuts_at_space && at < text.length; at = next) {
        if (text.bytes[next] >= 'a' && text.bytes[next] <= 'z') {
            next++;
            continue;
        }
        int32_t character = text_next(text, &next);
        bool is_alone = encoder->cuts_at_punctuation && is_bert_punctuation(character);
        if (!is_alone && !is_unicode_space(character))
            continue;
        if (at > start)
            split_at_marks(encoder, text_slice(text, start, at), &marked, most, out);
        if (is_alone)
            split_at_marks(encoder, text_slice(text, at, next), &marked, most, out);
        if (out->count > most)
            return true;
        start = next;
    }
    if (start < text.length)
        split_at_marks(encoder, text_slice(text, start, text.length), &marked, most, out);
    return true;
}

/* Added tokens */

typedef bool TextEncoder(Encoder *encoder, Text text, size_t most, IdList *out, Error *error);

/* Appends the finder's tokens, and what `encode` makes of the text between them. */
static bool encode_around_added(Encoder *encoder, const AddedFinder *finder, TextEncoder *encode,
                                Text text, size_t most, IdList *out, Error *error) {
    size_t at;
    for (const AddedToken *token; out->count <= most && (token = added_find(finder, text, &at));) {
        Text before = text_slice(text, 0, at);
        text = text_slice(text, at + token->content.length, text.length);
        if (token->takes_space & TRIM_START)
            before = text_trim(before, TRIM_END, is_unicode_space);
        if (token->takes_space & TRIM_END)
            text = text_trim(text, TRIM_START, is_unicode_space);
        if (!encode(encoder, before, most, out, error))
            return false;
        if (out->count <= most)
            ids_push(out, token->id);
    }
    return out->count > most || encode(encoder, text, most, out, error);
}

/* Segments */

/* A BPE's `normalized` tokens are already cut out, while the text still had its origins. */
static bool encode_words(Encoder *encoder, Text segment, size_t most, IdList *out, Error *error) {
    AUTO(buffer_free) Buffer lowered = {0}, normalized = {0};
    if (encoder->lowers)
        segment = lower_case(segment, &lowered);
    if (encoder->vocabulary.kind == VOCAB_BPE)
        return split_by_patterns(encoder, segment, most, out, error);
    return normalizer_apply(&encoder->normalizer, &segment, &normalized, error) &&
           encode_around_added(encoder, &encoder->finders[true], split_at_spaces, segment, most,
                               out, error);
}

enum { MEMO_SHORTEST = 16 };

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

/* A segment is the text between two added tokens. Its ids depend on nothing outside it. Only a
 * BPE is given conversations, in which segments recur. */
static bool encode_segment(Encoder *encoder, Text segment, size_t most, IdList *out, Error *error) {
    bool worth_memo = segment.length >= MEMO_SHORTEST && encoder->vocabulary.kind == VOCAB_BPE;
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

static bool encode_bpe_segments(Encoder *encoder, Text text, size_t most, IdList *out,
                                Error *error) {
    return encode_around_added(encoder, &encoder->finders[true], encode_segment, text, most, out,
                               error);
}

bool encoder_encode(Encoder *encoder, Text text, size_t most, IdList *out, Error *error) {
    TextEncoder *encode =
        encoder->vocabulary.kind == VOCAB_BPE ? encode_bpe_segments : encode_segment;
    return encode_around_added(encoder, &encoder->finders[false], encode, text, most, out, error);
}

bool encoder_encode_framed(Encoder *encoder, Text text, size_t most, IdList *out, Error *error) {
    const Frame *frame = &encoder->frames.single;
    ids_add(out, frame->before.ids, frame->before.count);
    bool ok = encoder_encode(encoder, text, most, out, error);
    ids_add(out, frame->after.ids, frame->after.count);
    return ok;
}
