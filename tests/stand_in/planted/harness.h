// What the cases share. A call that fails ends the program with status 1, a wrong result with 2.
#pragma once

#include <string>
#include <vector>

#include "../driver/api.h"

namespace stand_in {

using Floats = std::vector<float>;

// A global of this type adds a case to the program.
struct Case {
    Case(const char* name, void (*run)(bool is_buggy));
};

#define CASE(name)                       \
    void name(bool);                     \
    const Case name##_case(#name, name); \
    void name([[maybe_unused]] bool is_buggy)

// As in `kernels.cu`.
struct Args {
    Address out, in;
    unsigned long long count;
    unsigned is_buggy;
};

struct Shape {
    unsigned blocks = 1, threads = 64, shared_bytes = 0;
    size_t parameter_bytes = sizeof(Args);
};

extern Handle context, main_stream;

void check(Result result);
void check(int library_status);
void expect(bool is_right);

Handle new_stream();
Handle record(Handle stream);
void wait_for(Handle stream);
void begin_capture();
Handle end_capture();

Floats counting(size_t count, float first = 0, float step = 1);
float* pinned(const Floats& values);
Address uninitialised(size_t floats);
Address upload(const Floats& values);
Floats download(Address from, size_t floats);

Handle load_module(const std::string& source);
Handle kernels();
Handle kernel(const char* name);
Result try_launch(const char* name, Args args, Shape shape = {}, Handle stream = main_stream);
void launch(const char* name, Args args, Shape shape = {}, Handle stream = main_stream);

}  // namespace stand_in
