// The micro-kernel of a projection: a few rows times one panel, summed in registers. A row's sums are taken in one
// order whatever the tile's height, which is why no result depends on the other rows.
#pragma once

#include <type_traits>

#include "linear/quantize.h"

namespace headwise::HEADWISE_ISA {

constexpr Index kPanelWidth = kPanel * kLanes;
constexpr Index kLine = 64;
constexpr float kZeros[kPanelWidth] = {};

// The steps between two looks ahead, and the bytes that they read of a whole panel.
HW_INLINE constexpr int steps_in_round(Format format) {
    return format == Format::int4 ? 1 : int(4 * kLine / (kPanelWidth * bytes_in_step(format)));
}
HW_INLINE constexpr Index bytes_in_round(Format format) {
    return steps_in_round(format) * kPanelWidth * bytes_in_step(format);
}

// Sixteen registers cannot hold a full tile and the steps between, unless a dot instruction takes them all at once.
HW_INLINE constexpr int tallest_tile(Format format) {
    return kAccumulators / kPanel - (kLanes == 8 && (format == Format::int4 || (format == Format::int8 && kSaturates)));
}

template <bool to_write = false>
HW_INLINE void fetch(const void* first, Index bytes) {
    for (Index i = 0; i < bytes; i += kLine) __builtin_prefetch(static_cast<const char*>(first) + i, to_write, 2);
}

// Weights come from memory at an even pace, while those before them are multiplied.
struct Fetch {
    std::uintptr_t next;
    Index pace;  // bytes a round, up to bytes_in_round

    template <Format format>
    HW_INLINE void round() {
        constexpr Index kLines = (bytes_in_round(format) + kLine - 1) / kLine;
        const auto line = [&](Index i)
                              HW_LAMBDA { __builtin_prefetch(reinterpret_cast<void*>(next + i * kLine), 0, 2); };
        HW_UNROLL for (Index i = 0; i < (kLines + 3) / 4; ++i)
            line(i);
        if (pace > (kLines + 3) / 4 * kLine) HW_UNROLL
            for (Index i = (kLines + 3) / 4; i < kLines; ++i) line(i);
        next += pace;
    }
};

struct Tile {
    const char* in;  // a float or a cell for each step, and for int4 a byte for each input
    Index in_stride;
    const char* weights;
    Index steps;
    Fetch fetch;
    const float* bias;
    FloatRows addend, out;
    // For integers alone:
    const Coding* codings;
    const Panels* matrix;
    Index column;
};

template <class Sum>
HW_INLINE Sum broadcast(const char* cell) {
    if constexpr (std::is_same_v<Sum, Vec>)
        return splat(load<float>(cell));
    else
        return Words{} + load<Cell>(cell);
}

template <Format format>
HW_INLINE auto weights_at(const char* place) {
    if constexpr (is_integer(format)) return load<Words>(place);
    if constexpr (format == Format::float32 || format == Format::pairs) return load(place);
    if constexpr (format == Format::bfloat16) return read(reinterpret_cast<const Bfloat16*>(place));
    if constexpr (format == Format::float16) return read(reinterpret_cast<const Float16*>(place));
}

// By value, since GCC leaves an array in memory once assembly code has been given a part of it.
template <Format format, class Sum>
HW_INLINE Sum added(Sum sum, Sum left, Sum right) {
    if constexpr (format == Format::int4)
        accumulate_in_group(sum, left, right);
    else if constexpr (format == Format::pairs)
        accumulate_pairs(sum, left, right);
    else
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

template <Format format, int height, int vectors>
void multiply(const Tile& tile) {
    using Sum = std::conditional_t<is_integer(format), Words, Vec>;
    constexpr Index kStepBytes = vectors * kLanes * bytes_in_step(format);
    constexpr Index kVectorBytes = is_integer(format) ? sizeof(Words) : kLanes * bytes_in_step(format);
    Sum sums[height][vectors];
    const auto each_sum = [&](auto visit) HW_LAMBDA {
        unrolled<height * vectors>(
            [&](auto i) HW_LAMBDA { visit(sums[i / vectors][i % vectors], i / vectors, i % vectors * kLanes); });
    };
    const Coding* codings = tile.codings;
    [[maybe_unused]] const float* scales = is_integer(format) ? tile.matrix->scales + tile.column : nullptr;
    [[maybe_unused]] alignas(Vec) float totals[height][vectors * kLanes];  // of int4's groups
    each_sum([&](Sum& sum, [[maybe_unused]] int row, [[maybe_unused]] int column) HW_LAMBDA {
        sum = Sum{};
        if constexpr (format == Format::int8)
            sum = load<Words>(tile.matrix->sums + tile.column + column) * Cell(-codings[row].zero) -
                  (kSaturates ? codings[row].excess : 0);
        if constexpr (format == Format::int4)
            store(totals[row] + column, load(scales + column) * (float(-codings[row].zero) / kNibbleUnit));
    });

    const char* in[height];
    unrolled<height>([&](auto r) HW_LAMBDA { in[r] = tile.in + r * tile.in_stride; });
    const char* weights = tile.weights;
    // Multiplies each row's cell at `place` by right(the vector's number).
    const auto add_cell = [&](Index place, auto right_of) HW_LAMBDA {
        Sum right[vectors];
        unrolled<vectors>([&](auto c) HW_LAMBDA { right[c] = right_of(c); });
        unrolled<height>([&](auto r) HW_LAMBDA {
            const Sum left = broadcast<Sum>(in[r] + place);
            unrolled<vectors>([&](auto c) HW_LAMBDA { sums[r][c] = added<format>(sums[r][c], left, right[c]); });
        });
    };
    const auto add_step = [&](Index step) HW_LAMBDA {
        if constexpr (format == Format::int4) {
            HW_UNROLL_BY(1) for (Index cell = 0; cell < kGroupCells; ++cell)
                unrolled<2>([&](auto high) HW_LAMBDA {
                    add_cell(step * kGroup + (2 * cell + high) * sizeof(Cell), [&](int c) HW_LAMBDA {
                        return integers_in(load<Words>(weights + (cell * vectors + c) * kVectorBytes), high);
                    });
                });
            const auto* sizes = reinterpret_cast<const Float16*>(weights + kGroupCells * vectors * kVectorBytes);
            each_sum([&](Sum& sum, int row, int column) HW_LAMBDA {
                float* total = totals[row] + column;
                store(total, fma(to_floats(widened(sum)), read(sizes + column), load(total)));
                sum = Sum{};
            });
        } else {
            add_cell(step * sizeof(Cell),
                     [&](int c) HW_LAMBDA { return weights_at<format>(weights + c * kVectorBytes); });
        }
        weights += kStepBytes;
    };
    constexpr int kRound = steps_in_round(format);
    Fetch ahead = tile.fetch;
    const Index steps = tile.steps;
    Index step = 0;
    HW_UNROLL_BY(1) for (; step + kRound <= steps; step += kRound) {
        ahead.round<format>();
        unrolled<kRound>([&](auto i) HW_LAMBDA { add_step(step + i); });
    }
    if constexpr (kRound > 1) HW_UNROLL_BY(1)
        for (; step < steps; ++step) add_step(step);

    if constexpr (format == Format::int8 && kSaturates)
        unrolled<height>([&](auto r) HW_LAMBDA {
            HW_UNROLL_BY(1) for (const Spill* spill = codings[r].spills; spill->cell; ++spill)
                unrolled<vectors>([&](auto c) HW_LAMBDA {
                    const Words right = load<Words>(tile.weights + spill->step * kStepBytes + c * kVectorBytes);
                    sums[r][c] = added<format>(sums[r][c], Words{} + spill->cell, right);
                });
        });

    const float* bias = tile.bias;
    const FloatRows out = tile.out, addend = tile.addend;
    const auto store_sums = [&](auto has_addend) HW_LAMBDA {
        each_sum([&]([[maybe_unused]] Sum sum, int row, int column) HW_LAMBDA {
            Vec value = load(bias + column);
            if constexpr (format == Format::int8)
                value = fma(to_floats(Ints(sum)), load(scales + column) * codings[row].scale, value);
            else if constexpr (format == Format::int4)
                value = fma(load(totals[row] + column), splat(codings[row].scale * kNibbleUnit), value);
            else
                value += sum;
            store(out[row] + column, has_addend ? value + load(addend[row] + column) : value);
        });
    };
    addend.data ? store_sums(std::true_type{}) : store_sums(std::false_type{});
}

using TileKernel = void (*)(const Tile&);

template <Format format, int... shape>
HW_INLINE TileKernel tile_kernel(Index index, std::integer_sequence<int, shape...>) {
    static constexpr TileKernel kernels[] = {multiply<format, shape / kPanel + 1, shape % kPanel + 1>...};
    return kernels[index];
}

template <int format = 0>
HW_INLINE void multiply(Format wanted, const Tile& tile, Index height, Index vectors) {
    [[maybe_unused]] constexpr auto kShapes = std::make_integer_sequence<int, tallest_tile(Format(format)) * kPanel>{};
    if constexpr (Format(format) != Format::pairs || kHasPairs)
        if (wanted == Format(format))
            return tile_kernel<Format(format)>((height - 1) * kPanel + vectors - 1, kShapes)(tile);
    if constexpr (Format(format) != Format::int4) multiply<format + 1>(wanted, tile, height, vectors);
}

// Calls visit(rows) for the fewest tiles that cover `count` rows, all of about one height.
template <class Visit>
HW_INLINE void for_each_tile(Index count, Format format, Visit visit) {
    const Index tiles = ceil_div(count, tallest_tile(format)), low = count / tiles, tall_tiles = count % tiles;
    for (Index i = 0, row = 0; i < tiles; row += low + (i++ < tall_tiles))
        visit(Span{row, row + low + (i < tall_tiles)});
}

}  // namespace headwise::HEADWISE_ISA
