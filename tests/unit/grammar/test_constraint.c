#include "base/memory.h"
#include "grammar/lexicon.h"
#include "grammar/machine.h"
#include "tests/support/wander.h"
#include "tests/unit/unit.h"

/* Descriptions and replies are written with ' for ". */
static char *unquoted(const char *text) {
    char *copy = xstrdup(text);
    for (char *at = copy; (at = strchr(at, '\''));)
        *at = '"';
    return copy;
}

typedef struct {
    Lexicon *lexicon;
    Constraint *constraint;
    ConstraintState state;
} Run;

static Run begin(const char *description, bool whole_tags) {
    char *json = unquoted(description);
    json_object *parsed = json_tokener_parse(json);
    const CallMarkup *markup = call_markup_named(json_text(parsed, "call_format", ""));
    json_object_put(parsed);
    Run run = {.lexicon = markup->has_own_tags
                              ? toy_lexicon_for((CallFormat)(markup - call_markups))
                              : toy_lexicon(whole_tags)};
    Error error;
    run.constraint =
        constraint_new(json, strlen(json), run.lexicon, &(int32_t){TOY_STOP}, 1, &error);
    ck_assert_msg(run.constraint, "%s", error.text);
    run.state = constraint_start(run.constraint);
    free(json);
    return run;
}

static void end(Run *run) {
    constraint_free(run->constraint);
    lexicon_free(run->lexicon);
}

static bool feed_token(Run *run, int32_t token) {
    const uint32_t *mask = constraint_mask(run->constraint, run->state);
    bool allowed = constraint_step(run->constraint, &run->state, token);
    ck_assert(allowed == (!mask || mask_has(mask, token)));
    return allowed;
}

static bool feed(Run *run, const char *reply) {
    char *text = unquoted(reply);
    IdList tokens = {0};
    wander_spell(run->lexicon, text, &tokens);
    size_t fed = 0;
    while (fed < tokens.count && feed_token(run, tokens.ids[fed]))
        fed++;
    bool all = fed == tokens.count;
    ids_free(&tokens);
    free(text);
    return all;
}

#define TOOL                                                                                       \
    "{'name':'f','strict':true,'parameters':{'properties':{'a':{'type':'integer'},'b':{}},'"       \
    "required':['a']}}"
#define XML "{'call_format':'xml','tools':[" TOOL ",{'name':'g'}]"
#define JSON "{'call_format':'json','tools':[" TOOL ",{'name':'g'}]"
#define REQUIRED ",'calls':'required'"
#define PARAMETER(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define CALL(name, body) "<tool_call>\n<function=" name ">\n" body "</function>\n</tool_call>"
#define GOOD_CALL CALL("f", PARAMETER("a", "1"))
#define OBJECT "{'schema':{'type':'object'}"
#define STRING "{'schema':{'type':'string'}}"

#define OWN(format)                                                                                \
    "{'call_format':'" format "','may_think':true,'tools':[" TOOL ",{'name':'g'},{'name':'gg'}]"
#define GRANITE OWN("granite")
#define LISTED(name, arguments) "{'name': '" name "', 'arguments': " arguments "}"
#define GEMMA OWN("gemma")
#define THOUGHT "<|channel>thought\nHm\n<channel|>"
#define GEMMA_CALL(call) "<|tool_call>call:" call "<tool_call|>"
#define GEMMA_CHOICE                                                                               \
    "{'call_format':'gemma','calls':'required','tools':[{'name':'f','parameters':{'properties':{'" \
    "a b':{'enum':['x','x<y']}}}}]}"
#define HARMONY OWN("harmony")
#define ANALYSIS "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"

#define BAD_CALL CALL("h", "")
#define FREE "{'call_format':'xml','free_calls':true,'in_reasoning':true}"

/* An UNFINISHED reply can't stop there, or goes on if it tries to. */
typedef enum { WHOLE, UNFINISHED, REFUSED } Verdict;

static const struct {
    const char *description, *reply;
    Verdict verdict;
} replies[] = {
    {XML REQUIRED "}", "", UNFINISHED},
    {XML REQUIRED "}", "Sure", REFUSED},
    {XML REQUIRED "}", GOOD_CALL "\n" CALL("g", ""), WHOLE},
    {XML REQUIRED "}", GOOD_CALL "\n\nD", WHOLE}, /* one token of words, and no more */
    {XML REQUIRED "}", GOOD_CALL "\nD" GOOD_CALL, REFUSED},
    {XML REQUIRED "}", GOOD_CALL "\nDone, I think", REFUSED},
    {XML REQUIRED "}", CALL("f", PARAMETER("b", "x") PARAMETER("a", "1")), WHOLE},
    {XML REQUIRED "}", CALL("f", PARAMETER("b", "x")), REFUSED},
    {XML REQUIRED "}", CALL("f", PARAMETER("a", "1") PARAMETER("a", "1")), REFUSED},
    {XML REQUIRED "}", CALL("g", PARAMETER("a", "1")), REFUSED},
    {XML REQUIRED "}", CALL("f", PARAMETER("a", "1") PARAMETER("b", "x\n</function>")), REFUSED},
    {XML REQUIRED "}", CALL("f", "<parameter=b>\nx</parameter>\n" PARAMETER("a", "1")), WHOLE},
    {XML REQUIRED "}", CALL("f", PARAMETER("b", "x</parameter>\ny") PARAMETER("a", "1")), WHOLE},
    {XML REQUIRED ",'one_call':true}", GOOD_CALL, WHOLE},
    {XML REQUIRED ",'one_call':true}", GOOD_CALL "\n", REFUSED},
    {XML "}", "No call. <b> \xFF", WHOLE},
    {XML "}", "Look:\n" GOOD_CALL " and " CALL("g", PARAMETER("any", "thing")), WHOLE},
    {XML "}", "Look: " CALL("f", PARAMETER("a", "x")), REFUSED},
    {XML "}", "Look: <<tool_call>\n<function=h", REFUSED},
    {XML "}", "A bare call:\n<function=f>\n</function>", REFUSED},
    {XML "}", "No call: <function=f>\n</function>", WHOLE},
    {XML "}", "```xml\n" BAD_CALL BAD_CALL "\n```\n" GOOD_CALL, WHOLE},
    {XML "}", "```xml\n" BAD_CALL "\n```\n" BAD_CALL, REFUSED},
    {XML "}", "The `<tool_call>` tag, as in `" BAD_CALL "`.", WHOLE},
    {XML "}", "```\ncode\n<function=h>\n```", WHOLE},
    {XML "}", "```\ncode\n" BAD_CALL, REFUSED}, /* it would count if the fence stayed open */
    {XML "}", "A stray `\n" BAD_CALL, REFUSED},
    {XML ",'one_call':true}", "```\ncode\n" GOOD_CALL "\n```\n" GOOD_CALL, WHOLE},
    {JSON "}", "`<tool_call>{}`", WHOLE},
    {GRANITE REQUIRED "}", "<|tool_call|>[" LISTED("f", "{'a': 1}") ", " LISTED("g", "{}") "]",
     WHOLE},
    {GRANITE REQUIRED "}", "<|tool_call|>[" LISTED("f", "{'a': 1}"), UNFINISHED},
    {GRANITE REQUIRED "}", "<|tool_call|>[]", REFUSED},
    {GRANITE REQUIRED "}", "<|tool_call|>[" LISTED("f", "{'a': 1, 'b': '<|tool_call|>'}"), REFUSED},
    {GRANITE REQUIRED ",'one_call':true}", "<|tool_call|>[" LISTED("g", "{}") ",", REFUSED},
    {GRANITE "}", "So: <tool_call>[" LISTED("f", "{'a': 1}") "] Done.", WHOLE},
    {GRANITE "}", "So: <tool_call>[" LISTED("f", "{}"), REFUSED},
    {GEMMA REQUIRED "}",
     THOUGHT GEMMA_CALL("f{a:1,b:{k:[<|'|>\\'\n<|'|>,null]}}") GEMMA_CALL("g{}"), WHOLE},
    {GEMMA REQUIRED "}", GEMMA_CALL("f{'a':1}"), REFUSED},
    {GEMMA REQUIRED "}", GEMMA_CALL("f{a:1,b:'x'}"), REFUSED},
    {GEMMA REQUIRED "}", GEMMA_CALL("f{a:1,b:<|'|><tool_call|><|'|>}"), REFUSED},
    {GEMMA "}", "Well " THOUGHT "so " GEMMA_CALL("f{a:1}"), WHOLE},
    {GEMMA "}", "Well " GEMMA_CALL("f{}"), REFUSED},
    {GEMMA ",'schema':{'type':'string'}}", THOUGHT "'x'", WHOLE},
    {GEMMA_CHOICE, GEMMA_CALL("f{<|'|>a b<|'|>:<|'|>x<y<|'|>}"), WHOLE},
    {GEMMA_CHOICE, GEMMA_CALL("f{<|'|>a b<|'|>:<|'|>x<|'|>}"), WHOLE},
    {GEMMA_CHOICE,
     GEMMA_CALL("f{<|'|>a b<|'|>:\xFF"
                "x\xFF}"),
     REFUSED},
    {HARMONY REQUIRED "}",
     ANALYSIS "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{'a':1}", WHOLE},
    {HARMONY REQUIRED "}", " to=functions.g<|channel|>commentary json<|message|>{}", WHOLE},
    {HARMONY REQUIRED "}", " to=functions.g<|channel|>commentary json<|message|>{}<|end|>",
     REFUSED},
    {HARMONY REQUIRED "}", ANALYSIS "<|channel|>final", REFUSED},
    {HARMONY "}", ANALYSIS, UNFINISHED},
    {HARMONY "}", ANALYSIS "<|channel|>final<|message|>Hi", WHOLE},
    {HARMONY "}", "<|channel|>commentary<|message|>Hi<|end|><|start|>assistant to=functions.h",
     REFUSED},
    {HARMONY "}", "<|channel|>final<|message|>Hi<|channel|>", REFUSED},
    {HARMONY ",'schema':{'type':'string'}}", ANALYSIS "<|channel|>final<|message|>'x'", WHOLE},
    {HARMONY ",'schema':{'type':'string'}}", "<|channel|>final<|message|>'<|end|>", REFUSED},
    {"{'call_format':'harmony','may_think':true}", "<|channel|>analysis<|message|>Hm", UNFINISHED},
    {"{'call_format':'harmony','may_think':true}", ANALYSIS "<|channel|>any to=x<|message|>",
     WHOLE},
    {"{'call_format':'harmony','schema':{'type':'string'}}", "'begun'", WHOLE},
    {"{'in_reasoning':true}", "Hm.", UNFINISHED},
    {"{'in_reasoning':true}", GOOD_CALL, UNFINISHED},
    {"{'may_think':true}", "<think>Hm.", UNFINISHED},
    {"{'may_think':true}", "Hm.", WHOLE},
    {FREE, "Hm.\n" GOOD_CALL "\n", WHOLE},
    {FREE, "Hm.\n<function=f>\n</function>", WHOLE},
    {FREE, GOOD_CALL "\nNo.", UNFINISHED},
    {FREE, "```\n" GOOD_CALL, UNFINISHED},
    {FREE, "<tool_call> and </tool_call>", UNFINISHED},
    {XML ",'in_reasoning':true}", CALL("h", "") "</think>", WHOLE},
    {XML ",'in_reasoning':true}", CALL("f", ""), UNFINISHED},
    {XML ",'schema':{'type':'object'}}", GOOD_CALL, WHOLE},
    {XML ",'schema':{'type':'object'}}", "{}", WHOLE},
    {XML ",'schema':{'type':'object'}}", GOOD_CALL "{'a': 1}", REFUSED},
    {JSON REQUIRED "}", "<tool_call>\n{'name': 'f', 'arguments': {'a': 1}}\n</tool_call>", WHOLE},
    {JSON REQUIRED "}", "<tool_call>\n{'name': 'f', 'arguments': {}", REFUSED},
    {JSON "}", "<tool_call>\n{'name': 'g', 'arguments': {'any': []}}\n</tool_call>.", WHOLE},
    {JSON "}", "<tool_call>\n{'name': 'g', 'arguments': []", REFUSED},
    {JSON "}", "<tool_call>\n{'name': 'g', 'arguments': {\n", REFUSED},
    {OBJECT ",'in_reasoning':true}", "{not yet} </think", UNFINISHED},
    {OBJECT ",'in_reasoning':true}", "so</think>\n\n{'a': 1}", WHOLE},
    {OBJECT ",'in_reasoning':true}", "so</think>\n\n{{", REFUSED},
    {OBJECT ",'may_think':true}", "<think>so</think>{}", WHOLE},
    {OBJECT ",'may_think':true}", "<think></think><think>", REFUSED},
    {OBJECT "}", "<think>", REFUSED},
    {OBJECT "}", "{} ", REFUSED},
    {OBJECT "}", "\n\n\n", REFUSED},
    {OBJECT "}", "{  ", REFUSED},
    {OBJECT "}", "{\n\n", REFUSED},
    {OBJECT "}", "{\n                                        }", WHOLE},
    {OBJECT "}", "{\n                                         ", REFUSED},
    {OBJECT "}", "{'a':1,}", REFUSED},
    {OBJECT "}", "{'a':01", REFUSED},
    {OBJECT "}", "{'a':1e999", REFUSED},
    {"{'schema':{'properties':{'a':{},'b':{}}}}", "{'b':1,'a'", REFUSED},
    {"{'schema':{'type':'number','minimum':0,'exclusiveMinimum':true}}", "0", UNFINISHED},
    {"{'schema':{'items':[{'const':1}],'additionalItems':{'const':2}}}", "[1,2,2]", WHOLE},
    {"{'schema':{'$ref':'#/a%20b~1c','a b/c':{'const':1}}}", "1", WHOLE},
    {"{'schema':{'type':'string','format':'dock','title':'x','contains':{}}}", "'soon'", WHOLE},
    {"{'schema':{'properties':{'a':false},'additionalProperties':{}}}", "{'\\u0061'", REFUSED},
    {STRING, "'é中😀\xF4\x8F\xBF\xBF\\ud83d\\ude00\\u0000'", WHOLE},
    {STRING, "'\xE4\xB8'", REFUSED},
    {STRING, "'\x80", REFUSED},
    {STRING, "'\xC0", REFUSED},
    {STRING, "'\xE0\x9F", REFUSED},
    {STRING, "'\xED\xA0", REFUSED},
    {STRING, "'\xF0\x8F", REFUSED},
    {STRING, "'\xF4\x90", REFUSED},
    {STRING, "'\\ud83d'", REFUSED},
    {STRING, "'\\udc", REFUSED},
    {STRING, "'\n", REFUSED},
};

static bool stops(Run *run) {
    ConstraintState before = run->state;
    return feed_token(run, TOY_STOP) &&
           constraint_take(run->constraint, &before, TOY_STOP) == TOY_STOP;
}

TEST_EACH(replies_are_judged_alike_however_tags_are_split, 2 * COUNT_OF(replies)) {
    Run run = begin(replies[_i / 2].description, _i % 2);
    Verdict verdict = !feed(&run, replies[_i / 2].reply) ? REFUSED
                      : stops(&run)                      ? WHOLE
                                                         : UNFINISHED;
    ck_assert_int_eq(verdict, replies[_i / 2].verdict);
    end(&run);
}

TEST_EACH(masks_agree_with_steps_and_random_replies_end, COUNT_OF(replies)) {
    Run run = begin(replies[_i].description, _i % 2);
    Wanderer wanderer = {run.constraint,         run.lexicon, TOY_STOP,
                         {.seed = (uint64_t)_i}, 5000,        .compare_every = 1};
    Buffer text = {0};
    ck_assert(wander(&wanderer, &text));
    buffer_free(&text);
    end(&run);
}

TEST(a_draft_across_the_end_of_thinking_rolls_back) {
    Run run = begin(OBJECT ",'in_reasoning':true}", true);
    ConstraintState thinking = run.state;
    ck_assert(feed(&run, "</think>\n\n{") && !feed(&run, "{"));
    ConstraintState answering = run.state;
    run.state = thinking;
    ck_assert(feed(&run, "{{ more") && feed_token(&run, TOY_SPECIAL));
    run.state = answering;
    ck_assert(!feed_token(&run, TOY_SPECIAL) && feed(&run, "}") && feed_token(&run, TOY_STOP));
    ck_assert(!feed(&run, " ") && feed_token(&run, TOY_STOP));
    end(&run);
}

/* Adds the text of tokens for as long as there is no choice. */
static void take_forced(Run *run, Buffer *text) {
    for (;;) {
        const uint32_t *mask = constraint_mask(run->constraint, run->state);
        int32_t only = -1, allowed = 0;
        for (int32_t token = 0; mask && token < run->lexicon->count; token++)
            if (mask_has(mask, token))
                only = token, allowed++;
        if (allowed != 1)
            return;
        size_t length;
        const uint8_t *bytes = lexicon_text(run->lexicon, only, &length);
        buffer_add(text, bytes, length);
        ck_assert(feed_token(run, only));
    }
}

#define CLOSING "</think>\n\n"

TEST_EACH(the_budget_forces_the_end_of_thinking, 2 * 3) {
    static const char *const cases[][2] = {
        {"xyz", "\n" CLOSING}, {"xy\n", CLOSING}, {"xy</", "\n" CLOSING}};
    Run run = begin("{'may_think':true,'thinking_budget':3}", _i % 2);
    ck_assert_ptr_null(constraint_mask(run.constraint, run.state));
    ck_assert(feed(&run, " <think>"));
    ck_assert_ptr_null(constraint_mask(run.constraint, run.state));
    Buffer forced = {0};
    ck_assert(feed(&run, cases[_i / 2][0]));
    take_forced(&run, &forced);
    ck_assert_str_eq(buffer_text(&forced), cases[_i / 2][1]);
    ck_assert(feed(&run, "The answer may be long. <think>xyzxyz") && stops(&run));
    buffer_free(&forced);
    end(&run);
}

static const struct {
    const char *description, *opening, *forced, *again, *answer;
} own_budgets[] = {
    {"{'call_format':'gemma','may_think':true", "<|channel>thought\n", "\n<channel|>", "<|channel>",
     "x"},
    {GEMMA REQUIRED, "<|channel>thought\n", "\n<channel|>", "<|channel>", GEMMA_CALL("g{}")},
    {"{'call_format':'harmony','may_think':true", "<|channel|>analysis<|message|>",
     "<|end|><|start|>assistant<|channel|>", "a", "final<|message|>x"},
    {HARMONY, "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>", "a",
     "final<|message|>x"},
};

TEST_EACH(a_budget_ends_reasoning_in_the_formats_own_way_and_for_good, COUNT_OF(own_budgets)) {
    char *description = xasprintf("%s,'thinking_budget':3}", own_budgets[_i].description);
    Run run = begin(description, true);
    ck_assert(feed(&run, own_budgets[_i].opening) && feed(&run, "xyz") && !feed(&run, "x"));
    ck_assert(feed(&run, own_budgets[_i].forced) && !feed(&run, own_budgets[_i].again));
    ck_assert(feed(&run, own_budgets[_i].answer) && stops(&run));
    free(description);
    end(&run);
}

/* A template would trim these, or its tokenizer would join them with the newline. */
TEST(the_last_token_within_the_budget_is_one_that_comes_back) {
    Run run = begin("{'in_reasoning':true,'thinking_budget':2}", true);
    ck_assert(feed(&run, " "));
    ck_assert(!feed(&run, " ") && !feed(&run, "\n") && !feed(&run, "\n\n") && !feed(&run, ">"));
    ck_assert(feed(&run, ">\n") && feed(&run, CLOSING));
    end(&run);
}

TEST_EACH(an_end_of_turn_in_reasoning_closes_it_and_goes_on, 2 * 3) {
    static const char *const descriptions[] = {"{'in_reasoning':true}", XML ",'in_reasoning':true}",
                                               OBJECT ",'in_reasoning':true}"};
    Run run = begin(descriptions[_i / 2], _i % 2);
    ck_assert(feed(&run, "Hm."));
    ck_assert_int_eq(constraint_may_bind(run.constraint, run.state, 64), _i >= 2);
    ck_assert_int_eq(constraint_take(run.constraint, &run.state, TOY_STOP), '\n');
    ck_assert(constraint_may_bind(run.constraint, run.state, 0));
    Buffer forced = {0};
    take_forced(&run, &forced);
    ck_assert_str_eq(buffer_text(&forced), CLOSING);
    ck_assert(!stops(&run) && !feed(&run, "\n") && feed(&run, "{}"));
    ck_assert_int_eq(constraint_may_bind(run.constraint, run.state, 64), _i >= 2);
    ck_assert(stops(&run));
    buffer_free(&forced);
    end(&run);
}

TEST(a_budget_needs_no_masks_until_it_is_near) {
    Run run = begin("{'may_think':true,'thinking_budget':10}", true);
    ck_assert(feed(&run, "<think>"));
    for (int left = 10; left > 0; left--) {
        ConstraintState ahead = run.state;
        for (int i = 0; i < 3; i++)
            constraint_step(run.constraint, &ahead, 'x');
        ck_assert_int_eq(constraint_may_bind(run.constraint, run.state, 3), left <= 4);
        ck_assert(left <= 4 || !constraint_mask(run.constraint, ahead));
        ck_assert(feed(&run, "x"));
    }
    ck_assert(feed(&run, "\n" CLOSING "x") && !constraint_may_bind(run.constraint, run.state, 64));
    end(&run);
}

static bool feed_bytes(Run *run, const char *text) {
    while (*text && feed_token(run, *text))
        text++;
    return !*text;
}

TEST(a_tag_that_is_only_spelled_is_text) {
    Run run = begin(OBJECT ",'in_reasoning':true}", true);
    ck_assert(feed_bytes(&run, "</think> more") && feed(&run, "</think>") && !feed(&run, "more"));
    end(&run);
    run = begin(XML "}", true);
    ck_assert(feed_bytes(&run, BAD_CALL) && !feed(&run, BAD_CALL));
    end(&run);
    run = begin(XML REQUIRED "}", true);
    ck_assert(!feed_bytes(&run, "<") && feed(&run, "<tool_call>\n<function=g>\n</function>\n"));
    ck_assert(!feed_bytes(&run, "<") && feed(&run, "</tool_call>") && stops(&run));
    end(&run);
}

TEST(the_budget_does_not_split_a_character) {
    Run run = begin("{'in_reasoning':true,'thinking_budget':1}", true);
    ck_assert(feed(&run, "\xF0") && !feed(&run, "</think>") && !feed(&run, "\x80"));
    ck_assert(feed_token(&run, 0x9F) && feed_token(&run, 0x98) && feed_token(&run, 0x80));
    ck_assert(!feed_token(&run, 0x80) && !feed_token(&run, TOY_STOP));
    ck_assert(feed(&run, "\n") && feed(&run, "</think>"));
    end(&run);
}

TEST(recursion_stops_where_the_parser_would) {
    Run run =
        begin("{'schema':{'anyOf':[{'type':'null'},{'items':{'$ref':'#'},'minItems':1}]}}", true);
    for (int depth = 0; depth < MAX_NESTING; depth++)
        ck_assert(feed(&run, "["));
    ck_assert(!feed(&run, "[") && !feed(&run, "]") && feed(&run, "null"));
    for (int depth = 0; depth < MAX_NESTING; depth++)
        ck_assert(feed(&run, "]"));
    ck_assert(feed_token(&run, TOY_STOP));
    end(&run);
}

/* More places in one walk than the walker has rows for. */
TEST(masks_agree_with_steps_in_a_large_automaton) {
    Buffer table = {0};
    enum { LETTERS = 13, COUNT = 1 << LETTERS };
    for (uint32_t token = 0; token <= COUNT + 2; token++)
        buffer_add(&table, &(uint32_t){MIN(token * LETTERS, COUNT * LETTERS + token - COUNT)}, 4);
    memset(buffer_extend(&table, COUNT + 2), 0, COUNT + 2);
    Buffer json = {0};
    buffer_add_text(&json, "{\"schema\":{\"enum\":[\"\"");
    for (int token = 0; token < COUNT; token++) {
        for (int i = 0; i < LETTERS; i++)
            buffer_add_byte(&table, token >> i & 1 ? 'a' : 'b');
        if (token % 3)
            buffer_printf(&json, ",\"%s\"", table.data + table.length - LETTERS);
    }
    buffer_add_text(&json, "]}}");
    buffer_add_text(&table, "\".");
    Lexicon *lexicon = lexicon_new(table.data, table.length, COUNT + 2, CALL_FORMAT_JSON);
    Error error;
    Run run = {lexicon,
               constraint_new(json.data, json.length, lexicon, &(int32_t){COUNT + 1}, 1, &error),
               {0}};
    run.state = constraint_start(run.constraint);
    ck_assert(feed_token(&run, COUNT));
    const uint32_t *mask = constraint_mask(run.constraint, run.state);
    int wrong = 0;
    for (int token = 0; token < COUNT; token++)
        wrong += mask_has(mask, token) != (token % 3 != 0);
    ck_assert_int_eq(wrong, 0);
    buffer_free(&json);
    buffer_free(&table);
    end(&run);
}

TEST(a_vocabulary_that_cannot_go_on_may_stop) {
    static const struct {
        uint32_t offsets[3];
        char rest[4];
    } table = {{0, 1, 1}, {0, 1, '1'}};
    const char *json = "{\"schema\":{\"const\":12}}";
    Error error;
    Run run = {.lexicon = lexicon_new(&table, sizeof table, 2, CALL_FORMAT_JSON)};
    ck_assert_ptr_null(constraint_new(json, strlen(json), run.lexicon, NULL, 0, &error));
    assert_contains(error.text, "stop token");
    run.constraint = constraint_new(json, strlen(json), run.lexicon, &(int32_t){1}, 1, &error);
    run.state = constraint_start(run.constraint);
    ck_assert(!feed_token(&run, 1) && feed_token(&run, 0) && feed_token(&run, 1));
    end(&run);
}

static const struct {
    const char *schema, *error;
} refusals[] = {
    {"{'properties':{'a':{'items':{'not':{'const':1}}}}}", "'not' at #/properties/a/items can't"},
    {"{'anyOf':[{},{'if':{'items':false},'then':{}}]}", "'if' at #/anyOf/1"},
    {"{'not':{'properties':{'a':{'multipleOf':2}}}}", "'not' at # can't"},
    {"{'items':{'type':'number'},'uniqueItems':true}", "'uniqueItems' at #"},
    {"{'items':{'$ref':'#'},'uniqueItems':true}", "'uniqueItems' at #"},
    {"{'items':{'type':'boolean'},'uniqueItems':true,'minItems':3}", "too few values"},
    {"{'contains':{}}", "'contains'"},
    {"{'patternProperties':{'(':{}}}", "'patternProperties' at # can't be enforced: a group"},
    {"{'dependentRequired':[]}", "'dependentRequired'"},
    {"{'unevaluatedProperties':false}", "'unevaluatedProperties'"},
    {"{'oneOf':[{'type':'integer'},{'type':'number'}]}", "'oneOf' at # can't be enforced"},
    {"{'propertyNames':{'oneOf':[{'minLength':1},{'maxLength':3}]}}", "'oneOf'"},
    {"{'oneOf':[{'const':1},{'const':1.0}]}", "admits no value"},
    {"{'properties':{'a':{}},'additionalProperties':false,'minProperties':2}", "admits no value"},
    {"{'pattern':'\\\\p{Klingon}'}", "unknown Unicode property"},
    {"{'pattern':'(?m)^a'}", "the flag m"},
    {"{'enum':[[1]],'minItems':2}", "'enum'"},
    {"{'pattern':'(a)\\\\1'}", "'pattern' at # can't be enforced: it has a back-reference"},
    {"{'pattern':'(?<=a)b'}", "look-behind"},
    {"{'pattern':'((?!b).)*'}", "repeats a look-ahead"},
    {"{'pattern':'a?(?!^b)'}", "a ^ inside or after a look-ahead"},
    {"{'pattern':'(a'}", "not closed"},
    {"{'pattern':'[a'}", "ends too soon"},
    {"{'pattern':'a[ab]{30}$'}", "'pattern' at # can't be enforced: it is too complex"},
    {"{'pattern':'((a{999}){999}){999}'}", "too complex"},
    {"{'pattern':'(((){9999}){9999}){9999}'}", "too complex"},
    {"{'minLength':1e9}", "'minLength'"},
    {"{'$ref':'other.json'}", "'$ref' at # must point into"},
    {"{'$ref':'#/$defs/none'}", "'$ref'"},
    {"{'anyOf':[{'$ref':'#'},{}]}", "'$ref' at #/anyOf/0 goes round"},
    {"{'type':'text'}", "'type'"},
    {"{'type':[['null']]}", "'type'"},
    {"{'maxItems':-1}", "'maxItems' at # must be a count"},
    {"{'minimum':'1'}", "'minimum' at # must be a number"},
    {"{'multipleOf':0}", "'multipleOf'"},
    {"{'properties':{'a':3}}", "#/properties/a must be an object"},
    {"{'properties':{'a':{'type':'integer','enum':['1']}},'required':['a']}",
     "#/properties/a admits no value"},
    {"{'properties':{'a':{'$ref':'#'}},'required':['a']}", "admits no value"},
    {"{'type':'integer','minimum':0.2,'maximum':0.8}", "admits no value"},
    {"{'type':'string','pattern':'^(aa)*$','minLength':3,'maxLength':3}", "admits no value"},
    {"false", "admits no value"},
};

static bool check(const char *description, Error *error) {
    char *json = unquoted(description);
    bool ok = constraint_check(json, strlen(json), error);
    free(json);
    return ok;
}

TEST_EACH(a_refusal_names_the_keyword_and_its_place, COUNT_OF(refusals)) {
    char *description = xasprintf("{'schema':%s}", refusals[_i].schema);
    Error error;
    ck_assert(!check(description, &error));
    assert_contains(error.text, refusals[_i].error);
    free(description);
}

TEST(an_impossible_tool_is_refused_only_if_it_is_strict) {
    Error error;
    ck_assert(check("{'calls':'required','tools':[{'name':'a','parameters':false},{'name':'b'}]}",
                    &error));
    ck_assert(check("{'calls':'required','tools':[{'name':'a','parameters':false}]}", &error));
    ck_assert(
        !check("{'tools':[{'name':'a','parameters':false,'strict':true},{'name':'b'}]}", &error));
    assert_contains(error.text, "tool 'a'");
    ck_assert(check("{'tools':[{'name':'a','parameters':{'if':{}}}]}", &error));
    ck_assert(!check("{'tools':[{'name':'a>b'}]}", &error));
    ck_assert(!check("{'calls':'required'}", &error));
}

/* Each definition stands for twice the next. */
TEST_EACH(doubling_definitions_are_refused_or_stay_small, 3) {
    static const char *const layers[] = {
        "'%d':{'anyOf':[{'$ref':'#/%d'},{'$ref':'#/%d'}]},",
        "'%d':{'allOf':[{'$ref':'#/%d'},{'$ref':'#/%d'}]},",
        "'%d':{'properties':{'a':{'$ref':'#/%d'},'b':{'$ref':'#/%d'}}},"};
    enum { LAYERS = 15 };
    Buffer description = {0};
    buffer_add_text(&description, "{'schema':{'$ref':'#/0',");
    int count = _i == 2 ? 1000 : LAYERS;
    for (int i = 0; i < count; i++)
        buffer_printf(&description, layers[_i], i, i + 1, i + 1);
    buffer_printf(&description, "'%d':{'type':'null'}}}", count);
    Error error;
    ck_assert_int_eq(check(description.data, &error), _i == 2);
    if (_i < 2)
        assert_contains(error.text, "too complex");
    buffer_free(&description);
}

static size_t bytes_after(const char *description, const char *opening, const char *repeated,
                          int times) {
    char *json = unquoted(description), *text = unquoted(repeated);
    Grammar grammar;
    Error error;
    ck_assert(grammar_compile(&grammar, json, strlen(json), &error));
    Machine machine = {.grammar = &grammar};
    Place place = machine_start(&machine);
    for (int i = -1; i < times; i++)
        for (const char *at = i < 0 ? opening : text; *at && place; at++)
            place = machine_step(&machine, machine_settle(&machine, place), (uint8_t)*at);
    ck_assert(place);
    size_t bytes = machine.pool.bytes.length;
    machine_free(&machine);
    shapes_free(&grammar.shapes);
    free(json);
    free(text);
    return bytes;
}

TEST(a_long_reply_takes_no_more_memory_than_a_short_one) {
    const char *item = "{'key': 'some é text', 'n': [-1.5, null]}, ";
    ck_assert_uint_eq(bytes_after("{'schema':{}}", "[", item, 2),
                      bytes_after("{'schema':{}}", "[", item, 10000));
}

TEST(readings_that_double_at_each_level_are_capped) {
    const char *description =
        "{'schema':{'anyOf':[{'items':{'$ref':'#'}},{'items':{'$ref':'#'},'maxItems':9}]}}";
    ck_assert_uint_lt(bytes_after(description, "", "[", MAX_NESTING), 2 << 20);
}
