/* From a GEMM's sums to its operation's result.
 *
 * The decode GEMM does this itself. Of the blocks that share a band, the last to arrive finishes
 * it, and adds their parts in a fixed order. None waits for another. */
#pragma once

#include "gpu/kernels/inputs.cuh"
#include "gpu/kernels/linear.cuh"

/* A source, as inputs.cuh has them. sums.read(token, row, y) gives y[i] the four rows from
 * row + i * GATE_GROUP. */
template <class Reader> struct Finished {
    Reader sums;
    Epilogue to;
    bool keeps; /* it stores the result of LINEAR_ADD itself */

    DEVICE float4 operator()(int token, int column) const {
        float *own = to.output + (size_t)token * to.width + column;
        auto four = [&](const float *from) {
            return load_four(from, to.width - column, to.width % FOUR == 0);
        };
        float4 halves[2], y[1]; /* gate and up, or what y is added to and y */
        if (to.mode == LINEAR_SWIGLU) {
            sums.read(token, gate_row(column), halves);
        } else {
            halves[0] = to.mode == LINEAR_ADD || to.mode == LINEAR_GATED ? four(own) : float4{};
            if (to.bias)
                halves[0] = halves[0] + four(to.bias + column);
            sums.read(token, column, y);
            halves[1] = y[0];
        }
        if (to.mode == LINEAR_SWIGLU || to.mode == LINEAR_GATED)
            return glu_of(to.glu, halves[0], halves[1]);
        float4 result = halves[0] + halves[1] * to.scale;
        if (mode_is_gelu(to.mode))
            return each_of(result, {}, [&](float x, float) { return gelu_of(to.mode, x); });
        if (keeps)
            as<float4>(own) = result;
        return result;
    }
};

namespace decode {

/* Whether this is the last of `count` blocks to come here. That one sees what all have written,
 * and leaves the counter at zero. */
DEVICE bool arrives_last(unsigned *counter, unsigned count) {
    __syncthreads(); /* the block has written its share */
    if (count == 1)
        return true;
    bool is_last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(counter, count - 1) == count - 1;
        __threadfence();
    }
    return __syncthreads_or(is_last);
}

/* The blocks that share a band, and a reader of their sums. */
struct Parts {
    const DecodeGemm &gemm;
    int first_block, count;

    DEVICE Parts(const DecodeGemm &of, unsigned band) : gemm(of) {
        unsigned unit = band * gemm.shares.per_band, each = gemm.shares.per_block;
        first_block = unit / each;
        count = (unit + gemm.shares.per_band - 1) / each - first_block + 1;
    }

    /* In the order of the blocks, with several loads under way. */
    template <int COUNT> DEVICE void read(int token, int row, float4 (&y)[COUNT]) const {
        constexpr int AT_ONCE = 4 / COUNT;
        const float *part = gemm.sums + token * gemm.sum_stride + row;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            y[i] = {0, 0, 0, 0};
#pragma unroll 1
        for (int left = count; left > 0; left -= AT_ONCE) {
            float4 terms[AT_ONCE][COUNT] = {};
#pragma unroll
            for (int p = 0; p < AT_ONCE; p++, part += gemm.input.rows * gemm.sum_stride)
#pragma unroll
                for (int i = 0; i < COUNT; i++)
                    if (p < left)
                        terms[p][i] = as<float4>(part + i * GATE_GROUP);
#pragma unroll
            for (int j = 0; j < AT_ONCE * COUNT; j++)
                y[j % COUNT] = y[j % COUNT] + terms[j / COUNT][j % COUNT];
        }
    }
};

/* The next GEMM's input. A token's scale would depend on all its columns, so a band is written as
 * plain F16, and its FP32 values are kept. The last block of all then sets the row scales, which
 * carry the norm's factor, and scales the rare token that is too large or too small for F16. */

/* Subnormal numbers lose less than the rounding of a largest value from here up. */
constexpr float LEAST_PLAIN = 0x1p-7f, MOST_PLAIN = 65504;

/* The power of two by which a token must be scaled. */
DEVICE int shift_for(const TokenStats &stats) {
    bool fits = stats.largest == 0 || (stats.largest >= LEAST_PLAIN && stats.largest <= MOST_PLAIN);
    return fits ? 0 : top_exponent(CODING_F16) - exponent_of(stats);
}

/* In the place of the first sums that they came from. */
DEVICE float4 &kept_values(const DecodeGemm &gemm, int token, int column) {
    int row = gemm.epilogue.mode == LINEAR_SWIGLU ? gate_row(column) : column;
    return as<float4>(gemm.sums + token * gemm.sum_stride + row);
}

DEVICE TokenStats *stats_of_bands(const DecodeLaunch &args, const DecodeGemm &gemm, int token) {
    return args.band_stats + token * (gemm.sum_stride / MATRIX_BAND);
}

/* A warp takes a token, or half a warp if gate and up fold into half the columns. */
DEVICE void finish_band(const DecodeLaunch &args, const Parts &parts, int band, bool feeds) {
    const DecodeGemm &gemm = parts.gemm;
    const Epilogue &to = gemm.epilogue;
    Finished<Parts> result = {parts, to, false};
    int folds = to.mode == LINEAR_SWIGLU, lane = threadIdx.x & ((WARP >> folds) - 1);
    int column = (band * MATRIX_BAND >> folds) + lane * FOUR;
    bool is_normed = feeds && args.next.norm && column < to.width;
    float4 weight = is_normed ? as<float4>(args.next.norm + column) : float4{1, 1, 1, 1};
#pragma unroll 1
    for (int first = 0; first < gemm.input.rows; first += THREADS / WARP << folds) {
        int token = first + (threadIdx.x << folds) / WARP;
        bool is_inside = token < gemm.input.rows && column < to.width;
        float4 x = is_inside ? result(token, column) : float4{}, weighted = x * weight;
        if (is_inside && (!feeds || to.mode == LINEAR_ADD))
            store_four(to.output + (size_t)token * to.stride + column, x, to.width - column,
                       to.stride % FOUR == 0);
        if (!feeds)
            continue;
        TokenStats stats = stats_of_lanes<WARP / 2>({dot(x, x), largest_magnitude(weighted)});
        if (!folds)
            stats = stats_of_lanes<WARP, WARP / 2>(stats);
        if (!is_inside)
            continue;
        store_f16(args.next.wide, token, column, weighted);
        kept_values(gemm, token, column) = weighted;
        if (lane == 0)
            stats_of_bands(args, gemm, token)[band] = stats;
    }
}

/* Leaves each token's stats in the place of its first band's. Returns whether any must be scaled.
 */
DEVICE bool set_row_scales(const DecodeLaunch &args, const DecodeGemm &gemm) {
    constexpr int LANES = 8, AT_ONCE = 8; /* for a token, and loads of each */
    const Input &next = args.next;
    bool any_shifts = false;
#pragma unroll 1
    for (int first = 0; first < gemm.input.rows; first += THREADS / LANES) {
        int token = first + threadIdx.x / LANES;
        int bands = token < gemm.input.rows ? gemm.sum_stride / MATRIX_BAND : 0;
        TokenStats *of_band = stats_of_bands(args, gemm, token), stats = {0, 0};
#pragma unroll 1
        for (int band = threadIdx.x % LANES; band < bands; band += AT_ONCE * LANES) {
            TokenStats more[AT_ONCE] = {};
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (band + i * LANES < bands)
                    more[i] = of_band[band + i * LANES];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                stats = stats + more[i];
        }
        stats = stats_of_lanes<LANES>(stats);
        if (!bands || threadIdx.x % LANES)
            continue;
        of_band[0] = stats;
        float norm = next.norm ? inverse_rms(stats.squares, next.columns, next.epsilon) : 1;
        next.wide.row_scales[token] = norm * power_of_two(-shift_for(stats));
        any_shifts |= shift_for(stats) != 0;
    }
    return __syncthreads_or(any_shifts);
}

/* Once all bands are finished. */
DEVICE void complete_input(const DecodeLaunch &args, const DecodeGemm &gemm) {
    constexpr int AT_ONCE = 4, STRIDE = THREADS * FOUR;
    if (!set_row_scales(args, gemm))
        return;
#pragma unroll 1
    for (int token = 0; token < gemm.input.rows; token++) {
        int shift = shift_for(*stats_of_bands(args, gemm, token));
        int end = shift ? args.next.columns : 0;
#pragma unroll 1
        for (int at = threadIdx.x * FOUR; at < end; at += AT_ONCE * STRIDE) {
            float4 x[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) /* all at once: a load can't pass a store */
                x[i] = kept_values(gemm, token, min(at + i * STRIDE, end - FOUR));
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (at + i * STRIDE < end)
                    store_f16(args.next.wide, token, at + i * STRIDE, x[i] * power_of_two(shift));
        }
    }
}

} // namespace decode
