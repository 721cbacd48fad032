// One rank's end of a communicator, and the frame around every NCCL call.
#pragma once

#include <memory>

#include "../driver/clock.h"
#include "../driver/handles.h"
#include "mailbox.h"

namespace stand_in {

struct Communicator {
    Mailbox mailbox;
    // Counted as they run, since a graph may replay one.
    uint64_t rounds_done = 0;
    // The latest piece of a collective to have run.
    Moment last_use = {};
    bool has_ended = false;
    // The work that was pending when it was aborted.
    Clock cancelled = {};
};

// Shared with work, which may outlive the handle.
extern Handles<std::shared_ptr<Communicator>> communicators;

// A `locked_call` with NCCL's results.
NcclResult nccl_call(const char* name, const std::function<void()>& body);

}  // namespace stand_in
