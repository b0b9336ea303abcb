/* Check tests that register themselves. Each file is one test case, named after the file, so
 * CK_RUN_CASE=test_options.c runs one. */
#pragma once

#include <check.h>
#include <stdbool.h>
#include <string.h>

void unit_register(const char *file, const TTest *test, int repeats);

/* Runs with `_i` from 0 to repeats - 1. */
#define TEST_EACH(name, repeats)                                                                   \
    static void name(int _i);                                                                      \
    __attribute__((constructor)) static void register_##name(void) {                               \
        static const TTest test = {#name, name, __FILE__, __LINE__};                               \
        unit_register(__FILE__, &test, (int)(repeats));                                            \
    }                                                                                              \
    static void name(int _i CK_ATTRIBUTE_UNUSED)

#define TEST(name) TEST_EACH(name, 1)

#define assert_contains(text, part)                                                                \
    ck_assert_msg(strstr(text, part), "'%s' does not contain '%s'", text, part)
