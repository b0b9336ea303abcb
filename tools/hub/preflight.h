/* Looking at a model before its weights are downloaded. The loader is shown a temporary folder with
 * the settings, and for each shard a sparse file of the right size that holds only its header. */
#pragma once

#include "hub.h"

/* Puts the settings, the tokenizer and the headers of `shards` through the checks of a load, and
 * fails with its error. `settings` is the folder that has config.json and the index, or NULL for
 * GGUF. Headers that can't be had are only warned of, and leave the verdict to the load. */
bool preflight_check(Hub *hub, const char *settings, const Buffer *shards, Error *error);

/* Makes such a file for each of `names`, at its path from `folder`. */
bool preflight_write_headers(Hub *hub, const char *folder, const Buffer *names, bool is_gguf,
                             Error *error);

/* A new private folder, or NULL. The caller frees its name. */
char *preflight_make_folder(Error *error);

/* Puts the model's name, which the user knows, in place of the folder's. Returns false. */
bool preflight_reword(const char *model, const char *folder, Error *error);

/* The same, and says that the download stops for it. */
bool preflight_refuse(const Hub *hub, const char *folder, Error *error);
