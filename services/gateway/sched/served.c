#include "served.h"

#include "../api/reading.h"
#include "base/clock.h"

enum { CHECKS_A_TIDYING = 100, FLUSH_MS = 2000, FLUSH_POLL_MS = 5 };

static const char *run_dir_of(const ServedModel *model) {
    return model->setup.options.run_dir;
}

static Record *record_of(const ServedModel *model) {
    return model->lock.record ?: model->gateway->lock.record;
}

/* The peers' transport */

static bool send_message(void *model, uint64_t peer, const Envelope *envelope, const void *payload,
                         size_t bytes) {
    return bus_send(((ServedModel *)model)->bus, peer, envelope, payload, bytes);
}

static Holder look(void *model, Role role, uint64_t peer) {
    return locks_look(run_dir_of(model), role, peer);
}

static Holder *list(void *model, int *count) {
    return locks_list(run_dir_of(model), count);
}

/* `coppice serve` knows more of it, and writes the report where there is one. */
static void note_kill(void *model, const Holder *victim) {
    const char *folder = ((ServedModel *)model)->setup.options.server_dir;
    if (!locks_is_supervised(folder))
        death_record(folder, victim->role, &victim->record,
                     "killed: by another process, or by the kernel for want of memory");
}

/* Messages and checks */

static void show_defaults(const ServedModel *model) {
    Capabilities capabilities = peers_capabilities(&model->peers);
    capabilities.presets = model->presets;
    AUTO(buffer_free) Buffer text = {0};
    Error error;
    if (presets_describe(&capabilities, &text, &error))
        log_info("defaults: %s", text.data);
    else
        log_error("%s", error.text);
}

/* For `coppice serve`. */
static void publish_readiness(const ServedModel *model) {
    const Peers *peers = &model->peers;
    record_of(model)->ready_peers = peers_is_ready(peers, true, &(Fault){0}) ? peers->count : 0;
    record_of(model)->is_unloaded = peers->residency != RESIDENCY_LOADED;
}

static void on_message(void *context, const Message *message) {
    ServedModel *model = context;
    const Peers *peers = &model->peers;
    if (message->envelope->which_body == Envelope_flush_tag) {
        model->awaits_flush = false;
        return;
    }
    log_set_model(options_model_label(&model->setup.options));
    death_set_requests(&message->envelope->request, message->envelope->request != 0);
    scheduler_receive(model->scheduler, message);
    death_set_requests(NULL, 0);
    if (!message->envelope->request)
        publish_readiness(model);
    if (model->shown != peers_vocabulary(peers) && peers->model.context &&
        peers->model.task == TASK_GENERATE) {
        show_defaults(model);
        model->shown = peers_vocabulary(peers);
    }
    log_set_model(NULL);
}

void served_check(ServedModels *models) {
    static unsigned checks;
    EACH_MODEL(model, models) {
        const Service *gateway = model->gateway;
        log_set_model(options_model_label(&model->setup.options));
        if (model->lock.record) {
            model->lock.record->pulse_ms = gateway->lock.record->pulse_ms;
            model->lock.record->phase = gateway->lock.record->phase;
        }
        model->peers.draining = gateway->hello.leaving;
        scheduler_check(model->scheduler);
        if (checks % CHECKS_A_TIDYING == 0)
            locks_tidy(run_dir_of(model));
    }
    log_set_model(NULL);
    loading_check(models);
    EACH_MODEL(model, models)
        publish_readiness(model);
    checks++;
}

bool served_is_ready(const ServedModel *model, bool whole, Fault *fault) {
    if (peers_is_ready(&model->peers, whole, fault))
        return true;
    if (options_has_several(&model->setup.options) && !model->peers.draining)
        error_prepend(&fault->error, "%.200s", model->name);
    return false;
}

const char *served_state(const ServedModel *model) {
    static const char *const names[] = {"ready", "loading", "unloading", "unloaded"};
    return peers_is_ready(&model->peers, true, &(Fault){0}) ? names[model->peers.residency]
                                                            : "unavailable";
}

const char *served_task(const ServedModel *model) {
    static const char *const names[] = {"generate", "embed", "rerank"};
    return names[model->peers.model.task];
}

void served_hold(ServedModels *models, ServedModel *model) {
    if (model->requests++ == 0 && residency_is_out(model->peers.residency))
        loading_check(models);
}

void served_release(ServedModel *model) {
    model->requests--;
    model->used_at = clock_ms();
}

bool served_are_idle(const ServedModels *models) {
    bool are = true;
    EACH_MODEL(model, models)
        are &= scheduler_is_idle(model->scheduler);
    return are;
}

ServedModel *served_find(const ServedModels *models, Span name) {
    int index = options_find_model(&models->all->setup.options, name.data, name.length);
    return index < 0 ? NULL : &models->all[index];
}

/* Opening and closing */

static bool take_folder(ServedModel *model, Error *error) {
    const Options *options = &model->setup.options;
    if (!options_has_several(options))
        return true;
    Identity identity = identity_take(ROLE_GATEWAY, options);
    return file_make_folders(options->run_dir, 0700, error) &&
           lock_take(&model->lock, options->run_dir, ROLE_GATEWAY, model->gateway->boot_id,
                     &identity, error) &&
           identity_check(&identity, options->run_dir, error);
}

static bool open_model(ServedModel *model, Service *gateway, int index, Error *error) {
    model_setup(&model->setup, &gateway->options, index);
    const Options *options = &model->setup.options;
    model->name = options_model_name(options);
    model->gateway = gateway;
    peers_init(&model->peers, &(Transport){send_message, look, list, note_kill, model}, options);
    peers_expect(&model->peers, model->setup.task);
    model->scheduler = scheduler_new(&model->peers);
    if (options->request_defaults &&
        !(model->presets = presets_parse(options->request_defaults, error)))
        return false;
    BusConfig config = {gateway->events, options->run_dir, role_name(ROLE_GATEWAY), on_message,
                        model};
    if (!take_folder(model, error))
        return false;
    loading_begin(model);
    model->bus = bus_listen(&config, error);
    return model->bus;
}

bool served_open(ServedModels *models, Service *gateway, Error *error) {
    int wanted = gateway->options.model_count;
    *models = (ServedModels){.all = xcalloc((size_t)wanted, sizeof *models->all)};
    bool ok = true;
    for (; ok && models->count < wanted; models->count++)
        ok = open_model(&models->all[models->count], gateway, models->count, error);
    return ok;
}

/* A service loses what it has not read when the gateway's socket closes, and a cache that missed
 * the last turns would not save them. One that has been dismissed may be as far behind. */
static void flush_cache(ServedModel *model, double deadline) {
    const Peers *peers = &model->peers;
    const Envelope flush = {.which_body = Envelope_flush_tag};
    for (int i = 0; i < peers->count; i++)
        if (peers->members[i].hello.role == ROLE_CACHE && !peers->members[i].refusal)
            model->awaits_flush |= peers_send(peers, peers->members[i].peer, &flush, (Span){0});
    struct event_base *events = model->gateway->events;
    while (model->awaits_flush && clock_ms() < deadline &&
           locks_has_single(run_dir_of(model), ROLE_CACHE)) {
        event_base_loopexit(events, &(struct timeval){.tv_usec = FLUSH_POLL_MS * 1000L});
        event_base_dispatch(events);
    }
}

void served_close(ServedModels *models) {
    EACH_MODEL(model, models)
        flush_cache(model, clock_ms() + FLUSH_MS);
    EACH_MODEL(model, models) {
        scheduler_free(model->scheduler);
        bus_close(model->bus);
        peers_free(&model->peers);
        json_object_put(model->presets);
        if (model->lock.record)
            lock_give(&model->lock);
    }
    free(models->all);
}
