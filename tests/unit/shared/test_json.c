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
