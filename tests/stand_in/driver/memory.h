// Device memory, and the shadow that remembers what happened to each word of it.
#pragma once

#include "clock.h"
#include "device.h"

namespace stand_in {

constexpr size_t WORD_BYTES = 4;

// Unused addresses on both sides of an allocation, so that an overrun does not land in the next.
constexpr size_t MARGIN_BYTES = 1 << 16;

// Which thread of a kernel made an access, and when. See `access.cpp`.
using Stamp = uint64_t;

struct WordHistory {
    Stamp write, read, atomic;
};

enum class Use { READ, WRITE };

struct Allocation {
    Address base = 0;
    size_t bytes = 0;
    // One of each per word, in pages that cost nothing until they are touched.
    uint8_t* is_written = nullptr;
    WordHistory* history = nullptr;
    bool is_all_written = false;
    bool is_freed = false;
    Gpu* gpu = nullptr;
    WorkId last_write;
    std::vector<WorkId> last_reads;

    bool holds(Address first, size_t count) const { return first - base < bytes && count <= base + bytes - first; }

    // Fails unless every earlier use that conflicts with this one is in the execution's past.
    void order(Use use, const Execution& execution);
    void require_written(Address first, size_t count) const;
    void mark_written(Address first, size_t count);
    void fill(Address first, uint8_t value, size_t count);
    // Unwritten words stay so in their new place.
    void copy_in(Address to, const Allocation& source, Address from, size_t count);
};

// Returns 0 if there is no room.
Address allocate(Gpu& gpu, size_t bytes);
void release(Address base);

// The allocation, live or freed, that has the address in it or in its margins.
Allocation* allocation_near(Address address);

// The live allocation that holds the whole range; anything else is a fault.
Allocation& allocation_holding(Address first, size_t bytes);

}  // namespace stand_in
