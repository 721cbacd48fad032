// The calls that load modules and launch their kernels.

#include <dlfcn.h>

#include "compile.h"
#include "device.h"
#include "knobs.h"
#include "launch.h"
#include "queue.h"

namespace stand_in {
namespace {

// Its library stays loaded, since tests load the same modules again and again.
struct Module {
    void* library;
    std::map<std::string, Handle> functions;
};

struct Function {
    std::string name;
    const StandInEntry* entry;
    size_t max_shared_bytes = DEFAULT_SHARED_BYTES;
};

Handles<Module> modules{"module"};
Handles<Function> functions{"function"};

std::vector<char> parameter_from(void** parameters, void** extra) {
    if (parameters || !extra) fail(NOT_SUPPORTED, "unsupported: parameters must come as one buffer in `extra`");
    const char* buffer = nullptr;
    const size_t* bytes = nullptr;
    for (; reinterpret_cast<uintptr_t>(extra[0]) != PARAM_END; extra += 2) {
        const auto key = reinterpret_cast<uintptr_t>(extra[0]);
        if (key == PARAM_BUFFER_POINTER) buffer = static_cast<const char*>(extra[1]);
        if (key == PARAM_BUFFER_SIZE) bytes = static_cast<const size_t*>(extra[1]);
    }
    if (!buffer || !bytes) fail(INVALID_VALUE, "bad launch: `extra` lacks the buffer or its size");
    return {buffer, buffer + *bytes};
}

void validate(const Launch& launch, const Function& function) {
    const char* name = function.name.c_str();
    const unsigned max_threads = std::min(launch.entry->max_threads, MAX_BLOCK_THREADS);
    if (launch.blocks == 0 || launch.blocks > INT32_MAX) {
        fail(INVALID_VALUE, "bad launch: a grid of %u blocks for kernel %s", launch.blocks, name);
    }
    if (launch.threads == 0 || launch.threads > max_threads) {
        fail(INVALID_VALUE, "bad launch: a block of %u threads for kernel %s, which takes 1 to %u", launch.threads,
             name, max_threads);
    }
    if (launch.shared_bytes > function.max_shared_bytes) {
        fail(INVALID_VALUE, "bad launch: %zu bytes of shared memory for kernel %s, which may have %zu",
             launch.shared_bytes, name, function.max_shared_bytes);
    }
    if (launch.parameter.size() != launch.entry->parameter_bytes) {
        fail(INVALID_VALUE, "bad launch: a parameter of %zu bytes for kernel %s, which takes %zu",
             launch.parameter.size(), name, launch.entry->parameter_bytes);
    }
}

}  // namespace

Result cuModuleLoadData(Handle* module, const void* image) {
    if (const Result result = context_call(__func__, [] { return SUCCESS; })) return result;
    try {
        // Outside the lock, so that other threads go on while the compiler runs.
        void* library = load_source(static_cast<const char*>(image));
        return context_call(__func__, [&] {
            *module = modules.add({library, {}});
            return SUCCESS;
        });
    } catch (const Fault& fault) {
        return context_call(__func__, [&]() -> Result { throw fault; });
    }
}

Result cuModuleUnload(Handle module) {
    return context_call(__func__, [&] {
        drain();
        for (const auto& [name, function] : modules[module].functions) functions.remove(function);
        return modules.remove(module);
    });
}

Result cuModuleGetFunction(Handle* function, Handle handle, const char* name) {
    return context_call(__func__, [&] {
        Module& module = modules[handle];
        const void* entry = dlsym(module.library, (std::string("stand_in_entry_") + name).c_str());
        if (!entry) return NOT_FOUND;
        Handle& known = module.functions[name];
        if (!known) known = functions.add({name, static_cast<const StandInEntry*>(entry)});
        *function = known;
        return SUCCESS;
    });
}

Result cuFuncSetAttribute(Handle function, int attribute, int value) {
    return context_call(__func__, [&] {
        if (attribute != MAX_DYNAMIC_SHARED_ATTRIBUTE) fail(NOT_SUPPORTED, "unsupported: attribute %d", attribute);
        if (size_t(value) > MAX_SHARED_BYTES) return INVALID_VALUE;
        functions[function].max_shared_bytes = value;
        return SUCCESS;
    });
}

Result cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Handle handle, int threads, size_t shared_bytes) {
    constexpr size_t BLOCKS_PER_SM = 32, WARPS_PER_SM = 64, RESERVED_BYTES = SHARED_BYTES_PER_SM - MAX_SHARED_BYTES;
    return context_call(__func__, [&] {
        const Function& function = functions[handle];
        if (threads <= 0) return INVALID_VALUE;
        const size_t by_warps = WARPS_PER_SM / ((threads + WARP_LANES - 1) / WARP_LANES);
        const size_t by_shared = SHARED_BYTES_PER_SM / (shared_bytes + RESERVED_BYTES);
        const bool fits = unsigned(threads) <= function.entry->max_threads && shared_bytes <= function.max_shared_bytes;
        *blocks = fits ? std::min({BLOCKS_PER_SM, by_warps, by_shared}) : 0;
        return SUCCESS;
    });
}

Result cuLaunchKernel(Handle handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                      unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream, void** parameters,
                      void** extra) {
    return context_call(__func__, [&] {
        const Function& function = functions[handle];
        if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1) {
            fail(NOT_SUPPORTED, "unsupported: grids and blocks must have one dimension");
        }
        const Launch launch = {function.entry, grid_x, block_x, shared_bytes, parameter_from(parameters, extra)};
        validate(launch, function);
        plant_fault(function.name);
        if (is_set_to("STAND_IN_SKIP", function.name)) return SUCCESS;
        const auto run = [=](const Execution& execution) {
            if (!functions.live.count(handle)) fail(INVALID_HANDLE, "use after free: the module was unloaded");
            run_launch(launch, execution);
        };
        trace().kernel_launches += !streams[stream].capture;
        return submit(streams[stream], {Work::KERNEL, "kernel " + function.name, run});
    });
}

}  // namespace stand_in
