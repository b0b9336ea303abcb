/* One model as the gateway serves it. Models share no service, queue or socket, so the failure of
 * one leaves the others alone. */
#pragma once

#include "scheduler.h"
#include "service/service.h"
#include "stats.h"

/* Times are by clock_ms(). */
typedef struct {
    int loads;
    Error failure;        /* of the last load, or empty */
    double wanted_since;  /* while it waits for memory; else 0 */
    double patience_from; /* in that wait */
    double retry_at;
    uint32_t displaced; /* a bit for each model that was unloaded when this load found no room */
} Loading;

typedef struct {
    ModelSetup setup;
    const char *name;
    Peers peers;
    Scheduler *scheduler;
    RequestStats stats;
    int requests;   /* unanswered, and in need of its workers */
    double used_at; /* when the last of those ended */
    Loading loading;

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

/* "ready" or "unavailable", or by --idle-unload "unloading", "unloaded" or "loading". */
const char *served_state(const ServedModel *model);

const char *served_task(const ServedModel *model); /* "generate", "embed" or "rerank" */

bool served_are_idle(const ServedModels *models);

/* Around a request that needs the model's workers. */
void served_hold(ServedModels *models, ServedModel *model);
void served_release(ServedModel *model);

/* Letter case is ignored, and a model that was given a name also answers to its source. NULL if
 * there is none. */
ServedModel *served_find(const ServedModels *models, Span name);

/* loading.c, for the functions above. */

void loading_begin(ServedModel *model);
void loading_check(ServedModels *models);
