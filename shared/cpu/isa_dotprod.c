/* NEON with SDOT: Jetson Orin, Raspberry Pi 5, Snapdragon 855 and later. */
#include "cpu/kernels/kernels.h"

#if defined(__aarch64__)
#if defined(__ARM_FEATURE_DOTPROD) /* an attribute would take away the rest of -mcpu */
#define TARGET
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#include "cpu/kernels/neon.h"
#include "cpu/kernels/unpack_lanes.h"

typedef struct {
    BlockRun runs[2];
} StoredGroup;

#include "cpu/kernels/neon_steps.h"

static bool has_dotprod(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

INLINE void store_group(const BlockRun runs[2], bool has_offsets, int span, StoredGroup *out) {
    EACH(half, 2)
        EACH(j, RUN_WORDS)
            out->runs[half].codes[j] = runs[half].codes[j];
    EACH(part, GROUP_WEIGHTS / span) {
        out->runs[part].scale = runs[part].scale;
        if (has_offsets)
            out->runs[part].offset = runs[part].offset;
    }
}

/* The sums of half a tile stay in registers. */
INLINE void multiply_tokens(bool has_offsets, int span, size_t tokens, StoredColumns *stored,
                            int groups, const QuantBlock *inputs, size_t stride, float *sums) {
    enum { VECTORS = TILE_VECTORS / 2 };
    const size_t parts = GROUP_WEIGHTS / span;
    NO_UNROLL for (size_t first = 0; first < TILE_VECTORS; first += VECTORS) {
        Floats totals[PANEL_TOKENS][VECTORS];
        EACH(t, tokens)
            EACH(v, VECTORS)
                totals[t][v] = load(sums + t * TILE_ROWS + (first + v) * LANES);
        const QuantBlock *x = inputs;
        for (int g = 0; g < groups; g++, x += stride) {
            EACH(v, VECTORS) {
                const BlockRun *runs = stored[g][first + v].runs;
                Ints dots[PANEL_TOKENS][2] = {0};
                EACH(half, 2) {
                    KEEP_ORDER();
                    EACH(t, tokens)
                        dots[t][half % parts] =
                            dot_signed(dots[t][half % parts], runs[half].codes,
                                       vld1q_s8(x[t].codes + half * RUN_WEIGHTS));
                }
                KEEP_ORDER();
                EACH(t, tokens)
                    totals[t][v] = add_group(totals[t][v], &runs[0], &runs[1], dots[t], has_offsets,
                                             span, splat_input(x + t));
            }
        }
        EACH(t, tokens)
            EACH(v, VECTORS)
                store(sums + t * TILE_ROWS + (first + v) * LANES, totals[t][v]);
    }
}

#include "cpu/kernels/all.h"

const Kernels kernels_dotprod = KERNEL_TABLE("dotprod", has_dotprod);
#endif
