#include "tokenizer.h"

#include <malloc.h>

#include "model_files.h"

enum { MAX_PAYLOAD_BYTES = MAX_TEXT_BYTES / 4 }; /* repairing its UTF-8 may triple it */
enum { MAX_PAYLOAD_VALUES = 1 << 22 };
enum { PHRASE_MEMO_BYTES = 1 << 20, ALWAYS_COUNTED = 1 << 16 };

/* A chat without messages. Its settings are the variables that a template gets beside the messages
 * and tools: the request's own, which can't replace a special token. */
static Chat chat_new(Tokenizer *tokenizer, const ChatTemplate *template, json_object *kwargs) {
    json_object *settings = arena_object(&tokenizer->request, kwargs);
    json_set_all(settings, tokenizer->special_tokens);
    if (!json_member(settings, "enable_thinking")) {
        json_object_object_del(settings, "enable_thinking");
        if (tokenizer->reasoning != SWITCH_AUTO)
            json_object_object_add(settings, "enable_thinking",
                                   json_object_new_boolean(tokenizer->reasoning == SWITCH_ON));
    }
    return (Chat){&tokenizer->request,  &tokenizer->encoder, &tokenizer->tags, template,
                  .settings = settings, .opens_reply = true};
}

/* Loading */

/* The special tokens by name, and the tags to hide: control tokens, and those that templates search
 * for. */
static void index_tokens(Tokenizer *tokenizer, json_object *config) {
    const Vocab *vocabulary = &tokenizer->encoder.vocabulary;
    Arena *arena = &tokenizer->model;
    tokenizer->special_tokens = arena_object(arena, NULL);
    for (const char *const *name = special_token_names; *name; name++) {
        int32_t id = vocabulary_find_added(vocabulary,
                                           text_of_json(token_content(json_member(config, *name))));
        if (id >= 0)
            json_set(tokenizer->special_tokens, *name,
                     text_to_json(arena, vocabulary_token(vocabulary, id)));
    }
    for (size_t i = 0; i < vocabulary->added_count; i++)
        if (vocabulary->added[i].control)
            added_insert(&tokenizer->tags, arena,
                         (AddedToken){.content = vocabulary->added[i].content});
    for (const char *const *tag = KEYS(THINK_OPENER, THINK_CLOSER, RESULT_OPENER, RESULT_CLOSER);
         *tag; tag++)
        added_insert(&tokenizer->tags, arena, (AddedToken){.content = text_of(*tag)});
}

/* A source without a path is no template. */
static bool load_template(Tokenizer *tokenizer, TemplateSource source, ChatTemplate *out,
                          Error *error) {
    if (!source.path)
        return true;
    out->compiled = template_compile(&tokenizer->model, source.text, error);
    Chat empty = chat_new(tokenizer, out, NULL);
    if (out == &tokenizer->for_tools)
        empty.tools = sample_tools(empty.arena);
    return (out->compiled && template_probe(out, &empty, source.text, error)) ||
           error_wrap(error, "the chat template in %s", source.path);
}

static bool load_model_templates(Tokenizer *tokenizer, const ModelFiles *model, Error *error) {
    TemplateSource plain, for_tools;
    return model_find_template(model, "default", &plain, error) &&
           model_find_template(model, "tool_use", &for_tools, error) &&
           load_template(tokenizer, plain, &tokenizer->plain, error) &&
           load_template(tokenizer, for_tools, &tokenizer->for_tools, error);
}

static bool load_own_template(Tokenizer *tokenizer, const char *path, Error *error) {
    TemplateSource source;
    bool ok = model_read_own_template(&tokenizer->request, path, &source, error) &&
              load_template(tokenizer, source, &tokenizer->plain, error) &&
              (tokenizer->plain.shows_user ||
               error_set(error, "%s is no chat template: it does not write the messages", path));
    return ok || error_wrap(error, "--chat-template");
}

static bool load_encoder(Tokenizer *tokenizer, const char *path, ModelFiles *model, Error *error) {
    return model_open(model, &tokenizer->request, path, error) &&
           (encoder_load(&tokenizer->encoder, &tokenizer->model, model->tokenizer, model->lists,
                         model->config, error) ||
            error_wrap(error, "%s", model_path(model, "tokenizer.json")));
}

/* Only a BPE keeps control tokens out of what it makes of a client's text. */
static bool load_for_generation(Tokenizer *tokenizer, const ModelFiles *model,
                                const char *template_file, Error *error) {
    index_tokens(tokenizer, model->config);
    if (!model_read_generation(model, &tokenizer->encoder.vocabulary, &tokenizer->info, error) ||
        !(template_file ? load_own_template(tokenizer, template_file, error)
                        : load_model_templates(tokenizer, model, error)))
        return false;
    if (tokenizer_tool_template(tokenizer)->compiled &&
        tokenizer->encoder.vocabulary.kind != VOCAB_BPE)
        return error_set(error, "%s: a chat template is supported only with a BPE",
                         model_path(model, "tokenizer.json"));
    const ChatTemplate *for_tools = tokenizer_tool_template(tokenizer);
    tokenizer->info.call_format = for_tools->call_format;
    if (tokenizer->plain.compiled && for_tools->call_format == CALL_FORMAT_NONE)
        tokenizer->info.call_format = CALL_FORMAT_JSON;
    tokenizer->info.has_reasoning = for_tools->has_reasoning || tokenizer->plain.has_reasoning;
    const char *const *stops = call_markup_of(tokenizer->info.call_format)->stops;
    for (size_t i = 0; i < COUNT_OF(call_markups->stops) && stops[i]; i++)
        if (!add_stop_token(
                &tokenizer->info,
                vocabulary_find_added(&tokenizer->encoder.vocabulary, text_of(stops[i])), error))
            return error_wrap(error, "%s", model->path);
    return true;
}

static bool load(Tokenizer *tokenizer, const char *path, const char *template_file, Error *error) {
    ModelFiles model;
    Pipeline pipeline;
    if (!load_encoder(tokenizer, path, &model, error) || !pipeline_read(path, &pipeline, error))
        return false;
    tokenizer->task = pipeline.task;
    tokenizer->info.count = tokenizer->encoder.vocabulary.count;
    tokenizer->info.drops_first_space = tokenizer->encoder.vocabulary.drops_first_space;
    tokenizer->batch = batch_model_new(&tokenizer->encoder, &tokenizer->model);
    return pipeline.task == TASK_GENERATE
               ? load_for_generation(tokenizer, &model, template_file, error)
               : batch_load(&tokenizer->batch, &model, &pipeline, &tokenizer->info, error);
}

Tokenizer *tokenizer_load(const char *path, const char *template_file, Switch reasoning,
                          Error *error) {
    Tokenizer *tokenizer = xcalloc(1, sizeof *tokenizer);
    tokenizer->reasoning = reasoning;
    tokenizer->phrases = memo_new(PHRASE_MEMO_BYTES);
    if (!load(tokenizer, path, template_file, error)) {
        tokenizer_free(tokenizer);
        return NULL;
    }
    arena_free(&tokenizer->request);
    malloc_trim(0); /* the parsed tokenizer.json was several times the size of what is kept */
    return tokenizer;
}

bool tokenizer_check_vocabulary(const char *path, Error *error) {
    Tokenizer *tokenizer = xcalloc(1, sizeof *tokenizer);
    ModelFiles model;
    bool ok = load_encoder(tokenizer, path, &model, error);
    tokenizer_free(tokenizer);
    return ok;
}

void tokenizer_free(Tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    encoder_free(&tokenizer->encoder);
    memo_free(tokenizer->phrases);
    arena_free(&tokenizer->request);
    arena_free(&tokenizer->model);
    ids_free(&tokenizer->ids);
    free(tokenizer);
}

const ChatTemplate *tokenizer_tool_template(const Tokenizer *tokenizer) {
    return tokenizer->for_tools.call_format != CALL_FORMAT_NONE ? &tokenizer->for_tools
                                                                : &tokenizer->plain;
}

void tokenizer_write_table(const Tokenizer *tokenizer, Buffer *out) {
    const Vocab *vocabulary = &tokenizer->encoder.vocabulary;
    size_t count = (size_t)vocabulary->count;
    buffer_add(out, vocabulary->offsets, (count + 1) * sizeof(uint32_t));
    char *kinds = memset(buffer_extend(out, count), 0, count);
    for (size_t i = 0; i < vocabulary->added_count; i++)
        kinds[vocabulary->added[i].id] =
            (char)(TOKEN_IS_ADDED | (vocabulary->added[i].special ? TOKEN_IS_SPECIAL : 0));
    buffer_add(out, vocabulary->bytes, vocabulary->offsets[count]);
}

/* Requests */

bool tokenizer_encode_batch(Tokenizer *tokenizer, const EncodeBatch *asked, const char *payload,
                            size_t bytes, Buffer *out, Error *error) {
    if (bytes > MAX_PAYLOAD_BYTES)
        return error_set(error, "an input is longer than %d bytes", MAX_PAYLOAD_BYTES);
    arena_reset(&tokenizer->request);
    return batch_encode(&tokenizer->batch, &tokenizer->request, asked, payload, bytes, out, error);
}

static bool read_chat(Tokenizer *tokenizer, Text payload, ChatImages *images, Chat *chat,
                      Error *error) {
    json_object *request;
    if (!json_parse_within(payload.bytes, payload.length, &(size_t){MAX_PAYLOAD_VALUES}, &request,
                           error))
        return false;
    arena_keep(&tokenizer->request, request);
    if (!json_count(json_member(request, "messages")))
        return error_set(error, "messages must be a list of at least one message");
    if (!json_check_types(request, json_type_array, KEYS("tools"), error) ||
        !json_check_types(request, json_type_object,
                          KEYS("chat_template_kwargs", "response_format"), error))
        return false;
    bool has_tools = json_count(json_member(request, "tools"));
    const ChatTemplate *chosen = has_tools ? tokenizer_tool_template(tokenizer) : &tokenizer->plain;
    if (!chosen->compiled)
        return error_set(error,
                         "this model has no chat template; send it text, at /v1/completions");
    *chat = chat_new(tokenizer, chosen, json_member(request, "chat_template_kwargs"));
    chat->messages = json_member(request, "messages");
    chat->tools = has_tools ? json_member(request, "tools") : NULL;
    chat->response_format = json_member(request, "response_format");
    chat->opens_reply = json_flag(request, "add_generation_prompt", true);
    chat->is_begun = json_flag(request, "continue_final_message", false);
    chat->tools_as_text =
        has_tools ? chosen->call_format == CALL_FORMAT_NONE : !chosen->writes_calls;
    chat->input_bytes = payload.length;
    chat->images = images;
    effort_fit(chat);
    return history_fit(chat, error);
}

/* Clients cut a refused prompt by its count, so that is exact well past the limit. */
static size_t most_ids(Encode asked) {
    return asked.context > 0 ? MAX(2 * (size_t)asked.context, ALWAYS_COUNTED) : SIZE_MAX;
}

/* Whether the model's first words will be reasoning. */
static bool prompt_opens_reasoning(const CallMarkup *markup, Text prompt) {
    Text label = text_trim(text_of(markup->before_reasoning), TRIM_END, is_python_space);
    Text tag = text_of(markup->tags[TAG_THINK] ? markup->tags[TAG_THINK] : "");
    Text text = text_trim(prompt, TRIM_END, is_python_space);
    if (!text_ends_with(text, label) ||
        !text_ends_with(text_slice(text, 0, text.length - label.length), tag))
        return false;
    return text_is_trusted(text_slice(text, text.length - label.length - tag.length, text.length));
}

static bool encode_chat(Tokenizer *tokenizer, Encode asked, Text payload, PromptImages given,
                        EncodedPrompt *prompt, Error *error) {
    ChatImages *images = NULL;
    ImageProcessor processor;
    if (given.count) {
        REQUIRE(given.count <= MAX_IMAGES);
        if (asked.image_processor.size != sizeof processor) /* the cache was restarted otherwise */
            return error_set(error, "the model no longer takes images");
        memcpy(&processor, asked.image_processor.bytes, sizeof processor);
        images = arena_zeroed(&tokenizer->request, 1, sizeof *images);
        images->given = given;
    }
    Chat chat;
    if (!read_chat(tokenizer, payload, images, &chat, error) ||
        (images && !images_expand(&chat, &processor, &prompt->encoded, error)))
        return false;
    if (images)
        prompt->images = (PromptImages){.items = images->items, .count = images->count};
    /* The built-in tool prompt asks for calls that the gateway reads only in the JSON format. */
    CallFormat format = tokenizer->info.call_format;
    Repair most = chat.tools && format != CALL_FORMAT_JSON ? REPAIR_ALTERNATION : REPAIR_TOOLS;
    if (!chat_render_request(&chat, most, &prompt->text, error))
        return error_wrap(error, "the model's chat template refuses this request");
    if (!chat_encode(&chat, prompt->text, most_ids(asked), true, &tokenizer->ids, error))
        return false;
    if (tokenizer->ids.count <= (size_t)(asked.context > 0 ? asked.context : MAX_CONTEXT)) {
        snapshots_choose(&chat, &tokenizer->ids, &prompt->encoded);
        /* With the server's own settings, so that no request changes what the memo gives another.
         */
        chat.settings = chat_new(tokenizer, chat.template, NULL).settings;
        chat.repair = REPAIR_NONE;
        phrases_find(&chat, &tokenizer->info, tokenizer->phrases, &prompt->encoded);
    }
    prompt->encoded.in_reasoning = prompt_opens_reasoning(call_markup_of(format), prompt->text);
    return true;
}

bool tokenizer_encode(Tokenizer *tokenizer, Encode asked, const char *payload, size_t bytes,
                      EncodedPrompt *prompt, Error *error) {
    return tokenizer_encode_images(tokenizer, asked, payload, bytes, (PromptImages){0}, prompt,
                                   error);
}

bool tokenizer_encode_images(Tokenizer *tokenizer, Encode asked, const char *payload, size_t bytes,
                             PromptImages images, EncodedPrompt *prompt, Error *error) {
    if (bytes > MAX_PAYLOAD_BYTES)
        return error_set(error, "the prompt is longer than %d bytes", MAX_PAYLOAD_BYTES);
    arena_reset(&tokenizer->request);
    if (tokenizer->ids.capacity > 2 * (size_t)MAX_CONTEXT)
        ids_free(&tokenizer->ids);
    tokenizer->ids.count = 0;
    *prompt = (EncodedPrompt){.text = text_repaired(&tokenizer->request, payload, bytes,
                                                    asked.chat ? ORIGIN_CLIENT : ORIGIN_TRUSTED)};
    bool ok = asked.chat ? encode_chat(tokenizer, asked, prompt->text, images, prompt, error)
                         : encoder_encode_framed(&tokenizer->encoder, prompt->text, most_ids(asked),
                                                 &tokenizer->ids, error);
    prompt->ids = tokenizer->ids.ids;
    prompt->count = tokenizer->ids.count;
    prompt->encoded.abandoned = prompt->count > most_ids(asked);
    return ok;
}
