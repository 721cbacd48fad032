// Runs a grid: one block at a time, with a fiber for each of its threads.
#pragma once

#include "clock.h"
#include "module_abi.h"

namespace stand_in {

struct Launch {
    const StandInEntry* entry;
    unsigned blocks, threads;
    size_t shared_bytes;
    std::vector<char> parameter;
};

void run_launch(const Launch& launch, const Execution& execution);

}  // namespace stand_in
