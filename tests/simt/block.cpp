/* Runs blocks. Each warp goes all the way to the next barrier before another starts, and each lane
 * all the way to its warp's next instruction: the worst skew that a GPU could show. */
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>

#include <vector>

#include "tests/simt/fiber.h"
#include "tests/simt/simt.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {
namespace {

constexpr size_t STACK_BYTES = 128 << 10, SHARED_AREA_BYTES = 128 << 10, COPY_BYTES = 16;
constexpr int MAX_THREADS = 1024;

enum class Reason { INSTRUCTION, BARRIER, EXIT };

/* Where a thread has stopped. */
struct Stop {
    Reason reason;
    int line;
    WarpInstruction instruction;

    bool operator==(const Stop &other) const {
        return reason == other.reason && line == other.line && instruction == other.instruction;
    }
};

struct Copy {
    void *to;
    const void *from; /* NULL for zeros */
    int group;
};

struct Thread {
    void *stack;
    Stop stop;
    std::vector<Copy> copies;
    int groups;       /* committed so far */
    bool has_awaited; /* earlier kernels */
};

Thread threads[MAX_THREADS];
void *operands_of_lane[LANES];
void *scheduler_stack;
const Grid *running;
char *shared_start;
int lanes_to_go; /* before the scheduler has its turn */

bool rehearsing;
sigjmp_buf reached_wait; /* in a rehearsal */

int read_direction() {
    const char *order = getenv("SIMT_ORDER");
    bool reverse = order && !strcmp(order, "reverse");
    SIMT_EXPECT(reverse || !order || !strcmp(order, "forward"), "unknown SIMT_ORDER '%s'", order);
    return reverse ? -1 : 1;
}

const int direction = read_direction();

unsigned in_order(unsigned index, unsigned count) {
    return direction > 0 ? index : count - 1 - index;
}

/* Even a thread with nothing to do must: if none did, the next kernel would wait only for this. */
void expect_awaited(const char *what) {
    SIMT_EXPECT(!running->is_dependent || threads[threadIdx.x].has_awaited,
                "%s before await_earlier_kernels()", what);
}

void stop_at(Stop stop) {
    Thread &thread = threads[threadIdx.x];
    expect_awaited(stop.reason == Reason::EXIT ? "a thread's end" : "a meeting of threads");
    thread.has_awaited &= stop.reason != Reason::EXIT;
    thread.stop = stop;
    if (--lanes_to_go)
        simt_switch(&thread.stack, threads[threadIdx.x += direction].stack);
    else
        simt_switch(&thread.stack, scheduler_stack);
}

/* A fiber is the same thread of every block. */
void fiber_main() {
    for (;;) {
        running->kernel();
        SIMT_EXPECT(threads[threadIdx.x].copies.empty(), "a thread ended with copies in flight");
        stop_at({Reason::EXIT, 0, nullptr});
    }
}

/* Until the warp meets a barrier or ends. */
Stop run_warp(unsigned warp) {
    const Thread *lanes = threads + warp * LANES;
    for (;;) {
        threadIdx.x = warp * LANES + in_order(0, LANES);
        lanes_to_go = LANES;
        simt_switch(&scheduler_stack, threads[threadIdx.x].stack);
        const Stop &stop = lanes[0].stop;
        for (int lane = 1; lane < LANES; lane++)
            SIMT_EXPECT(lanes[lane].stop == stop,
                        "a warp diverged: lane 0 is at line %d, and lane %d at line %d (0: ended)",
                        stop.line, lane, lanes[lane].stop.line);
        if (stop.reason != Reason::INSTRUCTION)
            return stop;
        stop.instruction(operands_of_lane);
    }
}

void run_block() {
    memset(shared_start, POISON, running->shared_bytes);
    unsigned warps = blockDim.x / LANES;
    for (Stop first = {}; first.reason != Reason::EXIT;) {
        first = run_warp(in_order(0, warps));
        for (unsigned i = 1; i < warps; i++) {
            Stop stop = run_warp(in_order(i, warps));
            SIMT_EXPECT(stop == first,
                        "warps are at different barriers: lines %d and %d (0: ended)", first.line,
                        stop.line);
        }
    }
}

void for_each_block(const Grid &grid, void (*run)()) {
    static char *shared_end = map_between_guards(SHARED_AREA_BYTES) + SHARED_AREA_BYTES;
    shared_start = shared_end - (grid.shared_bytes + 15) / 16 * 16;
    running = &grid;
    gridDim = grid.blocks;
    blockDim = {(unsigned)grid.threads, 1, 1};
    for (unsigned z = 0; z < gridDim.z; z++)
        for (unsigned y = 0; y < gridDim.y; y++)
            for (unsigned x = 0; x < gridDim.x; x++) {
                blockIdx = {in_order(x, gridDim.x), in_order(y, gridDim.y), in_order(z, gridDim.z)};
                run();
            }
    running = nullptr;
}

void rehearse_block() {
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) {
        if (sigsetjmp(reached_wait, 0))
            continue;
        running->kernel();
        expect_awaited("a thread's end");
    }
}

} // namespace

void run_grid(const Grid &grid) {
    SIMT_EXPECT(grid.threads % LANES == 0, "only whole warps are emulated");
    for (int i = 0; i < grid.threads; i++) {
        size_t stagger = i % LANES * 320; /* or all stacks would share a few cache sets */
        if (!threads[i].stack)
            threads[i].stack =
                new_fiber(map_between_guards(STACK_BYTES) + STACK_BYTES - stagger, fiber_main);
        threads[i].groups = 0;
    }
    for_each_block(grid, run_block);
}

void rehearse_early_start(const Grid &grid) {
    rehearsing = true;
    with_memory_closed([&] { for_each_block(grid, rehearse_block); });
    rehearsing = false;
}

bool is_rehearsing() {
    return rehearsing;
}

void describe_place(char *text, size_t bytes) {
    text[0] = '\0';
    if (running)
        snprintf(text, bytes, ", in block (%u, %u, %u), thread %u of a kernel [%s", blockIdx.x,
                 blockIdx.y, blockIdx.z, threadIdx.x, running->name);
}

bool is_shared(const void *start, size_t bytes) {
    return start >= shared_start &&
           (const char *)start + bytes <= shared_start + running->shared_bytes;
}

void execute_as_warp(WarpInstruction instruction, void *operands, int line) {
    constexpr uint64_t LANE_NS = 50;
    spend_ns(LANE_NS);
    operands_of_lane[threadIdx.x % LANES] = operands;
    stop_at({Reason::INSTRUCTION, line, instruction});
}

} // namespace simt

using namespace simt;

void __syncthreads(int line) {
    stop_at({Reason::BARRIER, line, nullptr});
}

int __syncthreads_or(int predicate, int line) {
    static bool any;
    any |= predicate != 0;
    __syncthreads(line);
    predicate = any;
    __syncthreads(line);
    any = false;
    __syncthreads(line);
    return predicate;
}

int __any_sync(unsigned lanes, int predicate, int line) {
    SIMT_EXPECT(lanes == ~0u, "only votes of the whole warp are emulated");
    WarpInstruction vote = [](void *const(&votes)[LANES]) {
        bool any = false;
        for (void *own : votes)
            any |= *static_cast<int *>(own) != 0;
        for (void *own : votes)
            *static_cast<int *>(own) = any;
    };
    execute_as_warp(vote, &predicate, line);
    return predicate;
}

void cudaGridDependencySynchronize() {
    if (rehearsing)
        siglongjmp(reached_wait, 1);
    threads[threadIdx.x].has_awaited = true;
}

void *ptx::shared_memory() {
    return shared_start;
}

/* The destination is spoiled at once, and filled only by the wait. */
void ptx::copy_async(void *to, const void *from, bool valid) {
    SIMT_EXPECT(((uintptr_t)to | (uintptr_t)from) % COPY_BYTES == 0, "a misaligned cp.async");
    SIMT_EXPECT(is_shared(to, COPY_BYTES), "a cp.async out of the bounds of shared memory");
    expect_awaited("a cp.async");
    memset(to, POISON, COPY_BYTES);
    Thread &thread = threads[threadIdx.x];
    thread.copies.push_back({to, valid ? from : nullptr, thread.groups});
}

void ptx::commit_copies() {
    threads[threadIdx.x].groups++;
}

void ptx::wait_for_all_but(int pending) {
    static const char zeros[COPY_BYTES] = {};
    Thread &thread = threads[threadIdx.x];
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && copy->group < thread.groups - pending; ++copy)
        memcpy(copy->to, copy->from ? copy->from : zeros, COPY_BYTES);
    thread.copies.erase(thread.copies.begin(), copy);
}
