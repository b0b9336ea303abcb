/* The routes: each HTTP exchange goes through its dialect to the scheduler, and back. */
#pragma once

#include "http.h"
#include "monitor/monitor.h"
#include "scheduler.h"

typedef struct {
    const Options *options;
    Roster *roster;
    Scheduler *scheduler;
    const json_object *presets; /* --request-defaults, or NULL */

    /* Private. */
    Monitor *monitor;
    struct event *sampling;
} Api;

/* Once the public fields are set, and before any request. */
void routes_open(Api *api, struct event_base *events);
void routes_close(Api *api); /* after scheduler_free(), as requests are counted until then */

/* Once the vocabulary is known. */
Capabilities routes_capabilities(const Api *api);

/* For HttpConfig. */
void routes_write_too_large(const char *path, Buffer *json);

/* An HttpHandler, whose context is an Api. */
void routes_handle(void *context, Exchange *exchange);
