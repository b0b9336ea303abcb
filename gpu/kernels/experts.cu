/* A mixture of experts: routing, and the steps around its grouped GEMMs.
 *
 *   1. The tokens become F16, while one more block sorts their choices by expert.
 *   2. A grouped GEMM gives each choice's gate and up, or two do if those are two matrices.
 *   3. Each choice's gated product becomes F16.
 *   4. A grouped GEMM gives each choice's output.
 *   5. Each token adds up its outputs, in the order of its choices.
 *
 * Only the GEMMs follow the sorted order: every buffer has a row for each token or each choice. */
#include "gpu/kernels/inputs.cuh"
#include "gpu/kernels/selection.cuh"

namespace {

/* A block for each row. */
__global__ void route(RouteOp op) {
    await_earlier_kernels();
    const float *logits = op.logits + (size_t)blockIdx.x * op.stride;
    LogitRank top = NO_RANK;
    LogitRank selected = select_best(
        op.experts, op.chosen, [&](int expert) { return rank_of(logits[expert], expert); }, top);
    bool has_choice = (int)threadIdx.x < op.chosen;
    int expert = has_choice ? token_of(selected) : 0;
    float largest = logits[token_of(top)];
    float own = has_choice ? likelihood(logits[expert], largest) : 0;
    float total = op.softmax_over_all ? 0 : own;
    for (int i = threadIdx.x; op.softmax_over_all && i < op.experts; i += SELECT_THREADS)
        total += likelihood(logits[i], largest);
    total = reduce_block<Sum>(total);
    if (has_choice)
        op.choices[(size_t)blockIdx.x * op.chosen + threadIdx.x] = {
            expert, own / total * (op.scales ? op.scales[expert] : 1)};
}

/* Step 1 */

/* The choices, sorted by expert. */
struct ExpertGroups {
    int32_t *choices, *tokens; /* both in that order */
    TokenTiles tiles;
};

/* For each expert: how many chose it, and later the next free place among the sorted choices. */
using Counts = int[MAX_EXPERTS];

/* Over the lanes before this one. */
DEVICE int sum_before(int own) {
    int before = 0;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        int others = __shfl_xor_sync(0xFFFFFFFF, own, distance);
        before += lane_index() & distance ? others : 0;
        own += others;
    }
    return before;
}

/* By one warp, each lane taking a run of the experts. */
DEVICE void lay_out_tiles(const TokenTiles &to, int experts) {
    Counts &counts = shared<Counts>();
    int start = part_start(experts, WARP, lane_index());
    int end = part_start(experts, WARP, lane_index() + 1), choices = 0, tiles = 0;
    for (int expert = start; expert < end; expert++) {
        choices += counts[expert];
        tiles += CEIL_DIV(counts[expert], to.tokens);
    }
    int first = sum_before(choices), tile = sum_before(tiles);
    for (int expert = start; expert < end; expert++) {
        int count = counts[expert];
        for (int done = 0; done < count; done += to.tokens)
            to.of_experts[tile++] = {expert, first + done, min(count - done, to.tokens)};
        counts[expert] = first;
        first += count;
    }
    if (lane_index() == WARP - 1)
        *to.count = tile;
}

struct GroupArgs {
    PrepareArgs<PlainRows> tokens;
    const ExpertChoice *choices;
    int experts, chosen;
    ExpertGroups groups;
};

/* A counting sort. An expert's choices may come in any order, which changes no sum. */
DEVICE void sort_choices(const GroupArgs &args) {
    Counts &counts = shared<Counts>();
    int choices = args.tokens.input.tokens * args.chosen;
#pragma unroll 1
    for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x)
        counts[expert] = 0;
    __syncthreads(); /* the counts are clear */
#pragma unroll 1
    for (int choice = threadIdx.x; choice < choices; choice += blockDim.x)
        atomicAdd(&counts[args.choices[choice].expert], 1);
    __syncthreads(); /* the counts are whole */
    if (warp_index() == 0)
        lay_out_tiles(args.groups.tiles, args.experts);
    __syncthreads(); /* each expert has its place */
#pragma unroll 1
    for (int choice = threadIdx.x; choice < choices; choice += blockDim.x) {
        int place = atomicAdd(&counts[args.choices[choice].expert], 1);
        args.groups.choices[place] = choice;
        args.groups.tokens[place] = choice / args.chosen;
    }
}

/* A block for each token, and one more. */
__global__ void __launch_bounds__(MAX_PREPARE_THREADS, 1) group(GroupArgs args) {
    await_earlier_kernels();
    if ((int)blockIdx.x < args.tokens.input.tokens)
        prepare_token(args.tokens);
    else
        sort_choices(args);
}

/* Steps 3 and 5 */

/* What a grouped GEMM left, with the experts' biases. */
struct Projection {
    const float *sums, *bias;
    int rows; /* of an expert, in whole bands */

    DEVICE float4 read(const ExpertChoice *choices, int choice, int row) const {
        float4 y = as<float4>(sums + (size_t)choice * rows + row);
        return bias ? y + as<float4>(bias + (size_t)choices[choice].expert * rows + row) : y;
    }
};

struct GatedChoices {
    const ExpertChoice *choices;
    Projection gate, up;
    bool alternate; /* both are one projection */
    Glu glu;

    DEVICE float4 operator()(int choice, int column) const {
        int row = alternate ? gate_row(column) : column;
        return glu_of(glu, gate.read(choices, choice, row),
                      up.read(choices, choice, alternate ? row + GATE_GROUP : row));
    }
};

struct Mixture : ExpertsOp {
    Projection outputs;
    bool keeps; /* it stores the result itself */

    DEVICE float4 operator()(int token, int column) const {
        size_t at = (size_t)token * up.matrix.columns + column;
        float4 y = {0, 0, 0, 0};
#pragma unroll 4
        for (int choice = token * chosen; choice < (token + 1) * chosen; choice++)
            y = y + outputs.read(choices, choice, column) * choices[choice].weight;
        if (shared)
            y = y + as<float4>(shared + at) * sigmoid(shared_gates[token * shared_gate_stride]);
        y = y * scale_or_one(scale);
        if (adds)
            y = y + as<float4>(output + at);
        if (keeps)
            as<float4>(output + at) = y;
        return y;
    }
};

/* The operation's scratch memory */

struct Buffers {
    ExpertGroups groups;
    Input tokens, gated;
    float *sums; /* of gate and up, and later of down */
    size_t bytes;
};

int rows_of_expert(const ExpertsOp &op, const ExpertStack &stack) {
    return stack.matrix.rows / op.experts;
}

/* A tile holds all the tokens of a decode pass, so that an expert is read once. Most experts have
 * few even in a prefill, where a larger tile would only leave less room for the weights. */
int choose_tile_tokens(const ExpertsOp &op) {
    return MAX(MIN(op.rows, FEW_TOKENS), 1);
}

Buffers place_buffers(const ExpertsOp &op) {
    Buffers buffers = {};
    auto take = [&](size_t bytes) {
        uintptr_t start = (uintptr_t)op.scratch + buffers.bytes;
        buffers.bytes += ROUND_UP(bytes, 256);
        return (void *)start;
    };
    auto take_input = [&](int rows, int columns) {
        Matrix matrix = {FORMAT_F16, rows, columns, take(weights_bytes(FORMAT_F16, rows, columns))};
        Input input = {};
        input.wide = weights_of(&matrix);
        input.tokens = rows;
        input.columns = columns;
        return input;
    };
    int choices = op.rows * op.chosen, tile_tokens = choose_tile_tokens(op);
    int widest =
        MAX(rows_of_expert(op, op.gate) + rows_of_expert(op, op.up), rows_of_expert(op, op.down));
    buffers.groups = {(int32_t *)take(choices * sizeof(int32_t)),
                      (int32_t *)take(choices * sizeof(int32_t)),
                      {tile_tokens, MIN(choices, op.experts + choices / tile_tokens),
                       (ExpertTile *)take(choices * sizeof(ExpertTile)),
                       (int32_t *)take(sizeof(int32_t))}};
    buffers.tokens = take_input(op.rows, op.up.matrix.columns);
    buffers.tokens.norm = op.norm;
    buffers.tokens.epsilon = op.epsilon;
    buffers.gated = take_input(choices, op.down.matrix.columns);
    buffers.sums = (float *)take(sizeof(float) * choices * widest);
    return buffers;
}

void launch_group(Gpu *gpu, const ExpertsOp &op, const Buffers &buffers) {
    int hidden = buffers.tokens.columns;
    Launch shape = shape_of_prepare(gpu, "experts: group", buffers.tokens, hidden);
    shape.blocks[0]++;
    shape.shared_bytes = MAX(shape.shared_bytes, sizeof(Counts));
    launch(gpu, group, shape,
           {{{op.input, hidden}, buffers.tokens, 0, hidden},
            op.choices,
            op.experts,
            op.chosen,
            buffers.groups});
}

} // namespace

void launch_route(Gpu *gpu, const RouteOp *op) {
    launch(gpu, route, {"route", {op->rows, 1, 1}, SELECT_THREADS, sizeof(BlockReduction)}, *op);
}

size_t experts_scratch_bytes(Backend *, const ExpertsOp *op) {
    return place_buffers(*op).bytes;
}

void launch_experts(Gpu *gpu, const ExpertsOp *op, const Input *next, TiledLauncher *multiply) {
    if (!op->rows)
        return;
    REQUIRE(op->experts <= MAX_EXPERTS);
    Buffers buffers = place_buffers(*op);
    const ExpertGroups &groups = buffers.groups;
    auto project = [&](const ExpertStack &stack, const Input &input, const int32_t *input_rows,
                       float *sums) {
        int rows = rows_of_expert(*op, stack);
        TiledGemm gemm = {{},
                          weights_of(&stack.matrix),
                          input.wide,
                          rows / MATRIX_BAND,
                          0,
                          groups.tiles,
                          input_rows,
                          groups.choices,
                          {sums, rows, rows, LINEAR_STORE, {}, nullptr, 1}};
        multiply(gpu, &gemm);
        return Projection{sums, stack.bias, rows};
    };

    launch_group(gpu, *op, buffers);
    bool alternate = !op->gate.matrix.rows;
    Projection up = project(op->up, buffers.tokens, groups.tokens, buffers.sums);
    float *after_up = buffers.sums + (size_t)buffers.gated.tokens * up.rows;
    Projection gate = alternate ? up : project(op->gate, buffers.tokens, groups.tokens, after_up);
    launch_prepare<GatedChoices>(
        gpu, "experts: gate",
        {{op->choices, gate, up, alternate, op->glu}, buffers.gated, 0, buffers.gated.columns});
    Projection down = project(op->down, buffers.gated, groups.choices, buffers.sums);
    launch_output(gpu, "experts: mix", Mixture{*op, down, next != nullptr}, op->rows,
                  buffers.tokens.columns, op->output, next);
}
