#include "stats.h"

#include <math.h>

const char *const phase_names[] = {"tokenizing", "waiting", "prefill", "decode"};
const char *const outcome_names[] = {"stop", "tool_calls", "length", "cancelled", "error"};

const double request_bounds[] = {0.005, 0.025, 0.05, 0.1, 0.15, 0.25, 0.4, 0.6, 1,
                                 1.5,   2.5,   5,    10,  30,   100,  300, 0};
const double token_bounds[] = {0.001, 0.0025, 0.005, 0.0075, 0.01, 0.0125, 0.015, 0.02, 0.03,
                               0.05,  0.075,  0.1,   0.15,   0.25, 0.5,    1,     0};
const double round_bounds[MAX_BUCKETS + 1] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32};

static void observe(Histogram *histogram, const double *bounds, double value) {
    int bucket = 0;
    while (bounds[bucket] && value > bounds[bucket])
        bucket++;
    if (bounds[bucket])
        histogram->counts[bucket]++;
    histogram->count++;
    histogram->sum += value;
}

RequestTrace *trace_begin(RequestStats *stats, const char *route, uint64_t id, double arrived_at) {
    RequestTrace *trace = xmalloc(sizeof *trace);
    *trace = (RequestTrace){stats->running,
                            stats,
                            route,
                            id,
                            .arrived_at = arrived_at,
                            .phase_began_at = arrived_at,
                            .phase_ms = {0, NAN, NAN, NAN}};
    return stats->running = trace;
}

double trace_phase_ms(const RequestTrace *trace, RequestPhase phase, double now) {
    double end = trace->ended_at ? trace->ended_at : now;
    return trace->phase_ms[phase] + (phase == trace->phase ? end - trace->phase_began_at : 0);
}

static void complete_phase(RequestTrace *trace, RequestPhase phase, double now) {
    observe(&trace->stats->phases[phase], request_bounds, trace_phase_ms(trace, phase, now) / 1e3);
}

static void enter_phase(RequestTrace *trace, RequestPhase phase, double now) {
    trace->phase_ms[trace->phase] = trace_phase_ms(trace, trace->phase, now);
    trace->phase_ms[phase] = fmax(trace->phase_ms[phase], 0);
    trace->phase = phase;
    trace->phase_began_at = now;
}

void trace_note_prompt(RequestTrace *trace, const Usage *usage, int choices, double now) {
    if (!trace)
        return;
    complete_phase(trace, REQUEST_TOKENIZING, now);
    enter_phase(trace, REQUEST_WAITING, now);
    trace->usage = *usage;
    trace->choices = choices;
}

void trace_note_lease(RequestTrace *trace, const Usage *usage, double now) {
    if (!trace)
        return;
    enter_phase(trace, REQUEST_PREFILL, now);
    trace->usage = *usage;
    trace->stats->prompt_tokens += usage->prompt_tokens;
    trace->stats->cached_tokens += usage->cached_tokens;
    trace->stats->image_tokens += usage->image_tokens;
}

void trace_note_prefill(RequestTrace *trace, const Usage *usage, double now) {
    if (!trace)
        return;
    trace->stats->images_encoded += usage->images_encoded;
    trace->stats->image_seconds += usage->image_ms / 1000;
    complete_phase(trace, REQUEST_PREFILL, now);
    enter_phase(trace, REQUEST_WAITING, now);
    trace->usage = *usage;
}

void trace_note_tokens(RequestTrace *trace, const Usage *usage, double now) {
    if (!trace)
        return;
    RequestStats *stats = trace->stats;
    const Usage *before = &trace->usage;
    if (trace->phase != REQUEST_DECODE) {
        observe(&stats->first_token, request_bounds, (now - trace->arrived_at) / 1e3);
        complete_phase(trace, trace->phase, now);
        enter_phase(trace, REQUEST_DECODE, now);
    }
    int tokens = usage->reply_tokens - before->reply_tokens;
    if (usage->rounds > before->rounds)
        observe(&stats->round_tokens, round_bounds, tokens);
    stats->output_tokens += tokens;
    stats->drafted += usage->drafted - before->drafted;
    stats->accepted += usage->accepted - before->accepted;
    stats->decode_seconds += (usage->reply_ms - before->reply_ms) / 1e3;
    trace->usage = *usage;
}

void trace_end(RequestTrace *trace, Outcome outcome, double now) {
    if (!trace)
        return;
    RequestStats *stats = trace->stats;
    stats->outcomes[outcome]++;
    if (outcome < OUTCOME_CANCELLED) {
        complete_phase(trace, trace->phase, now);
        observe(&stats->duration, request_bounds, (now - trace->arrived_at) / 1e3);
    }
    /* Choices run side by side. */
    double later_tokens = (double)trace->usage.reply_tokens / MAX(trace->choices, 1) - 1;
    if (later_tokens > 0)
        observe(&stats->per_token, token_bounds, trace->usage.reply_ms / 1e3 / later_tokens);

    RequestTrace **link = &stats->running;
    while (*link != trace)
        link = &(*link)->next;
    *link = trace->next;
    trace->next = NULL;
    trace->outcome = outcome;
    trace->ended_at = now;
    stats->recent[stats->ended++ % RECENT_TRACES] = *trace;
    free(trace);
}

int stats_running(const RequestStats *stats, RequestPhase phase) {
    int count = 0;
    for (const RequestTrace *trace = stats->running; trace; trace = trace->next)
        count += trace->phase == phase;
    return count;
}

int stats_awaiting_batch(const RequestStats *stats) {
    int count = 0;
    for (const RequestTrace *trace = stats->running; trace; trace = trace->next)
        count += trace->phase == REQUEST_WAITING && !isnan(trace->phase_ms[REQUEST_PREFILL]);
    return count;
}
