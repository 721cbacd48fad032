#include "queue.h"

#include <deque>

#include "knobs.h"

namespace stand_in {
namespace {

struct Queued {
    Work work;
    Turn turn;
    // Unlike the turn's past, this leaves out what the host waited for, which may be another test's.
    Clock depends_on;
    HostThread* owner;
};

struct Failure {
    Moment moment;
    const Fault* fault;
};

auto& queue = immortal<std::deque<Queued>>();
auto& failures = immortal<std::vector<Failure>>();
auto& host_clock = immortal<Clock>();
uint64_t kernels_queued = 0;

const Fault* fault_within(const Clock& clock) {
    for (const Failure& failure : failures) {
        if (clock.covers(failure.moment)) return failure.fault;
    }
    return nullptr;
}

const Fault* attempt(const Queued& queued) {
    try {
        queued.work.run(queued.turn);
        return nullptr;
    } catch (const Fault& fault) {
        return report(fault, queued.work.name);
    }
}

// Work that follows a fault is skipped, so that one bug is reported once.
void run_next() {
    const Queued queued = std::move(queue.front());
    queue.pop_front();
    if (fault_within(queued.depends_on)) return;
    const Fault*& fault = queued.owner->fault;
    if (!fault) fault = attempt(queued);
    if (fault) failures.push_back({queued.turn.moment, fault});
}

bool overlaps_a_kernel(const Turn& turn) {
    return std::any_of(streams.live.begin(), streams.live.end(),
                       [&](const auto& entry) { return !turn.past.covers(entry.second.last_kernel); });
}

void tally(const Work& work, const Turn& turn) {
    if (work.kind == Work::KERNEL) ++kernels_queued;
    if (work.kind == Work::GEMM) ++trace().gemms;
    if (work.kind == Work::TO_HOST) trace().bytes_to_host += work.host.bytes;
    if (work.kind == Work::TO_DEVICE) {
        trace().bytes_to_device += work.host.bytes;
        trace().overlapped_copies += overlaps_a_kernel(turn);
    }
}

}  // namespace

Handles<Stream> streams{"stream"};

Result submit(Stream& stream, Work work) {
    if (stream.capture) {
        stream.capture->push_back(std::move(work));
        return SUCCESS;
    }
    ++stream.last.tick;
    stream.clock.include(stream.last);
    if (work.kind == Work::KERNEL || work.kind == Work::GEMM) stream.last_kernel = stream.last;
    if (work.host.bytes > 0) protect_pinned(work.host, stream.last);
    Turn turn = {stream.last, host_clock};
    turn.past.include(stream.clock);
    tally(work, turn);
    queue.push_back({std::move(work), std::move(turn), stream.clock, &host_thread()});
    return SUCCESS;
}

void drain() {
    while (!queue.empty()) run_next();
}

bool has_hung() { return kernels_queued >= knobs().hang_after_kernels; }

bool has_host_waited_for(const Clock& clock) { return host_clock.covers(clock); }

void wait_on_host(const Clock& clock) {
    const auto is_awaited = [&](const Queued& queued) { return clock.covers(queued.turn.moment); };
    for (auto count = queue.rend() - std::find_if(queue.rbegin(), queue.rend(), is_awaited); count > 0; --count) {
        run_next();
    }
    host_clock.include(clock);
    unprotect_pinned(host_clock);
    ++trace().host_waits;
}

void inherit_fault(const Clock& clock) {
    if (!host_thread().fault) host_thread().fault = fault_within(clock);
}

void require_no_strict_capture() {
    if (host_thread().strict_captures == 0) return;
    fail(STREAM_CAPTURE_UNSUPPORTED, "not allowed during capture: this thread is capturing a stream");
}

}  // namespace stand_in
