#include "harness.h"

#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <string.h>

#include "base/floats.h"
#include "base/memory.h"
#include "model/load.h"

enum {
    GUARD_BYTES = 256,
    MAX_COPIES = 1024,
    TIMED_RANDOM_VALUES = 1 << 18, /* then they repeat */
};

typedef struct {
    char *start; /* of the first guard */
    size_t bytes;
} CaseAllocation;

typedef struct {
    const char *what;
    float *values;
    int rows, width;
    float bound, typical_bound;
} Observation;

/* Data */

int harness_choose_copies(Harness *harness, size_t bytes) {
    const CaseTimer *timer = harness->timer;
    return harness->copies = timer ? (int)MIN(CEIL_DIV(timer->working_set, bytes), MAX_COPIES) : 1;
}

/* NaNs too, in every format, but not the ones that fresh memory holds. */
static uint8_t guard_byte(size_t at) {
    return at % 2 ? 0x7F : 0xFF;
}

void *harness_allocate(Harness *harness, size_t bytes) {
    size_t total = harness->timer ? MAX(bytes, 1) : bytes + 2 * GUARD_BYTES;
    CaseAllocation allocation = {harness->backend->allocate(harness->backend, total), bytes};
    buffer_add(&harness->allocations, &allocation, sizeof allocation);
    if (harness->timer) {
        harness->missing_bytes += allocation.start ? 0 : total;
        return allocation.start;
    }
    if (!allocation.start) { /* after a fault, a GPU refuses everything */
        bool is_alive = harness->backend->finish(harness->backend, &harness->failure);
        log_error("FAIL %s: %s", harness->name, is_alive ? "out of memory" : harness->failure.text);
        abort();
    }
    uint8_t *fill = memset(xmalloc(total), 0xFF, total);
    for (size_t i = 0; i < GUARD_BYTES; i++)
        fill[i] = fill[GUARD_BYTES + bytes + i] = guard_byte(i);
    harness->backend->write(harness->backend, allocation.start, fill, total);
    free(fill);
    return allocation.start + GUARD_BYTES;
}

void replicate(Backend *backend, void *memory, size_t filled, size_t bytes) {
    for (; filled < bytes; filled *= 2)
        backend->copy(backend, (char *)memory + filled, memory, MIN(filled, bytes - filled));
}

void *harness_upload_repeated(Harness *harness, const void *host, size_t host_bytes, size_t bytes) {
    void *device = harness_allocate(harness, bytes);
    if (device) {
        harness->backend->write(harness->backend, device, host, MIN(host_bytes, bytes));
        replicate(harness->backend, device, host_bytes, bytes);
    }
    return device;
}

void *harness_upload(Harness *harness, const void *host, size_t bytes) {
    return harness_upload_repeated(harness, host, bytes, bytes);
}

float *random_floats(Random *random, size_t count, float low, float high) {
    float *values = xcalloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = random_between(random, low, high);
    return values;
}

int32_t *random_order(Random *random, int count) {
    int32_t *order = xcalloc(count, sizeof *order);
    for (int i = 0; i < count; i++) {
        int other = random_below(random, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

float *harness_random(Harness *harness, size_t count, float low, float high) {
    size_t drawn = harness->timer ? MIN(count, TIMED_RANDOM_VALUES) : count;
    AUTO_FREE float *host = random_floats(&harness->random, drawn, low, high);
    return harness_upload_repeated(harness, host, drawn * sizeof *host, count * sizeof *host);
}

void *harness_allocate_state(Harness *harness, size_t bytes, Format format) {
    if (!harness->timer)
        return harness_allocate(harness, bytes);
    AUTO_FREE float *values = random_floats(&harness->random, TIMED_RANDOM_VALUES, -1, 1);
    AUTO(band_free) Band band = band_new(format, 1, TIMED_RANDOM_VALUES);
    if (format == FORMAT_FP8) /* as they are: a band would scale them to the top of the range */
        for (int i = 0; i < band.columns; i++)
            ((uint8_t *)band.codes)[i] = e4m3_from_float(values[i]);
    else
        band_encode_row(&band, 0, values);
    return harness_upload_repeated(harness, band.codes, format_code_bytes(format, band.columns),
                                   bytes);
}

typedef struct {
    Backend *backend;
    const Matrix *matrix;
    int first_row;
    Band band;
    pthread_t thread;
} BandWriter;

static void *write_band(void *argument) {
    BandWriter *writer = argument;
    writer->backend->write_band(writer->backend, writer->matrix, writer->first_row, &writer->band);
    band_free(&writer->band);
    return NULL;
}

/* Rows and blocks differ in size, so that a scale taken from the wrong place shows. With inputs of
 * about 1, outputs are about `gain`. */
static void random_weights(Random *random, int columns, float gain, float *values) {
    float row_size = gain * random_between(random, 2, 3.5f) / sqrtf((float)columns), size = 0;
    for (int i = 0; i < columns; i++) {
        if (i % NVFP4_BLOCK == 0)
            size = row_size * random_between(random, 0.2f, 1);
        values[i] = random_between(random, -size, size);
    }
}

size_t matrix_copy_bytes(const Backend *backend, Matrix matrix) {
    return ROUND_UP(backend->matrix_bytes(matrix.format, matrix.rows, matrix.columns), 256);
}

static Matrix timed_matrix(Harness *harness, Matrix matrix) {
    size_t stride = matrix_copy_bytes(harness->backend, matrix);
    size_t bytes = MAX(harness->copies, 1) * stride;
    matrix.data = harness_allocate(harness, bytes);
    if (matrix.data) {
        noise_fill_matrix(harness->backend, harness->timer->threads, &matrix,
                          random_next(&harness->random));
        replicate(harness->backend, matrix.data, stride, bytes);
    }
    return matrix;
}

/* Only the first `filled` of every `period` rows have weights. Each band is written by a thread of
 * its own. */
static Matrix random_matrix(Harness *harness, Matrix matrix, float gain, float rise, int filled,
                            int period) {
    Backend *backend = harness->backend;
    Format format = matrix.format;
    int rows = matrix.rows, columns = matrix.columns;
    if (harness->timer)
        return timed_matrix(harness, matrix);
    matrix.data = harness_allocate(harness, backend->matrix_bytes(format, rows, columns));
    backend->finish(backend, &harness->failure);
    int count = CEIL_DIV(rows, MATRIX_BAND);
    AUTO_FREE BandWriter *writers = xcalloc(count, sizeof *writers);
    AUTO_FREE float *values = xcalloc(columns, sizeof *values);
    for (int b = 0; b < count; b++) {
        Band band = band_new(format, MIN(MATRIX_BAND, rows - b * MATRIX_BAND), columns);
        for (int row = 0; row < band.rows; row++) {
            float size = gain * powf(rise, (float)(b * MATRIX_BAND + row) / (float)rows);
            size = row == 5 || (b * MATRIX_BAND + row) % period >= filled ? 0 : size;
            if (format_is_blocks(format)) {
                band_draw_blocks(&band, row, random_next(&harness->random),
                                 size / sqrtf((float)columns));
            } else {
                random_weights(&harness->random, columns, size, values);
                band_encode_row(&band, row, values);
            }
        }
        writers[b] = (BandWriter){backend, &matrix, b * MATRIX_BAND, band, 0};
    }
    for (int b = count - 1; b >= 0; b--)
        REQUIRE(pthread_create(&writers[b].thread, NULL, write_band, &writers[b]) == 0);
    for (int b = 0; b < count; b++)
        pthread_join(writers[b].thread, NULL);
    return matrix;
}

Matrix harness_matrix(Harness *harness, Format format, int rows, int columns, float gain,
                      float rise) {
    return random_matrix(harness, (Matrix){format, rows, columns, NULL}, gain, rise, rows, rows);
}

Matrix harness_stack(Harness *harness, Format format, int experts, int rows, int columns) {
    Matrix matrix = {format, experts * expert_stride(rows), columns, NULL};
    return random_matrix(harness, matrix, 1, 1, rows, expert_stride(rows));
}

/* Operations */

void harness_add(Harness *harness, Op op) {
    ops_add(&harness->ops, op);
}

void harness_run(Harness *harness) {
    if (harness->ops.count && !harness->missing_bytes)
        ops_run(harness->backend, &harness->ops);
    harness->ops.count = 0;
}

void harness_run_timed(Harness *harness) {
    if (harness->timer && !harness->missing_bytes) {
        harness->ops.repeats = true;
        harness->timer->measure(harness->timer->context, &harness->ops, MAX(harness->copies, 1));
        harness->ops.count = 0;
    }
    harness_run(harness);
}

/* Observations */

void harness_read(Harness *harness, void *host, const void *device, size_t bytes) {
    harness_run(harness);
    if (harness->timer ||
        !harness->backend->read(harness->backend, host, device, bytes, &harness->failure))
        memset(host, 0xFF, bytes);
}

void harness_observe_host(Harness *harness, const char *what, const float *values, int rows,
                          int width, float bound) {
    if (harness->timer)
        return;
    Observation observation = {
        what, xmemdup(values, sizeof *values * rows * width), rows, width, bound, bound};
    buffer_add(&harness->observations, &observation, sizeof observation);
}

void harness_observe(Harness *harness, const char *what, const float *device, int rows, int width,
                     float bound) {
    if (harness->timer)
        return;
    size_t bytes = sizeof *device * rows * width;
    float *host = xmalloc(bytes);
    harness_read(harness, host, device, bytes);
    harness_observe_host(harness, what, host, rows, width, bound);
    free(host);
}

static Observation *observations_of(const Harness *harness, size_t *count) {
    *count = harness->observations.length / sizeof(Observation);
    return (Observation *)harness->observations.data;
}

void harness_bound_typical(Harness *harness, float bound) {
    size_t count;
    Observation *observations = observations_of(harness, &count);
    if (!harness->timer)
        observations[count - 1].typical_bound = bound;
}

static void free_observations(Harness *harness) {
    size_t count;
    Observation *observations = observations_of(harness, &count);
    for (size_t i = 0; i < count; i++)
        free(observations[i].values);
    buffer_free(&harness->observations);
}

static void check_guards(Harness *harness, CaseAllocation allocation, size_t index) {
    uint8_t before[GUARD_BYTES], after[GUARD_BYTES];
    harness_read(harness, before, allocation.start, GUARD_BYTES);
    harness_read(harness, after, allocation.start + GUARD_BYTES + allocation.bytes, GUARD_BYTES);
    for (size_t i = 0; i < GUARD_BYTES && !harness->failure.text[0]; i++)
        if (before[i] != guard_byte(i) || after[i] != guard_byte(i))
            error_format(&harness->failure, "a write out of bounds, %s buffer %zu (%zu bytes)",
                         before[i] != guard_byte(i) ? "before" : "after", index, allocation.bytes);
}

void harness_close(Harness *harness) {
    REQUIRE(harness->ops.count == 0);
    const CaseAllocation *allocations = (const CaseAllocation *)harness->allocations.data;
    for (size_t i = 0; i < harness->allocations.length / sizeof *allocations; i++) {
        if (!harness->timer)
            check_guards(harness, allocations[i], i);
        harness->backend->release(harness->backend, allocations[i].start);
    }
    buffer_free(&harness->allocations);
    ops_free(&harness->ops);
}

/* Comparing */

static double root_mean_square(const float *values, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += isfinite(values[i]) ? (double)values[i] * values[i] : 0;
    return sqrt(sum / count);
}

/* Raises `worst` to the largest share of the bound that an element uses. */
static bool compare(const Observation *want, const Observation *got, double *worst, Error *error) {
    double squares = 0;
    for (int r = 0; r < want->rows; r++) {
        const float *expected = want->values + (size_t)r * want->width;
        const float *actual = got->values + (size_t)r * want->width;
        double typical = root_mean_square(expected, want->width);
        for (int i = 0; i < want->width; i++) {
            if (actual[i] == expected[i])
                continue;
            double off = fabs((double)actual[i] - expected[i]) / fmax(fabsf(expected[i]), typical);
            if (!(off <= want->bound))
                return error_set(error, "%s[%d][%d] is %.8g, not %.8g: off by %.2g, bound %.2g",
                                 want->what, r, i, actual[i], expected[i], off, want->bound);
            *worst = fmax(*worst, off / want->bound);
            squares += off * off;
        }
    }
    double off = squares ? sqrt(squares / want->rows / want->width) : 0;
    if (off > want->typical_bound)
        return error_set(error, "%s is typically off by %.2g, bound %.2g", want->what, off,
                         want->typical_bound);
    return true;
}

static bool agree(const Harness *reference, const Harness *tested, double *worst, Error *error) {
    if (reference->failure.text[0])
        return error_set(error, "in the reference: %s", reference->failure.text);
    if (tested->failure.text[0])
        return error_set(error, "%s", tested->failure.text);
    size_t count, tested_count;
    const Observation *want = observations_of(reference, &count);
    const Observation *got = observations_of(tested, &tested_count);
    REQUIRE(count > 0 && count == tested_count);
    for (size_t i = 0; i < count; i++)
        if (!compare(&want[i], &got[i], worst, error))
            return error_wrap(error, "observation %zu", i);
    return true;
}

void suite_check(Suite *suite, Case *run, const void *shape, const char *name_format, ...) {
    char name[160];
    va_list arguments;
    va_start(arguments, name_format);
    vsnprintf(name, sizeof name, name_format, arguments);
    va_end(arguments);
    if (suite->seen++ % suite->shares != suite->share || !strstr(name, suite->only))
        return;

    uint64_t seed = 0;
    for (const char *at = name; *at; at++)
        seed = random_at(seed, (uint8_t)*at);
    Harness harnesses[] = {{.backend = suite->reference}, {.backend = suite->backend}};
    for (Harness *harness = harnesses; harness < harnesses + COUNT_OF(harnesses); harness++) {
        harness->name = name;
        harness->bounds = suite->bounds;
        harness->random.seed = seed;
        run(harness, shape);
        harness_close(harness);
    }

    Error error;
    double worst = 0;
    if (agree(&harnesses[0], &harnesses[1], &worst, &error)) {
        suite->passed++;
        if (suite->verbose)
            printf("ok   %s (%.0f%% of the bound)\n", name, 100 * worst);
    } else {
        suite->failed++;
        printf("FAIL %s: %s\n", name, error.text);
    }
    fflush(stdout);
    free_observations(&harnesses[0]);
    free_observations(&harnesses[1]);
}
