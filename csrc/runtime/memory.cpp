#include "runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <new>

namespace headwise {
namespace {

Index rounded_up(Index bytes, Index unit) { return ceil_div(bytes, unit) * unit; }

}  // namespace

Memory::Memory(Index bytes) {
    constexpr Index kCacheLine = 64;
    bytes = rounded_up(greater(bytes, 1), kCacheLine);
    start_ = {std::aligned_alloc(kCacheLine, bytes), Release{bytes, false}};
    if (!start_) throw std::bad_alloc();
}

// Most matrices are smaller than a huge page, so they are cut one after another from a long mapping. Each unmaps its
// own piece, and what is not yet cut takes addresses but no memory.
Memory Memory::on_huge_pages(Index bytes) {
#if defined(MADV_HUGEPAGE) && !defined(HEADWISE_SANITIZE)
    constexpr Index kSmallest = Index{64} << 10, kMapping = Index{64} << 20;
    static std::mutex mutex;
    static char* next = nullptr;
    static Index left = 0;
    if (bytes >= kSmallest) {
        const std::lock_guard<std::mutex> lock(mutex);
        bytes = rounded_up(bytes, sysconf(_SC_PAGESIZE));
        if (bytes > left) {
            const Index size = greater(bytes, kMapping);
            void* fresh = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            if (fresh == MAP_FAILED) throw std::bad_alloc();
            madvise(fresh, size, MADV_HUGEPAGE);
            if (left > 0) munmap(next, left);
            next = static_cast<char*>(fresh), left = size;
        }
        Memory piece;
        piece.start_ = {next, Release{bytes, true}};
        next += bytes, left -= bytes;
        return piece;
    }
#endif
    return Memory(bytes);
}

void Memory::Release::operator()(void* start) const {
    if (is_mapped)
        munmap(start, bytes);
    else
        std::free(start);
}

}  // namespace headwise
