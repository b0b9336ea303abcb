/* Vector types for the kernels. The including file defines LANES and TARGET first, and after this
 * the primitives that kernels/all.h lists. */
#pragma once

#include "base/floats.h"
#include "base/memory.h"
#include "cpu/kernels/kernels.h"

#define KERNEL static TARGET
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1")
#define EACH(i, count) UNROLL for (size_t i = 0; i < (size_t)(count); i++)

/* For x86: x is in a register here. It is not loaded again, and a sum is not regrouped. */
#define IN_REGISTER(x) __asm__ volatile("" : "+v"(x))

/* What follows loads from here afresh, at constant offsets. GCC would rather keep, and then spill,
 * what it has read, or compute each address apart. */
#define READ_AGAIN(pointer) __asm__ volatile("" : "+r"(pointer))

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES))); /* also four bytes a lane */
typedef int16_t Shorts __attribute__((vector_size(4 * LANES))); /* two a lane */
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

/* Not by memcpy: GCC would take each store to change any pointer, and on Arm go through the stack.
 */
typedef Floats UnalignedFloats __attribute__((aligned(sizeof(float))));
typedef Words UnalignedWords __attribute__((aligned(1), may_alias));

INLINE Floats load(const float *from) {
    return *(const UnalignedFloats *)from;
}

INLINE Words load_words(const void *from) {
    return *(const UnalignedWords *)from;
}

INLINE void store(float *to, Floats x) {
    *(UnalignedFloats *)to = x;
}

INLINE Floats splat(float value) {
    return value - (Floats){0};
}

/* NEON multiplies by any lane of a vector, so one load serves so many splats. */
#if defined(__aarch64__)
enum { SPLAT_RUN = LANES };
/* No instruction moves past this. In unrolled code, GCC for Arm would start every load at once, and
 * spill. */
#define KEEP_ORDER() __asm__ volatile("")
#else
enum { SPLAT_RUN = 1 };
#define KEEP_ORDER() (void)0
#endif

/* splat(from[i]), for a constant i. It may read the rest of that run. */
INLINE Floats splat_nth(const float *from, size_t i) {
    return splat(SPLAT_RUN > 1 ? load(from + i / LANES * LANES)[i % LANES] : from[i]);
}

/* Four bytes of codes, in every lane. */
INLINE Ints splat_codes(const void *codes) {
    int32_t four;
    memcpy(&four, codes, sizeof four);
    return four + (Ints){0};
}

INLINE Floats to_floats(Ints x) {
    return __builtin_convertvector(x, Floats);
}

INLINE Floats magnitude(Floats x) {
    return (Floats)((Words)x & 0x7FFFFFFF);
}

/* Every other lane of a and then of b, from lane i. */
#if LANES == 4
#define EVERY_OTHER(i) i, (i) + 2, (i) + 4, (i) + 6
#else
#define EIGHT_OTHERS(i) i, (i) + 2, (i) + 4, (i) + 6, (i) + 8, (i) + 10, (i) + 12, (i) + 14
#if LANES == 8
#define EVERY_OTHER(i) EIGHT_OTHERS(i)
#else
#define EVERY_OTHER(i) EIGHT_OTHERS(i), EIGHT_OTHERS((i) + 16)
#endif
#endif

#if defined(__clang__)
#define even_lanes(a, b) __builtin_shufflevector(a, b, EVERY_OTHER(0))
#define odd_lanes(a, b) __builtin_shufflevector(a, b, EVERY_OTHER(1))
#else
#define even_lanes(a, b) __builtin_shuffle(a, b, (Ints){EVERY_OTHER(0)})
#define odd_lanes(a, b) __builtin_shuffle(a, b, (Ints){EVERY_OTHER(1)})
#endif

INLINE void transpose(Floats square[LANES]) {
    EACH(round, __builtin_ctz(LANES)) {
        Floats next[LANES];
        EACH(i, LANES / 2) {
            next[i] = even_lanes(square[2 * i], square[2 * i + 1]);
            next[LANES / 2 + i] = odd_lanes(square[2 * i], square[2 * i + 1]);
        }
        EACH(i, LANES)
            square[i] = next[i];
    }
}

/* Adding this rounds a float to an integer, which the sum's low bits then hold. */
#define ROUNDER 0x1.8p23f

/* How many pairs of products, of a code and a byte up to `largest`, a 16-bit sum always holds. */
INLINE int pairs_in_short(int largest) {
    return INT16_MAX / (2 * INT8_MAX * largest);
}

/* Runs ahead of a matmul, at its pace, and in all its streams by turns. The hardware's prefetcher
 * stops at each 4 KiB page. */
typedef struct PrefetchCursor {
    const uint8_t *at;
    const uint8_t *end, *next; /* of this tile, and the start of the next; `end` is NULL in that */
    struct PrefetchCursor *following;
} PrefetchCursor;

typedef struct {
    PrefetchCursor *turn;
} Prefetcher;

/* Where the next bytes to prefetch are. */
INLINE const uint8_t *take_ahead(Prefetcher *ahead, size_t bytes) {
    PrefetchCursor *cursor = ahead->turn;
    const uint8_t *from = cursor->at;
    if (__builtin_expect((uintptr_t)from > (uintptr_t)cursor->end - 1, false)) {
        from = cursor->next + (from - cursor->end);
        cursor->end = NULL;
    }
    cursor->at = from + bytes;
    ahead->turn = cursor->following;
    return from;
}

INLINE void prefetch_ahead(Prefetcher *ahead, size_t bytes) {
    const uint8_t *from = take_ahead(ahead, bytes);
    UNROLL for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch(from + at);
}

/* Each format has a function of this form, which adds the products of the next few blocks to
 * sums[rows][TILE_ROWS]. It returns the weights that follow them. */
#define MATMUL_STEP(name)                                                                          \
    const uint8_t *name(const uint8_t *restrict weights, int blocks, const void *restrict inputs,  \
                        int rows, float *restrict sums, Prefetcher *restrict ahead)

/* The most that multiply_nvfp4() works on at once. */
enum { NVFP4_ROWS = 4, NVFP4_VECTORS = MIN(2, TILE_ROWS / LANES) };

/* An E2M1 code's value, doubled and biased. */
#define FP4_BYTES 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
enum { LOW_NIBBLES = 0x0F0F0F0F };

/* The bits of an F16 that a sign-extended E4M3, shifted left by 7, should fill. */
enum { E4M3_IN_F16 = 0xBF80 };
