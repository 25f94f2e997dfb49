// The micro-kernel of attention's tiles: sum(row, vector) = the sum over t of a(row, t) * b(t, vector).
// Elements of `a` are broadcast and rows of `b` lie in the lanes, so nothing is summed across lanes.
#pragma once

#include "attention/tiles.h"
#include "gemm/prefetch.h"

namespace headwise::HEADWISE_ISA {

constexpr int kTallest = 8;  // rows that are summed at once

// Hides how a pointer relates to others. Compilers otherwise work out an address for every term ahead of a loop, and
// spill them all.
HW_INLINE const float* opaque(const float* pointer) {
    asm("" : "+r"(pointer));
    return pointer;
}

// The operands of a product. for_each_run(rows, add) calls add(a, b, count) for each run of t that counts for those
// rows, with both pointers at its start. Then a(r, t) is a[r * row_step() + t * kTermStep].
struct UsualOperands {
    static constexpr Index kTermStep = 1;
    static constexpr bool kReadsOnce = false;  // `b` comes from memory, and must be fetched as fast as it is read

    static HW_INLINE void add_term(Vec& sum, Vec a, Vec b) { accumulate(sum, a, b); }
};

struct ByRows : UsualOperands {
    Rows a, b;
    Index depth;

    HW_INLINE Index row_step() const { return a.stride; }
    template <class AddRun>
    HW_INLINE void for_each_run(Span rows, AddRun add) const {
        add(a.from(rows.begin).data, b, depth);
    }
};

struct ByLanes : UsualOperands {  // `a` is [keys x kTile], and its lanes are the rows
    static constexpr Index kTermStep = kTile;
    const float* a;
    Rows b;
    const Staircase& stairs;

    HW_INLINE Index row_step() const { return 1; }
    template <class AddRun>
    HW_INLINE void for_each_run(Span rows, AddRun add) const {
        const Span keys = stairs.keys_of(rows);
        add(a + keys.begin * kTile + rows.begin, b.from(keys.begin), keys.size());
    }
};

struct OverTiles : UsualOperands {  // the rows are keys, and t runs over the queries of several tiles
    struct Layer {
        const float* a;  // [keys x kTile], with zeros for kTallest - 1 keys on each side of `keys`
        Rows b;
        Index queries;
        Span keys;
    };
    const Layer *begin, *end;

    HW_INLINE Index row_step() const { return kTile; }
    template <class AddRun>
    HW_INLINE void for_each_run(Span rows, AddRun add) const {
        for (const Layer* layer = begin; layer != end; ++layer)
            if (rows.begin < layer->keys.end && layer->keys.begin < rows.end)
                add(layer->a + rows.begin * kTile, layer->b, layer->queries);
    }
};

// The ways to finish a row's sums: row(r) gives a function of (column, sum).
struct Store {
    float* to;
    Index stride;
    HW_INLINE auto row(Index r) const {
        return [place = to + r * stride](Index column, Vec sum) HW_LAMBDA { store(place + column, sum); };
    }
};

struct Add {
    float* to;
    Index stride;
    HW_INLINE auto row(Index r) const {
        return [place = to + r * stride](Index column, Vec sum) HW_LAMBDA { add_to(place + column, sum); };
    }
};

struct DecayAndAdd {
    float* to;
    Index stride;
    const float* decays;
    HW_INLINE auto row(Index r) const {
        return [place = to + r * stride, decay = splat(decays[r])](Index column, Vec sum)
                   HW_LAMBDA { store(place + column, fma(load(place + column), decay, sum)); };
    }
};

struct ScaleAndStore {
    float* to;
    Index stride;
    const float* factors;
    HW_INLINE auto row(Index r) const {
        return [place = to + r * stride, factor = splat(factors[r])](Index column, Vec sum)
                   HW_LAMBDA { store(place + column, scaled(sum, factor)); };
    }
};

// ScaleAndStore, of what DecayAndAdd would leave.
struct DecayAddAndScale {
    DecayAndAdd earlier;
    ScaleAndStore end;
    HW_INLINE auto row(Index r) const {
        return [place = earlier.to + r * earlier.stride, decay = splat(earlier.decays[r]), end_row = end.row(r)](
                   Index column, Vec sum) HW_LAMBDA { end_row(column, fma(load(place + column), decay, sum)); };
    }
};

template <class Operands, int height, int vectors>
HW_INLINE void add_run(Vec (&sums)[height][vectors], const float* a, Index row_step, Rows b, Index count,
                       Stream& ahead) {
    constexpr int kUnroll = 4;
    const float* left[height];
    HW_UNROLL for (int r = 0; r < height; ++r)
        left[r] = __builtin_constant_p(row_step) ? a + r * row_step : opaque(a + r * row_step);
    const auto add_term = [&](Index t) HW_LAMBDA {
        Vec right[vectors];
        HW_UNROLL for (int c = 0; c < vectors; ++c)
            right[c] = load(b.data + c * kLanes);
        b.data += b.stride;
        if constexpr (Operands::kReadsOnce) {
            HW_UNROLL for (int c = 0; c < vectors; c += Stream::kVectorsAFetch)
                ahead.fetch();
        }
        HW_UNROLL for (int r = 0; r < height; ++r) {
            const Vec factor = splat(left[r][t * Operands::kTermStep]);
            HW_UNROLL for (int c = 0; c < vectors; ++c)
                Operands::add_term(sums[r][c], factor, right[c]);
        }
    };
    Index t = 0;
    HW_UNROLL_BY(1) for (; t + kUnroll <= count; t += kUnroll) {
        if constexpr (!Operands::kReadsOnce) ahead.fetch();
        HW_UNROLL for (int i = 0; i < kUnroll; ++i)
            add_term(t + i);
    }
    HW_UNROLL_BY(1) for (; t < count; ++t)
        add_term(t);
}

// Does the rows in steps of `height`, and what is left in lower steps.
template <int height, int vectors, class Operands, class Finish>
HW_INLINE void product_rows(Span rows, Index column, Operands operands, Finish finish, Prefetcher& ahead) {
    // Eight rows do better as 4 + 4 than as 6 + 2, since a low step waits on its own sums.
    for (; rows.size() >= height && !(height > 4 && height < 8 && rows.size() == 8); rows.begin += height) {
        Vec sums[height][vectors];
        HW_UNROLL for (int i = 0; i < height * vectors; ++i)
            sums[i / vectors][i % vectors] = Vec{};
        ahead.alongside([&](Stream& stream) HW_LAMBDA {
            operands.for_each_run(
                {rows.begin, rows.begin + height}, [&](const float* a, Rows b, Index count) HW_LAMBDA {
                    add_run<Operands>(sums, a, operands.row_step(), {b.data + column, b.stride}, count, stream);
                });
        });
        HW_UNROLL for (int r = 0; r < height; ++r) {
            const auto end_row = finish.row(rows.begin + r);
            HW_UNROLL for (int c = 0; c < vectors; ++c)
                end_row(column + c * kLanes, sums[r][c]);
        }
    }
    if constexpr (height > 1)
        if (!rows.empty()) product_rows<(height > 4 ? 4 : height - 1), vectors>(rows, column, operands, finish, ahead);
}

template <int vectors, class Operands, class Finish>
__attribute__((noinline)) void product_panel(Index rows, Index column, const Operands& operands, const Finish& finish,
                                             Prefetcher& ahead) {
    constexpr int fitting = kAccumulators / vectors;
    product_rows<(fitting > kTallest ? kTallest : fitting), vectors>({0, rows}, column, operands, finish, ahead);
}

template <int widest, class... Arguments>
HW_INLINE void product_panel_of(Index vectors, Arguments&&... arguments) {
    if (vectors == widest) return product_panel<widest>(arguments...);
    if constexpr (widest > 1) product_panel_of<widest - 1>(vectors, arguments...);
}

template <int usual = kPanel, class Operands, class Finish>
HW_INLINE void product(Index rows, Index columns, Operands operands, Finish finish, Prefetcher& ahead) {
    constexpr int widest = usual > kTileVectors ? usual : kTileVectors;
    for (Index column = 0, left = ceil_div(columns, kLanes); left > 0;) {
        // A last panel of one vector would spend more time loading than multiplying.
        const Index vectors = left <= widest ? left : left == usual + 1 && usual > 2 ? left - 2 : usual;
        product_panel_of<widest>(vectors, rows, column, operands, finish, ahead);
        column += vectors * kLanes, left -= vectors;
    }
}

}  // namespace headwise::HEADWISE_ISA
