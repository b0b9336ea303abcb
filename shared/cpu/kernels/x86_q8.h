/* Q8 for x86 without VNNI, where products of whole bytes soon overflow their 16-bit sums. So the
 * inputs get the finest scale at which no sum can, whatever the weights are.
 *
 * That alone would be coarser than the usual 8 bits. But one word of four inputs often dwarfs the
 * rest of its block, so the largest word is multiplied once more, in coarse steps, and leaves only
 * a remainder in its place. Real activations then lose less than at 8 bits, and a row and a block
 * take 26 vector operations. */
#pragma once

#include "cpu/kernels/x86_pairs.h"

#define HAS_OWN_Q8

enum {
    Q8_WORDS = BLOCK_COLUMNS / 4,
    Q8_SPAN = 4,   /* words in a 16-bit sum */
    Q8_COARSE = 8, /* fine steps in a coarse one */
    /* The magnitudes of a sum's 8 codes may total 255. Rounding adds a half to each of six, and
     * two may be remainders. */
    Q8_MOST_MAGNITUDE = 255 - 3 - Q8_COARSE,
    Q8_ROWS = 4, /* in a panel */
    Q8_VECTORS = TILE_ROWS / LANES,
};

typedef struct {
    uint32_t codes[Q8_WORDS + 1]; /* the last is the largest word again, in coarse steps */
    uint32_t offsets[3];          /* by span: the shorts that undo the weights' bias */
    uint32_t largest_at;          /* the offset of that word's weights in a Q8Block */
    float scale;
} Q8Input;

/* Rounding the inputs. Each lane works on a block. */

typedef Floats WordColumns[4];

/* PMADDUBSW saturates unless each code of a pair, and their sum, is within 128. */
INLINE Floats pair_reach(const WordColumns x) {
    return larger(larger(larger(magnitude(x[0]), magnitude(x[1])), magnitude(x[0] + x[1])),
                  larger(larger(magnitude(x[2]), magnitude(x[3])), magnitude(x[2] + x[3])));
}

INLINE Floats kept_if(Ints condition, Floats x) {
    return (Floats)(condition & (Ints)x);
}

INLINE Ints find_largest_word(WordColumns x[Q8_WORDS]) {
    Ints top = {0};
    Floats most = {0};
    for (int j = 0; j < Q8_WORDS; j++) {
        Floats size =
            magnitude(x[j][0]) + magnitude(x[j][1]) + (magnitude(x[j][2]) + magnitude(x[j][3]));
        Ints rises = size > most;
        top = (rises & j) | (~rises & top);
        most = larger(size, most);
    }
    return top;
}

INLINE Floats find_q8_scale(WordColumns x[Q8_WORDS], Ints top, const WordColumns largest) {
    Floats reach = pair_reach(largest) / (float)Q8_COARSE, most = {0};
    for (int first = 0; first < Q8_WORDS; first += Q8_SPAN) {
        Floats totals[2] = {0};
        for (int j = first; j < first + Q8_SPAN; j++) {
            reach = larger(reach, kept_if(top != j, pair_reach(x[j])));
            EACH(p, 2)
                totals[p] += kept_if(top != j, magnitude(x[j][2 * p]) + magnitude(x[j][2 * p + 1]));
        }
        most = larger(most, larger(totals[0], totals[1]));
    }
    return larger(reach / 127, most / (float)Q8_MOST_MAGNITUDE);
}

/* Rounds x to integers, and returns them as bytes. */
INLINE Words round_word(WordColumns x) {
    Words word = {0};
    EACH(i, 4) {
        Floats shifted = x[i] + ROUNDER;
        word |= ((Words)shifted & 0xFF) << 8 * i;
        x[i] = shifted - ROUNDER;
    }
    return word;
}

INLINE UnsignedShorts bias_products(Words codes) {
    return (UnsignedShorts)multiply_pairs(EACH_BYTE(Q8_BIAS) + (Words){0}, (Ints)codes);
}

INLINE void round_q8_blocks(const float *input, size_t blocks, Q8Input *out, size_t stride) {
    WordColumns x[Q8_WORDS], largest = {0};
    for (size_t column = 0; column < BLOCK_COLUMNS; column += LANES) {
        Floats square[LANES];
        EACH(b, LANES)
            square[b] = load(input + MIN(b, blocks - 1) * BLOCK_COLUMNS + column);
        transpose(square);
        memcpy(x[column / 4], square, sizeof square);
    }
    Ints top = find_largest_word(x);
    for (int j = 0; j < Q8_WORDS; j++)
        EACH(i, 4)
            largest[i] += kept_if(top == j, x[j][i]);
    Floats scale = find_q8_scale(x, top, largest), inverse = kept_if(scale > 1e-37f, 1 / scale);

    Words codes[Q8_WORDS + 1];
    UnsignedShorts offsets[3] = {0};
    EACH(i, 4)
        largest[i] *= inverse / (float)Q8_COARSE;
    codes[Q8_WORDS] = round_word(largest);
    for (int j = 0; j < Q8_WORDS; j++) {
        EACH(i, 4)
            x[j][i] = x[j][i] * inverse - kept_if(top == j, largest[i] * (float)Q8_COARSE);
        codes[j] = round_word(x[j]);
    }
    EACH(j, Q8_WORDS + 1)
        offsets[j / Q8_SPAN] -= bias_products(codes[j]);
    for (size_t b = 0; b < blocks; b++, out += stride) {
        EACH(j, Q8_WORDS + 1)
            out->codes[j] = codes[j][b];
        EACH(span, 3)
            out->offsets[span] = ((Words)offsets[span])[b];
        out->largest_at = top[b] * sizeof(uint32_t[TILE_ROWS]);
        out->scale = scale[b];
    }
}

KERNEL void quantize_for_q8(const float *x, size_t blocks, Q8Input *out, size_t stride) {
    for (size_t b = 0; b < blocks; b += LANES)
        round_q8_blocks(x + b * BLOCK_COLUMNS, MIN(LANES, blocks - b), out + b * stride, stride);
}

/* The products */

/* `rows` is a constant. The sums may wrap on the way. */
INLINE void multiply_q8_panel(const Q8Block *block, const Q8Input *x, size_t rows, float *sums) {
    UnsignedShorts dots[Q8_WORDS / Q8_SPAN][Q8_ROWS][Q8_VECTORS];
    EACH(j, Q8_WORDS) {
        Words weights[Q8_VECTORS];
        EACH(v, Q8_VECTORS) {
            weights[v] = load_words(block->codes[j][v * LANES]);
            IN_REGISTER(weights[v]); /* or each row loads it again */
        }
        EACH(r, rows) {
            Ints codes = splat_codes(&x[r].codes[j]);
            EACH(v, Q8_VECTORS) {
                UnsignedShorts *dot = &dots[j / Q8_SPAN][r][v];
                *dot = j % Q8_SPAN ? add_pairs(*dot, weights[v], codes)
                                   : (UnsignedShorts)multiply_pairs(weights[v], codes) +
                                         (UnsignedShorts)splat_codes(&x[r].offsets[j / Q8_SPAN]);
                IN_REGISTER(*dot);
            }
        }
    }
    Floats scales[Q8_VECTORS];
    EACH(v, Q8_VECTORS)
        scales[v] = load_f16(&block->scales[v * LANES]);
    EACH(r, rows) {
        Ints totals[Q8_VECTORS];
        EACH(v, Q8_VECTORS) {
            totals[v] = multiply_shorts((Shorts)dots[0][r][v], 1 + (Shorts){0}) +
                        multiply_shorts((Shorts)dots[1][r][v], 1 + (Shorts){0});
            IN_REGISTER(totals[v]);
        }
        const uint8_t *weights = (const uint8_t *)block->codes + x[r].largest_at;
        Ints codes = splat_codes(&x[r].codes[Q8_WORDS]), offsets = splat_codes(&x[r].offsets[2]);
        Floats scale = splat(x[r].scale);
        EACH(v, Q8_VECTORS) {
            UnsignedShorts coarse =
                (UnsignedShorts)multiply_pairs(load_words(weights + v * sizeof(Words)), codes) +
                (UnsignedShorts)offsets;
            Ints dot = totals[v] + multiply_shorts((Shorts)coarse, Q8_COARSE + (Shorts){0});
            float *sum = sums + r * TILE_ROWS + v * LANES;
            store(sum, fused(to_floats(dot), scales[v] * scale, load(sum)));
        }
    }
}

INLINE void multiply_q8(const Q8Block *block, const Q8Input *x, size_t rows, float *sums) {
    for (; rows >= Q8_ROWS; rows -= Q8_ROWS, x += Q8_ROWS, sums += (size_t)Q8_ROWS * TILE_ROWS) {
        READ_AGAIN(block);
        multiply_q8_panel(block, x, Q8_ROWS, sums);
    }
    UNROLL for (size_t rest = 1; rest < Q8_ROWS; rest++) /* a constant height for each panel */
        if (rest == rows) multiply_q8_panel(block, x, rest, sums);
}
