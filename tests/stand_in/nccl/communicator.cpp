#include "communicator.h"

#include "../driver/device.h"
#include "../driver/queue.h"

namespace stand_in {
namespace {

void for_each_pair(const std::vector<Member>& members, const std::function<void(Member, Member)>& visit) {
    for (size_t later = 0; later < members.size(); ++later) {
        for (size_t earlier = 0; earlier < later; ++earlier) visit(members[earlier], members[later]);
    }
}

void require_compatible(Member one, Member other) {
    if (one.ranks != other.ranks) {
        fail(INVALID_VALUE, "ranks disagree on how many they are: rank %d says %d and rank %d says %d", one.rank,
             one.ranks, other.rank, other.ranks);
    }
    if (one.rank == other.rank) fail(INVALID_VALUE, "rank taken twice: %d", one.rank);
}

std::vector<Member> await_members(const Mailbox& mailbox) {
    std::vector<Member> members;
    await_ranks("join the communicator", [&] {
        members = mailbox.members();
        for_each_pair(members, require_compatible);
        return int(members.size()) == mailbox.self.ranks;
    });
    return members;
}

// Reported but not thrown: the caller may go on to use the GPU without NCCL.
bool report_shared_gpu(const std::vector<Member>& members) {
    std::string text;
    for_each_pair(members, [&](Member one, Member other) {
        if (one.ordinal != other.ordinal) return;
        text = format("Duplicate GPU detected: ranks %d and %d are both on device %d", one.rank, other.rank,
                      one.ordinal);
    });
    if (!text.empty()) report({INVALID_VALUE, text}, "ncclCommInitRank");
    return !text.empty();
}

// Returns 0 if ranks share a GPU.
Handle join(const UniqueId& id, int ranks, int rank) {
    require_no_strict_capture();
    if (rank < 0 || rank >= ranks) fail(INVALID_VALUE, "rank out of range: %d of %d", rank, ranks);
    const Mailbox mailbox(id, {ranks, rank, current_ordinal()});
    if (report_shared_gpu(await_members(mailbox))) {
        mailbox.leave();
        return 0;
    }
    return communicators.add(std::make_shared<Communicator>(Communicator{mailbox}));
}

void end(Handle handle) {
    const auto communicator = communicators[handle];
    communicators.remove(handle);
    communicator->has_ended = true;
    communicator->cancelled = pending_work();
    communicator->mailbox.leave();
}

}  // namespace

Handles<std::shared_ptr<Communicator>> communicators{"communicator"};

NcclResult nccl_call(const char* name, const std::function<void()>& body) {
    const Result result = locked_call(name, [&] {
        body();
        return SUCCESS;
    });
    if (result == SUCCESS) return NCCL_SUCCESS;
    if (result == INVALID_VALUE || result == INVALID_HANDLE) return NCCL_INVALID_ARGUMENT;
    return result == OPERATING_SYSTEM ? NCCL_SYSTEM_ERROR : NCCL_UNHANDLED_CUDA_ERROR;
}

NcclResult ncclGetVersion(int* version) {
    *version = 22703;
    return NCCL_SUCCESS;
}

const char* ncclGetErrorString(NcclResult result) {
    if (result == NCCL_SUCCESS) return "no error";
    if (result == NCCL_INVALID_USAGE) return "invalid usage (run with NCCL_DEBUG=WARN for details)";
    // Every other error comes from a fault, which the thread keeps.
    const char* text = "unknown result code";
    const Result fault = locked_call(__func__, [] { return SUCCESS; });
    if (fault != SUCCESS) cuGetErrorString(fault, &text);
    return text;
}

NcclResult ncclGetUniqueId(UniqueId* id) {
    return nccl_call(__func__, [&] { *id = new_unique_id(); });
}

NcclResult ncclCommInitRank(Handle* handle, int ranks, UniqueId id, int rank) {
    *handle = 0;
    const NcclResult result = nccl_call(__func__, [&] { *handle = join(id, ranks, rank); });
    return result == NCCL_SUCCESS && !*handle ? NCCL_INVALID_USAGE : result;
}

NcclResult ncclCommAbort(Handle handle) {
    return nccl_call(__func__, [&] {
        if (handle) end(handle);
    });
}

NcclResult ncclCommDestroy(Handle handle) {
    return nccl_call(__func__, [&] {
        if (!handle) return;
        drain();
        end(handle);
    });
}

}  // namespace stand_in
