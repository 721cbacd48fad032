// One rank's end of a communicator, and the frame around every NCCL call.
#pragma once

#include <memory>

#include "../driver/clock.h"
#include "../driver/handles.h"
#include "mailbox.h"

namespace stand_in {

// One attempt at the rest of a call. It gives `NCCL_IN_PROGRESS` while that needs other ranks.
using Operation = std::function<NcclResult()>;

struct Communicator {
    Mailbox mailbox;
    bool is_blocking = true;
    // What `ncclCommGetAsyncError` gives, and the call that it carries on while that is in progress.
    NcclResult state = NCCL_SUCCESS;
    Operation pending = {};
    uint64_t collectives_called = 0;
    // Counted as they run, since a graph may replay one.
    uint64_t rounds_done = 0;
    // The latest piece of a collective to have run.
    WorkId last_use = {};
    bool has_ended = false;
    // The work that was pending when it was aborted.
    Clock cancelled = {};
};

// Shared with work, which may outlive the handle.
extern Handles<std::shared_ptr<Communicator>> communicators;

// A `locked_call` with NCCL's results.
NcclResult nccl_call(const char* name, const std::function<NcclResult()>& body);

// A blocking communicator waits for the operation. Any other leaves it to `ncclCommGetAsyncError`.
NcclResult begin(Communicator& communicator, const char* deed, const Operation& operation);

// An error that is not the caller's bug. As in NCCL, its cause goes to `ncclGetLastError`, and to
// stdout if NCCL_DEBUG is set.
NcclResult warn(NcclResult result, const std::string& cause);

// Whether a test has asked for this failure. It strikes the last rank alone.
bool is_struck_by(const char* failure, Member self);

// Its collectives are then accepted, but never end.
bool has_lost_network(const Communicator& communicator);

}  // namespace stand_in
