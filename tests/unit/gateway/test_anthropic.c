#include "base/memory.h"
#include "dialects.h"

#define HI "{'role': 'user', 'content': 'hi'}"
#define USER "'messages': [" HI "]"
#define TOOLS "'tools': [{'name': 'f', 'input_schema': {'type': 'object'}}, {'name': 'g'}]"
#define CALL(id)                                                                                   \
    "{'type': 'tool_use', 'id': '" id "', 'name': 'f', 'input': {'z': 1.50, 'a': true}}"
#define RESULT(id, content)                                                                        \
    "{'type': 'tool_result', 'tool_use_id': '" id "', 'content': " content "}"
#define ROUND(calls, results)                                                                      \
    "'messages': [" HI ", {'role': 'assistant', 'content': [" calls "]},"                          \
    "{'role': 'user', 'content': [" results "]}]"

static bool reads(const char *body) {
    return trial_read(&anthropic_dialect, anthropic_read_message, body);
}

static const char *prompt_of(const char *body) {
    ck_assert_msg(reads(body), "%s", trial.fault.error.text);
    return trial_prompt();
}

TEST(a_turn_becomes_one_message_with_its_arguments_as_sent) {
    const char *prompt = prompt_of("{" ROUND(
        "{'type': 'redacted_thinking', 'data': 'SECRET'},"
        "{'type': 'thinking', 'thinking': 'hm', 'signature': 'SECRET'},"
        "{'type': 'server_tool_use', 'name': 'SECRET'}, {'type': 'web_search_tool_result'},"
        "{'type': 'text', 'text': 'a', 'cache_control': {'ttl': 'SECRET'}},"
        "{'type': 'text', 'text': 'b'}," CALL("1"),
        "{'type': 'tool_result', 'tool_use_id': '1', 'is_error': true, 'content': 'no'}") "}");
    assert_contains(prompt, "{'role':'assistant','content':'ab','reasoning_content':'hm',");
    assert_contains(prompt, "'arguments':{'z':1.50,'a':true}");
    assert_contains(prompt, "{'role':'tool','content':'[error] no','tool_call_id':'1'}]");
    assert_lacks(prompt, "SECRET");
}

TEST(a_reminder_joins_the_results_and_the_users_own_words_do_not) {
    assert_contains(
        prompt_of("{" ROUND(CALL("1"),
                            RESULT("1", "'ok'") ","
                                                "{'type': 'text', 'text': '<system-reminder>x'},"
                                                "{'type': 'text', 'text': 'Stop.'}") "}"),
        "'ok\\n\\n<system-reminder>x','tool_call_id':'1'},{'role':'user','content':'Stop.'}");
}

TEST(media_become_notes_and_text_documents_stay) {
    assert_contains(
        prompt_of("{" ROUND(
            CALL("1"),
            RESULT("1",
                   "[{'type': 'image', 'source': {'type': 'url', 'url': 'x'}},"
                   "{'type': 'document', 'title': 'T', 'source': {'type': 'base64', 'data': 'AA'}},"
                   "{'type': 'document', 'source': {'type': 'text', 'data': 'words'}},"
                   "{'type': 'search_result', 'source': 's', 'content': [{'type': 'text', 'text': "
                   "'hit'}]}]")) "}"),
        "'[image omitted]T\\n[document omitted]\\nwords\\ns\\nhit\\n'");
}

TEST(a_billing_line_leaves_no_empty_system_message) {
    assert_lacks(prompt_of("{'system': 'x-anthropic-billing-header: cch=3;', " USER "}"), "system");
}

TEST(a_system_message_may_change_the_effort_and_last_for_one_turn) {
#define PASSING "{'role': 'system', 'content': 'PASSING', 'clear_at': 'next_user_message'}"
    assert_contains(prompt_of("{'messages': [" HI "," PASSING "]}"), "PASSING");
    assert_lacks(prompt_of("{'messages': [" HI "," PASSING "," HI "]}"), "PASSING");
    assert_contains(prompt_of("{'output_config': {'effort': 'max'}, 'messages': [" HI
                              ", {'role': 'system', 'output_config': {'effort': 'low'}}]}"),
                    "{'reasoning_effort':'low','enable_thinking':false,");
}

TEST(a_tools_examples_and_a_results_status_are_shown) {
    const char *prompt = prompt_of(
        "{'tools': [{'name': 'f', 'description': 'Finds.', 'input_examples': [[7]]}], " ROUND(
            CALL("1"), "{'type': 'tool_result', 'status': 'failed', 'content': 'no'}") "}");
    assert_contains(prompt, "'Finds.\\n\\nExamples of its arguments: [[7]]'");
    assert_contains(prompt, "'[error] no'");
}

TEST(a_deferred_tool_is_callable_and_shown_once_where_it_is_loaded) {
#define DEFERRED "{'name': 'f'}, {'name': 'late', 'description': 'LATE', 'defer_loading': true}"
#define REFERENCE "{'type': 'tool_reference', 'tool_name': 'late'}"
    assert_lacks(prompt_of("{'tools': [" DEFERRED "], " USER "}"), "LATE");
    ck_assert(json_count(trial.request.tools) == 2);
    const char *prompt = prompt_of("{'tools': [" DEFERRED "], " ROUND(
        CALL("1"), RESULT("1", "[" REFERENCE "," REFERENCE "]")) "}");
    assert_contains(prompt, "LATE\\'}\\nThe function late is available.");
    assert_contains(prompt, "'tools':[{'type':'function','function':{'name':'f'}}]");
    prompt = prompt_of("{'tools': [{'type': 'tool_search_tool_bm25', 'name': 'HOSTED'}," DEFERRED
                       "], " USER "}");
    assert_contains(prompt, "LATE");
    assert_lacks(prompt, "HOSTED");
}

TEST(tool_choice_and_formats_become_constraints) {
    prompt_of("{" USER ", " TOOLS
              ", 'tool_choice': {'type': 'any', 'disable_parallel_tool_use': true}}");
    assert_contains(trial_constraint(), "'calls':'required','one_call':true");
    prompt_of("{" USER ", " TOOLS ", 'tool_choice': {'type': 'tool', 'name': 'g'}}");
    assert_contains(trial_constraint(), "'tools':[{'name':'g','strict':false}]");
    assert_lacks(prompt_of("{" USER ", " TOOLS ", 'tool_choice': {'type': 'none'}}"), "tools");
    prompt_of("{" USER
              ", 'output_config': {'format': {'type': 'json_schema', 'schema': {'enum': [1]}}}}");
    ck_assert_str_eq(trial_constraint(), "{'schema':{'enum':[1]}}");
}

TEST(thinking_is_off_unless_asked_for) {
    assert_contains(prompt_of("{" USER "}"), "{'enable_thinking':false,'preserve_thinking':true}");
    assert_contains(
        prompt_of("{" USER ", 'thinking': {'type': 'enabled', 'budget_tokens': 16},"
                  "'context_management': {'edits': [{'type': 'clear_thinking_20251015'}]}}"),
        "{'enable_thinking':true,'preserve_thinking':false}");
    ck_assert_str_eq(trial_constraint(), "{'thinking_budget':16}");
}

TEST(a_last_message_of_the_assistant_is_continued) {
    assert_contains(prompt_of("{'messages': [" HI ", {'role': 'assistant', 'content': '{'}]}"),
                    "'continue_final_message':true");
    assert_contains(prompt_of("{'messages': [" HI ", {'role': 'assistant', 'content': ''}]}"),
                    "'add_generation_prompt':true");
}

static const struct {
    const char *body, *field;
} refusals[] = {
    {"{}", "messages"},
    {"{'messages': [{'role': 'tool'}]}", "messages[0].role"},
    {"{'messages': [{'role': 'user', 'content': 1}]}", "messages[0].content"},
    {"{'messages': [{'role': 'user', 'content': [{'type': 'smell'}]}]}",
     "messages[0].content[0].type"},
    {"{'messages': [{'role': 'user', 'content': [{'type': 'document', 'source': {'type': 'content',"
     "'content': [{'type': 'image'}]}}]}]}",
     "messages[0].content[0].source.content[0]"},
    {"{" USER ", 'n': 2}", "n"},
    {"{" USER ", 'logprobs': true}", "logprobs"},
    {"{" USER ", 'max_tokens': -2}", "max_tokens"},
    {"{" USER ", 'stop_sequences': ['a', 1]}", "stop_sequences[1]"},
    {"{" USER ", 'container': 'c'}", "container"},
    {"{" USER ", 'thinking': {'type': 'enabled', 'budget_tokens': 'x'}}", "thinking.budget_tokens"},
    {"{" USER ", 'tools': [{'type': 'web_search_1'}, {'name': 'f', 'input_schema': 1}]}",
     "tools[1].input_schema"},
    {"{" USER ", " TOOLS ", 'tool_choice': {'type': 'tool', 'name': 'h'}}", "tool_choice.name"},
    {"{" USER ", 'output_format': {'type': 'json_schema', 'schema': 1}}", "output_format.schema"},
};

TEST_EACH(a_refusal_names_the_clients_field, COUNT_OF(refusals)) {
    ck_assert(!reads(refusals[_i].body));
    ck_assert_str_eq(trial.fault.field, refusals[_i].field);
    assert_contains(trial.fault.error.text, refusals[_i].field);
}

TEST(a_whole_reply_has_its_blocks_in_order) {
    ck_assert(reads("{" USER ", 'model': 'asked'}"));
    const char *out = reply_of(FINISH_CALLS, "Rh", "Rm", "TOK", "Cf", "A{'z':1.50", "A}");
    assert_contains(out,
                    "'model':'asked','content':[{'type':'thinking','thinking':'hm','signature':'Y");
    assert_contains(out, "{'type':'text','text':'OK'},{'type':'tool_use'");
    assert_contains(out, "'name':'f','input':{'z':1.50}}],'stop_reason':'tool_use'");
    assert_contains(out,
                    "'input_tokens':3,'cache_creation_input_tokens':0,'cache_read_input_tokens':7");
}

TEST(a_call_cut_short_is_left_out_or_never_stopped) {
    ck_assert(reads("{" USER ", 'max_tokens': 5}"));
    assert_contains(reply_of(FINISH_LENGTH, "TOK", "Crm", "A{'path':'}\\'}"),
                    "'text':'OK'}],'stop_reason':'max_tokens'");
    ck_assert(reads("{" USER ", 'max_tokens': 6, 'stream': true}"));
    assert_contains(reply_of(FINISH_LENGTH, "Cf", "A{}", "Crm"), "model_context_window_exceeded");
    ck_assert_str_eq(trial_event_types(),
                     "message_start content_block_start content_block_delta "
                     "content_block_stop content_block_start message_delta message_stop ");
}

TEST(without_a_limit_only_the_context_can_cut_a_reply) {
    ck_assert(reads("{" USER "}"));
    assert_contains(reply_of(FINISH_LENGTH, "TOK"), "'model_context_window_exceeded'");
}

TEST(a_malformed_call_is_text_and_no_reason_to_run_tools) {
    ck_assert(reads("{" USER "}"));
    assert_contains(reply_of(FINISH_STOP, "Ta", "Cf", "A{", "X", "Tb"),
                    "[{'type':'text','text':'ab'}]");
    ck_assert(reads("{" USER ", 'stream': true}"));
    const char *out = reply_of(FINISH_CALLS, "Cf", "A{", "X", "Tb", "Cg", "A{}");
    assert_lacks(out, "'content_block_stop','index':0");
    assert_contains(out, "'content_block_stop','index':2");
    assert_contains(out, "'stop_reason':'end_turn'");
}

TEST(a_stream_that_fails_ends_with_an_error_event) {
    ck_assert(reads("{" USER ", 'stream': true}"));
    Fault fault = {.kind = FAULT_UNAVAILABLE, .error = {"gone"}};
    ck_assert_str_eq(trial_send(&(Event){.kind = EVENT_FAILED, .fault = &fault}),
                     "event: error\ndata: {'type':'error','error':{'type':'overloaded_error',"
                     "'message':'gone'}}\n\n");
}
