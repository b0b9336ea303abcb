/* The folder that `coppice quantize` writes. */
#pragma once

#include "base/json.h"
#include "checkpoint/tensor.h"

/* The folder appears whole or not at all. It is filled under another name, beside its own. */

typedef struct {
    char *target, *path;
    int fd; /* of `path`, which it locks against another run; -1 unless that is ours to remove */
} Staging;

/* Refuses a target that exists, and clears what a killed run left. Close it either way. */
bool staging_open(Staging *staging, const char *target, Error *error);

/* Waits until the files so far are on the disk. */
bool staging_flush(const Staging *staging, Error *error);

/* Flushes the folder, and gives it its name. */
bool staging_commit(Staging *staging, Error *error);

/* Removes the folder, unless it was committed. */
void staging_close(Staging *staging);

/* Its safetensors file is laid out first, and then filled in any order, by any thread. */

/* Starts zeroed. Of each tensor it uses the name, dtype, rank, shape, bytes and offset. */
typedef struct {
    Tensor *tensors;
    int count;
    char *path; /* NULL until the file is made */
    int fd;
    uint64_t bytes;
} Archive;

/* Copies the name, and gives the tensor's index. */
int archive_add(Archive *archive, Tensor tensor);

/* Writes the header and reserves all the file's space, so that a full disk shows at once. */
bool archive_create(Archive *archive, const char *folder, const char *name, Error *error);

/* From the tensor's byte `first` on. */
bool archive_write(const Archive *archive, int tensor, uint64_t first, const void *data,
                   size_t bytes, Error *error);

void archive_close(Archive *archive);

/* Its other files */

typedef struct {
    json_object *excluded; /* the list of modules that are not quantised */
    bool is_calibrated;    /* it has input scales and KV scales */
    bool is_w4a4;          /* else engines are told to keep activations in 16 bits */
    bool has_own_head;
    bool is_qwen3_reranker; /* which only the source's name may have said */
} Metadata;

/* Copies the tokenizer, the templates and the like from `source` to `folder`, and writes
 * config.json and hf_quant_config.json as ModelOpt does. */
bool metadata_write(const char *source, const char *folder, const Metadata *metadata, Error *error);
