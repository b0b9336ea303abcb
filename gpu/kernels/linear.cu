/* The decode GEMM and the tiled one, for row-major codes. */
#include "gpu/kernels/decode.cuh"
#include "gpu/kernels/tiled.cuh"

using namespace decode;

template <int TILES> using Q8 = StageFor<CODING_Q8, TILES>;
template <int TILES> using Fp8Block = StageFor<CODING_FP8_BLOCK, TILES, false>;
/* Unless NATIVE, the same bits without the conversions that only some devices have. */
template <int TILES, bool NATIVE = true> using Fp8 = StageFor<CODING_FP8, TILES, NATIVE>;
template <int TILES, bool NATIVE = true> using Nvfp4 = StageFor<CODING_NVFP4, TILES, NATIVE>;

/* With the first kernel that serves. Only 4-bit weights come fast enough for an idle tile to cost
 * time, so they have the most sizes. */
void launch_decode_gemms(Gpu *gpu, const DecodeLaunch *gemms, GemmGroup group) {
    REQUIRE(gemms->gemms->input.coding == CODING_F16);
    if (group > GEMM_OF_ROWS)
        return launch_block_gemms(gpu, gemms, group);
    bool is_launched =
        try_launch<Nvfp4<1>>(gpu, *gemms) ||
        try_launch<Nvfp4<2>, Nvfp4<2, false>, Fp8<2>, Fp8Block<2>, Q8<2>, Floats<2>>(gpu, *gemms) ||
        try_launch<Nvfp4<4>, Fp8<4>, Q8<4>, Floats<4>>(gpu, *gemms) ||
        try_launch<Nvfp4<6>>(gpu, *gemms) ||
        try_launch<Nvfp4<8>, Nvfp4<8, false>, Fp8<8>, Fp8<8, false>, Fp8Block<8>, Q8<8>, Floats<8>>(
            gpu, *gemms);
    REQUIRE(is_launched);
}

/* A weight of 8 bits leaves time to convert it in software. */
void launch_tiled_gemm(Gpu *gpu, const TiledGemm *gemm, bool native) {
    Coding coding = gemm->weights.coding;
    if (coding == CODING_BLOCKS)
        launch_tiled_blocks(gpu, gemm);
    else if (coding == CODING_F16)
        launch_tiled<Floats<8>>(gpu, *gemm);
    else if (coding == CODING_Q8)
        launch_tiled<Q8<8>>(gpu, *gemm);
    else if (coding == CODING_FP8)
        launch_tiled<Fp8<8, false>>(gpu, *gemm);
    else if (coding == CODING_FP8_BLOCK)
        launch_tiled<Fp8Block<8>>(gpu, *gemm);
    else if (native)
        launch_tiled<Nvfp4<2>, Nvfp4<8>, Nvfp4<12>>(gpu, *gemm);
    else
        launch_tiled<Nvfp4<8, false>>(gpu, *gemm);
}
