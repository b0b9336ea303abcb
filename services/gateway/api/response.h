/* The writing of a response. The scheduler's Events become one stream of ReplyEvents, in which each
 * choice is a row of blocks that begin, grow and end. A dialect only spells those. No I/O. */
#pragma once

#include <inttypes.h>
#include <time.h>

#include "fields.h"
#include "response_store.h"

typedef enum { BLOCK_REASONING, BLOCK_TEXT, BLOCK_CALL } BlockKind;

typedef struct {
    BlockKind kind;
    Buffer name; /* of a call's tool */
    Buffer text; /* a call's is its arguments */
    uint64_t id; /* random */
    int index;   /* among the blocks of its choice */
    int call;    /* among the calls */
    /* Clients run a call as soon as it ends, so one that was cut short or proved malformed never
     * does. */
    bool ended;
} ReplyBlock;

enum { LIST_TOKENS, LIST_LOGPROBS, LIST_TOP, LIST_OFFSETS, LOGPROB_LISTS };

/* A stream can't take back a malformed call. A whole response keeps none. */
typedef struct {
    ReplyBlock *blocks;
    int count, calls;
    int index;
    Finish finish;
    /* The items of OpenAI's arrays, until a chunk or a body takes them. A chat has only the first.
     */
    Buffer logprobs[LOGPROB_LISTS];
    size_t characters; /* of the tokens that have had logprobs */
} Choice;

typedef struct Dialect Dialect;

/* One response, as its request asked for it and as far as it has got. */
typedef struct {
    const Dialect *dialect;
    const char *model; /* the name that it is served under */
    uint64_t id;       /* random */
    time_t created;
    StoreView store;

    /* Set by the reader. */
    bool streamed, hides_reasoning, is_chat, has_logprobs;
    /* Random if it is stored, or 0. Logs and the status show `id`, so that alone opens nothing. */
    uint64_t secret;
    int max_tokens;    /* INT_MAX if none was set */
    char *asked_model; /* as the client named it, if the dialect repeats that */
    bool usage_apart;  /* stream_options.include_usage */
    Choice *choices;
    int choice_count;
    Buffer ready; /* the whole body, if the reader could make it; the request is `encode_only` */
    void *state;  /* the dialect's own, or NULL */
} Response;

/* A route's reader of bodies, which reports its faults through their fields. Readers run on several
 * threads at once, so they keep nothing between calls. */
typedef struct Reading Reading;
typedef void RequestReader(Reading *reading);

/* Fills a zeroed Request. Whether or not it succeeds, the caller frees it and the Response. They
 * may refer to the model's presets, which must be this call's own. */
bool request_read(RequestReader *read, Span body, const Capabilities *model, Request *request,
                  Response *response, Fault *fault);

/* The same after field_parse(). The fault is the body's. */
bool request_read_parsed(RequestReader *read, Field body, const Capabilities *model,
                         Request *request, Response *response);

typedef struct {
    const Response *response;
    const Event *cause; /* NULL for silence */
    Choice *choice;
    const ReplyBlock *block; /* for a block's events: the choice's last */
    Span text;               /* that it has just gained */
} ReplyEvent;

typedef void ReplyWriter(const ReplyEvent *event, Buffer *out);

/* A writer may be NULL, where the dialect has nothing to say. */
struct Dialect {
    /* The body of a response that is not streamed. */
    void (*write_fault)(const Fault *fault, Buffer *out);
    void (*write_ids)(const IdList *ids, Buffer *out);
    void (*write_pooled)(const Response *response, const Usage *usage, Buffer *out);
    ReplyWriter *write_whole; /* once every choice has finished */

    /* The server-sent events of one that is. */
    ReplyWriter *begin;
    ReplyWriter *begin_block, *grow_block, *end_block;
    ReplyWriter *finish; /* of a choice */
    ReplyWriter *fail;
    ReplyWriter *keep_alive; /* after each second of silence */

    /* For either, before the text of those tokens. */
    void (*take_logprobs)(const ReplyEvent *event);
    void (*free_state)(const Response *response);
};

/* A streamed response appends its server-sent events, from EVENT_ACCEPTED on, EVENT_FAILED
 * included. A whole one appends its body at the last event, and never gets EVENT_FAILED. */
void response_write(Response *response, const Event *event, Buffer *out);
void response_keep_alive(const Response *response, Buffer *out);

/* Frees what the reader made. It may be called again. */
void response_free(Response *response);

/* In a format: the id of a response or a block. */
#define ID_FORMAT "%016" PRIx64

/* The dialects, and the reader of each route. */

extern const Dialect openai_dialect, responses_dialect, anthropic_dialect, pooling_dialect;
RequestReader openai_read_chat, openai_read_completion, openai_read_tokenize,
    openai_read_detokenize;
RequestReader responses_read, responses_read_count;
RequestReader anthropic_read_message, anthropic_read_count;
RequestReader embeddings_read, rerank_read;

void openai_write_fault(const Fault *fault, Buffer *out);
