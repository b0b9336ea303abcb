#include "tests/support/temporary.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

char *temporary_make(const char *parent, const char *pattern, Error *error) {
    char *folder = xasprintf("%s/%s", parent, pattern);
    if (mkdtemp(folder))
        return folder;
    error_format(error, "can't make %s: %s", folder, strerror(errno));
    free(folder);
    return NULL;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

void temporary_remove(char *folder) {
    if (folder)
        nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(folder);
}
