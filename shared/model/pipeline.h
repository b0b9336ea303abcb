/* What a model is for, and what follows its last layer. That is in the files of
 * sentence-transformers, which calls each stage a module, or else in config.json. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "cache.pb.h"

#define MODULES_FILE "modules.json"
#define TRANSFORMER_FILE "sentence_bert_config.json"
#define SETTINGS_FILE "config_sentence_transformers.json"

/* The member of config.json that marks Qwen3-Reranker as first released, as vLLM spells it. */
#define RERANKER_KEY "is_original_qwen3_reranker"

typedef enum { POOLING_MEAN, POOLING_FIRST, POOLING_LAST } Pooling;

typedef struct {
    ModelTask task; /* the rest is zero for TASK_GENERATE */
    Pooling pooling;
    bool normalizes;
    int max_tokens; /* of an input; 0 if only the positions limit it */
    int dimensions; /* that are kept of a vector; 0 for all */
    /* A reranker has a classifier, or its score is the logit of `yes` less that of `no`. */
    bool reads_logits;
    int32_t yes, no;
} Pipeline;

/* `path` is as checkpoint_locate() gives it. Reads no weights. It refuses, by name, a module or a
 * setting that is not implemented. */
bool pipeline_read(const char *path, Pipeline *pipeline, Error *error);

/* Adds the files of the modules that the folder lists to a list of names. Each is a plain path, and
 * need not exist. */
bool pipeline_list_files(const char *folder, Buffer *names, Error *error);

const char *pooling_name(Pooling pooling);

/* For messages, of a model that doesn't generate. */
static inline const char *pipeline_verb(const Pipeline *pipeline) {
    return pipeline->task == TASK_EMBED ? "embeds" : "reranks";
}
