/* Byte products for x86 without VNNI, over PMADDUBSW (multiply_pairs) and PMADDWD
 * (multiply_shorts). */
#pragma once

#include "cpu/kernels/vector.h"

INLINE Ints sum_pairs(const Words *w, int count, int largest, const int8_t *codes, int16_t factor) {
    Ints total = {0};
    Shorts sum = {0};
    UNROLL for (int j = 0; j < count; j++, codes += 4) {
        sum += multiply_pairs(w[j], splat_codes(codes));
        if ((j + 1) % pairs_in_short(largest) == 0 || j + 1 == count) {
            total += multiply_shorts(sum, factor + (Shorts){0});
            sum = (Shorts){0};
        }
    }
    return total;
}

/* Whole bytes would saturate, so each nibble is then multiplied on its own. */
INLINE Ints dot_bytes(Ints start, const Words *w, int count, int largest, const int8_t *codes) {
    if (pairs_in_short(largest))
        return start + sum_pairs(w, count, largest, codes, 1);
    Words low[BLOCK_COLUMNS / 4], high[BLOCK_COLUMNS / 4];
    UNROLL for (int j = 0; j < count; j++) {
        low[j] = w[j] & LOW_NIBBLES;
        high[j] = w[j] >> 4 & LOW_NIBBLES;
    }
    return start + sum_pairs(low, count, 15, codes, 1) + sum_pairs(high, count, 15, codes, 16);
}

/* sums + multiply_pairs(weights, codes). From C, GCC adds register moves between these. */
INLINE UnsignedShorts add_pairs(UnsignedShorts sums, Words weights, Ints codes) {
    Shorts pairs;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
            : "+v"(sums), "=&v"(pairs)
            : "v"(weights), "v"(codes));
    return sums;
}

/* The two shorts from which a lane's sums start, so as to undo the weights' bias over a run of
 * inputs. Those of several runs add up, as shorts. */
INLINE __m128i run_offsets(const int8_t *codes, int bias) {
    __m128i sums =
        _mm_maddubs_epi16(_mm_set1_epi8((char)bias), _mm_loadu_si128((const void *)codes));
    sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
    sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 4));
    return _mm_sub_epi16((__m128i){0}, sums);
}

/* NVFP4. A lane's two 16-bit sums are the block's two halves, so one PMADDWD
 * applies both scales and adds them: 19 vector operations for a row and a block. */

/* Scales are integers, 64 times their value. That is exact down to 2^-11 of the row's largest;
 * below, it is off by less than 2^-14 of that largest. */
#define NVFP4_SHRINK (1.0f / 64)

typedef struct {
    Words codes[8]; /* [j]: columns 2j and 2j + 1 of each half */
    Shorts scales;
} Nvfp4Weights;

/* Puts the activations in the weights' order. */
INLINE void arrange_for_nvfp4(QuantBlock *x) {
    __m128i *codes = (void *)x->codes;
    __m128i first = _mm_loadu_si128(codes), second = _mm_loadu_si128(codes + 1);
    _mm_storeu_si128(codes, _mm_unpacklo_epi16(first, second));
    _mm_storeu_si128(codes + 1, _mm_unpackhi_epi16(first, second));
    int32_t offsets[] = {x->offsets[0], x->offsets[1]};
    x->short_offsets[0] = (int16_t)offsets[0];
    x->short_offsets[1] = (int16_t)offsets[1];
}

/* (8 + mantissa) << exponent >> 4. The power of two is looked up a byte at a time; an index below
 * zero or above 7 gives 0. */
INLINE Shorts integer_scales(UnsignedShorts codes) {
    UnsignedShorts indices = (codes >> 3) * 0x0101 - 0x0800;
    Words powers = look_up_bytes((Words)indices, 0x8040201008040201, 0);
    return (Shorts)high_products(codes << 12 | 0x8000, (UnsignedShorts)powers);
}

INLINE void unpack_nvfp4(const Nvfp4Block *block, int lane, Nvfp4Weights *w) {
    UNROLL for (int j = 0; j < 4; j++) {
        Words packed = load_words(block->codes[j][lane]);
        w->codes[j] = fp4_to_bytes(packed & LOW_NIBBLES);
        w->codes[4 + j] = fp4_to_bytes(packed >> 4 & LOW_NIBBLES);
    }
    w->scales = integer_scales(load_bytes(block->scales[lane]));
}

/* A half's sum may wrap on the way. With the bias undone it is at most 16 * 12 * 127. */
INLINE void multiply_nvfp4(const Nvfp4Weights *w, int vectors, const QuantBlock *x, int rows,
                           float *sums) {
    UnsignedShorts dots[NVFP4_ROWS][NVFP4_VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) dots[r][v] =
        (UnsignedShorts)splat_codes(x[r].short_offsets);
    UNROLL for (size_t j = 0; j < 8; j++) {
        Words weights[NVFP4_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) {
            weights[v] = w[v].codes[j];
            IN_REGISTER(weights[v]); /* or each row loads it again */
        }
        UNROLL for (int r = 0; r < rows; r++) {
            Ints codes = splat_codes(x[r].codes + 4 * j);
            UNROLL for (int v = 0; v < vectors; v++) dots[r][v] =
                add_pairs(dots[r][v], weights[v], codes);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            float *sum = sums + (r * TILE_ROWS + v * LANES);
            Floats dot = to_floats(multiply_shorts((Shorts)dots[r][v], w[v].scales));
            store(sum, fused(dot, splat(x[r].scale), load(sum)));
        }
    }
}
