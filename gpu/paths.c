#include "gpu/paths.h"

#include "base/buffer.h"
#include "base/floats.h"
#include "base/memory.h"
#include "base/random.h"
#include "gpu/gemm.h"

/* Of matrices of one shape. */
typedef struct {
    Matrix shape;
    bool narrow, in_terms, expands;
} Winners;

typedef struct Paths {
    Shortcuts shortcuts[CODING_COUNT];
    Buffer winners;
    bool avoids_sdpa, uses_sdpa;
    Sdpa *sdpa;
    int sdpa_above; /* it won with more rows than this */
    FastPaths used; /* since the last check. A graph may repeat any of them. */
} Paths;

static Paths *paths_of(Gpu *gpu) {
    return *gpu_paths(gpu);
}

static int capability(Gpu *gpu) {
    return gpu_info(gpu)->major * 10 + gpu_info(gpu)->minor;
}

bool has_tensor_cores_for(Gpu *gpu, Format format) {
    return format == FORMAT_NVFP4 ? capability(gpu) >= 100
           : format == FORMAT_FP8 ? capability(gpu) >= 89
                                  : format == FORMAT_F16 || format == FORMAT_BF16;
}

Shortcuts *paths_shortcuts(Gpu *gpu, Coding coding) {
    return &paths_of(gpu)->shortcuts[coding];
}

/* It moves when another shape is first met. */
static Winners *winners_for(Gpu *gpu, const Matrix *m) {
    Buffer *list = &paths_of(gpu)->winners;
    for (Winners *w = (Winners *)list->data; w && (char *)w < list->data + list->length; w++)
        if (w->shape.format == m->format && w->shape.rows == m->rows &&
            w->shape.columns == m->columns)
            return w;
    buffer_add(list, &(Winners){*m, .narrow = true}, sizeof(Winners));
    return (Winners *)(list->data + list->length) - 1;
}

Shortcuts paths_for(Gpu *gpu, const Matrix *matrix) {
    Shortcuts taken = *paths_shortcuts(gpu, weights_of(matrix).coding);
    const Winners *winners = winners_for(gpu, matrix);
    taken.narrow &= winners->narrow;
    taken.in_terms &= winners->in_terms;
    taken.expands &= winners->expands;
    return taken;
}

Sdpa *paths_sdpa_for(Gpu *gpu, const AttentionOp *op) {
    const Paths *paths = paths_of(gpu);
    const Batch *batch = op->batch;
    if (!paths->uses_sdpa || !op->output || op->window || op->first_entry || batch->has_tree ||
        batch->sequence_count != 1 || batch->row_count <= FEW_TOKENS)
        return NULL;
    SdpaShape shape = sdpa_operands(paths->sdpa)->shape;
    if (op->heads != shape.heads || op->kv.kv_heads != shape.kv_heads ||
        op->kv.head_dim != shape.head_dim || batch->row_count > shape.rows)
        return NULL;
    if (!gpu_trial(gpu)->is_on &&
        !tuning_choose(gpu_tuning(gpu), 2, batch->row_count > paths->sdpa_above,
                       "cudnn attention, %d rows", tuning_rows(batch->row_count)))
        return NULL;
    paths_note_use(gpu, FAST_ATTENTION);
    return paths->sdpa;
}

/* Faults */

void paths_note_use(Gpu *gpu, FastPaths paths) {
    if (!gpu_has_failed(gpu))
        paths_of(gpu)->used |= paths;
}

/* The libraries first: they may choose kernels that the check has not seen. */
static FastPaths suspect_paths(Backend *self) {
    Gpu *gpu = gpu_of(self);
    FastPaths used = gpu_ran_out_of_memory(gpu) ? 0 : paths_of(gpu)->used;
    FastPaths libraries = used & ~(FAST_NVFP4_CONVERSION | FAST_FP8_CONVERSION);
    return libraries ? libraries : used;
}

static void drop_sdpa(Paths *paths) {
    sdpa_close(paths->sdpa);
    paths->sdpa = NULL;
    paths->uses_sdpa = false;
}

static void avoid_paths(Backend *self, FastPaths avoided) {
    Gpu *gpu = gpu_of(self);
    gpu_forget_graphs(gpu);
    for (Coding coding = 0; coding < CODING_COUNT; coding++) {
        Shortcuts *shortcuts = paths_shortcuts(gpu, coding);
        shortcuts->native &= !(avoided & conversion_of(coding));
        shortcuts->narrow &= !(avoided & gemm_of(coding));
        shortcuts->in_terms &= !(avoided & gemm_of(coding));
        shortcuts->expands &= !(avoided & FAST_EXPANSION);
    }
    if (avoided & FAST_ATTENTION) {
        paths_of(gpu)->avoids_sdpa = true;
        drop_sdpa(paths_of(gpu));
    }
}

/* A trial runs an operation without a path and with it */

/* An error counts against the value, or its row's root mean square if that is larger. */
typedef struct {
    float each, typical; /* bounds on any error, and on their root mean square */
} Tolerance;

typedef struct {
    Op op;
    const float *output; /* NULL if there was no memory for the operands */
    int rows, width;
    bool *path;
    Tolerance tolerance;
    bool is_timed;
} Trial;

typedef enum { PATH_FAILED, PATH_SLOWER, PATH_EVEN, PATH_FASTER } Verdict;

static bool agree(const Trial *trial, const float *got, const float *want, Error *error) {
    int width = trial->width;
    double errors = 0;
    for (int row = 0; row < trial->rows; row++, got += width, want += width) {
        double squares = 0;
        for (int i = 0; i < width; i++)
            squares += (double)want[i] * want[i];
        float typical = (float)sqrt(squares / width);
        for (int i = 0; i < width; i++) {
            float off = got[i] == want[i] ? 0 : (got[i] - want[i]) / MAX(fabsf(want[i]), typical);
            if (!(fabsf(off) <= trial->tolerance.each))
                return error_set(error, "it gave %g for %g", got[i], want[i]);
            errors += (double)off * off;
        }
    }
    double typical = sqrt(errors / trial->rows / width);
    return typical <= trial->tolerance.typical ||
           error_set(error, "it was off by %.2g%%", 100 * typical);
}

/* Lowers `ms` to its time, and copies the output to `host` unless that is NULL. */
static bool run_once(Backend *backend, Trial *trial, bool with_path, float *host, float *ms,
                     Error *error) {
    GpuTrial *state = gpu_trial(gpu_of(backend));
    *state = (GpuTrial){.is_on = true};
    *trial->path = with_path;
    backend->mark(backend, 0);
    backend->run(backend, &(OpList){.ops = &trial->op, .count = 1}, 0, 1);
    backend->mark(backend, 1);
    state->is_on = false;
    size_t bytes = sizeof(float) * trial->rows * trial->width;
    if (!(host ? backend->read(backend, host, trial->output, bytes, error)
               : backend->finish(backend, error)))
        return false;
    paths_of(gpu_of(backend))->used = 0; /* all has ended well, which clears them of suspicion */
    *ms = fminf(*ms, backend->ms_between(backend, 0, 1));
    return !state->refusal || error_set(error, "%s", state->refusal);
}

/* Each side's best time counts, since a first run loads kernels and another worker may be starting
 * too. The sides take turns while the clocks rise. The path is left on unless it failed. */
static Verdict hold_trial(Backend *backend, Trial trial, Error *error) {
    enum { MOST_ROUNDS = 8, ENOUGH_MS = 20 };
    size_t count = (size_t)trial.rows * trial.width;
    float *want = xcalloc(2 * count, sizeof *want), *got = want + count;
    float without = INFINITY, with = INFINITY;
    bool ok = (trial.output || error_set(error, "there is no memory for the check")) &&
              run_once(backend, &trial, false, want, &without, error) &&
              run_once(backend, &trial, true, got, &with, error) && agree(&trial, got, want, error);
    free(want);
    for (int round = 1; ok && trial.is_timed && round < MOST_ROUNDS; round++) {
        ok = run_once(backend, &trial, false, NULL, &without, error) &&
             run_once(backend, &trial, true, NULL, &with, error);
        if ((float)round * (with + without) > ENOUGH_MS ||
            MAX(with, without) > 4 * MIN(with, without))
            break;
    }
    *trial.path = ok;
    return !ok              ? PATH_FAILED
           : with < without ? PATH_FASTER
           : with > without ? PATH_SLOWER
                            : PATH_EVEN;
}

/* A copy on the device, or NULL. It frees the host's. */
static void *upload(Backend *backend, void *host, size_t bytes) {
    void *device = backend->allocate(backend, bytes);
    if (device)
        backend->write(backend, device, host, bytes);
    free(host);
    return device;
}

static float *noise(size_t count, float size) {
    Random random = {0};
    float *values = xcalloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = random_between(&random, -size, size);
    return values;
}

/* GEMMs */

enum {
    CONVERSION_TOKENS = 2,
    LEAST_TOKENS = MATRIX_BAND + 11, /* two tiles of scales, the second mostly padding */
    TYPICAL_TOKENS = 463,            /* of an agent's turn */
    MOST_OUTPUTS = 16 << 20,
};

/* Narrow inputs win or lose at any size, but the race for wide ones depends on it. */
static int trial_tokens(Gpu *gpu, const Matrix *matrix, int max_rows) {
    int wanted =
        gpu_outruns_mma(gpu_info(gpu)) ? MIN(TYPICAL_TOKENS, MOST_OUTPUTS / matrix->rows) : 0;
    return MIN(max_rows, MAX(wanted, LEAST_TOKENS));
}

/* Values that the format holds exactly, so that narrowing them must change nothing. Tokens and
 * blocks differ in size, so that a scale from the wrong place shows. */
static float *exact_inputs(Format format, int tokens, int columns) {
    Random random = {0};
    float *values = xcalloc((size_t)tokens * columns, sizeof *values), *value = values;
    for (int token = 0; token < tokens; token++) {
        for (int block = 0; block < columns / NVFP4_BLOCK; block++) {
            int mantissa = format == FORMAT_NVFP4 ? 8 + random_below(&random, 8) : 8;
            float scale = ldexpf((float)mantissa, token % 7 - 8 - random_below(&random, 3));
            uint64_t codes = random_next(&random) | 7ULL << 4 * (block % NVFP4_BLOCK); /* one 6 */
            for (int i = 0; i < NVFP4_BLOCK; i++, codes >>= 4)
                *value++ = scale * e2m1_to_float(codes & 15);
        }
    }
    return values;
}

/* `trial` has its path, tolerance and rows. Unless `wide`, the inputs may be narrowed. */
static Verdict try_gemm(Backend *backend, const Matrix *matrix, Trial trial, bool wide,
                        Error *error) {
    size_t count = (size_t)trial.rows * matrix->columns;
    float *values =
        wide ? noise(count, 1) : exact_inputs(matrix->format, trial.rows, matrix->columns);
    float *input = upload(backend, values, count * sizeof *values);
    float *output = backend->allocate(backend, sizeof(float) * trial.rows * matrix->rows);
    trial.op = (Op){OP_LINEAR, .linear = {*matrix, input, .output = output, .rows = trial.rows,
                                          .wide_input = wide}};
    trial.output = input ? output : NULL;
    trial.width = matrix->rows;
    Verdict verdict = hold_trial(backend, trial, error);
    backend->release(backend, output);
    backend->release(backend, input);
    return verdict;
}

/* TMA is a part of that path, and the first to be suspected. */
static bool check_conversion(Backend *backend, Shortcuts *shortcuts, const Matrix *matrix,
                             Error *warning) {
    Trial trial = {.rows = CONVERSION_TOKENS, .path = &shortcuts->native};
    if (!shortcuts->native || try_gemm(backend, matrix, trial, false, warning) != PATH_FAILED)
        return true;
    bool had_tma = shortcuts->tma;
    shortcuts->tma = false;
    if (had_tma && !gpu_has_failed(gpu_of(backend)) &&
        try_gemm(backend, matrix, trial, false, warning) != PATH_FAILED)
        return error_wrap(warning,
                          "TMA failed its check on a %d x %d matrix, so %s does without it",
                          matrix->rows, matrix->columns, format_name(matrix->format));
    return error_wrap(
        warning,
        "the GPU's conversion of %s failed its check on a %d x %d matrix, so decoding "
        "converts in software",
        format_name(matrix->format), matrix->rows, matrix->columns);
}

/* One of cuBLASLt's paths. */
typedef struct {
    bool *allowed, *wins;
    bool enters, wide;
    Tolerance tolerance;
    const char *name, *otherwise;
} Contender;

/* Against the best so far. A tie, as on a device that does no work, changes nothing. */
static bool check_contender(Backend *backend, const Matrix *matrix, int tokens, const Contender *c,
                            Error *warning) {
    if (!*c->allowed || !c->enters || gpu_has_failed(gpu_of(backend)))
        return true;
    bool before = *c->wins;
    Trial trial = {.rows = tokens, .path = c->wins, .tolerance = c->tolerance, .is_timed = true};
    Verdict verdict = try_gemm(backend, matrix, trial, c->wide, warning);
    *c->wins = verdict == PATH_EVEN ? before : verdict == PATH_FASTER;
    *c->allowed = verdict != PATH_FAILED;
    return *c->allowed ||
           error_wrap(warning, "cuBLASLt's %s GEMM%s failed its check on a %d x %d matrix, so %s",
                      format_name(matrix->format), c->name, matrix->rows, matrix->columns,
                      c->otherwise);
}

static void add_warning(Error *all, bool *passed, const Error *warning) {
    Error before = *all;
    *all = *warning;
    if (!*passed)
        error_prepend(all, "%s; also", before.text);
    *passed = false;
}

static bool check_gemms(Backend *self, const Matrix *matrix, int max_rows, Error *warning) {
    Gpu *gpu = gpu_of(self);
    gpu_forget_graphs(gpu);  /* which may hold a path that is about to be given up */
    if (gpu_has_failed(gpu)) /* which the next wait reports */
        return true;
    Shortcuts *shortcuts = paths_shortcuts(gpu, weights_of(matrix).coding);
    Winners *winners = winners_for(gpu, matrix);
    int tokens = trial_tokens(gpu, matrix, max_rows);
    bool passed = true;
    Error one;
    if (!check_conversion(self, shortcuts, matrix, &one))
        add_warning(warning, &passed, &one);
    winners->narrow = true;
    bool many = tokens > FEW_TOKENS, narrows = gemm_narrows(gpu, matrix, tokens);
    /* BF16 sums are off by up to 0.4%, and losing one step of 17,408 columns costs 6%. Terms are
     * typically off by 0.2% with such sums, and by 0.9% if the last is lost. */
    const Contender contenders[] = {{&shortcuts->expands,
                                     &winners->expands,
                                     many && gpu_outruns_mma(gpu_info(gpu)),
                                     true,
                                     {0.05f, 0.005f},
                                     " on expanded weights",
                                     "prefill does without it"},
                                    {&shortcuts->in_terms,
                                     &winners->in_terms,
                                     many,
                                     true,
                                     {0.05f, 0.005f},
                                     " in terms",
                                     "prefill does without it"},
                                    {&shortcuts->narrow,
                                     &winners->narrow,
                                     narrows,
                                     false,
                                     {0.01f, 0.01f},
                                     "",
                                     "prefill takes 16-bit activations"}};
    if (shortcuts->narrow && many && !narrows && !gpu_has_failed(gpu)) {
        error_format(&one,
                     "cuBLASLt has no %s GEMM for a %d x %d matrix, so its prefill takes "
                     "16-bit activations",
                     format_name(matrix->format), matrix->rows, matrix->columns);
        add_warning(warning, &passed, &one);
    }
    for (size_t i = 0; i < COUNT_OF(contenders); i++)
        if (!check_contender(self, matrix, tokens, &contenders[i], &one))
            add_warning(warning, &passed, &one);
    return passed;
}

/* Attention */

enum {
    ATTENTION_ROWS = 512,
    GATHERED_CACHES = 4, /* cuDNN's copy of the entries may fill the L2 cache so many times */
};

/* Small, finite numbers in either type. */
static void *random_pages(size_t bytes) {
    Random random = {0};
    uint64_t *words = xmalloc(bytes);
    for (size_t i = 0; i < bytes / sizeof *words; i++)
        words[i] = random_next(&random) & 0xBFBFBFBFBFBFBFBF;
    return words;
}

/* A chain after `past` entries, in a layer of the shape's sizes. */
static Verdict try_attention(Backend *backend, const AttentionOp *shape, int past, int rows,
                             Error *error) {
    int page_count = CEIL_DIV(past + rows, PAGE_TOKENS);
    Batch batch = {.row_count = rows, .sequence_count = 1, .max_rows = rows};
    AttentionOp op = {.batch = &batch,
                      .kv = {NULL, shape->kv.type, 1, shape->kv.kv_heads, shape->kv.head_dim, 0},
                      .heads = shape->heads};
    Row *chain = xcalloc(rows, sizeof *chain);
    for (int i = 0; i < rows; i++)
        chain[i] = (Row){.index = past + i, .entry = past + i, .parent = i - 1};
    Sequence *sequence = xcalloc(1, sizeof *sequence);
    *sequence = (Sequence){.row_count = rows, .past = past};
    int32_t *table = xcalloc(page_count, sizeof *table);
    for (int i = 0; i < page_count; i++)
        table[i] = page_count - 1 - i;
    size_t pool = page_count * kv_page_bytes(&op.kv),
           inputs = (size_t)rows * attention_input_width(&op);
    int width = attention_query_width(&op);
    const void *operands[] = {batch.rows = upload(backend, chain, rows * sizeof *chain),
                              batch.sequences = upload(backend, sequence, sizeof *sequence),
                              batch.pages = upload(backend, table, page_count * sizeof *table),
                              op.kv.pages = upload(backend, random_pages(pool), pool),
                              op.input = upload(backend, noise(inputs, 2), inputs * sizeof(float)),
                              op.output = backend->allocate(backend, sizeof(float) * rows * width)};
    Trial trial = {{OP_ATTENTION, .attention = op},       op.output,       rows, width,
                   &paths_of(gpu_of(backend))->uses_sdpa, {0.03f, 0.003f}, true};
    for (size_t i = 0; i < COUNT_OF(operands); i++)
        trial.output = operands[i] ? trial.output : NULL;
    Verdict verdict = hold_trial(backend, trial, error);
    for (size_t i = 0; i < COUNT_OF(operands); i++)
        backend->release(backend, (void *)operands[i]);
    return verdict;
}

/* Gathering the entries costs the same for any rows, so this halves them until cuDNN loses. The
 * past is one that fills the L2 cache once gathered. */
static bool race_sdpa(Backend *backend, const AttentionOp *op, int max_rows, Error *error) {
    Gpu *gpu = gpu_of(backend);
    Paths *paths = paths_of(gpu);
    size_t entry_bytes = 2 * sizeof(uint16_t) * op->kv.kv_heads * op->kv.head_dim;
    int cached = (int)CEIL_DIV(gpu_info(gpu)->l2_bytes, entry_bytes);
    SdpaShape shape = {op->heads, op->kv.kv_heads, op->kv.head_dim, max_rows,
                       ROUND_UP(GATHERED_CACHES * cached, SDPA_ENTRY_UNIT)};
    int past = ROUND_UP(cached, SDPA_ENTRY_UNIT) + PAGE_TOKENS / 2 + 1;
    paths->sdpa = sdpa_open(gpu, shape, error);
    paths->sdpa_above = max_rows;
    Verdict verdict = paths->sdpa ? PATH_FASTER : PATH_FAILED;
    for (int rows = MIN(max_rows, ATTENTION_ROWS); rows > FEW_TOKENS && verdict == PATH_FASTER;
         rows /= 2) {
        verdict = try_attention(backend, op, past, rows, error);
        if (verdict == PATH_FASTER)
            paths->sdpa_above = MAX(rows / 2, FEW_TOKENS);
    }
    if (verdict == PATH_FAILED || paths->sdpa_above == max_rows)
        drop_sdpa(paths);
    return verdict != PATH_FAILED;
}

static bool check_attention(Backend *self, const AttentionOp *op, int max_rows, Error *finding) {
    Gpu *gpu = gpu_of(self);
    Paths *paths = paths_of(gpu);
    gpu_forget_graphs(gpu);
    drop_sdpa(paths);
    *finding = (Error){0};
    if (paths->avoids_sdpa || max_rows <= FEW_TOKENS || op->kv.head_dim > SDPA_MAX_HEAD_DIM ||
        gpu_has_failed(gpu))
        return true;
    const char *without = "prefill attention does without cuDNN";
    if (!sdpa_is_installed(finding))
        error_prepend(finding, "%s, which may be faster", without);
    else if (!race_sdpa(self, op, max_rows, finding))
        return error_wrap(finding, "%s, which failed its check", without);
    else if (!paths->sdpa)
        error_format(finding, "%s, which is slower here", without);
    else
        error_format(finding, "prefill attention uses cuDNN for over %d rows", paths->sdpa_above);
    return true;
}

/* Opening and closing */

void paths_open(Backend *backend, Activations activations) {
    Gpu *gpu = gpu_of(backend);
    Paths *paths = *gpu_paths(gpu) = xcalloc(1, sizeof *paths);
    bool outruns_mma = gpu_outruns_mma(gpu_info(gpu));
    paths->avoids_sdpa = !outruns_mma;
    for (Coding coding = 0; coding < CODING_COUNT; coding++) {
        bool converts = conversion_of(coding);
        bool narrow = converts && activations != ACTIVATIONS_F16 &&
                      has_tensor_cores_for(gpu, coding == CODING_FP8 ? FORMAT_FP8 : FORMAT_NVFP4);
        /* Hopper adds FP8 products with less than FP32's precision, which terms would waste. */
        paths->shortcuts[coding] =
            (Shortcuts){.native = converts,
                        .tma = converts && capability(gpu) >= 90,
                        .narrow = narrow,
                        .in_terms = narrow && outruns_mma && capability(gpu) >= 100,
                        .expands = coding != CODING_F16};
    }
    backend->check_gemms = check_gemms;
    backend->check_attention = check_attention;
    backend->avoid_paths = avoid_paths;
    backend->suspect_paths = suspect_paths;
}

void paths_close(Gpu *gpu) {
    drop_sdpa(paths_of(gpu));
    buffer_free(&paths_of(gpu)->winners);
    free(paths_of(gpu));
}
