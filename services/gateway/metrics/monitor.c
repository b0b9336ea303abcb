#include "monitor.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/version.h"
#include "service/service.h"

/* Long beside the time between Hellos, by which the sums may be late. */
enum { LOAD_WINDOW_MS = 5000 };

static const char READY[] = "ready";

/* Processes */

static Process new_process(uint64_t peer, int index, const Hello *hello) {
    double now = clock_ms();
    return (Process){.peer = peer,
                     .index = index,
                     .hello = *hello,
                     .state = READY,
                     .joined_at = now,
                     .cpu_load = NAN,
                     .busy_share = NAN,
                     .marked_at = now,
                     .marked_cpu_seconds = hello->cpu_seconds,
                     .marked_busy_seconds = hello->busy_seconds};
}

/* A newcomer takes the place of one that has gone, so the metrics' labels don't grow. */
static Process *find_or_add(ModelMonitor *monitor, const Member *member) {
    Process *place = monitor->processes + 1, *end = monitor->processes + monitor->process_count;
    for (Process *process = place; process < end; process++)
        if (process->peer == member->peer)
            return process;
    Role role = member->hello.role;
    while (place < end && place->hello.role < role)
        place++;
    int index = 0;
    for (; place < end && place->hello.role == role && place->index == index; place++)
        index++;
    memmove(place + 1, place, (size_t)(end - place) * sizeof *place);
    monitor->process_count++;
    *place = new_process(member->peer, index, &member->hello);
    return place;
}

static void measure_load(Process *process, double now) {
    double seconds = (now - process->marked_at) / 1e3;
    if (seconds < LOAD_WINDOW_MS / 1e3)
        return;
    const Hello *hello = &process->hello;
    process->cpu_load = (hello->cpu_seconds - process->marked_cpu_seconds) / seconds;
    process->busy_share = fmin((hello->busy_seconds - process->marked_busy_seconds) / seconds, 1);
    process->marked_at = now;
    process->marked_cpu_seconds = hello->cpu_seconds;
    process->marked_busy_seconds = hello->busy_seconds;
}

static void update_processes(ModelMonitor *monitor, double now) {
    const Peers *peers = &monitor->served->peers;
    int kept = 1;
    for (int i = 1; i < monitor->process_count; i++)
        if (peers_find(peers, monitor->processes[i].peer))
            monitor->processes[kept++] = monitor->processes[i];
    monitor->process_count = kept;

    for (const Member *member = peers->members; member < peers->members + peers->count; member++) {
        Process *process = find_or_add(monitor, member);
        process->hello = member->hello;
        process->refusal = member->refusal;
        bool is_leaving = member->hello.leaving || member->state == MEMBER_DISMISSED;
        process->state = member->refusal     ? "refused"
                         : member->is_silent ? "silent"
                         : is_leaving        ? "leaving"
                                             : READY;
    }
    service_measure_self(&monitor->processes[0].hello);
    for (int i = 0; i < monitor->process_count; i++)
        measure_load(&monitor->processes[i], now);
}

int monitor_ready(const ModelMonitor *monitor, Role role) {
    int count = 0;
    for (int i = 0; i < monitor->process_count; i++)
        count += monitor->processes[i].hello.role == role && monitor->processes[i].state == READY;
    return count;
}

int monitor_wanted(const ModelMonitor *monitor, Role role) {
    const Peers *peers = &monitor->served->peers;
    if (residency_is_out(peers->residency) && role_holds_model(role))
        return 0;
    return role == ROLE_GATEWAY ? 1 : peers->wanted[role];
}

const CacheVitals *monitor_cache(const ModelMonitor *monitor) {
    for (int i = 0; i < monitor->process_count; i++) {
        const Process *process = &monitor->processes[i];
        if (process->hello.role == ROLE_CACHE && !process->refusal && process->hello.has_cache)
            return &process->hello.cache;
    }
    return NULL;
}

/* Samples */

Sample monitor_look(ModelMonitor *monitor) {
    double now = clock_ms();
    update_processes(monitor, now);
    meter_name_gpu(monitor->meter, monitor->served->peers.model.pci_address);
    const RequestStats *stats = &monitor->served->stats;
    const CacheVitals *cache = monitor_cache(monitor);
    return (Sample){.at = now,
                    .prompt_tokens = stats->prompt_tokens,
                    .cached_tokens = stats->cached_tokens,
                    .output_tokens = stats->output_tokens,
                    .first_tokens = stats->first_token.count,
                    .first_token_seconds = stats->first_token.sum,
                    .rounds = stats->round_tokens.count,
                    .round_tokens = stats->round_tokens.sum,
                    .decode_seconds = stats->decode_seconds,
                    .energy = meter_read(monitor->meter),
                    .pages = cache ? cache->pages : (PoolUse){0}};
}

void monitor_tick(Monitor *monitor) {
    for (ModelMonitor *model = monitor->models; model < monitor->models + monitor->count; model++) {
        Sample sample = monitor_look(model);
        model->samples[model->sampled++ % KEPT_SAMPLES] = sample;
    }
}

const Sample *monitor_past(const ModelMonitor *monitor, int ticks) {
    uint64_t kept = MIN(monitor->sampled, KEPT_SAMPLES);
    return &monitor->samples[(monitor->sampled - MIN((uint64_t)ticks + 1, kept)) % KEPT_SAMPLES];
}

static double ratio(double above, double below) {
    return below > 0 ? above / below : NAN;
}

Figures figures_between(const Sample *before, const Sample *after) {
#define GAIN(member) (after->member - before->member)
    double speed = ratio(GAIN(output_tokens), GAIN(at) / 1e3);
    double watts = ratio(GAIN(energy.joules), GAIN(energy.seconds));
    return (Figures){
        .output_tokens_per_s = speed,
        .decode_tokens_per_s = ratio(GAIN(round_tokens), GAIN(decode_seconds)),
        .ttft_ms = ratio(1e3 * GAIN(first_token_seconds), GAIN(first_tokens)),
        .cache_share = ratio(GAIN(cached_tokens), GAIN(prompt_tokens)),
        .tokens_per_round = ratio(GAIN(round_tokens), GAIN(rounds)),
        .watts = watts,
        .tokens_per_joule = ratio(speed, watts), /* so a gap in the readings isn't free energy */
    };
#undef GAIN
}

Monitor *monitor_new(const Options *options, const ServedModels *models) {
    Monitor *monitor = xcalloc(1, sizeof *monitor + (size_t)models->count * sizeof(ModelMonitor));
    monitor->started = time(NULL);
    monitor->meter = meter_start(options->power_sensors);
    Hello own = {.role = ROLE_GATEWAY, .pid = getpid()};
    snprintf(own.version, sizeof own.version, "%s", coppice_version);
    EACH_MODEL(served, models) {
        ModelMonitor *model = &monitor->models[monitor->count++];
        model->served = served;
        model->meter = monitor->meter;
        model->processes[model->process_count++] = new_process(0, 0, &own);
        model->first = model->samples[model->sampled++] = monitor_look(model);
    }
    return monitor;
}

void monitor_free(Monitor *monitor) {
    meter_stop(monitor->meter);
    free(monitor);
}

/* /health */

Health monitor_health(const Monitor *monitor, int model, bool names_models, Fault *fault) {
    int whole = 0, starting = 0, failed = 0;
    for (int i = monitor->count - 1; i >= 0; i--) {
        const ServedModel *served = monitor->models[i].served;
        if (model != WHOLE_SERVER && model != i)
            continue;
        if (names_models ? served_is_ready(served, true, fault)
                         : peers_is_ready(&served->peers, true, fault))
            whole++;
        else if (peers_are_gathering(&served->peers) && !*served->loading.failure.text)
            starting++;
        else
            failed++;
    }
    return !whole || starting ? HEALTH_UNAVAILABLE : failed ? HEALTH_DEGRADED : HEALTH_OK;
}

static void write_vitals(const Process *process, double now, Buffer *out) {
    const Hello *hello = &process->hello;
    bool works = role_is_worker(hello->role);
    json_printf(out,
                "'index':%d,'uptime_s':%g,'resident_bytes':%g,'cpu_s':%g,'cpu_load':%g,"
                "'busy_s':%g,'busy_share':%g",
                process->index, floor((now - process->joined_at) / 1e3),
                (double)hello->resident_bytes, hello->cpu_seconds, process->cpu_load,
                works ? hello->busy_seconds : NAN, works ? process->busy_share : NAN);
}

/* Leaves the object open. */
static Health open_health(const Monitor *monitor, int model, bool names_models, Buffer *out) {
    static const char *const names[] = {"ok", "degraded", "unavailable"};
    Fault fault = {0};
    Health health = monitor_health(monitor, model, names_models, &fault);
    const char *backend = NULL;
    for (int i = 0; i < monitor->count && !backend; i++)
        if (*monitor->models[i].served->peers.model.backend)
            backend = monitor->models[i].served->peers.model.backend;
    json_printf(out, "{'status':'%s','version':'%s','build':'%s','backend':'%s',", names[health],
                coppice_version, coppice_build, backend);
    if (health != HEALTH_OK)
        json_printf(out, "'detail':'%s',", fault.error.text);
    return health;
}

/* From the one at `first`. With a sample, they have their vitals too. */
static void write_services(const ModelMonitor *monitor, int first, bool names_model,
                           const Sample *now, Buffer *out) {
    const ServedModel *model = monitor->served;
    for (int i = first; i < monitor->process_count; i++) {
        const Process *process = &monitor->processes[i];
        Role role = process->hello.role;
        json_printf(out, "{'role':'%s','pid':%d,'version':'%s','state':'%s','restarts':%d,",
                    role_name(role), process->hello.pid, process->hello.version, process->state,
                    role < _Role_ARRAYSIZE ? model->peers.restarts[role] : 0);
        if (names_model && role != ROLE_GATEWAY && options_has_several(&model->setup.options))
            json_printf(out, "'model':'%s',", model->name);
        if (process->refusal)
            json_printf(out, "'refused':'%s',", process->refusal);
        if (now)
            write_vitals(process, now->at, out);
        json_printf(out, "},");
    }
}

Health monitor_write_health(Monitor *monitor, int model, bool names_models, Buffer *out) {
    Health health = open_health(monitor, model, names_models, out);
    json_printf(out, "'services':[");
    for (int i = 0; i < monitor->count; i++) {
        monitor_look(&monitor->models[i]);
        write_services(&monitor->models[i], i > 0, names_models, NULL, out);
    }
    json_printf(out, "]}");
    return health;
}

/* /status */

static void write_counts(const ModelMonitor *monitor, Buffer *out) {
    json_printf(out, "'roles':{");
    for (Role role = 0; role < _Role_ARRAYSIZE; role++)
        json_printf(out, "'%s':{'ready':%d,'wanted':%d,'restarts':%d},", role_name(role),
                    monitor_ready(monitor, role), monitor_wanted(monitor, role),
                    monitor->served->peers.restarts[role]);
    json_printf(out, "},'active':{");
    for (RequestPhase phase = 0; phase < REQUEST_PHASES; phase++)
        json_printf(out, "'%s':%d,", phase_names[phase],
                    stats_running(&monitor->served->stats, phase));
    json_printf(out, "},'ended':{");
    for (Outcome outcome = 0; outcome < OUTCOME_COUNT; outcome++)
        json_printf(out, "'%s':%g,", outcome_names[outcome],
                    monitor->served->stats.outcomes[outcome]);
    json_printf(out, "},'resumes':%d,", monitor->served->peers.resumes);
}

static void write_figures(const char *key, Figures of, Buffer *out) {
    json_printf(out,
                "'%s':{'output_tokens_per_s':%g,'decode_tokens_per_s':%g,'ttft_ms':%g,"
                "'cache_share':%g,'tokens_per_round':%g,'watts':%g,'tokens_per_joule':%g},",
                key, of.output_tokens_per_s, of.decode_tokens_per_s, of.ttft_ms, of.cache_share,
                of.tokens_per_round, of.watts, of.tokens_per_joule);
}

static void write_cache(const CacheVitals *cache, bool has_disk, Buffer *out) {
    json_printf(out,
                "'cache':{'pages':{'total':%d,'leased':%d,'cached':%d},"
                "'slots':{'total':%d,'leased':%d,'cached':%d},",
                cache->pages.total, cache->pages.leased, cache->pages.cached, cache->slots.total,
                cache->slots.leased, cache->slots.cached);
    if (has_disk || cache->disk_bytes || cache->disk_errors) /* it alone may have the option */
        json_printf(out, "'disk':{'bytes':%g,'saved_tokens':%g,'restored_tokens':%g,'errors':%g}",
                    (double)cache->disk_bytes, (double)cache->disk_saved_tokens,
                    (double)cache->disk_restored_tokens, (double)cache->disk_errors);
    json_printf(out, "},");
}

static void write_trace(const RequestTrace *trace, double now, Buffer *out) {
    json_printf(out,
                "{'id':'%016" PRIx64 "','route':'%s','outcome':'%s','age_ms':%g,"
                "'prompt_tokens':%d,'cached_tokens':%d,'output_tokens':%d,'phase_ms':{",
                trace->id, trace->route, trace->ended_at ? outcome_names[trace->outcome] : NULL,
                round(now - trace->arrived_at), trace->usage.prompt_tokens,
                trace->usage.cached_tokens, trace->usage.reply_tokens);
    for (RequestPhase phase = 0; phase < REQUEST_PHASES; phase++)
        json_printf(out, "'%s':%g,", phase_names[phase],
                    round(100 * trace_phase_ms(trace, phase, now)) / 100);
    json_printf(out, "}},");
}

/* Those that run, of which the oldest matter most, and then those that ended last. */
static void write_traces(const RequestStats *stats, double now, Buffer *out) {
    int spare = RECENT_TRACES;
    for (RequestPhase phase = 0; phase < REQUEST_PHASES; phase++)
        spare -= stats_running(stats, phase);
    json_printf(out, "'requests':[");
    for (const RequestTrace *trace = stats->running; trace; trace = trace->next)
        if (spare < 0)
            spare++;
        else
            write_trace(trace, now, out);
    for (uint64_t back = 1; back <= MIN(stats->ended, (uint64_t)spare); back++)
        write_trace(&stats->recent[(stats->ended - back) % RECENT_TRACES], now, out);
    json_printf(out, "],");
}

/* A column for each figure, with a value for each second, oldest first. */
static void write_history(const ModelMonitor *monitor, Buffer *out) {
    static const char *const keys[] = {
        "ms",           "output_tokens", "prompt_tokens", "cached_tokens",
        "leased_pages", "cached_pages",  "milliwatts"};
    json_printf(out, "'history':{'ticks':%" PRIu64 ",", monitor->sampled);
    for (size_t column = 0; column < COUNT_OF(keys); column++) {
        json_printf(out, "'%s':[", keys[column]);
        for (int ticks = (int)MIN(monitor->sampled, KEPT_SAMPLES) - 1; ticks > 0; ticks--) {
            const Sample *before = monitor_past(monitor, ticks);
            const Sample *after = monitor_past(monitor, ticks - 1);
            double values[COUNT_OF(keys)] = {after->at - before->at,
                                             after->output_tokens - before->output_tokens,
                                             after->prompt_tokens - before->prompt_tokens,
                                             after->cached_tokens - before->cached_tokens,
                                             after->pages.leased,
                                             after->pages.cached,
                                             1e3 * figures_between(before, after).watts};
            json_printf(out, "%g,", round(values[column]));
        }
        json_printf(out, "],");
    }
    json_printf(out, "}");
}

static void write_summary(ModelMonitor *monitor, Buffer *out) {
    const ServedModel *model = monitor->served;
    monitor_look(monitor);
    const CacheVitals *cache = monitor_cache(monitor) ?: &(CacheVitals){0};
    json_printf(out,
                "{'name':'%s','task':'%s','state':'%s','context':%d,'active':%d,'failure':'%s',"
                "'bytes':{'weights':%g,'pages':%g,'slots':%g}},",
                model->name, served_task(model), served_state(model), model->peers.model.context,
                model->requests, *model->loading.failure.text ? model->loading.failure.text : NULL,
                (double)cache->weight_bytes, (double)cache->page_bytes, (double)cache->slot_bytes);
}

void monitor_write_status(Monitor *all, int index, Buffer *out) {
    open_health(all, WHOLE_SERVER, true, out);
    json_printf(out, "'models':[");
    for (int i = 0; i < all->count; i++)
        write_summary(&all->models[i], out);
    ModelMonitor *monitor = &all->models[index];
    const ServedModel *model = monitor->served;
    Sample now = monitor_look(monitor);
    json_printf(out, "],'services':[");
    write_services(monitor, 0, true, &now, out);
    json_printf(out, "],'model':'%s','context':%d,'started':%ld,'uptime_s':%g,", model->name,
                model->peers.model.context, (long)all->started,
                floor((now.at - monitor->first.at) / 1e3));
    write_counts(monitor, out);
    write_figures("last_minute", figures_between(monitor_past(monitor, RECENT_SAMPLES), &now), out);
    write_figures("overall", figures_between(&monitor->first, &now), out);
    if (monitor_cache(monitor))
        write_cache(monitor_cache(monitor), model->setup.options.disk_cache, out);
    if (*now.energy.source)
        json_printf(out, "'energy':{'source':'%s','watts':%g,'joules':%g,'seconds':%g},",
                    now.energy.source, now.energy.watts, now.energy.joules, now.energy.seconds);
    write_traces(&monitor->served->stats, now.at, out);
    write_history(monitor, out);
    json_printf(out, "}");
}
