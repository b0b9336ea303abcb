/* The rules that hold in every dialect. */
#include "base/memory.h"
#include "dialects.h"
#include "services/gateway/api/reading.h"

/* In `call` and `result`, the first $ stands for an id and the second for content. */
static const struct {
    const Dialect *dialect;
    RequestReader *read;
    const char *history, *call, *result;
} dialects[] = {
    {&openai_dialect, openai_read_chat, "messages",
     "{'role': 'assistant', 'tool_calls': [{'id': '$', 'function': {'name': 'f'}}]}",
     "{'role': 'tool', 'tool_call_id': '$', 'content': $}"},
    {&responses_dialect, responses_read, "input",
     "{'type': 'function_call', 'call_id': '$', 'name': 'f'}",
     "{'type': 'function_call_output', 'call_id': '$', 'output': $}"},
    {&anthropic_dialect, anthropic_read_message, "messages",
     "{'role': 'assistant', 'content': [{'type': 'tool_use', 'id': '$', 'name': 'f'}]}",
     "{'role': 'user', 'content': [{'type': 'tool_result', 'tool_use_id': '$', 'content': $}]}"},
    {&openai_dialect, openai_read_completion, .history = "messages"},
};

enum { CHATS = 3, ALL = COUNT_OF(dialects) };

#define HI "{'role': 'user', 'content': 'hi'}"

static int dialect;

/* Picks the dialect of a test's run, and gives the number of its case. */
static int case_of(int run, int count) {
    dialect = run % count;
    return run / count;
}

static bool reads(const char *history, const char *fields) {
    char *body = xasprintf("{%s'%s': [%s]%s%s}", dialect < CHATS ? "" : "'prompt': 'hi', ",
                           dialects[dialect].history, history, *fields ? ", " : "", fields);
    bool ok = trial_read(dialects[dialect].dialect, dialects[dialect].read, body);
    free(body);
    return ok;
}

static const char *prompt_of(const char *history, const char *fields) {
    ck_assert_msg(reads(history, fields), "%s", trial.fault.error.text);
    return trial_prompt();
}

static void preset(const char *text) {
    Error error;
    ck_assert_msg(trial_model.presets = presets_parse(text, &error), "%s", error.text);
}

/* Results */

static void add_item(Buffer *history, const char *form, const char *id, const char *content) {
    buffer_add_byte(history, ',');
    for (const char *value = id; *form; form++) {
        if (*form != '$') {
            buffer_add_byte(history, *form);
            continue;
        }
        buffer_add_text(history, value);
        value = content;
    }
}

/* The contents of the prompt's tool messages, each followed by a bar. */
static const char *results_of(Buffer *history) {
    static Buffer contents;
    prompt_of(history->data, "");
    buffer_free(history);
    json_object *prompt = json_tokener_parse(trial.request.prompt.data);
    json_object *messages = json_member(prompt, "messages");
    for (size_t i = 0; i < json_count(messages); i++) {
        json_object *message = json_object_array_get_idx(messages, i);
        if (strcmp(json_text(message, "role", ""), "tool") == 0)
            buffer_printf(&contents, "%s|", json_text(message, "content", ""));
    }
    json_object_put(prompt);
    for (size_t i = 0; i < contents.length; i++)
        contents.data[i] = contents.data[i] == '"' ? '\'' : contents.data[i];
    return buffer_text(&contents);
}

/* Each letter is an id, and - is none. A result's content is its place among those sent. */
static const struct {
    const char *calls, *results, *shown;
} rounds[] = {
    {"abc", "abc", "0|1|2|"}, {"abc", "cab", "1|2|0|"}, {"abc", "ca", "1|[no result]|0|"},
    {"abc", "a", "0|"},       {"aab", "baa", "1|2|0|"}, {"ab", "xy", "0|1|"},
    {"ab", "--", "0|1|"},     {"ab", "b-", "1|0|"},     {"ab", "xaa", "1|[no result]|0|2|"},
};

TEST_EACH(results_stand_in_the_places_of_their_calls, CHATS *COUNT_OF(rounds)) {
    int i = case_of(_i, CHATS);
    Buffer history = {0};
    buffer_add_text(&history, HI);
    for (const char *id = rounds[i].calls; *id; id++)
        add_item(&history, dialects[dialect].call, (char[]){*id, 0}, "");
    for (const char *id = rounds[i].results; *id; id++)
        add_item(&history, dialects[dialect].result, (char[]){*id == '-' ? 0 : *id, 0},
                 (char[]){'\'', (char)('0' + (id - rounds[i].results)), '\'', 0});
    ck_assert_str_eq(results_of(&history), rounds[i].shown);
}

TEST_EACH(an_id_is_looked_for_only_in_the_turn_before_it, CHATS) {
    case_of(_i, CHATS);
    Buffer history = {0};
    buffer_add_text(&history, HI);
    add_item(&history, dialects[dialect].call, "a", "");
    buffer_add_text(&history, "," HI);
    add_item(&history, dialects[dialect].call, "a", "");
    add_item(&history, dialects[dialect].result, "a", "'late'");
    assert_contains(prompt_of(history.data, ""), "'content':'late','tool_call_id':'a'}]");
    buffer_free(&history);
}

/* As sent, and as shown if that differs. */
static const char *const contents[][2] = {
    {"[{'type':'file','name':'a.c'}]", NULL},
    {"[{'type':'file','file':{'name':'a.c'},'mimeType':'text/x-c'}]", NULL},
    {"[{'type':'dir','name':'src'},{'type':'text','text':'a'}]", NULL},
    {"[{'type':'text','text':'a','line':3}]", NULL},
    {"[{'type':'text','name':'title'}]", NULL},
    {"[{'type':'image','url':'a.png'},{'type':'document','source':'wiki'}]", NULL},
    {"[{'type':'reasoning','text':'a'},{'type':'search_result','content':'b'}]", NULL},
    {"{'type':'text','text':'a','size':1}", NULL},
    {"[1,null,'a']", NULL},
    {"[{'type':'text','text':'a','cache_control':{}},{'type':'input_text','text':'b'}]", "ab"},
    {"[{'type':'file','file':{'file_data':'AA'}},{'type':'input_image','image_url':'x'}]",
     "[file omitted][image omitted]"},
    {"[{'type':'image','data':'AA','mimeType':'image/png'},{'type':'dir'}]",
     "[image omitted]{'type':'dir'}"},
};

TEST_EACH(a_result_is_read_as_parts_only_if_it_has_their_shape, CHATS *COUNT_OF(contents)) {
    const char *const *content = contents[case_of(_i, CHATS)];
    Buffer history = {0};
    buffer_add_text(&history, HI);
    add_item(&history, dialects[dialect].call, "a", "");
    add_item(&history, dialects[dialect].result, "a", content[0]);
    char *expected = xasprintf("%s|", content[1] ? content[1] : content[0]);
    ck_assert_str_eq(results_of(&history), expected);
    free(expected);
}

/* Messages */

static const char *const media[][3] = {
    {"image_url", "an image", "[image omitted]"}, {"input_image", "an image", "[image omitted]"},
    {"image", "an image", "[image omitted]"},     {"input_audio", "audio", "[audio omitted]"},
    {"video_url", "a video", "[video omitted]"},  {"file", "a file", "[file omitted]"},
    {"input_file", "a file", "[file omitted]"},   {"document", "a document", "[document omitted]"},
};

TEST_EACH(a_medium_is_refused_in_the_newest_user_message_and_noted_before, CHATS *COUNT_OF(media)) {
    const char *const *medium = media[case_of(_i, CHATS)];
    char *place = xasprintf("%s[1].content[1]", dialects[dialect].history);
    Buffer history = {0};
    buffer_printf(&history, HI ", {'role': 'user', 'content': ['See:', {'type': '%s'}]}",
                  medium[0]);
    for (int answered = 0; answered < 2; answered++) {
        ck_assert(!reads(history.data, ""));
        trial.response.dialect->write_fault(&trial.fault, &trial.out);
        ck_assert_int_eq(fault_names[trial.fault.kind].status, 400);
        assert_contains(trial.out.data, place);
        assert_contains(trial.out.data, medium[1]);
        add_item(&history, dialects[dialect].call, "a", "");
        add_item(&history, dialects[dialect].result, "a", "'ok'");
    }
    buffer_add_text(&history, "," HI);
    assert_contains(prompt_of(history.data, ""), medium[2]);
    buffer_free(&history);
    free(place);
}

TEST_EACH(the_billing_line_is_dropped_and_nothing_else, CHATS) {
    case_of(_i, CHATS);
    const char *system = "'messages':[{'role':'system','content':'Be brief.'}";
    assert_contains(prompt_of("{'role': 'system', 'content': [{'type': 'text', 'text': "
                              "'x-anthropic-billing-header: cch=1;'}, {'type': 'text', 'text': "
                              "'Be brief.'}]}," HI,
                              ""),
                    system);
    assert_contains(
        prompt_of(
            "{'role': 'system', 'content': 'x-anthropic-billing-header: cch=2;\\nBe brief.'}," HI,
            ""),
        system);
}

/* Settings */

#define SCHEMA "{'enum':[1]}"
#define NAMED "'name':'n','description':'d','schema':" SCHEMA

/* Fields, and the prompt's "response_format". */
static const char *const formats[][2] = {
    {"'response_format': {'type': 'json_schema', 'json_schema': {'strict': true, " NAMED "}}",
     "{" NAMED "}"},
    {"'text': {'format': {'type': 'json_schema', " NAMED "}}", "{" NAMED "}"},
    {"'output_config': {'format': {'type': 'json_schema', 'schema': " SCHEMA "}}",
     "{'schema':" SCHEMA "}"},
    {"'response_format': {'type': 'json_object', 'schema': " SCHEMA "}", "{'schema':" SCHEMA "}"},
    {"'guided_json': " SCHEMA, "{'schema':" SCHEMA "}"},
    {"'json_schema': '{\\'enum\\':[1]}'", "{'schema':" SCHEMA "}"},
    {"'structured_outputs': {'json': " SCHEMA ", 'regex': null}", "{'schema':" SCHEMA "}"},
    {"'structured_outputs': {'json_object': true}", "{}"},
    {"'response_format': {'type': 'json_object'}", "{}"},
};

TEST_EACH(a_format_is_enforced_and_shown_to_the_model, ALL *COUNT_OF(formats)) {
    const char *const *format = formats[case_of(_i, ALL)];
    preset("{\"response_format\": {\"type\": \"json_object\", \"schema\": {\"const\": 2}}}");
    char *shown = xasprintf("'response_format':%s,", format[1]);
    const char *prompt = prompt_of(HI, format[0]);
    if (dialect < CHATS)
        assert_contains(prompt, shown);
    else
        ck_assert_str_eq(prompt, "hi");
    ck_assert_str_eq(trial_constraint(), strlen(format[1]) > 2 ? "{'schema':" SCHEMA "}"
                                                               : "{'schema':{'type':'object'}}");
    assert_lacks(prompt_of(HI, "'response_format': {'type': 'text'}"), "response_format");
    free(shown);
}

/* Fields, and a part of the prompt or the constraint. */
static const char *const spellings[][2] = {
    {"'reasoning_effort': 'none'", "'enable_thinking':false"},
    {"'reasoning_effort': 'minimal'", "'reasoning_effort':'minimal','enable_thinking':true"},
    {"'reasoning': {'effort': 'xhigh'}", "'reasoning_effort':'xhigh','enable_thinking':true"},
    {"'output_config': {'effort': 'max'}", "'reasoning_effort':'max'"},
    {"'reasoning_effort': 'high', 'chat_template_kwargs': {'enable_thinking': false}",
     "'enable_thinking':false"},
    {"'reasoning': {'enabled': false, 'effort': 'low'}", "'enable_thinking':false"},
    {"'reasoning': {'max_tokens': 7}", "'enable_thinking':true"},
    {"'enable_thinking': true", "'enable_thinking':true"},
    {"'reasoning': {'max_tokens': 0, 'effort': 'low'}", "'enable_thinking':false"},
    {"'think': false", "'enable_thinking':false"},
    {"'thinking': {'type': 'disabled'}", "'enable_thinking':false"},
    {"'preserve_thinking': false", "'preserve_thinking':false"},
    {"'reasoning': {'max_tokens': 7}", "{'thinking_budget':7}"},
    {"'thinking': {'type': 'enabled', 'budget_tokens': 7}", "{'thinking_budget':7}"},
    {"'thinking_budget_tokens': 7", "{'thinking_budget':7}"},
    {"'reasoning_budget_tokens': 7", "{'thinking_budget':7}"},
    {"'verbosity': 'low'",
     "[{'role':'system','content':'Keep your answers brief.'},{'role':'user'"},
    {"'text': {'verbosity': 'high'}", "detailed"},
};

TEST_EACH(each_spelling_of_a_chats_setting_works, CHATS *COUNT_OF(spellings)) {
    const char *const *spelling = spellings[case_of(_i, CHATS)];
    const char *prompt = prompt_of(HI, spelling[0]);
    assert_contains(strstr(spelling[1], "budget") ? trial_constraint() : prompt, spelling[1]);
}

TEST_EACH(each_spelling_of_a_samplers_setting_works, ALL) {
    case_of(_i, ALL);
    const Request *request = &trial.request;
    prompt_of(HI,
              "'repeat_penalty': 1.5, 'n_predict': 9, 'stop_sequences': ['a'], 'random_seed': 4");
    ck_assert(request->sampling.repetition_penalty == 1.5f && request->sampling.seed == 4);
    ck_assert(request->max_tokens == 9 && request->stops.count == 1);
    prompt_of(HI, "'max_tokens': -1, 'seed': -1, 'stop': 'a'");
    ck_assert(request->max_tokens == 0 && request->stops.count == 1);
    uint64_t seed = request->sampling.seed;
    prompt_of(HI, "'seed': -1");
    ck_assert(request->sampling.seed != seed);
}

TEST_EACH(the_checkpoints_sampling_stays_where_a_request_sets_only_some, ALL) {
    case_of(_i, ALL);
    trial_model.defaults =
        &(Sampling){.top_k = 40, .presence_penalty = 1.5f, .frequency_penalty = 1};
    prompt_of(HI, "'temperature': 2, 'frequency_penalty': 0");
    const Sampling *sampling = &trial.request.sampling;
    ck_assert(sampling->top_k == 40 && sampling->presence_penalty == 1.5f);
    ck_assert(sampling->frequency_penalty == 0);
}

TEST_EACH(any_spelling_beats_the_operators_default, CHATS) {
    case_of(_i, CHATS);
    preset(
        "{\"repetition_penalty\": 2, \"thinking_token_budget\": 9, \"reasoning_effort\": \"none\","
        "\"n\": 2, \"logprobs\": true, \"seed\": 3, \"tool_choice\": \"required\"}");
    assert_contains(prompt_of(HI, "'repeat_penalty': 1, 'reasoning': {'max_tokens': 7}"),
                    "'enable_thinking':true");
    ck_assert_str_eq(trial_constraint(), "{'thinking_budget':7}");
    const Request *request = &trial.request;
    ck_assert(request->sampling.repetition_penalty == 1 && request->sampling.seed == 3);
    bool has_choices = dialects[dialect].dialect == &openai_dialect;
    ck_assert(request->choices == 1 + has_choices && request->logprobs == has_choices);
}

TEST_EACH(reasoning_is_left_out_when_asked, 4 * CHATS) {
    static const char *const ways[] = {
        "'include_reasoning': false", "'reasoning': {'exclude': true}",
        "'include_reasoning': false, 'stream': true", "'include_reasoning': true"};
    int way = case_of(_i, CHATS);
    prompt_of(HI, ways[way]);
    const char *out = reply_of(FINISH_STOP, "RSECRET", "TOK");
    assert_contains(out, "'OK'");
    ck_assert(!strstr(out, "SECRET") == (way < 3));
}

/* Fields, and the one that is blamed. */
static const char *const refused[][2] = {
    {"'typical_p': 0.9", "typical_p"},
    {"'mirostat': 2", "mirostat"},
    {"'top_a': 0.1", "top_a"},
    {"'samplers': ['top_k']", "samplers"},
    {"'repeat_penalty': 1.1, 'repeat_last_n': 64", "repeat_last_n"},
    {"'bad_words': ['a']", "bad_words"},
    {"'n_indent': 5", "n_indent"},
    {"'best_of': 2", "best_of"},
    {"'no_stop_trim': true", "no_stop_trim"},
    {"'regex': '(a'", "regex"},
    {"'guided_regex': ['a']", "guided_regex"},
    {"'structured_outputs': {'regex': 'a', 'json_object': true}", "structured_outputs.regex"},
    {"'structured_outputs': {'choice': ['a']}", "structured_outputs.choice"},
    {"'structured_outputs': 'json'", "structured_outputs"},
    {"'guided_json': '{'", "guided_json"},
    {"'json_schema': 1", "json_schema"},
    {"'chat_template': '{{ 1 }}'", "chat_template"},
    {"'truncate_prompt_tokens': 10", "truncate_prompt_tokens"},
    {"'skip_special_tokens': false", "skip_special_tokens"},
    {"'reasoning': {'mode': 'pro'}", "reasoning.mode"},
    {"'reasoning': 'high'", "reasoning"},
    {"'web_search_options': {}", "web_search_options"},
    {"'plugins': [{'id': 'web'}]", "plugins"},
    {"'mcp_servers': [{'name': 'a'}]", "mcp_servers"},
    {"'lora_path': 'a'", "lora_path"},
    {"'previous_response_id': 'resp_1'", "previous_response_id"},
};

TEST_EACH(a_field_that_cannot_be_honoured_is_refused_by_name, ALL *COUNT_OF(refused)) {
    const char *const *fields = refused[case_of(_i, ALL)];
    ck_assert(!reads(HI, fields[0]));
    ck_assert_str_eq(trial.fault.field, fields[1]);
    assert_contains(trial.fault.error.text, fields[1]);
}

TEST_EACH(neutral_values_and_fields_without_effect_change_nothing, ALL) {
    case_of(_i, ALL);
    char *plain = xstrdup(prompt_of(HI, ""));
    ck_assert_str_eq(
        prompt_of(HI, "'typical_p': 1.0, 'mirostat': 0, 'mirostat_tau': 5, 'top_n_sigma': -1,"
                      "'dry_multiplier': 0.0, 'repeat_last_n': 64, 'samplers': 'edkypmxt', 'n': 1,"
                      "'grammar': '', 'json_schema': '', 'stop_token_ids': [], 'logit_bias': [],"
                      "'lora_path': null, 'skip_special_tokens': true, 'separate_reasoning': true,"
                      "'no_stop_trim': false, 'logprobs': false, 'top_logprobs': 0,"
                      "'modalities': ['text'], 'verbosity': 'medium', 'cache_prompt': true,"
                      "'reasoning': {'summary': 'auto'}, 'store': false, 'truncation': 'auto',"
                      "'user': 'u', 'metadata': {}, 'provider': {'sort': 'price'}, 'ttl': 60"),
        plain);
    ck_assert(!trial.request.constraint);
    free(plain);
}
