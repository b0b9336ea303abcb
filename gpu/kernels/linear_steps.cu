/* What comes before and after a GEMM: preparing its input, expanding its weights for cuBLASLt,
 * and finishing cuBLASLt's sums. */
#include "gpu/kernels/finish.cuh"

namespace {

constexpr int EXPAND_THREADS = 128;

struct ExpandArgs {
    Weights weights;
    int first_row;
    uint16_t *expanded;
};

/* A block for each row. A thread starts all the loads of a turn before it uses any. */
template <Coding CODING> __global__ void expand(ExpandArgs args) {
    await_earlier_kernels();
    constexpr int AT_ONCE = 5, STRIDE = EXPAND_THREADS * SPAN_COLUMNS;
    const Weights &weights = args.weights;
    int row = args.first_row + blockIdx.x;
    uint16_t *expanded = args.expanded + (size_t)blockIdx.x * weights.columns;
    for (int at = threadIdx.x * SPAN_COLUMNS; at < weights.columns; at += AT_ONCE * STRIDE) {
        SpanCodes<CODING> codes[AT_ONCE];
        Half2 scales[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int column = min(at + i * STRIDE, weights.columns - SPAN_COLUMNS);
            codes[i] = span_codes<CODING>(weights, row, column);
            scales[i] = span_scale<CODING>(weights, row, column);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (at + i * STRIDE < weights.columns)
                as<Span>(expanded + at + i * STRIDE) =
                    widen_span<CODING, false>(codes[i].words, scales[i]);
    }
}

/* A reader, as finish.cuh has them. */
template <Format FORMAT> struct LibrarySums : Sums {
    DEVICE float4 load(size_t at) const {
        if constexpr (FORMAT == FORMAT_F32)
            return as<float4>((const float *)values + at);
        uint2 pairs = as<uint2>((const uint16_t *)values + at);
        return {__uint_as_float(pairs.x << 16), __uint_as_float(pairs.x & 0xFFFF0000),
                __uint_as_float(pairs.y << 16), __uint_as_float(pairs.y & 0xFFFF0000)};
    }

    template <int COUNT> DEVICE void read(int token, int row, float4 (&y)[COUNT]) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++, row += GATE_GROUP) {
            size_t at = (size_t)token * stride + (row - first_row);
            size_t part = (size_t)ROUND_UP(tokens, TOKEN_UNIT) * stride;
            float4 sum = load(at);
#pragma unroll
            for (int term = 1; term < MAX_TERMS; term++)
                if (FORMAT == FORMAT_BF16 && term < terms)
                    sum = sum + load(at + term * part) *
                                    (terms == term_count(FORMAT_FP8) ? 1.0f / FP8_TERM_GAIN : 1);
            y[i] = sum * as<float4>(row_scales + row) * token_scales[token];
        }
    }
};

template <class Reader>
void finish(Gpu *gpu, const LinearOp &op, const Sums &sums, const Input *next) {
    int fold = op.mode == LINEAR_SWIGLU ? 2 : 1;
    int first = sums.first_row / fold, end = (sums.first_row + sums.rows) / fold;
    using Source = Finished<Reader>;
    Source source = {{sums}, epilogue_of(&op), next && op.mode == LINEAR_ADD};
    if (next)
        launch_prepare<Source>(gpu, "linear: finish and prepare", {source, *next, first, end});
    else
        launch_store<Source>(gpu, "linear: finish", op.rows,
                             {source, op.output, linear_stride(&op), first, end});
}

} // namespace

void launch_narrow(Gpu *gpu, const float *values, const Input *input) {
    launch_prepare<PlainRows>(gpu, "linear: prepare",
                              {{values, input->columns}, *input, 0, input->columns});
}

void launch_expand(Gpu *gpu, const Weights *weights, int first_row, int rows, uint16_t *expanded) {
    REQUIRE(weights->coding != CODING_F16);
    if (weights->coding == CODING_BLOCKS)
        return launch_expand_blocks(gpu, weights, first_row, rows, expanded);
    launch(gpu,
           weights->coding == CODING_Q8          ? expand<CODING_Q8>
           : weights->coding == CODING_FP8       ? expand<CODING_FP8>
           : weights->coding == CODING_FP8_BLOCK ? expand<CODING_FP8_BLOCK>
                                                 : expand<CODING_NVFP4>,
           {"linear: expand", {rows, 1, 1}, EXPAND_THREADS, 0}, {*weights, first_row, expanded});
}

void launch_finish(Gpu *gpu, const LinearOp *op, const Sums *sums, const Input *next) {
    if (sums->format == FORMAT_F32)
        finish<LibrarySums<FORMAT_F32>>(gpu, *op, *sums, next);
    else
        finish<LibrarySums<FORMAT_BF16>>(gpu, *op, *sums, next);
}
