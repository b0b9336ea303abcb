/* The CUDA backend: backend.h in terms of the runtime layer and the kernels. */
#include "backend/backend.h"

#include <string.h>

#include "base/version.h"
#include "gpu/gemm.h"
#include "gpu/paths.h"

static void copy(Backend *self, void *to, const void *from, size_t bytes) {
    if (gpu_has_host_pool(gpu_of(self)))
        launch_copy(gpu_of(self), to, from, bytes);
    else
        gpu_copy(gpu_of(self), to, from, bytes);
}

static void launch_op(Backend *self, const Op *op, const Fused *fused) {
    Gpu *gpu = gpu_of(self);
    switch (op->kind) {
    case OP_EMBED:
        launch_embed(gpu, &op->embed);
        break;
    case OP_NORM:
        launch_norm(gpu, &op->norm);
        break;
    case OP_LAYER_NORM:
        launch_layer_norm(gpu, &op->layer_norm);
        break;
    case OP_GATHER:
        launch_gather(gpu, &op->gather);
        break;
    case OP_GLU:
        launch_glu(gpu, &op->glu);
        break;
    case OP_SOFT_CAP:
        launch_soft_cap(gpu, &op->soft_cap);
        break;
    case OP_ROUTE:
        launch_route(gpu, &op->route);
        break;
    case OP_EXPERTS:
        launch_mixture(gpu, &op->experts, fused);
        break;
    case OP_COPY:
        copy(self, op->copy.to, op->copy.from, op->copy.bytes);
        break;
    case OP_SWEEP:
        launch_sweep(gpu, op->sweep.data, op->sweep.bytes);
        break;
    case OP_LINEAR:
        launch_linear(gpu, fused);
        break;
    case OP_COPY_ROWS:
        launch_copy_rows(gpu, &op->copy_rows);
        break;
    case OP_PEER_GEMM:
        self->peer_gemm(self, &op->peer_gemm);
        break;
    case OP_ATTENTION:
        launch_attention(gpu, &op->attention, gemm_input_for(gpu, fused->next),
                         paths_sdpa_for(gpu, &op->attention));
        break;
    case OP_ENCODER_ATTENTION:
        launch_encoder_attention(gpu, &op->encoder_attention);
        break;
    case OP_DELTA:
        launch_delta(gpu, &op->delta, gemm_input_for(gpu, fused->next));
        break;
    case OP_COMMIT:
        launch_commit(gpu, &op->commit);
        break;
    case OP_ADVANCE:
        launch_advance(gpu, &op->advance);
        break;
    case OP_TOP_K:
        launch_top_k(gpu, &op->top_k);
        break;
    case OP_GROW:
        launch_grow(gpu, &op->grow);
        break;
    case OP_ACCEPT:
        launch_accept(gpu, &op->accept);
        break;
    }
}

/* Of the list's first batch, or else 1. */
static int rows_of(const OpList *list) {
    for (int i = 0; i < list->count; i++)
        if (op_batch(&list->ops[i]))
            return op_batch(&list->ops[i])->row_count;
    return 1;
}

static void launch_part(Backend *self, const OpList *list, int first, int end) {
    gpu_choose_overlap(gpu_of(self), rows_of(list));
    const Fused *fused = gemm_fusions(gpu_of(self), list, first == 0);
    for (int i = first; i < end; i++)
        launch_op(self, &list->ops[i], &fused[i]);
}

static void launch_list(void *self, const OpList *list) {
    launch_part(self, list, 0, list->count);
}

static void run(Backend *self, const OpList *list, int first, int end) {
    if (self->has_graphs && list->repeats && end - first == list->count && list->count)
        gpu_replay(gpu_of(self), list, launch_list, self);
    else
        launch_part(self, list, first, end);
}

static void close_backend(Backend *self) {
    gemm_close(gpu_of(self));
    paths_close(gpu_of(self));
    gpu_close(gpu_of(self));
}

/* It serves a process that shares nothing; the cache finds the kind by trying. */
static PoolKind first_pool_kind(const GpuFacts *info, SharingChoice choice) {
    bool is_before_thor = info->integrated && info->major < 10; /* and so has no IPC */
    if (choice == SHARING_AUTO)
        return is_before_thor ? POOL_CUDA_VMM : POOL_CUDA_IPC;
    return choice == SHARING_CUDA_IPC   ? POOL_CUDA_IPC
           : choice == SHARING_CUDA_VMM ? POOL_CUDA_VMM
                                        : POOL_HOST;
}

CudaBackendOpen coppice_cuda_open;

Backend *coppice_cuda_open(const char *build, Error *error, const Options *options) {
    if (strcmp(build, coppice_build) != 0) {
        error_format(error,
                     "the CUDA library is of build %s and this program of build %s: run `make` "
                     "with nvcc, which builds both",
                     coppice_build, build);
        return NULL;
    }
    Gpu *gpu = gpu_open(some_kernel(), options->cuda_overlap != SWITCH_OFF, error);
    if (!gpu)
        return NULL;
    Backend *backend = (Backend *)gpu;
    backend->close = close_backend;
    backend->pool_kind = first_pool_kind(&backend->gpu, options->sharing);
    backend->copy = copy;
    backend->run = run;
    backend->has_graphs = options->cuda_graphs != SWITCH_OFF;
    backend->matrix_bytes = weights_bytes;
    backend->write_band = weights_write_band;
    backend->tree_state_row_bytes = delta_tree_state_row_bytes;
    backend->experts_scratch_bytes = experts_scratch_bytes;
    paths_open(backend, options->activations);
    gemm_open(backend);
    return backend;
}
