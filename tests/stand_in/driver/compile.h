// Turns CUDA source into an instrumented shared library, once for all processes.
#pragma once

#include <string>

namespace stand_in {

// Returns the library's `dlopen` handle. It needs no lock; a compile error is thrown as a fault.
void* load_source(const std::string& source);

}  // namespace stand_in
