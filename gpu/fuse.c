#include "gpu/fuse.h"

static bool takes(const LinearOp *op, const float *input, int rows, int columns) {
    return op->input == input && op->rows == rows && op->matrix.columns == columns;
}

/* The output of LINEAR_STORE is no temporary, and the kernel that prepares would not write it. */
static bool feeds(const Op *op, const LinearOp *next) {
    const AttentionOp *attention = &op->attention;
    switch (op->kind) {
    case OP_ATTENTION:
        return takes(next, attention->output, attention->batch->row_count,
                     attention->heads * attention->kv.head_dim);
    case OP_DELTA:
        return takes(next, op->delta.output, op->delta.batch->row_count,
                     op->delta.states.value_heads * DELTA_DIM);
    case OP_LINEAR:
        return op->linear.mode != LINEAR_STORE &&
               takes(next, op->linear.output, op->linear.rows, linear_width(&op->linear));
    case OP_EXPERTS:
        return takes(next, op->experts.output, op->experts.rows, op->experts.up.matrix.columns);
    default:
        return false;
    }
}

/* Whether `next` may join the siblings from `first` to `last`. They may run at once, so it
 * must not write where one does, unless it is an MLP's up projection after its gate. */
static bool is_sibling(const Fused *first, const Fused *last, const LinearOp *next) {
    const LinearOp *op = last->linear;
    if (!op || op->mode != LINEAR_STORE || !takes(next, op->input, op->rows, op->matrix.columns) ||
        next->norm != op->norm || next->epsilon != op->epsilon)
        return false;
    for (; first <= last; first++)
        if (first->linear->output == next->output && next->mode != LINEAR_GATED)
            return false;
    return true;
}

void fuse(const OpList *list, Fused *fused) {
    const Fused *first_sibling = fused;
    for (int i = 0; i < list->count; i++) {
        const Op *op = &list->ops[i];
        const LinearOp *linear = op->kind == OP_LINEAR ? &op->linear : NULL;
        fused[i] = (Fused){.linear = linear};
        if (i && linear && feeds(op - 1, linear))
            fused[i - 1].next = &fused[i];
        if (i && linear && is_sibling(first_sibling, &fused[i - 1], linear))
            fused[i - 1].sibling = &fused[i];
        else
            first_sibling = &fused[i];
    }
}
