/* The device buffers that drafting and verification share. */
#pragma once

#include "model/batcher.h"
#include "model/forward.h"
#include "stream.h"

typedef struct {
    const Model *model;
    int max_streams, tree_rows; /* a pass has at most their product of rows */
    Workspace workspace;
    Forward forward;
    Batcher batcher;

    /* On the device. */
    float *hidden;  /* [rows][hidden]: the output of a pass */
    float *carried; /* [max_streams][tree_rows][hidden]: see Stream.behind */
    float *chains;  /* [max_streams][hidden]: the end of each draft chain */
    float *logits;  /* [rows][vocab] */
    Candidate *ranked;
    int32_t *indices;
    Path *paths;

    /* On the host. */
    Candidate *best; /* [rows][k], after engine_rank() */
    float *logit_row;
    IdList gather;
} Engine;

bool engine_init(Engine *engine, const Model *model, int max_streams, int tree_rows, Error *error);
void engine_free(Engine *engine);

/* Sends `gather` to the device and empties it. The copy is valid until the next call. */
const int32_t *engine_send_gather(Engine *engine);

/* Computes the logits of `hidden`, and waits for the k best of each row's first `limit`. */
bool engine_rank(Engine *engine, const float *hidden, int rows, int k, int limit, Error *error);

/* The index of a stream's first vector in `carried`. */
static inline int engine_lane_start(const Engine *engine, const Stream *stream) {
    return stream->lane * engine->tree_rows;
}
