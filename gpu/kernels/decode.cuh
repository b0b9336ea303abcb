/* The decode GEMM: y = W x for up to FEW_TOKENS tokens, at the cost of reading the weights once.
 *
 * Two blocks stay on each SM. Each streams its equal share of the weights through one pipeline,
 * from band to band (see Shares), and finishes a band while the next one's copies are under way.
 *
 * Siblings share a launch. A block takes a part of only one, so a kernel has a stage for each
 * format that may meet there. */
#pragma once

#include "gpu/kernels/finish.cuh"
#include "gpu/kernels/row_major.cuh"

namespace decode {

struct ShareCursor {
    int band, index, per_band, left;

    template <class S> DEVICE void load(const DecodeGemm &args, S &stage) {
        if (left-- > 0) {
            load_weights(stage, args, band, index);
            stage.inputs.template load<false>(args.input, 0, index);
        }
        band += index + 1 == per_band;
        index = index + 1 == per_band ? 0 : index + 1;
    }
};

/* Whether a stage skips the tiles that have no tokens, since it comes in only one size. */
template <class S> constexpr bool COUNTS_TILES = false;

/* Calls action(S *), with a null pointer, for the stage that takes the GEMM. */
template <class S, class... Others, class Action>
DEVICE void with_stage(const DecodeGemm &gemm, Action action) {
    if constexpr (sizeof...(Others) > 0)
        if (!S::takes(gemm))
            return with_stage<Others...>(gemm, action);
    action((S *)nullptr);
}

/* A block's run of stages. They are numbered along a band and then band after band. */
struct Share {
    const DecodeGemm &gemm;
    int block; /* in that GEMM */
    int band = 0, stage = 0, end = 0;
    Stream<ShareCursor> stream = {};

    template <class S> DEVICE void start(S *) {
        const Shares &shares = gemm.shares;
        int per_band = S::per_band(gemm.weights);
        auto first_stage = [&](unsigned unit) {
            return unit / shares.per_band * per_band + unit % shares.per_band * S::PER_UNIT;
        };
        band = (unsigned)block * shares.per_block / shares.per_band;
        stage = first_stage(block * shares.per_block);
        end = first_stage(min((block + 1) * shares.per_block, shares.units));
        stream.cursor = {band, stage - band * per_band, per_band, end - stage};
        stream.start<S>(gemm);
    }

    /* Adds up its part of the band. */
    template <class S> DEVICE void multiply(S *, LaneSums<S::TILES> &sums) {
        int tiles = COUNTS_TILES<S> ? CEIL_DIV(gemm.input.rows, TILE_TOKENS) : S::TILES;
        int start = band * stream.cursor.per_band, stop = min(start + stream.cursor.per_band, end);
#pragma unroll 1
        for (; stage < stop; stage++)
            stream.take<S>(gemm).multiply(gemm.weights, stage - start, sums, tiles);
    }
};

template <int TILES, class... Stages>
__global__ void __launch_bounds__(THREADS, 2)
    decode_gemm(const __grid_constant__ DecodeLaunch args) {
    await_earlier_kernels();
    int own = 0;
#pragma unroll
    for (int i = 1; i < MOST_JOINED; i++)
        own += i < args.count && (int)blockIdx.x >= args.gemms[i].first_block;
    const DecodeGemm &gemm = args.gemms[own];
    bool feeds = args.next.tokens && own == args.count - 1;
    Share share = {gemm, (int)blockIdx.x - gemm.first_block};
    with_stage<Stages...>(gemm, [&](auto *stage) { share.start(stage); });
#pragma unroll 1
    for (; share.stage < share.end; share.band++) {
        BandSums<TILES> product(gemm.weights, share.band);
        with_stage<Stages...>(gemm, [&](auto *stage) { share.multiply(stage, product.sums); });
        if (share.stage == share.end)
            fetch_ahead(args.next.weights, args.next.shares);
        Parts parts(gemm, share.band);
        int part = share.block - parts.first_block, first_row = share.band * MATRIX_BAND;
        bool is_direct = gemm.is_plain && parts.count == 1;
        int stride = is_direct ? gemm.epilogue.stride : gemm.sum_stride;
        float *sums =
            is_direct ? gemm.epilogue.output : gemm.sums + part * gemm.input.rows * stride;
        auto same = [](int token) { return token; };
        product.store(gemm.input, gemm.input.rows, same, same, sums + first_row, stride,
                      gemm.weights.rows - first_row);
        /* A block is the first of only one band that it shares. */
        unsigned *arrivals = args.arrivals + 1 + gemm.first_block + parts.first_block;
        if (!is_direct && arrives_last(arrivals, parts.count))
            finish_band(args, parts, share.band, feeds);
    }
    if (feeds && arrives_last(args.arrivals, gemm.shares.blocks))
        complete_input(args, gemm);
}

template <int TILES> using Floats = StageFor<CODING_F16, TILES>;

/* False unless the kernel of these stages has room for the tokens, and a stage for each GEMM. */
template <class... Stages> bool try_launch(Gpu *gpu, const DecodeLaunch &args) {
    constexpr int TILES = (Stages::TILES | ...); /* which are equal */
    size_t bytes = 0;
    for (const DecodeGemm *gemm = args.gemms; gemm < args.gemms + args.count; gemm++) {
        size_t own = ((Stages::takes(*gemm) ? Ring<Stages>::bytes(gemm->weights) : 0) + ...);
        if (!own || gemm->input.rows > TILES * TILE_TOKENS)
            return false;
        bytes = MAX(bytes, ROUND_UP(own, alignof(Floats<2>))); /* the strictest of any stage */
    }
    launch(gpu, decode_gemm<TILES, Stages...>,
           {"linear: gemm", {args.blocks, 1, 1}, THREADS, bytes}, args);
    return true;
}

} // namespace decode
