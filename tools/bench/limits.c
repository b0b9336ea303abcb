/* `coppice bench limits`: how fast a CPU could run a model, by its peak rate of 8-bit dot products
 * and its memory's bandwidth. The peak comes of the bare instructions, and of none of our kernels.
 */
#include <string.h>

#include "../cli/results.h"
#include "bench.h"
#include "cpu/cpu.h"
#include "model/synthetic.h"
#include "model/traffic.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

/* Enough independent sums to fill every multiplier's pipeline, within AVX2's 16 registers. */
enum { SUMS = 12, STEPS = 1 << 18, TASKS_PER_THREAD = 16, PEAK_FIGURES = 8 };

/* Repeats `step`, which adds the products of `a` and `b` to `sum`. The empty statements keep the
 * compiler from seeing that all the products are the same. */
#define DOT_LOOP(name, features, Vector, kind, step)                                               \
    __attribute__((target(features))) static void name(void *context, int task, int thread) {      \
        (void)context, (void)task, (void)thread;                                                   \
        Vector sums[SUMS] = {0}, a = {0x01020304}, b = {0x04030201};                               \
        __asm__ volatile("" : "+" kind(b));                                                        \
        for (int i = 0; i < STEPS; i++) {                                                          \
            _Pragma("GCC unroll 12") for (int s = 0; s < SUMS; s++) {                              \
                Vector sum = sums[s];                                                              \
                __asm__ volatile("" : "+" kind(a));                                                \
                sum = (step);                                                                      \
                __asm__ volatile("" : "+" kind(sum));                                              \
                sums[s] = sum;                                                                     \
            }                                                                                      \
        }                                                                                          \
    }

#if defined(__x86_64__)
DOT_LOOP(dot_vnni, "avx512f,avx512vnni", __m512i, "v", _mm512_dpbusd_epi32(sum, a, b))
DOT_LOOP(dot_avx512, "avx512f,avx512bw", __m512i, "v",
         _mm512_add_epi16(sum, _mm512_maddubs_epi16(a, b)))
DOT_LOOP(dot_avx2, "avx2", __m256i, "x", _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b)))
#elif defined(__aarch64__)
#if defined(__ARM_FEATURE_DOTPROD) && defined(__ARM_FEATURE_MATMUL_INT8)
#define ARM_FEATURES "+dotprod+i8mm" /* naming an architecture would undo -mcpu */
#elif defined(__ARM_FEATURE_DOTPROD)
#define ARM_FEATURES "+i8mm"
#else
#define ARM_FEATURES "arch=armv8.2-a+dotprod+i8mm"
#endif
DOT_LOOP(dot_i8mm, ARM_FEATURES, int32x4_t, "w", vmmlaq_s32(sum, (int8x16_t)a, (int8x16_t)b))
DOT_LOOP(dot_dotprod, ARM_FEATURES, int32x4_t, "w", vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b))
#endif

typedef struct {
    const char *kernels, *instruction;
    int products; /* of one step */
    Task *loop;
} DotLoop;

static const DotLoop dot_loops[] = {
#if defined(__x86_64__)
    {"avx512vnni", "VPDPBUSD", 64, dot_vnni},
    {"avx512", "VPMADDUBSW", 64, dot_avx512},
    {"avx2", "VPMADDUBSW", 32, dot_avx2},
#elif defined(__aarch64__)
    {"i8mm", "SMMLA", 32, dot_i8mm},
    {"dotprod", "SDOT", 16, dot_dotprod},
#endif
    {0},
};

typedef struct {
    Threads *threads;
    const DotLoop *dots;
    int tasks;
} PeakWork;

static void run_dots(void *context) {
    const PeakWork *work = context;
    threads_run(work->threads, work->tasks, work->dots->loop, NULL);
}

/* Multiplications and additions a second, with this CPU's best instruction. NaN if it has none. */
static double measure_peak(Bench *bench) {
    const DotLoop *dots = dot_loops;
    while (dots->kernels && strcmp(dots->kernels, cpu_kernel_names(0)) != 0)
        dots++;
    if (!dots->kernels)
        return NAN;
    PeakWork work = {bench->threads, dots, TASKS_PER_THREAD * threads_count(bench->threads)};
    double least_ms = NAN;
    for (int i = 0; i < PEAK_FIGURES; i++)
        least_ms = fmin(least_ms, bench_measure(bench, run_dots, &work));
    double rate = 2e3 * dots->products * SUMS * STEPS * work.tasks / least_ms;
    printf("8-bit dot products %.3f TOPS, by %s\n", rate / 1e12, dots->instruction);
    return rate;
}

/* Of one row of the prefill, on average: its matrices, and attention over the rows before it. */
static double prefill_operations(const Bench *bench) {
    const ModelPlan *plan = &bench->model.plan;
    const ModelConfig *c = &plan->config;
    double seen = bench->prompt_tokens - (bench->new_tokens - 1) / 2.0;
    double operations = traffic_row_flops(plan);
    for (const LayerPlan *layer = plan->layers; layer < plan->layers + c->layers; layer++)
        if (!layer->is_delta)
            operations += 4.0 * c->heads * config_head_shape(c, layer->is_sliding).dim *
                          (layer->is_sliding ? MIN(seen, c->window) : seen);
    return operations;
}

static void report_limits(Bench *bench) {
    double peak = measure_peak(bench), operations = prefill_operations(bench);
    double bytes = (double)traffic_moved(traffic_of_pass(&bench->model.plan, bench->prompt_tokens));
    json_object *results = bench->results;
    json_put_number(results, "int8_tops", peak / 1e12);
    json_put_number(results, "prefill_operations", operations);
    json_put_number(results, "prefill_tokens_per_s", peak / operations);
    json_put_number(results, "decode_bytes", bytes);
    json_put_number(results, "decode_tokens_per_s", bench->read_rate / bytes);
    if (!bench_is_running(bench))
        return;
    printf("a token at a context of %d:\n", bench->prompt_tokens);
    printf("  prefill takes %.3f G operations, so at most %s tok/s\n", operations / 1e9,
           cell_of(peak / operations, 1).text);
    printf("  decode moves %.1f MB, so at most %.1f tok/s without drafts\n", bytes / 1e6,
           bench->read_rate / bytes);
}

Status bench_limits_command(int count, char **arguments, Error *error) {
    Bench bench;
    const Flag flags[] = {BENCH_FLAGS(bench), {0}};
    Syntax syntax = {.usage = "coppice bench limits --model MODEL [options]\n\nMeasures the CPU's "
                              "peak rate of 8-bit dot products and its memory's bandwidth,\nand "
                              "gives the speeds that they allow the model.",
                     .flags = flags};
    if (!bench_parse(&bench, syntax, count, arguments, error))
        return STATUS_USAGE;
    if (!bench.synthetic && !bench.options.model)
        return usage_error(error, "give --model or --synthetic");
    if (bench.options.backend == BACKEND_CUDA)
        return usage_error(error,
                           "this is for the CPU; `coppice bench kernels` has a GPU's limits");
    bench.options.backend = BACKEND_CPU;
    if (bench_open(&bench))
        report_limits(&bench);
    return bench_close(&bench);
}
