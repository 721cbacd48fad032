// Pinned host memory. The host's view of it is protected while a copy has not been waited for.
#pragma once

#include "clock.h"
#include "fault.h"

namespace stand_in {

// The host's side of a copy.
struct HostRange {
    Address first = 0;
    size_t bytes = 0;
    bool is_destination = false;
};

// Returns null if there is no room.
void* allocate_pinned(size_t bytes);
void release_pinned(Address base);

// The driver's own, never protected, view of a range. A range that is not pinned is a fault.
void* pinned_view(const HostRange& range);

// Keeps the host off a range until it has waited for the copy.
void protect_pinned(const HostRange& range, WorkId copy);
void unprotect_pinned(const Clock& waited);

}  // namespace stand_in
