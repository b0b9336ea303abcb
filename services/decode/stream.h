/* One request in a decode worker. */
#pragma once

#include "sampler.h"
#include "tree.h"

typedef struct {
    uint64_t request;
    DecodeJob job;
    /* Once admitted, all but the last have KV, and the lease's slot has the state after them. */
    IdList ids;
    int tokens_left;
    Sampler sampler;
    Generated news; /* of the last round, or of the admission */
    bool ended;
    DecodeEnd end;

    /* The decoder's own. The last `behind` ids have no MTP row yet. The hidden vectors of the
     * tokens before them wait in this stream's `lane` of Engine.carried. */
    int lane, behind;
    Guesses guesses;
    Tree tree;
} Stream;

Stream *stream_new(uint64_t request, const DecodeJob *job, const int32_t *ids, int count);
void stream_free(Stream *stream);

/* Adds a chosen token to the ids and the news, and ends the stream if it is the last. */
void stream_add_token(Stream *stream, int32_t token);

/* The ids that have KV, once the stream is admitted. */
static inline int stream_past(const Stream *stream) {
    return (int)stream->ids.count - 1;
}
