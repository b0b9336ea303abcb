/* Tile times activations. A block of weights is unpacked once, then every row passes over it. One
 * loop therefore serves decode and prefill, and gives a row the same bits in both. */
#pragma once

#include "cpu/kernels/blocks.h"

KERNEL void quantize(const float *x, int blocks, Format format, QuantBlock *out, int stride) {
    const Floats rounder = splat(ROUNDER);
    int bias = format == FORMAT_Q8      ? Q8_BIAS
               : format == FORMAT_NVFP4 ? NVFP4_BIAS
                                        : format_info(format)->bias;
    for (int b = 0; b < blocks; b++, x += BLOCK_COLUMNS, out += stride) {
        Floats largest = {0};
        UNROLL for (int i = 0; i < BLOCK_COLUMNS; i += LANES) largest =
            larger(largest, (Floats)((Words)load(x + i) & 0x7FFFFFFF));
        out->scale = lane_max(largest) / 127;
        float inverse = out->scale > 1e-37f ? 1 / out->scale : 0;
        float totals[2];
        UNROLL for (int half = 0; half < 2; half++) {
            Floats sum = {0};
            UNROLL for (int i = 16 * half; i < 16 * half + 16; i += LANES) {
                Floats shifted = load(x + i) * inverse + rounder; /* the code is in the low bits */
                store_low_bytes(out->codes + i, (Words)shifted);
                sum += shifted - rounder;
            }
            totals[half] = lane_sum(sum);
        }
        if (bias) {
            out->offsets[0] = -bias * (int32_t)totals[0];
            out->offsets[1] = -bias * (int32_t)totals[1];
        } else {
            out->sums[0] = out->scale * (totals[0] + totals[1]);
            out->sums[1] = out->scale * totals[1];
        }
        if (format == FORMAT_NVFP4)
            arrange_for_nvfp4(out);
    }
}

INLINE void apply_row_scales(const float *row_scales, float factor, int rows, TileSums sums) {
    for (int lane = 0; lane < TILE_ROWS; lane += LANES) {
        Floats scale = load(row_scales + lane) * factor;
        for (int r = 0; r < rows; r++)
            store(&sums[r][lane], load(&sums[r][lane]) * scale);
    }
}

/* A panel's sums stay in registers over a block: NVFP4_ROWS rows by `vectors` vectors. */
INLINE void sweep_nvfp4(const Nvfp4Block *block, int blocks, int vectors, const QuantBlock *x,
                        int rows, TileSums sums) {
    for (int b = 0; b < blocks; b++, block++, x += rows) {
        prefetch_ahead(block, sizeof *block);
        UNROLL for (int lane = 0; lane < TILE_ROWS; lane += vectors * LANES) {
            Nvfp4Weights w[NVFP4_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) unpack_nvfp4(block, lane + v * LANES, &w[v]);
            int r = 0;
            for (; r + NVFP4_ROWS <= rows; r += NVFP4_ROWS)
                multiply_nvfp4(w, vectors, x + r, NVFP4_ROWS, &sums[r][lane]);
            if (rows & 2)
                multiply_nvfp4(w, vectors, x + r, 2, &sums[r][lane]);
            if (rows & 1)
                multiply_nvfp4(w, vectors, x + rows - 1, 1, &sums[rows - 1][lane]);
        }
    }
}

/* For the fewest rows the weights stay in registers too, one vector of them at a time. */
KERNEL void product_nvfp4(const void *restrict tile, int blocks, const QuantBlock *restrict x,
                          int rows, float (*restrict sums)[TILE_ROWS]) {
    const float *row_scales = tile;
    const Nvfp4Block *block = (const Nvfp4Block *)(row_scales + TILE_ROWS);
    if (rows == 1)
        sweep_nvfp4(block, blocks, 1, x, 1, sums);
    else if (rows == 2)
        sweep_nvfp4(block, blocks, 1, x, 2, sums);
    else
        sweep_nvfp4(block, blocks, NVFP4_VECTORS, x, rows, sums);
    apply_row_scales(row_scales, NVFP4_SHRINK / 2, rows, sums); /* codes were doubled */
}

INLINE void product_q8(const Q8Block *block, int blocks, const QuantBlock *x, int rows,
                       TileSums sums) {
    for (int b = 0; b < blocks; b++, block++, x += rows) {
        prefetch_ahead(block, sizeof *block);
        UNROLL for (int lane = 0; lane < TILE_ROWS; lane += LANES) {
            Words w[8];
            UNROLL for (int j = 0; j < 8; j++) w[j] = load_words(block->codes[j][lane]);
            Floats scale = load_f16(&block->scales[lane]);
            for (int r = 0; r < rows; r++) {
                Ints dot =
                    dot_bytes(x[r].offsets[0] + (Ints){0}, w, 4, UINT8_MAX, x[r].codes) +
                    dot_bytes(x[r].offsets[1] + (Ints){0}, w + 4, 4, UINT8_MAX, x[r].codes + 16);
                store(&sums[r][lane],
                      fused(to_floats(dot), scale * x[r].scale, load(&sums[r][lane])));
            }
        }
    }
}

INLINE Floats load_weights(Format format, const void *block, int at) {
    if (format == FORMAT_F32)
        return load((const float *)block + at);
    if (format == FORMAT_FP8)
        return load_e4m3((const uint8_t *)block + at);
    const uint16_t *codes = (const uint16_t *)block + at;
    return format == FORMAT_F16 ? load_f16(codes) : load_bf16(codes);
}

INLINE void product_floats(Format format, const char *block, int blocks, const float *x, int rows,
                           TileSums sums) {
    enum { STEP = REGISTERS / 2 }; /* columns held in registers */
    size_t weight_bytes = format == FORMAT_F32 ? 4 : format == FORMAT_FP8 ? 1 : 2;
    size_t block_bytes = weight_bytes * BLOCK_COLUMNS * TILE_ROWS;
    for (int b = 0; b < blocks; b++, block += block_bytes, x += (size_t)rows * BLOCK_COLUMNS) {
        prefetch_ahead(block, block_bytes);
        for (int column = 0; column < BLOCK_COLUMNS; column += STEP) {
            for (int lane = 0; lane < TILE_ROWS; lane += LANES) {
                Floats w[STEP];
                UNROLL for (int j = 0; j < STEP; j++) w[j] =
                    load_weights(format, block, (column + j) * TILE_ROWS + lane);
                const float *row = x + column;
                for (int r = 0; r < rows; r++, row += BLOCK_COLUMNS) {
                    Floats even = w[0] * row[0], odd = w[1] * row[1];
                    UNROLL for (int j = 2; j < STEP; j += 2) {
                        even = fused(w[j], splat(row[j]), even);
                        odd = fused(w[j + 1], splat(row[j + 1]), odd);
                    }
                    store(&sums[r][lane], load(&sums[r][lane]) + (even + odd));
                }
            }
        }
    }
}

KERNEL void product(Format format, const void *tile, int blocks, const void *activations, int rows,
                    TileSums sums) {
    memset(sums, 0, rows * sizeof sums[0]);
    switch (format) {
    case FORMAT_NVFP4:
        product_nvfp4(tile, blocks, activations, rows, sums);
        break;
    case FORMAT_Q8:
        product_q8(tile, blocks, activations, rows, sums);
        break;
    case FORMAT_FP8:
        product_floats(FORMAT_FP8, (const char *)tile + TILE_ROWS * sizeof(float), blocks,
                       activations, rows, sums);
        apply_row_scales(tile, E4M3_SHRINK, rows, sums);
        break;
    case FORMAT_F32: /* constants, so that each format gets a loop of its own */
        product_floats(FORMAT_F32, tile, blocks, activations, rows, sums);
        break;
    case FORMAT_F16:
        product_floats(FORMAT_F16, tile, blocks, activations, rows, sums);
        break;
    case FORMAT_BF16:
        product_floats(FORMAT_BF16, tile, blocks, activations, rows, sums);
        break;
    default:
        block_products[format](tile, blocks, activations, rows, (float *)sums);
    }
}
