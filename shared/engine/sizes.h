/* The sizes of leases and of the workers' passes, which the memory budget also needs. */
#pragma once

#include <limits.h>

#include "base/memory.h"
#include "model/model.h"

/* The pages of a lease for `capacity` tokens, with room for a tree after the last. */
static inline int lease_pages(int capacity) {
    return CEIL_DIV(capacity + MAX_TREE_NODES, PAGE_TOKENS);
}

/* A lone lease must always fit, beside the page and the snapshot that it starts from. */
enum { LEAST_SLOTS = 2 };
static inline int lease_least_pages(int context) {
    return lease_pages(context) + 1;
}

enum { MAX_PREFILL_BATCH = 8 }; /* prompts in a pass; each costs a GPU scratch memory */

/* The rows of a prompt that have their logits at one time: fewer where they would pass 8 MiB. */
static inline int scored_rows_at_once(const ModelConfig *config) {
    return MAX(1, MIN(32, (2 << 20) / config->vocab));
}

/* A CPU is bound by arithmetic long before 256 rows, and streams wait for each chunk. In a mixture
 * a row costs less, and each expert gets only a few. */
static inline int prefill_chunk_rows(const Options *options, const ModelPlan *plan,
                                     const Backend *backend) {
    int on_host = plan->config.experts ? 512 : 256;
    return options->prefill_chunk ?: backend->is_host ? on_host : 1024;
}

/* Models that embed or rerank */

enum { MAX_ENCODER_BATCH = 256, MAX_POOLING_DECODER_BATCH = 32 }; /* inputs in a pass */

/* The numbers in a result. */
static inline int pooling_width(const ModelConfig *config) {
    const Pipeline *pipeline = &config->pipeline;
    return pipeline->task == TASK_RERANK ? 1 : MIN(pipeline->dimensions ?: INT_MAX, config->hidden);
}

/* What is packed into a pass. An encoder's rows cost little, and it pauses between layers. */
static inline int pooling_pass_rows(const Options *options, const ModelPlan *plan,
                                    const Backend *backend) {
    return prefill_chunk_rows(options, plan, backend) * (plan->config.is_encoder ? 2 : 1);
}

/* The most in a pass: an encoder's longest input is never cut. A reranker looks up two rows. */
static inline int pooling_most_rows(const Options *options, const ModelPlan *plan,
                                    const Backend *backend, int longest_input) {
    return MAX(pooling_pass_rows(options, plan, backend),
               plan->config.is_encoder ? longest_input : 2);
}

/* A draft vocabulary: the commonest ids, and a quarter as many of the request's own. */
enum { DRAFT_VOCAB_COMMON = 16384, DRAFT_VOCAB_ROWS = DRAFT_VOCAB_COMMON / 4 * 5 };
enum { MAX_DRAFT_VOCABS = 4 };

/* The most requests in a pass. Each wants a state slot, and a GPU's memory is the scarcer. */
static inline int decode_streams(const Options *options, const Backend *backend) {
    return options->max_batch ?: backend->is_host ? 8 : 4;
}

/* The most in one request's tree. */
static inline int decode_tree_rows(const Options *options, const ModelPlan *plan) {
    bool drafts = options->speculation == SPECULATION_AUTO ||
                  (options->speculation == SPECULATION_MTP && plan_has_mtp(plan));
    return !drafts ? 1 : options->draft_tree.nodes ? options->draft_tree.nodes : MAX_TREE_NODES;
}

/* The most in a pass. Trees that adapt share their rows. The tree state buffer has twice as many.
 */
static inline int decode_pass_rows(const Options *options, const ModelPlan *plan,
                                   const Backend *backend) {
    int streams = decode_streams(options, backend), tree_rows = decode_tree_rows(options, plan);
    return options->draft_tree.nodes ? streams * tree_rows : MAX(streams, tree_rows);
}

/* The copies of DRAFT_VOCAB_ROWS rows of the output head that a decode worker holds. */
static inline int decode_draft_vocabs(const Options *options, const ModelPlan *plan,
                                      const Backend *backend) {
    bool wanted = options->speculation == SPECULATION_AUTO && plan_has_mtp(plan) &&
                  plan->config.vocab >= 2 * DRAFT_VOCAB_ROWS;
    return wanted ? MIN(decode_streams(options, backend), MAX_DRAFT_VOCABS) : 0;
}
