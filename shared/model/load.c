#include "model/load.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"

enum { PROGRESS_MS = 5000 };

/* Random weights, made in their final format at about the speed of memory */

/* Rounding is what takes time, so this many rows share their magnitudes and differ in sign. */
enum { ROWS_ALIKE = 32 };

/* A sum of four uniform numbers is near enough to the bell of trained weights. */
static void draw_row(Random *random, int columns, float *values) {
    float step = sqrtf(3.0f / (float)columns) / 65536;
    for (int i = 0; i < columns; i++) {
        uint64_t bits = random_next(random);
        int sum = (uint16_t)bits + (uint16_t)(bits >> 16) + (uint16_t)(bits >> 32) +
                  (uint16_t)(bits >> 48);
        values[i] = (float)(sum - 2 * 65535) * step;
    }
}

/* Negates the codes of a word whose top bit is set in `choice`. */
static uint64_t negate_some(Format format, uint64_t codes, uint64_t choice) {
    const uint64_t byte_tops = 0x8080808080808080;
    if (format == FORMAT_Q8) { /* two's complement, with no carry from byte to byte */
        uint64_t ones = (choice & byte_tops) >> 7, inverted = codes ^ ones * 0xFF;
        return ((inverted & ~byte_tops) + ones) ^ (inverted & byte_tops);
    }
    uint64_t signs = format == FORMAT_NVFP4                               ? 0x8888888888888888
                     : format == FORMAT_FP8 || format == FORMAT_FP8_BLOCK ? byte_tops
                     : format == FORMAT_F32                               ? 0x8000000080000000
                                                                          : 0x8000800080008000;
    return codes ^ (choice & signs);
}

static void vary_row(Band *band, int row, int original, uint64_t seed) {
    size_t words = format_code_bytes(band->format, band->columns) / sizeof(uint64_t);
    const uint64_t *from = (uint64_t *)band->codes + original * words;
    uint64_t *to = (uint64_t *)band->codes + row * words;
    for (size_t i = 0; i < words; i++)
        to[i] = negate_some(band->format, from[i], random_at(seed, i));
    size_t scale_bytes = format_scale_bytes(band->format, band->columns);
    char *scales = band->block_scales;
    memcpy(scales + row * scale_bytes, scales + original * scale_bytes, scale_bytes);
    band->row_scales[row] = band->row_scales[original];
}

static void draw_band(Band *band, uint64_t seed) {
    Random random = {.seed = seed};
    AUTO_FREE float *values = xmalloc(band->columns * sizeof *values);
    for (int row = 0; row < band->rows; row++) {
        if (format_is_blocks(band->format)) {
            band_draw_blocks(band, row, random_next(&random), 1 / sqrtf((float)band->columns));
        } else if (row % ROWS_ALIKE) {
            vary_row(band, row, row - row % ROWS_ALIKE, random_next(&random));
        } else {
            draw_row(&random, band->columns, values);
            band_encode_row(band, row, values);
        }
    }
}

/* As a checkpoint would store it: norms near 1, and decays that remember some tens of tokens. */
static void draw_array(const Recipe *recipe, bool adds_one, float *stored) {
    TensorUse use = recipe->uses[0];
    float centre = use == AS_DECAY ? -4.0f : use == AS_CONV || adds_one ? 0 : 1.0f;
    Random random = {.seed = recipe->weight.offset};
    for (int i = 0; i < recipe->weight.rows * recipe->weight.columns; i++)
        stored[i] = centre + random_between(&random, -0.5f, 0.5f);
}

/* Matrices */

typedef struct {
    Backend *backend;
    Matrix matrix;
    int rows;             /* of the matrix, or of each expert in a stack */
    const Recipe *recipe; /* NULL for random weights */
    uint64_t seed;
    atomic_bool failed;
    Error *error; /* written by the first task to fail */
} MatrixJob;

/* A whole matrix, or one expert of a stack. */
typedef struct {
    MatrixJob *job;
    int first_band;
    StoredMatrix sources[MAX_PARTS];
} Slice;

static void fail(MatrixJob *job, const Error *error) {
    if (!atomic_exchange(&job->failed, true))
        *job->error = *error;
}

/* Gives the source that holds a run of rows together, from `row` of a slice. */
static int locate_rows(const Recipe *recipe, int row, int *source_row, int *count) {
    if ((recipe->uses[0] == AS_SWIGLU || recipe->weight.experts) && recipe->source_count == 2) {
        *source_row = row / (2 * GATE_GROUP) * GATE_GROUP + row % GATE_GROUP;
        *count = GATE_GROUP - row % GATE_GROUP;
        return row / GATE_GROUP % 2;
    }
    int source = 0;
    for (; row >= recipe->sources[source].rows; source++)
        row -= recipe->sources[source].rows;
    *source_row = row;
    *count = recipe->sources[source].rows - row;
    return source;
}

static bool read_band(const Slice *slice, int first_row, const Band *band, Error *error) {
    for (int row = 0, source_row, count; row < band->rows; row += count) {
        int source = locate_rows(slice->job->recipe, first_row + row, &source_row, &count);
        Band rows = band_rows(band, row, MIN(count, band->rows - row));
        if (!stored_read(&slice->sources[source], source_row, &rows, error))
            return false;
    }
    return true;
}

/* In every format, zero bits are zero weights. */
static void clear_rows(Band band) {
    memset(band.codes, 0, band.rows * format_code_bytes(band.format, band.columns));
    memset(band.block_scales, 0, band.rows * format_scale_bytes(band.format, band.columns));
    for (int row = 0; row < band.rows; row++)
        band.row_scales[row] = 1;
}

/* The last band of an expert or of a tower's matrix may end with padding. */
static void load_band(void *context, int task, int thread) {
    (void)thread;
    const Slice *slice = context;
    MatrixJob *job = slice->job;
    const Matrix *matrix = &job->matrix;
    int index = slice->first_band + task, first_row = index * MATRIX_BAND;
    AUTO(band_free)
    Band band =
        band_new(matrix->format, MIN(MATRIX_BAND, matrix->rows - first_row), matrix->columns);
    Band used = band_rows(&band, 0, MIN(band.rows, job->rows - task * MATRIX_BAND));
    clear_rows(band_rows(&band, used.rows, band.rows - used.rows));
    Error error;
    if (!job->recipe)
        draw_band(&used, random_at(job->seed, index));
    if (!job->recipe || read_band(slice, task * MATRIX_BAND, &used, &error))
        job->backend->write_band(job->backend, matrix, first_row, &band);
    else
        fail(job, &error);
}

/* With no `threads`, on this one. */
static void load_slice(MatrixJob *job, int expert, Threads *threads) {
    int bands = CEIL_DIV(job->rows, MATRIX_BAND),
        sources = job->recipe ? job->recipe->source_count : 0;
    Slice slice = {job, .first_band = expert * bands};
    Error error;
    for (int i = 0; i < sources && !job->failed; i++) {
        slice.sources[i] = *recipe_source(job->recipe, i, expert);
        if (!stored_fetch(&slice.sources[i], &error))
            fail(job, &error);
    }
    if (threads && !job->failed)
        threads_run(threads, bands, load_band, &slice);
    for (int band = 0; !threads && !job->failed && band < bands; band++)
        load_band(&slice, band, 0);
    for (int i = 0; i < sources; i++)
        stored_release(&slice.sources[i]);
}

static void load_expert(void *context, int expert, int thread) {
    (void)thread;
    load_slice(context, expert, NULL);
}

void noise_fill_matrix(Backend *backend, Threads *threads, const Matrix *matrix, uint64_t seed) {
    load_slice(&(MatrixJob){backend, *matrix, matrix->rows, .seed = seed}, 0, threads);
}

static bool load_matrix(Backend *backend, Threads *threads, const Recipe *recipe, void *data,
                        Error *error) {
    const Weight *weight = &recipe->weight;
    Matrix matrix = {weight->format, weight_held_rows(*weight), weight->columns, data};
    int rows = 0; /* without a tower's padding */
    for (int i = 0; i < recipe->source_count; i++)
        rows += recipe->sources[i].rows;
    MatrixJob job = {backend,        matrix,        rows, recipe->sources[0].codes ? recipe : NULL,
                     weight->offset, .error = error};
    if (weight->experts)
        threads_run(threads, weight->experts, load_expert, &job);
    else
        load_slice(&job, 0, threads);
    if (weight->order_at)
        backend->write(backend, (char *)data + weight->order_at, recipe->sources[0].order,
                       weight->columns * sizeof *recipe->sources[0].order);
    return !job.failed;
}

/* Arrays, and the whole */

/* The experts' biases lie as the rows of their matrices do. */
static bool load_biases(Backend *backend, const Recipe *recipe, void *data, Error *error) {
    size_t rows = recipe->weight.rows, held = weight_held_rows(recipe->weight);
    AUTO_FREE float *values = xcalloc(held, sizeof *values),
                    *stored = xcalloc(MAX_PARTS * rows, sizeof *stored);
    bool ok = true;
    for (int e = 0; ok && recipe->sources[0].codes && e < recipe->weight.experts; e++) {
        for (int i = 0; ok && i < recipe->source_count; i++)
            ok = stored_read_floats(recipe_source(recipe, i, e), stored + i * rows, error);
        for (int row = 0, source_row, count; row < (int)rows; row++) {
            int source = locate_rows(recipe, row, &source_row, &count);
            values[e * expert_stride((int)rows) + row] = stored[source * rows + source_row];
        }
    }
    backend->write(backend, data, values, held * sizeof *values);
    return ok;
}

static bool load_array(Backend *backend, const Checkpoint *checkpoint, const Recipe *recipe,
                       void *data, Error *error) {
    const ModelConfig *config = &checkpoint->plan.config;
    enum { PAIRS = MAX_HEAD_DIM / 2 };
    TensorUse use = recipe->uses[0];
    bool adds_one = recipe_adds_one(recipe, config);
    bool is_logarithm = use == AS_DECAY && !(checkpoint->container && checkpoint->container->gguf);
    int rows = recipe->weight.rows, columns = recipe->weight.columns, count = rows * columns;
    AUTO_FREE float *stored = xcalloc(count, sizeof *stored),
                    *values = xcalloc(count, sizeof *values);
    if (config->random_weights)
        draw_array(recipe, adds_one, stored);
    bool ok = true;
    for (int i = 0, at = 0; ok && i < recipe->source_count && recipe->sources[i].codes; i++) {
        const StoredMatrix *source = &recipe->sources[i];
        ok = stored_read_floats(source, stored + at, error);
        at += source->rows * columns;
    }
    for (int i = 0; i < count; i++)
        values[i] = use == AS_FREQUENCIES ? config->ropes[i / PAIRS].frequencies[i % PAIRS]
                    : use == AS_ONES      ? 1
                    : use == AS_CONV      ? stored[i % rows * columns + i / rows]
                    : is_logarithm        ? -expf(stored[i])
                    : adds_one            ? 1 + stored[i]
                                          : stored[i];
    for (int i = 0; ok && use == AS_DECAY && i < count; i++)
        ok = (isfinite(values[i]) && values[i] <= 0) ||
             tensor_refuse(recipe->sources[0].codes, error, "%g is no rate of decay", stored[i]);
    backend->write(backend, data, values, count * sizeof *values);
    return ok;
}

bool checkpoint_load(const Checkpoint *checkpoint, Backend *backend, void *weights, int threads,
                     Error *error) {
    Threads *pool = threads_new(threads);
    double reported = clock_ms();
    bool ok = true;
    for (int i = 0; ok && i < checkpoint->recipe_count; i++) {
        const Recipe *recipe = &checkpoint->recipes[i];
        void *data = (char *)weights + recipe->weight.offset;
        if (clock_ms() - reported > PROGRESS_MS) {
            log_info("loading: %.0f%%",
                     100 * (double)recipe->weight.offset / (double)checkpoint->plan.weight_bytes);
            reported = clock_ms();
        }
        ok = recipe_is_matrix(recipe) ? load_matrix(backend, pool, recipe, data, error)
             : recipe->weight.experts ? load_biases(backend, recipe, data, error)
                                      : load_array(backend, checkpoint, recipe, data, error);
    }
    threads_free(pool);
    if (!backend->is_host && checkpoint->container)
        tensors_forget(&checkpoint->container->tensors);
    if (!backend->is_host && checkpoint->mmproj)
        tensors_forget(&checkpoint->mmproj->tensors);
    return ok && backend->finish(backend, error);
}
