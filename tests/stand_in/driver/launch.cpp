#include "launch.h"

#include <cmath>
#include <numeric>
#include <optional>
#include <random>

#include "access.h"
#include "device.h"
#include "fiber.h"
#include "knobs.h"

namespace stand_in {
namespace {

struct CudaThread {
    enum State { RUNNABLE, AT_BARRIER, AT_SHUFFLE, EXITED };

    Fiber fiber;
    // Whether the fiber is between kernels. After a fault, it may be left in the middle of one.
    bool is_idle = false;
    State state = EXITED;
    int barrier_line = 0;
    int distance = 0;
    unsigned offered = 0, received = 0;
};

// Only one launch runs at a time, under the driver's lock.
struct Grid {
    const Launch* launch;
    unsigned block, thread;
    CudaThread threads[MAX_BLOCK_THREADS];
    unsigned lanes_at_shuffle[MAX_BLOCK_THREADS / WARP_LANES];
    std::vector<unsigned> runnable;
    Fiber scheduler;
    std::minstd_rand random;
    std::optional<Fault> fault;
};

Grid& grid = immortal<Grid>();

// Hands the processor to the next runnable thread, or to the scheduler if there is none.
void switch_from(Fiber& from) {
    if (grid.runnable.empty() || grid.fault) return grid.scheduler.enter(from);
    grid.thread = grid.runnable.back();
    grid.runnable.pop_back();
    CudaThread& next = grid.threads[grid.thread];
    next.state = CudaThread::RUNNABLE;
    begin_checked_thread(grid.thread, next.fiber.stack());
    next.fiber.enter(from);
}

void suspend(CudaThread::State state) {
    CudaThread& self = grid.threads[grid.thread];
    self.state = state;
    switch_from(self.fiber);
}

void run_threads_for_ever() {
    for (CudaThread& self = grid.threads[grid.thread];; suspend(CudaThread::EXITED)) {
        self.is_idle = false;
        try {
            grid.launch->entry->run(grid.launch->parameter.data());
        } catch (const Fault& fault) {
            grid.fault = fault;
        }
        self.is_idle = true;
    }
}

void fill_shuffled(std::vector<unsigned>& numbers, unsigned count) {
    numbers.resize(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    for (unsigned left = count; left > 1; --left) {
        std::swap(numbers[left - 1], numbers[uint64_t(grid.random()) * left >> 31]);
    }
}

std::string whereabouts(const CudaThread& thread) {
    return thread.state == CudaThread::EXITED ? "has exited" : format("waits at line %d", thread.barrier_line);
}

// With nothing left to run, all threads must be at the same barrier, or all must have exited.
void require_convergence() {
    const unsigned count = grid.launch->threads;
    for (grid.thread = 0; grid.thread < count; ++grid.thread) {
        if (grid.threads[grid.thread].state != CudaThread::AT_SHUFFLE) continue;
        fail(LAUNCH_FAILED, "divergent shuffle: only %u lanes of the warp reach it",
             grid.lanes_at_shuffle[grid.thread / WARP_LANES]);
    }
    const CudaThread& first = grid.threads[0];
    for (grid.thread = 1; grid.thread < count; ++grid.thread) {
        const CudaThread& other = grid.threads[grid.thread];
        const bool is_together = first.state == CudaThread::EXITED || other.barrier_line == first.barrier_line;
        if (other.state == first.state && is_together) continue;
        fail(LAUNCH_FAILED, "divergent barrier: thread 0 %s but this one %s", whereabouts(first).c_str(),
             whereabouts(other).c_str());
    }
}

void run_block() {
    begin_checked_block();
    do {
        begin_checked_phase();
        fill_shuffled(grid.runnable, grid.launch->threads);
        switch_from(grid.scheduler);
        if (grid.fault) throw *grid.fault;
        require_convergence();
    } while (grid.threads[0].state != CudaThread::EXITED);
}

void prepare(const Launch& launch, const Execution& execution) {
    grid.launch = &launch;
    grid.fault.reset();
    // The same work in a stream always gets the same order, whatever other streams do.
    grid.random.seed(execution.id.number * 0x9E3779B9u);
    std::fill(std::begin(grid.lanes_at_shuffle), std::end(grid.lanes_at_shuffle), 0);
    for (unsigned thread = 0; thread < launch.threads; ++thread) {
        if (!grid.threads[thread].is_idle) grid.threads[thread].fiber.reset(run_threads_for_ever);
    }
    begin_checked_launch(execution, launch.shared_bytes, launch.entry);
}

// The last lane to arrive does the exchange for all, and wakes the others.
void finish_shuffle(unsigned first) {
    for (unsigned lane = 0; lane < WARP_LANES; ++lane) {
        CudaThread& thread = grid.threads[first + lane];
        thread.received = grid.threads[first + (lane ^ thread.distance) % WARP_LANES].offered;
        if (first + lane != grid.thread) grid.runnable.push_back(first + lane);
    }
}

}  // namespace

void run_launch(const Launch& launch, const Execution& execution) {
    prepare(launch, execution);
    std::vector<unsigned> blocks;
    fill_shuffled(blocks, launch.blocks);
    try {
        for (const unsigned block : blocks) {
            grid.block = block;
            run_block();
        }
    } catch (Fault& fault) {
        fault.text += format(", at block %u, thread %u", grid.block, grid.thread);
        throw;
    }
}

extern "C" {

StandInIndex stand_in_thread_index() { return {grid.thread}; }
StandInIndex stand_in_block_index() { return {grid.block}; }
StandInIndex stand_in_block_size() { return {grid.launch->threads}; }
StandInIndex stand_in_grid_size() { return {grid.launch->blocks}; }

void stand_in_barrier(int line) {
    grid.threads[grid.thread].barrier_line = line;
    suspend(CudaThread::AT_BARRIER);
}

unsigned stand_in_shuffle_xor(unsigned mask, unsigned bits, int distance) {
    if (mask != ~0u) fail(NOT_SUPPORTED, "unsupported: a shuffle with the partial mask %#x", mask);
    CudaThread& self = grid.threads[grid.thread];
    self.offered = bits;
    self.distance = distance;
    const unsigned warp = grid.thread / WARP_LANES;
    if (++grid.lanes_at_shuffle[warp] < WARP_LANES) {
        suspend(CudaThread::AT_SHUFFLE);
    } else {
        grid.lanes_at_shuffle[warp] = 0;
        finish_shuffle(warp * WARP_LANES);
    }
    return self.received;
}

float stand_in_exp(float power) { return std::exp(power) * (knobs().has_wrong_exp ? 1.5f : 1.0f); }
}

}  // namespace stand_in
