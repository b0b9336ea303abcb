/* The loop that prefill and decode share: messages, then one step of work, then messages again. */
#pragma once

#include "engine/prefiller.h"
#include "service/service.h"

typedef struct WorkerKind {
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
    /* NULL, or before `start` on a GPU: goes on from a scratch prompt that has been prefilled, with
     * the kernels that prefill doesn't use. */
    bool (*warm_up)(const Model *model, const Options *options, const Prompt *prompt, Error *error);
    /* NULL, or before each step: what is for the host alone, and so keeps no worker from the
     * device. False if no step is to follow. */
    bool (*prepare_step)(void *state);
    const struct WorkerKind *pooling; /* NULL, or what it is for a model that embeds or reranks */
} WorkerKind;

/* The cache remembers which fast paths fault the GPU, since a fault ends the process that met it.
 * On a worker's connection, the FastPaths to avoid follow the descriptors, and a worker whose GPU
 * has failed sends this before it exits. */
typedef struct {
    FastPaths suspects;
    uint32_t at_start; /* so that no request can have been the cause */
} FaultReport;

/* Attaches to the cache, joins the gateway and works until stopped. It joins only with a device
 * that has run its kernels. */
bool worker_run(Service *service, const WorkerKind *kind, Error *error);
