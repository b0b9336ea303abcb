/* The steps of the integer formats' matmuls, for NEON. One row takes the codes straight from their
 * unpacking. More rows share an unpacked copy, in signed bytes, so a few kernels serve all formats.
 * The integers, and so the bits, are the same either way.
 *
 * A set defines the type StoredGroup, and after this file the two functions that are declared
 * below. With HAS_USDOT it has dot_unsigned(), which is dot_signed() for unsigned weights. */
#pragma once

#include "cpu/kernels/unpack_lanes.h"

enum {
    TILE_VECTORS = TILE_ROWS / LANES,
    STORED_GROUPS = 8, /* of the longest block */
    PANEL_TOKENS = 4,
};

typedef StoredGroup StoredColumns[TILE_VECTORS];

/* Keeps a vector's group in the order that multiply_tokens() wants. */
INLINE void store_group(const BlockRun runs[2], bool has_offsets, int span, StoredGroup *out);

/* sums[token][TILE_ROWS] += the groups * x[groups][stride]. The first three are constants. */
INLINE void multiply_tokens(bool has_offsets, int span, size_t tokens, StoredColumns *stored,
                            int groups, const QuantBlock *x, size_t stride, float *sums);

#define DEFINE_PANELS(name, has_offsets, span)                                                     \
    __attribute__((noinline)) KERNEL void name(StoredColumns *stored, int groups,                  \
                                               const QuantBlock *x, size_t rows, float *sums) {    \
        size_t r = 0;                                                                              \
        for (; r + PANEL_TOKENS <= rows; r += PANEL_TOKENS)                                        \
            multiply_tokens(has_offsets, span, PANEL_TOKENS, stored, groups, x + r, rows,          \
                            sums + r * TILE_ROWS);                                                 \
        UNROLL for (size_t rest = 1; rest < PANEL_TOKENS; rest++) if (rest == rows - r)            \
            multiply_tokens(has_offsets, span, rest, stored, groups, x + r, rows,                  \
                            sums + r * TILE_ROWS);                                                 \
    }

DEFINE_PANELS(multiply_groups, false, GROUP_WEIGHTS)
DEFINE_PANELS(multiply_runs, false, RUN_WEIGHTS)
DEFINE_PANELS(multiply_offset_groups, true, GROUP_WEIGHTS)
DEFINE_PANELS(multiply_offset_runs, true, RUN_WEIGHTS)

/* A format's constants, as in BLOCK_FORMATS. Codes with no bias may be signed. */
typedef struct {
    int groups, bytes, bias, largest, span;
    bool has_offsets;
} Shape;

/* LANES rows of a group of a tile's block. */
typedef void GroupUnpacker(const uint8_t *block, int group, size_t lane, BlockRun runs[2]);

INLINE void remove_bias(BlockRun runs[2], int bias) {
    EACH(half, 2)
        EACH(j, RUN_WORDS)
            runs[half].codes[j] = (Words)((uint8x16_t)runs[half].codes[j] - (uint8_t)bias);
}

INLINE Floats add_row_group(Floats sum, Shape shape, BlockRun runs[2], const QuantBlock *x) {
    Ints (*dot)(Ints, const Words *, int8x16_t) = dot_signed;
    bool has_bias = shape.bias;
    if (shape.largest > INT8_MAX) {
#if defined(HAS_USDOT)
        dot = dot_unsigned;
#else
        remove_bias(runs, shape.bias);
        has_bias = false;
#endif
    }
    Ints dots[2];
    const size_t parts = GROUP_WEIGHTS / shape.span;
    EACH(part, parts)
        dots[part] = (has_bias ? x->offsets[part] : 0) + (Ints){0};
    EACH(half, 2)
        dots[half % parts] =
            dot(dots[half % parts], runs[half].codes, vld1q_s8(x->codes + half * RUN_WEIGHTS));
    return add_group(sum, &runs[0], &runs[1], dots, shape.has_offsets, shape.span, splat_input(x));
}

/* Blocks of one group share its inputs between the tile's vectors. Longer ones go a vector at a
 * time, which shares the block's scales between its groups. */
INLINE void step_one_row(GroupUnpacker *unpack, Shape shape, bool is_tuned, const uint8_t *block,
                         int blocks, const QuantBlock *x, float *sums, Prefetcher *ahead) {
    const size_t bytes = (size_t)TILE_ROWS * shape.bytes;
    BlockRun runs[2];
    if (is_tuned && shape.groups == 1) {
        Floats totals[TILE_VECTORS];
        EACH(v, TILE_VECTORS)
            totals[v] = load(sums + v * LANES);
        for (; blocks > 0; blocks--, block += bytes, x++) {
            prefetch_ahead(ahead, bytes);
            EACH(v, TILE_VECTORS) {
                if (v == TILE_VECTORS / 2)
                    KEEP_ORDER();
                unpack(block, 0, v * LANES, runs);
                totals[v] = add_row_group(totals[v], shape, runs, x);
            }
        }
        EACH(v, TILE_VECTORS)
            store(sums + v * LANES, totals[v]);
        return;
    }
    const int unrolled = is_tuned ? shape.groups : 1;
    for (; blocks > 0; blocks -= shape.groups, block += bytes, x += shape.groups) {
        NO_UNROLL for (size_t lane = 0; lane < TILE_ROWS; lane += LANES) {
            prefetch_ahead(ahead, bytes / TILE_VECTORS);
            Floats total = load(sums + lane);
            const QuantBlock *input = x;
            NO_UNROLL for (int first = 0; first < shape.groups; first += unrolled) {
                UNROLL for (int i = 0; i < unrolled; i++, input++) {
                    KEEP_ORDER();
                    unpack(block, first + i, lane, runs);
                    total = add_row_group(total, shape, runs, input);
                }
            }
            store(sums + lane, total);
        }
    }
}

INLINE void step_rows(GroupUnpacker *unpack, Shape shape, bool is_tuned, const uint8_t *block,
                      int blocks, const QuantBlock *x, size_t rows, float *sums,
                      Prefetcher *ahead) {
    const size_t bytes = (size_t)TILE_ROWS * shape.bytes;
    const int unrolled = is_tuned ? shape.groups : 1;
    for (; blocks > 0; blocks -= STORED_GROUPS, x += STORED_GROUPS * rows) {
        StoredColumns stored[STORED_GROUPS];
        const int groups = MIN(blocks, STORED_GROUPS);
        NO_UNROLL for (int at = 0; at < groups; at += shape.groups, block += bytes) {
            prefetch_ahead(ahead, bytes);
            NO_UNROLL for (size_t v = 0; v < TILE_VECTORS; v++) {
                NO_UNROLL for (int first = 0; first < shape.groups; first += unrolled) {
                    UNROLL for (int i = 0; i < unrolled; i++) {
                        BlockRun runs[2];
                        KEEP_ORDER();
                        unpack(block, first + i, v * LANES, runs);
                        remove_bias(runs, shape.bias);
                        store_group(runs, shape.has_offsets, shape.span,
                                    &stored[at + first + i][v]);
                    }
                }
            }
        }
        const bool is_whole = shape.span == GROUP_WEIGHTS;
        (!shape.has_offsets ? (is_whole ? multiply_groups : multiply_runs)
                            : (is_whole ? multiply_offset_groups : multiply_offset_runs))(
            stored, groups, x, rows, sums);
    }
}

#define DEFINE_STEP(name, is_tuned, ...)                                                           \
    INLINE MATMUL_STEP(step_##name) {                                                              \
        const Shape shape = {__VA_ARGS__};                                                         \
        if (rows == 1)                                                                             \
            step_one_row(group_of_##name, shape, is_tuned, weights, blocks, inputs, sums, ahead);  \
        else                                                                                       \
            step_rows(group_of_##name, shape, is_tuned, weights, blocks, inputs, rows, sums,       \
                      ahead);                                                                      \
        return weights + (size_t)blocks / shape.groups * shape.bytes * TILE_ROWS;                  \
    }

typedef QuantBlock Q8Input;

INLINE void group_of_q8(const uint8_t *weights, int group, size_t lane, BlockRun runs[2]) {
    const Q8Block *block = (const Q8Block *)weights + group;
    EACH(j, 2 * RUN_WORDS)
        runs[j / RUN_WORDS].codes[j % RUN_WORDS] = load_words(block->codes[j][lane]);
    runs[0].scale = load_f16(&block->scales[lane]);
}

DEFINE_STEP(q8, true, 1, sizeof(Q8Block) / TILE_ROWS, Q8_BIAS, UINT8_MAX, GROUP_WEIGHTS, false)

#define NVFP4_SHRINK ((float)E4M3_SHRINK)

INLINE void group_of_nvfp4(const uint8_t *weights, int group, size_t lane, BlockRun runs[2]) {
    const Nvfp4Block *block = (const Nvfp4Block *)weights + group;
    const uint8x16_t values = (uint8x16_t){FP4_BYTES} - NVFP4_BIAS;
    uint16x8_t scales = vshll_n_u8(vld1_u8(block->scales[lane]), 7);
    EACH(half, 2) {
        EACH(j, 2) { /* columns 4j to 4j + 3 in the low nibbles, and 8 further on in the high */
            uint16x8_t a = (uint16x8_t)load_words(block->codes[2 * j][lane]);
            uint16x8_t b = (uint16x8_t)load_words(block->codes[2 * j + 1][lane]);
            uint8x16_t packed = (uint8x16_t)(half ? vtrn2q_u16(a, b) : vtrn1q_u16(a, b));
            runs[half].codes[j] = (Words)vqtbl1q_u8(values, packed & 15);
            runs[half].codes[2 + j] = (Words)vqtbl1q_u8(values, packed >> 4);
        }
        runs[half].scale = widen_halves(
            vget_low_u16(half ? vuzp2q_u16(scales, scales) : vuzp1q_u16(scales, scales)));
    }
}

DEFINE_STEP(nvfp4, true, 1, sizeof(Nvfp4Block) / TILE_ROWS, 0, NVFP4_BIAS, RUN_WEIGHTS, false)

/* The formats that most files hold are unrolled. For all of them that would take long to compile.
 */
#define IS_TUNED(format)                                                                           \
    ((format) == FORMAT_Q4_0 || (format) == FORMAT_Q5_0 || (format) == FORMAT_MXFP4 ||             \
     (format) == FORMAT_INT4_G128 || ((format) >= FORMAT_Q4_K && (format) <= FORMAT_Q6_K))

#define DEFINE_BLOCK_STEP(NAME, name, type, block_weights, bytes, lead, bias, largest, span)       \
    INLINE void group_of_##name(const uint8_t *block, int group, size_t lane, BlockRun runs[2]) {  \
        BlockView view = view_lanes(block, bytes, lane, format_codebook(FORMAT_##NAME).entries);   \
        EACH(half, 2)                                                                              \
            unpack_##name(view, group, (int)half, &runs[half]);                                    \
    }                                                                                              \
    DEFINE_STEP(name, IS_TUNED(FORMAT_##NAME), (block_weights) / GROUP_WEIGHTS, bytes, bias,       \
                largest, span, !(bias))

BLOCK_FORMATS(DEFINE_BLOCK_STEP)
