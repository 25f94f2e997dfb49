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

// By value, since GCC leaves an array in memory once assembly code has been given a part of it.
template <class Sum>
HW_INLINE Sum added(Sum sum, Sum left, Sum right) {
    accumulate(sum, left, right);
    return sum;
}

template <class Visit, int... index>
HW_INLINE void unrolled(Visit visit, std::integer_sequence<int, index...>) {
    (visit(std::integral_constant<int, index>{}), ...);
}

// GCC keeps an array of sums in registers only if each index is a constant from the start. A pragma comes too late.
template <int count, class Visit>
HW_INLINE void unrolled(Visit visit) {
#ifdef HEADWISE_SANITIZE
    for (int i = 0; i < count; ++i) visit(i);
#else
    unrolled(visit, std::make_integer_sequence<int, count>{});
#endif
}

// Sum is Vec for float32 weights, and Words for int8.
template <class Sum, int height, int vectors>
void multiply(const Tile& tile) {
    constexpr bool is_int8 = std::is_same_v<Sum, Words>;
    Sum sums[height][vectors];
    const auto each_sum = [&](auto visit) HW_LAMBDA {
        unrolled<height * vectors>(
            [&](auto i) HW_LAMBDA { visit(sums[i / vectors][i % vectors], i / vectors, i % vectors * kLanes); });
    };
    const Coding* codings = tile.codings;
    each_sum([&](Sum& sum, [[maybe_unused]] int row, [[maybe_unused]] int column) HW_LAMBDA {
        if constexpr (is_int8)
            sum = load<Words>(tile.matrix->sums + tile.column + column) * Cell(-codings[row].zero);
        else
            sum = Vec{};
    });

    const char* in[height];
    unrolled<height>([&](auto r) HW_LAMBDA { in[r] = tile.in + r * tile.in_stride; });
    const Cell* weights = tile.weights;
    const auto add_step = [&](Index step) HW_LAMBDA {
        Sum right[vectors];
        unrolled<vectors>([&](auto c) HW_LAMBDA { right[c] = load<Sum>(weights + c * kLanes); });
        weights += vectors * kLanes;
        unrolled<height>([&](auto r) HW_LAMBDA {
            const Sum left = broadcast<Sum>(in[r] + step * sizeof(Cell));
            unrolled<vectors>([&](auto c) HW_LAMBDA { sums[r][c] = added(sums[r][c], left, right[c]); });
        });
    };
    Fetch fetch = tile.fetch;
    const Index steps = tile.steps;
    Index step = 0;
    HW_UNROLL_BY(1) for (; step + kRound <= steps; step += kRound) {
        fetch.round();
        unrolled<kRound>([&](auto i) HW_LAMBDA { add_step(step + i); });
    }
    if constexpr (kRound > 1) HW_UNROLL_BY(1)
        for (; step < steps; ++step) add_step(step);

    if constexpr (is_int8 && kSaturates) {
        const Spills& spills = tile.matrix->spills;
        const Index* starts = spills.starts + tile.column / kLanes;
        unrolled<vectors>([&](auto c) HW_LAMBDA {
            HW_UNROLL_BY(1) for (Index i = starts[c], end = starts[c + 1]; i < end; ++i) {
                const Words right = load<Words>(spills.cells + i * kLanes);
                const Index place = spills.steps[i] * sizeof(Cell);
                unrolled<height>(
                    [&](auto r) HW_LAMBDA { sums[r][c] = added(sums[r][c], broadcast<Words>(in[r] + place), right); });
            }
        });
    }

    const float* bias = tile.bias;
    [[maybe_unused]] const float* scales = is_int8 ? tile.matrix->scales + tile.column : nullptr;
    const FloatRows out = tile.out, addend = tile.addend;
    const auto store_sums = [&](auto has_addend) HW_LAMBDA {
        each_sum([&](Sum sum, int row, int column) HW_LAMBDA {
            Vec value = load(bias + column);
            if constexpr (is_int8)
                value = fma(to_floats(Ints(sum)), load(scales + column) * codings[row].scale, value);
            else
                value += sum;
            store(out[row] + column, has_addend ? value + load(addend[row] + column) : value);
        });
    };
    addend.data ? store_sums(std::true_type{}) : store_sums(std::false_type{});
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
