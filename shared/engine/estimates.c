#include "engine/estimates.h"

#include <limits.h>

#include "backend/draft.h"
#include "base/memory.h"

/* The cost model */

/* Where times can't tell two terms apart, the fit credits the earlier. So until a mixture has run
 * trees, its time is taken to follow its bytes. */
enum {
    BYTES,
    WHOLE_HEAD,
    FIXED,
    SEQUENCES,
    PAST_1,
    PAST_4,
    PAST_16,
    PAST_32,
    ENTRIES,
    DRAFTED_ENTRIES
};
enum { SWEEPS = 24 };
static const double MEMORY = 0.995; /* a time's weight after each later one */

/* A device is bound by memory up to some count of rows and by arithmetic after it: hence knees.
 * A request costs more than a draft, and must not make drafts that were never timed look dear. */
void work_add(Work *work, Load load) {
    int drafts = load.rows - load.sequences;
    double terms[COST_TERMS] = {[BYTES] = load.bytes,
                                [WHOLE_HEAD] = load.reads_whole_head,
                                [FIXED] = 1,
                                [SEQUENCES] = load.sequences - 1,
                                [PAST_1] = drafts,
                                [PAST_4] = MAX(1 + drafts - 4, 0),
                                [PAST_16] = MAX(1 + drafts - 16, 0),
                                [PAST_32] = MAX(1 + drafts - 32, 0),
                                [ENTRIES] = load.entries,
                                [DRAFTED_ENTRIES] = load.entries / load.sequences * drafts};
    for (int i = 0; i < COST_TERMS; i++)
        work->terms[i] += terms[i];
    work->most_rows = MAX(work->most_rows, load.rows);
}

/* Non-negative least squares, by coordinate descent from the last fit. */
static void refit(CostModel *costs) {
    for (int sweep = 0; sweep < SWEEPS; sweep++) {
        for (int i = 0; i < COST_TERMS; i++) {
            double unexplained = costs->moments[i];
            for (int j = 0; j < COST_TERMS; j++)
                unexplained -= j == i ? 0 : costs->gram[i][j] * costs->ms[j];
            bool is_known = costs->gram[i][i] > 1e-100;
            costs->ms[i] = is_known ? MAX(unexplained / costs->gram[i][i], 0) : 0;
        }
    }
}

/* Errors count as a share of the time taken, so a pass that was held up barely moves the fit. */
void costs_learn(CostModel *costs, const Work *work, double ms) {
    ms = ms > 1e-3 ? ms : 1e-3;
    for (int i = 0; i < COST_TERMS; i++) {
        double term = work->terms[i] / ms;
        costs->moments[i] = MEMORY * costs->moments[i] + term;
        for (int j = 0; j < COST_TERMS; j++)
            costs->gram[i][j] = MEMORY * costs->gram[i][j] + term * work->terms[j] / ms;
    }
    costs->most_rows = MAX(costs->most_rows, work->most_rows);
    refit(costs);
}

double work_ms(const CostModel *costs, const Work *work) {
    double ms = 0;
    for (int i = 0; i < COST_TERMS; i++)
        ms += costs->ms[i] * work->terms[i];
    return ms;
}

double costs_ms(const CostModel *costs, Load load) {
    Work work = {0};
    work_add(&work, load);
    return work_ms(costs, &work);
}

CostModel costs_given(double ms, double row_ms, double bytes_ms) {
    return (CostModel){.ms = {[BYTES] = bytes_ms, [FIXED] = ms, [PAST_16] = row_ms},
                       .most_rows = INT_MAX / 4};
}

/* The routing model */

static const double ROUTING_MEMORY = 0.98; /* a pass's weight after each later one of its kind */

static double bytes_of(const Mixture *mixture, double touched) {
    return 1 + mixture->expert_bytes * (touched - mixture->chosen);
}

/* Each further row leaves a fixed share of the untouched experts untouched. */
double routing_bytes(const RoutingModel *model, int sequences, int rows) {
    const Mixture *mixture = &model->mixture;
    if (!mixture->layers)
        return 0;
    double untouched = mixture->experts - mixture->chosen;
    for (int is_root = 0; is_root < 2; is_root++) {
        double novelty = (model->added[is_root] + 1) / (model->by_chance[is_root] + 1);
        double share = MIN(novelty * mixture->chosen / mixture->experts, 1);
        untouched *= pow(1 - share, is_root ? sequences - 1 : rows - sequences);
    }
    return bytes_of(mixture, mixture->experts - untouched);
}

double routing_observe(RoutingModel *model, const ExpertChoice *choices, const int *row_counts,
                       int sequences) {
    const Mixture *mixture = &model->mixture;
    double added[2] = {0}, by_chance[2] = {0}, total = 0;
    for (int layer = 0; layer < mixture->layers; layer++) {
        bool is_touched[MAX_EXPERTS] = {0};
        int touched = 0;
        for (int s = 0; s < sequences; s++) {
            for (int row = 0; row < row_counts[s]; row++) {
                int before = touched;
                for (int i = 0; i < mixture->chosen; i++, choices++) {
                    touched += !is_touched[choices->expert];
                    is_touched[choices->expert] = true;
                }
                if (before == 0)
                    continue;
                added[row == 0] += touched - before;
                by_chance[row == 0] += mixture->chosen * (1 - (double)before / mixture->experts);
            }
        }
        total += touched;
    }
    for (int is_root = 0; is_root < 2; is_root++) {
        double memory = by_chance[is_root] > 0 ? ROUTING_MEMORY : 1;
        model->added[is_root] = memory * model->added[is_root] + added[is_root];
        model->by_chance[is_root] = memory * model->by_chance[is_root] + by_chance[is_root];
    }
    return bytes_of(mixture, total / mixture->layers);
}

/* The acceptance model */

static const float FIRST_DOUBT[FEATURE_COUNT] = {0.5f, 0.05f, 0.05f, 0.1f};
static const float DRIFT = 0.001f; /* the share of that doubt which returns with each example */
static const float TRY_MEMORY = 0.98f, ROUND_MEMORY = 0.95f;

void acceptance_init(AcceptanceModel *model) {
    *model = (AcceptanceModel){
        .fit.weights = {[SOURCE_TEXT] = {[FEATURE_TEXT] = 1},
                        [SOURCE_HEAD] = {[FEATURE_HEAD] = 1, [FEATURE_TEXT] = 0.5f},
                        /* Two sources that agree are seldom both wrong. */
                        [SOURCE_BOTH] = {1, [FEATURE_HEAD] = 1, [FEATURE_TEXT] = 0.5f}},
        .hits = 3,
        .tries = 4,
        .tokens = 4,
        .spent = 2};
    for (int source = 0; source < SOURCE_COUNT; source++)
        for (int i = 0; i < FEATURE_COUNT; i++)
            model->doubt[source][i][i] = FIRST_DOUBT[i];
}

/* The error that is left once log-odds of variance `spread` have moved by `spread` times it. One
 * Newton step would overshoot after a confident mistake, where the curve is flat: so bisect. */
static float error_left(float chance, bool right, float spread) {
    float start = log_odds(chance), near = 0, far = (float)right - chance;
    for (int i = 0; i < 8; i++) {
        float middle = (near + far) / 2;
        float error = (float)right - 1 / (1 + expf(-start - spread * middle));
        *(fabsf(error) > fabsf(middle) ? &near : &far) = middle;
    }
    return (near + far) / 2;
}

/* Bayesian logistic regression with Laplace's approximation, which learns from few examples. */
static void learn_example(AcceptanceModel *model, Source source, const float *features,
                          bool right) {
    float(*doubt)[FEATURE_COUNT] = model->doubt[source];
    float gain[FEATURE_COUNT] = {0}, spread = 0;
    for (int i = 0; i < FEATURE_COUNT; i++) {
        for (int j = 0; j < FEATURE_COUNT; j++)
            gain[i] += doubt[i][j] * features[j];
        spread += gain[i] * features[i];
    }
    float error = error_left(acceptance_chance(&model->fit, source, features), right, spread);
    float slope = fabsf(error) * (1 - fabsf(error)), damping = 1 + slope * spread;
    for (int i = 0; i < FEATURE_COUNT; i++) {
        model->fit.weights[source][i] += gain[i] * error;
        for (int j = 0; j < FEATURE_COUNT; j++) {
            float learned = doubt[i][j] - gain[i] * gain[j] * slope / damping;
            doubt[i][j] = (1 - DRIFT) * learned + (i == j ? DRIFT * FIRST_DOUBT[i] : 0);
        }
    }
}

static void learn_children(AcceptanceModel *model, const Draft *draft, int node, int32_t token) {
    const DraftNode *nodes = draft->nodes, *best = NULL;
    float text_share = draft_text_share(draft, node);
    for (int c = nodes[node].first_child; c != NO_NODE; c = nodes[c].next_sibling) {
        float features[FEATURE_COUNT];
        Source source = draft_features(draft, c, text_share, features);
        learn_example(model, source, features, nodes[c].token == token);
        best = nodes[c].head > (best ? best->head : 0) ? &nodes[c] : best;
    }
    if (best) {
        model->hits = TRY_MEMORY * model->hits + (float)(best->token == token);
        model->tries = TRY_MEMORY * model->tries + 1;
    }
}

void acceptance_observe(AcceptanceModel *model, const Draft *draft, const int32_t *tokens,
                        int count, float spent) {
    for (int i = 0, node = 0; i < count && node != NO_NODE; i++) {
        learn_children(model, draft, node, tokens[i]);
        node = draft_find_child(draft, node, tokens[i]);
    }
    model->tokens = ROUND_MEMORY * model->tokens + (float)count;
    model->spent = ROUND_MEMORY * model->spent + spent;
}
