// Memory that starts on a cache line.
#pragma once

#include <memory>

#include "runtime/problem.h"

namespace headwise {

class Memory {
public:
    Memory() = default;
    explicit Memory(Index bytes);
    // For weights. Each call reads all of them, and on small pages their addresses alone would overflow the TLB.
    static Memory on_huge_pages(Index bytes);

    Index bytes() const { return start_ ? start_.get_deleter().bytes : 0; }
    template <class T>
    T* as() const {
        return static_cast<T*>(start_.get());
    }

private:
    struct Release {
        Index bytes;
        bool is_mapped;
        void operator()(void* start) const;
    };
    std::unique_ptr<void, Release> start_{nullptr, Release{}};
};

}  // namespace headwise
