/* Matmuls: the rows are normalised and packed once, then threads take runs of tiles. */
#include <stdalign.h>
#include <string.h>

#include "base/memory.h"
#include "cpu/internal.h"

/* Inputs */

static bool takes_integers(Format format) {
    return format == FORMAT_Q8 || format == FORMAT_NVFP4 || format_is_blocks(format);
}

PackedRows cpu_packed_rows(const Kernels *kernels, const Matrix *matrix) {
    Format format = matrix->format;
    size_t bytes = format == FORMAT_Q8 ? kernels->q8_input_bytes : sizeof(QuantBlock);
    return (PackedRows){format, matrix->columns / BLOCK_COLUMNS,
                        takes_integers(format) ? bytes : sizeof(float[BLOCK_COLUMNS]), NULL};
}

void cpu_pack_blocks(const Kernels *kernels, const PackedRows *packed, const float *x, int blocks,
                     char *out, int rows) {
    if (takes_integers(packed->format)) {
        kernels->quantize(x, blocks, packed->format, out, rows);
        return;
    }
    for (size_t b = 0; b < (size_t)blocks; b++)
        memcpy(out + b * rows * packed->block_bytes, x + b * BLOCK_COLUMNS,
               sizeof(float[BLOCK_COLUMNS]));
}

typedef struct {
    Cpu *cpu;
    const LinearOp *op;
    const PackedRows *packed;
    int group_rows;
} PackJob;

static void pack_row(void *context, int row, int thread) {
    const PackJob *job = context;
    const LinearOp *op = job->op;
    const PackedRows *packed = job->packed;
    int columns = op->matrix.columns, in_group = row % job->group_rows, first = row - in_group;
    const float *x = op->input + (size_t)row * columns;
    if (op->norm) {
        float *normed = scratch_reserve(&job->cpu->private[thread], columns * sizeof *x);
        cpu_rms_norm(job->cpu->kernels, x, op->norm, columns, op->epsilon, normed);
        x = normed;
    }
    cpu_pack_blocks(job->cpu->kernels, packed, x, packed->blocks,
                    packed->data + packed_bytes(packed, first) + in_group * packed->block_bytes,
                    MIN(job->group_rows, op->rows - first));
}

void cpu_pack_input(Cpu *cpu, const LinearOp *op, const PackedRows *packed, int group_rows) {
    cpu_for_rows(cpu, op->rows, op->matrix.columns, pack_row,
                 &(PackJob){cpu, op, packed, group_rows});
}

/* One group of rows */

/* Writes the outputs from `column` on. The matrix may end within the tile. */
static void write_tile(const Kernels *kernels, const LinearOp *op, TileSums sums, int column) {
    int count = MIN(TILE_ROWS, linear_width(op) - column);
    if (count <= 0)
        return;
    bool has_bias = op->bias && (op->mode == LINEAR_STORE || op->mode == LINEAR_ADD);
    TileOutput out = {op->output + column, linear_stride(op), scale_or_one(op->scale),
                      op->mode == LINEAR_ADD, has_bias ? op->bias + column : NULL};
    if (count == TILE_ROWS) {
        kernels->write_sums(sums, op->rows, &out);
        return;
    }
    for (int r = 0; r < op->rows; r++, out.output += out.stride)
        for (int i = 0; i < count; i++)
            out.output[i] = sums[r][i] * out.scale + (out.adds ? out.output[i] : 0) +
                            (out.bias ? out.bias[i] : 0);
}

/* `gates` holds the sums of the tile before, if that is this one's gate, and is otherwise spare. */
static void finish_tile(const Kernels *kernels, const LinearOp *op, int tile, TileSums sums,
                        TileSums gates) {
    int column = (op->mode == LINEAR_SWIGLU ? tile / 2 : tile) * TILE_ROWS;
    int count = MIN(TILE_ROWS, linear_width(op) - column);
    for (size_t r = 0; op->mode == LINEAR_GATED && count > 0 && r < (size_t)op->rows; r++) {
        memset(gates[r], 0, sizeof gates[r]);
        memcpy(gates[r], op->output + r * linear_stride(op) + column, count * sizeof(float));
    }
    if (op->mode == LINEAR_SWIGLU || op->mode == LINEAR_GATED) {
        if (op->bias) /* of an expert, whose matrix is whole tiles */
            cpu_add_bias(kernels, op->bias + (size_t)tile * TILE_ROWS, op->rows, sums);
        if (op->mode == LINEAR_SWIGLU && tile % 2 == 0)
            return;
        kernels->glu(op->glu, (float *)gates, (float *)sums, op->rows * TILE_ROWS, (float *)sums);
    }
    if (mode_is_gelu(op->mode) && count > 0) {
        float bias[TILE_ROWS] = {0};
        if (op->bias)
            cpu_add_bias(kernels, memcpy(bias, op->bias + column, count * sizeof *bias), op->rows,
                         sums);
        kernels->gelu(op->mode, (float *)sums, op->rows * TILE_ROWS);
    }
    write_tile(kernels, op, sums, column);
}

/* A tile's outputs lie a row apart, which no hardware prefetcher follows. */
static void prefetch_outputs(const LinearOp *op, int tile) {
    int column = (op->mode == LINEAR_SWIGLU ? tile / 2 : tile) * TILE_ROWS;
    if (column >= linear_width(op) || (op->mode == LINEAR_SWIGLU && tile % 2 == 0))
        return;
    for (size_t row = 0; row < (size_t)op->rows; row++)
        __builtin_prefetch(op->output + row * linear_stride(op) + column, 1, 2);
}

/* Where arithmetic sets the pace, one stream is faster: the hardware then prefetches all of it. */
static int count_streams(const TileSet *set, size_t rows) {
    size_t products = rows * set->blocks * BLOCK_COLUMNS * TILE_ROWS;
    return rows == 1 || products <= 2 * set->tile_bytes ? STREAMS : 1;
}

enum { LEAST_PAIRED_ROWS = 3 }; /* with fewer, memory sets the pace, and streams are faster */

static void multiply_pairs(const Kernels *kernels, const LinearOp *op, TileSet set,
                           const void *group, int first_pair, int end_pair) {
    alignas(64) TileSums sums[3];
    for (int tile = 2 * first_pair; tile < 2 * end_pair; tile += 2) {
        const uint8_t *weights = (uint8_t *)op->matrix.data + tile * set.tile_bytes;
        set.streams[0] = (TileStream){weights, weights + 2 * set.tile_bytes, group, op->rows};
        prefetch_outputs(op, tile);
        prefetch_outputs(op, tile + 1);
        kernels->pair_matmuls[set.format](&set, sums + 1);
        finish_tile(kernels, op, tile, sums[1], sums[0]);
        finish_tile(kernels, op, tile + 1, sums[2], sums[1]);
    }
}

/* Each stream has a run of the pairs. The longer runs come first. */
void cpu_multiply(const Kernels *kernels, const LinearOp *op, const void *group, int first_pair,
                  int end_pair) {
    const Matrix *matrix = &op->matrix;
    TileSet set = {matrix->format, matrix->columns / BLOCK_COLUMNS,
                   .tile_bytes = cpu_tile_bytes(matrix->format, matrix->columns)};
    int pairs = end_pair - first_pair, streams = count_streams(&set, op->rows);
    if (op->rows >= LEAST_PAIRED_ROWS && kernels->pair_matmuls &&
        kernels->pair_matmuls[set.format]) {
        multiply_pairs(kernels, op, set, group, first_pair, end_pair);
        return;
    }
    int shortest = pairs / streams, longer = pairs % streams;
    alignas(64) TileSums sums[2][STREAMS];
    for (int i = 0; i < 2 * CEIL_DIV(pairs, streams); i++) {
        int tiles[STREAMS] = {0};
        set.count = i / 2 < shortest ? streams : longer;
        for (int s = 0; s < set.count; s++) {
            tiles[s] = 2 * (first_pair + s * shortest + MIN(s, longer)) + i;
            const uint8_t *tile = (uint8_t *)matrix->data + tiles[s] * set.tile_bytes;
            set.streams[s] = (TileStream){tile, tile + set.tile_bytes, group, op->rows};
            prefetch_outputs(op, tiles[s]);
        }
        kernels->matmul(&set, sums[i % 2]);
        for (int s = 0; s < set.count; s++)
            finish_tile(kernels, op, tiles[s], sums[i % 2][s], sums[1 - i % 2][s]);
    }
}

/* Sharing out */

enum {
    TASKS_PER_THREAD = 8,
    LEAST_TASK_WORK = 2 << 20, /* a task's streams take long to reach the memory's speed */
    MOST_TASK_BYTES = 2 << 20,
    CACHED_BYTES = 256 << 10, /* weights that stay in L2 while the groups of rows pass */
};

int cpu_task_count(const Cpu *cpu, size_t work) {
    int threads = threads_count(cpu->threads);
    size_t each = work / threads / LEAST_TASK_WORK;
    return threads * (int)MAX(MIN(each, TASKS_PER_THREAD), 1);
}

int cpu_least_parts(size_t weight_bytes, int rows) {
    return (int)CEIL_DIV(weight_bytes, rows > GROUP_ROWS ? CACHED_BYTES : MOST_TASK_BYTES);
}

typedef struct {
    const Kernels *kernels;
    const LinearOp *op;
    PackedRows packed;
    int pairs, tasks;
} LinearJob;

static void multiply_part(void *context, int task, int thread) {
    (void)thread;
    const LinearJob *job = context;
    int first_pair = (int)((int64_t)job->pairs * task / job->tasks);
    int end_pair = (int)((int64_t)job->pairs * (task + 1) / job->tasks);
    for (int first = 0; first < job->op->rows; first += GROUP_ROWS) {
        LinearOp group = *job->op;
        group.rows = MIN(GROUP_ROWS, group.rows - first);
        group.output += (size_t)first * linear_stride(&group);
        cpu_multiply(job->kernels, &group, job->packed.data + packed_bytes(&job->packed, first),
                     first_pair, end_pair);
    }
}

static void multiply_rows(Cpu *cpu, const LinearOp *op) {
    const Matrix *matrix = &op->matrix;
    LinearJob job = {cpu->kernels, op, cpu_packed_rows(cpu->kernels, matrix),
                     .pairs = CEIL_DIV(matrix->rows, 2 * TILE_ROWS)};
    job.packed.data = scratch_reserve(&cpu->rows, packed_bytes(&job.packed, op->rows));
    cpu_pack_input(cpu, op, &job.packed, GROUP_ROWS);

    size_t bytes = cpu_matrix_bytes(matrix->format, matrix->rows, matrix->columns);
    int balanced = cpu_task_count(cpu, matmul_work(bytes, op->rows));
    int least = ROUND_UP(cpu_least_parts(bytes, op->rows), threads_count(cpu->threads));
    job.tasks = MIN(MAX(balanced, least), job.pairs);
    const Matrix *next = &cpu->next_matrix;
    threads_expect(cpu->threads, next->data,
                   cpu_matrix_bytes(next->format, next->rows, next->columns));
    threads_run(cpu->threads, job.tasks, multiply_part, &job);
}

/* Massive activations. In an encoder, nearly all of a row such as [CLS] may lie in one channel, and
 * 8 bits leave little of that channel's block. A short text's vector shows it. So before a GELU,
 * such a row is multiplied again in two parts: its large elements, and the rest. */

enum { SPLIT_ROWS = GROUP_ROWS / 2 }; /* at a time */

/* Of a row's sum of squares, in one element. */
static const float MASSIVE_SHARE = 1.0f / 3, LARGE_SHARE = 1.0f / 64;

/* `parts` is [2][count]. False, with nothing written, for an ordinary row. */
static bool split_if_massive(const Kernels *kernels, const float *x, int count, float *parts) {
    float squares = kernels->sum_of_squares(x, count);
    int massive = 0;
    for (int i = 0; i < count; i++)
        massive += x[i] * x[i] > MASSIVE_SHARE * squares;
    for (int i = 0; massive && i < count; i++) {
        parts[i] = x[i] * x[i] > LARGE_SHARE * squares ? x[i] : 0;
        parts[count + i] = x[i] - parts[i];
    }
    return massive;
}

static void redo_massive_rows(Cpu *cpu, const LinearOp *op) {
    size_t columns = op->matrix.columns, width = op->matrix.rows;
    size_t stride = ROUND_UP(width, TILE_ROWS);
    float *parts =
        scratch_reserve(&cpu->partials, (columns + stride) * 2 * SPLIT_ROWS * sizeof *parts);
    float *sums = parts + columns * 2 * SPLIT_ROWS;
    for (int row = 0; row < op->rows;) {
        int rows[SPLIT_ROWS], count = 0;
        for (; row < op->rows && count < SPLIT_ROWS; row++)
            if (split_if_massive(cpu->kernels, op->input + row * columns, (int)columns,
                                 parts + columns * 2 * count))
                rows[count++] = row;
        if (count)
            multiply_rows(cpu, &(LinearOp){op->matrix, parts, .output = sums, .rows = 2 * count,
                                           .output_stride = (int)stride});
        for (int r = 0; r < count; r++) {
            float *y = sums + stride * 2 * r;
            for (size_t i = 0; i < width; i++)
                y[i] += y[stride + i] + (op->bias ? op->bias[i] : 0);
            cpu->kernels->gelu(op->mode, y, (int)stride);
            memcpy(op->output + rows[r] * width, y, width * sizeof *y);
        }
    }
}

void cpu_linear(Cpu *cpu, const LinearOp *op) {
    multiply_rows(cpu, op);
    if (mode_is_gelu(op->mode) && !op->norm && takes_integers(op->matrix.format))
        redo_massive_rows(cpu, op);
}
