// Bugs inside kernels, and in how they are launched.

#include <cmath>
#include <cstring>

#include "harness.h"

namespace stand_in {
namespace {

void mirror(const char* name, bool is_buggy, unsigned blocks = 1) {
    const Address out = upload(Floats(67));
    launch(name, {out, upload(counting(64)), 64, is_buggy}, {blocks, 64, 64 * sizeof(float)});
    expect(download(out, 64) == counting(64, 63, -1));
}

void add_one(Shape shape, bool overruns = false) {
    const Address out = uninitialised(50);
    launch("index", {out, upload(counting(50)), 50, overruns}, shape);
    expect(download(out, 50) == counting(50, 1));
}

CASE(global_overrun) { add_one({2, 32}, is_buggy); }
CASE(shared_overrun) { mirror("mirror_past_the_end", is_buggy); }
CASE(uninitialised_shared) { mirror("mirror_from_leftovers", is_buggy, 2); }
CASE(shared_race) { mirror("mirror_without_barrier", is_buggy); }
CASE(write_after_many_reads) { mirror("overwrite_after_many_reads", is_buggy); }
CASE(global_race_in_block) { mirror("mirror_in_place", is_buggy); }
CASE(race_between_blocks) { mirror("mirror_in_both_blocks", is_buggy, 2); }
CASE(write_after_other_blocks_read) { mirror("overwrite_after_other_block", is_buggy, 2); }
CASE(exit_before_barrier) { mirror("mirror_after_early_exit", is_buggy); }
CASE(different_barriers) { mirror("mirror_with_two_barriers", is_buggy); }
CASE(lane_skips_shuffle) { mirror("mirror_by_shuffle", is_buggy); }

CASE(plain_beside_atomic) {
    const Address out = upload(Floats(2));
    launch("count_threads", {out, 0, 0, is_buggy}, {3});
    unsigned long long count;
    memcpy(&count, download(out, 2).data(), sizeof count);
    expect(count == 3 * 64);
}

CASE(misaligned_vector) {
    const Address out = uninitialised(4);
    launch("copy_quad", {out, upload(counting(8)), 0, is_buggy}, {1, 1});
    expect(download(out, 4) == counting(4, 4));
}

CASE(uninitialised_global) {
    const Address in = uninitialised(50), out = uninitialised(50);
    check(cuMemsetD8Async(in, 0, 49 * sizeof(float), main_stream));
    launch("index", {out, in, is_buggy ? 50u : 49u, false});
    expect(download(out, 49) == Floats(49, 1));
}

CASE(host_pointer_in_kernel) {
    const Floats values = counting(50);
    const Address out = uninitialised(50);
    launch("index", {out, is_buggy ? reinterpret_cast<Address>(values.data()) : upload(values), 50, false});
    expect(download(out, 50) == counting(50, 1));
}

CASE(empty_grid) { add_one({is_buggy ? 0u : 1u}); }
CASE(empty_block) { add_one({1, is_buggy ? 0u : 50u}); }
CASE(oversized_block) { add_one({1, is_buggy ? 1025u : 1024u}); }
CASE(wrong_parameter_size) { add_one({1, 64, 0, sizeof(Args) - (is_buggy ? 4 : 0)}); }

CASE(block_over_launch_bounds) {
    launch("count_threads", {upload(Floats(2)), 0, 0, false}, {1, is_buggy ? 129u : 128u});
    wait_for(main_stream);
}

CASE(shared_without_opt_in) {
    constexpr unsigned BYTES = 100000;
    if (!is_buggy) check(cuFuncSetAttribute(kernel("index"), MAX_DYNAMIC_SHARED_ATTRIBUTE, BYTES));
    add_one({1, 64, BYTES});
    int blocks;
    check(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel("index"), 64, BYTES));
    expect(blocks == 2);
}

CASE(compile_error) {
    const std::string body = is_buggy ? "{ undeclared(); }" : "{}";
    const Handle module = load_module("extern \"C\" __global__ void lone(int) " + body);
    Handle function;
    check(cuModuleGetFunction(&function, module, "lone"));
    expect(cuModuleGetFunction(&function, module, "other") == NOT_FOUND);
}

CASE(exponential) {
    const Address out = uninitialised(1);
    launch("exponentiate", {out, upload({1}), 0, false}, {1, 1});
    expect(download(out, 1)[0] == std::exp(1.0f));
}

}  // namespace
}  // namespace stand_in
