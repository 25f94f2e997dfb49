// Fetches the rows that come next while the multipliers are busy. The hardware does not follow rows that lie pages
// apart, and asking for a whole block at once would stall just as reading it does; so products ask a little at a time.
// They ask for the second-level cache, which can wait on many more lines at once than the first.
#pragma once

#include "simd/rows.h"

namespace headwise::HEADWISE_ISA {

// Asks for a few short rows all at once, and leaves the nearest cache to the rows in use.
HW_INLINE void prefetch(const Slice& slice) {
    slice.typed([&](const auto* row, Index down, auto across) HW_LAMBDA {
        for (Index i = 0, rows = slice.rows.size(), width = slice.columns.size(); i < rows; ++i, row += down)
            for (Index d = 0; d < width; d += 64 / sizeof *row) __builtin_prefetch(row + d * across, 0, 1);
    });
}

class Prefetcher {
public:
    static constexpr int kSlots = 10;

    // Replaces what a slot holds. Lower slots are fetched first.
    void want(int slot, const Slice& slice) {
        const View& view = slice.view;
        const Index size = view.type == Type::float32 ? 4 : 2;
        const Index first =
            slice.sample * view.stride[0] + slice.head * view.stride[1] + slice.rows.begin * view.stride[2];
        regions_[slot] = {std::uintptr_t(view.data) + first * size, view.stride[2] * size, view.shape[3] * size,
                          view.stride[3] == 1 ? greater(0, slice.rows.size()) : 0};
        current_ = int(lesser(current_, slot));
    }

    // Sets the pace so that all that is wanted arrives within this many steps.
    void spread_over(Index steps) {
        Index rows = 0;
        for (const Region& region : regions_) rows += region.rows;
        pace(lesser(kMostRowsAStep, ceil_div(rows, greater(1, steps))));
    }

    void pace(Index rows_a_step) { rows_a_step_ = rows_a_step; }

    HW_INLINE void step() {
        for (Index left = rows_a_step_; left > 0 && current_ < kSlots;) {
            Region& region = regions_[current_];
            const Index rows = lesser(left, region.rows), bytes = region.bytes;
            std::uintptr_t row = region.next;
            for (Index i = 0; i < rows; ++i, row += region.stride)
                for (std::uintptr_t line = row & ~std::uintptr_t{63}; line < row + bytes; line += 64)
                    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 1);
            region.next = row, region.rows -= rows, left -= rows;
            if (region.rows == 0) ++current_;
        }
    }

private:
    static constexpr Index kMostRowsAStep = 4;

    struct Region {
        std::uintptr_t next;
        Index stride, bytes, rows;
    };

    Region regions_[kSlots] = {};
    int current_ = kSlots;
    Index rows_a_step_ = 0;
};

}  // namespace headwise::HEADWISE_ISA
