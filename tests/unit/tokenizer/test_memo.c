#include <stdio.h>

#include "services/tokenizer/tokens/memo.h"
#include "tests/unit/unit.h"

static Text segment(int32_t number) {
    static char text[32];
    snprintf(text, sizeof text, "segment %d", number);
    return text_of(text);
}

static bool recalls(Memo *memo, int32_t number) {
    IdList ids = {0};
    bool found = memo_recall(memo, segment(number), &ids);
    ck_assert(found ? ids.count == 2 && ids.ids[0] == number && ids.ids[1] == -number : !ids.count);
    ids_free(&ids);
    return found;
}

TEST(a_full_memo_keeps_what_is_in_use_and_forgets_the_rest) {
    enum { BYTES = 4096, STORED = 1000 };
    Memo *memo = memo_new(BYTES);
    for (int32_t number = 0; number < STORED; number++) {
        ck_assert(!recalls(memo, number));
        memo_store(memo, segment(number), (int32_t[]){number, -number}, 2);
        ck_assert(recalls(memo, number) && recalls(memo, 0));
    }
    for (int32_t number = 1; number < STORED - BYTES / 16; number++)
        ck_assert(!recalls(memo, number));
    memo_free(memo);
}

TEST(a_segment_larger_than_the_memo_is_not_kept) {
    Memo *memo = memo_new(16);
    memo_store(memo, segment(1), (int32_t[]){1, -1}, 2);
    ck_assert(!recalls(memo, 1));
    memo_free(memo);
}
