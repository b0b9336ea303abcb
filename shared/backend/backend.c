#include "backend/backend.h"

#include "base/memory.h"
#include "base/profile.h"

void ops_add(OpList *list, Op op) {
    if (list->count == list->capacity) {
        list->capacity = MAX(2 * list->capacity, 16);
        list->ops = xrealloc(list->ops, list->capacity * sizeof op);
    }
    list->ops[list->count++] = op;
}

void ops_free(OpList *list) {
    free(list->ops);
    *list = (OpList){0};
}

const Batch *op_batch(const Op *op) {
    return op->kind == OP_EMBED       ? op->embed.batch
           : op->kind == OP_ATTENTION ? op->attention.batch
           : op->kind == OP_DELTA     ? op->delta.batch
           : op->kind == OP_COMMIT    ? op->commit.batch
           : op->kind == OP_ADVANCE   ? op->advance.batch
           : op->kind == OP_ACCEPT    ? op->accept.batch
                                      : NULL;
}

#define OP_NAME(kind, Arguments, name) #name,

static void begin_span(const Op *op) {
    static const char *const names[] = {OPERATIONS(OP_NAME)};
    profile_begin(names[op->kind], 0);
    if (op->kind == OP_LINEAR)
        profile_describe("%d rows, %d x %d %s", op->linear.rows, op->linear.matrix.rows,
                         op->linear.matrix.columns, format_name(op->linear.matrix.format));
    else if (op->kind == OP_EXPERTS)
        profile_describe("%d rows, %d of %d experts, %s", op->experts.rows, op->experts.chosen,
                         op->experts.experts, format_name(op->experts.up.matrix.format));
    else if (op->kind == OP_TOP_K)
        profile_describe("%d rows, %d of %d", op->top_k.rows, op->top_k.k, op->top_k.limit);
    else if (op->kind == OP_NORM || op->kind == OP_COPY_ROWS)
        profile_describe("%d rows", op->kind == OP_NORM ? op->norm.rows : op->copy_rows.count);
    else if (op->kind == OP_ENCODER_ATTENTION)
        profile_describe("%d rows in %d sequences", op->encoder_attention.rows,
                         op->encoder_attention.sequences);
    else if (op_batch(op))
        profile_describe("%d rows", op_batch(op)->row_count);
}

/* A device runs behind the host, so a span that is recorded must wait for it. A fault shows again
 * at the next wait. A graph hides its kernels, which NVTX puts up with. */
void ops_run(Backend *backend, const OpList *list) {
    ProfileDepth depth = profile_depth();
    bool is_graph = list->repeats && backend->has_graphs;
    if (depth == PROFILE_KERNELS || (!depth && !is_graph && profile_is_watched())) {
        for (int i = 0; i < list->count; i++) {
            begin_span(&list->ops[i]);
            backend->run(backend, list, i, i + 1);
            if (depth)
                backend->finish(backend, &(Error){0});
            profile_end();
        }
        return;
    }
    backend->run(backend, list, 0, list->count);
    if (depth && list->repeats)
        backend->finish(backend, &(Error){0});
}

void op_run(Backend *backend, Op op) {
    ops_run(backend, &(OpList){.ops = &op, .count = 1});
}
