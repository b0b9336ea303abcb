/* Vector types for the kernels. The including file defines LANES and TARGET first, and after this
 * the primitives that kernels/all.h lists. */
#pragma once

#include "base/floats.h"
#include "base/memory.h"
#include "cpu/kernels.h"

#define KERNEL static TARGET
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLL _Pragma("GCC unroll 32")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES))); /* also four bytes a lane */
typedef int16_t Shorts __attribute__((vector_size(4 * LANES))); /* two a lane */
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

INLINE Floats load(const float *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE Words load_words(const void *from) {
    Words x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, Floats x) {
    memcpy(to, &x, sizeof x);
}

INLINE Floats splat(float value) {
    return value - (Floats){0};
}

/* Four activation codes, in every lane. */
INLINE Ints splat_codes(const int8_t *codes) {
    int32_t four;
    memcpy(&four, codes, sizeof four);
    return four + (Ints){0};
}

INLINE Floats to_floats(Ints x) {
    return __builtin_convertvector(x, Floats);
}

/* An E2M1 code's value, doubled and biased. */
#define FP4_BYTES 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
enum { LOW_NIBBLES = 0x0F0F0F0F };

/* The bits of an F16 that a sign-extended E4M3, shifted left by 7, should fill. */
enum { E4M3_IN_F16 = 0xBF80 };
