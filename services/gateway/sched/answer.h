/* A request as its client sees it: the tokens of each choice go in, and Events come out. It knows
 * nothing of the services that make the tokens. */
#pragma once

#include "../api/request.h"
#include "../reply/reply.h"
#include "service/rank.h"

/* The tokenizer's table from ids to bytes, and what else it knows of the model. Requests point
 * to one, so it never changes. */
typedef struct Vocabulary {
    VocabularyInfo info;
    TagTokens tags;
    struct Vocabulary *next; /* in the peers' list */
    const uint8_t *kinds;    /* these two point into the table */
    const char *bytes;
    size_t table_bytes;
    uint32_t offsets[]; /* [count + 1]: the start of the table */
} Vocabulary;

/* Copies the payload of a VocabularyInfo message. Free it with free(). */
Vocabulary *vocabulary_new(const VocabularyInfo *info, Span payload, Error *error);

bool vocabulary_is_stop(const Vocabulary *vocabulary, int32_t id);

typedef struct {
    Request request;
    EventHandler *handler; /* NULL after the last event, or once the listener has gone */
    void *listener;
    const Vocabulary *vocabulary;
    uint64_t serial; /* in the order of arrival */
    uint64_t rank;

    ReplyParser *replies[MAX_CHOICES]; /* from answer_begin() */
    Buffer held_scores[MAX_CHOICES];   /* of tokens that may yet prove to open reasoning */
    int unfinished;                    /* choices */
    bool is_accepted, failed;
    Buffer constraint; /* its JSON, or empty */
    Usage usage;
    double leased_at, prefilled_at, first_token_at;
} Answer;

/* Takes over what `request` holds. */
Answer *answer_new(Request *request, const Vocabulary *vocabulary, EventHandler *handler,
                   void *listener);
void answer_free(Answer *answer);

/* The prompt is known, and fits. */
void answer_begin(Answer *answer, const IdList *prompt, bool in_reasoning);

/* Likewise for all the inputs of a pooling model. Their first pass counts as a lease. */
void answer_begin_pooling(Answer *answer);

/* Takes the spans of the request's images from the tokenizer's answer. */
void answer_place_images(Answer *answer, PromptImages images, const Encoded *encoded);

/* So many leading ids have their KV. Only decoding shows that an image is whole, and a stream can't
 * be refused once it has begun, so a request is not accepted until that is past its last image. */
void answer_note_progress(Answer *answer, int computed);

/* For a Failure's `image`. */
Fault answer_image_fault(const Answer *answer, int number, const char *cause);

/* Only the first lease counts, and the first prefill to end. */
void answer_note_lease(Answer *answer, const Lease *lease);
void answer_note_prefill(Answer *answer);

/* Whether `logprobs` is the payload that this request's Generated must have. */
bool answer_can_take(const Answer *answer, const Generated *generated, Span logprobs);

/* False once the request's rules have ended that choice. */
bool answer_take(Answer *answer, int choice, const Generated *generated, Span logprobs);

/* The reply was `cut` unless the model ended it. */
void answer_finish(Answer *answer, int choice, bool cut);

/* Each of these is the last event. */
void answer_give_ids(Answer *answer, const IdList *ids);
void answer_finish_pooling(Answer *answer);
void answer_fail(Answer *answer, Fault fault);
