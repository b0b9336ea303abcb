/* The size of a worker's passes, which the cache also needs, to budget for them. */
#pragma once

#include "model/model.h"

enum { AUTO_TREE_NODES = 16 };

static inline int prefill_chunk_rows(const Options *options, const Backend *backend) {
    /* A CPU is bound by arithmetic long before 256 rows, and streams wait for each chunk. */
    return options->prefill_chunk ? options->prefill_chunk : backend->is_host ? 256 : 1024;
}

/* Of one request. */
static inline int decode_tree_rows(const Options *options, const ModelPlan *plan) {
    int nodes = options->draft_tree.nodes ? options->draft_tree.nodes : AUTO_TREE_NODES;
    return plan->has_mtp && options->speculation != SPECULATION_OFF ? nodes : 1;
}
