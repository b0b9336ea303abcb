/* A matrix as a checkpoint stores it, in one tensor or with scales beside it, and the reading of
 * its rows. Any thread may read. Errors name the file and the tensor. */
#pragma once

#include "checkpoint/tensor.h"

typedef struct {
    const Tensor *codes;
    int rows, columns;
    int first_row;   /* of the tensor, which may hold other matrices too */
    int paired_rows; /* 0, or the size of a head whose two halves are stored in alternate rows */

    Format format;           /* that holds it as it is; BF16 for `is_tiled_fp8`, which none does */
    bool is_gguf_blocks;     /* codes and block scales alternate in the tensor */
    bool is_tiled_fp8;       /* its scale changes along a row */
    bool rounds_activations; /* it was made for W4A4 or W8A8 */

    const Tensor *block_scales; /* NVFP4's, in safetensors */
    const Tensor *scales;       /* NULL, or a factor for each tile of the tensor */
    int tile_rows, tile_columns;
    bool scales_divide;
} StoredMatrix;

/* Checks that `scales` has one float for each tile. The matrix is still the whole tensor. */
bool stored_set_scales(StoredMatrix *matrix, const Tensor *scales, int tile_rows, int tile_columns,
                       Error *error);

/* Fills the band with the rows from `row` on. In the matrix's own format every code and scale is
 * kept, and in another they are rounded. A weight that would not be finite is an error, and so is a
 * negative scale. */
bool stored_read(const StoredMatrix *matrix, int row, Band *band, Error *error);

/* Rows of a band as a band of their own, which shares its memory. */
Band stored_band_rows(const Band *band, int first, int count);
