/* One request in a decode worker. */
#pragma once

#include <sys/queue.h>

#include "decode.pb.h"
#include "engine/drafting.h"
#include "grammar/constraint.h"

typedef struct Stream {
    uint64_t request;
    DecodeJob job;
    /* Once admitted, all but the last have KV. The lease's slot has the state after those, once it
     * has been advanced along `pending`. */
    IdList ids;
    Buffer alterations; /* an Alteration for each token that a bias or a penalty concerns */
    int32_t *places; /* [vocab]: 1 + a token's index among those, or 0; NULL until there is one */
    Constraint *constraint; /* or NULL */
    ConstraintState state;  /* after the ids */
    Generated news;         /* of the last round, or of the admission */
    Buffer logprobs;        /* the news's payload */
    bool ended;
    DecodeEnd end;
    TAILQ_ENTRY(Stream) waiting; /* until it is admitted */

    /* The decoder's own. */
    int batch_slot;
    Path pending;
    Drafting drafting;
    bool has_joined; /* the drafter */
} Stream;

Stream *stream_new(uint64_t request, const DecodeJob *job, const int32_t *ids, int count);
void stream_free(Stream *stream);

/* Holds the stream to a constraint, which it takes over, from the start of its reply. */
void stream_constrain(Stream *stream, Constraint *constraint);

/* Takes the same lease with more pages, and may go on for as many more tokens as they hold. */
void stream_extend(Stream *stream, const Lease *lease);

/* All but its place among a batch's alterations. */
Sampler stream_sampler(const Stream *stream);

/* Adds chosen tokens to the ids, makes them the news, and ends the stream at its last. */
void stream_add_tokens(Stream *stream, const Chosen *chosen);

/* Those that must come before the reply may end. None unless it is above 0. */
static inline int stream_tokens_owed(const Stream *stream) {
    return stream->job.min_tokens - ((int)stream->ids.count - stream->job.prompt_length);
}

/* Whether its next pass may need any. Masks cost a GPU a wait in each round, so a stream whose
 * constraint only watches its reasoning has none until that is being closed. */
static inline bool stream_needs_masks(const Stream *stream) {
    return stream_tokens_owed(stream) > 0 ||
           (stream->constraint &&
            constraint_may_bind(stream->constraint, stream->state, MAX_TREE_NODES));
}

/* The ids that have KV, once the stream is admitted. */
static inline int stream_past(const Stream *stream) {
    return (int)stream->ids.count - 1;
}
