/* The loop that prefill and decode share: messages, then one step of work, then messages again. */
#pragma once

#include "bus/service.h"
#include "model/model.h"

typedef struct {
    /* Makes the worker's state, which the others receive. NULL on failure. */
    void *(*start)(Service *service, const Model *model, Error *error);
    BusHandler *handle;
    bool (*has_work)(const void *state);
    /* It names its requests to death_set_requests(). A failure is the device's, and ends the
     * process. */
    bool (*step)(void *state, Error *error);
    /* Cancels the jobs of every gateway but that one. True once none is left. */
    bool (*abandon)(void *state, uint32_t keep);
    void (*stop)(void *state);
} WorkerKind;

/* Attaches to the cache, joins the gateway and works until stopped. */
bool worker_run(Service *service, const WorkerKind *kind, Error *error);
