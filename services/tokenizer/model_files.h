/* What a model's files say about text. Errors name the file. */
#pragma once

#include "tokenizer.pb.h"
#include "tokens/vocabulary.h"

typedef struct {
    Arena *arena;           /* has all that is read */
    const char *path;       /* a folder, or a GGUF file */
    json_object *restated;  /* for the second, from gguf_restate() */
    BpeLists *lists;        /* likewise */
    json_object *tokenizer; /* tokenizer.json */
    json_object
        *config; /* tokenizer_config.json, with special_tokens_map.json and added_tokens.json */
} ModelFiles;

bool model_open(ModelFiles *model, Arena *arena, const char *path, Error *error);

/* Of one of its files, for a message. */
const char *model_path(const ModelFiles *model, const char *name);

/* One of its JSON files. An empty object for an optional one that is not there, and NULL after an
 * error. */
json_object *model_read_file(const ModelFiles *model, const char *name, Error *error);

typedef struct {
    const char *path; /* of the file that it came from; NULL when the model has no such template */
    Text text;
} TemplateSource;

/* `name` is "default", or "tool_use": some models keep a second for requests with tools. */
bool model_find_template(const ModelFiles *model, const char *name, TemplateSource *out,
                         Error *error);

/* The file of --chat-template: Jinja, or, if its name ends in .json, a config that holds it. */
bool model_read_own_template(Arena *arena, const char *path, TemplateSource *out, Error *error);

/* Fills the stop tokens and the sampling defaults. */
bool model_read_generation(const ModelFiles *model, const Vocab *vocabulary, VocabularyInfo *info,
                           Error *error);

/* One that the tokenizer lacks is never sampled, and so left out. */
bool add_stop_token(VocabularyInfo *info, int32_t id, Error *error);
