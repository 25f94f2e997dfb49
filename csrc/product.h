// The micro-kernel under every matrix product: sum(row, vector) = the sum over t of a(row, t) * b(t, vector).
// Elements of `a` are broadcast and rows of `b` lie in the lanes, so nothing is summed across lanes.
#pragma once

#include "prefetch.h"
#include "tiles.h"

namespace headwise::HEADWISE_ISA {

// The two ways to read `a`. Each has one stride that the compiler knows.
struct ByRows {
    Rows rows;
    HW_INLINE float operator()(Index row, Index t) const { return rows.data[row * rows.stride + t]; }
    HW_INLINE ByRows from(Index row) const { return {rows.from(row)}; }
};

struct ByLanes {  // a tile [t x kTile], whose lanes are the rows
    const float* tile;
    HW_INLINE float operator()(Index row, Index t) const { return tile[t * kTile + row]; }
    HW_INLINE ByLanes from(Index row) const { return {tile + row}; }
};

// The ways to finish a sum.
struct Store {
    float* to;
    Index stride;
    HW_INLINE void operator()(Index row, Index column, Vec sum) const { store(to + row * stride + column, sum); }
};

struct Add {
    float* to;
    Index stride;
    HW_INLINE void operator()(Index row, Index column, Vec sum) const {
        float* place = to + row * stride + column;
        store(place, load(place) + sum);
    }
};

struct DecayAndAdd {
    float* to;
    Index stride;
    const float* decay;  // for each row
    HW_INLINE void operator()(Index row, Index column, Vec sum) const {
        float* place = to + row * stride + column;
        store(place, fma(load(place), splat(decay[row]), sum));
    }
};

// The values of t that count for some rows: the first `depth`, or those that a Staircase gives.
HW_INLINE Span terms_for(Index depth, Span) { return {0, depth}; }
HW_INLINE Span terms_for(const Staircase* stairs, Span rows) { return stairs->keys_of(rows); }

// Does the rows in steps of `height`, and what is left in one lower step.
template <int height, int vectors, class Depth, class A, class Finish>
HW_INLINE void product_rows(Span rows, Index column, Depth depth, A a, Rows b, Finish finish, Prefetcher& ahead) {
    // Eight rows do better as 4 + 4 than as 6 + 2, since a low step waits on its own sums.
    for (; rows.size() >= height && !(height > 4 && height < 8 && rows.size() == 8); rows.begin += height) {
        ahead.step();
        Vec sums[height][vectors];
        HW_UNROLL for (int i = 0; i < height * vectors; ++i)
            sums[i / vectors][i % vectors] = Vec{};
        const Span terms = terms_for(depth, {rows.begin, rows.begin + height});
        const A top = a.from(rows.begin);
        const float* next = b.from(terms.begin).data + column;
        HW_UNROLL_BY(8) for (Index t = terms.begin; t < terms.end; ++t, next += b.stride) {
            Vec right[vectors];
            HW_UNROLL for (int c = 0; c < vectors; ++c)
                right[c] = load(next + c * kLanes);
            HW_UNROLL for (int r = 0; r < height; ++r) {
                const Vec left = splat(top(r, t));
                HW_UNROLL for (int c = 0; c < vectors; ++c)
                    sums[r][c] = fma(left, right[c], sums[r][c]);
            }
        }
        HW_UNROLL for (int r = 0; r < height; ++r) {
            HW_UNROLL for (int c = 0; c < vectors; ++c)
                finish(rows.begin + r, column + c * kLanes, sums[r][c]);
        }
    }
    if constexpr (height > 1)
        if (!rows.empty())
            product_rows<(height > 4 ? 4 : height - 1), vectors>(rows, column, depth, a, b, finish, ahead);
}

template <int vectors, class Depth, class A, class Finish>
__attribute__((noinline)) void product_panel(Index rows, Index column, Depth depth, A a, Rows b, Finish finish,
                                             Prefetcher& ahead) {
    constexpr int fitting = kAccumulators / vectors;
    product_rows<(fitting > 8 ? 8 : fitting), vectors>({0, rows}, column, depth, a, b, finish, ahead);
}

template <int widest, class Depth, class A, class Finish>
HW_INLINE void product_panel_of(Index vectors, Index rows, Index column, Depth depth, A a, Rows b, Finish finish,
                                Prefetcher& ahead) {
    if (vectors == widest) return product_panel<widest>(rows, column, depth, a, b, finish, ahead);
    if constexpr (widest > 1) product_panel_of<widest - 1>(vectors, rows, column, depth, a, b, finish, ahead);
}

template <int widest = kTileVectors, class Depth, class A, class Finish>
HW_INLINE void product(Index rows, Index columns, Depth depth, A a, Rows b, Finish finish, Prefetcher& ahead) {
    for (Index column = 0, left = ceil_div(columns, kLanes); left > 0;) {
        // A last panel of one vector would spend more time loading than multiplying.
        const Index vectors = left == widest + 1 && widest > 2 ? left - 2 : lesser(left, widest);
        product_panel_of<widest>(vectors, rows, column, depth, a, b, finish, ahead);
        column += vectors * kLanes, left -= vectors;
    }
}

}  // namespace headwise::HEADWISE_ISA
