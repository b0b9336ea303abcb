#include "engine/scorer.h"

#include <math.h>

#include "base/memory.h"

enum { MAX_TOP_LOGPROBS = 20 };

typedef struct RowScores {
    _Alignas(16) Candidate best[MAX_TOP_LOGPROBS];
    float chosen_logit;
} RowScores;

void scorer_init(Scorer *scorer, Workspace *workspace, int stride) {
    *scorer = (Scorer){workspace->backend, stride,
                       workspace_add(workspace, MAX_TREE_NODES, sizeof(RowScores))};
}

static void add_pair(Buffer *payload, int32_t token, float logprob) {
    buffer_add(payload, &token, sizeof token);
    buffer_add(payload, &logprob, sizeof logprob);
}

bool scorer_run(const Scorer *scorer, Scoring scoring, Buffer *payload, Error *error) {
    Backend *backend = scorer->backend;
    int stride = scorer->stride, limit = scoring.vocab_limit, k = MAX(1, MIN(scoring.top, limit));
    REQUIRE(scoring.top <= MAX_TOP_LOGPROBS && scoring.count <= MAX_TREE_NODES);
    for (int i = 0; i < scoring.count; i++) {
        const float *row = scoring.logits + (size_t)(scoring.rows ? scoring.rows[i] : i) * stride;
        op_run(backend,
               (Op){OP_TOP_K, .top_k = {row, 1, stride, limit, k, scorer->scores[i].best}});
        backend->copy(backend, &scorer->scores[i].chosen_logit, row + scoring.tokens[i],
                      sizeof *row);
    }
    RowScores scores[MAX_TREE_NODES];
    if (!backend->read(backend, scores, scorer->scores, scoring.count * sizeof *scores, error))
        return false;

    for (int i = 0; i < scoring.count; i++) {
        const Candidate *best = scores[i].best;
        float of_best = logf(best->probability);
        add_pair(payload, scoring.tokens[i], scores[i].chosen_logit - best->logit + of_best);
        for (int rank = 0; rank < scoring.top; rank++) {
            const Candidate *next = &best[MIN(rank, k - 1)];
            add_pair(payload, next->token, next->logit - best->logit + of_best);
        }
    }
    return true;
}
