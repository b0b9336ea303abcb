/* Builds a Batch on the host, and sends it to the device in one copy. */
#pragma once

#include "base/buffer.h"
#include "model/workspace.h"

typedef struct {
    Backend *backend;
    int max_rows, max_sequences;
    Row *rows;
    Sequence *sequences;
    IdList pages;
    const int32_t **page_tables; /* of each sequence, until the batch is sent */
    Buffer staging;
    char *device;
    Batch batch; /* counts what has been added; its pointers are set by batcher_send() */
} Batcher;

void batcher_init(Batcher *batcher, Workspace *workspace, int max_rows, int max_sequences);
void batcher_free(Batcher *batcher);

void batcher_begin(Batcher *batcher);

/* Starts a sequence whose state is in `slot`. The caller may then change its `source_slot` and
 * add snapshots. */
Sequence *batcher_add_sequence(Batcher *batcher, const int32_t *pages, int past, int slot,
                               bool is_tree);

/* Adds a row to the last sequence. `parent` counts from that sequence's first row. */
void batcher_add_row(Batcher *batcher, int32_t token, int parent);
void batcher_add_chain(Batcher *batcher, const int32_t *tokens, int count);

/* Valid until the next batcher_begin(). */
const Batch *batcher_send(Batcher *batcher);
