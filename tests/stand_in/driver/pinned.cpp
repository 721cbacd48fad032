#include "pinned.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

#include "memory.h"

namespace stand_in {
namespace {

struct PendingCopy {
    HostRange range;
    WorkId id;
};

struct PinnedBuffer {
    size_t bytes;
    char* driver_view;
    std::vector<PendingCopy> copies;
};

using PinnedBuffers = std::map<Address, PinnedBuffer>;

// The signal handler takes this instead of the driver's lock, which a crashing thread may hold.
std::mutex pinned_lock;
auto& pinned_buffers = immortal<PinnedBuffers>();
struct sigaction previous_handler;

PinnedBuffers::value_type* pinned_at(Address address) {
    const auto next = pinned_buffers.upper_bound(address);
    if (next == pinned_buffers.begin()) return nullptr;
    auto& entry = *std::prev(next);
    return address - entry.first < entry.second.bytes ? &entry : nullptr;
}

PinnedBuffers::value_type& pinned_holding(const HostRange& range) {
    if (allocation_near(range.first)) fail(INVALID_VALUE, "device pointer used as a host one");
    auto* entry = pinned_at(range.first);
    if (!entry) fail(INVALID_VALUE, "host memory is not pinned, or was freed");
    const size_t offset = range.first - entry->first, bytes = entry->second.bytes;
    if (range.bytes > bytes - offset) {
        fail(INVALID_VALUE, "out-of-bounds pinned access: %zu bytes at offset %zu of %zu", range.bytes, offset, bytes);
    }
    return *entry;
}

void set_protection(Address first, size_t bytes, int protection) {
    const size_t lead = first % getpagesize();
    mprotect(reinterpret_cast<void*>(first - lead), lead + bytes, protection);
}

// Destinations come last, because theirs is the stricter protection.
void protect_pending(const PinnedBuffer& buffer) {
    for (const bool is_destination : {false, true}) {
        for (const auto& [range, id] : buffer.copies) {
            if (range.is_destination != is_destination) continue;
            set_protection(range.first, range.bytes, is_destination ? PROT_NONE : PROT_READ);
        }
    }
}

// There is no call to return an error from, and there may never be another.
[[noreturn]] void abort_for(const HostRange& range) {
    const std::string_view line =
        range.is_destination
            ? "stand-in driver: host touched a pinned buffer before waiting for its device-to-host copy\n"
            : "stand-in driver: host wrote a pinned buffer while its host-to-device copy was pending\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
    abort();
}

// Protection is by the page, so an access may be to a pending copy's innocent neighbour.
bool forgive_pinned_access(Address address) {
    const std::lock_guard<std::mutex> guard(pinned_lock);
    const auto* entry = pinned_at(address);
    if (!entry) return false;
    const size_t page_bytes = getpagesize(), page = address / page_bytes;
    // Only on a destination's page does a read fault too, and reading a source is fair.
    bool may_be_read = false;
    for (const auto& [range, id] : entry->second.copies) {
        const size_t first_page = range.first / page_bytes, last_page = (range.first + range.bytes - 1) / page_bytes;
        may_be_read |= range.is_destination && first_page <= page && page <= last_page;
    }
    for (const auto& [range, id] : entry->second.copies) {
        if (address - range.first < range.bytes && (range.is_destination || !may_be_read)) abort_for(range);
    }
    set_protection(address, 1, PROT_READ | PROT_WRITE);
    return true;
}

void on_segmentation_fault(int number, siginfo_t* info, void* context) {
    if (forgive_pinned_access(reinterpret_cast<Address>(info->si_addr))) return;
    if (previous_handler.sa_flags & SA_SIGINFO) return previous_handler.sa_sigaction(number, info, context);
    // The access is retried, and meets the previous handler.
    sigaction(SIGSEGV, &previous_handler, nullptr);
}

void install_handler() {
    struct sigaction action = {};
    action.sa_sigaction = on_segmentation_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &action, &previous_handler);
}

char* map_file(int file, size_t bytes) {
    void* view = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return view == MAP_FAILED ? nullptr : static_cast<char*>(view);
}

}  // namespace

void* allocate_pinned(size_t bytes) {
    static std::once_flag once;
    std::call_once(once, install_handler);
    const int file = memfd_create("pinned", MFD_CLOEXEC);
    if (file < 0) return nullptr;
    char* driver_view = ftruncate(file, bytes) == 0 ? map_file(file, bytes) : nullptr;
    char* host_view = driver_view ? map_file(file, bytes) : nullptr;
    close(file);
    if (!host_view) {
        if (driver_view) munmap(driver_view, bytes);
        return nullptr;
    }
    const std::lock_guard<std::mutex> guard(pinned_lock);
    pinned_buffers[reinterpret_cast<Address>(host_view)] = {bytes, driver_view, {}};
    return host_view;
}

void release_pinned(Address base) {
    const std::lock_guard<std::mutex> guard(pinned_lock);
    const auto found = pinned_buffers.find(base);
    if (found == pinned_buffers.end()) fail(INVALID_VALUE, "bad free: the pointer is not a pinned buffer's start");
    munmap(reinterpret_cast<void*>(base), found->second.bytes);
    munmap(found->second.driver_view, found->second.bytes);
    pinned_buffers.erase(found);
}

void* pinned_view(const HostRange& range) {
    const std::lock_guard<std::mutex> guard(pinned_lock);
    const auto& [base, buffer] = pinned_holding(range);
    return buffer.driver_view + (range.first - base);
}

void protect_pinned(const HostRange& range, WorkId copy) {
    const std::lock_guard<std::mutex> guard(pinned_lock);
    PinnedBuffer& buffer = pinned_holding(range).second;
    buffer.copies.push_back({range, copy});
    protect_pending(buffer);
}

void unprotect_pinned(const Clock& waited) {
    const std::lock_guard<std::mutex> guard(pinned_lock);
    const auto is_over = [&](const PendingCopy& copy) { return waited.covers(copy.id); };
    for (auto& [base, buffer] : pinned_buffers) {
        const auto end = std::remove_if(buffer.copies.begin(), buffer.copies.end(), is_over);
        if (end == buffer.copies.end()) continue;
        buffer.copies.erase(end, buffer.copies.end());
        set_protection(base, buffer.bytes, PROT_READ | PROT_WRITE);
        protect_pending(buffer);
    }
}

}  // namespace stand_in
