// What is done to one token's row at a time: norms, quantizing, embeddings and rotation.
#pragma once

#include "linear/dot.h"
#include "linear/matrix.h"
#include "simd/rows.h"

namespace headwise::HEADWISE_ISA {

constexpr int kChains = 4;             // sums kept apart, so that they do not wait on each other
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest whole number in the lowest bits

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
        const Vec factor = splat(1.0f / __builtin_sqrtf(total(squares) * share + norm.eps));
        for_each_vector_of(width, [&](Index i, Index left, int) HW_LAMBDA {
            write(to + i, 1, left, fma((read(from + i, 1, left) - mean) * factor, load(weight + i), load(bias + i)));
        });
    }
}

HW_INLINE void store_low_bytes(char* to, Words values) {
#if defined(__AVX512F__)
    const __m128i bytes = _mm512_cvtepi32_epi8(__m512i(values));
#elif defined(__AVX2__)
    const __m256i gathered = _mm256_shuffle_epi8(__m256i(values), _mm256_set1_epi32(0x0c080400));
    const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1));
#else
    typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));
    const Bytes bytes = __builtin_convertvector(values, Bytes);
#endif
    __builtin_memcpy(to, &bytes, kLanes);
}

// A row stands for (codes - zero) * scale.
struct Coding {
    float scale;
    std::int32_t zero;
};

// Spreads the row's own range over the 256 codes, so no other row has a say. What is not finite makes the scale NaN.
inline Coding quantize(const float* from, const float* factors, Index width, char* codes) {
    const auto value = [=](Index i, Index left) HW_LAMBDA { return read(from + i, 1, left) * load(factors + i); };
    Vec lows[kChains] = {}, highs[kChains] = {};
    Words poison{};
    for_each_vector_of(width, [&](Index i, Index left, int c) HW_LAMBDA {
        const Vec x = value(i, left);
        lows[c] = min(x, lows[c]), highs[c] = max(x, highs[c]), poison |= Words(x - x);
    });
    for (Vec& low : lows) low = -low;
    const float below = largest(lows), span = largest(highs) * (1.0f / 255) + below * (1.0f / 255);
    const float scale = span > 1e-37f ? span : 1e-37f, inverse = 1.0f / scale;
    const float lowest = kRounder + kLowestCode, shift = below * inverse + lowest;
    for_each_vector_of(width, [&](Index i, Index left, int) HW_LAMBDA {
        const Vec code = fma(value(i, left), splat(inverse), splat(shift));
        store_low_bytes(codes + i, Words(min(max(code, splat(lowest)), splat(lowest + 255))));
    });
    const bool is_finite = lane_sum(Vec(poison)) == 0;
    return {is_finite ? scale : __builtin_nanf(""), is_finite ? std::int32_t(shift - kRounder) : 0};
}

// An int8 model rounds each row of an embedding table as its checkpoint does, to 127 steps of a bfloat16 size.
inline void add_row(const float* from, Index step, Index width, bool rounds_to_int8, float* to) {
    Vec size{};
    if (rounds_to_int8) {
        Vec peaks[kChains] = {};
        for_each_vector_of(width, [&](Index i, Index left, int c)
                                      HW_LAMBDA { peaks[c] = max(abs(read(from + i * step, step, left)), peaks[c]); });
        Bfloat16 narrowed[kLanes];
        write(narrowed, splat(largest(peaks) / 127));
        size = read(narrowed);
    }
    for_each_vector_of(width, [&](Index i, Index left, int) HW_LAMBDA {
        Vec x = read(from + i * step, step, left);
        if (rounds_to_int8) x = size[0] == 0 ? x * 0.0f : (x / size + kRounder - kRounder) * size;
        write(to + i, 1, left, read(to + i, 1, left) + x);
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
