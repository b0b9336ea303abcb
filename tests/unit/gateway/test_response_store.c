#include "dialects.h"
#include "services/gateway/api/response_store.h"

enum { MOST_BYTES = 64 << 10, BODY_BYTES = 4000 };

static void put(StoreView view, const char *id, const char *previous, const char *input) {
    static const char body[BODY_BYTES];
    StoredResponse *response = response_store_begin(
        view, response_store_hold(view, span_of_text(previous)), span_of_text(input));
    response_store_publish(response, id, (Span){body, sizeof body});
    response_store_release(response);
}

static bool has(StoreView view, const char *id) {
    AUTO(buffer_free) Buffer body = {0};
    return response_store_write_body(view, span_of_text(id), &body);
}

TEST(the_least_recently_used_make_room_and_a_conversation_outlasts_its_start) {
    ResponseStore *store = response_store_new(MOST_BYTES);
    StoreView view = response_store_view(store, span_of_text("key"));
    AUTO(buffer_free) Buffer expected = {0}, history = {0};
    put(view, "used", "", "0,");
    for (int i = 1; i <= 50; i++) {
        AUTO_FREE char *id = xasprintf("%d", i), *previous = xasprintf("%d", i - 1);
        AUTO_FREE char *input = xasprintf("%d,", i);
        put(view, id, previous, input);
        buffer_add_text(&expected, input);
        ck_assert(has(view, "used"));
    }
    int kept = 0;
    for (int i = 1; i <= 50; i++) {
        AUTO_FREE char *id = xasprintf("%d", i);
        kept += has(view, id);
    }
    ck_assert(!has(view, "1") && has(view, "49") && kept < MOST_BYTES / BODY_BYTES);

    StoredResponse *last = response_store_hold(view, span_of_text("50"));
    ck_assert(response_store_delete(view, span_of_text("50")) && !has(view, "50"));
    response_store_write_history(last, &history);
    ck_assert_str_eq(history.data, expected.data);
    response_store_release(last);
    response_store_free(store);
}
