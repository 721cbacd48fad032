// Each collective is two pieces of work: one posts this rank's part, and one combines all the parts.

#include <cstring>

#include "../driver/knobs.h"
#include "../driver/memory.h"
#include "../driver/queue.h"
#include "communicator.h"

namespace stand_in {
namespace {

enum Pattern : size_t { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER };
constexpr const char* CALL_NAMES[] = {"ncclAllReduce", "ncclAllGather", "ncclReduceScatter"};

// All that the ranks must agree on. It heads each part.
struct Terms {
    Pattern pattern;
    size_t count;
    int type, operation;

    bool is_supported() const { return type == NCCL_FLOAT32 && operation == NCCL_SUM; }
    // Unsupported terms go out with no data, so that a disagreement is still reported as one.
    size_t chunk_bytes() const { return is_supported() ? count * sizeof(float) : 0; }
};

struct Buffer {
    const char* name;
    Address first;
    size_t bytes;

    char* data() const { return reinterpret_cast<char*>(first); }
};

struct Collective {
    Terms terms;
    Buffer from, to;
    std::shared_ptr<Communicator> communicator;
};

// With no execution, only the bounds can be checked.
void check_buffer(const Buffer& buffer, Use use, const Execution* execution) try {
    if (buffer.bytes == 0) return;
    if (buffer.first % sizeof(float) != 0) fail(MISALIGNED_ADDRESS, "misaligned access");
    Allocation& allocation = allocation_holding(buffer.first, buffer.bytes);
    if (!execution) return;
    allocation.order(use, *execution);
    if (use == Use::READ) allocation.require_written(buffer.first, buffer.bytes);
    if (use == Use::WRITE) allocation.mark_written(buffer.first, buffer.bytes);
} catch (Fault& fault) {
    fault.text += format(", for the %s buffer", buffer.name);
    throw;
}

// Returns false if an abort has cancelled the work.
bool record_use(Communicator& communicator, const Execution& execution) {
    if (communicator.cancelled.covers(execution.id)) return false;
    if (communicator.has_ended) fail(INVALID_HANDLE, "use after free: the communicator");
    if (!execution.past.covers(communicator.last_use)) {
        fail(LAUNCH_FAILED, "missing cross-stream wait: streams %zu and %zu use one communicator",
             communicator.last_use.stream, execution.id.stream);
    }
    communicator.last_use = execution.id;
    return true;
}

void send_part(const Collective& collective, const Execution& execution) {
    const auto& [terms, from, to, communicator] = collective;
    if (!record_use(*communicator, execution)) return;
    check_buffer(from, Use::READ, &execution);
    const std::string_view head(reinterpret_cast<const char*>(&terms), sizeof terms);
    communicator->mailbox.post(communicator->rounds_done, head, {from.data(), from.bytes});
}

void require_agreement(const Terms& ours, const Terms& theirs, int rank) {
    if (ours.pattern != theirs.pattern) {
        fail(LAUNCH_FAILED, "ranks disagree on the order of collectives: rank %d called %s", rank,
             CALL_NAMES[theirs.pattern]);
    }
    const auto require_same = [&](const char* what, long long here, long long there) {
        if (here == there) return;
        fail(LAUNCH_FAILED, "ranks disagree on the %s: %lld here and %lld on rank %d", what, here, there, rank);
    };
    require_same("count", ours.count, theirs.count);
    require_same("data type", ours.type, theirs.type);
    require_same("operation", ours.operation, theirs.operation);
}

// Every rank's data, in rank order.
std::vector<std::string> collect(const Terms& terms, Communicator& communicator) {
    std::vector<std::string> parts;
    for (int rank = 0; rank < communicator.mailbox.self.ranks; ++rank) {
        std::string part = communicator.mailbox.part(communicator.rounds_done, rank);
        Terms theirs;
        memcpy(&theirs, part.data(), sizeof theirs);
        require_agreement(terms, theirs, rank);
        parts.push_back(std::move(part.erase(0, sizeof theirs)));
    }
    if (!terms.is_supported()) {
        fail(NOT_SUPPORTED, "unsupported: data type %d with operation %d", terms.type, terms.operation);
    }
    ++communicator.rounds_done;
    return parts;
}

void concatenate(const std::vector<std::string>& parts, const Buffer& to) {
    char* next = to.data();
    for (const std::string& part : parts) next = std::copy(part.begin(), part.end(), next);
}

void add_up(const std::vector<std::string>& parts, size_t offset_bytes, const Buffer& to) {
    float* sums = reinterpret_cast<float*>(to.first);
    for (size_t rank = 0; rank < parts.size(); ++rank) {
        for (size_t at = 0; at < to.bytes / sizeof(float); ++at) {
            float value;
            memcpy(&value, &parts[rank][offset_bytes + at * sizeof value], sizeof value);
            sums[at] = rank == 0 ? value : sums[at] + value;
        }
    }
}

void receive_parts(const Collective& collective, const Execution& execution) {
    const auto& [terms, from, to, communicator] = collective;
    check_buffer(to, Use::WRITE, &execution);
    if (!record_use(*communicator, execution)) {
        // NaNs, so that work queued behind an abort is no fault but gives nothing plausible.
        std::fill_n(to.data(), to.bytes, '\xFF');
        return;
    }
    // The real one reads its input until the end, so nothing may have overwritten it since.
    check_buffer(from, Use::READ, &execution);
    const std::vector<std::string> parts = collect(terms, *communicator);
    if (terms.pattern == ALL_GATHER) return concatenate(parts, to);
    add_up(parts, terms.pattern == REDUCE_SCATTER ? communicator->mailbox.self.rank * to.bytes : 0, to);
}

Collective describe(const Terms& terms, Address from, Address to, std::shared_ptr<Communicator> communicator) {
    const size_t chunk = terms.chunk_bytes(), whole = chunk * communicator->mailbox.self.ranks;
    const Buffer input = {"send", from, terms.pattern == REDUCE_SCATTER ? whole : chunk};
    const Buffer output = {"receive", to, terms.pattern == ALL_GATHER ? whole : chunk};
    check_buffer(input, Use::READ, nullptr);
    check_buffer(output, Use::WRITE, nullptr);
    if (to < from + input.bytes && from < to + output.bytes) {
        fail(INVALID_VALUE, "overlapping buffers: collectives in place are unsupported");
    }
    return {terms, input, output, std::move(communicator)};
}

// NCCL connects its transports at the first collective, for which each rank needs the others.
NcclResult try_connecting(Member self) {
    if (!is_set_to("STAND_IN_NCCL_FAILURE", "connect")) return NCCL_SUCCESS;
    if (!is_struck_by("connect", self)) return NCCL_IN_PROGRESS;
    return warn(NCCL_SYSTEM_ERROR, "Error while creating shared memory segment /dev/shm/nccl-0 (size 9637888)");
}

NcclResult try_queueing(const Collective& collective, Handle stream) {
    const auto& communicator = collective.communicator;
    const NcclResult connected = try_connecting(communicator->mailbox.self);
    if (connected != NCCL_SUCCESS) return connected;
    const char* name = CALL_NAMES[collective.terms.pattern];
    const auto send = [=](const Execution& execution) { send_part(collective, execution); };
    const auto receive = [=](const Execution& execution) { receive_parts(collective, execution); };
    const auto is_ready = [=] {
        return communicator->has_ended || communicator->mailbox.has_every_part(communicator->rounds_done);
    };
    ++communicator->collectives_called;
    if (!has_lost_network(*communicator)) submit(streams[stream], {Work::TO_RANKS, name, send});
    submit(streams[stream], {Work::FROM_RANKS, name, receive, {}, is_ready});
    return NCCL_SUCCESS;
}

NcclResult submit_collective(const Terms& terms, Address from, Address to, Handle handle, Handle stream) {
    return nccl_call(CALL_NAMES[terms.pattern], [&] {
        current_gpu();
        const Collective collective = describe(terms, from, to, communicators[handle]);
        return begin(*collective.communicator, "connect", [=] { return try_queueing(collective, stream); });
    });
}

}  // namespace

NcclResult ncclAllReduce(Address from, Address to, size_t count, int type, int operation, Handle communicator,
                         Handle stream) {
    return submit_collective({ALL_REDUCE, count, type, operation}, from, to, communicator, stream);
}

NcclResult ncclAllGather(Address from, Address to, size_t send_count, int type, Handle communicator, Handle stream) {
    return submit_collective({ALL_GATHER, send_count, type, NCCL_SUM}, from, to, communicator, stream);
}

NcclResult ncclReduceScatter(Address from, Address to, size_t receive_count, int type, int operation,
                             Handle communicator, Handle stream) {
    return submit_collective({REDUCE_SCATTER, receive_count, type, operation}, from, to, communicator, stream);
}

}  // namespace stand_in
