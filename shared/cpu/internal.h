/* What the CPU backend's operations share. */
#pragma once

#include <math.h>

#include "backend/backend.h"
#include "base/threads.h"
#include "cpu/kernels/kernels.h"

/* Memory that an operation may use until it returns. It only ever grows. */
typedef struct {
    void *data;
    size_t bytes;
} CpuScratch;

void *scratch_reserve(CpuScratch *scratch, size_t bytes);

typedef struct {
    Backend backend;
    const Kernels *kernels;
    Threads *threads;
    CpuScratch rows, tasks, partials;
    CpuScratch *private; /* one for each thread */
    Matrix next_matrix;  /* of the matmul after this one; it may be empty */
} Cpu;

typedef void RowTask(void *context, int row, int thread);

/* Runs `task` for each row, on one thread unless the rows are worth sharing out. */
void cpu_for_rows(Cpu *cpu, int rows, size_t floats_per_row, RowTask *task, void *context);

/* The context of an operation whose rows need nothing more. */
typedef struct {
    Cpu *cpu;
    const void *op;
} SimpleJob;

static inline void cpu_rms_norm(const Kernels *kernels, const float *x, const float *weight,
                                int count, float epsilon, float *out) {
    float factor = 1 / sqrtf(kernels->sum_of_squares(x, count) / (float)count + epsilon);
    kernels->scale(x, factor, weight, count, out);
}

static inline void cpu_add_bias(const Kernels *kernels, const float *bias, int rows,
                                TileSums sums) {
    kernels->write_sums(sums, rows, &(TileOutput){sums[0], TILE_ROWS, 1, false, bias});
}

/* tiles.c */
size_t cpu_tile_bytes(Format format, int columns);
size_t cpu_matrix_bytes(Format format, int rows, int columns);
void cpu_write_band(Backend *self, const Matrix *matrix, int first_row, const Band *band);
void cpu_copy_rows(Cpu *cpu, const CopyRowsOp *op);
void cpu_embed(Cpu *cpu, const EmbedOp *op);

/* linear.c */

/* Rows of input, as the matmul of one format reads them. They lie in groups of up to GROUP_ROWS,
 * and a group is [blocks][its rows]. */
typedef struct {
    Format format;
    int blocks; /* in a row */
    size_t block_bytes;
    char *data;
} PackedRows;

PackedRows cpu_packed_rows(const Kernels *kernels, const Matrix *matrix); /* with no data yet */

static inline size_t packed_bytes(const PackedRows *packed, int rows) {
    return (size_t)rows * packed->blocks * packed->block_bytes;
}

/* Packs so many blocks of x into a group of `rows`. `out` is where the first goes. */
void cpu_pack_blocks(const Kernels *kernels, const PackedRows *packed, const float *x, int blocks,
                     char *out, int rows);

/* Packs the operation's input, normalised if it says so, in groups of `group_rows`. */
void cpu_pack_input(Cpu *cpu, const LinearOp *op, const PackedRows *packed, int group_rows);

/* Roughly the time of a matmul, as the bytes that could be read meanwhile. */
static inline size_t matmul_work(size_t weight_bytes, int rows) {
    return weight_bytes * (size_t)(rows + 2) / 3;
}

/* How many tasks to share so much work between. */
int cpu_task_count(const Cpu *cpu, size_t work);

/* The fewest parts to cut a matrix into, so that a part stays in the cache over all the rows. */
int cpu_least_parts(size_t weight_bytes, int rows);

/* The outputs of the pairs of tiles [first_pair, end_pair), for the operation's rows, which are one
 * packed group. Here a bias goes with every mode, and has an entry for each row of the matrix. */
void cpu_multiply(const Kernels *kernels, const LinearOp *op, const void *group, int first_pair,
                  int end_pair);

void cpu_linear(Cpu *cpu, const LinearOp *op);

/* experts.c */
size_t cpu_experts_scratch_bytes(Backend *self, const ExpertsOp *op);
void cpu_route(Cpu *cpu, const RouteOp *op);
void cpu_experts(Cpu *cpu, const ExpertsOp *op);

/* attention.c */
void cpu_attention(Cpu *cpu, const AttentionOp *op);
void cpu_commit(Cpu *cpu, const CommitOp *op);

/* encoder.c */
void cpu_layer_norm(Cpu *cpu, const LayerNormOp *op);
void cpu_gather(Cpu *cpu, const GatherOp *op);
void cpu_encoder_attention(Cpu *cpu, const EncoderAttentionOp *op);

/* delta.c */
size_t cpu_tree_state_row_bytes(const StatePool *states);
void cpu_delta(Cpu *cpu, const DeltaOp *op);
void cpu_advance(Cpu *cpu, const AdvanceOp *op);
