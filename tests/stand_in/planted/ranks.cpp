#include "ranks.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>

namespace stand_in {
namespace {

template <class Condition>
void poll_until(Condition is_met) {
    for (int waited_ms = 0; !is_met(); ++waited_ms) {
        expect(waited_ms < 30'000);
        usleep(1000);
    }
}

std::string note_path(const std::string& name) { return getenv("PLANTED_NOTES") + ("/" + name); }

}  // namespace

int own_rank() { return atoi(getenv("PLANTED_RANK")); }
int rank_count() { return atoi(getenv("PLANTED_RANKS")); }

void check(NcclResult result) {
    if (result == NCCL_SUCCESS) return;
    puts(ncclGetErrorString(result));
    exit(1);
}

void tell(const std::string& name, const std::string& note) {
    const std::string path = note_path(name), draft = path + ".draft";
    std::ofstream(draft) << note;
    expect(rename(draft.c_str(), path.c_str()) == 0);
}

std::string hear(const std::string& name) {
    poll_until([&] { return access(note_path(name).c_str(), F_OK) == 0; });
    std::ifstream file(note_path(name));
    return {std::istreambuf_iterator<char>(file), {}};
}

UniqueId prepare_rank(int ordinal) {
    check(cuDevicePrimaryCtxRetain(&context, ordinal));
    check(cuCtxSetCurrent(context));
    UniqueId id;
    if (own_rank() == 0) {
        check(ncclGetUniqueId(&id));
        tell("id", {id.internal, sizeof id.internal});
    }
    hear("id").copy(id.internal, sizeof id.internal);
    return id;
}

Handle join_ranks() {
    Handle communicator;
    check(ncclCommInitRank(&communicator, rank_count(), prepare_rank(), own_rank()));
    return communicator;
}

void wait_with_ranks(Handle stream) {
    const Handle event = record(stream);
    poll_until([&] { return cuEventQuery(event) != NOT_READY; });
    check(cuEventQuery(event));
}

}  // namespace stand_in
