/* Products of the block formats. A tile's words have a row in each lane, so backend/unpack.h
 * unpacks LANES rows at once. A group of columns then stays in registers while every row passes
 * over it. */
#pragma once

#include "backend/codebooks.h"
#include "cpu/kernels/vector.h"

#define UNPACK INLINE
#define block_half widen_f16
#define block_bytes_at look_up_bytes
#define block_entry look_up_halves

typedef Words BlockWord;
typedef Floats BlockReal;

INLINE Words block_word(const uint8_t *words, int index) {
    return load_words(words + sizeof(uint32_t) * TILE_ROWS * index);
}

INLINE Floats block_real(Words x) {
    return to_floats((Ints)x);
}

INLINE Floats block_real_from_bits(Words x) {
    return (Floats)x;
}

#include "backend/unpack.h"

INLINE BlockView view_lanes(const uint8_t *block, size_t bytes, size_t lane,
                            const uint16_t *codebook) {
    BlockView view = {block + sizeof(uint32_t) * lane, {0}, codebook};
    const uint8_t *scales = block + (bytes - bytes % 4) * TILE_ROWS + bytes % 4 * lane;
    if (bytes % 4 == 2) {
        view.scale = (Words)load_bf16((const uint16_t *)scales) >> 16;
    } else if (bytes % 4 == 1) {
        uint8_t __attribute__((vector_size(LANES))) narrow;
        memcpy(&narrow, scales, sizeof narrow);
        view.scale = __builtin_convertvector(narrow, Words);
    }
    return view;
}

INLINE void multiply_group(const BlockRun *low, const BlockRun *high, int bias, int largest,
                           int span, const QuantBlock *x, int rows, float *sums) {
    const Words w[] = {low->codes[0],  low->codes[1],  low->codes[2],  low->codes[3],
                       high->codes[0], high->codes[1], high->codes[2], high->codes[3]};
    for (int r = 0; r < rows; r++, x++, sums += TILE_ROWS) {
        Ints first = {0}, second = {0};
        Floats sum = load(sums);
        if (bias) {
            first += x->offsets[0];
            second += x->offsets[1];
        } else {
            sum = fused(low->offset, splat(x->sums[0]), sum);
            if (span == RUN_WEIGHTS)
                sum = fused(high->offset - low->offset, splat(x->sums[1]), sum);
        }
        if (span == GROUP_WEIGHTS) {
            Ints dot = dot_bytes(first + second, w, 2 * RUN_WORDS, largest, x->codes);
            store(sums, fused(to_floats(dot), low->scale * x->scale, sum));
        } else {
            first = dot_bytes(first, w, RUN_WORDS, largest, x->codes);
            second = dot_bytes(second, w + RUN_WORDS, RUN_WORDS, largest, x->codes + RUN_WEIGHTS);
            Floats both = fused(to_floats(second), high->scale, to_floats(first) * low->scale);
            store(sums, fused(both, splat(x->scale), sum));
        }
    }
}

#define NO_UNROLL _Pragma("GCC unroll 1")

/* Most files are made of Q4_K, Q5_K and Q6_K. Their loops over a block's groups are unrolled, which
 * makes every shift a constant. For all formats that would take too long to compile, and so it
 * would for the portable set, whose time goes to its products. */
#define IS_TUNED(format)                                                                           \
    ((LANES > 4 || REGISTERS > 16) && (format) >= FORMAT_Q4_K && (format) <= FORMAT_Q6_K)

/* A block is not read in order, so prefetches run a whole one further ahead, at an even pace. */
#define DEFINE_PRODUCT(NAME, name, type, weights, bytes, lead, bias, largest, span)                \
    KERNEL void product_##name(const uint8_t *restrict block, int groups,                          \
                               const QuantBlock *restrict x, int rows, float *restrict sums) {     \
        enum { GROUPS = (weights) / GROUP_WEIGHTS, BYTES = TILE_ROWS * (bytes) };                  \
        enum { PACE = BYTES / GROUPS / (TILE_ROWS / LANES) };                                      \
        enum { STEP = IS_TUNED(FORMAT_##NAME) ? GROUPS : 1 };                                      \
        const uint16_t *codebook = format_codebook(FORMAT_##NAME).entries;                         \
        for (; groups > 0; groups -= GROUPS, block += BYTES, x += (size_t)GROUPS * rows) {         \
            const uint8_t *ahead = block + BYTES;                                                  \
            NO_UNROLL for (int lane = 0; lane < TILE_ROWS; lane += LANES) {                        \
                BlockView view = view_lanes(block, bytes, lane, codebook);                         \
                NO_UNROLL for (int first = 0; first < GROUPS; first += STEP) {                     \
                    UNROLL for (int i = 0; i < STEP; i++, ahead += PACE) {                         \
                        prefetch_ahead(ahead, PACE);                                               \
                        BlockRun low, high;                                                        \
                        unpack_##name(view, first + i, 0, &low);                                   \
                        unpack_##name(view, first + i, 1, &high);                                  \
                        multiply_group(&low, &high, bias, largest, span,                           \
                                       x + (size_t)(first + i) * rows, rows, sums + lane);         \
                    }                                                                              \
                }                                                                                  \
            }                                                                                      \
        }                                                                                          \
    }

BLOCK_FORMATS(DEFINE_PRODUCT)

typedef void BlockProduct(const uint8_t *tile, int groups, const QuantBlock *x, int rows,
                          float *sums);

#define LIST_PRODUCT(NAME, name, ...) [FORMAT_##NAME] = product_##name,
static BlockProduct *const block_products[FORMAT_COUNT] = {BLOCK_FORMATS(LIST_PRODUCT)};
