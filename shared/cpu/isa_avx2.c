/* AVX2 with FMA and F16C: Haswell, Zen and later. */
#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define REGISTERS 16
#include "cpu/kernels/vector.h"

static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

INLINE Floats fused(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE Floats larger(Floats a, Floats b) {
    return _mm256_max_ps(a, b);
}

INLINE float lane_sum(Floats x) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

INLINE float lane_max(Floats x) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return MAX(half[0], half[1]);
}

INLINE Floats load_f16(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

INLINE Floats load_bf16(const uint16_t *from) {
    return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)) << 16);
}

INLINE Floats load_e4m3(const uint8_t *from) {
    Halves extended = (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)from));
    return _mm256_cvtph_ps((__m128i)(extended << 7 & E4M3_IN_F16));
}

INLINE void store_low_bytes(int8_t *to, Words x) {
    __m256i bytes = (__m256i)(x & 0xFF);
    __m128i shorts =
        _mm_packus_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
    _mm_storel_epi64((void *)to, _mm_packus_epi16(shorts, shorts));
}

INLINE Words fp4_to_bytes(Words codes) {
    return (Words)_mm256_shuffle_epi8(_mm256_setr_epi8(FP4_BYTES, FP4_BYTES), (__m256i)codes);
}

INLINE Shorts multiply_pairs(Words weights, Ints codes) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)codes);
}

INLINE Ints add_pairs(Shorts x, int16_t factor) {
    return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(factor));
}

#include "cpu/kernels/byte_pairs.h"

#include "cpu/kernels/all.h"

const Kernels kernels_avx2 = KERNEL_TABLE("avx2", has_avx2);
#endif
