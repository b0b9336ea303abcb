/* One head of an encoder's attention. A vector's lanes are queries, so the softmax needs no sums
 * across lanes, and any head size or number of keys fits.
 *
 * A set with HAS_SHORT_ATTENTION takes long sequences in 16-bit integers, two to a lane. Each query
 * is scaled to a length of 2^15, and so is the longest key. Values keep 12 bits below the largest
 * in their dimension, and weights 13 below the largest of a run, whose products then fit 32 bits.
 */
#pragma once

#include <stdalign.h>

#include "cpu/kernels/rows.h"

enum {
    /* The queries that pass over the keys together. Their sums for four keys fill the registers. */
    QUERY_VECTORS = REGISTERS > 16 ? 4 : 2,
    QUERY_LANES = QUERY_VECTORS * LANES,
    KEY_RUN = 64, /* whose scores are held at once */
    WEIGHT_BITS = 13,
    LARGEST_VALUE = 4095,
    LEAST_SHORT_ROWS = 64, /* fewer don't repay their rounding */
};

#if defined(HAS_SHORT_ATTENTION)
#define TAKES_SHORTS true
#else
#define TAKES_SHORTS false
#define dot_shorts(start, a, b) (start)
#endif

/* Keys and values are [rows][stride] floats, padded with zeros. As shorts, keys keep that shape,
 * and values are [rows / 2][stride][2]. */
typedef struct {
    float *keys, *values;
    size_t dim, stride;
    int rows;
    float key_scale, value_scales[MAX_ENCODER_HEAD_DIM]; /* of a code */
} PackedHead;

typedef Floats PanelRow[QUERY_VECTORS];

typedef struct {
    PanelRow queries[MAX_ENCODER_HEAD_DIM], sums[MAX_ENCODER_HEAD_DIM], scores[KEY_RUN + 1];
    PanelRow scale; /* from a product with a key to a score, which is a logarithm to base 2 */
    PanelRow largest, total; /* product so far, and the sum of the weights relative to that */
    PanelRow keep, gain;     /* the factors of the sums so far, and of a run's */
} QueryPanel;

/* Rounded to shorts, side by side. */
INLINE Floats pair_of(Floats first, Floats second) {
    return (Floats)(((Words)(first + ROUNDER) & 0xFFFF) | (Words)(second + ROUNDER) << 16);
}

INLINE Floats at_least_tiny(Floats x) {
    return larger(splat(1e-30f), x);
}

/* Keys and values */

/* The queries, the keys or the values of a row, rotated if they are not values. */
INLINE void take_head(const EncoderHead *head, size_t row, size_t part, float *restrict out) {
    size_t dim = head->dim, half = dim / 2;
    const float *restrict x = head->input + (3 * row + part) * head->width;
    if (dim % LANES)
        store(out + dim - dim % LANES, splat(0));
    if (!head->rotary || part == 2) {
        EACH(i, MAX_ENCODER_HEAD_DIM / LANES) /* a loop would become a call */
            if (i < dim / LANES)
                store(out + i * LANES, load(x + i * LANES));
        if (dim % LANES)
            memcpy(out + dim - LANES / 2, x + dim - LANES / 2, sizeof(Floats) / 2);
        return;
    }
    const float *cosines = head->rotary + row * dim, *sines = cosines + half;
    for (size_t i = 0; i < half; i++) {
        out[i] = x[i] * cosines[i] - x[i + half] * sines[i];
        out[i + half] = x[i + half] * cosines[i] + x[i] * sines[i];
    }
}

/* Rows lie too far apart for the hardware's prefetcher. */
INLINE void prefetch_head(const EncoderHead *head, size_t row, size_t part) {
    for (size_t i = 0; i < head->dim; i += 16)
        __builtin_prefetch(head->input + (3 * row + part) * head->width + i, 0, 2);
}

INLINE void pack_head(const EncoderHead *head, PackedHead *packed) {
    enum { AHEAD = 8 };
    size_t rows = head->rows, stride = packed->stride;
    for (size_t r = 0; r < rows; r++) {
        for (size_t part = 1; part < 3 && r + AHEAD < rows; part++)
            prefetch_head(head, r + AHEAD, part);
        take_head(head, r, 1, packed->keys + r * stride);
        take_head(head, r, 2, packed->values + r * stride);
    }
    memset(packed->keys + rows * stride, 0, -rows % 8 * stride * sizeof(float));
    memset(packed->values + rows * stride, 0, rows % 2 * stride * sizeof(float));
}

INLINE void round_head(PackedHead *packed) {
    size_t rows = packed->rows, stride = packed->stride;
    float longest = 1e-30f;
    for (size_t r = 0; r < rows; r++) {
        float squares = sum_of_squares(packed->keys + r * stride, (int)stride);
        longest = MAX(longest, squares);
    }
    packed->key_scale = sqrtf(longest) / INT16_MAX;
    Floats inverse = splat(1 / packed->key_scale);
    for (size_t i = 0; i < rows * stride; i += 2 * LANES) {
        Floats a = load(packed->keys + i) * inverse, b = load(packed->keys + i + LANES) * inverse;
        store(packed->keys + i / 2, pair_of(even_lanes(a, b), odd_lanes(a, b)));
    }
    for (size_t i = 0; i < stride; i += LANES) {
        float *values = packed->values + i;
        Floats largest = {0};
        for (size_t r = 0; r < rows; r++)
            largest = larger(largest, magnitude(load(values + r * stride)));
        inverse = (float)LARGEST_VALUE / at_least_tiny(largest);
        store(packed->value_scales + i, 1 / inverse);
        for (size_t r = 0; r < rows; r += 2)
            store(values + r / 2 * stride, pair_of(load(values + r * stride) * inverse,
                                                   load(values + (r + 1) * stride) * inverse));
    }
}

/* A panel of queries */

/* For i < count, the sum over k < depth of a[i * i_stride + k * k_stride] * b[k]. */
typedef struct {
    const float *a;
    size_t i_stride, k_stride, count, depth;
    PanelRow *b;
} LaneMatmul;

/* The products become the panel's scores, or else join its sums. */
INLINE void multiply_lanes(bool is_short, size_t vectors, bool are_scores, const LaneMatmul p,
                           QueryPanel *panel) {
    const size_t rows = vectors * 8 <= REGISTERS / 2 ? 8 : 4;
    for (size_t first = 0; first < p.count; first += rows) {
        Floats sums[8][QUERY_VECTORS];
        Ints dots[8][QUERY_VECTORS];
        EACH(i, rows)
            EACH(v, vectors)
                sums[i][v] = splat(0), dots[i][v] = (Ints){0};
        const float *a = p.a + first * p.i_stride;
        size_t k = 0;
        do {
            EACH(i, rows) {
                Ints both = splat_codes(a + i * p.i_stride + k * p.k_stride);
                EACH(v, vectors) {
                    if (is_short)
                        dots[i][v] = dot_shorts(dots[i][v], (Shorts)both, (Shorts)p.b[k][v]);
                    else
                        sums[i][v] = fused((Floats)both, p.b[k][v], sums[i][v]);
                }
            }
        } while (++k < p.depth);
        EACH(i, rows) {
            EACH(v, vectors) {
                Floats y = is_short ? to_floats(dots[i][v]) : sums[i][v];
                Floats *sum = &panel->sums[first + i][v];
                if (are_scores)
                    panel->scores[first + i][v] = y;
                else
                    *sum = fused(*sum, panel->keep[v], y * panel->gain[v]);
            }
        }
    }
}

/* Turns a run of products into weights, relative to its own largest. */
INLINE void soften_lanes(bool is_short, size_t vectors, size_t keys, QueryPanel *panel) {
    PanelRow *scores = panel->scores, top, scale, total = {0};
    EACH(v, vectors) {
        scores[keys][v] = splat(-INFINITY); /* completes a pair */
        top[v] = scores[0][v];
        scale[v] = panel->scale[v];
    }
    for (size_t k = 1; k < keys; k++)
        EACH(v, vectors)
            top[v] = larger(top[v], scores[k][v]);
    for (size_t k = 0; k < keys; k += 2) {
        EACH(v, vectors) {
            Floats weights[2];
            EACH(j, 2)
                weights[j] = two_to_the((scores[k + j][v] - top[v]) * scale[v], WEIGHT_BITS);
            total[v] += weights[0] + weights[1];
            if (is_short)
                scores[k / 2][v] = pair_of(weights[0], weights[1]);
            else
                scores[k][v] = weights[0], scores[k + 1][v] = weights[1];
        }
    }
    EACH(v, vectors) {
        Floats largest = larger(panel->largest[v], top[v]);
        panel->keep[v] = two_to_the((panel->largest[v] - largest) * scale[v], 0);
        panel->gain[v] = two_to_the((top[v] - largest) * scale[v], 0);
        panel->total[v] = fused(panel->total[v], panel->keep[v], total[v] * panel->gain[v]);
        panel->largest[v] = largest;
    }
}

INLINE void attend_lanes(bool is_short, size_t vectors, const PackedHead *head, QueryPanel *panel) {
    const size_t per_word = is_short ? 2 : 1, dim = head->dim, stride = head->stride;
    for (size_t first = 0; first < (size_t)head->rows; first += KEY_RUN) {
        size_t run = MIN(KEY_RUN, head->rows - first), at = first * stride / per_word;
        LaneMatmul keys = {head->keys + at, stride / per_word, 1, run,
                           dim / per_word,  panel->queries};
        LaneMatmul values = {head->values + at, 1, stride, dim, CEIL_DIV(run, per_word),
                             panel->scores};
        multiply_lanes(is_short, vectors, true, keys, panel);
        soften_lanes(is_short, vectors, run, panel);
        multiply_lanes(is_short, vectors, false, values, panel);
    }
}

/* Makes vector v of the panel of `count` queries from `first`. Spare lanes repeat the last. */
INLINE void start_queries(bool is_short, const EncoderHead *head, const PackedHead *packed,
                          int first, int count, QueryPanel *panel, size_t v) {
    alignas(64) float rows[LANES][MAX_ENCODER_HEAD_DIM];
    for (int q = 0; q < LANES; q++)
        take_head(head, first + MIN(q, count - 1), 0, rows[q]);
    Floats squares = {0}, scale = splat(1.44269504f / sqrtf((float)head->dim));
    for (size_t i = 0; i < packed->stride; i += LANES) {
        Floats square[LANES];
        EACH(q, LANES)
            square[q] = load(rows[q] + i);
        transpose(square);
        EACH(j, LANES) {
            panel->queries[i + j][v] = square[j];
            panel->sums[i + j][v] = splat(0);
            squares = fused(square[j], square[j], squares);
        }
    }
    if (is_short) {
        Floats inverse;
        for (int q = 0; q < LANES; q++)
            inverse[q] = INT16_MAX / sqrtf(MAX(squares[q], 1e-30f));
        scale = at_least_tiny(scale * packed->key_scale / inverse);
        for (size_t i = 0; i < head->dim; i += 2)
            panel->queries[i / 2][v] =
                pair_of(panel->queries[i][v] * inverse, panel->queries[i + 1][v] * inverse);
    }
    panel->scale[v] = scale;
    panel->largest[v] = splat(-INFINITY);
    panel->total[v] = splat(0);
}

INLINE void finish_queries(bool is_short, const EncoderHead *head, const PackedHead *packed,
                           float *output, int count, const QueryPanel *panel, size_t v) {
    Floats inverse = 1 / panel->total[v];
    for (size_t i = 0; i < head->dim; i += LANES) {
        Floats square[LANES], scales = is_short ? load(packed->value_scales + i) : splat(1);
        EACH(j, LANES)
            square[j] = panel->sums[i + j][v] * inverse;
        transpose(square);
        for (int q = 0; q < MIN(count, LANES); q++) {
            Floats y = square[q] * scales;
            if (i + LANES <= head->dim)
                store(output + q * head->width + i, y);
            else
                memcpy(output + q * head->width + i, &y, sizeof y / 2);
        }
    }
}

KERNEL void attend_encoder(const EncoderHead *head, void *scratch) {
    PackedHead packed = {scratch, .dim = head->dim, .stride = ROUND_UP(head->dim, LANES),
                         .rows = head->rows};
    packed.values = packed.keys + ROUND_UP(head->rows, 8) * packed.stride;
    pack_head(head, &packed);
    bool is_short = TAKES_SHORTS && head->rows >= LEAST_SHORT_ROWS;
    if (is_short)
        round_head(&packed);

    QueryPanel panel;
    for (int first = 0; first < head->queries; first += QUERY_LANES) {
        int count = MIN(QUERY_LANES, head->queries - first), vectors = CEIL_DIV(count, LANES);
        for (int v = 0; v < vectors; v++)
            start_queries(is_short, head, &packed, head->first_query + first + v * LANES,
                          count - v * LANES, &panel, v);
        UNROLL for (int v = 1; v <= QUERY_VECTORS; v++) { /* a constant width for each panel */
            if (v == vectors && is_short)
                attend_lanes(true, v, &packed, &panel);
            else if (v == vectors)
                attend_lanes(false, v, &packed, &panel);
        }
        for (int v = 0; v < vectors; v++)
            finish_queries(is_short, head, &packed,
                           head->output + (first + v * LANES) * head->width, count - v * LANES,
                           &panel, v);
    }
}
