/* A worker's start: getting the plan and the pools from the cache. */
#pragma once

#include "bus/service.h"
#include "model/model.h"

/* Waits for the cache, however long it loads. On success `*connection` is a socket that becomes
 * readable when that cache has gone; it is -1 if a stop signal came first. The caller closes the
 * model in every case. */
bool attach_to_cache(Service *service, Model *model, int *connection, Error *error);
