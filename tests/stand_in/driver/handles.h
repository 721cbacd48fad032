// Handles are numbers that are never used twice, so a stale one is always noticed.
#pragma once

#include <map>

#include "fault.h"

namespace stand_in {

Handle new_handle();

template <class T>
struct Handles {
    const char* kind;
    std::map<Handle, T>& live = immortal<std::map<Handle, T>>();

    Handle add(T value) { return live.emplace(new_handle(), std::move(value)).first->first; }

    T& operator[](Handle handle) {
        const auto found = live.find(handle);
        if (found == live.end()) fail(INVALID_HANDLE, "invalid handle: the %s is null or was destroyed", kind);
        return found->second;
    }

    Result remove(Handle handle) {
        (*this)[handle];
        live.erase(handle);
        return SUCCESS;
    }
};

}  // namespace stand_in
