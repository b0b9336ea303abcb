/* What passes between a dialect of the API and the scheduler: one Request in, Events out. */
#pragma once

#include "../reply/pieces.h"
#include "base/json.h"
#include "base/log.h"
#include "bus.pb.h"
#include "cuts.h"
#include "image/prompt.h"
#include "service/inputs.h"

enum { MAX_CHOICES = 128, MAX_TOP_LOGPROBS = 20, MAX_SALT_BYTES = 256, MAX_STOP_TOKENS = 64 };

/* In one response: the tokens of prompts that are repeated, and their alternatives. */
enum { MAX_ECHOED_TOKENS = 1 << 19 };

typedef enum {
    PROMPT_CHAT, /* the JSON of an Encode message */
    PROMPT_TEXT, /* control tokens and all */
    PROMPT_IDS,
    PROMPT_POOLED, /* inputs to embed or rerank, and no reply */
} PromptKind;

enum { MAX_POOLED_BYTES = 192 << 20 }; /* of one request's ids, results and response */

typedef struct {
    int count;
    bool is_single; /* the body has it by itself, and not in an array */
    EncodeBatch settings;

    /* Unless they came as ids. */
    uint32_t *lengths; /* [count], in bytes */
    Buffer texts;      /* end to end */
    Buffer instruction, query;

    InputHeader *headers; /* [count] */
    IdList ids;           /* end to end */

    int width;     /* the model's, when the request was read */
    float *values; /* [count][width], to be filled; they belong to the Response */
    size_t bytes;  /* the most that the ids, the values and the response take */
} PoolInputs;

typedef struct {
    Buffer bytes;
    char place[96]; /* in the body */
} ImageFile;

/* The files are kept to the end, since a worker or the cache may die at any time. */
typedef struct {
    int count;
    int dropped;        /* with the messages that were cut; they still have files */
    PromptImage *items; /* as the tokenizer gave them back, once it has */
    ImageFile *files;   /* by number */
} RequestImages;

/* Between the place of an image and what is wrong with it. */
#define IMAGE_UNREADABLE "is an image that can't be read: "

typedef struct RequestTrace RequestTrace;
typedef struct Request Request;

struct Request {
    RequestId id;
    PromptKind kind;
    Buffer prompt;
    HistoryCuts cuts; /* that the prompt may have */
    RequestImages images;
    IdList ids;         /* for PROMPT_IDS */
    IdList prompt_ends; /* of a list of prompts, which lie end to end in `prompt` or `ids` */
    bool encode_only;   /* ends at EVENT_ENCODED */
    PoolInputs inputs;  /* for PROMPT_POOLED */
    int32_t priority;   /* lower first */

    int choices; /* replies, as many to each prompt in turn, with their own seeds; 0 is 1 */
    Sampling sampling;
    int max_tokens; /* 0: up to the context */
    int min_tokens;
    bool no_reply; /* the prompt is only computed */
    bool echo;     /* each choice begins with its prompt, which has logprobs if the reply does */
    bool ignore_eos;
    IdList stop_tokens; /* beside the model's; at most MAX_STOP_TOKENS */
    StopStrings stops;
    json_object *tools; /* a reference, as in reply/value.h; NULL when the model may call none */
    bool one_call;
    bool logprobs;
    int top_logprobs;
    /* As in grammar/constraint.h, less the members that depend on the encoded prompt.
     * NULL when nothing is enforced. */
    json_object *constraint;
    Buffer salt; /* requests share cached prefixes only when their salts are equal */

    RequestTrace *trace; /* optional: its entry in sched/stats.h, which its Answer ends */

    /* Optional: its Answer hands it to this, to be freed off the event loop. */
    void (*give_back)(void *owner, const Request *request);
    void *owner;
};

static inline int request_prompts(const Request *request) {
    return MAX((int)request->prompt_ends.count, 1);
}

/* Frees what it holds and leaves it empty. */
void request_free(Request *request);

/* What a request may ask of the model that is loaded. */
typedef struct {
    int context, vocab_limit;
    bool takes_tools;
    const Sampling *defaults; /* the checkpoint's */
    CallFormat call_format;
    const json_object *presets; /* --request-defaults, or NULL */
    int width;                  /* these two as in ModelInfo */
    bool normalized;
    const VocabularyInfo *vocabulary;
    const uint32_t *token_table; /* its payload */
    bool takes_images;
    char no_images[pb_membersize(ModelInfo, no_images)]; /* as in ModelInfo */
} Capabilities;

typedef enum {
    FAULT_INVALID,
    FAULT_UNSUPPORTED, /* a field that we know and can't honour */
    FAULT_CONTEXT,
    FAULT_KEY,
    FAULT_FORBIDDEN, /* an origin or a host that isn't allowed */
    FAULT_ROUTE,
    FAULT_MISSING, /* a model or a stored response */
    FAULT_METHOD,
    FAULT_TOO_LARGE,
    FAULT_ENCODING, /* of the body */
    FAULT_BUSY,
    FAULT_INTERNAL,
    FAULT_UNAVAILABLE,
    FAULT_KIND_COUNT,
} FaultKind;

/* What each is called: by HTTP, in the metrics, and in the dialects. */
typedef struct {
    int status;
    const char *label, *openai_type, *openai_code, *anthropic_type;
} FaultNames;

extern const FaultNames fault_names[FAULT_KIND_COUNT];

/* Why a request was not served. */
typedef struct {
    FaultKind kind;
    char field[96]; /* such as messages[2].role; may be empty */
    Error error;
    const char *code;           /* OpenAI's, if it is not that of the kind */
    int prompt_tokens, context; /* FAULT_CONTEXT */
} Fault;

Fault fault_of(FaultKind kind, const char *format, ...) PRINTF_LIKE(2, 3);
Fault fault_of_stop(void); /* of the gateway */
#define fault_set(fault, ...) (*(fault) = fault_of(__VA_ARGS__), false)

typedef enum { FINISH_STOP, FINISH_CALLS, FINISH_LENGTH } Finish;

typedef struct {
    int prompt_tokens, cached_tokens, reply_tokens;
    int reasoning_tokens; /* among the reply's */
    int image_tokens;     /* among the prompt's */
    int images_encoded;   /* the others came from a cache */
    double image_ms;      /* to decode and encode those, which is a part of `prompt_ms` */
    int rounds, drafted, accepted;
    /* Prefill and the first token, without the waits for a lease and for a place in a batch. */
    double prompt_ms;
    double reply_ms; /* from the first token to the last */
    /* The device's time. A pass that several requests share counts for each. */
    double prompt_device_ms, draft_device_ms, verify_device_ms;
} Usage;

typedef struct {
    Span bytes; /* which may be part of a character */
    float logprob;
} TokenLogprob;

/* For each token generated, but a stop token: its own, then those of the likeliest. */
typedef struct {
    const TokenLogprob *entries; /* [tokens][1 + top] */
    int tokens, top;
    bool of_prompt;     /* whose first token has only its bytes */
    size_t added_bytes; /* a prompt's first, which the tokenizer has put before its text */
} Logprobs;

/* In this order: ACCEPTED, then for each choice any number of PIECES and one FINISHED. Choices
 * interleave. FAILED may come at any point, and is the last then. */
typedef enum {
    EVENT_ENCODED,  /* the only answer to `encode_only` */
    EVENT_POOLED,   /* the only answer to PROMPT_POOLED, whose values are then filled */
    EVENT_ACCEPTED, /* nothing is wrong with the request, so a stream may begin */
    EVENT_PIECES,
    EVENT_FINISHED,
    EVENT_FAILED,
} EventKind;

typedef struct {
    EventKind kind;
    int choice;           /* PIECES, FINISHED */
    const IdList *ids;    /* ENCODED */
    const Pieces *pieces; /* PIECES; empty only when there are logprobs */
    Logprobs logprobs;    /* PIECES: of the tokens since the last, if the request asks for them */
    Finish finish;        /* FINISHED */
    Span stop;            /* FINISHED: the stop string that ended the reply, or empty */
    /* ACCEPTED: only prompt_tokens is known. FINISHED: of all the choices, and NULL until the last
     * of them. Also for POOLED. */
    const Usage *usage;
    const Fault *fault; /* FAILED */
} Event;

static inline bool event_is_last(const Event *event) {
    return event->kind == EVENT_ENCODED || event->kind == EVENT_POOLED ||
           event->kind == EVENT_FAILED || (event->kind == EVENT_FINISHED && event->usage);
}

/* Must not call the scheduler. */
typedef void EventHandler(void *listener, const Event *event);
