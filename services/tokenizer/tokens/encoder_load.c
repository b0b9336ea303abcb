/* The parts of tokenizer.json, read into an Encoder. */
#include "encoder.h"

enum { WORD_MEMO_BYTES = 1 << 20, MEMO_BYTES = 16 << 20 };

/* What ByteLevel splits by when `use_regex` is on. */
static const char gpt2_pattern[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

typedef struct {
    Encoder *encoder;
    Arena *arena;
    Error *error;
} Loader;

typedef bool StepLoader(const Loader *loader, json_object *step, const char *type);

/* Calls `load` on a part of tokenizer.json, or on each step if it is a Sequence, which lists them
 * under `steps_key`. */
static bool for_each_step(const Loader *loader, json_object *part, const char *steps_key,
                          StepLoader *load) {
    const char *type = json_text(part, "type", "");
    if (strcmp(type, "Sequence") != 0)
        return !part || load(loader, part, type);
    json_object *steps = json_member(part, steps_key);
    bool ok = json_check_types(part, json_type_array, KEYS(steps_key), loader->error);
    for (size_t i = 0; ok && i < json_count(steps); i++)
        ok = for_each_step(loader, json_item(steps, i), steps_key, load);
    return ok;
}

/* BPE */

static bool is_about_spaces(json_object *step) {
    return json_is(json_member(json_member(step, "pattern"), "String"), " ");
}

static bool load_bpe_normalizer(const Loader *loader, json_object *step, const char *type) {
    Encoder *encoder = loader->encoder;
    Error *error = loader->error;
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
           error_set(error, "the normalizer '%.200s' is not supported with a BPE", type);
}

static bool load_bpe_pre_tokenizer(const Loader *loader, json_object *step, const char *type) {
    Encoder *encoder = loader->encoder;
    Error *error = loader->error;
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
    if (encoder->pattern_count == MAX_PATTERNS)
        return error_set(error, "more than %d pre_tokenizers are not supported", MAX_PATTERNS);
    Regex *next = &encoder->patterns[encoder->pattern_count++];
    if (strcmp(type, "Digits") == 0) {
        bool each = json_flag(step, "individual_digits", false);
        return regex_compile(next, text_of(each ? "\\p{N}" : "\\p{N}+"), error);
    }
    if (strcmp(type, "Split") == 0)
        return !json_member(step, "behavior") || json_is(json_member(step, "behavior"), "Isolated")
                   ? regex_load(next, json_member(step, "pattern"), error)
                   : error_set(error, "Split is supported only with behavior Isolated");
    if (strcmp(type, "ByteLevel") != 0)
        return error_set(error, "the pre_tokenizer '%.200s' is not supported with a BPE", type);
    if (json_flag(step, "add_prefix_space", false))
        return error_set(error, "ByteLevel's add_prefix_space is not supported");
    encoder->byte_level = true;
    if (json_flag(step, "use_regex", true))
        return regex_compile(next, text_of(gpt2_pattern), error);
    encoder->pattern_count--;
    return true;
}

/* Since version 2.0 of the file, ByteLevel is a flag of the model, and its pattern a Split. */
static bool load_bpe(const Loader *loader, json_object *file) {
    Encoder *encoder = loader->encoder;
    json_object *piece_normalizer = json_member(file, "piece_normalizer");
    if (piece_normalizer)
        return error_set(loader->error, "the piece_normalizer '%.200s' is not supported with a BPE",
                         json_text(piece_normalizer, "type", ""));
    if (!for_each_step(loader, json_member(file, "normalizer"), "normalizers", load_bpe_normalizer))
        return false;
    if (encoder->vocabulary.byte_fallback && !encoder->marks_spaces)
        return error_set(loader->error, "model.byte_fallback is supported only with a normalizer "
                                        "that replaces spaces by U+2581");
    return for_each_step(loader, json_member(file, "pre_tokenizer"), "pretokenizers",
                         load_bpe_pre_tokenizer) &&
           (encoder->byte_level || encoder->marks_spaces ||
            json_flag(json_member(file, "model"), "byte_level", false) ||
            error_set(loader->error, "a BPE without the ByteLevel pre_tokenizer is not supported"));
}

/* WordPiece and Unigram */

static bool load_normalizer(const Loader *loader, json_object *step, const char *type) {
    (void)type;
    return normalizer_add(&loader->encoder->normalizer, loader->arena, step, loader->error);
}

/* Its fields are named in three ways, by the age of the file. */
static bool load_metaspace(const Loader *loader, json_object *step) {
    Encoder *encoder = loader->encoder;
    if (!json_check_types(step, json_type_boolean, KEYS("add_prefix_space", "split"),
                          loader->error))
        return false;
    const char *old = json_flag(step, "add_prefix_space", true) ? "always" : "never";
    const char *scheme = json_text(step, "prepend", json_text(step, "prepend_scheme", old));
    encoder->has_metaspace = true;
    encoder->prepends_mark = strcmp(scheme, "always") == 0;
    encoder->cuts_at_mark = json_flag(step, "split", true);
    if (!json_is(json_member(step, "replacement"), SPACE_MARK))
        return error_set(loader->error, "Metaspace's replacement must be U+2581");
    return encoder->prepends_mark || strcmp(scheme, "never") == 0 ||
           error_set(loader->error, "Metaspace's prepend_scheme '%.200s' is not supported", scheme);
}

static bool load_pre_tokenizer(const Loader *loader, json_object *step, const char *type) {
    Encoder *encoder = loader->encoder;
    bool is_bert = strcmp(type, "BertPreTokenizer") == 0;
    if (encoder->has_metaspace) {
        encoder->cuts_at_mark = true;
        return (strcmp(type, "Split") == 0 && !json_flag(step, "invert", false) &&
                json_is(json_member(json_member(step, "pattern"), "String"), SPACE_MARK) &&
                json_is(json_member(step, "behavior"), "MergedWithNext")) ||
               error_set(loader->error,
                         "the pre_tokenizer '%.200s' is not supported after Metaspace", type);
    }
    if (strcmp(type, "Metaspace") == 0)
        return load_metaspace(loader, step);
    encoder->cuts_at_space = true;
    encoder->cuts_at_punctuation |= is_bert;
    return is_bert || strcmp(type, "WhitespaceSplit") == 0 ||
           error_set(loader->error,
                     "the pre_tokenizer '%.200s' is not supported with WordPiece or Unigram", type);
}

/* Since version 2.0 of the file, Metaspace is a piece_normalizer, which a Split may follow. Its
 * "any_unicode" stands for a WhitespaceSplit before it. */
static bool load_splitting(const Loader *loader, json_object *file) {
    Encoder *encoder = loader->encoder;
    json_object *step = json_member(file, "piece_normalizer");
    const char *spaces = json_text(step, "whitespace_match", "only_space");
    if (step && !json_is(json_member(step, "type"), "Metaspace"))
        return error_set(loader->error, "the piece_normalizer '%.200s' is not supported",
                         json_text(step, "type", ""));
    if (step && !load_metaspace(loader, step))
        return false;
    encoder->cuts_at_mark = false;
    if (!for_each_step(loader, json_member(file, "pre_tokenizer"), "pretokenizers",
                       load_pre_tokenizer))
        return false;
    if (strcmp(spaces, "only_space") == 0)
        return true;
    encoder->cuts_at_space = true;
    return (strcmp(spaces, "any_unicode") == 0 && encoder->prepends_mark &&
            encoder->cuts_at_mark) ||
           error_set(loader->error,
                     "Metaspace's whitespace_match '%.200s' is not supported with these settings",
                     spaces);
}

static bool load_pieces(const Loader *loader, json_object *file) {
    Encoder *encoder = loader->encoder;
    return for_each_step(loader, json_member(file, "normalizer"), "normalizers", load_normalizer) &&
           load_splitting(loader, file) &&
           pieces_load(&encoder->pieces, loader->arena, &encoder->vocabulary,
                       json_member(file, "model"), loader->error);
}

/* Every model */

/* A token that is looked for in normalised text is normalised itself. */
static bool index_added(const Loader *loader, AddedToken token) {
    Encoder *encoder = loader->encoder;
    AUTO(buffer_free) Buffer normalized = {0};
    if (token.normalized &&
        !normalizer_apply(&encoder->normalizer, &token.content, &normalized, loader->error))
        return false;
    token.content.bytes = text_terminated(loader->arena, token.content);
    if (token.content.length)
        added_insert(&encoder->finders[token.normalized], loader->arena, token);
    return true;
}

static bool load_post_processor(const Loader *loader, json_object *step, const char *type) {
    (void)type;
    return frames_add(&loader->encoder->frames, &loader->encoder->vocabulary, step, loader->error);
}

bool encoder_load(Encoder *encoder, Arena *arena, json_object *file, const BpeLists *lists,
                  json_object *config, Error *error) {
    *encoder = (Encoder){.words = memo_new(WORD_MEMO_BYTES), .segments = memo_new(MEMO_BYTES)};
    const Loader loader = {encoder, arena, error};
    const Vocab *vocabulary = &encoder->vocabulary;
    bool ok = vocabulary_load(&encoder->vocabulary, arena, file, lists, config, error) &&
              (vocabulary->kind == VOCAB_BPE ? load_bpe : load_pieces)(&loader, file);
    for (size_t i = 0; ok && i < vocabulary->added_count; i++)
        ok = index_added(&loader, vocabulary->added[i]);
    return ok && for_each_step(&loader, json_member(file, "post_processor"), "processors",
                               load_post_processor);
}

void encoder_free(Encoder *encoder) {
    for (int i = 0; i < encoder->pattern_count; i++)
        regex_free(&encoder->patterns[i]);
    normalizer_free(&encoder->normalizer);
    frames_free(&encoder->frames);
    memo_free(encoder->words);
    memo_free(encoder->segments);
}
