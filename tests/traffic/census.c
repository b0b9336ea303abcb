/* census 27b|4b w4a4|w4a16|q4_k_m|q3_k
 *
 * What a turn of the replay launches, on an emulated device that runs nothing. Prints a line for
 * its prefill, one for each other path that start-up timing or tuning may give a prefill's 16-bit
 * activations (`expanded`, `terms`), and one for a verification pass, with:
 *
 *   launches      of kernels and of cuBLASLt
 *   weights       the bytes of the model's that a pass must read
 *   moved         those that the GEMMs read, and that are expanded and written for them
 *   activations   the bytes of the GEMMs' inputs, sums and FP32 results, each written once and
 *                 read once, as if no cache held any
 *
 * The bytes follow from each launch's arguments. count-traffic meters the same kernels at work. */
#include <string.h>

#include "base/version.h"
#include "engine/prefiller.h"
#include "engine/sizes.h"
#include "gpu/paths.h"
#include "gpu/runtime/blas.h"
#include "model/batcher.h"
#include "model/forward.h"
#include "model/load.h"
#include "model/synthetic.h"
#include "model/traffic.h"

enum { CONTEXT = 13500, NEW_TOKENS = 463, NODES = 16 };

CudaBackendOpen coppice_cuda_open;

/* Counting, by the linker's --wrap */

static struct { double launches, moved, activations; } tally;

#define WRAP(Result, name, ...)                                                                    \
    Result name##_itself(__VA_ARGS__) __asm__("__real_" #name);                                    \
    Result name##_counted(__VA_ARGS__) __asm__("__wrap_" #name);                                   \
    Result name##_counted(__VA_ARGS__)

static double bytes_of(Format format, double rows, int columns) {
    return rows * (double)traffic_of_weight((Weight){format, 1, .columns = columns});
}

static void count_activations(int tokens, Format format, int width) {
    tally.activations += 2 * bytes_of(format, tokens, width);
}

WRAP(void, gpu_launch, Gpu *gpu, const Launch *launch, const void *kernel, void *argument) {
    tally.launches += launch->blocks[0] && launch->blocks[1] && launch->blocks[2];
    gpu_launch_itself(gpu, launch, kernel, argument);
}

static Matmul last_matmul;

WRAP(bool, blas_multiply, Blas *blas, const Matmul *matmul) {
    tally.launches++;
    tally.moved += bytes_of(matmul->format, matmul->rows, matmul->columns);
    count_activations(matmul->tokens, matmul->sum_format, matmul->rows);
    last_matmul = *matmul;
    return blas_multiply_itself(blas, matmul);
}

/* Slices share an input, and a result that only the next GEMM takes is that GEMM's input. */
WRAP(void, launch_finish, Gpu *gpu, const LinearOp *op, const Sums *sums, const Input *next) {
    if (sums->first_row == 0) {
        count_activations(last_matmul.tokens, last_matmul.format, last_matmul.columns);
        if (!next || op->mode == LINEAR_ADD)
            count_activations(op->rows, FORMAT_F32, linear_width(op));
    }
    launch_finish_itself(gpu, op, sums, next);
}

WRAP(void, launch_split, Gpu *gpu, const Weights *wide, const Weights *terms) {
    count_activations(wide->rows, FORMAT_F16, wide->columns);
    launch_split_itself(gpu, wide, terms);
}

WRAP(void, launch_expand, Gpu *gpu, const Weights *weights, int first, int rows, uint16_t *to) {
    tally.moved += bytes_of(weights->format, rows, weights->columns) +
                   bytes_of(FORMAT_F16, rows, weights->columns);
    launch_expand_itself(gpu, weights, first, rows, to);
}

WRAP(void, launch_decode_gemms, Gpu *gpu, const DecodeLaunch *gemms, GemmGroup group) {
    const Weights *input = &gemms->gemms->input;
    count_activations(input->rows, FORMAT_F16, input->columns);
    for (int i = 0; i < gemms->count; i++) {
        const Weights *weights = &gemms->gemms[i].weights;
        tally.moved += bytes_of(weights->format, weights->rows, weights->columns);
        count_activations(input->rows, FORMAT_F32, weights->rows);
    }
    launch_decode_gemms_itself(gpu, gemms, group);
}

/* The blocks take a round of items at once, and share a band only within the round. */
WRAP(void, launch_tiled_gemm, Gpu *gpu, const TiledGemm *gemm, bool native) {
    int blocks = tiled_blocks(gpu, gemm), tiles = gemm->tiles.most, columns = gemm->weights.columns;
    for (int first = 0; first < gemm->bands * tiles; first += tiles) {
        int rounds = (first + tiles - 1) / blocks - first / blocks + 1;
        tally.moved += rounds * bytes_of(gemm->weights.format, MATRIX_BAND, columns);
    }
    count_activations(gemm->tokens, FORMAT_F16, columns);
    count_activations(gemm->tokens, FORMAT_F32, gemm->epilogue.width);
    launch_tiled_gemm_itself(gpu, gemm, native);
}

/* What a race at start-up would have found. */
static Shortcuts winners;

WRAP(Shortcuts, paths_for, Gpu *gpu, const Matrix *matrix) {
    Shortcuts taken = paths_for_itself(gpu, matrix);
    taken.expands |= winners.expands;
    taken.in_terms |= winners.in_terms && matrix->format == FORMAT_NVFP4;
    return taken;
}

static bool report(const char *name, const Model *model, Error *error) {
    printf("%s %.0f %.0f %.0f %.0f\n", name, tally.launches,
           (double)traffic_of_pass(&model->plan, CONTEXT).weights, tally.moved, tally.activations);
    memset(&tally, 0, sizeof tally);
    return model->backend->finish(model->backend, error);
}

/* The model */

static bool choose_shape(const char *name, ModelConfig *config, Error *error) {
    bool is_4b = strcmp(name, "4b") == 0;
    if (!is_4b && strcmp(name, "27b") != 0)
        return error_set(error, "the model must be 27b or 4b, not '%s'", name);
    if (!synthetic_config(is_4b ? "qwen3.5-9b" : SYNTHETIC_27B, config, error))
        return false;
    if (is_4b) { /* which has the 9B's layers and heads */
        config->hidden = 2560;
        config->intermediate = 9216;
    }
    return true;
}

/* `most`, with Q6_K for the head and in about half of the layers for the down projection and the
 * values. Those then part from the rest of their projection: attention's queries and keys, or
 * DeltaNet's z. No weight is read, so the pool's layout may stay. */
static void mix_k_quants(ModelPlan *plan, Format most) {
    int layers = plan->config.layers;
    for (int i = 0; i < plan->layer_count; i++) {
        LayerPlan *layer = &plan->layers[i];
        Weight *in = layer->qkv_proj;
        in->format = layer->o_proj.format = layer->mlp_in->format = layer->mlp_out.format = most;
        if (i >= layers / 8 && i < layers / 8 * 7 && (i - layers / 8) % 3 != 2)
            continue;
        in[1] = in[0];
        in[1].rows =
            layer->is_delta ? layer->o_proj.columns : plan->config.kv_heads * plan->config.head_dim;
        in[0].rows -= in[1].rows;
        in[!layer->is_delta].format = layer->mlp_out.format = FORMAT_Q6_K;
    }
    plan->head.format = FORMAT_Q6_K;
}

/* The passes */

static Lease lease = {.partial_page = -1, .source_slot = NO_SLOT};

static bool prefill(const char *name, Shortcuts won, const Model *model, const Options *options,
                    Error *error) {
    winners = won;
    static int32_t ids[CONTEXT];
    Prefiller *prefiller =
        prefiller_new(model, prefill_chunk_rows(options, &model->plan, model->backend), error);
    Prompt prompt = {&lease, ids, CONTEXT, .computed = CONTEXT - NEW_TOKENS};
    memset(&tally, 0, sizeof tally);
    bool ok = prefiller && prefiller_step(prefiller, &prompt, error) && report(name, model, error);
    prefiller_free(prefiller);
    return ok;
}

static bool verify(const Model *model, Error *error) {
    const ModelConfig *config = &model->plan.config;
    Workspace workspace = {.backend = model->backend};
    Forward forward;
    Batcher batcher;
    forward_init(&forward, model, &workspace, NODES, NODES);
    batcher_init(&batcher, &workspace, NODES, 1);
    float *hidden = workspace_add(&workspace, NODES, config->hidden * sizeof(float));
    float *logits = workspace_add(&workspace, NODES, config->vocab * sizeof(float));
    bool ok = workspace_check(&workspace, error);
    if (ok) {
        batcher_begin(&batcher);
        batcher_add_sequence(&batcher, lease.pages, CONTEXT, 0, true);
        batcher_add_blank_tree(&batcher, 0, NODES);
        forward_target(&forward, &batcher.ops, batcher_send(&batcher), hidden);
        forward_logits(&forward, &batcher.ops, hidden, NODES, logits);
        batcher_run(&batcher);
        ok = report("verify", model, error);
    }
    batcher_free(&batcher);
    workspace_free(&workspace);
    return ok;
}

static bool run(Model *model, const char *shape, const char *weights, Error *error) {
    bool narrows = strcmp(weights, "w4a4") == 0, is_q3 = strcmp(weights, "q3_k") == 0;
    bool is_gguf = is_q3 || strcmp(weights, "q4_k_m") == 0;
    if (!narrows && !is_gguf && strcmp(weights, "w4a16") != 0)
        return error_set(error, "the weights must be w4a4, w4a16, q4_k_m or q3_k, not '%s'",
                         weights);
    Options options = {.quant = QUANT_NVFP4,
                       .activations = narrows ? ACTIVATIONS_NARROW : ACTIVATIONS_F16,
                       .cuda_graphs = SWITCH_OFF};
    ModelConfig config;
    if (!choose_shape(shape, &config, error) ||
        !(model->backend = coppice_cuda_open(coppice_build, error, &options)))
        return false;
    model->backend->check_gemms = NULL; /* there are no results to check, nor times to compare */
    Checkpoint *checkpoint = checkpoint_random(&config, model->backend, &options);
    model->plan = checkpoint->plan;
    checkpoint_close(checkpoint);
    if (is_gguf)
        mix_k_quants(&model->plan, is_q3 ? FORMAT_Q3_K : FORMAT_Q4_K);
    bool has_nvfp4 = has_tensor_cores_for(gpu_of(model->backend), FORMAT_NVFP4);
    bool may_expand = !narrows || !has_nvfp4, may_split = !narrows && !is_gguf && has_nvfp4;
    return model_create_pools(model, 1, 1, error) &&
           prefill("prefill", (Shortcuts){0}, model, &options, error) &&
           (!may_expand ||
            prefill("expanded", (Shortcuts){.expands = true}, model, &options, error)) &&
           (!may_split ||
            prefill("terms", (Shortcuts){.in_terms = true}, model, &options, error)) &&
           verify(model, error);
}

int main(int argc, char **argv) {
    static Model model;
    Error error;
    bool ok = argc == 3 ? run(&model, argv[1], argv[2], &error)
                        : error_set(&error, "it takes a model and its weights");
    if (!ok)
        fprintf(stderr, "census: %s\n", error.text);
    model_close(&model);
    return !ok;
}
