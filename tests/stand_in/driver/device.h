// The GPUs and their primary contexts.
#pragma once

#include "fault.h"

namespace stand_in {

constexpr unsigned WARP_LANES = 32, MAX_BLOCK_THREADS = 1024;
constexpr size_t DEFAULT_SHARED_BYTES = 48 * 1024, MAX_SHARED_BYTES = 232448, SHARED_BYTES_PER_SM = 233472;

struct Gpu {
    int retains = 0;
    size_t used_bytes = 0;
};

Gpu& current_gpu();
int current_ordinal();

// A `locked_call` that needs a current context.
Result context_call(const char* name, const std::function<Result()>& body);

}  // namespace stand_in
