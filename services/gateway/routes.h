/* The routes: each HTTP exchange goes through its dialect to the scheduler, and back. */
#pragma once

#include <time.h>

#include "http.h"
#include "scheduler.h"

typedef struct {
    const Options *options;
    Roster *roster;
    Scheduler *scheduler;
    time_t started;
} Api;

/* An HttpHandler, whose context is an Api. */
void routes_handle(void *context, Exchange *exchange);
