#include "parts.h"

enum { DEFAULT_COMPLETION_TOKENS = 16 }; /* OpenAI's, for /v1/completions */

static bool read_delivery(const Field *body, const Request *request, Response *response) {
    Field options = field_member(body, "stream_options");
    bool usage_apart = false;
    if (!field_read_flag(body, "stream", &response->streamed) ||
        !field_allow(&options, json_type_object) ||
        !field_read_flag(&options, "include_usage", &usage_apart))
        return false;
    openai_begin(response, request, usage_apart);
    return true;
}

/* Chats */

/* reasoning_effort is for the template, like chat_template_kwargs, which win over it. */
static bool read_template_variables(const Field *body, json_object *variables) {
    Field given = field_member(body, "chat_template_kwargs");
    Field thinking = field_member(&given, "enable_thinking");
    Field effort = field_member(body, "reasoning_effort");
    if (!field_allow(&given, json_type_object) || !field_allow(&thinking, json_type_boolean) ||
        !field_allow(&effort, json_type_string))
        return false;
    if (field_equals(&effort, "none"))
        json_object_object_add(variables, "enable_thinking", json_object_new_boolean(false));
    else if (effort.value)
        json_object_object_add(variables, "reasoning_effort", json_object_get(effort.value));
    if (given.value) {
        json_object_object_foreach(given.value, key, value)
            json_object_object_add(variables, key, json_object_get(value));
    }
    return true;
}

/* DeepSeek's and Mistral's clients mark the message itself. */
static bool read_ending(const Field *body, const Field *messages, bool *continues, bool *opens) {
    Field last = field_item(messages, json_count(messages->value) - 1);
    Field role = field_member(&last, "role"), flag = field_member(body, "continue_final_message");
    *continues = field_equals(&role, "assistant") && json_flag(last.value, "prefix", false);
    if (!field_read_flag(body, "continue_final_message", continues))
        return false;
    *opens = !*continues;
    if (!field_read_flag(body, "add_generation_prompt", opens))
        return false;
    if (*continues && !field_equals(&role, "assistant"))
        return field_invalid(&flag, "needs the last message to be an assistant's");
    return !(*continues && *opens) ||
           field_invalid(&flag, "can't be used with 'add_generation_prompt'");
}

static bool read_conversation(const Field *body, const Capabilities *model, Request *request,
                              bool *continues) {
    Field messages = field_member(body, "messages");
    json_object *prompt = json_object_new_object(), *variables = json_object_new_object();
    json_object_object_add(prompt, "chat_template_kwargs", variables);
    bool opens;
    bool ok = history_read(&messages) && read_ending(body, &messages, continues, &opens) &&
              tools_read(body, model, request) && read_template_variables(body, variables);
    if (ok) {
        json_object_object_add(prompt, "messages", json_object_get(messages.value));
        if (request->tools)
            json_object_object_add(prompt, "tools", json_object_get(request->tools));
        json_object_object_add(prompt, "add_generation_prompt", json_object_new_boolean(opens));
        if (*continues)
            json_object_object_add(prompt, "continue_final_message", json_object_new_boolean(true));
        request->kind = PROMPT_CHAT;
        text_add(&request->prompt, compact_json(prompt));
    }
    json_object_put(prompt);
    return ok;
}

bool openai_read_conversation(const Field *body, const Capabilities *model, Request *request) {
    presets_apply(model->presets, FOR_ANY_CHAT, body->value);
    bool continues;
    return read_conversation(body, model, request, &continues);
}

static bool read_chat_logprobs(const Field *body, Request *request) {
    Field top = field_member(body, "top_logprobs");
    return field_read_flag(body, "logprobs", &request->logprobs) &&
           field_read_int(body, "top_logprobs", 0, MAX_TOP_LOGPROBS, &request->top_logprobs) &&
           (request->logprobs || !request->top_logprobs ||
            field_invalid(&top, "needs 'logprobs' to be true"));
}

bool openai_read_request(const Field *body, const Capabilities *model, Request *request) {
    presets_apply(model->presets, FOR_ANY_CHAT, body->value);
    bool continues;
    return generation_read(body, model, request) && read_chat_logprobs(body, request) &&
           read_conversation(body, model, request, &continues) &&
           constraint_read(body, model, continues, request);
}

bool openai_read_chat(const Field *body, const Capabilities *model, Request *request,
                      Response *response) {
    presets_apply(model->presets, FOR_OWN_CHAT, body->value);
    return openai_read_request(body, model, request) && read_delivery(body, request, response);
}

/* Raw prompts */

static void take_text(const Field *text, Request *request) {
    request->kind = PROMPT_TEXT;
    text_add(&request->prompt, field_text(text));
}

static bool read_ids(const Field *prompt, int vocab_limit, Request *request) {
    request->kind = PROMPT_IDS;
    for (size_t i = 0; i < json_count(prompt->value); i++) {
        Field item = field_item(prompt, i);
        int64_t id;
        if (!field_integer(&item, 0, vocab_limit - 1, &id))
            return false;
        ids_push(&request->ids, (int32_t)id);
    }
    return true;
}

static bool read_prompt(const Field *body, int vocab_limit, Request *request) {
    Field prompt = field_member(body, "prompt");
    if (json_count(prompt.value)) {
        Field first = field_item(&prompt, 0);
        if (field_is(&first, json_type_string) || field_is(&first, json_type_array)) {
            if (json_count(prompt.value) > 1)
                return field_unsupported(&prompt, "holds several prompts; send a request for each");
            prompt = first;
        }
    }
    if (field_is(&prompt, json_type_array))
        return read_ids(&prompt, vocab_limit, request);
    if (!field_is(&prompt, json_type_string))
        return field_invalid(&prompt, "must be a string or an array of token ids");
    take_text(&prompt, request);
    return true;
}

/* Here "logprobs" is the number of alternatives. */
static bool read_completion_logprobs(const Field *body, Request *request) {
    Field logprobs = field_member(body, "logprobs"), top = field_member(body, "top_logprobs");
    if (top.value && json_number(body->value, "top_logprobs", 1) != 0)
        return field_unsupported(&top, "is for chats; give the number as 'logprobs'");
    request->logprobs = logprobs.value && json_flag(body->value, "logprobs", true);
    return !request->logprobs ||
           field_read_int(body, "logprobs", 0, MAX_TOP_LOGPROBS, &request->top_logprobs);
}

bool openai_read_completion(const Field *body, const Capabilities *model, Request *request,
                            Response *response) {
    presets_apply(model->presets, FOR_COMPLETION, body->value);
    request->max_tokens = DEFAULT_COMPLETION_TOKENS;
    return generation_read(body, model, request) && read_completion_logprobs(body, request) &&
           read_prompt(body, model->vocab_limit, request) &&
           constraint_read(body, model, false, request) && read_delivery(body, request, response);
}

bool openai_read_tokenize(const Field *body, const Capabilities *model, Request *request,
                          Response *response) {
    (void)response;
    request->encode_only = true;
    Field content = field_member(body, "content");
    if (!content.value == !json_member(body->value, "messages"))
        return fault_set(body->fault, FAULT_INVALID, "Give either 'content' or 'messages'.");
    if (!content.value)
        return openai_read_conversation(body, model, request);
    if (!field_require(&content, json_type_string))
        return false;
    take_text(&content, request);
    return true;
}
