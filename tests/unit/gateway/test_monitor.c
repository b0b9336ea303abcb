#include <math.h>

#include "base/json.h"
#include "services/gateway/metrics/monitor.h"
#include "tests/unit/unit.h"

static Options options = {.power_sensors = "off"};
static ServedModel model = {.name = "model\xff"};
static ServedModels models = {&model, 1};

/* It takes 10, 20, 70 and 400 ms in its phases, and has a first token and two rounds. */
static void serve(RequestStats *stats, uint64_t id) {
    RequestTrace *trace = trace_begin(stats, "/route", id, 1000);
    Usage usage = {.prompt_tokens = 100};
    trace_note_prompt(trace, &usage, 1, 1010);
    usage.cached_tokens = 75;
    trace_note_lease(trace, &usage, 1015);
    ck_assert_int_eq(stats_awaiting_batch(stats), 0);
    trace_note_prefill(trace, &usage, 1085);
    ck_assert_int_eq(stats_awaiting_batch(stats), 1);
    static const int tokens[] = {1, 3, 5};
    for (int round = 0; round < 3; round++) {
        usage.reply_tokens += tokens[round];
        usage.rounds = round;
        usage.reply_ms = 200 * round;
        trace_note_tokens(trace, &usage, 1100 + usage.reply_ms);
    }
    trace_end(trace, OUTCOME_STOP, 1500);
}

static json_object *status_of(Monitor *monitor) {
    Buffer text = {0};
    monitor_write_status(monitor, 0, &text);
    json_object *status;
    Error error;
    ck_assert(json_parse(text.data, text.length, &status, &error));
    buffer_free(&text);
    return status;
}

TEST(a_bucket_holds_what_is_at_its_bound) {
    Monitor *monitor = monitor_new(&options, &models);
    serve(&model.stats, 1);
    Buffer text = {0};
    monitor_write_metrics(monitor, &text);
    assert_contains(text.data, "first_token_seconds_bucket{le=\"0.05\"} 0\n"
                               "coppice_time_to_first_token_seconds_bucket{le=\"0.1\"} 1\n");
    assert_contains(text.data, "coppice_time_per_output_token_seconds_sum 0.05\n");
    assert_contains(text.data, "duration_seconds_bucket{phase=\"decode\",le=\"+Inf\"} 1\n"
                               "coppice_phase_duration_seconds_sum{phase=\"decode\"} 0.4\n");
    assert_contains(text.data, "duration_seconds_sum{phase=\"waiting\"} 0.02\n"
                               "coppice_phase_duration_seconds_count{phase=\"waiting\"} 1\n");
    assert_contains(text.data, "coppice_cache_share_ratio 0.75\n");
    assert_contains(text.data, "coppice_tokens_per_round 4\n");
    assert_contains(text.data, "model=\"model\xef\xbf\xbd\"");
    buffer_free(&text);
    monitor_free(monitor);
}

TEST(old_requests_and_seconds_make_way) {
    Monitor *monitor = monitor_new(&options, &models);
    RequestTrace *running = trace_begin(&model.stats, "/route", 0xABC, 0);
    for (uint64_t id = 1; id <= 0x200; id++) {
        serve(&model.stats, id);
        monitor_tick(monitor);
    }
    for (int i = 0; i <= RECENT_SAMPLES; i++)
        monitor_tick(monitor);

    json_object *status = status_of(monitor), *requests = json_member(status, "requests");
    ck_assert_uint_eq(json_count(requests), RECENT_TRACES);
    ck_assert_str_eq(json_text(json_object_array_get_idx(requests, 0), "id", ""),
                     "0000000000000abc");
    json_object *latest = json_object_array_get_idx(requests, 1);
    ck_assert_str_eq(json_text(latest, "id", ""), "0000000000000200");
    ck_assert_str_eq(compact_json(json_member(latest, "phase_ms")).data,
                     "{\"tokenizing\":10,\"waiting\":20,\"prefill\":70,\"decode\":400}");

    json_object *output = json_member(json_member(status, "history"), "output_tokens");
    ck_assert_uint_eq(json_count(output), 300);
    for (size_t i = 0; i < 300; i++)
        ck_assert_int_eq(json_object_get_int(json_object_array_get_idx(output, i)),
                         i < 300 - RECENT_SAMPLES - 1 ? 9 : 0);
    ck_assert(fabs(json_number(json_member(status, "overall"), "decode_tokens_per_s", 0) - 20) <
              1e-6);
    ck_assert_ptr_null(json_member(json_member(status, "last_minute"), "decode_tokens_per_s"));
    json_object_put(status);
    trace_end(running, OUTCOME_CANCELLED, 1);
    monitor_free(monitor);
}

TEST(a_gap_in_the_readings_does_not_raise_tokens_per_joule) {
    Sample before = {.at = 1000, .output_tokens = 50, .energy = {.joules = 100, .seconds = 1}};
    Sample after = {.at = 11000, .output_tokens = 80, .energy = {.joules = 400, .seconds = 6}};
    Figures figures = figures_between(&before, &after);
    ck_assert(figures.watts == 60 && figures.tokens_per_joule == 0.05);
    after.energy = before.energy;
    ck_assert(isnan(figures_between(&before, &after).tokens_per_joule));
}
