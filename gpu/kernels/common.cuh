/* What every kernel file uses: launching, reductions in a fixed order, and the copy pipeline. */
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpu/kernels/ptx.cuh"

extern "C" {
#include "base/memory.h"
#include "gpu/kernels/kernels.h"
}

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32, QUAD = 4, MAX_WARPS = 8;
constexpr size_t MAX_SHARED_BYTES = 99 << 10; /* a block's limit on sm_86, sm_120 and sm_121 */
constexpr float LOG2_E = 1.442695041f;

template <class Args> void launch(Gpu *gpu, void (*kernel)(Args), const Launch &shape, Args args) {
    gpu_launch(gpu, &shape, ptx::kernel_address(kernel), &args);
}

/* From sm_90 a kernel starts while the one before still runs. So every thread must call this, with
 * nothing before it but arithmetic and ptx::prefetch of weights. It returns once all earlier work
 * is done and visible, and lets the next kernel start as far as its own call. */
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900 || !defined(__CUDACC__) /* or the emulator */
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
#endif
}

template <class T> T *scratch(Gpu *gpu, Scratch which, size_t count) {
    return static_cast<T *>(gpu_scratch(gpu, which, count * sizeof(T)));
}

/* An operation as a kernel takes it: the batch, which the host holds, comes by value. */
template <class Op> struct Batched : Op {
    Batch batch;
    explicit Batched(const Op &op) : Op(op), batch(*op.batch) {
        Op::batch = nullptr;
    }
};

template <class T> DEVICE T &shared() {
    static_assert(sizeof(T) <= MAX_SHARED_BYTES);
    return *static_cast<T *>(ptx::shared_memory());
}

/* Reads or writes memory as another type, which it must be aligned for. */
template <class T> DEVICE T &as(void *pointer) {
    return *static_cast<T *>(pointer);
}

template <class T> DEVICE const T &as(const void *pointer) {
    return *static_cast<const T *>(pointer);
}

DEVICE int lane_index() {
    return threadIdx.x % WARP;
}

DEVICE int warp_index() {
    return threadIdx.x / WARP;
}

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Largest {
    template <class T> DEVICE T operator()(T a, T b) const {
        return a > b ? a : b;
    }
};

/* Over each LANES neighbouring lanes, or every STRIDEth of them, which all get the result. The
 * whole warp must call it. */
template <int LANES, class Combine, int STRIDE = 1, class T> DEVICE T reduce_lanes(T value) {
#pragma unroll
    for (int distance = STRIDE; distance < LANES; distance *= 2)
        value = Combine()(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
    return value;
}

struct BlockReduction {
    uint64_t of_warp[MAX_WARPS];
};

/* Over the block, whose shared memory is a BlockReduction. */
template <class Combine, class T> DEVICE T reduce_block(T value) {
    T *of_warp = reinterpret_cast<T *>(shared<BlockReduction>().of_warp);
    value = reduce_lanes<WARP, Combine>(value);
    if (lane_index() == 0)
        of_warp[warp_index()] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < (int)blockDim.x / WARP; warp++)
        value = Combine()(value, of_warp[warp]);
    __syncthreads(); /* before the next reduction writes */
    return value;
}

/* Takes items [first, end) through a ring of STAGES buffers in shared memory. load(item, buffer)
 * starts a thread's share of the copies, and use(item, buffer) runs once all have arrived. */
template <int STAGES, class Stage, class Load, class Use>
DEVICE void pipeline(int first, int end, Load load, Use use) {
    Stage *ring = shared<Stage[STAGES]>();
#pragma unroll 1
    for (int ahead = 0; ahead < end - first + STAGES - 1; ahead++) {
        int current = ahead - (STAGES - 1);
        if (current >= 0) {
            ptx::wait_for_copies<STAGES - 2>();
            __syncthreads(); /* `current` is whole, and all are done with the item before */
        }
        if (first + ahead < end)
            load(first + ahead, ring[ahead % STAGES]);
        ptx::commit_copies();
        if (current >= 0)
            use(first + current, ring[current % STAGES]);
    }
}

/* Where part `index` of `parts` nearly equal ones starts, among `count` items. */
DEVICE int part_start(int count, int parts, int index) {
    return count * index / parts;
}

DEVICE float sigmoid(float x) {
    return ptx::quick_inverse(1 + ptx::quick_exp2(-LOG2_E * x));
}

DEVICE float silu(float x) {
    return x * sigmoid(x);
}

DEVICE float inverse_rms(float sum_of_squares, int count, float epsilon) {
    return rsqrtf(sum_of_squares / count + epsilon);
}

DEVICE float dot(float4 a, float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

DEVICE float4 operator*(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

DEVICE float4 operator*(float4 a, float b) {
    return {a.x * b, a.y * b, a.z * b, a.w * b};
}

DEVICE float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

DEVICE float4 sigmoid(float4 x) {
    return {sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)};
}

DEVICE float4 silu(float4 x) {
    return x * sigmoid(x);
}

/* f of each pair of elements, with only one copy of its code. */
template <class Function> DEVICE float4 each_of(float4 a, float4 b, Function f) {
#pragma unroll 1
    for (int i = 0; i < 4; i++) {
        a = {a.y, a.z, a.w, f(a.x, b.x)};
        b = {b.y, b.z, b.w, 0};
    }
    return a;
}

/* SiLU is the common case, and has the quick instructions. */
DEVICE float4 glu_of(Glu glu, float4 gate, float4 up) {
    if (glu.kind == GLU_SILU)
        return silu(gate) * up;
    return each_of(gate, up, [&](float x, float y) { return glu_of(glu, x, y); });
}

/* Where gate and up alternate, the gate's row for a column of the result. */
DEVICE int gate_row(unsigned column) {
    return 2 * column - column % GATE_GROUP;
}

/* Four F16 numbers, saturating. */
DEVICE uint2 halves_of(float4 x) {
    return {ptx::finite_half2_from(x.x, x.y), ptx::finite_half2_from(x.z, x.w)};
}

DEVICE float4 floats_of(uint2 halves) {
    return {ptx::half_to_float((uint16_t)halves.x), ptx::half_to_float(halves.x >> 16),
            ptx::half_to_float((uint16_t)halves.y), ptx::half_to_float(halves.y >> 16)};
}
