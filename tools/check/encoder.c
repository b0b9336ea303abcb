/* The cases of the operations that encoders add. */
#include <math.h>

#include "base/memory.h"
#include "cases.h"

/* Odd row counts get a spread small enough for epsilon to matter, and even ones a mean that is far
 * larger than the spread. */
static void layer_norm(Harness *harness, const void *argument) {
    LayerNormOp op = *(const LayerNormOp *)argument;
    size_t count = (size_t)op.rows * op.width;
    float *input = op.rows % 2 ? harness_random(harness, count, -0.01f, 0.01f)
                               : harness_random(harness, count, 90, 110);
    op.input = input;
    op.weight = harness_random(harness, op.width, 0.5f, 1.5f);
    op.bias = harness_random(harness, op.width, -1, 1);
    op.output = op.rows % 3 ? harness_allocate(harness, count * sizeof(float)) : input;
    op.epsilon = 1e-5f;
    harness_add(harness, (Op){OP_LAYER_NORM, .layer_norm = op});
    harness_observe(harness, "output", op.output, op.rows, op.width, harness->bounds.fp32);
}

typedef struct {
    const char *name;
    int rows, width, terms; /* with `starts`, the most that a row has */
    bool starts, indices, weights, targets, adds;
} GatherShape;

static void gather(Harness *harness, const void *argument) {
    const GatherShape *shape = argument;
    int rows = shape->rows, terms = rows * MAX(shape->terms, 1), outputs = rows + 2;
    AUTO_FREE int32_t *starts = xcalloc(rows + 1, sizeof *starts);
    AUTO_FREE int32_t *indices = xcalloc(terms, sizeof *indices);
    AUTO_FREE int32_t *targets = random_order(&harness->random, outputs);
    for (int r = 0; r < rows; r++)
        starts[r + 1] = starts[r] + random_below(&harness->random, shape->terms + 1);
    for (int i = 0; i < terms; i++)
        indices[i] = random_below(&harness->random, terms);
    GatherOp op = {.terms = shape->terms, .rows = rows, .width = shape->width, .adds = shape->adds};
    op.table = harness_random(harness, (size_t)terms * op.width, -1, 1);
    op.starts = shape->starts ? harness_upload(harness, starts, (rows + 1) * sizeof *starts) : NULL;
    op.indices = shape->indices ? harness_upload(harness, indices, terms * sizeof *indices) : NULL;
    op.weights = shape->weights ? harness_random(harness, terms, -1, 1) : NULL;
    op.targets = shape->targets ? harness_upload(harness, targets, rows * sizeof *targets) : NULL;
    op.output = harness_random(harness, (size_t)outputs * op.width, -1, 1); /* two rows stay */
    harness_add(harness, (Op){OP_GATHER, .gather = op});
    harness_observe(harness, "output", op.output, outputs, op.width,
                    shape->terms ? harness->bounds.fp32 : 0);
}

typedef struct {
    int heads, head_dim;
    bool rotates;
    float size;     /* of the queries' elements; a large one leaves few keys any weight */
    int lengths[8]; /* of the sequences, up to a 0 */
    int first_query, queries;
} EncoderShape;

static const float *random_rotary(Harness *harness, size_t rows, size_t dim) {
    AUTO_FREE float *table = random_floats(&harness->random, rows * dim, -4, 4);
    for (float *row = table; row < table + rows * dim; row += dim) {
        for (size_t i = 0; i < dim / 2; i++) {
            row[dim / 2 + i] = sinf(row[i]);
            row[i] = cosf(row[i]);
        }
    }
    return harness_upload(harness, table, rows * dim * sizeof *table);
}

static void encoder_attention(Harness *harness, const void *argument) {
    const EncoderShape *shape = argument;
    EncoderAttentionOp op = {.heads = shape->heads,
                             .head_dim = shape->head_dim,
                             .first_query = shape->first_query,
                             .queries = shape->queries};
    int32_t starts[COUNT_OF(shape->lengths)] = {0};
    for (const int *length = shape->lengths; *length; length++) {
        starts[++op.sequences] = op.rows += *length;
        op.max_rows = MAX(op.max_rows, *length);
    }
    size_t width = (size_t)op.heads * op.head_dim, count = op.rows * width;
    AUTO_FREE float *input = random_floats(&harness->random, 3 * count, -1.7f, 1.7f);
    for (size_t i = 0; i < 3 * count; i++)
        input[i] *= i / width % 3 ? 1 : shape->size;
    op.input = harness_upload(harness, input, 3 * count * sizeof *input);
    op.starts = harness_upload(harness, starts, (op.sequences + 1) * sizeof *starts);
    op.rotary = shape->rotates ? random_rotary(harness, op.rows, op.head_dim) : NULL;
    op.output = harness_allocate(harness, encoder_queries(&op) * width * sizeof(float));
    harness_add(harness, (Op){OP_ENCODER_ATTENTION, .encoder_attention = op});
    harness_observe(harness, "output", op.output, encoder_queries(&op), (int)width,
                    harness->bounds.f16_attention * MAX(1, shape->size / 4));
}

/* A layer of BERT, which a backend may fuse in places. */
static void encoder_layer(Harness *harness, const void *argument) {
    enum { WIDTH = 64, INNER = 160 };
    const GemmShape *shape = argument;
    int rows = shape->rows;
    float *x = harness_random(harness, (size_t)rows * WIDTH, -1, 1);
    float *wide = harness_allocate(harness, sizeof(float) * rows * 3 * WIDTH);
    float *mixed = harness_allocate(harness, sizeof(float) * rows * WIDTH);
    const int32_t starts[] = {0, 4, rows};
    EncoderAttentionOp attention = {.input = wide,
                                    .rows = rows,
                                    .sequences = 2,
                                    .max_rows = rows,
                                    .heads = 2,
                                    .head_dim = WIDTH / 2,
                                    .output = mixed};
    attention.starts = harness_upload(harness, starts, sizeof starts);
    LayerNormOp norm = {x, .output = x, .rows = rows, .width = WIDTH, .epsilon = 1e-12f};
    norm.weight = norm.bias = harness_random(harness, WIDTH, 0.5f, 1.5f);
    const LinearOp gemms[] = {
        {{.rows = 3 * WIDTH, .columns = WIDTH}, x, .output = wide},
        {{.rows = WIDTH, .columns = WIDTH}, mixed, .output = x, .mode = LINEAR_ADD},
        {{.rows = INNER, .columns = WIDTH}, x, .output = wide, .mode = LINEAR_GELU},
        {{.rows = WIDTH, .columns = INNER}, wide, .output = x, .mode = LINEAR_ADD}};
    for (size_t i = 0; i < COUNT_OF(gemms); i++) {
        LinearOp op = gemms[i];
        op.matrix = harness_matrix(harness, shape->format, op.matrix.rows, op.matrix.columns, 1, 1);
        op.bias = harness_random(harness, op.matrix.rows, -1, 1);
        op.rows = rows;
        harness_add(harness, (Op){OP_LINEAR, .linear = op});
        if (op.mode == LINEAR_STORE)
            harness_add(harness, (Op){OP_ENCODER_ATTENTION, .encoder_attention = attention});
        else if (op.mode == LINEAR_ADD)
            harness_add(harness, (Op){OP_LAYER_NORM, .layer_norm = norm});
    }
    harness_observe(harness, "output", x, rows, WIDTH,
                    shape->format == FORMAT_Q8 ? 2 * harness->bounds.coded_linear
                                               : harness->bounds.f16_attention);
}

void check_encoders(Suite *suite) {
    static const int sizes[][2] = {{1, 32}, {2, 384}, {3, 1152}, {72, 96}, {4, 4608}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        suite_check(suite, layer_norm, &(LayerNormOp){.rows = sizes[i][0], .width = sizes[i][1]},
                    "layer_norm rows=%d width=%d", sizes[i][0], sizes[i][1]);

    static const GatherShape gathers[] = {
        {"positions", 70, 384, .indices = true, .adds = true},
        {"interpolation", 9, 1152, 4, .indices = true, .weights = true, .adds = true},
        {"pooling", 30, 96, 7, .starts = true},
        {"scatter", 5, 32, .indices = true, .targets = true}};
    for (size_t i = 0; i < COUNT_OF(gathers); i++)
        suite_check(suite, gather, &gathers[i], "gather %s", gathers[i].name);

    static const EncoderShape shapes[] = {{3, 32, false, 1, .lengths = {1, 17, 64, 2, 65, 35, 7}},
                                          {2, 64, false, 30, .lengths = {130, 5}},
                                          {4, 72, true, 2, .lengths = {36, 100}},
                                          {1, 32, true, 3, .lengths = {3, 450}},
                                          {4, 8, true, 1, .lengths = {50, 9}},
                                          {2, 80, false, 1, .lengths = {49}},
                                          {1, 128, true, 1, .lengths = {4, 70}},
                                          {2, 48, true, 1, {10, 90, 3, 30, 8}, 75, 40}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        suite_check(suite, encoder_attention, &shapes[i], "encoder_attention heads=%dx%d first=%d",
                    shapes[i].heads, shapes[i].head_dim, shapes[i].lengths[0]);

    for (int i = 0; i < 4; i++) {
        GemmShape shape = {i / 2 ? FORMAT_Q8 : FORMAT_F16, .rows = i % 2 ? 67 : 9};
        suite_check(suite, encoder_layer, &shape, "encoder_layer %s rows=%d",
                    format_name(shape.format), shape.rows);
    }
}
