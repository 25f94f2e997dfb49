#include "runtime/threads.h"

#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

namespace headwise {

class Queue {
public:
    Index items, grain, threads;
    Index least = lesser(3, ceil_div(items, 2 * threads));  // fewer would seldom repay fetching what they share
    alignas(64) std::atomic<Index> next{0};
};

namespace {

using Callback = void (*)(std::int64_t begin, std::int64_t end, void* context);
std::int32_t (*torch_parallel_for)(std::int64_t begin, std::int64_t end, std::int64_t grain, Callback, void*) = nullptr;
std::int32_t (*torch_get_num_threads)(std::uint32_t* count) = nullptr;

// Waking a thread costs about as long as this many multiply-adds take.
constexpr double kWorkPerThread = 1e5;
constexpr Index kCacheLine = 64;
constexpr Index kLargestKept = Index{4} << 20;

// Scratch objects nest, and ask for the same sizes in the same order call after call: a stack of buffers fits that.
struct Buffers {
    struct Buffer {
        std::unique_ptr<void, decltype(&std::free)> memory{nullptr, std::free};
        Index bytes = 0;
    };
    std::vector<Buffer> stack;
    std::size_t in_use = 0;
};
thread_local Buffers buffers;

}  // namespace

void borrow_threads(std::uintptr_t parallel_for, std::uintptr_t get_num_threads) {
    torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
    torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(get_num_threads);
}

Index threads_for(double work) {
    std::uint32_t count = 1;
    if (work < 2 * kWorkPerThread || !torch_parallel_for || torch_get_num_threads(&count) != 0) return 1;
    return work < count * kWorkPerThread ? Index(work / kWorkPerThread) : count;
}

// Claims shrink as the work runs out: few trips to the shared counter, yet the threads finish together.
Span claim(Queue& queue) {
    const Index left = queue.items - queue.next.load(std::memory_order_relaxed);
    const Index share = queue.threads <= 1 ? left : left / (3 * queue.threads), grain = queue.grain;
    const Index count = share >= grain ? share / grain * grain : greater(share, lesser(grain, queue.least));
    const Index begin = queue.next.fetch_add(count, std::memory_order_relaxed);
    return {begin, lesser(begin + count, queue.items)};
}

void run_jobs(Index items, Index grain, Index threads, void (*job)(const void*, Queue&), const void* context) {
    if (items == 0) return;
    Queue queue{items, grain, lesser(threads, items)};
    if (queue.threads <= 1) return job(context, queue);

    std::exception_ptr failure;
    std::atomic<bool> failed{false};
    auto guarded = [&] {
        try {
            job(context, queue);
        } catch (...) {
            if (!failed.exchange(true)) failure = std::current_exception();
        }
    };
    const Callback callback = [](std::int64_t, std::int64_t, void* f) { (*static_cast<decltype(guarded)*>(f))(); };
    if (torch_parallel_for(0, queue.threads, 1, callback, &guarded) != 0)
        throw std::runtime_error("PyTorch could not start its threads");
    if (failure) std::rethrow_exception(failure);
}

void* Scratch::take_bytes(Index bytes) {
    Buffers& mine = buffers;
    if (mine.in_use == mine.stack.size()) mine.stack.emplace_back();
    Buffers::Buffer& buffer = mine.stack[mine.in_use];
    bytes = greater(1, ceil_div(bytes, kCacheLine)) * kCacheLine;
#ifdef HEADWISE_SANITIZE
    buffer = {};  // a larger buffer from an earlier call would hide an overrun
#endif
    if (buffer.bytes < bytes) {
        buffer = {};
        buffer.memory.reset(std::aligned_alloc(kCacheLine, bytes));
        if (!buffer.memory) throw std::bad_alloc();
        buffer.bytes = bytes;
    }
    ++mine.in_use, ++taken_;
    return buffer.memory.get();
}

Scratch::~Scratch() {
    Buffers& mine = buffers;
    for (; taken_ > 0; --taken_)
        if (Buffers::Buffer& buffer = mine.stack[--mine.in_use]; buffer.bytes > kLargestKept) buffer = {};
}

}  // namespace headwise
