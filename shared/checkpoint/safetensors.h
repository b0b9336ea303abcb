/* The tensors of a folder's model.safetensors, or of the shards that its index lists. */
#pragma once

#include "backend/matrix.h"
#include "base/error.h"

enum { MAX_RANK = 8 };

typedef struct {
    char *name;
    const char *path; /* of its file */
    char dtype[16];
    bool is_float; /* F32, F16 or BF16, as `format` says */
    Format format;
    int rank;
    int64_t shape[MAX_RANK];
    int fd;
    uint64_t offset, bytes; /* within the file, which has been checked to hold them */
} Tensor;

typedef struct Safetensors Safetensors;

Safetensors *safetensors_open(const char *folder, Error *error);
void safetensors_close(Safetensors *files);

/* NULL when absent. Valid until the files are closed. */
const Tensor *safetensors_find(const Safetensors *files, const char *name);

/* Reads `count` values of a float tensor from value `first` on. A NaN or an infinity is an error.
 * Any thread may call it. */
bool tensor_read(const Tensor *tensor, size_t first, int count, float *values, Error *error);

/* Drops the files from the page cache, which a Jetson's GPU would otherwise have to compete with.
 */
void safetensors_forget(const Safetensors *files);
