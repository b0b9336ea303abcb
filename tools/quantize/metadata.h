/* The files of a quantised checkpoint other than its weights. */
#pragma once

#include "base/json.h"

/* Copies the tokenizer, the templates and the like from `source` to `folder`, and writes
 * config.json and hf_quant_config.json as ModelOpt does. It borrows the list `excluded`. */
bool metadata_write(const char *source, const char *folder, json_object *excluded,
                    bool is_calibrated, Error *error);
