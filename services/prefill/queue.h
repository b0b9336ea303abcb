/* A prefill worker's queue, and which prompts make up the next pass. It does no I/O.
 *
 * Only the most urgent prompts are computed; the gateway sees to it that no other starves. Of
 * those, one leads a pass: that of the lowest rank, unless another has much less left to do. But
 * the prompt that has waited longest is never passed over twice running. So a short prompt waits
 * for at most one more chunk, and none of them starves.
 *
 * Rows that the leader leaves go by rank to prompts that can end in them. A long prompt gets none,
 * as its rows would only delay the first tokens of the others.
 *
 * Only a leader's rows may be an image's. From the start of an image's encoding until its last row
 * is computed, its prompt leads in place of any other that is at an image. So no image is given up
 * half encoded, or loses its embeddings, but to a more urgent one. */
#pragma once

#include <sys/queue.h>

#include "engine/prefiller.h"
#include "prefill.pb.h"

typedef struct QueuedPrompt {
    uint64_t request;
    PrefillJob job;
    Prompt prompt;
    uint64_t waits_since; /* the passes that had run when it came, or last led one */
    LIST_ENTRY(QueuedPrompt) link;
} QueuedPrompt;

/* One that is zeroed but for `chunk_rows` is empty. */
typedef struct {
    int chunk_rows;
    LIST_HEAD(, QueuedPrompt) prompts; /* by rank */
    uint64_t hold;                     /* as in the message Hold */
    uint64_t passes;
    bool jumped;            /* the last pass was not led by the one that had waited longest */
    QueuedPrompt *at_image; /* NULL, or the last that led with an image in its rows */
    int at_image_from;      /* what that had computed then */
} PrefillQueue;

void queue_add(PrefillQueue *queue, uint64_t request, const PrefillJob *job, const int32_t *ids,
               int count, PromptImages images);
void queue_rerank(PrefillQueue *queue, QueuedPrompt *queued, uint64_t rank);
void queue_drop(PrefillQueue *queue, QueuedPrompt *queued);
QueuedPrompt *queue_find(const PrefillQueue *queue, uint64_t request); /* or NULL */

/* Drops all but those of gateway `keep`, which may be -1, and ends a hold. */
void queue_abandon(PrefillQueue *queue, int64_t keep);

bool queue_has_work(const PrefillQueue *queue);

/* Gives how many there are in `pass`, the leader first. The queue must have work. */
int queue_next_pass(PrefillQueue *queue, QueuedPrompt *pass[MAX_PREFILL_BATCH]);
