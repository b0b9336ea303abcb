#include "model/recipe.h"

#include <math.h>
#include <stdio.h>

#include "base/file.h"
#include "base/floats.h"
#include "base/memory.h"
#include "checkpoint/stored.h"
#include "model/tower_type.h"
#include "model/traffic.h"

enum { WEIGHT_ALIGNMENT = 256 };

/* After its first error a planner does nothing, so that a plan reads as a plain list. */
struct Planner {
    Checkpoint *checkpoint;
    Container *container; /* NULL for random weights */
    ModelPlan *plan;
    const Backend *backend;
    bool narrows_all; /* activations, whatever the checkpoint was made for */
    bool is_first;    /* of the checkpoint's plans */
    bool has_key_scale[MAX_PLAN_LAYERS];
    bool failed;
    Error *error;

    /* Of the tensors that follow */
    Quant quant; /* for those of 16 bits */
    NetworkIndex network;
    int layer;
    char prefix[PREFIX_BYTES]; /* of their names */
};

/* Names */

bool planner_is_gguf(const Planner *planner) {
    return planner->container && planner->container->gguf;
}

static TensorName name_of(const Planner *planner, const TensorRow *row) {
    return tensor_name("%s%s", planner->prefix, planner_is_gguf(planner) ? row->gguf : row->name);
}

static const Tensor *find_row(const Planner *planner, const TensorRow *row) {
    const Tensor *tensor = container_find(planner->container, name_of(planner, row).text);
    return tensor || !planner_is_gguf(planner) || !row->gguf_else
               ? tensor
               : container_find(planner->container, row->gguf_else);
}

const Tensor *planner_find(const Planner *planner, const char *name) {
    TensorName whole = tensor_name("%s%s", planner->prefix, name);
    return planner->container ? container_find(planner->container, whole.text) : NULL;
}

void planner_leave_out(Planner *planner, const char *const *beginnings) {
    for (; planner->container && *beginnings; beginnings++)
        container_leave_out(planner->container,
                            tensor_name("%s%s", planner->prefix, *beginnings).text);
}

float planner_factor(Planner *planner, const TensorRow *row) {
    StoredMatrix stored = {.rows = 1, .columns = 1};
    float factor = 1;
    if (planner->container && !planner->failed && (stored.codes = find_row(planner, row)))
        planner->failed =
            !container_describe(planner->container, &stored, planner->error) ||
            !tensor_read(stored.codes, 0, 1, &factor, planner->error) ||
            !(factor || tensor_refuse(stored.codes, planner->error, "it must not be 0"));
    return factor;
}

TensorName recipe_name(const Recipe *recipe, int source, int expert) {
    const char *leaf = recipe->names[source], *star = strchr(leaf, '*');
    if (!star)
        return tensor_name("%s%s", recipe->prefix, leaf);
    return tensor_name("%s%.*s%d%s", recipe->prefix, (int)(star - leaf), leaf, expert, star + 1);
}

/* GGUF numbers its blocks through all the networks, and puts all of a drafter in its block. */
static void enter_layer(Planner *planner, int layer) {
    planner->layer = layer;
    if (planner_is_gguf(planner) && layer == NO_LAYER)
        planner->prefix[0] = '\0';
    else if (planner_is_gguf(planner))
        snprintf(planner->prefix, sizeof planner->prefix, "blk.%d.", layer);
}

bool planner_enter(Planner *planner, const char *const *prefixes, const TensorRow *row) {
    enter_layer(planner,
                planner->network == NETWORK_TARGET ? NO_LAYER : planner->plan->layer_count);
    if (!planner->container || planner_is_gguf(planner))
        return !planner->container || find_row(planner, row);
    for (; *prefixes; prefixes++) {
        snprintf(planner->prefix, sizeof planner->prefix, "%s", *prefixes);
        if (find_row(planner, row))
            return true;
    }
    return false;
}

/* Sources */

static bool require(const Planner *planner, const Tensor *tensor, const char *name) {
    return tensor ||
           error_set(planner->error, "%s: tensor %s is missing", planner->container->path, name);
}

/* One tensor that holds the rows of the sources [first, end), and in a stack for each expert.
 * `layout` is NULL, or the row that says how. */
static bool describe_joined(Planner *planner, const Tensor *joined, const TensorRow *layout,
                            Recipe *recipe, int first, int end) {
    StoredMatrix whole = {.codes = joined,
                          .columns = recipe->weight.columns,
                          .experts = recipe->weight.experts,
                          .is_transposed = layout && layout->is_transposed};
    for (int i = first; i < end; i++)
        whole.rows += recipe->sources[i].rows;
    if (!container_describe(planner->container, &whole, planner->error))
        return false;
    whole.row_step = layout && layout->alternates ? end - first : 0;
    for (int i = first; i < end; i++) {
        whole.rows = recipe->sources[i].rows;
        recipe->sources[i] = whole;
        for (int expert = 0; recipe->experts[i] && expert < whole.experts; expert++)
            recipe->experts[i][expert] = stored_expert(&whole, expert);
        whole.first_row += whole.row_step ? 1 : whole.rows;
    }
    return true;
}

static bool describe_apart(Planner *planner, const TensorRow *row, Recipe *recipe, int source) {
    if (!recipe->weight.experts || planner_is_gguf(planner)) {
        const Tensor *tensor = find_row(planner, row);
        return require(planner, tensor, name_of(planner, row).text) &&
               describe_joined(planner, tensor, NULL, recipe, source, source + 1);
    }
    for (int expert = 0; expert < recipe->weight.experts; expert++) {
        StoredMatrix *matrix = &recipe->experts[source][expert];
        TensorName name = recipe_name(recipe, source, expert);
        *matrix = (StoredMatrix){.codes = container_find(planner->container, name.text),
                                 .rows = row->rows,
                                 .columns = row->columns};
        if (!require(planner, matrix->codes, name.text) ||
            !container_describe(planner->container, matrix, planner->error))
            return false;
    }
    return true;
}

/* A stack has one format and one order of columns. Experts that differ in format count as 16-bit.
 */
static bool describe_stack(const StoredMatrix *experts, int count, StoredMatrix *common,
                           Error *error) {
    *common = experts[0];
    for (int i = 0; i < count; i++) {
        if (experts[i].order)
            return tensor_refuse(experts[i].codes, error,
                                 "experts with act-order are not supported");
        common->rounds_activations &= experts[i].rounds_activations;
        if (experts[i].format != experts[0].format)
            common->format = FORMAT_BF16;
    }
    return true;
}

static bool read_kv_scale(Planner *planner, const TensorRow *row) {
    bool is_key = row->use == AS_KEYS;
    float scale;
    if (!container_kv_scale(planner->container, name_of(planner, row).text,
                            is_key ? "k_scale" : "v_scale", &scale, planner->error))
        return false;
    LayerPlan *layer = &planner->plan->layers[planner->layer];
    *(is_key ? &layer->key_scale : &layer->value_scale) = scale > 0 ? scale : 1;
    planner->has_key_scale[planner->layer] |= is_key && scale > 0;
    return true;
}

static bool find_sources(Planner *planner, const TensorRow *rows, Recipe *recipe) {
    const ModelConfig *config = &planner->plan->config;
    const char *joined_name = planner_is_gguf(planner) ? rows->gguf_joined : rows->joined;
    const Tensor *joined = joined_name ? planner_find(planner, joined_name) : NULL;
    int experts = recipe->weight.experts;
    for (int i = 0; experts && i < recipe->source_count; i++)
        recipe->experts[i] = xcalloc(experts, sizeof(StoredMatrix));
    if (joined && !describe_joined(planner, joined, planner_is_gguf(planner) ? NULL : rows, recipe,
                                   0, recipe->source_count))
        return false;
    for (int i = 0; i < recipe->source_count; i++) {
        TensorUse use = rows[i].use;
        if ((!joined && !describe_apart(planner, &rows[i], recipe, i)) ||
            ((use == AS_KEYS || use == AS_VALUES) && !read_kv_scale(planner, &rows[i])))
            return false;
        if (experts &&
            !describe_stack(recipe->experts[i], experts, &recipe->sources[i], planner->error))
            return false;
        if ((use == AS_EMBEDDING || use == AS_HEAD) && recipe->sources[i].order)
            return tensor_refuse(recipe->sources[i].codes, planner->error,
                                 "an embedding or a head with act-order is not supported");
        if ((use == AS_QUERIES || use == AS_KEYS) && planner_is_gguf(planner) &&
            family_of(config)->gguf_pairs_rows)
            recipe->sources[i].paired_rows = config->head_dim;
    }
    return true;
}

static Recipe gather(Planner *planner, const TensorRow *rows, int count) {
    Recipe recipe = {.weight = {.format = FORMAT_F32, .columns = rows->columns},
                     .layer = planner->layer,
                     .source_count = count};
    memcpy(recipe.prefix, planner->prefix, PREFIX_BYTES);
    if (rows->name && strchr(rows->name, '*'))
        recipe.weight.experts = planner->plan->config.experts;
    for (int i = 0; i < count; i++) {
        recipe.uses[i] = rows[i].use;
        recipe.names[i] = rows[i].name;
        /* Random weights keep this, since they have no accuracy to lose. */
        recipe.sources[i] = (StoredMatrix){.rows = rows[i].rows,
                                           .columns = rows->columns,
                                           .format = FORMAT_BF16,
                                           .rounds_activations = true};
    }
    if (planner->container && !planner->failed && rows->use < AS_FREQUENCIES)
        planner->failed = !find_sources(planner, rows, &recipe);
    return recipe;
}

/* Weights */

static void free_experts(Recipe *recipes, int count) {
    for (int r = 0; recipes && r < count; r++)
        for (int i = 0; i < recipes[r].source_count; i++)
            free(recipes[r].experts[i]);
}

/* Takes over the recipe's `experts`. */
static Weight place(Planner *planner, Recipe recipe) {
    Weight *weight = &recipe.weight;
    if (planner->failed) {
        free_experts(&recipe, 1);
        return *weight;
    }
    for (int i = 0; i < recipe.source_count; i++)
        weight->rows += recipe.sources[i].rows;
    if (recipe.layer == IN_TOWER && recipe_is_matrix(&recipe))
        weight->columns = ROUND_UP(weight->columns, MATRIX_COLUMN_UNIT);
    if (recipe.layer == IN_TOWER)
        weight->rows = ROUND_UP(weight->rows, MATRIX_COLUMN_UNIT);
    const Backend *backend = planner->backend;
    Weight held = *weight;
    held.rows = weight_held_rows(*weight);
    size_t bytes = backend && recipe_is_matrix(&recipe)
                       ? backend->matrix_bytes(held.format, held.rows, held.columns)
                       : traffic_of_weight(held);
    if (recipe.sources[0].order && weight->format == recipe.sources[0].format) {
        weight->order_at = ROUND_UP(bytes, WEIGHT_ALIGNMENT);
        bytes = weight->order_at + weight->columns * sizeof *recipe.sources[0].order;
        planner->plan->ordered_columns = MAX(planner->plan->ordered_columns, weight->columns);
    }
    Checkpoint *checkpoint = planner->checkpoint;
    weight->offset = planner->plan->weight_bytes;
    planner->plan->weight_bytes += ROUND_UP(bytes, WEIGHT_ALIGNMENT);
    checkpoint->parameters += weight_parameters(*weight);
    checkpoint->recipes =
        xrealloc(checkpoint->recipes, (checkpoint->recipe_count + 1) * sizeof recipe);
    checkpoint->recipes[checkpoint->recipe_count++] = recipe;
    return *weight;
}

static Format converted_format(const StoredMatrix *source, Quant quant) {
    bool has_whole_blocks = source->columns % K_QUANT_BLOCK == 0;
    switch (quant) {
    case QUANT_NVFP4:
        return FORMAT_NVFP4;
    case QUANT_FP8:
        return FORMAT_FP8;
    case QUANT_Q5:
        return has_whole_blocks ? FORMAT_Q5_K : FORMAT_Q8;
    case QUANT_Q6:
        return has_whole_blocks ? FORMAT_Q6_K : FORMAT_Q8;
    case QUANT_Q8:
        return FORMAT_Q8;
    default:
        return source->format;
    }
}

static Quant quant_for(const Planner *planner, TensorUse use) {
    Quant quant = planner->quant;
    /* Most of an encoder's attention goes to [CLS], whose value is the small difference of large
     * terms. With a CPU's 8-bit activations, it would be half of a short text's error. */
    if (use == AS_ENCODER_VALUES && quant == QUANT_Q8 && planner->backend &&
        planner->backend->is_host)
        return QUANT_NONE;
    /* A token's embedding is one row, with no others to average its rounding out: 6 bits or more.
     */
    if (use == AS_EMBEDDING && (quant == QUANT_NVFP4 || quant == QUANT_FP8))
        return QUANT_Q8;
    return (use == AS_EMBEDDING || use == AS_HEAD) && quant == QUANT_Q5 ? QUANT_Q6 /* as Q4_K_M */
                                                                        : quant;
}

/* What is quantised stays as it is, whatever --quant says. */
static Weight held_as(const Planner *planner, const Recipe *recipe, int index) {
    const StoredMatrix *source = &recipe->sources[index];
    Quant quant = quant_for(planner, recipe->uses[index]);
    Format stored = source->format;
    bool is_float = stored == FORMAT_F32 || stored == FORMAT_F16 || stored == FORMAT_BF16;
    Format format = is_float ? converted_format(source, quant) : stored;
    bool narrows = planner->narrows_all || source->rounds_activations;
    return (Weight){.format = format,
                    .columns = source->columns,
                    .wide_input = format_has_row_scales(format) && !narrows};
}

static bool can_fuse(Weight a, Weight b) {
    return a.format == b.format && a.wide_input == b.wide_input;
}

/* Fuses each run of neighbours that are held alike into one of `out`. */
static void place_matrices(Planner *planner, const Recipe *all, Weight *out) {
    for (int i = 0; i < all->source_count;) {
        Recipe run = {.weight = held_as(planner, all, i), .layer = all->layer};
        run.weight.experts = all->weight.experts;
        memcpy(run.prefix, all->prefix, PREFIX_BYTES);
        do {
            run.experts[run.source_count] = all->experts[i];
            run.uses[run.source_count] = all->uses[i];
            run.names[run.source_count] = all->names[i];
            run.sources[run.source_count++] = all->sources[i++];
        } while (i < all->source_count && all->sources[i].order == run.sources[0].order &&
                 can_fuse(run.weight, held_as(planner, all, i)));
        *out++ = place(planner, run);
    }
}

/* In the sources' own format, or in FP32 if they differ or have act-order. */
static Weight place_exact(Planner *planner, Recipe recipe) {
    recipe.weight.format = recipe.sources[0].format;
    for (int i = 0; i < recipe.source_count; i++)
        if (recipe.sources[i].format != recipe.sources[0].format || recipe.sources[i].order)
            recipe.weight.format = FORMAT_F32;
    recipe.weight.wide_input = format_has_row_scales(recipe.weight.format);
    return place(planner, recipe);
}

/* As in transformers, a head that differs wins over the config: fine-tuning or a quantiser may
 * change the one and leave the other. The embedding is the first recipe. */
static bool is_tied(Planner *planner, const TensorRow *row) {
    bool *tied = &planner->plan->config.tied_embeddings;
    const Tensor *head = *tied && planner->is_first && planner->container && !planner->failed
                             ? find_row(planner, row)
                             : NULL;
    if (head)
        *tied = tensor_same_floats(head, planner->checkpoint->recipes[0].sources[0].codes);
    return *tied;
}

/* Tables and networks */

void planner_add(Planner *planner, const TensorRow *rows) {
    for (int count; rows->weight; rows += count) {
        for (count = 1; rows[count].weight == rows->weight; count++)
            REQUIRE(count < MAX_PARTS);
        if (rows->use == AS_HEAD && is_tied(planner, rows)) {
            *rows->weight = planner->plan->embedding;
            continue;
        }
        Recipe recipe = gather(planner, rows, count);
        if (rows->use >= AS_ARRAY)
            *rows->weight = place(planner, recipe);
        else if (use_is_exact(rows->use))
            *rows->weight = place_exact(planner, recipe);
        else
            place_matrices(planner, &recipe, rows->weight);
    }
}

/* Gives the layer its place in a page or a slot, or that of the layer whose KV it reads. */
static void place_state(ModelPlan *plan, LayerPlan *layer, int index, bool is_target) {
    const ModelConfig *config = &plan->config;
    layer->is_delta = is_target && config->is_delta[index];
    layer->is_sliding = is_target && config->is_sliding[index];
    if (is_target && index >= config->layers - config->shared_kv_layers) {
        const LayerPlan *source = layer - 1;
        while (source->is_sliding != layer->is_sliding)
            source--;
        layer->kv_input = NO_KEYS;
        layer->index = source->index;
        layer->key_scale = source->key_scale;
        layer->value_scale = source->value_scale;
        return;
    }
    layer->index = !is_target          ? plan->attention_layers + index
                   : layer->is_delta   ? plan->delta_layers++
                   : layer->is_sliding ? plan->sliding_layers++
                                       : plan->attention_layers++;
    if (!layer->is_delta)
        layer->key_scale = layer->value_scale = 1;
}

void planner_add_layers(Planner *planner, int count) {
    ModelPlan *plan = planner->plan;
    const NetworkType *type = &family_of(&plan->config)->networks[planner->network];
    Network *network = &plan->networks[planner->network];
    network->first_layer = plan->layer_count;
    network->layer_count = count;
    char outer[sizeof planner->prefix];
    memcpy(outer, planner->prefix, sizeof outer);
    for (int i = 0; i < count; i++) {
        REQUIRE(plan->layer_count < MAX_PLAN_LAYERS);
        snprintf(planner->prefix, sizeof planner->prefix, "%.36s%.16s%d.", outer,
                 type->layer_prefix ?: "layers.", i);
        enter_layer(planner, plan->layer_count);
        LayerPlan *layer = &plan->layers[plan->layer_count++];
        bool is_target = planner->network == NETWORK_TARGET;
        if (!plan->config.is_encoder)
            place_state(plan, layer, i, is_target);
        layer->is_sparse = plan->config.experts && !(is_target && plan->config.is_dense[i]);
        if (layer->is_sparse)
            layer->sparse_index = is_target ? plan->sparse_layers++ : plan->sparse_layers + i;
        type->layer_tensors(planner, &plan->config, layer);
    }
}

static void add_network(Planner *planner, NetworkIndex index) {
    const NetworkType *type = &family_of(&planner->plan->config)->networks[index];
    planner->network = index;
    if (type->tensors)
        type->tensors(planner, planner->plan, &planner->plan->networks[index]);
}

/* Its tensors are 16-bit in most quantised checkpoints too. Fewer than 8 bits cost it more than
 * they do a language model, and would save little. */
static void add_tower(Planner *planner, TowerPlan *tower, Quant quant) {
    const TowerType *type = tower_types[tower->config.type];
    planner->container = planner->checkpoint->mmproj ?: planner->container;
    planner->quant = quant == QUANT_NONE ? QUANT_NONE : QUANT_Q8;
    planner->network = NETWORK_TARGET;
    planner_enter(planner, type->prefixes, &(TensorRow){.name = type->witness, .gguf = ""});
    planner->layer = IN_TOWER;
    type->tensors(planner, tower);
    TensorName layers = planner_is_gguf(planner)
                            ? tensor_name("v.blk")
                            : tensor_name("%s%s", planner->prefix, type->layers);
    for (int i = 0; i < tower->config.layers; i++) {
        snprintf(planner->prefix, sizeof planner->prefix, "%.48s.%d.", layers.text, i);
        type->layer_tensors(planner, &tower->config, &tower->layers[i]);
    }
}

/* The KV format */

/* A normalised key is sqrt(head_dim) long before the norm's weights apply, and RoPE only turns it.
 * Weights that can't be read will fail the load. */
static bool key_norm_fits_fp8(const Recipe *norm, const ModelConfig *config) {
    int count = norm->weight.rows;
    float weights[MAX_HEAD_DIM], largest = 0;
    if (!tensor_read(norm->sources[0].codes, 0, count, weights, &(Error){0}))
        return false;
    for (int i = 0; i < count; i++)
        largest = MAX(largest, fabsf(weights[i] + (float)recipe_adds_one(norm, config)));
    return largest * sqrtf((float)count) <= E4M3_MAX;
}

/* FP8 suits keys whose range is known, from calibration or from a norm. Qwen2's biases make a few
 * channels so large that their rounding drowns the others, whatever the scale. */
static KvType kv_type_for(const Planner *planner) {
    const ModelPlan *plan = planner->plan;
    if (config_pools(&plan->config))
        return KV_F16; /* it is of one input at a time, so little would be saved */
    for (int i = 0; planner->container && i < planner->checkpoint->recipe_count; i++) {
        const Recipe *recipe = &planner->checkpoint->recipes[i];
        if (recipe->uses[0] == AS_KEY_NORM && recipe->layer < plan->config.layers &&
            !planner->has_key_scale[recipe->layer] && !key_norm_fits_fp8(recipe, &plan->config))
            return KV_F16;
    }
    bool is_calibrated = planner->has_key_scale[0] && !plan->layers[0].qkv_bias.rows;
    return plan->config.qk_norm || is_calibrated ? KV_FP8 : KV_F16;
}

/* The whole */

static Format commonest_format(const Checkpoint *checkpoint) {
    uint64_t parameters[FORMAT_COUNT] = {0};
    Format commonest = FORMAT_F32;
    for (int i = 0; i < checkpoint->recipe_count; i++) {
        const Weight *weight = &checkpoint->recipes[i].weight;
        if (checkpoint->recipes[i].layer >= 0)
            parameters[weight->format] += weight_parameters(*weight);
        if (parameters[weight->format] > parameters[commonest])
            commonest = weight->format;
    }
    return commonest;
}

bool checkpoint_replan(Checkpoint *checkpoint, const Backend *backend, const Options *options,
                       Error *error) {
    ModelPlan *plan = &checkpoint->plan;
    Planner planner = {checkpoint,
                       checkpoint->container,
                       plan,
                       backend,
                       .narrows_all = options->activations == ACTIVATIONS_NARROW,
                       .is_first = !checkpoint->recipes,
                       .error = error,
                       .quant = options->quant};
    free_experts(checkpoint->recipes, checkpoint->recipe_count);
    *plan = (ModelPlan){plan->config, .tower.config = plan->tower.config};
    checkpoint->parameters = checkpoint->recipe_count = 0;
    /* Whoever quantised a checkpoint chose which layers to spare. */
    bool spares = options->quant == QUANT_AUTO && checkpoint_is_quantised(checkpoint);
    if (options->quant == QUANT_AUTO)
        planner.quant = spares ? QUANT_NONE : QUANT_Q8;
    plan->cyclic_heads = planner_is_gguf(&planner);
    add_network(&planner, NETWORK_TARGET);

    if (spares)
        planner.quant = QUANT_Q8; /* drafts can't change an answer, and each step reads it all */
    if (options->speculation != SPECULATION_OFF && !planner.failed) {
        add_network(&planner, NETWORK_DRAFTER);
        if (planner.failed)
            error_prepend(error, "the MTP head can't be used (--speculation off does without it)");
    }
    checkpoint->format = commonest_format(checkpoint);
    plan->kv_type = options->kv_type == KV_AUTO ? kv_type_for(&planner) : options->kv_type;
    if (plan_has_tower(plan))
        add_tower(&planner, &plan->tower, options->quant);
    return !planner.failed;
}

/* A folder whose config asks for random weights has no container. */
static bool open_files(Checkpoint *checkpoint, const char *path, Error *error) {
    ModelConfig *config = &checkpoint->plan.config;
    bool is_folder = file_is_folder(path);
    if (is_folder && !config_read(path, config, error))
        return false;
    if (!config->random_weights && !(checkpoint->container = container_open(path, error)))
        return false;
    if (checkpoint->container && checkpoint->is_hollow)
        container_hollow(checkpoint->container);
    return is_folder || config_from_gguf(checkpoint->container, config, error);
}

static bool check_rest(const Checkpoint *checkpoint, Error *error) {
    const Container *container = checkpoint->container;
    const ModelPlan *plan = &checkpoint->plan;
    TensorName drafter = tensor_name(container->gguf ? "blk.%d." : "mtp.", plan->config.layers);
    return container_check_rest(container, plan_has_mtp(plan) ? NULL : drafter.text, error);
}

static Checkpoint *open_checkpoint(const char *path, bool is_hollow, const Backend *backend,
                                   const Options *options, Error *error) {
    Checkpoint *checkpoint = xcalloc(1, sizeof *checkpoint);
    checkpoint->is_hollow = is_hollow;
    if (open_files(checkpoint, path, error) &&
        checkpoint_replan(checkpoint, backend, options, error) &&
        (!checkpoint->container || check_rest(checkpoint, error)))
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

Checkpoint *checkpoint_open(const char *path, const Backend *backend, const Options *options,
                            Error *error) {
    return open_checkpoint(path, false, backend, options, error);
}

Checkpoint *checkpoint_open_hollow(const char *path, const Backend *backend, const Options *options,
                                   Error *error) {
    return open_checkpoint(path, true, backend, options, error);
}

bool checkpoint_check_headers(const char *path, Error *error) {
    Checkpoint *checkpoint =
        checkpoint_open_hollow(path, NULL, &(Options){.speculation = SPECULATION_OFF}, error);
    bool ok = checkpoint != NULL;
    checkpoint_close(checkpoint);
    return ok;
}

Checkpoint *checkpoint_random(const ModelConfig *config, const Backend *backend,
                              const Options *options) {
    REQUIRE(config->random_weights);
    Checkpoint *checkpoint = xcalloc(1, sizeof *checkpoint);
    checkpoint->plan.config = *config;
    checkpoint_replan(checkpoint, backend, options, NULL);
    return checkpoint;
}

void checkpoint_close(Checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    container_close(checkpoint->container);
    container_close(checkpoint->mmproj);
    free_experts(checkpoint->recipes, checkpoint->recipe_count);
    free(checkpoint->recipes);
    free(checkpoint);
}
