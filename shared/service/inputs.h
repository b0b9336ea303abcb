/* A pooling model's inputs in a message's payload: a header for each, then their ids end to end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int32_t length;
    int32_t second;      /* where token type 1 begins, or `length` */
    int32_t full_length; /* before truncation; past the limit, it may be only a lower bound */
} InputHeader;

typedef struct {
    const InputHeader *headers;
    const int32_t *ids;
    int count;
    size_t tokens;
} PackedInputs;

/* Points into the payload. False unless that holds exactly `count` inputs. */
static inline bool inputs_unpack(const void *payload, size_t bytes, int count, PackedInputs *out) {
    const InputHeader *headers = payload;
    if (count < 0 || bytes / sizeof *headers < (size_t)count)
        return false;
    *out = (PackedInputs){headers, (const int32_t *)(headers + count), count, 0};
    for (int i = 0; i < count; i++) {
        if (headers[i].length < 0)
            return false;
        out->tokens += (size_t)headers[i].length;
    }
    return bytes == (size_t)count * sizeof *headers + out->tokens * sizeof *out->ids;
}
