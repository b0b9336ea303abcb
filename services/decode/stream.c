#include "stream.h"

#include "backend/sampling.h"
#include "base/memory.h"
#include "engine/drafter.h"

_Static_assert(COUNT_OF((DecodeJob){0}.stop_tokens) <= MAX_STOPS, "a job's stop tokens fit");

/* NULL for a token that is never sampled. */
static Alteration *alteration_of(Stream *stream, int32_t token) {
    if (token < 0 || token >= stream->job.vocab_limit)
        return NULL;
    if (!stream->places)
        stream->places = xcalloc(stream->job.vocab_limit, sizeof *stream->places);
    if (!stream->places[token]) {
        buffer_add(&stream->alterations, &(Alteration){.token = token}, sizeof(Alteration));
        stream->places[token] = (int32_t)(stream->alterations.length / sizeof(Alteration));
    }
    return (Alteration *)stream->alterations.data + stream->places[token] - 1;
}

/* Only the repetition penalty counts the prompt. */
static void count_use(Stream *stream, int32_t token, bool in_reply) {
    const Sampling *s = &stream->job.sampling;
    bool counts = s->repetition_penalty != 1 ||
                  (in_reply && (s->presence_penalty != 0 || s->frequency_penalty != 0));
    Alteration *alteration = counts ? alteration_of(stream, token) : NULL;
    if (alteration)
        alteration->uses = MAX(alteration->uses, 1) + in_reply;
}

Stream *stream_new(uint64_t request, const DecodeJob *job, const int32_t *ids, int count) {
    REQUIRE(count > 0 && job->max_tokens > 0 && count + job->max_tokens <= job->lease.capacity);
    Stream *stream = xcalloc(1, sizeof *stream);
    stream->request = request;
    stream->job = *job;
    ids_add(&stream->ids, ids, count);
    for (size_t i = 0; i < job->sampling.logit_bias_count; i++) {
        Alteration *alteration = alteration_of(stream, job->sampling.logit_bias[i].token);
        if (alteration)
            alteration->bias += job->sampling.logit_bias[i].bias;
    }
    for (int i = 0; i < count; i++)
        count_use(stream, ids[i], i >= job->prompt_length);
    stream->drafting = (Drafting){.ids = &stream->ids,
                                  .pages = stream->job.lease.pages,
                                  .vocab_limit = job->vocab_limit,
                                  .tokens_left = job->max_tokens,
                                  .rope_shift = job->rope_shift,
                                  .image_token = job->image_token};
    Stops *stops = &stream->drafting.stops;
    for (; stops->count < job->stop_tokens_count; stops->count++)
        stops->tokens[stops->count] = job->stop_tokens[stops->count];
    return stream;
}

void stream_free(Stream *stream) {
    drafting_free(&stream->drafting);
    if (stream->constraint)
        constraint_free(stream->constraint);
    buffer_free(&stream->logprobs);
    buffer_free(&stream->alterations);
    free(stream->places);
    ids_free(&stream->ids);
    free(stream);
}

void stream_constrain(Stream *stream, Constraint *constraint) {
    stream->constraint = constraint;
    stream->state = constraint_start(constraint);
    for (size_t i = stream->job.prompt_length; i < stream->ids.count; i++) {
        bool was_stop = (int32_t)i == stream->job.replaced_stop && stream->job.stop_tokens_count;
        constraint_take(constraint, &stream->state,
                        was_stop ? stream->job.stop_tokens[0] : stream->ids.ids[i]);
    }
}

void stream_extend(Stream *stream, const Lease *lease) {
    stream->drafting.tokens_left += lease->capacity - stream->job.lease.capacity;
    stream->job.lease = *lease;
}

Sampler stream_sampler(const Stream *stream) {
    const Sampling *s = &stream->job.sampling;
    return (Sampler){.seed = s->seed,
                     .temperature = s->temperature,
                     .top_k = s->top_k,
                     .top_p = s->top_p,
                     .min_p = s->min_p,
                     .repetition_penalty = s->repetition_penalty,
                     .presence_penalty = s->presence_penalty,
                     .frequency_penalty = s->frequency_penalty,
                     .alteration_count = (int32_t)(stream->alterations.length / sizeof(Alteration)),
                     .tokens_left = stream->drafting.tokens_left,
                     .stops = stream->drafting.stops};
}

void stream_add_tokens(Stream *stream, const Chosen *chosen) {
    stream->news = (Generated){.tokens_count = (pb_size_t)chosen->count};
    for (int i = 0; i < chosen->count; i++) {
        int32_t token = chosen->tokens[i];
        /* A stop token is the round's last and has no KV yet, so another may take its place. */
        if (stream->constraint)
            token = constraint_take(stream->constraint, &stream->state, token);
        stream->news.replaces_stop = token != chosen->tokens[i];
        stream->news.tokens[i] = token;
        ids_push(&stream->ids, token);
        count_use(stream, token, true);
    }
    bool stops = is_stop(&stream->drafting.stops, stream->news.tokens[chosen->count - 1]);
    stream->drafting.behind = chosen->count;
    stream->drafting.tokens_left -= chosen->count;
    stream->ended = stops || stream->drafting.tokens_left == 0;
    stream->end = stops ? DECODE_STOPPED : DECODE_LENGTH;
}
