#include "stream.h"

#include "base/memory.h"

Stream *stream_new(uint64_t request, const DecodeJob *job, const int32_t *ids, int count) {
    REQUIRE(count > 0 && job->max_tokens > 0 && count + job->max_tokens <= job->lease.capacity);
    Stream *stream = xcalloc(1, sizeof *stream);
    stream->request = request;
    stream->job = *job;
    stream->tokens_left = job->max_tokens;
    ids_add(&stream->ids, ids, count);
    sampler_init(&stream->sampler, &stream->job.sampling, job->vocab_limit);
    for (int i = 0; i < count; i++)
        sampler_note(&stream->sampler, ids[i], i >= job->prompt_length);
    return stream;
}

void stream_free(Stream *stream) {
    sampler_free(&stream->sampler);
    ids_free(&stream->ids);
    free(stream);
}

void stream_add_token(Stream *stream, int32_t token) {
    ids_push(&stream->ids, token);
    stream->news.tokens[stream->news.tokens_count++] = token;
    sampler_note(&stream->sampler, token, true);
    bool stops = false;
    for (size_t i = 0; i < stream->job.stop_tokens_count; i++)
        stops |= token == stream->job.stop_tokens[i];
    stream->tokens_left--;
    stream->ended = stops || stream->tokens_left == 0;
    stream->end = stops ? DECODE_STOPPED : DECODE_LENGTH;
}
