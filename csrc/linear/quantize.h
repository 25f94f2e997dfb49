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
// The vectors of the whole runs are also shown to see(vector, chain).
template <class Value, class See>
HW_INLINE void turn_into(float* to, Index width, Value value, See see) {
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
            store(to + first + i * kLanes, x[i]), see(x[i], i % kChains);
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
    turn_into(
        row, width, [=](Index i, Index left) HW_LAMBDA { return read(row + i, 1, left); }, [](Vec, int) HW_LAMBDA {});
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

// Part of a cell of codes that was set aside, because with it a pair of products could have saturated.
struct Spill {
    Cell cell, step;
};

// A row stands for (codes - zero) * scale.
struct Coding {
    float scale;
    std::int32_t zero;
    // Where products saturate:
    Cell excess;          // of each sum, as the weights are stored plus 128
    const Spill* spills;  // up to an empty one
};

HW_INLINE Index coded_width(Index inputs) { return ceil_div(inputs, kGroup) * kGroup; }
HW_INLINE bool has_spills(const Panels& matrix) { return kSaturates && matrix.format == Format::int8; }
HW_INLINE Index coded_bytes(const Panels& matrix) {
    return coded_width(matrix.inputs) + (has_spills(matrix) ? (matrix.steps + 1) * sizeof(Spill) : 0);
}

// Makes the codes signed. Of a turned row's pairs, about one in fifty is too large for 255 times it to fit in 16 bits.
inline void spill_large_pairs(Coding& coding, const Panels& matrix, char* codes) {
    typedef std::int16_t Pairs __attribute__((vector_size(sizeof(Cell) * 8)));
    typedef Cell Cells __attribute__((vector_size(sizeof(Pairs))));
    Spill* next = reinterpret_cast<Spill*>(codes + coded_width(matrix.inputs));
    coding.spills = next, coding.zero -= 128;
    int total = 0;
    for (Index i = 0; i < matrix.steps * Index(sizeof(Cell)); ++i) total += std::uint8_t(codes[i]) - 128;
    coding.excess = Cell(total) * 128;
    for (Index first = 0; first < matrix.steps; first += 8) {
        const Cells cells = load<Cells>(codes + first * sizeof(Cell)) ^ 0x80808080;
        const Pairs sums = (Pairs(cells << 8) >> 8) + (Pairs(cells) >> 8);
        const Cells spilled = cells & Cells((sums > 128) | (sums < -128)) & 0x00ff00ff, kept = cells ^ spilled;
        __builtin_memcpy(codes + first * sizeof(Cell), &kept, sizeof kept);
        for (Index i = 0; i < lesser(8, matrix.steps - first); ++i)
            *next = {spilled[i], Cell(first + i)}, next += spilled[i] != 0;
    }
    next->cell = 0;
}

// Spreads the row's own range over the 256 codes, so no other row has a say. What is not finite makes the scale NaN.
// `spare`, which `from` may be, has the coded width, and `codes` has the coded bytes.
inline Coding quantize(const float* from, const Panels& matrix, float* spare, char* codes) {
    const Index inputs = matrix.inputs, width = coded_width(inputs);
    const float* factors = matrix.input_scales;
    const auto value = [=](Index i, Index left) HW_LAMBDA { return read(from + i, 1, left) * load(factors + i); };
    Vec lows[kChains] = {}, highs[kChains] = {};
    Words poison{};
    const auto see = [&](Vec x, int c)
                         HW_LAMBDA { lows[c] = min(x, lows[c]), highs[c] = max(x, highs[c]), poison |= Words(x - x); };
    if (matrix.is_turned)
        turn_into(spare, inputs, value, see);
    else
        for_each_vector_of(inputs, [&](Index i, Index left, int c) HW_LAMBDA {
            const Vec x = value(i, left);
            store(spare + i, x), see(x, c);
        });
    for (Index i = inputs; i < width; ++i) spare[i] = 0;
    for (Index i = inputs / kTurn * kTurn; i < width; i += kLanes) see(load(spare + i), 0);

    for (Vec& low : lows) low = -low;
    const float below = largest(lows), span = largest(highs) * (1.0f / 255) + below * (1.0f / 255);
    const float scale = span > 1e-37f ? span : 1e-37f, inverse = 1.0f / scale;
    const float lowest = kRounder + kLowestCode, shift = below * inverse + lowest;
    for_each_vector_of(width, [&](Index i, Index, int) HW_LAMBDA {
        const Vec code = fma(load(spare + i), splat(inverse), splat(shift));
        store_low_bytes(codes + i, Words(min(max(code, splat(lowest)), splat(lowest + 255))));
    });
    const bool is_finite = lane_sum(Vec(poison)) == 0;
    Coding coding{is_finite ? scale : __builtin_nanf(""), is_finite ? std::int32_t(shift - kRounder) : 0, 0, nullptr};
    if (has_spills(matrix)) spill_large_pairs(coding, matrix, codes);
    return coding;
}

// For a matrix in pairs. The row is padded with zeros to whole vectors.
inline void round_to_bfloat16(const float* from, Index width, char* to) {
    for_each_vector_of(width, [&](Index i, Index left, int)
                                  HW_LAMBDA { write(reinterpret_cast<Bfloat16*>(to) + i, read(from + i, 1, left)); });
}

}  // namespace headwise::HEADWISE_ISA
