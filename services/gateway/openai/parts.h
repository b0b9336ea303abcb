/* What the files of this dialect share. Each reader fills its part of a Request. */
#pragma once

#include "openai.h"

/* As compact JSON: each one, and all those that are enforced. */
enum { MAX_SCHEMA_BYTES = 1 << 20 };

/* Sampling, stop strings, lengths, "n" and the salt. */
bool generation_read(const Field *body, const Capabilities *model, Request *request);

/* Checks "messages", and rewrites them in place into the one shape that the tokenizer takes. */
bool history_read(const Field *messages);

/* Sets `tools` and `one_call`. */
bool tools_read(const Field *body, const Capabilities *model, Request *request);

/* Such as a web search, which the client expects the server to run. */
bool tool_is_hosted(const Field *tool);

/* A tool and a choice of one have the same outline: {"type", "function": {"name", ...}}. */
bool tool_read_function(const Field *item, Field *function, Field *name);

/* After the readers above. `continues`: the reply goes on from the client's own beginning of it. */
bool constraint_read(const Field *body, const Capabilities *model, bool continues,
                     Request *request);

/* The requests that a preset is for. */
typedef enum {
    FOR_ANY_CHAT = 1 << 0, /* in whichever dialect */
    FOR_OWN_CHAT = 1 << 1, /* as the others' responses have no place for what it asks */
    FOR_COMPLETION = 1 << 2,
} PresetScope;

/* Adds the operator's values for what `body` leaves out. */
void presets_apply(const json_object *presets, PresetScope scope, json_object *body);

/* Gives a response the state that openai_dialect writes from. */
void openai_begin(Response *response, const Request *request, bool usage_apart);

/* Logprobs as JSON, gathered until a chunk or a body takes them. A zeroed one is empty. */
typedef struct {
    Buffer lists[4];   /* the items of each array: a chat has one, and a completion four */
    int tokens;        /* in the lists */
    size_t characters; /* of all the tokens so far */
} OddsText;

void odds_add(OddsText *text, const Logprobs *logprobs, bool chat);

/* Appends the "logprobs" object of a choice, and empties the lists. */
void odds_flush(OddsText *text, bool chat, Buffer *out);
void odds_free(OddsText *text);
