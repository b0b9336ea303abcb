/* OpenAI's dialect: bodies -> Requests, and Events -> JSON. No I/O. */
#pragma once

#include <time.h>

#include "../fields.h"

/* One response, as its request asked for it and as far as it has got. */
typedef struct {
    bool chat, streamed;
    bool usage_apart;  /* stream_options.include_usage */
    const char *model; /* the name that it is served under */
    uint64_t id;
    time_t created;

    int calls;    /* begun so far */
    Pieces whole; /* of a response that is not streamed */
} Completion;

/* Each fills a zeroed Request, which the caller frees in any case. */
typedef bool RequestReader(const Field *body, const Capabilities *model, Request *request,
                           Completion *completion);

RequestReader openai_read_chat, openai_read_completion, openai_read_tokenize;

/* Makes the prompt of a Request from "messages", "tools" and the fields that bear on them. */
bool openai_read_conversation(const Field *body, const Capabilities *model, Request *request);

/* Appends the server-sent events of a streamed completion, or at its end the body of a whole one.
 * Not for EVENT_FAILED. */
void openai_write_event(Completion *completion, const Event *event, Buffer *out);

void openai_write_fault(const Fault *fault, Buffer *out);

/* The end of a stream that can't go on. */
void openai_write_stream_fault(const Fault *fault, Buffer *out);

int openai_fault_status(const Fault *fault);

void openai_write_models(const char *model, int context, time_t created, Buffer *out);
