#include <math.h>

#include "base/memory.h"
#include "services/gateway/api/reading.h"
#include "tests/unit/unit.h"

#define USER "'messages': [{'role': 'user', 'content': 'hi'}]"
#define TOOL "'tools': [{'type': 'function', 'function': {'name': 'f'}}]"
#define JSON_MODE "'response_format': {'type': 'json_object'}"
#define MESSAGE(members) "{'messages': [{" members "}]}"

static const Sampling defaults = {
    .temperature = 0.5f, .top_k = 20, .top_p = 0.75f, .repetition_penalty = 1};
static Capabilities model = {256, 100, true, &defaults, .call_format = CALL_FORMAT_XML};
static Request request;
static Response response;
static Fault fault;
static Buffer out;

/* The JSON of this file has ' for ". The result lasts until the next call. */
static const char *requoted(const char *text) {
    static Buffer json;
    buffer_truncate(&json, 0);
    for (; *text; text++)
        buffer_add_byte(&json, *text == '\'' ? '"' : *text);
    return buffer_text(&json);
}

#define assert_has_json(text, part) assert_contains(text, requoted(part))

static bool read_with(RequestReader *read, const char *text) {
    request_free(&request);
    response_free(&response);
    response = (Response){.dialect = &openai_dialect, .model = "m"};
    return request_read(read, span_of_text(requoted(text)), &model, &request, &response, &fault);
}

TEST(sampling_starts_from_the_checkpoints_defaults) {
    ck_assert(read_with(openai_read_chat,
                        "{" USER ", 'top_k': -1, 'top_p': null, 'seed': -2, 'min_p': 0.25, 'n': 1,"
                        "'logit_bias': {'99': -100}, 'stop': ['a', ''], 'max_tokens': 5,"
                        "'max_completion_tokens': 1e12, 'logprobs': false, 'unheard_of': 1,"
                        "'response_format': {'type': 'text'}}"));
    const Sampling *sampling = &request.sampling;
    ck_assert(sampling->temperature == 0.5f && sampling->top_p == 0.75f);
    ck_assert(sampling->top_k == 0 && sampling->min_p == 0.25f && sampling->seed == (uint64_t)-2);
    ck_assert(sampling->logit_bias_count == 1 && sampling->logit_bias[0].token == 99);
    ck_assert(request.stops.count == 1 && request.max_tokens == INT32_MAX);
}

TEST(messages_are_flattened_and_otherwise_left_alone) {
    ck_assert(
        read_with(openai_read_chat,
                  "{'messages': [{'role': 'tool', 'content': [{'type': 'text', 'text': 'a\\u0000'},"
                  "{'type': 'image_url'}, {'type': 'text', 'text': 'b/\\ud83d'}]},"
                  "{'role': 'assistant', 'reasoning': 'hm', 'tool_calls': null}],"
                  "'tools': [{'function': {'name': 'f', 'parameters': {'z': 1.10, 'a': 1e3}}}]}"));
    assert_has_json(request.prompt.data, "'content':'a\\u0000[image omitted]b/\xEF\xBF\xBD'");
    assert_has_json(request.prompt.data,
                    "{'role':'assistant','content':'','reasoning_content':'hm'}");
    assert_has_json(request.prompt.data, "{'z':1.10,'a':1e3}");
}

TEST(tools_reach_the_prompt_only_when_they_may_be_called) {
    ck_assert(read_with(openai_read_chat, "{" USER ", " TOOL ", 'parallel_tool_calls': false}"));
    ck_assert(request.tools && request.one_call && strstr(request.prompt.data, "tools"));
    ck_assert(read_with(openai_read_chat, "{" USER ", " TOOL ", 'tool_choice': 'none'}"));
    ck_assert(!request.tools && !strstr(request.prompt.data, "tools"));
    model.takes_tools = false;
    ck_assert(!read_with(openai_read_chat, "{" USER ", " TOOL "}"));
    assert_contains(fault.error.text, "no place for tools");
}

TEST(a_format_is_not_shown_when_only_a_call_can_follow) {
    ck_assert(read_with(openai_read_chat, "{" USER ", " TOOL ", " JSON_MODE "}"));
    assert_contains(request.prompt.data, "response_format");
    ck_assert(read_with(openai_read_chat,
                        "{" USER ", " TOOL ", " JSON_MODE ", 'tool_choice': 'required'}"));
    ck_assert(!strstr(request.prompt.data, "response_format"));
}

TEST(a_prompt_is_text_or_ids_perhaps_in_a_list_of_one) {
    ck_assert(read_with(openai_read_completion, "{'prompt': ['a']}"));
    ck_assert(request.kind == PROMPT_TEXT && request.max_tokens == 16);
    ck_assert(read_with(openai_read_completion, "{'prompt': [[0, 99]]}"));
    ck_assert(request.kind == PROMPT_IDS && request.ids.count == 2 && request.ids.ids[1] == 99);
}

TEST(whole_numbers_beyond_64_bits_keep_their_digits) {
    const char *numbers =
        "[18446744073709551616,-9223372036854775809,18446744073709551615,"
        "123456789012345678901234567890,0.123456789012345678901234567890,"
        "1e-000000000000000000000001,123456789012345678901.5,'\\'99999999999999999999999']";
    char *body =
        xasprintf("{" USER ", 'chat_template_kwargs': {'x': %s}, 'seed': 18446744073709551614,"
                  "'max_tokens': 99999999999999999999999}",
                  numbers);
    ck_assert(read_with(openai_read_chat, body));
    assert_has_json(request.prompt.data, numbers);
    ck_assert(request.sampling.seed == UINT64_MAX - 1 && request.max_tokens == INT32_MAX);
    free(body);
}

#define ASSISTANT "'role': 'assistant', "
static const char *const histories[][2] = {
    {MESSAGE("'role': 'user'"), "{'role':'user','content':''}"},
    {MESSAGE("'role': 'user', 'content': []"), "'content':''"},
    {MESSAGE("'role': 'user', 'content': ['a', null, {'text': 'b'}, {'type': 'text'}]"),
     "'content':'ab'"},
    {MESSAGE("'role': 'user', 'content': {'type': 'input_text', 'text': 'a'}"), "'content':'a'"},
    {MESSAGE("'role': 'system', 'content': [{'type': 'input_audio'}, {'type': 'file'}]"),
     "'[audio omitted][file omitted]'"},
    {MESSAGE("'role': 'function', 'content': {'rows': [1]}"),
     "{'role':'tool','content':'{\\'rows\\':[1]}'}"},
    {MESSAGE("'role': 'tool', 'content': ['a', 'b']"), "'content':'[\\'a\\',\\'b\\']'"},
    {MESSAGE("'role': 'tool', 'content': 7"), "'content':'7'"},
    {MESSAGE(ASSISTANT "'refusal': 'no'"), "'content':'no'"},
    {MESSAGE(ASSISTANT "'content': '', 'reasoning_content': '', 'reasoning': 'hm'"),
     "'content':'','reasoning_content':'hm'}"},
    {MESSAGE(ASSISTANT "'reasoning': 'hm', 'reasoning_details': [{'text': 'hm'}]"),
     "'content':'','reasoning_content':'hm'}"},
    {MESSAGE(ASSISTANT
             "'thinking_blocks': [{'thinking': 'h', 'signature': 'x'}, {'thinking': 'm'}]"),
     "'reasoning_content':'hm'}"},
    {MESSAGE(ASSISTANT "'content': [{'type': 'thinking', 'thinking': [{'text': 'hm'}]}, 'a']"),
     "'content':'a','reasoning_content':'hm'}"},
    {MESSAGE(ASSISTANT "'content': 'a', 'reasoning_content': 7, 'tool_calls': [null]"),
     "'content':'a'}"},
    {MESSAGE(ASSISTANT
             "'tool_calls': [{'type': 'functionfunction', 'function': {'arguments': [1]}}]"),
     "[{'type':'function','function':{'name':'','arguments':[1]}}]"},
    {MESSAGE(ASSISTANT "'tool_calls': [{'type': 'custom', 'custom': {'name': 'f', 'input': 'x'}}]"),
     "[{'type':'function','function':{'name':'f','arguments':{'input':'x'}}}]"},
    {MESSAGE(ASSISTANT "'function_call': {'name': 'f', 'arguments': '{'}"),
     "'tool_calls':[{'type':'function','function':{'name':'f','arguments':'{'}}]"},
    {MESSAGE(ASSISTANT "'content': 'a', 'prefix': true"),
     "'add_generation_prompt':false,'continue_final_message':true"},
    {MESSAGE(ASSISTANT "'content': 'a', 'partial': true"), "'continue_final_message':true"},
    {MESSAGE(ASSISTANT "'content': 'a', 'reasoning_content': ''"), "'reasoning_content':''"},
    {MESSAGE("'role': 'user', 'name': 'Ann'"), "'name':'Ann'"},
    {MESSAGE("'role': 'system', 'tools': [{'function': {'name': 'f'}}]"),
     "'tools':[{'function':{'name':'f'}}]"},
    /* Calls in messages of their own, with a result that comes after the user's words. */
    {"{'messages': [{" ASSISTANT "'tool_calls': [{'id': '1', 'function': {}}]},"
     "{" ASSISTANT "'tool_calls': [{'id': '2', 'function': {}}]},"
     "{'role': 'tool', 'tool_call_id': '2'}, {'role': 'user'}, {'role': 'tool', 'tool_call_id': "
     "'1'}]}",
     "'tool_call_id':'1'},{'role':'tool','content':'','tool_call_id':'2'},{'role':'user'"},
    {"{'messages': [{" ASSISTANT
     "'tool_calls': [{'function': {'name': 'f'}}, {'function': {'name': 'g'}}]},"
     "{'role': 'function', 'name': 'g'}, {'role': 'function', 'name': 'f'}]}",
     "'name':'f'},{'role':'tool','content':'','name':'g'}]"},
};

TEST_EACH(a_history_as_clients_send_it_is_served, COUNT_OF(histories)) {
    ck_assert_msg(read_with(openai_read_chat, histories[_i][0]), "%s", fault.error.text);
    assert_has_json(request.prompt.data, histories[_i][1]);
}

#define TWO_TOOLS(more)                                                                            \
    "'tools': [{'type': 'web_search'}, {'function': {'name': 'f', 'parameters': {}}},"             \
    "{'function': {'name': 'g', 'parameters': {}" more "}}]"
#define FREE(name) "{'name':'" name "','strict':false}"
#define ENFORCED(name, strict) "{'name':'" name "','parameters':{},'strict':" strict "}"
#define CALLS(mode, one) "'call_format':'xml','calls':'" mode "','one_call':" one ",'tools':"

static const char *const constraints[][2] = {
    {TWO_TOOLS("") ", 'parallel_tool_calls': false, 'thinking_budget': -1", "null"},
    {TWO_TOOLS(", 'strict': true") ", 'tool_choice': 'none'", "null"},
    {TWO_TOOLS(", 'strict': true"),
     "{" CALLS("auto", "false") "[" FREE("f") "," ENFORCED("g", "true") "]}"},
    {TWO_TOOLS("") ", 'tool_choice': 'required'",
     "{" CALLS("required", "false") "[" ENFORCED("f", "false") "," ENFORCED("g", "false") "]}"},
    {TWO_TOOLS("") ", 'tool_choice': {'function': {'name': 'g'}}",
     "{" CALLS("required", "true") "[" ENFORCED("g", "false") "]}"},
    {TWO_TOOLS("") ", 'tool_choice': {'type': 'allowed_tools', 'allowed_tools': {'mode': 'auto', "
                   "'tools': [{'function': {'name': 'f'}}]}}",
     "{" CALLS("auto", "false") "[" FREE("f") "]}"},
    {TOOL ", " JSON_MODE, "{'schema':{'type':'object'}," CALLS("auto", "false") "[" FREE("f") "]}"},
    {"'response_format': {'type': 'json_schema', 'json_schema': {'schema': {'enum': [1]}}}",
     "{'schema':{'enum':[1]}}"},
    {TOOL ", 'thinking_token_budget': 0", "{'thinking_budget':0}"},
};

TEST_EACH(a_constraint_holds_only_what_is_enforced, COUNT_OF(constraints)) {
    char *body = xasprintf("{" USER ", %s}", constraints[_i][0]);
    ck_assert_msg(read_with(openai_read_chat, body), "%s", fault.error.text);
    ck_assert_str_eq(compact_json(request.constraint).data, requoted(constraints[_i][1]));
    ck_assert(!strstr(request.prompt.data, "web_search"));
    free(body);
}

static void preset(const char *text) {
    Error error;
    model.presets = presets_parse(requoted(text), &error);
    ck_assert_msg(model.presets, "%s", error.text);
}

TEST(the_operators_defaults_yield_to_the_request_and_beat_the_checkpoints) {
    preset(
        "{'top_k': 5, 'min_p': 0.5, 'max_tokens': 9, 'tool_choice': 'required', 'logprobs': true,"
        "'top_logprobs': 2, 'chat_template_kwargs': {'enable_thinking': true, 'a': 1, 'b': 1}}");
    ck_assert(read_with(openai_read_chat,
                        "{" USER ", 'min_p': 0, 'top_k': null, 'chat_template_kwargs': {'b': 2}}"));
    ck_assert(request.sampling.top_k == 5 && request.sampling.min_p == 0 &&
              request.sampling.top_p == 0.75f);
    ck_assert(request.max_tokens == 9 && request.top_logprobs == 2 && !request.constraint);
    assert_has_json(request.prompt.data, "{'b':2,'enable_thinking':true,'a':1}");

    ck_assert(read_with(openai_read_chat, "{" USER ", " TOOL ", 'max_completion_tokens': 20,"
                                          "'logprobs': false, 'reasoning_effort': 'none'}"));
    ck_assert(request.max_tokens == 20 && !request.logprobs && request.constraint);
    assert_has_json(request.prompt.data, "{'enable_thinking':false,'a':1,'b':1}");

    ck_assert(read_with(openai_read_completion, "{'prompt': 'a'}"));
    ck_assert(request.max_tokens == 9 && !request.logprobs);
    Error error;
    ck_assert(presets_describe(&model, &out, &error));
    assert_contains(out.data, "temperature 0.5, top_k 5, top_p 0.75, min_p 0.5, ");
    assert_contains(out.data, ", max_tokens 9, ");
}

static const char *const bad_presets[][2] = {
    {"[]", "JSON object"},
    {"{'temp': 1}", "can't set 'temp'; it takes temperature, "},
    {"{'top_p': 2}", "'top_p' must be"},
    {"{'chat_template_kwargs': 1}", "must be an object"}};

TEST_EACH(a_bad_default_is_named, COUNT_OF(bad_presets)) {
    Error error;
    ck_assert(!presets_parse(requoted(bad_presets[_i][0]), &error));
    assert_contains(error.text, bad_presets[_i][1]);
}

static const char *const mistakes[][2] = {
    {"{}", "messages"},
    {"{'messages': []}", "messages"},
    {"{'messages': [null]}", "messages[0]"},
    {MESSAGE("'role': 'robot'"), "messages[0].role"},
    {MESSAGE("'role': 'user', 'content': 7"), "messages[0].content"},
    {MESSAGE("'role': 'user', 'content': [{'type': 'smell'}]"), "messages[0].content[0].type"},
    {MESSAGE("'role': 'user', 'content': [{'type': 'text', 'text': 1}]"),
     "messages[0].content[0].text"},
    {MESSAGE("'role': 'assistant', 'tool_calls': [{}]"), "messages[0].tool_calls[0].function"},
    {"{" USER ", 'tools': [{'function': {'name': ''}}]}", "tools[0].function.name"},
    {"{" USER ", 'tools': [{'type': 'custom'}]}", "tools[0].type"},
    {"{" USER ", 'tools': [{'function': {'name': 'f', 'strict': 1}}]}", "tools[0].function.strict"},
    {"{" USER ", 'tool_choice': 'required'}", "tool_choice"},
    {"{" USER ", " TOOL ", 'tool_choice': 'some'}", "tool_choice"},
    {"{" USER ", " TOOL ", 'tool_choice': {'function': {'name': 'g'}}}",
     "tool_choice.function.name"},
    {"{" USER ", 'n': 0}", "n"},
    {"{" USER ", 'n': 129}", "n"},
    {"{" USER ", 'n': 2, 'best_of': 3}", "best_of"},
    {"{" USER ", 'top_logprobs': 1}", "top_logprobs"},
    {"{" USER ", 'logprobs': true, 'top_logprobs': 21}", "top_logprobs"},
    {"{" USER ", 'seed': 18446744073709551616}", "seed"},
    {"{" USER ", 'seed': -9223372036854775809}", "seed"},
    {"{" USER ", 'cache_salt': ''}", "cache_salt"},
    {"{" USER ", 'cache_salt': 'a\\u0000b'}", "cache_salt"},
    {"{" USER ", 'thinking_budget': -2}", "thinking_budget"},
    {"{" USER ", 'continue_final_message': true}", "continue_final_message"},
    {"{" USER ", 'echo': true}", "echo"},
    {"{" USER ", " JSON_MODE ", 'ignore_eos': true}", "ignore_eos"},
    {"{'messages': [{'role': 'assistant', 'content': 'a', 'prefix': true}], " JSON_MODE "}",
     "response_format"},
    {"{" USER ", 'response_format': {'type': 'json_schema'}}", "response_format.schema"},
    {"{" USER ", 'response_format': {'type': 'json_schema', 'json_schema': {'type': 'object'}}}",
     "response_format.json_schema.schema"},
    {MESSAGE("'role': 'user', 'images': ['AA']"), "messages[0].images[0]"},
    {"{'prompt': 'a', 'top_logprobs': 1}", "top_logprobs"},
    {"{'prompt': 'a', 'add_special_tokens': false}", "add_special_tokens"},
    {"{" USER ", 'add_special_tokens': true}", "add_special_tokens"},
    {"{" USER ", 'system': 'Be brief.'}", "system"},
    {"{" USER ", 'response_format': {'type': 'json_schema', 'json_schema': {'schema': {'not': "
     "{'multipleOf': 2}}}}}",
     "response_format.json_schema.schema"},
    {"{'prompt': 'a', 'logprobs': true}", "logprobs"},
    {"{'prompt': 'a', 'thinking_budget': 1}", "thinking_budget"},
    {"{'prompt': [18446744073709551615]}", "prompt[0]"},
    {"{" USER ", 'logprobs': 1}", "logprobs"},
    {"{" USER ", 'response_format': {'type': 'yaml'}}", "response_format.type"},
    {"{" USER ", 'temperature': '1'}", "temperature"},
    {"{" USER ", 'temperature': NaN}", "temperature"},
    {"{" USER ", 'top_p': 1.5}", "top_p"},
    {"{" USER ", 'repetition_penalty': 0}", "repetition_penalty"},
    {"{" USER ", 'max_tokens': 0}", "max_tokens"},
    {"{" USER ", 'max_tokens': 1.5}", "max_tokens"},
    {"{" USER ", 'seed': true}", "seed"},
    {"{" USER ", 'stream': 'yes'}", "stream"},
    {"{" USER ", 'stop': ['a', 1]}", "stop[1]"},
    {"{" USER ", 'logit_bias': {'100': 1}}", "logit_bias"},
    {"{" USER ", 'logit_bias': {'-1': 1}}", "logit_bias"},
    {"{" USER ", 'logit_bias': {'1': 101}}", "logit_bias.1"},
    {"{" USER ", 'chat_template_kwargs': []}", "chat_template_kwargs"},
    {"{'prompt': [1, 100]}", "prompt[1]"},
    {"{'prompt': [4294967297]}", "prompt[0]"},
    {"{'prompt': ['a', [1]]}", "prompt[1]"},
    {"{'prompt': 7}", "prompt"},
};

TEST_EACH(a_mistake_names_its_field, COUNT_OF(mistakes)) {
    bool chat = !strstr(mistakes[_i][0], "prompt");
    ck_assert(!read_with(chat ? openai_read_chat : openai_read_completion, mistakes[_i][0]));
    openai_write_fault(&fault, &out);
    ck_assert_int_eq(fault_names[fault.kind].status, 400);
    ck_assert_str_eq(fault.field, mistakes[_i][1]);
    assert_contains(fault.error.text, mistakes[_i][1]);
}

static void write_reply(bool streamed) {
    static const struct {
        PieceKind kind;
        const char *text;
    } parts[] = {{PIECE_REASONING, "hm"}, {PIECE_CONTENT, "a\n"}, {PIECE_CALL, "f"},
                 {PIECE_ARGUMENTS, "{"},  {PIECE_ARGUMENTS, "}"}, {PIECE_CALL, "g"},
                 {PIECE_ARGUMENTS, "{x"}, {PIECE_RETRACT, ""},    {PIECE_CONTENT, "b"}};
    ck_assert(read_with(openai_read_chat, streamed ? "{" USER ", 'stream': true}" : "{" USER "}"));
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        Pieces pieces = {0};
        pieces_add(&pieces, parts[i].kind, span_of_text(parts[i].text));
        response_write(&response, &(Event){.kind = EVENT_PIECES, .pieces = &pieces}, &out);
        pieces_free(&pieces);
    }
    Usage usage = {.prompt_tokens = 9, .cached_tokens = 7, .reply_tokens = 1};
    response_write(&response,
                   &(Event){.kind = EVENT_FINISHED, .finish = FINISH_CALLS, .usage = &usage}, &out);
    assert_has_json(out.data, "'finish_reason':'tool_calls'}],'usage':{'prompt_tokens':9,");
    assert_has_json(out.data, "{'cached_tokens':7},'completion_tokens_details':{'reasoning_tokens':"
                              "0}},'timings':{'prompt_n':2,");
}

TEST(a_whole_reply_leaves_out_a_retracted_call) {
    write_reply(false);
    assert_has_json(out.data, "'reasoning_content':'hm'");
    assert_has_json(out.data, "'function':{'name':'f','arguments':'{}'}}],'content':'a\\nb'}");
}

TEST(a_stream_has_one_kind_of_text_in_a_chunk) {
    write_reply(true);
    assert_has_json(out.data, "'delta':{'reasoning_content':'hm'},");
    assert_has_json(out.data, "'delta':{'content':'a\\n'},");
    assert_has_json(out.data, "'delta':{'tool_calls':[{'index':0,'function':{'arguments':'}'}}]},");
    assert_has_json(out.data, "'delta':{'tool_calls':[{'index':1,'id':'call_");
}

/* The second choice gets "é" in two tokens, of which the first makes no text. */
static void write_logprobs(RequestReader *read, const char *body) {
    ck_assert(read_with(read, body));
    const TokenLogprob entries[] = {
        {{"\xC3", 1}, -1}, {{"a", 1}, -0.5f}, {{"\xA9", 1}, -INFINITY}, {{"\xA9", 1}, -INFINITY}};
    Pieces pieces = {0};
    Event event = {
        .kind = EVENT_PIECES, .choice = 1, .pieces = &pieces, .logprobs = {entries, 1, 1}};
    response_write(&response, &event, &out);
    pieces_add(&pieces, PIECE_CONTENT, span_of_text("é"));
    event.logprobs.entries += 2;
    response_write(&response, &event, &out);
    pieces_free(&pieces);
    response_write(&response,
                   &(Event){.kind = EVENT_FINISHED, .choice = 1, .finish = FINISH_LENGTH}, &out);
    ck_assert(!strstr(buffer_text(&out), "usage") && !strstr(buffer_text(&out), "DONE"));
    response_write(&response, &(Event){.kind = EVENT_FINISHED, .usage = &(Usage){0}}, &out);
}

TEST(logprobs_wait_for_the_chunk_that_has_their_text) {
    write_logprobs(openai_read_chat,
                   "{" USER ", 'n': 2, 'logprobs': true, 'top_logprobs': 1, 'stream': true}");
    assert_has_json(
        out.data,
        "{'index':1,'delta':{'content':'é'},'logprobs':{'content':["
        "{'token':'\xEF\xBF\xBD','logprob':-1,'bytes':[195],'top_logprobs':["
        "{'token':'a','logprob':-0.5,'bytes':[97]}]},{'token':'\xEF\xBF\xBD','logprob':-9999,");
    assert_has_json(out.data, "{'index':1,'delta':{},'logprobs':null,'finish_reason':'length'}");
}

TEST(a_completions_logprobs_keep_parts_of_characters_apart) {
    write_logprobs(openai_read_completion, "{'prompt': 'a', 'n': 2, 'logprobs': 1}");
    assert_has_json(out.data,
                    "'finish_reason':'stop'},{'index':1,'text':'é','logprobs':{"
                    "'tokens':['bytes:\\\\xc3','bytes:\\\\xa9'],'token_logprobs':[-1,-9999],"
                    "'top_logprobs':[{'bytes:\\\\xc3':-1,'a':-0.5},{'bytes:\\\\xa9':-9999}],");
}
