/* The order is that of transformers: bias and penalties, temperature, top-k, top-p, min-p. */
#include "sampler.h"

#include <math.h>

#include "base/memory.h"
#include "base/random.h"

static bool has_penalties(const Sampling *s) {
    return s->repetition_penalty != 1 || s->presence_penalty != 0 || s->frequency_penalty != 0;
}

void sampler_init(Sampler *sampler, const Sampling *settings, int vocab) {
    *sampler = (Sampler){.settings = settings, .vocab = vocab};
    if (has_penalties(settings))
        sampler->uses = xcalloc(vocab, sizeof *sampler->uses);
    if (!sampler_needs_top(sampler))
        sampler->candidates = xmalloc(vocab * sizeof(Candidate));
}

void sampler_free(Sampler *sampler) {
    free(sampler->uses);
    free(sampler->candidates);
    ids_free(&sampler->seen);
}

void sampler_note(Sampler *sampler, int32_t token, bool in_reply) {
    if (!sampler->uses || token >= sampler->vocab)
        return;
    if (sampler->uses[token] == 0) {
        sampler->uses[token] = 1;
        ids_push(&sampler->seen, token);
    }
    sampler->uses[token] += in_reply;
}

/* The candidates that top-k leaves. */
static int kept_count(const Sampler *sampler) {
    const Sampling *s = sampler->settings;
    return s->temperature == 0 ? 1 : s->top_k > 0 ? MIN(s->top_k, sampler->vocab) : sampler->vocab;
}

int sampler_needs_top(const Sampler *sampler) {
    bool alters_logits = has_penalties(sampler->settings) || sampler->settings->logit_bias_count;
    return alters_logits || kept_count(sampler) > MAX_TOP_K ? 0 : kept_count(sampler);
}

/* Sets each `probability` relative to the best, and returns their sum. */
static double weigh(Candidate *candidates, int count, float best, float temperature) {
    double total = 0;
    for (int i = 0; i < count; i++) {
        candidates[i].probability = expf((candidates[i].logit - best) / temperature);
        total += candidates[i].probability;
    }
    return total;
}

/* The leading candidates, best first, that reach `mass` together. */
static int nucleus_count(const Candidate *candidates, int count, double mass) {
    int kept = 1;
    for (double sum = candidates[0].probability; kept < count && sum < mass; kept++)
        sum += candidates[kept].probability;
    return kept;
}

static int32_t draw(const Sampling *s, const Candidate *candidates, int count, int position) {
    double total = 0;
    for (int i = 0; i < count; i++)
        if (candidates[i].probability >= s->min_p)
            total += candidates[i].probability;
    double left = total * random_to_unit(random_at(random_at(s->seed, 0), position));
    int32_t token = candidates[0].token;
    for (int i = 0; i < count && left >= 0; i++) {
        if (candidates[i].probability >= s->min_p && candidates[i].probability > 0) {
            token = candidates[i].token;
            left -= candidates[i].probability;
        }
    }
    return token;
}

int32_t sampler_choose_top(const Sampler *sampler, Candidate *best, int position) {
    const Sampling *s = sampler->settings;
    int count = kept_count(sampler);
    if (count == 1)
        return best[0].token;
    double total = weigh(best, count, best[0].logit, s->temperature);
    if (s->top_p < 1)
        count = nucleus_count(best, count, s->top_p * total);
    return draw(s, best, count, position);
}

static void alter_logits(const Sampler *sampler, float *logits) {
    const Sampling *s = sampler->settings;
    for (size_t i = 0; i < s->logit_bias_count; i++)
        if (s->logit_bias[i].token >= 0 && s->logit_bias[i].token < sampler->vocab)
            logits[s->logit_bias[i].token] += s->logit_bias[i].bias;
    for (size_t i = 0; i < sampler->seen.count; i++) {
        int32_t token = sampler->seen.ids[i], in_reply = sampler->uses[token] - 1;
        float *logit = &logits[token];
        *logit = *logit > 0 ? *logit / s->repetition_penalty : *logit * s->repetition_penalty;
        if (in_reply > 0)
            *logit -= s->presence_penalty + s->frequency_penalty * (float)in_reply;
    }
}

static int best_first(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    if (a->logit != b->logit)
        return a->logit > b->logit ? -1 : 1;
    return a->token - b->token;
}

/* Leaves the k best in `out`, best first. The list is cut back to k whenever it reaches 2k, after
 * which few logits pass its last. */
static void select_best(const float *logits, int vocab, int k, Candidate *out) {
    float least = -INFINITY;
    int count = 0;
    for (int token = 0; token < vocab; token++) {
        if (count >= k && !(logits[token] > least))
            continue;
        out[count++] = (Candidate){.token = token, .logit = logits[token]};
        if (count == 2 * k) {
            qsort(out, count, sizeof *out, best_first);
            count = k;
            least = out[k - 1].logit;
        }
    }
    qsort(out, count, sizeof *out, best_first);
}

int32_t sampler_choose_row(Sampler *sampler, float *logits, int position) {
    const Sampling *s = sampler->settings;
    Candidate *candidates = sampler->candidates;
    int count = sampler->vocab;
    alter_logits(sampler, logits);
    if (kept_count(sampler) < count) {
        select_best(logits, count, kept_count(sampler), candidates);
        return sampler_choose_top(sampler, candidates, position);
    }

    float best = -INFINITY;
    for (int token = 0; token < count; token++) {
        candidates[token] = (Candidate){.token = token, .logit = logits[token]};
        best = MAX(best, logits[token]);
    }
    double total = weigh(candidates, count, best, s->temperature);
    if (s->top_p < 1) {
        /* All those below this share together miss the nucleus, so they needn't be sorted. */
        double least = MIN(1, (1 - s->top_p) * total / count);
        int kept = 0;
        for (int i = 0; i < count; i++)
            if (candidates[i].probability >= least)
                candidates[kept++] = candidates[i];
        qsort(candidates, kept, sizeof *candidates, best_first);
        count = nucleus_count(candidates, kept, s->top_p * total);
    }
    return draw(s, candidates, count, position);
}
