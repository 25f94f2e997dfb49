// A hash of every byte of an array, at the speed of memory.
#pragma once

#include "runtime/problem.h"

namespace headwise {

// Of the memory from the array's first element to its last. Strides must not be negative.
std::uint64_t digest(const View& array);

}  // namespace headwise
