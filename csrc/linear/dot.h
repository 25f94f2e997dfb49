// The integer multiply, which is the only part of a projection that differs by processor. Each lane of `sum` gains the
// four products of its codes and its weights.
#pragma once

#include <initializer_list>

#include "simd/simd.h"

namespace headwise::HEADWISE_ISA {

#if defined(__AVX2__) && defined(HEADWISE_DOT)

constexpr bool kSaturates = false;
constexpr int kLowestCode = 0;

HW_INLINE void accumulate(Words& sum, Words codes, Words weights) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(weights));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(weights));
#endif
}

#elif defined(__AVX2__)

// Here the weights are stored plus 128 and the codes are signed, and each pair of codes is kept small enough.
constexpr bool kSaturates = true;
constexpr int kLowestCode = 0;

HW_INLINE void accumulate(Words& sum, Words codes, Words weights) {
    Words products;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(products)
        : "v"(weights), "v"(codes), "v"(Words{} + 0x10001));
}

#elif defined(HEADWISE_NEON)

constexpr bool kSaturates = false;
constexpr int kLowestCode = -128;

HW_INLINE void accumulate(Words& sum, Words codes, Words weights) {
    const int8x16_t a = int8x16_t(codes), b = int8x16_t(weights);
#if defined(HEADWISE_DOT)
    sum = Words(vdotq_s32(int32x4_t(sum), a, b));
#else
    sum += Words(vpaddq_s32(vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b))), vpaddlq_s16(vmull_high_s8(a, b))));
#endif
}

#else

constexpr bool kSaturates = false;
constexpr int kLowestCode = 0;

// What vpdpbusd does, spelt out: with HEADWISE_WIDE this stands in for AVX-512 VNNI. One product fits in 16 bits.
HW_INLINE void accumulate(Words& sum, Words codes, Words weights) {
    typedef std::int16_t Signed __attribute__((vector_size(4 * kLanes)));
    typedef std::uint16_t Unsigned __attribute__((vector_size(4 * kLanes)));
    const Signed even = Signed(Unsigned(codes) & 0xff) * (Signed(Unsigned(weights) << 8) >> 8);
    const Signed odd = Signed(Unsigned(codes) >> 8) * (Signed(weights) >> 8);
    for (const Signed pair : {even, odd}) sum += Words((Ints(Words(pair) << 16) >> 16) + (Ints(pair) >> 16));
}

#endif

// The same for one group of int4: `widened` takes the sum of its steps to 32 bits.
#if defined(__AVX2__) && !defined(HEADWISE_DOT)

constexpr float kNibbleUnit = 1;

HW_INLINE Words integers_in(Words cells, bool high) {
    typedef std::int8_t Bytes __attribute__((vector_size(4 * kLanes)));
    return Words(Bytes((high ? cells >> 4 : cells) & 0x0f0f0f0f) - 8);
}

// Sixteen products of 4 by 8 bits fit a 16-bit sum.
HW_INLINE void accumulate_in_group(Words& sum, Words codes, Words weights) {
    Words products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(codes), "v"(weights));
}

HW_INLINE Ints widened(Words sum) {
    asm("vpmaddwd %1, %0, %0" : "+v"(sum) : "v"(Words{} + 0x10001));
    return Ints(sum);
}

#else

constexpr float kNibbleUnit = 1.0f / 16;  // the integers stay in the high halves of their bytes

HW_INLINE Words integers_in(Words cells, bool high) { return ((high ? cells : cells << 4) ^ 0x80808080) & 0xf0f0f0f0; }
HW_INLINE void accumulate_in_group(Words& sum, Words codes, Words weights) { accumulate(sum, codes, weights); }
HW_INLINE Ints widened(Words sum) { return Ints(sum); }

#endif

#if defined(__AVX512F__) && defined(HEADWISE_DOT)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

inline bool prefers_pairs() { return kHasPairs && has_fast_pairs(); }

}  // namespace headwise::HEADWISE_ISA
