// What a compiled module and the driver know of each other.
#pragma once

extern "C" {

// A module exports one for each kernel, named `stand_in_entry_` and the kernel's name.
struct StandInEntry {
    void (*run)(const void* parameter);
    unsigned long parameter_bytes;
    unsigned max_threads;
};

struct StandInIndex {
    unsigned x;
};

// These never change for a CUDA thread, and as calls they are not mistaken for its memory accesses.
[[gnu::const]] StandInIndex stand_in_thread_index();
[[gnu::const]] StandInIndex stand_in_block_index();
[[gnu::const]] StandInIndex stand_in_block_size();
[[gnu::const]] StandInIndex stand_in_grid_size();

void stand_in_barrier(int line);
unsigned stand_in_shuffle_xor(unsigned mask, unsigned bits, int distance);
void stand_in_check_atomic(const void* address, unsigned long bytes);
[[gnu::const]] float stand_in_exp(float power);
}
