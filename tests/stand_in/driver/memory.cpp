#include "memory.h"

#include <sys/mman.h>

#include <cstring>
#include <map>

#include "knobs.h"

namespace stand_in {
namespace {

constexpr int LAZY_MAPPING = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// Freed ones stay, with their addresses, so that a use after free can never hit live memory.
auto& allocations = immortal<std::map<Address, Allocation>>();

size_t round_to_margin(size_t bytes) { return (bytes + MARGIN_BYTES - 1) / MARGIN_BYTES * MARGIN_BYTES; }

size_t words_in(size_t bytes) { return (bytes + WORD_BYTES - 1) / WORD_BYTES; }

// One mapping has a margin, the data, a margin, and the two shadows.
struct Layout {
    size_t is_written_at, history_at, total;

    explicit Layout(size_t bytes)
        : is_written_at(round_to_margin(bytes) + 2 * MARGIN_BYTES),
          history_at(is_written_at + round_to_margin(words_in(bytes))),
          total(history_at + round_to_margin(words_in(bytes) * sizeof(WordHistory))) {}
};

// The `is_written` flags of the words that a range touches.
struct Flags {
    uint8_t* first;
    size_t count;

    Flags(const Allocation& allocation, Address address, size_t bytes)
        : first(allocation.is_written + (address - allocation.base) / WORD_BYTES),
          count(words_in(address % WORD_BYTES + bytes)) {}

    const uint8_t* first_unwritten() const { return static_cast<const uint8_t*>(memchr(first, 0, count)); }
};

void require_ordered(const Allocation& allocation, WorkId earlier, const char* verb, const Execution& execution) {
    if (execution.past.covers(earlier)) return;
    fail(LAUNCH_FAILED, "missing cross-stream wait: stream %zu uses an allocation of %zu bytes that stream %zu %s",
         execution.id.stream, allocation.bytes, earlier.stream, verb);
}

}  // namespace

void Allocation::order(Use use, const Execution& execution) {
    require_ordered(*this, last_write, "writes", execution);
    if (use == Use::WRITE) {
        for (const WorkId read : last_reads) require_ordered(*this, read, "reads", execution);
        last_reads.clear();
        last_write = execution.id;
        return;
    }
    const auto is_superseded = [&](WorkId read) { return execution.past.covers(read); };
    last_reads.erase(std::remove_if(last_reads.begin(), last_reads.end(), is_superseded), last_reads.end());
    last_reads.push_back(execution.id);
}

void Allocation::require_written(Address first, size_t count) const {
    if (is_all_written) return;
    if (const uint8_t* flag = Flags(*this, first, count).first_unwritten()) {
        fail(LAUNCH_FAILED, "uninitialised read of global memory: offset %zu of %zu bytes",
             (flag - is_written) * WORD_BYTES, bytes);
    }
}

void Allocation::mark_written(Address first, size_t count) {
    if (count == bytes) is_all_written = true;
    if (is_all_written) return;
    const Flags flags(*this, first, count);
    memset(flags.first, 1, flags.count);
}

void Allocation::fill(Address first, uint8_t value, size_t count) {
    void* data = reinterpret_cast<void*>(first);
    // Dropped pages come back as zeros, and only if they are touched again.
    const bool can_drop = value == 0 && count == bytes && bytes > MARGIN_BYTES;
    if (!can_drop || madvise(data, bytes, MADV_DONTNEED) != 0) memset(data, value, count);
    mark_written(first, count);
}

void Allocation::copy_in(Address to, const Allocation& source, Address from, size_t count) {
    memcpy(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), count);
    const Flags old_flags(source, from, count), new_flags(*this, to, count);
    if (source.is_all_written || !old_flags.first_unwritten()) return mark_written(to, count);
    if (is_all_written) memset(is_written, 1, words_in(bytes));
    is_all_written = false;
    memmove(new_flags.first, old_flags.first, std::min(old_flags.count, new_flags.count));
}

Address allocate(Gpu& gpu, size_t bytes) {
    if (bytes > knobs().memory_bytes - gpu.used_bytes) return 0;
    const Layout layout(bytes);
    void* mapping = mmap(nullptr, layout.total, PROT_READ | PROT_WRITE, LAZY_MAPPING, -1, 0);
    if (mapping == MAP_FAILED) return 0;
    // Huge pages would make each scattered row cost megabytes.
    madvise(mapping, layout.total, MADV_NOHUGEPAGE);
    const Address start = reinterpret_cast<Address>(mapping);
    Allocation& allocation = allocations[start + MARGIN_BYTES];
    allocation.base = start + MARGIN_BYTES;
    allocation.bytes = bytes;
    allocation.is_written = reinterpret_cast<uint8_t*>(start + layout.is_written_at);
    allocation.history = reinterpret_cast<WordHistory*>(start + layout.history_at);
    allocation.gpu = &gpu;
    gpu.used_bytes += bytes;
    return allocation.base;
}

void release(Address base) {
    Allocation& allocation = allocation_holding(base, 1);
    if (allocation.base != base) fail(INVALID_VALUE, "bad free: the pointer is not the start of its allocation");
    void* mapping = reinterpret_cast<void*>(base - MARGIN_BYTES);
    mmap(mapping, Layout(allocation.bytes).total, PROT_NONE, LAZY_MAPPING | MAP_FIXED, -1, 0);
    allocation.is_freed = true;
    allocation.gpu->used_bytes -= allocation.bytes;
}

Allocation* allocation_near(Address address) {
    const auto next = allocations.upper_bound(address + MARGIN_BYTES);
    if (next == allocations.begin()) return nullptr;
    Allocation& allocation = std::prev(next)->second;
    return address - (allocation.base - MARGIN_BYTES) < Layout(allocation.bytes).total ? &allocation : nullptr;
}

Allocation& allocation_holding(Address first, size_t bytes) {
    Allocation* allocation = allocation_near(first);
    if (!allocation) {
        fail(ILLEGAL_ADDRESS, "host pointer used on the device, or a wild one: %#zx is in no allocation", first);
    }
    if (allocation->is_freed) fail(ILLEGAL_ADDRESS, "use after free: an allocation of %zu bytes", allocation->bytes);
    if (!allocation->holds(first, bytes)) {
        fail(ILLEGAL_ADDRESS, "out-of-bounds global access: %zu bytes at offset %td of %zu", bytes,
             ptrdiff_t(first - allocation->base), allocation->bytes);
    }
    return *allocation;
}

}  // namespace stand_in
