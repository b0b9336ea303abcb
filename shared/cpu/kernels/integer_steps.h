/* The steps of the integer formats' matmuls, for x86 and the portable set, over
 *
 *   dot_bytes(start, w, count, largest, codes)
 *                         start + each lane's unsigned bytes in `count` words (4 or 8), times as
 *                         many codes. No byte is above `largest`. Both numbers are constants.
 *   unpack_nvfp4(block, lane, w)
 *                         LANES rows of a block, into an Nvfp4Weights
 *   multiply_nvfp4(w, vectors, x, rows, sums)
 *                         sums[row][lane] += w * x[row] / NVFP4_SHRINK; constant counts
 *
 * The last two come from x86_pairs.h or nvfp4_dots.h. A set may have its own Q8 (HAS_OWN_Q8), and
 * take some of the block formats' steps (RETURN_OWN_STEP). */
#pragma once

#include "cpu/kernels/unpack_lanes.h"

#if !defined(HAS_OWN_Q8)
typedef QuantBlock Q8Input;

INLINE void multiply_q8(const Q8Block *block, const Q8Input *x, size_t rows, float *sums) {
    UNROLL for (int lane = 0; lane < TILE_ROWS; lane += LANES) {
        Words w[8];
        UNROLL for (int j = 0; j < 8; j++) w[j] = load_words(block->codes[j][lane]);
        Floats scale = load_f16(&block->scales[lane]);
        float *sum = sums + lane;
        for (size_t r = 0; r < rows; r++, sum += TILE_ROWS) {
            Ints dot = dot_bytes(x[r].offsets[0] + (Ints){0}, w, 4, UINT8_MAX, x[r].codes) +
                       dot_bytes((Ints){0}, w + 4, 4, UINT8_MAX, x[r].codes + 16);
            store(sum, fused(to_floats(dot), scale * x[r].scale, load(sum)));
        }
    }
}
#endif

INLINE MATMUL_STEP(step_q8) {
    const Q8Block *block = (const Q8Block *)weights;
    const Q8Input *x = inputs;
    for (int b = 0; b < blocks; b++, block++, x += rows) {
        prefetch_ahead(ahead, sizeof *block);
        multiply_q8(block, x, rows, sums);
    }
    return (const uint8_t *)block;
}

/* A panel's sums stay in registers over a block: NVFP4_ROWS rows by `vectors` vectors. */
INLINE void sweep_nvfp4(const Nvfp4Block *block, int blocks, int vectors, const QuantBlock *x,
                        int rows, float *sums, Prefetcher *ahead) {
    for (int b = 0; b < blocks; b++, block++, x += rows) {
        prefetch_ahead(ahead, sizeof *block);
        UNROLL for (size_t lane = 0; lane < TILE_ROWS; lane += (size_t)vectors * LANES) {
            Nvfp4Weights w[NVFP4_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++)
                unpack_nvfp4(block, (int)lane + v * LANES, &w[v]);
            size_t r = 0;
            for (; r + NVFP4_ROWS <= (size_t)rows; r += NVFP4_ROWS)
                multiply_nvfp4(w, vectors, x + r, NVFP4_ROWS, sums + r * TILE_ROWS + lane);
            if (rows & 2)
                multiply_nvfp4(w, vectors, x + r, 2, sums + r * TILE_ROWS + lane);
            r = rows - 1;
            if (rows & 1)
                multiply_nvfp4(w, vectors, x + r, 1, sums + r * TILE_ROWS + lane);
        }
    }
}

/* For the fewest rows the weights stay in registers too, one vector of them at a time. */
INLINE MATMUL_STEP(step_nvfp4) {
    const Nvfp4Block *block = (const Nvfp4Block *)weights;
    if (rows == 1)
        sweep_nvfp4(block, blocks, 1, inputs, 1, sums, ahead);
    else if (rows == 2)
        sweep_nvfp4(block, blocks, 1, inputs, 2, sums, ahead);
    else
        sweep_nvfp4(block, blocks, NVFP4_VECTORS, inputs, rows, sums, ahead);
    return (const uint8_t *)(block + blocks);
}

/* The block formats. A group of columns stays in registers while every row passes over it. */

INLINE void multiply_group(const BlockRun *low, const BlockRun *high, int bias, int largest,
                           int span, const QuantBlock *x, int rows, float *sums) {
    const Words w[] = {low->codes[0],  low->codes[1],  low->codes[2],  low->codes[3],
                       high->codes[0], high->codes[1], high->codes[2], high->codes[3]};
    for (int r = 0; r < rows; r++, x++, sums += TILE_ROWS) {
        Ints dots[2];
        EACH(part, GROUP_WEIGHTS / span)
            dots[part] = dot_bytes((bias ? x->offsets[part] : 0) + (Ints){0}, w + part * RUN_WORDS,
                                   span / 4, largest, x->codes + part * RUN_WEIGHTS);
        store(sums, add_group(load(sums), low, high, dots, !bias, span, splat_input(x)));
    }
}

/* Most files are made of Q4_K, Q5_K and Q6_K. Their loops over a block's groups are unrolled, which
 * makes every shift a constant. For all formats that would take too long to compile, and so it
 * would for the portable set, whose time goes to its products. */
#define IS_TUNED(format) (LANES > 4 && (format) >= FORMAT_Q4_K && (format) <= FORMAT_Q6_K)

#if !defined(RETURN_OWN_STEP)
#define RETURN_OWN_STEP(...)
#endif

#define DEFINE_BLOCK_STEP(NAME, name, type, block_weights, bytes, lead, bias, largest, span)       \
    INLINE MATMUL_STEP(step_##name) {                                                              \
        RETURN_OWN_STEP(NAME, name, (block_weights) / GROUP_WEIGHTS, bytes, bias, largest, span);  \
        enum { GROUPS = (block_weights) / GROUP_WEIGHTS, BYTES = TILE_ROWS * (bytes) };            \
        enum { UNROLLED = IS_TUNED(FORMAT_##NAME) ? GROUPS : 1 };                                  \
        const uint16_t *codebook = format_codebook(FORMAT_##NAME).entries;                         \
        const QuantBlock *x = inputs;                                                              \
        for (; blocks > 0; blocks -= GROUPS, weights += BYTES, x += (size_t)GROUPS * rows) {       \
            if (GROUPS <= 2)                                                                       \
                prefetch_ahead(ahead, BYTES);                                                      \
            NO_UNROLL for (int lane = 0; lane < TILE_ROWS; lane += LANES) {                        \
                BlockView view = view_lanes(weights, bytes, lane, codebook);                       \
                NO_UNROLL for (int first = 0; first < GROUPS; first += UNROLLED) {                 \
                    UNROLL for (int i = 0; i < UNROLLED; i++) {                                    \
                        if (GROUPS > 2)                                                            \
                            prefetch_ahead(ahead, BYTES / GROUPS / (TILE_ROWS / LANES));           \
                        BlockRun low, high;                                                        \
                        unpack_##name(view, first + i, 0, &low);                                   \
                        unpack_##name(view, first + i, 1, &high);                                  \
                        multiply_group(&low, &high, bias, largest, span,                           \
                                       x + (size_t)(first + i) * rows, rows, sums + lane);         \
                    }                                                                              \
                }                                                                                  \
            }                                                                                      \
        }                                                                                          \
        return weights;                                                                            \
    }

BLOCK_FORMATS(DEFINE_BLOCK_STEP)
