#include "cpu/cpu.h"

#include <string.h>

#include "backend/host.h"
#include "base/memory.h"
#include "cpu/internal.h"

enum {
    ROW_TASK_FLOATS = 2048, /* less work than this isn't worth handing to a thread */
    ROW_TASKS_PER_THREAD = 16,
};

static const Kernels *const kernel_sets[] = {
#if defined(__x86_64__)
    &kernels_avx512vnni, &kernels_avx512, &kernels_avx2,
#elif defined(__aarch64__)
    &kernels_i8mm, &kernels_dotprod,
#endif
    &kernels_portable, NULL};

static const Kernels *supported_kernels(int index) {
    for (size_t i = 0; kernel_sets[i]; i++)
        if (kernel_sets[i]->is_supported() && index-- == 0)
            return kernel_sets[i];
    return NULL;
}

const char *cpu_kernel_names(int index) {
    const Kernels *kernels = supported_kernels(index);
    return kernels ? kernels->name : NULL;
}

void *scratch_reserve(CpuScratch *scratch, size_t bytes) {
    if (bytes > scratch->bytes) {
        free(scratch->data);
        scratch->bytes = bytes + bytes / 4;
        scratch->data = xaligned(scratch->bytes);
    }
    return scratch->data;
}

typedef struct {
    RowTask *task;
    void *context;
    int rows, rows_per_task;
} RowJob;

static void run_rows(void *context, int task, int thread) {
    const RowJob *job = context;
    int first = task * job->rows_per_task;
    for (int row = first; row < MIN(first + job->rows_per_task, job->rows); row++)
        job->task(job->context, row, thread);
}

void cpu_for_rows(Cpu *cpu, int rows, size_t floats_per_row, RowTask *task, void *context) {
    int least = (int)CEIL_DIV(ROW_TASK_FLOATS, floats_per_row);
    RowJob job = {task, context, rows,
                  MAX(least, rows / (ROW_TASKS_PER_THREAD * threads_count(cpu->threads)))};
    threads_run(cpu->threads, CEIL_DIV(rows, job.rows_per_task), run_rows, &job);
}

static void norm_row(void *context, int row, int thread) {
    const SimpleJob *job = context;
    const NormOp *op = job->op;
    const float *x = op->input + (size_t)(op->gather ? op->gather[row] : row) * op->width;
    float *output = op->output + (size_t)row * op->output_stride;
    size_t bytes = op->width * sizeof *x;
    if (op->weight) {
        float *normed =
            op->order || op->adds ? scratch_reserve(&job->cpu->private[thread], bytes) : output;
        cpu_rms_norm(job->cpu->kernels, x, op->weight, op->width, op->epsilon, normed);
        x = normed;
    }
    if (op->order) {
        for (int i = 0; i < op->width; i++)
            output[i] = x[op->order[i]];
    } else if (op->adds) {
        job->cpu->kernels->add_scaled(x, 1, op->width, output);
        job->cpu->kernels->scale(output, scale_or_one(op->scale), NULL, op->width, output);
    } else if (!op->weight) {
        memcpy(output, x, bytes);
    }
}

static void cpu_norm(Cpu *cpu, const NormOp *op) {
    cpu_for_rows(cpu, op->rows, op->width, norm_row, &(SimpleJob){cpu, op});
}

static void glu_row(void *context, int row, int thread) {
    (void)thread;
    const SimpleJob *job = context;
    const GluOp *op = job->op;
    float *values = op->values + (size_t)row * op->width;
    job->cpu->kernels->glu(op->glu, values, op->up + (size_t)row * op->up_stride, op->width,
                           values);
}

static void cpu_glu(Cpu *cpu, const GluOp *op) {
    cpu_for_rows(cpu, op->rows, op->width, glu_row, &(SimpleJob){cpu, op});
}

static void soft_cap_row(void *context, int row, int thread) {
    (void)thread;
    const SimpleJob *job = context;
    const SoftCapOp *op = job->op;
    job->cpu->kernels->soft_cap(op->values + (size_t)row * op->width, op->width, op->cap);
}

static void cpu_soft_cap(Cpu *cpu, const SoftCapOp *op) {
    cpu_for_rows(cpu, op->rows, op->width, soft_cap_row, &(SimpleJob){cpu, op});
}

static void top_k_row(void *context, int row, int thread) {
    (void)thread;
    const SimpleJob *job = context;
    const TopKOp *op = job->op;
    job->cpu->kernels->top_k(op->logits + (size_t)row * op->stride, op->limit, op->k,
                             op->output + (size_t)row * op->k);
}

static void cpu_top_k(Cpu *cpu, const TopKOp *op) {
    cpu_for_rows(cpu, op->rows, op->limit, top_k_row, &(SimpleJob){cpu, op});
}

#define RUN(kind, Arguments, name)                                                                 \
    case kind:                                                                                     \
        cpu_##name((Cpu *)self, &op->name);                                                        \
        break;

static Matrix first_matrix(const Op *op, const Op *end) {
    while (op < end && op->kind != OP_LINEAR)
        op++;
    return op < end ? op->linear.matrix : (Matrix){0};
}

static void run(Backend *self, const OpList *list, int first, int end) {
    for (int i = first; i < end; i++) {
        const Op *op = &list->ops[i];
        if (op->kind == OP_LINEAR)
            ((Cpu *)self)->next_matrix = first_matrix(op + 1, list->ops + end);
        switch (op->kind) {
            KERNEL_OPERATIONS(RUN)
        default:
            host_run(self, op);
        }
    }
}

static void close_backend(Backend *self) {
    Cpu *cpu = (Cpu *)self;
    for (int i = 0; i < threads_count(cpu->threads); i++)
        free(cpu->private[i].data);
    free(cpu->private);
    free(cpu->rows.data);
    free(cpu->tasks.data);
    free(cpu->partials.data);
    threads_free(cpu->threads);
    free(cpu);
}

Backend *cpu_backend_open(const char *name, int threads, Error *error) {
    const Kernels *kernels = supported_kernels(0);
    for (int i = 1; kernels && strcmp(name, "auto") != 0 && strcmp(name, kernels->name) != 0; i++)
        kernels = supported_kernels(i);
    if (!kernels) {
        error_format(error, "this CPU has no '%s' kernels; its best are '%s'", name,
                     cpu_kernel_names(0));
        return NULL;
    }
    Cpu *cpu = xcalloc(1, sizeof *cpu);
    cpu->kernels = kernels;
    cpu->threads = threads_new(threads);
    cpu->private = xcalloc(threads_count(cpu->threads), sizeof *cpu->private);
    cpu->backend = (Backend){.name = "cpu",
                             .close = close_backend,
                             .matrix_bytes = cpu_matrix_bytes,
                             .write_band = cpu_write_band,
                             .tree_state_row_bytes = cpu_tree_state_row_bytes,
                             .experts_scratch_bytes = cpu_experts_scratch_bytes,
                             .run = run};
    host_backend_init(&cpu->backend);
    snprintf(cpu->backend.description, sizeof cpu->backend.description, "%s kernels, %d thread%s",
             kernels->name, threads_count(cpu->threads),
             threads_count(cpu->threads) == 1 ? "" : "s");
    return &cpu->backend;
}
