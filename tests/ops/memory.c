#include <string.h>

#include "base/memory.h"
#include "tests/ops/cases.h"

/* The host's bytes change as soon as `write` returns, and the writes add up to more than a backend
 * would stage. */
static void writes_and_copies(Trial *trial, const void *shape) {
    enum { WRITES = 5 };
    int count = *(const int *)shape;
    size_t bytes = count * sizeof(float);
    Backend *backend = trial->backend;
    float *written = trial_allocate(trial, bytes), *copies = trial_allocate(trial, WRITES * bytes);
    for (size_t i = 0; i < WRITES; i++) {
        float *host = random_floats(&trial->random, count, -1, 1);
        backend->write(backend, written, host, bytes);
        explicit_bzero(host, bytes);
        free(host);
        backend->copy(backend, copies + i * count, written, bytes);
    }
    backend->write(backend, written, NULL, 0);
    backend->copy(backend, copies, written, 0);
    trial_observe(trial, "copies", copies, WRITES, count, 0);
}

static void pool_holds_rows(Trial *trial, const void *shape) {
    enum { WIDTH = 64 };
    size_t bytes = *(const size_t *)shape;
    Backend *backend = trial->backend;
    Pool pool;
    if (!backend->pool_create(backend, bytes, &pool, &trial->failure))
        return;
    REQUIRE((uintptr_t)pool.base % 256 == 0 && pool.handle.bytes >= bytes);
    NormOp op = {.input = trial_random(trial, WIDTH, -1, 1),
                 .output = (float *)((char *)pool.base + bytes) - WIDTH,
                 .rows = 1,
                 .width = WIDTH,
                 .output_stride = WIDTH};
    backend->norm(backend, &op);
    trial_observe(trial, "the pool's end", op.output, 1, WIDTH, 0);
    backend->pool_release(backend, &pool);
}

void check_memory(Suite *suite) {
    static const int counts[] = {1, 1001, 300000};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        suite_check(suite, writes_and_copies, &counts[i], "memory floats=%d", counts[i]);
    size_t bytes = (3 << 20) + 256;
    suite_check(suite, pool_holds_rows, &bytes, "memory pool bytes=%zu", bytes);
}
