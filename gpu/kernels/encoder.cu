/* The operations that encoders add: LayerNorm, gathers, and flash attention without a cache. */
#include "gpu/kernels/inputs.cuh"

namespace {

constexpr int THREADS = 256;

/* A warp for each row. A lane writes only what it alone has read. */
__global__ void layer_norm(LayerNormOp op) {
    await_earlier_kernels();
    int row = blockIdx.x * (THREADS / WARP) + warp_index(), first = FOUR * lane_index();
    if (row >= op.rows)
        return;
    const float *input = op.input + (size_t)row * op.width;
    const float4 ones = {1, 1, 1, 1};
    float sum = 0, squares = 0;
    for (int i = first; i < op.width; i += FOUR * WARP)
        sum += dot(as<float4>(input + i), ones);
    float4 shift = ones * (reduce_lanes<WARP, Sum>(sum) / -op.width);
    for (int i = first; i < op.width; i += FOUR * WARP)
        squares += dot(as<float4>(input + i) + shift, as<float4>(input + i) + shift);
    float scale = inverse_rms(reduce_lanes<WARP, Sum>(squares), op.width, op.epsilon);
    for (int i = first; i < op.width; i += FOUR * WARP)
        as<float4>(op.output + (size_t)row * op.width + i) =
            (as<float4>(input + i) + shift) * scale * as<float4>(op.weight + i) +
            as<float4>(op.bias + i);
}

__global__ void gather(GatherOp op) {
    await_earlier_kernels();
    size_t width = op.width, column = (blockIdx.y * blockDim.x + threadIdx.x) * FOUR;
    if (column >= width)
        return;
    int row = blockIdx.x, end = gather_start(&op, row + 1);
    float4 &output = as<float4>(op.output + (op.targets ? op.targets[row] : row) * width + column);
    float4 sum = op.adds ? output : float4{};
    for (int i = gather_start(&op, row); i < end; i++)
        sum = sum + as<float4>(op.table + (op.indices ? op.indices[i] : i) * width + column) *
                        (op.weights ? op.weights[i] : 1);
    output = sum;
}

/* Attention. One kernel rotates the heads and rounds them to F16, and a second attends. */

struct AttentionArgs : EncoderAttentionOp {
    uint16_t *halves; /* [queries, keys, values][heads][rows][dim] */
    int dim;          /* head_dim, padded with zeros to that of a kernel */
    int teams;        /* at most, in a sequence */

    DEVICE uint16_t *head(int index, int row) const {
        return halves + ((size_t)index * rows + row) * dim;
    }
};

/* A block for each row. */
__global__ void round_heads(AttentionArgs args) {
    await_earlier_kernels();
    size_t row = blockIdx.x;
    int fours = args.dim / FOUR, half = args.head_dim / 2;
    bool is_wanted = row - args.first_query < (size_t)encoder_queries(&args);
#pragma unroll 1
    for (int i = (is_wanted ? 0 : args.heads * fours) + threadIdx.x; i < 3 * args.heads * fours;
         i += THREADS) {
        int head = i / fours, column = i % fours * FOUR;
        const float *input = args.input + (row * 3 * args.heads + head) * args.head_dim;
        float4 x = column < args.head_dim ? as<float4>(input + column) : float4{};
        if (args.rotary && head < 2 * args.heads && column < args.head_dim) {
            bool is_first = column < half;
            const float *cosines = args.rotary + row * args.head_dim + column % half;
            float4 partner = as<float4>(input + column + (is_first ? half : -half));
            x = x * as<float4>(cosines) +
                partner * as<float4>(cosines + half) * (is_first ? -1.0f : 1.0f);
        }
        as<uint2>(args.head(head, row) + column) = halves_of(x);
    }
}

/* A block takes a team of one head's queries past all the keys of their sequence, a tile at a time.
 * Each warp has 16 of them as mma's A, so scores come out in the layout that weights go in with. */
constexpr int WARP_QUERIES = 16, TEAM = WARP_QUERIES * THREADS / WARP, TILE_KEYS = 32, STAGES = 3;

/* Rows are padded so that the eight of a matrix lie in different banks. */
template <int DIM> struct alignas(16) KeyTile {
    uint16_t keys[TILE_KEYS][DIM + 8], values[TILE_KEYS][DIM + 8];

    /* Rows from `end` on become zeros. */
    DEVICE void load(const AttentionArgs &args, int first, int end) {
#pragma unroll 1
        for (int i = threadIdx.x; i < TILE_KEYS * DIM / 8; i += THREADS) {
            int key = i / (DIM / 8), column = i % (DIM / 8) * 8, row = min(first + key, end - 1);
            ptx::copy_async(&keys[key][column], args.head(args.heads + blockIdx.y, row) + column,
                            first + key < end);
            ptx::copy_async(&values[key][column],
                            args.head(2 * args.heads + blockIdx.y, row) + column,
                            first + key < end);
        }
    }
};

/* A lane has a part in two queries, lane / 4 and the one 8 further on: see ptx::mma. */
template <int DIM> struct WarpQueries {
    Half2 queries[DIM / 16][4];
    float sums[DIM / 8][4] = {};
    float largest[2] = {-INFINITY, -INFINITY}, totals[2] = {}; /* the totals are this lane's part */

    /* Spare queries repeat the last. */
    DEVICE WarpQueries(const AttentionArgs &args, int first, int end) {
#pragma unroll
        for (int i = 0; i < DIM / 4; i++) {
            int row = min(first + lane_index() / QUAD + i % 2 * 8, end - 1);
            queries[i / 4][i % 4] =
                as<Half2>(args.head(blockIdx.y, row) + i / 2 * 8 + lane_index() % QUAD * 2);
        }
    }

    DEVICE void take(const KeyTile<DIM> &tile, int keys, float scale) {
        int lane = lane_index();
        float scores[TILE_KEYS / 8][4] = {};
#pragma unroll
        for (int i = 0; i < DIM / 16; i++) {
#pragma unroll
            for (int n = 0; n < TILE_KEYS / 8; n += 2) {
                uint32_t k[4];
                ptx::load_matrices(k,
                                   &tile.keys[8 * (n + lane / 16) + lane % 8][16 * i + (lane & 8)]);
                ptx::mma(scores[n], queries[i], k[0], k[1]);
                ptx::mma(scores[n + 1], queries[i], k[2], k[3]);
            }
        }
        if (keys < TILE_KEYS) {
#pragma unroll
            for (int i = 0; i < TILE_KEYS / 2; i++)
                if (i / 4 * 8 + lane % QUAD * 2 + i % 2 >= keys)
                    scores[i / 4][i % 4] = -INFINITY;
        }
        Half2 weights[TILE_KEYS / 16][4];
#pragma unroll
        for (int q = 0; q < 2; q++)
            weigh(q, scores, scale, weights);
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 16; i++) {
#pragma unroll
            for (int n = 0; n < DIM / 8; n += 2) {
                uint32_t v[4];
                ptx::load_matrices_transposed(
                    v, &tile.values[16 * i + lane % 16][8 * (n + lane / 16)]);
                ptx::mma(sums[n], weights[i], v[0], v[1]);
                ptx::mma(sums[n + 1], weights[i], v[2], v[3]);
            }
        }
    }

    /* The largest weight so far is 2^15, so that small ones survive F16. */
    DEVICE void weigh(int q, const float (&scores)[TILE_KEYS / 8][4], float scale,
                      Half2 (&weights)[TILE_KEYS / 16][4]) {
        float top = largest[q];
#pragma unroll
        for (int n = 0; n < TILE_KEYS / 8; n++)
            top = fmaxf(top, fmaxf(scores[n][2 * q], scores[n][2 * q + 1]));
        top = reduce_lanes<QUAD, Largest>(top);
        float keep = ptx::quick_exp2((largest[q] - top) * scale);
        largest[q] = top;
        totals[q] *= keep;
#pragma unroll
        for (int n = 0; n < DIM / 8; n++)
            sums[n][2 * q] *= keep, sums[n][2 * q + 1] *= keep;
#pragma unroll
        for (int n = 0; n < TILE_KEYS / 8; n++) {
            float even = ptx::quick_exp2((scores[n][2 * q] - top) * scale + 15);
            float odd = ptx::quick_exp2((scores[n][2 * q + 1] - top) * scale + 15);
            totals[q] += even + odd;
            weights[n / 2][n % 2 * 2 + q] = ptx::half2_from(even, odd);
        }
    }

    DEVICE void store(const AttentionArgs &args, int first, int end) const {
#pragma unroll
        for (int q = 0; q < 2; q++) {
            float inverse = 1 / reduce_lanes<QUAD, Sum>(totals[q]);
            int row = first + lane_index() / QUAD + 8 * q;
            size_t head = (size_t)(row - args.first_query) * args.heads + blockIdx.y;
            float *output = args.output + head * args.head_dim + lane_index() % QUAD * 2;
#pragma unroll
            for (int n = 0; n < DIM / 8; n++)
                if (row < end && 8 * n < args.head_dim)
                    as<float2>(output + 8 * n) = {sums[n][2 * q] * inverse,
                                                  sums[n][2 * q + 1] * inverse};
        }
    }
};

template <int DIM>
__global__ void __launch_bounds__(THREADS, DIM <= 80 ? 2 : 1) encoder_flash(AttentionArgs args) {
    await_earlier_kernels();
    const int32_t *starts = args.starts + blockIdx.x / args.teams;
    int first_key = starts[0], end_key = starts[1];
    int first = max(first_key, args.first_query) + blockIdx.x % args.teams * TEAM;
    int end = min(end_key, args.first_query + encoder_queries(&args));
    if (first >= end)
        return;
    first += warp_index() * WARP_QUERIES;
    WarpQueries<DIM> own(args, first, end);
    float scale = LOG2_E * rsqrtf(args.head_dim);
    pipeline<STAGES, KeyTile<DIM>>(
        0, CEIL_DIV(end_key - first_key, TILE_KEYS),
        [&](int i, KeyTile<DIM> &tile) { tile.load(args, first_key + i * TILE_KEYS, end_key); },
        [&](int i, const KeyTile<DIM> &tile) {
            if (first < end)
                own.take(tile, end_key - first_key - i * TILE_KEYS, scale);
        });
    if (first < end)
        own.store(args, first, end);
}

/* With the first of the sizes that holds a head. */
template <int DIM, int... LARGER> void launch_flash(Gpu *gpu, const EncoderAttentionOp &op) {
    if constexpr (sizeof...(LARGER) > 0)
        if (op.head_dim > DIM)
            return launch_flash<LARGER...>(gpu, op);
    REQUIRE(op.head_dim <= DIM && op.head_dim % 8 == 0);
    AttentionArgs args = {
        op, scratch<uint16_t>(gpu, SCRATCH_INPUTS, (size_t)3 * op.heads * op.rows * DIM), DIM,
        CEIL_DIV(MIN(op.max_rows, encoder_queries(&op)), TEAM)};
    launch(gpu, round_heads, {"encoder attention: round", {op.rows, 1, 1}, THREADS, 0}, args);
    launch(gpu, encoder_flash<DIM>,
           {"encoder attention: flash",
            {op.sequences * args.teams, op.heads, 1},
            THREADS,
            STAGES * sizeof(KeyTile<DIM>)},
           args);
}

} // namespace

void launch_layer_norm(Gpu *gpu, const LayerNormOp *op) {
    launch(gpu, layer_norm, {"layer norm", {CEIL_DIV(op->rows, THREADS / WARP), 1, 1}, THREADS, 0},
           *op);
}

void launch_gather(Gpu *gpu, const GatherOp *op) {
    int chunks = CEIL_DIV(op->width, STORE_THREADS * FOUR);
    launch(gpu, gather, {"gather", {op->rows, chunks, 1}, STORE_THREADS, 0}, *op);
}

void launch_encoder_attention(Gpu *gpu, const EncoderAttentionOp *op) {
    launch_flash<32, 64, 80, MAX_ENCODER_HEAD_DIM>(gpu, *op);
}
