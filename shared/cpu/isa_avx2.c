/* AVX2 with FMA and F16C: Haswell, Zen and later. */
#include "cpu/kernels/kernels.h"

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

INLINE Floats widen_f16(Words x) {
    __m256i low = (__m256i)(x & 0xFFFF);
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE Words look_up_bytes(Words x, uint64_t low, uint64_t high) {
    __m256i table = _mm256_set_epi64x((int64_t)high, (int64_t)low, (int64_t)high, (int64_t)low);
    return (Words)_mm256_shuffle_epi8(table, (__m256i)x);
}

INLINE Words look_up_halves(const uint16_t *table, Words x) {
    return (Words)_mm256_i32gather_epi32((const void *)table, (__m256i)x, sizeof *table) & 0xFFFF;
}

INLINE Words shuffle_bytes(Words x, Words indices) {
    return (Words)_mm256_shuffle_epi8((__m256i)x, (__m256i)indices);
}

INLINE Shorts multiply_pairs(Words weights, Ints codes) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)codes);
}

INLINE Ints multiply_shorts(Shorts a, Shorts b) {
    return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

INLINE Ints dot_shorts(Ints start, Shorts a, Shorts b) {
    return start + multiply_shorts(a, b);
}

INLINE UnsignedShorts high_products(UnsignedShorts a, UnsignedShorts b) {
    return (UnsignedShorts)_mm256_mulhi_epu16((__m256i)a, (__m256i)b);
}

INLINE UnsignedShorts load_bytes(const uint8_t *from) {
    return (UnsignedShorts)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)from));
}

INLINE Words larger_bytes(Words a, Words b) {
    return (Words)_mm256_max_epu8((__m256i)a, (__m256i)b);
}

INLINE Shorts round_to_shorts(Floats a, Floats b) {
    __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
    return (Shorts)_mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0));
}

/* 32 codes become 32 shorts: each a signed significand times a power of two that its exponent looks
 * up. The powers are negative, because 2^15 is no short and -2^15 is. */
INLINE void widen_codes(__m256i codes, const __m256i powers[2], __m256i *out) {
    const __m256i bases = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 0, 8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112));
    __m256i exponents = (__m256i)((Words)codes >> 3 & LOW_NIBBLES);
    __m256i magnitudes =
        _mm256_sub_epi8(codes & _mm256_set1_epi8(0x7F), _mm256_shuffle_epi8(bases, exponents));
    __m256i significands = _mm256_sign_epi8(magnitudes, codes), zero = {0};
    __m256i low = _mm256_shuffle_epi8(powers[0], exponents);
    __m256i high = _mm256_shuffle_epi8(powers[1], exponents);
    _mm256_storeu_si256(out, _mm256_mulhrs_epi16(_mm256_unpacklo_epi8(zero, significands),
                                                 _mm256_unpacklo_epi8(low, high)));
    _mm256_storeu_si256(out + 1, _mm256_mulhrs_epi16(_mm256_unpackhi_epi8(zero, significands),
                                                     _mm256_unpackhi_epi8(low, high)));
}

#define E4M3_GAIN (-1)

typedef struct {
    __m256i powers[2]; /* by exponent field e: the two bytes of -2^(15 + max(e, 1) - exponent) */
} E4m3Widener;

INLINE E4m3Widener e4m3_widener(int exponent) {
    __m256i shifts = _mm256_broadcastsi128_si256(
        _mm_add_epi8(_mm_setr_epi8(1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15),
                     _mm_set1_epi8((char)(15 - exponent))));
    const uint64_t minus_powers = 0x80C0E0F0F8FCFEFF;
    return (E4m3Widener){{(__m256i)look_up_bytes((Words)shifts, minus_powers, 0),
                          (__m256i)look_up_bytes((Words)shifts, UINT64_MAX, minus_powers)}};
}

INLINE void widen_e4m3_rows(const E4m3Widener *widener, const uint8_t *rows, int16_t (*pairs)[2]) {
    const __m256i spread = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7); /* unpacking undoes it */
    UNROLL for (size_t column = 0; column < PIECE; column += 32) {
        __m256i a = _mm256_permutevar8x32_epi32((__m256i)load_words(rows + column), spread);
        __m256i b = _mm256_permutevar8x32_epi32((__m256i)load_words(rows + PIECE + column), spread);
        __m256i *out = (void *)pairs[column];
        widen_codes(_mm256_unpacklo_epi8(a, b), widener->powers, out);
        widen_codes(_mm256_unpackhi_epi8(a, b), widener->powers, out + 2);
    }
}

#define HAS_SHORT_ATTENTION
#include "cpu/kernels/x86_k_quants.h"
#include "cpu/kernels/x86_q8.h"
#include "cpu/kernels/x86_small_codes.h"

INLINE void arrange_input(Format format, const FormatInfo *info, QuantBlock *x) {
    if (format == FORMAT_NVFP4)
        arrange_for_nvfp4(x);
    else if (format == FORMAT_Q6_K)
        arrange_for_q6_k(x);
    else if (has_small_codes(info->bias, info->largest, info->span))
        arrange_for_small_codes(x, info->bias);
}

#define HAS_ARRANGE_INPUT
#define RETURN_OWN_STEP(NAME, ...)                                                                 \
    RETURN_K_STEP(FORMAT_##NAME);                                                                  \
    RETURN_SMALL_STEP(NAME, __VA_ARGS__)
#include "cpu/kernels/integer_steps.h"

#include "cpu/kernels/all.h"

const Kernels kernels_avx2 = KERNEL_TABLE("avx2", has_avx2);
#endif
