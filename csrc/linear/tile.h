// The micro-kernel of a projection: a few rows times one panel, summed in registers. A row's sums are taken in one
// order whatever the tile's height, which is why no result depends on the other rows.
#pragma once

#include <type_traits>

#include "linear/rowwise.h"

namespace headwise::HEADWISE_ISA {

constexpr Index kPanelWidth = kPanel * kLanes;
constexpr Index kLine = 64;
constexpr Index kRoundBytes = 4 * kLine;  // of a whole panel, that are read between two looks ahead
constexpr int kRound = kRoundBytes / (kPanelWidth * sizeof(Cell));

// Without a dot instruction, sixteen registers cannot hold a full tile and the steps between.
template <class Sum>
constexpr int kHeight = kAccumulators / kPanel - (std::is_same_v<Sum, Words> && kSaturates && kLanes == 8);

// Weights come from memory at an even pace, while those before them are multiplied.
struct Fetch {
    std::uintptr_t next;
    Index pace;  // bytes a round, up to kRoundBytes

    HW_INLINE void round() {
        const auto line = [&](Index i)
                              HW_LAMBDA { __builtin_prefetch(reinterpret_cast<void*>(next + i * kLine), 0, 2); };
        line(0);
        if (pace > kLine) line(1), line(2), line(3);
        next += pace;
    }
};

struct Tile {
    const char* in;  // a cell a step
    Index in_stride;
    const Cell* weights;
    Index steps;
    Fetch fetch;
    const float* bias;
    FloatRows addend, out;
    // For int8 alone:
    const Coding* codings;
    const Matrix* matrix;
    Index column;
};

template <class Sum>
HW_INLINE Sum broadcast(const char* cell) {
    if constexpr (std::is_same_v<Sum, Vec>)
        return splat(load<float>(cell));
    else
        return Words{} + load<Cell>(cell);
}

// Sum is Vec for float32 weights, and Words for int8.
template <class Sum, int height, int vectors>
void multiply(const Tile& tile) {
    constexpr bool is_int8 = std::is_same_v<Sum, Words>;
    const auto each = [](auto visit) HW_LAMBDA {
        HW_UNROLL for (int r = 0; r < height; ++r) {
            HW_UNROLL for (int c = 0; c < vectors; ++c)
                visit(r, c);
        }
    };
    Sum sums[height][vectors];
    each([&](int r, int c) HW_LAMBDA {
        if constexpr (is_int8)
            sums[r][c] = load<Words>(tile.matrix->sums + tile.column + c * kLanes) * Cell(-tile.codings[r].zero);
        else
            sums[r][c] = Vec{};
    });

    const char* in[height];
    HW_UNROLL for (int r = 0; r < height; ++r)
        in[r] = tile.in + r * tile.in_stride;
    const Cell* weights = tile.weights;
    const auto add_step = [&](Index step) HW_LAMBDA {
        Sum right[vectors];
        HW_UNROLL for (int c = 0; c < vectors; ++c)
            right[c] = load<Sum>(weights + c * kLanes);
        weights += vectors * kLanes;
        HW_UNROLL for (int r = 0; r < height; ++r) {
            const Sum left = broadcast<Sum>(in[r] + step * sizeof(Cell));
            HW_UNROLL for (int c = 0; c < vectors; ++c)
                accumulate(sums[r][c], left, right[c]);
        }
    };
    Fetch fetch = tile.fetch;
    const Index steps = tile.steps;
    Index step = 0;
    HW_UNROLL_BY(1) for (; step + kRound <= steps; step += kRound) {
        fetch.round();
        HW_UNROLL for (int i = 0; i < kRound; ++i)
            add_step(step + i);
    }
    if constexpr (kRound > 1) HW_UNROLL_BY(1)
        for (; step < steps; ++step) add_step(step);

    if constexpr (is_int8 && kSaturates) {
        const Spills& spills = tile.matrix->spills;
        const Index* starts = spills.starts + tile.column / kLanes;
        HW_UNROLL for (int c = 0; c < vectors; ++c) HW_UNROLL_BY(1)
            for (Index i = starts[c], end = starts[c + 1]; i < end; ++i) {
                const Words right = load<Words>(spills.cells + i * kLanes);
                HW_UNROLL for (int r = 0; r < height; ++r)
                    accumulate(sums[r][c], broadcast<Words>(in[r] + spills.steps[i] * sizeof(Cell)), right);
            }
    }

    const float *bias = tile.bias, *scales = is_int8 ? tile.matrix->scales + tile.column : nullptr;
    const Coding* codings = tile.codings;
    const auto value = [&](int r, int c) HW_LAMBDA {
        if constexpr (is_int8)
            return fma(to_floats(Ints(sums[r][c])), load(scales + c * kLanes) * codings[r].scale,
                       load(bias + c * kLanes));
        else
            return sums[r][c] + load(bias + c * kLanes);
    };
    const FloatRows out = tile.out, addend = tile.addend;
    if (addend.data)
        each([&](int r, int c) HW_LAMBDA { store(out[r] + c * kLanes, value(r, c) + load(addend[r] + c * kLanes)); });
    else
        each([&](int r, int c) HW_LAMBDA { store(out[r] + c * kLanes, value(r, c)); });
}

template <class Sum, int... shape>
HW_INLINE void multiply(const Tile& tile, Index height, Index vectors, std::integer_sequence<int, shape...>) {
    static constexpr void (*kernels[])(const Tile&) = {multiply<Sum, shape / kPanel + 1, shape % kPanel + 1>...};
    kernels[(height - 1) * kPanel + vectors - 1](tile);
}

template <class Sum>
HW_INLINE void multiply(const Tile& tile, Index height, Index vectors) {
    multiply<Sum>(tile, height, vectors, std::make_integer_sequence<int, kHeight<Sum> * kPanel>{});
}

}  // namespace headwise::HEADWISE_ISA
