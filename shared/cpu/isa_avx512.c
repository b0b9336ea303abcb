/* AVX-512 without VNNI: Skylake servers. */
#include "cpu/kernels.h"

#if defined(__x86_64__)
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")))
#include "cpu/kernels/avx512.h"

INLINE Shorts multiply_pairs(Words weights, Ints codes) {
    return (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)codes);
}

INLINE Ints add_pairs(Shorts x, int16_t factor) {
    return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(factor));
}

#include "cpu/kernels/byte_pairs.h"

#include "cpu/kernels/all.h"

const Kernels kernels_avx512 = KERNEL_TABLE("avx512", has_avx512);
#endif
