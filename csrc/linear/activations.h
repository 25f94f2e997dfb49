// Activations, within about 3e-7 of their formulas. NaN stays NaN.
#pragma once

#include "linear/kernels.h"
#include "simd/simd.h"

namespace headwise::HEADWISE_ISA {

HW_INLINE Vec relu(Vec x) { return max(Vec{}, x); }

// relu(x) - |x| P(normal > |x|). The eighth root of that tail is nearly a polynomial, which spares an exp and a
// division.
HW_INLINE Vec gelu(Vec x) {
    const Vec size = min(abs(x), splat(6));
    Vec tail = polynomial(size, {0.917004168f, -0.0914625451f, -0.0318958126f, -0.000750963402f, 0.00159972289f,
                                 -2.78224416e-05f, -3.81060418e-05f, 3.42827252e-06f});
    tail *= tail, tail *= tail, tail *= tail;
    return fma(-size, tail, relu(x));
}

HW_INLINE Vec sigmoid(Vec x) {
    const Vec small = exp(-abs(x));
    return (x < 0.0f ? small : splat(1)) / (small + 1.0f);
}

HW_INLINE Vec gelu_tanh(Vec x) {
    constexpr float kSlope = 1.59576912f;  // 2 sqrt(2 / pi)
    return x * sigmoid(x * fma(x * x, splat(0.044715f * kSlope), splat(kSlope)));
}

// Calls use(the activation as a function of a vector).
template <class Use>
HW_INLINE void with_activation(Activation activation, Use use) {
    switch (activation) {
        case Activation::none:
            return use([](Vec x) HW_LAMBDA { return x; });
        case Activation::gelu:
            return use([](Vec x) HW_LAMBDA { return gelu(x); });
        case Activation::gelu_tanh:
            return use([](Vec x) HW_LAMBDA { return gelu_tanh(x); });
        case Activation::quick_gelu:
            return use([](Vec x) HW_LAMBDA { return x * sigmoid(x * 1.702f); });
        case Activation::relu:
            return use([](Vec x) HW_LAMBDA { return relu(x); });
        case Activation::sigmoid:
            return use([](Vec x) HW_LAMBDA { return sigmoid(x); });
        case Activation::silu:
            return use([](Vec x) HW_LAMBDA { return x * sigmoid(x); });
        case Activation::tanh:
            return use([](Vec x) HW_LAMBDA { return tanh(x); });
    }
}

}  // namespace headwise::HEADWISE_ISA
