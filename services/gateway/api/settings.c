/* Finding the settings of a body, and the operator's presets for them. */
#include <limits.h>

#include "reading.h"

enum { MAX_SPELLINGS = 6 };

static const struct {
    const char *spellings[MAX_SPELLINGS + 1]; /* paths in a body; the first that is there wins */
    int preset_for;                           /* endpoints */
    const char *preset;                       /* its key, unless that is the first spelling */
} known[SETTING_COUNT] = {
    [SETTING_TEMPERATURE] = {{"temperature"}, ENDPOINTS_ALL, NULL},
    [SETTING_TOP_K] = {{"top_k"}, ENDPOINTS_ALL, NULL},
    [SETTING_TOP_P] = {{"top_p"}, ENDPOINTS_ALL, NULL},
    [SETTING_MIN_P] = {{"min_p"}, ENDPOINTS_ALL, NULL},
    [SETTING_REPETITION_PENALTY] = {{"repetition_penalty", "repeat_penalty"}, ENDPOINTS_ALL, NULL},
    [SETTING_PRESENCE_PENALTY] = {{"presence_penalty"}, ENDPOINTS_ALL, NULL},
    [SETTING_FREQUENCY_PENALTY] = {{"frequency_penalty"}, ENDPOINTS_ALL, NULL},
    [SETTING_LOGIT_BIAS] = {{"logit_bias"}, ENDPOINTS_ALL, NULL},
    [SETTING_SEED] = {{"seed", "random_seed"}, ENDPOINTS_ALL, NULL},
    [SETTING_STOP] = {{"stop", "stop_sequences"}, ENDPOINTS_ALL, NULL},
    [SETTING_MAX_TOKENS] = {{"max_output_tokens", "max_completion_tokens", "max_tokens",
                             "max_new_tokens", "n_predict"},
                            ENDPOINTS_ALL,
                            "max_tokens"},
    [SETTING_CHOICES] = {{"n", "n_cmpl"}, ENDPOINTS_OPENAI, NULL},
    [SETTING_STREAM_OPTIONS] = {{"stream_options"}, ENDPOINTS_OPENAI, NULL},
    [SETTING_LOGPROBS] = {{"logprobs"}, ENDPOINT_CHAT, NULL},
    [SETTING_TOP_LOGPROBS] = {{"top_logprobs"}, ENDPOINT_CHAT, NULL},
    [SETTING_VARIABLES] = {{"chat_template_kwargs"}, ENDPOINTS_CHATS, NULL},
    [SETTING_REASONING_EFFORT] = {{"reasoning_effort", "reasoning.effort"}, ENDPOINTS_CHATS, NULL},
    [SETTING_OUTPUT_EFFORT] = {.spellings = {"output_config.effort"}},
    [SETTING_THINKING] = {.spellings = {"enable_thinking", "reasoning.enabled", "think"}},
    [SETTING_THINKING_TYPE] = {.spellings = {"thinking.type"}},
    [SETTING_THINKING_BUDGET] = {{"thinking.budget_tokens", "reasoning.max_tokens",
                                  "thinking_budget", "thinking_token_budget",
                                  "reasoning_budget_tokens", "thinking_budget_tokens"},
                                 ENDPOINTS_CHATS,
                                 "thinking_token_budget"},
    [SETTING_PARALLEL_CALLS] = {{"parallel_tool_calls"}, ENDPOINTS_CHATS, NULL},
    [SETTING_TOOL_CHOICE] = {{"tool_choice"}, ENDPOINTS_CHATS, NULL},
    [SETTING_FORMAT] = {{"response_format", "text.format", "output_config.format", "output_format"},
                        ENDPOINTS_CHATS,
                        NULL},
    [SETTING_SCHEMA] = {.spellings = {"structured_outputs.json", "guided_json", "json_schema"}},
    [SETTING_REGEX] = {.spellings = {"structured_outputs.regex", "guided_regex", "regex"}},
    [SETTING_VERBOSITY] = {.spellings = {"verbosity", "text.verbosity"}},
};

/* Fields of OpenAI, Anthropic, vLLM, SGLang, llama.cpp, LM Studio and OpenRouter that would change
 * the response. Many clients send them by default, so each passes if it is null, "" or [], or has
 * one of its neutral values. A field that only tunes one of these, such as "mirostat_tau", needs no
 * row. */

#define USE_SCHEMA "give a JSON schema as the response format, or a 'structured_outputs.regex'"
#define USE_MESSAGE "put the text in a message"
#define USE_CHAT "use /v1/chat/completions"

static const Refusal refusals[] = {
    /* Samplers */
    {"typical_p", .neutral = "1"},
    {"top_a", .neutral = "0"},
    {"top_n_sigma", .neutral = "-1, 0"},
    {"tfs_z", .neutral = "1"},
    {"min_keep", .neutral = "0, 1"},
    {"mirostat", .neutral = "0"},
    {"xtc_probability", .neutral = "0"},
    {"dry_multiplier", .neutral = "0"},
    {"dynatemp_range", .neutral = "0"},
    {"adaptive_target", .neutral = "-1"},
    {"samplers", .neutral =
                     "\"edskypmxt\", \"edkypmxt\", [\"penalties\", \"dry\", \"top_n_sigma\", "
                     "\"top_k\", \"typ_p\", \"top_p\", \"min_p\", \"xtc\", \"temperature\"]"},
    {"do_sample", .neutral = "true", .advice = "set 'temperature' to 0"},
    {"use_beam_search", .neutral = "false"},
    {"length_penalty", .neutral = "1"},
    {"allowed_token_ids", .advice = "use 'logit_bias'"},
    {"bad_words", .advice = "use 'logit_bias'"},
    {"logits_processors", .neutral = NULL},
    {"custom_logit_processor", .neutral = NULL},
    {"vllm_xargs", .neutral = "{}"},
    {"watermarking", .neutral = "false"},
    {"watermark", .neutral = "{\"enabled\": false}"},

    /* Where the reply ends */
    {"stop_regex", .advice = "use 'stop'"},
    {"include_stop_str_in_output", .neutral = "false"},
    {"no_stop_trim", .neutral = "false"},
    {"repetition_detection", .neutral = "{}"},
    {"n_indent", .neutral = "0"},
    {"t_max_predict_ms", .neutral = "-1, 0"},

    /* Constraints that are neither a JSON Schema nor a regex */
    {"grammar", .advice = USE_SCHEMA},
    {"ebnf", .advice = USE_SCHEMA},
    {"structural_tag", .advice = USE_SCHEMA},
    {"guided_grammar", .advice = USE_SCHEMA},
    {"guided_choice", .advice = USE_SCHEMA},
    {"guided_whitespace_pattern", .neutral = NULL},
    {"structured_outputs.grammar", .advice = USE_SCHEMA},
    {"structured_outputs.choice", .advice = USE_SCHEMA},
    {"structured_outputs.structural_tag", .advice = USE_SCHEMA},
    {"structured_outputs.whitespace_pattern", .neutral = NULL},
    {"structured_outputs.disable_any_whitespace", .neutral = "false"},
    {"structured_outputs.disable_additional_properties", .neutral = "false"},

    /* The prompt */
    {"suffix", .neutral = NULL},
    {"documents", .advice = USE_MESSAGE},
    {"system", .endpoints = ENDPOINT_CHAT | ENDPOINT_RESPONSES, .advice = USE_MESSAGE},
    {"instructions", .endpoints = ENDPOINT_CHAT | ENDPOINT_MESSAGES, .advice = USE_MESSAGE},
    {"functions", .advice = "use 'tools'"},
    {"function_call", .neutral = "\"none\"", .advice = "use 'tool_choice'"},
    {"chat_template", .advice = "start the server with --chat-template"},
    {"generation_prompt", .neutral = NULL},
    {"task", .endpoints = ENDPOINT_CHAT},
    {"add_special_tokens", .neutral = "false", .endpoints = ENDPOINTS_CHATS},
    {"add_special_tokens", .neutral = "true", .endpoints = ENDPOINT_COMPLETIONS},
    {"add_special", .neutral = "true", .endpoints = ENDPOINT_COMPLETIONS},
    {"parse_special", .neutral = "true"},
    {"truncate_prompt_tokens", .neutral = "-1"},
    {"input_ids", .advice = "give the ids as the 'prompt' of /v1/completions"},
    {"prompt_embeds", .neutral = NULL},
    {"images", .advice = "send an image as a part of a chat's message"},
    {"image_data", .advice = "send an image as a part of a chat's message"},

    /* Reasoning */
    {"reasoning.mode", .neutral = "\"standard\""},
    {"reasoning.experimental", .neutral = "{}"},
    {"output_config.task_budget", .neutral = NULL},
    {"reasoning_budget_message", .neutral = NULL},
    {"reasoning_format", .neutral = "\"auto\", \"deepseek\", \"parsed\""},
    {"separate_reasoning", .neutral = "true"},

    /* Other weights, and work that a vendor's servers do */
    {"lora", .neutral = NULL},
    {"lora_path", .neutral = NULL},
    {"preset", .advice = "start the server with --request-defaults"},
    {"web_search_options", .advice = NO_TOOLS},
    {"mcp_servers", .advice = NO_TOOLS},
    {"plugins", .advice = NO_TOOLS},
    {"moderation", .neutral = NULL},
    {"compaction", .neutral = NULL},
    {"prompt_cache_options.prewarm", .neutral = "false"},

    /* Stored state */
    {"previous_response_id", .endpoints = ENDPOINTS_ALL & ~ENDPOINT_RESPONSES, .advice = NO_STATE},
    {"conversation", .advice = NO_STATE},
    {"prompt", .endpoints = ENDPOINT_RESPONSES, .advice = NO_STATE},
    {"background", .neutral = "false"},
    {"container", .advice = NO_STATE},
    {"thread", .advice = NO_STATE},
    {"resumption", .advice = NO_STATE},
    {"session_params", .neutral = "{}", .advice = NO_STATE},

    /* What the response holds */
    {"audio", .neutral = NULL},
    {"modalities", .neutral = "[\"text\"]"},
    {"echo", "false", ENDPOINTS_CHATS, "use /v1/completions"},
    {"skip_special_tokens", .neutral = "true"},
    {"n", "1", ENDPOINT_RESPONSES | ENDPOINT_MESSAGES, USE_CHAT},
    {"n_cmpl", "1", ENDPOINT_RESPONSES | ENDPOINT_MESSAGES, USE_CHAT},
    {"logprobs", "false, 0", ENDPOINT_RESPONSES | ENDPOINT_MESSAGES, USE_CHAT},
    {"top_logprobs", "0", ENDPOINT_RESPONSES | ENDPOINT_MESSAGES, USE_CHAT},
    {"top_logprobs", "0", ENDPOINT_COMPLETIONS, "give the number as 'logprobs'"},
    {"n_probs", .neutral = "0", .advice = "use 'logprobs'"},
    {"post_sampling_probs", .neutral = "false"},
    {"prompt_logprobs", .advice = "use 'echo' and 'logprobs' in /v1/completions"},
    {"logprob_token_ids", .neutral = NULL},
    {"return_tokens", .neutral = "false"},
    {"return_token_ids", .neutral = "false"},
    {"return_tokens_as_token_ids", .neutral = "false"},
    {"return_prompt_token_ids", .neutral = "false"},
    {"return_prompt_text", .neutral = "false"},
    {"return_hidden_states", .neutral = "false"},
    {"response_fields", .neutral = NULL},
    {"with_pieces", .neutral = "false"},
};

static bool is_neutral(Field field, const char *neutral) {
    if (field_is_empty(field))
        return true;
    AUTO_FREE char *text = xasprintf("[%s]", neutral ? neutral : "");
    AUTO_PUT json_object *values = json_tokener_parse(text);
    REQUIRE(values);
    bool found = false;
    for (size_t i = 0; i < json_count(values) && !found; i++) {
        json_object *value = json_object_array_get_idx(values, i);
        found = json_is_number(value) && json_is_number(field.value) /* 1.0 is 1 */
                    ? json_object_get_double(value) == json_object_get_double(field.value)
                    : json_object_equal(value, field.value);
    }
    return found;
}

void refusal_check(Field body, const Refusal *row) {
    Field field = field_find(body, row->path);
    if (is_neutral(field, row->neutral))
        return;
    if (row->advice)
        field_unsupported(field, "is not supported: %s", row->advice);
    else if (row->neutral)
        field_unsupported(field, "is not supported; leave it out or set it to %.*s",
                          (int)strcspn(row->neutral, ","), row->neutral);
    else
        field_unsupported(field, "is not supported; leave it out");
}

/* Leaves the setting alone if the object has none of its spellings. */
static void find_setting(Reading *reading, Field object, Setting setting) {
    for (const char *const *path = known[setting].spellings; *path; path++) {
        Field field = field_find(object, *path);
        if (field.value) {
            reading->settings[setting] = field;
            reading->is_preset[setting] = false;
            return;
        }
    }
}

static const char *preset_key(Setting setting) {
    return known[setting].preset ? known[setting].preset : known[setting].spellings[0];
}

void priority_read(const Reading *reading) {
    reading->request->priority =
        field_int(field_member(reading->body, "priority"), INT32_MIN, INT32_MAX, 0);
}

void settings_find(Reading *reading, Endpoint endpoint) {
    reading->endpoint = endpoint;
    priority_read(reading);
    for (const Refusal *row = refusals; row < refusals + COUNT_OF(refusals); row++)
        if (!row->endpoints || (row->endpoints & endpoint))
            refusal_check(reading->body, row);
    for (Setting setting = 0; setting < SETTING_COUNT; setting++) {
        Field *field = &reading->settings[setting];
        *field = field_member(reading->body, preset_key(setting));
        if (known[setting].preset_for & endpoint)
            field->value = json_member(reading->model->presets, preset_key(setting));
        reading->is_preset[setting] = field->value;
        find_setting(reading, reading->body, setting);
    }
}

void settings_update(Reading *reading, Field item) {
    find_setting(reading, item, SETTING_REASONING_EFFORT);
    find_setting(reading, item, SETTING_OUTPUT_EFFORT);
    find_setting(reading, item, SETTING_FORMAT);
}

/* Presets */

/* Reads a request that sets nothing itself. */
static bool try_out(Capabilities model, Error *error) {
    static const char body[] =
        "{\"messages\": [{\"role\": \"user\"}], \"tools\": [{\"function\": {\"name\": \"f\"}}]}";
    model.takes_tools = true;
    Fault fault;
    AUTO(request_free) Request request = {0};
    AUTO(response_free) Response response = {.dialect = &openai_dialect};
    return request_read(openai_read_chat, span_of_text(body), &model, &request, &response,
                        &fault) ||
           error_set(error, "--request-defaults: %s", fault.error.text);
}

static bool is_preset_key(const char *key) {
    for (Setting setting = 0; setting < SETTING_COUNT; setting++)
        if (known[setting].preset_for && strcmp(preset_key(setting), key) == 0)
            return true;
    return false;
}

static bool check_keys(json_object *presets, Error *error) {
    json_object_object_foreach(presets, key, value) {
        (void)value;
        if (is_preset_key(key))
            continue;
        AUTO(buffer_free) Buffer keys = {0};
        for (Setting setting = 0; setting < SETTING_COUNT; setting++)
            if (known[setting].preset_for)
                buffer_printf(&keys, "%s%s", setting ? ", " : "", preset_key(setting));
        return error_set(error, "--request-defaults can't set '%.64s'; it takes %s", key,
                         keys.data);
    }
    return true;
}

json_object *presets_parse(const char *text, Error *error) {
    Field root;
    Fault fault;
    bool ok = field_parse(span_of_text(text), &root, &fault) ||
              error_set(error, "--request-defaults must be a JSON object, such as {\"top_k\": 20}");
    Capabilities any = {.vocab_limit = INT_MAX, .defaults = &(Sampling){0}, .presets = root.value};
    if (ok && check_keys(root.value, error) && try_out(any, error))
        return root.value;
    json_object_put(root.value);
    return NULL;
}

bool presets_describe(const Capabilities *model, Buffer *out, Error *error) {
    const Sampling *own = model->defaults;
    const double checkpoint[] = {
        [SETTING_TEMPERATURE] = own->temperature,
        [SETTING_TOP_K] = own->top_k,
        [SETTING_TOP_P] = own->top_p,
        [SETTING_MIN_P] = own->min_p,
        [SETTING_REPETITION_PENALTY] = own->repetition_penalty,
        [SETTING_PRESENCE_PENALTY] = own->presence_penalty,
        [SETTING_FREQUENCY_PENALTY] = own->frequency_penalty,
    };
    for (Setting setting = 0; setting < SETTING_COUNT; setting++) {
        const char *key = preset_key(setting);
        json_object *preset = json_member(model->presets, key);
        if (setting < COUNT_OF(checkpoint))
            buffer_printf(out, "%s%s %g", setting ? ", " : "", key,
                          json_number(model->presets, key, checkpoint[setting]));
        else if (preset)
            buffer_printf(out, ", %s %s", key, compact_json(preset).data);
    }
    return try_out(*model, error);
}
