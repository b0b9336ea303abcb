/* NEON with SMMLA and USDOT: Jetson Thor, Snapdragon 8 Gen 1 and X, Graviton 3 and later. */
#include "cpu/kernels/kernels.h"

#if defined(__aarch64__)
#if defined(__ARM_FEATURE_DOTPROD) && defined(__ARM_FEATURE_MATMUL_INT8)
#define TARGET
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod+i8mm")))
#endif
#include "cpu/kernels/neon.h"
#include "cpu/kernels/unpack_lanes.h"

/* SMMLA multiplies 8 columns of two tokens by those of two rows, into [token][row]. A vector's four
 * rows are therefore two pairs. A pair's first run has all its codes, with columns 8j to 8j + 7 of
 * both rows in word j. Scales and offsets are there once for each token. */
typedef struct {
    BlockRun pairs[2][2];
} StoredGroup;

INLINE Ints dot_unsigned(Ints start, const Words w[RUN_WORDS], int8x16_t codes) {
    start = vusdotq_laneq_s32(start, (uint8x16_t)w[0], codes, 0);
    start = vusdotq_laneq_s32(start, (uint8x16_t)w[1], codes, 1);
    start = vusdotq_laneq_s32(start, (uint8x16_t)w[2], codes, 2);
    return vusdotq_laneq_s32(start, (uint8x16_t)w[3], codes, 3);
}

#define HAS_USDOT
#include "cpu/kernels/neon_steps.h"

static bool has_i8mm(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP && getauxval(AT_HWCAP2) & HWCAP2_I8MM;
}

/* The low 64 bits of a and of b, or the high. */
INLINE Floats join(Floats a, Floats b, size_t high) {
    return (Floats)(high ? vzip2q_u64((uint64x2_t)a, (uint64x2_t)b)
                         : vzip1q_u64((uint64x2_t)a, (uint64x2_t)b));
}

INLINE void store_group(const BlockRun runs[2], bool has_offsets, int span, StoredGroup *out) {
    EACH(pair, 2) {
        BlockRun *to = out->pairs[pair];
        EACH(j, RUN_WORDS) {
            const Words *words = runs[j / 2].codes + j % 2 * 2;
            to->codes[j] = pair ? vzip2q_u32(words[0], words[1]) : vzip1q_u32(words[0], words[1]);
        }
        EACH(part, GROUP_WEIGHTS / span) {
            to[part].scale = join(runs[part].scale, runs[part].scale, pair);
            if (has_offsets)
                to[part].offset = join(runs[part].offset, runs[part].offset, pair);
        }
    }
}

typedef struct {
    int8x16_t codes[RUN_WORDS];
    InputLanes lanes;
} TokenPair;

INLINE TokenPair pair_tokens(const QuantBlock *a, const QuantBlock *b) {
    TokenPair pair;
    EACH(j, RUN_WORDS)
        pair.codes[j] = (int8x16_t)join((Floats)load_words(a->codes + j / 2 * RUN_WEIGHTS),
                                        (Floats)load_words(b->codes + j / 2 * RUN_WEIGHTS), j % 2);
    _Static_assert(offsetof(QuantBlock, scale) == BLOCK_COLUMNS + 8, "x is 4 codes, 2 sums, scale");
    Floats x = (Floats)load_words(a->codes + BLOCK_COLUMNS - 4);
    Floats y = (Floats)load_words(b->codes + BLOCK_COLUMNS - 4);
    Floats low = vzip1q_f32(x, y), high = vzip2q_f32(x, y);
    pair.lanes =
        (InputLanes){{vzip2q_f32(low, low), vzip1q_f32(high, high)}, vzip2q_f32(high, high)};
    return pair;
}

INLINE Floats add_pair(Floats sum, bool has_offsets, int span, const BlockRun runs[2],
                       const TokenPair *x) {
    Ints dots[2] = {0};
    EACH(j, RUN_WORDS) {
        Ints *dot = &dots[j / 2 % (GROUP_WEIGHTS / span)];
        *dot = vmmlaq_s32(*dot, x->codes[j], (int8x16_t)runs->codes[j]);
    }
    return add_group(sum, &runs[0], &runs[1], dots, has_offsets, span, x->lanes);
}

/* The sums of half a tile stay in registers. A lone token is paired with itself. */
INLINE void multiply_tokens(bool has_offsets, int span, size_t tokens, StoredColumns *stored,
                            int groups, const QuantBlock *inputs, size_t stride, float *sums) {
    enum { VECTORS = TILE_VECTORS / 2 };
    const size_t pairs = CEIL_DIV(tokens, 2);
    NO_UNROLL for (size_t first = 0; first < TILE_VECTORS;
                   first += VECTORS, sums += (size_t)VECTORS * LANES) {
        Floats totals[PANEL_TOKENS / 2][VECTORS][2];
        EACH(p, pairs)
            EACH(v, VECTORS)
                EACH(pair, 2)
                    totals[p][v][pair] =
                        join(load(sums + 2 * p * TILE_ROWS + v * LANES),
                             load(sums + MIN(2 * p + 1, tokens - 1) * TILE_ROWS + v * LANES), pair);
        const QuantBlock *x = inputs;
        for (int g = 0; g < groups; g++, x += stride) {
            TokenPair paired[PANEL_TOKENS / 2];
            EACH(p, pairs)
                paired[p] = pair_tokens(x + 2 * p, x + MIN(2 * p + 1, tokens - 1));
            EACH(v, VECTORS) {
                EACH(pair, 2) {
                    KEEP_ORDER();
                    EACH(p, pairs)
                        totals[p][v][pair] = add_pair(totals[p][v][pair], has_offsets, span,
                                                      stored[g][first + v].pairs[pair], &paired[p]);
                }
            }
        }
        EACH(t, tokens)
            EACH(v, VECTORS)
                store(sums + t * TILE_ROWS + v * LANES,
                      join(totals[t / 2][v][0], totals[t / 2][v][1], t % 2));
    }
}

#include "cpu/kernels/all.h"

const Kernels kernels_i8mm = KERNEL_TABLE("i8mm", has_i8mm);
#endif
