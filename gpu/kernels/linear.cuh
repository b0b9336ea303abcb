/* What the decode GEMM (decode.cuh) and the tiled one (tiled.cuh) share: a pipeline that streams
 * weights through shared memory. Operands are F16 and sums FP32.
 *
 * Weights are mma's A and tokens its B. The order of a sum's terms is free as long as A and B agree
 * on it, so a lane takes neighbouring columns of a row and feeds them to successive instructions.
 *
 * Each coding gives a stage of the pipeline, S:
 *
 *   S::TILES                                of 8 tokens, that it has room for
 *   S::PER_UNIT, S::per_band()              the stages in a unit (see Shares) and in a band
 *   S::takes(gemm)                          whether it is for that decode GEMM
 *   inputs                                  a Tile of the tokens' columns
 *   load(weights, band, index)              starts a thread's share of the weights' copies
 *   multiply(weights, index, sums, tiles) */
#pragma once

#include "gpu/kernels/formats.cuh"

namespace decode {

constexpr int THREADS = MATRIX_BAND, TILE_TOKENS = 8, MAX_STAGES = 5;
constexpr size_t HALF_OF_AN_ORIN = 81 << 10; /* of an SM's shared memory */
constexpr int CHUNK = 16;                    /* bytes in one load */
static_assert(SLAB_BYTES == QUAD * CHUNK);   /* which a quad reads at once */
/* Quad q of the block has rows q + 32 i of the band, since one load then gets all their scales. */
constexpr int LANE_ROWS = 4, QUADS = THREADS / QUAD;

/* SLABS slabs of some rows, where each lane of a quad takes CHUNKS neighbouring chunks of a slab.
 * They are stored in the order in which they are read, so that a warp's load is one run of memory.
 * The padding spreads the copies over the banks. */
template <int ROWS, int SLABS, int CHUNKS, bool PADDED = true> struct Tile {
    uint4 planes[SLABS * CHUNKS][ROWS * QUAD + PADDED * (CHUNKS == 4 ? 2 : 4)];

    static constexpr int ROW_CHUNKS = SLABS * QUAD * CHUNKS, ROWS_AT_ONCE = THREADS / ROW_CHUNKS;
    static_assert(ROWS % ROWS_AT_ONCE == 0);

    /* A thread copies the same chunk of every ROWS_AT_ONCEth row. This is the first of them. */
    struct Share {
        unsigned row, byte;
        uint4 *to;
    };

    DEVICE Share share(int stage) {
        unsigned chunk = threadIdx.x % ROW_CHUNKS, row = threadIdx.x / ROW_CHUNKS;
        return {row, (stage * ROW_CHUNKS + chunk) * CHUNK,
                planes[chunk / (QUAD * CHUNKS) * CHUNKS + chunk % CHUNKS] + row * QUAD +
                    chunk / CHUNKS % QUAD};
    }

    /* Starts copying a stage's columns, with zeros beyond the last row and column. */
    template <bool STREAMED> DEVICE void load(const Weights &from, int first_row, int stage) {
        auto [row, byte, to] = share(stage);
        unsigned row_bytes = from.row_bytes;
        int rows_left = byte < row_bytes ? from.rows - first_row - (int)row : 0;
        const uint8_t *codes = from.codes + (size_t)(first_row + row) * row_bytes + byte;
#pragma unroll
        for (int i = 0; i < ROWS; i += ROWS_AT_ONCE, codes += (size_t)ROWS_AT_ONCE * row_bytes) {
            if constexpr (STREAMED)
                ptx::stream_async(to + i * QUAD, codes, i < rows_left);
            else
                ptx::copy_async(to + i * QUAD, codes, i < rows_left);
        }
    }

    /* The same for `count` rows from `first`, or for those that a list names from there. The rows
     * after them keep any bits. `from` is under 4 GiB. */
    DEVICE void gather(const Weights &from, const int32_t *rows, int first, int count, int stage) {
        auto [row, byte, to] = share(stage);
        unsigned row_bytes = from.row_bytes, named[ROWS / ROWS_AT_ONCE];
        int rows_left = count - row;
        first += row;
#pragma unroll
        for (int i = 0; i < ROWS; i += ROWS_AT_ONCE) /* all at once: a load can't pass a copy */
            named[i / ROWS_AT_ONCE] = rows && i < rows_left ? (rows + first)[i] : first + i;
#pragma unroll
        for (int i = 0; i < ROWS; i += ROWS_AT_ONCE)
            if (i < rows_left)
                ptx::copy_async(to + i * QUAD,
                                from.codes + (named[i / ROWS_AT_ONCE] * row_bytes + byte),
                                byte < row_bytes);
    }
};

/* sums[h][tile] is mma's C for the lane's rows 2h and 2h + 1. */
template <int TILES> using LaneSums = float[2][TILES][4];

/* Multiplies a span of each of the lane's rows by the first `tiles` of a plane of tokens. They go
 * in twos, so that the tensor cores have four independent sums between branches. */
template <int TILES>
DEVICE void multiply_spans(LaneSums<TILES> &sums, const Span (&w)[LANE_ROWS], const uint4 *plane,
                           int tiles) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        if (tile > 0 && tile % 2 == 0 && tile >= tiles)
            break;
        uint4 x = plane[tile * WARP + lane_index()];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int half = i % 2, k = i / 2 * 2;
            const Half2 *upper = w[2 * half].pairs + k, *lower = w[2 * half + 1].pairs + k;
            Half2 a[4] = {upper[0], lower[0], upper[1], lower[1]};
            ptx::mma(sums[half][tile], a, k ? x.z : x.x, k ? x.w : x.y);
        }
    }
}

/* The stages' places in shared memory: as many as fit S::RING_BYTES, and at least three. Two are
 * enough if a stage has so many tokens that it takes longer to multiply than to load. */
template <class S> struct Ring {
    static constexpr int STAGES =
        MAX(MIN(S::RING_BYTES / sizeof(S), MAX_STAGES), S::TILES *TILE_TOKENS > FEW_TOKENS ? 2 : 3);

    static size_t bytes(const Weights &) {
        return sizeof(S[STAGES]);
    }

    static DEVICE S &place(const Weights &, int index) {
        return shared<S[STAGES]>()[index];
    }

    /* Starts copying what all stages need. The first wait covers it. */
    static DEVICE void load_tables(const Weights &) {}
};

/* Whether TMA can bring a stage's codes. Such a stage has a barrier, `arrival`, for them. */
template <class S> constexpr bool TAKES_MAP = false;

template <class S> DEVICE bool uses_map(const CodesMap &map) {
    return TAKES_MAP<S> && ptx::has_tma() && map.is_set;
}

template <class S, class Args>
DEVICE void load_weights(S &stage, const Args &args, int band, int index) {
    if constexpr (TAKES_MAP<S>)
        if (uses_map<S>(args.map))
            return stage.load_mapped(args.weights, args.map, band, index);
    stage.load(args.weights, band, index);
}

/* A block's stages, on their way through shared memory. Unlike with `pipeline`, the caller has the
 * loop, so that what it does between bands stays out of it. cursor.load(args, stage) starts the
 * copies of the next one, if there is any. */
template <class Cursor> struct Stream {
    Cursor cursor;
    int free = 0;       /* the next stage's place in the ring */
    unsigned phase = 0; /* of the barriers: it changes each time around */

    template <class S, class Args> DEVICE void load_next(const Args &args) {
        cursor.load(args, Ring<S>::place(args.weights, free));
        ptx::commit_copies();
        free = free + 1 == Ring<S>::STAGES ? 0 : free + 1;
    }

    template <class S, class Args> DEVICE void start(const Args &args) {
        constexpr int STAGES = Ring<S>::STAGES;
        Ring<S>::load_tables(args.weights);
        if constexpr (TAKES_MAP<S>)
            if (uses_map<S>(args.map) && threadIdx.x == 0) {
#pragma unroll
                for (int i = 0; i < STAGES; i++)
                    ptx::init_barrier(&Ring<S>::place(args.weights, i).arrival);
                ptx::fence_for_tma();
            }
#pragma unroll 1
        for (int i = 0; i < STAGES - 1; i++)
            load_next<S>(args);
    }

    template <class S, class Args> DEVICE const S &take(const Args &args) {
        constexpr int STAGES = Ring<S>::STAGES;
        ptx::wait_for_copies<STAGES - 2>();
        __syncthreads(); /* the oldest stage is whole, and all are done with the one before */
        load_next<S>(args);
        S &stage = Ring<S>::place(args.weights, free);
        if constexpr (TAKES_MAP<S>)
            if (uses_map<S>(args.map)) {
                await(&stage.arrival, phase);
                phase ^= free == STAGES - 1;
            }
        return stage;
    }

    /* A fault ends the worker, whose successor does without TMA. A wait without end would not. */
    static DEVICE void await(ptx::Barrier *barrier, unsigned phase) {
        constexpr int MOST_TRIES = 1 << 24;
#pragma unroll 1
        for (int tries = 0; !ptx::try_barrier(barrier, phase); tries++)
            if (tries == MOST_TRIES)
                ptx::trap();
    }

    /* The memory of the stage that was taken last. It is free once all are done with that stage,
     * and until `give_back`. */
    template <class S, class T, class Args> DEVICE T &borrow(const Args &args) {
        static_assert(sizeof(T) + TAKES_MAP<S> * alignof(S) <= sizeof(S)); /* the barrier is last */
        return as<T>(&Ring<S>::place(args.weights, free));
    }

    template <class S, class Args> DEVICE void give_back(const Args &args) {
        if (uses_map<S>(args.map))
            ptx::fence_for_tma();
    }
};

/* Of a lane's jth sum in a row. */
DEVICE int token_of_sum(int j) {
    return j / 2 * TILE_TOKENS + threadIdx.x % QUAD * 2 + j % 2;
}

/* A lane's part of one band's product. */
template <int TILES> struct BandSums {
    LaneSums<TILES> sums = {};
    float row_scales[LANE_ROWS];

    DEVICE BandSums(const Weights &weights, int band) {
        int row = band * MATRIX_BAND + threadIdx.x / QUAD;
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) /* long before they are needed */
            row_scales[i] = weights.row_scales[min(row + i * QUADS, weights.rows - 1)];
    }

    /* The jth sum of the lane's ith row. It still lacks its token's scale. */
    DEVICE float scaled(int i, int j) const {
        return sums[i / 2][j / 2][i % 2 * 2 + j % 2] * row_scales[i];
    }

    /* Scales the band's first `rows` and stores them, eight quads to a sector. Token t was row
     * input_row(t) of the input, and goes to values + sum_row(t) * stride. */
    template <class InputRow, class SumRow>
    DEVICE void store(const Weights &input, int tokens, InputRow input_row, SumRow sum_row,
                      float *values, int stride, int rows) const {
        float token_scales[2 * TILES]; /* all at once: a load can't pass a store */
        int sum_rows[2 * TILES], row = threadIdx.x / QUAD;
#pragma unroll
        for (int j = 0; j < 2 * TILES; j++) {
            token_scales[j] = input.row_scales[input_row(min(token_of_sum(j), tokens - 1))];
            sum_rows[j] = sum_row(min(token_of_sum(j), tokens - 1));
        }
#pragma unroll
        for (int j = 0; j < 2 * TILES; j++) {
            float *of_token = values + row + (size_t)sum_rows[j] * stride;
            int rows_left = token_of_sum(j) < tokens ? rows - row : 0;
#pragma unroll
            for (int i = 0; i < LANE_ROWS; i++)
                if (i * QUADS < rows_left)
                    of_token[i * QUADS] = scaled(i, j) * token_scales[j];
        }
    }
};

} // namespace decode
