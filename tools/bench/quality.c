/* coppice bench quality: how far a model's next-token distributions lie from the original's. */
#include <math.h>
#include <string.h>

#include "../cli/command.h"
#include "../cli/results.h"
#include "../cli/terminal.h"
#include "../model/layerwise.h"
#include "base/memory.h"
#include "base/threads.h"

enum { DEFAULT_TOKENS = 8192 };
enum { REFERENCE, TESTED, SIDES };

/* Of one position, or the sums over many. In nats. */
typedef struct {
    double loss[SIDES]; /* -log p of the token that follows */
    double divergence;  /* KL(reference || tested) */
    bool agrees;
} Score;

typedef struct {
    const char *path, *reference, *json_path;
    int tokens;

    Options options[SIDES];
    Layerwise models[SIDES];
    Corpus corpus;
    float *logits[SIDES];   /* [LAYERWISE_LOGIT_ROWS][vocab] */
    const int32_t *targets; /* of those rows */
    Score *scores;          /* of every position that has a next token */
    size_t score_count;
} QualityBench;

static int argmax(const float *logits, int count) {
    int best = 0;
    for (int i = 1; i < count; i++)
        best = logits[i] > logits[best] ? i : best;
    return best;
}

static void score_row(void *context, int row, int thread) {
    (void)thread;
    const QualityBench *bench = context;
    size_t at = (size_t)row * bench->models[REFERENCE].checkpoint->plan.config.vocab;
    const float *p = bench->logits[REFERENCE] + at, *q = bench->logits[TESTED] + at;
    int count = bench->corpus.vocabulary, p_best = argmax(p, count), q_best = argmax(q, count);
    double p_sum = 0, q_sum = 0, gap = 0;
    for (int i = 0; i < count; i++) {
        float p_log = p[i] - p[p_best], q_log = q[i] - q[q_best];
        double weight = expf(p_log);
        p_sum += weight;
        q_sum += expf(q_log);
        gap += weight * (p_log - q_log);
    }
    int target = bench->targets[row];
    bench->scores[bench->score_count + row] =
        (Score){{log(p_sum) + p[p_best] - p[target], log(q_sum) + q[q_best] - q[target]},
                gap / p_sum + log(q_sum / p_sum),
                p_best == q_best};
}

static bool score_sample(QualityBench *bench, Threads *threads, size_t first, int length,
                         Error *error) {
    for (int at = 0, rows; at < length - 1; at += rows) {
        rows = MIN(length - 1 - at, LAYERWISE_LOGIT_ROWS);
        for (int side = 0; side < SIDES; side++)
            if (!layerwise_logits(&bench->models[side], first + at, rows, bench->logits[side],
                                  error))
                return false;
        bench->targets = bench->corpus.ids.ids + first + at + 1;
        threads_run(threads, rows, score_row, bench);
        bench->score_count += rows;
    }
    return true;
}

static bool score(QualityBench *bench, Error *error) {
    const Corpus *corpus = &bench->corpus;
    for (int side = 0; side < SIDES; side++)
        bench->logits[side] = xcalloc(bench->models[side].checkpoint->plan.config.vocab,
                                      LAYERWISE_LOGIT_ROWS * sizeof(float));
    bench->scores = xcalloc(corpus->ids.count, sizeof(Score));
    Threads *threads = threads_new(bench->options[TESTED].threads);
    bool ok = true;
    for (size_t i = 0, at = 0; ok && i < corpus->lengths.count; at += corpus->lengths.ids[i++])
        ok = score_sample(bench, threads, at, corpus->lengths.ids[i], error);
    threads_free(threads);
    return ok;
}

static int compare_divergences(const void *a, const void *b) {
    double first = ((const Score *)a)->divergence, second = ((const Score *)b)->divergence;
    return (first > second) - (first < second);
}

/* NULL if a figure is not finite. */
static json_object *summarise(QualityBench *bench, Error *error) {
    double count = (double)bench->score_count, agreements = 0, squares = 0;
    Score sum = {0};
    for (const Score *s = bench->scores; s < bench->scores + bench->score_count; s++) {
        sum.loss[REFERENCE] += s->loss[REFERENCE];
        sum.loss[TESTED] += s->loss[TESTED];
        sum.divergence += s->divergence;
        squares += s->divergence * s->divergence;
        agreements += s->agrees;
    }
    if (!isfinite(sum.loss[REFERENCE] + sum.loss[TESTED] + sum.divergence)) {
        error_format(error, "the %s gives logits that are not finite",
                     isfinite(sum.loss[REFERENCE]) ? "model" : "reference");
        return NULL;
    }
    qsort(bench->scores, bench->score_count, sizeof(Score), compare_divergences);
    double mean = sum.divergence / count, variance = fmax(squares / count - mean * mean, 0);
    const Layerwise *tested = &bench->models[TESTED];
    json_object *results = json_object_new_object();
    json_put_text(results, "model", tested->options.model);
    json_put_text(results, "reference", bench->options[REFERENCE].model);
    json_put_text(results, "format", format_name(tested->checkpoint->format));
    json_put_text(results, "kv_dtype", tested->checkpoint->plan.kv_type == KV_F16 ? "f16" : "fp8");
    json_put_text(results, "backend", tested->backend->name);
    json_object_object_add(results, "predictions", json_object_new_uint64(bench->score_count));
    json_put_number(results, "reference_perplexity", exp(sum.loss[REFERENCE] / count));
    json_put_number(results, "perplexity", exp(sum.loss[TESTED] / count));
    json_put_number(results, "kl", mean);
    json_put_number(results, "kl_standard_error", sqrt(variance / fmax(count - 1, 1)));
    json_put_number(results, "kl_p99",
                    bench->scores[CEIL_DIV(bench->score_count * 99, 100) - 1].divergence);
    json_put_number(results, "top1_agreement", agreements / count);
    return results;
}

static void print_results(const json_object *results) {
    const char *model = json_text(results, "model", "");
    terminal_write(stdout, model, strlen(model));
    printf(": %s weights, %s KV, on the %s backend, %.0f predictions\n\n",
           json_text(results, "format", ""), json_text(results, "kv_dtype", ""),
           json_text(results, "backend", ""), figure(results, "predictions"));
    printf("perplexity       %.4f, and %.4f for the reference\n", figure(results, "perplexity"),
           figure(results, "reference_perplexity"));
    printf("KL divergence    %.5f nats, standard error %.5f, 99th percentile %.4f\n",
           figure(results, "kl"), figure(results, "kl_standard_error"), figure(results, "kl_p99"));
    printf("top-1 agreement  %.2f%%\n", 100 * figure(results, "top1_agreement"));
}

static bool check_models(const QualityBench *bench, Error *error) {
    const Checkpoint *reference = bench->models[REFERENCE].checkpoint;
    int vocab = bench->models[TESTED].checkpoint->plan.config.vocab;
    if (!bench->reference && checkpoint_is_quantised(reference))
        return error_set(error, "%s is quantised, so name its original with --reference",
                         bench->options[TESTED].model);
    return reference->plan.config.vocab == vocab ||
           error_set(error, "the model has %d tokens and the reference %d, so they don't compare",
                     vocab, reference->plan.config.vocab);
}

static bool measure(QualityBench *bench, Error *error) {
    Layerwise *reference = &bench->models[REFERENCE], *tested = &bench->models[TESTED];
    return results_check_path(bench->json_path, error) &&
           layerwise_open(tested, &bench->options[TESTED], error) &&
           layerwise_open(reference, &bench->options[REFERENCE], error) &&
           config_check_generates(&tested->checkpoint->plan.config, error) &&
           config_check_generates(&reference->checkpoint->plan.config, error) &&
           check_models(bench, error) &&
           corpus_read(&bench->corpus, bench->path, bench->tokens, &reference->options,
                       &reference->checkpoint->plan.config, error) &&
           layerwise_run(tested, &bench->corpus, "the model", error) &&
           layerwise_run(reference, &bench->corpus, "the reference", error) && score(bench, error);
}

static Status run(QualityBench *bench, Error *error) {
    AUTO_PUT json_object *results = measure(bench, error) ? summarise(bench, error) : NULL;
    if (results)
        print_results(results);
    bool ok = results && results_write(bench->json_path, results, error);
    for (int side = 0; side < SIDES; side++) {
        layerwise_close(&bench->models[side]);
        free(bench->logits[side]);
    }
    free(bench->scores);
    corpus_free(&bench->corpus);
    return ok                                              ? STATUS_OK
           : layerwise_was_stopped(&bench->models[TESTED]) ? STATUS_INTERRUPTED
                                                           : STATUS_FAILED;
}

Status quality_command(int count, char **arguments, Error *error) {
    QualityBench bench = {.tokens = DEFAULT_TOKENS};
    const Flag flags[] = {
        {"--reference", "MODEL", "the original (default: --model, not quantised at load)",
         .text = &bench.reference},
        {"--tokens", "N", "most tokens to read (default: 8192)", .count = &bench.tokens},
        {"--json", "FILE", "also write the results there", .text = &bench.json_path},
        {0},
    };
    Options *tested = &bench.options[TESTED], *reference = &bench.options[REFERENCE];
    Syntax syntax = {
        "coppice bench quality FILE --model MODEL [options]\n\nGives perplexity, KL divergence and "
        "top-1 agreement with the unquantised model, on\nchats (.jsonl) or text. The options of "
        "`coppice serve` apply too, such as --quant,\n--kv-dtype, --backend and --context, which "
        "bounds a sample (default: 2048).",
        flags, .operand = &bench.path, .options = tested};
    if (!command_parse(&syntax, count, arguments, error))
        return STATUS_USAGE;
    if (!bench.path || !tested->model)
        return usage_error(error, "no %s given: coppice bench quality FILE --model MODEL",
                           bench.path ? "model" : "file");
    tested->speculation = SPECULATION_OFF;
    *reference = *tested;
    layerwise_ask_for_exact(reference);
    if (bench.reference) {
        reference->model = bench.reference;
        reference->revision = NULL;
    }
    return run(&bench, error);
}
