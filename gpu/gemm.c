#include "gpu/gemm.h"

#include "base/memory.h"
#include "gpu/paths.h"
#include "gpu/runtime/blas.h"

/* An input that lies ready for the operation that is called next. */
typedef struct {
    const float *source; /* NULL if there is none */
    Scratch place;
    Input input;
    int done; /* so many of the operations from there have run with a sibling */
} Ready;

typedef struct Gemms {
    Blas *blas;
    Ready ready;
    Fused *fused; /* of the list in hand */
    unsigned *arrivals;
} Gemms;

static Gemms *gemms_of(Gpu *gpu) {
    return *gpu_gemms(gpu);
}

/* Up to FEW_TOKENS: the decode GEMM */

static bool is_native(Gpu *gpu, const Matrix *matrix) {
    return paths_shortcuts(gpu, weights_of(matrix).coding)->native;
}

/* A small matrix is read before TMA would pay for fetching its map. */
static CodesMap map_codes(Gpu *gpu, const Weights *weights) {
    const Shortcuts *shortcuts = paths_shortcuts(gpu, weights->coding);
    bool is_large = weights->rows * weights->row_bytes >= gpu_info(gpu)->l2_bytes / 16;
    if (!shortcuts->native || !shortcuts->tma || !is_large ||
        !tuning_choose(gpu_tuning(gpu), 2, true, "tma for %s %d x %d", format_name(weights->format),
                       weights->rows, weights->columns))
        return (CodesMap){0};
    return gpu_map_codes(gpu, weights->codes, weights->rows, weights->row_bytes, MATRIX_BAND,
                         SLAB_BYTES);
}

/* The siblings that share a launch, and how its blocks are dealt out among them. */
typedef struct {
    const Fused *members[MOST_JOINED];
    Shares shares[MOST_JOINED];
    int count;
    GemmGroup group;
} Joined;

static int gemm_places(Gpu *gpu) {
    return MAX(GEMMS_PER_SM * gpu_info(gpu)->sm_count, MOST_JOINED);
}

static bool is_plain(const LinearOp *op) {
    return op->mode == LINEAR_STORE && !op->bias && !op->scale;
}

/* Gives a block the units that hold about so many bytes of a row. Whole bands of a plain GEMM need
 * no memory for partial sums, which for a model's head is worth a few places. */
static Shares deal(const LinearOp *op, int bytes) {
    enum { LEAST_UNITS = 2, MANY_BANDS = 8 };
    Weights weights = weights_of(&op->matrix);
    bool in_blocks = weights.coding == CODING_BLOCKS;
    int unit_bytes = in_blocks ? (int)format_code_bytes(weights.format, SUPERBLOCK) : RUN_BYTES;
    int per_band = in_blocks ? CEIL_DIV(weights.columns, SUPERBLOCK)
                             : (int)CEIL_DIV(weights.row_bytes, RUN_BYTES);
    int units = CEIL_DIV(weights.rows, MATRIX_BAND) * per_band;
    int per_block = MAX(bytes / unit_bytes, MIN(LEAST_UNITS, per_band));
    int whole = ROUND_UP(per_block, per_band);
    if (is_plain(op) && whole >= MANY_BANDS * per_band)
        per_block = whole;
    return (Shares){per_band, per_block, units, CEIL_DIV(units, per_block)};
}

/* Returns the blocks that they then take. */
static int deal_all(Joined *joined, int bytes) {
    int blocks = 0;
    for (int i = 0; i < joined->count; i++) {
        joined->shares[i] = deal(joined->members[i]->linear, bytes);
        blocks += joined->shares[i].blocks;
    }
    return blocks;
}

/* All blocks run at once, and read about the same bytes. The token count has no say, so a token's
 * sums don't depend on its neighbours. A gated operation must wait for its gate. */
static Joined join(Gpu *gpu, const Fused *first) {
    Joined joined = {{first}, .count = 1, .group = gemm_group(first->linear->matrix.format)};
    for (const Fused *each = first->sibling; each && joined.count < MOST_JOINED;
         each = each->sibling) {
        GemmGroup group = gemm_group(each->linear->matrix.format);
        bool clashes = group != joined.group && MIN(group, joined.group) != GEMM_OF_FLOATS;
        if (clashes || each->linear->mode == LINEAR_GATED)
            break;
        joined.members[joined.count++] = each;
        joined.group = MAX(joined.group, group);
    }
    int too_few = 0, enough = 1 << 30;
    while (enough - too_few > 1) {
        int bytes = too_few + (enough - too_few) / 2;
        *(deal_all(&joined, bytes) > gemm_places(gpu) ? &too_few : &enough) = bytes;
    }
    deal_all(&joined, enough);
    return joined;
}

/* The floats of its partial sums. */
static size_t count_sums(const LinearOp *op, Shares shares) {
    if (is_plain(op) && shares.per_block % shares.per_band == 0)
        return 0;
    size_t parts = CEIL_DIV(shares.per_band - 1, shares.per_block) + 1;
    return parts * op->rows * ROUND_UP(op->matrix.rows, MATRIX_BAND);
}

static unsigned *arrival_counters(Gpu *gpu) {
    Gemms *gemms = gemms_of(gpu);
    if (!gemms->arrivals) {
        size_t bytes = (1 + gemm_places(gpu)) * sizeof *gemms->arrivals;
        AUTO_FREE void *zeros = xcalloc(bytes, 1);
        Backend *backend = (Backend *)gpu;
        gemms->arrivals = gpu_scratch(gpu, SCRATCH_ARRIVALS, bytes);
        backend->write(backend, gemms->arrivals, zeros, bytes);
    }
    return gemms->arrivals;
}

/* `next` is that of the last member. */
static void multiply_few(Gpu *gpu, const Joined *joined, const Input *input, const Input *next) {
    size_t floats = 0;
    for (int i = 0; i < joined->count; i++)
        floats += count_sums(joined->members[i]->linear, joined->shares[i]);
    float *sums = gpu_scratch(gpu, SCRATCH_SUMS, floats * sizeof *sums);
    DecodeLaunch launch = {.count = joined->count, .arrivals = arrival_counters(gpu)};
    for (int i = 0; i < joined->count; i++) {
        const LinearOp *op = joined->members[i]->linear;
        Weights weights = weights_of(&op->matrix);
        bool native = is_native(gpu, &op->matrix);
        paths_note_use(gpu, native ? conversion_of(weights.coding) : 0);
        launch.gemms[i] = (DecodeGemm){.map = map_codes(gpu, &weights),
                                       .weights = weights,
                                       .input = input->wide,
                                       .shares = joined->shares[i],
                                       .first_block = launch.blocks,
                                       .native = native,
                                       .sums = sums,
                                       .sum_stride = ROUND_UP(weights.rows, MATRIX_BAND),
                                       .is_plain = is_plain(op),
                                       .epilogue = epilogue_of(op)};
        launch.blocks += joined->shares[i].blocks;
        sums += count_sums(op, joined->shares[i]);
    }
    if (next) {
        size_t bands = launch.gemms[launch.count - 1].sum_stride / MATRIX_BAND;
        launch.next = *next;
        launch.band_stats =
            gpu_scratch(gpu, SCRATCH_FACTORS, next->tokens * bands * sizeof(TokenStats));
    }
    launch_decode_gemms(gpu, &launch, joined->group);
}

/* More tokens: the tiled GEMM */

static void multiply_tiles(Gpu *gpu, TiledGemm *gemm) {
    bool native =
        gemm->weights.coding == CODING_NVFP4 && paths_shortcuts(gpu, CODING_NVFP4)->native;
    if (native) {
        paths_note_use(gpu, FAST_NVFP4_CONVERSION);
        gemm->map = map_codes(gpu, &gemm->weights);
    }
    launch_tiled_gemm(gpu, gemm, native);
}

/* The most tokens in a tile, or 0 to leave F16 weights to cuBLASLt. Expanding others for it costs
 * traffic and launches, but may win where its tensor cores are far faster than mma.sync's. */
static int choose_tile_tokens(Gpu *gpu, const Matrix *matrix, int tokens) {
    if (weights_of(matrix).coding == CODING_F16)
        return 0;
    int most = tile_capacity(matrix->format, is_native(gpu, matrix));
    bool expands = paths_for(gpu, matrix).expands;
    if (gpu_trial(gpu)->is_on || !paths_shortcuts(gpu, weights_of(matrix).coding)->expands)
        return expands ? 0 : most;
    const int candidates[] = {0, most, FEW_TOKENS};
    return candidates[tuning_choose(gpu_tuning(gpu), most > FEW_TOKENS ? 3 : 2, !expands,
                                    "gemm tile %s %d x %d, %d rows", format_name(matrix->format),
                                    matrix->rows, matrix->columns, tuning_rows(tokens))];
}

/* The tiles are made equal, so that those of a band keep in step and share its weights. */
static void multiply_tiled(Gpu *gpu, const LinearOp *op, const Input *input, const Input *next,
                           int tile_tokens) {
    int tiles = CEIL_DIV(op->rows, tile_tokens);
    TiledGemm gemm = {.weights = weights_of(&op->matrix),
                      .input = input->wide,
                      .bands = CEIL_DIV(op->matrix.rows, MATRIX_BAND),
                      .tokens = op->rows,
                      .tiles = {.tokens = CEIL_DIV(op->rows, tiles), .most = tiles},
                      .epilogue = epilogue_of(op)};
    multiply_tiles(gpu, &gemm);
    if (next)
        launch_narrow(gpu, op->output, next);
}

/* Or cuBLASLt, on a slice of the rows at a time */

/* Of the whole matrix, without the pointers. Narrow operands have far less than BF16's precision,
 * and only its range holds their sums before the scales apply. */
static Matmul shape_of(const Matrix *matrix, int tokens, bool narrow) {
    return (Matmul){.format = narrow ? matrix->format : FORMAT_F16,
                    .sum_format = narrow ? FORMAT_BF16 : FORMAT_F32,
                    .rows = matrix->rows,
                    .columns = matrix->columns,
                    .tokens = ROUND_UP(tokens, TOKEN_UNIT)};
}

/* A slice's sums should stay in the L2 cache until they are finished, and so should weights that
 * are expanded. Small slices leave room for all of their weights to pass through it too, and large
 * ones take fewer launches. Slices are whole waves of 128-row tiles, or if expanded, such waves for
 * 512 tokens. */
static int choose_slice_rows(Gpu *gpu, const Matmul *whole, bool expands) {
    const GpuFacts *info = gpu_info(gpu);
    size_t sum_bytes = format_code_bytes(whole->sum_format, whole->tokens);
    size_t row_bytes = format_code_bytes(whole->format, whole->columns) +
                       format_scale_bytes(whole->format, whole->columns) + sum_bytes;
    int all = ROUND_UP(whole->rows, MATRIX_BAND);
    if (!expands && all * sum_bytes <= info->l2_bytes / 4)
        return all;
    int wave = MATRIX_BAND * (expands ? CEIL_DIV(info->sm_count, 4) : info->sm_count);
    int waves = (int)(info->l2_bytes / 3 * 2 / row_bytes / wave);
    if (!expands && tuning_choose(gpu_tuning(gpu), 2, true, "large slices of %s %d x %d, %d rows",
                                  format_name(whole->format), whole->rows, whole->columns,
                                  tuning_rows(whole->tokens))) {
        int slices = (int)CEIL_DIV(all * sum_bytes, info->l2_bytes / 2);
        waves = CEIL_DIV(all, slices * wave);
    }
    return MIN(MAX(waves, 1) * wave, all);
}

static bool has_narrow_gemm(Gpu *gpu, const Matrix *matrix, int tokens) {
    Matmul slice = shape_of(matrix, tokens, true);
    slice.sum_stride = choose_slice_rows(gpu, &slice, false);
    slice.rows = MIN(slice.sum_stride, matrix->rows);
    Matmul last = slice;
    last.rows = (matrix->rows - 1) % slice.sum_stride + 1;
    return blas_supports(gemms_of(gpu)->blas, &slice) && blas_supports(gemms_of(gpu)->blas, &last);
}

bool gemm_narrows(Gpu *gpu, const Matrix *matrix, int tokens) {
    return tokens > FEW_TOKENS && paths_for(gpu, matrix).narrow &&
           has_narrow_gemm(gpu, matrix, tokens);
}

static int rows_of_terms(const Matrix *matrix, int tokens) {
    return term_count(matrix->format) * ROUND_UP(tokens, TOKEN_UNIT);
}

/* Whether a wide input would be split into narrow terms. */
static bool splits(Gpu *gpu, const Matrix *matrix, int tokens) {
    return tokens > FEW_TOKENS && paths_for(gpu, matrix).in_terms &&
           has_narrow_gemm(gpu, matrix, rows_of_terms(matrix, tokens)) &&
           (gpu_trial(gpu)->is_on ||
            tuning_choose(gpu_tuning(gpu), 2, true, "terms for %s %d x %d, %d rows",
                          format_name(matrix->format), matrix->rows, matrix->columns,
                          tuning_rows(tokens)));
}

static Weights split_input(Gpu *gpu, const Matrix *matrix, const Input *input) {
    Matrix held = {matrix->format, rows_of_terms(matrix, input->tokens), matrix->columns, NULL};
    held.data =
        gpu_scratch(gpu, SCRATCH_WEIGHTS, weights_bytes(held.format, held.rows, held.columns));
    Weights terms = weights_of(&held);
    launch_split(gpu, &input->wide, &terms);
    return terms;
}

static bool narrows(Gpu *gpu, const LinearOp *op) {
    return !op->wide_input && gemm_narrows(gpu, &op->matrix, op->rows);
}

static void multiply_many(Gpu *gpu, const LinearOp *op, const Input *input, const Input *next) {
    Weights weights = weights_of(&op->matrix);
    bool in_terms = !narrows(gpu, op) && splits(gpu, &op->matrix, op->rows);
    bool narrow = in_terms || narrows(gpu, op);
    int tile_tokens = narrow ? 0 : choose_tile_tokens(gpu, &op->matrix, op->rows);
    if (tile_tokens) {
        multiply_tiled(gpu, op, input, next, tile_tokens);
        return;
    }
    bool expands = !narrow && weights.coding != CODING_F16;
    paths_note_use(gpu, narrow ? gemm_of(weights.coding) : expands ? FAST_EXPANSION : 0);
    Weights form = in_terms ? split_input(gpu, &op->matrix, input)
                   : narrow ? input->narrow
                            : input->wide;
    Matmul matmul = shape_of(&op->matrix, form.rows, narrow);
    int slice_rows = matmul.sum_stride = choose_slice_rows(gpu, &matmul, expands);
    matmul.inputs = form.codes;
    matmul.input_scales = form.strips;
    matmul.sums = gpu_scratch(gpu, SCRATCH_SUMS,
                              slice_rows * format_code_bytes(matmul.sum_format, matmul.tokens));
    uint16_t *expanded = gpu_scratch(gpu, SCRATCH_WEIGHTS,
                                     expands ? sizeof *expanded * slice_rows * weights.columns : 0);
    for (int first = 0; first < weights.rows; first += slice_rows) {
        matmul.rows = MIN(slice_rows, weights.rows - first);
        matmul.weights = expands ? (void *)expanded : weights.codes + first * weights.row_bytes;
        matmul.weight_scales = weights.strips + strip_offset(&weights, first, 0);
        if (expands)
            launch_expand(gpu, &weights, first, matmul.rows, expanded);
        blas_multiply(gemms_of(gpu)->blas, &matmul);
        Sums sums = {matmul.sums,        matmul.sum_format, first,
                     matmul.rows,        op->rows,          slice_rows,
                     weights.row_scales, form.row_scales,   in_terms ? term_count(form.format) : 1};
        launch_finish(gpu, op, &sums, next);
    }
}

/* Inputs, which one operation may prepare for the next */

/* Lays out the forms that an operation and its siblings want, and promises them. */
static Input place_input(Gpu *gpu, const Fused *fused, Scratch place) {
    const LinearOp *op = fused->linear;
    bool few = op->rows <= FEW_TOKENS;
    Matrix wide = {FORMAT_F16, 0, op->matrix.columns, NULL}, narrow = wide;
    for (const Fused *each = fused; each; each = each->sibling) {
        const LinearOp *user = each->linear;
        Matrix *form = narrows(gpu, user) ? &narrow : &wide;
        if (form == &narrow && narrow.rows && narrow.format != user->matrix.format)
            continue; /* it will prepare its own */
        form->format = form == &narrow ? user->matrix.format : FORMAT_F16;
        form->rows = few ? op->rows : ROUND_UP(op->rows, TOKEN_UNIT);
    }
    size_t wide_bytes = ROUND_UP(weights_bytes(wide.format, wide.rows, wide.columns), 256);
    size_t narrow_bytes = ROUND_UP(weights_bytes(narrow.format, narrow.rows, narrow.columns), 256);
    char *memory =
        gpu_scratch(gpu, place, wide_bytes + narrow_bytes + op->rows * sizeof(TokenStats));
    wide.data = memory;
    narrow.data = memory + wide_bytes;
    Input input = {.wide = wide.rows ? weights_of(&wide) : (Weights){0},
                   .narrow = narrow.rows ? weights_of(&narrow) : (Weights){0},
                   .tokens = op->rows,
                   .columns = op->matrix.columns,
                   .norm = op->norm,
                   .epsilon = op->epsilon,
                   .stats = (TokenStats *)(memory + wide_bytes + narrow_bytes),
                   .weights = weights_of(&op->matrix),
                   .shares = few ? join(gpu, fused).shares[0] : (Shares){0}};
    gemms_of(gpu)->ready = (Ready){op->input, place, input, 0};
    return input;
}

const Fused *gemm_fusions(Gpu *gpu, const OpList *list, bool is_new) {
    Gemms *gemms = gemms_of(gpu);
    if (is_new) {
        gemms->fused = xrealloc(gemms->fused, (list->count + 1) * sizeof *gemms->fused);
        fuse(list, gemms->fused);
    }
    return gemms->fused;
}

const Input *gemm_input_for(Gpu *gpu, const Fused *next) {
    if (!next)
        return NULL;
    place_input(gpu, next, SCRATCH_PREPARED);
    return &gemms_of(gpu)->ready.input;
}

static bool is_ready(Gpu *gpu, const LinearOp *op) {
    const Ready *ready = &gemms_of(gpu)->ready;
    if (!ready->source)
        return false;
    const Input *input = &ready->input;
    REQUIRE(ready->source == op->input && input->norm == op->norm && input->tokens == op->rows &&
            input->columns == op->matrix.columns);
    return !narrows(gpu, op) || input->narrow.coding == weights_of(&op->matrix).coding;
}

void launch_linear(Gpu *gpu, const Fused *fused) {
    const LinearOp *op = fused->linear;
    Ready *ready = &gemms_of(gpu)->ready;
    if (ready->done) {
        ready->done--;
        return;
    }
    if (!is_ready(gpu, op))
        launch_narrow(gpu, op->input, gemm_input_for(gpu, fused));
    Joined joined = op->rows <= FEW_TOKENS ? join(gpu, fused) : (Joined){{fused}, .count = 1};
    const Fused *last = joined.members[joined.count - 1];
    Input input = ready->input, next;
    if (last->next) /* elsewhere, since it is written while this one is still read */
        next = place_input(gpu, last->next,
                           ready->place == SCRATCH_PREPARED ? SCRATCH_PREPARED_NEXT
                                                            : SCRATCH_PREPARED);
    else if (!last->sibling)
        ready->source = NULL;
    ready->done = joined.count - 1;
    if (op->rows > FEW_TOKENS)
        multiply_many(gpu, op, &input, last->next ? &next : NULL);
    else if (op->rows)
        multiply_few(gpu, &joined, &input, last->next ? &next : NULL);
}

void launch_mixture(Gpu *gpu, const ExpertsOp *op, const Fused *fused) {
    launch_experts(gpu, op, gemm_input_for(gpu, fused->next), multiply_tiles);
}

/* For benchmarks */

static const char *gemm_path_name(Backend *self, const Matrix *matrix, int rows) {
    Gpu *gpu = gpu_of(self);
    static const char *const narrow_names[][2] = {{"cublaslt fp8", "cublaslt fp8 or terms"},
                                                  {"cublaslt nvfp4", "cublaslt nvfp4 or terms"}};
    if (gemm_narrows(gpu, matrix, rows))
        return narrow_names[matrix->format == FORMAT_NVFP4][splits(gpu, matrix, rows)];
    if (splits(gpu, matrix, rows))
        return "cublaslt terms";
    if (rows > FEW_TOKENS)
        return choose_tile_tokens(gpu, matrix, rows) ? "mma f16 tiled" : "cublaslt f16";
    if (is_general(matrix->format))
        return "mma f16 general";
    bool converts = matrix->format == FORMAT_NVFP4 || matrix->format == FORMAT_FP8;
    return converts && !is_native(gpu, matrix) ? "mma f16 portable" : "mma f16";
}

/* NVFP4's scales follow its codes, and with whole bands and steps they have no padding. */
static bool peer_gemm(Backend *self, const PeerGemm *op) {
    Gpu *gpu = gpu_of(self);
    bool scaled = op->format == FORMAT_NVFP4;
    if (!has_tensor_cores_for(gpu, op->format) || (scaled && op->columns % STEP_COLUMNS))
        return false;
    size_t row_bytes = format_code_bytes(op->format, op->columns);
    Matmul matmul = {.format = op->format,
                     .sum_format = op->format == FORMAT_F16 ? FORMAT_F16 : FORMAT_BF16,
                     .rows = scaled ? ROUND_UP(op->rows, MATRIX_BAND) : op->rows,
                     .columns = op->columns,
                     .tokens = scaled ? ROUND_UP(op->tokens, MATRIX_BAND) : op->tokens,
                     .sum_stride = ROUND_UP(op->rows, MATRIX_BAND),
                     .weights = op->weights,
                     .inputs = op->inputs,
                     .sums = op->output,
                     .may_fail = true};
    matmul.weight_scales = (const char *)op->weights + matmul.rows * row_bytes;
    matmul.input_scales = (const char *)op->inputs + matmul.tokens * row_bytes;
    return blas_multiply(gemms_of(gpu)->blas, &matmul);
}

/* Opening and closing */

void gemm_open(Backend *backend) {
    Gpu *gpu = gpu_of(backend);
    Gemms *gemms = *gpu_gemms(gpu) = xcalloc(1, sizeof *gemms);
    gemms->blas = blas_open(gpu);
    backend->gemm_path_name = gemm_path_name;
    backend->peer_gemm = peer_gemm;
}

void gemm_close(Gpu *gpu) {
    blas_close(gemms_of(gpu)->blas);
    free(gemms_of(gpu)->fused);
    free(gemms_of(gpu));
}
