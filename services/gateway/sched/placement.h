/* Which jobs run, and where: the scheduler's policy, over its state.
 *
 * Places in a batch go by rank, and a more urgent job takes that of a less urgent one. Until it has
 * its first token, the workers hold all less urgent work, with which it would share the device. */
#pragma once

#include "pool_queue.h"
#include "scheduler.h"

struct Scheduler {
    Peers *peers;
    PoolQueue *pooling;
    ChoiceJob *jobs; /* oldest first, so that a request's choices are neighbours */
    /* What is left of jobs that have moved on from a silent worker: the leases that it may yet
     * write to. They have no Answer and no ids. */
    ChoiceJob *held;
    uint64_t requests;     /* so far; each one's serial */
    uint32_t last_arrival; /* of the ranks; it starts again whenever there is no request */
    uint32_t last_number;  /* its low half */

    int waited_ms;     /* by requests, for more urgent ones */
    uint64_t promoted; /* the serial of the request whose turn it is, or 0 */
    int turn_ms;       /* that it has had */
};

static inline uint64_t next_number(Scheduler *scheduler) {
    return (uint64_t)scheduler->peers->gateway << 32 | ++scheduler->last_number;
}

/* Gives their count. */
int list_answers(const Scheduler *scheduler, Answer *answers[MAX_ADMITTED]);

/* The jobs, pieces and passes that a service holds. */
int load_of(const Scheduler *scheduler, const Member *member);

/* NULL if none will do. */
const Member *choose_worker(const Scheduler *scheduler, Role role);

/* The job gives up its place and its lease for a more urgent one, and asks for them again. */
void preempt_job(Scheduler *scheduler, ChoiceJob *job);

/* Pauses and resumes choices so that requests have equal shares of the batches, fills the batches,
 * and holds or frees the workers. Call it after any change but a later round's tokens. */
void place_jobs(Scheduler *scheduler);

/* Counts CHECK_MS of waiting, and begins and ends turns. */
void age_requests(Scheduler *scheduler);
