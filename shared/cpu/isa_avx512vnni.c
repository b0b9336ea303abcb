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

#define E4M3_GAIN 2

/* By sign and exponent field e: +-2^(14 + max(e, 1) - exponent). */
typedef __m512i E4m3Widener;

INLINE E4m3Widener e4m3_widener(int exponent) {
    __m256i fields = _mm256_setr_epi16(1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m256i powers = _mm256_srlv_epi16(
        _mm256_set1_epi16(1 << 14), _mm256_sub_epi16(_mm256_set1_epi16((short)exponent), fields));
    return _mm512_inserti64x4(_mm512_castsi256_si512(powers),
                              _mm256_sub_epi16((__m256i){0}, powers), 1);
}

/* Each short gets columns c and c + 16, in the order that unpacking wants. */
INLINE __m512i arrange_e4m3(const uint8_t *row) {
    const __m512i words = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const __m128i bytes = _mm_setr_epi8(0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15);
    return _mm512_shuffle_epi8(_mm512_permutexvar_epi32(words, (__m512i)load_words(row)),
                               _mm512_broadcast_i32x4(bytes));
}

/* A code is its significand, which lacks the leading 1 in a subnormal, times a power of two. */
INLINE void widen_e4m3_rows(const E4m3Widener *powers, const uint8_t *rows, int16_t (*pairs)[2]) {
    __m512i a = arrange_e4m3(rows), b = arrange_e4m3(rows + PIECE);
    EACH(half, 2) {
        UnsignedShorts codes =
            (UnsignedShorts)(half ? _mm512_unpackhi_epi16(a, b) : _mm512_unpacklo_epi16(a, b));
        UnsignedShorts both = (UnsignedShorts)_mm512_min_epu8((__m512i)(codes & 0x7F7F),
                                                              (__m512i)((codes & 0x0707) | 0x0808));
        const UnsignedShorts significands[] = {both << 10, (both & 0xFF00) << 2};
        EACH(byte, 2) {
            __m512i power = _mm512_permutexvar_epi16((__m512i)(codes >> (byte ? 11 : 3)), *powers);
            _mm512_storeu_si512(pairs[(2 * half + byte) * LANES],
                                _mm512_mulhrs_epi16((__m512i)significands[byte], power));
        }
    }
}

#define HAS_SHORT_ATTENTION
#define HAS_TILE_PAIRS
#include "cpu/kernels/nvfp4_dots.h"

#include "cpu/kernels/integer_steps.h"

#include "cpu/kernels/all.h"

const Kernels kernels_avx512vnni = KERNEL_TABLE("avx512vnni", has_vnni);
#endif
