#include "disk.h"

#include "base/memory.h"
#include "identity.h"

enum { IDLE_MS = 5000, PATIENCE_MS = 5000, LEAST_STOP_SECONDS = 3, MOST_STOP_SECONDS = 10 };

/* Or the cache's size, if that is more. It would take a 600 TBW drive four years to wear out. */
static const uint64_t BYTES_PER_HOUR = 16ULL << 30;

static bool is_wanted(const Options *options) {
    return options->disk_cache && options->prefix_cache == SWITCH_ON;
}

bool disk_prepare(const Model *model, const Options *options, Error *error) {
    if (!is_wanted(options)) {
        if (options->disk_cache)
            log_warning("--disk-cache does nothing with --prefix-cache off");
        return true;
    }
    identity_clear_weights(model);
    return store_prepare(options->disk_cache, error);
}

static void log_store(Store *store, const StoreConfig *config) {
    const double mib = 1 << 20;
    CacheVitals vitals;
    store_report(store, &vitals);
    log_info("disk cache in %s: %.0f of %.0f MiB used", config->path,
             (double)vitals.disk_bytes / mib, (double)config->most_bytes / mib);
    size_t least = config->page_bytes + config->slot_bytes;
    if (config->most_bytes <= least)
        log_warning("--disk-cache-size holds nothing: this model's shortest prefix takes %.2f MiB",
                    (double)least / mib);
}

bool disk_open(struct event_base *events, Ledger *ledger, const Model *model,
               const Options *options, Tier **tier, Error *error) {
    *tier = NULL;
    if (!is_wanted(options))
        return true;
    KvPool kv = model_kv(model);
    StoreConfig config = {.path = options->disk_cache,
                          .most_bytes = options->disk_cache_size,
                          .bytes_per_hour = MAX(BYTES_PER_HOUR, options->disk_cache_size),
                          .page_bytes = kv_page_bytes(&kv),
                          .slot_bytes =
                              model->plan.delta_layers ? model_states(model).slot_bytes : 0};
    if (!identity_of(model, options, &config.identity, error))
        return false;
    Store *store = store_open(&config);
    log_store(store, &config);
    int stop_seconds = MAX(LEAST_STOP_SECONDS, MIN(options->drain_timeout, MOST_STOP_SECONDS));
    *tier = tier_open(events, ledger, model, store,
                      (TierTimes){IDLE_MS, PATIENCE_MS, 1000 * stop_seconds});
    return true;
}
