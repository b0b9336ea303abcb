/* unpack.h for one row's blocks as GGUF has them, at any alignment, on the host. */
#pragma once

#include "base/floats.h"

#define UNPACK static inline

typedef uint32_t BlockWord;
typedef float BlockReal;

UNPACK BlockWord block_word(const uint8_t *words, int index) {
    BlockWord word;
    memcpy(&word, words + sizeof word * index, sizeof word);
    return word;
}

UNPACK BlockReal block_real(BlockWord x) {
    return (float)(int32_t)x;
}

UNPACK BlockReal block_half(BlockWord x) {
    return f16_to_float((uint16_t)x);
}

UNPACK BlockReal block_real_from_bits(BlockWord x) {
    float real;
    memcpy(&real, &x, sizeof real);
    return real;
}

UNPACK BlockWord block_bytes_at(BlockWord x, uint64_t low, uint64_t high) {
    BlockWord bytes = 0;
    for (int at = 0; at < 32; at += 8)
        bytes |= (BlockWord)((x >> at & 8 ? high : low) >> 8 * (x >> at & 7) & 255) << at;
    return bytes;
}

UNPACK BlockWord block_entry(const uint16_t *codebook, BlockWord x) {
    return codebook[x];
}

#include "backend/unpack.h"

/* `bytes` and `lead` are the format's, from BLOCK_FORMATS. */
UNPACK BlockView block_view(const uint8_t *block, int bytes, int lead, const uint16_t *codebook) {
    BlockView view = {block + lead, 0, codebook};
    const uint8_t *scale = lead ? block : block + bytes - bytes % 4;
    for (int i = 0; i < bytes % 4; i++)
        view.scale |= (BlockWord)scale[i] << 8 * i;
    return view;
}

/* Weights [RUN_WEIGHTS * index, RUN_WEIGHTS * (index + 1)) of a row in a block format. */
UNPACK void unpack_weights(Format format, const uint8_t *row, const uint16_t *codebook, int index,
                           float weights[RUN_WEIGHTS]) {
    BlockRun run = {{0, 0, 0, 0}, 0, -0.0f}; /* adding this offset changes no bit */
    int code_bias = 0;
    switch (format) {
#define UNPACK_CASE(NAME, name, type, count, bytes, lead, bias, ...)                               \
    case FORMAT_##NAME:                                                                            \
        row += (size_t)(index / ((count) / RUN_WEIGHTS)) * (bytes);                                \
        unpack_##name(block_view(row, bytes, lead, codebook), index % ((count) / RUN_WEIGHTS) / 2, \
                      index % 2, &run);                                                            \
        code_bias = (bias);                                                                        \
        break;
        BLOCK_FORMATS(UNPACK_CASE)
#undef UNPACK_CASE
    default:
        break;
    }
    for (int j = 0; j < RUN_WORDS; j++)
        for (int i = 0; i < 4; i++)
            weights[4 * j + i] =
                run.scale * (float)((int)(run.codes[j] >> 8 * i & 255) - code_bias) + run.offset;
}
