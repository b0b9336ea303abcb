#include "job.h"

#include <assert.h>
#include <stdio.h>

#include "base/random.h"

#define COPY_REPEATED(to, from, member)                                                            \
    do {                                                                                           \
        static_assert(sizeof(to)->member == sizeof(from)->member, "they are as long");             \
        memcpy((to)->member, (from)->member, sizeof(to)->member);                                  \
        (to)->member##_count = (from)->member##_count;                                             \
    } while (0)

/* As image/prompt.h describes. Only prefill gets files, and only those that it may need. */
static void add_images(const ChoiceJob *job, Envelope *envelope, Buffer *payload) {
    const RequestImages *images = &job->answer->request.images;
    while (payload->length % sizeof(int32_t))
        buffer_add_byte(payload, ' '); /* after JSON */
    size_t start = payload->length;
    int first_new = 0;
    while (first_new < images->count && (envelope->which_body != Envelope_prefill_job_tag ||
                                         images->items[first_new].end <= job->lease.cached))
        first_new++;
    for (int i = 0; i < images->count; i++) {
        PromptImage image = images->items[i];
        image.file_bytes = i < first_new ? 0 : (int32_t)images->files[image.number].bytes.length;
        buffer_add(payload, &image, sizeof image);
    }
    for (int i = first_new; i < images->count; i++)
        text_add(payload, span_of(&images->files[images->items[i].number].bytes));
    envelope->image_count = images->count;
    envelope->image_bytes = (int32_t)(payload->length - start);
}

static bool send_to(const ChoiceJob *job, uint64_t peer, Envelope *envelope, Span payload) {
    envelope->request = job->number;
    if (job->answer) /* which a lease that is held back has lost */
        snprintf(envelope->request_ids, sizeof envelope->request_ids, "%s",
                 job->answer->request.id.text);
    AUTO(buffer_free) Buffer with_images = {0};
    if (payload.length && job->answer && job->answer->request.images.count &&
        envelope->which_body != Envelope_decode_job_tag) {
        text_add(&with_images, payload);
        add_images(job, envelope, &with_images);
        payload = span_of(&with_images);
    }
    return peers_send(job->peers, peer, envelope, payload);
}

static void hand_to(ChoiceJob *job, Role role, const Member *member, Envelope *envelope,
                    Span payload) {
    job->stage = role;
    job->peer = member && send_to(job, member->peer, envelope, payload) ? member->peer : 0;
    job->is_cancelled = false;
}

static Span leading_ids(const ChoiceJob *job, size_t count) {
    return (Span){(const char *)job->ids.ids, MIN(count, job->ids.count) * sizeof(int32_t)};
}

void job_encode(ChoiceJob *job) {
    Request *request = &job->answer->request;
    Envelope envelope = {.which_body = Envelope_encode_tag,
                         .encode.chat = request->kind == PROMPT_CHAT};
    if (!request->encode_only)
        envelope.encode.context = job->peers->model.context;
    const ModelInfo_image_processor_t *processor = &job->peers->model.image_processor;
    static_assert(sizeof envelope.encode.image_processor == sizeof *processor, "they are alike");
    memcpy(&envelope.encode.image_processor, processor, sizeof *processor);
    hand_to(job, ROLE_TOKENIZER, peers_first(job->peers, ROLE_TOKENIZER), &envelope,
            answer_prompt_text(job->answer, job->answer->encoded));
}

void job_acquire(ChoiceJob *job, uint64_t number) {
    job->number = number;
    job->checks = 0;
    job->is_preempted = false;
    job->is_alone = job->is_suspect;
    job->capacity = job->wanted = MIN(
        job->max_ids, (int)job->ids.count + (job->is_alone ? TRIAL_TOKENS : LEASE_REPLY_TOKENS));
    Envelope envelope = {
        .which_body = Envelope_acquire_tag,
        .acquire = {.capacity = job->capacity,
                    .rank = job->rank,
                    .busy_leases = batch_places(job->peers) + job->peers->wanted[ROLE_PREFILL]}};
    Acquire *acquire = &envelope.acquire;
    int unscored = answer_unscored_rows(job->answer, job->choice);
    REQUIRE(!unscored || !job_has_begun(job));
    acquire->recomputed = unscored;
    COPY_REPEATED(acquire, &job->encoded, snapshot_positions);
    static_assert(sizeof acquire->salt > MAX_SALT_BYTES, "it fits");
    snprintf(acquire->salt, sizeof acquire->salt, "%s", buffer_text(&job->answer->request.salt));
    hand_to(job, ROLE_CACHE, job->is_paused ? NULL : peers_first(job->peers, ROLE_CACHE), &envelope,
            leading_ids(job, job->ids.count));
    job->cache = job->peer;
}

static Envelope prefill_envelope(const ChoiceJob *job, const Lease *lease) {
    return (Envelope){.which_body = Envelope_prefill_job_tag,
                      .prefill_job = {.has_lease = true, .lease = *lease, .rank = job->rank}};
}

void job_prefill(ChoiceJob *job, const Member *worker) {
    Envelope envelope = prefill_envelope(job, &job->lease);
    PrefillJob *prefill = &envelope.prefill_job;
    prefill->alone = job->is_alone;
    if (answer_unscored_rows(job->answer, job->choice)) {
        prefill->scored_rows = answer_scored_rows(job->answer, job->choice);
        prefill->top_logprobs = job->answer->request.top_logprobs;
        prefill->vocab_limit = peers_capabilities(job->peers).vocab_limit;
    }
    hand_to(job, ROLE_PREFILL, worker, &envelope, leading_ids(job, job->ids.count));
}

static void update_claim(const ChoiceJob *job) {
    Envelope envelope = {.which_body = Envelope_acquire_tag,
                         .acquire = {.capacity = job->wanted, .rank = job->rank}};
    send_to(job, job->cache, &envelope, (Span){0});
}

void job_extend(ChoiceJob *job) {
    int count = (int)job->ids.count;
    if (job->is_alone || job->is_cancelled || job->wanted == job->max_ids ||
        job->wanted - count > LEASE_REPLY_TOKENS / 2)
        return;
    job->wanted = MIN(job->max_ids, count + LEASE_REPLY_TOKENS);
    update_claim(job);
}

void job_rerank(ChoiceJob *job, uint64_t rank) {
    job->rank = rank;
    if (job->cache)
        update_claim(job);
    if (job->stage == ROLE_PREFILL && job->peer) {
        Envelope envelope = prefill_envelope(job, &job->lease);
        send_to(job, job->peer, &envelope, (Span){0});
    }
}

void job_change_lease(ChoiceJob *job, const Lease *lease) {
    Envelope envelope;
    if (job->stage == ROLE_PREFILL) {
        envelope = prefill_envelope(job, lease);
    } else if (lease->capacity > job->capacity) {
        envelope = (Envelope){.which_body = Envelope_decode_job_tag,
                              .decode_job = {.has_lease = true, .lease = *lease}};
        job->capacity = lease->capacity;
    } else {
        return; /* a snapshot that comes too late */
    }
    job->lease = *lease;
    if (job->peer)
        send_to(job, job->peer, &envelope, (Span){0});
}

void job_await_place(ChoiceJob *job) {
    hand_to(job, ROLE_DECODE, NULL, NULL, (Span){0});
}

void job_decode(ChoiceJob *job, const Member *worker) {
    const Answer *answer = job->answer;
    const Request *request = &answer->request;
    Envelope envelope = {
        .which_body = Envelope_decode_job_tag,
        .decode_job = {.has_lease = true,
                       .lease = job->lease,
                       .prompt_length = job->prompt_length,
                       .min_tokens = request->min_tokens,
                       .max_tokens = job->capacity - (int)job->ids.count,
                       .vocab_limit = peers_capabilities(job->peers).vocab_limit,
                       .has_sampling = true,
                       .sampling = request->sampling,
                       .constraint_bytes = (int32_t)answer->constraint.length,
                       .logprobs = request->logprobs,
                       .top_logprobs = request->top_logprobs,
                       .alone = job->is_alone,
                       .replaced_stop = job->replaced_stop},
    };
    DecodeJob *decode = &envelope.decode_job;
    decode->rope_shift = job->encoded.rope_shift;
    if (request->images.count)
        decode->image_token = 1 + job->ids.ids[request->images.items[0].start];
    int variant = job->choice % answer_choices_each(answer); /* as if its prompt had come alone */
    if (variant)
        decode->sampling.seed = random_at(~request->sampling.seed, (uint64_t)variant);
    static_assert(COUNT_OF(decode->own_stop_tokens) >= MAX_STOP_TOKENS, "they fit");
    for (size_t i = 0; i < request->stop_tokens.count; i++)
        decode->own_stop_tokens[decode->own_stop_tokens_count++] = request->stop_tokens.ids[i];
    if (!request->ignore_eos)
        COPY_REPEATED(decode, &answer->vocabulary->info, stop_tokens);
    COPY_REPEATED(decode, &job->encoded, phrases);

    AUTO(buffer_free) Buffer payload = {0};
    buffer_add(&payload, job->ids.ids, job->ids.count * sizeof(int32_t));
    buffer_add(&payload, buffer_text(&answer->constraint), answer->constraint.length);
    job->had_place = true;
    hand_to(job, ROLE_DECODE, worker, &envelope, span_of(&payload));
}

void job_publish(ChoiceJob *job, int computed, Publish how) {
    Envelope envelope = {.which_body = Envelope_publish_tag, .publish = how};
    if (job->cache)
        send_to(job, job->cache, &envelope, leading_ids(job, (size_t)MAX(computed, 0)));
    if (how.release)
        job->cache = 0;
}

void job_release(ChoiceJob *job, int computed, bool slot_is_current) {
    job_publish(job, computed,
                (Publish){.release = true, .slot_is_current = slot_is_current && computed > 0});
}

void job_cancel(ChoiceJob *job) {
    if (!job->is_cancelled)
        job->is_cancelled =
            send_to(job, job->peer, &(Envelope){.which_body = Envelope_cancel_tag}, (Span){0});
}

void job_stop_worker(ChoiceJob *job) {
    job_cancel(job);
    job->stopping = true;
}

bool job_ends_at_stop_token(const ChoiceJob *job) {
    const Answer *answer = job->answer;
    return job_has_begun(job) && !answer->request.ignore_eos &&
           vocabulary_is_stop(answer->vocabulary, job->ids.ids[job->ids.count - 1]);
}

bool job_is_over(const ChoiceJob *job) {
    return job->stopping || job_ends_at_stop_token(job) ||
           (job->is_prefilled && (int)job->ids.count >= job->max_ids);
}
