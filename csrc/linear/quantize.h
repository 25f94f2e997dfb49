// Rounds one token's inputs to 8 bits. It turns them first, which spreads a few huge channels over many.
#pragma once

#include "linear/dot.h"
#include "linear/rowwise.h"

namespace headwise::HEADWISE_ISA {

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest whole number in the lowest bits
constexpr int kTurnVectors = kTurn / kLanes;

template <int distance>
struct Partner {
    static constexpr int of(int lane) { return lane ^ distance; }
};

template <int distance = 1>
HW_INLINE Vec mix_lanes(Vec x) {
    if constexpr (distance == kLanes) {
        return x;
    } else {
        const Vec signs = (lane_numbers() & distance) != 0 ? splat(-1) : splat(1);
        return mix_lanes<2 * distance>(fma(x, signs, shuffle<Partner<distance>>(x, x, Lanes{})));
    }
}

// Multiplies each run of value(column, columns left) by a Hadamard matrix, in rounds of sums and differences.
template <class Value>
HW_INLINE void turn_into(float* to, Index width, Value value) {
    Index first = 0;
    for (; first + kTurn <= width; first += kTurn) {
        Vec x[kTurnVectors];
        HW_UNROLL for (int i = 0; i < kTurnVectors; ++i)
            x[i] = mix_lanes(value(first + i * kLanes, Index{kLanes}) * 0.125f);
        HW_UNROLL for (int round = 0; round < __builtin_ctz(kTurnVectors); ++round) HW_UNROLL
            for (int i = 0; i < kTurnVectors; ++i)
                if (const int other = i | 1 << round; other != i) {
                    const Vec a = x[i], b = x[other];
                    x[i] = a + b, x[other] = a - b;
                }
        HW_UNROLL for (int i = 0; i < kTurnVectors; ++i)
            store(to + first + i * kLanes, x[i]);
    }
    for (Index i = first; i < width; i += kLanes) write(to + i, 1, width - i, value(i, width - i));
    for (Index size = kTurn / 2; first < width; size /= 2) {
        if (first + size > width) continue;
        float* run = to + first;
        const float factor = 1.0f / __builtin_sqrtf(float(size));
        for (Index i = 0; i < size; ++i) run[i] *= factor;
        for (Index distance = 1; distance < size; distance *= 2)
            for (Index start = 0; start < size; start += 2 * distance)
                for (Index i = start; i < start + distance; ++i) {
                    const float a = run[i], b = run[i + distance];
                    run[i] = a + b, run[i + distance] = a - b;
                }
        first += size;
    }
}

inline void turn(float* row, Index width) {
    turn_into(row, width, [=](Index i, Index left) HW_LAMBDA { return read(row + i, 1, left); });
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

HW_INLINE Index coded_width(Index inputs) { return ceil_div(inputs, kGroup) * kGroup; }

// Spreads the row's own range over the 256 codes, so no other row has a say. What is not finite makes the scale NaN.
// `spare` and `codes` have the coded width.
inline Coding quantize(const float* from, const Panels& matrix, float* spare, char* codes) {
    const Index inputs = matrix.inputs, width = coded_width(inputs);
    const float* factors = matrix.input_scales;
    const auto value = [=](Index i, Index left) HW_LAMBDA { return read(from + i, 1, left) * load(factors + i); };
    for (Index i = inputs / kLanes * kLanes; i < width; i += kLanes) store(spare + i, Vec{});
    if (matrix.is_turned)
        turn_into(spare, inputs, value);
    else
        for_each_vector_of(inputs, [&](Index i, Index left, int) HW_LAMBDA { store(spare + i, value(i, left)); });

    Vec lows[kChains] = {}, highs[kChains] = {};
    Words poison{};
    for_each_vector_of(width, [&](Index i, Index, int c) HW_LAMBDA {
        const Vec x = load(spare + i);
        lows[c] = min(x, lows[c]), highs[c] = max(x, highs[c]), poison |= Words(x - x);
    });
    for (Vec& low : lows) low = -low;
    const float below = largest(lows), span = largest(highs) * (1.0f / 255) + below * (1.0f / 255);
    const float scale = span > 1e-37f ? span : 1e-37f, inverse = 1.0f / scale;
    const float lowest = kRounder + kLowestCode, shift = below * inverse + lowest;
    for_each_vector_of(width, [&](Index i, Index, int) HW_LAMBDA {
        const Vec code = fma(load(spare + i), splat(inverse), splat(shift));
        store_low_bytes(codes + i, Words(min(max(code, splat(lowest)), splat(lowest + 255))));
    });
    const bool is_finite = lane_sum(Vec(poison)) == 0;
    return {is_finite ? scale : __builtin_nanf(""), is_finite ? std::int32_t(shift - kRounder) : 0};
}

}  // namespace headwise::HEADWISE_ISA
