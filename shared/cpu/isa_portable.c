/* The compiler's generic 128-bit vectors: any CPU. */
#define TARGET
#define LANES 4
#define REGISTERS 16
#include "cpu/kernels/vector.h"

static bool always(void) {
    return true;
}

INLINE Floats fused(Floats a, Floats b, Floats c) {
    return a * b + c;
}

INLINE Floats larger(Floats a, Floats b) {
    Ints above = a > b;
    return (Floats)((above & (Ints)a) | (~above & (Ints)b));
}

INLINE float lane_sum(Floats x) {
    return (x[0] + x[2]) + (x[1] + x[3]);
}

INLINE float lane_max(Floats x) {
    return MAX(MAX(x[0], x[2]), MAX(x[1], x[3]));
}

INLINE Floats widen_f16(Words codes) {
    Words rest = codes & 0x7FFF, is_subnormal = (Words)(rest < 0x400);
    Words normal = (rest << 13) + ((127 - 15) << 23);
    Words subnormal = (Words)(to_floats((Ints)rest) * 0x1p-24f);
    return (Floats)((is_subnormal & subnormal) | (~is_subnormal & normal) | codes >> 15 << 31);
}

INLINE Floats load_f16(const uint16_t *from) {
    return widen_f16((Words){from[0], from[1], from[2], from[3]});
}

INLINE Floats load_bf16(const uint16_t *from) {
    return (Floats)((Words){from[0], from[1], from[2], from[3]} << 16);
}

INLINE Floats load_e4m3(const uint8_t *from) {
    Words codes = {from[0], from[1], from[2], from[3]};
    return widen_f16((codes & 0x80) << 8 | (codes & 0x7F) << 7);
}

INLINE void store_low_bytes(int8_t *to, Words x) {
    for (int i = 0; i < LANES; i++)
        to[i] = (int8_t)x[i];
}

typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));

/* Doubled, the magnitudes 0 1 2 3 4 6 8 12 rise by 1, from code 5 by 2, and at code 7 by 4. */
INLINE Words fp4_to_bytes(Words codes) {
    Bytes code = (Bytes)codes & 7, negative = (Bytes)((Bytes)codes > 7);
    Bytes doubled = code + ((code - 4) & (Bytes)(code > 4)) + (2 & (Bytes)(code == 7));
    return (Words)(NVFP4_BIAS + ((doubled ^ negative) - negative));
}

#if defined(__x86_64__) /* SSE2 has no shuffle of bytes, and makes a long job of it */
#define SHUFFLE static __attribute__((noinline))
#else
#define SHUFFLE INLINE
#endif

SHUFFLE Words look_up_bytes(Words x, uint64_t low, uint64_t high) {
    Bytes table = (Bytes)(uint64_t __attribute__((vector_size(16)))){low, high}, found;
#if defined(__clang__)
    for (int i = 0; i < 4 * LANES; i++)
        found[i] = table[((Bytes)x)[i]];
#else
    found = __builtin_shuffle(table, (Bytes)x);
#endif
    return (Words)found;
}

INLINE Words look_up_halves(const uint16_t *table, Words x) {
    return (Words){table[x[0]], table[x[1]], table[x[2]], table[x[3]]};
}

/* The products of a lane's even bytes, and of its odd ones. Each fits 16 bits. */
INLINE void multiply_bytes(Words weights, const int8_t *codes, Shorts *even, Shorts *odd) {
    Words both = (Words)splat_codes(codes);
    *even = (Shorts)(weights & 0x00FF00FF) * ((Shorts)(both << 8) >> 8);
    *odd = (Shorts)(weights >> 8 & 0x00FF00FF) * ((Shorts)both >> 8);
}

INLINE Ints add_pairs(Shorts x) {
    return ((Ints)((Words)x << 16) >> 16) + ((Ints)x >> 16);
}

INLINE Ints dot_bytes(Ints start, const Words *w, int count, int largest, const int8_t *codes) {
    Shorts sum = {0};
    UNROLL for (int j = 0; j < count; j++, codes += 4) {
        Shorts even, odd;
        multiply_bytes(w[j], codes, &even, &odd);
        if (!pairs_in_short(largest)) {
            start += add_pairs(even) + add_pairs(odd);
            continue;
        }
        sum += even + odd;
        if ((j + 1) % pairs_in_short(largest) == 0 || j + 1 == count) {
            start += add_pairs(sum);
            sum = (Shorts){0};
        }
    }
    return start;
}

#include "cpu/kernels/nvfp4_dots.h"

#include "cpu/kernels/integer_steps.h"

#include "cpu/kernels/all.h"

const Kernels kernels_portable = KERNEL_TABLE("portable", always);
