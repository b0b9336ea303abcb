/* Takes the requests for a pooling model, which embeds or reranks, through the services:
 *
 *   EncodeBatch, a piece at a time -> PoolJob, a pass at a time
 *
 * All of a request's inputs are tokenized before any is computed, so a refusal comes quickly. A
 * worker holds only the pass that it runs and the next. Each is made up when there is room for it,
 * from the requests that wait by then, so small ones share a pass and an urgent one waits little.
 *
 * The scheduler owns it, and its functions here are as the scheduler's. */
#pragma once

#include "peers.h"
#include "service/bus.h"

enum {
    PIECE_BYTES = 32 << 10, /* of text, unless one input is longer */
    PIECE_INPUTS = 128,
    TOKENIZER_PIECES = 4, /* of all requests together, so a chat's prompt waits for no more */
    WORKER_PASSES = 2,
};

typedef struct PoolQueue PoolQueue;

/* `last_number` is the low half of the last request number that this gateway used. */
PoolQueue *pool_queue_new(Peers *peers, uint32_t *last_number);
void pool_queue_free(PoolQueue *queue);

/* Takes over the answer, which has its rank. */
void pool_queue_submit(PoolQueue *queue, Answer *answer);
void pool_queue_cancel(PoolQueue *queue, const void *listener);

/* False if the message is not about a piece or a pass. */
bool pool_queue_receive(PoolQueue *queue, const Message *message);

/* Takes back what services that are dead or silent held. */
void pool_queue_review(PoolQueue *queue);

/* Hands out pieces and passes. Call it after any change. */
void pool_queue_dispatch(PoolQueue *queue);

void pool_queue_fail_all(PoolQueue *queue, Fault fault);

/* Lists its requests, oldest first, and gives their count. */
int pool_queue_list(const PoolQueue *queue, Answer **answers);

/* The pieces or passes that a service holds. */
int pool_queue_load(const PoolQueue *queue, uint64_t peer);

/* Whether a request with a lower serial than that has yet to be done with the role. */
bool pool_queue_needs(const PoolQueue *queue, Role role, uint64_t before_serial);
