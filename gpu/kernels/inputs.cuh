/* How an operation's last kernel leaves its result: as FP32, or as the input of the GEMM that
 * follows, in the form that its path wants. The operation gives only a source,
 *
 *     struct Source { DEVICE float4 operator()(int token, int column) const; };
 *
 * which yields four columns of a token, and is asked for each four exactly once. The lanes of a
 * warp ask together for 128 neighbouring columns, from a multiple of 128. So a source may shuffle
 * if the width is a multiple of 128, but it may use neither barriers nor shared memory. */
#pragma once

#include "gpu/kernels/formats.cuh"

constexpr int FOUR = 4; /* the columns that a source yields */

/* The first `count` of four floats, or all of them if `aligned`. */
DEVICE float4 load_four(const float *from, int count, bool aligned) {
    if (aligned)
        return as<float4>(from);
    return {from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, count > 3 ? from[3] : 0};
}

/* Likewise, but never past the first `count`. */
DEVICE void store_four(float *to, float4 x, int count, bool aligned) {
    if (aligned && count >= FOUR) {
        as<float4>(to) = x;
        return;
    }
    const float values[] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (int i = 0; i < FOUR; i++)
        if (i < count)
            to[i] = values[i];
}

/* The source of rows that already lie in memory. */
struct PlainRows {
    const float *values;
    int width;

    DEVICE float4 operator()(int token, int column) const {
        return as<float4>(values + (size_t)token * width + column);
    }
};

/* As FP32 */

constexpr int STORE_THREADS = 128;

template <class Source> struct StoreArgs {
    Source source;
    float *output;
    int stride, first, end;
};

template <class Source> __global__ void store_output(StoreArgs<Source> args) {
    await_earlier_kernels();
    int token = blockIdx.x, column = args.first + (blockIdx.y * STORE_THREADS + threadIdx.x) * FOUR;
    if (column < args.end)
        store_four(args.output + (size_t)token * args.stride + column, args.source(token, column),
                   args.end - column, args.stride % FOUR == 0);
}

/* Writes columns [first, end) of an output [tokens][stride]. */
template <class Source>
void launch_store(Gpu *gpu, const char *name, int tokens, const StoreArgs<Source> &args) {
    int chunks = CEIL_DIV(args.end - args.first, STORE_THREADS * FOUR);
    launch(gpu, store_output<Source>, {name, {tokens, chunks, 1}, STORE_THREADS, 0}, args);
}

/* As a GEMM's input. A block takes a token, since its scale depends on all its columns. They
 * come in parts that fit shared memory, and possibly in several launches. A part that holds a new
 * largest value shrinks those before it by a power of two, which is exact down to the format's
 * subnormal numbers.
 *
 * The loops are short, and are not unrolled: their strides would cost a division each. */

constexpr int MAX_PREPARE_THREADS = 1024, PART_COLUMNS = 18 << 10;

struct Part {
    TokenStats of_warp[MAX_PREPARE_THREADS / WARP];
    float4 fours[PART_COLUMNS / FOUR];

    /* Swizzled, so that lanes keep off each other's banks whether each takes 4 columns or 16. */
    DEVICE float4 &at(int column) {
        return fours[(unsigned)column / FOUR ^ (unsigned)column / 32 % 4];
    }
};

/* A token's largest value is scaled into [2^top, 2^(top + 1)). NVFP4's reaches 6 * 448. */
DEVICE int top_exponent(Coding coding) {
    return coding == CODING_F16 ? 14 : coding == CODING_NVFP4 ? 10 : 7;
}

DEVICE int exponent_of(const TokenStats &stats) {
    return max((int)(__float_as_uint(stats.largest) >> 23) - 127, -100);
}

DEVICE float power_of_two(int exponent) {
    return __uint_as_float((uint32_t)(127 + exponent) << 23);
}

DEVICE float largest_magnitude(float4 x) {
    return fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)));
}

DEVICE TokenStats operator+(TokenStats a, TokenStats b) {
    return {a.squares + b.squares, fmaxf(a.largest, b.largest)};
}

template <int LANES, int STRIDE = 1> DEVICE TokenStats stats_of_lanes(TokenStats own) {
    return {reduce_lanes<LANES, Sum, STRIDE>(own.squares),
            reduce_lanes<LANES, Largest, STRIDE>(own.largest)};
}

/* Fills the part with columns [first, end) times the norm's weights. */
template <class Source>
DEVICE TokenStats gather_part(const Source &source, const float *norm, int first, int end) {
    Part &part = shared<Part>();
    TokenStats own = {0, 0};
#pragma unroll 1
    for (int column = first + threadIdx.x * FOUR; column < end; column += blockDim.x * FOUR) {
        float4 weight = norm ? as<float4>(norm + column) : float4{1, 1, 1, 1};
        float4 x = source(blockIdx.x, column), weighted = x * weight;
        own = own + TokenStats{dot(x, x), largest_magnitude(weighted)};
        part.at(column - first) = weighted;
    }
    own = stats_of_lanes<WARP>(own);
    if (lane_index() == 0)
        part.of_warp[warp_index()] = own;
    __syncthreads(); /* the part is whole */
    return stats_of_lanes<WARP>(lane_index() * WARP < (int)blockDim.x ? part.of_warp[lane_index()]
                                                                      : TokenStats{0, 0});
}

DEVICE uint8_t *codes_of_token(const Weights &form, int token) {
    return form.codes + token * form.row_bytes;
}

DEVICE void store_f16(const Weights &form, int token, int column, float4 x) {
    as<uint2>(codes_of_token(form, token) + 2 * column) = {ptx::half2_from(x.x, x.y),
                                                           ptx::half2_from(x.z, x.w)};
}

DEVICE void write_f16(const Weights &form, int first, int end, float factor) {
#pragma unroll 1
    for (int column = first + threadIdx.x * FOUR; column < end; column += blockDim.x * FOUR)
        store_f16(form, blockIdx.x, column, shared<Part>().at(column - first) * factor);
}

DEVICE void write_fp8(const Weights &form, int first, int end, float factor) {
    uint8_t *codes = codes_of_token(form, blockIdx.x);
#pragma unroll 1
    for (int column = first + threadIdx.x * FOUR; column < end; column += blockDim.x * FOUR)
        as<uint32_t>(codes + column) = four_e4m3(shared<Part>().at(column - first) * factor);
}

/* A thread for each block of 16. A last word of scales that is half empty is padded with zeros. */
DEVICE void write_nvfp4(const Weights &form, int first, int end, float factor) {
#pragma unroll 1
    for (int column = first + threadIdx.x * NVFP4_BLOCK; column < ROUND_UP(end, STEP_COLUMNS);
         column += blockDim.x * NVFP4_BLOCK) {
        uint32_t scale = 0;
        if (column < end) {
            float4 x[NVFP4_BLOCK / FOUR];
            float largest = 0;
#pragma unroll
            for (int i = 0; i < NVFP4_BLOCK / FOUR; i++) {
                x[i] = shared<Part>().at(column - first + i * FOUR);
                largest = fmaxf(largest, largest_magnitude(x[i]));
            }
            scale = four_e4m3({largest * factor * (1.0f / 6), 0, 0, 0});
            float step = ptx::half_to_float((uint16_t)widen_e4m3(scale));
            float inverse = scale ? factor / step : 0;
            as<uint2>(codes_of_token(form, blockIdx.x) +
                      column / 2) = {eight_e2m1(x[0] * inverse, x[1] * inverse),
                                     eight_e2m1(x[2] * inverse, x[3] * inverse)};
        }
        strip_word(form, blockIdx.x, column / STEP_COLUMNS)[column / NVFP4_BLOCK % 4] = scale;
    }
}

/* Of two F16 numbers, or of four E4M3. */
DEVICE uint32_t shrunk(uint32_t word, bool is_f16, float factor) {
    if (!is_f16)
        return four_e4m3(floats_of({widen_e4m3(word), widen_e4m3(word >> 16)}) * factor);
    float4 x = floats_of({word, 0}) * factor;
    return ptx::half2_from(x.x, x.y);
}

/* Multiplies a token's columns before `end`; for NVFP4, their block scales. */
DEVICE void shrink(const Weights &form, int end, float factor) {
    if (form.coding == CODING_NVFP4) {
#pragma unroll 1
        for (int step = threadIdx.x; step < end / STEP_COLUMNS; step += blockDim.x) {
            uint32_t &word = as<uint32_t>(strip_word(form, blockIdx.x, step));
            word = shrunk(word, false, factor);
        }
        return;
    }
    bool is_f16 = form.coding == CODING_F16;
    uint4 *chunks = &as<uint4>(codes_of_token(form, blockIdx.x));
#pragma unroll 1
    for (int i = threadIdx.x; i < end / (is_f16 ? 8 : 16); i += blockDim.x) {
        uint4 old = chunks[i];
        chunks[i] = {shrunk(old.x, is_f16, factor), shrunk(old.y, is_f16, factor),
                     shrunk(old.z, is_f16, factor), shrunk(old.w, is_f16, factor)};
    }
}

/* cuBLASLt multiplies the rows after the last token too, and wants zeros to fill the scales' last
 * tiles. The tokens' blocks share these out. */
DEVICE void zero_padding(const Weights &form, int tokens) {
#pragma unroll 1
    for (int row = tokens + blockIdx.x; row < form.rows; row += tokens)
#pragma unroll 1
        for (unsigned at = threadIdx.x; at < form.row_bytes / sizeof(uint4); at += blockDim.x)
            (&as<uint4>(codes_of_token(form, row)))[at] = {0, 0, 0, 0};
    if (form.coding != CODING_NVFP4)
        return;
#pragma unroll 1
    for (int row = tokens + blockIdx.x; row < ROUND_UP(tokens, MATRIX_BAND); row += tokens)
#pragma unroll 1
        for (int step = threadIdx.x; step < form.strip_count; step += blockDim.x)
            as<uint32_t>(strip_word(form, row, step)) = 0;
}

/* Calls `action` for each form that the input has. The compiler sees which codings each can be. */
template <class Action> DEVICE void for_forms(const Input &input, Action action) {
    Weights wide = input.wide, narrow = input.narrow;
    wide.coding = CODING_F16;
    narrow.coding = narrow.coding == CODING_FP8 ? CODING_FP8 : CODING_NVFP4;
    if (wide.codes)
        action(wide);
    if (narrow.codes)
        action(narrow);
}

/* Memory would stand idle from here until the decode GEMM's first loads, so this starts each of
 * its blocks' first unit on the way to the L2 cache. */
DEVICE void fetch_ahead(const Weights &weights, const Shares &shares) {
    constexpr int FETCH_BYTES = 64, FETCHES = RUN_BYTES / FETCH_BYTES;
#pragma unroll 1
    for (int block = blockIdx.x; block < shares.blocks; block += gridDim.x) {
        int unit = block * shares.per_block, band = unit / shares.per_band;
        if (weights.coding == CODING_BLOCKS) {
            int first = (unit - band * shares.per_band) * weights.superblock_strips;
            int count = min(weights.superblock_strips, weights.strip_count - first);
            const uint8_t *strips =
                weights.strips + strip_offset(&weights, band * MATRIX_BAND, first);
#pragma unroll 1
            for (int i = threadIdx.x; i < count * (STRIP_BYTES / FETCH_BYTES); i += blockDim.x)
                ptx::prefetch(strips + i * FETCH_BYTES);
            continue;
        }
#pragma unroll 1
        for (int i = threadIdx.x; i < MATRIX_BAND * FETCHES; i += blockDim.x) {
            int row = band * MATRIX_BAND + i / FETCHES;
            size_t byte = (unit - band * shares.per_band) * RUN_BYTES + i % FETCHES * FETCH_BYTES;
            if (row < weights.rows && byte < weights.row_bytes)
                ptx::prefetch(weights.codes + row * weights.row_bytes + byte);
        }
    }
}

template <class Source> struct PrepareArgs {
    Source source;
    Input input;
    int first, end;
};

template <class Source> DEVICE void prepare_token(const PrepareArgs<Source> &args) {
    const Input &input = args.input;
    TokenStats stats = args.first ? input.stats[blockIdx.x] : TokenStats{0, 0};
    for (int first = args.first; first < args.end; first += PART_COLUMNS) {
        int end = min(first + PART_COLUMNS, args.end), before = exponent_of(stats);
        if (first != args.first)
            __syncthreads(); /* the last part is written */
        stats = stats + gather_part(args.source, input.norm, first, end);
        int exponent = exponent_of(stats);
        for_forms(input, [&](const Weights &form) {
            if (exponent > before)
                shrink(form, first, power_of_two(max(before - exponent, -100)));
            float factor = power_of_two(top_exponent(form.coding) - exponent);
            if (form.coding == CODING_F16)
                write_f16(form, first, end, factor);
            else if (form.coding == CODING_FP8)
                write_fp8(form, first, end, factor);
            else
                write_nvfp4(form, first, end, factor);
        });
    }
    if (args.end < input.columns) {
        if (threadIdx.x == 0)
            input.stats[blockIdx.x] = stats;
        return;
    }
    float norm = input.norm ? inverse_rms(stats.squares, input.columns, input.epsilon) : 1;
    for_forms(input, [&](const Weights &form) {
        if (threadIdx.x == 0)
            form.row_scales[blockIdx.x] =
                norm * power_of_two(exponent_of(stats) - top_exponent(form.coding));
        zero_padding(form, input.tokens);
    });
}

/* Blocks after the tokens' only fetch ahead. */
template <class Source>
__global__ void __launch_bounds__(MAX_PREPARE_THREADS, 1) prepare_input(PrepareArgs<Source> args) {
    await_earlier_kernels();
    if ((int)blockIdx.x < args.input.tokens)
        prepare_token(args);
    fetch_ahead(args.input.weights, args.input.shares);
}

/* Of a kernel that calls prepare_token for so many columns. */
inline Launch shape_of_prepare(Gpu *gpu, const char *name, const Input &input, int all_columns) {
    int sm_count = gpu_info(gpu)->sm_count, columns = MIN(all_columns, PART_COLUMNS);
    /* With an SM to itself a token's block should be quick, and otherwise small. */
    int most = input.tokens <= MAX(sm_count, FEW_TOKENS) ? MAX_PREPARE_THREADS : 256;
    int turns = CEIL_DIV(columns / FOUR, most);
    int threads = ROUND_UP(CEIL_DIV(columns / FOUR, turns), WARP);
    size_t bytes = sizeof(Part::of_warp) + columns * sizeof(float);
    int blocks = MAX(input.tokens, MIN(sm_count, input.shares.blocks));
    return {name, {blocks, 1, 1}, threads, bytes};
}

/* Prepares columns [first, end) of every token. `first` is a multiple of STEP_COLUMNS. */
template <class Source>
void launch_prepare(Gpu *gpu, const char *name, const PrepareArgs<Source> &args) {
    launch(gpu, prepare_input<Source>,
           shape_of_prepare(gpu, name, args.input, args.end - args.first), args);
}

/* The whole result [tokens][width] of an operation: to `next` if there is one, else to `output`. */
template <class Source>
void launch_output(Gpu *gpu, const char *name, const Source &source, int tokens, int width,
                   float *output, const Input *next) {
    if (!next)
        return launch_store<Source>(gpu, name, tokens, {source, output, width, 0, width});
    REQUIRE(next->tokens == tokens && next->columns == width);
    launch_prepare<Source>(gpu, name, {source, *next, 0, width});
}
