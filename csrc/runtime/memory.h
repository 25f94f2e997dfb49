// Memory that starts on a cache line.
#pragma once

#include <cstdlib>
#include <memory>

#include "runtime/problem.h"

namespace headwise {

class Memory {
public:
    Memory() = default;
    explicit Memory(Index bytes);

    Index bytes() const { return bytes_; }
    template <class T>
    T* as() const {
        return static_cast<T*>(start_.get());
    }

private:
    std::unique_ptr<void, decltype(&std::free)> start_{nullptr, std::free};
    Index bytes_ = 0;
};

}  // namespace headwise
