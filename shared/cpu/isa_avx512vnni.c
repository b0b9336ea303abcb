/* AVX-512 with VNNI: Cascade Lake, Zen 4 and later. */
#include "cpu/kernels.h"

#if defined(__x86_64__)
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")))
#include "cpu/kernels/avx512.h"

static bool has_vnni(void) {
    return has_avx512() && __builtin_cpu_supports("avx512vnni");
}

INLINE Ints dot_bytes(Ints start, const Words w[4], const int8_t *codes) {
    UNROLL for (size_t j = 0; j < 4; j++) start = (Ints)_mm512_dpbusd_epi32(
        (__m512i)start, (__m512i)w[j], (__m512i)splat_codes(codes + 4 * j));
    return start;
}

#define dot_small_bytes dot_bytes

#include "cpu/kernels/all.h"

const Kernels kernels_avx512vnni = KERNEL_TABLE("avx512vnni", has_vnni);
#endif
