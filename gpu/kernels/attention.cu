/* Paged attention in three kernels: rotate and store; flash attention on tensor cores over splits
 * of the context; and the merge of those splits. A block of a page is [PAGE_TOKENS][head_dim]. */
#include "gpu/kernels/formats.cuh"

namespace {

/* Pages */

struct Pages {
    uint8_t *base;
    size_t page_bytes;
    int entry_bytes;

    explicit Pages(const KvPool &kv, int first_layer)
        : base((uint8_t *)kv.pages + 2 * kv_block_bytes(&kv) * kv.kv_heads * first_layer),
          page_bytes(kv_page_bytes(&kv)), entry_bytes((int)(kv_block_bytes(&kv) / PAGE_TOKENS)) {}

    /* Block 2h holds the keys of KV head h, block 2h + 1 its values, and so on into later layers.
     */
    DEVICE uint8_t *entry(const int32_t *table, int block, int index) const {
        return base + table[index / PAGE_TOKENS] * page_bytes +
               (size_t)(block * PAGE_TOKENS + index % PAGE_TOKENS) * entry_bytes;
    }
};

struct CommitArgs {
    Batch batch;
    const Path *paths;
    Pages pages;
};

/* A warp for each block and sequence. No entry moves up, so going down the path overwrites only
 * entries that are done with. */
__global__ void move_entries(CommitArgs args) {
    const Path &path = args.paths[blockIdx.y];
    const int32_t *table = args.batch.pages + args.batch.sequences[blockIdx.y].first_page;
    int at = threadIdx.x * sizeof(uint4);
    for (int i = 0; at < args.pages.entry_bytes && i < path.length; i++) {
        const Row &row = args.batch.rows[path.rows[i]];
        if (row.position != row.entry)
            as<uint4>(args.pages.entry(table, blockIdx.x, row.position) + at) =
                as<uint4>(args.pages.entry(table, blockIdx.x, row.entry) + at);
    }
}

/* The softmax of one split, to base 2: its terms are 2^(score - shift), and add up to `total`. */
struct alignas(8) Softmax {
    float shift, total;
};

struct AttentionArgs {
    Batched<AttentionOp> op;
    Pages pages;
    int splits;
    uint16_t *queries;  /* F16 [rows][heads][head_dim] */
    float *sums;        /* [rows][heads][splits][head_dim]: values, weighted by the terms */
    Softmax *softmaxes; /* [rows][heads][splits] */

    DEVICE int query_size() const {
        return op.gated ? 2 * op.kv.head_dim : op.kv.head_dim;
    }

    DEVICE const float *input(int row) const {
        return op.input +
               (size_t)row * (op.heads * query_size() + 2 * op.kv.kv_heads * op.kv.head_dim);
    }
};

/* Rotating and storing */

/* One head of a row, normalised and rotated. The whole warp must construct it. */
class Head {
  public:
    DEVICE Head(const AttentionOp &op, const float *input, const float *norm, int rotary_dim,
                int position)
        : values(input), weights(norm), frequencies(op.frequencies), half(rotary_dim / 2),
          turns((float)position) {
        if (!norm)
            return;
        float squares = 0;
        for (int i = lane_index(); i < op.kv.head_dim; i += WARP)
            squares += input[i] * input[i];
        scale = inverse_rms(reduce_lanes<WARP, Sum>(squares), op.kv.head_dim, op.epsilon);
    }

    DEVICE float operator[](int i) const {
        if (i >= 2 * half)
            return normalised(i);
        float sine, cosine;
        sincosf(turns * frequencies[i < half ? i : i - half], &sine, &cosine);
        return normalised(i) * cosine +
               (i < half ? -normalised(i + half) : normalised(i - half)) * sine;
    }

  private:
    DEVICE float normalised(int i) const {
        return weights ? values[i] * scale * weights[i] : values[i];
    }

    const float *values, *weights, *frequencies;
    int half;
    float turns, scale = 1;
};

/* A warp for each row and head: the keys, the values, then the queries if there is an output. */
__global__ void rotate_and_store(AttentionArgs args) {
    const auto &op = args.op;
    const Row &row = op.batch.rows[blockIdx.x];
    int dim = op.kv.head_dim, kv_heads = op.kv.kv_heads, index = blockIdx.y;
    bool is_key = index < kv_heads, is_query = index >= 2 * kv_heads;
    const float *input = args.input(blockIdx.x);
    void *output;
    if (is_query) {
        index -= 2 * kv_heads;
        input += index * args.query_size();
        output = args.queries + ((size_t)blockIdx.x * op.heads + index) * dim;
    } else {
        input += op.heads * args.query_size() + index * dim;
        output = args.pages.entry(op.batch.pages + op.batch.sequences[row.sequence].first_page,
                                  index % kv_heads * 2 + !is_key, row.entry);
    }
    Head head(op, input,
              is_query ? op.q_norm
              : is_key ? op.k_norm
                       : nullptr,
              is_query || is_key ? op.rotary_dim : 0, row.position);
#pragma unroll 1
    for (int i = lane_index(); i < dim; i += WARP) {
        float value = head[i];
        if (is_query || op.kv.type == KV_F16)
            static_cast<uint16_t *>(output)[i] = (uint16_t)saturated_half2(value, 0);
        else
            static_cast<uint8_t *>(output)[i] = (uint8_t)narrow_to_e4m3(value);
    }
}

/* Attending. A query is one head of one row. A block takes a split of one KV head's entries, and up
 * to 128 of the queries that share that head, 16 to a warp; a lane has a part in two of them. */

constexpr int WARP_QUERIES = 16, TILE_ENTRIES = 32;

/* The entries that a row sees, or that any of several rows do. */
struct Sight {
    int first, dense_end;
    uint64_t beyond; /* bit i is entry dense_end + i */

    DEVICE void add(const Sequence &sequence, const Row &row) {
        dense_end = sequence.is_tree ? sequence.past : row.entry + 1;
        beyond |= sequence.is_tree ? row.ancestors : 0;
    }

    DEVICE int end() const {
        return dense_end + 64 - __clzll(beyond);
    }

    /* Bit i is entry start + i. */
    DEVICE uint32_t of_tile(int start) const {
        int dense = dense_end - start;
        uint32_t seen = dense >= TILE_ENTRIES ? ~0u
                        : dense >= 0          ? (uint32_t)(beyond << dense) | ((1u << dense) - 1)
                        : dense > -64         ? (uint32_t)(beyond >> -dense)
                                              : 0;
        return start ? seen : seen >> first << first;
    }
};

template <int DIM, KvType TYPE> struct alignas(16) KvTile {
    static constexpr int ENTRY_BYTES = TYPE == KV_F16 ? 2 * DIM : DIM;
    static constexpr int STAGES = ENTRY_BYTES > 256 ? 2 : 3;
    /* Padded so that the eight rows of a matrix lie in different banks. */
    uint8_t keys[TILE_ENTRIES][ENTRY_BYTES + 16], values[TILE_ENTRIES][ENTRY_BYTES + 16];

    /* An entry that no row sees may hold NaNs, which a weight of zero would not hide. */
    DEVICE void load(const uint8_t *first_key, uint32_t seen) {
#pragma unroll 1
        for (int at = threadIdx.x * 16; at < TILE_ENTRIES * ENTRY_BYTES; at += blockDim.x * 16) {
            int entry = at / ENTRY_BYTES, byte = at % ENTRY_BYTES;
            bool valid = seen >> entry & 1;
            ptx::copy_async(&keys[entry][byte], first_key + at, valid);
            ptx::copy_async(&values[entry][byte], first_key + PAGE_TOKENS * ENTRY_BYTES + at,
                            valid);
        }
    }
};

/* A warp's running softmax. Index h of a lane's pair of queries is mma's row lane / 4 + 8h.
 *
 * FP8 is loaded as if each two codes were one 16-bit element. That permutes the dimensions within
 * each 16, which load_query and store_sums make up for. */
template <int DIM, KvType TYPE> struct Flash {
    using Tile = KvTile<DIM, TYPE>;
    static constexpr bool IS_FP8 = TYPE == KV_FP8;
    static constexpr int GROUPS = TILE_ENTRIES / 8;
    static constexpr float HEADROOM = 12; /* terms reach 2^12, so that small ones survive F16 */

    Half2 queries[DIM / 16][4];
    float sums[DIM / 8][4] = {};
    Softmax softmax[2] = {{-1e30f, 0}, {-1e30f, 0}}; /* the totals are this lane's part */

    DEVICE void load_query(int h, const uint16_t *query) {
        query += lane_index() % QUAD * (IS_FP8 ? 4 : 2);
#pragma unroll
        for (int i = 0; i < DIM / 16; i++) {
            queries[i][h] = as<Half2>(query + 16 * i);
            queries[i][h + 2] = as<Half2>(query + 16 * i + (IS_FP8 ? 2 : 8));
        }
    }

    /* scores[g] is mma's C for entries 8g to 8g + 7. */
    DEVICE void score(const Tile &tile, float (&scores)[GROUPS][4]) const {
#pragma unroll
        for (int i = 0; i < DIM / 16; i++) {
            uint32_t k[4];
            if constexpr (IS_FP8) {
                ptx::load_matrices(k, &tile.keys[lane_index()][16 * i]);
#pragma unroll
                for (int g = 0; g < GROUPS; g++)
                    ptx::mma(scores[g], queries[i], widen_e4m3(k[g]), widen_e4m3(k[g] >> 16));
            } else {
                int entry = lane_index() / 16 * 8 + lane_index() % 8, half = lane_index() / 8 % 2;
#pragma unroll
                for (int g = 0; g < GROUPS; g += 2) {
                    ptx::load_matrices(k, &tile.keys[8 * g + entry][32 * i + 16 * half]);
                    ptx::mma(scores[g], queries[i], k[0], k[1]);
                    ptx::mma(scores[g + 1], queries[i], k[2], k[3]);
                }
            }
        }
    }

    /* Turns query h's scores into terms, and rescales what it has summed so far. */
    DEVICE void weigh(int h, uint32_t seen, float (&scores)[GROUPS][4]) {
        const float scale = 1.442695041f / sqrtf(DIM); /* log2(e) */
        float largest = -INFINITY;
        seen >>= lane_index() % QUAD * 2;
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++) {
            float &score = scores[i / 2][2 * h + i % 2];
            score = seen >> (i / 2 * 8 + i % 2) & 1 ? score * scale : -INFINITY;
            largest = fmaxf(largest, score);
        }
        float shift = fmaxf(softmax[h].shift, reduce_lanes<QUAD, Largest>(largest) - HEADROOM);
        float rescale = exp2f(softmax[h].shift - shift);
        softmax[h] = {shift, softmax[h].total * rescale};
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++) {
            float &score = scores[i / 2][2 * h + i % 2];
            score = exp2f(score - shift);
            softmax[h].total += score;
        }
        if (rescale == 1) /* as it mostly is, far into a long context */
            return;
#pragma unroll
        for (int i = 0; i < DIM / 8; i++) {
            sums[i][2 * h] *= rescale;
            sums[i][2 * h + 1] *= rescale;
        }
    }

    /* Sixteen entries at a time. Unrolled, ptxas would load all of the values ahead, and spill. */
    DEVICE void add_values(const Tile &tile, const float (&terms)[GROUPS][4]) {
        Half2 a[4], next[4];
#pragma unroll
        for (int r = 0; r < 4; r++) {
            a[r] = ptx::half2_from(terms[r / 2][r % 2 * 2], terms[r / 2][r % 2 * 2 + 1]);
            next[r] = ptx::half2_from(terms[2 + r / 2][r % 2 * 2], terms[2 + r / 2][r % 2 * 2 + 1]);
        }
#pragma unroll 1
        for (int first = 0; first < TILE_ENTRIES; first += 16) {
            const uint8_t *values = &tile.values[first + lane_index() % 16][lane_index() / 16 * 16];
#pragma unroll
            for (int chunk = 0; chunk < Tile::ENTRY_BYTES / 16; chunk += 2) {
                uint32_t v[4];
                ptx::load_matrices_transposed(v, values + 16 * chunk);
                add_chunk(chunk, a, v[0], v[1]);
                add_chunk(chunk + 1, a, v[2], v[3]);
            }
#pragma unroll
            for (int r = 0; r < 4; r++)
                a[r] = next[r];
        }
    }

    /* Sixteen bytes of each value. */
    DEVICE void add_chunk(int chunk, const Half2 (&a)[4], uint32_t b0, uint32_t b1) {
        if constexpr (IS_FP8) {
            /* From two dimensions of two entries, to two entries of each dimension. */
            b0 = __byte_perm(b0, 0, 0x3120), b1 = __byte_perm(b1, 0, 0x3120);
            ptx::mma(sums[2 * chunk], a, widen_e4m3(b0), widen_e4m3(b1));
            ptx::mma(sums[2 * chunk + 1], a, widen_e4m3(b0 >> 16), widen_e4m3(b1 >> 16));
        } else {
            ptx::mma(sums[chunk], a, b0, b1);
        }
    }

    DEVICE void store_sums(int h, float *output) const {
        int t = lane_index() % QUAD;
#pragma unroll
        for (int i = 0; i < DIM / 8; i += 2) {
            const float(&even)[4] = sums[i], (&odd)[4] = sums[i + 1];
            if constexpr (IS_FP8) {
                as<float4>(output + 8 * i + 4 * t) = {even[2 * h], odd[2 * h], even[2 * h + 1],
                                                      odd[2 * h + 1]};
            } else {
                as<float2>(output + 8 * i + 2 * t) = {even[2 * h], even[2 * h + 1]};
                as<float2>(output + 8 * i + 8 + 2 * t) = {odd[2 * h], odd[2 * h + 1]};
            }
        }
    }
};

/* The grid is tiles of queries, by splits, by sequences and KV heads. */
template <int DIM, KvType TYPE>
__global__ void __launch_bounds__(MAX_WARPS *WARP) attend(AttentionArgs args) {
    using Tile = KvTile<DIM, TYPE>;
    const auto &op = args.op;
    const Sequence &sequence = op.batch.sequences[blockIdx.z / op.kv.kv_heads];
    const Row *rows = op.batch.rows + sequence.first_row;
    int kv_head = blockIdx.z % op.kv.kv_heads, group = op.heads / op.kv.kv_heads;
    int block_queries = blockDim.x / WARP * WARP_QUERIES, block_start = blockIdx.x * block_queries;
    int block_end = min(block_start + block_queries, sequence.row_count * group);
    if (block_start >= block_end)
        return;

    Sight any = {op.first_entry, 0, 0}, own[2] = {any, any};
    int last_row = (block_end - 1) / group;
    for (int r = sequence.is_tree ? block_start / group : last_row; r <= last_row; r++)
        any.add(sequence, rows[r]);

    int warp_start = block_start + warp_index() * WARP_QUERIES;
    auto query_of = [&](int h) { return warp_start + lane_index() / QUAD + 8 * h; };
    auto index_of = [&](int query) { /* in [rows][heads] */
                                     return (size_t)(sequence.first_row + query / group) *
                                                op.heads +
                                            kv_head * group + query % group;
    };
    Flash<DIM, TYPE> flash;
#pragma unroll
    for (int h = 0; h < 2; h++) {
        int query = min(query_of(h), block_end - 1); /* spare lanes repeat the last */
        own[h].add(sequence, rows[query / group]);
        flash.load_query(h, args.queries + index_of(query) * DIM);
    }

    const int32_t *table = op.batch.pages + sequence.first_page;
    int tiles = CEIL_DIV(any.end(), TILE_ENTRIES), split = blockIdx.y;
    pipeline<Tile::STAGES, Tile>(
        part_start(tiles, args.splits, split), part_start(tiles, args.splits, split + 1),
        [&](int index, Tile &tile) {
            int start = index * TILE_ENTRIES;
            tile.load(args.pages.entry(table, 2 * kv_head, start), any.of_tile(start));
        },
        [&](int index, const Tile &tile) {
            if (warp_start >= block_end) /* this warp only helps to load */
                return;
            float scores[TILE_ENTRIES / 8][4] = {};
            flash.score(tile, scores);
            flash.weigh(0, own[0].of_tile(index * TILE_ENTRIES), scores);
            flash.weigh(1, own[1].of_tile(index * TILE_ENTRIES), scores);
            flash.add_values(tile, scores);
        });

#pragma unroll
    for (int h = 0; h < 2; h++) {
        float total = reduce_lanes<QUAD, Sum>(flash.softmax[h].total);
        if (query_of(h) < block_end) {
            size_t at = index_of(query_of(h)) * args.splits + split;
            flash.store_sums(h, args.sums + at * DIM);
            if (lane_index() % QUAD == 0)
                args.softmaxes[at] = {flash.softmax[h].shift, total};
        }
    }
}

/* A warp for each row and head. */
__global__ void merge_splits(AttentionArgs args) {
    const auto &op = args.op;
    int dim = op.kv.head_dim;
    size_t index = (size_t)blockIdx.x * op.heads + blockIdx.y;
    const Softmax *softmaxes = args.softmaxes + index * args.splits;
    float shift = -INFINITY;
    for (int split = 0; split < args.splits; split++)
        shift = fmaxf(shift, softmaxes[split].shift);
    for (int i = 4 * threadIdx.x; i < dim; i += 4 * WARP) {
        float4 sum = {};
        float total = 0;
        for (int split = 0; split < args.splits; split++) {
            float rescale = exp2f(softmaxes[split].shift - shift);
            total += softmaxes[split].total * rescale;
            sum = sum + as<float4>(args.sums + (index * args.splits + split) * dim + i) * rescale;
        }
        if (op.gated) {
            float4 gate = as<float4>(args.input(blockIdx.x) + (2 * blockIdx.y + 1) * dim + i);
            sum = sum * float4{sigmoid(gate.x), sigmoid(gate.y), sigmoid(gate.z), sigmoid(gate.w)};
        }
        as<float4>(op.output + index * dim + i) = sum * (1 / total);
    }
}

template <int DIM, KvType TYPE>
void launch_attend(Gpu *gpu, Launch shape, const AttentionArgs &args) {
    using Tile = KvTile<DIM, TYPE>;
    shape.shared_bytes = sizeof(Tile[Tile::STAGES]);
    launch(gpu, attend<DIM, TYPE>, shape, args);
}

/* Splits the context until every SM has a couple of blocks, or the splits are too short to pay. */
Launch shape_attend(const GpuInfo *info, const AttentionOp *op) {
    constexpr int LEAST_WARPS = 4, BLOCKS_PER_SM = 2, LEAST_ENTRIES = 128, MAX_SPLITS = 64;
    const Batch *batch = op->batch;
    int warps = CEIL_DIV(batch->max_rows * (op->heads / op->kv.kv_heads), WARP_QUERIES);
    int tiles = CEIL_DIV(warps, MAX_WARPS), heads = batch->sequence_count * op->kv.kv_heads;
    int splits =
        MIN(BLOCKS_PER_SM * info->sm_count / (tiles * heads), batch->max_entries / LEAST_ENTRIES);
    return {"attention",
            {tiles, MAX(1, MIN(splits, MAX_SPLITS)), heads},
            MAX(LEAST_WARPS, CEIL_DIV(warps, tiles)) * WARP,
            0};
}

} // namespace

void launch_attention(Gpu *gpu, const AttentionOp *op) {
    int rows = op->batch->row_count, dim = op->kv.head_dim;
    REQUIRE(dim == 64 || dim == 128 || dim == 256);
    if (!rows)
        return;
    size_t queries = op->output ? (size_t)rows * op->heads : 0;
    Launch shape = shape_attend(gpu_info(gpu), op);
    int splits = shape.blocks[1];
    AttentionArgs args = {Batched(*op),
                          Pages(op->kv, op->layer),
                          splits,
                          scratch<uint16_t>(gpu, SCRATCH_INPUTS, queries * dim),
                          scratch<float>(gpu, SCRATCH_SUMS, queries * splits * dim),
                          scratch<Softmax>(gpu, SCRATCH_FACTORS, queries * splits)};
    int heads = 2 * op->kv.kv_heads + (op->output ? op->heads : 0);
    launch(gpu, rotate_and_store, {"attention: store", {rows, heads, 1}, WARP, 0}, args);
    if (!op->output)
        return;
    void (*const launchers[][2])(Gpu *, Launch, const AttentionArgs &) = {
        {launch_attend<64, KV_FP8>, launch_attend<64, KV_F16>},
        {launch_attend<128, KV_FP8>, launch_attend<128, KV_F16>},
        {launch_attend<256, KV_FP8>, launch_attend<256, KV_F16>}};
    launchers[dim / 128][op->kv.type == KV_F16](gpu, shape, args);
    launch(gpu, merge_splits, {"attention: merge", {rows, op->heads, 1}, WARP, 0}, args);
}

void launch_commit_pages(Gpu *gpu, const CommitOp *op) {
    static_assert(MAX_HEAD_DIM * sizeof(uint16_t) <= WARP * sizeof(uint4));
    int blocks = op->kv_layers * 2 * op->kv.kv_heads;
    launch(gpu, move_entries, {"commit: pages", {blocks, op->batch->sequence_count, 1}, WARP, 0},
           {*op->batch, op->paths, Pages(op->kv, 0)});
}
