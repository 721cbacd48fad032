// Usage: planted KERNELS.cu CASE buggy|mended

#include "harness.h"

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <sstream>

namespace stand_in {
namespace {

const char* kernels_path;

std::map<std::string, void (*)(bool)>& cases() {
    static std::map<std::string, void (*)(bool)> by_name;
    return by_name;
}

void run_case(const char* name, bool is_buggy) {
    check(cuInit(0));
    int count;
    check(cuDeviceGetCount(&count));
    check(cuDevicePrimaryCtxRetain(&context, count - 1));
    check(cuCtxSetCurrent(context));
    main_stream = new_stream();
    cases().at(name)(is_buggy);
}

}  // namespace

Handle context, main_stream;

Case::Case(const char* name, void (*run)(bool)) { cases()[name] = run; }

void check(Result result) {
    if (result == SUCCESS) return;
    const char* text;
    cuGetErrorString(result, &text);
    puts(text);
    exit(1);
}

// A fault is sticky, so any driver call tells what it was.
void check(int library_status) {
    if (library_status == 0) return;
    check(cuInit(0));
    exit(1);
}

void expect(bool is_right) {
    if (is_right) return;
    puts("wrong result");
    exit(2);
}

Handle new_stream() {
    Handle stream;
    check(cuStreamCreate(&stream, 1));
    return stream;
}

Handle record(Handle stream) {
    Handle event;
    check(cuEventCreate(&event, 0));
    check(cuEventRecord(event, stream));
    return event;
}

void wait_for(Handle stream) {
    const Handle event = record(stream);
    Result result = NOT_READY;
    for (int poll = 0; poll < 100 && result == NOT_READY; ++poll) result = cuEventQuery(event);
    check(result);
    check(cuEventDestroy_v2(event));
}

void begin_capture() { check(cuStreamBeginCapture_v2(main_stream, CAPTURE_THREAD_LOCAL)); }

Handle end_capture() {
    Handle graph, executable;
    check(cuStreamEndCapture(main_stream, &graph));
    check(cuGraphInstantiateWithFlags(&executable, graph, 0));
    check(cuGraphDestroy(graph));
    return executable;
}

Floats counting(size_t count, float first, float step) {
    Floats values(count);
    for (size_t at = 0; at < count; ++at) values[at] = first + step * at;
    return values;
}

float* pinned(const Floats& values) {
    void* buffer;
    check(cuMemHostAlloc(&buffer, values.size() * sizeof(float), 0));
    std::copy(values.begin(), values.end(), static_cast<float*>(buffer));
    return static_cast<float*>(buffer);
}

Address uninitialised(size_t floats) {
    Address address;
    check(cuMemAlloc_v2(&address, floats * sizeof(float)));
    return address;
}

Address upload(const Floats& values) {
    const Address address = uninitialised(values.size());
    check(cuMemcpyHtoDAsync_v2(address, pinned(values), values.size() * sizeof(float), main_stream));
    wait_for(main_stream);
    return address;
}

Floats download(Address from, size_t floats) {
    float* buffer = pinned(Floats(floats));
    check(cuMemcpyDtoHAsync_v2(buffer, from, floats * sizeof(float), main_stream));
    wait_for(main_stream);
    const Floats values(buffer, buffer + floats);
    check(cuMemFreeHost(buffer));
    return values;
}

Handle load_module(const std::string& source) {
    const char* options[] = {"--std=c++17", "--gpu-architecture=sm_90"};
    Program* program;
    check(nvrtcCreateProgram(&program, source.c_str(), "planted.cu", 0, nullptr, nullptr));
    expect(nvrtcCompileProgram(program, 2, options) == 0);
    size_t bytes;
    check(nvrtcGetCUBINSize(program, &bytes));
    std::vector<char> cubin(bytes);
    check(nvrtcGetCUBIN(program, cubin.data()));
    check(nvrtcDestroyProgram(&program));
    Handle module;
    check(cuModuleLoadData(&module, cubin.data()));
    return module;
}

Handle kernels() {
    static const Handle module = [] {
        std::ostringstream source;
        source << std::ifstream(kernels_path).rdbuf();
        return load_module(source.str());
    }();
    return module;
}

Handle kernel(const char* name) {
    Handle function;
    check(cuModuleGetFunction(&function, kernels(), name));
    return function;
}

Result try_launch(const char* name, Args args, Shape shape, Handle stream) {
    const auto key = [](uintptr_t number) { return reinterpret_cast<void*>(number); };
    void* extra[] = {key(PARAM_BUFFER_POINTER), &args, key(PARAM_BUFFER_SIZE), &shape.parameter_bytes, key(PARAM_END)};
    return cuLaunchKernel(kernel(name), shape.blocks, 1, 1, shape.threads, 1, 1, shape.shared_bytes, stream, nullptr,
                          extra);
}

void launch(const char* name, Args args, Shape shape, Handle stream) { check(try_launch(name, args, shape, stream)); }

}  // namespace stand_in

int main(int count, char** arguments) {
    if (count != 4) return 3;
    stand_in::kernels_path = arguments[1];
    stand_in::run_case(arguments[2], std::string(arguments[3]) == "buggy");
}
