/* One model as the gateway serves it. Models share no service, queue or socket, so the failure of
 * one leaves the others alone. */
#pragma once

#include "scheduler.h"
#include "service/service.h"
#include "stats.h"

typedef struct {
    ModelSetup setup;
    const char *name;
    Peers peers;
    Scheduler *scheduler;
    RequestStats stats;
    int requests; /* unanswered, and in need of its workers */

    /* Private. */
    Service *gateway;
    Bus *bus;
    Lock lock;               /* the gateway's in this model's run folder, if that is not its own */
    json_object *presets;    /* --request-defaults, or NULL */
    const Vocabulary *shown; /* whose defaults are in the log */
    bool awaits_flush;
} ServedModel;

typedef struct {
    ServedModel *all; /* in the order of --model */
    int count;
} ServedModels;

#define EACH_MODEL(model, models)                                                                  \
    for (ServedModel *model = (models)->all; model < (models)->all + (models)->count; model++)

/* Listens for each model's services. Whether or not that succeeds, served_close() ends it. */
bool served_open(ServedModels *models, Service *gateway, Error *error);
void served_close(ServedModels *models);

/* Call it every CHECK_MS. */
void served_check(ServedModels *models);

/* As peers_is_ready(), but the fault names the model where there are several. */
bool served_is_ready(const ServedModel *model, bool whole, Fault *fault);

/* "ready", "unavailable", "unloaded" or "loading". */
const char *served_state(const ServedModel *model);

bool served_are_idle(const ServedModels *models);

/* Letter case is ignored, and a model that was given a name also answers to its source. NULL if
 * there is none. */
ServedModel *served_find(const ServedModels *models, Span name);
