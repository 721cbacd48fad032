// For cases that run in several processes: `PLANTED_RANK` of `PLANTED_RANKS`, with a GPU each.
#pragma once

#include "harness.h"

namespace stand_in {

int own_rank();
int rank_count();

void check(NcclResult result);

// Notes in `PLANTED_NOTES` stand for what hosts tell each other without the GPU.
void tell(const std::string& name, const std::string& note = "");
std::string hear(const std::string& name);

// Makes the GPU current, and returns rank 0's id.
UniqueId prepare_rank(int ordinal = own_rank());
Handle join_ranks();

// Unlike `wait_for`, this gives other ranks time.
void wait_with_ranks(Handle stream = main_stream);

}  // namespace stand_in
