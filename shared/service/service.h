/* What every service does: read the options, hold a lock in the run folder, report to the gateway,
 * and run an event loop. SIGINT stops it at once, and SIGTERM once no request needs it. A crash or
 * a hang ends it with a report. */
#pragma once

#include "service/bus.h"
#include "service/death.h"
#include "service/models.h"

/* The exit status of a service that did nothing wrong, but must start again: EX_TEMPFAIL. */
enum { STATUS_START_AGAIN = 75 };

typedef void ServiceHook(void *context);

typedef struct {
    Role role;
    Options options; /* its model's, as in models.h; the gateway has the server's */
    ModelTask task;
    uint64_t boot_id;
    struct event_base *events;
    Bus *gateway; /* after service_join() */
    Hello hello;  /* a service adds its own fields before it joins; `leaving` follows SIGTERM */
    bool is_stopped;
    Lock lock;
    ServiceHook *before_hello; /* may be NULL; gets the context of service_join() */

    /* Private. */
    BusHandler *handler;
    void *context;
    struct event *tick, *next_hello, *stop_signals[2];
    int status;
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

/* The services of one run folder are of one build, and serve one model. Each puts its Identity in
 * its lock's record before it looks at the others', so of two that differ at least one sees it. */

/* It reads a little of the model's files, where it finds them. */
Identity identity_take(Role role, const Options *options);

/* Fails, naming the other, if a service that is there already differs. One that is still starting
 * and is neither the gateway nor the cache does not count: it looks again before it serves. */
bool identity_check(const Identity *identity, const char *run_dir, Error *error);
