// Vector clocks, which say what work is known to have finished.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace stand_in {

// One piece of work, by its stream and its number there, from 1.
struct WorkId {
    size_t stream = 0;
    uint64_t number = 0;
};

class Clock {
public:
    bool covers(WorkId id) const {
        return id.number <= (id.stream < latest.size() ? latest[id.stream] : 0);
    }

    void include(WorkId id) {
        if (latest.size() <= id.stream) latest.resize(id.stream + 1);
        latest[id.stream] = std::max(latest[id.stream], id.number);
    }

    void include(const Clock& other) {
        for (size_t stream = 0; stream < other.latest.size(); ++stream) include(WorkId{stream, other.latest[stream]});
    }

    bool covers(const Clock& other) const {
        for (size_t stream = 0; stream < other.latest.size(); ++stream) {
            if (!covers(WorkId{stream, other.latest[stream]})) return false;
        }
        return true;
    }

private:
    std::vector<uint64_t> latest;
};

// A piece of work as it runs: which it is, and all that is certain to be over by then.
struct Execution {
    WorkId id;
    Clock past;
};

}  // namespace stand_in
