/* Takes each request through the services:
 *
 *   Encode -> Acquire -> PrefillJob -> Publish -> DecodeJob -> Publish, with release
 *
 * Each choice of a request is a ChoiceJob of its own from Acquire on. Prefill's progress is
 * published too, for requests that wait to share a prefix.
 *
 * A lease is extended as its reply grows. A reply that finds no room for that, makes way for
 * another request, or loses a service goes round again from Acquire, with the prompt and
 * the reply so far as its ids. */
#pragma once

#include "job.h"
#include "service/bus.h"

/* Running and waiting together; each choice counts as one. The places past MAX_REQUESTS are for
 * requests that are more urgent than those which fill it. */
enum { MAX_REQUESTS = 256, MAX_ADMITTED = MAX_REQUESTS + 64 };

/* Nothing starves. Whenever requests have waited for more urgent ones for AGEING_MS, the oldest of
 * them has a turn at the most urgent one's priority, until it has decoded for TURN_MS. */
enum { AGEING_MS = 30000, TURN_MS = 5000 };

typedef struct Scheduler Scheduler;

/* The peers must outlive it. */
Scheduler *scheduler_new(Peers *peers);
void scheduler_free(Scheduler *scheduler);

/* Takes over what `request` holds. Events may arrive before this returns. */
void scheduler_submit(Scheduler *scheduler, Request *request, EventHandler *handler,
                      void *listener);

/* The listener has gone, and gets no more events. */
void scheduler_cancel(Scheduler *scheduler, const void *listener);

/* Any message from another service. */
void scheduler_receive(Scheduler *scheduler, const Message *message);

/* Looks for services that are dead or silent, and moves their requests. Call it every CHECK_MS. */
void scheduler_check(Scheduler *scheduler);

bool scheduler_is_idle(const Scheduler *scheduler);

void scheduler_fail_all(Scheduler *scheduler, Fault fault);
