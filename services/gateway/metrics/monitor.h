/* What /health, /metrics and /status report: the stats of requests, the processes, the power meter,
 * and a sample of them for each of the last seconds. */
#pragma once

#include <time.h>

#include "../sched/served.h"
#include "power/meter.h"

enum { SAMPLE_MS = 1000, KEPT_SAMPLES = 301, RECENT_SAMPLES = 60 };

/* Sums since the start, and levels, at one moment. */
typedef struct {
    double at; /* by clock_ms() */
    double prompt_tokens, cached_tokens, output_tokens;
    double first_tokens, first_token_seconds;
    double rounds, round_tokens, decode_seconds;
    Energy energy;
    PoolUse pages; /* all 0 with no cache */
} Sample;

/* Between two samples. Each is NaN where nothing that it measures has happened. */
typedef struct {
    double output_tokens_per_s; /* of all requests, over the whole time */
    double decode_tokens_per_s; /* of one request, while it decodes */
    double ttft_ms, cache_share, tokens_per_round, watts, tokens_per_joule;
} Figures;

/* A service, or the gateway itself. */
typedef struct {
    uint64_t peer;
    int index; /* the lowest that was free in its role when it joined */
    Hello hello;
    const char *state, *refusal;
    double joined_at;

    /* Over the last few seconds: in cores, and as a share of the time. NaN at first. */
    double cpu_load, busy_share;
    double marked_at, marked_cpu_seconds, marked_busy_seconds;
} Process;

/* Of one model. */
typedef struct {
    const ServedModel *served;
    Meter *meter; /* the server's */

    Process processes[1 + MAX_MEMBERS]; /* by role, then index; the first is the gateway */
    int process_count;

    Sample first, samples[KEPT_SAMPLES];
    uint64_t sampled; /* so far; the next goes to samples[sampled % KEPT_SAMPLES] */
} ModelMonitor;

typedef struct {
    time_t started;
    Meter *meter;
    double faults[FAULT_KIND_COUNT]; /* that clients were sent; many come before a model is known */
    int count;
    ModelMonitor models[];
} Monitor;

/* The models must last while it is used. */
Monitor *monitor_new(const Options *options, const ServedModels *models);
void monitor_free(Monitor *monitor);

/* Call it every SAMPLE_MS. */
void monitor_tick(Monitor *monitor);

/* Brings the processes up to date, and gives the present sample. */
Sample monitor_look(ModelMonitor *monitor);

/* The sample of that many ticks before the latest, or else the oldest that is kept. */
const Sample *monitor_past(const ModelMonitor *monitor, int ticks);

/* Degraded: some models are whole, and the others have failed rather than yet to start. */
typedef enum { HEALTH_OK, HEALTH_DEGRADED, HEALTH_UNAVAILABLE } Health;

enum { WHOLE_SERVER = -1 }; /* in place of a model's index */

/* The fault is that of the first model which is not whole. */
Health monitor_health(const Monitor *monitor, int model, bool names_models, Fault *fault);

Figures figures_between(const Sample *before, const Sample *after);

/* How many of that role can take work, and how many should. */
int monitor_ready(const ModelMonitor *monitor, Role role);
int monitor_wanted(const ModelMonitor *monitor, Role role);

/* NULL while no cache has reported. */
const CacheVitals *monitor_cache(const ModelMonitor *monitor);

/* The bodies of the monitor's routes. docs/reference/metrics.md describes them, and outside scripts
 * rely on every name. */

/* metrics.c: Prometheus's text format. */
void monitor_write_metrics(Monitor *monitor, Buffer *out);

/* JSON. The first needs no key, and its status is that of `model`. The second is of one model, with
 * a summary of all. */
Health monitor_write_health(Monitor *monitor, int model, bool names_models, Buffer *out);
void monitor_write_status(Monitor *all, int index, Buffer *out);
