/* Included ahead of cpu/isa_avx512vnni.c, this lets an AVX-512 CPU without VNNI run that file's
 * kernels: VPDPBUSD and VPDPWSSD become older instructions with the same result. */
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>

/* Each lane gains the four products of its unsigned bytes in `u` and its signed bytes in `s`. */
__attribute__((target("avx512bw"))) static inline __m512i soft_dpbusd(__m512i sum, __m512i u,
                                                                      __m512i s) {
    __m512i even = _mm512_madd_epi16(_mm512_and_si512(u, _mm512_set1_epi16(0xFF)),
                                     _mm512_srai_epi16(_mm512_slli_epi16(s, 8), 8));
    __m512i odd = _mm512_madd_epi16(_mm512_srli_epi16(u, 8), _mm512_srai_epi16(s, 8));
    return _mm512_add_epi32(sum, _mm512_add_epi32(even, odd));
}

#define _mm512_dpbusd_epi32 soft_dpbusd
#define _mm512_dpwssd_epi32(sum, a, b) _mm512_add_epi32(sum, _mm512_madd_epi16(a, b))
#define __builtin_cpu_supports(feature) __builtin_cpu_supports("avx512bw")
#endif
