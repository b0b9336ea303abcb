#include "checkpoint/container.h"

#include <limits.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/gguf.h"
#include "checkpoint/int4.h"
#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"

enum { MAX_KV_SCALES = 256 }; /* one for each head */

bool config_check_types(const json_object *json, const ConfigKey *keys, Error *error) {
    static const char *const names[] = {[json_type_boolean] = "true or false",
                                        [json_type_double] = "a number",
                                        [json_type_object] = "an object",
                                        [json_type_array] = "a list",
                                        [json_type_string] = "a string"};
    for (; keys && keys->key; keys++) {
        json_object *value = json_member(json, keys->key);
        if (value && !(keys->type == json_type_double ? json_is_number(value)
                                                      : json_object_is_type(value, keys->type)))
            return error_set(error, "\"%s\" must be %s, but is %.64s", keys->key, names[keys->type],
                             json_object_to_json_string(value));
    }
    return true;
}

/* Names */

static bool ends_with(const char *text, const char *end) {
    size_t length = strlen(text), end_length = strlen(end);
    return length >= end_length && strcmp(text + length - end_length, end) == 0;
}

/* The tensor named by the first `length` bytes of `name`, and then `tail`. NULL if there is none.
 */
static const Tensor *find_joined(const Container *self, const char *name, size_t length,
                                 const char *tail) {
    AUTO_FREE char *wanted = xasprintf("%.*s%s", (int)length, name, tail);
    return tensors_find(&self->tensors, wanted);
}

/* With its last dot. */
static int module_length(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? (int)(dot - name) + 1 : 0;
}

/* The tensor named `leaf` in the module of `name`, or NULL. */
static const Tensor *find_beside(const Container *self, const char *name, const char *leaf) {
    return find_joined(self, name, module_length(name), leaf);
}

const Tensor *container_find(const Container *self, const char *name) {
    /* All but the first are for stacked experts, whose names don't end in ".weight". */
    static const char *const tails[] = {"_packed", "_blocks", ".weight_packed", ".weight"};
    if (self->gguf)
        return tensors_find(&self->tensors, name);
    bool is_weight = ends_with(name, ".weight");
    const Tensor *renamed = is_weight ? find_beside(self, name, "qweight") : NULL;
    for (size_t i = 0; !renamed && i < (is_weight ? 1 : COUNT_OF(tails)); i++)
        renamed = find_joined(self, name, strlen(name), tails[i]);
    return renamed ?: tensors_find(&self->tensors, name);
}

static const Tensor *take(Container *self, const Tensor *tensor) {
    if (tensor)
        self->taken[tensor - self->tensors.tensors] = true;
    return tensor;
}

void container_leave_out(Container *self, const char *beginning) {
    for (size_t i = 0; i < self->tensors.count; i++)
        self->taken[i] |= strncmp(self->tensors.tensors[i].name, beginning, strlen(beginning)) == 0;
}

/* Stacked experts may have no module of their own. Beside "down_proj" or "down_proj_packed",
 * "weight_scale" is then "down_proj_weight_scale" or "down_proj_scale". */
static const Tensor *companion(Container *self, const Tensor *codes, const char *leaf) {
    const char *name = codes->name;
    if (strstr(name + module_length(name), "weight"))
        return take(self, find_beside(self, name, leaf));
    size_t stem = strlen(name);
    if (ends_with(name, "_packed") || ends_with(name, "_blocks"))
        stem = strrchr(name, '_') - name;
    AUTO_FREE char *tail = xasprintf("_%s", leaf);
    const Tensor *tensor = find_joined(self, name, stem, tail);
    if (!tensor && strncmp(leaf, "weight_", strlen("weight_")) == 0)
        tensor = find_joined(self, name, stem, leaf + strlen("weight"));
    return take(self, tensor);
}

/* Of one of the matrix's tensors, for each expert if it has them. Later axes count as one: a
 * convolution is stored as [channels, 1, taps]. */
static bool check_shape(const Container *self, const StoredMatrix *matrix, const Tensor *tensor,
                        int rows, int columns, Error *error) {
    int experts = matrix->experts, axis = experts > 0;
    bool is_one_row = rows == 1 && tensor->rank == 1;
    if (tensor->rank > axis && (tensor->shape[axis] == rows || is_one_row) &&
        (!experts || tensor->shape[0] == experts) &&
        tensor_value_count(tensor) == (uint64_t)MAX(experts, 1) * rows * columns)
        return true;
    return tensor_refuse_shape(tensor, self->gguf ? "the metadata" : "config.json", experts, rows,
                               columns, error);
}

/* Safetensors */

static bool require(Container *self, const Tensor *codes, const char *leaf, const Tensor **out,
                    Error *error) {
    *out = companion(self, codes, leaf);
    return *out ||
           tensor_refuse(codes, error, "it is %s, but its %s is missing", codes->dtype, leaf);
}

static TensorName module_of(const char *name) {
    return tensor_name("%.*s", MAX(module_length(name) - 1, 0), name);
}

static bool rounds_activations(Container *self, const Tensor *codes, const char *input_scale,
                               int bits) {
    return quantization_rounds_activations(self->quantization, module_of(codes->name).text, bits,
                                           companion(self, codes, input_scale));
}

static bool check_type(const Tensor *tensor, const char *dtype, const char *format, Error *error) {
    return tensor_is(tensor, dtype) ||
           tensor_refuse(tensor, error, "it is %s, but %s's are %s", tensor->dtype, format, dtype);
}

static bool describe_fp4(Container *self, StoredMatrix *matrix, Error *error) {
    const Tensor *codes = matrix->codes, *scale;
    bool is_gpt_oss = ends_with(codes->name, "_blocks");
    bool is_compressed = ends_with(codes->name, "_packed");
    if (!check_shape(self, matrix, codes, matrix->rows, matrix->columns / 2, error) ||
        !require(self, codes, is_gpt_oss ? "scales" : "weight_scale", &matrix->block_scales, error))
        return false;
    const Tensor *blocks = matrix->block_scales;
    if (is_gpt_oss || (is_compressed && tensor_is(blocks, "U8"))) {
        matrix->format = FORMAT_MXFP4;
        matrix->packing = PACKING_MXFP4;
        return check_type(blocks, "U8", "MXFP4", error) &&
               check_shape(self, matrix, blocks, matrix->rows, matrix->columns / MATRIX_COLUMN_UNIT,
                           error);
    }
    matrix->format = FORMAT_NVFP4;
    matrix->scales_divide = is_compressed;
    matrix->rounds_activations =
        rounds_activations(self, codes, is_compressed ? "input_global_scale" : "input_scale", 4);
    return check_type(blocks, "F8_E4M3", "NVFP4", error) &&
           check_shape(self, matrix, blocks, matrix->rows, matrix->columns / NVFP4_BLOCK, error) &&
           require(self, codes, is_compressed ? "weight_global_scale" : "weight_scale_2", &scale,
                   error) &&
           stored_set_scales(matrix, scale, matrix->rows, matrix->columns, error);
}

static bool describe_fp8(Container *self, StoredMatrix *matrix, Error *error) {
    const Tensor *codes = matrix->codes;
    /* In spite of its name, it multiplies too. */
    const Tensor *scales = companion(self, codes, "weight_scale_inv");
    bool is_blockwise = scales && json_member(self->quantization, "weight_block_size");
    if (!check_shape(self, matrix, codes, matrix->rows, matrix->columns, error) ||
        (!scales && !require(self, codes, "weight_scale", &scales, error)))
        return false;
    int axis = matrix->experts > 0;
    uint64_t count = tensor_value_count(scales) / MAX(matrix->experts, 1);
    bool by_row = count == (uint64_t)matrix->rows && scales->rank > axis &&
                  scales->shape[axis] == matrix->rows;
    bool by_tile = !by_row && (count > 1 || is_blockwise);
    bool rounds = rounds_activations(self, codes, "input_scale", 8);
    matrix->format = by_tile ? FORMAT_FP8_BLOCK : FORMAT_FP8;
    matrix->rounds_activations = rounds && !by_tile;
    companion(self, codes, "activation_scale");
    return by_tile ? stored_set_scales(matrix, scales, FP8_BLOCK, FP8_BLOCK, error)
                   : stored_set_scales(matrix, scales, by_row ? 1 : matrix->rows, matrix->columns,
                                       error);
}

typedef struct {
    int32_t *columns;
    int count;
} ColumnOrder;

/* Takes `columns`, and gives the container's one copy of them. */
static const int32_t *keep_order(Container *self, int32_t *columns, int count) {
    const ColumnOrder *orders = (const ColumnOrder *)self->orders.data;
    for (size_t i = self->orders.length / sizeof *orders; i-- > 0;) {
        if (orders[i].count == count &&
            memcmp(orders[i].columns, columns, count * sizeof *columns) == 0) {
            free(columns);
            return orders[i].columns;
        }
    }
    buffer_add(&self->orders, &(ColumnOrder){columns, count}, sizeof *orders);
    return columns;
}

static bool read_order(Container *self, StoredMatrix *matrix, const Tensor *groups, Error *error) {
    int32_t *order = NULL;
    if (groups &&
        !int4_read_order(matrix, groups, quantization_reorders(self->quantization), &order, error))
        return false;
    matrix->order = order ? keep_order(self, order, matrix->columns) : NULL;
    return true;
}

static bool describe_int4(Container *self, StoredMatrix *matrix, Error *error) {
    const Tensor *codes = matrix->codes;
    bool is_compressed = ends_with(codes->name, "_packed");
    const char *zeros = is_compressed ? "weight_zero_point" : "qzeros";
    matrix->packing = is_compressed ? PACKING_COMPRESSED : quantization_packing(self->quantization);
    if (matrix->packing == PACKING_PLAIN)
        return tensor_refuse(codes, error,
                             "config.json has no \"quantization_config\" that says whether AWQ or "
                             "GPTQ packed it");
    matrix->zeros = companion(self, codes, zeros);
    bool needs_zeros =
        !is_compressed || quantization_has_zeros(self->quantization, module_of(codes->name).text);
    return require(self, codes, is_compressed ? "weight_scale" : "scales", &matrix->block_scales,
                   error) &&
           (!needs_zeros || require(self, codes, zeros, &matrix->zeros, error)) &&
           int4_describe(matrix, error) &&
           read_order(self, matrix,
                      companion(self, codes, is_compressed ? "weight_g_idx" : "g_idx"), error);
}

static bool is_packed_int4(const Tensor *tensor) {
    return tensor_is(tensor, "I32") &&
           (ends_with(tensor->name, "_packed") || ends_with(tensor->name, ".qweight"));
}

static bool describe_safetensors(Container *self, StoredMatrix *matrix, Error *error) {
    const Tensor *codes = matrix->codes;
    bool is_matrix = matrix->columns % MATRIX_COLUMN_UNIT == 0;
    if (is_matrix && tensor_is(codes, "U8"))
        return describe_fp4(self, matrix, error);
    if (is_matrix && tensor_is(codes, "F8_E4M3"))
        return describe_fp8(self, matrix, error);
    if (is_matrix && is_packed_int4(codes))
        return describe_int4(self, matrix, error);
    if (!codes->is_float)
        return error_set(error, "%s: tensor %s is %s; only %sBF16, F16 and F32 are read",
                         codes->path, codes->name, codes->dtype,
                         is_matrix ? "NVFP4, FP8, MXFP4, INT4 packed in I32, " : "");
    matrix->format = codes->format;
    if (!matrix->is_transposed)
        return check_shape(self, matrix, codes, matrix->rows, matrix->columns, error);
    matrix->packing = PACKING_TRANSPOSED;
    return check_shape(self, matrix, codes, matrix->columns, matrix->rows, error);
}

static bool open_safetensors(Container *self, Error *error) {
    if (!quantization_read(self->path, &self->quantization, error) ||
        !safetensors_open(self->path, &self->tensors, error))
        return false;
    for (size_t i = 0; i < self->tensors.count; i++) {
        const Tensor *tensor = &self->tensors.tensors[i];
        bool is_fp4 = tensor_is(tensor, "U8") &&
                      (ends_with(tensor->name, "_packed") || ends_with(tensor->name, "_blocks"));
        /* NVFP4's block scales are E4M3 too. */
        self->is_quantised |= tensor_is(tensor, "F8_E4M3") || is_fp4 || is_packed_int4(tensor);
    }
    return true;
}

/* GGUF */

static bool describe_gguf(Container *self, StoredMatrix *matrix, Error *error) {
    const Tensor *codes = matrix->codes;
    if (!check_shape(self, matrix, codes, matrix->rows, matrix->columns, error))
        return false;
    matrix->format = codes->format;
    matrix->packing = codes->is_float ? PACKING_PLAIN : PACKING_GGUF;
    if (matrix->columns % MATRIX_COLUMN_UNIT != 0)
        return codes->is_float ||
               tensor_refuse(codes, error, "it is %s, but must be floats", codes->dtype);
    if (!format_has_row_scales(matrix->format))
        return true;
    const Tensor *scale = companion(self, codes, "scale");
    matrix->rounds_activations =
        companion(self, codes, "input_scale") && !json_member(self->quantization, codes->name);
    return !scale || stored_set_scales(matrix, scale, matrix->rows, matrix->columns, error);
}

/* An object with a member for each tensor that has a note. The converter writes one to say that an
 * NVFP4 tensor was made for 16-bit activations, which suit any other too. */
static json_object *list_weight_only(const GgufMetadata *metadata) {
    json_object *list = json_object_new_object();
    GgufArray tensors = gguf_array(metadata, "general.tensor_extra.name");
    const char *text;
    for (size_t length; gguf_next_text(&tensors, &text, &length);) {
        TensorName name = tensor_name("%.*s", (int)length, text);
        json_object_object_add(list, name.text, json_object_new_boolean(true));
    }
    return list;
}

static bool open_gguf(Container *self, Error *error) {
    AUTO(gguf_free) GgufMetadata metadata = {0};
    if (!gguf_open(self->path, &metadata, &self->tensors, error))
        return false;
    self->gguf = json_object_get(metadata.values);
    self->quantization = list_weight_only(&metadata);
    for (size_t i = 0; i < self->tensors.count; i++)
        self->is_quantised |= !self->tensors.tensors[i].is_float;
    return true;
}

/* Either */

Container *container_open(const char *path, Error *error) {
    Container *self = xcalloc(1, sizeof *self);
    self->path = xstrdup(path);
    if (!(file_is_folder(path) ? open_safetensors : open_gguf)(self, error)) {
        container_close(self);
        return NULL;
    }
    self->taken = xcalloc(self->tensors.count, sizeof(bool));
    return self;
}

void container_close(Container *self) {
    if (!self)
        return;
    tensors_close(&self->tensors);
    json_object_put(self->gguf);
    json_object_put(self->quantization);
    for (size_t i = 0; i < self->orders.length / sizeof(ColumnOrder); i++)
        free(((ColumnOrder *)self->orders.data)[i].columns);
    buffer_free(&self->orders);
    free(self->taken);
    free(self->path);
    free(self);
}

void container_hollow(Container *self) {
    for (size_t i = 0; i < self->tensors.count; i++)
        self->tensors.tensors[i].is_hollow = true;
}

bool container_describe(Container *self, StoredMatrix *matrix, Error *error) {
    REQUIRE(matrix->codes);
    take(self, matrix->codes);
    matrix->stored_rows = matrix->rows;
    return (self->gguf ? describe_gguf : describe_safetensors)(self, matrix, error);
}

/* compressed-tensors puts it in the attention's module, and the others in the matrix's. The cache
 * has one scale for a layer, so of several the largest is the one that clips nothing. */
bool container_kv_scale(Container *self, const char *weights, const char *leaf, float *scale,
                        Error *error) {
    const Tensor *tensor = take(self, find_beside(self, module_of(weights).text, leaf)
                                          ?: find_beside(self, weights, leaf));
    *scale = 0;
    if (!tensor || !(self->gguf || quantization_scales_fp8_kv(self->quantization)))
        return true;
    uint64_t count = tensor_value_count(tensor);
    if (!tensor->is_float || count < 1 || count > MAX_KV_SCALES)
        return tensor_refuse(tensor, error, "it must be one float, or one for each head");
    float values[MAX_KV_SCALES];
    if (!tensor_read(tensor, 0, (int)count, values, error))
        return false;
    for (uint64_t i = 0; i < count; i++) {
        if (!(values[i] > 1e-20f && values[i] < 1e20f))
            return tensor_refuse(tensor, error, "%g is no usable scale", values[i]);
        *scale = MAX(*scale, values[i]);
    }
    return true;
}

/* What is left over */

/* The config has said that the zero points of floats are zero. */
static bool is_left_by_calibration(const char *name) {
    static const char *const endings[] = {"._amax",        "._global_amax", ".q_scale",
                                          ".prob_scale",   ".output_scale", ".input_scale",
                                          ".weight_shape", "_zero_point"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (ends_with(name, endings[i]))
            return true;
    return false;
}

static bool is_of_no_use(const char *name, const char *unused) {
    /* The vision tower; copies of the embedding and the head; RoPE's frequencies. */
    static const char *const anywhere[] = {
        "visual.",           "vision_tower.",       "lm_head.",
        "mtp.embed_tokens.", "nextn.embed_tokens.", "nextn.shared_head_head.",
        "rotary_emb.",       "rope_freqs.",         "vision_model.",
        "model.connector."};
    for (size_t i = 0; i < COUNT_OF(anywhere); i++)
        if (strstr(name, anywhere[i]))
            return true;
    return unused && strstr(name, unused);
}

/* The module's weights, or the stack whose name this one extends, if the plan has them. */
static const Tensor *weights_beside(const Container *self, const char *name) {
    const Tensor *weights = find_beside(self, name, "weight_packed")
                                ?: find_beside(self, name, "qweight")
                                ?: find_beside(self, name, "weight");
    const char *stack_end = weights ? NULL : strstr(name + module_length(name), "_proj_");
    if (stack_end) {
        AUTO_FREE char *stack = xasprintf("%.*s_proj", (int)(stack_end - name), name);
        weights = container_find(self, stack);
    }
    return weights && self->taken[weights - self->tensors.tensors] ? weights : NULL;
}

/* AutoGPTQ gives every layer that it packs a bias, of zeros if the model has none. */
static bool is_zero_bias(const Tensor *tensor, const Tensor *weights) {
    uint64_t count = tensor_value_count(tensor);
    if (!ends_with(tensor->name, ".bias") || !is_packed_int4(weights) || !tensor->is_float ||
        count > MIN(weights->bytes, INT_MAX))
        return false;
    AUTO_FREE float *values = xcalloc(count, sizeof *values);
    bool is_zero = tensor->is_hollow || tensor_read(tensor, 0, (int)count, values, &(Error){0});
    for (size_t i = 0; i < count; i++)
        is_zero &= values[i] == 0;
    return is_zero;
}

bool container_check_rest(const Container *self, const char *unused, Error *error) {
    const Tensor *unknown = NULL;
    size_t count = 0;
    for (size_t i = 0; i < self->tensors.count; i++) {
        const Tensor *tensor = &self->tensors.tensors[i];
        if (self->taken[i] || is_left_by_calibration(tensor->name))
            continue;
        const Tensor *weights = weights_beside(self, tensor->name);
        if (weights && is_zero_bias(tensor, weights))
            continue;
        if (weights)
            return tensor_refuse(tensor, error,
                                 "it would change what %s (%s) computes, and is not supported",
                                 weights->name, weights->dtype);
        if (!is_of_no_use(tensor->name, unused))
            unknown = count++ ? unknown : tensor;
    }
    if (unknown && !unknown->is_hollow) /* the load will warn */
        log_warning("%s: tensor %.128s is unknown, and is left out (%zu in all)", unknown->path,
                    unknown->name, count);
    return true;
}
