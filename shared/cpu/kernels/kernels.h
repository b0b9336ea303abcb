/* The inner loops of the CPU backend. They are written once, in this folder, and compiled for each
 * instruction set by the isa_*.c files. Each sums in one fixed order, whatever else is in the call.
 */
#pragma once

#include "backend/ops.h"
#include "base/memory.h"

/* Matrices are cut into tiles of TILE_ROWS rows, padded to a pair of tiles. A vector's lanes are
 * rows of the tile, so a matmul needs no sums across lanes. A tile is a run of blocks, each of
 * BLOCK_COLUMNS columns; an NVFP4 or FP8 tile starts with its rows' FP32 scales. */
enum {
    TILE_ROWS = GATE_GROUP,
    BLOCK_COLUMNS = MATRIX_COLUMN_UNIT,
    GROUP_ROWS = 64, /* activation rows that share one unpacking of the weights */
    NVFP4_BIAS = 12, /* weights are multiplied as unsigned bytes: 2 * code + 12 ... */
    Q8_BIAS = 128,   /* ... or code + 128 */
};

/* A block has two halves of 16 columns, each with its own scale. */
typedef struct {
    /* [j][row][half][b]: the half's column 2j + b in the low nibble, and 8 + 2j + b in the high */
    uint8_t codes[4][TILE_ROWS][2][2];
    /* E4M3 without a sign. A power of two is moved here from the row's scale, so that the row's
     * largest is within a factor of two of E4M3's. */
    uint8_t scales[TILE_ROWS][2];
} Nvfp4Block;

typedef struct {
    uint8_t codes[8][TILE_ROWS][4]; /* [j][row][b]: column 4j + b, biased */
    uint16_t scales[TILE_ROWS];     /* F16 */
} Q8Block;

/* A block of floats, FP8 too, is [BLOCK_COLUMNS][TILE_ROWS]. In FP8_BLOCK, the rows' FP32 scales
 * come before each FP8_BLOCK columns.
 *
 * A block format keeps its own blocks, which may be wider. Each is [its whole words][TILE_ROWS],
 * then [TILE_ROWS] of the scale that is left over, if any. Q5_0 and Q6_K are rearranged: see
 * tiled_blocks.h. */

/* One block of one activation row. For float weights it is BLOCK_COLUMNS floats instead. */
typedef struct {
    int8_t codes[BLOCK_COLUMNS];
    union {
        /* -bias * the codes' sum, which undoes the weights' bias. If the weights have a scale for
         * each half, so does this; otherwise the first is the whole block's. */
        int32_t offsets[2];
        int16_t short_offsets[2]; /* the same, for x86_pairs.h */
        float sums[2]; /* for weights without one: of all the values, and of the second half */
    };
    float scale;
} QuantBlock;

typedef float TileSums[GROUP_ROWS][TILE_ROWS];

/* A core reads memory half as fast again from several long runs of addresses as from one. So a
 * matmul takes a tile from each of up to STREAMS such runs, and reads them side by side. */
enum { STREAMS = 4 };

typedef struct {
    const uint8_t *tile;
    const uint8_t *next;     /* that the stream will bring, whose start is prefetched */
    const void *activations; /* [blocks][rows] */
    int rows;
} TileStream;

typedef struct {
    Format format;
    int blocks; /* in a row */
    size_t tile_bytes;
    int count;
    TileStream streams[STREAMS];
} TileSet;

typedef void Matmul(const TileSet *set, TileSums *sums);

/* What becomes of a tile's sums: output = scale * sums, plus the output if it `adds`, plus bias. */
typedef struct {
    float *output; /* [rows][stride] */
    size_t stride;
    float scale;
    bool adds;
    const float *bias; /* [TILE_ROWS], or NULL */
} TileOutput;

/* A row that chose an expert. */
typedef struct {
    int32_t row;
    float weight;
} RoutedRow;

/* Attention works on segments of the context, fixed by position, and on square pieces of a page:
 * keys are stored [head_dim][PAGE_TOKENS], values [head_dim / PIECE][PAGE_TOKENS][PIECE]. */
enum {
    PIECE = PAGE_TOKENS,
    SEGMENT_PAGES = 4,
    SEGMENT_TOKENS = SEGMENT_PAGES * PAGE_TOKENS,
    MAX_QUERIES = 96,  /* in one call */
    E4M3_SHRINK = 256, /* FP8 is widened by way of F16's bits, which divides it by this */
};

/* Softmax attention over some of the context, before the division by `total`. */
typedef struct {
    float *sums;    /* [queries][head_dim] */
    float *largest; /* [queries]: the score that the weights are relative to; -inf for none */
    float *total;   /* [queries] */
} PartialSoftmax;

typedef struct {
    KvType type;
    int head_dim, query_count;
    const float *queries;              /* [query_count][head_dim], scaled */
    const void *blocks[SEGMENT_PAGES]; /* each page's keys, which its values follow */
    /* A query sees the segment's positions [first, end). Both are 0 if it sees none, and otherwise
     * the least first lies in the first page. */
    int firsts[MAX_QUERIES], ends[MAX_QUERIES];
    const void *next[SEGMENT_PAGES]; /* the blocks that will be read after these, or NULLs */
} Segment;

/* Part of a query, or its weights for one page, rounded to integers. */
typedef struct {
    int16_t codes[PIECE];
    float scale;
} ShortRow;

typedef struct {
    float scores[MAX_QUERIES][SEGMENT_TOKENS];
    union {
        float piece[PIECE][PIECE];
        int16_t pairs[PIECE / 2][PIECE][2]; /* [k / 2][column][k % 2] */
    };
    ShortRow rounded[MAX(SEGMENT_PAGES, MAX_HEAD_DIM / PIECE)][MAX_QUERIES];
} SegmentScratch;

/* One head of one sequence of an EncoderAttentionOp. The pointers are to its first row. */
typedef struct {
    const float *input, *rotary;
    size_t width, dim; /* of all the heads, and of one */
    int rows;
    int first_query, queries; /* among those */
    float *output;            /* of the first query */
} EncoderHead;

static inline size_t encoder_scratch_bytes(const EncoderHead *head) {
    return 2 * ROUND_UP(head->rows, 8) * ROUND_UP(head->dim, 16) * sizeof(float);
}

/* A DeltaNet head's value columns evolve independently. Its state is stored in strips, each of
 * which stays in the L1 cache over a whole chunk. */
enum { STRIP_COLUMNS = 32, HEAD_STRIPS = DELTA_DIM / STRIP_COLUMNS };

typedef struct {
    float cells[DELTA_DIM][STRIP_COLUMNS]; /* [key][value] */
} StateStrip;

typedef struct {
    const float *q, *k; /* [DELTA_DIM] */
    const float *v;     /* [STRIP_COLUMNS] */
    float *out;         /* [STRIP_COLUMNS] */
    float decay, beta;
} DeltaToken;

/* Counts are multiples of 16 unless said otherwise. */
typedef struct {
    const char *name;
    bool (*is_supported)(void);

    float (*sum_of_squares)(const float *x, int count);
    /* out = x * factor * weight; `weight` may be NULL, and `out` may be `x`. */
    void (*scale)(const float *x, float factor, const float *weight, int count, float *out);
    void (*add_scaled)(const float *x, float factor, int count, float *total);
    /* `out` may be either input. */
    void (*glu)(Glu glu, const float *gate, const float *up, int count, float *out);
    void (*gelu)(LinearMode mode, float *x, int count);
    void (*layer_norm)(const LayerNormOp *op, int row);
    void (*soft_cap)(float *x, int any_count, float cap);
    /* x *= sigmoid(gate), or silu(gate) */
    void (*gate)(float *x, const float *gate, bool silu, int count);
    void (*top_k)(const float *logits, int any_count, int k, Candidate *best);

    size_t q8_input_bytes; /* of a block, which for the other formats is a QuantBlock */
    /* Writes a row's blocks `stride` apart, as this set's matmul with `format` wants them. */
    void (*quantize)(const float *x, int blocks, Format format, void *out, int stride);
    /* sums[s][r] = stream s's tile * its row r */
    Matmul *matmul;
    /* By format, the same for the first stream's tile and the one after it. Either may be NULL. */
    Matmul *const *pair_matmuls;
    void (*write_sums)(float (*sums)[TILE_ROWS], int rows, const TileOutput *out);
    /* totals[routed[r].row] += routed[r].weight * sums[r], where totals is [...][TILE_ROWS] */
    void (*scatter_sums)(TileSums sums, int rows, const RoutedRow *routed, float *totals);

    void (*narrow_kv)(KvType type, const float *x, int count, void *out);
    /* Either every query sees the whole segment, or none does. */
    void (*attend)(const Segment *segment, SegmentScratch *scratch, const PartialSoftmax *out);
    void (*merge)(const PartialSoftmax *into, const PartialSoftmax *next, int queries,
                  int head_dim);
    void (*attend_encoder)(const EncoderHead *head, void *scratch);

    /* out = silu(sum of inputs[tap] * weights[tap]), with weights [CONV_TAPS][count] */
    void (*convolve)(const float *const inputs[CONV_TAPS], const float *weights, int count,
                     float *out);
    /* One token or more, with the same bits however they are cut into calls. `to` may be `from`.
     * `coming` is only prefetched. */
    void (*delta_steps)(const DeltaToken *tokens, int any_count, const StateStrip *from,
                        StateStrip *to, const StateStrip *coming);
} Kernels;

extern const Kernels kernels_avx512vnni, kernels_avx512, kernels_avx2, kernels_i8mm,
    kernels_dotprod, kernels_portable;
