#include "base/json.h"
#include "base/memory.h"
#include "tests/unit/unit.h"

TEST(text_beyond_ascii_is_kept) {
    static const char text[] = "{\"clé\": \"🌳 é\"}";
    json_object *value;
    Error error;
    ck_assert_msg(json_parse(text, strlen(text), &value, &error), "%s", error.text);
    ck_assert_str_eq(json_text(value, "clé", ""), "🌳 é");
    json_object_put(value);
}

static const char *const malformed[] = {"[\"é\",]", "[\"é\"] x", "[\"é\" /**/]", "[\"é", "[é]", ""};

TEST_EACH(malformed_text_is_refused, COUNT_OF(malformed)) {
    json_object *value;
    Error error;
    ck_assert(!json_parse(malformed[_i], strlen(malformed[_i]), &value, &error));
    ck_assert_ptr_null(value);
    assert_contains(error.text, "invalid JSON at byte");
}

static bool add_digit(void *sum, json_object *row, Error *error) {
    *(double *)sum = 10 * *(double *)sum + json_number(row, "n", 0);
    return json_member(row, "n") || error_set(error, "no n");
}

TEST(lines_may_end_in_any_way_and_follow_a_mark) {
    static const char text[] = "{\"n\":1}\r\n\r\n \t\n\xEF\xBB\xBF{\"n\":2} \r{\"n\":3}\n{}";
    double sum = 0;
    Error error;
    ck_assert(json_parse_lines(text, strlen(text) - 3, add_digit, &sum, &error));
    ck_assert_double_eq(sum, 123);
    ck_assert(!json_parse_lines(text, strlen(text), add_digit, &sum, &error));
    ck_assert_str_eq(error.text, "line 6: no n");
}
