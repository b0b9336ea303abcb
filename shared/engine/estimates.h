/* What the drafter learns as it runs: what a pass costs here, how many experts its rows touch, and
 * how often drafts are accepted. */
#pragma once

#include "backend/round.h"

/* The cost model: a pass's time by its rows and bytes, fitted to those that have run. */

enum { COST_TERMS = 10 };

typedef struct {
    int sequences, rows;
    double entries;        /* of KV, in all the sequences */
    double bytes;          /* of a mixture's weights that it reads, over those of one row; else 0 */
    bool reads_whole_head; /* a step of the MTP head that has no draft vocabulary */
} Load;

/* A sum of non-negative terms. Zeroed, it knows nothing. */
typedef struct {
    double ms[COST_TERMS]; /* for a unit of each term */
    double gram[COST_TERMS][COST_TERMS], moments[COST_TERMS];
    int most_rows; /* that were ever timed */
} CostModel;

/* Passes that are timed together. */
typedef struct {
    double terms[COST_TERMS];
    int most_rows;
} Work;

void work_add(Work *work, Load load);
void costs_learn(CostModel *costs, const Work *work, double ms);
double work_ms(const CostModel *costs, const Work *work);
double costs_ms(const CostModel *costs, Load load);

/* Of a device that takes `ms` for up to 16 rows, `row_ms` for each further one, and `bytes_ms` for
 * each unit of Load.bytes. */
CostModel costs_given(double ms, double row_ms, double bytes_ms);

/* The routing model: how many experts a pass will touch. Rows of one text agree on experts more
 * often than chance would have it, by an amount that only the model and the text can show. */

/* All zeros in a dense model. */
typedef struct {
    int layers, experts, chosen;
    double expert_bytes; /* of one expert in each layer, in the unit of Load.bytes */
} Mixture;

/* For drafts and then for roots: the experts that they added to their passes, and how many they
 * would have added by choosing at random. With none seen, they are taken to choose so. */
typedef struct {
    Mixture mixture;
    double added[2], by_chance[2];
} RoutingModel;

/* The Load.bytes to expect. */
double routing_bytes(const RoutingModel *model, int sequences, int rows);

/* Learns from a pass's `choices` [layers][rows][chosen], whose sequences had `row_counts`. Returns
 * its Load.bytes. */
double routing_observe(RoutingModel *model, const ExpertChoice *choices, const int *row_counts,
                       int sequences);

/* The acceptance model. It starts by taking each source of drafts at its word. */

typedef struct {
    AcceptanceFit fit;
    float doubt[SOURCE_COUNT][FEATURE_COUNT][FEATURE_COUNT]; /* the covariance of the weights */
    float hits, tries;   /* of the head's best guess, after a right token */
    float tokens, spent; /* the second in passes without drafts */
} AcceptanceModel;

void acceptance_init(AcceptanceModel *model);

/* `tokens` are those that followed the draft's root, in a round that cost `spent` plain passes.
 * Every child of a right node teaches, whether or not it was verified. */
void acceptance_observe(AcceptanceModel *model, const Draft *draft, const int32_t *tokens,
                        int count, float spent);

static inline float acceptance_hit_rate(const AcceptanceModel *model) {
    return model->hits / model->tries;
}

/* Tokens in the time of a plain pass, which can always be had instead. */
static inline float acceptance_speedup(const AcceptanceModel *model) {
    return model->tokens > model->spent ? model->tokens / model->spent : 1;
}
