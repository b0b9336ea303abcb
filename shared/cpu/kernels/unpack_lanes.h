/* The block formats' unpacking, for LANES rows at once: a tile's words have a row in each lane. */
#pragma once

#include "cpu/kernels/vector.h"

#define UNPACK INLINE
#define block_half widen_f16
#define block_bytes_at look_up_bytes
#define block_entry look_up_halves

typedef Words BlockWord;
typedef Floats BlockReal;

INLINE Words block_word(const uint8_t *words, int index) {
    return load_words(words + sizeof(uint32_t) * TILE_ROWS * index);
}

INLINE Floats block_real(Words x) {
    return to_floats((Ints)x);
}

INLINE Floats block_real_from_bits(Words x) {
    return (Floats)x;
}

#include "backend/unpack.h"
#include "cpu/kernels/tiled_blocks.h"

#define unpack_q5_0 unpack_tiled_q5_0
#define unpack_q6_k unpack_tiled_q6_k

INLINE BlockView view_lanes(const uint8_t *block, size_t bytes, size_t lane,
                            const uint16_t *codebook) {
    BlockView view = {block + sizeof(uint32_t) * lane, {0}, codebook};
    const uint8_t *scales = block + (bytes - bytes % 4) * TILE_ROWS + bytes % 4 * lane;
    if (bytes % 4 == 2) {
        view.scale = (Words)load_bf16((const uint16_t *)scales) >> 16;
    } else if (bytes % 4 == 1) {
        uint8_t __attribute__((vector_size(LANES))) narrow;
        memcpy(&narrow, scales, sizeof narrow);
        view.scale = __builtin_convertvector(narrow, Words);
    }
    return view;
}

/* What a group's products need of a QuantBlock, in each lane. */
typedef struct {
    Floats sums[2], scale;
} InputLanes;

INLINE InputLanes splat_input(const QuantBlock *x) {
    return (InputLanes){{splat(x->sums[0]), splat(x->sums[1])}, splat(x->scale)};
}

/* sum + a group's products, given the integer ones of each span. */
INLINE Floats add_group(Floats sum, const BlockRun *low, const BlockRun *high, const Ints *dots,
                        bool has_offsets, int span, InputLanes x) {
    if (has_offsets)
        sum = fused(low->offset, x.sums[0], sum);
    if (span == GROUP_WEIGHTS)
        return fused(to_floats(dots[0]), low->scale * x.scale, sum);
    if (has_offsets)
        sum = fused(high->offset - low->offset, x.sums[1], sum);
    Floats both = fused(to_floats(dots[1]), high->scale, to_floats(dots[0]) * low->scale);
    return fused(both, x.scale, sum);
}
