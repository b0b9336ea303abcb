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
    int length;     /* in tokens */
    bool is_leased; /* for any of its choices, so far */
    Buffer scores;  /* of its leading rows, as in a Generated's payload */
} AnswerPrompt;

typedef struct {
    Request request;
    EventHandler *handler; /* NULL after the last event, or once the listener has gone */
    void *listener;
    const Vocabulary *vocabulary;
    uint64_t serial; /* in the order of arrival */
    uint64_t rank;

    ReplyParser *replies[MAX_CHOICES]; /* from answer_begin() */
    Buffer held_scores[MAX_CHOICES];   /* of tokens that may yet prove to open reasoning */
    int taken[MAX_CHOICES];            /* tokens */
    bool is_stopped[MAX_CHOICES];      /* by one of the request's own stop tokens */
    AnswerPrompt prompts[MAX_CHOICES];
    int encoded;    /* of those, so far */
    int unfinished; /* choices */
    bool is_accepted, failed;
    Buffer constraint; /* its JSON, or empty */
    Usage usage;
    double leased_at, prefilled_at, first_token_at;
} Answer;

/* Takes over what `request` holds. */
Answer *answer_new(Request *request, const Vocabulary *vocabulary, EventHandler *handler,
                   void *listener);
void answer_free(Answer *answer);

static inline int answer_choices_each(const Answer *answer) {
    return answer->request.choices / request_prompts(&answer->request);
}

static inline AnswerPrompt *answer_prompt_of(Answer *answer, int choice) {
    return &answer->prompts[choice / answer_choices_each(answer)];
}

/* Of a request that is not PROMPT_IDS. */
Span answer_prompt_text(const Answer *answer, int index);

/* The prompts are known, and fit. They lie end to end. */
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

/* Only each prompt's first lease counts, and the first prefill to end. */
void answer_note_lease(Answer *answer, int choice, const Lease *lease);
void answer_note_prefill(Answer *answer);

/* The rows of the choice's prompt that the request wants scored, and those of them that are not
 * yet. The latter are the last. */
int answer_scored_rows(Answer *answer, int choice);
int answer_unscored_rows(Answer *answer, int choice);

/* Takes a PrefillDone's payload. False if it is malformed, or leaves a gap. */
bool answer_take_scores(Answer *answer, int choice, int computed, Span scores);

/* Once for a choice, when its prompt is computed: repeats that, if the request asks for it. */
void answer_echo(Answer *answer, int choice, const int32_t *prompt);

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
