/* Embedding and the norm: a block for each row. */
#include "gpu/kernels/formats.cuh"

namespace {

constexpr int THREADS = 256;

struct EmbedArgs {
    Weights table;
    const Row *rows;
    float *output;
};

template <Coding CODING> __global__ void embed(EmbedArgs args) {
    const Weights &table = args.table;
    int token = args.rows[blockIdx.x].token;
    float *output = args.output + (size_t)blockIdx.x * table.columns;
    for (int at = threadIdx.x; at < table.columns / SPAN_COLUMNS; at += THREADS) {
        Span span = load_codes<CODING>(span_codes<CODING>(table, token, at));
        Half2 block_scale = load_block_scale<CODING>(span_scale_word(table, token, at), at % QUAD);
        float scale = ptx::half_to_float((uint16_t)block_scale) * table.row_scales[token];
#pragma unroll
        for (int i = 0; i < SPAN_COLUMNS / 2; i++)
            as<float2>(output + at * SPAN_COLUMNS +
                       2 * i) = {ptx::half_to_float((uint16_t)span.pairs[i]) * scale,
                                 ptx::half_to_float((uint16_t)(span.pairs[i] >> 16)) * scale};
    }
}

__global__ void normalize(NormOp op) {
    const float *input =
        op.input + (size_t)(op.gather ? op.gather[blockIdx.x] : blockIdx.x) * op.width;
    float *output = op.output + (size_t)blockIdx.x * op.output_stride;
    float squares = 0;
    for (int i = 4 * threadIdx.x; op.weight && i < op.width; i += 4 * THREADS)
        squares += dot(as<float4>(input + i), as<float4>(input + i));
    float scale = inverse_rms(reduce_block<Sum>(squares), op.width, op.epsilon);
    for (int i = 4 * threadIdx.x; i < op.width; i += 4 * THREADS) {
        float4 x = as<float4>(input + i);
        as<float4>(output + i) = op.weight ? x * scale * as<float4>(op.weight + i) : x;
    }
}

} // namespace

void launch_embed(Gpu *gpu, const EmbedOp *op) {
    void (*const kernels[])(EmbedArgs) = {embed<CODING_F16>, embed<CODING_Q8>, embed<CODING_NVFP4>};
    EmbedArgs args = {weights_of(&op->table), op->batch->rows, op->output};
    launch(gpu, kernels[args.table.coding], {"embed", {op->batch->row_count, 1, 1}, THREADS, 0},
           args);
}

void launch_norm(Gpu *gpu, const NormOp *op) {
    launch(gpu, normalize, {"norm", {op->rows, 1, 1}, THREADS, sizeof(BlockReduction)}, *op);
}

const void *some_kernel(void) {
    return ptx::kernel_address(normalize);
}
