/* One head of an encoder's attention. A vector's lanes are queries, so the softmax needs no sums
 * across lanes, and any head size or number of keys fits. */
#pragma once

#include "cpu/kernels/rows.h"

/* The queries that pass over the keys together. Their sums for four keys fill the registers. */
enum { QUERY_VECTORS = REGISTERS > 16 ? 4 : 3, QUERY_LANES = QUERY_VECTORS * LANES };

typedef struct {
    Floats queries[MAX_ENCODER_HEAD_DIM][QUERY_VECTORS], sums[MAX_ENCODER_HEAD_DIM][QUERY_VECTORS];
    Floats scores[ENCODER_KEYS][QUERY_VECTORS];
    Floats largest[QUERY_VECTORS], total[QUERY_VECTORS];
} QueryPanel;

/* c[i] = c[i] * keep + the sum over k < depth of a[i * i_stride + k * k_stride] * b[k] */
typedef struct {
    const float *a;
    size_t i_stride, k_stride;
    int depth;
    Floats (*b)[QUERY_VECTORS], (*c)[QUERY_VECTORS];
    const Floats *keep; /* NULL: 0 */
} LaneMatmul;

INLINE void multiply_lanes(int vectors, int count, const LaneMatmul p) {
    const int rows = vectors * 8 <= REGISTERS / 2 ? 8 : 4;
    for (size_t first = 0; first < (size_t)count; first += rows) {
        Floats sums[8][QUERY_VECTORS];
        EACH(i, rows)
            EACH(v, vectors)
                sums[i][v] = p.keep ? p.c[first + i][v] * p.keep[v] : splat(0);
        const float *a = p.a + first * p.i_stride;
        for (int k = 0; k < p.depth; k++, a += p.k_stride)
            EACH(i, rows)
                EACH(v, vectors)
                    sums[i][v] = fused(splat(a[i * p.i_stride]), p.b[k][v], sums[i][v]);
        EACH(i, rows)
            EACH(v, vectors)
                p.c[first + i][v] = sums[i][v];
    }
}

/* Turns a run of scores into weights. `keep` is what the sums before it are to shrink by. */
INLINE void soften_lanes(int vectors, QueryPanel *panel, int keys, Floats *keep) {
    Floats largest[QUERY_VECTORS], total[QUERY_VECTORS] = {0};
    EACH(v, vectors)
        largest[v] = panel->largest[v];
    for (int k = 0; k < keys; k++)
        EACH(v, vectors)
            largest[v] = larger(largest[v], panel->scores[k][v]);
    for (int k = 0; k < keys; k++)
        EACH(v, vectors)
            total[v] += panel->scores[k][v] = two_to_the(panel->scores[k][v] - largest[v]);
    EACH(v, vectors) {
        keep[v] = two_to_the(panel->largest[v] - largest[v]);
        panel->total[v] = fused(panel->total[v], keep[v], total[v]);
        panel->largest[v] = largest[v];
    }
}

INLINE void attend_lanes(int vectors, QueryPanel *panel, const float *keys, const float *values,
                         int count, size_t dim) {
    EACH(v, vectors) {
        panel->largest[v] = splat(-INFINITY);
        panel->total[v] = splat(0);
    }
    for (int first = 0; first < count; first += ENCODER_KEYS) {
        int run = MIN(ENCODER_KEYS, count - first);
        Floats keep[QUERY_VECTORS];
        multiply_lanes(vectors, run,
                       (LaneMatmul){keys + first * dim, dim, 1, (int)dim, panel->queries,
                                    panel->scores, NULL});
        soften_lanes(vectors, panel, run, keep);
        multiply_lanes(vectors, (int)dim,
                       (LaneMatmul){values + first * dim, 1, dim, run, panel->scores, panel->sums,
                                    first ? keep : NULL});
    }
}

/* A query or a key, rotated. */
INLINE void take_head(const EncoderHead *head, const float *restrict x, size_t row,
                      float *restrict out) {
    size_t half = head->dim / 2;
    x += row * 3 * head->width;
    if (!head->rotary) {
        memcpy(out, x, head->dim * sizeof *x);
        return;
    }
    const float *cosines = head->rotary + row * head->dim, *sines = cosines + half;
    for (size_t i = 0; i < half; i++) {
        out[i] = x[i] * cosines[i] - x[i + half] * sines[i];
        out[i + half] = x[i + half] * cosines[i] + x[i] * sines[i];
    }
}

KERNEL void attend_encoder(const EncoderHead *head, void *scratch) {
    size_t dim = head->dim, padded = ROUND_UP(head->rows, ENCODER_KEYS);
    float *keys = scratch, *values = keys + padded * dim;
    for (size_t r = 0; r < (size_t)head->rows; r++) {
        take_head(head, head->input + head->width, r, keys + r * dim);
        memcpy(values + r * dim, head->input + (3 * r + 2) * head->width, dim * sizeof *values);
    }
    memset(keys + head->rows * dim, 0, -head->rows % 8u * dim * sizeof *keys);

    QueryPanel panel;
    float scale = 1.44269504f / sqrtf((float)dim); /* so that scores are powers of two */
    for (int first = 0; first < head->queries; first += QUERY_LANES) {
        int count = MIN(QUERY_LANES, head->queries - first), vectors = CEIL_DIV(count, LANES);
        for (int q = 0; q < vectors * LANES; q++) {
            float query[MAX_ENCODER_HEAD_DIM];
            take_head(head, head->input, head->first_query + first + MIN(q, count - 1), query);
            for (size_t i = 0; i < dim; i++)
                ((float *)panel.queries[i])[q] = query[i] * scale;
        }
        UNROLL for (int v = 1; v <= QUERY_VECTORS; v++) /* a constant width for each panel */
            if (v == vectors) attend_lanes(v, &panel, keys, values, head->rows, dim);
        for (int q = 0; q < count; q++) {
            float inverse = 1 / ((float *)panel.total)[q];
            for (size_t i = 0; i < dim; i++)
                head->output[(first + q) * head->width + i] = ((float *)panel.sums[i])[q] * inverse;
        }
    }
}
