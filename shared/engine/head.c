#include "engine/head.h"

#include "base/memory.h"

enum { SHARE_WORDS = sizeof(Share) / sizeof(int32_t), LEAST_PADDED_ROWS = 8, GUESSES = 4 };

/* A request that has just joined is behind by one, beside the rows of the last pass. */
int head_rows(int max_requests, int pass_rows) {
    int rows = MAX(pass_rows + max_requests, max_requests * MAX_STEP_ROWS);
    return batcher_round_rows(MAX(rows, LEAST_PADDED_ROWS));
}

static Backend *backend_of(const Head *head) {
    return head->context.forward->model->backend;
}

void head_init(Head *head, const DraftContext *context, const DraftPolicy *policy) {
    int k = !policy->uses_head ? 0 : policy->fixed.steps ? policy->fixed.top_k : GUESSES;
    const Model *model = context->forward->model;
    Workspace *workspace = context->workspace;
    size_t requests = context->max_requests, rows = context->forward->max_rows;
    size_t vector = k ? model->plan.config.hidden * sizeof(float) : 0;
    *head = (Head){.context = *context, .k = k, .one_chain = policy->fixed.steps > 0};
    head->drafts = workspace_add(workspace, requests, sizeof(Draft));
    head->tables =
        workspace_add(workspace, requests * (SHARE_WORDS + 2) + 2 * rows, sizeof(int32_t));
    head->output = workspace_add(workspace, rows, vector);
    head->roots = workspace_add(workspace, requests, vector);
    head->store = workspace_add(workspace, requests * MAX_HEAD_ROWS, vector);
    head->guesses = workspace_add(workspace, rows * k, sizeof(Candidate));

    size_t listed = policy->draft_vocab_rows;
    head->in_draft_vocab = workspace_add(workspace, policy->draft_vocabs * listed, sizeof(int32_t));
    head->draft_vocabs = xcalloc(policy->draft_vocabs, sizeof(DraftVocab));
    for (int i = 0; head->in_draft_vocab && i < policy->draft_vocabs; i++)
        draft_vocab_init(&head->draft_vocabs[head->draft_vocab_count++], workspace,
                         forward_head(context->forward), policy->common_rows,
                         policy->draft_vocab_rows, head->in_draft_vocab + i * listed);
}

void head_free(Head *head) {
    for (int i = 0; i < head->draft_vocab_count; i++)
        draft_vocab_free(&head->draft_vocabs[i]);
    free(head->draft_vocabs);
    ids_free(&head->staging);
}

void head_send(Head *head, Draftings all) {
    Backend *backend = backend_of(head);
    for (int i = 0; i < all.count; i++) {
        Draft *draft = all.at[i]->draft;
        const DraftVocab *list = all.at[i]->draft_vocab;
        draft->first_in_draft_vocab =
            list ? (int32_t)(list->device_tokens - head->in_draft_vocab) : 0;
        backend->write(backend, &head->drafts[i], draft,
                       offsetof(Draft, nodes) + draft->count * sizeof(DraftNode));
    }
}

bool head_fetch(Head *head, Draftings all, Error *error) {
    Backend *backend = backend_of(head);
    return backend->read(backend, all.at[0]->draft, head->drafts, all.count * sizeof(Draft), error);
}

/* Describing a pass */

static void begin_pass(Head *head) {
    head->op = (GrowOp){.one_chain = head->one_chain,
                        .k = head->k,
                        .drafts = head->drafts,
                        .shares = (const Share *)head->tables,
                        .guesses = head->guesses,
                        .draft_vocabs = head->in_draft_vocab,
                        .store = head->store,
                        .width = head->context.forward->model->plan.config.hidden};
    head->staging.count = 0;
}

static void add_share(Head *head, const Drafting *drafting, int index, int rows) {
    GrowOp *op = &head->op;
    ids_add(&head->staging, (int32_t[SHARE_WORDS]){index, op->row_count, rows}, SHARE_WORDS);
    head->lists[op->share_count++] = drafting->draft_vocab;
    op->row_count += rows;
    op->draft_vocabs = drafting->draft_vocab ? op->draft_vocabs : NULL; /* all, or none */
    op->k = MIN(op->k, drafting->vocab_limit);
    head->vocab_limit = drafting->vocab_limit; /* the tokenizer's, so the same for all */
}

/* Where the next list of rows will lie. */
static int32_t *next_list(const Head *head) {
    return head->tables + head->staging.count;
}

static void send_tables(Head *head) {
    Backend *backend = backend_of(head);
    backend->write(backend, head->tables, head->staging.ids, head->staging.count * sizeof(int32_t));
}

static void add_work(const Head *head, Work *work) {
    const Batcher *batcher = head->context.batcher;
    Load load = {batcher->batch.sequence_count, .rows = batcher->batch.row_count,
                 .reads_whole_head = !head->op.draft_vocabs};
    for (int s = 0; s < load.sequences; s++)
        load.entries += batcher->sequences[s].past;
    work_add(work, load);
}

/* The passes */

static void grow(const Head *head, OpList *ops, GrowStage stage, const Batch *batch,
                 const float *hidden) {
    GrowOp op = head->op;
    op.stage = stage;
    op.rows = (Row *)batch->rows;
    op.hidden = hidden;
    ops_add(ops, (Op){OP_GROW, .grow = op});
}

static void guess(const Head *head, const float *hidden) {
    const Forward *forward = head->context.forward;
    OpList *ops = &head->context.batcher->ops;
    const GrowOp *op = &head->op;
    const Share *shares = (const Share *)head->staging.ids;
    TopKOp top_k = {head->context.logits, op->row_count, forward->model->plan.config.vocab,
                    head->vocab_limit,    op->k,         head->guesses};
    if (!op->draft_vocabs)
        forward_logits(forward, ops, hidden, op->row_count, head->context.logits);
    for (int s = 0; op->draft_vocabs && s < op->share_count; s++) {
        size_t first = shares[s].first_row;
        top_k.stride = top_k.limit = head->lists[s]->matrix.rows;
        ops_add(ops,
                (Op){OP_LINEAR, .linear = {.matrix = head->lists[s]->matrix,
                                           .input = hidden + first * op->width,
                                           .output = head->context.logits + first * top_k.stride,
                                           .rows = shares[s].rows}});
    }
    ops_add(ops, (Op){OP_TOP_K, .top_k = top_k});
    grow(head, ops, GROW_ADD, &head->context.batcher->batch, hidden);
}

static void add_mtp(const Head *head, const float *previous, float *output) {
    Batcher *batcher = head->context.batcher;
    forward_mtp(head->context.forward, &batcher->ops, &batcher->batch, previous, head->op.gather,
                output);
}

/* On a GPU the last chain is padded, into entries that no later row sees before it writes them. */
static void add_missing_rows(Head *head, Draftings all, int unwanted) {
    Batcher *batcher = head->context.batcher;
    batcher_begin(batcher);
    head->op.gather = next_list(head);
    for (int i = 0; i < all.count; i++) {
        const Drafting *drafting = all.at[i];
        int first = (int)drafting->ids->count - drafting->behind,
            rows = drafting->behind - unwanted;
        batcher_add_sequence(batcher, drafting->pages, first, NO_SLOT, false)->rope_shift =
            drafting->rope_shift;
        batcher_add_chain(batcher, drafting->ids->ids + first, rows);
        ids_add(&head->staging, drafting->before, rows);
    }
    int padded = batcher_round_rows(MAX(batcher->batch.row_count, LEAST_PADDED_ROWS));
    while (!backend_of(head)->is_host && batcher->batch.row_count < padded) {
        batcher_add_row(batcher, 0, batcher->sequences[all.count - 1].row_count - 1);
        ids_push(&head->staging, all.at[0]->before[0]);
    }
    batcher_send(batcher);
}

void head_catch_up(Head *head, Draftings all, int unwanted) {
    begin_pass(head);
    add_missing_rows(head, all, unwanted);
    send_tables(head);
    add_mtp(head, head->context.hidden, NULL);
    batcher_replay(head->context.batcher);
}

void head_run_roots(Head *head, Draftings all, Work *work) {
    begin_pass(head);
    for (int i = 0; i < all.count; i++)
        add_share(head, all.at[i], i, 1);
    add_missing_rows(head, all, 0);
    const int32_t *root_rows = next_list(head);
    for (int i = 0; i < all.count; i++)
        ids_push(&head->staging,
                 head->context.batcher->sequences[i].first_row + all.at[i]->behind - 1);
    head->op.scatter = next_list(head);
    for (int i = 0; i < all.count; i++)
        ids_push(&head->staging, i * MAX_HEAD_ROWS);
    send_tables(head);
    add_mtp(head, head->context.hidden, head->output);
    forward_gather(head->context.forward, &head->context.batcher->ops, head->output, root_rows,
                   all.count, head->roots);
    guess(head, head->roots);
    batcher_replay(head->context.batcher);
    Load load = load_of(all, all.count); /* as it was priced */
    load.reads_whole_head = !head->op.draft_vocabs;
    work_add(work, load);
}

void head_run_steps(Head *head, Draftings all, int steps, Work *work) {
    if (steps == 0)
        return;
    Batcher *batcher = head->context.batcher;
    begin_pass(head);
    batcher_begin(batcher);
    for (int i = 0; i < all.count; i++) {
        const Drafting *drafting = all.at[i];
        if (drafting->step_rows == 0)
            continue;
        int past = drafting_past(drafting) + 1;
        add_share(head, drafting, i, drafting->step_rows);
        batcher_add_sequence(batcher, drafting->pages, past, NO_SLOT, true)->rope_shift =
            drafting->rope_shift;
        batcher_add_blank_tree(batcher, 0, drafting->step_rows);
        batcher_reach(batcher, past + MAX_TREE_NODES);
    }
    head->op.gather = next_list(head);
    head->op.scatter = head->op.gather + head->op.row_count;
    batcher_send(batcher);
    send_tables(head);
    for (int step = 0; step < steps; step++) {
        grow(head, &batcher->ops, GROW_PICK, &batcher->batch, NULL);
        add_mtp(head, head->store, head->output);
        guess(head, head->output);
        batcher_replay(batcher);
        add_work(head, work);
    }
}

void head_prepare_cut(Head *head, Draftings all) {
    begin_pass(head);
    for (int i = 0; i < all.count; i++)
        add_share(head, all.at[i], i, all.at[i]->nodes);
    head->op.draft_vocabs = NULL;
    send_tables(head);
}

void head_cut(const Head *head, OpList *ops, const Batch *batch) {
    grow(head, ops, GROW_CUT, batch, NULL);
}
