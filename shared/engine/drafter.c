#include "engine/drafter.h"

#include "backend/draft.h"
#include "engine/sizes.h"
#include "model/traffic.h"

enum { MARK_START, MARK_END };

struct Drafter {
    DraftPolicy policy;
    Backend *backend;
    bool has_head;
    Head head;
    bool taken[MAX_DRAFT_VOCABS];
    Draft *drafts; /* [max_requests] */
    CostModel pass_costs, step_costs;
    RoutingModel routing;
    AcceptanceModel learned;
    int rounds, rounds_without_steps, rounds_without_trees;
    int last_probe, patience; /* see is_probe() */

    /* Of the round in hand. */
    DraftStats stats;
    bool is_marked;  /* work lies between the marks, and is not in the stats yet */
    double steps_ms; /* as the costs have it */
    Load load;       /* its bytes are a forecast until the routing has been seen */
};

Mixture mixture_of(const ModelPlan *plan) {
    if (!plan->sparse_layers)
        return (Mixture){0};
    return (Mixture){plan->sparse_layers, plan->config.experts, plan->config.chosen_experts,
                     (double)traffic_of_experts(plan) / (double)traffic_of_pass(plan, 0).weights};
}

DraftPolicy draft_policy(const Options *options, const Model *model) {
    const ModelPlan *plan = &model->plan;
    int tree_rows = decode_tree_rows(options, plan);
    bool uses_head = plan_has_mtp(plan) && tree_rows > 1;
    bool uses_all = options->speculation == SPECULATION_AUTO;
    TreeShape fixed = uses_head ? options->draft_tree : (TreeShape){0};
    return (DraftPolicy){.pass_rows = decode_pass_rows(options, plan, model->backend),
                         .tree_rows = tree_rows,
                         .uses_head = uses_head,
                         .uses_text = uses_all && !fixed.steps,
                         .remembers = uses_all,
                         .fixed = fixed,
                         .draft_vocabs = decode_draft_vocabs(options, plan, model->backend),
                         .common_rows = DRAFT_VOCAB_COMMON,
                         .draft_vocab_rows = DRAFT_VOCAB_ROWS,
                         .few_shapes = !model->backend->is_host,
                         .mixture = mixture_of(plan)};
}

Drafter *drafter_new(const DraftContext *context, const DraftPolicy *policy) {
    REQUIRE(policy->draft_vocabs <= MAX_DRAFT_VOCABS);
    Drafter *d = xcalloc(1, sizeof *d);
    const Model *model = context->forward->model;
    d->policy = *policy;
    d->backend = model->backend;
    d->has_head = plan_has_mtp(&model->plan);
    d->drafts = xcalloc(context->max_requests, sizeof(Draft));
    if (policy->pass_costs) {
        d->pass_costs = *policy->pass_costs;
        d->step_costs = *policy->step_costs;
    }
    d->routing.mixture = policy->mixture;
    acceptance_init(&d->learned);
    head_init(&d->head, context, policy);
    return d;
}

void drafter_free(Drafter *d) {
    head_free(&d->head);
    free(d->drafts);
    free(d);
}

/* Joining and leaving */

static void add_text(Drafting *drafting, const int32_t *ids, size_t count) {
    if (drafting->lookup)
        lookup_add(drafting->lookup, ids, (int)count);
    if (drafting->draft_vocab)
        draft_vocab_add(drafting->draft_vocab, ids, count, drafting->vocab_limit);
}

static DraftVocab *take_draft_vocab(Drafter *d, int vocab_limit) {
    for (int i = 0; i < d->head.draft_vocab_count && vocab_limit >= d->policy.draft_vocab_rows;
         i++) {
        if (!d->taken[i]) {
            d->taken[i] = true;
            draft_vocab_clear(&d->head.draft_vocabs[i]);
            return &d->head.draft_vocabs[i];
        }
    }
    return NULL;
}

void drafter_join(Drafter *d, Drafting *drafting, const int32_t *phrases, size_t count) {
    drafting->acceptance = d->learned;
    drafting->lookup = d->policy.uses_text ? lookup_new() : NULL;
    drafting->draft_vocab = take_draft_vocab(d, drafting->vocab_limit);
    if (drafting->lookup) {
        lookup_shun(drafting->lookup, drafting->image_token - 1);
        lookup_add_phrase(drafting->lookup, phrases, (int)count);
    }
    add_text(drafting, drafting->ids->ids, drafting->ids->count);
    if (drafting->draft_vocab) {
        const Stops *stops = &drafting->stops;
        draft_vocab_add(drafting->draft_vocab, phrases, count, drafting->vocab_limit);
        draft_vocab_add(drafting->draft_vocab, stops->tokens, stops->count, drafting->vocab_limit);
    }
}

void drafting_free(Drafting *drafting) {
    lookup_free(drafting->lookup);
    drafting->lookup = NULL;
}

void drafter_leave(Drafter *d, Drafting *drafting) {
    if (d->has_head && drafting->behind > 1)
        head_catch_up(&d->head, (Draftings){&drafting, 1}, 1);
    if (drafting->draft_vocab)
        d->taken[drafting->draft_vocab - d->head.draft_vocabs] = false;
    if (d->policy.remembers)
        d->learned = drafting->acceptance;
    drafting_free(drafting);
}

/* Merging drafts from a request's own text into those of the head */

enum {
    MOST_QUESTIONS = 3,                   /* in one call: each takes the host's time */
    TEXT_NODES = MAX_DRAFT_NODES / 4 * 3, /* a draft fuller than this is left to the head */
};
static const float LEAST_STEM = 0.1f, LEAST_PROPOSAL = 0.004f;

static int next_stem(const Draft *draft, float threshold) {
    int stem = NO_NODE;
    float best = MAX(threshold, LEAST_STEM);
    for (int n = 0; n < draft->count; n++) {
        const DraftNode *node = &draft->nodes[n];
        if (node->worth > best && node->worth > 2 * node->asked && node->depth < draft->deepest) {
            best = node->worth;
            stem = n;
        }
    }
    return stem;
}

static void graft_on(Draft *draft, int stem, Lookup *lookup, int most, float threshold) {
    DraftNode *nodes = draft->nodes;
    int32_t path[MAX_TREE_NODES];
    for (int n = stem; n > 0; n = nodes[n].parent)
        path[nodes[n].depth - 1] = nodes[n].token;
    most = MIN(most - 1 - nodes[stem].depth, TEXT_NODES - draft->count);
    /* Below the threshold, as the text may underrate itself. */
    float least = MAX(threshold / 2, LEAST_PROPOSAL) / nodes[stem].worth;
    Proposal proposals[MAX_TREE_NODES];
    int count =
        most > 0 ? lookup_propose(lookup, path, nodes[stem].depth, most, least, proposals) : 0;

    int places[MAX_TREE_NODES];
    for (int i = 0; i < count; i++) {
        int parent = proposals[i].parent < 0 ? stem : places[proposals[i].parent];
        places[i] = draft_find_child(draft, parent, proposals[i].token);
        if (places[i] == NO_NODE)
            draft_place(draft, places[i] = draft->count++, parent, proposals[i].token);
        nodes[places[i]].text = proposals[i].probability;
    }
    draft_weigh_children(draft, stem);
    for (int i = 0; i < count; i++)
        draft_weigh_children(draft, places[i]);
    for (int n = stem + 1; count > 0 && n < draft->count; n++)
        nodes[n].worth = draft_worth(draft, n);
    nodes[stem].asked = nodes[stem].worth;
    for (int i = 0; i < count; i++)
        nodes[places[i]].asked = nodes[places[i]].worth;
}

/* Asks the text what follows the likeliest nodes that it has not been asked about, or that have
 * grown likelier since. Of use are up to `most` nodes, worth at least `threshold`. */
static void graft_text(Draft *draft, Lookup *lookup, int most, float threshold) {
    for (int i = 0; i < MOST_QUESTIONS; i++) {
        int stem = next_stem(draft, threshold);
        if (stem == NO_NODE)
            return;
        graft_on(draft, stem, lookup, most, threshold);
    }
}

/* How much drafting and verifying pays. Time is priced in tokens, at the rate that the requests
 * have been getting, and a row or a step is bought if it is expected to gain more than its price.
 * That maximises tokens per second, and never prefers a round that is slower than a plain one. */

enum { LONGEST_RUN = 8, PROBE_ROUNDS = 32 /* how often prices are doubted */, MOST_PATIENCE = 4 };

/* Even when time is free, the head's rows in a round are few. */
static const float LEAST_GAIN = 0.03f;

static Load pass_load(const Drafter *d, Load load, int rows) {
    return (Load){load.sequences, rows, load.entries,
                  .bytes = routing_bytes(&d->routing, load.sequences, rows)};
}

/* Of a pass that verifies so many drafts beside the roots. */
static double verify_ms(const Drafter *d, Load load, int drafts) {
    return costs_ms(&d->pass_costs, pass_load(d, load, load.sequences + drafts));
}

/* Tokens for a millisecond, or 0 before the first pass has been timed. */
static double price_of_time(const Drafter *d, Draftings all) {
    double plain_ms = verify_ms(d, load_of(all, all.count), 0), tokens = 0;
    for (int i = 0; i < all.count; i++)
        tokens += acceptance_speedup(&all.at[i]->acceptance);
    return plain_ms > 0 ? tokens / plain_ms : 0;
}

/* What is not bought is not timed, so a price that is too high would last for ever. */
static float discount_after(int rounds) {
    return PROBE_ROUNDS / (float)(PROBE_ROUNDS + rounds);
}

/* A probe buys rows at a loss, to time them. */
static bool is_probe(const Drafter *d) {
    return !d->policy.pass_costs && d->rounds - d->last_probe >= PROBE_ROUNDS << d->patience;
}

static float pass_discount(const Drafter *d) {
    return is_probe(d) ? discount_after(d->rounds_without_trees) / 2 : 1;
}

/* Each probe that finds the price right doubles the wait for the next. */
static void end_probe(Drafter *d, float pass_ms) {
    d->last_probe = d->rounds;
    if (pass_ms < 0.8 * costs_ms(&d->pass_costs, d->load))
        d->patience = 0;
    else if (d->load.rows > d->load.sequences)
        d->patience = MIN(d->patience + 1, MOST_PATIENCE);
}

typedef struct {
    float gain;
    int request;
} Offer;

/* The best few, in order. */
typedef struct {
    int count, most;
    Offer at[MAX_BATCH * MAX_STEP_ROWS];
} Offers;

static void offer(Offers *offers, float gain, int request) {
    int at = offers->count;
    if (at < offers->most)
        offers->count++;
    else if (at == 0 || gain <= offers->at[--at].gain)
        return;
    for (; at > 0 && offers->at[at - 1].gain < gain; at--)
        offers->at[at] = offers->at[at - 1];
    offers->at[at] = (Offer){gain, request};
}

static void offer_nodes(Offers *offers, const Drafter *d, const Draft *draft, int request) {
    Offers own;
    own.count = 0;
    own.most = MIN(offers->most, d->policy.tree_rows - 1);
    for (int n = 1; n < draft->count; n++)
        if (draft->nodes[n].worth > 0)
            offer(&own, draft->nodes[n].worth, request);
    for (int i = 0; i < own.count; i++)
        offer(offers, own.at[i].gain, request);
}

/* Sets each request's `nodes`. Returns the threshold: what another node must be worth to get in. */
static float plan_trees(const Drafter *d, Draftings all) {
    /* The costs are trusted only a little beyond what has been timed. */
    int most_rows = MIN(d->policy.pass_rows, all.count * d->policy.tree_rows);
    most_rows = MIN(most_rows, batcher_round_rows(2 * d->pass_costs.most_rows));
    Offers offers = {.most = MIN(MAX(most_rows - all.count, 0), (int)COUNT_OF(offers.at))};
    for (int i = 0; i < all.count; i++)
        offer_nodes(&offers, d, all.at[i]->draft, i);

    double price = price_of_time(d, all) * pass_discount(d);
    Load load = load_of(all, all.count);
    double gained = 0, best = -price * verify_ms(d, load, 0);
    int drafts = 0;
    for (int taken = 1; taken <= offers.most; taken++) {
        gained += taken <= offers.count ? offers.at[taken - 1].gain : 0;
        int rows = all.count + taken;
        if (d->policy.few_shapes && rows != MIN(batcher_round_rows(rows), most_rows))
            continue;
        double profit = gained - price * verify_ms(d, load, taken);
        if (profit > best) {
            best = profit;
            drafts = taken;
        }
    }

    for (int i = 0; i < all.count; i++)
        all.at[i]->nodes = 1;
    for (int taken = 0, spare = 0; taken < drafts; taken++) {
        while (taken >= offers.count && all.at[spare]->nodes == d->policy.tree_rows)
            spare++;
        all.at[taken < offers.count ? offers.at[taken].request : spare]->nodes++;
    }

    if (drafts == offers.most && drafts <= offers.count) /* full */
        return drafts ? offers.at[drafts - 1].gain : 1;
    return (float)(price * (verify_ms(d, load, drafts + 1) - verify_ms(d, load, drafts)));
}

static void offer_rows(Offers *offers, const Drafting *drafting, float threshold, int request) {
    const Draft *draft = drafting->draft;
    float hit_rate = acceptance_hit_rate(&drafting->acceptance);
    Offers own;
    own.count = 0;
    own.most = MIN(MAX_STEP_ROWS, MAX_HEAD_ROWS - draft->head_rows);
    for (int n = 0; n < draft->count; n++) {
        float gain = hit_rate * draft_promise(draft, n);
        if (gain > MAX(threshold, LEAST_GAIN))
            offer(&own, gain - threshold, request);
    }
    for (int i = 0; i < own.count; i++)
        offer(offers, own.at[i].gain, request);
}

/* Each look at the drafts makes the device wait for the host. So a run takes half of the steps that
 * should still pay, if gains shrink at the rate at which the head misses. */
static int plan_run(Draftings all, double gain, double price) {
    float hit_rate = 1;
    int rows = 2, room = MAX_HEAD_ROWS;
    for (int i = 0; i < all.count; i++) {
        const Drafting *drafting = all.at[i];
        if (drafting->step_rows == 0)
            continue;
        hit_rate = MIN(hit_rate, acceptance_hit_rate(&drafting->acceptance));
        rows = MAX(rows, batcher_round_rows(drafting->step_rows));
        room = MIN(room, MAX_HEAD_ROWS - drafting->draft->head_rows);
    }
    rows = MIN(rows, room);
    for (int i = 0; i < all.count; i++)
        all.at[i]->step_rows = all.at[i]->step_rows ? rows : 0;
    int paying = 0;
    for (; gain > price && paying < 2 * LONGEST_RUN; paying++)
        gain *= hit_rate;
    return MAX(1, MIN((paying + 1) / 2, room / rows));
}

/* Sets each request's `step_rows`, and returns how many such steps to take before planning again.
 * If the roots have not been run, the first of the steps runs them. */
static int plan_steps(const Drafter *d, Draftings all, float threshold) {
    Offers offers = {.most = all.count * MAX_STEP_ROWS};
    for (int i = 0; i < all.count; i++) {
        all.at[i]->step_rows = 0;
        offer_rows(&offers, all.at[i], threshold, i);
    }

    double price = price_of_time(d, all) *
                   (d->policy.step_costs ? 1 : discount_after(d->rounds_without_steps));
    double gained = 0, best = 0, best_gain = 0;
    bool joined[MAX_BATCH] = {0};
    Load load = {0};
    for (int i = 0; d->stats.steps == 0 && i < all.count; i++) /* every root is run */
        load.reads_whole_head |= !all.at[i]->draft_vocab;
    int rows = 0;
    while (load.rows < offers.count) {
        Offer next = offers.at[load.rows++];
        load.sequences += !joined[next.request];
        load.entries += joined[next.request] ? 0 : drafting_past(all.at[next.request]);
        load.reads_whole_head |= !all.at[next.request]->draft_vocab;
        joined[next.request] = true;
        gained += next.gain;
        double profit = gained - price * costs_ms(&d->step_costs, load);
        if (profit > best) {
            best = profit;
            best_gain = gained;
            rows = load.rows;
        }
    }
    for (int i = 0; i < rows; i++)
        all.at[offers.at[i].request]->step_rows++;
    return rows && d->policy.few_shapes ? plan_run(all, best_gain, best_gain - best) : rows > 0;
}

/* A round */

static void begin_draft(Drafting *drafting, Draft *draft) {
    draft->past = drafting_past(drafting);
    draft->deepest = MIN(drafting->tokens_left, MAX_TREE_NODES) - 1;
    draft->stops = drafting->stops;
    draft->fit = drafting->acceptance.fit;
    draft->head_rows = 0;
    draft->picked[0] = 0; /* for head_run_roots() */
    draft->count = 1;
    draft_place(draft, 0, NO_NODE, drafting->ids->ids[draft->past]);
    drafting->draft = draft;
    drafting->nodes = 1;
}

static void count_steps(Drafter *d, Draftings all, int steps, bool for_all) {
    int draft_vocabs = 0, requests = 0;
    for (int i = 0; i < all.count; i++) {
        requests += for_all || all.at[i]->step_rows;
        draft_vocabs += (for_all || all.at[i]->step_rows) && all.at[i]->draft_vocab;
    }
    d->stats.steps += steps;
    d->stats.draft_vocab_steps += draft_vocabs == requests ? steps * draft_vocabs : 0;
    d->stats.whole_steps += draft_vocabs == requests ? 0 : steps;
}

/* With no steps, the head only catches up. */
static void run_head(Drafter *d, Draftings all, int steps, Work *work) {
    bool from_roots = d->stats.steps == 0;
    for (int i = 0; from_roots && steps && i < all.count; i++)
        if (all.at[i]->draft_vocab)
            draft_vocab_send(all.at[i]->draft_vocab);
    if (steps)
        head_send(&d->head, all);
    d->backend->mark(d->backend, MARK_START);
    if (steps == 0) {
        head_catch_up(&d->head, all, 0);
    } else {
        if (from_roots)
            head_run_roots(&d->head, all, work);
        head_run_steps(&d->head, all, steps - from_roots, work);
        count_steps(d, all, from_roots, true);
        count_steps(d, all, steps - from_roots, false);
    }
    d->backend->mark(d->backend, MARK_END);
    d->is_marked = true;
}

/* After a wait. */
static float count_marked_time(Drafter *d) {
    float ms = d->is_marked ? d->backend->ms_between(d->backend, MARK_START, MARK_END) : 0;
    d->is_marked = false;
    d->stats.ms += ms;
    return ms;
}

static void draft_fixed(Drafter *d, Draftings all) {
    TreeShape shape = d->policy.fixed;
    int steps = 0, k = MIN(shape.top_k, all.at[0]->vocab_limit), nodes = 1;
    for (int i = 0; i < all.count; i++)
        steps = MAX(steps, MIN(all.at[i]->draft->deepest, MIN(shape.steps, shape.nodes - 1)));
    for (int depth = 0, level = k; depth < steps && nodes < shape.nodes; depth++, level *= k)
        nodes += level;
    for (int i = 0; i < all.count; i++) {
        all.at[i]->step_rows = 1;
        all.at[i]->nodes = MIN(nodes, shape.nodes);
    }
    run_head(d, all, steps, &(Work){0});
}

static bool draft_adaptively(Drafter *d, Draftings all, Error *error) {
    for (;;) {
        float threshold = plan_trees(d, all);
        if (d->policy.uses_text) {
            for (int i = 0; i < all.count; i++)
                graft_text(all.at[i]->draft, all.at[i]->lookup, d->policy.tree_rows, threshold);
            threshold = plan_trees(d, all);
        }
        int steps = d->policy.uses_head ? plan_steps(d, all, threshold) : 0;
        if (steps == 0)
            break;
        Work work = {0};
        run_head(d, all, steps, &work);
        if (!head_fetch(&d->head, all, error))
            return false;
        d->stats.waits++;
        float ms = count_marked_time(d);
        if (!d->policy.step_costs)
            costs_learn(&d->step_costs, &work, ms);
        d->steps_ms += work_ms(&d->step_costs, &work);
    }
    if (d->has_head && d->stats.steps == 0)
        run_head(d, all, 0, NULL);
    return true;
}

void drafter_settle_trees(Drafter *d, Draftings all) {
    int rows = 0;
    for (int i = 0; i < all.count; i++)
        rows += all.at[i]->nodes;
    d->load = pass_load(d, load_of(all, rows), rows);
    if (rows == all.count)
        return;
    if (!d->policy.fixed.steps)
        head_send(&d->head, all);
    head_prepare_cut(&d->head, all);
}

bool drafter_draft(Drafter *d, Draftings all, Error *error) {
    d->stats = (DraftStats){0};
    d->steps_ms = 0;
    d->rounds++;
    for (int i = 0; i < all.count; i++)
        begin_draft(all.at[i], &d->drafts[i]);
    if (d->policy.fixed.steps)
        draft_fixed(d, all);
    else if (!draft_adaptively(d, all, error))
        return false;
    d->rounds_without_steps = d->stats.steps ? 0 : d->rounds_without_steps + 1;
    drafter_settle_trees(d, all);
    d->rounds_without_trees = d->load.rows > all.count ? 0 : d->rounds_without_trees + 1;
    return true;
}

void drafter_cut(const Drafter *d, OpList *ops, const Batch *batch) {
    if (batch->has_tree)
        head_cut(&d->head, ops, batch);
}

void drafter_see_routing(Drafter *d, Draftings all, const ExpertChoice *choices) {
    int row_counts[MAX_BATCH];
    for (int i = 0; i < all.count; i++)
        row_counts[i] = all.at[i]->nodes;
    d->load.bytes = routing_observe(&d->routing, choices, row_counts, all.count);
}

DraftStats drafter_learn(Drafter *d, Draftings all, float pass_ms) {
    count_marked_time(d);
    if (is_probe(d))
        end_probe(d, pass_ms);
    if (!d->policy.pass_costs) {
        Work work = {0};
        work_add(&work, d->load);
        costs_learn(&d->pass_costs, &work, pass_ms);
    }
    double spent = (d->steps_ms + costs_ms(&d->pass_costs, d->load)) / verify_ms(d, d->load, 0);
    for (int i = 0; i < all.count; i++) {
        Drafting *drafting = all.at[i];
        const int32_t *gained = drafting->ids->ids + drafting->ids->count - drafting->behind;
        add_text(drafting, gained, drafting->behind);
        if (!d->policy.fixed.steps && isfinite(spent))
            acceptance_observe(&drafting->acceptance, drafting->draft, gained, drafting->behind,
                               (float)spent);
    }
    return d->stats;
}
