// One vector type under all the kernels, from the vector extensions of GCC and Clang.
#pragma once

#include <cfloat>
#include <utility>

#include "runtime/problem.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(HEADWISE_NEON)
#include <arm_neon.h>
#endif

#define HW_PRAGMA(words) _Pragma(#words)
#ifdef HEADWISE_SANITIZE
#define HW_UNROLL_BY(count)  // instrumenting unrolled loops takes the compiler minutes
#else
#define HW_UNROLL_BY(count) HW_PRAGMA(GCC unroll count)
#endif
#define HW_UNROLL HW_UNROLL_BY(32)
#define HW_LAMBDA __attribute__((always_inline))

namespace headwise::HEADWISE_ISA {

// Lanes in a vector; vectors of queries in a tile; registers that a product sums in, and how many of them lie side by
// side; keys in a block; the most queries and keys of a short head.
// HEADWISE_WIDE gives any processor the sizes of AVX-512, so that they can be tested without it.
#if defined(__AVX512F__) || defined(HEADWISE_WIDE)
constexpr int kLanes = 16, kTileVectors = 4, kAccumulators = 24, kPanel = 4, kBlock = 64, kShort = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 3, kAccumulators = 12, kPanel = 2, kBlock = 128, kShort = 24;
#elif defined(HEADWISE_NEON)
constexpr int kLanes = 4, kTileVectors = 4, kAccumulators = 20, kPanel = 4, kBlock = 128, kShort = 16;
#else
constexpr int kLanes = 4, kTileVectors = 2, kAccumulators = 8, kPanel = 2, kBlock = 128, kShort = 8;
#endif
constexpr int kTile = kTileVectors * kLanes;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

constexpr float kInfinity = __builtin_inff();

template <class V = Vec>
HW_INLINE V load(const void* from) {
    V value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

HW_INLINE void store(float* to, Vec value) {
    typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
    *reinterpret_cast<Unaligned*>(to) = value;  // unlike memcpy, this is known to change floats alone
}

// Stores equal parts of a vector `stride` apart.
template <int parts>
HW_INLINE void store_in_parts(float* to, Index stride, Vec value) {
    HW_UNROLL for (int i = 0; i < parts; ++i)
        __builtin_memcpy(to + i * stride, reinterpret_cast<char*>(&value) + i * sizeof value / parts,
                         sizeof value / parts);
}

HW_INLINE void add_to(float* place, Vec term) { store(place, load(place) + term); }
HW_INLINE Vec splat(float value) { return value - Vec{}; }  // subtracting zero is exact, so it compiles away
HW_INLINE Index padded(Index count) { return ceil_div(count, kLanes) * kLanes; }

template <int... lane>
HW_INLINE Ints lane_numbers(std::integer_sequence<int, lane...>) {
    return Ints{lane...};
}
HW_INLINE Ints lane_numbers() { return lane_numbers(Lanes{}); }
HW_INLINE Vec to_floats(Ints values) { return __builtin_convertvector(values, Vec); }

// Both give `b` where either is NaN.
HW_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return a > b ? a : b;
#endif
}
HW_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
HW_INLINE Vec abs(Vec a) { return Vec(Words(a) & 0x7fffffff); }

// A factor of zero gives zeros whatever the values hold.
HW_INLINE Vec scaled(Vec values, Vec factor) { return Vec(Ints(values * factor) & (factor != 0.0f)); }

// The compiler is told to fuse nothing by itself, so that equal sums round equally wherever they are written.
HW_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(HEADWISE_NEON)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// sum = fma(a, b, sum), in sum's own register. Left to themselves, compilers move a product's sums about and spill
// them.
HW_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
#if defined(__AVX2__)
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    sum = fma(a, b, sum);
#endif
}

// The same where each float of `a` and `b` holds two bfloat16 values. Only for processors with fast pairs.
HW_INLINE void accumulate_pairs([[maybe_unused]] Vec& sum, [[maybe_unused]] Vec a, [[maybe_unused]] Vec b) {
#if defined(__AVX512F__)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
}

// Intel's processors run that instruction at half the rate of a multiply-add, which leaves no gain.
HW_INLINE bool has_fast_pairs() {
#if defined(__AVX512F__)
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
    return false;
#endif
}

// Lane i of the result is lane Pick::of(i) of a followed by b.
template <class Pick, int... lane>
HW_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pick::of(lane)...);
#else
    return __builtin_shuffle(a, b, Ints{Pick::of(lane)...});
#endif
}

// Interleaves the low or the high two lanes of every four.
template <int high>
struct Zip {
    static constexpr int of(int lane) { return lane / 4 * 4 + 2 * high + lane % 4 / 2 + lane % 2 * kLanes; }
};

// In every four lanes, the even or the odd two of a and then of b.
template <int odd>
struct Unzip {
    static constexpr int of(int lane) { return lane / 4 * 4 + lane % 2 * 2 + odd + lane % 4 / 2 * kLanes; }
};

// Interleaves the even or the odd runs of `run` lanes.
template <int run, int odd>
struct Weave {
    static constexpr int of(int lane) { return (lane & ~run) + odd * run + (lane & run ? kLanes : 0); }
};

template <int run = 4>
HW_INLINE void transpose_runs(Vec* rows) {
    if constexpr (run < kLanes) {
        HW_UNROLL for (int i = 0; i < kLanes; ++i) {
            if (i & run) continue;
            const Vec a = rows[i], b = rows[i + run];
            rows[i] = shuffle<Weave<run, 0>>(a, b, Lanes{});
            rows[i + run] = shuffle<Weave<run, 1>>(a, b, Lanes{});
        }
        transpose_runs<2 * run>(rows);
    }
}

HW_INLINE void transpose(Vec (&rows)[kLanes]) {
    HW_UNROLL for (int i = 0; i < 2 * kLanes; i += 4) {  // two rounds of zips transpose each 4 x 4 square
        Vec* four = rows + i % kLanes;
        const Vec a = four[0], b = four[1], c = four[2], d = four[3];
        four[0] = shuffle<Zip<0>>(a, c, Lanes{}), four[1] = shuffle<Zip<1>>(a, c, Lanes{});
        four[2] = shuffle<Zip<0>>(b, d, Lanes{}), four[3] = shuffle<Zip<1>>(b, d, Lanes{});
    }
    transpose_runs(rows);
}

// Lane i of the result is the sum of all lanes of rows[i], which are overwritten. Neighbours are added first,
// as those shuffles are the cheapest and there are the most of them.
template <int run = 1>
HW_INLINE Vec lane_sums(Vec* rows) {
    if constexpr (run == kLanes) {
        return rows[0];
    } else {
        HW_UNROLL for (int i = 0; i < kLanes / run / 2; ++i) {
            const Vec a = rows[2 * i], b = rows[2 * i + 1];
            if constexpr (run < 4)
                rows[i] = shuffle<Unzip<0>>(a, b, Lanes{}) + shuffle<Unzip<1>>(a, b, Lanes{});
            else
                rows[i] = shuffle<Weave<run, 0>>(a, b, Lanes{}) + shuffle<Weave<run, 1>>(a, b, Lanes{});
        }
        return lane_sums<2 * run>(rows);
    }
}

template <int run = kLanes / 2, class Combine>
HW_INLINE float reduce(Vec value, Combine combine) {
    value = combine(value, shuffle<Weave<run, 1>>(value, value, Lanes{}));
    if constexpr (run > 1) return reduce<run / 2>(value, combine);
    return value[0];
}
HW_INLINE float lane_sum(Vec value) {
    return reduce(value, [](Vec a, Vec b) HW_LAMBDA { return a + b; });
}
HW_INLINE float lane_max(Vec value) {
    return reduce(value, [](Vec a, Vec b) HW_LAMBDA { return max(a, b); });
}

template <int count>
HW_INLINE Vec polynomial(Vec x, const float (&rising)[count]) {
    Vec sum = splat(rising[count - 1]);
    HW_UNROLL for (int i = count - 2; i >= 0; --i)
        sum = fma(sum, x, splat(rising[i]));
    return sum;
}

constexpr float kLog2E = 1.44269504f;

// For x <= 0, to about 1e-7. NaN stays NaN. Results under 2^-100 become zero, as denormal numbers would stall later
// products. The vectors take each step together, since the steps of one alone wait on each other.
template <int count>
HW_INLINE void exp_in_place(Vec (&x)[count]) {
    constexpr float rising[] = {1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f};
    // x * log2(e) = n + a fraction within 1/2 of zero, with n whole.
    // Adding this leaves n + 100 in the lowest bits. As a float's exponent, that is 2^(n - 27), and zero for n = -100.
    const Vec rounder = splat(0x1.8p23f + 100);
    Vec shifted[count], sum[count];
    const auto each = [](auto step) HW_LAMBDA {
        HW_UNROLL for (int i = 0; i < count; ++i)
            step(i);
    };
    each([&](int i) HW_LAMBDA { x[i] = max(splat(-100 / kLog2E), x[i]); });
    each([&](int i) HW_LAMBDA { shifted[i] = fma(x[i], splat(kLog2E), rounder); });
    each([&](int i) HW_LAMBDA { x[i] = fma(x[i], splat(kLog2E), rounder - shifted[i]); });
    each([&](int i) HW_LAMBDA { sum[i] = splat(rising[5] * 0x1p27f); });
    HW_UNROLL for (int degree = 4; degree >= 0; --degree)
        each([&](int i) HW_LAMBDA { sum[i] = fma(sum[i], x[i], splat(rising[degree] * 0x1p27f)); });
    each([&](int i) HW_LAMBDA { x[i] = sum[i] * Vec(Words(shifted[i]) << 23); });
}
HW_INLINE Vec exp(Vec x) {
    Vec one[] = {x};
    exp_in_place(one);
    return one[0];
}

// Calls take(i, exp(argument(i))) for each i below `count`, in order.
template <class Argument, class Take>
HW_INLINE void for_each_exp(Index count, Argument argument, Take take) {
    constexpr int kTogether = 4;
    Index first = 0;
    for (; first + kTogether <= count; first += kTogether) {
        Vec x[kTogether];
        HW_UNROLL for (int i = 0; i < kTogether; ++i)
            x[i] = argument(first + i);
        exp_in_place(x);
        HW_UNROLL for (int i = 0; i < kTogether; ++i)
            take(first + i, x[i]);
    }
    HW_UNROLL_BY(1) for (; first < count; ++first)
        take(first, exp(argument(first)));
}
HW_INLINE float exp(float x) { return exp(splat(x))[0]; }

// From e^2x - 1, which keeps the relative error small near zero.
HW_INLINE Vec tanh(Vec x) {
    const Vec rounder = splat(0x1.8p23f + 127), factor = splat(2 * kLog2E);  // as in exp, with a float's own bias
    x = min(splat(10), max(splat(-10), x));
    const Vec shifted = fma(x, factor, rounder), fraction = fma(x, factor, rounder - shifted);
    const Vec power = Vec(Words(shifted) << 23);
    const Vec slope = polynomial(
        fraction, {0.693147182f, 0.240226492f, 0.0555035733f, 0.00961823761f, 0.00133907353f, 0.000154035122f});
    const Vec above_one = fma(slope, fraction * power, power - 1.0f);
    return above_one / (above_one + 2.0f);
}

}  // namespace headwise::HEADWISE_ISA
