#include <errno.h>
#include <string.h>

#include "tests/unit/unit.h"

enum { TIMEOUT_SECONDS = 120 };

static Suite *suite;

/* Constructors of one file run together. */
void unit_register(const char *file, const TTest *test, int repeats) {
    static const char *last_file;
    static TCase *test_case;
    if (!suite)
        suite = suite_create(program_invocation_short_name);
    if (!last_file || strcmp(file, last_file) != 0) {
        test_case = tcase_create(strrchr(file, '/') + 1);
        tcase_set_timeout(test_case, TIMEOUT_SECONDS);
        suite_add_tcase(suite, test_case);
        last_file = file;
    }
    tcase_add_loop_test(test_case, test, 0, repeats);
}

int main(void) {
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed ? 1 : 0;
}
