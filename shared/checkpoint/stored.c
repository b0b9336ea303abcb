#include "checkpoint/stored.h"

#include <inttypes.h>
#include <math.h>

#include "base/floats.h"
#include "base/memory.h"
#include "checkpoint/int4.h"

/* Rounding to Q5_K and Q6_K.
 *
 * A block's groups each have a step, which is a small whole factor times the block's F16 unit.
 * Units and factors are rounded up, so that a group's largest weight doesn't clip. The layouts are
 * those that backend/unpack.h reads. */

enum { PLANE = 32, PLANES = K_QUANT_BLOCK / PLANE };

typedef struct {
    uint16_t step_unit, offset_unit;
    uint8_t factors[12], high[PLANE], low[PLANES / 2][PLANE];
} Q5Block;

typedef struct {
    uint8_t low[PLANES / 2][PLANE], high[PLANES / 4][PLANE];
    int8_t factors[16];
    uint16_t step_unit;
} Q6Block;

/* Gives the F16 unit, and for each size the least factor that reaches it, up to `most`. */
static uint16_t factorise(const float *sizes, int count, int most, int *factors) {
    float largest = 0;
    for (int i = 0; i < count; i++)
        largest = MAX(largest, sizes[i]);
    uint16_t unit = f16_from_float(largest / (float)most);
    unit += f16_to_float(unit) * (float)most < largest && unit < 0x7BFF;
    for (int i = 0; i < count; i++)
        factors[i] = unit ? (int)MIN(ceilf(sizes[i] / f16_to_float(unit)), (float)most) : 0;
    return unit;
}

static void find_range(const float *values, int count, float *lowest, float *highest) {
    float low = 0, high = 0;
    for (int i = 0; i < count; i++) {
        low = MIN(low, values[i]);
        high = MAX(high, values[i]);
    }
    *lowest = low;
    *highest = high;
}

/* The codes from 0 to `most` for which step * code - offset is nearest. */
static void round_codes(const float *restrict values, int count, float step, float offset, int most,
                        uint8_t *restrict codes) {
    float inverse = step != 0 ? 1 / step : 0;
    for (int i = 0; i < count; i++) {
        float place = (values[i] + offset) * inverse + 0.5f;
        codes[i] = (uint8_t)MIN(MAX(place, 0.0f), (float)most);
    }
}

static void encode_q5_k(const float *values, Q5Block *block) {
    float depths[PLANES], steps[PLANES], offsets[PLANES];
    int step_factors[PLANES], offset_factors[PLANES];
    for (size_t g = 0; g < PLANES; g++) {
        find_range(values + g * PLANE, PLANE, &depths[g], &steps[g]);
        depths[g] = -depths[g];
    }
    *block = (Q5Block){.offset_unit = factorise(depths, PLANES, 63, offset_factors)};
    for (int g = 0; g < PLANES; g++) {
        offsets[g] = f16_to_float(block->offset_unit) * (float)offset_factors[g];
        steps[g] = (steps[g] + offsets[g]) / 31;
    }
    block->step_unit = factorise(steps, PLANES, 63, step_factors);
    for (int g = 0; g < PLANES / 2; g++) {
        int step = step_factors[g + 4], offset = offset_factors[g + 4];
        block->factors[g] = (uint8_t)(step_factors[g] | step >> 4 << 6);
        block->factors[g + 4] = (uint8_t)(offset_factors[g] | offset >> 4 << 6);
        block->factors[g + 8] = (uint8_t)((step & 15) | offset << 4);
    }
    for (size_t g = 0; g < PLANES; g++) {
        uint8_t codes[PLANE];
        float step = f16_to_float(block->step_unit) * (float)step_factors[g];
        round_codes(values + g * PLANE, PLANE, step, offsets[g], 31, codes);
        for (int i = 0; i < PLANE; i++) {
            block->low[g / 2][i] |= (codes[i] & 15) << g % 2 * 4;
            block->high[i] |= codes[i] >> 4 << g;
        }
    }
}

/* Codes stand for -32 to 31, and a step's sign gives the longer side to the largest weight. */
static void encode_q6_k(const float *values, Q6Block *block) {
    enum { GROUP = 16, GROUPS = K_QUANT_BLOCK / GROUP };
    float lowest[GROUPS], highest[GROUPS], steps[GROUPS];
    int factors[GROUPS];
    for (size_t g = 0; g < GROUPS; g++) {
        find_range(values + g * GROUP, GROUP, &lowest[g], &highest[g]);
        steps[g] = MAX(-lowest[g], highest[g]) / 32;
    }
    *block = (Q6Block){.step_unit = factorise(steps, GROUPS, 127, factors)};
    uint8_t codes[K_QUANT_BLOCK];
    for (size_t g = 0; g < GROUPS; g++) {
        block->factors[g] = (int8_t)(highest[g] > -lowest[g] ? -factors[g] : factors[g]);
        float step = f16_to_float(block->step_unit) * (float)block->factors[g];
        round_codes(values + g * GROUP, GROUP, step, 32 * step, 63, codes + g * GROUP);
    }
    for (size_t p = 0; p < PLANES; p++) {
        for (size_t i = 0; i < PLANE; i++) {
            block->low[p / 4 * 2 + p % 2][i] |= (codes[p * PLANE + i] & 15) << p % 4 / 2 * 4;
            block->high[p / 4][i] |= codes[p * PLANE + i] >> 4 << p % 4 * 2;
        }
    }
}

void k_quants_encode_row(Band *band, int row, const float *values) {
    REQUIRE(band->format == FORMAT_Q5_K || band->format == FORMAT_Q6_K);
    size_t blocks = (size_t)band->columns / K_QUANT_BLOCK;
    for (size_t i = 0; i < blocks; i++, values += K_QUANT_BLOCK) {
        if (band->format == FORMAT_Q5_K)
            encode_q5_k(values, (Q5Block *)band->codes + row * blocks + i);
        else
            encode_q6_k(values, (Q6Block *)band->codes + row * blocks + i);
    }
    band->row_scales[row] = 1;
}

/* Stored matrices */

bool stored_set_scales(StoredMatrix *matrix, const Tensor *scales, int tile_rows, int tile_columns,
                       Error *error) {
    int down = CEIL_DIV(matrix->rows, tile_rows), across = CEIL_DIV(matrix->columns, tile_columns);
    uint64_t count = tensor_value_count(scales), each = (uint64_t)down * across;
    bool is_stacked = matrix->experts && (each > 1 || count > 1);
    if (!scales->is_float)
        return tensor_refuse(scales, error, "it is %s, but must be floats", scales->dtype);
    if (count != each * (is_stacked ? matrix->experts : 1) ||
        (down > 1 && scales->shape[is_stacked] != down))
        return tensor_refuse(scales, error, "its %" PRIu64 " scales should be %d x %d%s", count,
                             down, across, is_stacked ? " for each expert" : "");
    matrix->scales = scales;
    matrix->tile_rows = tile_rows;
    matrix->expert_scales = is_stacked ? each : 0;
    return true;
}

StoredMatrix stored_expert(const StoredMatrix *stack, int expert) {
    REQUIRE(expert >= 0 && expert < stack->experts && !stack->fetched);
    StoredMatrix matrix = *stack;
    matrix.experts = 0;
    matrix.expert = expert;
    return matrix;
}

/* Matrices whose rows are spread over their tensors */

static bool is_spread(const StoredMatrix *matrix) {
    return matrix->packing == PACKING_TRANSPOSED || format_is_int4(matrix->format);
}

static void *fetch_transposed(const StoredMatrix *matrix, Error *error) {
    size_t bytes = matrix->stored_rows * format_code_bytes(matrix->format, matrix->columns);
    void *values = xmalloc(bytes);
    if (tensor_read_raw(matrix->codes, matrix->expert * bytes, bytes, values, error))
        return values;
    free(values);
    return NULL;
}

bool stored_fetch(StoredMatrix *matrix, Error *error) {
    REQUIRE(!matrix->experts && !matrix->fetched);
    if (!is_spread(matrix))
        return true;
    matrix->fetched = matrix->packing == PACKING_TRANSPOSED ? fetch_transposed(matrix, error)
                                                            : int4_fetch(matrix, error);
    return matrix->fetched != NULL;
}

void stored_release(StoredMatrix *matrix) {
    free(matrix->fetched);
    matrix->fetched = NULL;
}

/* Rows. From here to stored_read(), `row` counts from the start of the tensor or of its expert,
 * and the rows after it are `row_step` apart. */

/* As multipliers. */
static bool read_scales(const StoredMatrix *matrix, size_t first, int count, float *scales,
                        Error *error) {
    if (!tensor_read(matrix->scales, first, count, scales, error))
        return false;
    for (int i = 0; i < count; i++) {
        float stored = scales[i];
        scales[i] = matrix->scales_divide ? 1 / stored : stored;
        if (!(scales[i] >= 0 && scales[i] < LARGEST_SCALE))
            return tensor_refuse(matrix->scales, error, "%g is no usable scale", stored);
    }
    return true;
}

/* A row has one scale, or in FP8_BLOCK several. */
static bool read_row_scales(const StoredMatrix *matrix, int row, Band *band, Error *error) {
    bool by_blocks = band->format == FORMAT_FP8_BLOCK;
    size_t across = by_blocks ? CEIL_DIV(band->columns, FP8_BLOCK) : 1;
    size_t first = matrix->expert * matrix->expert_scales;
    float *scales = by_blocks ? band->block_scales : band->row_scales;
    int step = stored_step(matrix);
    if (matrix->tile_rows == 1 && step == 1)
        return read_scales(matrix, first + row * across, band->rows * (int)across, scales, error);
    for (int i = 0; i < band->rows; i++, row += step, scales += across) {
        if (i && row % matrix->tile_rows >= step)
            memcpy(scales, scales - across, across * sizeof *scales);
        else if (!read_scales(matrix, first + row / matrix->tile_rows * across, (int)across, scales,
                              error))
            return false;
    }
    return true;
}

/* `count` rows of a tensor that has as many rows as the codes. */
static bool read_rows(const StoredMatrix *matrix, const Tensor *tensor, int row, int count,
                      size_t row_bytes, void *out, Error *error) {
    uint64_t first = (uint64_t)matrix->expert * matrix->stored_rows + row;
    size_t step = stored_step(matrix), bytes = ((count - 1) * step + 1) * row_bytes;
    if (step == 1)
        return tensor_read_raw(tensor, first * row_bytes, bytes, out, error);
    AUTO_FREE char *all = xmalloc(bytes);
    bool ok = tensor_read_raw(tensor, first * row_bytes, bytes, all, error);
    for (int i = 0; ok && i < count; i++)
        memcpy((char *)out + i * row_bytes, all + i * step * row_bytes, row_bytes);
    return ok;
}

/* Whether any element of `bits` has all of `mask` set, which leaves out its top bit. Only then does
 * adding the mask's lowest bit carry into that. `bytes` is a multiple of 8. */
static bool any_has_all(const void *elements, size_t bytes, int bits, uint64_t mask) {
    uint64_t each = UINT64_MAX / (UINT64_MAX >> (64 - bits)), lowest = mask & -mask, carries = 0;
    for (size_t i = 0; i < bytes / sizeof carries; i++)
        carries |= (((const uint64_t *)elements)[i] & mask * each) + lowest * each;
    return carries & each << (bits - 1);
}

static bool codes_are_finite(Format format, const void *codes, size_t bytes) {
    /* The bits that a NaN and an infinity have set, in the formats that can hold one. */
    static const uint32_t masks[FORMAT_COUNT] = {[FORMAT_F32] = 0x7F800000,
                                                 [FORMAT_F16] = 0x7C00,
                                                 [FORMAT_BF16] = 0x7F80,
                                                 [FORMAT_FP8] = 0x7F,
                                                 [FORMAT_FP8_BLOCK] = 0x7F};
    int bits = 8 * format_info(format)->block_bytes;
    return !masks[format] || !any_has_all(codes, bytes, bits, masks[format]);
}

/* GATE_GROUP rows at a time, so that what is written stays in the cache. */
static void transpose(const StoredMatrix *matrix, int row, Band *band) {
    size_t size = format_code_bytes(band->format, 1), columns = band->columns;
    size_t step = stored_step(matrix);
    for (int first = 0; first < band->rows; first += GATE_GROUP) {
        for (size_t column = 0; column < columns; column++) {
            size_t from = column * matrix->stored_rows + row;
            for (int i = first; i < MIN(first + GATE_GROUP, band->rows); i++) {
                if (size == sizeof(float))
                    ((float *)band->codes)[i * columns + column] =
                        ((const float *)matrix->fetched)[from + i * step];
                else
                    ((uint16_t *)band->codes)[i * columns + column] =
                        ((const uint16_t *)matrix->fetched)[from + i * step];
            }
        }
    }
}

static bool read_codes(const StoredMatrix *matrix, int row, Band *band, Error *error) {
    size_t row_bytes = format_code_bytes(band->format, band->columns);
    if (matrix->packing == PACKING_TRANSPOSED)
        transpose(matrix, row, band);
    else if (!read_rows(matrix, matrix->codes, row, band->rows, row_bytes, band->codes, error))
        return false;
    return codes_are_finite(band->format, band->codes, band->rows * row_bytes) ||
           tensor_refuse(matrix->codes, error, "it holds a NaN or an infinity");
}

static bool read_block_scales(const StoredMatrix *matrix, int row, Band *band, Error *error) {
    const Tensor *scales = matrix->block_scales;
    size_t row_bytes = format_scale_bytes(band->format, band->columns);
    const uint8_t *values = band->block_scales;
    if (!read_rows(matrix, scales, row, band->rows, row_bytes, band->block_scales, error))
        return false;
    uint8_t highest = 0;
    for (size_t i = 0; i < band->rows * row_bytes; i++)
        highest = MAX(highest, values[i]);
    return highest < 0x7F || tensor_refuse(scales, error, "it holds a NaN or a negative scale");
}

/* GGUF has a block's scale first, and its first half in the low nibbles. */
static bool read_mxfp4(const StoredMatrix *matrix, int row, int rows, uint8_t *blocks,
                       Error *error) {
    enum { BYTES = MATRIX_COLUMN_UNIT / 2, HALF = BYTES / 2 };
    size_t across = matrix->columns / MATRIX_COLUMN_UNIT, count = rows * across;
    AUTO_FREE uint8_t *codes = xmalloc(count * BYTES), *scales = xmalloc(count);
    bool ok = read_rows(matrix, matrix->codes, row, rows, across * BYTES, codes, error) &&
              read_rows(matrix, matrix->block_scales, row, rows, across, scales, error);
    for (size_t b = 0; ok && b < count; b++) {
        const uint8_t *pairs = codes + b * BYTES;
        ok = scales[b] != 0xFF || tensor_refuse(matrix->block_scales, error, "it holds a NaN");
        *blocks++ = scales[b];
        for (int i = 0; i < HALF; i++) {
            *blocks++ = (uint8_t)((pairs[i] & 0x0F) | pairs[HALF + i] << 4);
            *blocks++ = (uint8_t)(pairs[i] >> 4 | (pairs[HALF + i] & 0xF0));
        }
    }
    return ok;
}

static bool read_gguf_blocks(const StoredMatrix *matrix, int row, Band *band, Error *error) {
    size_t row_bytes = format_code_bytes(band->format, band->columns) +
                       format_scale_bytes(band->format, band->columns);
    AUTO_FREE uint8_t *blocks = xmalloc(band->rows * row_bytes);
    bool ok = matrix->packing == PACKING_MXFP4
                  ? read_mxfp4(matrix, row, band->rows, blocks, error)
                  : read_rows(matrix, matrix->codes, row, band->rows, row_bytes, blocks, error);
    for (int i = 0; ok && i < band->rows; i++)
        ok = band_put_gguf_row(band, i, blocks + i * row_bytes) ||
             tensor_refuse(matrix->codes, error, "row %d holds a NaN or an infinity",
                           row + i * stored_step(matrix));
    return ok;
}

static bool read_as_stored(const StoredMatrix *matrix, int row, Band *band, Error *error) {
    if (format_is_int4(matrix->format)) {
        int4_read(matrix, row, band);
        return true;
    }
    bool ok = matrix->packing == PACKING_GGUF || matrix->packing == PACKING_MXFP4
                  ? read_gguf_blocks(matrix, row, band, error)
                  : read_codes(matrix, row, band, error) &&
                        (!matrix->block_scales || read_block_scales(matrix, row, band, error));
    return ok && (!matrix->scales || read_row_scales(matrix, row, band, error));
}

static bool read_converted(const StoredMatrix *matrix, int row, Band *band, Error *error) {
    AUTO(band_free) Band stored = band_new(matrix->format, band->rows, matrix->columns);
    AUTO_FREE float *values = xcalloc(band->columns, 2 * sizeof *values);
    float *held = values + band->columns;
    bool ok = read_as_stored(matrix, row, &stored, error);
    for (int i = 0; ok && i < band->rows; i++) {
        band_decode_row(&stored, i, matrix->order ? held : values);
        for (int column = 0; matrix->order && column < band->columns; column++)
            values[matrix->order[column]] = held[column];
        (format_is_blocks(band->format) ? k_quants_encode_row : band_encode_row)(band, i, values);
    }
    return ok;
}

static int tensor_row(const StoredMatrix *matrix, int row) {
    int head = matrix->paired_rows;
    if (head)
        row = row / head * head + row % (head / 2) * 2 + row % head / (head / 2);
    return matrix->first_row + row * stored_step(matrix);
}

static bool read_runs(const StoredMatrix *matrix, int row, Band *band, Error *error) {
    bool is_kept = band->format == matrix->format && band->columns == matrix->columns;
    /* A conversion takes few rows at a time, which then stay in the cache. */
    int run = matrix->paired_rows ? 1 : is_kept ? band->rows : GATE_GROUP;
    for (int at = 0; at < band->rows; at += run) {
        Band rows = band_rows(band, at, MIN(run, band->rows - at));
        if (!(is_kept ? read_as_stored : read_converted)(matrix, tensor_row(matrix, row + at),
                                                         &rows, error))
            return false;
    }
    return true;
}

bool stored_read_floats(const StoredMatrix *matrix, float *values, Error *error) {
    size_t columns = matrix->columns, count = matrix->stored_rows * columns;
    AUTO_FREE float *whole = xmalloc(count * sizeof *whole);
    bool ok = tensor_read(matrix->codes, matrix->expert * count, (int)count, whole, error);
    for (int row = 0; ok && row < matrix->rows; row++)
        memcpy(values + row * columns, whole + tensor_row(matrix, row) * columns,
               columns * sizeof *whole);
    return ok;
}

bool stored_read(const StoredMatrix *matrix, int row, Band *band, Error *error) {
    REQUIRE(band->columns >= matrix->columns && row + band->rows <= matrix->rows);
    if (matrix->fetched)
        return read_runs(matrix, row, band, error);
    StoredMatrix own = *matrix;
    bool ok = stored_fetch(&own, error) && read_runs(&own, row, band, error);
    stored_release(&own);
    return ok;
}
