/* Gated DeltaNet, token by token along each path. A pending path is replayed from the tree state
 * buffer with the same kernel, so the state has the same bits as if there had been no tree. */
#include <string.h>

#include "base/memory.h"
#include "cpu/internal.h"

/* What the recurrence needs of one row. In memory: mixed, decays, betas, then in the tree state
 * buffer `input`. */
typedef struct {
    float *mixed;          /* [channels]: q, k and v, convolved and normalised */
    float *decays, *betas; /* [value_heads] */
    float *input;          /* [channels]: before the convolution, for the window after a path */
} DeltaRow;

/* One layer's work, in a pass or without one (`op` is NULL). */
typedef struct {
    Cpu *cpu;
    const Batch *batch;
    const StatePool *pool;
    const TreeState *tree_state;
    int layer;
    const DeltaOp *op;
    float *chain_steps; /* [rows], for those that are not in the tree state buffer */
    const float *zeros; /* [channels] */
} Delta;

static size_t step_floats(const StatePool *pool) {
    return delta_channels(pool) + ROUND_UP(2 * (size_t)pool->value_heads, 16);
}

size_t cpu_tree_state_row_bytes(const StatePool *states) {
    return (step_floats(states) + delta_channels(states)) * sizeof(float);
}

static const Sequence *sequence_of(const Delta *job, int row) {
    return &job->batch->sequences[job->batch->rows[row].sequence];
}

static DeltaRow step_at(const StatePool *pool, float *mixed) {
    float *decays = mixed + delta_channels(pool);
    return (DeltaRow){mixed, decays, decays + pool->value_heads, mixed + step_floats(pool)};
}

static DeltaRow step_in_tree_state(const Delta *job, int tree_state_row) {
    size_t row = (size_t)job->layer * job->tree_state->rows + tree_state_row;
    return step_at(job->pool, (float *)((char *)job->tree_state->data +
                                        row * cpu_tree_state_row_bytes(job->pool)));
}

static DeltaRow step_of(const Delta *job, int row) {
    const Sequence *sequence = sequence_of(job, row);
    return sequence->is_tree ? step_in_tree_state(job, TREE_STATE_ROW(sequence, row))
                             : step_at(job->pool, job->chain_steps + row * step_floats(job->pool));
}

static size_t output_width(const StatePool *pool) {
    return (size_t)pool->value_heads * DELTA_DIM;
}

static const float *input_of(const Delta *job, int row) {
    return job->op->input + row * (delta_channels(job->pool) + output_width(job->pool));
}

/* [CONV_TAPS - 1][channels], oldest first. */
static float *window_of(const Delta *job, int slot) {
    const StatePool *pool = job->pool;
    return (float *)((char *)pool->slots + slot * pool->slot_bytes + pool->offset) +
           job->layer * delta_layer_floats(pool);
}

static StateStrip *strip_of(const Delta *job, int slot, int strip) {
    return (StateStrip *)(window_of(job, slot) + delta_window_floats(job->pool)) + strip;
}

static const StateStrip *source_strip(const Delta *job, const Sequence *sequence, int strip) {
    static const StateStrip empty;
    return sequence->source_slot == NO_SLOT ? &empty : strip_of(job, sequence->source_slot, strip);
}

static const float *source_input(const Delta *job, const Sequence *sequence, int tap) {
    return sequence->source_slot == NO_SLOT
               ? job->zeros
               : window_of(job, sequence->source_slot) + tap * delta_channels(job->pool);
}

/* The inputs of `row` and of the tokens before it, oldest first. */
static void recent_inputs(const Delta *job, int row, const float *inputs[CONV_TAPS]) {
    const Sequence *sequence = sequence_of(job, row);
    int tap = CONV_TAPS - 1;
    for (; tap >= 0 && row != NO_PARENT; tap--, row = job->batch->rows[row].parent)
        inputs[tap] = input_of(job, row);
    for (int stored = CONV_TAPS - 2; tap >= 0; tap--, stored--)
        inputs[tap] = source_input(job, sequence, stored);
}

/* Oldest first, so the slot may be the one that the inputs come from. */
static void save_window(const Delta *job, int row, int slot) {
    const float *inputs[CONV_TAPS];
    size_t channels = delta_channels(job->pool);
    recent_inputs(job, row, inputs);
    for (int tap = 1; tap < CONV_TAPS; tap++)
        memcpy(window_of(job, slot) + (tap - 1) * channels, inputs[tap], channels * sizeof(float));
}

static void prepare_row(void *context, int row, int thread) {
    (void)thread;
    const Delta *job = context;
    const DeltaOp *op = job->op;
    const Kernels *kernels = job->cpu->kernels;
    size_t channels = delta_channels(job->pool), heads = job->pool->value_heads;
    DeltaRow step = step_of(job, row);

    const float *inputs[CONV_TAPS];
    recent_inputs(job, row, inputs);
    kernels->convolve(inputs, op->conv, (int)channels, step.mixed);
    if (sequence_of(job, row)->is_tree)
        memcpy(step.input, inputs[CONV_TAPS - 1], channels * sizeof(float));

    for (int h = 0; h < 2 * job->pool->key_heads; h++) {
        float *head = step.mixed + (size_t)h * DELTA_DIM;
        float length = sqrtf(kernels->sum_of_squares(head, DELTA_DIM) + 1e-6f);
        float wanted = h < job->pool->key_heads ? 1 / sqrtf(DELTA_DIM) : 1;
        kernels->scale(head, wanted / length, NULL, DELTA_DIM, head);
    }
    const float *b = op->gates + 2 * heads * row, *a = b + heads;
    for (size_t h = 0; h < heads; h++) {
        float x = a[h] + op->dt_bias[h];
        step.decays[h] = expf(op->decay[h] * (x > 20 ? x : log1pf(expf(x))));
        step.betas[h] = 1 / (1 + expf(-b[h]));
    }
}

/* Strips are numbered across the layer's heads. */
static DeltaToken token_of(const Delta *job, DeltaRow step, int strip, float *output) {
    const StatePool *pool = job->pool;
    size_t head = strip / HEAD_STRIPS, key_width = (size_t)pool->key_heads * DELTA_DIM;
    const float *q = step.mixed + (size_t)delta_key_head(pool, (int)head) * DELTA_DIM;
    const float *v = step.mixed + 2 * key_width + (size_t)strip * STRIP_COLUMNS;
    return (DeltaToken){q, q + key_width, v, output, step.decays[head], step.betas[head]};
}

static DeltaToken token_of_row(const Delta *job, int row, int strip) {
    return token_of(job, step_of(job, row), strip,
                    job->op->output + row * output_width(job->pool) +
                        (size_t)strip * STRIP_COLUMNS);
}

/* A step of decode waits for its state, so the sequence's next strip is fetched meanwhile. */
static void advance(const Delta *job, const Sequence *sequence, int strip, const DeltaToken *tokens,
                    int count, const StateStrip *from, StateStrip *to) {
    int coming = MIN(strip + 1, job->pool->value_heads * HEAD_STRIPS - 1);
    job->cpu->kernels->delta_steps(tokens, count, from, to, source_strip(job, sequence, coming));
}

static void commit_strip(const Delta *job, int s, int strip) {
    const Sequence *sequence = &job->batch->sequences[s];
    const Path *path = &job->batch->pending[s];
    DeltaToken tokens[COUNT_OF(path->rows)];
    float unused[STRIP_COLUMNS];
    for (int i = 0; i < path->length; i++)
        tokens[i] = token_of(job, step_in_tree_state(job, path->rows[i]), strip, unused);
    if (path->length > 0)
        advance(job, sequence, strip, tokens, path->length, source_strip(job, sequence, strip),
                strip_of(job, sequence->slot, strip));
}

static void commit_window(const Delta *job, int s) {
    const Sequence *sequence = &job->batch->sequences[s];
    const Path *path = &job->batch->pending[s];
    size_t channels = delta_channels(job->pool);
    for (int tap = 0; path->length && tap < CONV_TAPS - 1; tap++) {
        int i = path->length - (CONV_TAPS - 1) + tap;
        memcpy(window_of(job, sequence->slot) + tap * channels,
               i >= 0 ? step_in_tree_state(job, path->rows[i]).input
                      : source_input(job, sequence, CONV_TAPS - 1 + i),
               channels * sizeof(float));
    }
}

/* A run of tokens ends at the next snapshot. */
static void run_chain(const Delta *job, const Sequence *sequence, int strip) {
    enum { LONGEST_RUN = 64 };
    const StateStrip *from = source_strip(job, sequence, strip);
    StateStrip *state = strip_of(job, sequence->slot, strip);
    for (int row = sequence->first_row, end = row + sequence->row_count; row < end; from = state) {
        int count = MIN(end - row, LONGEST_RUN);
        for (int i = 0; i < sequence->snapshot_count; i++)
            if (sequence->snapshots[i].row >= row)
                count = MIN(count, sequence->snapshots[i].row + 1 - row);
        DeltaToken tokens[LONGEST_RUN];
        for (int i = 0; i < count; i++)
            tokens[i] = token_of_row(job, row++, strip);
        advance(job, sequence, strip, tokens, count, from, state);
        for (int i = 0; i < sequence->snapshot_count; i++)
            if (sequence->snapshots[i].row == row - 1)
                *strip_of(job, sequence->snapshots[i].slot, strip) = *state;
    }
}

/* A node's last child takes over its strip, so only a branch costs another. */
static void run_tree(const Delta *job, const Sequence *sequence, int strip, int thread) {
    StateStrip *unused =
        scratch_reserve(&job->cpu->private[thread], MAX_TREE_NODES * sizeof(StateStrip));
    StateStrip *states[MAX_TREE_NODES] = {0};
    int last_child[MAX_TREE_NODES] = {0}, first = sequence->first_row;
    const Row *rows = job->batch->rows + first;
    for (int node = 0; node < sequence->row_count; node++)
        if (rows[node].parent != NO_PARENT)
            last_child[rows[node].parent - first] = node;
    for (int node = 0; node < sequence->row_count; node++) {
        bool is_root = rows[node].parent == NO_PARENT;
        int parent = rows[node].parent - first;
        states[node] = !is_root && last_child[parent] == node ? states[parent] : unused++;
        DeltaToken token = token_of_row(job, first + node, strip);
        advance(job, sequence, strip, &token, 1,
                is_root ? source_strip(job, sequence, strip) : states[parent], states[node]);
    }
}

static void run_head(void *context, int task, int thread) {
    const Delta *job = context;
    int s = task / job->pool->value_heads, head = task % job->pool->value_heads;
    const Sequence *sequence = &job->batch->sequences[s];
    for (int strip = head * HEAD_STRIPS; strip < (head + 1) * HEAD_STRIPS; strip++) {
        if (job->batch->pending)
            commit_strip(job, s, strip);
        if (sequence->is_tree)
            run_tree(job, sequence, strip, thread);
        else
            run_chain(job, sequence, strip);
    }
    if (head == 0 && !sequence->is_tree) {
        for (int i = 0; i < sequence->snapshot_count; i++)
            save_window(job, sequence->snapshots[i].row, sequence->snapshots[i].slot);
        save_window(job, sequence->first_row + sequence->row_count - 1, sequence->slot);
    }
}

static void finish_row(void *context, int row, int thread) {
    (void)thread;
    const Delta *job = context;
    const Kernels *kernels = job->cpu->kernels;
    size_t width = output_width(job->pool);
    float *out = job->op->output + row * width;
    for (size_t at = 0; at < width; at += DELTA_DIM)
        cpu_rms_norm(kernels, out + at, job->op->norm, DELTA_DIM, job->op->epsilon, out + at);
    kernels->gate(out, input_of(job, row) + delta_channels(job->pool), true, (int)width);
}

static const float *zero_channels(Cpu *cpu, const StatePool *pool) {
    size_t bytes = delta_channels(pool) * sizeof(float);
    return memset(scratch_reserve(&cpu->partials, bytes), 0, bytes);
}

void cpu_delta(Cpu *cpu, const DeltaOp *op) {
    const StatePool *pool = &op->states;
    int rows = op->batch->row_count;
    Delta job = {.cpu = cpu,
                 .batch = op->batch,
                 .pool = pool,
                 .tree_state = &op->tree_state,
                 .layer = op->layer,
                 .op = op,
                 .chain_steps =
                     scratch_reserve(&cpu->rows, rows * step_floats(pool) * sizeof(float)),
                 .zeros = zero_channels(cpu, pool)};
    for (int s = 0; op->batch->pending && s < op->batch->sequence_count; s++)
        commit_window(&job, s);
    cpu_for_rows(cpu, rows, delta_channels(pool), prepare_row, &job);
    threads_run(cpu->threads, op->batch->sequence_count * pool->value_heads, run_head, &job);
    cpu_for_rows(cpu, rows, output_width(pool), finish_row, &job);
}

static void commit_head(void *context, int task, int thread) {
    (void)thread;
    Delta job = *(const Delta *)context;
    int head = task % job.pool->value_heads;
    job.layer = task / job.pool->value_heads;
    for (int s = 0; s < job.batch->sequence_count; s++) {
        for (int strip = head * HEAD_STRIPS; strip < (head + 1) * HEAD_STRIPS; strip++)
            commit_strip(&job, s, strip);
        if (head == 0)
            commit_window(&job, s);
    }
}

void cpu_advance(Cpu *cpu, const AdvanceOp *op) {
    if (op->states.layers == 0 || !op->batch->pending)
        return;
    Delta job = {.cpu = cpu,
                 .batch = op->batch,
                 .pool = &op->states,
                 .tree_state = &op->tree_state,
                 .zeros = zero_channels(cpu, &op->states)};
    threads_run(cpu->threads, op->states.layers * op->states.value_heads, commit_head, &job);
}
