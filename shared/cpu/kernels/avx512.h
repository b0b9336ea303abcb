/* The AVX-512 primitives, but for the byte products. */
#pragma once

#include <immintrin.h>

#define LANES 16
#define REGISTERS 32
#include "cpu/kernels/vector.h"

static inline bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

INLINE Floats fused(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE Floats larger(Floats a, Floats b) {
    return _mm512_max_ps(a, b);
}

INLINE float lane_sum(Floats x) {
    return _mm512_reduce_add_ps(x);
}

INLINE float lane_max(Floats x) {
    return _mm512_reduce_max_ps(x);
}

INLINE Floats load_f16(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

INLINE Floats load_bf16(const uint16_t *from) {
    return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
}

INLINE Floats load_e4m3(const uint8_t *from) {
    Halves extended = (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)from));
    return _mm512_cvtph_ps((__m256i)(extended << 7 & E4M3_IN_F16));
}

INLINE void store_low_bytes(int8_t *to, Words x) {
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)x));
}

INLINE Words fp4_to_bytes(Words codes) {
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_setr_epi8(FP4_BYTES)),
                                      (__m512i)codes);
}

INLINE Floats widen_f16(Words x) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)x));
}

INLINE Words look_up_bytes(Words x, uint64_t low, uint64_t high) {
    __m512i table = _mm512_set4_epi64((int64_t)high, (int64_t)low, (int64_t)high, (int64_t)low);
    return (Words)_mm512_shuffle_epi8(table, (__m512i)x);
}

INLINE Words look_up_halves(const uint16_t *table, Words x) {
    return (Words)_mm512_i32gather_epi32((__m512i)x, table, sizeof *table) & 0xFFFF;
}
