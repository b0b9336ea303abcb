/* Paged attention. A query's result is the merge, in order, of its partial results over segments
 * that are fixed by position. That order is the same however rows and segments are shared out, and
 * a tree's row sees its ancestors at their positions, exactly as it would once they are committed.
 */
#include <limits.h>
#include <string.h>

#include "base/memory.h"
#include "cpu/internal.h"

/* Rows of one sequence, with the query heads of one KV head. */
typedef struct {
    const Sequence *sequence;
    int kv_head, first_row, rows;
    int first_segment, segments; /* that any of the rows sees */
} AttentionUnit;

typedef struct {
    Cpu *cpu;
    const AttentionOp *op;
    int group;         /* query heads per KV head */
    size_t query_size; /* in the input, with the gate */
    size_t input_stride;
    float *queries; /* [kv_heads][rows][group][head_dim] */
    AttentionUnit *units;
    int unit_count, most_queries, most_segments;
    /* When units are too few to share out, a task is a run of segments, each of which prefetches
     * the next. They go in waves, which bounds the memory: `partials` is [units][wave + 1], each
     * unit's running total last. */
    float *partials;
    int segments_done, wave, runs; /* of each unit */
} Attention;

enum {
    MAX_PARTIAL_FLOATS = MAX_QUERIES * (MAX_HEAD_DIM + 2),
    WAVE_TASKS_PER_THREAD = 4,
    MOST_RUN_FLOATS = 1 << 16
};

typedef struct {
    SegmentScratch segment;
    float total[MAX_PARTIAL_FLOATS], next[MAX_PARTIAL_FLOATS];
    uint16_t path_pages[2][2 * PAGE_TOKENS * MAX_HEAD_DIM];
} Private;

/* A KV head's keys in one page; its values follow. */
static char *head_block(const KvPool *kv, const int32_t *pages, int layer, int kv_head, int entry) {
    return (char *)kv->pages + pages[entry / PAGE_TOKENS] * kv_page_bytes(kv) +
           (size_t)(layer * kv->kv_heads + kv_head) * 2 * kv_block_bytes(kv);
}

/* Where one entry's key and value lie; each is a plain row when its stride is the least. */
typedef struct {
    char *key, *value;
    size_t key_stride, value_stride; /* in elements: between dimensions, and between pieces */
} Entry;

static size_t element_bytes(const KvPool *kv) {
    return kv->type == KV_F16 ? 2 : 1;
}

static Entry entry_in(const KvPool *kv, char *block, int entry) {
    size_t at = entry % PAGE_TOKENS * element_bytes(kv);
    return (Entry){block + at, block + kv_block_bytes(kv) + at * PIECE, PAGE_TOKENS,
                   (size_t)PAGE_TOKENS * PIECE};
}

static void copy_entry(const KvPool *kv, Entry to, Entry from) {
    size_t size = element_bytes(kv), dim = kv->head_dim;
    for (size_t i = 0; size == 1 && i < dim; i++)
        to.key[i * to.key_stride] = from.key[i * from.key_stride];
    for (size_t i = 0; size == 2 && i < dim; i++)
        memcpy(to.key + 2 * i * to.key_stride, from.key + 2 * i * from.key_stride, 2);
    for (size_t i = 0; i < dim / PIECE; i++)
        memcpy(to.value + i * to.value_stride * size, from.value + i * from.value_stride * size,
               PIECE * size);
}

static const int32_t *pages_of(const Batch *batch, const Sequence *sequence) {
    return batch->pages + sequence->first_page;
}

static float *queries_of(const Attention *job, int kv_head, int row) {
    return job->queries +
           ((size_t)kv_head * job->op->batch->row_count + row) * job->group * job->op->kv.head_dim;
}

/* Keys or values with this scale come out of the pool so many times too small. */
static float shrink_of(const KvPool *kv, float scale) {
    return kv->type == KV_FP8 ? E4M3_SHRINK * kv_scale(kv, scale) : 1;
}

typedef struct {
    float cosines[MAX_HEAD_DIM / 2], sines[MAX_HEAD_DIM / 2];
} Rotation;

static void norm_head(const Attention *job, const float *head, const float *weight, float *out) {
    const AttentionOp *op = job->op;
    if (weight)
        cpu_rms_norm(job->cpu->kernels, head, weight, op->kv.head_dim, op->epsilon, out);
    else
        memcpy(out, head, op->kv.head_dim * sizeof *out);
}

static void norm_and_rotate(const Attention *job, const float *head, const float *weight,
                            const Rotation *rotation, float *out) {
    norm_head(job, head, weight, out);
    for (int i = 0, half = job->op->rotary_dim / 2; i < half; i++) {
        float a = out[i], b = out[i + half];
        out[i] = a * rotation->cosines[i] - b * rotation->sines[i];
        out[i + half] = b * rotation->cosines[i] + a * rotation->sines[i];
    }
}

/* Stores a row's keys and values, and readies its queries. */
static void prepare_row(void *context, int r, int thread) {
    (void)thread;
    const Attention *job = context;
    const AttentionOp *op = job->op;
    const Kernels *kernels = job->cpu->kernels;
    const KvPool *kv = &op->kv;
    const Row *row = &op->batch->rows[r];
    const int32_t *pages = pages_of(op->batch, &op->batch->sequences[row->sequence]);
    size_t dim = kv->head_dim;
    const float *queries = op->input + r * job->input_stride;
    const float *keys = queries + attention_query_width(op);
    const float *values = op->kv_input == KEYS_AND_VALUES ? keys + kv->kv_heads * dim : keys;

    Rotation rotation;
    for (int i = 0; i < op->rotary_dim / 2; i++) {
        sincosf(rope_angle(op, row, i), &rotation.sines[i], &rotation.cosines[i]);
        rotation.sines[i] *= scale_or_one(op->rope_scale);
        rotation.cosines[i] *= scale_or_one(op->rope_scale);
    }

    for (int h = 0; op->kv_input != NO_KEYS && h < kv->kv_heads; h++) {
        float key[MAX_HEAD_DIM], value[MAX_HEAD_DIM];
        uint16_t key_codes[MAX_HEAD_DIM], value_codes[MAX_HEAD_DIM];
        norm_and_rotate(job, keys + h * dim, op->k_norm, &rotation, key);
        kernels->scale(key, 1 / kv_scale(kv, op->key_scale), NULL, kv->head_dim, key);
        norm_head(job, values + h * dim, op->v_norm, value);
        kernels->scale(value, 1 / kv_scale(kv, op->value_scale), NULL, kv->head_dim, value);
        kernels->narrow_kv(kv->type, key, kv->head_dim, key_codes);
        kernels->narrow_kv(kv->type, value, kv->head_dim, value_codes);
        copy_entry(kv, entry_in(kv, head_block(kv, pages, op->layer, h, row->entry), row->entry),
                   (Entry){(char *)key_codes, (char *)value_codes, 1, PIECE});
    }
    for (int h = 0; op->output && h < op->heads; h++) {
        float *query = queries_of(job, h / job->group, r) + h % job->group * dim;
        norm_and_rotate(job, queries + h * job->query_size, op->q_norm, &rotation, query);
        kernels->scale(query, shrink_of(kv, op->key_scale) / sqrtf((float)dim) * query_factor(op),
                       NULL, kv->head_dim, query);
    }
}

static int visible_length(const Sequence *sequence, const Row *row) {
    return sequence->is_tree ? sequence->past + __builtin_popcountll(row->ancestors)
                             : row->entry + 1;
}

static size_t partial_floats(const Attention *job) {
    return (size_t)job->most_queries * (job->op->kv.head_dim + 2);
}

/* A view of `memory`, from query `first` on. */
static PartialSoftmax partial_in(const Attention *job, float *memory, int first) {
    size_t dim = job->op->kv.head_dim;
    float *largest = memory + job->most_queries * dim + first;
    return (PartialSoftmax){memory + first * dim, largest, largest + job->most_queries};
}

/* Describes segment `index` for `rows` rows of the unit, as the pages hold it, without the leading
 * pages that none of them sees. Returns the position at which it then starts. */
static int describe_segment(const Attention *job, const AttentionUnit *unit, int first_row,
                            int rows, int index, Segment *segment) {
    const AttentionOp *op = job->op;
    int from = index * SEGMENT_TOKENS, to = from + SEGMENT_TOKENS, start = to, end = 0;
    segment->type = op->kv.type;
    segment->head_dim = op->kv.head_dim;
    segment->query_count = rows * job->group;
    segment->queries = queries_of(job, unit->kv_head, first_row);
    const Row *row = &op->batch->rows[first_row];
    for (int r = 0; r < rows; r++)
        start = MIN(start, MAX(first_seen(op, row[r].index), from) / PAGE_TOKENS * PAGE_TOKENS);
    for (int r = 0; r < rows; r++) {
        int own_first = MAX(first_seen(op, row[r].index) - start, 0);
        int own_end = MIN(visible_length(unit->sequence, &row[r]), to) - start;
        if (own_first >= own_end)
            own_first = own_end = 0;
        for (int q = r * job->group; q < (r + 1) * job->group; q++) {
            segment->firsts[q] = own_first;
            segment->ends[q] = own_end;
        }
        end = MAX(end, own_end);
    }
    for (int at = 0; at < end; at += PAGE_TOKENS)
        segment->blocks[at / PAGE_TOKENS] = head_block(&op->kv, pages_of(op->batch, unit->sequence),
                                                       op->layer, unit->kv_head, start + at);
    int length = visible_length(unit->sequence, &row[rows - 1]);
    for (int at = 0; at < SEGMENT_TOKENS; at += PAGE_TOKENS)
        segment->next[at / PAGE_TOKENS] =
            to + at < length ? head_block(&op->kv, pages_of(op->batch, unit->sequence), op->layer,
                                          unit->kv_head, to + at)
                             : NULL;
    return start;
}

/* Swaps pages of the segment for private copies, in which the row's ancestors are in place. */
static void place_ancestors(const Attention *job, const AttentionUnit *unit, const Row *row,
                            int start, Segment *segment, Private *private) {
    const AttentionOp *op = job->op;
    const KvPool *kv = &op->kv;
    int past = unit->sequence->past, position = past;
    for (uint64_t rest = row->ancestors; rest; rest &= rest - 1, position++) {
        int entry = past + __builtin_ctzll(rest), at = position - start;
        if (entry == position || at < segment->firsts[0] || at >= segment->ends[0])
            continue;
        const void **block = &segment->blocks[at / PAGE_TOKENS];
        char *copy = (char *)private->path_pages[position / PAGE_TOKENS - past / PAGE_TOKENS];
        if (*block != copy)
            *block = memcpy(copy, *block, 2 * kv_block_bytes(kv));
        char *source =
            head_block(kv, pages_of(op->batch, unit->sequence), op->layer, unit->kv_head, entry);
        copy_entry(kv, entry_in(kv, copy, position), entry_in(kv, source, entry));
    }
}

static bool sees_whole(const Attention *job, const AttentionUnit *unit, int r, int index) {
    const Row *row = &job->op->batch->rows[unit->first_row + r];
    return first_seen(job->op, row->index) <= index * SEGMENT_TOKENS &&
           visible_length(unit->sequence, row) >= (index + 1) * SEGMENT_TOKENS;
}

/* How many of the unit's rows, from `first` on, one call of the kernel can serve. */
static int count_alike(const Attention *job, const AttentionUnit *unit, int first, int index) {
    int end = first + 1;
    while (end < unit->rows &&
           sees_whole(job, unit, end, index) == sees_whole(job, unit, first, index))
        end++;
    return end - first;
}

/* `at` counts in the wave. */
static void attend_segment(const Attention *job, const AttentionUnit *unit, int at,
                           Private *private, float *out) {
    int index = unit->first_segment + job->segments_done + at;
    const Sequence *sequence = unit->sequence;
    bool rows_differ = sequence->is_tree && (index + 1) * SEGMENT_TOKENS > sequence->past;
    for (int r = 0, rows; r < unit->rows; r += rows) {
        rows = rows_differ ? 1 : count_alike(job, unit, r, index);
        Segment segment;
        int start = describe_segment(job, unit, unit->first_row + r, rows, index, &segment);
        if (rows_differ)
            place_ancestors(job, unit, &job->op->batch->rows[unit->first_row + r], start, &segment,
                            private);
        PartialSoftmax partial = partial_in(job, out, r * job->group);
        job->cpu->kernels->attend(&segment, &private->segment, &partial);
    }
}

static Private *private_of(const Attention *job, int thread) {
    return scratch_reserve(&job->cpu->private[thread], sizeof(Private));
}

static float *stored_partial(const Attention *job, int unit, int at) {
    return job->partials + ((size_t)unit * (job->wave + 1) + at) * partial_floats(job);
}

static void segment_task(void *context, int task, int thread) {
    const Attention *job = context;
    int unit = task / job->runs, run = task % job->runs;
    int count = MIN(job->wave, job->units[unit].segments - job->segments_done);
    for (int at = count * run / job->runs; at < count * (run + 1) / job->runs; at++)
        attend_segment(job, &job->units[unit], at, private_of(job, thread),
                       stored_partial(job, unit, at));
}

static void write_outputs(const Attention *job, const AttentionUnit *unit,
                          const PartialSoftmax *total) {
    const AttentionOp *op = job->op;
    const Kernels *kernels = job->cpu->kernels;
    int dim = op->kv.head_dim;
    for (int q = 0; q < unit->rows * job->group; q++) {
        size_t row = unit->first_row + q / job->group;
        size_t head = unit->kv_head * job->group + q % job->group;
        float *out = op->output + (row * op->heads + head) * dim;
        kernels->scale(total->sums + (size_t)q * dim,
                       shrink_of(&op->kv, op->value_scale) / total->total[q], NULL, dim, out);
        if (op->gated)
            kernels->gate(out, op->input + row * job->input_stride + head * job->query_size + dim,
                          false, dim);
    }
}

/* Merges the wave's segments, which it computes itself unless they were tasks of their own. */
static void unit_task(void *context, int task, int thread) {
    const Attention *job = context;
    const AttentionUnit *unit = &job->units[task];
    Private *private = private_of(job, thread);
    int queries = unit->rows * job->group, left = unit->segments - job->segments_done;

    PartialSoftmax total =
        partial_in(job, job->partials ? stored_partial(job, task, job->wave) : private->total, 0);
    if (job->segments_done == 0) {
        const float *sinks = job->op->sinks;
        memset(total.sums, 0, partial_floats(job) * sizeof(float));
        for (int q = 0; q < queries; q++) {
            total.largest[q] =
                sinks ? sinks[unit->kv_head * job->group + q % job->group] : -INFINITY;
            total.total[q] = sinks ? 1 : 0;
        }
    }
    for (int at = 0; at < MIN(left, job->wave); at++) {
        if (!job->partials)
            attend_segment(job, unit, at, private, private->next);
        PartialSoftmax next =
            partial_in(job, job->partials ? stored_partial(job, task, at) : private->next, 0);
        job->cpu->kernels->merge(&total, &next, queries, job->op->kv.head_dim);
    }
    if (left > 0 && left <= job->wave)
        write_outputs(job, unit, &total);
}

static void list_units(Attention *job) {
    const Batch *batch = job->op->batch;
    int kv_heads = job->op->kv.kv_heads;
    job->units = scratch_reserve(&job->cpu->tasks,
                                 (size_t)batch->row_count * kv_heads * sizeof(AttentionUnit));
    for (int s = 0; s < batch->sequence_count; s++) {
        const Sequence *sequence = &batch->sequences[s];
        int parts = CEIL_DIV(sequence->row_count, MAX_QUERIES / job->group);
        for (int part = parts - 1; part >= 0; part--) { /* the longest first */
            int first = sequence->first_row + part * sequence->row_count / parts;
            int end = sequence->first_row + (part + 1) * sequence->row_count / parts, length = 0;
            int skipped = INT_MAX;
            for (int r = first; r < end; r++) {
                skipped = MIN(skipped, first_seen(job->op, batch->rows[r].index) / SEGMENT_TOKENS);
                length = MAX(length, visible_length(sequence, &batch->rows[r]));
            }
            AttentionUnit unit = {sequence,    0,       first,
                                  end - first, skipped, CEIL_DIV(length, SEGMENT_TOKENS) - skipped};
            for (; unit.kv_head < kv_heads; unit.kv_head++)
                job->units[job->unit_count++] = unit;
            job->most_queries = MAX(job->most_queries, unit.rows * job->group);
            job->most_segments = MAX(job->most_segments, unit.segments);
        }
    }
}

void cpu_attention(Cpu *cpu, const AttentionOp *op) {
    size_t dim = op->kv.head_dim;
    Attention job = {.cpu = cpu,
                     .op = op,
                     .group = op->heads / op->kv.kv_heads,
                     .query_size = op->gated ? 2 * dim : dim};
    job.input_stride = attention_input_width(op);
    job.queries =
        scratch_reserve(&cpu->rows, dim * op->heads * op->batch->row_count * sizeof(float));
    cpu_for_rows(cpu, op->batch->row_count, job.input_stride, prepare_row, &job);
    if (!op->output)
        return;

    list_units(&job);
    int threads = threads_count(cpu->threads);
    bool units_share_evenly = job.unit_count % threads == 0 || job.unit_count >= 4 * threads;
    job.wave = job.most_segments;
    if (!units_share_evenly && job.most_segments > 1) {
        job.runs = CEIL_DIV(WAVE_TASKS_PER_THREAD * threads, job.unit_count);
        job.wave = MIN(job.wave, job.runs * (int)CEIL_DIV(MOST_RUN_FLOATS, partial_floats(&job)));
        job.partials = scratch_reserve(&cpu->partials, partial_floats(&job) * sizeof(float) *
                                                           job.unit_count * (job.wave + 1));
    }
    for (; job.segments_done < job.most_segments; job.segments_done += job.wave) {
        if (job.partials)
            threads_run(cpu->threads, job.unit_count * job.runs, segment_task, &job);
        threads_run(cpu->threads, job.unit_count, unit_task, &job);
    }
}

static void commit_layer(void *context, int layer, int thread) {
    (void)thread;
    const CommitOp *op = context;
    const KvPool *kv = &op->kv;
    for (int s = 0; s < op->batch->sequence_count; s++) {
        const int32_t *pages = pages_of(op->batch, &op->batch->sequences[s]);
        for (int i = 0; i < op->paths[s].length; i++) {
            const Row *row = &op->batch->rows[op->paths[s].rows[i]];
            int to = row->index, from = row->entry;
            for (int h = 0; to != from && h < kv->kv_heads; h++)
                copy_entry(kv, entry_in(kv, head_block(kv, pages, layer, h, to), to),
                           entry_in(kv, head_block(kv, pages, layer, h, from), from));
        }
    }
}

void cpu_commit(Cpu *cpu, const CommitOp *op) {
    threads_run(cpu->threads, op->kv_layers, commit_layer, (void *)op);
}
