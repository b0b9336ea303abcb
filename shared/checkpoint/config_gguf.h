/* A model's dimensions and flags, from a GGUF file. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/gguf.h"

/* Refuses, by name, whatever the forward pass would get wrong. */
bool config_from_gguf(const Gguf *gguf, ModelConfig *config, Error *error);
