/* What a kind of vision tower is made of. Each is one file in arch/: its settings, its tensor
 * tables and its projector. All run the same pre-norm transformer over the patches of a tile. */
#pragma once

#include "image/image.h"
#include "model/encoder.h"

enum { MAX_PATCH = 64, MAX_TILE = 2048 /* both in pixels */, MAX_MERGE = 8 };

/* The objects of a folder's files. One that is absent is NULL. */
typedef struct {
    const json_object *model, *vision; /* config.json, and its "vision_config" */
    const json_object *processor;      /* the image processor's */
} TowerSettings;

typedef struct {
    const char *const *model_types; /* of config.json; the list ends with NULL */
    const char *projector;          /* GGUF's "clip.projector_type" */
    const char *gguf_model_type;    /* NULL, or another family that its text model is in GGUF */
    /* Of the safetensors names: the tower's, as for planner_enter(), and after it its layers'. */
    const char *const *prefixes, *layers;
    const char *witness; /* a tensor that shows that the checkpoint has the tower */

    bool (*configure)(const TowerSettings *settings, TowerConfig *config, Error *error);
    /* Finds read what every mmproj file has. `model` is the text model's file. */
    bool (*configure_gguf)(const Container *mmproj, const Container *model, TowerConfig *config,
                           Error *error);

    void (*tensors)(Planner *planner, TowerPlan *plan); /* all but the layers' */
    void (*layer_tensors)(Planner *planner, const TowerConfig *config, LayerPlan *layer);

    /* From the normalised patches of each token, side by side in a row, to its embedding.
     * `scratch` is as large as the input. */
    void (*project)(const Pass *pass, const TowerPlan *plan, const float *input, float *scratch,
                    float *output);
} TowerType;

/* arch/table.c has the list, which ends with NULL. */
extern const TowerType *const tower_types[];

/* Reads the mean, the deviation and the filter. What `settings` lack stays as `processor` has it.
 */
bool tower_read_colours(const json_object *settings, ImageProcessor *processor, Error *error);
