/* How the pools are to be shared: --sharing, tried out. */
#pragma once

#include "backend/backend.h"

/* Sets a GPU's `pool_kind` to the first that two processes can really share, or fails with the
 * cause for each. */
bool pool_kind_choose(Backend *backend, const Options *options, Error *error);
