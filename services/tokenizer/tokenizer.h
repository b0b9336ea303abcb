/* A model's whole way from a request to token ids. It reads files only while it loads. */
#pragma once

#include "base/options.h"
#include "batch.h"
#include "chat/chat.h"

typedef struct {
    ModelTask task;
    VocabularyInfo info;
    Encoder encoder;
    ChatTemplate plain, for_tools; /* most models have only the first, and use it for both */

    /* Private. */
    BatchModel batch;
    Switch reasoning;
    AddedFinder tags;
    json_object *special_tokens; /* an object: bos_token and so on */
    Arena model;                 /* has what was loaded */
    Arena request;               /* of the latest request */
    IdList ids;
    Memo *phrases; /* by the tools that they are for */
} Tokenizer;

/* Valid until the next request. */
typedef struct {
    Text text;
    const int32_t *ids;
    size_t count;
    Encoded encoded;
    PromptImages images;
} EncodedPrompt;

/* `path` is a model's folder or GGUF file. `template_file`, unless NULL, replaces the model's
 * templates. `reasoning` is what enable_thinking is when a request does not say. Errors name the
 * file. */
Tokenizer *tokenizer_load(const char *path, const char *template_file, Switch reasoning,
                          Error *error);
void tokenizer_free(Tokenizer *tokenizer);

/* Refuses what tokenizer_load() would with any template. */
bool tokenizer_check_vocabulary(const char *path, Error *error);

/* The template that a request with tools gets. */
const ChatTemplate *tokenizer_tool_template(const Tokenizer *tokenizer);

/* Appends the payload of VocabularyInfo. */
void tokenizer_write_table(const Tokenizer *tokenizer, Buffer *out);

/* Takes the payload of EncodeBatch, and appends that of EncodedBatch. A failure is the request's
 * fault. */
bool tokenizer_encode_batch(Tokenizer *tokenizer, const EncodeBatch *asked, const char *payload,
                            size_t bytes, Buffer *out, Error *error);

/* Takes the payload of Encode, which must outlive the prompt. A failure is the request's fault. */
bool tokenizer_encode(Tokenizer *tokenizer, Encode asked, const char *payload, size_t bytes,
                      EncodedPrompt *prompt, Error *error);

/* The same, for a chat that may have images. */
bool tokenizer_encode_images(Tokenizer *tokenizer, Encode asked, const char *payload, size_t bytes,
                             PromptImages images, EncodedPrompt *prompt, Error *error);
