/* The cache: loads the weights once, owns all shared memory, and leases it out. */

#include "base/clock.h"
#include "base/json.h"
#include "checkpoint/hub_cache.h"
#include "disk_tier.h"
#include "engine/admission.h"
#include "engine/budget.h"
#include "engine/probe.h"
#include "engine/shares.h"
#include "engine/sizes.h"
#include "engine/turn.h"
#include "model/device.h"
#include "model/load.h"
#include "model/tower_files.h"
#include "sharing.h"
#include "weight_cache.h"

typedef struct {
    Service *service;
    Model model;
    Shares shares; /* where the server has several models */
    Budget budget;
    LeaseManager *leases;
    ImageIds *images;
    Tier *tier;           /* or NULL */
    WeightCache *weights; /* likewise */
} Cache;

/* Messages */

static void send_lease(void *context, uint64_t request, const Lease *lease) {
    const Cache *cache = context;
    Envelope envelope = {.request = request,
                         .which_body = lease ? Envelope_lease_tag : Envelope_reclaim_tag};
    if (lease)
        envelope.lease = *lease;
    bus_send(cache->service->gateway, 0, &envelope, NULL, 0);
}

/* Every id passes here before a worker uses it as an index. */
static bool check_acquire(const Cache *cache, const Acquire *acquire, const int32_t *ids, int count,
                          Error *error) {
    if (config_pools(&cache->model.plan.config))
        return error_set(error, "this model embeds or reranks, and generates no text");
    if (count > acquire->capacity || acquire->capacity > cache->budget.context)
        return error_set(error, "%d tokens, with room for %d, don't fit the context of %d", count,
                         acquire->capacity, cache->budget.context);
    for (int i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= cache->model.plan.config.vocab)
            return error_set(error, "token %d is outside the model's vocabulary of %d", ids[i],
                             cache->model.plan.config.vocab);
    return true;
}

static void update_claim(const Cache *cache, uint64_t request, const Acquire *acquire) {
    leases_rerank(cache->leases, request, acquire->rank);
    leases_extend(cache->leases, request, MIN(acquire->capacity, cache->budget.context));
}

static void handle(void *context, const Message *message) {
    Cache *cache = context;
    const Envelope *envelope = message->envelope;
    int count;
    const int32_t *ids = message_ids(message, &count);
    /* The index knows a prompt by its keys: the ids, with each image's own for its span. */
    PromptImages images = message_images(message);
    AUTO_FREE int32_t *copy = images.count ? xmemdup(ids, count * sizeof *ids) : NULL;
    image_ids_apply(cache->images, images, copy, count);
    const int32_t *keys = copy ? copy : ids;
    Error error;
    leases_set_time(cache->leases, clock_ms());
    if (envelope->which_body == Envelope_publish_tag)
        leases_publish(cache->leases, envelope->request, &envelope->publish, keys, count);
    else if (envelope->which_body == Envelope_abandon_tag)
        leases_abandon(cache->leases, envelope->abandon.keep);
    else if (envelope->which_body != Envelope_acquire_tag)
        log_warning("dropped an unexpected message of type %d", envelope->which_body);
    else if (count == 0)
        update_claim(cache, envelope->request, &envelope->acquire);
    else if (check_acquire(cache, &envelope->acquire, ids, count, &error))
        leases_acquire(cache->leases, envelope->request, &envelope->acquire, keys, count);
    else
        bus_send_failure(cache->service->gateway, 0, envelope->request, true, &error);
}

static void note_vitals(void *context) {
    Cache *cache = context;
    Hello *hello = &cache->service->hello;
    hello->has_cache = true;
    hello->cache.weight_bytes = cache->model.pools[POOL_WEIGHTS].handle.bytes;
    hello->cache.page_bytes = cache->model.pools[POOL_PAGES].handle.bytes;
    hello->cache.slot_bytes = cache->model.pools[POOL_SLOTS].handle.bytes;
    leases_report(cache->leases, &hello->cache);
    if (cache->tier)
        tier_report(cache->tier, &hello->cache);
    admission_publish(cache->service, &cache->model);
}

/* Loading */

/* With no gateway, the file is an earlier server's. */
static bool recall_choice(const char *path, const char *request, Options *options) {
    AUTO_PUT json_object *choice = locks_has_single(options->run_dir, ROLE_GATEWAY)
                                       ? json_read_object(path, &(Error){0})
                                       : NULL;
    double quant = json_number(choice, "quant", -1), context = json_number(choice, "context", 0);
    bool holds = strcmp(json_text(choice, "request", ""), request) == 0 && quant >= 0 &&
                 quant <= QUANT_Q5 && context >= 1 && context <= MAX_CONTEXT;
    if (holds) {
        options->quant = (Quant)quant;
        options->context = (int)context;
    }
    return holds;
}

static bool record_choice(const char *request, const Options *options, Error *error) {
    AUTO_PUT json_object *choice = json_object_new_object();
    json_put_text(choice, "request", request);
    json_put_number(choice, "quant", options->quant);
    json_put_number(choice, "context", options->context);
    const char *text = json_object_to_json_string(choice);
    return file_write_in(options->run_dir, CHOICE_FILE, text, strlen(text), error);
}

/* Gives the model its plan, and the size of its pools. */
static bool plan_memory(Model *model, Checkpoint *checkpoint, const Options *options,
                        Budget *budget, Error *error) {
    size_t free_bytes = model->backend->free_bytes(model->backend);
    /* A cache that is asked for something else chooses afresh. */
    AUTO_FREE char *request =
        xasprintf("%s %s %d %d %d %d %.0f", options->model, options->revision, options->backend,
                  options->quant, options->kv_type, options->context, (double)options->memory);
    FilePath path = file_path("%s/" CHOICE_FILE, options->run_dir);
    Options settled = *options;
    bool is_restart = recall_choice(path.text, request, &settled);
    bool ok = budget_settle(model, checkpoint, &settled, free_bytes, error) &&
              budget_plan(model, &settled, free_bytes, budget, error) &&
              (is_restart || record_choice(request, &settled, error));
    if (!ok && is_restart)
        error_prepend(error, "a restarted cache keeps the format and context in %s", path.text);
    return ok;
}

/* The same within its share of the server's memory. */
static bool plan_share(Cache *cache, Checkpoint *checkpoint, Error *error) {
    Service *service = cache->service;
    Model *model = &cache->model;
    Options held = shares_apply(&cache->shares, &service->options);
    size_t free_bytes = model->backend->free_bytes(model->backend);
    service->hello.model.swapped_models = cache->shares.swapped;
    service->lock.record->limits.machine = (int64_t)cache->shares.machine;
    service->lock.record->others = (int64_t)shares_of_others(&cache->shares, held.model_index);
    return budget_settle(model, checkpoint, &held, free_bytes, error) &&
           budget_plan(model, &held, free_bytes, &cache->budget, error);
}

static void log_model(const Cache *cache, const Checkpoint *checkpoint) {
    const Model *model = &cache->model;
    double gib[POOL_COUNT];
    for (int i = 0; i < POOL_COUNT; i++)
        gib[i] = (double)model->pools[i].handle.bytes / (1 << 30);
    log_info("%s with %.2fB parameters%s, on %s (%s)", model->plan.config.type,
             (double)checkpoint->parameters / 1e9,
             plan_has_mtp(&model->plan) ? " and an MTP head" : "", model->backend->name,
             model->backend->description);
    const Pipeline *pipeline = &model->plan.config.pipeline;
    if (pipeline->task != TASK_GENERATE) {
        log_info("weights %.2f GiB (%s); it %s inputs of up to %d tokens", gib[POOL_WEIGHTS],
                 format_name(checkpoint->format), pipeline_verb(pipeline), cache->budget.context);
        return;
    }
    log_info("weights %.2f GiB (%s), KV %.2f GiB (%s, %d tokens; context %d), %d slots %.2f GiB",
             gib[POOL_WEIGHTS], format_name(checkpoint->format), gib[POOL_PAGES],
             model->plan.kv_type == KV_FP8 ? "fp8" : "f16", cache->budget.pages * PAGE_TOKENS,
             cache->budget.context, cache->budget.slots, gib[POOL_SLOTS]);
}

/* A tower's recipes come last. One whose weights are damaged is left out, unless --mmproj named it.
 */
static bool load_weights(Cache *cache, Checkpoint *checkpoint, Error *error) {
    const Options *options = &cache->service->options;
    Model *model = &cache->model;
    void *pool = model->pools[POOL_WEIGHTS].base;
    Checkpoint text = *checkpoint, tower = *checkpoint;
    while (text.recipes[text.recipe_count - 1].layer == IN_TOWER)
        text.recipe_count--;
    tower.recipes += text.recipe_count;
    tower.recipe_count -= text.recipe_count;
    if (!checkpoint_load(&text, model->backend, pool, options->threads, error))
        return false;
    if (!tower.recipe_count ||
        checkpoint_load(&tower, model->backend, pool, options->threads, error))
        return true;
    if (!checkpoint_give_up_tower(checkpoint, options, error))
        return false;
    model->plan.tower.config = (TowerConfig){0};
    weight_cache_close(cache->weights); /* a later start would take the pool for whole */
    cache->weights = NULL;
    return model->backend->finish(model->backend, error);
}

static bool fill_pools(Cache *cache, Checkpoint *checkpoint, const char *source, Error *error) {
    const Options *options = &cache->service->options;
    Model *model = &cache->model;
    bool is_planned = options_has_several(options)
                          ? plan_share(cache, checkpoint, error)
                          : plan_memory(model, checkpoint, options, &cache->budget, error);
    cache->service->lacks_memory =
        !is_planned || !model_create_pools(model, cache->budget.pages, cache->budget.slots, error);
    if (cache->service->lacks_memory ||
        (cache->budget.pages && !tier_prepare(model, options, error)))
        return false;
    if (config_pools(&model->plan.config))
        model->plan.longest_input = cache->budget.context;
    log_model(cache, checkpoint);
    double start = clock_ms();
    cache->weights = weight_cache_open(model, checkpoint, source, options);
    if (weight_cache_restore(cache->weights)) {
        log_info("loaded in %.1f s, from the weight cache", (clock_ms() - start) / 1000);
        return true;
    }
    if (!load_weights(cache, checkpoint, error))
        return false;
    log_info("loaded in %.1f s", (clock_ms() - start) / 1000);
    weight_cache_save(cache->weights);
    return true;
}

static void describe_images(const Checkpoint *checkpoint, ModelInfo *info) {
    const ImageProcessor *processor = &checkpoint->plan.tower.config.processor;
    _Static_assert(sizeof *processor <= sizeof info->image_processor.bytes, "it is sent whole");
    snprintf(info->no_images, sizeof info->no_images, "%.150s", checkpoint->no_images.text);
    if (!plan_has_tower(&checkpoint->plan))
        return;
    info->image_processor.size = sizeof *processor;
    memcpy(info->image_processor.bytes, processor, sizeof *processor);
    log_info("it takes images of up to %d tokens, with the vision tower in %s",
             processor->max_tokens,
             checkpoint->mmproj ? checkpoint->mmproj->path : "its checkpoint");
}

static bool load(Cache *cache, Error *error) {
    const Options *options = &cache->service->options;
    AUTO_FREE char *folder = checkpoint_locate(options->model, options->revision, error);
    Backend *backend = !folder ? NULL
                       : options_has_several(options)
                           ? shares_open_device(cache->service, &cache->shares, error)
                           : device_open(options->backend, options, error);
    Checkpoint *checkpoint = backend ? checkpoint_open(folder, backend, options, error) : NULL;
    cache->model.backend = backend;
    bool ok = checkpoint && checkpoint_add_tower(checkpoint, folder, backend, options, error) &&
              sharing_choose_kind(backend, options, error) &&
              fill_pools(cache, checkpoint, folder, error);
    if (ok)
        describe_images(checkpoint, &cache->service->hello.model);
    checkpoint_close(checkpoint);
    return ok;
}

/* Serving */

static void describe_model(const Cache *cache, ModelInfo *info) {
    const Model *model = &cache->model;
    const ModelConfig *config = &model->plan.config;
    snprintf(info->backend, sizeof info->backend, "%s", model->backend->name);
    snprintf(info->pci_address, sizeof info->pci_address, "%s", model->backend->gpu.pci_address);
    info->context = cache->budget.context;
    info->vocab_size = config->vocab;
    info->task = config->pipeline.task;
    if (config_pools(config)) {
        info->width = pooling_width(config);
        info->normalized = config->pipeline.normalizes && info->width == config->hidden;
        info->pool_rows = pooling_pass_rows(&cache->service->options, &model->plan, model->backend);
    }
}

static bool serve(Cache *cache, Error *error) {
    Service *service = cache->service;
    admission_publish(service, &cache->model);
    Sharing *sharing = sharing_open(service, &cache->model, error);
    if (!sharing)
        return false;
    LeaseConfig config = {.pages = cache->budget.pages,
                          .slots = cache->budget.slots,
                          .hybrid = cache->model.plan.delta_layers > 0,
                          .reuse = service->options.prefix_cache == SWITCH_ON};
    cache->leases = leases_new(&config, send_lease, cache);
    cache->images = image_ids_new();
    service->before_hello = note_vitals;
    service->hello.has_model = true;
    describe_model(cache, &service->hello.model);
    bool ok = (!cache->budget.pages ||
               tier_start(service->events, cache->leases, &cache->model, &service->options,
                          cache->images, &cache->tier, error)) &&
              service_join(service, handle, cache, error);
    if (ok)
        service_run(service);
    tier_close(cache->tier);
    leases_free(cache->leases);
    image_ids_free(cache->images);
    sharing_close(sharing);
    if (!options_has_several(&service->options)) /* else the other models' workers go on */
        turn_remove(service->options.run_dir);
    return ok;
}

static bool run(Service *service, Error *error) {
    AUTO_FREE Cache *cache = xcalloc(1, sizeof *cache);
    cache->service = service;
    locks_wait_for_pools(service->options.run_dir);
    bool ok = load(cache, error) && serve(cache, error);
    weight_cache_close(cache->weights);
    model_close(&cache->model);
    return ok;
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], PROBE_ARGUMENT) == 0)
        return probe_main(argc - 2, argv + 2);
    return service_main(ROLE_CACHE, argc, argv, run);
}
