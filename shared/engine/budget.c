#include "engine/budget.h"

#include <unistd.h>

#include "base/memory.h"
#include "engine/head.h"
#include "engine/sizes.h"
#include "engine/vision.h"
#include "model/forward.h"
#include "model/tower_files.h"

enum {
    DEFAULT_CONTEXT = 32768,
    DEFAULT_POOLING_CONTEXT = 8192,
    LEAST_CONTEXT = 4096, /* that is chosen unasked */
    CONTEXT_STEP = 1024,
    WANTED_CONTEXTS = 4,
    SPARE_SLOTS = 16,
};

static const double MIB = 1 << 20, GIB = 1 << 30;

/* Of the free memory, what more exact weights may not take from the pools and the machine. */
static const double HEADROOM = 1.0 / 16;

/* What a driver holds can be known only on a GPU, so these two are generous guesses. */
static const double CUDA_CONTEXT_BYTES = 640 << 20, GRAPH_LAUNCH_BYTES = 4 << 10;

/* Where prefill may take cuBLASLt's terms and cuDNN's attention: the latter's copy of the entries,
 * a guess at its code, and the operands of both. */
static double library_bytes(const Backend *backend, int rows) {
    const GpuFacts *gpu = &backend->gpu;
    return gpu_outruns_mma(gpu) ? 4.0 * (double)gpu->l2_bytes + 256 * MIB + rows * MIB / 12 : 0;
}

/* The activations of a pass, and the backend's own copies and partial results. A GPU also has
 * cuBLASLt's workspace, a slice of expanded weights, and attention's sums for each of its SMs,
 * of which a Jetson has few. */
static double pass_bytes(const Model *model, int rows) {
    const ModelPlan *plan = &model->plan;
    double layer_inputs = plan->networks[NETWORK_TARGET].layer_embedding.columns;
    double widest = MAX(plan->config.intermediate, layer_inputs);
    for (const LayerPlan *layer = plan->layers; layer < plan->layers + plan->layer_count; layer++)
        widest = MAX(widest, MAX(plan_whole(layer->qkv_proj).rows, layer->mlp_out.columns));
    double row = sizeof(float) * (2 * (widest + 4.0 * plan->config.hidden) + layer_inputs);
    const Backend *backend = model->backend;
    return rows * row + (double)forward_experts_bytes(model, rows) +
           (backend->is_host          ? 0
            : backend->gpu.integrated ? 64
                                      : 160) *
               MIB;
}

static double decode_bytes(const Model *model, const Options *options) {
    const ModelPlan *plan = &model->plan;
    const Backend *backend = model->backend;
    StatePool states = model_states(model);
    int streams = decode_streams(options, backend);
    int pass_rows = decode_pass_rows(options, plan, backend);
    int rows = head_rows(streams, pass_rows), vocab = plan->config.vocab;
    int tree_state_rows = decode_tree_rows(options, plan) > 1 ? 2 * pass_rows : 0;
    double logits =
        (double)(rows + 2 * pass_rows) * vocab * sizeof(float); /* with a copy, and partial sums */
    double tree_state =
        (double)tree_state_rows * states.layers * (double)backend->tree_state_row_bytes(&states);
    double stream = (double)vocab * sizeof(Alteration) +
                    (MAX_HEAD_ROWS + 2.0) * plan->config.hidden * sizeof(float);
    int draft_vocabs = decode_draft_vocabs(options, plan, backend);
    size_t draft_vocab = draft_vocabs ? backend->matrix_bytes(plan->head.format, DRAFT_VOCAB_ROWS,
                                                              plan->head.columns)
                                      : 0;
    return pass_bytes(model, rows) + logits + tree_state + streams * stream +
           draft_vocabs * (double)draft_vocab;
}

/* One --context serves all the models of a server, so it only lowers a checkpoint's own limit. */
static int longest_input(const ModelPlan *plan, const Options *options) {
    const ModelConfig *config = &plan->config;
    int limit = MIN(config->pipeline.max_tokens ?: INT_MAX, config->max_positions);
    return plan->longest_input ?: MIN(options->context ?: DEFAULT_POOLING_CONTEXT, limit);
}

static double page_bytes(const Model *model) {
    KvPool kv = model_kv(model);
    return (double)kv_page_bytes(&kv);
}

/* A pooler's pass, its batch, and its own pages. */
static double pooling_bytes(const Model *model, const Options *options) {
    int longest = longest_input(&model->plan, options);
    return pass_bytes(model, pooling_most_rows(options, &model->plan, model->backend, longest)) +
           8 * MIB + lease_least_pages(longest) * page_bytes(model);
}

Footprints budget_footprints(const Model *model, const Options *options) {
    bool on_gpu = !model->backend->is_host, replays = on_gpu && options->cuda_graphs != SWITCH_OFF;
    double context = on_gpu ? CUDA_CONTEXT_BYTES : 16 * MIB;
    /* A GPU pads DeltaNet's scratch for each prompt of a pass, by up to 64 rows. */
    StatePool states = model_states(model);
    double padding =
        on_gpu ? MAX_PREFILL_BATCH * 64.0 * (double)delta_channels(&states) * sizeof(float) : 0;
    int chunk_rows = prefill_chunk_rows(options, &model->plan, model->backend);
    Footprint others = {32 * MIB + 200.0 * model->plan.config.vocab, context};
    if (config_pools(&model->plan.config))
        return (Footprints){.prefill = {pooling_bytes(model, options),
                                        context + library_bytes(model->backend, chunk_rows)},
                            .others = others};
    double vision = plan_has_tower(&model->plan) ? (double)vision_bytes(model, chunk_rows) : 0;
    /* A GPU has partial sums too. */
    double logits = (1.0 + on_gpu) * scored_rows_at_once(&model->plan.config) *
                    model->plan.config.vocab * sizeof(float);
    return (Footprints){
        .prefill = {pass_bytes(model, chunk_rows) + padding + vision + logits,
                    context + (replays ? MAX_PREFILL_LAUNCHES * GRAPH_LAUNCH_BYTES : 0) +
                        library_bytes(model->backend, chunk_rows)},
        .decode = {decode_bytes(model, options),
                   context + (replays ? MAX_REPLAYED_LAUNCHES * GRAPH_LAUNCH_BYTES : 0)},
        .others = others};
}

static double whole(Footprint footprint) {
    return footprint.buffers + footprint.driver;
}

static double private_bytes(const Model *model, const Options *options) {
    Footprints each = budget_footprints(model, options);
    return whole(each.others) + options->prefill_workers * whole(each.prefill) +
           options->decode_workers * whole(each.decode);
}

/* A Jetson's driver keeps memory that was freed, and the kernel counts it as used. So there
 * --memory is believed, unless it is more than the board has. */
static bool memory_option_holds(const Backend *backend, uint64_t memory, size_t free_bytes) {
    uint64_t installed = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    return memory && (memory < free_bytes || (backend->gpu.integrated && memory < installed));
}

Allowance budget_allowance(const Backend *backend, uint64_t memory, size_t free_bytes) {
    if (memory_option_holds(backend, memory, free_bytes))
        return (Allowance){(double)memory, (double)memory, true};
    double bytes = (double)free_bytes + (backend->is_host ? 0 : CUDA_CONTEXT_BYTES);
    return (Allowance){bytes, bytes * (1 - HEADROOM), false};
}

double budget_room(const Allowance *allowance, double needed) {
    return (allowance->bytes - needed) / (allowance->capped ? 1 : 2); /* leave the machine some */
}

/* Beyond the least. An attention-only model keeps no snapshots, but its slots are tiny, and let
 * more prompts take turns. */
static Budget spare_of(const Model *model, const Options *options, int context) {
    if (config_pools(&model->plan.config))
        return (Budget){0};
    bool hybrid = model->plan.delta_layers > 0, reuse = options->prefix_cache == SWITCH_ON;
    int streams = decode_streams(options, model->backend) * options->decode_workers +
                  options->prefill_workers;
    return (Budget){.pages = (WANTED_CONTEXTS - 1) * lease_least_pages(context),
                    .slots = streams + (hybrid && !reuse ? 0 : SPARE_SLOTS) - LEAST_SLOTS};
}

double budget_spare_bytes(const Model *model, const Options *options, int context) {
    Budget spare = spare_of(model, options, context);
    return spare.pages * page_bytes(model) + spare.slots * (double)model_states(model).slot_bytes;
}

bool budget_needs(const Model *model, const Options *options, size_t free_bytes, Needs *needs,
                  Error *error) {
    int trained = model->plan.config.max_positions;
    int context = options->context ? options->context : MIN(trained, DEFAULT_CONTEXT);
    bool pools = config_pools(&model->plan.config);
    context = pools ? longest_input(&model->plan, options) : context;
    if (context > trained)
        return error_set(error, "--context %d is more than the model's %d positions", context,
                         trained);
    bool capped = memory_option_holds(model->backend, options->memory, free_bytes);
    *needs = (Needs){.context = context,
                     .weights = (double)model->plan.weight_bytes,
                     .pages = pools ? 0 : lease_least_pages(context) * page_bytes(model),
                     .slots = pools ? 0 : LEAST_SLOTS * (double)model_states(model).slot_bytes,
                     .processes = private_bytes(model, options),
                     .allowed = (double)(capped ? options->memory : free_bytes),
                     .capped = capped};
    if (!capped && !model->backend->is_host)
        needs->processes -= CUDA_CONTEXT_BYTES; /* the caller's own is already not free */
    return true;
}

static bool plan_as(Model *model, Checkpoint *checkpoint, const Options *options, size_t free_bytes,
                    Needs *needs, Error *error) {
    if (!checkpoint_replan(checkpoint, model->backend, options, error))
        return false;
    model->plan = checkpoint->plan;
    return budget_needs(model, options, free_bytes, needs, error);
}

/* What grows with the context: the pool's pages, or those and the rows of each pooler. */
static double context_bytes(const Model *model, const Options *options, int context) {
    Options with = *options;
    with.context = context;
    return config_pools(&model->plan.config) ? private_bytes(model, &with)
                                             : lease_least_pages(context) * page_bytes(model);
}

static int longest_context(const Model *model, const Options *options, const Needs *needs) {
    int context = needs->context;
    double room = needs->allowed - needs_total(needs) + context_bytes(model, options, context);
    while (context > LEAST_CONTEXT && context_bytes(model, options, context) > room)
        context = (context - 1) / CONTEXT_STEP * CONTEXT_STEP;
    return context;
}

static bool settle(Model *model, Checkpoint *checkpoint, Options *options, size_t free_bytes,
                   Error *error) {
    /* Each is more exact than Q4_K_M, and NVFP4 is not. */
    static const struct {
        Quant quant;
        const char *name;
    } formats[] = {{QUANT_Q8, "q8"}, {QUANT_Q6, "q6"}, {QUANT_Q5, "q5"}};
    bool chooses = options->quant == QUANT_AUTO && !checkpoint_is_quantised(checkpoint);
    Needs needs;
    size_t rank = 0;
    double widest = 0;
    for (;; rank++) {
        options->quant = chooses ? formats[rank].quant : options->quant;
        if (!plan_as(model, checkpoint, options, free_bytes, &needs, error))
            return false;
        widest = MAX(widest, needs_total(&needs));
        if (!chooses || rank + 1 == COUNT_OF(formats) ||
            needs_total(&needs) <= needs.allowed * (needs.capped ? 1 : 1 - HEADROOM))
            break;
    }
    options->context =
        options->context ? options->context : longest_context(model, options, &needs);

    if (needs.allowed > (double)free_bytes)
        log_warning("--memory allows %.2f GiB, though only %.2f seem free", needs.allowed / GIB,
                    (double)free_bytes / GIB);
    if (rank > 0)
        log_info(
            "--quant auto takes %s, since q8 would need %.2f GiB, too much of the %.2f there are",
            formats[rank].name, widest / GIB, needs.allowed / GIB);
    if (options->context < needs.context)
        log_warning(
            "the context is cut to %d tokens, since %d would need %.2f GiB and there are %.2f",
            options->context, needs.context, needs_total(&needs) / GIB, needs.allowed / GIB);
    return true;
}

bool budget_least(Model *model, Checkpoint *checkpoint, const Options *options, size_t free_bytes,
                  Needs *needs, Error *error) {
    const ModelConfig *config = &checkpoint->plan.config;
    Options least = *options;
    if (!options->context)
        least.context = MIN(LEAST_CONTEXT, config->max_positions);
    if (options->quant == QUANT_AUTO && !checkpoint_is_quantised(checkpoint))
        least.quant = QUANT_Q5;
    return plan_as(model, checkpoint, &least, free_bytes, needs, error);
}

bool budget_settle(Model *model, Checkpoint *checkpoint, Options *options, size_t free_bytes,
                   Error *error) {
    if (!plan_has_tower(&checkpoint->plan) || options->mmproj ||
        options_was_given(options, "max-image-tokens"))
        return settle(model, checkpoint, options, free_bytes, error);
    TowerConfig tower = checkpoint->plan.tower.config;
    checkpoint_drop_tower(checkpoint, "");
    Needs needs;
    if (!settle(model, checkpoint, options, free_bytes, error))
        return false;
    checkpoint->plan.tower.config = tower;
    if (!plan_as(model, checkpoint, options, free_bytes, &needs, error))
        return false;
    if (needs_total(&needs) <= needs.allowed)
        return true;
    checkpoint_drop_tower(checkpoint, "the text model leaves no memory for its vision tower; give "
                                      "--max-image-tokens to make room for that");
    log_warning("serving text only: %s", checkpoint->no_images.text);
    return plan_as(model, checkpoint, options, free_bytes, &needs, error);
}

/* Once settled, QUANT_AUTO means a quantised checkpoint. */
static const char *smaller_quant(const ModelPlan *plan, Quant quant) {
    const LayerPlan *layer = plan->layers;
    Format format = (layer->is_sparse ? layer->experts_out : layer->mlp_out).format;
    if (format == FORMAT_F32 || format == FORMAT_F16 || format == FORMAT_BF16)
        return ", or --quant q8";
    return quant == QUANT_AUTO || quant == QUANT_NVFP4
               ? ""
               : ", or --quant nvfp4, which is less accurate than Q4_K_M";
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
                         "processes %.2f), but %s %.2f GiB; try a lower --context or a smaller "
                         "model%s%s",
                         needs_total(&needs) / GIB, needs.weights / GIB, needs.context,
                         (needs.pages + needs.slots) / GIB, needs.processes / GIB,
                         !needs.capped ? "this machine has only"
                         : options_has_several(options)
                             ? "its share, set when the server started, is"
                             : "--memory allows",
                         needs.allowed / GIB, smaller_quant(&model->plan, options->quant),
                         model->backend->gpu.integrated && !needs.capped
                             ? ". If more is free, say how much with --memory"
                             : "");

    if (config_pools(&model->plan.config)) {
        *budget = (Budget){.context = needs.context};
        return true;
    }
    Budget spare = spare_of(model, options, needs.context);
    room = budget_room(&(Allowance){needs.allowed, .capped = needs.capped}, needs_total(&needs));
    double share = MIN(1, room / budget_spare_bytes(model, options, needs.context));
    *budget = (Budget){needs.context, lease_least_pages(needs.context) + (int)(share * spare.pages),
                       LEAST_SLOTS + (int)(share * spare.slots)};
    return true;
}
