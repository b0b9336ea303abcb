/* The loop that prefill and decode share: messages, then one step of work, then messages again. */
#pragma once

#include "bus/service.h"
#include "model/model.h"

typedef struct {
    /* Makes the worker's state, which the others receive. NULL on failure. */
    void *(*start)(Service *service, const Model *model, Error *error);
    BusHandler *handle;
    bool (*has_work)(const void *state);
    bool (*step)(void *state, Error *error); /* a failure is the device's, and ends the process */
    void (*stop)(void *state);
} WorkerKind;

/* Attaches to the cache, joins the gateway and works until stopped. */
bool worker_run(Service *service, const WorkerKind *kind, Error *error);
