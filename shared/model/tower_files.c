#include "model/tower_files.h"

#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/gguf_name.h"
#include "model/tower_type.h"

/* Settings */

/* One number for all the channels, or one for each, on a scale to 1. */
static bool read_channels(const json_object *json, const char *key, double least, float out[3],
                          Error *error) {
    json_object *value = json_member(json, key);
    for (int i = 0; value && i < 3; i++) {
        json_object *item = json_count(value) == 3 ? json_item(value, i) : value;
        double number = json_is_number(item) ? json_object_get_double(item) : NAN;
        if (!(number >= least && number <= 1e3))
            return error_set(error, "\"%s\" must be three numbers from %g to 1000", key, least);
        out[i] = (float)(255 * number);
    }
    return true;
}

static bool read_statistics(const json_object *json, const char *mean, const char *deviation,
                            ImageProcessor *p, Error *error) {
    return read_channels(json, mean, -1e3, p->mean, error) &&
           read_channels(json, deviation, 1e-3, p->deviation, error);
}

bool tower_read_colours(const json_object *json, ImageProcessor *p, Error *error) {
    const char *const *steps = KEYS("do_resize", "do_rescale", "do_normalize");
    if (!json_check_types(json, json_type_boolean, KEYS("do_image_splitting"), error) ||
        !json_check_types(json, json_type_boolean, steps, error))
        return false;
    for (; *steps; steps++)
        if (!json_flag(json, *steps, true))
            return error_set(error, "a \"%s\" of false is not supported", *steps);
    if (!(fabs(255 * json_number(json, "rescale_factor", 1.0 / 255) - 1) < 1e-6))
        return error_set(error, "only a \"rescale_factor\" of 1/255 is supported");
    return config_count(json, "resample", p->filter, RESAMPLE_BICUBIC, &p->filter, error) &&
           read_statistics(json, "image_mean", "image_std", p, error);
}

static bool check_shape(const TowerConfig *c, Error *error) {
    int head_dim = c->hidden / c->heads;
    if (c->hidden % MATRIX_COLUMN_UNIT != 0)
        return error_set(error, "its hidden size must be a multiple of %d", MATRIX_COLUMN_UNIT);
    if (c->hidden % c->heads != 0 || head_dim % 8 != 0 || head_dim > MAX_ENCODER_HEAD_DIM)
        return error_set(error, "the size of its heads must be a multiple of 8, up to %d",
                         MAX_ENCODER_HEAD_DIM);
    if (c->side < 1)
        return error_set(error, "its images are smaller than a patch");
    return (c->epsilon > 0 && c->epsilon < 1) ||
           error_set(error, "the epsilon of its norms must be between 0 and 1");
}

/* Safetensors */

static bool is_listed(const char *name, const char *const *list) {
    while (*list && strcmp(*list, name) != 0)
        list++;
    return *list;
}

static bool has_weights(const Container *container, const TowerType *type) {
    for (const char *const *prefix = type->prefixes; *prefix; prefix++)
        if (container_find(container, tensor_name("%s%s", *prefix, type->witness).text))
            return true;
    return false;
}

/* The caller puts *json, which is NULL if the file is absent. */
static bool read_if_present(const char *folder, const char *name, json_object **json,
                            Error *error) {
    FilePath path = file_path("%s/%s", folder, name);
    return !file_exists(path.text) || (*json = json_read_object(path.text, error));
}

/* These two leave `c` with no layers if there is no tower. */
static bool read_folder(Checkpoint *checkpoint, const char *folder, TowerConfig *c, Error *error) {
    const char *model_type = checkpoint->plan.config.type;
    while (tower_types[c->type] && !is_listed(model_type, tower_types[c->type]->model_types))
        c->type++;
    const TowerType *type = tower_types[c->type];
    if (!type || config_pools(&checkpoint->plan.config))
        return true;
    if (checkpoint->container && !has_weights(checkpoint->container, type)) {
        checkpoint_drop_tower(checkpoint, "its checkpoint has no vision tower");
        return true;
    }
    AUTO_PUT json_object *model = NULL, *alone = NULL, *joint = NULL;
    if (!read_if_present(folder, "config.json", &model, error) ||
        !read_if_present(folder, IMAGE_PROCESSOR_FILE, &alone, error) ||
        !read_if_present(folder, PROCESSOR_FILE, &joint, error))
        return false;
    TowerSettings settings = {model, json_typed(model, "vision_config", json_type_object),
                              json_typed(joint, "image_processor", json_type_object) ?: alone};
    /* A config alone is the shape of a text model. */
    return (!checkpoint->container && !settings.processor) || type->configure(&settings, c, error);
}

/* GGUF */

static bool read_mmproj(const Container *mmproj, const Checkpoint *checkpoint, TowerConfig *c,
                        Error *error) {
    const json_object *json = mmproj->gguf;
    const char *projector =
        json_text(json, "clip.projector_type", json_text(json, "clip.vision.projector_type", NULL));
    if (!projector)
        return error_set(error, "it is no mmproj file");
    while (tower_types[c->type] && strcmp(projector, tower_types[c->type]->projector) != 0)
        c->type++;
    if (!tower_types[c->type])
        return error_set(error, "the projector \"%.64s\" is not supported", projector);
    if (json_flag(json, "clip.use_silu", false))
        return error_set(error, "\"clip.use_silu\" is not supported");
    int pixels, output;
    if (!config_count(json, "clip.vision.embedding_length", NO_DEFAULT, 1 << 13, &c->hidden,
                      error) ||
        !config_count(json, "clip.vision.feed_forward_length", NO_DEFAULT, 1 << 15,
                      &c->intermediate, error) ||
        !config_count(json, "clip.vision.block_count", NO_DEFAULT, MAX_TOWER_LAYERS, &c->layers,
                      error) ||
        !config_count(json, "clip.vision.attention.head_count", NO_DEFAULT, 256, &c->heads,
                      error) ||
        !config_count(json, "clip.vision.patch_size", NO_DEFAULT, MAX_PATCH, &c->processor.patch,
                      error) ||
        !config_count(json, "clip.vision.image_size", NO_DEFAULT, MAX_TILE, &pixels, error) ||
        !config_count(json, "clip.vision.projection_dim", c->output, 1 << 15, &output, error) ||
        !read_statistics(json, "clip.vision.image_mean", "clip.vision.image_std", &c->processor,
                         error))
        return false;
    const ModelConfig *text = &checkpoint->plan.config;
    const TowerType *type = tower_types[c->type];
    if (output != c->output ||
        !(is_listed(text->type, type->model_types) ||
          (type->gguf_model_type && strcmp(text->type, type->gguf_model_type) == 0)))
        return error_set(error, "it is not for a %s model with a hidden size of %d", text->type,
                         text->hidden);
    c->side = pixels / c->processor.patch;
    c->epsilon = (float)json_number(json, "clip.vision.attention.layer_norm_epsilon", 1e-6);
    return type->configure_gguf(mmproj, checkpoint->container, c, error);
}

/* Empty if there is none. A repository may keep a model's shards in a folder below its mmproj. */
static FilePath find_mmproj(const char *model) {
    const char *name = basename(model);
    for (int up = 0; up <= (gguf_name_parse(model).count > 1); up++) {
        FilePath folder = file_path("%.*s%s", (int)(name - model), model, up ? "../" : "");
        AUTO(buffer_free) Buffer names = {0};
        gguf_list_folder(file_path("%s.", folder.text).text, 0, &names);
        const char *chosen = gguf_choose_mmproj(&names, name);
        if (chosen)
            return file_path("%s%s", folder.text, chosen);
    }
    return (FilePath){""};
}

static bool has_tower(const Family *family) {
    for (const TowerType *const *type = tower_types; *type; type++)
        if (is_listed(family->type, (*type)->model_types))
            return true;
    return false;
}

bool gguf_lacks_mmproj(const char *model) {
    Container *container = *find_mmproj(model).text ? NULL : container_open(model, &(Error){0});
    if (!container)
        return false;
    const char *architecture = json_text(container->gguf, "general.architecture", "");
    bool lacks = false;
    for (const Family *const *family = families; *family; family++)
        lacks |= (*family)->gguf_type && strcmp((*family)->gguf_type, architecture) == 0 &&
                 has_tower(*family);
    container_close(container);
    return lacks;
}

static bool read_gguf(Checkpoint *checkpoint, const char *model, const char *named, TowerConfig *c,
                      Error *error) {
    FilePath path = named ? file_path("%s", named) : find_mmproj(model);
    if (!*path.text) {
        checkpoint_drop_tower(checkpoint,
                              "no mmproj file lies beside it, and no --mmproj is given");
        return true;
    }
    if (file_is_folder(path.text))
        return error_set(error, "%s is a folder, and no GGUF file", path.text);
    if (!(checkpoint->mmproj = container_open(path.text, error)))
        return false;
    if (checkpoint->is_hollow)
        container_hollow(checkpoint->mmproj);
    return read_mmproj(checkpoint->mmproj, checkpoint, c, error) ||
           error_wrap(error, "%s", path.text);
}

/* Either */

void checkpoint_drop_tower(Checkpoint *checkpoint, const char *reason) {
    checkpoint->plan.tower.config = (TowerConfig){0};
    error_format(&checkpoint->no_images, "%s", reason);
}

bool checkpoint_give_up_tower(Checkpoint *checkpoint, const Options *options, Error *error) {
    error_prepend(error, "the vision tower can't be used");
    if (options->mmproj)
        return false;
    log_warning("%s; serving text only", error->text);
    checkpoint_drop_tower(checkpoint, "its vision tower can't be used; the server's log says why");
    return true;
}

static bool plan_tower(Checkpoint *checkpoint, const char *path, const Backend *backend,
                       const Options *options, Error *error) {
    TowerConfig config = {.output = checkpoint->plan.config.hidden,
                          .frames = 1,
                          .activation = LINEAR_GELU_TANH,
                          .processor = {.max_tokens = options->max_image_tokens,
                                        .mean = {127.5f, 127.5f, 127.5f},
                                        .deviation = {127.5f, 127.5f, 127.5f}}};
    bool is_folder = file_is_folder(path);
    if (is_folder && options->mmproj)
        return error_set(error, "--mmproj is for a GGUF model, and %s is a folder", path);
    if (!(is_folder ? read_folder(checkpoint, path, &config, error)
                    : read_gguf(checkpoint, path, options->mmproj, &config, error)))
        return false;
    if (!config.layers)
        return true;
    checkpoint->plan.tower.config = config;
    /* The text model's own tensors that are left over have been warned of. */
    const Container *holder = checkpoint->mmproj ?: checkpoint->container;
    return check_shape(&config, error) && checkpoint_replan(checkpoint, backend, options, error) &&
           (!holder || container_check_rest(holder, is_folder ? "" : NULL, error));
}

bool checkpoint_add_tower(Checkpoint *checkpoint, const char *path, const Backend *backend,
                          const Options *options, Error *error) {
    if (!options->max_image_tokens) {
        checkpoint_drop_tower(checkpoint, "--max-image-tokens 0 has turned images off");
        return true;
    }
    return plan_tower(checkpoint, path, backend, options, error) ||
           (checkpoint_give_up_tower(checkpoint, options, error) &&
            checkpoint_replan(checkpoint, backend, options, error));
}
