// What is done to one token's row at a time: norms, gates, conversions and rotation.
#pragma once

#include "linear/activations.h"
#include "linear/kernels.h"
#include "simd/rows.h"

namespace headwise::HEADWISE_ISA {

constexpr int kChains = 4;  // sums kept apart, so that they do not wait on each other

// Calls visit(column, how many columns are left, chain) for each vector of a row.
template <class Visit>
HW_INLINE void for_each_vector_of(Index width, Visit visit) {
    Index column = 0;
    for (; column + kChains * kLanes <= width; column += kChains * kLanes) {
        HW_UNROLL for (int chain = 0; chain < kChains; ++chain)
            visit(column + chain * kLanes, Index{kLanes}, chain);
    }
    for (; column < width; column += kLanes) visit(column, width - column, 0);
}

HW_INLINE float total(const Vec (&sums)[kChains]) { return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3])); }
HW_INLINE float largest(const Vec (&peaks)[kChains]) {
    return lane_max(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])));
}

inline void normalize(const Scaling& norm, Index rows, FloatRows in, FloatRows out) {
    const Index width = norm.width;
    const float *weight = norm.weight, *bias = norm.bias, share = 1.0f / float(width);
    for (Index row = 0; row < rows; ++row) {
        const float* from = in[row];
        float* to = out[row];
        Vec sums[kChains] = {}, squares[kChains] = {};
        if (norm.centred)
            for_each_vector_of(width,
                               [&](Index i, Index left, int c) HW_LAMBDA { sums[c] += read(from + i, 1, left); });
        const Vec mean = splat(total(sums) * share);
        for_each_vector_of(width, [&](Index i, Index left, int c) HW_LAMBDA {
            Vec distance = read(from + i, 1, left) - mean;
            if (left < kLanes) distance = lane_numbers() < int(left) ? distance : Vec{};
            squares[c] = fma(distance, distance, squares[c]);
        });
        const Vec factor = splat(norm.is_normalized ? 1.0f / __builtin_sqrtf(total(squares) * share + norm.eps) : 1);
        for_each_vector_of(width, [&](Index i, Index left, int) HW_LAMBDA {
            write(to + i, 1, left, fma((read(from + i, 1, left) - mean) * factor, load(weight + i), load(bias + i)));
        });
    }
}

// The row itself, or what its norm or its gates make of it in `spare`.
inline const float* prepare(const Input& in, Index row, Index width, float* spare) {
    const float* from = in[row];
    if (in.norm) normalize(*in.norm, 1, in.from(row), {spare, 0});
    if (in.is_gated)
        with_activation(in.gate, [&](auto activate) HW_LAMBDA {
            for_each_vector_of(width, [&](Index i, Index left, int) HW_LAMBDA {
                store(spare + i, activate(read(from + i, 1, left)) * read(from + width + i, 1, left));
            });
        });
    return in.norm || in.is_gated ? spare : from;
}

// Calls use(the row's first element), with the pointer in the row's own type.
template <class Use>
HW_INLINE void with_type(TypedRow row, Use use) {
    row.type == Type::float32    ? use(static_cast<float*>(row.data))
    : row.type == Type::bfloat16 ? use(static_cast<Bfloat16*>(row.data))
                                 : use(static_cast<Float16*>(row.data));
}

inline void read_row(TypedRow from, Index width, float* to) {
    with_type(from, [&](const auto* first) HW_LAMBDA {
        for (Index i = 0; i < width; i += kLanes)
            write(to + i, 1, width - i, read(first + i * from.step, from.step, width - i));
    });
}

inline void write_row(const float* from, Index width, TypedRow to) {
    with_type(to, [&](auto* first) HW_LAMBDA {
        for (Index i = 0; i < width; i += kLanes)
            write(first + i * to.step, to.step, width - i, read(from + i, 1, width - i));
    });
}

inline void add_row(const float* from, float factor, Index width, float* to) {
    for_each_vector_of(width, [&](Index i, Index left, int) HW_LAMBDA {
        write(to + i, 1, left, read(to + i, 1, left) + read(from + i, 1, left) * factor);
    });
}

// What is not finite becomes NaN.
inline void clamp(float* row, Index width, float largest) {
    for_each_vector_of(width, [&](Index i, Index left, int) HW_LAMBDA {
        const Vec x = read(row + i, 1, left);
        write(row + i, 1, left, min(max(x, splat(-largest)), splat(largest)) + (x - x));
    });
}

// Feature i turns together with feature i + size / 2.
inline void rotate(float* head, Index size, const float* cos, const float* sin) {
    const Index half = size / 2;
    for (Index i = 0, j = half; i < half; i += kLanes, j += kLanes) {
        const Index left = half - i;
        const Vec a = read(head + i, 1, left), b = read(head + j, 1, left);
        write(head + i, 1, left, a * read(cos + i, 1, left) - b * read(sin + i, 1, left));
        write(head + j, 1, left, b * read(cos + j, 1, left) + a * read(sin + j, 1, left));
    }
}

}  // namespace headwise::HEADWISE_ISA
