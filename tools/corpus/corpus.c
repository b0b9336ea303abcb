#include "corpus.h"

#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/memory.h"
#include "tokenizer_link.h"

enum { PIECE_BYTES = 1 << 20 }; /* of a text, tokenised at a time */

typedef struct {
    Corpus *corpus;
    TokenizerLink link;
    size_t most_tokens, sample_tokens;
} Reading;

static bool has_room(const Reading *reading) {
    return reading->corpus->ids.count + 2 <= reading->most_tokens;
}

/* Adds as much of the link's ids from `first` on as a sample may hold. */
static bool add_sample(Reading *reading, size_t first, Error *error) {
    Corpus *corpus = reading->corpus;
    const IdList *all = &reading->link.ids;
    size_t count = MIN(all->count - first, reading->sample_tokens);
    count = MIN(count, reading->most_tokens - corpus->ids.count);
    if (count < 2) /* it would predict nothing */
        return true;
    for (size_t i = first; i < first + count; i++)
        if (all->ids[i] >= corpus->vocabulary)
            return error_set(error, "the tokenizer gives the id %d, which the model lacks",
                             all->ids[i]);
    ids_add(&corpus->ids, all->ids + first, count);
    ids_push(&corpus->lengths, (int32_t)count);
    corpus->longest = MAX(corpus->longest, (int)count);
    return true;
}

static bool add_text(Reading *reading, const char *text, size_t length, Error *error) {
    for (size_t at = 0, bytes; at < length && has_room(reading); at += bytes) {
        bytes = MIN(length - at, PIECE_BYTES);
        for (int i = 0; i < 3 && at + bytes < length && (text[at + bytes] & 0xC0) == 0x80; i++)
            bytes--; /* to the start of a character */
        if (!tokenizer_link_text(&reading->link, text + at, bytes, error))
            return false;
        for (size_t first = 0; first < reading->link.ids.count; first += reading->sample_tokens)
            if (!add_sample(reading, first, error))
                return false;
    }
    return true;
}

static bool add_object(void *context, json_object *object, Error *error) {
    Reading *reading = context;
    if (!has_room(reading))
        return true;
    json_object *messages = json_member(object, "messages");
    json_object *text = json_typed(object, "text", json_type_string);
    if (!messages && text)
        return add_text(reading, json_object_get_string(text), json_object_get_string_len(text),
                        error);
    if (json_count(messages) == 0)
        return error_set(error, "it needs a list of \"messages\", or a \"text\"");
    json_object *last = json_object_array_get_idx(messages, json_count(messages) - 1);
    bool is_answered = strcmp(json_text(last, "role", ""), "assistant") == 0;
    json_object_object_add(object, "add_generation_prompt", json_object_new_boolean(!is_answered));
    return tokenizer_link_chat(&reading->link, object, error) && add_sample(reading, 0, error);
}

static void drop_carriage_returns(Buffer *file) {
    size_t kept = 0;
    for (size_t i = 0; i < file->length; i++)
        if (file->data[i] != '\r' || file->data[i + 1] != '\n')
            file->data[kept++] = file->data[i];
    buffer_truncate(file, kept);
}

static bool add_file(Reading *reading, const char *path, Buffer *file, Error *error) {
    const char *extension = strrchr(path, '.');
    if (memchr(buffer_text(file), '\0', file->length))
        return error_set(error, "it is not UTF-8 text");
    drop_carriage_returns(file);
    bool ok = extension && strcasecmp(extension, ".jsonl") == 0
                  ? json_parse_lines(buffer_text(file), file->length, add_object, reading, error)
                  : add_text(reading, file->data, file->length, error);
    return ok && (reading->corpus->ids.count > 0 ||
                  error_set(error, "it gives no sample of two tokens or more"));
}

bool corpus_read(Corpus *corpus, const char *path, int most_tokens, const Options *options,
                 const ModelConfig *config, Error *error) {
    *corpus = (Corpus){0};
    int context = options->context ? options->context : CORPUS_SAMPLE_TOKENS;
    Reading reading = {corpus, .most_tokens = most_tokens,
                       .sample_tokens = MIN(context, config->max_positions)};
    Buffer file = {0};
    bool ok =
        file_read_text(path, &file, error) && tokenizer_link_open(&reading.link, options, error);
    if (ok) {
        corpus->vocabulary = MIN(reading.link.info.count, config->vocab);
        ok = add_file(&reading, path, &file, error) || error_wrap(error, "%s", path);
        tokenizer_link_close(&reading.link);
    }
    buffer_free(&file);
    return ok;
}

void corpus_free(Corpus *corpus) {
    ids_free(&corpus->ids);
    ids_free(&corpus->lengths);
}
