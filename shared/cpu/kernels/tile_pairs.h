/* Matmuls of several rows, for AVX-512 VNNI. With one tile, every product needs a load of its
 * inputs, and the loads set the pace. Here two tiles share them. The bits are those of matmul.h. */
#pragma once

#include "cpu/kernels/matmul.h"

/* As multiply_group(), for runs[tile][half] and a constant number of rows. */
INLINE void multiply_pair_rows(BlockRun runs[2][2], int bias, int span, const QuantBlock *x,
                               size_t rows, TileSums *sums, size_t first) {
    const size_t parts = GROUP_WEIGHTS / span;
    Ints dots[2][2][2]; /* [row][tile][part] */
    EACH(r, rows)
        EACH(t, 2)
            EACH(part, parts)
                dots[r][t][part] = (bias ? x[r].offsets[part] : 0) + (Ints){0};
    EACH(j, 2 * RUN_WORDS) {
        EACH(r, rows) {
            EACH(t, 2) {
                Ints *dot = &dots[r][t][j / RUN_WORDS % parts];
                *dot = dot_bytes(*dot, &runs[t][j / RUN_WORDS].codes[j % RUN_WORDS], 1, UINT8_MAX,
                                 x[r].codes + 4 * j);
                IN_REGISTER(*dot);
            }
        }
    }
    EACH(r, rows) {
        const InputLanes input = splat_input(x + r);
        EACH(t, 2) {
            float *sum = sums[t][first + r];
            store(sum,
                  add_group(load(sum), &runs[t][0], &runs[t][1], dots[r][t], !bias, span, input));
        }
    }
}

INLINE void multiply_pair(BlockRun runs[2][2], int bias, int span, const QuantBlock *x, size_t rows,
                          TileSums *sums) {
    size_t r = 0;
    NO_UNROLL for (; r + 2 <= rows; r += 2) multiply_pair_rows(runs, bias, span, x + r, 2, sums, r);
    if (r < rows)
        multiply_pair_rows(runs, bias, span, x + r, 1, sums, r);
}

/* Prefetches bytes [at, end) of each of the parts, and returns where it stopped. */
INLINE size_t prefetch_parts(const uint8_t *first, size_t parts, size_t part_bytes, size_t at,
                             size_t end) {
    for (; at < end; at += 64)
        EACH(part, parts)
            __builtin_prefetch(first + part * part_bytes + at, 0, 2);
    return at;
}

/* `unpack` gives the runs of one group of a tile. The next pair is fetched meanwhile. For a batch's
 * few rows memory takes as long as the arithmetic, and it is faster in more streams. */
INLINE void sweep_pair(void (*unpack)(const uint8_t *tile, size_t group, BlockRun runs[2]),
                       int bias, int span, const TileSet *set, TileSums *sums) {
    enum { MANY_ROWS = 32 };
    const TileStream stream = set->streams[0];
    const size_t tile_bytes = set->tile_bytes, blocks = set->blocks, share = tile_bytes / blocks;
    const QuantBlock *x = stream.activations;
    EACH(t, 2)
        memset(sums[t], 0, stream.rows * sizeof sums[t][0]);
    for (size_t b = 0, fetched = 0; b < blocks; b++, x += stream.rows) {
        size_t end = (b + 1) * share;
        fetched = stream.rows >= MANY_ROWS
                      ? prefetch_parts(stream.next, 2, tile_bytes, fetched, end)
                      : prefetch_parts(stream.next, 2 * STREAMS, tile_bytes / STREAMS, fetched,
                                       end / STREAMS);
        BlockRun runs[2][2];
        EACH(t, 2)
            unpack(stream.tile + t * tile_bytes, b, runs[t]);
        multiply_pair(runs, bias, span, x, stream.rows, sums);
    }
}

#define DEFINE_PAIR(name, bias, span)                                                              \
    __attribute__((unused)) KERNEL void pair_##name(const TileSet *set, TileSums *sums) {          \
        sweep_pair(runs_of_##name, bias, span, set, sums);                                         \
    }

INLINE void runs_of_q8(const uint8_t *tile, size_t group, BlockRun runs[2]) {
    const Q8Block *block = (const Q8Block *)tile + group;
    EACH(j, 2 * RUN_WORDS) {
        runs[j / RUN_WORDS].codes[j % RUN_WORDS] = load_words(block->codes[j]);
        IN_REGISTER(runs[j / RUN_WORDS].codes[j % RUN_WORDS]);
    }
    runs[0].scale = load_f16(block->scales);
}

DEFINE_PAIR(q8, Q8_BIAS, GROUP_WEIGHTS)

INLINE void runs_of_nvfp4(const uint8_t *tile, size_t group, BlockRun runs[2]) {
    Nvfp4Weights w;
    unpack_nvfp4((const Nvfp4Block *)(tile + ROW_SCALES) + group, 0, &w);
    EACH(half, 2) {
        EACH(j, RUN_WORDS)
            runs[half].codes[j] = w.codes[half][j];
        runs[half].scale = w.scales[half];
    }
}

KERNEL void pair_nvfp4(const TileSet *set, TileSums *sums) {
    const TileStream *stream = set->streams;
    sweep_pair(runs_of_nvfp4, NVFP4_BIAS, RUN_WEIGHTS, set, sums);
    EACH(t, 2)
        apply_row_scales((const float *)(stream->tile + t * set->tile_bytes), NVFP4_SHRINK / 2,
                         stream->rows, sums[t]);
}

#define DEFINE_BLOCK_PAIR(NAME, name, type, block_weights, bytes, lead, bias, largest, span)       \
    INLINE void runs_of_##name(const uint8_t *tile, size_t group, BlockRun runs[2]) {              \
        enum { GROUPS = (block_weights) / GROUP_WEIGHTS };                                         \
        BlockView view = view_lanes(tile + group / GROUPS * TILE_ROWS * (bytes), bytes, 0, NULL);  \
        EACH(half, 2)                                                                              \
            unpack_##name(view, (int)(group % GROUPS), (int)half, &runs[half]);                    \
    }                                                                                              \
    DEFINE_PAIR(name, bias, span)

BLOCK_FORMATS(DEFINE_BLOCK_PAIR)

/* Those that most files hold. The compiler drops the others, which saves its time. */
static Matmul *const pair_matmuls[FORMAT_COUNT] = {
    [FORMAT_Q8] = pair_q8,       [FORMAT_NVFP4] = pair_nvfp4,
    [FORMAT_Q4_0] = pair_q4_0,   [FORMAT_Q5_0] = pair_q5_0,
    [FORMAT_Q4_K] = pair_q4_k,   [FORMAT_Q5_K] = pair_q5_k,
    [FORMAT_Q6_K] = pair_q6_k,   [FORMAT_IQ4_XS] = pair_iq4_xs,
    [FORMAT_MXFP4] = pair_mxfp4, [FORMAT_INT4_G128] = pair_int4_g128};
