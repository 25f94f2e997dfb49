#include "runtime/memory.h"

#include <new>

namespace headwise {

Memory::Memory(Index bytes) {
    constexpr Index kCacheLine = 64;
    bytes_ = greater(1, ceil_div(bytes, kCacheLine)) * kCacheLine;
    start_.reset(std::aligned_alloc(kCacheLine, bytes_));
    if (!start_) throw std::bad_alloc();
}

}  // namespace headwise
