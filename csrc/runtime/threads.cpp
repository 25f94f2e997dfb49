#include "runtime/threads.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <new>
#include <stdexcept>
#include <thread>
#include <vector>

#include "runtime/memory.h"

namespace headwise {

class Queue {
public:
    Index items, grain, threads;
    Index least = lesser(3, ceil_div(items, 2 * threads));  // fewer would seldom repay fetching what they share
    alignas(64) std::atomic<Index> next{0};
};

class Shares {
public:
    struct alignas(64) Share {
        std::atomic<Index> next;
        Index end;
        Index finished;  // how many shares its owner has found empty, starting with its own
    };
    Share* shares;
    Index count;
};

namespace {

using Callback = void (*)(std::int64_t begin, std::int64_t end, void* context);
std::int32_t (*torch_parallel_for)(std::int64_t begin, std::int64_t end, std::int64_t grain, Callback, void*) = nullptr;
std::int32_t (*torch_get_num_threads)(std::uint32_t* count) = nullptr;
void (*check_interrupts)() = nullptr;

constexpr double kCheckSeconds = 0.1;  // a check has to wait for Python's lock

double seconds() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// Waking a thread costs about as long as this many multiply-adds take.
constexpr double kWorkPerThread = 1e5;
constexpr Index kAlwaysKept = Index{4} << 20, kLargestKept = Index{64} << 20;
constexpr Index kMostIdleCalls = 16;

// Scratch objects nest, and ask for the same sizes in the same order call after call: a stack of buffers fits that.
struct Buffers {
    struct Buffer {
        Memory memory;
        Index last_needed = 0;  // the last call that used half of it
    };
    std::vector<Buffer> stack;
    std::size_t in_use = 0;
    Index calls = 0;
};
thread_local Buffers buffers;
thread_local bool is_in_shared_job = false;

// Spins for about as long as a small job takes. After that the awaited thread may have no core, so this gives up its
// own.
template <class Condition>
void wait_until(Condition holds) {
    constexpr int kMostSpins = 1000;
    for (int spins = 0; !holds(); spins += spins < kMostSpins) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");
#endif
        if (spins == kMostSpins) std::this_thread::yield();
    }
}

struct Job {
    void (*run)(const void* context, Index thread);
    const void* context;
};

template <class Run>
Job job_of(const Run& run) {
    return {[](const void* context, Index thread) { (*static_cast<const Run*>(context))(thread); }, &run};
}

// The leader takes whatever the helpers leave of a job, and waits only for those that have joined it. So no helper
// needs to be running.
class alignas(64) Team {
public:
    explicit Team(Index threads) : size(threads) {}

    void share(Index threads, Job job) {
        job_ = job, threads_ = threads;
        const Index round = round_.load(std::memory_order_relaxed);
        round_.store(round + 1, std::memory_order_release);
        job.run(job.context, 0);
        round_ = round + 2;
        wait_until([&] { return joined_ == 0; });
    }

    void help(Index thread) {
        for (Index round = 0;;) {
            const Index done = round;
            wait_until([&] { return (round = round_.load(std::memory_order_relaxed)) != done && round % 2; });
            if (round == kDismissed) return;
            ++joined_;
            if (round_ == round && thread < threads_) job_.run(job_.context, thread);
            joined_.fetch_sub(1, std::memory_order_release);
        }
    }

    void dismiss() { round_ = kDismissed; }

    const Index size;

private:
    static constexpr Index kDismissed = -1;
    std::atomic<Index> round_{0}, joined_{0};  // a round is odd while its job is open
    Job job_{};
    Index threads_ = 0;
};
thread_local Team* team = nullptr;  // that this thread leads

void run_on_pool(Index threads, Job job) {
    const Callback callback = [](Index thread, Index, void* context) {
        const Job& job = *static_cast<Job*>(context);
        job.run(job.context, thread);
    };
    if (torch_parallel_for(0, threads, 1, callback, &job) != 0)
        throw std::runtime_error("PyTorch could not start its threads");
}

// Calls run(thread) on each thread that comes in time, and throws again what one of them threw.
template <class Run>
void fork_and_join(Index threads, Run run) {
    if (threads <= 1) return run(0);
    std::exception_ptr failure;
    std::atomic<bool> failed{false};
    const auto guarded = [&](Index thread) {
        is_in_shared_job = true;
        try {
            run(thread);
        } catch (...) {
            if (!failed.exchange(true)) failure = std::current_exception();
        }
        is_in_shared_job = false;
    };
    team ? team->share(threads, job_of(guarded)) : run_on_pool(threads, job_of(guarded));
    if (failure) std::rethrow_exception(failure);
}

}  // namespace

void borrow_threads(std::uintptr_t parallel_for, std::uintptr_t get_num_threads) {
    torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
    torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(get_num_threads);
}

Index threads_for(double work) {
    if (work < 2 * kWorkPerThread || is_in_shared_job || !torch_parallel_for) return 1;
    std::uint32_t count = team ? std::uint32_t(team->size) : 1;
    if (!team && torch_get_num_threads(&count) != 0) return 1;
    return work < count * kWorkPerThread ? Index(work / kWorkPerThread) : count;
}

void run_with_team(Index threads, void (*lead)(const void*), const void* context) {
    if (threads <= 1 || team) return lead(context);
    Team mine(threads);
    std::exception_ptr failure;
    const auto run = [&](Index thread) {
        if (thread > 0) return mine.help(thread);
        team = &mine;
        try {
            lead(context);
        } catch (...) {
            failure = std::current_exception();
        }
        team = nullptr;
        mine.dismiss();
    };
    run_on_pool(threads, job_of(run));
    if (failure) std::rethrow_exception(failure);
}

void use_interrupts(void (*check)()) { check_interrupts = check; }

Interrupts::Interrupts() : next_check_(seconds() + kCheckSeconds) {}

void Interrupts::check() {
    // A signal's handler may use PyTorch's threads, so they must be free.
    if (team || !check_interrupts || seconds() < next_check_) return;
    check_interrupts();
    next_check_ = seconds() + kCheckSeconds;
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
    fork_and_join(queue.threads, [&](Index) { job(context, queue); });
}

Span claim(Shares& all, Index thread) {
    for (Index& finished = all.shares[thread].finished; finished < all.count; ++finished) {
        Shares::Share& share = all.shares[(thread + finished) % all.count];
        if (share.next.load(std::memory_order_relaxed) >= share.end) continue;
        if (const Index item = share.next.fetch_add(1, std::memory_order_relaxed); item < share.end)
            return {item, share.end};
    }
    return {0, 0};
}

void run_shares(Index items, Index threads, void (*job)(const void*, Shares&, Index), const void* context) {
    if (items == 0) return;
    constexpr Index kMostShares = 256;
    Shares::Share each[kMostShares];
    Shares all{each, lesser(lesser(threads, items), kMostShares)};
    for (Index i = 0; i < all.count; ++i)
        new (each + i) Shares::Share{{i * items / all.count}, (i + 1) * items / all.count, 0};
    fork_and_join(all.count, [&](Index thread) { job(context, all, thread); });
}

void* Scratch::take_bytes(Index bytes) {
    Buffers& mine = buffers;
    if (mine.in_use == mine.stack.size()) mine.stack.emplace_back();
    Buffers::Buffer& buffer = mine.stack[mine.in_use];
#ifdef HEADWISE_SANITIZE
    buffer = {};  // a larger buffer from an earlier call would hide an overrun
#endif
    if (buffer.memory.bytes() < greater(bytes, 1)) {
        buffer = {};
        buffer.memory = Memory(bytes);
    }
    if (2 * bytes >= buffer.memory.bytes()) buffer.last_needed = mine.calls;
    ++mine.in_use, ++taken_;
    return buffer.memory.as<void>();
}

Scratch::~Scratch() {
    Buffers& mine = buffers;
    if (taken_ == 0 || (mine.in_use -= taken_) > 0) return;
    ++mine.calls;
    for (Buffers::Buffer& buffer : mine.stack) {
        const bool is_idle = mine.calls - buffer.last_needed > kMostIdleCalls;
        if (buffer.memory.bytes() > (is_idle ? kAlwaysKept : kLargestKept)) buffer = {};
    }
}

}  // namespace headwise
