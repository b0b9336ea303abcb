/* Gated DeltaNet's convolution and recurrence. */
#pragma once

#include "cpu/kernels/rows.h"

KERNEL void convolve(const float *const inputs[CONV_TAPS], const float *weights, int count,
                     float *out) {
    for (int i = 0; i < count; i += LANES) {
        Floats sum = {0};
        UNROLL for (size_t tap = 0; tap < CONV_TAPS; tap++) sum =
            fused(load(inputs[tap] + i), load(weights + tap * count + i), sum);
        store(out + i, sum * sigmoid(sum));
    }
}

enum {
    STRIP_VECTORS = STRIP_COLUMNS / LANES,
    CHAINS = 8 / STRIP_VECTORS, /* keys in flight: eight sums hide the latency of `fused` */
};

INLINE Floats sum_chains(Floats sums[CHAINS][STRIP_VECTORS], size_t v) {
    Floats sum = sums[0][v];
    UNROLL for (int chain = 1; chain < CHAINS; chain++) sum += sums[chain][v];
    return sum;
}

/* u = beta (v - decay k S);  S = decay S + k^T u;  out = q S */
KERNEL void delta_step(const DeltaToken *token, const Strip *from, Strip *to, float *out) {
    const float *q = token->q, *k = token->k;
    Floats decay = splat(token->decay), update[STRIP_VECTORS];
    Floats recalled[CHAINS][STRIP_VECTORS] = {0}, read[CHAINS][STRIP_VECTORS] = {0};
    for (int key = 0; key < DELTA_DIM; key += CHAINS)
        UNROLL for (int c = 0; c < CHAINS; c++) UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++)
            recalled[c][v] =
                fused(splat(k[key + c]), load(&from->cells[key + c][v * LANES]), recalled[c][v]);
    UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) update[v] =
        token->beta * (load(token->v + v * LANES) - decay * sum_chains(recalled, v));
    for (int key = 0; key < DELTA_DIM; key += CHAINS) {
        UNROLL for (int c = 0; c < CHAINS; c++) {
            Floats k_value = splat(k[key + c]), q_value = splat(q[key + c]);
            UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) {
                Floats cell =
                    fused(k_value, update[v], decay * load(&from->cells[key + c][v * LANES]));
                store(&to->cells[key + c][v * LANES], cell);
                read[c][v] = fused(q_value, cell, read[c][v]);
            }
        }
    }
    UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) store(out + v * LANES, sum_chains(read, v));
}
