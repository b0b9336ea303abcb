/* Weight matrices: moving rows into and out of the tiled layout of kernels.h. */
#include "backend/unpack_scalar.h"
#include "base/floats.h"
#include "base/memory.h"
#include "cpu/internal.h"
#include "cpu/kernels/tiled_blocks.h"

size_t cpu_tile_bytes(Format format, int columns) {
    size_t row_scale = format_has_row_scales(format) ? sizeof(float) : 0;
    return TILE_ROWS *
           (format_code_bytes(format, columns) + format_scale_bytes(format, columns) + row_scale);
}

size_t cpu_matrix_bytes(Format format, int rows, int columns) {
    return (size_t)CEIL_DIV(rows, 2 * TILE_ROWS) * 2 * cpu_tile_bytes(format, columns);
}

static void *tile_of(const Matrix *matrix, int row) {
    return (char *)matrix->data + row / TILE_ROWS * cpu_tile_bytes(matrix->format, matrix->columns);
}

static Nvfp4Block *nvfp4_blocks(void *tile) {
    return (Nvfp4Block *)((float *)tile + TILE_ROWS);
}

static uint8_t *fp8_codes(void *tile) {
    return (uint8_t *)((float *)tile + TILE_ROWS);
}

/* In a tile of FP8_BLOCK, the scales of the block that holds `column`. Its codes follow them. */
static float *fp8_block(void *tile, int column) {
    return (float *)((char *)tile +
                     (size_t)column / FP8_BLOCK * TILE_ROWS * (sizeof(float) + FP8_BLOCK));
}

/* How many times the row's block scales can be doubled before one leaves E4M3's range. */
static int headroom_of(const uint8_t *scales, int count) {
    enum { LARGEST_CODE = 0x7E, CODES_PER_DOUBLING = 8 };
    int largest = 0;
    for (int i = 0; i < count; i++)
        largest = MAX(largest, scales[i] & 0x7F);
    int doublings = 0;
    for (; largest && largest + CODES_PER_DOUBLING <= LARGEST_CODE; doublings++)
        largest += MIN(largest, CODES_PER_DOUBLING); /* a subnormal's code is its value */
    return doublings;
}

static uint8_t doubled_scale(int code, int doublings) {
    for (; code < 8 && doublings > 0; doublings--)
        code *= 2;
    return (uint8_t)(code + 8 * doublings);
}

static void pack_nvfp4(void *tile, int lane, const uint8_t *codes, const uint8_t *scales,
                       int columns) {
    int doublings = headroom_of(scales, columns / 16);
    ((float *)tile)[lane] /= (float)(1 << doublings);
    for (int half = 0; half < columns / 16; half++, codes += 8) {
        Nvfp4Block *block = nvfp4_blocks(tile) + half / 2;
        uint8_t signs = scales[half] & 0x80 ? 0x88 : 0;
        for (int j = 0; j < 4; j++) {
            uint8_t low = codes[j] ^ signs, high = codes[4 + j] ^ signs;
            block->codes[j][lane][half % 2][0] = (uint8_t)((low & 0x0F) | high << 4);
            block->codes[j][lane][half % 2][1] = (uint8_t)(low >> 4 | (high & 0xF0));
        }
        block->scales[lane][half % 2] = doubled_scale(scales[half] & 0x7F, doublings);
    }
}

static void pack_q8(Q8Block *block, int lane, const int8_t *codes, const uint16_t *scales,
                    int columns) {
    for (int b = 0; b < columns / BLOCK_COLUMNS; b++, block++, codes += BLOCK_COLUMNS) {
        for (size_t j = 0; j < BLOCK_COLUMNS / 4; j++) {
            uint32_t word;
            memcpy(&word, codes + 4 * j, sizeof word);
            word ^= EACH_BYTE(Q8_BIAS); /* which adds it to a signed byte */
            memcpy(block->codes[j][lane], &word, sizeof word);
        }
        block->scales[lane] = scales[b];
    }
}

/* Where the parts of a block lie in GGUF's order. A tile has the words first. */
typedef struct {
    size_t words_at, words, scale_at, scale_bytes;
} BlockParts;

static BlockParts parts_of(const FormatInfo *info) {
    size_t bytes = info->block_bytes;
    return (BlockParts){info->lead, bytes / 4, info->lead ? 0 : bytes - bytes % 4, bytes % 4};
}

enum { Q5_0_BYTES = 22, Q5_0_LEAD = 2 };

/* See tiled_blocks.h. */
static const uint8_t *reorder_q5_0(const uint8_t *block, uint8_t out[Q5_0_BYTES]) {
    uint32_t bits = block_word(block + Q5_0_LEAD, 0), spread = 0;
    for (int j = 0; j < 2 * RUN_WORDS; j++)
        spread |= spread_bits(bits >> 4 * j) << j;
    memcpy(out, block, Q5_0_BYTES);
    memcpy(out + Q5_0_LEAD, &spread, sizeof spread);
    return out;
}

enum { Q6_BYTES = 210, Q6_RUNS = 16, Q6_CODE_WORDS = Q6_RUNS * Q6_RUN_WORDS };

/* See tiled_blocks.h. The scale stays at the end. */
static const uint8_t *reorder_q6_k(const uint8_t *block, uint8_t out[Q6_BYTES]) {
    uint32_t words[Q6_FACTOR_WORDS + Q6_CODE_WORDS], *word = words + Q6_FACTOR_WORDS;
    memcpy(words, block + sizeof(uint32_t[Q6_CODE_WORDS]), sizeof(uint32_t[Q6_FACTOR_WORDS]));
    for (int index = 0; index < Q6_RUNS; index++) {
        BlockRun run;
        unpack_q6_k(block_view(block, Q6_BYTES, 0, NULL), index / 2, index % 2, &run);
        uint32_t missing = run.codes[3] ^ q6_k_last_codes(run.codes[0], run.codes[1], run.codes[2]);
        for (int j = 0; j < Q6_RUN_WORDS; j++)
            *word++ = run.codes[j] | (missing << (6 - 2 * j) & EACH_BYTE(0xC0));
    }
    memcpy(out, words, sizeof words);
    memcpy(out + sizeof words, block + sizeof words, Q6_BYTES - sizeof words);
    return out;
}

static void pack_blocks(uint8_t *tile, size_t lane, Format format, const uint8_t *stored,
                        int columns) {
    const FormatInfo *info = format_info(format);
    BlockParts parts = parts_of(info);
    uint8_t reordered[Q6_BYTES];
    for (int at = 0; at < columns; at += info->block_weights, stored += info->block_bytes) {
        const uint8_t *block = format == FORMAT_Q5_0   ? reorder_q5_0(stored, reordered)
                               : format == FORMAT_Q6_K ? reorder_q6_k(stored, reordered)
                                                       : stored;
        for (size_t i = 0; i < parts.words; i++, tile += sizeof(uint32_t[TILE_ROWS]))
            memcpy(tile + 4 * lane, block + parts.words_at + 4 * i, 4);
        memcpy(tile + parts.scale_bytes * lane, block + parts.scale_at, parts.scale_bytes);
        tile += parts.scale_bytes * TILE_ROWS;
    }
}

static void pack_row(void *tile, int lane, const Band *band, int row) {
    int columns = band->columns;
    const void *codes = (char *)band->codes + row * format_code_bytes(band->format, columns);
    const char *scales = band->block_scales;
    size_t scales_at = row * format_scale_bytes(band->format, columns);
    if (format_has_row_scales(band->format))
        ((float *)tile)[lane] = band->row_scales[row];
    if (format_is_blocks(band->format)) {
        pack_blocks(tile, lane, band->format, codes, columns);
    } else if (band->format == FORMAT_NVFP4) {
        pack_nvfp4(tile, lane, codes, (const uint8_t *)(scales + scales_at), columns);
    } else if (band->format == FORMAT_Q8) {
        pack_q8(tile, lane, codes, (const uint16_t *)(scales + scales_at), columns);
    } else if (band->format == FORMAT_FP8) {
        for (int i = 0; i < columns; i++)
            fp8_codes(tile)[i * TILE_ROWS + lane] = ((const uint8_t *)codes)[i];
    } else if (band->format == FORMAT_FP8_BLOCK) {
        for (int i = 0; i < columns; i += FP8_BLOCK)
            fp8_block(tile, i)[lane] = ((const float *)(scales + scales_at))[i / FP8_BLOCK];
        for (int i = 0; i < columns; i++)
            fp8_codes(fp8_block(tile, i))[i % FP8_BLOCK * TILE_ROWS + lane] =
                ((const uint8_t *)codes)[i];
    } else if (band->format == FORMAT_F32) {
        for (int i = 0; i < columns; i++)
            ((float *)tile)[i * TILE_ROWS + lane] = ((const float *)codes)[i];
    } else {
        for (int i = 0; i < columns; i++)
            ((uint16_t *)tile)[i * TILE_ROWS + lane] = ((const uint16_t *)codes)[i];
    }
}

void cpu_write_band(Backend *self, const Matrix *matrix, int first_row, const Band *band) {
    (void)self;
    if (band->rows % (2 * TILE_ROWS) != 0) /* the padding is multiplied too */
        memset(tile_of(matrix, first_row), 0,
               cpu_matrix_bytes(band->format, band->rows, band->columns));
    for (int row = 0; row < band->rows; row++)
        pack_row(tile_of(matrix, first_row + row), row % TILE_ROWS, band, row);
}

/* Every part of a tile is [count][TILE_ROWS] cells of `bytes`. Moves both pointers past one. */
static inline void copy_lane(char **to, int to_lane, const char **from, int from_lane, int count,
                             size_t bytes) {
    for (int i = 0; i < count; i++, *to += TILE_ROWS * bytes, *from += TILE_ROWS * bytes)
        memcpy(*to + to_lane * bytes, *from + from_lane * bytes, bytes);
}

static void copy_row(const CopyRowsOp *op, int to_row, int from_row) {
    Format format = op->from.format;
    int columns = op->from.columns, to_lane = to_row % TILE_ROWS, from_lane = from_row % TILE_ROWS;
    char *to = tile_of(&op->to, to_row);
    const char *from = tile_of(&op->from, from_row);
    if (format_has_row_scales(format))
        copy_lane(&to, to_lane, &from, from_lane, 1, sizeof(float));
    if (format_is_blocks(format)) {
        BlockParts parts = parts_of(format_info(format));
        for (int at = 0; at < columns; at += format_info(format)->block_weights) {
            copy_lane(&to, to_lane, &from, from_lane, (int)parts.words, 4);
            copy_lane(&to, to_lane, &from, from_lane, 1, parts.scale_bytes);
        }
    } else if (format == FORMAT_NVFP4) {
        for (int b = 0; b < columns / BLOCK_COLUMNS; b++) {
            copy_lane(&to, to_lane, &from, from_lane, 4, 4);
            copy_lane(&to, to_lane, &from, from_lane, 1, 2);
        }
    } else if (format == FORMAT_Q8) {
        for (int b = 0; b < columns / BLOCK_COLUMNS; b++) {
            copy_lane(&to, to_lane, &from, from_lane, 8, 4);
            copy_lane(&to, to_lane, &from, from_lane, 1, 2);
        }
    } else if (format == FORMAT_FP8_BLOCK) {
        for (int at = 0; at < columns; at += FP8_BLOCK) {
            copy_lane(&to, to_lane, &from, from_lane, 1, sizeof(float));
            copy_lane(&to, to_lane, &from, from_lane, MIN(FP8_BLOCK, columns - at), 1);
        }
    } else {
        copy_lane(&to, to_lane, &from, from_lane, columns, format_code_bytes(format, 1));
    }
}

void cpu_copy_rows(Cpu *cpu, const CopyRowsOp *op) {
    (void)cpu;
    REQUIRE(op->to.format == op->from.format && op->to.columns == op->from.columns);
    REQUIRE(op->first_row + op->count <= op->to.rows);
    for (int i = 0; i < op->count; i++)
        copy_row(op, op->first_row + i, op->rows[i]);
}

static float read_weight(Format format, void *tile, int lane, int column) {
    int b = column / BLOCK_COLUMNS, i = column % BLOCK_COLUMNS, at = column * TILE_ROWS + lane;
    switch (format) {
    case FORMAT_NVFP4: {
        const Nvfp4Block *block = nvfp4_blocks(tile) + b;
        uint8_t code = block->codes[i % 8 / 2][lane][i / 16][i % 2] >> (i % 16 / 8 * 4) & 0x0F;
        return e2m1_to_float(code) * e4m3_to_float(block->scales[lane][i / 16]) *
               ((float *)tile)[lane];
    }
    case FORMAT_FP8:
        return e4m3_to_float(fp8_codes(tile)[at]) * ((float *)tile)[lane];
    case FORMAT_FP8_BLOCK: {
        float *scales = fp8_block(tile, column);
        return e4m3_to_float(fp8_codes(scales)[column % FP8_BLOCK * TILE_ROWS + lane]) *
               scales[lane];
    }
    case FORMAT_F16:
        return f16_to_float(((uint16_t *)tile)[at]);
    case FORMAT_BF16:
        return bf16_to_float(((uint16_t *)tile)[at]);
    default:
        return ((float *)tile)[at];
    }
}

static void read_q8(const Q8Block *block, int lane, int columns, float *restrict out) {
    for (int at = 0; at < columns; at += BLOCK_COLUMNS, block++) {
        uint8_t codes[BLOCK_COLUMNS];
        for (size_t j = 0; j < BLOCK_COLUMNS / 4; j++)
            memcpy(codes + 4 * j, block->codes[j][lane], 4);
        float scale = f16_to_float(block->scales[lane]);
        for (int i = 0; i < BLOCK_COLUMNS; i++)
            out[at + i] = (float)(codes[i] - Q8_BIAS) * scale;
    }
}

static void decode_reordered(Format format, const uint8_t *block, float *out) {
    const FormatInfo *info = format_info(format);
    BlockView view = block_view(block, info->block_bytes, info->lead, NULL);
    for (int index = 0; index < info->block_weights / RUN_WEIGHTS; index++) {
        BlockRun run;
        (format == FORMAT_Q5_0 ? unpack_tiled_q5_0 : unpack_tiled_q6_k)(view, index / 2, index % 2,
                                                                        &run);
        for (int i = 0; i < RUN_WEIGHTS; i++)
            *out++ = run.scale * (float)((int)(run.codes[i / 4] >> i % 4 * 8 & 255) - info->bias);
    }
}

static void read_blocks(Format format, const uint8_t *tile, size_t lane, int columns, float *out) {
    const FormatInfo *info = format_info(format);
    BlockParts parts = parts_of(info);
    uint8_t block[UINT8_MAX];
    REQUIRE((size_t)info->block_bytes <= sizeof block);
    for (int at = 0; at < columns; at += info->block_weights) {
        for (size_t i = 0; i < parts.words; i++, tile += sizeof(uint32_t[TILE_ROWS]))
            memcpy(block + parts.words_at + 4 * i, tile + 4 * lane, 4);
        memcpy(block + parts.scale_at, tile + parts.scale_bytes * lane, parts.scale_bytes);
        tile += parts.scale_bytes * TILE_ROWS;
        if (format == FORMAT_Q5_0 || format == FORMAT_Q6_K)
            decode_reordered(format, block, out + at);
        else
            band_decode_row(&(Band){format, 1, info->block_weights, block, block, NULL}, 0,
                            out + at);
    }
}

static void embed_row(void *context, int row, int thread) {
    (void)thread;
    const EmbedOp *op = context;
    int token = op->batch->rows[row].token, columns = op->table.columns;
    void *tile = tile_of(&op->table, token);
    float *out = op->output + (size_t)row * columns;
    if (format_is_blocks(op->table.format))
        read_blocks(op->table.format, tile, token % TILE_ROWS, columns, out);
    else if (op->table.format == FORMAT_Q8)
        read_q8(tile, token % TILE_ROWS, columns, out);
    else
        for (int i = 0; i < columns; i++)
            out[i] = read_weight(op->table.format, tile, token % TILE_ROWS, i);
    for (int i = 0; op->scale && i < columns; i++)
        out[i] *= op->scale;
}

void cpu_embed(Cpu *cpu, const EmbedOp *op) {
    cpu_for_rows(cpu, op->batch->row_count, op->table.columns, embed_row, (void *)op);
}
