/* Work on single rows: exponentials, norms, gates, top-k, and the steps of Gated DeltaNet. */
#pragma once

#include "cpu/kernels/vector.h"

/* e^x within 2e-7 relative; exactly 0 below -87, so that a score of -inf has no weight. */
INLINE Floats exponential(Floats x) {
    const Floats rounder = splat(ROUNDER);
    Ints underflows = x < -87.0f;
    x = -larger(-larger(x, splat(-87)), splat(-88));
    Floats shifted = fused(x, splat(1.44269504f), rounder), n = shifted - rounder;
    Floats r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x)); /* x - n ln 2 */
    Floats series = splat(1.0f / 5040);
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL for (size_t i = 0; i < COUNT_OF(terms); i++) series = fused(series, r, splat(terms[i]));
    Floats two_to_n = (Floats)(((Words)shifted + 127) << 23);
    return (Floats)((Ints)(series * two_to_n) & ~underflows);
}

/* 2^(x + shift) within 3e-6 relative, for x up to 0. Below -100, x counts as that. */
INLINE Floats two_to_the(Floats x, int shift) {
    static const float terms[] = {0.055906483f, 0.24024099f, 0.69312419f, 1};
    x = larger(x, splat(-100));
    Floats rounder = splat(ROUNDER + (float)shift), shifted = x + rounder;
    Floats r = x - (shifted - rounder), series = splat(0.0095828754f);
    EACH(i, COUNT_OF(terms))
        series = fused(series, r, splat(terms[i]));
    return (Floats)((Words)series + ((Words)shifted << 23));
}

INLINE Floats sigmoid(Floats x) {
    return 1.0f / (1.0f + exponential(-x));
}

KERNEL float sum_of_squares(const float *x, int count) {
    Floats sums[4] = {0}; /* which hide the latency of `fused` */
    int i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        EACH(v, 4)
            sums[v] = fused(load(x + i + v * LANES), load(x + i + v * LANES), sums[v]);
    for (; i < count; i += LANES)
        sums[0] = fused(load(x + i), load(x + i), sums[0]);
    return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

KERNEL void scale_row(const float *x, float factor, const float *weight, int count, float *out) {
    for (int i = 0; i < count; i += LANES)
        store(out + i, load(x + i) * factor * (weight ? load(weight + i) : splat(1)));
}

KERNEL void add_scaled(const float *x, float factor, int count, float *total) {
    for (int i = 0; i < count; i += LANES)
        store(total + i, fused(load(x + i), splat(factor), load(total + i)));
}

KERNEL void layer_norm_row(const LayerNormOp *op, int row) {
    const int width = op->width;
    const float *x = op->input + (size_t)row * width, *weight = op->weight, *bias = op->bias;
    float *out = op->output + (size_t)row * width;
    Floats sums[2] = {0}, squares[2] = {0};
    for (int i = 0; i < width; i += 2 * LANES)
        EACH(v, 2)
            sums[v] += load(x + i + v * LANES);
    Floats mean = splat(lane_sum(sums[0] + sums[1]) / (float)width);
    for (int i = 0; i < width; i += 2 * LANES) {
        EACH(v, 2) {
            Floats centred = load(x + i + v * LANES) - mean;
            squares[v] = fused(centred, centred, squares[v]);
        }
    }
    float factor = 1 / sqrtf(lane_sum(squares[0] + squares[1]) / (float)width + op->epsilon);
    for (int i = 0; i < width; i += LANES)
        store(out + i, fused((load(x + i) - mean) * factor, load(weight + i), load(bias + i)));
}

/* Either form is max(x, 0) - |x| * tail(|x|), and a minimax polynomial gives the tail's logarithm.
 * The exact form is within 1e-6, and the other within 6e-6. */
KERNEL void gelu_row(LinearMode mode, float *values, int count) {
    static const float forms[2][6] = {
        {-0.00048372967f, 0.00716357f, -0.052043558f, -0.45973135f, -1.1509226f, -1.0000151f},
        {-0.0020673022f, 0.0094054048f, -0.049273944f, -0.46304788f, -1.1495231f, -1.0001504f}};
    Floats terms[6];
    EACH(j, 6)
        terms[j] = splat(forms[mode == LINEAR_GELU_TANH][j]);
    for (int i = 0; i < count; i += LANES) {
        Floats x = load(values + i), size = magnitude(x), logarithm = terms[0];
        EACH(j, 5)
            logarithm = fused(logarithm, size, terms[j + 1]);
        store(values + i, fused(-size, two_to_the(logarithm, 0), larger(x, splat(0))));
    }
}

/* See glu_of(). */
KERNEL void gated_unit(Glu glu, const float *gate, const float *up, int count, float *out) {
    const Floats floor = splat(-glu.limit);
    for (int i = 0; i < count; i += LANES) {
        Floats g = load(gate + i), u = load(up + i), x = g;
        if (glu.kind == GLU_GELU) {
            x = 1.5957691216f * (g + 0.044715f * g * g * g);
        } else if (glu.kind == GLU_CLAMPED) {
            g = -larger(floor, -g);
            u = larger(floor, -larger(floor, -u)) + 1;
            x = glu.alpha * g;
        }
        store(out + i, u * (g * sigmoid(x)));
    }
}

/* tanh(x) is 2 sigmoid(2 x) - 1. */
KERNEL void soft_cap(float *x, int count, float cap) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        store(x + i, fused(sigmoid(load(x + i) * (2 / cap)), splat(2 * cap), splat(-cap)));
    for (; i < count; i++)
        x[i] = cap * tanhf(x[i] / cap);
}

KERNEL void gate_row(float *x, const float *gate, bool silu, int count) {
    for (int i = 0; i < count; i += LANES) {
        Floats g = load(gate + i);
        store(x + i, load(x + i) * (silu ? g * sigmoid(g) : sigmoid(g)));
    }
}

/* Inserts into the `count` best so far, after its equals; best[count] is overwritten. */
static inline void insert_candidate(Candidate *best, int count, int token, float logit) {
    for (; count > 0 && logit > best[count - 1].logit; count--)
        best[count] = best[count - 1];
    best[count] = (Candidate){.token = token, .logit = logit};
}

KERNEL void top_k_row(const float *logits, int count, int k, Candidate *best) {
    enum { RUN = 128 }; /* most runs hold nothing better than the k-th, and are skipped whole */
    for (int i = 0; i < k; i++)
        insert_candidate(best, i, i, logits[i]);
    for (int start = k; start < count; start += RUN) {
        if (start + RUN <= count) {
            Floats largest = load(logits + start);
            UNROLL for (int i = LANES; i < RUN; i += LANES) largest =
                larger(largest, load(logits + start + i));
            if (lane_max(largest) <= best[k - 1].logit)
                continue;
        }
        for (int i = start; i < MIN(start + RUN, count); i++)
            if (logits[i] > best[k - 1].logit)
                insert_candidate(best, k - 1, i, logits[i]);
    }

    float top = best[0].logit;
    double total = 0;
    int i = 0;
    for (; i + RUN <= count; i += RUN) {
        Floats sum = {0};
        for (int j = i; j < i + RUN; j += LANES)
            sum += exponential(load(logits + j) - top);
        total += lane_sum(sum);
    }
    for (; i < count; i++)
        total += expf(logits[i] - top);
    for (int rank = 0; rank < k; rank++)
        best[rank].probability = (float)(expf(best[rank].logit - top) / total);
}

/* Gated DeltaNet's convolution and recurrence */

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
    BAND_VECTORS = STRIP_VECTORS * REGISTERS / 32, /* whose sums fit the registers */
    BAND_COLUMNS = BAND_VECTORS * LANES,
    LINE_FLOATS = 16,
};

typedef Floats BandSums[CHAINS][BAND_VECTORS];

INLINE Floats sum_chains(BandSums sums, size_t v) {
    Floats sum = sums[0][v];
    UNROLL for (int chain = 1; chain < CHAINS; chain++) sum += sums[chain][v];
    return sum;
}

/* u = beta (v - decay k S);  S = decay S + k^T u;  out = q S
 * `recalled` holds k S. A token leaves the next one's there, and the last one fetches
 * the strip that is `coming` instead. */
INLINE void update_band(const DeltaToken *token, bool has_next, size_t column,
                        const StateStrip *from, StateStrip *to, const StateStrip *coming,
                        BandSums recalled) {
    const float *q = token->q, *k = token->k, *next_k = has_next ? token[1].k : k;
    Floats decay = splat(token->decay), update[BAND_VECTORS];
    BandSums read = {0};
    EACH(v, BAND_VECTORS)
        update[v] =
            token->beta * (load(token->v + column + v * LANES) - decay * sum_chains(recalled, v));
    EACH(c, CHAINS)
        EACH(v, BAND_VECTORS)
            recalled[c][v] = splat(0);
    NO_UNROLL for (size_t first = 0; first < DELTA_DIM; first += CHAINS) {
        EACH(c, CHAINS) {
            size_t key = first + c;
            Floats k_value = splat(k[key]), q_value = splat(q[key]),
                   next_value = splat(next_k[key]);
            Floats cells[BAND_VECTORS];
            EACH(v, BAND_VECTORS) {
                size_t at = column + v * LANES;
                if (!has_next && v * LANES % LINE_FLOATS == 0)
                    __builtin_prefetch(&coming->cells[key][at], 0, 2);
                cells[v] = fused(k_value, update[v], decay * load(&from->cells[key][at]));
                read[c][v] = fused(q_value, cells[v], read[c][v]);
                if (has_next)
                    recalled[c][v] = fused(next_value, cells[v], recalled[c][v]);
                if (v % 2) { /* in pairs, for Arm's LDP and STP */
                    store(&to->cells[key][at - LANES], cells[v - 1]);
                    store(&to->cells[key][at], cells[v]);
                }
            }
        }
    }
    EACH(v, BAND_VECTORS)
        store(token->out + column + v * LANES, sum_chains(read, v));
}

/* Tokens lie a whole row apart, which no hardware prefetcher follows. */
INLINE void prefetch_token(const DeltaToken *token) {
    EACH(line, DELTA_DIM / LINE_FLOATS) {
        __builtin_prefetch(token->q + line * LINE_FLOATS);
        __builtin_prefetch(token->k + line * LINE_FLOATS);
    }
    EACH(line, STRIP_COLUMNS / LINE_FLOATS) {
        __builtin_prefetch(token->v + line * LINE_FLOATS);
        __builtin_prefetch(token->out + line * LINE_FLOATS, 1);
    }
}

KERNEL void delta_steps(const DeltaToken *tokens, int count, const StateStrip *from, StateStrip *to,
                        const StateStrip *coming) {
    NO_UNROLL for (size_t column = 0; column < STRIP_COLUMNS; column += BAND_COLUMNS) {
        const StateStrip *state = from;
        BandSums recalled = {0};
        NO_UNROLL for (size_t key = 0; key < DELTA_DIM; key += CHAINS) {
            EACH(c, CHAINS)
                EACH(v, BAND_VECTORS)
                    recalled[c][v] =
                        fused(splat(tokens->k[key + c]),
                              load(&from->cells[key + c][column + v * LANES]), recalled[c][v]);
        }
        for (int i = 0; i + 1 < count; i++, state = to) {
            if (i + 2 < count)
                prefetch_token(&tokens[i + 2]);
            update_band(&tokens[i], true, column, state, to, NULL, recalled);
        }
        update_band(&tokens[count - 1], false, column, state, to, coming, recalled);
    }
}
