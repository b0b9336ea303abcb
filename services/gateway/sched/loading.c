/* --idle-unload: which models are in memory. A request for one that is not waits in its scheduler,
 * just as for a cache that is restarting, so none can be lost to an unload.
 *
 *   UNLOADED -> LOADING -> LOADED -> UNLOADING -> UNLOADED
 *
 * service/residency.h has the services' side. */
#include "base/clock.h"
#include "served.h"

enum { RETRY_MS = 5000 }; /* after a first load that failed */

static uint32_t bit_of(const ServedModel *model) {
    return 1u << model->setup.options.model_index;
}

static Residency residency_of(const ServedModel *model) {
    return model->peers.residency;
}

static bool is_idle(const ServedModel *model) {
    return !model->requests && scheduler_is_idle(model->scheduler);
}

/* Unloading */

static void unload(ServedModel *model) {
    residency_drop(&model->setup.options);
    peers_set_residency(&model->peers, RESIDENCY_UNLOADING);
}

/* By the locks too, as a service that is loading or paused has not joined. */
static bool has_let_go(const ServedModel *model) {
    int count;
    AUTO_FREE Holder *holders = locks_list(model->setup.options.run_dir, &count);
    bool has = count >= 0;
    for (int i = 0; i < count; i++)
        has &= !role_holds_model(holders[i].role) || holders[i].record.phase == PHASE_STANDBY;
    for (int i = 0; i < model->peers.count; i++)
        has &= !role_holds_model(model->peers.members[i].hello.role);
    return has;
}

/* Unloads the idle ones among `others`, a bit for each, and gives those. */
static uint32_t make_room(ServedModels *models, const ServedModel *model, uint32_t others) {
    uint32_t unloaded = 0;
    EACH_MODEL(other, models) {
        if (!(others & bit_of(other)) || residency_of(other) != RESIDENCY_LOADED || !is_idle(other))
            continue;
        log_info("unloading %s, which is idle, to make room for %s", other->name, model->name);
        unload(other);
        unloaded |= bit_of(other);
    }
    return unloaded;
}

/* Loading */

static void give_up(ServedModel *model, const Error *cause) {
    model->loading = (Loading){
        .loads = model->loading.loads, .retry_at = clock_ms() + RETRY_MS, .failure = *cause};
    scheduler_fail_all(model->scheduler,
                       fault_of(FAULT_UNAVAILABLE, "The model %.100s can't be loaded: %.380s.",
                                model->name, cause->text));
}

/* Another program may have taken memory that the budget counted on. */
static void note_failure(ServedModels *models, ServedModel *model, const LoadFailure *failure) {
    unload(model);
    if (failure->lacks_memory && model->requests && !model->loading.displaced &&
        (model->loading.displaced = make_room(models, model, ~bit_of(model))))
        return;
    give_up(model, &failure->error);
}

/* Those that it can't be in memory with. Until a cache has told, that may be any. */
static uint32_t rivals_of(const ServedModels *models, const ServedModel *model) {
    uint32_t swapped = ~0u;
    EACH_MODEL(other, models)
        if (other->peers.model.context)
            swapped = other->peers.model.swapped_models;
    return swapped & bit_of(model) ? swapped & ~bit_of(model) : 0;
}

/* A model that has its memory, or has waited longer for it; or NULL. */
static const ServedModel *find_obstacle(const ServedModels *models, const ServedModel *model) {
    const ServedModel *found = NULL;
    uint32_t rivals = rivals_of(models, model);
    EACH_MODEL(other, models) {
        double since = other->loading.wanted_since;
        if (rivals & bit_of(other) && residency_of(other) != RESIDENCY_UNLOADED)
            return other;
        if ((rivals & bit_of(other) && since && since < model->loading.wanted_since) ||
            (residency_of(other) == RESIDENCY_UNLOADING &&
             (other == model || model->loading.displaced & bit_of(other))))
            found = other;
    }
    return found;
}

static void wait_behind(ServedModel *model, const ServedModel *obstacle) {
    int seconds = model->setup.options.hang_timeout;
    Error error;
    if (residency_of(obstacle) == RESIDENCY_LOADING) /* which takes as long as it needs */
        model->loading.patience_from = clock_ms();
    if (!model->requests || clock_ms() - model->loading.patience_from < seconds * 1000.0)
        return;
    if (residency_of(obstacle) == RESIDENCY_UNLOADING)
        error_format(&error, "a service of %s has not given its memory back in %d s",
                     obstacle->name, seconds);
    else
        error_format(&error, "it doesn't fit in memory beside %s, which has been busy for %d s",
                     obstacle->name, seconds);
    log_warning("%s", error.text);
    give_up(model, &error);
}

/* Each is loaded once at the start, which shows that it works, and what its context is. */
static void load_if_wanted(ServedModels *models, ServedModel *model) {
    Loading *loading = &model->loading;
    if (!model->requests && (model->peers.has_opened || clock_ms() < loading->retry_at)) {
        loading->wanted_since = loading->displaced = 0;
        return;
    }
    if (!loading->wanted_since)
        loading->wanted_since = loading->patience_from = clock_ms();
    make_room(models, model, rivals_of(models, model));
    const ServedModel *obstacle = find_obstacle(models, model);
    Error error;
    if (obstacle) {
        wait_behind(model, obstacle);
    } else if (residency_want(&model->setup.options, &error)) {
        log_write(model->peers.has_opened ? LOG_INFO : LOG_DEBUG, "loading the model");
        loading->wanted_since = 0;
        peers_set_residency(&model->peers, RESIDENCY_LOADING);
    } else {
        give_up(model, &error);
    }
}

/* Each check */

static void follow_services(ServedModels *models, ServedModel *model) {
    LoadFailure failure;
    if (residency_has_failed(&model->setup.options, &failure)) {
        note_failure(models, model, &failure);
    } else if (residency_of(model) == RESIDENCY_UNLOADING && has_let_go(model)) {
        peers_set_residency(&model->peers, RESIDENCY_UNLOADED);
    } else if (residency_of(model) == RESIDENCY_LOADING && peers_has_settled(&model->peers)) {
        model->loading = (Loading){.loads = model->loading.loads + 1};
        model->used_at = clock_ms();
        peers_set_residency(&model->peers, RESIDENCY_LOADED);
    }
}

void loading_begin(ServedModel *model) {
    const Options *options = &model->setup.options;
    if (!options->idle_unload)
        return;
    if (residency_is_wanted(options)) /* by the last gateway */
        peers_set_residency(&model->peers, RESIDENCY_LOADING);
    else
        unload(model);
}

/* From the last to the first, so that of those that don't fit together the first stays. */
void loading_check(ServedModels *models) {
    int seconds = models->all->setup.options.idle_unload;
    for (int i = models->count - 1; seconds && i >= 0; i--) {
        log_set_model(options_model_label(&models->all[i].setup.options));
        follow_services(models, &models->all[i]);
    }
    for (int i = models->count - 1; seconds && i >= 0; i--) {
        ServedModel *model = &models->all[i];
        log_set_model(options_model_label(&model->setup.options));
        if (residency_is_out(residency_of(model))) {
            load_if_wanted(models, model);
        } else if (residency_of(model) == RESIDENCY_LOADED && is_idle(model) &&
                   clock_ms() - model->used_at >= seconds * 1000.0) {
            log_info("unloading the model, which has had no request for %d s", seconds);
            unload(model);
        }
    }
    log_set_model(NULL);
}
