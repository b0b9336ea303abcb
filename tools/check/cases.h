/* The cases, which `coppice-check` compares with the reference and `coppice bench kernels` times.
 * To add an operation, write its case and list its shapes in one of these files. */
#pragma once

#include "fixture.h"

/* memory.c: writes, copies, pools, graphs, and the operations on rows */

void check_memory(Suite *suite);

/* Reads or copies memory as fast as the device can. */
typedef struct {
    Backend *backend;
    Threads *threads; /* used on the host, where one can't fill the bus */
    char *to;         /* NULL only reads */
    const char *from;
    size_t bytes; /* a multiple of 256 */
} MemoryTransfer;

void transfer_memory(void *transfer);

/* gemm.c: linear, embed and copy_rows */

void check_gemms(Suite *suite);

typedef struct {
    Format format;
    LinearMode mode;
    int rows, outputs, columns;
    bool norm, bias;
    enum {
        INPUT_PLAIN,
        INPUT_EXTREME, /* rows far above and below F16's range, one of zeros, and outliers */
        INPUT_EXACT,   /* blocks that 8 bits hold exactly, so that no rounding can hide a fault */
    } input;
} GemmShape;

/* Some rows of a fused projection, in a format of their own. */
typedef struct {
    Matrix matrix; /* without data */
    bool wide_input;
} GemmPart;

enum { MAX_GEMM_PARTS = 4 };

typedef struct {
    GemmShape shape;
    GemmPart parts[MAX_GEMM_PARTS]; /* that make up the outputs; none for one matrix */
    GemmPart gates;                 /* if it has rows, a further GEMM of the same input */
    float scale;
    GluKind glu;
    bool checked; /* the matrix first has its start-up check, which may choose another path */
    bool narrow;  /* the backend under test rounds its inputs to the matrix's format */
} GemmCase;

Case gemm_case;      /* of a GemmCase */
Case peer_gemm_case; /* of a PeerGemm without data */

/* experts.c: route and experts */

void check_experts(Suite *suite);

typedef struct {
    int rows, stride, experts, chosen;
    bool over_all, scaled;
    enum { SCORES_DISTINCT, SCORES_TIED, SCORES_HUGE, SCORES_NAN } scores;
} RouteShape;

Case route_case;

typedef struct {
    Format gate, up, down; /* gate and up are one matrix if they agree */
    int rows, experts, chosen, hidden, inner;
    enum {
        LOAD_EVEN,
        LOAD_RAGGED, /* each expert has half the rows of the next, and the first has none */
        LOAD_SAME,   /* all rows choose alike */
    } load;
    GluKind glu;
    bool norm, bias, shared, adds;
    float scale;
} ExpertsCase;

Case experts_case;

/* stateful.c: attention, delta, commit and advance */

void check_stateful(Suite *suite);

/* One pass after `past` tokens: a prefill that takes a snapshot, or a binary tree. */
typedef struct {
    const AttentionShape *attention; /* one of the two is NULL */
    const DeltaShape *delta;
    int past, rows;
    bool is_prefill;
    int window;
} PassCase;

Case pass_case;

/* encoder.c: layer_norm, gather and encoder_attention */

void check_encoders(Suite *suite);

/* sampling.c: top_k, grow and accept */

void check_sampling(Suite *suite);

typedef struct {
    int rows, stride, limit, k;
    enum { LOGITS_DISTINCT, LOGITS_TIED, LOGITS_EQUAL, LOGITS_RISING, LOGITS_MASKED } kind;
} TopKShape;

Case top_k_case;
