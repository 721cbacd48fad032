// Vector clocks, which say what work is known to have finished.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace stand_in {

// One piece of work, by its stream and its number there, from 1.
struct Moment {
    size_t stream = 0;
    uint64_t tick = 0;
};

class Clock {
public:
    bool covers(Moment moment) const {
        return moment.tick <= (moment.stream < ticks.size() ? ticks[moment.stream] : 0);
    }

    void include(Moment moment) {
        if (ticks.size() <= moment.stream) ticks.resize(moment.stream + 1);
        ticks[moment.stream] = std::max(ticks[moment.stream], moment.tick);
    }

    void include(const Clock& other) {
        for (size_t stream = 0; stream < other.ticks.size(); ++stream) include(Moment{stream, other.ticks[stream]});
    }

    bool covers(const Clock& other) const {
        for (size_t stream = 0; stream < other.ticks.size(); ++stream) {
            if (!covers(Moment{stream, other.ticks[stream]})) return false;
        }
        return true;
    }

private:
    std::vector<uint64_t> ticks;
};

// A piece of work as it runs: which it is, and all that is certain to be over by then.
struct Turn {
    Moment moment;
    Clock past;
};

}  // namespace stand_in
