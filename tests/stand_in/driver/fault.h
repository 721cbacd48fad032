// Faults, and the frame around every call that turns them into results.
#pragma once

#include <functional>
#include <string>

#include "api.h"

namespace stand_in {

// A bug in the caller. It is thrown where it is found, and gains its whereabouts on the way up.
struct Fault {
    Result result;
    std::string text;
};

// Queued work points to the thread that queued it, so this is never freed.
struct HostThread {
    const Fault* fault = nullptr;
    Handle context = 0;
    int strict_captures = 0;
};

HostThread& host_thread();

[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);
[[noreturn, gnu::cold, gnu::format(printf, 2, 3)]] void fail(Result result, const char* pattern, ...);

// Prints the fault's line. The copy that it returns lives for ever, as error strings must.
const Fault* report(const Fault& fault, const std::string& place);

// Runs `body` under the driver's one lock, unless this thread has met a fault.
Result locked_call(const char* name, const std::function<Result()>& body);

// Within a `locked_call`, sleeps briefly without the lock. Any shared state may change meanwhile.
void nap();

// For state that other threads may still use while the process exits.
template <class T>
T& immortal() {
    return *new T();
}

}  // namespace stand_in
