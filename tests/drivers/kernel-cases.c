/* kernel-cases KERNELS: runs that set's main kernels once each, for scripts/count-instructions. On
 * standard error, each case lies between "begin" and "end PRODUCTS NAME". No count depends on the
 * values, so weights and KV are all one byte. */
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "cpu/cpu.h"
#include "cpu/internal.h"

enum { EXIT_USAGE = 2, FILLING = 0x30 };

static void *filled(size_t bytes) {
    return memset(xaligned(bytes), FILLING, bytes);
}

static void begin(void) {
    fputs("begin\n", stderr);
}

/* The first line stops the count, before any formatting. */
static void end(int products, const char *kernel, const char *type, int rows) {
    fputs("stop\n", stderr);
    fprintf(stderr, "end %d %s %s, %d row%s\n", products, kernel, type, rows, rows > 1 ? "s" : "");
}

static void run_gemm(Cpu *cpu, Format format, int rows) {
    enum { PAIRS = 4, OUTPUTS = PAIRS * 2 * TILE_ROWS, COLUMNS = 1024 };
    AUTO_FREE float *input = filled(sizeof(float) * rows * COLUMNS);
    AUTO_FREE float *output = filled(sizeof(float) * rows * OUTPUTS);
    AUTO_FREE void *weights = filled(cpu_matrix_bytes(format, OUTPUTS, COLUMNS));
    LinearOp op = {{format, OUTPUTS, COLUMNS, weights}, input, .output = output, .rows = rows};
    PackedRows packed = cpu_packed_rows(cpu->kernels, &op.matrix);
    packed.data = scratch_reserve(&cpu->rows, packed_bytes(&packed, rows));
    cpu_pack_input(cpu, &op, &packed, GROUP_ROWS);
    begin();
    cpu_multiply(cpu->kernels, &op, packed.data, 0, PAIRS);
    end(rows * OUTPUTS * COLUMNS, "GEMM", format_name(format), rows);
}

static void run_attention(const Kernels *kernels, KvType type, int rows) {
    enum { DIM = 128 };
    static SegmentScratch scratch;
    static float queries[MAX_QUERIES][DIM], sums[MAX_QUERIES][DIM];
    float largest[MAX_QUERIES], totals[MAX_QUERIES];
    AUTO_FREE void *page = filled(sizeof(uint16_t[2][PAGE_TOKENS][DIM]));
    Segment segment = {type, DIM, rows, .queries = queries[0]};
    for (int i = 0; i < SEGMENT_PAGES; i++)
        segment.blocks[i] = page;
    for (int q = 0; q < rows; q++)
        segment.ends[q] = SEGMENT_TOKENS;
    begin();
    kernels->attend(&segment, &scratch, &(PartialSoftmax){sums[0], largest, totals});
    end(rows * 2 * SEGMENT_TOKENS * DIM, "attention", type == KV_F16 ? "f16" : "fp8", rows);
}

/* A cell takes part in three products: recalling, updating and reading. */
static void run_delta(const Kernels *kernels, int rows) {
    static StateStrip state;
    static float vector[DELTA_DIM], out[STRIP_COLUMNS];
    DeltaToken tokens[GROUP_ROWS];
    for (int i = 0; i < rows; i++)
        tokens[i] = (DeltaToken){vector, vector, vector, out, 1, 1};
    begin();
    kernels->delta_steps(tokens, rows, &state, &state, &state);
    end(rows * 3 * DELTA_DIM * STRIP_COLUMNS, "DeltaNet", "f32", rows);
}

int main(int argc, char **argv) {
    static const Format formats[] = {FORMAT_Q8,    FORMAT_Q4_0, FORMAT_Q5_0,  FORMAT_Q4_K,
                                     FORMAT_Q5_K,  FORMAT_Q6_K, FORMAT_MXFP4, FORMAT_INT4_G128,
                                     FORMAT_NVFP4, FORMAT_BF16};
    static const int heights[] = {1, 4, 32};
    Error error = {"usage: kernel-cases KERNELS"};
    Cpu *cpu = argc == 2 ? (Cpu *)cpu_backend_open(argv[1], 1, &error) : NULL;
    if (!cpu) {
        fprintf(stderr, "error: %s\n", error.text);
        return EXIT_USAGE;
    }
    for (size_t h = 0; h < COUNT_OF(heights); h++) {
        for (size_t f = 0; f < COUNT_OF(formats); f++)
            run_gemm(cpu, formats[f], heights[h]);
        run_attention(cpu->kernels, KV_F16, heights[h]);
        run_attention(cpu->kernels, KV_FP8, heights[h]);
        run_delta(cpu->kernels, heights[h]);
    }
    cpu->backend.close(&cpu->backend);
    return 0;
}
