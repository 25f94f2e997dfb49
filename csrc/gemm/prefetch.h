// Fetches the rows that come next while the multipliers are busy. The hardware does not follow rows that lie pages
// apart, and asking for even a few rows at once stalls the loads behind them; so products ask from their inner loops.
// They ask for the second-level cache, which can wait on many more lines at once than the first.
#pragma once

#include "simd/rows.h"

namespace headwise::HEADWISE_ISA {

constexpr Index kCacheLine = 64;

// Asks for a few short rows all at once, and leaves the nearest cache to the rows in use.
HW_INLINE void prefetch(const Slice& slice) {
    slice.typed([&](const auto* row, Index down, auto across) HW_LAMBDA {
        for (Index i = 0, rows = slice.rows.size(), width = slice.columns.size(); i < rows; ++i, row += down)
            for (Index d = 0; d < width; d += kCacheLine / sizeof *row) __builtin_prefetch(row + d * across, 0, 1);
    });
}

// The part of a slice that is not yet asked for.
class Stream {
public:
    static constexpr int kVectorsAFetch = kLanes < 8 ? 4 : 2;

    Stream() = default;

    // Rows that are read several times over are fetched that much more slowly.
    Stream(const Slice& slice, Index readings) : pace_(ceil_div(kVectorsAFetch * sizeof(Vec), readings)) {
        const View& view = slice.view;
        if (slice.rows.empty() || view.stride[3] != 1) return;
        const Index size = view.type == Type::float32 ? 4 : 2;
        next_ = std::uintptr_t(view.data) + size * (slice.sample * view.stride[0] + slice.head * view.stride[1] +
                                                    slice.rows.begin * view.stride[2]);
        stride_ = view.stride[2] * size, row_bytes_ = view.shape[3] * size;
        const Index all_bytes = (slice.rows.size() - 1) * stride_ + row_bytes_;
        end_ = next_ + all_bytes;
        if (stride_ <= row_bytes_) stride_ = row_bytes_ = all_bytes;
        if ((next_ | stride_) % kCacheLine) row_bytes_ += kCacheLine - 1;  // a row may touch one line more
        row_end_ = next_ + row_bytes_;
    }

    HW_INLINE bool is_done() const { return next_ >= end_; }

    HW_INLINE void fetch() {
        if (is_done()) return;
        HW_UNROLL for (std::size_t line = 0; line < kVectorsAFetch * sizeof(Vec); line += kCacheLine)
            __builtin_prefetch(reinterpret_cast<const void*>(next_ + line), 0, 1);
        next_ += pace_;
        if (next_ >= row_end_) row_end_ += stride_, next_ = row_end_ - row_bytes_;
    }

private:
    std::uintptr_t next_ = 0, row_end_ = 0, end_ = 0;
    Index stride_ = 0, row_bytes_ = 0, pace_ = 0;
};

class Prefetcher {
public:
    // Replaces what a slot holds. Lower slots are fetched first.
    void want(int slot, const Slice& slice, Index readings = 1) {
        streams_[slot] = Stream(slice, readings);
        current_ = int(lesser(current_, slot));
    }

    // Calls work(the most urgent stream).
    template <class Work>
    HW_INLINE void alongside(Work work) {
        while (current_ < kSlots && streams_[current_].is_done()) ++current_;
        Stream in_registers = streams_[current_];
        work(in_registers);
        streams_[current_] = in_registers;
    }

private:
    static constexpr int kSlots = 10;

    Stream streams_[kSlots + 1];  // the last is always done
    int current_ = kSlots;
};

}  // namespace headwise::HEADWISE_ISA
