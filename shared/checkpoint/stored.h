/* A matrix as a checkpoint stores it, in one tensor or with scales beside it, and the reading of
 * its rows. Any thread may read. Errors name the file and the tensor. */
#pragma once

#include "checkpoint/tensor.h"

/* Times the largest code and block scale, it is still far from overflowing. */
#define LARGEST_SCALE 1e30f

/* How the codes lie in their tensor. int4.h describes the last four. */
typedef enum {
    PACKING_PLAIN,      /* as a Band has them */
    PACKING_TRANSPOSED, /* floats, as [columns][rows] */
    PACKING_GGUF,       /* codes and block scales alternate */
    PACKING_MXFP4,      /* E2M1 as NVFP4 has them, beside a byte of exponent for each 32 */
    PACKING_COMPRESSED,
    PACKING_AWQ,
    PACKING_GPTQ_V1,
    PACKING_GPTQ_V2,
} Packing;

typedef struct {
    /* What container_describe() is given */
    const Tensor *codes;
    int rows, columns;
    int experts;        /* 0, or the tensor stacks so many matrices: see stored_expert() */
    bool is_transposed; /* if it holds floats */

    /* For the caller to set afterwards, with fewer `rows`, where a tensor holds other matrices too
     */
    int first_row;
    int row_step;    /* 0 stands for 1 */
    int paired_rows; /* 0, or the size of a head whose two halves are stored in alternate rows */

    Format format;           /* that holds it as it is */
    bool rounds_activations; /* it was made for W4A4 or W8A8 */
    /* NULL, or for act-order: in `format`, column i is the matrix's column order[i], which brings
     * each group's together. The container owns it, and equal orders are equal pointers. */
    const int32_t *order;

    /* Private to this folder */
    Packing packing;
    int expert, stored_rows;    /* which matrix of the stack it is, and the rows of each */
    const Tensor *block_scales; /* NULL, or one for each block or INT4 group of a row */
    const Tensor *zeros;        /* NULL, or INT4's zero points */
    int group;                  /* columns that share one of those */
    const Tensor *scales;       /* NULL, or a factor for each tile */
    int tile_rows;
    size_t expert_scales; /* from one expert's to the next's */
    bool scales_divide;
    void *fetched;
} StoredMatrix;

static inline int stored_step(const StoredMatrix *matrix) {
    return matrix->row_step ? matrix->row_step : 1;
}

/* Checks that `scales` has one float for each tile. The matrix is still the whole tensor. */
bool stored_set_scales(StoredMatrix *matrix, const Tensor *scales, int tile_rows, int tile_columns,
                       Error *error);

/* One matrix of a stack, which can't be read as a whole. */
StoredMatrix stored_expert(const StoredMatrix *stack, int expert);

/* In some packings a row is spread over the whole tensor. Such a matrix is held in memory from one
 * of these calls to the other, or else each read must fetch all of it. Any may be released. */
bool stored_fetch(StoredMatrix *matrix, Error *error);
void stored_release(StoredMatrix *matrix);

/* Fills the band with the rows from `row` on. In the matrix's own format every code and scale is
 * kept, and in another they are rounded and have no `order`. A weight that would not be finite is
 * an error, and so is a negative scale of floats. The band of a matrix of floats may be wider, and
 * is padded with zeros. */
bool stored_read(const StoredMatrix *matrix, int row, Band *band, Error *error);

/* All of an array or a small matrix of plain floats, as [rows][columns]. */
bool stored_read_floats(const StoredMatrix *matrix, float *values, Error *error);

/* Rounding to GGUF's Q5_K and Q6_K, which lie between NVFP4 and Q8 and which every backend reads.
 */

enum { K_QUANT_BLOCK = 256 };

/* As band_encode_row(), for a band in one of those two formats. */
void k_quants_encode_row(Band *band, int row, const float *values);
