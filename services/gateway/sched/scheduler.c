#include "scheduler.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/profile.h"
#include "blame.h"
#include "placement.h"

/* Ending. The Answer goes with the last of its jobs. */

static void remove_job(Scheduler *scheduler, ChoiceJob *job) {
    Answer *answer = job->answer;
    bool is_shared = job->next && job->next->answer == answer;
    ChoiceJob **link = &scheduler->jobs;
    for (; *link != job; link = &(*link)->next)
        is_shared |= (*link)->answer == answer;
    *link = job->next;
    ids_free(&job->ids);
    free(job);
    if (!is_shared)
        answer_free(answer);
}

static void finish_job(Scheduler *scheduler, ChoiceJob *job, bool cut) {
    answer_finish(job->answer, job->choice, cut);
    remove_job(scheduler, job);
}

/* Its other choices are left to cancel_unheard(). */
static void fail_job(Scheduler *scheduler, ChoiceJob *job, Fault fault) {
    answer_fail(job->answer, fault);
    remove_job(scheduler, job);
}

/* For a job with no lease. */
static void finish_or_go_on(Scheduler *scheduler, ChoiceJob *job) {
    if (job_is_over(job))
        finish_job(scheduler, job, !job_ends_at_stop_token(job));
    else
        job_acquire(job, next_number(scheduler));
}

/* Ends the jobs that nobody listens to, such as a failed request's other choices, or asks their
 * workers to. */
static void cancel_unheard(Scheduler *scheduler) {
    for (ChoiceJob *job = scheduler->jobs, *next; job; job = next) {
        next = job->next;
        /* A prompt on its way to the tokenizer takes memory, so it counts until it is back. */
        if (job->answer->handler || (job->stage == ROLE_TOKENIZER && job->peer))
            continue;
        if (job_is_at_worker(job)) {
            job_stop_worker(job);
        } else {
            job_release(job, 0, false);
            finish_job(scheduler, job, true);
        }
    }
}

static void schedule(Scheduler *scheduler) {
    place_jobs(scheduler);
    pool_queue_dispatch(scheduler->pooling);
}

/* The stages, in order */

/* The request's next, which lies at `start` in the job's ids. */
static bool check_prompt(const ChoiceJob *job, size_t start, size_t count,
                         const Capabilities *model, Fault *fault) {
    const Request *request = &job->answer->request;
    const int32_t *ids = job->ids.ids;
    if (!count)
        return fault_set(fault, FAULT_INVALID, "The prompt is empty.");
    /* Clients know this wording, and shorten their history when they see it. */
    if (count + !request->no_reply > (size_t)model->context)
        return fault_set(fault, FAULT_CONTEXT,
                         "This model's maximum context length is %d tokens. However, your "
                         "messages resulted in %s%zu tokens, which leaves no room for a reply. "
                         "Please reduce the length of the messages.",
                         model->context, job->encoded.abandoned ? "at least " : "", count);
    for (size_t i = start; i < start + count; i++)
        if (ids[i] < 0 || ids[i] >= model->vocab_limit)
            return fault_set(fault, FAULT_INVALID,
                             "The prompt holds the token %d, but the model's ids end at %d.",
                             ids[i], model->vocab_limit - 1);
    size_t echoed =
        (start + count) * answer_choices_each(job->answer) * (1 + request->top_logprobs);
    return !request->echo || echoed <= MAX_ECHOED_TOKENS ||
           fault_set(fault, FAULT_TOO_LARGE,
                     "With 'echo', the response would hold more than %d tokens of prompts and "
                     "their alternatives. Send fewer prompts, or ask for fewer 'logprobs'.",
                     MAX_ECHOED_TOKENS);
}

/* Checks and counts the prompts that the job's ids have gained. */
static bool take_prompts(const ChoiceJob *job, const Capabilities *model, Fault *fault) {
    Answer *answer = job->answer;
    const IdList *ends = &answer->request.prompt_ends;
    bool has_all = answer->request.kind == PROMPT_IDS && ends->count;
    size_t start = 0;
    for (int i = 0; i < answer->encoded; i++)
        start += (size_t)answer->prompts[i].length;
    do {
        size_t count = (has_all ? (size_t)ends->ids[answer->encoded] : job->ids.count) - start;
        if (!check_prompt(job, start, count, model, fault)) {
            fault->prompt_tokens = (int)count;
            fault->context = model->context;
            if (ends->count)
                snprintf(fault->field, sizeof fault->field, "prompt[%d]", answer->encoded);
            return false;
        }
        answer->prompts[answer->encoded++].length = (int)count;
        start += count;
    } while (has_all && answer->encoded < (int)ends->count);
    return true;
}

/* The later choices begin paused. The cache has those of one prompt wait for the first one's
 * prefill, and share it. */
static void start_choices(Scheduler *scheduler, ChoiceJob *job, const IdList *prompts,
                          int context) {
    Answer *answer = job->answer;
    const Request *request = &answer->request;
    for (int choice = 0, start = 0; choice < request->choices; choice++) {
        if (choice && choice % answer_choices_each(answer) == 0)
            start += job->prompt_length;
        if (choice)
            job = job->next = xmemdup(job, sizeof *job);
        int length = answer_prompt_of(answer, choice)->length;
        int room = request->no_reply ? 0 : context - length;
        job->choice = choice;
        job->is_paused = choice > 0;
        job->prompt_length = length;
        job->max_ids = length + (request->max_tokens ? MIN(request->max_tokens, room) : room);
        job->ids = (IdList){0};
        ids_add(&job->ids, prompts->ids + start, (size_t)length);
        job_acquire(job, next_number(scheduler));
    }
}

static void encode_anew(Scheduler *scheduler, ChoiceJob *job) {
    job->number = next_number(scheduler); /* so that a late answer for the last text misses */
    job_encode(job);
}

/* False unless the prompt is to be tried with another cut. One that fits leaves some room to reply.
 */
static bool try_next_cut(Scheduler *scheduler, ChoiceJob *job, int length) {
    Request *request = &job->answer->request;
    int context = scheduler->peers->model.context;
    int room = MIN(request->max_tokens ?: context, CEIL_DIV(context, 8));
    if (!job->answer->handler ||
        !cuts_try_next(&request->cuts, length + room <= context, &request->prompt))
        return false;
    encode_anew(scheduler, job);
    return true;
}

static void on_encoded(Scheduler *scheduler, ChoiceJob *job) {
    Request *request = &job->answer->request;
    if (!job->answer->handler) {
        finish_job(scheduler, job, true);
        return;
    }
    if (request->encode_only) {
        answer_give_ids(job->answer, &job->ids);
        remove_job(scheduler, job);
        return;
    }
    Capabilities model = peers_capabilities(scheduler->peers);
    Fault fault;
    if (!take_prompts(job, &model, &fault)) {
        fail_job(scheduler, job, fault);
        return;
    }
    if (job->answer->encoded < request_prompts(request)) {
        encode_anew(scheduler, job);
        return;
    }
    if (!request->echo)
        buffer_free(&request->prompt);
    AUTO(ids_free) IdList prompts = job->ids;
    start_choices(scheduler, job, &prompts, model.context);
    answer_begin(job->answer, &prompts, job->encoded.in_reasoning);
}

static void on_prefill_done(Scheduler *scheduler, ChoiceJob *job, const PrefillDone *done,
                            Span scores) {
    bool is_whole = !done->goes_on && done->computed == (int)job->ids.count;
    if (!answer_take_scores(job->answer, job->choice, done->computed, scores) ||
        (is_whole && answer_unscored_rows(job->answer, job->choice))) {
        answer_fail(job->answer,
                    fault_of(FAULT_INTERNAL, "The prefill service sent malformed logprobs."));
        cancel_unheard(scheduler);
    }
    answer_note_progress(job->answer, done->computed);
    if (done->goes_on) {
        job_publish(job, done->computed, (Publish){.slot_is_current = done->slot_is_current});
        return;
    }
    job->answer->usage.prompt_device_ms += done->device_ms;
    job->answer->usage.images_encoded += done->images_encoded;
    job->answer->usage.image_ms += done->encode_ms;
    if (is_whole && !job->is_prefilled) {
        job->is_prefilled = true;
        answer_echo(job->answer, job->choice, job->ids.ids);
    }
    if (is_whole && job->answer->request.no_reply)
        answer_note_prefill(job->answer);
    if (!is_whole || job->is_paused || job->is_preempted || job_is_over(job)) {
        job_release(job, done->computed, done->slot_is_current); /* kept for a retry */
        finish_or_go_on(scheduler, job);
        return;
    }
    job_publish(job, done->computed, (Publish){0});
    answer_note_prefill(job->answer);
    job_await_place(job);
}

static void on_generated(Scheduler *scheduler, ChoiceJob *job, const Generated *generated,
                         Span logprobs) {
    /* Tokens past the reply's end are kept too: the worker's count of computed ids has them. */
    ids_add(&job->ids, generated->tokens, generated->tokens_count);
    if (generated->replaces_stop)
        job->replaced_stop = (int)job->ids.count - 1;
    if (job->stopping)
        return;
    if (!answer_can_take(job->answer, generated, logprobs)) {
        answer_fail(job->answer,
                    fault_of(FAULT_INTERNAL, "The decode service sent malformed logprobs."));
        cancel_unheard(scheduler);
    } else if (!answer_take(job->answer, job->choice, generated, logprobs)) {
        job_stop_worker(job);
    } else {
        job_extend(job);
    }
}

static void on_failure(Scheduler *scheduler, ChoiceJob *job, const Failure *failure) {
    Fault fault = fault_of_failure(failure, job->stage);
    if (failure->image)
        fault = answer_image_fault(job->answer, failure->image - 1, failure->text);
    if (job_is_at_worker(job))
        job_release(job, 0, false);
    fail_job(scheduler, job, fault);
    cancel_unheard(scheduler);
}

static void on_answer(Scheduler *scheduler, ChoiceJob *job, const Message *message) {
    const Envelope *envelope = message->envelope;
    pb_size_t body = envelope->which_body;
    profile_label(job->number, job->answer->request.id.text); /* it may be older than the profile */
    if (body == Envelope_failure_tag) {
        on_failure(scheduler, job, &envelope->failure);
    } else if (body == Envelope_encoded_tag && job->stage == ROLE_TOKENIZER) {
        int count;
        const int32_t *ids = message_ids(message, &count);
        if (try_next_cut(scheduler, job, count))
            return;
        ids_add(&job->ids, ids, (size_t)count);
        job->encoded = envelope->encoded;
        answer_place_images(job->answer, message_images(message), &job->encoded);
        /* A reply is read by the template that wrote its prompt, which may be a new tokenizer's. */
        const Member *tokenizer = peers_find(scheduler->peers, message->peer);
        if (tokenizer)
            job->answer->vocabulary = tokenizer->vocabulary;
        on_encoded(scheduler, job);
    } else if (body == Envelope_lease_tag && job->stage == ROLE_CACHE) {
        answer_note_lease(job->answer, job->choice, &envelope->lease);
        job->lease = envelope->lease;
        job_prefill(job, choose_worker(scheduler, ROLE_PREFILL));
    } else if (body == Envelope_prefill_done_tag && job->stage == ROLE_PREFILL) {
        on_prefill_done(scheduler, job, &envelope->prefill_done,
                        (Span){message->payload, message->payload_bytes});
    } else if (body == Envelope_generated_tag && job->stage == ROLE_DECODE) {
        on_generated(scheduler, job, &envelope->generated,
                     (Span){message->payload, message->payload_bytes});
    } else if (body == Envelope_decode_done_tag && job->stage == ROLE_DECODE) {
        job_release(job, envelope->decode_done.computed, true);
        job->is_suspect &= !job->is_alone;
        finish_or_go_on(scheduler, job);
    } else {
        log_warning("the %s service sent message %d out of turn", role_name(job->stage), body);
    }
}

/* Recovery: what becomes of jobs whose service is dead, silent, leaving or missing. The gateway has
 * every id so far, so a job goes on from Acquire, and its client sees only a pause. */

/* Reads the note of a service that has gone, for the job that it knew as `seen`. A fault among
 * several requests proves nothing of any, but each then runs alone for a while. */
static void blame(Scheduler *scheduler, const ChoiceJob *seen, Role role, uint64_t peer) {
    int suspects = blame_suspects(scheduler->peers, role, peer, seen->number);
    for (ChoiceJob *job = scheduler->jobs; job && suspects; job = job->next) {
        if (job->serial != seen->serial)
            continue;
        job->is_suspect |= job->choice == seen->choice;
        if (suspects == 1 && ++job->faults == MAX_FAULTS && job->answer->handler)
            answer_fail(job->answer, fault_of_crashes(role, seen->number));
    }
}

/* Leases that are held back */

static void hold_back(Scheduler *scheduler, ChoiceJob *job) {
    job_cancel(job);
    job_publish(job, 0, (Publish){.set_aside = true});
    ChoiceJob *held = xmemdup(job, sizeof *job);
    held->answer = NULL;
    held->ids = (IdList){0};
    held->next = scheduler->held;
    scheduler->held = held;
    job->cache = 0;
}

static void let_go(ChoiceJob **link) {
    ChoiceJob *held = *link;
    job_release(held, 0, false);
    *link = held->next;
    free(held);
}

/* For a message that no job awaits: a silent worker may be giving a lease back. */
static void hear_late(Scheduler *scheduler, const Message *message) {
    const Envelope *envelope = message->envelope;
    pb_size_t body = envelope->which_body;
    bool is_last = body == Envelope_decode_done_tag || body == Envelope_failure_tag ||
                   (body == Envelope_prefill_done_tag && !envelope->prefill_done.goes_on);
    ChoiceJob **link = &scheduler->held;
    while (*link && ((*link)->number != envelope->request || (*link)->peer != message->peer))
        link = &(*link)->next;
    if (*link && is_last)
        let_go(link);
}

static void review_held(Scheduler *scheduler) {
    for (ChoiceJob **link = &scheduler->held; *link;) {
        if (peers_find(scheduler->peers, (*link)->peer)) {
            link = &(*link)->next;
        } else {
            blame(scheduler, *link, (*link)->stage, (*link)->peer);
            let_go(link);
        }
    }
}

/* Jobs that have lost a service */

/* The job has no lease, and is at no service. */
static void resume(Scheduler *scheduler, ChoiceJob *job, Role lost) {
    job->peer = 0;
    if (!job->answer->handler) {
        finish_job(scheduler, job, true);
        return;
    }
    uint64_t old_number = job->number;
    if (job->stage == ROLE_TOKENIZER) {
        job_encode(job);
    } else if (job_is_over(job)) {
        finish_or_go_on(scheduler, job);
        return;
    } else {
        job_acquire(job, next_number(scheduler));
    }
    scheduler->peers->resumes++;
    log_request(LOG_INFO, &job->answer->request.id,
                "request %016" PRIx64 " has lost its %s service, and goes on as %016" PRIx64,
                old_number, role_name(lost), job->number);
}

/* A decode worker gets its jobs from schedule(). */
static void deliver_or_give_up(Scheduler *scheduler, ChoiceJob *job) {
    const Peers *peers = scheduler->peers;
    if (peers_has_given_up(peers, job->stage)) {
        job_release(job, 0, false);
        fail_job(scheduler, job, fault_of_absence(job->stage));
    } else if (!peers_first(peers, job->stage) || job->is_paused) {
        return;
    } else if (job->stage == ROLE_TOKENIZER) {
        job_encode(job);
    } else if (job->stage == ROLE_CACHE) {
        job_acquire(job, job->number);
    } else if (job->stage == ROLE_PREFILL) {
        job_prefill(job, choose_worker(scheduler, ROLE_PREFILL));
    }
}

/* With nowhere to go, a job loses nothing by waiting where it is. */
static bool should_leave_silent(const Scheduler *scheduler, const ChoiceJob *job) {
    return (job_is_at_worker(job) && job_is_over(job)) ||
           (peers_first(scheduler->peers, job->stage) &&
            !peers_first(scheduler->peers, job->stage)->is_silent);
}

static void review_job(Scheduler *scheduler, ChoiceJob *job) {
    const Member *member = peers_find(scheduler->peers, job->peer);
    if (job->cache && !peers_find(scheduler->peers, job->cache)) {
        if (job_is_at_worker(job))
            job_cancel(job);
        blame(scheduler, job, ROLE_CACHE, job->cache);
        job->cache = 0;
        resume(scheduler, job, ROLE_CACHE);
    } else if (!job->peer) {
        deliver_or_give_up(scheduler, job);
    } else if (!member) {
        blame(scheduler, job, job->stage, job->peer);
        job_release(job, 0, false);
        resume(scheduler, job, job->stage);
    } else if (member->is_silent && should_leave_silent(scheduler, job)) {
        if (job_is_at_worker(job))
            hold_back(scheduler, job);
        resume(scheduler, job, job->stage);
    } else if (member->state != MEMBER_ACTIVE && job_is_at_worker(job)) {
        job_cancel(job); /* its Done leaves all that was computed for the next worker */
    }
}

/* Services that are leaving */

/* The last of a role stays for the requests that were running when it was told to stop: the whole
 * server may be stopping, one service after another. */
static bool is_needed(const Scheduler *scheduler, const Member *member) {
    Role role = member->hello.role;
    if (member->refusal || member_fitness(peers_first(scheduler->peers, role)) == FITNESS_FULL)
        return false;
    uint64_t before = scheduler->peers->draining ? UINT64_MAX : member->leaves_before;
    for (const ChoiceJob *job = scheduler->jobs; job; job = job->next)
        if (job->serial < before && (role != ROLE_TOKENIZER || job->stage == ROLE_TOKENIZER))
            return true;
    return pool_queue_needs(scheduler->pooling, role, before);
}

static void review_leaver(const Scheduler *scheduler, Member *member) {
    if (!member->leaves_before)
        member->leaves_before = scheduler->requests + 1;
    if (member->state == MEMBER_ACTIVE && !is_needed(scheduler, member))
        member->state = MEMBER_DRAINING;
    bool is_idle = member->hello.role == ROLE_CACHE || load_of(scheduler, member) == 0;
    if (member->state == MEMBER_DRAINING && is_idle &&
        peers_send(scheduler->peers, member->peer, &(Envelope){.which_body = Envelope_dismiss_tag},
                   (Span){0}))
        member->state = MEMBER_DISMISSED;
}

/* Acts on what is known of the peers now. */
static void review_all(Scheduler *scheduler) {
    Peers *peers = scheduler->peers;
    review_held(scheduler);
    pool_queue_review(scheduler->pooling);
    for (int i = 0; i < peers->count; i++)
        if (peers->members[i].hello.leaving)
            review_leaver(scheduler, &peers->members[i]);
    for (ChoiceJob *job = scheduler->jobs, *next; job; job = next) {
        next = job->next;
        review_job(scheduler, job);
    }
    cancel_unheard(scheduler);
}

/* From outside */

Scheduler *scheduler_new(Peers *peers) {
    Scheduler *scheduler = xmemdup(&(Scheduler){.peers = peers}, sizeof *scheduler);
    scheduler->pooling = pool_queue_new(peers, &scheduler->last_number);
    return scheduler;
}

/* Less urgent requests don't count against it, until the reserve is used up too. */
static bool admit(const Scheduler *scheduler, const Request *request, Fault *fault) {
    Answer *answers[MAX_ADMITTED];
    int count = list_answers(scheduler, answers), all = 0, ahead = 0;
    for (int i = 0; i < count; i++) {
        const Request *other = &answers[i]->request;
        all += other->choices;
        ahead += other->priority <= request->priority ? other->choices : 0;
    }
    return (ahead + request->choices <= MAX_REQUESTS && all + request->choices <= MAX_ADMITTED) ||
           fault_set(fault, FAULT_BUSY, "The queue is full, with %d requests. Try again shortly.",
                     all);
}

static void add_job(Scheduler *scheduler, Answer *answer) {
    ChoiceJob *job = xcalloc(1, sizeof *job), **link = &scheduler->jobs;
    job->peers = scheduler->peers;
    job->answer = answer;
    job->serial = answer->serial;
    job->rank = answer->rank;
    job->number = next_number(scheduler);
    while (*link)
        link = &(*link)->next;
    *link = job;
    if (answer->request.kind == PROMPT_IDS) {
        job->ids = answer->request.ids;
        answer->request.ids = (IdList){0};
        on_encoded(scheduler, job);
    } else {
        job_encode(job);
    }
}

void scheduler_submit(Scheduler *scheduler, Request *request, EventHandler *handler,
                      void *listener) {
    if (scheduler_is_idle(scheduler))
        scheduler->last_arrival = 0;
    Answer *answer = answer_new(request, peers_vocabulary(scheduler->peers), handler, listener);
    answer->serial = ++scheduler->requests;
    answer->rank = rank_of(answer->request.priority, ++scheduler->last_arrival);
    Fault fault;
    if (!admit(scheduler, &answer->request, &fault)) {
        answer_fail(answer, fault);
        answer_free(answer);
    } else if (answer->request.kind == PROMPT_POOLED) {
        pool_queue_submit(scheduler->pooling, answer);
    } else {
        add_job(scheduler, answer);
    }
    schedule(scheduler);
}

void scheduler_cancel(Scheduler *scheduler, const void *listener) {
    for (ChoiceJob *job = scheduler->jobs; job; job = job->next)
        if (job->answer->listener == listener)
            job->answer->handler = NULL, job->answer->listener = NULL;
    pool_queue_cancel(scheduler->pooling, listener);
    cancel_unheard(scheduler);
    schedule(scheduler);
}

void scheduler_receive(Scheduler *scheduler, const Message *message) {
    Peers *peers = scheduler->peers;
    const Envelope *envelope = message->envelope;
    if (envelope->which_body == Envelope_hello_tag) {
        if (peers_hear(peers, message->peer, &envelope->hello))
            review_all(scheduler);
    } else if (envelope->which_body == Envelope_abandon_tag) {
        peers_note_abandon(peers, message->peer, &envelope->abandon);
    } else if (envelope->which_body == Envelope_vocabulary_tag) {
        if (peers_learn(peers, message->peer, &envelope->vocabulary,
                        (Span){message->payload, message->payload_bytes}))
            review_all(scheduler);
    } else if (!pool_queue_receive(scheduler->pooling, message)) {
        ChoiceJob *job = scheduler->jobs;
        while (job && job->number != envelope->request)
            job = job->next;
        if (job && job->peer == message->peer)
            on_answer(scheduler, job, message);
        else if (job && job->cache == message->peer && envelope->which_body == Envelope_lease_tag)
            job_change_lease(job, &envelope->lease);
        else if (job && job->cache == message->peer && envelope->which_body == Envelope_reclaim_tag)
            preempt_job(scheduler, job);
        else
            hear_late(scheduler, message);
    }
    if (envelope->which_body != Envelope_generated_tag || !envelope->generated.rounds)
        schedule(scheduler);
}

void scheduler_check(Scheduler *scheduler) {
    peers_check(scheduler->peers);
    review_all(scheduler);
    for (ChoiceJob *job = scheduler->jobs; job; job = job->next)
        job->checks += job->stage == ROLE_CACHE;
    age_requests(scheduler);
    schedule(scheduler);
}

bool scheduler_is_idle(const Scheduler *scheduler) {
    return !scheduler->jobs && !pool_queue_needs(scheduler->pooling, ROLE_PREFILL, UINT64_MAX);
}

void scheduler_fail_all(Scheduler *scheduler, Fault fault) {
    pool_queue_fail_all(scheduler->pooling, fault);
    while (scheduler->jobs) {
        if (job_is_at_worker(scheduler->jobs))
            job_cancel(scheduler->jobs);
        fail_job(scheduler, scheduler->jobs, fault);
    }
}

/* The next gateway ends the leases that are left. */
void scheduler_free(Scheduler *scheduler) {
    scheduler_fail_all(scheduler, fault_of_stop());
    for (ChoiceJob *held = scheduler->held, *next; held; held = next) {
        next = held->next;
        free(held);
    }
    pool_queue_free(scheduler->pooling);
    free(scheduler);
}
