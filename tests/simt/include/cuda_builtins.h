/* What nvcc gives every .cu file, for a host compiler. */
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(8) float2 {
    float x, y;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

/* Threads that meet must do so at the same line. */
void __syncthreads(int line = __builtin_LINE());
int __syncthreads_or(int predicate, int line = __builtin_LINE());
void __syncwarp(int line = __builtin_LINE());
int __any_sync(unsigned lanes, int predicate, int line = __builtin_LINE());

void cudaGridDependencySynchronize();
inline void cudaTriggerProgrammaticLaunchCompletion() {}

namespace simt {

uint64_t shuffle_xor(unsigned lanes, uint64_t bits, int distance, int line);

template <class To, class From> To bits_as(From from) {
    To to = {};
    memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

} // namespace simt

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance, int line = __builtin_LINE()) {
    static_assert(sizeof(T) <= sizeof(uint64_t));
    return simt::bits_as<T>(
        simt::shuffle_xor(lanes, simt::bits_as<uint64_t>(value), distance, line));
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    auto pick = [&](int i) {
        return (uint32_t)(bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
    };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

/* Threads take turns only where they meet. */
inline int atomicAdd(int *counter, int step) {
    return (*counter += step) - step;
}

inline unsigned atomicInc(unsigned *counter, unsigned most) {
    unsigned old = *counter;
    *counter = old >= most ? 0 : old + 1;
    return old;
}

inline void __threadfence() {}

inline int __clzll(long long bits) {
    return bits ? __builtin_clzll(bits) : 64;
}

inline uint32_t __float_as_uint(float value) {
    return simt::bits_as<uint32_t>(value);
}

inline float __uint_as_float(uint32_t bits) {
    return simt::bits_as<float>(bits);
}

inline float rsqrtf(float value) {
    return 1 / sqrtf(value);
}

inline int min(int a, int b) {
    return a < b ? a : b;
}

inline int max(int a, int b) {
    return a > b ? a : b;
}
