#include "base/memory.h"
#include "base/random.h"
#include "base/utf8.h"
#include "services/gateway/reply/reply.h"
#include "tests/unit/unit.h"

#define OPEN(name) "<tool_call>\n<function=" name ">\n"
#define PARAMETER(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define CLOSE "</function>\n</tool_call>"
#define CALL(name, key, value) OPEN(name) PARAMETER(key, value) CLOSE
#define JSON_CALL(object) "<tool_call>\n" object "\n</tool_call>"
#define REPLACEMENT "\xEF\xBF\xBD"

static const char tools_text[] =
    "[{'function': {'name': 'ls'}},"
    " {'function': {'name': 'set', 'parameters': {'oneOf': ["
    "   {'properties': {'v': {'type': 'integer'}, 'as': {'const': 'count'}}},"
    "   {'properties': {'v': {'type': 'string'}, 'as': {'const': 'text'}}}]}}},"
    " {'function': {'name': 'sh', 'parameters': {'properties': {"
    "   'cmd': {'type': 'string'}, 'dir': {'type': 'string'},"
    "   'retries': {'anyOf': [{'type': 'integer'}, {'type': 'null'}]},"
    "   'note': {'type': ['string', 'null']}, 'force': {'type': 'boolean'},"
    "   'opts': {'$ref': '#/$defs/Opts'}, 'ratio': {'type': 'number'}},"
    "   '$defs': {'Opts': {'type': 'object'}}}}}]";

enum {
    THINKING = 1,
    MAY_THINK = 2,
    CUT = 4,
    NO_TOOLS = 8,
    JSON = 16,
    ONE_CALL = 32,
    ENFORCED = 64
};

typedef struct {
    const char *written;
    /* Pieces as [R:reasoning] [C:content] [F:name] [A:arguments] [X:], then ! if a rule ended it */
    const char *expected;
    unsigned flags;
    const char *stop;
} Case;

typedef struct {
    json_object *tools;
    StopStrings stops;
    Reply *reply;
    Pieces pieces;
} Run;

static void begin(Run *run, const Case *test) {
    *run = (Run){.tools = test->flags & NO_TOOLS ? NULL : json_tokener_parse(tools_text)};
    if (test->stop)
        buffer_add_text(&run->stops.items[run->stops.count++], test->stop);
    run->reply =
        reply_new(&(ReplyRules){.may_think = test->flags & MAY_THINK,
                                .in_reasoning = test->flags & THINKING,
                                .call_form = test->flags & JSON ? &json_call_form : &xml_call_form,
                                .tools = run->tools,
                                .one_call = test->flags & ONE_CALL,
                                .calls_enforced = test->flags & ENFORCED,
                                .content_enforced = test->flags & ENFORCED,
                                .calls_alone = test->flags & ENFORCED,
                                .stops = &run->stops});
}

/* Keeps what one step gave, which a stream would send at once. */
static void collect(Run *run, Pieces *step) {
    for (size_t i = 0; i < step->count; i++) {
        Span text = span_of(&step->items[i].text);
        REQUIRE(utf8_valid_length(text.data, text.length) == text.length);
        pieces_add(&run->pieces, step->items[i].kind, text);
    }
    pieces_free(step);
}

static void feed(Run *run, const char *bytes, size_t length) {
    Pieces step = {0};
    reply_feed(run->reply, (Span){bytes, length}, &step);
    collect(run, &step);
}

static bool finish(Run *run, const Case *test) {
    Pieces step = {0};
    bool natural = reply_finish(run->reply, test->flags & CUT, &step);
    collect(run, &step);
    return natural;
}

/* Frees the run. The caller frees the text. */
static char *describe(Run *run, bool natural) {
    Buffer text = {0};
    for (size_t i = 0; i < run->pieces.count; i++)
        buffer_printf(&text, "[%c:%s]", "RCFAX"[run->pieces.items[i].kind],
                      buffer_text(&run->pieces.items[i].text));
    buffer_add_text(&text, natural ? "" : "!");
    pieces_free(&run->pieces);
    reply_free(run->reply);
    buffer_free(&run->stops.items[0]);
    json_object_put(run->tools);
    return text.data;
}

/* Feeds `first` bytes, and the rest `stride` at a time. */
static char *parse_split(const Case *test, size_t first, size_t stride) {
    Run run;
    begin(&run, test);
    size_t length = strlen(test->written);
    feed(&run, test->written, first);
    for (size_t at = first; at < length; at += stride)
        feed(&run, test->written + at, MIN(stride, length - at));
    return describe(&run, finish(&run, test));
}

static void check_split(const Case *test, size_t first, size_t stride) {
    char *found = parse_split(test, first, stride);
    if (strcmp(found, test->expected) != 0)
        ck_abort_msg("%s\nsplit at %zu, then every %zu, gave\n%s\nand not\n%s", test->written,
                     first, stride, found, test->expected);
    free(found);
}

#define CASES(name, ...)                                                                           \
    static const Case name##_cases[] = {__VA_ARGS__};                                              \
    TEST_EACH(name, COUNT_OF(name##_cases)) {                                                      \
        const Case *test = &name##_cases[_i];                                                      \
        size_t length = strlen(test->written);                                                     \
        check_split(test, 0, 1);                                                                   \
        for (size_t first = 0; first <= length; first++)                                           \
            check_split(test, first, length);                                                      \
    }

#define CASE(text, pieces, ...)                                                                    \
    { .written = text, .expected = pieces, .flags = __VA_ARGS__ }

/* clang-format off */
CASES(a_value_loses_one_newline_at_each_end,
    CASE(CALL("sh", "cmd", "\t\tbreak;\n"), "[F:sh][A:{\"cmd\":\"\\t\\tbreak;\\n\"}]", 0),
    CASE(CALL("sh", "cmd", "\n x "), "[F:sh][A:{\"cmd\":\"\\n x \"}]", 0),
    CASE(CALL("sh", "cmd", ""), "[F:sh][A:{\"cmd\":\"\"}]", 0),
    CASE(OPEN("sh") "<parameter=cmd>\n</parameter>\n" CLOSE, "[F:sh][A:{\"cmd\":\"\"}]", 0))

CASES(values_are_typed_by_the_schema,
    CASE(OPEN("sh") PARAMETER("retries", "3") PARAMETER("cmd", "1e5") PARAMETER("opts", "{\"z\": 1.50, \"a\": []}") PARAMETER("force", "True") CLOSE,
         "[F:sh][A:{\"retries\":3,\"cmd\":\"1e5\",\"opts\":{\"z\": 1.50, \"a\": []},\"force\":true}]", 0),
    CASE(CALL("sh", "retries", "None"), "[F:sh][A:{\"retries\":null}]", 0),
    CASE(CALL("sh", "retries", "3 or 4"), "[F:sh][A:{\"retries\":\"3 or 4\"}]", 0),
    CASE(CALL("sh", "note", "null"), "[F:sh][A:{\"note\":null}]", 0),
    CASE(CALL("sh", "note", " nullable"), "[F:sh][A:{\"note\":\" nullable\"}]", 0),
    CASE(CALL("sh", "opts", "{broken"), "[F:sh][A:{\"opts\":\"{broken\"}]", 0),
    CASE(CALL("sh", "undeclared", "7"), "[F:sh][A:{\"undeclared\":\"7\"}]", 0),
    CASE(CALL("unknown", "n", "7"), "[F:unknown][A:{\"n\":\"7\"}]", 0))

CASES(values_are_raw_bytes,
    CASE(CALL("sh", "cmd", "make && wc -l <log"), "[F:sh][A:{\"cmd\":\"make && wc -l <log\"}]", 0),
    CASE(CALL("sh", "cmd", "&amp; \\n \x01"), "[F:sh][A:{\"cmd\":\"&amp; \\\\n \\u0001\"}]", 0))

CASES(quoted_closers_do_not_end_a_value,
    CASE(CALL("sh", "cmd", "a\nputs(\"</parameter></tool_call>\");\nb"),
         "[F:sh][A:{\"cmd\":\"a\\nputs(\\\"</parameter></tool_call>\\\");\\nb\"}]", 0),
    CASE(CALL("sh", "cmd", "a\n</parameter>\nb\n</function>\nc\n</tool_call>\nd"),
         "[F:sh][A:{\"cmd\":\"a\\n</parameter>\\nb\\n</function>\\nc\\n</tool_call>\\nd\"}]", 0),
    CASE(CALL("sh", "cmd", "a\n</parameter>\n</tool_call>\nb"),
         "[F:sh][A:{\"cmd\":\"a\\n</parameter>\\n</tool_call>\\nb\"}]", 0),
    CASE(CALL("sh", "cmd", "a\n<parameter=cmd>\n<parameter=other>\nx</parameter>"),
         "[F:sh][A:{\"cmd\":\"a\\n<parameter=cmd>\\n<parameter=other>\\nx</parameter>\"}]", 0))

CASES(closers_are_repaired_when_there_is_one_reading,
    CASE(OPEN("sh") "<parameter=dir>\nsrc\n" CLOSE, "[F:sh][A:{\"dir\":\"src\"}]", 0),
    CASE(OPEN("sh") PARAMETER("dir", "src") "</parameter>\n" CLOSE, "[F:sh][A:{\"dir\":\"src\"}]", 0),
    CASE(OPEN("sh") "<parameter=dir>\nsrc\n" PARAMETER("cmd", "ls") CLOSE, "[F:sh][A:{\"dir\":\"src\",\"cmd\":\"ls\"}]", 0),
    CASE(OPEN("sh") "<parameter=dir>\nsrc</parameter>\n" CLOSE, "[F:sh][A:{\"dir\":\"src\"}]", 0),
    CASE("<tool_call><function=sh><parameter=dir>src</parameter></function></tool_call>", "[F:sh][A:{\"dir\":\"src\"}]", 0),
    CASE(OPEN("sh") PARAMETER("dir", "src") "</tool_call>", "[F:sh][A:{\"dir\":\"src\"}]", 0),
    CASE(OPEN("sh") PARAMETER("dir", "src"), "[F:sh][A:{\"dir\":\"src\"}]", 0),
    CASE(OPEN("ls") CLOSE "\n</tool_call>\n", "[F:ls][A:{}]", 0))

CASES(what_cannot_be_repaired_is_content,
    CASE("a " OPEN("sh") "oops\n" CLOSE, "[C:a " OPEN("sh") "oops\n" CLOSE "]", 0),
    CASE(OPEN("sh") "<parameter=dir>\nsr", "[F:sh][A:{\"dir\":\"sr][X:][C:" OPEN("sh") "<parameter=dir>\nsr]", 0),
    CASE("<tool_call>demo</tool_call> ", "[C:<tool_call>demo</tool_call> ]", 0))

CASES(a_declared_function_needs_no_wrapper,
    CASE("Looking now.\n<function=ls>\n" CLOSE, "[C:Looking now.][F:ls][A:{}]", 0),
    CASE("x</think><function=ls>\n</function>", "[R:x][F:ls][A:{}]", THINKING),
    CASE("Say <function=ls>\n</function>", "[C:Say <function=ls>\n</function>]", 0),
    CASE("<function=cat>\n</function>", "[C:<function=cat>\n</function>]", 0))

CASES(reasoning_is_kept_apart,
    CASE("Hm.\n\nSo.\n</think>\n\n  Yes.\n", "[R:Hm.\n\nSo.][C:  Yes.\n]", THINKING),
    CASE("<think>\nHm.\n</think>\n\nYes.", "[R:Hm.][C:Yes.]", MAY_THINK),
    CASE("<think>\n\n</think>\n\nYes.", "[C:Yes.]", MAY_THINK),
    CASE(" <b>, <think> and </think>", "[C: <b>, <think> and </think>]", MAY_THINK),
    CASE("<think>a</think>", "[C:<think>a</think>]", 0),
    CASE("Hm </thi", "[R:Hm </thi]", THINKING | CUT))

CASES(a_call_in_reasoning_counts_only_if_the_turn_ends_there,
    CASE("I need the file.\n" CALL("sh", "cmd", "a.c"), "[R:I need the file.][F:sh][A:{\"cmd\":\"a.c\"}]", THINKING),
    CASE("the <tool_call> tag wraps it</think>Done.", "[R:the <tool_call> tag wraps it][C:Done.]", THINKING),
    CASE("Try\n" OPEN("ls") CLOSE "\nNo.\n</think>Done.", "[R:Try\n" OPEN("ls") CLOSE "\nNo.][C:Done.]", THINKING),
    CASE("a\n" OPEN("cat") CLOSE, "[R:a\n" OPEN("cat") CLOSE "]", THINKING),
    CASE("a\n" OPEN("ls") CLOSE, "[R:a\n" OPEN("ls") CLOSE "]", THINKING | CUT),
    CASE("a\n" OPEN("sh") "<parameter=cmd>\nrm", "[R:a\n" OPEN("sh") "<parameter=cmd>\nrm]", THINKING))

CASES(several_calls_follow_each_other,
    CASE("Both.\n\n" CALL("sh", "cmd", "a") "\n" CALL("sh", "dir", "b") "\nSent.",
         "[C:Both.][F:sh][A:{\"cmd\":\"a\"}][F:sh][A:{\"dir\":\"b\"}][C:\nSent.]", 0),
    CASE(CALL("sh", "cmd", "a") "\n" CALL("sh", "dir", "b"), "[F:sh][A:{\"cmd\":\"a\"}]!", ONE_CALL))

CASES(a_cut_call_stays_unfinished,
    CASE(OPEN("sh") "<parameter=dir>\nbuild", "[F:sh][A:{\"dir\":\"build]", CUT),
    CASE(OPEN("sh") PARAMETER("dir", "build"), "[F:sh][A:{\"dir\":\"build]", CUT),
    CASE(OPEN("sh") "<parameter=retries>\n1", "[F:sh][A:{\"retries\":]", CUT),
    CASE(OPEN("ls") "</function>\n</tool_", "[F:ls][A:{}]", CUT),
    CASE("<tool_call>\n{\"name\": \"sh\", \"arguments\": {\"dir\": \"build", "[F:sh][A:{\"dir\": \"build]", JSON | CUT),
    CASE("<tool_call>\n{\"name\": \"s", "[C:<tool_call>\n{\"name\": \"s]", JSON | CUT))

CASES(without_tools_markup_is_content,
    CASE("<tool_call>demo</tool_call>", "[C:<tool_call>demo</tool_call>]", NO_TOOLS),
    CASE(CALL("sh", "cmd", "a"), "[C:" CALL("sh", "cmd", "a") "]", NO_TOOLS))

CASES(calls_in_json,
    CASE("Ok\n" JSON_CALL("{\"name\": \"sh\", \"arguments\": {\"z\": 1.50, \"a\": {\"b\": \"}\\\"</tool_call>\\\\\"}}}") "\n" JSON_CALL("{\"name\":\"ls\",\"arguments\":{}}"),
         "[C:Ok][F:sh][A:{\"z\": 1.50, \"a\": {\"b\": \"}\\\"</tool_call>\\\\\"}}][F:ls][A:{}]", JSON),
    CASE(JSON_CALL("{\"name\": \"sh\", \"arguments\": {\"cmd\": \"a\nb\"}"), "[F:sh][A:{\"cmd\": \"a\\nb\"}]", JSON),
    CASE(JSON_CALL("{\"arguments\": {\"z\": 1.50, \"a\": 1}, \"name\": \"sh\"}"), "[F:sh][A:{\"z\": 1.50, \"a\": 1}]", JSON),
    CASE(JSON_CALL("{\"name\": \"sh\", \"arguments\": \"{\\\"a\\\": 1}\"}"), "[F:sh][A:{\"a\": 1}]", JSON),
    CASE(JSON_CALL("{\"name\": \"ls\"}"), "[F:ls][A:{}]", JSON),
    CASE(JSON_CALL("{\"nom\": \"ls\"}"), "[C:" JSON_CALL("{\"nom\": \"ls\"}") "]", JSON),
    CASE(JSON_CALL("{\"name\": \"sh\", \"arguments\": {a}}"), "[F:sh][A:{a][X:][C:" JSON_CALL("{\"name\": \"sh\", \"arguments\": {a}}") "]", JSON),
    CASE("Hm\n" JSON_CALL("{\"name\": \"ls\", \"arguments\": {}}"), "[R:Hm][F:ls][A:{}]", JSON | THINKING))

CASES(one_argument_may_decide_the_type_of_another,
    CASE(OPEN("set") PARAMETER("v", "7") PARAMETER("as", "text") CLOSE, "[F:set][A:{\"v\":\"7\",\"as\":\"text\"}]", 0),
    CASE(OPEN("set") PARAMETER("as", "count") PARAMETER("v", "7") CLOSE, "[F:set][A:{\"as\":\"count\",\"v\":7}]", 0),
    CASE(OPEN("set") PARAMETER("v", "7") "<parameter=as>\nte", "[F:set][A:{]", CUT))

CASES(a_layout_of_the_models_own_ends_in_a_newline,
    CASE(CALL("sh", "opts", "{\"a\":[1,2]}"), "[F:sh][A:{\"opts\":{\"a\":[1,2]}}\n]", 0),
    CASE(JSON_CALL("{\"name\": \"sh\", \"arguments\": {\"a\":1}}"), "[F:sh][A:{\"a\":1}\n]", JSON),
    CASE(JSON_CALL("{\"name\": \"sh\", \"arguments\": {\"a\": \"\\u00e9\"}}"), "[F:sh][A:{\"a\": \"\\u00e9\"}\n]", JSON),
    CASE(JSON_CALL("{\"name\": \"sh\", \"arguments\": {\"a\": \"\\u001b:,\\\\/\"}}"), "[F:sh][A:{\"a\": \"\\u001b:,\\\\/\"}]", JSON))

#define BARE_LS "{\"name\": \"ls\", \"arguments\": {}}"

CASES(a_declared_function_in_json_needs_no_wrapper,
    CASE("Looking now.\n" BARE_LS "\n</tool_call>", "[C:Looking now.][F:ls][A:{}]", JSON),
    CASE("Say " BARE_LS, "[C:Say " BARE_LS "]", JSON),
    CASE("{\"name\": \"cat\", \"arguments\": {}}", "[C:{\"name\": \"cat\", \"arguments\": {}}]", JSON),
    CASE("{\"name\": \"ls\"}", "[C:{\"name\": \"ls\"}]", JSON))

CASES(constrained_text_is_no_call,
    CASE(BARE_LS, "[C:" BARE_LS "]", JSON | ENFORCED),
    CASE("[\"<tool_call><function=ls></function>\"]", "[C:[\"<tool_call><function=ls></function>\"]]", ENFORCED),
    CASE(OPEN("ls") CLOSE "\n\nThe", "[F:ls][A:{}]", ENFORCED),
    CASE(OPEN("ls") CLOSE "\n" OPEN("ls") CLOSE, "[F:ls][A:{}][F:ls][A:{}]", ENFORCED))

CASES(a_call_in_another_order_keeps_its_digits,
    CASE(JSON_CALL("{\"arguments\": {\"n\": 123456789012345678901234567890}, \"name\": \"sh\"}"),
         "[F:sh][A:{\"n\": 123456789012345678901234567890}]", JSON))

CASES(text_is_valid_utf8,
    CASE("\xF0\x9F\xA6\x80", "[C:\xF0\x9F\xA6\x80]", 0),
    CASE("\xE2\x82x\n" OPEN("ls") CLOSE, "[C:" REPLACEMENT "x][F:ls][A:{}]", 0),
    CASE("caf\xC3", "[C:caf" REPLACEMENT "]", CUT),
    CASE("\xED\xA0\x80.\xC0\xAF.\xF4\x90", "[C:" REPLACEMENT REPLACEMENT REPLACEMENT "." REPLACEMENT REPLACEMENT "." REPLACEMENT REPLACEMENT "]", 0),
    CASE(CALL("sh", "cmd", "\xC3\xA9\xFF"), "[F:sh][A:{\"cmd\":\"\xC3\xA9" REPLACEMENT "\"}]", 0))

CASES(stop_strings_match_in_content_only,
    CASE("end with FIN</think>42 FIN more", "[R:end with FIN][C:42 ]!", THINKING, .stop = "FIN"),
    CASE("42 FI", "[C:42 FI]", 0, .stop = "FIN"),
    CASE("aaab!", "[C:a]!", NO_TOOLS, .stop = "aab"),
    CASE("\xC3\xA8\xC3\xA9", "[C:\xC3\xA8]!", 0, .stop = "\xC3\xA9"),
    CASE("one\n", "[C:one]!", CUT, .stop = "\n"),
    CASE("F" CALL("sh", "cmd", "FIN"), "[C:F][F:sh][A:{\"cmd\":\"FIN\"}]", 0, .stop = "FIN"))

/* `expected` is what must be out before the reply goes on. */
static const Case unfinished[] = {
    CASE(OPEN("sh") "<parameter=cmd>\ngrep -r", "[F:sh][A:{\"cmd\":\"grep -r]", 0),
    CASE(OPEN("sh") "<parameter=note>\nnot", "[F:sh][A:{\"note\":\"not]", 0),
    CASE("<tool_call>\n{\"name\": \"sh\", \"arguments\": {\"cmd\": \"gr", "[F:sh][A:{\"cmd\": \"gr]", JSON),
    CASE("So a<b", "[R:So a<b]", THINKING),
    CASE("42 F", "[C:42 ]", NO_TOOLS, .stop = "FIN"),
};
/* clang-format on */

TEST_EACH(text_is_passed_on_as_it_comes, COUNT_OF(unfinished)) {
    Run run;
    begin(&run, &unfinished[_i]);
    feed(&run, unfinished[_i].written, strlen(unfinished[_i].written));
    char *found = describe(&run, true);
    ck_assert_str_eq(found, unfinished[_i].expected);
    free(found);
}

/* Unless the reply was cut, a call is either retracted or has an object for its arguments. */
static int count_sound_calls(const Case *test) {
    Run run;
    begin(&run, test);
    feed(&run, test->written, strlen(test->written));
    finish(&run, test);
    int calls = 0;
    const Piece *end = run.pieces.items + run.pieces.count;
    for (const Piece *piece = run.pieces.items; piece < end; piece++) {
        if (piece->kind != PIECE_ARGUMENTS || (piece + 1 < end && piece[1].kind == PIECE_RETRACT))
            continue;
        json_object *value;
        Error error;
        if (!json_parse(piece->text.data, piece->text.length, &value, &error))
            ck_abort_msg("%s gave %s", test->written, piece->text.data);
        json_object_put(value);
        calls++;
    }
    free(describe(&run, true));
    return calls;
}

TEST(jumbled_markup_parses_the_same_in_any_split) {
    /* clang-format off */
    static const char *const fragments[] = {
        /* NOLINTNEXTLINE(bugprone-suspicious-missing-comma) */
        OPEN("sh"), "<tool_call>", "<function=ls>", "<parameter=cmd>", "<parameter=opts>",
        "<parameter=retries>", "</parameter>", "\n</parameter>\n", "</function>", CLOSE,
        "</tool_call>", "<think>", "</think>", "<tool_call>{\"name\":\"sh\",\"arguments\":{",
        "\"k\":1", "{", "}", "\"", "\\", "\n", "\n", " ", "<", "7", "FI", "N", "\xC3", "\xA9",
        OPEN("sh") "<parameter=cmd>", OPEN("sh") "<parameter=opts>\n", "\"k\":\"v\"}}"};
    /* clang-format on */
    Random random = {.seed = 1};
    int calls = 0;
    for (int round = 0; round < 6000; round++) {
        Buffer text = {0};
        for (int i = random_below(&random, 24); i >= 0; i--)
            buffer_add_text(&text, fragments[random_below(&random, COUNT_OF(fragments))]);
        Case test = {.written = text.data,
                     .flags = (unsigned)random_below(&random, 128) & ~(unsigned)NO_TOOLS,
                     .stop = random_below(&random, 2) ? "FIN" : NULL};
        char *whole = parse_split(&test, text.length, 1);
        test.expected = whole;
        check_split(&test, 0, 1);
        check_split(&test, 0, 2 + (size_t)random_below(&random, 20));
        calls += test.flags & CUT ? 0 : count_sound_calls(&test);
        free(whole);
        buffer_free(&text);
    }
    ck_assert_int_gt(calls, 100);
}
