/* `coppice status`: what the status page shows, for a terminal. */
#include <string.h>
#include <unistd.h>

#include "../cli/command.h"
#include "../cli/results.h"
#include "../cli/terminal.h"
#include "base/memory.h"
#include "client.h"

enum { PLOT_WIDTH = 60, BAR_WIDTH = 20, SHOWN_REQUESTS = 8 };

/* Each serves for a table's heading and for its rows. */
#define SERVICE_ROW "%-10s %-8s %8s %8s %9s %12s %7s %8s"
#define MODEL_ROW "%-8s %-11s %7s %6s %12s %10s %10s  %s"
#define FIGURE_ROW "%-16s %12s %12s\n"
#define REQUEST_ROW "%7s %-10s %6s %6s %6s %9s %9s"

static const char *const phases[] = {"tokenizing", "waiting", "prefill", "decode"};

static Cell duration_of(double seconds) {
    static const struct {
        int seconds;
        const char *name;
    } units[] = {{86400, "d"}, {3600, "h"}, {60, "min"}, {1, "s"}};
    size_t unit = 0;
    while (unit + 1 < COUNT_OF(units) && seconds < 2 * units[unit].seconds)
        unit++;
    Cell cell = {"-"};
    if (seconds >= 0)
        snprintf(cell.text, sizeof cell.text, "%.0f %s", floor(seconds / units[unit].seconds),
                 units[unit].name);
    return cell;
}

static void add_models(Buffer *out, const json_object *models) {
    static const char *const pools[] = {"weights", "pages", "slots"};
    if (json_count(models))
        buffer_printf(out, "\n" MODEL_ROW "\n", "task", "state", "context", "active",
                      "weights, MiB", "pages, MiB", "slots, MiB", "model");
    for (size_t i = 0; i < json_count(models); i++) {
        const json_object *model = json_object_array_get_idx(models, i);
        Cell mib[COUNT_OF(pools)];
        for (size_t pool = 0; pool < COUNT_OF(pools); pool++)
            mib[pool] = cell_of(figure(json_member(model, "bytes"), pools[pool]) / (1 << 20), 0);
        buffer_printf(out, MODEL_ROW "\n", json_text(model, "task", "-"),
                      json_text(model, "state", "-"), cell_of(figure(model, "context"), 0).text,
                      cell_of(figure(model, "active"), 0).text, mib[0].text, mib[1].text,
                      mib[2].text, json_text(model, "name", "-"));
        if (json_text(model, "failure", NULL))
            buffer_printf(out, "  it could not be loaded: %s\n", json_text(model, "failure", ""));
    }
    if (json_count(models) > 1)
        buffer_add_text(out,
                        "(The rest is of the model in the first line; --model picks another.)\n");
}

static void add_service(Buffer *out, const char *role, const json_object *service,
                        double restarts) {
    const char *refusal = json_text(service, "refused", NULL);
    buffer_printf(
        out, SERVICE_ROW "%s%s\n", role, json_text(service, "state", "missing"),
        cell_of(figure(service, "pid"), 0).text, duration_of(figure(service, "uptime_s")).text,
        cell_of(restarts, 0).text, cell_of(figure(service, "resident_bytes") / (1 << 20), 0).text,
        cell_of(100 * figure(service, "cpu_load"), 0).text,
        cell_of(100 * figure(service, "busy_share"), 0).text, refusal ? "  " : "", refusal ?: "");
}

/* A role's restarts stand on its first line. */
static void add_services(Buffer *out, const json_object *status) {
    buffer_printf(out, "\n" SERVICE_ROW "\n", "service", "state", "pid", "up", "restarts",
                  "memory, MiB", "CPU, %", "busy, %");
    const json_object *services = json_member(status, "services");
    json_object_object_foreach(json_member(status, "roles"), role, counts) {
        double restarts = strcmp(role, "gateway") ? figure(counts, "restarts") : NAN;
        int lines = 0;
        for (size_t i = 0; i < json_count(services); i++) {
            const json_object *service = json_object_array_get_idx(services, i);
            if (strcmp(json_text(service, "role", ""), role) == 0)
                add_service(out, role, service, lines++ ? NAN : restarts);
        }
        while (lines < fmin(json_number(counts, "wanted", 0), MAX_WORKERS))
            add_service(out, role, NULL, lines++ ? NAN : restarts);
    }
}

static void add_figures(Buffer *out, const json_object *status) {
    static const struct {
        const char *key, *label;
        int decimals;
        double scale;
        bool needs_sensor;
    } rows[] = {
        {"output_tokens_per_s", "output, tok/s", 1, 1, false},
        {"decode_tokens_per_s", "decode, tok/s", 1, 1, false},
        {"ttft_ms", "first token, ms", 0, 1, false},
        {"cache_share", "cache share, %", 1, 100, false},
        {"tokens_per_round", "tokens per round", 2, 1, false},
        {"watts", "power, W", 1, 1, true},
        {"tokens_per_joule", "tokens per joule", 3, 1, true},
    };
    buffer_printf(out, "\n" FIGURE_ROW, "", "last minute", "overall");
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        double recent = figure(json_member(status, "last_minute"), rows[i].key);
        double overall = figure(json_member(status, "overall"), rows[i].key);
        if (!rows[i].needs_sensor || json_member(status, "energy"))
            buffer_printf(out, FIGURE_ROW, rows[i].label,
                          cell_of(rows[i].scale * recent, rows[i].decimals).text,
                          cell_of(rows[i].scale * overall, rows[i].decimals).text);
    }
}

/* A character for each second of the last minute. */
static void add_plot(Buffer *out, const json_object *tokens) {
    static const char *const levels[] = {"_", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    double values[PLOT_WIDTH], most = 0;
    size_t count = MIN(json_count(tokens), PLOT_WIDTH), first = json_count(tokens) - count;
    for (size_t i = 0; i < count; i++) {
        values[i] = fmax(json_object_get_int(json_object_array_get_idx(tokens, first + i)), 0);
        most = fmax(most, values[i]);
    }
    if (most == 0)
        return;
    buffer_printf(out, "%-9s", "output");
    for (size_t i = 0; i < count; i++)
        buffer_add_text(out, levels[(int)ceil(values[i] / most * 8)]);
    buffer_printf(out, " to %.0f/s\n", most);
}

/* As in "pages    2 leased, 5 cached". */
static void add_counts(Buffer *out, const char *label, json_object *counts) {
    if (!json_object_is_type(counts, json_type_object))
        return;
    buffer_printf(out, "%-9s", label);
    const char *separator = "";
    json_object_object_foreach(counts, name, value) {
        buffer_printf(out, "%s%.0f ", separator, json_object_get_double(value));
        for (const char *letter = name; *letter; letter++)
            buffer_add_byte(out, *letter == '_' ? ' ' : *letter);
        separator = ", ";
    }
    buffer_add_byte(out, '\n');
}

static double phase_ms(const json_object *request, size_t phase) {
    return figure(json_member(request, "phase_ms"), phases[phase]);
}

/* Up to the end of the first `count` phases. */
static double elapsed_ms(const json_object *request, size_t count) {
    double ms = 0;
    for (size_t phase = 0; phase < count; phase++)
        ms += fmax(phase_ms(request, phase), 0);
    return ms;
}

static void add_request(Buffer *out, const json_object *request, double longest_ms) {
    size_t reached = 1;
    while (reached < COUNT_OF(phases) && !isnan(phase_ms(request, reached)))
        reached++;
    double first_ms = reached == COUNT_OF(phases) ? elapsed_ms(request, reached - 1) : NAN;
    buffer_printf(out, REQUEST_ROW " ", duration_of(figure(request, "age_ms") / 1e3).text,
                  json_text(request, "outcome", phases[reached - 1]),
                  cell_of(figure(request, "prompt_tokens"), 0).text,
                  cell_of(figure(request, "cached_tokens"), 0).text,
                  cell_of(figure(request, "output_tokens"), 0).text, cell_of(first_ms, 0).text,
                  cell_of(elapsed_ms(request, reached), 0).text);
    for (size_t phase = 0, drawn = 0; phase < reached; phase++)
        for (; (double)drawn + 0.5 < BAR_WIDTH * elapsed_ms(request, phase + 1) / longest_ms;
             drawn++)
            buffer_add_byte(out, ".-=#"[phase]);
    buffer_add_byte(out, '\n');
}

static void add_requests(Buffer *out, const json_object *requests) {
    size_t count = MIN(json_count(requests), SHOWN_REQUESTS);
    if (!count)
        return;
    double longest_ms = 0;
    for (size_t i = 0; i < count; i++)
        longest_ms =
            fmax(longest_ms, elapsed_ms(json_object_array_get_idx(requests, i), COUNT_OF(phases)));
    buffer_printf(out, "\n" REQUEST_ROW "\n", "age", "outcome", "prompt", "cached", "output",
                  "first, ms", "total, ms");
    for (size_t i = 0; i < count; i++)
        add_request(out, json_object_array_get_idx(requests, i), longest_ms);
    buffer_add_text(out, "(. tokenizing, - waiting, = prefill, # decode)\n");
}

static void print_status(const json_object *status) {
    AUTO(buffer_free) Buffer out = {0};
    buffer_printf(&out, "%s on %s, version %s, up %s\n%s\n", json_text(status, "model", "-"),
                  json_text(status, "backend", "no backend yet"), json_text(status, "version", "-"),
                  duration_of(figure(status, "uptime_s")).text,
                  json_text(status, "detail", "The server is ready."));
    add_models(&out, json_member(status, "models"));
    add_services(&out, status);
    add_figures(&out, status);
    buffer_add_byte(&out, '\n');
    add_plot(&out, json_member(json_member(status, "history"), "output_tokens"));
    add_counts(&out, "active", json_member(status, "active"));
    add_counts(&out, "ended", json_member(status, "ended"));
    static const char *const stores[] = {"pages", "slots", "disk"};
    for (size_t i = 0; i < COUNT_OF(stores); i++)
        add_counts(&out, stores[i], json_member(json_member(status, "cache"), stores[i]));
    add_requests(&out, json_member(status, "requests"));
    terminal_write(stdout, out.data, out.length);
}

/* On one line, so that --watch writes JSON Lines. */
static void print_json(json_object *status) {
    const char *text = json_object_to_json_string_ext(status, JSON_C_TO_STRING_NOSLASHESCAPE);
    if (isatty(STDOUT_FILENO))
        terminal_write(stdout, text, strlen(text));
    else
        fputs(text, stdout);
    putchar('\n');
}

static bool show(Client *client, bool as_json, Error *error) {
    AUTO_PUT json_object *status = client_get_status(client, client->config.model, error);
    if (!status)
        return false;
    if (as_json)
        print_json(status);
    else
        print_status(status);
    return json_is(json_member(status, "status"), "ok") ||
           error_set(error, "the server is not ready");
}

/* It goes on through the server's restarts. */
static void watch(Client *client, bool as_json, int seconds) {
    while (!*client->config.cancel) {
        Error error;
        json_object *status = client_get_status(client, client->config.model, &error);
        if (*client->config.cancel && !status)
            return;
        if (!as_json)
            fputs(terminal_is_smart(stdout) ? "\033[H\033[J" : "\n", stdout);
        if (status && as_json)
            print_json(status);
        else if (status)
            print_status(status);
        else
            terminal_complain("%s", error.text);
        json_object_put(status);
        fflush(stdout);
        if (!*client->config.cancel)
            sleep((unsigned)seconds);
    }
}

Status status_command(int count, char **arguments, Error *error) {
    ClientConfig config = {0};
    int seconds = 0;
    bool as_json = false;
    const Flag flags[] = {
        SERVER_FLAGS(config),
        {"--model", "NAME", "of several, the one to show in full (default: the first)",
         .text = &config.model},
        {"--watch", "SECONDS", "show it again at this interval, until Ctrl-C", .count = &seconds},
        {"--json", "", "print the report of /status, as one line of JSON", .is_on = &as_json},
        {0},
    };
    Syntax syntax = {.usage = "coppice status [options]\n\n"
                              "Shows a running server. It fails unless that is ready.",
                     .flags = flags};
    if (!command_parse(&syntax, count, arguments, error))
        return STATUS_USAGE;
    config.cancel = seconds ? terminal_catch_interrupt() : NULL;
    Client client;
    bool ok = client_init(&client, &config, error);
    if (ok && seconds)
        watch(&client, as_json, seconds);
    else if (ok)
        ok = show(&client, as_json, error);
    client_close(&client);
    return ok ? STATUS_OK : STATUS_FAILED;
}
