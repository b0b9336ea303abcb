/* One choice of a request on its way through the services, and the messages that it sends them.
 * When a service is missing or can't be reached, the job waits with no `peer`. */
#pragma once

#include "answer.h"
#include "peers.h"

/* The most room that a lease has for new tokens, so that no request reserves a whole context that
 * it won't use. The lease is extended when half of that is left. */
enum { LEASE_REPLY_TOKENS = 2048 };

/* A suspect runs alone for so many tokens, by which time a fault of its own has come again. */
enum { TRIAL_TOKENS = 64 };

typedef struct ChoiceJob ChoiceJob;

struct ChoiceJob {
    ChoiceJob *next;
    const Peers *peers;
    Answer *answer; /* shared by the request's choices */
    int choice;
    uint64_t serial; /* the request's, in the order of arrival */
    uint64_t rank;   /* as in service/rank.h */
    bool is_paused;  /* its request has its share of the places, so it asks for no lease */
    bool had_place;  /* in a batch */

    uint64_t number; /* fresh for each lease, so that late messages about an old one miss */
    Role stage;      /* the role of the service whose answer it awaits */
    uint64_t peer;   /* that service */
    uint64_t cache;  /* the one that was asked for the lease; 0 when there is none to release */
    Lease lease;
    bool is_cancelled; /* its peer has been sent Cancel */
    bool is_preempted; /* it must give this lease back, even if the Cancel comes too late */
    int checks;        /* of the scheduler, since it asked for the lease */

    int faults;      /* of services that were working on its request alone */
    bool is_suspect; /* it was at work in a service that faulted */
    bool is_alone;   /* under this lease, for that reason */

    Encoded encoded;
    IdList ids; /* the prompt, then every token generated; at first, all the prompts so far */
    int prompt_length;
    bool is_prefilled; /* its whole prompt, under some lease */
    int replaced_stop; /* as in DecodeJob */
    int max_ids;       /* where the reply must end */
    int capacity;      /* where it must end under this lease */
    int wanted;        /* the capacity that the cache was last asked for */
    bool stopping;     /* the reply is over, and the worker has been sent Cancel */
};

/* The stages, in order. A worker may be NULL. */
void job_encode(ChoiceJob *job);
void job_acquire(ChoiceJob *job, uint64_t number); /* a paused job is left waiting, with no peer */
void job_prefill(ChoiceJob *job, const Member *worker);
void job_await_place(ChoiceJob *job);
void job_decode(ChoiceJob *job, const Member *worker);

/* Asks for more room, if the reply is near the end of its lease. */
void job_extend(ChoiceJob *job);

/* Tells the cache and the prefill worker too. */
void job_rerank(ChoiceJob *job, uint64_t rank);

/* The cache has extended the lease, or added a snapshot for which another request waits. */
void job_change_lease(ChoiceJob *job, const Lease *lease);

void job_publish(ChoiceJob *job, int computed, Publish how);

/* Only when no worker holds the job. */
void job_release(ChoiceJob *job, int computed, bool slot_is_current);

static inline bool job_is_at_worker(const ChoiceJob *job) {
    return role_is_worker(job->stage) && job->peer;
}

static inline bool job_awaits_place(const ChoiceJob *job) {
    return job->stage == ROLE_DECODE && !job->peer;
}

static inline bool job_has_begun(const ChoiceJob *job) {
    return (int)job->ids.count > job->prompt_length;
}

/* Asks the worker to give the job back. The second also ends the reply. */
void job_cancel(ChoiceJob *job);
void job_stop_worker(ChoiceJob *job);

bool job_ends_at_stop_token(const ChoiceJob *job);
bool job_is_over(const ChoiceJob *job);
