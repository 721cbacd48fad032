// Deferred work. It runs in the order it was queued, which any set of streams allows; clocks, not
// luck, find the waits that are missing. Only work held up by another rank is overtaken.
#pragma once

#include <optional>

#include "clock.h"
#include "handles.h"
#include "pinned.h"

namespace stand_in {

struct Work {
    // Other ranks need a `TO_RANKS` whatever this host does next, so it runs as soon as it can.
    enum Kind { KERNEL, GEMM, TO_DEVICE, TO_HOST, ON_DEVICE, TO_RANKS, FROM_RANKS };

    Kind kind;
    std::string name;
    std::function<void(const Execution&)> run;
    HostRange host = {};
    // For `FROM_RANKS`: whether their parts have come.
    std::function<bool()> is_ready = {};
};

using Graph = std::vector<Work>;

struct Stream {
    WorkId last, last_kernel;
    // Its own work, and what it has been told to wait for.
    Clock clock;
    std::optional<Graph> capture;
    bool is_capture_strict = false;
};

extern Handles<Stream> streams;

// Queues the work, or adds it to the graph being captured.
Result submit(Stream& stream, Work work);

// Covers all the work that has yet to run.
Clock pending_work();

// Runs the work that the clock covers, and returns false if another rank holds some of it up.
bool advance(const Clock& clock);

// Runs all queued work, napping if it must. This is no wait: the host learns nothing from it.
void drain();

// Naps until other ranks have done their bit, and fails if they take too long.
void await_ranks(const char* deed, const std::function<bool()>& is_done);

bool has_hung();
bool has_host_waited_for(const Clock& clock);

// Returns false, and teaches the host nothing, if another rank holds the work up.
bool try_wait_on_host(const Clock& clock);

// Gives this thread the fault, if there is one, of the work that the clock covers.
void inherit_fault(const Clock& clock);

// For calls that the real driver may refuse while this thread captures.
void require_no_strict_capture();

}  // namespace stand_in
