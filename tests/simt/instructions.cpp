/* The instructions of a warp, and the conversions, as the PTX manual defines them.
 *
 * SIMT_BROKEN may name fp4-widening or fp8-widening, where one code converts to the wrong value,
 * and fp4-narrowing, where the two codes of a byte change places. */
#include <array>
#if defined(__F16C__)
#include <immintrin.h>
#endif

#include "base/floats.h"
#include "tests/simt/simt.h"

using namespace simt;

namespace {

using Operands = void *const (&)[LANES];

template <size_t SIZE, class T, class Make> std::array<T, SIZE> tabulate(Make make) {
    std::array<T, SIZE> table;
    for (size_t i = 0; i < SIZE; i++)
        table[i] = make(i);
    return table;
}

/* Unlike f16_from_float, the hardware does not saturate. */
inline uint16_t round_to_half(float value) {
#if defined(__F16C__)
    if (!isnan(value))
        return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#endif
    if (fabsf(value) < 65520)
        return f16_from_float(value);
    return value > 0 ? 0x7C00 : value < 0 ? 0xFC00 : 0x7FFF;
}

const auto half_values = tabulate<1 << 16, float>([](uint16_t i) { return f16_to_float(i); });
const auto e4m3_halves = tabulate<256, Half2>([](uint8_t i) {
    return round_to_half(e4m3_to_float(i + (i == 0x76 && is_broken("fp8-widening"))));
});
const auto e2m1_halves = tabulate<16, Half2>([](uint8_t i) {
    return round_to_half(e2m1_to_float(is_broken("fp4-widening") && i == 1 ? 0 : i));
});

float low(Half2 pair) {
    return half_values[pair & 0xFFFF];
}

float high(Half2 pair) {
    return half_values[pair >> 16];
}

struct Shuffle {
    uint64_t given, received;
    int distance;
};

void shuffle(Operands lanes) {
    for (int lane = 0; lane < LANES; lane++) {
        Shuffle *own = static_cast<Shuffle *>(lanes[lane]);
        own->received = static_cast<Shuffle *>(lanes[(lane ^ own->distance) % LANES])->given;
    }
}

struct MatrixLoad {
    uint32_t (&registers)[4];
    const void *row;
};

template <bool TRANSPOSED> void load(Operands lanes) {
    uint16_t rows[LANES][8];
    for (int lane = 0; lane < LANES; lane++) {
        const void *row = static_cast<MatrixLoad *>(lanes[lane])->row;
        SIMT_EXPECT((uintptr_t)row % 16 == 0, "a misaligned ldmatrix");
        SIMT_EXPECT(is_shared(row, 16), "an ldmatrix out of the bounds of shared memory");
        memcpy(rows[lane], row, sizeof rows[lane]);
    }
    for (int lane = 0; lane < LANES; lane++)
        for (int m = 0, g = lane / 4, t = lane % 4; m < 4; m++) {
            auto element = [&](int i) -> uint32_t {
                return TRANSPOSED ? rows[8 * m + i][g] : rows[8 * m + g][i];
            };
            static_cast<MatrixLoad *>(lanes[lane])->registers[m] =
                element(2 * t) | element(2 * t + 1) << 16;
        }
}

struct Fragments {
    float (&c)[4];
    const Half2 (&a)[4];
    Half2 b[2];
};

void multiply(Operands lanes) {
    float a[16][16], b[16][8], product[16][8];
    for (unsigned lane = 0; lane < LANES; lane++) {
        const Fragments &own = *static_cast<Fragments *>(lanes[lane]);
        unsigned g = lane / 4, t = lane % 4;
#pragma GCC unroll 4
        for (unsigned r = 0; r < 4; r++) {
            a[g + r % 2 * 8][2 * t + r / 2 * 8] = low(own.a[r]);
            a[g + r % 2 * 8][2 * t + r / 2 * 8 + 1] = high(own.a[r]);
        }
#pragma GCC unroll 2
        for (unsigned r = 0; r < 2; r++) {
            b[2 * t + 8 * r][g] = low(own.b[r]);
            b[2 * t + 8 * r + 1][g] = high(own.b[r]);
        }
    }
    using Eight = float __attribute__((vector_size(32), aligned(4)));
    for (unsigned row = 0; row < 16; row++) {
        Eight sums = {};
#pragma GCC unroll 16
        for (unsigned k = 0; k < 16; k++)
            sums += a[row][k] * *(Eight *)b[k];
        *(Eight *)product[row] = sums;
    }
    for (unsigned lane = 0; lane < LANES; lane++) {
        float *c = static_cast<Fragments *>(lanes[lane])->c;
#pragma GCC unroll 4
        for (unsigned r = 0; r < 4; r++)
            c[r] += product[lane / 4 + r / 2 * 8][lane % 4 * 2 + r % 2];
    }
}

} // namespace

void __syncwarp(int line) {
    execute_as_warp([](Operands) {}, nullptr, line);
}

uint64_t simt::shuffle_xor(unsigned lanes, uint64_t bits, int distance, int line) {
    SIMT_EXPECT(lanes == ~0u, "only shuffles of the whole warp are emulated");
    Shuffle operands = {bits, 0, distance};
    execute_as_warp(shuffle, &operands, line);
    return operands.received;
}

void ptx::load_matrices(uint32_t (&m)[4], const void *row, int line) {
    MatrixLoad operands = {m, row};
    execute_as_warp(load<false>, &operands, line);
}

void ptx::load_matrices_transposed(uint32_t (&m)[4], const void *row, int line) {
    MatrixLoad operands = {m, row};
    execute_as_warp(load<true>, &operands, line);
}

void ptx::mma(float (&c)[4], const Half2 (&a)[4], Half2 b0, Half2 b1, int line) {
    Fragments operands = {c, a, {b0, b1}};
    execute_as_warp(multiply, &operands, line);
}

Half2 ptx::half2_from(float first, float second) {
    return round_to_half(first) | (Half2)round_to_half(second) << 16;
}

float ptx::half_to_float(uint16_t half) {
    return half_values[half];
}

Half2 ptx::half2_add(Half2 a, Half2 b) {
    return half2_from(low(a) + low(b), high(a) + high(b));
}

Half2 ptx::half2_multiply(Half2 a, Half2 b) {
    return half2_from(low(a) * low(b), high(a) * high(b));
}

Half2 ptx::half2_multiply_add(Half2 a, Half2 b, Half2 c) {
    return half2_from(low(a) * low(b) + low(c), high(a) * high(b) + high(c));
}

bool ptx::converts_e4m3() {
    static const bool converts = device().major * 10 + device().minor >= 89;
    return converts;
}

Half2 ptx::half2_from_e4m3(uint16_t codes) {
    SIMT_EXPECT(converts_e4m3(), "this device has no FP8 conversion");
    return e4m3_halves[codes & 0xFF] | e4m3_halves[codes >> 8] << 16;
}

uint16_t ptx::e4m3s_from(float first, float second) {
    SIMT_EXPECT(converts_e4m3(), "this device has no FP8 conversion");
    return e4m3_from_float(first) | e4m3_from_float(second) << 8;
}

bool ptx::converts_e2m1() {
    static const bool converts = device().major >= 10;
    return converts;
}

void ptx::half2s_from_e2m1(uint32_t codes, Half2 *pairs) {
    SIMT_EXPECT(converts_e2m1(), "this device has no FP4 conversion");
    fault_if_named("fp4 conversion");
    for (int i = 0; i < 4; i++, codes >>= 8)
        pairs[i] = e2m1_halves[codes & 15] | e2m1_halves[codes >> 4 & 15] << 16;
}

uint32_t ptx::e2m1s_from(const float (&x)[8]) {
    SIMT_EXPECT(converts_e2m1(), "this device has no FP4 conversion");
    static const int swap = is_broken("fp4-narrowing");
    uint32_t codes = 0;
    for (int i = 0; i < 8; i++)
        codes |= (uint32_t)e2m1_from_float(x[i ^ swap]) << 4 * i;
    return codes;
}
