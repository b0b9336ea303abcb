#include "tests/unit/scratch.h"

#include <ftw.h>
#include <stdio.h>

#include "base/memory.h"

static char *folder;

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

static void remove_folder(void) {
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(folder);
}

const char *scratch_folder(void) {
    if (!folder) {
        folder = xstrdup("/tmp/coppice-unit-XXXXXX");
        REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
    }
    return folder;
}
