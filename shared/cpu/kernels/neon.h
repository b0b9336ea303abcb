/* The NEON primitives, but for the byte products. */
#pragma once

#include <arm_neon.h>
#include <sys/auxv.h>

#define LANES 4
#define REGISTERS 32
#include "cpu/kernels/vector.h"

INLINE Floats fused(Floats a, Floats b, Floats c) {
    return vfmaq_f32(c, a, b);
}

INLINE Floats larger(Floats a, Floats b) {
    return vmaxnmq_f32(a, b);
}

INLINE float lane_sum(Floats x) {
    return vaddvq_f32(x);
}

INLINE float lane_max(Floats x) {
    return vmaxnmvq_f32(x);
}

INLINE Floats widen_halves(uint16x4_t x) {
    return vcvt_f32_f16(vreinterpret_f16_u16(x));
}

INLINE Floats widen_f16(Words x) {
    return widen_halves(vmovn_u32(x));
}

INLINE Floats load_f16(const uint16_t *from) {
    return widen_halves(vld1_u16(from));
}

INLINE Floats load_bf16(const uint16_t *from) {
    return (Floats)vshll_n_u16(vld1_u16(from), 16);
}

INLINE Floats load_e4m3(const uint8_t *from) {
    int16x8_t shifted = vshll_n_s8(vget_low_s8((int8x16_t)splat_codes(from)), 7);
    return widen_halves((uint16x4_t)vget_low_s16(shifted) & E4M3_IN_F16);
}

INLINE void store_low_bytes(int8_t *to, Words x) {
    uint32_t four = ((Words)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t){0, 4, 8, 12}))[0];
    memcpy(to, &four, sizeof four);
}

INLINE Words look_up_bytes(Words x, uint64_t low, uint64_t high) {
    return (Words)vqtbl1q_u8((uint8x16_t)(uint64x2_t){low, high}, (uint8x16_t)x);
}

INLINE Words look_up_halves(const uint16_t *table, Words x) {
    return (Words){table[x[0]], table[x[1]], table[x[2]], table[x[3]]};
}

#define HAS_RUN_LOADS

INLINE void widen_eight(uint16x8_t x, Floats out[2]) {
    out[0] = widen_halves(vget_low_u16(x));
    out[1] = vcvt_high_f32_f16(vreinterpretq_f16_u16(x));
}

INLINE void load_f16_run(const uint16_t *from, Floats out[4]) {
    widen_eight(vld1q_u16(from), out);
    widen_eight(vld1q_u16(from + 8), out + 2);
}

INLINE void load_e4m3_run(const uint8_t *from, Floats out[4]) {
    int8x16_t codes = (int8x16_t)vld1q_u8(from);
    widen_eight((uint16x8_t)vshll_n_s8(vget_low_s8(codes), 7) & E4M3_IN_F16, out);
    widen_eight((uint16x8_t)vshll_high_n_s8(codes, 7) & E4M3_IN_F16, out + 2);
}

/* start + the signed bytes of a run's words, times its 16 codes. */
INLINE Ints dot_signed(Ints start, const Words w[4], int8x16_t codes) {
    start = vdotq_laneq_s32(start, (int8x16_t)w[0], codes, 0);
    start = vdotq_laneq_s32(start, (int8x16_t)w[1], codes, 1);
    start = vdotq_laneq_s32(start, (int8x16_t)w[2], codes, 2);
    return vdotq_laneq_s32(start, (int8x16_t)w[3], codes, 3);
}
