/* The decode GEMM and the tiled one, for the block formats. A stage's strips are one or two runs
 * of memory, and a lane takes a group of each of its four rows from them, reading the same word of
 * all four at once. */
#include "gpu/kernels/decode.cuh"
#include "gpu/kernels/tiled.cuh"

constexpr int WORD_STRIDE =
    STRIP_BYTES + decode::CHUNK; /* padded, to spread words over the banks */

#include "gpu/kernels/blocks.cuh"

namespace decode {
namespace {

constexpr int WARPS = THREADS / WARP;

struct Strip {
    uint4 of_quad[WORD_STRIDE / CHUNK];

    /* A warp starts copying strip `index` of a band, or zeros for one past the last. */
    DEVICE void load(const Weights &weights, int band, int index) {
        const uint8_t *strip = weights.strips + strip_offset(&weights, band * MATRIX_BAND, index);
        ptx::stream_async(&of_quad[lane_index()], strip + lane_index() * CHUNK,
                          index < weights.strip_count);
    }

    /* Of the lane's rows. */
    DEVICE const uint8_t *word(int row) const {
        return (const uint8_t *)&of_quad[threadIdx.x / QUAD] + row * sizeof(uint32_t);
    }
};

/* The block starts copying neighbouring strips, with zeros for those after the first `present`. */
template <int COUNT>
DEVICE void load_strips(Strip *to, const uint8_t *from, int present = INT32_MAX) {
#pragma unroll
    for (int i = 0; i < COUNT; i += WARPS)
        if (i + WARPS <= COUNT || i + warp_index() < COUNT)
            ptx::stream_async(&to[i + warp_index()].of_quad[lane_index()],
                              from + i * STRIP_BYTES + threadIdx.x * CHUNK,
                              i + warp_index() < present);
}

template <int TILES, class Plane>
DEVICE void multiply_groups(LaneSums<TILES> &sums, const Group (&groups)[LANE_ROWS],
                            const Plane *planes, int tiles) {
#pragma unroll
    for (int span = 0; span < GROUP_SPANS; span++) {
        Span w[LANE_ROWS];
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            w[i] = groups[i].weights(span);
        multiply_spans(sums, w, planes[span], tiles);
    }
}

/* Half a superblock of a tuned format. Both halves copy the header, the second from the L2 cache.
 */
template <int BITS, int TILE_COUNT> struct TunedStage {
    static constexpr int TILES = TILE_COUNT, PER_UNIT = 2;
    static constexpr size_t RING_BYTES = HALF_OF_AN_ORIN;
    static constexpr int HEADER = TUNED_HEADER_WORDS(BITS), CODES = HALF_GROUPS * BITS;

    Strip header[HEADER], codes[CODES];
    Tile<TILES * TILE_TOKENS, 1, GROUP_SPANS> inputs;

    static HOST_AND_DEVICE bool takes(const DecodeGemm &gemm) {
        return TUNED_BITS(gemm.weights.format) == BITS;
    }

    static DEVICE int per_band(const Weights &weights) {
        return weights.columns / (SUPERBLOCK / PER_UNIT);
    }

    DEVICE void load(const Weights &weights, int band, unsigned index) {
        int first = index / PER_UNIT * (HEADER + PER_UNIT * CODES);
        const uint8_t *strips = weights.strips + strip_offset(&weights, band * MATRIX_BAND, first);
        load_strips<HEADER>(header, strips);
        load_strips<CODES>(codes, strips + (HEADER + index % PER_UNIT * CODES) * STRIP_BYTES);
    }

    DEVICE void multiply(const Weights &, unsigned index, LaneSums<TILES> &sums, int tiles) const {
        Group groups[LANE_ROWS];
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            groups[i] = unpack_tuned<BITS>(header->word(i), codes->word(i),
                                           index % PER_UNIT * HALF_GROUPS + threadIdx.x % QUAD);
        multiply_groups(sums, groups, inputs.planes, tiles);
    }
};

/* Half a superblock of any INT4 format: one, two or four blocks, each a header and its groups. */
template <int TILE_COUNT> struct Int4Stage {
    static constexpr int TILES = TILE_COUNT, PER_UNIT = 2;
    static constexpr size_t RING_BYTES = HALF_OF_AN_ORIN;
    static constexpr int CODES = HALF_GROUPS * RUN_WORDS, MOST = CODES + HALF_GROUPS;

    Strip strips[MOST]; /* in INT4_G32B the last is the superblock's first, with the zero points */
    Tile<TILES * TILE_TOKENS, 1, GROUP_SPANS> inputs;

    static bool takes(const DecodeGemm &gemm) { /* a kernel asks the other stages */
        return format_is_int4(gemm.weights.format);
    }

    static DEVICE int per_band(const Weights &weights) {
        return CEIL_DIV(weights.columns, SUPERBLOCK / PER_UNIT);
    }

    DEVICE void load(const Weights &weights, int band, unsigned index) {
        unsigned all = weights.superblock_strips, start = index / PER_UNIT * all;
        int count = all / PER_UNIT, first = start + all % PER_UNIT + index % PER_UNIT * count;
        load_strips<CODES>(strips,
                           weights.strips + strip_offset(&weights, band * MATRIX_BAND, first),
                           weights.strip_count - first);
        int last = CODES + warp_index();
        if (last < count || (last == MOST - 1 && all % PER_UNIT))
            strips[last].load(weights, band, last < count ? first + last : start);
    }

    DEVICE void multiply(const Weights &weights, unsigned index, LaneSums<TILES> &sums,
                         int tiles) const {
        unsigned blocks = (unsigned)weights.superblock_strips / PER_UNIT - CODES;
        unsigned block_strips = 1 + (CODES >> blocks / 2); /* which divides by 1, 2 or 4 */
        unsigned group = threadIdx.x % QUAD, block = group * blocks / HALF_GROUPS;
        const Strip &header = strips[block * block_strips];
        const Strip &codes = strips[block + 1 + group * RUN_WORDS];
        bool is_paired = weights.format == FORMAT_INT4_G32B;
        const Strip &zeros = is_paired ? strips[MOST - 1] : header;
        int zero_at = is_paired ? 4 * (index % PER_UNIT * HALF_GROUPS + group) : 0;
        int scale_up = is_paired && group % 2 == 0 ? 16 : 0;
        uint32_t scale_mask = is_paired ? 0xFFFF0000 : ~15u;
        Group groups[LANE_ROWS];
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            uint32_t scale = block_word(header.word(i), 0) << scale_up & scale_mask;
            groups[i] = unpack_int4(codes.word(i), __uint_as_float(scale),
                                    ~block_word(zeros.word(i), 0) >> zero_at & 15);
        }
        multiply_groups(sums, groups, inputs.planes, tiles);
    }
};

/* A superblock of any other format, and the tokens' columns for HALVES of it. Prefill takes one
 * half at a time, which leaves room for twice the tokens. */
template <int HALVES> struct GeneralStage {
    static constexpr int PER_UNIT = SUPERBLOCK_GROUPS / HALF_GROUPS / HALVES;
    static constexpr int TILES = PER_UNIT * GENERAL_TOKENS / TILE_TOKENS;

    Tile<TILES * TILE_TOKENS, HALVES, GROUP_SPANS> inputs;
    Strip first_strip; /* the others follow it in shared memory */

    static HOST_AND_DEVICE bool takes(const DecodeGemm &gemm) {
        return gemm.weights.coding == CODING_BLOCKS;
    }

    static DEVICE int per_band(const Weights &weights) {
        return CEIL_DIV(weights.columns, SUPERBLOCK / PER_UNIT);
    }

    /* A second half finds its strips in the L2 cache, and has it fetch those that come next. */
    DEVICE void load(const Weights &weights, int band, unsigned index) {
        int count = weights.superblock_strips, first = index / PER_UNIT * count;
#pragma unroll 1
        for (int i = warp_index(); i < count; i += WARPS) {
            (&first_strip)[i].load(weights, band, first + i);
            if (int ahead = first + count + i; index % PER_UNIT && ahead < weights.strip_count)
                ptx::prefetch(weights.strips + strip_offset(&weights, band * MATRIX_BAND, ahead) +
                              lane_index() * CHUNK);
        }
    }

    DEVICE void multiply(const Weights &weights, unsigned index, LaneSums<TILES> &sums,
                         int tiles) const {
#pragma unroll 1
        for (int half = 0; half < HALVES; half++) {
            GeneralGroups<LANE_ROWS> bytes(
                weights.format, first_strip.word(0), Ring<GeneralStage>::codebook(weights),
                (index % PER_UNIT + half % HALVES) * HALF_GROUPS + threadIdx.x % QUAD);
            Group groups[LANE_ROWS];
#pragma unroll
            for (int i = 0; i < LANE_ROWS; i++)
                groups[i] = bytes.of_row(i);
            multiply_groups(sums, groups, inputs.planes + half * GROUP_SPANS, tiles);
        }
    }
};

} // namespace

template <int HALVES> constexpr bool COUNTS_TILES<GeneralStage<HALVES>> = true;

/* Unpacking a stage takes longer than memory takes to answer, so two are enough. The codebook comes
 * after them. */
template <int HALVES> struct Ring<GeneralStage<HALVES>> {
    using S = GeneralStage<HALVES>;
    static constexpr int STAGES = 2;

    static HOST_AND_DEVICE unsigned bytes_before(const Weights &weights, int index) {
        return index * (sizeof(S) + (weights.superblock_strips - 1) * sizeof(Strip));
    }

    static size_t bytes(const Weights &weights) {
        return bytes_before(weights, STAGES) + weights.codebook_bytes;
    }

    static DEVICE S &place(const Weights &weights, int index) {
        return as<S>(&shared<uint8_t>() + bytes_before(weights, index));
    }

    static DEVICE uint8_t *codebook(const Weights &weights) {
        return &shared<uint8_t>() + bytes_before(weights, STAGES);
    }

    static DEVICE void load_tables(const Weights &weights) {
#pragma unroll 1
        for (int at = threadIdx.x * CHUNK; at < weights.codebook_bytes; at += THREADS * CHUNK)
            ptx::copy_async(codebook(weights) + at, weights.codebook + at, true);
    }
};

namespace {

template <int TILES> using Q4Stage = TunedStage<4, TILES>;
template <int TILES> using Q5Stage = TunedStage<5, TILES>;
template <int TILES> using Q6Stage = TunedStage<6, TILES>;

template <int TILES> bool try_tuned(Gpu *gpu, const DecodeLaunch &args) {
    return try_launch<Floats<TILES>, Q4Stage<TILES>, Q5Stage<TILES>, Q6Stage<TILES>,
                      Int4Stage<TILES>>(gpu, args);
}

void skip_tokens(Weights &input, int count) {
    input.codes += count * input.row_bytes;
    input.row_scales += count;
}

/* A launch for as many tokens as its stages have room for. */
void launch_general(Gpu *gpu, DecodeLaunch args) {
    using S = GeneralStage<2>;
    for (int left = args.gemms->input.rows; left > 0; left -= GENERAL_TOKENS) {
        for (int i = 0; i < args.count; i++)
            args.gemms[i].input.rows = MIN(left, GENERAL_TOKENS);
        bool is_launched = try_launch<Floats<S::TILES>, S>(gpu, args);
        REQUIRE(is_launched);
        for (DecodeGemm *gemm = args.gemms; gemm < args.gemms + args.count; gemm++) {
            skip_tokens(gemm->input, GENERAL_TOKENS);
            gemm->epilogue.output += (size_t)GENERAL_TOKENS * gemm->epilogue.stride;
        }
        if (args.next.tokens)
            skip_tokens(args.next.wide, GENERAL_TOKENS);
    }
}

} // namespace
} // namespace decode

using namespace decode;

void launch_block_gemms(Gpu *gpu, const DecodeLaunch *gemms, GemmGroup group) {
    if (group == GEMM_OF_GENERAL)
        return launch_general(gpu, *gemms);
    bool is_launched =
        try_tuned<2>(gpu, *gemms) || try_tuned<4>(gpu, *gemms) || try_tuned<8>(gpu, *gemms);
    REQUIRE(is_launched);
}

void launch_tiled_blocks(Gpu *gpu, const TiledGemm *gemm) {
    Format format = gemm->weights.format;
    if (is_general(format))
        launch_tiled<GeneralStage<1>>(gpu, *gemm);
    else if (format_is_int4(format))
        launch_tiled<Int4Stage<2>, Int4Stage<8>, Int4Stage<12>>(gpu, *gemm);
    else if (format == FORMAT_Q4_K)
        launch_tiled<Q4Stage<2>, Q4Stage<8>, Q4Stage<12>>(gpu, *gemm);
    else if (format == FORMAT_Q5_K)
        launch_tiled<Q5Stage<8>>(gpu, *gemm);
    else
        launch_tiled<Q6Stage<8>>(gpu, *gemm);
}
