/* Q5_0 and Q6_K as a tile holds them: the bits of GGUF's block, in an order that takes half the
 * operations to unpack. Include it after backend/unpack.h, for one row or for a vector of them. */
#pragma once

/* Q5_0's first word has the fifth bit of weight 4j + b as bit j of byte b. */
UNPACKER(tiled_q5_0) {
    unpack_nibbles(block, 1 + RUN_WORDS * group, half, run);
    BlockWord bits = block_word(block.words, 0);
    for (int j = 0; j < RUN_WORDS; j++)
        run->codes[j] |= (half ? bits >> j : bits << (4 - j)) & EACH_BYTE(16);
    run->scale = block_half(block.scale);
}

/* In Q6_K, four words of factors come first. Then each run has three words, whose bytes' low six
 * bits are its first twelve codes. The top two bits are whatever makes q6_k_last_codes() give the
 * rest. */
enum { Q6_FACTOR_WORDS = 4, Q6_RUN_WORDS = 3 };

UNPACK BlockWord q6_k_last_codes(BlockWord a, BlockWord b, BlockWord c) {
    return ((a >> 2 ^ b) >> 2 ^ c) >> 2 & EACH_BYTE(63);
}

UNPACKER(tiled_q6_k) {
    int index = 2 * group + half;
    BlockWord words[Q6_RUN_WORDS];
    for (int j = 0; j < Q6_RUN_WORDS; j++) {
        words[j] = block_word(block.words, Q6_FACTOR_WORDS + Q6_RUN_WORDS * index + j);
        run->codes[j] = words[j] & EACH_BYTE(63);
    }
    run->codes[Q6_RUN_WORDS] = q6_k_last_codes(words[0], words[1], words[2]);
    BlockWord factor = block_field(block, 0, 8, index); /* signed */
    run->scale = block_half(block.scale) * (block_real(factor ^ 128) - 128);
}
