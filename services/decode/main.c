/* The decode worker. The gateway sends it no more jobs than its batch has places, so a job waits
 * here only for the end of a round, or for one that runs alone. */
#include <xxhash.h>

#include "base/memory.h"
#include "decoder.h"
#include "engine/sizes.h"
#include "engine/worker.h"

typedef struct {
    Service *service;
    Decoder *decoder;
    VocabularyInfo vocabulary;
    Buffer table;     /* its tokens, from when the gateway sends them until there is a lexicon */
    Lexicon *lexicon; /* NULL until a job needs it, since sorting the tokens would delay a start */
    uint64_t table_digest;
    TAILQ_HEAD(, Stream) waiting;
    bool is_held; /* streams come and go, but there are no rounds */
} Decode;

static void send_news(const Decode *decode, const Stream *stream) {
    Envelope envelope = {.request = stream->request,
                         .which_body = Envelope_generated_tag,
                         .generated = stream->news};
    bus_send(decode->service->gateway, 0, &envelope, stream->logprobs.data,
             stream->logprobs.length);
}

static void end_stream(const Decode *decode, Stream *stream, DecodeEnd end, int computed) {
    Envelope envelope = {.request = stream->request,
                         .which_body = Envelope_decode_done_tag,
                         .decode_done = {end, computed}};
    bus_send(decode->service->gateway, 0, &envelope, NULL, 0);
    stream_free(stream);
}

static Stream *take_waiting(Decode *decode, Stream *stream) {
    TAILQ_REMOVE(&decode->waiting, stream, waiting);
    return stream;
}

static Stream *find_running(const Decoder *decoder, uint64_t request) {
    for (int i = 0; i < decoder->count; i++)
        if (decoder->streams[i]->request == request)
            return decoder->streams[i];
    return NULL;
}

static void cancel(Decode *decode, uint64_t request) {
    Stream *stream = find_running(decode->decoder, request);
    if (stream) {
        stream->ended = true; /* the next step retires it */
        stream->end = DECODE_CANCELLED;
    }
    TAILQ_FOREACH(stream, &decode->waiting, waiting) {
        if (stream->request == request) {
            end_stream(decode, take_waiting(decode, stream), DECODE_CANCELLED,
                       (int)stream->ids.count);
            return;
        }
    }
}

/* All but those of gateway `keep`, which may be -1. */
static void drop_waiting(Decode *decode, int64_t keep) {
    for (Stream *stream = TAILQ_FIRST(&decode->waiting), *next; stream; stream = next) {
        next = TAILQ_NEXT(stream, waiting);
        if (gateway_of(stream->request) != keep)
            stream_free(take_waiting(decode, stream));
    }
}

static bool abandon(void *state, uint32_t keep) {
    Decode *decode = state;
    drop_waiting(decode, keep);
    decode->is_held = false;
    bool is_clear = true;
    for (int i = 0; i < decode->decoder->count; i++) {
        uint64_t request = decode->decoder->streams[i]->request;
        if (gateway_of(request) != keep) {
            cancel(decode, request);
            is_clear = false;
        }
    }
    return is_clear;
}

static Lexicon *lexicon_of(Decode *decode) {
    if (!decode->lexicon)
        decode->lexicon = lexicon_new(decode->table.data, decode->table.length,
                                      decode->vocabulary.count, decode->vocabulary.call_format);
    buffer_free(&decode->table);
    return decode->lexicon;
}

static void add_job(Decode *decode, const Message *message) {
    const DecodeJob *job = &message->envelope->decode_job;
    size_t id_bytes = message->payload_bytes - job->constraint_bytes;
    REQUIRE(id_bytes <= message->payload_bytes);
    Stream *stream = stream_new(message->envelope->request, job, message->payload,
                                (int)(id_bytes / sizeof(int32_t)));
    if (job->constraint_bytes) {
        Error error;
        Constraint *constraint =
            constraint_new((const char *)message->payload + id_bytes, job->constraint_bytes,
                           lexicon_of(decode), job->stop_tokens, job->stop_tokens_count, &error);
        if (!constraint) {
            bus_send_failure(decode->service->gateway, 0, stream->request, true, &error);
            stream_free(stream);
            return;
        }
        stream_constrain(stream, constraint);
    }
    TAILQ_INSERT_TAIL(&decode->waiting, stream, waiting);
}

/* Each gateway sends it, and a new one may have had it from a new tokenizer. */
static void take_vocabulary(Decode *decode, const Message *message) {
    uint64_t digest = XXH3_64bits_withSeed(message->payload, message->payload_bytes,
                                           message->envelope->vocabulary.call_format);
    if (!decode->vocabulary.count) {
        decode->vocabulary = message->envelope->vocabulary;
        buffer_add(&decode->table, message->payload, message->payload_bytes);
        decode->table_digest = digest;
    } else if (digest != decode->table_digest) {
        service_start_again(decode->service, "the new gateway has other tokens than the last");
    }
}

static void handle(void *state, const Message *message) {
    Decode *decode = state;
    const Envelope *envelope = message->envelope;
    if (envelope->which_body == Envelope_decode_job_tag && message->payload_bytes) {
        add_job(decode, message);
    } else if (envelope->which_body == Envelope_decode_job_tag) {
        /* Only a job that has had tokens is extended, so it is in the batch, or has ended. */
        Stream *stream = find_running(decode->decoder, envelope->request);
        if (stream)
            stream_extend(stream, &envelope->decode_job.lease);
    } else if (envelope->which_body == Envelope_vocabulary_tag) {
        take_vocabulary(decode, message);
    } else if (envelope->which_body == Envelope_cancel_tag) {
        cancel(decode, envelope->request);
    } else if (envelope->which_body == Envelope_hold_tag) {
        decode->is_held = envelope->hold.rank;
    }
}

static bool may_admit(const Decoder *decoder, const Stream *stream) {
    return decoder->count == 0 ||
           (decoder_has_room(decoder) && !stream->job.alone && !decoder->streams[0]->job.alone);
}

static bool has_work(const void *state) {
    const Decode *decode = state;
    const Decoder *decoder = decode->decoder;
    for (int i = 0; i < decoder->count; i++)
        if (!decode->is_held || decoder->streams[i]->ended)
            return true;
    return !TAILQ_EMPTY(&decode->waiting) && may_admit(decoder, TAILQ_FIRST(&decode->waiting));
}

static bool retire_ended(Decode *decode, Error *error) {
    for (int i = decode->decoder->count - 1; i >= 0; i--) {
        Stream *stream = decode->decoder->streams[i];
        if (!stream->ended)
            continue;
        death_set_requests(&stream->request, 1);
        bool ok = decoder_retire(decode->decoder, stream, error);
        if (!ok) {
            stream_free(stream);
            return false;
        }
        end_stream(decode, stream, stream->end, stream_past(stream));
    }
    return true;
}

static bool run_round(Decoder *decoder, Error *error) {
    uint64_t requests[MAX_BATCH];
    for (int i = 0; i < decoder->count; i++)
        requests[i] = decoder->streams[i]->request;
    death_set_requests(requests, decoder->count);
    return decoder_draft(decoder, error) && decoder_verify(decoder, error);
}

static bool step(void *state, Error *error) {
    Decode *decode = state;
    Decoder *decoder = decode->decoder;
    if (!retire_ended(decode, error))
        return false;
    for (Stream *stream; (stream = TAILQ_FIRST(&decode->waiting)) && may_admit(decoder, stream);) {
        take_waiting(decode, stream);
        death_set_requests(&stream->request, 1);
        if (!decoder_admit(decoder, stream, error))
            return false;
        send_news(decode, stream); /* the first token leaves before any drafting */
        if (!retire_ended(decode, error))
            return false;
    }
    if (decode->is_held)
        return true;
    if (decoder->count > 0 && !run_round(decoder, error))
        return false;
    for (int i = 0; i < decoder->count; i++)
        send_news(decode, decoder->streams[i]);
    return retire_ended(decode, error);
}

/* A short reply from a small decoder of its own, so that the real one learns nothing from it. A
 * bias repeats the prompt's token and drafts cost nothing, so there is a tree whatever the model.
 */
static bool warm_up(const Model *model, const Options *options, const Prompt *prompt,
                    Error *error) {
    enum { TOKENS = 4, ROWS = 4 };
    CostModel pass = costs_given(1, 0, 0), step = costs_given(0, 0, 0);
    DraftPolicy policy = draft_policy(options, model);
    policy.pass_rows = policy.tree_rows = MIN(policy.tree_rows, ROWS);
    policy.fixed.nodes = MIN(policy.fixed.nodes, ROWS);
    policy.draft_vocabs = MIN(policy.draft_vocabs, 1);
    policy.pass_costs = &pass;
    policy.step_costs = &step;
    Decoder *decoder = decoder_new(model, &policy, 1, error);
    if (!decoder)
        return false;
    DecodeJob job = {.lease = *prompt->lease,
                     .prompt_length = prompt->count,
                     .max_tokens = TOKENS,
                     .vocab_limit = model->plan.config.vocab,
                     .sampling = {.repetition_penalty = 1,
                                  .logit_bias_count = 1,
                                  .logit_bias = {{prompt->ids[0], 1e4f}}}};
    Stream *stream = stream_new(0, &job, prompt->ids, prompt->count);
    bool ok = decoder_admit(decoder, stream, error) && decoder_draft(decoder, error) &&
              decoder_verify(decoder, error) && decoder_retire(decoder, stream, error);
    stream_free(stream);
    decoder_free(decoder);
    return ok;
}

static void *start(Service *service, const Model *model, Error *error) {
    const Options *options = &service->options;
    DraftPolicy policy = draft_policy(options, model);
    int streams = decode_streams(options, model->backend);
    Decoder *decoder = decoder_new(model, &policy, streams, error);
    if (!decoder)
        return NULL;
    service->hello.max_batch = streams;
    Decode *decode = xmemdup(&(Decode){.service = service, .decoder = decoder}, sizeof *decode);
    TAILQ_INIT(&decode->waiting);
    return decode;
}

static void stop(void *state) {
    Decode *decode = state;
    drop_waiting(decode, -1);
    for (int i = 0; i < decode->decoder->count; i++)
        stream_free(decode->decoder->streams[i]);
    decoder_free(decode->decoder);
    buffer_free(&decode->table);
    if (decode->lexicon)
        lexicon_free(decode->lexicon);
    free(decode);
}

static bool run(Service *service, Error *error) {
    return worker_run(
        service, &(WorkerKind){start, handle, has_work, step, abandon, stop, .warm_up = warm_up},
        error);
}

int main(int argc, char **argv) {
    return service_main(ROLE_DECODE, argc, argv, run);
}
