#include "tests/unit/scratch.h"

#include <stdlib.h>

#include "tests/support/temporary.h"

static char *folder;

static void remove_folder(void) {
    temporary_remove(folder);
}

/* Not under TMPDIR, which may be too long to hold sockets. */
const char *scratch_folder(void) {
    if (!folder) {
        folder = temporary_make("/tmp", "coppice-unit-XXXXXX", &(Error){0});
        REQUIRE(folder && atexit(remove_folder) == 0);
    }
    return folder;
}
