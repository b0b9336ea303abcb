/* coppice-check: every operation of a backend against the reference. */
#include <stdlib.h>
#include <string.h>

#include "backend/reference.h"
#include "cases.h"
#include "cpu/cpu.h"
#include "model/device.h"

static const char usage[] =
    "usage: coppice-check [OPTION...] cpu [KERNELS]\n"
    "       coppice-check [OPTION...] cuda LIBRARY\n"
    "options: --verbose, --large, --only TEXT, --share INDEX COUNT (an index from 0),\n"
    "         --candidate N (of each tunable choice, counted from its default)\n";

enum { EXIT_USAGE = 2, EXIT_NO_BACKEND = 3 };

/* FP32, but for Q8, NVFP4 and blocks, where activations are rounded to int8 per 32 columns. */
static const Bounds cpu_bounds = {.fp32 = 2e-5f,
                                  .f32_embed = 0,
                                  .float_linear = 5e-5f,
                                  .q8_linear = 3e-2f,
                                  .coded_linear = 3e-2f,
                                  .f16_attention = 2e-3f,
                                  .fp8_attention = 4e-2f,
                                  .delta = 2e-4f};

/* Tensor cores take F16 operands, of 11 significant bits, and sum in FP32. The rest is FP32. */
static const Bounds cuda_bounds = {.fp32 = 2e-5f,
                                   .f32_embed = 5e-4f,
                                   .float_linear = 3e-3f,
                                   .q8_linear = 3e-3f,
                                   .coded_linear = 3e-3f,
                                   .f16_attention = 8e-3f,
                                   .fp8_attention = 4e-2f,
                                   .delta = 5e-2f};

/* Closes the backend. False if there is none. */
static bool check_backend(Suite *suite, Backend *backend, const Error *why_not) {
    if (!backend) {
        fprintf(stderr, "coppice-check: %s\n", why_not->text);
        return false;
    }
    printf("%s: %s\n", backend->name, backend->description);
    suite->backend = backend;
    backend->tuning.sweep = suite->candidate;
    check_memory(suite);
    check_gemms(suite);
    check_experts(suite);
    check_stateful(suite);
    check_encoders(suite);
    check_sampling(suite);
    backend->close(backend);
    return true;
}

static bool check_cpu(Suite *suite, const char *kernels) {
    enum { THREADS = 3 }; /* divides no size evenly */
    Error error;
    suite->bounds = cpu_bounds;
    /* x86_q8.h's rounding suits real activations. These are uniform, and lose 2.5 times more. */
    if (strcmp(kernels, "avx2") == 0 || strcmp(kernels, "avx512") == 0)
        suite->bounds.q8_linear *= 2.5f;
    return check_backend(suite, cpu_backend_open(kernels, THREADS, &error), &error);
}

static int number(const char *text) {
    return (int)strtol(text, NULL, 10);
}

int main(int argc, char **argv) {
    Suite suite = {.only = "", .shares = 1};
    for (argc--, argv++; argc; argc--, argv++) {
        if (!strcmp(argv[0], "--verbose"))
            suite.verbose = true;
        else if (!strcmp(argv[0], "--large"))
            suite.large = true;
        else if (!strcmp(argv[0], "--only") && argc > 1)
            argc--, suite.only = *++argv;
        else if (!strcmp(argv[0], "--candidate") && argc > 1)
            argc--, suite.candidate = number(*++argv);
        else if (!strcmp(argv[0], "--share") && argc > 2)
            argc -= 2, suite.share = number(*++argv), suite.shares = number(*++argv);
        else
            break;
    }
    bool cpu = (argc == 1 || argc == 2) && !strcmp(argv[0], "cpu");
    bool cuda = argc == 2 && !strcmp(argv[0], "cuda");
    if (!(cpu || cuda) || suite.candidate < 0 || suite.share < 0 || suite.share >= suite.shares) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }

    Error error;
    bool opened = true;
    suite.reference = reference_backend_open();
    suite.bounds = cuda_bounds;
    if (!cpu)
        opened = check_backend(&suite, device_open_library(argv[1], &(Options){0}, &error), &error);
    else if (argc == 2)
        opened = check_cpu(&suite, argv[1]);
    else
        for (int i = 0; opened && cpu_kernel_names(i); i++)
            opened = check_cpu(&suite, cpu_kernel_names(i));
    suite.reference->close(suite.reference);
    if (!opened)
        return EXIT_NO_BACKEND;
    printf("%d passed, %d failed\n", suite.passed, suite.failed);
    return suite.failed || !suite.passed;
}
