/* Finds a checkpoint's vision tower, among its own tensors or in an mmproj file. */
#pragma once

#include "model/recipe.h"

/* Plans the checkpoint at `path` again, with its tower if it has one that `options` want. A tower
 * that can't be used is warned of and left out, and fails this only if --mmproj named it. */
bool checkpoint_add_tower(Checkpoint *checkpoint, const char *path, const Backend *backend,
                          const Options *options, Error *error);

/* The next plan has no tower, and `no_images` says why. */
void checkpoint_drop_tower(Checkpoint *checkpoint, const char *reason);

/* The same with a warning, for a tower that `error` finds fault with. False if --mmproj named it.
 */
bool checkpoint_give_up_tower(Checkpoint *checkpoint, const Options *options, Error *error);

/* Whether that GGUF model is of a family with a tower, and has no mmproj file beside it. */
bool gguf_lacks_mmproj(const char *model);

#define IMAGE_PROCESSOR_FILE "preprocessor_config.json"
#define PROCESSOR_FILE "processor_config.json"
