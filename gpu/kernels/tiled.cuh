/* The tiled GEMM: any number of tokens against weights that it dequantises in registers, with the
 * stages of linear.cuh. It is a mixture's grouped GEMM, and prefill's for 16-bit activations.
 *
 * An item is one band for one tile of tokens, over all the columns. So a sum has a single owner,
 * which also finishes it, and depends on no other token. The blocks take the items in turn, each
 * through one pipeline. Items that share weights are side by side and run at about the same time,
 * so the L2 cache can serve all but the first.
 *
 * In a mixture only the device knows the tiles, so a graph serves any routing. */
#pragma once

#include "gpu/kernels/linear.cuh"

namespace decode {

struct Item {
    int first, count;     /* of the tokens, or of a mixture's sorted choices */
    int band, stack_band; /* in the output, and in the matrix */

    static DEVICE Item at(const TiledGemm &args, unsigned index) {
        const TokenTiles &tiles = args.tiles;
        unsigned inner = tiles.of_experts ? args.bands : tiles.most;
        int slow = index / inner, fast = index % inner;
        if (!tiles.of_experts) {
            int first = fast * tiles.tokens;
            return {first, min(tiles.tokens, args.tokens - first), slow, slow};
        }
        ExpertTile tile = tiles.of_experts[slow];
        return {tile.first, tile.count, fast, tile.expert * args.bands + fast};
    }

    /* Where its token lies, given a list of rows or NULL. */
    DEVICE int row(const int32_t *rows, int token) const {
        return rows ? rows[first + token] : first + token;
    }
};

struct ItemCursor {
    int next, items, per_band;
    int index = 0; /* of the next stage in its item */
    Item item = {};

    template <class S> DEVICE void load(const TiledGemm &args, S &stage) {
        if (next >= items)
            return;
        if (index == 0)
            item = Item::at(args, next);
        load_weights(stage, args, item.stack_band, index);
        stage.inputs.gather(args.input, args.input_rows, item.first, item.count, index);
        next += index + 1 == per_band ? gridDim.x : 0;
        index = index + 1 == per_band ? 0 : index + 1;
    }
};

/* The epilogue. A gate and its up projection are in different warps, so the sums go through the
 * stage that was multiplied last, a few tokens at a time. A thread then finishes one column. */

constexpr int TURN_TILES = 2, TURN_TOKENS = TURN_TILES * TILE_TOKENS;

struct Turn {
    float sums[TURN_TOKENS][MATRIX_BAND + QUAD]; /* padded, to spread the tokens over the banks */
    float old[TURN_TOKENS][MATRIX_BAND];         /* of the output, where the mode reads it */

    /* The scaled sums of the item's tokens from `done`. */
    template <int TILES>
    DEVICE void fill(const TiledGemm &args, const Item &item, int done,
                     const BandSums<TILES> &product) {
        float token_scales[2 * TURN_TILES];
#pragma unroll
        for (int j = 0; j < 2 * TURN_TILES; j++) {
            int token = min(done + token_of_sum(j), item.count - 1);
            token_scales[j] = args.input.row_scales[item.row(args.input_rows, token)];
        }
#pragma unroll
        for (int j = 0; j < 2 * TILES; j++) {
            int within = j % (2 * TURN_TILES);
#pragma unroll
            for (int i = 0; i < LANE_ROWS; i++)
                if (j / (2 * TURN_TILES) * TURN_TOKENS == done)
                    sums[token_of_sum(within)][threadIdx.x / QUAD + i * QUADS] =
                        product.scaled(i, j) * token_scales[within];
        }
    }

    /* With all the loads under way at once. */
    DEVICE void fetch_old(const float *column, int stride, int tokens) {
        float values[TURN_TOKENS];
#pragma unroll
        for (int token = 0; token < TURN_TOKENS; token++)
            values[token] = token < tokens ? column[token * stride] : 0;
#pragma unroll
        for (int token = 0; token < TURN_TOKENS; token++)
            old[token][threadIdx.x] = values[token];
    }
};

template <int TILES>
DEVICE void finish_item(const TiledGemm &args, const Item &item, const BandSums<TILES> &product,
                        Turn &turn) {
    const Epilogue &to = args.epilogue;
    bool folds = to.mode == LINEAR_SWIGLU, gates = folds || to.mode == LINEAR_GATED;
    bool reads = to.mode == LINEAR_ADD || to.mode == LINEAR_GATED; /* never in a mixture */
    int own = threadIdx.x % (MATRIX_BAND >> folds), row = folds ? gate_row(own) : own;
    int column = (item.band * MATRIX_BAND >> folds) + own;
    float bias = to.bias && column < to.width ? to.bias[column] : 0;
#pragma unroll 1
    for (int done = 0; done < item.count; done += TURN_TOKENS) {
        int tokens = column < to.width ? min(TURN_TOKENS, item.count - done) : 0;
        __syncthreads(); /* all are done with the stage, or with the turn before */
        turn.fill(args, item, done, product);
        if (reads)
            turn.fetch_old(to.output + (size_t)(item.first + done) * to.stride + column, to.stride,
                           tokens);
        __syncthreads(); /* the turn's sums are whole */
#pragma unroll 1
        for (int token = folds * threadIdx.x / (THREADS / 2); token < tokens; token += 1 + folds) {
            float first = folds ? turn.sums[token][row] : reads ? turn.old[token][row] : 0;
            float y = turn.sums[token][row + folds * GATE_GROUP];
            y = gates ? glu_of(to.glu, first, y) : first + bias + y * to.scale;
            to.output[(size_t)item.row(args.output_rows, done + token) * to.stride + column] =
                mode_is_gelu(to.mode) ? gelu_of(to.mode, y) : y;
        }
    }
}

template <class S>
__global__ void __launch_bounds__(THREADS, 2) tiled_gemm(const __grid_constant__ TiledGemm args) {
    await_earlier_kernels();
    int items = (args.tiles.of_experts ? *args.tiles.count : args.tiles.most) * args.bands;
    int per_band = S::per_band(args.weights);
    if ((int)blockIdx.x >= items)
        return;
    Stream<ItemCursor> stream = {{(int)blockIdx.x, items, per_band}};
    stream.start<S>(args);
#pragma unroll 1
    for (int index = blockIdx.x; index < items; index += gridDim.x) {
        Item item = Item::at(args, index);
        int tiles = CEIL_DIV(item.count, TILE_TOKENS);
        BandSums<S::TILES> product(args.weights, item.stack_band);
#pragma unroll 1
        for (int stage = 0; stage < per_band; stage++)
            stream.take<S>(args).multiply(args.weights, stage, product.sums, tiles);
        if constexpr (S::TILES > TURN_TILES) {
            finish_item(args, item, product, stream.borrow<S, Turn>(args));
            stream.give_back<S>(args);
        } else { /* only a mixture's, which needs no more */
            product.store(
                args.input, item.count, [&](int token) { return item.row(args.input_rows, token); },
                [&](int token) { return item.row(args.output_rows, token); },
                args.epilogue.output + item.band * MATRIX_BAND, args.epilogue.stride, MATRIX_BAND);
        }
    }
}

/* With the first of the stages that holds a tile's tokens. Only 4-bit weights come fast enough to
 * be worth a small one, and cost enough to unpack to be worth a large one. */
template <class S, class... Larger> void launch_tiled(Gpu *gpu, const TiledGemm &args) {
    bool fits = args.tiles.tokens <= S::TILES * TILE_TOKENS &&
                (S::TILES > TURN_TILES || args.tiles.of_experts);
    if constexpr (sizeof...(Larger) > 0)
        if (!fits)
            return launch_tiled<Larger...>(gpu, args);
    REQUIRE(fits && args.input.rows * args.input.row_bytes <= UINT32_MAX);
    launch(gpu, tiled_gemm<S>,
           {args.tiles.of_experts ? "experts: gemm" : "linear: tiled gemm",
            {tiled_blocks(gpu, &args), 1, 1},
            THREADS,
            Ring<S>::bytes(args.weights)},
           args);
}

} // namespace decode
