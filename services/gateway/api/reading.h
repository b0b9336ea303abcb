/* A body on its way to a Request. A dialect finds the settings, adds the tools and the history to
 * the conversation, and leaves the rest to rules that are the same for all. */
#pragma once

#include "conversation.h"
#include "response.h"

typedef enum {
    ENDPOINT_CHAT = 1 << 0,
    ENDPOINT_COMPLETIONS = 1 << 1,
    ENDPOINT_RESPONSES = 1 << 2,
    ENDPOINT_MESSAGES = 1 << 3,
} Endpoint;

enum {
    ENDPOINTS_OPENAI = ENDPOINT_CHAT | ENDPOINT_COMPLETIONS, /* with choices and logprobs */
    ENDPOINTS_CHATS = ENDPOINT_CHAT | ENDPOINT_RESPONSES | ENDPOINT_MESSAGES,
    ENDPOINTS_ALL = ENDPOINTS_CHATS | ENDPOINT_COMPLETIONS,
};

/* The fields of a body apart from its history and tools. Each has several spellings, and every
 * endpoint takes them all. */
typedef enum {
    /* Those that a checkpoint sets come first. */
    SETTING_TEMPERATURE,
    SETTING_TOP_K,
    SETTING_TOP_P,
    SETTING_MIN_P,
    SETTING_REPETITION_PENALTY,
    SETTING_PRESENCE_PENALTY,
    SETTING_FREQUENCY_PENALTY,

    SETTING_LOGIT_BIAS,
    SETTING_SEED,
    SETTING_STOP,
    SETTING_MAX_TOKENS,
    SETTING_CHOICES,
    SETTING_STREAM_OPTIONS,
    SETTING_LOGPROBS,
    SETTING_TOP_LOGPROBS,
    SETTING_VARIABLES, /* the template's */
    SETTING_REASONING_EFFORT,
    SETTING_OUTPUT_EFFORT, /* Anthropic's, which says nothing of whether to think */
    SETTING_THINKING,
    SETTING_THINKING_TYPE,
    SETTING_THINKING_BUDGET,
    SETTING_PARALLEL_CALLS,
    SETTING_TOOL_CHOICE,
    SETTING_FORMAT,
    SETTING_SCHEMA, /* a format that is given as its schema alone */
    SETTING_REGEX,
    SETTING_VERBOSITY,
    SETTING_COUNT,
} Setting;

struct Reading {
    Field body;
    const Capabilities *model;
    Request *request;
    Response *response;
    Conversation *conversation;

    Endpoint endpoint;
    /* The body's value under the first spelling that it has, or else the operator's. Unchecked. */
    Field settings[SETTING_COUNT];
    bool is_preset[SETTING_COUNT];
};

/* A field that we know and can't honour. It passes if it is empty, or has a neutral value. */
typedef struct {
    const char *path;
    const char *neutral; /* JSON values, with commas between */
    int endpoints;       /* 0: all */
    const char *advice;
} Refusal;

void refusal_check(Field body, const Refusal *row);

void priority_read(const Reading *reading);

/* Comes first, and calls those two. So it refuses any field that would change the answer, and
 * that we can't honour. */
void settings_find(Reading *reading, Endpoint endpoint);

/* Takes the effort and the format from an item of the history, which spells them as a body does. */
void settings_update(Reading *reading, Field item);

/* Comes last, once the conversation has a message. A completion uses only the next two. */
void chat_read(Reading *reading);

/* Sampling, stop strings, lengths, choices, logprobs, the salt and streaming. */
void generation_read(Reading *reading);

/* After that. Sets `tools`, `one_call` and `constraint`. Gives the "response_format" of an Encode
 * message, which is the caller's, or NULL. */
json_object *constraint_read(Reading *reading);

#define NO_TOOLS "this server runs no tool itself"
#define NO_STATE "send the whole history, or a 'previous_response_id' to /v1/responses"

/* Presets: --request-defaults, the operator's values for what a request leaves out. */

/* Parses and checks them, as far as that can be done without the model. */
json_object *presets_parse(const char *text, Error *error);

/* Appends the values that a chat gets for the fields that it leaves out. False if the presets don't
 * suit this model. */
bool presets_describe(const Capabilities *model, Buffer *out, Error *error);
