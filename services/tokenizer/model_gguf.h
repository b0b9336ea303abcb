/* What a GGUF file says about text, put as a model's folder would put it. */
#pragma once

#include "model_files.h"

/* All of `out` lies in the arena. Errors name the file. */
bool model_read_gguf(Arena *arena, const char *path, ModelText *out, Error *error);
