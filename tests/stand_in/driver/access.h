// The check of each access that a kernel makes. The scheduler says here who is running.
#pragma once

#include "api.h"
#include "clock.h"

namespace stand_in {

// `module_address` is any address in the module, whose constants the kernel may read.
void begin_checked_launch(const Execution& execution, size_t shared_bytes, const void* module_address);
void begin_checked_block();
// A phase is the time from one barrier of a block to the next.
void begin_checked_phase();
void begin_checked_thread(unsigned thread, Address stack);

}  // namespace stand_in
