#include "worker/budget.h"

#include "base/memory.h"
#include "draft/head.h"
#include "draft/sizes.h"
#include "worker/sizes.h"

enum {
    DEFAULT_CONTEXT = 32768,
    WANTED_CONTEXTS = 4,
    SPARE_SLOTS = 16,
};

static const double MIB = 1 << 20, GIB = 1 << 30;

/* What a driver holds can be known only on a GPU, so these two are generous guesses. */
static const double CUDA_CONTEXT_BYTES = 640 << 20, GRAPH_LAUNCH_BYTES = 4 << 10;

/* The activations of a pass, and the backend's own copies and partial results. A GPU also has
 * cuBLASLt's workspace, a slice of expanded weights, and attention's sums for each of its SMs. */
static double pass_bytes(const Model *model, int rows) {
    const ModelConfig *config = &model->plan.config;
    double widest = MAX(config->intermediate, plan_whole(model->plan.layers[0].mixer_in).rows);
    double row = 2 * sizeof(float) * (widest + 4.0 * config->hidden);
    return rows * row + (model->backend->is_host ? 0 : 160 * MIB);
}

static double decode_bytes(const Model *model, const Options *options) {
    const ModelPlan *plan = &model->plan;
    const Backend *backend = model->backend;
    StatePool states = model_states(model);
    int streams = options->max_batch, pass_rows = decode_pass_rows(options, plan);
    int rows = head_rows(streams, pass_rows), vocab = plan->config.vocab;
    int trail_rows = decode_tree_rows(options, plan) > 1 ? 2 * pass_rows : 0;
    double logits =
        (double)(rows + 2 * pass_rows) * vocab * sizeof(float); /* with a copy, and partial sums */
    double trail = (double)trail_rows * states.layers * (double)backend->trail_row_bytes(&states);
    double stream = (double)vocab * sizeof(Alteration) +
                    (MAX_HEAD_ROWS + 2.0) * plan->config.hidden * sizeof(float);
    int shortlists = decode_shortlists(options, plan);
    size_t shortlist =
        shortlists ? backend->matrix_bytes(plan->head.format, SHORTLIST_ROWS, plan->head.columns)
                   : 0;
    return pass_bytes(model, rows) + logits + trail + streams * stream +
           shortlists * (double)shortlist;
}

Footprints budget_footprints(const Model *model, const Options *options) {
    bool on_gpu = !model->backend->is_host, replays = on_gpu && options->cuda_graphs != SWITCH_OFF;
    double context = on_gpu ? CUDA_CONTEXT_BYTES : 16 * MIB;
    return (Footprints){
        .prefill = {pass_bytes(model, prefill_chunk_rows(options, model->backend)), context},
        .decode = {decode_bytes(model, options),
                   context + (replays ? MAX_REPLAYED_LAUNCHES * GRAPH_LAUNCH_BYTES : 0)},
        .others = {32 * MIB + 200.0 * model->plan.config.vocab, context}};
}

static double whole(Footprint footprint) {
    return footprint.buffers + footprint.driver;
}

static double private_bytes(const Model *model, const Options *options) {
    Footprints each = budget_footprints(model, options);
    return whole(each.others) + options->prefill_workers * whole(each.prefill) +
           options->decode_workers * whole(each.decode);
}

static double page_bytes(const Model *model) {
    KvPool kv = model_kv(model);
    return (double)kv_page_bytes(&kv);
}

bool budget_needs(const Model *model, const Options *options, size_t free_bytes, Needs *needs,
                  Error *error) {
    int trained = model->plan.config.max_positions;
    int context = options->context ? options->context : MIN(trained, DEFAULT_CONTEXT);
    if (context > trained)
        return error_set(error, "--context %d is more than the model's %d positions", context,
                         trained);
    bool capped = options->memory && options->memory < free_bytes;
    *needs = (Needs){.context = context,
                     .weights = (double)model->plan.weight_bytes,
                     .pages = lease_least_pages(context) * page_bytes(model),
                     .slots = LEAST_SLOTS * (double)model_states(model).slot_bytes,
                     .processes = private_bytes(model, options),
                     .allowed = (double)(capped ? options->memory : free_bytes),
                     .capped = capped};
    if (!capped && !model->backend->is_host)
        needs->processes -= CUDA_CONTEXT_BYTES; /* the caller's own is already not free */
    return true;
}

bool budget_plan(const Model *model, const Options *options, size_t free_bytes, Budget *budget,
                 Error *error) {
    Needs needs;
    if (!budget_needs(model, options, free_bytes, &needs, error))
        return false;
    double room = needs.allowed - needs_total(&needs);
    if (room < 0)
        return error_set(error,
                         "the model needs %.2f GiB (weights %.2f, a context of %d tokens %.2f, "
                         "processes %.2f), but %s %.2f GiB; lower --context or choose a smaller "
                         "--quant or model",
                         needs_total(&needs) / GIB, needs.weights / GIB, needs.context,
                         (needs.pages + needs.slots) / GIB, needs.processes / GIB,
                         needs.capped ? "--memory allows" : "this machine has only",
                         needs.allowed / GIB);

    bool hybrid = model->plan.delta_layers > 0, reuse = options->prefix_cache == SWITCH_ON;
    int streams = options->max_batch * options->decode_workers + options->prefill_workers;
    int pages = lease_least_pages(needs.context), more_pages = (WANTED_CONTEXTS - 1) * pages;
    /* A dense model keeps no snapshots, but its slots are tiny, and let more prompts take turns. */
    int more_slots = streams + (hybrid && !reuse ? 0 : SPARE_SLOTS) - LEAST_SLOTS;
    if (!needs.capped)
        room /= 2; /* leave the machine some */
    double slot = (double)model_states(model).slot_bytes;
    double share = MIN(1, room / (more_pages * page_bytes(model) + more_slots * slot));
    *budget = (Budget){needs.context, pages + (int)(share * more_pages),
                       LEAST_SLOTS + (int)(share * more_slots)};
    return true;
}
