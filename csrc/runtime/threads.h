// Work is shared among PyTorch's own threads, so the core links no threading runtime and obeys torch.set_num_threads.
#pragma once

#include "runtime/problem.h"

namespace headwise {

// The addresses of torch_parallel_for and torch_get_num_threads. Until they are given, the caller does all the work.
void borrow_threads(std::uintptr_t parallel_for, std::uintptr_t get_num_threads);

// How many threads are worth waking for this many multiply-adds.
Index threads_for(double work);

class Queue;
// The next items to do, or an empty span when none is left.
Span claim(Queue& queue);
// Items go best in whole runs of `grain`, which are split only as the work runs out.
void run_jobs(Index items, Index grain, Index threads, void (*job)(const void* context, Queue& queue),
              const void* context);

// Aligned memory that lasts as long as this object. A thread reuses it from call to call.
class Scratch {
public:
    Scratch() = default;
    Scratch(const Scratch&) = delete;
    ~Scratch();

    template <class T = float>
    HW_INLINE T* take(Index count) {
        return static_cast<T*>(take_bytes(count * Index(sizeof(T))));
    }

private:
    void* take_bytes(Index bytes);
    Index taken_ = 0;
};

// Each thread builds one Worker(plan), and calls it with the spans of items that it claims.
template <class Worker, class Plan>
void for_each_span(const Plan& plan, Index items, Index grain, Index threads) {
    const auto job = [](const void* context, Queue& queue) {
        Worker worker(*static_cast<const Plan*>(context));
        for (Span mine; !(mine = claim(queue)).empty();) worker(mine);
    };
    run_jobs(items, grain, threads, job, &plan);
}

template <class Worker, class Plan>
void for_each_item(const Plan& plan, Index items, Index threads, Index grain = 1) {
    struct OneByOne {
        Worker worker;
        explicit OneByOne(const Plan& shared) : worker(shared) {}
        void operator()(Span mine) {
            for (Index item = mine.begin; item < mine.end; ++item) worker(item);
        }
    };
    for_each_span<OneByOne>(plan, items, grain, threads);
}

}  // namespace headwise
