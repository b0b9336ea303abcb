/* The API: which requests get in, and who answers each. */
#pragma once

#include <stdatomic.h>

#include "../api/response.h"
#include "../metrics/monitor.h"
#include "../sched/served.h"
#include "access.h"
#include "http.h"
#include "offload.h"

typedef struct {
    const Options *options;
    Access access;
    ServedModels models;
    Monitor *monitor;
    ResponseStore *responses;

    /* The relay's, which outlives the schedulers. */
    Offload *offload;
    int unanswered;
    atomic_size_t large_bytes;
    atomic_bool is_stopping;
    bool is_trimming;
} Api;

/* A bit for each ModelTask. */
enum { GENERATORS = 1 << TASK_GENERATE, EMBEDDERS = 1 << TASK_EMBED, RERANKERS = 1 << TASK_RERANK };
enum { ALL_MODELS = GENERATORS | EMBEDDERS | RERANKERS };

typedef struct {
    const char *method, *path; /* a last * stands for an id, and ** for one with slashes */
    const Dialect *dialect;
    RequestReader *read; /* this or `serve` */
    unsigned models;     /* that can answer it, with `read` */
    void (*serve)(const Api *api, Exchange *exchange);
    bool needs_no_key;
} Route;

/* For HttpConfig, whose context is an Api. */
void routes_screen(void *context, Exchange *exchange);
void routes_handle(void *context, Exchange *exchange);

/* In which a refusal is written, and a list of models. */
const Dialect *routes_dialect(const Exchange *exchange);
void routes_refuse(const Api *api, Exchange *exchange, const Fault *fault);

StoreView routes_store(const Api *api, const Exchange *exchange);

/* resources.c */

void serve_models(const Api *api, Exchange *exchange);
void serve_model(const Api *api, Exchange *exchange);
void serve_response(const Api *api, Exchange *exchange);
void delete_response(const Api *api, Exchange *exchange);

/* relay.c */

void relay_open(Api *api, struct event_base *events);

/* Takes the exchange's body, gives it to the model that it names, and responds. */
void relay_submit(Api *api, Exchange *exchange, const Route *route);

void relay_send_fault(Exchange *exchange, const Dialect *dialect, const Fault *fault);

/* Gives free memory back to the system. Call it every second. */
void relay_trim(Api *api);

/* For when the gateway stops: refuses the requests that have yet to reach the scheduler. */
void relay_stop(Api *api);
