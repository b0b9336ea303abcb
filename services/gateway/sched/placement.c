#include "placement.h"

/* A job that has had no lease for so many checks is taken to lack room. */
enum { SHORT_WAIT_CHECKS = 3 };

int list_answers(const Scheduler *scheduler, Answer *answers[MAX_ADMITTED]) {
    int count = pool_queue_list(scheduler->pooling, answers);
    for (const ChoiceJob *job = scheduler->jobs; job; job = job->next)
        if (!job->next || job->next->answer != job->answer)
            answers[count++] = job->answer;
    return count;
}

/* Choosing a worker */

int load_of(const Scheduler *scheduler, const Member *member) {
    int load = pool_queue_load(scheduler->pooling, member->peer);
    for (const ChoiceJob *job = scheduler->jobs; job; job = job->next)
        load += job->peer == member->peer;
    return load;
}

/* Requests in one batch share a pass over the weights, so the fullest batch with room is best.
 * Prefill workers have no fixed places, and are chosen by the shortest queue. */
const Member *choose_worker(const Scheduler *scheduler, Role role) {
    const Peers *peers = scheduler->peers;
    const Member *best = NULL;
    int best_score = 0;
    for (const Member *member = peers->members; member < peers->members + peers->count; member++) {
        if (!member_gets_work(peers, member, role))
            continue;
        int load = load_of(scheduler, member), score = role == ROLE_DECODE ? load : -load;
        bool is_full = role == ROLE_DECODE && load >= member->hello.max_batch;
        if (!is_full && (!best || score > best_score))
            best = member, best_score = score;
    }
    return best;
}

/* Fair shares */

static bool lacks_room(const ChoiceJob *job) {
    return job->stage == ROLE_CACHE && job->checks >= SHORT_WAIT_CHECKS;
}

typedef struct {
    ChoiceJob *first;
    int jobs, running; /* `running` are not paused */
    int allowed;
} FairShare;

/* Max-min fair: one job of each request runs, and the places that are left go round those that have
 * more. None are left while a request has no room for its one, as the others may hold that room. */
static int find_shares(const Scheduler *scheduler, FairShare *shares) {
    int count = 0, left = batch_places(scheduler->peers);
    for (ChoiceJob *job = scheduler->jobs; job;) {
        FairShare share = {job, .allowed = 1};
        int lacking = 0;
        for (; job && job->answer == share.first->answer; job = job->next) {
            share.jobs++;
            share.running += !job->is_paused;
            lacking += !job->is_paused && lacks_room(job);
        }
        if (share.first->stage == ROLE_TOKENIZER)
            continue;
        left = lacking && lacking == share.running ? 0 : left - 1;
        shares[count++] = share;
    }
    for (int before = 0; left > 0 && left != before;) {
        before = left;
        for (FairShare *share = shares; share < shares + count && left > 0; share++)
            if (share->allowed < share->jobs)
                share->allowed++, left--;
    }
    return count;
}

/* What it has computed stays in the cache for when it goes on. */
static void displace_job(Scheduler *scheduler, ChoiceJob *job) {
    if (job_is_at_worker(job)) {
        job_cancel(job);
    } else {
        job_release(job, 0, false);
        job_acquire(job, next_number(scheduler));
    }
}

void preempt_job(Scheduler *scheduler, ChoiceJob *job) {
    scheduler->peers->preemptions += !job->is_preempted;
    job->is_preempted = true;
    displace_job(scheduler, job);
}

static void pause_job(Scheduler *scheduler, ChoiceJob *job) {
    job->is_paused = true;
    displace_job(scheduler, job);
}

/* It goes behind all that wait, so a request's choices can't pass a place on to each other. */
static void resume_job(Scheduler *scheduler, ChoiceJob *job) {
    job->is_paused = false;
    job->rank = rank_of(rank_priority(job->rank), ++scheduler->last_arrival);
    if (!job_is_at_worker(job)) /* else it asks when the worker has given it back */
        job_acquire(job, next_number(scheduler));
}

static void enforce_share(Scheduler *scheduler, const FairShare *share) {
    int kept = 0, to_resume = share->allowed - share->running;
    ChoiceJob *job = share->first;
    for (int i = 0; i < share->jobs; i++, job = job->next) {
        if (job->is_paused && to_resume-- > 0)
            resume_job(scheduler, job);
        else if (!job->is_paused && ++kept > share->allowed)
            pause_job(scheduler, job);
    }
}

/* Places in a batch */

/* A reply that has to go through prefill again, as after a worker's death, keeps its place. It
 * can't if it lacks room, which those that wait for the place may hold. */
static bool claims_place(const ChoiceJob *job) {
    return job_awaits_place(job) ||
           (job->had_place && job->stage != ROLE_DECODE && !job->is_paused && !lacks_room(job));
}

static ChoiceJob *next_claimant(const Scheduler *scheduler, uint64_t after_rank) {
    ChoiceJob *next = NULL;
    for (ChoiceJob *job = scheduler->jobs; job; job = job->next)
        if (job->rank > after_rank && claims_place(job) && (!next || job->rank < next->rank))
            next = job;
    return next;
}

static bool is_in_batch(const Scheduler *scheduler, const ChoiceJob *job) {
    const Member *worker =
        job->stage == ROLE_DECODE ? peers_find(scheduler->peers, job->peer) : NULL;
    return worker && member_gets_work(scheduler->peers, worker, ROLE_DECODE);
}

/* Takes the place of the last job in any batch, if that is less urgent. */
static void preempt_for(Scheduler *scheduler, const ChoiceJob *urgent) {
    ChoiceJob *last = NULL;
    for (ChoiceJob *job = scheduler->jobs; job; job = job->next)
        if (rank_is_more_urgent(urgent->rank, job->rank) && !job->is_cancelled &&
            is_in_batch(scheduler, job) && (!last || job->rank > last->rank))
            last = job;
    if (last)
        preempt_job(scheduler, last);
}

static void fill_batches(Scheduler *scheduler) {
    int places = batch_places(scheduler->peers), free_places = places, vacated = 0;
    for (const ChoiceJob *job = scheduler->jobs; job; job = job->next) {
        bool has_place = is_in_batch(scheduler, job);
        free_places -= has_place;
        vacated += has_place && job->is_cancelled;
    }
    for (ChoiceJob *job = next_claimant(scheduler, 0); job && places-- > 0;
         job = next_claimant(scheduler, job->rank)) {
        if (free_places-- > 0) {
            if (job_awaits_place(job))
                job_decode(job, choose_worker(scheduler, ROLE_DECODE));
        } else if (vacated-- <= 0 && job_awaits_place(job)) {
            preempt_for(scheduler, job);
        }
    }
}

/* Holding less urgent work */

/* Whether only a worker stands between it and its first token, or its next after a pause. */
static bool is_starting(const Scheduler *scheduler, const ChoiceJob *job) {
    const Member *worker = peers_find(scheduler->peers, job->peer);
    if (job->is_cancelled || (worker && worker->is_silent))
        return false;
    return job->stage == ROLE_PREFILL ? worker != NULL
                                      : job->stage == ROLE_DECODE && !job_has_begun(job);
}

/* The first rank that is less urgent than a job which is starting. UINT64_MAX if there is none. */
static uint64_t first_held_rank(const Scheduler *scheduler) {
    uint64_t first = UINT64_MAX;
    for (const ChoiceJob *job = scheduler->jobs; job; job = job->next)
        if (rank_priority(job->rank) < INT32_MAX && is_starting(scheduler, job))
            first = MIN(first, rank_of(rank_priority(job->rank) + 1, 0));
    return first;
}

/* A batch has one pass for all its jobs, so it runs if any of them may. */
static void hold_workers(Scheduler *scheduler) {
    Peers *peers = scheduler->peers;
    uint64_t first = first_held_rank(scheduler);
    for (Member *worker = peers->members; worker < peers->members + peers->count; worker++) {
        if (!role_is_worker(worker->hello.role))
            continue;
        bool has_held = false, has_others = false;
        for (const ChoiceJob *job = scheduler->jobs; job; job = job->next)
            if (job->peer == worker->peer)
                *(job->rank >= first ? &has_held : &has_others) = true;
        Envelope envelope = {.which_body = Envelope_hold_tag};
        if (has_held && !(has_others && worker->hello.role == ROLE_DECODE))
            envelope.hold.rank = first;
        if (envelope.hold.rank != worker->hold &&
            peers_send(peers, worker->peer, &envelope, (Span){0}))
            worker->hold = envelope.hold.rank;
    }
}

void place_jobs(Scheduler *scheduler) {
    FairShare shares[MAX_ADMITTED];
    int count = find_shares(scheduler, shares);
    for (int i = 0; i < count; i++)
        if (shares[i].first->answer->handler)
            enforce_share(scheduler, &shares[i]);
    fill_batches(scheduler);
    hold_workers(scheduler);
}

/* Ageing */

/* Whether a worker of that role is free to compute it. */
static bool is_running_at(const Scheduler *scheduler, const Answer *answer, Role role) {
    for (const ChoiceJob *job = scheduler->jobs; job; job = job->next) {
        if (job->answer != answer || job->stage != role)
            continue;
        const Member *worker = peers_find(scheduler->peers, job->peer);
        if (worker && (!worker->hold || job->rank < worker->hold))
            return true;
    }
    return false;
}

static void set_priority(const Scheduler *scheduler, Answer *answer, int32_t priority) {
    answer->rank = rank_with_priority(answer->rank, priority);
    for (ChoiceJob *job = scheduler->jobs; job; job = job->next)
        if (job->answer == answer)
            job_rerank(job, rank_with_priority(job->rank, priority));
}

void age_requests(Scheduler *scheduler) {
    Answer *answers[MAX_ADMITTED], *promoted = NULL, *oldest = NULL;
    int count = list_answers(scheduler, answers);
    uint64_t first = UINT64_MAX;
    for (int i = 0; i < count; i++) {
        first = MIN(first, answers[i]->rank);
        promoted = answers[i]->serial == scheduler->promoted ? answers[i] : promoted;
    }
    for (int i = 0; i < count && !oldest; i++)
        if (rank_is_more_urgent(first, answers[i]->rank) &&
            !is_running_at(scheduler, answers[i], ROLE_PREFILL) &&
            !is_running_at(scheduler, answers[i], ROLE_DECODE))
            oldest = answers[i];

    /* A prompt doesn't count against a turn: what is computed of it may be evicted afterwards. */
    bool has_turn = promoted && !rank_is_more_urgent(first, promoted->rank);
    if (has_turn && (promoted->request.kind == PROMPT_POOLED ||
                     is_running_at(scheduler, promoted, ROLE_DECODE)))
        scheduler->turn_ms += CHECK_MS;
    if (!has_turn)
        scheduler->waited_ms = MAX(scheduler->waited_ms + (oldest ? CHECK_MS : -CHECK_MS), 0);

    bool is_due = scheduler->waited_ms >= AGEING_MS;
    if (promoted && (is_due || scheduler->turn_ms >= TURN_MS)) {
        set_priority(scheduler, promoted, promoted->request.priority);
        scheduler->promoted = 0;
    }
    if (is_due) {
        REQUIRE(oldest);
        set_priority(scheduler, oldest, rank_priority(first));
        scheduler->promoted = oldest->serial;
        scheduler->waited_ms = scheduler->turn_ms = 0;
    }
}
