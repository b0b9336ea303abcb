#include <math.h>

#include "base/memory.h"
#include "services/decode/sampler.h"
#include "tests/unit/unit.h"

enum { VOCAB = 200, HEAD = 5, DRAWS = 20000 };

/* Five likely tokens, scattered among others of no weight. */
static const int32_t tokens[HEAD] = {150, 3, 199, 0, 77};
static const float shares[HEAD] = {0.4f, 0.3f, 0.15f, 0.1f, 0.05f};

static int32_t choose(Sampler *sampler, int position) {
    float logits[VOCAB];
    Candidate best[MAX_TOP_K];
    for (int i = 0; i < VOCAB; i++)
        logits[i] = -60;
    for (int i = 0; i < HEAD; i++) {
        logits[tokens[i]] = 2 + logf(shares[i]);
        best[i] = (Candidate){.token = tokens[i], .logit = logits[tokens[i]]};
    }
    return sampler_needs_top(sampler) ? sampler_choose_top(sampler, best, position)
                                      : sampler_choose_row(sampler, logits, position);
}

static const struct {
    float temperature;
    int top_k;
    float top_p, min_p;
    double weights[HEAD];
} filters[] = {
    {0, 0, 1, 0, {1}},
    {1, 0, 1, 0, {40, 30, 15, 10, 5}},
    {0.5f, 0, 1, 0, {1600, 900, 225, 100, 25}},
    {1, 3, 1, 0, {40, 30, 15}},
    {1, 90, 1, 0, {40, 30, 15, 10, 5}},
    {1, 0, 0.8f, 0, {40, 30, 15}},
    {1, 3, 0.8f, 0, {40, 30}}, /* top-p sees what top-k leaves */
    {1, 0, 0, 0, {1}},
    {1, 0, 1, 0.2f, {40, 30, 15, 10}},
    {1e-30f, 0, 1, 0, {1}},
};

TEST_EACH(draws_follow_the_filtered_distribution, COUNT_OF(filters)) {
    Sampling settings = {filters[_i].temperature, filters[_i].top_k, filters[_i].top_p,
                         filters[_i].min_p,       .seed = _i,        .repetition_penalty = 1};
    Sampler sampler;
    sampler_init(&sampler, &settings, VOCAB);
    int counts[VOCAB] = {0}, counted = 0;
    for (int position = 0; position < DRAWS; position++)
        counts[choose(&sampler, position)]++;
    double total = 0;
    for (int i = 0; i < HEAD; i++)
        total += filters[_i].weights[i];
    for (int i = 0; i < HEAD; i++) {
        double p = filters[_i].weights[i] / total;
        ck_assert_double_le(fabs(counts[tokens[i]] - p * DRAWS), 4 * sqrt(DRAWS * p * (1 - p)));
        counted += counts[tokens[i]];
    }
    ck_assert_int_eq(counted, DRAWS);
    sampler_free(&sampler);
}

/* The best two logits are 1.08 and 0.80. */
static const struct {
    float repetition, presence, frequency;
    int in_prompt, in_reply;
    bool dethroned;
} penalties[] = {
    {1.3f, 0, 0, 1, 1, false}, {1.4f, 0, 0, 1, 0, true},  {1, 0.3f, 0, 5, 0, false},
    {1, 0.3f, 0, 0, 1, true},  {1, 0.2f, 0, 0, 5, false}, {1, 0, 0.1f, 5, 2, false},
    {1, 0, 0.1f, 0, 3, true},
};

TEST_EACH(penalties_count_the_right_tokens, COUNT_OF(penalties)) {
    Sampling settings = {.repetition_penalty = penalties[_i].repetition,
                         .presence_penalty = penalties[_i].presence,
                         .frequency_penalty = penalties[_i].frequency};
    Sampler sampler;
    sampler_init(&sampler, &settings, VOCAB);
    for (int i = 0; i < penalties[_i].in_prompt + penalties[_i].in_reply; i++)
        sampler_note(&sampler, tokens[0], i >= penalties[_i].in_prompt);
    ck_assert_int_eq(choose(&sampler, 0), tokens[penalties[_i].dethroned]);
    sampler_free(&sampler);
}

TEST(a_bias_lifts_a_token_from_anywhere) {
    Sampling settings = {.repetition_penalty = 1, .logit_bias_count = 1, .logit_bias = {{9, 100}}};
    Sampler sampler;
    sampler_init(&sampler, &settings, VOCAB);
    ck_assert_int_eq(choose(&sampler, 0), 9);
    sampler_free(&sampler);
}
