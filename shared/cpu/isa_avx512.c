/* AVX-512 without VNNI: Skylake servers. */
#include "cpu/kernels/kernels.h"

#if defined(__x86_64__)
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")))
#include "cpu/kernels/avx512.h"

INLINE Words shuffle_bytes(Words x, Words indices) {
    return (Words)_mm512_shuffle_epi8((__m512i)x, (__m512i)indices);
}

INLINE Shorts multiply_pairs(Words weights, Ints codes) {
    return (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)codes);
}

INLINE Ints multiply_shorts(Shorts a, Shorts b) {
    return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

INLINE UnsignedShorts high_products(UnsignedShorts a, UnsignedShorts b) {
    return (UnsignedShorts)_mm512_mulhi_epu16((__m512i)a, (__m512i)b);
}

INLINE UnsignedShorts load_bytes(const uint8_t *from) {
    return (UnsignedShorts)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)from));
}

/* Attention stays in floats: integers need an addition too, which shares the multipliers' ports. */
#include "cpu/kernels/x86_k_quants.h"
#include "cpu/kernels/x86_q8.h"

INLINE void arrange_input(Format format, const FormatInfo *info, QuantBlock *x) {
    (void)info;
    if (format == FORMAT_NVFP4)
        arrange_for_nvfp4(x);
    else if (format == FORMAT_Q6_K)
        arrange_for_q6_k(x);
}

#define HAS_ARRANGE_INPUT
#define RETURN_OWN_STEP(NAME, ...) RETURN_K_STEP(FORMAT_##NAME)
#include "cpu/kernels/integer_steps.h"

#include "cpu/kernels/all.h"

const Kernels kernels_avx512 = KERNEL_TABLE("avx512", has_avx512);
#endif
