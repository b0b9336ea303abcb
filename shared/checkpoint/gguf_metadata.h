/* The keys and values at the start of a GGUF file. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "checkpoint/tensor.h"

enum { GGUF_SHORT_ARRAY = 256 };

/* An array's items that are still to be read. */
typedef struct {
    const char *at;
    size_t count;
    uint32_t type;
} GgufArray;

typedef struct {
    /* An object, by whole key: "qwen35.block_count". Integers, floats, flags and strings are
     * JSON's. Arrays of more than GGUF_SHORT_ARRAY items are left out. */
    json_object *values;

    /* Private. */
    json_object *arrays; /* by key: where the array starts in `bytes` */
    Buffer bytes;        /* the file's first bytes */
} GgufMetadata;

/* An array of any length, valid as long as the metadata. Empty when the key holds none. */
GgufArray gguf_array(const GgufMetadata *metadata, const char *key);

/* Take the array's next item. False at its end, or when its items are of another kind. A text need
 * not be UTF-8, and ends with no NUL. */
bool gguf_next_integer(GgufArray *array, int64_t *out);
bool gguf_next_text(GgufArray *array, const char **text, size_t *length);

void gguf_metadata_free(GgufMetadata *metadata);

/* For gguf.c, which reads on where the metadata ends. */

typedef struct {
    const Shard *shard;
    GgufMetadata *metadata; /* starts zeroed; free it after a failure too */
    size_t at;
    Error *error;
} GgufCursor;

bool gguf_read_metadata(GgufCursor *cursor, uint64_t *tensor_count);

/* Copies the next bytes. */
bool gguf_take(GgufCursor *cursor, void *out, size_t bytes);

/* The next string, which must be printable and fit `size` with its NUL. */
bool gguf_take_name(GgufCursor *cursor, char *name, size_t size);
