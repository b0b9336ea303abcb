/* The kernels, as C sees them. Each function queues its kernels and returns. */
#pragma once

#include "gpu/kernels/weights.h"
#include "gpu/runtime/maps.h"
#include "gpu/runtime/sdpa.h"

/* The steps of a GEMM, which gpu/gemm.c puts together. Here a row is a row of the matrix, and a
 * token is a row of the input. */

enum {
    FEW_TOKENS = 64,        /* the most that the decode GEMM takes */
    GENERAL_TOKENS = 32,    /* and that it takes at once, if is_general() */
    MOST_JOINED = 3,        /* siblings in one of its launches */
    LARGE_TILE_TOKENS = 96, /* with which two blocks still fit an Orin's SM */
    GEMMS_PER_SM = 2,       /* of its blocks */
    RUN_BYTES = 256,        /* of a row's codes, which it has the L2 cache fetch at once */
    TOKEN_UNIT = 16,        /* cuBLASLt is given a multiple of this many tokens */
};

/* How the decode GEMM is dealt out. A unit is one run, or one superblock, of each row of a band.
 * Units are numbered along a band and then band after band, and each block takes the next
 * `per_block`. */
typedef struct {
    int per_band, per_block, units, blocks;
} Shares;

/* Of a token's columns so far. */
typedef struct {
    float squares, largest;
} TokenStats;

/* A GEMM's input, as a matrix with a row for each token. Each token is scaled by a power of two
 * to the top of the format's range, so no activation is too large or too small. Its row scale
 * undoes that, and carries the norm's factor. */
typedef struct {
    Weights wide;   /* F16 */
    Weights narrow; /* FP8 or NVFP4. Either form may have no codes. */
    int tokens;     /* the rows after them are zeros */
    int columns;
    const float *norm;
    float epsilon;
    TokenStats *stats;
    /* The decode GEMM that will take it; no blocks for another. */
    Weights weights;
    Shares shares;
} Input;

/* What cuBLASLt leaves of rows [first_row, first_row + rows): [terms][tokens][stride]. */
typedef struct {
    void *values;
    Format format; /* F32, or BF16 */
    int first_row, rows, tokens, stride;
    const float *row_scales, *token_scales; /* which they still lack */
    int terms;                              /* if over 1, they are BF16 and the tokens are padded */
} Sums;

/* Fills `input` from FP32 [tokens][columns]. */
void launch_narrow(Gpu *gpu, const float *values, const Input *input);

/* So many terms of FP8 or NVFP4 typically add up to a token more exactly than BF16 holds it. FP8
 * has no block scales, so its second term is magnified to keep it out of the subnormal range. */
enum { MAX_TERMS = 3, FP8_TERM_GAIN = 16 };

static inline HOST_AND_DEVICE int term_count(Format format) {
    return format == FORMAT_FP8 ? 2 : MAX_TERMS;
}

/* `terms` gets each term of all the rows in turn, and a row scale for each row of `wide`. */
void launch_split(Gpu *gpu, const Weights *wide, const Weights *terms);

/* What becomes of the sums, as in a LinearOp. */
typedef struct {
    float *output;
    int width, stride;
    LinearMode mode;
    Glu glu;
    const float *bias;
    float scale;
} Epilogue;

static inline Epilogue epilogue_of(const LinearOp *op) {
    Epilogue epilogue = {op->output, linear_width(op), linear_stride(op),      op->mode,
                         op->glu,    op->bias,         scale_or_one(op->scale)};
    return epilogue;
}

typedef struct {
    CodesMap map;
    Weights weights, input;
    Shares shares;
    int first_block; /* in its launch */
    bool native;     /* it converts codes with instructions that only some devices have */
    float *sums; /* [parts][tokens][sum_stride], with a part for each block that shares in a band */
    int sum_stride;
    bool is_plain; /* they are the result, so a band with one part goes straight to the output */
    Epilogue epilogue;
} DecodeGemm;

/* GEMMs of one input. Unless `next` has no tokens, the last leaves its result there. */
typedef struct {
    int count, blocks;
    Input next;
    TokenStats *band_stats; /* of that result: [tokens][bands] */
    unsigned *arrivals;     /* [1 + blocks] counters, which are zero between launches */
    /* Not first: there GCC 12's __builtin_clear_padding, which the emulator calls, clears data. */
    DecodeGemm gemms[MOST_JOINED];
} DecodeLaunch;

/* The formats of a group are in one kernel, and floats are in all. */
typedef enum { GEMM_OF_FLOATS, GEMM_OF_ROWS, GEMM_OF_TUNED, GEMM_OF_GENERAL } GemmGroup;

static inline GemmGroup gemm_group(Format format) {
    return is_general(format)         ? GEMM_OF_GENERAL
           : format_is_blocks(format) ? GEMM_OF_TUNED
           : format > FORMAT_BF16     ? GEMM_OF_ROWS
                                      : GEMM_OF_FLOATS;
}

void launch_decode_gemms(Gpu *gpu, const DecodeLaunch *gemms, GemmGroup group);

/* A mixture's choices, sorted by expert on the device. Choice c is that of token c / chosen. */

typedef struct {
    int32_t expert;
    int32_t first, count; /* of the sorted choices */
} ExpertTile;

typedef struct {
    int tokens; /* at most, in a tile */
    int most;   /* tiles. Without experts there are just so many, and only the last is short. */
    ExpertTile *of_experts; /* or NULL; an expert has as few as hold its choices */
    int32_t *count;         /* of those */
} TokenTiles;

typedef struct {
    CodesMap map;
    Weights weights, input;
    int bands;  /* of the matrix, or of an expert */
    int tokens; /* without experts */
    TokenTiles tiles;
    const int32_t *input_rows, *output_rows; /* of each sorted choice, or NULL */
    Epilogue epilogue;
} TiledGemm;

/* The most tokens that a tile may have. */
static inline int tile_capacity(Format format, bool native) {
    bool is_large =
        format == FORMAT_Q4_K || format_is_int4(format) || (format == FORMAT_NVFP4 && native);
    return is_large ? LARGE_TILE_TOKENS : FEW_TOKENS;
}

static inline int tiled_blocks(const Gpu *gpu, const TiledGemm *gemm) {
    int items = gemm->tiles.most * gemm->bands, places = GEMMS_PER_SM * gpu_info(gpu)->sm_count;
    return items < places ? items : places;
}

void launch_tiled_gemm(Gpu *gpu, const TiledGemm *gemm, bool native);

/* Writes rows of a matrix as F16, without their row scales. `first_row` starts a band. */
void launch_expand(Gpu *gpu, const Weights *weights, int first_row, int rows, uint16_t *expanded);

typedef struct {
    Weights table;
    const Row *rows;
    float *output;
    float scale;
} EmbedArgs;

/* What the GEMMs, launch_expand and launch_embed do for a block format. */
void launch_block_gemms(Gpu *gpu, const DecodeLaunch *gemms, GemmGroup group);
void launch_tiled_blocks(Gpu *gpu, const TiledGemm *gemm);
void launch_expand_blocks(Gpu *gpu, const Weights *weights, int first_row, int rows,
                          uint16_t *expanded);
void launch_embed_blocks(Gpu *gpu, const EmbedArgs *args, int rows);

/* Applies the operation's mode and bias. The result goes to its output, or with a `next` there;
 * slices of the rows must then come in order. */
void launch_finish(Gpu *gpu, const LinearOp *op, const Sums *sums, const Input *next);

/* Whole operations. Given a `next`, one leaves its result there, and not in its output. */

void launch_embed(Gpu *gpu, const EmbedOp *op);
void launch_norm(Gpu *gpu, const NormOp *op);
void launch_layer_norm(Gpu *gpu, const LayerNormOp *op);
void launch_gather(Gpu *gpu, const GatherOp *op);
void launch_glu(Gpu *gpu, const GluOp *op);
void launch_soft_cap(Gpu *gpu, const SoftCapOp *op);
void launch_route(Gpu *gpu, const RouteOp *op);
void launch_copy_rows(Gpu *gpu, const CopyRowsOp *op);
void launch_attention(Gpu *gpu, const AttentionOp *op, const Input *next, Sdpa *sdpa /* or NULL */);
void launch_encoder_attention(Gpu *gpu, const EncoderAttentionOp *op);
void launch_delta(Gpu *gpu, const DeltaOp *op, const Input *next);
void launch_commit(Gpu *gpu, const CommitOp *op);
void launch_advance(Gpu *gpu, const AdvanceOp *op);
void launch_top_k(Gpu *gpu, const TopKOp *op);
void launch_grow(Gpu *gpu, const GrowOp *op);
void launch_accept(Gpu *gpu, const AcceptOp *op);
void launch_sweep(Gpu *gpu, const void *device, size_t bytes);

/* It writes its output even with a `next`. `multiply` is given each GEMM, less its map. */
typedef void TiledLauncher(Gpu *gpu, TiledGemm *gemm);
void launch_experts(Gpu *gpu, const ExpertsOp *op, const Input *next, TiledLauncher *multiply);
size_t experts_scratch_bytes(Backend *backend, const ExpertsOp *op);

/* As gpu_copy, but never with a wait, wherever the memory lies. */
void launch_copy(Gpu *gpu, void *to, const void *from, size_t bytes);

size_t delta_tree_state_row_bytes(const StatePool *states);

/* For asking whether the kernels were compiled for a device. */
const void *some_kernel(void);
