/* What every service does: read the options, hold a lock in the run folder, report to the gateway,
 * and run an event loop. SIGINT stops it at once, and SIGTERM once no request needs it. A crash or
 * a hang ends it with a report. */
#pragma once

#include <signal.h>

#include "service/bus.h"
#include "service/death.h"
#include "service/models.h"
#include "service/residency.h"

/* The exit status of a service that did nothing wrong, but must start again: EX_TEMPFAIL. */
enum { STATUS_START_AGAIN = 75 };

typedef void ServiceHook(void *context);

typedef struct {
    Role role;
    Options options; /* its model's, as in models.h; the gateway has the server's */
    Options server;  /* as they were given, for every model */
    ModelTask task;
    uint64_t boot_id;
    struct event_base *events;
    Bus *gateway; /* after service_join() */
    Hello hello;  /* a service adds its own fields before it joins; `leaving` follows SIGTERM */
    bool is_stopped;
    bool lacks_memory; /* a cache sets it, if that is why it fails */
    Lock lock;
    ServiceHook *before_hello; /* may be NULL; gets the context of service_join() */

    /* Private. */
    BusHandler *handler;
    void *context;
    struct event *tick, *next_hello, *stop_signals[2];
    int status;
    bool is_unloaded, is_interrupted;
} Service;

/* Sets the service up and calls service_run(); cleans up when that returns. */
typedef bool ServiceBody(Service *service, Error *error);

/* With this and a model's path, the tokenizer only checks that it can read the vocabulary. If not,
 * it prints why, and its status is 1. */
#define CHECK_ARGUMENT "--check-vocabulary"

/* The whole of a service's main(). Returns its exit status. */
int service_main(Role role, int argc, char **argv, ServiceBody *body);

/* Tells the gateway that the service can take work; its messages then go to `handler`. */
bool service_join(Service *service, BusHandler *handler, void *context, Error *error);

/* Fails if a service of another build or model is there. That is checked at the start; a service
 * that then waits for others checks again before it serves. */
bool service_check_peers(const Service *service, Error *error);

/* Sets this process's memory and CPU time. */
void service_measure_self(Hello *hello);

/* Runs the loop until the service is stopped. The gateway must call service_stop() itself, when it
 * is `leaving` and idle; at --drain-timeout that is done for it. */
void service_run(Service *service);

/* Each of these leaves the loop, for an exit status of 0, 1 and STATUS_START_AGAIN. A failure is
 * held against the requests of death_set_requests(). */
void service_stop(Service *service);
void service_fail(Service *service, const Error *error);
void service_start_again(Service *service, const char *reason);

/* Restarting services: each_model.c */

enum { STABLE_MS = 10000 }; /* a service that lasted so long has its failures forgotten */

/* After so many failures in a row. */
int restart_delay_ms(int failures);

/* Of a status from waitpid(): whether the service brought its end on itself, and how it ended. */
bool status_is_fault(int status);
void status_describe(Role role, int status, Error *how);

/* For service_main(). The copies start with the stop signals blocked, so that none is missed. */
int service_run_each_model(Role role, const Options *options);
sigset_t service_stop_signals(void);

/* The services of one run folder are of one build, and serve one model. Each puts its Identity in
 * its lock's record before it looks at the others', so of two that differ at least one sees it. */

/* It reads a little of the model's files, where it finds them. */
Identity identity_take(Role role, const Options *options);

/* Fails, naming the other, if a service that is there already differs. One that is still starting
 * and is neither the gateway nor the cache does not count: it looks again before it serves. */
bool identity_check(const Identity *identity, const char *run_dir, Error *error);
