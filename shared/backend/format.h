/* The formats that weights are held in. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The block formats: GGUF's types that stay as the file has them, and INT4 for AWQ, GPTQ and
 * compressed-tensors. unpack.h turns a block into unsigned byte codes, and
 * weight = scale * (code - bias) + offset.
 *
 *   type      GGUF's number, or -1
 *   weights   in a block, which takes `bytes`
 *   lead      bytes before the block's whole 32-bit words
 *   largest   code
 *   span      weights that share a scale and an offset; only formats with no bias have offsets
 *
 *    NAME       name     type weights bytes lead bias largest span */
/* clang-format off */
#define BLOCK_FORMATS(X)                                          \
    X(Q4_0,      q4_0,       2,   32,     18,  2,    8,  15,  32) \
    X(Q4_1,      q4_1,       3,   32,     20,  0,    0,  15,  32) \
    X(Q5_0,      q5_0,       6,   32,     22,  2,   16,  31,  32) \
    X(Q5_1,      q5_1,       7,   32,     24,  0,    0,  31,  32) \
    X(Q2_K,      q2_k,      10,  256,     84,  0,    0,   3,  16) \
    X(Q3_K,      q3_k,      11,  256,    110,  0,    4,   7,  16) \
    X(Q4_K,      q4_k,      12,  256,    144,  0,    0,  15,  32) \
    X(Q5_K,      q5_k,      13,  256,    176,  0,    0,  31,  32) \
    X(Q6_K,      q6_k,      14,  256,    210,  0,   32,  63,  16) \
    X(IQ1_S,     iq1_s,     19,  256,     50,  2,    9,  18,  32) \
    X(IQ1_M,     iq1_m,     29,  256,     56,  0,    9,  18,  16) \
    X(IQ2_XXS,   iq2_xxs,   16,  256,     66,  2,   43,  86,  32) \
    X(IQ2_XS,    iq2_xs,    17,  256,     74,  2,   43,  86,  16) \
    X(IQ2_S,     iq2_s,     22,  256,     82,  2,   43,  86,  16) \
    X(IQ3_XXS,   iq3_xxs,   18,  256,     98,  2,   62, 124,  32) \
    X(IQ3_S,     iq3_s,     21,  256,    110,  2,   15,  30,  32) \
    X(IQ4_NL,    iq4_nl,    20,   32,     18,  2,  127, 240,  32) \
    X(IQ4_XS,    iq4_xs,    23,  256,    136,  0,  127, 240,  32) \
    X(TQ1_0,     tq1_0,     34,  256,     54,  0,    1,   2,  32) \
    X(TQ2_0,     tq2_0,     35,  256,     66,  0,    1,   3,  32) \
    X(MXFP4,     mxfp4,     39,   32,     17,  1,   12,  24,  32) \
    X(Q1_0,      q1_0,      41,  128,     18,  2,    1,   2,  32) \
    X(Q2_0,      q2_0,      42,   64,     18,  2,    1,   3,  32) \
    X(INT4_G32,  int4_g32,  -1,   32,     20,  0,   15,  30,  32) \
    X(INT4_G32B, int4_g32b, -1,   64,     37,  0,   15,  30,  32) \
    X(INT4_G64,  int4_g64,  -1,   64,     36,  0,   15,  30,  32) \
    X(INT4_G128, int4_g128, -1,  128,     68,  0,   15,  30,  32)

typedef enum {
    FORMAT_F32,
    FORMAT_F16,
    FORMAT_BF16,
    FORMAT_Q8, /* also GGUF's Q8_0 */
    FORMAT_NVFP4,
    FORMAT_FP8,
    FORMAT_FP8_BLOCK, /* its scale changes along a row; it is not one of the block formats */
#define ENUMERATE(NAME, ...) FORMAT_##NAME,
    BLOCK_FORMATS(ENUMERATE)
#undef ENUMERATE
} Format;
/* clang-format on */

enum {
    FIRST_BLOCK_FORMAT = FORMAT_FP8_BLOCK + 1,
    FORMAT_COUNT = FORMAT_INT4_G128 + 1,
    NVFP4_BLOCK = 16,
    Q8_BLOCK = 32,
    FP8_BLOCK = 128,
};

/* A row of the table above. The other formats have its first four columns, as GGUF stores them. */
typedef struct {
    const char *name;
    int gguf_type, block_weights, block_bytes;
    int lead, bias, largest, span;
} FormatInfo;

const FormatInfo *format_info(Format format);
const char *format_name(Format format);

/* False for a type that holds no weights, or is unknown. */
bool format_from_gguf(uint32_t type, Format *format);

static inline bool format_is_blocks(Format format) {
    return (int)format >= FIRST_BLOCK_FORMAT;
}

static inline bool format_is_int4(Format format) {
    return format >= FORMAT_INT4_G32;
}

/* Of one row, in a Band. In a block format `columns` is a multiple of its block's weights. */
size_t format_code_bytes(Format format, int columns);
size_t format_scale_bytes(Format format, int columns);
bool format_has_row_scales(Format format);

/* The points that the IQ1, IQ2 and IQ3 formats choose from.
 *
 * An entry's nibbles 0, 2, 1 and 3 belong to weights 0 to 3. In IQ3 each is that weight's level. In
 * the others its low two bits are, and its high two are the level of the weight four further on. */
typedef struct {
    const uint16_t *entries; /* NULL for a format without any; one more may be read */
    int count;
} Codebook;

Codebook format_codebook(Format format) __attribute__((const));
