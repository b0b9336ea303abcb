/* AVX-512 with VNNI: Cascade Lake, Zen 4 and later. */
#include "cpu/kernels/kernels.h"

#if defined(__x86_64__)
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")))
#include "cpu/kernels/avx512.h"

static bool has_vnni(void) {
    return has_avx512() && __builtin_cpu_supports("avx512vnni");
}

INLINE Ints dot_bytes(Ints start, const Words *w, int count, int largest, const int8_t *codes) {
    (void)largest;
    UNROLL for (int j = 0; j < count; j++, codes += 4) start =
        (Ints)_mm512_dpbusd_epi32((__m512i)start, (__m512i)w[j], (__m512i)splat_codes(codes));
    return start;
}

INLINE Ints dot_shorts(Ints start, Shorts a, Shorts b) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)start, (__m512i)a, (__m512i)b);
}

INLINE Words larger_bytes(Words a, Words b) {
    return (Words)_mm512_max_epu8((__m512i)a, (__m512i)b);
}

INLINE Shorts round_to_shorts(Floats a, Floats b) {
    __m512i packed = _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
    return (Shorts)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed);
}

INLINE float widen_to_pairs(const uint8_t *piece, const uint8_t *next, int exponent,
                            SegmentScratch *scratch) {
    Floats factor = splat((float)(E4M3_SHRINK << (18 - exponent)));
    for (size_t k = 0; k < PIECE; k += 2) {
        __builtin_prefetch(next + k * PIECE);
        __builtin_prefetch(next + (k + 1) * PIECE);
        UNROLL for (size_t column = 0; column < PIECE; column += LANES) {
            const uint8_t *even = piece + k * PIECE + column;
            Words a = (Words)fused(load_e4m3(even), factor, splat(ROUNDER));
            Words b = (Words)fused(load_e4m3(even + PIECE), factor, splat(ROUNDER));
            Words pairs = (a & 0xFFFF) | b << 16;
            memcpy(scratch->pairs[k / 2][column], &pairs, sizeof pairs);
        }
    }
    return 1;
}

#define HAS_SHORT_ATTENTION
#define HAS_TILE_PAIRS
#include "cpu/kernels/nvfp4_dots.h"

#include "cpu/kernels/all.h"

const Kernels kernels_avx512vnni = KERNEL_TABLE("avx512vnni", has_vnni);
#endif
