/* Counts of the requests for a reply, and the times of the latest. It holds none of their text, and
 * does no I/O. Times are by clock_ms(). */
#pragma once

#include "../api/request.h"

enum { RECENT_TRACES = 40, MAX_BUCKETS = 16 };

/* A request waits twice: for a lease before prefill, and for a place in a batch after it. */
typedef enum {
    REQUEST_TOKENIZING,
    REQUEST_WAITING,
    REQUEST_PREFILL,
    REQUEST_DECODE,
    REQUEST_PHASES
} RequestPhase;

typedef enum {
    OUTCOME_STOP = FINISH_STOP,
    OUTCOME_CALLS = FINISH_CALLS,
    OUTCOME_LENGTH = FINISH_LENGTH,
    OUTCOME_CANCELLED,
    OUTCOME_ERROR,
    OUTCOME_COUNT
} Outcome;

extern const char *const phase_names[REQUEST_PHASES], *const outcome_names[OUTCOME_COUNT];

/* One request. */
struct RequestTrace {
    RequestTrace *next;
    struct RequestStats *stats;
    const char *route;
    uint64_t id; /* of its response */
    RequestPhase phase;
    double arrived_at, phase_began_at;
    double phase_ms[REQUEST_PHASES]; /* until `phase_began_at`; NaN for those still to come */
    double ended_at;                 /* 0 while it runs */
    Outcome outcome;
    Usage usage;
    int choices;
};

typedef struct {
    uint64_t counts[MAX_BUCKETS]; /* of values above the bound before, up to this one */
    double count, sum;
} Histogram;

/* Ascending, and ended by a zero. */
extern const double request_bounds[MAX_BUCKETS + 1], token_bounds[MAX_BUCKETS + 1],
    round_bounds[MAX_BUCKETS + 1];

/* Since the start. Histograms of time are in seconds. */
typedef struct RequestStats {
    double outcomes[OUTCOME_COUNT];
    double prompt_tokens, cached_tokens, output_tokens, drafted, accepted;
    double image_tokens, images_encoded, image_seconds;
    double decode_seconds;            /* from first tokens on, summed over requests */
    Histogram first_token, duration;  /* by request_bounds */
    Histogram phases[REQUEST_PHASES]; /* likewise */
    Histogram per_token;              /* by token_bounds; a value for each request */
    Histogram round_tokens;           /* by round_bounds */

    RequestTrace *running; /* newest first */
    RequestTrace recent[RECENT_TRACES];
    uint64_t ended; /* so far; the next goes to recent[ended % RECENT_TRACES] */
} RequestStats;

/* `route` must outlive the stats. */
RequestTrace *trace_begin(RequestStats *stats, const char *route, uint64_t id, double arrived_at);

/* These take NULL too, and do nothing then. Tokens come a round at a time, after the first. */
void trace_note_prompt(RequestTrace *trace, const Usage *usage, int choices, double now);
void trace_note_lease(RequestTrace *trace, const Usage *usage, double now);
void trace_note_prefill(RequestTrace *trace, const Usage *usage, double now);
void trace_note_tokens(RequestTrace *trace, const Usage *usage, double now);
void trace_end(RequestTrace *trace, Outcome outcome, double now); /* frees it */

/* So far, or NaN if it hasn't come to that phase. */
double trace_phase_ms(const RequestTrace *trace, RequestPhase phase, double now);

int stats_running(const RequestStats *stats, RequestPhase phase);

/* Those of the waiting that have been prefilled. */
int stats_awaiting_batch(const RequestStats *stats);
