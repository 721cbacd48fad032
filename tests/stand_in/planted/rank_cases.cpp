// Bugs in calls to NCCL, and its results.

#include <cmath>

#include "ranks.h"

namespace stand_in {
namespace {

constexpr size_t CHUNK = 8;
constexpr int NCCL_INT32 = 2, NCCL_MAX = 2;

// Rank r gives r + 1 times these.
Floats ramp(size_t count, float times) { return counting(count, times, times); }
float sum_of_factors() { return rank_count() * (rank_count() + 1) / 2; }

struct Reduction {
    Handle communicator = join_ranks(), stream = main_stream;
    Address from = upload(ramp(CHUNK, own_rank() + 1)), to = uninitialised(CHUNK);
    size_t count = CHUNK;
    int type = NCCL_FLOAT32, operation = NCCL_SUM;

    void call() const { check(ncclAllReduce(from, to, count, type, operation, communicator, stream)); }

    void finish(const Floats& expected = ramp(CHUNK, sum_of_factors())) const {
        wait_with_ranks(stream);
        expect(download(to, expected.size()) == expected);
        check(ncclCommDestroy(communicator));
    }
};

void reduce_after(bool is_buggy, void (*spoil)(Reduction&)) {
    Reduction sum;
    if (is_buggy) spoil(sum);
    sum.call();
    sum.finish();
}

struct Joining {
    UniqueId id = prepare_rank();
    int ranks = rank_count(), rank = own_rank();
};

void join_after(bool is_buggy, void (*spoil)(Joining&)) {
    Joining joining;
    if (is_buggy) spoil(joining);
    Handle communicator;
    check(ncclCommInitRank(&communicator, joining.ranks, joining.id, joining.rank));
    check(ncclCommDestroy(communicator));
}

CASE(different_rank_counts) { join_after(is_buggy, [](Joining& joining) { joining.ranks += own_rank(); }); }
CASE(rank_taken_twice) { join_after(is_buggy, [](Joining& joining) { joining.rank = 0; }); }
CASE(rank_out_of_range) { join_after(is_buggy, [](Joining& joining) { joining.rank = own_rank() ? 2 : -1; }); }
CASE(rank_never_joins) { join_after(is_buggy, [](Joining& joining) { ++joining.ranks; }); }
CASE(made_up_id) { join_after(is_buggy, [](Joining& joining) { joining.id = {}; }); }
CASE(join_without_context) { join_after(is_buggy, [](Joining&) { check(cuCtxSetCurrent(0)); }); }

CASE(different_counts) { reduce_after(is_buggy, [](Reduction& sum) { sum.count -= own_rank(); }); }
CASE(different_types) { reduce_after(is_buggy && own_rank(), [](Reduction& sum) { sum.type = NCCL_INT32; }); }
CASE(different_operations) { reduce_after(is_buggy && own_rank(), [](Reduction& sum) { sum.operation = NCCL_MAX; }); }
CASE(unsupported_type) { reduce_after(is_buggy, [](Reduction& sum) { sum.type = NCCL_INT32; }); }
CASE(reduce_without_context) { reduce_after(is_buggy, [](Reduction&) { check(cuCtxSetCurrent(0)); }); }
CASE(reduce_in_place) { reduce_after(is_buggy, [](Reduction& sum) { sum.to = sum.from; }); }
CASE(misaligned_part) { reduce_after(is_buggy, [](Reduction& sum) { sum.to = uninitialised(CHUNK + 1) + 2; }); }
CASE(uninitialised_part) { reduce_after(is_buggy, [](Reduction& sum) { sum.from = uninitialised(CHUNK); }); }

CASE(destroyed_communicator) {
    reduce_after(is_buggy, [](Reduction& sum) { check(ncclCommDestroy(sum.communicator)); });
}

CASE(different_order) {
    const Reduction sum;
    const Address all = uninitialised(CHUNK * rank_count());
    const bool sums_first = is_buggy && own_rank() == 1;
    if (sums_first) sum.call();
    check(ncclAllGather(sum.from, all, CHUNK, NCCL_FLOAT32, sum.communicator, main_stream));
    if (!sums_first) sum.call();
    sum.finish();
}

CASE(gather_overrun) {
    Reduction gather;
    gather.to = uninitialised(CHUNK * rank_count() - is_buggy);
    check(ncclAllGather(gather.from, gather.to, CHUNK, NCCL_FLOAT32, gather.communicator, main_stream));
    Floats expected;
    for (int rank = 0; rank < rank_count(); ++rank) {
        for (const float value : ramp(CHUNK, rank + 1)) expected.push_back(value);
    }
    gather.finish(expected);
}

CASE(scatter_overrun) {
    Reduction sum;
    sum.from = upload(ramp(CHUNK * rank_count() - is_buggy, own_rank() + 1));
    check(ncclReduceScatter(sum.from, sum.to, CHUNK, NCCL_FLOAT32, NCCL_SUM, sum.communicator, main_stream));
    sum.finish(counting(CHUNK, (own_rank() * CHUNK + 1) * sum_of_factors(), sum_of_factors()));
}

// Queues a write to the buffer on another stream, which the main one follows unless buggy.
void write_beside(Address buffer, bool is_buggy) {
    const Handle copies = new_stream();
    check(cuMemcpyHtoDAsync_v2(buffer, pinned(ramp(CHUNK, own_rank() + 1)), CHUNK * sizeof(float), copies));
    if (!is_buggy) check(cuStreamWaitEvent(main_stream, record(copies), 0));
}

CASE(send_without_stream_wait) {
    const Reduction sum;
    write_beside(sum.from, is_buggy);
    sum.call();
    sum.finish();
}

CASE(receive_without_stream_wait) {
    const Reduction sum;
    write_beside(sum.to, is_buggy);
    sum.call();
    sum.finish();
}

CASE(communicator_on_two_streams) {
    const Reduction first;
    const Reduction second = {first.communicator, new_stream()};
    first.call();
    if (!is_buggy) check(cuStreamWaitEvent(second.stream, record(main_stream), 0));
    second.call();
    second.finish();
}

CASE(graph_outlives_communicator) {
    const Reduction sum;
    begin_capture();
    sum.call();
    const Handle graph = end_capture();
    if (is_buggy) check(ncclCommAbort(sum.communicator));
    for (int replay = 0; replay < 5; ++replay) check(cuGraphLaunch(graph, main_stream));
    sum.finish();
}

// The last two ranks share a GPU, which still works afterwards.
CASE(shared_gpu) {
    const UniqueId id = prepare_rank(is_buggy ? std::min(own_rank(), rank_count() - 2) : own_rank());
    Handle communicator;
    const NcclResult result = ncclCommInitRank(&communicator, rank_count(), id, own_rank());
    expect(result == (is_buggy ? NCCL_INVALID_USAGE : NCCL_SUCCESS));
    expect(download(upload(counting(CHUNK)), CHUNK) == counting(CHUNK));
    check(ncclCommDestroy(communicator));
}

// Each column loses its 1 unless that is added last.
CASE(rank_order) {
    const Floats parts[] = {{1, 1e8, 1e8}, {1e8, 1, -1e8}, {-1e8, -1e8, 1}};
    Reduction sum;
    sum.from = upload(parts[own_rank()]);
    sum.count = 3;
    sum.call();
    sum.finish({0, 0, 1});
}

// Rank 1 queues two collectives with a kernel between them before rank 0 starts. It then stays out
// of the driver until rank 0 has the result.
CASE(host_blocks_elsewhere) {
    const Reduction first;
    const Reduction second = {first.communicator, main_stream, first.to};
    if (own_rank() == 0) hear("queued");
    first.call();
    launch("index", {first.to, first.to, CHUNK, false});
    second.call();
    if (own_rank() == 1) {
        tell("queued");
        hear("finished");
    }
    second.finish(counting(CHUNK, 8, 6));
    if (own_rank() == 0) tell("finished");
}

// Only rank 0 calls. Its other streams go on, and then it aborts, or if buggy waits in vain.
CASE(lonely_collective) {
    const Reduction sum;
    if (own_rank() == 1) return check(ncclCommAbort(sum.communicator));
    sum.call();
    const Handle event = record(main_stream), other = new_stream();
    check(cuMemsetD8Async(uninitialised(1), 0, sizeof(float), other));
    wait_for(other);
    check(cuStreamDestroy_v2(other));
    for (int poll = 0; poll < 100; ++poll) expect(cuEventQuery(event) == NOT_READY);
    check(is_buggy ? ncclCommDestroy(sum.communicator) : ncclCommAbort(sum.communicator));
    expect(std::isnan(download(sum.to, CHUNK)[0]));
}

CASE(nccl_version) {
    int version;
    check(ncclGetVersion(&version));
    expect(version == 22703);
}

}  // namespace
}  // namespace stand_in
