#include "budget.h"

#include "base/memory.h"
#include "worker/sizes.h"

enum {
    DEFAULT_CONTEXT = 32768,
    WANTED_CONTEXTS = 4,
    WANTED_SNAPSHOTS = 16,
};

static const double MIB = 1 << 20, GIB = 1 << 30;

/* An estimate of what the processes hold outside the pools. */
static double private_bytes(const Model *model, const Options *options) {
    const ModelConfig *config = &model->plan.config;
    StatePool states = model_states(model);
    /* Five buffers of activations, and as much again for the backend's own copies. */
    double widest = MAX(config->intermediate, model->plan.layers[0].mixer_in.rows);
    double row = 2 * sizeof(float) * (widest + 4.0 * config->hidden);
    double tree_row = row + sizeof(float) * (double)config->vocab +
                      (double)(states.layers * model->backend->trail_row_bytes(&states));
    double context = model->backend->is_host ? 16 * MIB : 640 * MIB; /* of CUDA and cuBLASLt */
    double prefill = context + row * prefill_chunk_rows(options, model->backend);
    double decode =
        context + tree_row * options->max_batch * decode_tree_rows(options, &model->plan);
    double others = context + 32 * MIB + 200.0 * config->vocab; /* cache, gateway, tokenizer */
    return others + options->prefill_workers * prefill + options->decode_workers * decode;
}

bool budget_plan(const Model *model, const Options *options, size_t free_bytes, Budget *budget,
                 Error *error) {
    const ModelPlan *plan = &model->plan;
    int trained = plan->config.max_positions;
    int context = options->context ? options->context : MIN(trained, DEFAULT_CONTEXT);
    if (context > trained)
        return error_set(error, "--context %d is more than the model's %d positions", context,
                         trained);

    KvPool kv = model_kv(model);
    double page = (double)kv_page_bytes(&kv), slot = (double)model_states(model).slot_bytes;
    double weights = (double)plan->weight_bytes, processes = private_bytes(model, options);
    int least_pages = ledger_least_pages(context);
    double least_pools = least_pages * page + LEAST_SLOTS * slot;
    bool capped = options->memory && options->memory < free_bytes;
    double allowed = (double)(capped ? options->memory : free_bytes);
    double room = allowed - weights - processes - least_pools;
    if (room < 0)
        return error_set(error,
                         "the model needs %.2f GiB (weights %.2f, a context of %d tokens %.2f, "
                         "processes %.2f), but %s %.2f GiB; lower --context or choose a smaller "
                         "--quant or model",
                         (allowed - room) / GIB, weights / GIB, context, least_pools / GIB,
                         processes / GIB, capped ? "--memory allows" : "this machine has only",
                         allowed / GIB);

    bool hybrid = plan->delta_layers > 0, reuse = options->prefix_cache == SWITCH_ON;
    int streams = options->max_batch * options->decode_workers + options->prefill_workers;
    int more_pages = (WANTED_CONTEXTS - 1) * least_pages;
    int more_slots = streams + (hybrid && reuse ? WANTED_SNAPSHOTS : 0) - LEAST_SLOTS;
    if (!capped)
        room /= 2; /* leave the machine some */
    double share = MIN(1, room / (more_pages * page + more_slots * slot));
    *budget = (Budget){context,
                       {.pages = least_pages + (int)(share * more_pages),
                        .slots = LEAST_SLOTS + (int)(share * more_slots),
                        .hybrid = hybrid,
                        .reuse = reuse}};
    return true;
}
