/* For targets that read files: an input is up to three of them, between separators. */
#pragma once

#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "checkpoint/tensor.h"

enum { MAX_PARTS = 3 };

static char folder[] = P_tmpdir "/coppice-fuzz-XXXXXX";
static const char *const *written; /* [MAX_PARTS], with NULLs after the last */

static void remove_parts(void) {
    for (int i = 0; written && i < MAX_PARTS && written[i]; i++) {
        char *path = xasprintf("%s/%s", folder, written[i]);
        unlink(path);
        free(path);
    }
}

static void remove_folder(void) {
    remove_parts();
    rmdir(folder);
}

/* An input of n parts is written under names[n - 1]. */
static void write_parts(const uint8_t *data, size_t size,
                        const char *const names[MAX_PARTS][MAX_PARTS]) {
    static const char separator[] = "\n=====\n";
    if (!written)
        REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
    remove_parts();
    const uint8_t *starts[MAX_PARTS] = {data}, *ends[MAX_PARTS];
    int last = 0;
    while (last + 1 < MAX_PARTS && (ends[last] = memmem(starts[last], data + size - starts[last],
                                                        separator, strlen(separator)))) {
        starts[last + 1] = ends[last] + strlen(separator);
        last++;
    }
    ends[last] = data + size;
    written = names[last];
    for (int i = 0; i <= last; i++)
        REQUIRE(file_write_in(folder, written[i], starts[i], ends[i] - starts[i], &(Error){0}));
}

/* Every tensor can be found and read, and all together are no larger than the input. */
static void require_sound(const TensorSet *set, size_t size) {
    Error error;
    for (size_t index = 0; index < set->count; index++) {
        const Tensor *tensor = &set->tensors[index];
        REQUIRE(tensors_find(set, tensor->name) == tensor && tensor->bytes <= size);
        size -= tensor->bytes;
        void *bytes = xmalloc(tensor->bytes);
        REQUIRE(tensor_read_raw(tensor, 0, tensor->bytes, bytes, &error));
        free(bytes);
        if (!tensor->is_float || !tensor->bytes)
            continue;
        int64_t count = 1;
        for (int i = 0; i < tensor->rank; i++)
            count *= tensor->shape[i];
        float *values = xmalloc(count * sizeof *values);
        REQUIRE(tensor_read(tensor, 0, (int)count, values, &error) || strstr(error.text, "NaN"));
        free(values);
    }
}
