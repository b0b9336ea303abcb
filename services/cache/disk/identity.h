/* All that decides the bytes of a page or a snapshot, but for the ids. */
#pragma once

#include "keys.h"
#include "model/model.h"

/* Before the weights are loaded, so that the gaps between them are the same in every run. */
void identity_clear_weights(const Model *model);

/* Reads the whole weight pool. A checkpoint is thus known by what it loads as, whatever its files'
 * names and times, and whatever format it was converted to. */
bool identity_of(const Model *model, const Options *options, Digest *identity, Error *error);
