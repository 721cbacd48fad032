#include "fiber.h"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "fault.h"

namespace stand_in {
namespace {

// Stacks that all ended at the same offset in a page would compete for the same cache sets.
size_t stagger_bytes(Address stack) { return stack / STACK_BYTES % 64 * 64; }

[[noreturn, gnu::noinline]] void start_on(char* stack, void (*main)()) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = STACK_BYTES - stagger_bytes(reinterpret_cast<Address>(stack));
    context.uc_link = nullptr;
    makecontext(&context, main, 0);
    setcontext(&context);
    abort();
}

}  // namespace

void Fiber::reset(void (*main)()) {
    pending_main = main;
    if (stack_base) return;
    void* stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack == MAP_FAILED) fail(OUT_OF_MEMORY, "no room for a thread's stack");
    mprotect(stack, getpagesize(), PROT_NONE);
    stack_base = static_cast<char*>(stack);
}

// The two builtins must not meet in one function.
[[gnu::noipa]] void Fiber::resume() {
    if (pending_main) start_on(stack_base, std::exchange(pending_main, nullptr));
    __builtin_longjmp(saved, 1);
}

[[gnu::noipa]] void Fiber::enter(Fiber& from) {
    if (__builtin_setjmp(from.saved) == 0) resume();
}

}  // namespace stand_in
