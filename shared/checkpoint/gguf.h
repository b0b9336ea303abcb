/* A model in GGUF: one file, or the shards of a split one. Every length and offset has been checked
 * against the files. Errors name the file, and the key or the tensor. */
#pragma once

#include "checkpoint/gguf_metadata.h"
#include "checkpoint/tensor.h"

typedef struct {
    GgufMetadata metadata; /* of the first shard, which is tensors->shards[0] */
    TensorSet *tensors;    /* to keep them past gguf_close(), take this and leave NULL */
} Gguf;

/* `path` may be any shard. A tensor of a type that no Format stands for is refused.
 *
 * A model without an MTP block takes the one in an mtp-*.gguf beside it, if that was made for a
 * model of its shape. Metadata and tensors then read as if one file had held both. */
Gguf *gguf_open(const char *path, Error *error);

/* The metadata alone: `tensors` is NULL. */
Gguf *gguf_open_metadata(const char *path, Error *error);

void gguf_close(Gguf *gguf);
