#include <math.h>

#include "backend/batch.h"
#include "base/utf8.h"
#include "base/version.h"
#include "monitor.h"

/* The format */

enum { MAX_FAMILIES = 64 };

/* The samples of a family must stand together, whichever model they are of. */
typedef struct {
    const char *name, *type, *help;
    Buffer samples;
} MetricFamily;

typedef struct {
    MetricFamily families[MAX_FAMILIES], *family;
    const char *model; /* a label of every sample, or NULL */
    Buffer labels;     /* of the next sample */
} Writer;

static void begin(Writer *writer, const char *type, const char *name, const char *help) {
    MetricFamily *family = writer->families;
    while (family->name && strcmp(family->name, name) != 0)
        REQUIRE(++family < writer->families + MAX_FAMILIES);
    *family = (MetricFamily){name, type, help, family->samples};
    writer->family = family;
}

/* A family with no sample is absent. */
static void finish(Writer *writer, Buffer *out) {
    for (size_t i = 0; i < MAX_FAMILIES; i++) {
        MetricFamily *family = &writer->families[i];
        if (family->samples.length)
            buffer_printf(out, "# HELP %s %s\n# TYPE %s %s\n%s", family->name, family->help,
                          family->name, family->type, family->samples.data);
        buffer_free(&family->samples);
    }
    buffer_free(&writer->labels);
}

static void label(Writer *writer, const char *key, const char *text) {
    Buffer valid = {0}, *labels = &writer->labels;
    utf8_add_repaired(&valid, text, strlen(text), true);
    buffer_printf(labels, "%s%s=\"", labels->length ? "," : "", key);
    for (const char *byte = buffer_text(&valid); *byte; byte++) {
        if (strchr("\"\\\n", *byte))
            text_add_escaped(labels, *byte);
        else
            buffer_add_byte(labels, (unsigned char)*byte < ' ' ? ' ' : *byte);
    }
    buffer_add_byte(labels, '"');
    buffer_free(&valid);
}

static void label_number(Writer *writer, const char *key, double value) {
    char text[32];
    snprintf(text, sizeof text, "%.15g", value);
    label(writer, key, isinf(value) ? "+Inf" : text);
}

static void write_line(Writer *writer, const char *suffix, double value) {
    Buffer *out = &writer->family->samples;
    size_t own_labels = writer->labels.length;
    if (writer->model)
        label(writer, "model", writer->model);
    buffer_printf(out, "%s%s", writer->family->name, suffix);
    if (writer->labels.length)
        buffer_printf(out, "{%s}", writer->labels.data);
    buffer_printf(out, " %.15g\n", value);
    buffer_truncate(&writer->labels, own_labels);
}

/* NaN is left out. */
static void put(Writer *writer, double value) {
    if (!isnan(value))
        write_line(writer, "", value);
    buffer_truncate(&writer->labels, 0);
}

static void put_for(Writer *writer, const char *key, const char *text, double value) {
    label(writer, key, text);
    put(writer, value);
}

static void put_histogram(Writer *writer, const Histogram *histogram, const double *bounds) {
    size_t own_labels = writer->labels.length;
    double below = 0;
    for (int i = 0; i == 0 || bounds[i - 1]; i++) {
        below = bounds[i] ? below + (double)histogram->counts[i] : histogram->count;
        label_number(writer, "le", bounds[i] ? bounds[i] : INFINITY);
        write_line(writer, "_bucket", below);
        buffer_truncate(&writer->labels, own_labels);
    }
    write_line(writer, "_sum", histogram->sum);
    write_line(writer, "_count", histogram->count);
    buffer_truncate(&writer->labels, 0);
}

static void gauge(Writer *writer, const char *name, double value, const char *help) {
    begin(writer, "gauge", name, help);
    put(writer, value);
}

static void counter(Writer *writer, const char *name, double value, const char *help) {
    begin(writer, "counter", name, help);
    put(writer, value);
}

/* The families */

static void write_server(Writer *writer, const Monitor *monitor) {
    for (int i = 0; i < monitor->count; i++) {
        const ServedModel *model = monitor->models[i].served;
        label(writer, "version", coppice_version);
        label(writer, "model", model->name);
        label(writer, "backend", model->peers.model.backend);
        gauge(writer, "coppice_info", 1, "What is served.");
    }
    gauge(writer, "coppice_ready",
          monitor_health(monitor, WHOLE_SERVER, false, &(Fault){0}) == HEALTH_OK,
          "1 while every model is ready.");
    gauge(writer, "coppice_start_time_seconds", (double)monitor->started,
          "When the gateway started, in Unix time.");
    begin(writer, "counter", "coppice_errors_total", "Errors sent to clients, on any route.");
    for (int kind = 0; kind < FAULT_KIND_COUNT; kind++)
        put_for(writer, "kind", fault_names[kind].label, monitor->faults[kind]);
}

static void write_memory(Writer *writer, const ModelMonitor *monitor) {
    const CacheVitals *cache = monitor_cache(monitor);
    gauge(writer, "coppice_model_loaded", cache != NULL, "1 while the weights are in memory.");
    counter(writer, "coppice_model_loads_total", monitor->served->loading.loads,
            "Times that it was loaded under --idle-unload.");
    begin(writer, "gauge", "coppice_pool_bytes", "Shared memory: the weights, KV and state slots.");
    put_for(writer, "pool", "weights", cache ? (double)cache->weight_bytes : 0);
    put_for(writer, "pool", "pages", cache ? (double)cache->page_bytes : 0);
    put_for(writer, "pool", "slots", cache ? (double)cache->slot_bytes : 0);
}

static void write_requests(Writer *writer, const ServedModel *model) {
    const RequestStats *stats = &model->stats;
    begin(writer, "gauge", "coppice_requests_active", "Requests now in each phase.");
    for (RequestPhase phase = 0; phase < REQUEST_PHASES; phase++)
        put_for(writer, "phase", phase_names[phase], stats_running(stats, phase));
    gauge(writer, "coppice_requests_awaiting_batch", stats_awaiting_batch(stats),
          "Requests that are prefilled, and wait for a place in a decode worker's batch.");
    begin(writer, "counter", "coppice_requests_total", "Requests for a reply that have ended.");
    for (Outcome outcome = 0; outcome < OUTCOME_COUNT; outcome++)
        put_for(writer, "outcome", outcome_names[outcome], stats->outcomes[outcome]);
    counter(writer, "coppice_preemptions_total", model->peers.preemptions,
            "Times that a request gave its batch slot or its memory to a more urgent one.");
    counter(writer, "coppice_resumes_total", model->peers.resumes,
            "Times that a request went on after a service's death or silence.");

    begin(writer, "histogram", "coppice_time_to_first_token_seconds",
          "From a request's arrival to its first token.");
    put_histogram(writer, &stats->first_token, request_bounds);
    begin(writer, "histogram", "coppice_time_per_output_token_seconds",
          "Each request's mean time for a token after the first.");
    put_histogram(writer, &stats->per_token, token_bounds);
    begin(writer, "histogram", "coppice_request_duration_seconds",
          "From a request's arrival to the end of a whole reply.");
    put_histogram(writer, &stats->duration, request_bounds);
    begin(writer, "histogram", "coppice_phase_duration_seconds",
          "A request's time in each phase that it completed.");
    for (RequestPhase phase = 0; phase < REQUEST_PHASES; phase++) {
        label(writer, "phase", phase_names[phase]);
        put_histogram(writer, &stats->phases[phase], request_bounds);
    }
}

static void write_tokens(Writer *writer, const RequestStats *stats, const Figures *recent) {
    counter(writer, "coppice_prompt_tokens_total", stats->prompt_tokens,
            "Tokens of prompts, cached or not.");
    counter(writer, "coppice_cached_tokens_total", stats->cached_tokens,
            "Tokens of prompts that came from the prefix cache.");
    counter(writer, "coppice_image_tokens_total", stats->image_tokens,
            "Tokens of prompts that stand for images, cached or not.");
    counter(writer, "coppice_images_encoded_total", stats->images_encoded,
            "Images that went through the vision tower.");
    counter(writer, "coppice_image_encode_seconds_total", stats->image_seconds,
            "Time from those images' files to their embeddings.");
    counter(writer, "coppice_output_tokens_total", stats->output_tokens, "Tokens of replies.");
    counter(writer, "coppice_drafted_tokens_total", stats->drafted, "Drafts that were verified.");
    counter(writer, "coppice_accepted_tokens_total", stats->accepted, "Drafts that were accepted.");
    begin(writer, "histogram", "coppice_round_tokens", "Tokens that a request got from a round.");
    put_histogram(writer, &stats->round_tokens, round_bounds);
    gauge(writer, "coppice_cache_share_ratio", recent->cache_share,
          "Cached tokens over prompt tokens, in the last minute.");
    gauge(writer, "coppice_tokens_per_round", recent->tokens_per_round,
          "The mean in the last minute.");
    gauge(writer, "coppice_tokens_per_joule", recent->tokens_per_joule,
          "Tokens of replies over all the energy used, in the last minute.");
}

static void write_pool(Writer *writer, const PoolUse *pool) {
    put_for(writer, "state", "leased", pool->leased);
    put_for(writer, "state", "cached", pool->cached);
    put_for(writer, "state", "free", pool->total - pool->leased - pool->cached);
}

static void write_cache(Writer *writer, const CacheVitals *cache) {
    begin(writer, "gauge", "coppice_pool_pages", "Pages of KV.");
    write_pool(writer, &cache->pages);
    begin(writer, "gauge", "coppice_pool_slots", "Slots of recurrent state.");
    write_pool(writer, &cache->slots);
    gauge(writer, "coppice_disk_cache_bytes", (double)cache->disk_bytes, "Held by the disk tier.");
    counter(writer, "coppice_disk_cache_saved_tokens_total", (double)cache->disk_saved_tokens,
            "Tokens written to the disk tier.");
    counter(writer, "coppice_disk_cache_restored_tokens_total", (double)cache->disk_restored_tokens,
            "Tokens read back from the disk tier.");
    counter(writer, "coppice_disk_cache_errors_total", (double)cache->disk_errors,
            "Entries that could not be written or read.");
}

static void put_for_process(Writer *writer, const Process *process, double value) {
    label(writer, "role", role_name(process->hello.role));
    label_number(writer, "index", process->index);
    put(writer, value);
}

/* Of the roles from `least` to `most`. */
static void write_services(Writer *writer, const ModelMonitor *monitor, Role least, Role most) {
    begin(writer, "gauge", "coppice_services_ready", "Services that can take work.");
    for (Role role = least; role <= most; role++)
        put_for(writer, "role", role_name(role), monitor_ready(monitor, role));
    begin(writer, "gauge", "coppice_services_wanted", "Services that there should be.");
    for (Role role = least; role <= most; role++)
        put_for(writer, "role", role_name(role), monitor_wanted(monitor, role));
    begin(writer, "counter", "coppice_service_restarts_total",
          "Services that joined in place of one that had gone.");
    for (Role role = MAX(least, ROLE_TOKENIZER); role <= most; role++)
        put_for(writer, "role", role_name(role), monitor->served->peers.restarts[role]);

    const Process *first = monitor->processes + (least != ROLE_GATEWAY);
    const Process *end = monitor->processes + (most == ROLE_GATEWAY ? 1 : monitor->process_count);
    begin(writer, "gauge", "coppice_service_resident_bytes",
          "A process's own memory, without the shared pools.");
    for (const Process *process = first; process < end; process++)
        put_for_process(writer, process, (double)process->hello.resident_bytes);
    begin(writer, "counter", "coppice_service_cpu_seconds_total", "A process's CPU time.");
    for (const Process *process = first; process < end; process++)
        put_for_process(writer, process, process->hello.cpu_seconds);
    begin(writer, "counter", "coppice_service_busy_seconds_total",
          "A worker's time in its chunks or rounds.");
    for (const Process *process = first; process < end; process++)
        if (role_is_worker(process->hello.role))
            put_for_process(writer, process, process->hello.busy_seconds);
}

static void write_energy(Writer *writer, const Energy *energy) {
    label(writer, "source", energy->source);
    gauge(writer, "coppice_power_watts", energy->watts, "The latest reading.");
    label(writer, "source", energy->source);
    counter(writer, "coppice_energy_joules_total", energy->joules, "Energy used, idle time too.");
}

/* llm-d picks a replica by these names. A prefill worker computes one prompt at a time. */
static void write_for_routers(Writer *writer, const ModelMonitor *monitor, const PoolUse *pages) {
    const RequestStats *stats = &monitor->served->stats;
    int leased = stats_running(stats, REQUEST_PREFILL);
    int prefilling = MIN(leased, monitor_ready(monitor, ROLE_PREFILL));
    int queued = stats_running(stats, REQUEST_TOKENIZING) + stats_running(stats, REQUEST_WAITING);
    label(writer, "model_name", monitor->served->name);
    gauge(writer, "vllm:num_requests_running", prefilling + stats_running(stats, REQUEST_DECODE),
          "Requests that a worker is computing.");
    label(writer, "model_name", monitor->served->name);
    gauge(writer, "vllm:num_requests_waiting", queued + leased - prefilling,
          "Requests that no worker is computing.");
    if (!pages->total)
        return;
    label(writer, "model_name", monitor->served->name);
    gauge(writer, "vllm:kv_cache_usage_perc", (double)pages->leased / pages->total,
          "The share of the pages that is leased, from 0 to 1.");
    label_number(writer, "block_size", PAGE_TOKENS);
    label_number(writer, "num_gpu_blocks", pages->total);
    gauge(writer, "vllm:cache_config_info", 1, "Tokens in a page, and pages in the pool.");
}

static void write_model(Writer *writer, ModelMonitor *monitor) {
    const ServedModel *model = monitor->served;
    Sample now = monitor_look(monitor);
    Figures recent = figures_between(monitor_past(monitor, RECENT_SAMPLES), &now);
    writer->model = options_model_label(&model->setup.options);
    write_requests(writer, model);
    write_tokens(writer, &model->stats, &recent);
    write_memory(writer, monitor);
    if (monitor_cache(monitor))
        write_cache(writer, monitor_cache(monitor));
    write_services(writer, monitor, ROLE_TOKENIZER, ROLE_DECODE);
    write_for_routers(writer, monitor, &now.pages);
}

void monitor_write_metrics(Monitor *monitor, Buffer *out) {
    Writer writer = {0};
    Sample now = monitor_look(monitor->models);
    write_server(&writer, monitor);
    write_services(&writer, monitor->models, ROLE_GATEWAY, ROLE_GATEWAY);
    if (*now.energy.source)
        write_energy(&writer, &now.energy);
    for (int i = 0; i < monitor->count; i++)
        write_model(&writer, &monitor->models[i]);
    finish(&writer, out);
}
