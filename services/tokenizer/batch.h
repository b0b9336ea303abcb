/* The inputs of a model that embeds or reranks, as sentence-transformers makes them. */
#pragma once

#include "model/pipeline.h"
#include "model_files.h"
#include "tokens/encoder.h"

typedef struct {
    Encoder *encoder;
    bool ranks_by_chat;   /* it is Qwen3-Reranker */
    json_object *prompts; /* an object of strings, by name */
    Text default_prompt;
} BatchModel;

/* A model with no prompts. */
BatchModel batch_model_new(Encoder *encoder, Arena *arena);

/* Reads the settings of one whose pipeline does not generate, and fills in the tokens that frame a
 * text. */
bool batch_load(BatchModel *model, const ModelFiles *files, const Pipeline *pipeline,
                VocabularyInfo *info, Error *error);

/* Takes the payload of EncodeBatch, and appends that of EncodedBatch. A failure is the request's
 * fault. */
bool batch_encode(const BatchModel *model, Arena *arena, const EncodeBatch *asked,
                  const char *payload, size_t bytes, Buffer *out, Error *error);
