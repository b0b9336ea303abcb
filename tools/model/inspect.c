/* `coppice inspect`: a model's formats, and the memory that serving it would take. */
#include <string.h>

#include "../cli/command.h"
#include "../cli/terminal.h"
#include "../hub/download.h"
#include "../hub/preflight.h"
#include "base/memory.h"
#include "checkpoint/hub_cache.h"
#include "engine/budget.h"
#include "engine/shares.h"
#include "engine/sizes.h"
#include "model/device.h"
#include "model/tower_files.h"
#include "model/traffic.h"

enum { LABEL_BYTES = 48, LIST_WIDTH = 56, MAX_LISTED = 24 };

static const double GIB = 1 << 30;

/* The formats of the matrices, with layers that are alike shown once */

typedef struct {
    struct {
        char name[24], label[LABEL_BYTES];
    } matrices[MAX_LISTED];
    int count;
    bool has_kv_scales, shown;
    double bytes;
} LayerSummary;

/* "self_attn.q_proj.weight" is q, "linear_attn.in_proj_z.weight" is z, and
 * "mlp.experts.*.up_proj.weight" is experts.up. BERT calls most of its matrices "dense". */
static void shorten(TensorUse use, const char *name, char *out, size_t size) {
    const char *dense = strstr(name, ".dense.");
    if (dense) {
        snprintf(out, size, "%.*s", (int)(dense - name), name);
        return;
    }
    const char *end = strrchr(name, '.'), *dot = memrchr(name, '.', end - name);
    const char *start = use == AS_EMBEDDING ? "embedding"
                        : use == AS_HEAD    ? "head"
                        : use == AS_ROUTER  ? "router"
                        : dot               ? dot + 1
                                            : name;
    static const char *const skipped[] = {"in_proj_", "per_layer_"};
    for (size_t i = 0; i < COUNT_OF(skipped); i++)
        if (strncmp(start, skipped[i], strlen(skipped[i])) == 0)
            start += strlen(skipped[i]);
    const char *owner = strchr(name, '*')               ? "experts."
                        : strstr(name, "shared_expert") ? "shared."
                        : strstr(name, "per_layer")     ? "per_layer."
                                                        : "";
    snprintf(out, size, "%s%.*s", owner, (int)strcspn(start, "_."), start);
}

static void write_label(const StoredMatrix *source, const Weight *weight, char *label) {
    const char *held = format_name(weight->format);
    int bits = weight->format == FORMAT_NVFP4 ? 4 : 8;
    char widths[16] = "";
    bool is_converted = source->format != weight->format;
    if (format_has_row_scales(weight->format) && !(is_converted && weight->wide_input))
        snprintf(widths, sizeof widths, " W%dA%d", bits, weight->wide_input ? 16 : bits);
    if (is_converted)
        snprintf(label, LABEL_BYTES, "%s -> %s%s", format_name(source->format), held, widths);
    else
        snprintf(label, LABEL_BYTES, "%s%s%s", held, widths, weight->order_at ? " act-order" : "");
}

/* For a tower, which has too many matrices to name. */
static void add_label(LayerSummary *summary, const Recipe *recipe) {
    char label[LABEL_BYTES];
    write_label(recipe->sources, &recipe->weight, label);
    for (int i = 0; i < summary->count; i++)
        if (strcmp(summary->matrices[i].label, label) == 0)
            return;
    if (summary->count == MAX_LISTED)
        return;
    snprintf(summary->matrices[summary->count].name, sizeof summary->matrices->name, "matrices");
    memcpy(summary->matrices[summary->count++].label, label, sizeof label);
}

static void summarise(const Checkpoint *checkpoint, LayerSummary *layers) {
    const ModelPlan *plan = &checkpoint->plan;
    const Recipe *end = checkpoint->recipes + checkpoint->recipe_count;
    for (const Recipe *recipe = checkpoint->recipes; recipe < end; recipe++) {
        LayerSummary *layer = &layers[recipe->layer];
        uint64_t next = recipe + 1 < end ? recipe[1].weight.offset : plan->weight_bytes;
        layer->bytes += (double)(next - recipe->weight.offset);
        if (recipe->layer == IN_TOWER && recipe_is_matrix(recipe))
            add_label(layer, recipe);
        for (int i = 0;
             recipe->layer != IN_TOWER && recipe_is_matrix(recipe) && i < recipe->source_count;
             i++, layer->count++) {
            REQUIRE(layer->count < MAX_LISTED);
            shorten(recipe->uses[i], recipe->names[i], layer->matrices[layer->count].name,
                    sizeof layer->matrices->name);
            write_label(&recipe->sources[i], &recipe->weight, layer->matrices[layer->count].label);
        }
    }
    for (int i = 0; i < plan->layer_count; i++) {
        const LayerPlan *layer = &plan->layers[i];
        layers[i].has_kv_scales = !layer->is_delta && !plan->config.is_encoder &&
                                  (layer->key_scale != 1 || layer->value_scale != 1);
    }
}

static void print_amount(double bytes, const char *what) {
    printf("%8.2f GiB  %s\n", bytes / GIB, what);
}

/* A line for each label, with all that has it. */
static void print_group(const char *title, double bytes, const LayerSummary *layer) {
    print_amount(bytes, title);
    for (int i = 0; i < layer->count; i++) {
        const char *label = layer->matrices[i].label;
        int first = 0;
        while (strcmp(layer->matrices[first].label, label) != 0)
            first++;
        if (first < i)
            continue;
        printf("%14s  %-22s", "", label);
        for (int other = i; other < layer->count; other++)
            if (strcmp(layer->matrices[other].label, label) == 0)
                printf(" %s", layer->matrices[other].name);
        putchar('\n');
    }
    if (layer->has_kv_scales)
        printf("%14s  with KV scales\n", "");
}

static bool are_alike(const LayerSummary *a, const LayerSummary *b) {
    return a->has_kv_scales == b->has_kv_scales &&
           memcmp(a->matrices, b->matrices, sizeof a->matrices) == 0;
}

/* Layer `first`, and the later ones that are like it. */
static void print_alike(const ModelConfig *config, LayerSummary *layers, int first) {
    AUTO(buffer_free) Buffer runs = {0};
    int count = 0;
    size_t line_start = 0;
    for (int i = first; i < config->layers; i++) {
        if (!are_alike(&layers[first], &layers[i]))
            continue;
        int start = i;
        while (i + 1 < config->layers && are_alike(&layers[first], &layers[i + 1]))
            layers[++i].shown = true;
        layers[start].shown = true;
        bool wraps = runs.length - line_start > LIST_WIDTH;
        if (wraps)
            line_start = runs.length;
        buffer_printf(&runs, "%s%*s%d",
                      !count  ? ""
                      : wraps ? ",\n"
                              : ", ",
                      wraps ? 18 : 0, "", start);
        if (i > start)
            buffer_printf(&runs, "-%d", i);
        count += i + 1 - start;
    }
    AUTO_FREE char *title =
        xasprintf("%d %s layer%s: %s", count, config->is_delta[first] ? "DeltaNet" : "attention",
                  count == 1 ? "" : "s", runs.data);
    print_group(title, count * layers[first].bytes, &layers[first]);
}

static void print_layers(const Checkpoint *checkpoint) {
    const ModelConfig *config = &checkpoint->plan.config;
    LayerSummary *all = xcalloc(config->layers + 3, sizeof *all), *layers = all - IN_TOWER;
    summarise(checkpoint, layers);
    print_group(!checkpoint->plan.head.rows ? "embedding"
                : config->tied_embeddings && checkpoint->plan.head.rows > 1
                    ? "embedding, which is also the head"
                    : "embedding and head",
                layers[NO_LAYER].bytes, &layers[NO_LAYER]);
    for (int i = 0; i < config->layers; i++)
        if (!layers[i].shown)
            print_alike(config, layers, i);
    if (plan_has_mtp(&checkpoint->plan))
        print_group("MTP head", layers[config->layers].bytes, &layers[config->layers]);
    if (plan_has_tower(&checkpoint->plan))
        print_group("vision tower", layers[IN_TOWER].bytes, &layers[IN_TOWER]);
    free(all);
}

/* The command */

/* A token looks up one row of the embedding, and multiplies by the head. */
static void print_active(const ModelPlan *plan) {
    double active = traffic_row_flops(plan) / 2 + (double)weight_parameters(plan->head);
    printf("A token takes %d of %d experts, multiplies by %.2fB parameters, and reads %.2f GiB\n",
           plan->config.chosen_experts, plan->config.experts, active / 1e9,
           (double)traffic_of_pass(plan, 0).weights / GIB);
}

static void print_pipeline(const ModelConfig *config) {
    const Pipeline *pipeline = &config->pipeline;
    if (pipeline->task == TASK_EMBED)
        printf("It embeds: %d dimensions, %s pooling, %snormalised\n", pooling_width(config),
               pooling_name(pipeline->pooling), pipeline->normalizes ? "" : "not ");
    else if (pipeline->reads_logits)
        printf("It reranks, by the logits of tokens %d and %d\n", pipeline->yes, pipeline->no);
    else
        puts("It reranks, by a classifier");
}

static void print_vision(const Checkpoint *checkpoint) {
    const TowerConfig *tower = &checkpoint->plan.tower.config;
    if (tower->layers)
        printf("It takes images of up to %d tokens, through a vision tower of %d layers\n",
               tower->processor.max_tokens, tower->layers);
    else if (checkpoint->no_images.text[0])
        printf("It takes no images: %s\n", checkpoint->no_images.text);
}

static void print_model(const char *path, const Checkpoint *checkpoint) {
    const ModelPlan *plan = &checkpoint->plan;
    terminal_write(stdout, path, strlen(path));
    printf("\n%s with %.2fB parameters, %d layers%s and %d positions\n", plan->config.type,
           (double)checkpoint->parameters / 1e9, plan->config.layers,
           plan_has_mtp(plan) ? ", an MTP head" : "", plan->config.max_positions);
    if (plan->config.experts)
        print_active(plan);
    if (config_pools(&plan->config))
        print_pipeline(&plan->config);
    print_vision(checkpoint);
    putchar('\n');
}

static void print_needs(const Model *model, const Options *options, const Needs *needs) {
    bool pools = config_pools(&model->plan.config);
    printf("\nMemory for %s %d tokens, on %s (%s)\n", pools ? "inputs of up to" : "a context of",
           needs->context, model->backend->name, model->backend->description);
    print_amount(needs->weights, "weights");
    if (!pools)
        print_amount(needs->pages,
                     model->plan.kv_type == KV_FP8 ? "KV cache (fp8)" : "KV cache (f16)");
    if (model->plan.delta_layers)
        print_amount(needs->slots, "recurrent state, and one snapshot");
    print_amount(needs->processes, "processes, by estimate");
    print_amount(needs_total(needs), "needed");
    print_amount(needs->allowed, !needs->capped                 ? "free here"
                                 : options_has_several(options) ? "its share"
                                                                : "allowed by --memory");
}

static bool weigh(const Model *model, const Options *options, size_t free_bytes, Error *error) {
    Needs needs;
    Budget budget;
    if (!budget_needs(model, options, free_bytes, &needs, error))
        return false;
    print_needs(model, options, &needs);
    if (!budget_plan(model, options, free_bytes, &budget, error))
        return false;
    if (config_pools(&model->plan.config))
        puts("\nIt fits.");
    else
        printf("\nIt fits. A server would make room for %d tokens of KV and %d slots.\n",
               budget.pages * PAGE_TOKENS, budget.slots);
    return true;
}

/* What a Jetson of each size would choose. The backend is made to pass for that board's GPU, whose
 * weights take about the same room. `tower` is as it was before any choice. */
static void print_boards(Model *model, Checkpoint *checkpoint, const TowerConfig *tower,
                         const Options *given) {
    static const double FIRMWARE_SHARE = 0.05, SYSTEM_BYTES = 1.5 * (1 << 30);
    static const GpuFacts orin = {.major = 8, .integrated = true, .l2_bytes = 4 << 20},
                          thor = {.major = 11, .integrated = true, .l2_bytes = 32 << 20};
    Backend *backend = model->backend;
    const Backend real = *backend;
    log_configure("inspect", LOG_ERROR);
    puts("\nOn a Jetson that runs nothing else, by estimate");
    for (int size = 8; size <= 128; size *= 2) {
        backend->is_host = false;
        backend->gpu = size == 128 ? thor : orin;
        double driver = budget_allowance(backend, 0, 0).bytes;
        size_t free_bytes = (size_t)(size * GIB * (1 - FIRMWARE_SHARE) - SYSTEM_BYTES - driver);
        Options options = *given;
        options.memory = 0;
        checkpoint->plan.tower.config = *tower;
        Needs needs;
        Error error;
        if (!budget_settle(model, checkpoint, &options, free_bytes, &error) ||
            !budget_needs(model, &options, free_bytes, &needs, &error))
            break;
        printf("%8d GB   %s %s with %d tokens%s, in %.1f GiB\n", size,
               needs_total(&needs) <= needs.allowed ? "fits as" : "too small even for",
               format_name(checkpoint->format), needs.context,
               tower->layers && !plan_has_tower(&model->plan) ? " and no images" : "",
               (needs_total(&needs) + driver) / GIB);
    }
    backend->is_host = real.is_host;
    backend->gpu = real.gpu;
    log_configure("inspect", given->log_level);
}

static bool inspect_path(const char *path, bool is_hollow, bool with_boards, Options *options,
                         Error *error) {
    const Options given = *options;
    AUTO_FREE Model *model = xcalloc(1, sizeof *model);
    Backend *backend = model->backend = device_open(options->backend, options, error);
    Checkpoint *checkpoint = backend ? (is_hollow ? checkpoint_open_hollow
                                                  : checkpoint_open)(path, backend, options, error)
                                     : NULL;
    bool ok = checkpoint && checkpoint_add_tower(checkpoint, path, backend, options, error);
    size_t free_bytes = ok ? backend->free_bytes(backend) : 0;
    TowerConfig tower = ok ? checkpoint->plan.tower.config : (TowerConfig){0};
    ok = ok && budget_settle(model, checkpoint, options, free_bytes, error);
    if (ok) {
        print_model(is_hollow ? file_path("%s, not downloaded", options->model).text : path,
                    checkpoint);
        print_layers(checkpoint);
        ok = weigh(model, options, free_bytes, error);
        if (with_boards)
            print_boards(model, checkpoint, &tower, &given);
    }
    fflush(stdout);
    checkpoint_close(checkpoint);
    model_close(model);
    return ok;
}

static bool inspect(Options *options, bool is_alone, Error *error) {
    AUTO_FREE char *path = checkpoint_locate(options->model, options->revision, error);
    if (path)
        return inspect_path(path, false, is_alone, options, error);
    if (!is_alone || file_exists(options->model) || hub_is_offline())
        return false;
    AUTO(preview_close) Preview preview = {0};
    return preview_fetch(&preview, options->model, options->revision, error) &&
           (inspect_path(preview.path, true, true, options, error) ||
            preflight_reword(options->model, preview.path, error));
}

/* Each within the share that a server would give it. */
static bool inspect_several(Options *options, Error *error) {
    Backend *backend = device_open(options->backend, options, error);
    if (!backend)
        return false;
    Shares shares;
    bool ok = shares_divide(backend, options, backend->free_bytes(backend), &shares, error);
    backend->close(backend);
    for (int i = 0; ok && i < options->model_count; i++) {
        ModelSetup setup;
        model_setup(&setup, options, i);
        Options held = shares_apply(&shares, &setup.options);
        fputs(i ? "\n" : "", stdout);
        ok = inspect(&held, false, error) || error_wrap(error, "%s", options_name_at(options, i));
        if (ok && shares.swapped >> i & 1)
            puts("It would take turns in memory with another model.");
    }
    return ok;
}

Status inspect_command(int count, char **arguments, Error *error) {
    Options options;
    const char *model = NULL;
    Syntax syntax = {
        "coppice inspect MODEL [options]", .operand = &model, .options = &options,
        .takes_models = true,
        .epilogue =
            "Shows the format of each layer, the memory needed, and whether it fits here. It "
            "reads\nheaders only, and takes the options of `coppice serve`, such as --context, "
            "--quant,\n--kv-dtype, --memory and --backend."};
    if (!command_parse(&syntax, count, arguments, error))
        return STATUS_USAGE;
    bool has_several = !model && options_has_several(&options);
    if (!has_several)
        options_keep_first(&options);
    if (!(options.model = model ?: options.model))
        return usage_error(error, "name a model: a folder, a GGUF file, or a Hugging Face name");
    log_configure("inspect", options.log_level);
    bool ok = has_several ? inspect_several(&options, error) : inspect(&options, true, error);
    return ok ? STATUS_OK : STATUS_FAILED;
}
