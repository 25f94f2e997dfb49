// Work is shared among PyTorch's own threads, so the core links no threading runtime and obeys torch.set_num_threads.
#pragma once

#include "runtime/problem.h"

namespace headwise {

// The addresses of torch_parallel_for and torch_get_num_threads. Until they are given, the caller does all the work.
void borrow_threads(std::uintptr_t parallel_for, std::uintptr_t get_num_threads);

// How many threads are worth waking for this many multiply-adds. Within a job that threads already share, one.
Index threads_for(double work);

// Runs lead(context) on this thread, while the others stand by for the jobs that it shares out. That costs far less
// than waking them for each job.
void run_with_team(Index threads, void (*lead)(const void* context), const void* context);

template <class Lead>
void with_team(double work, const Lead& lead) {
    run_with_team(threads_for(work), [](const void* context) { (*static_cast<const Lead*>(context))(); }, &lead);
}

// Python gives a function that throws if Ctrl-C has been pressed.
void use_interrupts(void (*check)());

// Hears Ctrl-C during one long call, between its teams.
class Interrupts {
public:
    Interrupts();
    void check();

private:
    double next_check_;
};

class Queue;
// The next items to do, or an empty span when none is left.
Span claim(Queue& queue);
// Items go best in whole runs of `grain`, which are split only as the work runs out.
void run_jobs(Index items, Index grain, Index threads, void (*job)(const void* context, Queue& queue),
              const void* context);

class Shares;
// The next item of this thread's share, or of another's once its own is done. The span runs on to that share's end.
Span claim(Shares& shares, Index thread);
void run_shares(Index items, Index threads, void (*job)(const void* context, Shares& shares, Index thread),
                const void* context);

// Aligned memory that lasts as long as this object. A thread reuses it from call to call, and frees a large buffer
// that several calls in a row have had little use for.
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

template <class Visit>
void for_each_run_of(Index items, Index grain, Index threads, const Visit& visit) {
    for_each_span<const Visit&>(visit, items, grain, threads);
}

// As for_each_item, but each thread starts on a fixed share, so it can fetch what comes next and finds what it left in
// its cache. It builds one Worker(plan, thread), and calls it with each item and whether that ends a share.
template <class Worker, class Plan>
void for_each_in_shares(const Plan& plan, Index items, Index threads) {
    const auto job = [](const void* context, Shares& shares, Index thread) {
        Worker worker(*static_cast<const Plan*>(context), thread);
        for (Span left; !(left = claim(shares, thread)).empty();) worker(left.begin, left.size() == 1);
    };
    run_shares(items, threads, job, &plan);
}

template <class Visit>
void for_each_index(Index items, Index threads, const Visit& visit) {
    struct Worker {
        const Visit& visit;
        Worker(const Visit& shared, Index) : visit(shared) {}
        void operator()(Index item, bool) const { visit(item); }
    };
    for_each_in_shares<Worker>(visit, items, threads);
}

}  // namespace headwise
