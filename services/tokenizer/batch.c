#include "batch.h"

#include "service/inputs.h"

/* A text is encoded only as far as needed. The last ids of a part are not those of the whole, so
 * that is well past the limit, and further for an input whose length is reported. */
enum { MARGIN = 256, ALWAYS_COUNTED = 1 << 14 };

/* Qwen3-Reranker was trained on this prompt. It answers "yes" or "no". */
static const char chat_start[] =
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    "the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n"
    "<|im_start|>user\n";
static const char chat_end[] = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
static const char usual_instruction[] =
    "Given a web search query, retrieve relevant passages that answer the query";

typedef struct {
    Encoder *encoder;
    const EncodeBatch *asked;
    size_t most;  /* ids of a text that are worth making */
    bool is_chat; /* then clients' text can't spell a control token, as in any chat */
    Text lead;    /* goes before each text */
    const Frame *frame;
    Frame chat_frame;
    IdList query, text, ids; /* the last has those of all inputs so far */
    Buffer joined;
    Error *error;
} Batch;

static void batch_free(Batch *batch) {
    frame_free(&batch->chat_frame);
    ids_free(&batch->query);
    ids_free(&batch->text);
    ids_free(&batch->ids);
    buffer_free(&batch->joined);
}

/* Gives the ids of the parts put together, or at least `most` at the end that is to be kept. */
static bool encode_parts(Batch *batch, const Text *parts, size_t count, bool keeps_end,
                         IdList *out) {
    buffer_truncate(&batch->joined, 0);
    for (size_t i = 0; i < count; i++)
        buffer_add(&batch->joined, parts[i].bytes, parts[i].length);
    Text text = text_from(buffer_text(&batch->joined), batch->joined.length,
                          batch->is_chat ? ORIGIN_CLIENT : ORIGIN_TRUSTED);
    for (size_t tail = batch->most * BYTES_PER_TOKEN; keeps_end && tail < text.length; tail *= 4) {
        size_t start = text.length - tail;
        text_previous(text, &start);
        out->count = 0;
        if (!encoder_encode(batch->encoder, text_slice(text, start, text.length), SIZE_MAX, out,
                            batch->error))
            return false;
        if (out->count > batch->most)
            return true;
    }
    out->count = 0;
    return encoder_encode(batch->encoder, text, keeps_end ? SIZE_MAX : batch->most, out,
                          batch->error);
}

/* The pattern of Qwen's tokenizer cuts between "<Document>:" and the space after it, so the query's
 * part is encoded once for all documents. */
static bool begin_chat(Batch *batch, Text instruction, Text query) {
    Text parts[] = {text_of("<Instruct>: "),
                    instruction.length ? instruction : text_of(usual_instruction),
                    text_of("\n<Query>: "), query, text_of("\n<Document>:")};
    Frame *frame = &batch->chat_frame;
    frame->second = -1;
    batch->frame = frame;
    batch->is_chat = true;
    batch->lead = text_of(" ");
    return encoder_encode(batch->encoder, text_of(chat_start), SIZE_MAX, &frame->before,
                          batch->error) &&
           encoder_encode(batch->encoder, text_of(chat_end), SIZE_MAX, &frame->after,
                          batch->error) &&
           encode_parts(batch, parts, COUNT_OF(parts), false, &batch->query);
}

static bool begin_pairs(Batch *batch, Text prompt, Text query) {
    if (batch->encoder->frames.lacks_pairs)
        return error_set(batch->error, "the post_processor of the model's tokenizer.json has no "
                                       "supported form for a pair of texts");
    batch->frame = &batch->encoder->frames.pair;
    batch->lead = text_of("");
    return encode_parts(batch, (Text[]){prompt, query}, 2,
                        batch->asked->truncation == TRUNCATE_START, &batch->query);
}

/* The longer of two texts loses tokens first, and keeps the odd one. A chat's document goes first.
 */
static void share_room(const Batch *batch, size_t room, size_t *query, size_t *text) {
    if (*query + *text <= room)
        return;
    if (batch->is_chat || *query <= *text) {
        *query = MIN(*query, batch->is_chat ? room : room / 2);
        *text = room - *query;
    } else {
        *text = MIN(*text, room / 2);
        *query = room - *text;
    }
}

static void add_kept(IdList *out, const IdList *ids, size_t kept, bool keeps_end) {
    if (kept)
        ids_add(out, ids->ids + (keeps_end ? ids->count - kept : 0), kept);
}

static bool add_input(Batch *batch, Text given, InputHeader *header) {
    const EncodeBatch *asked = batch->asked;
    const Frame *frame = batch->frame;
    bool has_cap = asked->has_query && asked->max_document_tokens > 0;
    bool keeps_end = asked->truncation == TRUNCATE_START;
    if (!encode_parts(batch, (Text[]){batch->lead, given}, 2, keeps_end && !has_cap, &batch->text))
        return false;
    if (has_cap)
        batch->text.count = MIN(batch->text.count, (size_t)asked->max_document_tokens);
    size_t query = batch->query.count, text = batch->text.count, start = batch->ids.count;
    size_t framing = frame_length(frame), limit = (size_t)asked->max_tokens;
    *header = (InputHeader){.full_length = (int32_t)(framing + query + text)};
    if (framing + query + text > limit && (asked->truncation == TRUNCATE_NONE || framing >= limit))
        return true;
    share_room(batch, limit - framing, &query, &text);
    ids_add(&batch->ids, frame->before.ids, frame->before.count);
    add_kept(&batch->ids, &batch->query, query, keeps_end && !batch->is_chat);
    ids_add(&batch->ids, frame->between.ids, frame->between.count);
    add_kept(&batch->ids, &batch->text, text, keeps_end);
    ids_add(&batch->ids, frame->after.ids, frame->after.count);
    header->length = (int32_t)(batch->ids.count - start);
    header->second = asked->has_query && frame->second >= 0
                         ? (int32_t)(frame->before.count + query) + frame->second
                         : header->length;
    return true;
}

static bool find_prompt(const BatchModel *model, const char *name, Text *prompt, Error *error) {
    json_object *named = json_typed(model->prompts, name, json_type_string);
    *prompt = *name ? text_of_json(named) : model->default_prompt;
    if (!*name || named)
        return true;
    AUTO(buffer_free) Buffer names = {0};
    json_object_object_foreach(model->prompts, key, value) {
        (void)value;
        buffer_printf(&names, "%s'%s'", names.length ? ", " : ", only ", key);
    }
    return error_set(error, "the model has no prompt named '%s'%s", name, buffer_text(&names));
}

/* NULL unless the payload holds exactly `count` texts. */
static Text *read_texts(Arena *arena, const char *payload, size_t bytes, size_t count) {
    if (count > bytes / sizeof(uint32_t))
        return NULL;
    Text *texts = arena_take(arena, count * sizeof *texts);
    size_t at = count * sizeof(uint32_t);
    for (size_t i = 0; i < count; i++) {
        uint32_t length;
        memcpy(&length, payload + i * sizeof length, sizeof length);
        if (length > bytes - at)
            return NULL;
        texts[i] = text_repaired(arena, payload + at, length, ORIGIN_CLIENT);
        at += length;
    }
    return at == bytes ? texts : NULL;
}

bool batch_encode(const BatchModel *model, Arena *arena, const EncodeBatch *asked,
                  const char *payload, size_t bytes, Buffer *out, Error *error) {
    size_t count = (size_t)MAX(asked->count, 0), extra = asked->has_query ? 2 : 0;
    const Text *texts = read_texts(arena, payload, bytes, count + extra);
    if (!texts || asked->max_tokens < 1)
        return error_set(error, "the batch of texts is malformed");
    size_t most = (size_t)MAX(asked->max_tokens, asked->max_document_tokens) + MARGIN;
    AUTO(batch_free)
    Batch batch = {model->encoder, asked,
                   asked->truncation == TRUNCATE_NONE ? MAX(most, ALWAYS_COUNTED) : most,
                   .frame = &model->encoder->frames.single, .error = error};
    if (!find_prompt(model, asked->prompt_name, &batch.lead, error))
        return false;
    if (asked->has_query && !(model->ranks_by_chat ? begin_chat : begin_pairs)(
                                &batch, texts[0].length ? texts[0] : batch.lead, texts[1]))
        return false;
    for (size_t i = 0; i < count; i++) {
        InputHeader header;
        if (!add_input(&batch, texts[extra + i], &header))
            return false;
        buffer_add(out, &header, sizeof header);
    }
    buffer_add(out, batch.ids.ids, batch.ids.count * sizeof *batch.ids.ids);
    return true;
}

/* Loading */

BatchModel batch_model_new(Encoder *encoder, Arena *arena) {
    return (BatchModel){encoder, false, arena_object(arena, NULL), text_of("")};
}

static bool read_prompts(BatchModel *model, json_object *settings, Error *error) {
    if (!json_check_types(settings, json_type_object, KEYS("prompts"), error) ||
        !json_check_types(settings, json_type_string, KEYS("default_prompt_name"), error))
        return false;
    json_set_all(model->prompts, json_member(settings, "prompts"));
    json_object_object_foreach(model->prompts, name, prompt) {
        if (!json_object_is_type(prompt, json_type_string))
            return error_set(error, "the prompt '%.200s' must be a string", name);
    }
    return find_prompt(model, json_text(settings, "default_prompt_name", ""),
                       &model->default_prompt, error);
}

static pb_size_t copy_ids(int32_t *out, const IdList *ids) {
    for (size_t i = 0; i < ids->count; i++)
        out[i] = ids->ids[i];
    return (pb_size_t)ids->count;
}

bool batch_load(BatchModel *model, const ModelFiles *files, const Pipeline *pipeline,
                VocabularyInfo *info, Error *error) {
    json_object *transformer = model_read_file(files, TRANSFORMER_FILE, error);
    json_object *settings = transformer ? model_read_file(files, SETTINGS_FILE, error) : NULL;
    if (!settings)
        return false;
    if (!json_check_types(transformer, json_type_boolean, KEYS("do_lower_case"), error))
        return error_wrap(error, "%s", model_path(files, TRANSFORMER_FILE));
    model->encoder->lowers = json_flag(transformer, "do_lower_case", false);
    model->ranks_by_chat = pipeline->task == TASK_RERANK && pipeline->pooling == POOLING_LAST;
    if (!read_prompts(model, settings, error))
        return error_wrap(error, "%s", model_path(files, SETTINGS_FILE));
    const Frame *frame = &model->encoder->frames.single;
    if (MAX(frame->before.count, frame->after.count) > COUNT_OF(info->leading_tokens))
        return error_set(error, "%s: the post_processor adds too many tokens",
                         model_path(files, "tokenizer.json"));
    info->leading_tokens_count = copy_ids(info->leading_tokens, &frame->before);
    info->trailing_tokens_count = copy_ids(info->trailing_tokens, &frame->after);
    return true;
}
