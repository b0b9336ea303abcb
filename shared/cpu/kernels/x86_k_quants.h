/* Q4_K, Q5_K and Q6_K for x86 without VNNI. PMADDWD, which widens the 16-bit sums, applies a
 * group's integer factor for nothing, and the block's own scale comes once at its end. That leaves
 * 19 to 22 vector operations for a row and a group.
 *
 * One row takes the codes straight from their unpacking. More rows share an unpacked copy of the
 * block. Both do the same arithmetic in the same order. */
#pragma once

#include "cpu/kernels/unpack_lanes.h"
#include "cpu/kernels/x86_pairs.h"

#define RETURN_K_STEP(format)                                                                      \
    if (IS_TUNED(format))                                                                          \
    return step_k(format, weights, blocks, inputs, rows, sums, ahead)

enum {
    K_GROUPS = 8,
    K_VECTORS = TILE_ROWS / LANES,
    K_ROWS = 4,         /* in a panel */
    K_PIECES = STREAMS, /* that a block's worth of prefetches comes in */
};

/* Q6_K's sums start from offsets that centre its codes, and may wrap on the way. With those they
 * are at most 8 * 32 * 127. */
INLINE void arrange_for_q6_k(QuantBlock *x) {
    for (size_t half = 0; half < 2; half++)
        x->offsets[half] = _mm_cvtsi128_si32(run_offsets(x->codes + RUN_WEIGHTS * half, 32));
}

/* Reading a block */

/* Of one row. */
INLINE size_t k_block_bytes(Format format) {
    return format == FORMAT_Q4_K ? 144 : format == FORMAT_Q5_K ? 176 : 210;
}

/* The words of a group that one 16-bit sum spans. */
INLINE int k_span(Format format) {
    return format == FORMAT_Q4_K ? 2 * RUN_WORDS : RUN_WORDS;
}

INLINE BlockView view_k(Format format, const uint8_t *block, size_t v) {
    return view_lanes(block, k_block_bytes(format), v * LANES, NULL);
}

INLINE size_t k_piece_bytes(Format format) {
    return k_block_bytes(format) * TILE_ROWS / K_PIECES;
}

/* Word j of a group's codes. */
INLINE Words k_codes(Format format, BlockView view, int group, int j) {
    BlockRun run;
    if (format == FORMAT_Q4_K)
        unpack_q4_k(view, group, j / RUN_WORDS, &run);
    else if (format == FORMAT_Q5_K)
        unpack_q5_k(view, group, j / RUN_WORDS, &run);
    else
        unpack_tiled_q6_k(view, group, j / RUN_WORDS, &run);
    return run.codes[j % RUN_WORDS];
}

/* A lane's 16 bytes of factors: Q6_K's, or 8 for the scales and then 8 for the offsets. */
typedef struct {
    Words words[4];
} KFactors;

INLINE void read_k_factors(Format format, BlockView view, KFactors *factors) {
    UNROLL for (int i = 0; i < 4; i++) factors->words[i] =
        format == FORMAT_Q6_K ? block_word(view.words, i) : k_factors(view, i / 2, i % 2);
}

/* Each lane's factor `index`, in the bytes of the lane that `places` has set. */
INLINE Words spread_factor(const KFactors *factors, int index, uint32_t places) {
    Words lanes;
    UNROLL for (int i = 0; i < LANES; i++) lanes[i] = EACH_BYTE(4u * (i % 4) + index % 4) | ~places;
    return shuffle_bytes(factors->words[index / 4], lanes);
}

/* The factor of a group's word j, in both shorts. Q6_K's is signed, so it is their high byte. */
INLINE Shorts k_scale_factor(Format format, const KFactors *factors, int group, int j) {
    return (Shorts)(format == FORMAT_Q6_K
                        ? spread_factor(factors, 2 * group + j / RUN_WORDS, 0xFF00FF00)
                        : spread_factor(factors, group, 0x00FF00FF));
}

INLINE Floats k_offset_factor(const KFactors *factors, int group) {
    return block_real(spread_factor(factors, K_GROUPS + group, 0xFF));
}

/* What the factors are multiplied by. */
typedef struct {
    Floats scale, offset;
} KScales;

INLINE KScales read_k_scales(Format format, BlockView view) {
    if (format == FORMAT_Q6_K)
        return (KScales){block_half(view.scale) * (1.0f / 256), splat(0)};
    Words both = block_word(view.words, 0);
    return (KScales){block_half(both), -block_half(both >> 16)};
}

/* The arithmetic */

/* Adds word j of a group to the sums of its span, which the first word begins. */
INLINE UnsignedShorts add_k_word(Format format, UnsignedShorts dots, int j, Words weights,
                                 const QuantBlock *x) {
    Ints codes = splat_codes(x->codes + sizeof(uint32_t) * j);
    if (j % k_span(format) != 0)
        return add_pairs(dots, weights, codes);
    if (format == FORMAT_Q6_K)
        return add_pairs((UnsignedShorts)splat_codes(&x->offsets[j / RUN_WORDS]), weights, codes);
    return (UnsignedShorts)multiply_pairs(weights, codes);
}

INLINE Floats add_k_span(Floats total, UnsignedShorts dots, Shorts factor, const QuantBlock *x) {
    return fused(to_floats(multiply_shorts((Shorts)dots, factor)), splat(x->scale), total);
}

INLINE void finish_k_block(Format format, KScales scales, Floats total, Floats offsets,
                           float *sums) {
    Floats sum = fused(total, scales.scale, load(sums));
    store(sums, format == FORMAT_Q6_K ? sum : fused(offsets, scales.offset, sum));
}

/* One row */

/* Memory is fastest when lines are asked for at an even pace, and from each piece in turn. */
INLINE void prefetch_k_line(Format format, const uint8_t *const *pieces, size_t word) {
    const size_t words = (size_t)K_GROUPS * 2 * RUN_WORDS,
                 lines = K_PIECES * CEIL_DIV(k_piece_bytes(format), 64);
    size_t line = word * lines / words;
    if ((word + 1) * lines / words > line)
        __builtin_prefetch(pieces[line % K_PIECES] + line / K_PIECES * 64, 0, 2);
}

INLINE void multiply_k_row(Format format, const uint8_t *block, const QuantBlock *x, float *sums,
                           Prefetcher *ahead) {
    const uint8_t *pieces[K_PIECES];
    EACH(i, K_PIECES)
        pieces[i] = take_ahead(ahead, k_piece_bytes(format));
    KFactors stored[K_VECTORS], *factors = stored;
    Floats totals[K_VECTORS] = {0}, offsets[K_VECTORS] = {0};
    EACH(v, K_VECTORS)
        read_k_factors(format, view_k(format, block, v), &stored[v]);
    UNROLL for (int group = 0; group < K_GROUPS; group++, x++) {
        READ_AGAIN(block);
        READ_AGAIN(factors);
        UnsignedShorts dots[K_VECTORS] = {0};
        UNROLL for (int j = 0; j < 2 * RUN_WORDS; j++) EACH(v, K_VECTORS) {
            if (v == 0)
                prefetch_k_line(format, pieces, 2 * RUN_WORDS * group + j);
            Words codes = k_codes(format, view_k(format, block, v), group, j);
            dots[v] = add_k_word(format, dots[v], j, codes, x);
            if ((j + 1) % k_span(format) == 0)
                totals[v] = add_k_span(totals[v], dots[v],
                                       k_scale_factor(format, &factors[v], group, j), x);
        }
        EACH(v, K_VECTORS) {
            if (format != FORMAT_Q6_K) {
                offsets[v] =
                    fused(k_offset_factor(&factors[v], group), splat(x->sums[0]), offsets[v]);
                IN_REGISTER(offsets[v]);
            }
            IN_REGISTER(totals[v]);
        }
    }
    EACH(v, K_VECTORS)
        finish_k_block(format, read_k_scales(format, view_k(format, block, v)), totals[v],
                       offsets[v], sums + v * LANES);
}

/* More rows */

typedef struct {
    Words codes[2 * RUN_WORDS][K_VECTORS];
    Shorts scale_factors[2][K_VECTORS]; /* by span */
    Floats offset_factors[K_VECTORS];
} KGroup;

typedef struct {
    KGroup groups[K_GROUPS];
    KScales scales[K_VECTORS];
} KBlock;

INLINE void unpack_k_block(Format format, const uint8_t *block, KBlock *out) {
    for (size_t v = 0; v < K_VECTORS; v++) {
        BlockView view = view_k(format, block, v);
        KFactors factors;
        read_k_factors(format, view, &factors);
        UNROLL for (int g = 0; g < K_GROUPS; g++) {
            KGroup *group = &out->groups[g];
            READ_AGAIN(view.words);
            UNROLL for (int j = 0; j < 2 * RUN_WORDS; j++) {
                group->codes[j][v] = k_codes(format, view, g, j);
                if (j % k_span(format) == 0)
                    group->scale_factors[j / k_span(format)][v] =
                        k_scale_factor(format, &factors, g, j);
            }
            if (format != FORMAT_Q6_K)
                group->offset_factors[v] = k_offset_factor(&factors, g);
        }
        out->scales[v] = read_k_scales(format, view);
    }
}

/* `rows` is a constant, and the inputs are [groups][stride]. Does up to two of the prefetches that
 * are left. */
INLINE void multiply_k_panel(Format format, const KBlock *block, const QuantBlock *inputs,
                             size_t stride, size_t rows, float *sums, Prefetcher *ahead,
                             int *prefetches) {
    Floats totals[K_ROWS][K_VECTORS] = {0}, offsets[K_ROWS][K_VECTORS] = {0};
    const QuantBlock *x = inputs;
    NO_UNROLL for (int g = 0; g < K_GROUPS; g++, x += stride) {
        const KGroup *group = &block->groups[g];
        if (*prefetches && g % (K_GROUPS / 2) == 0) {
            prefetch_ahead(ahead, k_piece_bytes(format));
            --*prefetches;
        }
        UnsignedShorts dots[K_ROWS][K_VECTORS] = {0};
        UNROLL for (int j = 0; j < 2 * RUN_WORDS; j++) {
            Words weights[K_VECTORS];
            EACH(v, K_VECTORS) {
                weights[v] = group->codes[j][v];
                IN_REGISTER(weights[v]); /* or each row loads it again */
            }
            EACH(r, rows)
                EACH(v, K_VECTORS)
                    dots[r][v] = add_k_word(format, dots[r][v], j, weights[v], x + r);
            if ((j + 1) % k_span(format) == 0) {
                const Shorts *factors = group->scale_factors[j / k_span(format)];
                EACH(r, rows)
                    EACH(v, K_VECTORS)
                        totals[r][v] = add_k_span(totals[r][v], dots[r][v], factors[v], x + r);
            }
        }
    }
    if (format != FORMAT_Q6_K) {
        UNROLL for (int g = 0; g < K_GROUPS; g++, inputs += stride) {
            const Floats *factors = block->groups[g].offset_factors;
            EACH(r, rows)
                EACH(v, K_VECTORS)
                    offsets[r][v] = fused(factors[v], splat(inputs[r].sums[0]), offsets[r][v]);
        }
    }
    EACH(r, rows)
        EACH(v, K_VECTORS)
            finish_k_block(format, block->scales[v], totals[r][v], offsets[r][v],
                           sums + r * TILE_ROWS + v * LANES);
}

INLINE void multiply_k_rows(Format format, const uint8_t *weights, const QuantBlock *x, size_t rows,
                            float *sums, Prefetcher *ahead) {
    int prefetches = K_PIECES - 1;
    prefetch_ahead(ahead, k_piece_bytes(format));
    KBlock block;
    unpack_k_block(format, weights, &block);
    size_t r = 0;
    for (; r + K_ROWS <= rows; r += K_ROWS)
        multiply_k_panel(format, &block, x + r, rows, K_ROWS, sums + r * TILE_ROWS, ahead,
                         &prefetches);
    UNROLL for (size_t rest = 1; rest < K_ROWS; rest++) /* a constant height for each panel */
        if (rest == rows - r) multiply_k_panel(format, &block, x + r, rows, rest,
                                               sums + r * TILE_ROWS, ahead, &prefetches);
    if (prefetches)
        prefetch_ahead(ahead, k_piece_bytes(format));
}

/* See MATMUL_STEP. */
INLINE const uint8_t *step_k(Format format, const uint8_t *weights, int groups, const QuantBlock *x,
                             size_t rows, float *sums, Prefetcher *ahead) {
    for (; groups > 0; groups -= K_GROUPS, x += K_GROUPS * rows) {
        if (rows == 1)
            multiply_k_row(format, weights, x, sums, ahead);
        else
            multiply_k_rows(format, weights, x, rows, sums, ahead);
        weights += k_block_bytes(format) * TILE_ROWS;
    }
    return weights;
}
