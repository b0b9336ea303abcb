/* The one layer through which the backend reaches CUDA and cuBLASLt: one device and one stream.
 *
 * The first failure is kept. Later work is dropped, and `finish` reports it from then on. */
#pragma once

#include "backend/backend.h"

/* It starts with its Backend. */
typedef struct Gpu Gpu;

static inline Gpu *gpu_of(Backend *backend) {
    return (Gpu *)backend;
}

static inline const GpuFacts *gpu_info(const Gpu *gpu) {
    return &((const Backend *)gpu)->gpu;
}

static inline Tuning *gpu_tuning(Gpu *gpu) {
    return &((Backend *)gpu)->tuning;
}

/* Takes the first visible device, if `some_kernel` was compiled for it. Fills the backend's facts
 * and its members for memory, waits and marks, but for `copy`. */
Gpu *gpu_open(const void *some_kernel, bool may_overlap, Error *error);
void gpu_close(Gpu *gpu);

/* Where gpu/gemm.c and gpu/paths.c keep their state. */
struct Gemms **gpu_gemms(Gpu *gpu);
struct Paths **gpu_paths(Gpu *gpu);

/* While a path is on trial, a library that refuses work does not fail the GPU. */
typedef struct {
    bool is_on;
    const char *refusal; /* or NULL */
} GpuTrial;

GpuTrial *gpu_trial(Gpu *gpu);

/* As far as is known without a wait; and whether that failure was for want of memory. */
bool gpu_has_failed(const Gpu *gpu);
bool gpu_ran_out_of_memory(const Gpu *gpu);

void gpu_copy(Gpu *gpu, void *to, const void *from, size_t bytes);

/* With one, gpu_copy may be from host to host, which CUDA does only after a wait. */
bool gpu_has_host_pool(const Gpu *gpu);

/* Buffers for what an operation passes between its kernels. Each grows to the most ever asked of
 * it, losing its contents. When there is no room the result is NULL, and the GPU has failed. */
typedef enum {
    SCRATCH_INPUTS,  /* prepared for the main kernel */
    SCRATCH_SUMS,    /* partial results */
    SCRATCH_FACTORS, /* a few numbers for each row of those */
    SCRATCH_WEIGHTS, /* a slice of a matrix, expanded; or an input's terms */
    SCRATCH_BLAS,
    SCRATCH_PREPARED, /* two GEMMs' inputs, which outlive an operation */
    SCRATCH_PREPARED_NEXT,
    SCRATCH_TABLES,
    SCRATCH_ARRIVALS, /* the decode GEMM's counters, which outlive it */
    SCRATCH_COUNT
} Scratch;

void *gpu_scratch(Gpu *gpu, Scratch which, size_t bytes);

/* Work. */

typedef struct {
    const char *name;
    int blocks[3]; /* with none, nothing is launched */
    int threads;
    size_t shared_bytes;
} Launch;

/* A kernel has one parameter, a struct. */
void gpu_launch(Gpu *gpu, const Launch *launch, const void *kernel, void *argument);

/* Decides for the launches that follow, those of a pass of so many rows, whether each starts before
 * the kernel ahead of it ends: programmatic dependent launch. See await_earlier_kernels(). */
void gpu_choose_overlap(Gpu *gpu, int rows);

/* Has `launch` queue the list's kernels, or replays the graph that it made of an equal list.
 * Whoever changes what a list would launch must have the graphs forgotten; a release of memory, or
 * a scratch buffer that grows, needs no such call. */
typedef void ListLauncher(void *context, const OpList *list);
void gpu_replay(Gpu *gpu, const OpList *list, ListLauncher *launch, void *context);
void gpu_forget_graphs(Gpu *gpu);
