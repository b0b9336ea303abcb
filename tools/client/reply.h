/* A streamed chat completion, put together from its server-sent events. No I/O. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

enum { MAX_TOOL_CALLS = 256 };

typedef enum { PART_REASONING, PART_CONTENT, PART_CALL_NAME, PART_CALL_ARGUMENTS } ReplyPart;

/* Hears each piece of text as it arrives. */
typedef void ReplyListener(void *context, ReplyPart part, const char *text, size_t length);

typedef struct {
    Buffer id, name, arguments;
} ToolCall;

/* Starts zeroed, but for the listener. */
typedef struct {
    ReplyListener *listener; /* optional */
    void *context;

    Buffer reasoning, content, finish_reason;
    ToolCall *calls;
    int call_count;
    json_object *usage, *timings; /* the last that the server sent, or NULL */
    bool begun;                   /* some reasoning, content or tool call has arrived */
    bool done;                    /* [DONE] has arrived */

    Buffer line, event; /* private: the unfinished ones */
} Reply;

/* Takes the next bytes of the stream, cut anywhere. Fails on a bad event or an error event. */
bool reply_feed(Reply *reply, const char *data, size_t bytes, Error *error);

/* At the end of the stream. Fails if it stopped short. */
bool reply_finish(Reply *reply, Error *error);

/* The reply as an assistant message. The caller releases it. */
json_object *reply_message(const Reply *reply);

void reply_free(Reply *reply);

/* The message in an API's error document, or NULL. */
const char *reply_error_text(const json_object *document);
