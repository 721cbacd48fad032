// A stack that can be left and resumed. Only its first start costs a system call.
#pragma once

#include "api.h"

namespace stand_in {

constexpr size_t STACK_BYTES = 256 * 1024;

class Fiber {
public:
    // Leaves `from`, which must be what is running, until something switches back to it.
    void enter(Fiber& from);

    // The next `enter` starts `main`, which must never return. Whatever ran before is abandoned.
    void reset(void (*main)());

    Address stack() const { return reinterpret_cast<Address>(stack_base); }

private:
    [[noreturn]] void resume();

    void* saved[5] = {};
    void (*pending_main)() = nullptr;
    char* stack_base = nullptr;
};

}  // namespace stand_in
