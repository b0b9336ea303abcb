/* The operations that encoders add: LayerNorm, gathers, and attention without a cache. */
#include <string.h>

#include "base/memory.h"
#include "cpu/internal.h"

static void layer_norm_row(void *context, int row, int thread) {
    (void)thread;
    const SimpleJob *job = context;
    job->cpu->kernels->layer_norm(job->op, row);
}

void cpu_layer_norm(Cpu *cpu, const LayerNormOp *op) {
    cpu_for_rows(cpu, op->rows, op->width, layer_norm_row, &(SimpleJob){cpu, op});
}

static void gather_row(void *context, int row, int thread) {
    (void)thread;
    const SimpleJob *job = context;
    const GatherOp *op = job->op;
    size_t width = op->width;
    float *output = op->output + (op->targets ? op->targets[row] : row) * width;
    if (!op->adds)
        memset(output, 0, width * sizeof *output);
    for (int i = gather_start(op, row); i < gather_start(op, row + 1); i++)
        job->cpu->kernels->add_scaled(op->table + (op->indices ? op->indices[i] : i) * width,
                                      op->weights ? op->weights[i] : 1, op->width, output);
}

void cpu_gather(Cpu *cpu, const GatherOp *op) {
    size_t terms = op->rows ? gather_start(op, op->rows) / op->rows : 0;
    cpu_for_rows(cpu, op->rows, MAX(terms, 1) * op->width, gather_row, &(SimpleJob){cpu, op});
}

/* A task is some queries of one head. It prepares the head's keys and values for itself, so a
 * sequence is cut up only as far as the threads need. */
static int task_queries(const Cpu *cpu, const EncoderAttentionOp *op) {
    enum { TASKS_PER_THREAD = 4, UNIT = 128 };
    int parts = CEIL_DIV(TASKS_PER_THREAD * threads_count(cpu->threads), op->heads);
    return ROUND_UP(encoder_queries(op) / parts + 1, UNIT);
}

typedef struct {
    int sequence, first, end; /* rows of the operation */
} QueryRun;

typedef struct {
    Cpu *cpu;
    const EncoderAttentionOp *op;
    const QueryRun *runs;
} AttentionJob;

static void attend_run(void *context, int task, int thread) {
    const AttentionJob *job = context;
    const EncoderAttentionOp *op = job->op;
    QueryRun run = job->runs[task / op->heads];
    size_t dim = op->head_dim, width = op->heads * dim, column = task % op->heads * dim;
    size_t first = op->starts[run.sequence];
    EncoderHead head = {.input = op->input + first * 3 * width + column,
                        .rotary = op->rotary ? op->rotary + first * dim : NULL,
                        .output = op->output + (run.first - op->first_query) * width + column,
                        .width = width,
                        .dim = dim,
                        .rows = op->starts[run.sequence + 1] - (int)first,
                        .first_query = run.first - (int)first,
                        .queries = run.end - run.first};
    job->cpu->kernels->attend_encoder(
        &head, scratch_reserve(&job->cpu->private[thread], encoder_scratch_bytes(&head)));
}

void cpu_encoder_attention(Cpu *cpu, const EncoderAttentionOp *op) {
    int count = 0, most = task_queries(cpu, op);
    QueryRun *runs = scratch_reserve(&cpu->tasks, (op->sequences + op->rows / most) * sizeof *runs);
    for (int s = 0; s < op->sequences; s++) {
        int end = MIN(op->starts[s + 1], op->first_query + encoder_queries(op));
        for (int row = MAX(op->starts[s], op->first_query); row < end; row += most)
            runs[count++] = (QueryRun){s, row, MIN(row + most, end)};
    }
    threads_run(cpu->threads, count * op->heads, attend_run, &(AttentionJob){cpu, op, runs});
}
