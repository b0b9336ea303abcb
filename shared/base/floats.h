/* Narrow floating-point formats, one value at a time. Narrowing rounds to nearest, ties to even. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/param.h>

#define F16_MAX 65504.0f
#define E4M3_MAX 448.0f
#define E2M1_MAX 6.0f

static inline uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The code of a magnitude in a format with subnormals, saturating at `largest`. It has no branch,
 * so that loops over it vectorise. */
static inline uint32_t narrow_magnitude(float value, int mantissa_bits, int bias, float largest) {
    int32_t bits = (int32_t)(float_to_bits(value) & 0x7FFFFFFF);
    bits = MIN(bits, (int32_t)float_to_bits(largest));
    int32_t least_exponent = 128 - bias, exponent = MAX(bits >> 23, least_exponent);
    /* Adding a float whose last place is the format's step here makes the hardware round. */
    uint32_t anchor = (uint32_t)(exponent + 23 - mantissa_bits) << 23;
    uint32_t steps =
        float_to_bits(float_from_bits((uint32_t)bits) + float_from_bits(anchor)) - anchor;
    return ((uint32_t)(exponent - least_exponent) << mantissa_bits) + steps;
}

/* The bits of a finite magnitude. Neither this nor its callers branch: signs are unpredictable. */
static inline uint32_t widen_magnitude(uint32_t code, int mantissa_bits, int bias) {
    float step = float_from_bits((uint32_t)(128 - bias - mantissa_bits) << 23);
    uint32_t normal = (code << (23 - mantissa_bits)) + ((uint32_t)(127 - bias) << 23);
    uint32_t is_normal = -(uint32_t)(code >> mantissa_bits != 0);
    return (normal & is_normal) | (float_to_bits((float)(int32_t)code * step) & ~is_normal);
}

static inline float bf16_to_float(uint16_t code) {
    return float_from_bits((uint32_t)code << 16);
}

static inline uint16_t bf16_from_float(float value) {
    uint32_t bits = float_to_bits(value);
    return (uint16_t)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

static inline float f16_to_float(uint16_t code) {
    uint32_t rest = code & 0x7FFFu, infinity = rest >= 0x7C00 ? 0x7F800000 : 0; /* or NaN */
    return float_from_bits(widen_magnitude(rest, 10, 15) | infinity | (code & 0x8000u) << 16);
}

/* Saturates, as do the two below: none of them produces an infinity or a NaN. */
static inline uint16_t f16_from_float(float value) {
    return (uint16_t)(narrow_magnitude(value, 10, 15, F16_MAX) | float_to_bits(value) >> 31 << 15);
}

static inline uint8_t e4m3_from_float(float value) {
    return (uint8_t)(narrow_magnitude(value, 3, 7, E4M3_MAX) | float_to_bits(value) >> 31 << 7);
}

static inline uint8_t e2m1_from_float(float value) {
    return (uint8_t)(narrow_magnitude(value, 1, 1, E2M1_MAX) | float_to_bits(value) >> 31 << 3);
}

static inline float e4m3_to_float(uint8_t code) {
    uint32_t rest = code & 0x7Fu, nan = rest == 0x7F ? 0x7FC00000 : 0;
    return float_from_bits(widen_magnitude(rest, 3, 7) | nan | (code & 0x80u) << 24);
}

static inline float e2m1_to_float(uint8_t code) {
    return float_from_bits(widen_magnitude(code & 7u, 1, 1) | (code & 8u) << 28);
}

static inline bool all_finite(const float *values, int count) {
    uint32_t carries = 0; /* only an exponent of all ones carries into the top bit */
    for (int i = 0; i < count; i++)
        carries |= (float_to_bits(values[i]) & 0x7F800000) + 0x00800000;
    return carries >> 31 == 0;
}
