// Deferred work. It all runs in the order it was queued, which any set of streams allows; clocks,
// not luck, find the waits that are missing.
#pragma once

#include <optional>

#include "clock.h"
#include "handles.h"
#include "pinned.h"

namespace stand_in {

struct Work {
    enum Kind { KERNEL, GEMM, TO_DEVICE, TO_HOST, ON_DEVICE };

    Kind kind;
    std::string name;
    std::function<void(const Turn&)> run;
    HostRange host = {};
};

using Graph = std::vector<Work>;

struct Stream {
    Moment last, last_kernel;
    // Its own work, and what it has been told to wait for.
    Clock clock;
    std::optional<Graph> capture;
    bool is_capture_strict = false;
};

extern Handles<Stream> streams;

// Queues the work, or adds it to the graph being captured.
Result submit(Stream& stream, Work work);

// Runs all queued work. This is no wait: the host learns nothing from it.
void drain();

bool has_hung();
bool has_host_waited_for(const Clock& clock);
void wait_on_host(const Clock& clock);

// Gives this thread the fault, if there is one, of the work that the clock covers.
void inherit_fault(const Clock& clock);

// For calls that the real driver may refuse while this thread captures.
void require_no_strict_capture();

}  // namespace stand_in
