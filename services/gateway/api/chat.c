/* The rules by which every dialect's settings and conversation become a Request. */
#include <ctype.h>
#include <limits.h>

#include "base/random.h"
#include "base/utf8.h"
#include "reading.h"

/* How a reply is generated, whatever its prompt */

enum { DEFAULT_COMPLETION_TOKENS = 16 }; /* OpenAI's, for /v1/completions */

static bool is_number(Field field, double number) {
    return json_is_number(field.value) && json_object_get_double(field.value) == number;
}

static void read_logit_bias(Field biases, int vocab_limit, Sampling *sampling) {
    if (field_is_empty(biases) || !field_require(biases, json_type_object))
        return;
    if ((size_t)json_object_object_length(biases.value) > COUNT_OF(sampling->logit_bias)) {
        field_invalid(biases, "may have at most %zu entries", COUNT_OF(sampling->logit_bias));
        return;
    }
    sampling->logit_bias_count = 0;
    json_object_object_foreach(biases.value, key, value) {
        (void)value;
        char *end;
        long token = strtol(key, &end, 10);
        if (!isdigit((unsigned char)*key) || *end || token >= vocab_limit)
            field_invalid(biases, "has the key '%.32s'; keys are token ids from 0 to %d", key,
                          vocab_limit - 1);
        LogitBias *bias = &sampling->logit_bias[sampling->logit_bias_count++];
        *bias = (LogitBias){.token = (int32_t)token};
        field_float(field_member(biases, key), -100, 100, &bias->bias);
    }
}

/* Clients of llama.cpp, LM Studio and vLLM send -1 for "any", "all" or "no limit". */
static void read_sampling(const Reading *reading, Sampling *sampling) {
    const Field *of = reading->settings;
    int vocab_limit = reading->model->vocab_limit;
    *sampling = *reading->model->defaults;
    field_float(of[SETTING_TEMPERATURE], 0, 100, &sampling->temperature);
    field_float(of[SETTING_TOP_P], 0, 1, &sampling->top_p);
    field_float(of[SETTING_MIN_P], 0, 1, &sampling->min_p);
    sampling->top_k = field_count(of[SETTING_TOP_K], -1, sampling->top_k);
    field_float(of[SETTING_REPETITION_PENALTY], 0.01, 100, &sampling->repetition_penalty);
    field_float(of[SETTING_PRESENCE_PENALTY], -2, 2, &sampling->presence_penalty);
    field_float(of[SETTING_FREQUENCY_PENALTY], -2, 2, &sampling->frequency_penalty);
    sampling->seed = random_entropy();
    if (!is_number(of[SETTING_SEED], -1))
        sampling->seed = field_bits(of[SETTING_SEED], sampling->seed);
    if (sampling->top_k < 0 || sampling->top_k >= vocab_limit)
        sampling->top_k = 0;
    /* Both come to the likeliest token, and would only strain the arithmetic. */
    if (sampling->temperature < 1e-5f || sampling->top_p == 0)
        sampling->temperature = 0;

    /* llama.cpp's clients send a window by default, which means nothing without a penalty. */
    Field window = field_member(reading->body, "repeat_last_n");
    bool penalises = sampling->repetition_penalty != 1 || sampling->presence_penalty != 0 ||
                     sampling->frequency_penalty != 0;
    if (window.value && !is_number(window, -1) && penalises)
        field_unsupported(window, "is not supported, as penalties have no window; leave it out "
                                  "or set it to -1");
    read_logit_bias(of[SETTING_LOGIT_BIAS], vocab_limit, sampling);
}

static void add_stop(Field stop, StopStrings *stops) {
    Span text = field_text(stop);
    if (text.length > MAX_STOP_BYTES)
        field_invalid(stop, "may be at most %d bytes long", MAX_STOP_BYTES);
    else if (field_require(stop, json_type_string) && text.length)
        utf8_add_repaired(&stops->items[stops->count++], text.data, text.length, true);
}

static void read_stops(Field stop, StopStrings *stops) {
    if (stop.value && !field_is(stop, json_type_array))
        add_stop(stop, stops);
    if (json_count(stop.value) > MAX_STOPS)
        field_invalid(stop, "may have at most %d strings", MAX_STOPS);
    for (Field item = {0}; field_next(stop, &item);)
        add_stop(item, stops);
}

static void read_stop_tokens(Field tokens, int vocab_limit, IdList *ids) {
    if (field_is_empty(tokens) || !field_require(tokens, json_type_array))
        return;
    if (json_count(tokens.value) > MAX_STOP_TOKENS)
        field_invalid(tokens, "may have at most %d ids", MAX_STOP_TOKENS);
    for (Field id = {0}; field_next(tokens, &id);)
        ids_push(ids, (int32_t)field_integer(id, 0, vocab_limit - 1));
}

static void read_lengths(const Reading *reading, Request *request) {
    Field most = reading->settings[SETTING_MAX_TOKENS];
    Field least = field_member(reading->body, "min_tokens");
    bool is_raw = reading->endpoint == ENDPOINT_COMPLETIONS;
    /* These two APIs take 0, to score a prompt or to cache it. */
    request->no_reply = (is_raw || reading->endpoint == ENDPOINT_MESSAGES) && is_number(most, 0);
    if (!is_number(most, -1) && !request->no_reply)
        request->max_tokens = field_count(most, 1, is_raw ? DEFAULT_COMPLETION_TOKENS : 0);
    request->min_tokens = field_count(least, 0, 0);
    if ((request->max_tokens || request->no_reply) && request->min_tokens > request->max_tokens)
        field_invalid(least, "may be at most 'max_tokens', which is %d", request->max_tokens);
}

static void read_choices(const Reading *reading, Request *request, Response *response) {
    request->choices = field_int(reading->settings[SETTING_CHOICES], 1, MAX_CHOICES, 1);
    Field best_of = field_member(reading->body, "best_of");
    if (best_of.value && !is_number(best_of, 1) && !is_number(best_of, request->choices))
        field_unsupported(best_of, "is not supported; leave it out or set it to 'n'");
    if (request->choices * request_prompts(request) > MAX_CHOICES)
        field_invalid(reading->settings[SETTING_CHOICES],
                      "times the number of prompts may be at most %d", MAX_CHOICES);
    else
        request->choices *= request_prompts(request);
    response->choices = xcalloc((size_t)request->choices, sizeof(Choice));
    response->choice_count = request->choices;
    for (int i = 0; i < request->choices; i++)
        response->choices[i].index = i;
}

static void read_logprobs(const Reading *reading, Request *request) {
    Field wanted = reading->settings[SETTING_LOGPROBS];
    Field top = reading->settings[SETTING_TOP_LOGPROBS];
    if (reading->endpoint == ENDPOINT_COMPLETIONS) { /* "logprobs" is the number of alternatives */
        request->logprobs = wanted.value && json_flag(reading->body.value, "logprobs", true);
        request->top_logprobs = request->logprobs ? field_int(wanted, 0, MAX_TOP_LOGPROBS, 0) : 0;
        return;
    }
    request->logprobs = field_flag(wanted, false);
    if (request->logprobs || !reading->is_preset[SETTING_TOP_LOGPROBS])
        request->top_logprobs = field_int(top, 0, MAX_TOP_LOGPROBS, 0);
    if (request->top_logprobs && !request->logprobs)
        field_invalid(top, "needs 'logprobs' to be true");
}

static void read_salt(Field salt, Buffer *out) {
    Span text = field_text(salt);
    if (!field_allow(salt, json_type_string))
        return;
    if (!text.length || text.length > MAX_SALT_BYTES || strlen(text.data) < text.length)
        field_invalid(salt, "must be 1 to %d bytes long, with no NUL", MAX_SALT_BYTES);
    else
        text_add(out, text);
}

void generation_read(Reading *reading) {
    Request *request = reading->request;
    Response *response = reading->response;
    Field body = reading->body;
    Field options = reading->settings[SETTING_STREAM_OPTIONS];
    read_sampling(reading, &request->sampling);
    read_stops(reading->settings[SETTING_STOP], &request->stops);
    read_stop_tokens(field_member(body, "stop_token_ids"), reading->model->vocab_limit,
                     &request->stop_tokens);
    read_lengths(reading, request);
    request->ignore_eos = field_flag(field_member(body, "ignore_eos"), false);
    read_choices(reading, request, response);
    read_logprobs(reading, request);
    read_salt(field_member(body, "cache_salt"), &request->salt);
    response->is_chat = reading->endpoint != ENDPOINT_COMPLETIONS;
    response->has_logprobs = request->logprobs;
    response->max_tokens = request->no_reply ? 0 : request->max_tokens ?: INT_MAX;
    if (request->encode_only)
        return;
    response->streamed = field_flag(field_member(body, "stream"), false);
    if (field_allow(options, json_type_object))
        response->usage_apart = field_flag(field_member(options, "include_usage"), false);
}

/* The template's variables. Their sources are taken from the strongest to the weakest. */

static void offer(json_object *variables, const char *key, json_object *value) {
    if (!json_member(variables, key))
        json_share(variables, key, value);
}

static void offer_flag(json_object *variables, const char *key, bool value) {
    if (!json_member(variables, key))
        json_object_object_add(variables, key, json_object_new_boolean(value));
}

static void offer_all(json_object *variables, json_object *given) {
    if (!json_object_is_type(given, json_type_object))
        return;
    json_object_object_foreach(given, key, value)
        offer(variables, key, value);
}

/* The tokenizer maps an effort to the nearest that the template takes. */
static void offer_effort(json_object *variables, Field effort) {
    if (field_equals(effort, "none"))
        offer_flag(variables, "enable_thinking", false);
    else
        offer(variables, "reasoning_effort", effort.value);
}

static void read_thinking(const Reading *reading, json_object *variables) {
    const Field *of = reading->settings;
    Field type = of[SETTING_THINKING_TYPE], effort = of[SETTING_REASONING_EFFORT];
    field_allow(of[SETTING_THINKING], json_type_boolean);
    field_allow(effort, json_type_string);
    field_allow(of[SETTING_OUTPUT_EFFORT], json_type_string);
    offer(variables, "enable_thinking", of[SETTING_THINKING].value);
    /* The template's own empty block is what the next prompt will have, unlike a forced one. */
    if (is_number(of[SETTING_THINKING_BUDGET], 0))
        offer_flag(variables, "enable_thinking", false);
    if (json_member(reading->body.value, "thinking") && field_require(type, json_type_string))
        offer_flag(variables, "enable_thinking", !field_equals(type, "disabled"));
    if (effort.value && !reading->is_preset[SETTING_REASONING_EFFORT]) {
        offer_effort(variables, effort);
        offer_flag(variables, "enable_thinking", true);
    }
    if (field_find(reading->body, "reasoning.max_tokens").value) /* as at OpenRouter */
        offer_flag(variables, "enable_thinking", true);
    offer_effort(variables, of[SETTING_OUTPUT_EFFORT]);
    if (reading->endpoint == ENDPOINT_MESSAGES)
        offer_flag(variables, "enable_thinking", false);
}

/* Whether earlier turns keep their thinking. */
static void read_preservation(Field body, json_object *variables) {
    Field kept = field_find(body, "reasoning.context");
    offer(variables, "preserve_thinking",
          field_typed(body, "preserve_thinking", json_type_boolean).value);
    if (field_equals(kept, "all_turns") || field_equals(kept, "current_turn"))
        offer_flag(variables, "preserve_thinking", field_equals(kept, "all_turns"));
    Field edits = field_member(field_member(body, "context_management"), "edits");
    for (Field edit = {0}; field_next(edits, &edit);)
        if (strstr(json_text(edit.value, "type", ""), "clear_thinking"))
            offer_flag(variables, "preserve_thinking",
                       json_says(edit.value, "keep", "all") ||
                           json_says(json_member(edit.value, "keep"), "type", "all"));
}

static json_object *read_variables(const Reading *reading) {
    json_object *variables = json_object_new_object();
    Field given = reading->settings[SETTING_VARIABLES];
    field_allow(given, json_type_object);
    field_typed(given, "enable_thinking", json_type_boolean);
    if (!reading->is_preset[SETTING_VARIABLES])
        offer_all(variables, given.value);
    read_thinking(reading, variables);
    read_preservation(reading->body, variables);
    offer_all(variables, json_member(reading->model->presets, "chat_template_kwargs"));
    offer_effort(variables, reading->settings[SETTING_REASONING_EFFORT]);
    /* The prompt then only grows, and the reminders that Claude Code sends as messages cost nothing
     * that is cached. */
    if (reading->endpoint == ENDPOINT_MESSAGES)
        offer_flag(variables, "preserve_thinking", true);
    return variables;
}

/* The conversation */

/* Gives whether the prompt ends by opening a new turn. */
static bool read_ending(Field body, Conversation *conversation) {
    Field flag = field_member(body, "continue_final_message");
    conversation->continues = field_flag(flag, conversation->continues);
    bool opens = field_flag(field_member(body, "add_generation_prompt"), !conversation->continues);
    if (conversation->continues && !conversation_last(conversation, CHAT_ASSISTANT))
        field_invalid(flag, "needs the last message to be an assistant's");
    if (conversation->continues && opens)
        field_invalid(flag, "can't be used with 'add_generation_prompt'");
    return opens;
}

/* No template has a place for it, so the model is told in words. */
static void read_verbosity(Field verbosity, Conversation *conversation) {
    if (field_equals(verbosity, "low"))
        conversation_instruct(conversation, "Keep your answers brief.");
    else if (field_equals(verbosity, "high"))
        conversation_instruct(conversation, "Give thorough, detailed answers.");
    else if (verbosity.value && !field_equals(verbosity, "medium"))
        field_invalid(verbosity, "must be 'low', 'medium' or 'high'");
}

void chat_read(Reading *reading) {
    Field body = reading->body;
    Conversation *conversation = reading->conversation;
    Request *request = reading->request;
    request->kind = PROMPT_CHAT;
    conversation_refuse_medium(conversation);
    generation_read(reading);
    images_add_salt(&request->images, span_of(&request->salt));
    bool included = field_flag(field_member(body, "include_reasoning"), true);
    reading->response->hides_reasoning =
        field_flag(field_find(body, "reasoning.exclude"), !included);
    AUTO_PUT json_object *variables = read_variables(reading);
    bool opens = read_ending(body, conversation);
    read_verbosity(reading->settings[SETTING_VERBOSITY], conversation);
    AUTO_PUT json_object *format = constraint_read(reading);
    if (field_ok(body)) {
        Buffer *out = &request->prompt;
        json_printf(out, "{");
        conversation_write(conversation, request->tools, out);
        cuts_plan(&request->cuts, (const MessageMark *)conversation->marks.data,
                  conversation->marks.length / sizeof(MessageMark), reading->model->context);
        json_printf(out, "'chat_template_kwargs':%s,", compact_json(variables).data);
        if (format)
            json_printf(out, "'response_format':%s,", compact_json(format).data);
        json_printf(out, "'add_generation_prompt':%s,", opens ? "true" : "false");
        json_printf(out, conversation->continues ? "'continue_final_message':true}" : "}");
    }
}

bool request_read_parsed(RequestReader *read, Field body, const Capabilities *model,
                         Request *request, Response *response) {
    Conversation conversation = conversation_new(model, &request->images);
    read(&(Reading){.body = body, model, request, response, &conversation});
    conversation_free(&conversation);
    return field_ok(body);
}

bool request_read(RequestReader *read, Span body, const Capabilities *model, Request *request,
                  Response *response, Fault *fault) {
    Field root;
    bool ok = field_parse(body, &root, fault) &&
              request_read_parsed(read, root, model, request, response);
    json_object_put(root.value);
    return ok;
}
