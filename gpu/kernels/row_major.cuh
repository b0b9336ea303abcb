/* The GEMMs' stage for row-major codes. A lane reads 16 neighbouring bytes of a row, which is what
 * lets these kernels share their weights with cuBLASLt. */
#pragma once

#include "gpu/kernels/linear.cuh"

namespace decode {

/* TMA fills a plane with one copy, if that is aligned to 128 bytes. */
template <Coding CODING, int TILE_COUNT, int SLABS, bool NATIVE> struct alignas(128) Stage {
    static constexpr bool IS_MAPPED = NATIVE && HAS_CODES_MAP(CODING);
    static constexpr int TILES = TILE_COUNT, PER_UNIT = RUN_BYTES / (SLABS * SLAB_BYTES);
    static constexpr size_t RING_BYTES = CODING == CODING_F16 ? HALF_OF_AN_ORIN : MAX_SHARED_BYTES;
    static constexpr int SPANS = CHUNK / SPAN_BYTES<CODING>; /* in a chunk */
    static constexpr int SLAB_COLUMNS = QUAD * SPANS * SPAN_COLUMNS, STEP = STEP_OF(CODING);
    static constexpr int STEPS =
        HAS_BLOCK_SCALES(CODING) ? CEIL_DIV(SLABS * SLAB_COLUMNS, STEP) : 0;

    Tile<MATRIX_BAND, SLABS, 1, !IS_MAPPED> codes;
    Tile<TILES * TILE_TOKENS, SLABS, SPANS> inputs;
    uint4 scales[STEPS ? STEPS : 1][STEPS ? QUADS + 2 : 1]; /* strips, padded like the planes */
    ptx::Barrier arrival;

    static HOST_AND_DEVICE bool takes(const DecodeGemm &gemm) {
        return gemm.weights.coding == CODING && (!HAS_CODES_MAP(CODING) || gemm.native == NATIVE);
    }

    static DEVICE int per_band(const Weights &weights) {
        return CEIL_DIV((int)weights.row_bytes, SLABS * SLAB_BYTES);
    }

    DEVICE void load(const Weights &weights, int band, int index) {
        codes.template load<true>(weights, band * MATRIX_BAND, index);
        load_scales(weights, band, index);
    }

    /* The map's box is a slab of a band, and has zeros beyond the last row and column. */
    DEVICE void load_mapped(const Weights &weights, const CodesMap &map, int band, int index) {
        if (threadIdx.x == 0) {
            ptx::expect_bytes(&arrival, sizeof codes);
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++)
                ptx::copy_box(codes.planes[slab], map.descriptor,
                              (index * SLABS + slab) * SLAB_BYTES, band * MATRIX_BAND, &arrival);
        }
        load_scales(weights, band, index);
    }

    DEVICE void load_scales(const Weights &weights, int band, int index) {
        int step = (unsigned)index * SLABS * SLAB_COLUMNS / STEP + warp_index();
        if (warp_index() < STEPS)
            ptx::stream_async(&scales[warp_index()][lane_index()],
                              weights.strips + lane_index() * CHUNK +
                                  strip_offset(&weights, band * MATRIX_BAND, step),
                              step < weights.strip_count);
    }

    DEVICE void multiply(const Weights &, int, LaneSums<TILES> &sums, int tiles) const {
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++)
            multiply_slab(sums, slab, tiles);
    }

    DEVICE void multiply_slab(LaneSums<TILES> &sums, int slab, int tiles) const {
        int own_column = threadIdx.x % QUAD * SPANS * SPAN_COLUMNS; /* in the slab */
        uint4 words = {};
        if constexpr (STEPS > 0)
            words = scales[slab * SLAB_COLUMNS / STEP + own_column / STEP][threadIdx.x / QUAD];
        const uint32_t scale_words[LANE_ROWS] = {words.x, words.y, words.z, words.w};
        uint4 chunks[LANE_ROWS];
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            chunks[i] = codes.planes[slab][i * THREADS + threadIdx.x];
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            int column = own_column % STEP_COLUMNS + span / 2 * NVFP4_BLOCK;
            Span w[LANE_ROWS];
#pragma unroll
            for (int i = 0; i < LANE_ROWS; i++) {
                const uint32_t chunk[] = {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w};
                w[i] = widen_span<CODING, NATIVE>(
                    chunk + span * 4 / SPANS, block_scale<CODING, NATIVE>(scale_words[i], column));
            }
            multiply_spans(sums, w, inputs.planes[slab * SPANS + span], tiles);
        }
    }
};

template <Coding CODING, int TILES, int SLABS, bool NATIVE>
constexpr bool TAKES_MAP<Stage<CODING, TILES, SLABS, NATIVE>> =
    Stage<CODING, TILES, SLABS, NATIVE>::IS_MAPPED;

/* A stage takes a whole cache line of each row, unless the tokens leave no room for three. */
template <Coding CODING, int TILES, bool NATIVE = true>
using StageFor =
    Stage<CODING, TILES, 3 * sizeof(Stage<CODING, TILES, 2, NATIVE>) <= MAX_SHARED_BYTES ? 2 : 1,
          NATIVE>;

} // namespace decode
