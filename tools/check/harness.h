/* What a case runs in. A case is a function that makes random data and operations on them, and
 * knows only backend.h. It is then either compared or timed.
 *
 * To be compared, it runs on a backend and on the reference with the same random numbers, and what
 * it observes must agree. To be timed, it repeats its operations for several copies of their
 * weights, KV or state, so that the cache is cold, and its observations are ignored. */
#pragma once

#include "backend/backend.h"
#include "base/buffer.h"
#include "base/random.h"
#include "base/threads.h"

/* How far a backend's results may lie from the reference's. An element's error is measured against
 * its own size or its row's root mean square, whichever is larger. */
typedef struct {
    float fp32; /* norm, top-k's probabilities */
    float f32_embed;
    float float_linear; /* F32, F16 and BF16 weights */
    float q8_linear;
    float coded_linear; /* the other formats */
    float f16_attention;
    float fp8_attention; /* a key that lies on a rounding boundary may go either way */
    float delta;
} Bounds;

typedef struct {
    size_t working_set; /* the bytes that a case's copies add up to */
    Threads *threads;   /* for filling matrices */
    void (*measure)(void *context, const OpList *ops, int copies);
    void *context;
} CaseTimer;

/* To time a case, set only `backend` and `timer`, call the case, and close the harness. */
typedef struct {
    Backend *backend;
    const CaseTimer *timer; /* NULL: the case is compared */
    const char *name;
    Bounds bounds;
    Random random;
    OpList ops; /* added, and not yet run */
    int copies; /* or 0, for one */
    Buffer allocations, observations;
    Error failure;        /* empty while all is well */
    size_t missing_bytes; /* that a timed case could not get; it then runs nothing */
} Harness;

typedef void Case(Harness *harness, const void *shape);

/* Frees its memory, and for a compared case checks the guard bytes. */
void harness_close(Harness *harness);

/* Data */

/* Sets and gives the number of copies, where one takes that many bytes. */
int harness_choose_copies(Harness *harness, size_t bytes);

/* Device memory that lasts until the harness closes. For a compared case it has guard bytes on each
 * side, and holds NaNs in every format. For a timed one it may be NULL. */
void *harness_allocate(Harness *harness, size_t bytes);
void *harness_upload(Harness *harness, const void *host, size_t bytes);
void *harness_upload_repeated(Harness *harness, const void *host, size_t host_bytes, size_t bytes);
float *harness_random(Harness *harness, size_t count, float low, float high);

/* For what earlier passes leave, which a timed case skips: it gets numbers from -1 to 1, in F32,
 * F16, BF16 or FP8. */
void *harness_allocate_state(Harness *harness, size_t bytes, Format format);

/* With inputs of about 1, the first row's output is about `gain`, and the last row's `rise` times
 * that. Row 5 of each band is zeros. A timed case gets plain noise, and its copies. */
Matrix harness_matrix(Harness *harness, Format format, int rows, int columns, float gain,
                      float rise);
/* The matrix of an ExpertStack, where each expert has that many rows. */
Matrix harness_stack(Harness *harness, Format format, int experts, int rows, int columns);
size_t matrix_copy_bytes(const Backend *backend, Matrix matrix); /* from one copy to the next */

float *random_floats(Random *random, size_t count, float low, float high); /* on the host */
int32_t *random_order(Random *random, int count);                          /* likewise */

/* Repeats the first `filled` bytes of device memory until there are `bytes`. */
void replicate(Backend *backend, void *memory, size_t filled, size_t bytes);

/* Operations */

void harness_add(Harness *harness, Op op);

/* Both run what was added as one list, which a backend may fuse. Only the second is timed. */
void harness_run(Harness *harness);
void harness_run_timed(Harness *harness);

/* Observations. Those of device memory first run what was added. */

void harness_read(Harness *harness, void *host, const void *device, size_t bytes);

/* Records [rows][width] floats for the comparison. `what` is a literal. */
void harness_observe(Harness *harness, const char *what, const float *device, int rows, int width,
                     float bound);
void harness_observe_host(Harness *harness, const char *what, const float *values, int rows,
                          int width, float bound);

/* Also bounds the root mean square of the last observation's errors. That is the sharper test where
 * a few elements are ill-conditioned. */
void harness_bound_typical(Harness *harness, float bound);

/* Comparing */

typedef struct {
    Backend *reference, *backend;
    Bounds bounds;
    const char *only; /* runs just the cases whose names contain this */
    bool verbose;     /* prints the cases that pass too */
    bool large;       /* adds cases at Qwen3.6-27B's shapes, which need a few GiB */
    /* Runs only every `shares`-th case, from `share` on, so that processes can divide the suite. */
    int share, shares;
    int candidate; /* see Tuning.sweep */
    int seen, passed, failed;
} Suite;

/* The case's name is also its seed. */
void suite_check(Suite *suite, Case *run, const void *shape, const char *name_format, ...)
    PRINTF_LIKE(4, 5);
