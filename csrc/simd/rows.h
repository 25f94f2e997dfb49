// Moves rows between the caller's arrays, of any float type and stride, and float32 scratch memory.
#pragma once

#include "attention/mask.h"
#include "simd/simd.h"

namespace headwise::HEADWISE_ISA {

enum class Bfloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

HW_INLINE Words widen(Halves halves) {
#if defined(__AVX512F__)
    return Words(_mm512_cvtepu16_epi32(__m256i(halves)));
#elif defined(__AVX2__)
    return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
    return __builtin_convertvector(halves, Words);
#endif
}

HW_INLINE Vec read(const float* from) { return load(from); }
HW_INLINE Vec read(const Bfloat16* from) { return Vec(widen(load<Halves>(from)) << 16); }
HW_INLINE Vec read(const Float16* from) {
    const Halves halves = load<Halves>(from);
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(__m256i(halves));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(__m128i(halves));
#elif defined(HEADWISE_NEON)
    return vcvt_f32_f16(float16x4_t(halves));
#else
    const Words bits = widen(halves), size = bits & 0x7fff;
    const Words normal = (size << 13) + (size >= 0x7c00 ? Words{} + (224u << 23) : Words{} + (112u << 23));
    const Words tiny = Words(to_floats(Ints(size)) * 0x1p-24f);
    return Vec((size < 0x400 ? tiny : normal) | (bits & 0x8000) << 16);
#endif
}

// Narrowing rounds to the nearest, and ties to even.
HW_INLINE void write(float* to, Vec value) { store(to, value); }
HW_INLINE void write(Bfloat16* to, Vec value) {
    const Words bits = Words(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const Halves halves = __builtin_convertvector(value == value ? rounded : Words{} + 0x7fc0, Halves);
    __builtin_memcpy(to, &halves, sizeof halves);
}
HW_INLINE void write(Float16* to, Vec value) {
#if defined(__AVX512F__)
    const Halves halves = Halves(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    const Halves halves = Halves(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(HEADWISE_NEON)
    const Halves halves = Halves(vcvt_f16_f32(value));
#else
    const Vec size = min(splat(65536), abs(value));
    const Words bits = Words(size), normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    const Words tiny = Words(size + 0.5f) - Words(splat(0.5f));  // the sum's last place is 2^-24
    const Words finite = (size < 0x1p-14f ? tiny : normal) | (Words(value) >> 16 & 0x8000);
    const Halves halves = __builtin_convertvector(value == value ? finite : Words{} + 0x7e00, Halves);
#endif
    __builtin_memcpy(to, &halves, sizeof halves);
}

template <class T>
__attribute__((noinline)) Vec read_one_by_one(const T* from, Index step, Index count) {
    T gathered[kLanes] = {};
    for (Index i = 0; i < lesser(count, kLanes); ++i) gathered[i] = from[i * step];
    return read(gathered);
}

template <class T>
__attribute__((noinline)) void write_one_by_one(T* to, Index step, Index count, Vec value) {
    T narrowed[kLanes];
    write(narrowed, value);
    for (Index i = 0; i < lesser(count, kLanes); ++i) to[i * step] = narrowed[i];
}

#if defined(__AVX512F__)
HW_INLINE Vec read_first(const float* from, Index count) { return _mm512_maskz_loadu_ps((1u << count) - 1, from); }
HW_INLINE void write_first(float* to, Index count, Vec value) { _mm512_mask_storeu_ps(to, (1u << count) - 1, value); }
#elif defined(__AVX2__)
HW_INLINE Vec read_first(const float* from, Index count) {
    return _mm256_maskload_ps(from, __m256i(lane_numbers() < int(count)));
}
#endif
template <class T>
HW_INLINE Vec read_first(const T* from, Index count) {
    return read_one_by_one(from, 1, count);
}
template <class T>
HW_INLINE void write_first(T* to, Index count, Vec value) {
    write_one_by_one(to, 1, count, value);
}

// One vector of a row that has `count` elements left, `step` apart. Lanes past the end are zero.
template <class T>
HW_INLINE Vec read(const T* from, Index step, Index count) {
    return step != 1 ? read_one_by_one(from, step, count) : count >= kLanes ? read(from) : read_first(from, count);
}

template <class T>
HW_INLINE void write(T* to, Index step, Index count, Vec value) {
    step != 1         ? write_one_by_one(to, step, count, value)
    : count >= kLanes ? write(to, value)
                      : write_first(to, count, value);
}

// The step along a row that is known to be whole vectors side by side.
struct Packed {
    constexpr operator Index() const { return 1; }
};

template <class T>
HW_INLINE Vec read(const T* from, Packed, Index) {
    return read(from);
}
template <class T>
HW_INLINE void write(T* to, Packed, Index, Vec value) {
    write(to, value);
}

// Part of one head of a four-axis array.
struct Slice {
    const View& view;
    Index sample, head;
    Span rows, columns;

    Slice(const View& array, Index b, Index h, Span r, Span c) : view(array), sample(b), head(h), rows(r), columns(c) {}
    Slice(const View& array, Index b, Index h, Span r) : Slice(array, b, h, r, {0, array.shape[3]}) {}
    Slice(const View& array, const Queries& q) : Slice(array, q.sample, q.head, {q.first, q.first + q.count}) {}

    // Calls use(first element, row stride, column stride), with the pointer in the array's own type.
    template <class Use>
    HW_INLINE void typed(Use use) const {
        view.type == Type::float32    ? as<float>(use)
        : view.type == Type::bfloat16 ? as<Bfloat16>(use)
                                      : as<Float16>(use);
    }

    template <class T, class Use>
    HW_INLINE void as(Use use) const {
        T* first = view.at<T>(sample, head, rows.begin, columns.begin);
        if (view.stride[3] == 1 && columns.size() % kLanes == 0)
            use(first, view.stride[2], Packed{});
        else
            use(first, view.stride[2], view.stride[3]);
    }
};

// Float32 rows that can be read in whole vectors. Lanes past a borrowed row's end may hold anything.
struct Rows {
    const float* data;
    Index stride;

    HW_INLINE Rows from(Index row) const { return {data + row * stride, stride}; }
};

// The distance between rows in scratch. It is never a multiple of 256 bytes, or a column would crowd a few cache sets.
HW_INLINE Index pitch(Index width) { return padded(width) % 64 ? padded(width) : padded(width) + 16; }

// Whether a block of these rows is better copied before it is read down its columns.
HW_INLINE bool crowds_cache(const View& view) { return view.stride[2] != view.shape[3] || view.shape[3] % 128 == 0; }

HW_INLINE bool is_packed(const View& view) {
    return view.type == Type::float32 && view.stride[3] == 1 && view.shape[3] % kLanes == 0;
}

inline void fill(float* to, Index count, float value) {
    for (Index i = 0; i < count; i += kLanes) store(to + i, splat(value));
}

inline Rows copy_rows(const Slice& slice, float* to, float factor = 1) {
    const Index count = slice.rows.size(), width = slice.columns.size(), stride = pitch(width);
    slice.typed([=](const auto* from, Index down, auto across) {
        for (Index row = 0; row < count; ++row) HW_UNROLL_BY(4)
            for (Index i = 0; i < width; i += kLanes)
                store(to + row * stride + i, read(from + row * down + i * across, across, width - i) * factor);
    });
    return {to, stride};
}

// The rows where they lie if they can be read there, and else a copy in `spare`.
inline Rows borrow_rows(const Slice& slice, float* spare) {
    const View& view = slice.view;
    // The last row's last vector may run on into later rows, but not past the array.
    const Index overrun = padded(view.shape[3]) - view.shape[3];
    const Index beyond = (view.shape[2] - slice.rows.end) * view.stride[2];
    if (view.type != Type::float32 || view.stride[3] != 1 || overrun > beyond) return copy_rows(slice, spare);
    return {view.at<float>(slice.sample, slice.head, slice.rows.begin), view.stride[2]};
}

// A copy with zeros for the keys that no query sees: they may hold NaN, which a weight of zero would not cancel.
inline Rows without_hidden(Rows rows, Index count, Index width, const Bits* bits, float* to) {
    const Index stride = pitch(width);
    for (Index row = 0; row < count; ++row)
        for (Index i = 0; i < width; i += kLanes)
            store(to + row * stride + i, Vec(load<Ints>(rows.data + row * rows.stride + i) & -int(bits[row] != 0)));
    return {to, stride};
}

// Writes each row, scaled by factor(row).
template <class Factor>
void write_rows(const Slice& slice, Rows rows, Factor factor) {
    const Index count = slice.rows.size(), width = slice.columns.size();
    slice.typed([=](auto* to, Index down, auto across) {
        for (Index row = 0; row < count; ++row) {
            const Vec scale = splat(factor(row));
            HW_UNROLL_BY(4) for (Index i = 0; i < width; i += kLanes)
                write(to + row * down + i * across, across, width - i,
                      scaled(load(rows.data + row * rows.stride + i), scale));
        }
    });
}

// Calls take(column, first row, values) with each column's values for kLanes rows at a time; missing rows are zero.
template <class Take>
void for_each_column(const Slice& slice, Take take) {
    const Index count = slice.rows.size(), width = slice.columns.size();
    slice.typed([=](const auto* from, Index down, auto across) {
        for (Index row = 0; row < count; row += kLanes)
            for (Index column = 0; column < width; column += kLanes) {
                const auto* corner = from + row * down + column * across;
                const Index left = width - column;
                Vec square[kLanes];
                if (across == 1 && left >= kLanes) {
                    if (row + kLanes <= count) {
                        HW_UNROLL for (int i = 0; i < kLanes; ++i)
                            square[i] = read(corner + i * down);
                    } else {
                        HW_UNROLL for (int i = 0; i < kLanes; ++i)
                            square[i] = row + i < count ? read(corner + i * down) : Vec{};
                    }
                    transpose(square);
                    HW_UNROLL for (int i = 0; i < kLanes; ++i)
                        take(column + i, row, square[i]);
                } else if (across == 1) {
                    HW_UNROLL for (int i = 0; i < kLanes; ++i)
                        square[i] = row + i < count ? read_first(corner + i * down, left) : Vec{};
                    transpose(square);
                    for (Index i = 0; i < left; ++i) take(column + i, row, square[i]);
                } else {
                    for (Index i = 0; i < lesser(left, kLanes); ++i)
                        take(column + i, row, read(corner + i * across, down, count - row));
                }
            }
    });
}

// To [columns x kTile], so that the rows lie in the lanes.
__attribute__((noinline)) inline void transpose_rows(const Slice& slice, float* to, float factor = 1) {
    for_each_column(slice, [=](Index column, Index row, Vec values)
                               HW_LAMBDA { store(to + column * kTile + row, values * factor); });
}

}  // namespace headwise::HEADWISE_ISA
