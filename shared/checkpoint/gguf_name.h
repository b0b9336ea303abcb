/* What the names of GGUF files say, by the conventions of llama.cpp's tools. Lists of names are
 * those of base/file.h. */
#pragma once

#include "base/file.h"

/* Whether the path ends in .gguf, in any case. */
bool gguf_is_named(const char *path);

/* STEM-00002-of-00003.gguf is shard 2 of 3. Any other file is shard 1 of 1. */
typedef struct {
    size_t stem; /* the length of the path before the numbers, or before .gguf */
    int number, count;
} GgufName;

GgufName gguf_name_parse(const char *path);

/* The path of the same model's shard `number`, from 1. */
FilePath gguf_shard_path(const char *path, int number);

/* Appends the GGUF files in a folder and in `depth` levels of folders below, in order, by their
 * paths from there. */
void gguf_list_folder(const char *folder, int depth, Buffer *names);

/* How many of the files start a model, and are no projector, draft head or importance matrix. */
int gguf_count_models(const Buffer *names);

/* The first shard of the model that `tag` names, in any case: by its type (Q4_K_M), another word
 * of its path, or its file's name. An empty tag means the only model, or else Q4_K_M. When none or
 * several fit, the result is NULL and the error lists what there is. */
const char *gguf_choose(const Buffer *names, const char *tag, Error *error);

/* False when a longer list could hold a file that fits the tag better. */
bool gguf_fits_exactly(const char *name, const char *tag);

/* The mtp-*.gguf in the folder of `model` that is named after it, or NULL. Of several, it is the
 * one whose type is most like the model's. */
const char *gguf_choose_mtp(const Buffer *names, const char *model);

/* The mmproj file that is named after `model`, or else one that names no model; or NULL. Of several
 * types, it is F16. */
const char *gguf_choose_mmproj(const Buffer *names, const char *model);
