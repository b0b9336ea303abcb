/* Tile times activations. A block of weights is unpacked once, then every row passes over it, so
 * a row gets the same bits in decode and in prefill. */
#pragma once

#include "cpu/kernels/unpack_lanes.h"

/* Lane i of the result is the largest lane of x[i], or else their sum. */
INLINE Floats fold_each(Floats x[LANES], bool takes_largest) {
    EACH(round, __builtin_ctz(LANES)) {
        EACH(i, LANES / 2 >> round) {
            Floats a = even_lanes(x[2 * i], x[2 * i + 1]), b = odd_lanes(x[2 * i], x[2 * i + 1]);
            x[i] = takes_largest ? larger(a, b) : a + b;
        }
    }
    return x[0];
}

/* Of up to LANES blocks, which are rounded together so that they share the work across lanes. */
typedef struct {
    float scales[LANES], totals[2][LANES]; /* the sums of each half's codes */
} BlockStats;

INLINE void round_blocks(const float *x, size_t blocks, QuantBlock *out, size_t stride,
                         BlockStats *stats) {
    Floats largest[LANES], sums[2][LANES];
    for (size_t b = 0; b < LANES; b++) {
        largest[b] = sums[0][b] = sums[1][b] = splat(0);
        if (b >= blocks)
            continue;
        EACH(v, BLOCK_COLUMNS / LANES)
            largest[b] = larger(largest[b], magnitude(load(x + b * BLOCK_COLUMNS + v * LANES)));
    }
    Floats scales = fold_each(largest, true) / 127;
    float inverses[LANES];
    store(stats->scales, scales);
    store(inverses, (Floats)((Ints)(1 / scales) & (scales > 1e-37f)));
    for (size_t b = 0; b < blocks; b++, x += BLOCK_COLUMNS, out += stride) {
        Floats halves[2] = {0};
        UNROLL for (int i = 0; i < BLOCK_COLUMNS; i += LANES) {
            Floats shifted = load(x + i) * inverses[b] + ROUNDER; /* the code is in the low bits */
            store_low_bytes(out->codes + i, (Words)shifted);
            halves[i / RUN_WEIGHTS] += shifted - ROUNDER;
        }
        sums[0][b] = halves[0], sums[1][b] = halves[1];
    }
    EACH(half, 2)
        store(stats->totals[half], fold_each(sums[half], false));
}

KERNEL void quantize(const float *x, int blocks, Format format, void *rounded, int stride) {
#if defined(HAS_OWN_Q8)
    if (format == FORMAT_Q8) {
        quantize_for_q8(x, blocks, rounded, stride);
        return;
    }
#endif
    QuantBlock *out = rounded;
    const FormatInfo *info = format_info(format);
    int bias = format == FORMAT_Q8 ? Q8_BIAS : format == FORMAT_NVFP4 ? NVFP4_BIAS : info->bias;
    bool has_halves = format == FORMAT_NVFP4 || info->span == RUN_WEIGHTS;
    BlockStats stats;
    for (size_t b = 0; b < (size_t)blocks; b++, x += BLOCK_COLUMNS, out += stride) {
        if (b % LANES == 0)
            round_blocks(x, MIN(LANES, blocks - b), out, stride, &stats);
        float first = stats.totals[0][b % LANES], second = stats.totals[1][b % LANES];
        out->scale = stats.scales[b % LANES];
        if (bias) {
            out->offsets[0] = -bias * (int32_t)(has_halves ? first : first + second);
            out->offsets[1] = -bias * (int32_t)second;
        } else {
            out->sums[0] = out->scale * (first + second);
            out->sums[1] = out->scale * second;
        }
#if defined(HAS_ARRANGE_INPUT)
        arrange_input(format, info, out);
#endif
    }
}

/* The streams take a step each by turns, while prefetches advance in all of them. A step is 2 to 4
 * KiB of most formats, and whole blocks of any. A block is not read in order, so prefetches lead by
 * a step at least. The first `skipped` bytes of a tile belong to no block. */
INLINE void take_steps(MATMUL_STEP(step), int step_blocks, size_t input_bytes, size_t skipped,
                       const TileSet *set, TileSums *sums) {
    enum { LEAST_BYTES_AHEAD = 2048 }; /* in all the streams */
    const TileStream *streams = set->streams;
    const int count = set->count, blocks = set->blocks;
    size_t lead = MAX(set->tile_bytes / blocks * step_blocks, (size_t)LEAST_BYTES_AHEAD / count);
    const uint8_t *weights[STREAMS];
    PrefetchCursor cursors[STREAMS];
    for (int s = 0; s < count; s++) {
        const uint8_t *tile = streams[s].tile;
        weights[s] = tile + skipped;
        cursors[s] = (PrefetchCursor){tile + lead, tile + set->tile_bytes, streams[s].next,
                                      s + 1 < count ? &cursors[s + 1] : cursors};
    }
    Prefetcher ahead = {cursors};
    step_blocks = count == 1 ? blocks : step_blocks;
    for (int b = 0; b < blocks; b += step_blocks) {
        for (int s = 0; s < count; s++) {
            const char *inputs =
                (const char *)streams[s].activations + b * input_bytes * streams[s].rows;
            weights[s] = step(weights[s], MIN(step_blocks, blocks - b), inputs, streams[s].rows,
                              sums[s][0], &ahead);
        }
    }
}

#define DEFINE_MATMUL(name, ...)                                                                   \
    KERNEL void matmul_##name(const TileSet *set, TileSums *sums) {                                \
        take_steps(step_##name, __VA_ARGS__, set, sums);                                           \
    }

enum { FLOAT_BLOCK = sizeof(float[BLOCK_COLUMNS]), ROW_SCALES = sizeof(float[TILE_ROWS]) };

/* Integer formats */

#define DEFINE_BLOCK_MATMUL(NAME, name, ...) DEFINE_MATMUL(name, 8, sizeof(QuantBlock), 0)

DEFINE_MATMUL(nvfp4, 8, sizeof(QuantBlock), ROW_SCALES)
DEFINE_MATMUL(q8, 4, sizeof(Q8Input), 0)
BLOCK_FORMATS(DEFINE_BLOCK_MATMUL)

/* Float formats */

INLINE Floats load_weights(Format format, const void *block, int at) {
    if (format == FORMAT_F32)
        return load((const float *)block + at);
    if (format == FORMAT_FP8 || format == FORMAT_FP8_BLOCK)
        return load_e4m3((const uint8_t *)block + at);
    const uint16_t *codes = (const uint16_t *)block + at;
    return format == FORMAT_F16 ? load_f16(codes) : load_bf16(codes);
}

INLINE const uint8_t *step_floats(Format format, const uint8_t *block, int blocks, const float *x,
                                  int rows, float *sums, Prefetcher *ahead) {
    enum { HELD = REGISTERS / 2 }; /* columns in registers */
    size_t weight_bytes = format == FORMAT_F32 ? 4 : format <= FORMAT_BF16 ? 2 : 1;
    size_t block_bytes = weight_bytes * BLOCK_COLUMNS * TILE_ROWS;
    size_t scale_bytes = format == FORMAT_FP8_BLOCK ? sizeof(float[TILE_ROWS]) : 0;
    const float *scales = (const float *)block;
    for (int b = 0; b < blocks; b++, block += block_bytes, x += (size_t)rows * BLOCK_COLUMNS) {
        if (scale_bytes && b % (FP8_BLOCK / BLOCK_COLUMNS) == 0) {
            scales = (const float *)block;
            block += scale_bytes;
        }
        for (int column = 0; column < BLOCK_COLUMNS; column += HELD) {
            prefetch_ahead(ahead, weight_bytes * HELD * TILE_ROWS + scale_bytes * HELD / FP8_BLOCK);
            for (int lane = 0; lane < TILE_ROWS; lane += LANES) {
                Floats w[HELD];
                UNROLL for (int j = 0; j < HELD; j++) w[j] =
                    load_weights(format, block, (column + j) * TILE_ROWS + lane);
                Floats scale = scale_bytes ? load(scales + lane) * (float)E4M3_SHRINK : splat(1);
                const float *row = x + column;
                float *sum = sums + lane;
                for (int r = 0; r < rows; r++, row += BLOCK_COLUMNS, sum += TILE_ROWS) {
                    Floats even = w[0] * splat_nth(row, 0), odd = w[1] * splat_nth(row, 1);
                    UNROLL for (int j = 2; j < HELD; j += 2) {
                        even = fused(w[j], splat_nth(row, j), even);
                        odd = fused(w[j + 1], splat_nth(row, j + 1), odd);
                    }
                    store(sum, scale_bytes ? fused(even + odd, scale, load(sum))
                                           : load(sum) + (even + odd));
                }
            }
        }
    }
    return block;
}

#define DEFINE_FLOAT_MATMUL(NAME, name, step_blocks, skipped)                                      \
    INLINE MATMUL_STEP(step_##name) {                                                              \
        return step_floats(FORMAT_##NAME, weights, blocks, inputs, rows, sums, ahead);             \
    }                                                                                              \
    DEFINE_MATMUL(name, step_blocks, FLOAT_BLOCK, skipped)

DEFINE_FLOAT_MATMUL(F32, f32, 1, 0)
DEFINE_FLOAT_MATMUL(F16, f16, 2, 0)
DEFINE_FLOAT_MATMUL(BF16, bf16, 2, 0)
DEFINE_FLOAT_MATMUL(FP8, fp8, 4, ROW_SCALES)
DEFINE_FLOAT_MATMUL(FP8_BLOCK, fp8_block, FP8_BLOCK / BLOCK_COLUMNS, 0)

/* Any format */

#define LIST_MATMUL(NAME, name, ...) [FORMAT_##NAME] = matmul_##name,

static Matmul *const format_matmuls[FORMAT_COUNT] = {[FORMAT_F32] = matmul_f32,
                                                     [FORMAT_F16] = matmul_f16,
                                                     [FORMAT_BF16] = matmul_bf16,
                                                     [FORMAT_Q8] = matmul_q8,
                                                     [FORMAT_NVFP4] = matmul_nvfp4,
                                                     [FORMAT_FP8] = matmul_fp8,
                                                     [FORMAT_FP8_BLOCK] = matmul_fp8_block,
                                                     BLOCK_FORMATS(LIST_MATMUL)};

INLINE void apply_row_scales(const float *row_scales, float factor, int rows, TileSums sums) {
    for (int lane = 0; lane < TILE_ROWS; lane += LANES) {
        Floats scale = load(row_scales + lane) * factor;
        for (int r = 0; r < rows; r++)
            store(&sums[r][lane], load(&sums[r][lane]) * scale);
    }
}

KERNEL void matmul(const TileSet *set, TileSums *sums) {
    const TileStream *streams = set->streams;
    for (int s = 0; s < set->count; s++)
        memset(sums[s], 0, streams[s].rows * sizeof sums[s][0]);
    format_matmuls[set->format](set, sums);
    if (set->format != FORMAT_FP8 && set->format != FORMAT_NVFP4)
        return;
    /* NVFP4's codes were doubled. */
    float factor = set->format == FORMAT_FP8 ? E4M3_SHRINK : NVFP4_SHRINK / 2;
    for (int s = 0; s < set->count; s++)
        apply_row_scales((const float *)streams[s].tile, factor, streams[s].rows, sums[s]);
}

KERNEL void write_sums(float (*sums)[TILE_ROWS], int rows, const TileOutput *to) {
    enum { ROWS_AHEAD = 6 }; /* a stride of a power of two puts all the rows in one cache set */
    const TileOutput out = *to;
    for (int r = 0; r < rows; r++) {
        float *output = out.output + r * out.stride;
        if (r + ROWS_AHEAD < rows)
            __builtin_prefetch(output + ROWS_AHEAD * out.stride, 1);
        UNROLL for (int lane = 0; lane < TILE_ROWS; lane += LANES) {
            Floats y = load(&sums[r][lane]) * out.scale;
            if (out.adds)
                y += load(output + lane);
            store(output + lane, out.bias ? y + load(out.bias + lane) : y);
        }
    }
}

KERNEL void scatter_sums(TileSums sums, int rows, const RoutedRow *routed, float *totals) {
    for (int r = 0; r < rows; r++) {
        float *total = totals + (size_t)routed[r].row * TILE_ROWS;
        Floats weight = splat(routed[r].weight);
        UNROLL for (int lane = 0; lane < TILE_ROWS; lane += LANES)
            store(total + lane, fused(load(&sums[r][lane]), weight, load(total + lane)));
    }
}
