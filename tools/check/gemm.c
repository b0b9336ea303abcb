/* The cases of the operations on weight matrices. */
#include <math.h>
#include <string.h>

#include "base/floats.h"
#include "base/memory.h"
#include "cases.h"

/* One GEMM */

/* Whether the backend under test rounds that many rows of input to the matrix's own format. */
static bool narrows_inputs(const Suite *suite, Format format, int outputs, int columns, int rows) {
    Backend *backend = suite->backend;
    return backend->gemm_path_name && format_has_row_scales(format) &&
           strstr(backend->gemm_path_name(backend, &(Matrix){format, outputs, columns, NULL}, rows),
                  format_name(format));
}

/* Rounds a row as docs/reference/cuda.md says that a prefill does. */
static void round_row(Format format, float *row, int columns) {
    float largest = 0;
    for (int i = 0; i < columns; i++)
        largest = fmaxf(largest, fabsf(row[i]));
    if (largest == 0)
        return;
    float unit = ldexpf(1, ilogbf(largest) - (format == FORMAT_FP8 ? 7 : 10));
    for (float *block = row; block < row + columns; block += NVFP4_BLOCK) {
        float top = 0;
        for (int i = 0; i < NVFP4_BLOCK; i++)
            top = fmaxf(top, fabsf(block[i]));
        float step = unit * e4m3_to_float(e4m3_from_float(top / unit * (1 / E2M1_MAX)));
        for (int i = 0; i < NVFP4_BLOCK; i++)
            block[i] = format == FORMAT_FP8 ? unit * e4m3_to_float(e4m3_from_float(block[i] / unit))
                       : step > 0 ? step * e2m1_to_float(e2m1_from_float(block[i] * (1 / step)))
                                  : 0;
    }
}

/* For the reference, whose memory is the host's: does the norm, with the rounding in its middle. */
static void round_inputs(LinearOp *op, float *input) {
    int columns = op->matrix.columns;
    for (float *row = input; row < input + (size_t)op->rows * columns; row += columns) {
        double squares = 0;
        for (int i = 0; op->norm && i < columns; i++) {
            squares += (double)row[i] * row[i];
            row[i] *= op->norm[i];
        }
        round_row(op->matrix.format, row, columns);
        for (int i = 0; op->norm && i < columns; i++)
            row[i] /= (float)sqrt(squares / columns + op->epsilon);
    }
    op->norm = NULL;
}

/* A block's 127 sets its scale. For Q8 it must do so by x86_q8.h's rule too, so one other word of
 * four is large, and the rest are small. */
static int exact_code(Random *random, Format format, size_t block, size_t column) {
    size_t full = block % Q8_BLOCK, large_word = (full / 4 + 1 + block % 7) % (Q8_BLOCK / 4);
    if (column == full)
        return 127;
    if (format != FORMAT_Q8)
        return random_below(random, 255) - 127;
    if (column / 4 == large_word)
        return (48 + random_below(random, 80)) * (random_below(random, 2) ? 1 : -1);
    return random_below(random, column == (full ^ 1) ? 17 : 33) - 16;
}

static float *random_input(Harness *harness, const GemmShape *shape) {
    static const float extremes[] = {3e5f, 1e-7f, 0, 1, 2e4f};
    size_t count = (size_t)shape->rows * shape->columns;
    if (harness->timer)
        return harness_random(harness, count, -1, 1);
    AUTO_FREE float *host = random_floats(&harness->random, count, -1.7f, 1.7f);
    for (int r = 0; r < shape->rows; r++) {
        float *row = host + (size_t)r * shape->columns;
        float size = shape->input == INPUT_EXTREME ? extremes[r % COUNT_OF(extremes)]
                     : shape->norm                 ? random_between(&harness->random, 0.002f, 0.02f)
                                                   : random_between(&harness->random, 0.5f, 1);
        for (int i = 0; i < shape->columns; i++)
            row[i] *= i / Q8_BLOCK % 3 ? size : size / 2;
        if (shape->input == INPUT_EXTREME && size == 1)
            row[random_below(&harness->random, shape->columns)] = 9e4f;
    }
    for (size_t i = 0; shape->input == INPUT_EXACT && i < count; i++) {
        int code = exact_code(&harness->random, shape->format, i / Q8_BLOCK, i % Q8_BLOCK);
        host[i] = ldexpf((float)code, -7 - (int)(i / Q8_BLOCK % 3));
    }
    return harness_upload(harness, host, count * sizeof *host);
}

static void draw_parts(Harness *harness, GemmPart *parts, int count) {
    for (int i = 0; i < count; i++) {
        Matrix *m = &parts[i].matrix;
        *m = harness_matrix(harness, m->format, m->rows, m->columns, 1, 1);
    }
}

/* Adds `whole` as the forward pass does, with an operation for each part of its matrix. */
static void add_gemm(Harness *harness, LinearOp whole, const GemmPart *parts, int count, int copy) {
    int outputs = 0;
    for (int i = 0; i < count; i++)
        outputs += parts[i].matrix.rows;
    for (int i = 0, first = 0; i < count; first += parts[i++].matrix.rows) {
        LinearOp op = whole;
        op.matrix = parts[i].matrix;
        op.matrix.data =
            (char *)op.matrix.data + copy * matrix_copy_bytes(harness->backend, op.matrix);
        op.wide_input = parts[i].wide_input;
        if (count > 1 && whole.mode == LINEAR_SWIGLU) {
            op.mode = i ? LINEAR_GATED : LINEAR_STORE;
        } else if (count > 1) {
            op.output += first;
            op.bias = op.bias ? op.bias + first : NULL;
            op.output_stride = MAX(whole.output_stride, outputs);
        }
        harness_add(harness, (Op){OP_LINEAR, .linear = op});
    }
}

static void start_up_on(Harness *harness, const Matrix *matrix, int rows) {
    Backend *backend = harness->backend;
    Error warning;
    bool passed = !backend->check_gemms || backend->check_gemms(backend, matrix, rows, &warning);
    if (!passed)
        printf("warning: %s\n", warning.text);
    harness_observe_host(harness, "passed", &(float){passed}, 1, 1, 0);
}

void gemm_case(Harness *harness, const void *argument) {
    GemmCase test = *(const GemmCase *)argument;
    const GemmShape *shape = &test.shape;
    if (!test.parts[0].matrix.rows)
        test.parts[0].matrix = (Matrix){shape->format, shape->outputs, shape->columns, NULL};
    int parts = 0, gates = test.gates.matrix.rows;
    size_t bytes = gates ? matrix_copy_bytes(harness->backend, test.gates.matrix) : 0;
    while (parts < MAX_GEMM_PARTS && test.parts[parts].matrix.rows)
        bytes += matrix_copy_bytes(harness->backend, test.parts[parts++].matrix);
    int copies = harness_choose_copies(harness, bytes);
    draw_parts(harness, test.parts, parts);
    draw_parts(harness, &test.gates, gates > 0);
    if (test.checked)
        start_up_on(harness, &test.parts[0].matrix, shape->rows);
    if (test.checked && harness->backend->gemm_path_name)
        printf(
            "note: %s is by %s\n", harness->name,
            harness->backend->gemm_path_name(harness->backend, &test.parts[0].matrix, shape->rows));

    int width = shape->mode == LINEAR_SWIGLU ? shape->outputs / 2 : shape->outputs;
    size_t count = (size_t)shape->rows * width;
    float *input = random_input(harness, shape);
    LinearOp op = {test.parts[0].matrix, input, .rows = shape->rows, .mode = shape->mode};
    op.epsilon = 1e-5f;
    op.scale = test.scale;
    op.glu.kind = test.glu;
    op.norm = shape->norm ? harness_random(harness, shape->columns, 0.5f, 1.5f) : NULL;
    op.bias = shape->bias ? harness_random(harness, width, -1, 1) : NULL;
    op.output = shape->mode == LINEAR_ADD ? harness_random(harness, count, -1, 1)
                                          : harness_allocate(harness, count * sizeof(float));
    if (test.narrow && harness->backend->is_host)
        round_inputs(&op, input);
    LinearOp second = {.input = input, .norm = op.norm, .rows = op.rows, .epsilon = op.epsilon};
    second.output = gates ? harness_allocate(harness, sizeof(float) * op.rows * gates) : NULL;
    for (int copy = 0; copy < copies && !harness->missing_bytes; copy++) {
        add_gemm(harness, op, test.parts, parts, copy);
        add_gemm(harness, second, &test.gates, gates > 0, copy);
    }
    harness_run_timed(harness);

    bool rounds_inputs = shape->format >= FORMAT_Q8 && shape->input != INPUT_EXACT;
    float bound = !rounds_inputs               ? harness->bounds.float_linear
                  : shape->format == FORMAT_Q8 ? harness->bounds.q8_linear
                                               : harness->bounds.coded_linear;
    if (test.checked) /* which may take terms */
        bound = 1.2e-2f;
    if (test.narrow) /* the sums are BF16, and an addend may cancel most of a large one */
        bound = op.bias || shape->mode == LINEAR_ADD ? 1.5e-2f : 5e-3f;
    if (shape->mode == LINEAR_SWIGLU || mode_is_gelu(shape->mode))
        bound *= 3;                 /* a large factor multiplies the error of a small one */
    bool few = width <= GATE_GROUP; /* too few for a row's own mean */
    harness_observe(harness, "output", op.output, few ? 1 : shape->rows, few ? (int)count : width,
                    bound);
    if (gates)
        harness_observe(harness, "gates", second.output, op.rows, gates, bound);
}

/* When compared, every byte is 0x38, NVFP4's scales too. When timed, FP8 noise is good as both. */
static void *peer_operand(Harness *harness, Format format, size_t bytes) {
    if (harness->timer)
        return harness_allocate_state(harness, bytes, format == FORMAT_NVFP4 ? FORMAT_FP8 : format);
    char same[1024];
    return harness_upload_repeated(harness, memset(same, 0x38, sizeof same), sizeof same, bytes);
}

void peer_gemm_case(Harness *harness, const void *argument) {
    Backend *backend = harness->backend;
    PeerGemm op = *(const PeerGemm *)argument;
    size_t outputs = ROUND_UP(op.rows, MATRIX_BAND), tokens = ROUND_UP(op.tokens, MATRIX_BAND);
    size_t row_bytes = op.columns * sizeof(uint16_t);
    int copies = harness_choose_copies(harness, op.rows * format_code_bytes(op.format, op.columns));
    op.weights = peer_operand(harness, op.format, copies * outputs * row_bytes);
    op.inputs = peer_operand(harness, op.format, tokens * row_bytes);
    op.output = harness_allocate(harness, tokens * outputs * sizeof(float));

    float (*widen)(uint16_t) = op.format == FORMAT_F16 ? f16_to_float : bf16_to_float;
    float square = op.format == FORMAT_NVFP4 ? 1.5f * 1.5f / 2
                   : op.format == FORMAT_FP8 ? 1
                                             : powf(widen(0x3838), 2);
    float last = (float)op.columns * square;
    if (backend->peer_gemm && !harness->missing_bytes && backend->peer_gemm(backend, &op)) {
        for (int copy = 0; copy < copies; copy++) {
            harness_add(harness, (Op){OP_PEER_GEMM, .peer_gemm = op});
            op.weights = (const char *)op.weights + outputs * row_bytes;
        }
        harness_run_timed(harness);
        uint16_t sum;
        harness_read(harness, &sum, (uint16_t *)op.output + (size_t)op.rows * op.tokens - 1,
                     sizeof sum);
        last = widen(sum);
    } else if (backend->peer_gemm && op.format <= FORMAT_BF16) {
        last = NAN; /* every GPU has these two */
    }
    harness_observe_host(harness, "the last sum", &last, 1, 1, 4e-3f);
}

/* Embeddings, and copies of rows */

typedef struct {
    Format format;
    int columns;
    float scale;
} EmbedShape;

static void embed(Harness *harness, const void *argument) {
    enum { ROWS = 37, VOCABULARY = 261 };
    const EmbedShape *shape = argument;
    Row rows[ROWS] = {{.token = 0}, {.token = VOCABULARY - 1}, {.token = 5}};
    for (int r = 3; r < ROWS; r++)
        rows[r].token = random_below(&harness->random, VOCABULARY);
    Batch batch = {.rows = harness_upload(harness, rows, sizeof rows), .row_count = ROWS};
    EmbedOp op = {.batch = &batch, .scale = shape->scale};
    op.table = harness_matrix(harness, shape->format, VOCABULARY, shape->columns, 20, 1);
    op.output = harness_allocate(harness, sizeof(float) * ROWS * shape->columns);
    harness_add(harness, (Op){OP_EMBED, .embed = op});
    harness_observe(harness, "output", op.output, ROWS, shape->columns,
                    shape->format == FORMAT_F32 ? harness->bounds.f32_embed : 1e-6f);
}

/* The copy is filled in two calls, the later rows first, then read back and multiplied by. */
static void copy_rows(Harness *harness, const void *argument) {
    enum { SOURCE_ROWS = 261, LATER = 19, TOKENS = 3 };
    Backend *backend = harness->backend;
    Matrix copy = *(const Matrix *)argument;
    Matrix source = harness_matrix(harness, copy.format, SOURCE_ROWS, copy.columns, 1, 1);
    copy.data =
        harness_allocate(harness, backend->matrix_bytes(copy.format, copy.rows, copy.columns));
    AUTO_FREE int32_t *picks = xcalloc(copy.rows, sizeof *picks);
    AUTO_FREE Row *rows = xcalloc(copy.rows, sizeof *rows);
    for (int r = 0; r < copy.rows; r++) {
        picks[r] = r ? random_below(&harness->random, SOURCE_ROWS) : SOURCE_ROWS - 1;
        rows[r].token = r;
    }
    const int32_t *picked = harness_upload(harness, picks, copy.rows * sizeof *picks);
    CopyRowsOp later = {source, copy, picked + LATER, LATER, copy.rows - LATER};
    harness_add(harness, (Op){OP_COPY_ROWS, .copy_rows = later});
    harness_add(harness, (Op){OP_COPY_ROWS, .copy_rows = {source, copy, picked, 0, LATER}});

    Batch batch = {.rows = harness_upload(harness, rows, copy.rows * sizeof *rows),
                   .row_count = copy.rows};
    EmbedOp read = {copy, &batch,
                    .output = harness_allocate(harness, sizeof(float) * copy.rows * copy.columns)};
    harness_add(harness, (Op){OP_EMBED, .embed = read});
    harness_observe(harness, "rows", read.output, copy.rows, copy.columns,
                    copy.format == FORMAT_F32 ? harness->bounds.f32_embed : 1e-6f);
    LinearOp gemm = {.matrix = copy, .rows = TOKENS};
    gemm.input = harness_random(harness, (size_t)TOKENS * copy.columns, -1, 1);
    gemm.output = harness_allocate(harness, sizeof(float) * TOKENS * copy.rows);
    harness_add(harness, (Op){OP_LINEAR, .linear = gemm});
    harness_observe(harness, "GEMM", gemm.output, TOKENS, copy.rows, harness->bounds.coded_linear);
}

/* An MLP and the projections after it, which a backend may fuse */

typedef struct {
    Format format, sibling_format;
    int rows, hidden, inner;
    float rise; /* of the inner layer's later columns, which then outgrow the scale so far */
    bool narrow;
    float gain; /* of the norm, or 0. The residual and the inner layer grow as its square. */
} ChainShape;

enum { CHAIN_GEMMS = 4, PROJECTED = 136, CHAIN_GATES = 24 };

static size_t output_count(const LinearOp *op) {
    return (size_t)op->rows * op->matrix.rows;
}

/* Returns the host's copy of the residual and of the two projections, one after the other. */
static float *run_chain(Harness *harness, const LinearOp *ops, const float *start, bool fused) {
    harness->backend->copy(harness->backend, ops[1].output, start,
                           output_count(&ops[1]) * sizeof *start);
    for (int i = 0; i < CHAIN_GEMMS; i++) {
        harness_add(harness, (Op){OP_LINEAR, .linear = ops[i]});
        if (!fused)
            harness_run(harness);
    }
    float *results =
        xcalloc(ops->rows, sizeof(float) * (ops[1].matrix.rows + PROJECTED + CHAIN_GATES));
    float *result = results;
    for (int i = 1; i < CHAIN_GEMMS; result += output_count(&ops[i++]))
        harness_read(harness, result, ops[i].output, output_count(&ops[i]) * sizeof *result);
    return results;
}

/* Records 1 plus the root mean square of a - b, relative to b's: 1 on the reference. */
static void observe_distance(Harness *harness, const float *a, const float *b, size_t count,
                             float bound) {
    double differences = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        differences += pow(a[i] - b[i], 2);
        squares += pow(b[i], 2);
    }
    harness_observe_host(harness, "distance from separate GEMMs",
                         &(float){1 + (float)sqrt(differences / squares)}, 1, 1, bound);
}

static void chain(Harness *harness, const void *argument) {
    const ChainShape *shape = argument;
    int rows = shape->rows, hidden = shape->hidden, inner = shape->inner;
    float gain = scale_or_one(shape->gain), size = gain * gain;
    const float *start = harness_random(harness, (size_t)rows * hidden, -size, size);
    float *residual = harness_allocate(harness, sizeof(float) * rows * hidden);
    float *between = harness_allocate(harness, sizeof(float) * rows * inner);
    const float *norm = harness_random(harness, hidden, 0.5f * gain, 1.5f * gain);
    LinearOp ops[CHAIN_GEMMS] = {
        {.input = residual, .norm = norm, .output = between, .mode = LINEAR_SWIGLU},
        {.input = between, .output = residual, .mode = LINEAR_ADD},
        {.input = residual, .norm = norm},
        {.input = residual, .norm = norm}};
    ops[0].matrix = harness_matrix(harness, shape->format, 2 * inner, hidden, 1, shape->rise);
    ops[1].matrix = harness_matrix(harness, shape->format, hidden, inner, 1, 1);
    ops[2].matrix = harness_matrix(harness, shape->format, PROJECTED, hidden, 1, 1);
    ops[3].matrix = harness_matrix(harness, shape->sibling_format, CHAIN_GATES, hidden, 1, 1);
    for (LinearOp *op = ops; op < ops + CHAIN_GEMMS; op++) {
        op->rows = rows;
        op->epsilon = 1e-5f * size * size;
        op->output =
            op->output ? op->output : harness_allocate(harness, output_count(op) * sizeof(float));
    }

    AUTO_FREE float *fused = run_chain(harness, ops, start, true);
    AUTO_FREE float *separate = run_chain(harness, ops, start, false);

    /* Four bits are off by a tenth in each GEMM, and the worst of many outputs by far more. */
    float bound = !shape->narrow                ? 6 * harness->bounds.coded_linear
                  : shape->format == FORMAT_FP8 ? 0.4f
                                                : 1.2f;
    float apart = shape->narrow ? 3e-3f : 1e-4f; /* a subnormal code may be rounded twice */
    size_t at = 0;
    for (int i = 1; i < CHAIN_GEMMS; at += output_count(&ops[i++])) {
        harness_observe_host(harness, "output", fused + at, rows, ops[i].matrix.rows, bound);
        observe_distance(harness, fused + at, separate + at, output_count(&ops[i]), apart);
    }
}

static void check_chains(Suite *suite) {
    static const ChainShape shapes[] = {
        {FORMAT_NVFP4, FORMAT_BF16, 16, 288, 544, 1, false, 0},
        {FORMAT_NVFP4, FORMAT_BF16, 29, 544, 32, 1, false, 0},
        {FORMAT_NVFP4, FORMAT_BF16, 43, 64, 32, 1, false, 0},
        {FORMAT_NVFP4, FORMAT_BF16, 2, 32, 18592, 4, false, 0}, /* wider than shared memory holds */
        {FORMAT_NVFP4, FORMAT_BF16, 70, 96, 864, 4, false, 0},
        {FORMAT_NVFP4, FORMAT_FP8, 131, 64, 544, 1, false, 0},
        {FORMAT_FP8, FORMAT_FP8, 67, 96, 864, 4, false, 0},
        {FORMAT_Q8, FORMAT_BF16, 37, 160, 96, 1, false, 0},
        {FORMAT_BF16, FORMAT_BF16, 66, 96, 864, 4, false, 0},
        {FORMAT_Q4_K, FORMAT_Q6_K, 17, 768, 256, 1, false, 0},   /* blocks share its bands */
        {FORMAT_Q3_K, FORMAT_BF16, 35, 256, 256, 1, false, 0},   /* in two launches */
        {FORMAT_BF16, FORMAT_Q8, 5, 288, 2080, 1, false, 1e-3f}, /* too small for F16 */
        {FORMAT_BF16, FORMAT_FP8, 19, 160, 96, 1, false, 150}    /* some tokens are too large */
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        ChainShape shape = shapes[i];
        shape.narrow = narrows_inputs(suite, shape.format, PROJECTED, shape.hidden, shape.rows);
        suite_check(suite, chain, &shape, "chain %s and %s rows=%d hidden=%d inner=%d",
                    format_name(shape.format), format_name(shape.sibling_format), shape.rows,
                    shape.hidden, shape.inner);
    }
}

/* The same, where the parts of a projection differ in format */

enum { GATE, UP, DOWN, Q_PART, K_PART, V_PART, GATES, MIXED_GEMMS };

typedef struct {
    GemmPart parts[MIXED_GEMMS];
    int rows;
    bool narrow; /* the backend under test rounds some inputs to their matrix's format */
} MixedShape;

enum { MIXED_WIDTH = 256 };
static const int mixed_heights[MIXED_GEMMS] = {MIXED_WIDTH, MIXED_WIDTH, MIXED_WIDTH, 144,
                                               16,          48,          24};

static void mixed_formats(Harness *harness, const void *argument) {
    enum { GAP = 16 }; /* after each row of the projections, which no part may write */
    MixedShape shape = *(const MixedShape *)argument;
    const int *heights = mixed_heights;
    int stride = heights[Q_PART] + heights[K_PART] + heights[V_PART] + GAP;
    size_t rows = shape.rows;
    float *residual = harness_random(harness, rows * MIXED_WIDTH, -1, 1);
    float *between = harness_allocate(harness, sizeof(float) * rows * MIXED_WIDTH);
    float *projected = harness_random(harness, rows * stride, -1, 1);
    float *gates = harness_allocate(harness, sizeof(float) * rows * heights[GATES]);
    const float *norm = harness_random(harness, MIXED_WIDTH, 0.5f, 1.5f);
    const float *bias = shape.parts[0].wide_input ? NULL : harness_random(harness, stride, -1, 1);
    draw_parts(harness, shape.parts, MIXED_GEMMS);

    LinearOp normed = {.input = residual, .norm = norm, .rows = shape.rows, .epsilon = 1e-5f};
    LinearOp gate_up = normed, qkv = normed;
    LinearOp down = {.input = between, .output = residual, .rows = shape.rows, .mode = LINEAR_ADD};
    gate_up.output = between;
    gate_up.mode = LINEAR_SWIGLU;
    qkv.output = projected;
    qkv.output_stride = stride;
    qkv.bias = bias;
    normed.output = gates;
    add_gemm(harness, gate_up, &shape.parts[GATE], 2, 0);
    add_gemm(harness, down, &shape.parts[DOWN], 1, 0);
    add_gemm(harness, qkv, &shape.parts[Q_PART], 3, 0);
    add_gemm(harness, normed, &shape.parts[GATES], 1, 0);

    float bound = shape.narrow ? 1.2f : 3 * harness->bounds.coded_linear;
    harness_observe(harness, "residual", residual, shape.rows, MIXED_WIDTH, bound);
    harness_observe(harness, "projections", projected, shape.rows, stride, bound);
    harness_bound_typical(harness, bound / 5);
    harness_observe(harness, "gates", gates, shape.rows, heights[GATES], bound);
}

static void check_mixed_formats(Suite *suite) {
    static const Format mixes[][MIXED_GEMMS] = {
        {FORMAT_Q4_K, FORMAT_IQ4_XS, FORMAT_Q6_K, FORMAT_Q4_K, FORMAT_Q8, FORMAT_Q6_K, FORMAT_F32},
        {FORMAT_FP8, FORMAT_NVFP4, FORMAT_NVFP4, FORMAT_NVFP4, FORMAT_FP8, FORMAT_NVFP4,
         FORMAT_BF16}};
    for (size_t mix = 0; mix < COUNT_OF(mixes); mix++) {
        for (int i = 0; i < (mix ? 4 : 2); i++) {
            MixedShape shape = {.rows = i % 2 ? 66 : 5};
            bool wide = i / 2;
            for (int p = 0; p < MIXED_GEMMS; p++) {
                Matrix m = {mixes[mix][p], mixed_heights[p], MIXED_WIDTH, NULL};
                shape.parts[p] = (GemmPart){m, wide};
                shape.narrow |=
                    !wide && narrows_inputs(suite, m.format, m.rows, m.columns, shape.rows);
            }
            suite_check(suite, mixed_formats, &shape, "parts from %s rows=%d%s",
                        format_name(mixes[mix][GATE]), shape.rows, wide ? " wide" : "");
        }
    }
    GemmCase timed = {
        {FORMAT_Q8, LINEAR_STORE, 7, 80, 256, true, false, INPUT_PLAIN},
        {{.matrix = {FORMAT_Q8, 48, 256, NULL}}, {.matrix = {FORMAT_Q4_K, 32, 256, NULL}}},
        .gates.matrix = {FORMAT_BF16, 24, 256, NULL}};
    suite_check(suite, gemm_case, &timed, "parts with gates");
}

/* The shapes that are compared */

static void check_named(Suite *suite, const char *kind, float scale, GemmShape shape) {
    static const char *const modes[] = {"store", "add", "swiglu", "gated", "gelu", "tanh gelu"};
    static const char *const inputs[] = {"", " extreme", " exact"};
    if (shape.mode == LINEAR_SWIGLU)
        shape.outputs = ROUND_UP(shape.outputs, 2 * GATE_GROUP);
    shape.bias = shape.bias && shape.mode != LINEAR_SWIGLU;
    GemmCase test = {
        shape, .scale = scale,
        .narrow = narrows_inputs(suite, shape.format, shape.outputs, shape.columns, shape.rows)};
    suite_check(suite, gemm_case, &test, "%s %s %s rows=%d matrix=%dx%d%s%s%s", kind,
                format_name(shape.format), modes[shape.mode], shape.rows, shape.outputs,
                shape.columns, shape.norm ? " norm" : "", shape.bias ? " bias" : "",
                inputs[shape.input]);
}

static void check_linear(Suite *suite, GemmShape shape) {
    check_named(suite, "linear", 0, shape);
}

static void check_linears(Suite *suite, Format format) {
    /* Rows, outputs and columns: ragged against every tile, SmolLM2's width, then the 27B's. */
    static const int sizes[][3] = {{1, 259, 576},  {57, 96, 32},   {16, 130, 1056}, {32, 33, 288},
                                   {70, 300, 160}, {131, 67, 576}, {19, 3, 64},     {65, 6, 96},
                                   {2, 48, 5120},  {9, 20, 17408}, {66, 290, 1056}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        for (LinearMode mode = LINEAR_STORE; mode <= LINEAR_SWIGLU; mode++)
            if (i < 8 || mode == (i + format) % 3)
                check_linear(suite, (GemmShape){format, mode, sizes[i][0], sizes[i][1], sizes[i][2],
                                                (i + mode) % 2, i % 4 < 2, INPUT_PLAIN});
    for (int rows = 1; rows <= 33; rows++)
        check_linear(suite, (GemmShape){format, (rows + format) % 3, rows, 17 + 5 * rows,
                                        32 * (1 + rows % 5), rows % 2, rows % 4 < 2, INPUT_PLAIN});
    for (int rows = 5; rows < 100; rows += 70)
        for (int norm = 0; norm < 2; norm++)
            check_linear(suite, (GemmShape){format, LINEAR_STORE, rows, 72, 192, norm, false,
                                            INPUT_EXTREME});
    for (LinearMode mode = LINEAR_STORE; format >= FORMAT_Q8 && mode <= LINEAR_SWIGLU; mode++)
        check_linear(suite,
                     (GemmShape){format, mode, 1 + 20 * mode, 150, 576, false, true, INPUT_EXACT});
}

/* The formats that have paths of their own on a GPU. */
static void check_narrow_linears(Suite *suite, Format format) {
    static const int sizes[][3] = {
        {16, 130, 5120}, {41, 40, 6144}, {64, 33, 17408}, /* the 27B's columns, few rows */
        {65, 24, 5120},  {67, 8, 6144},  {66, 16, 17408}, /* and many */
        {48, 700, 1568},                                  /* shares that cross bands */
        {3, 2001, 64},                                    /* several whole bands in a share */
        {129, 1096, 96}};                                 /* slices */
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        check_linear(suite, (GemmShape){format, (i + 2) % 3, sizes[i][0], sizes[i][1], sizes[i][2],
                                        i % 2, false, INPUT_PLAIN});
    check_linear(suite, (GemmShape){format, LINEAR_STORE, 80, 648, 64, true, true, INPUT_PLAIN});
}

static void start_up(Harness *harness, const void *argument) {
    Matrix matrix = harness_matrix(harness, *(const Format *)argument, 136, 608, 1, 1);
    start_up_on(harness, &matrix, 139);
}

/* 16-bit inputs, by the path that wins at start-up: on a Thor, one of cuBLASLt's. */
static void check_raced(Suite *suite, GemmShape shape) {
    GemmCase test = {shape, .checked = true};
    test.parts[0] = (GemmPart){{shape.format, shape.outputs, shape.columns, NULL}, true};
    suite_check(suite, gemm_case, &test, "raced %s %d x %d", format_name(shape.format),
                shape.outputs, shape.columns);
}

/* Whatever the check finds, the GEMMs after it must be right. */
static void check_start_up(Suite *suite, Format format) {
    suite_check(suite, start_up, &format, "checked %s at start-up", format_name(format));
    for (int rows = 9; rows < 100; rows += 70)
        check_named(suite, "checked", 0,
                    (GemmShape){format, LINEAR_STORE, rows, 72, 192, true, false, INPUT_PLAIN});
}

static void check_scales(Suite *suite) {
    static const Format formats[] = {FORMAT_BF16, FORMAT_Q8, FORMAT_NVFP4, FORMAT_FP8, FORMAT_Q4_K};
    for (const Format *format = formats; format < formats + COUNT_OF(formats); format++) {
        suite_check(suite, embed, &(EmbedShape){*format, 256, 12}, "embed %s scaled",
                    format_name(*format));
        for (int i = 0; i < 4; i++)
            check_named(suite, "scaled linear", 0.22f,
                        (GemmShape){*format, i % 2 ? LINEAR_ADD : LINEAR_STORE, i / 2 ? 70 : 5, 40,
                                    256, i % 3 == 0, true, INPUT_PLAIN});
    }
}

static void check_gelu(Suite *suite) {
    for (int i = 0; i < 6; i++) {
        Format format = (Format[]){FORMAT_BF16, FORMAT_NVFP4, FORMAT_Q8}[i / 2];
        GemmCase test = {{format, LINEAR_SWIGLU, i % 2 ? 70 : 5, 96, 64, false, false, INPUT_EXACT},
                         .glu = GLU_GELU};
        if (format == FORMAT_Q8)
            test.parts[0].matrix = test.parts[1].matrix = (Matrix){format, 48, 64, NULL};
        test.narrow = narrows_inputs(suite, format, 96, 64, test.shape.rows);
        suite_check(suite, gemm_case, &test, "gelu %s rows=%d", format_name(format),
                    test.shape.rows);
        for (LinearMode mode = LINEAR_GELU; mode <= LINEAR_GELU_TANH; mode++)
            check_linear(suite, (GemmShape){format, mode, test.shape.rows, 75, 96, false, i != 3,
                                            INPUT_EXACT});
    }
}

/* Small, since there are many formats. Those that most files hold get more. */
static void check_blocks(Suite *suite, Format format) {
    int unit = format_info(format)->block_weights, columns = unit < 256 ? 5 * unit : 2 * unit;
    suite_check(suite, copy_rows, &(Matrix){format, 21, unit < 256 ? 3 * unit : columns, NULL},
                "copy_rows %s", format_name(format));
    check_linear(suite,
                 (GemmShape){format, LINEAR_STORE, 1, 131, columns, false, true, INPUT_EXACT});
    check_linear(suite,
                 (GemmShape){format, format % 3, 34, 21, columns, false, false, INPUT_EXACT});
    check_linear(suite,
                 (GemmShape){format, (format + 1) % 3, 66, 40, unit, false, false, INPUT_EXACT});
    if (format < FORMAT_Q4_K || format > FORMAT_Q6_K)
        return;
    check_linear(suite,
                 (GemmShape){format, LINEAR_SWIGLU, 16, 160, 1280, true, false, INPUT_PLAIN});
    check_linear(suite, (GemmShape){format, LINEAR_ADD, 9, 20, 17408, false, false, INPUT_EXACT});
    check_linear(suite, (GemmShape){format, LINEAR_STORE, 5, 72, 256, false, false, INPUT_EXTREME});
}

void check_gemms(Suite *suite) {
    for (Format format = FORMAT_F32; format <= FORMAT_FP8_BLOCK; format++) {
        for (int rows = 40; rows < 200; rows += 107)
            suite_check(suite, copy_rows, &(Matrix){format, rows, rows < 100 ? 4384 : 96, NULL},
                        "copy_rows %s rows=%d", format_name(format), rows);
        for (int columns = 32; columns < 2500; columns += 1088)
            suite_check(suite, embed, &(EmbedShape){format, columns, 0}, "embed %s columns=%d",
                        format_name(format), columns);
        check_linears(suite, format);
        if (format == FORMAT_FP8_BLOCK) /* its inputs are never narrowed */
            continue;
        if (format >= FORMAT_NVFP4)
            check_narrow_linears(suite, format);
        if (suite->backend->peer_gemm && format != FORMAT_F32 && format != FORMAT_Q8)
            suite_check(suite, peer_gemm_case,
                        &(PeerGemm){format, 2 * MATRIX_BAND, 128, .tokens = 5}, "peer gemm %s",
                        format_name(format));
    }
    for (int format = FIRST_BLOCK_FORMAT; format < FORMAT_COUNT; format++)
        check_blocks(suite, format);
    check_chains(suite);
    check_mixed_formats(suite);
    check_scales(suite);
    check_gelu(suite);

    static const GemmShape large[] = {
        {FORMAT_NVFP4, LINEAR_SWIGLU, 16, 34816, 5120, true, false, INPUT_PLAIN},
        {FORMAT_NVFP4, LINEAR_ADD, 32, 5120, 17408, false, false, INPUT_PLAIN},
        {FORMAT_NVFP4, LINEAR_STORE, 67, 14336, 5120, true, false, INPUT_PLAIN},
        {FORMAT_NVFP4, LINEAR_STORE, 64, 16384, 5120, true, false, INPUT_PLAIN},
        {FORMAT_FP8, LINEAR_ADD, 130, 5120, 6144, false, false, INPUT_PLAIN},
        {FORMAT_Q4_K, LINEAR_SWIGLU, 16, 34816, 5120, true, false, INPUT_PLAIN},
        {FORMAT_Q6_K, LINEAR_ADD, 67, 5120, 17408, false, false, INPUT_PLAIN},
        {FORMAT_Q8, LINEAR_ADD, 1, 5120, 6144, false, false, INPUT_PLAIN},
        {FORMAT_BF16, LINEAR_STORE, 463, 96, 5120, true, false, INPUT_PLAIN}};
    for (size_t i = 0; suite->large && i < COUNT_OF(large); i++)
        check_linear(suite, large[i]);

    /* Last, since a path that fails is turned off. */
    for (Format format = FORMAT_NVFP4; suite->backend->check_gemms && format <= FORMAT_FP8;
         format++)
        check_start_up(suite, format);
    static const GemmShape raced[] = {
        {FORMAT_NVFP4, LINEAR_STORE, 67, 264, 416, true, true, INPUT_PLAIN},
        {FORMAT_NVFP4, LINEAR_SWIGLU, 80, 256, 448, false, false, INPUT_PLAIN},
        {FORMAT_FP8, LINEAR_STORE, 70, 264, 416, false, false, INPUT_EXTREME},
        {FORMAT_Q4_K, LINEAR_ADD, 66, 88, 256, false, false, INPUT_PLAIN},
        {FORMAT_NVFP4, LINEAR_STORE, 200, 8192, 5120, true, false, INPUT_PLAIN}};
    for (size_t i = 0; suite->backend->check_gemms && i < COUNT_OF(raced) - !suite->large; i++)
        check_raced(suite, raced[i]);
}
