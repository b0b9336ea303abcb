/* How each weight of a plan is made from a checkpoint's tensors. */
#pragma once

#include "backend/backend.h"
#include "model/plan.h"

/* What a tensor is for, which decides how it is held. */
typedef enum {
    /* Matrices, in the format that --quant asks for */
    AS_MATRIX,
    AS_QUERIES,
    AS_KEYS,           /* may have a scale for the KV cache beside it */
    AS_VALUES,         /* likewise */
    AS_ENCODER_VALUES, /* see quant_for() */
    AS_SWIGLU,         /* an MLP's gate, and then its up projection */
    AS_HEAD,           /* the embedding, if the model ties them */
    /* Matrices that are rounded less */
    AS_EMBEDDING,
    AS_EXACT,  /* tiny, with errors that compound: neither it nor its input is rounded */
    AS_ROUTER, /* likewise: an error would change the choice of experts */
    /* FP32 arrays */
    AS_ARRAY,
    AS_NORM, /* see `norm_adds_one` */
    AS_KEY_NORM,
    AS_CONV,  /* [channels][taps], which becomes [taps][channels] */
    AS_DECAY, /* x, which becomes -exp(x); GGUF has that already */
    /* Arrays that have no tensor */
    AS_FREQUENCIES, /* RoPE's, from the config */
    AS_ONES,
} TensorUse;

static inline bool use_is_exact(TensorUse use) {
    return use == AS_EXACT || use == AS_ROUTER;
}

enum { NO_LAYER = -1, IN_TOWER = -2, PREFIX_BYTES = 64 };

/* The sources' rows follow one another, but a gate's and an up projection's take turns, GATE_GROUP
 * rows at a time. In a stack that holds for each expert. */
typedef struct {
    Weight weight;
    int layer; /* NO_LAYER or IN_TOWER; what the drafter has outside its layer counts as in it */
    int source_count;
    TensorUse uses[MAX_PARTS];
    char prefix[PREFIX_BYTES];       /* of the names */
    const char *names[MAX_PARTS];    /* as in the family's table */
    StoredMatrix sources[MAX_PARTS]; /* with no `codes` for random weights */
    /* NULL, or each expert's own source. Then `sources` has only their shape and common format. */
    StoredMatrix *experts[MAX_PARTS];
} Recipe;

/* What is not a stack counts as one expert. */
static inline int recipe_experts(const Recipe *recipe) {
    return recipe->weight.experts ? recipe->weight.experts : 1;
}

static inline const StoredMatrix *recipe_source(const Recipe *recipe, int source, int expert) {
    return recipe->experts[source] ? &recipe->experts[source][expert] : &recipe->sources[source];
}

/* What safetensors calls that source, as a tensor of its own. */
TensorName recipe_name(const Recipe *recipe, int source, int expert);

static inline bool recipe_is_matrix(const Recipe *recipe) {
    return recipe->uses[0] < AS_ARRAY;
}

static inline bool recipe_adds_one(const Recipe *recipe, const ModelConfig *config) {
    return (recipe->uses[0] == AS_NORM || recipe->uses[0] == AS_KEY_NORM) && config->norm_adds_one;
}

/* An open checkpoint, checked against its config, and the plan for it. */
typedef struct {
    ModelPlan plan;
    Format format;        /* that holds the most of the layers' parameters */
    uint64_t parameters;  /* in the plan */
    Container *container; /* NULL for random weights */
    Recipe *recipes;      /* in the order of their offsets */
    int recipe_count;
    bool is_hollow;
    /* For checkpoint_add_tower() to set */
    Container *mmproj; /* NULL, unless the tower has a file of its own */
    Error no_images;   /* why a model that might take images doesn't; or empty */
} Checkpoint;

static inline bool checkpoint_is_quantised(const Checkpoint *checkpoint) {
    return checkpoint->container && checkpoint->container->is_quantised;
}

/* `path` is a folder or a GGUF file. Reads headers and a few scalars. Of the options it uses
 * `quant`, `activations`, `kv_type` and `speculation`. Here QUANT_AUTO takes memory to be ample:
 * budget_settle() is what looks for a format that fits. */
Checkpoint *checkpoint_open(const char *path, const Backend *backend, const Options *options,
                            Error *error);

/* The same for files that have only their headers, to be planned and never loaded. */
Checkpoint *checkpoint_open_hollow(const char *path, const Backend *backend, const Options *options,
                                   Error *error);

/* For such files: refuses what checkpoint_open() would with any options. */
bool checkpoint_check_headers(const char *path, Error *error);

/* Plans it again, with other formats. */
bool checkpoint_replan(Checkpoint *checkpoint, const Backend *backend, const Options *options,
                       Error *error);

/* For a config with `random_weights`, such as synthetic_config() gives. With no backend, the plan
 * serves only for counting. */
Checkpoint *checkpoint_random(const ModelConfig *config, const Backend *backend,
                              const Options *options);

void checkpoint_close(Checkpoint *checkpoint);
