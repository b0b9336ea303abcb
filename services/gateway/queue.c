#include "queue.h"

#include <stdlib.h>

uint64_t queue_next_number(Queue *queue) {
    return (uint64_t)queue->roster->gateway << 32 | ++queue->last_number;
}

/* Ending */

void queue_remove(Queue *queue, Job *job) {
    Answer *answer = job->answer;
    bool is_shared = job->next && job->next->answer == answer;
    Job **link = &queue->jobs;
    for (; *link != job; link = &(*link)->next)
        is_shared |= (*link)->answer == answer;
    *link = job->next;
    ids_free(&job->ids);
    free(job);
    if (!is_shared) {
        queue->choices -= answer->request.choices;
        answer_free(answer);
    }
}

void queue_finish(Queue *queue, Job *job, bool cut) {
    answer_finish(job->answer, job->choice, cut);
    queue_remove(queue, job);
}

void queue_fail(Queue *queue, Job *job, const Fault *fault) {
    answer_fail(job->answer, fault);
    queue_remove(queue, job);
}

void queue_finish_or_go_on(Queue *queue, Job *job) {
    if (job_is_over(job))
        queue_finish(queue, job, !job_ends_at_stop_token(job));
    else
        job_acquire(job, queue_next_number(queue));
}

void queue_cancel_unheard(Queue *queue) {
    for (Job *job = queue->jobs, *next; job; job = next) {
        next = job->next;
        if (job->answer->handler)
            continue;
        if (job_is_at_worker(job)) {
            job_stop_worker(job);
        } else {
            job_release(job, 0, false);
            queue_finish(queue, job, true);
        }
    }
}

/* Choosing a worker */

int queue_load_of(const Queue *queue, const Member *member) {
    int load = 0;
    for (const Job *job = queue->jobs; job; job = job->next)
        load += job->peer == member->peer;
    return load;
}

/* Requests in one batch share a pass over the weights, so the fullest batch with room is best.
 * Prefill workers have no batches, and like full ones are chosen by the shortest queue. */
const Member *queue_choose_worker(const Queue *queue, Role role) {
    const Roster *roster = queue->roster;
    const Member *fittest = roster_first(roster, role), *best = NULL;
    int best_score = 0;
    for (const Member *member = roster->members; member < roster->members + roster->count;
         member++) {
        if (!member_serves(member, role) || member_fitness(member) < member_fitness(fittest))
            continue;
        int load = queue_load_of(queue, member);
        int score = role == ROLE_DECODE && load < member->hello.max_batch ? load : -1 - load;
        if (!best || score > best_score)
            best = member, best_score = score;
    }
    return best;
}
