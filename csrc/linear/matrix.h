// A packed matrix and the row-wise jobs of a model, as the kernels see them. Like problem.h, this is included once for
// each instruction set. Axis letters: M rows of input, K inputs, N outputs.
#pragma once

#include "runtime/fields.h"

namespace headwise {

HW_ENUM(Activation, none, gelu, gelu_tanh, relu, silu, tanh)

struct FloatRows {
    float* data = nullptr;
    Index stride = 0;

    HW_INLINE float* operator[](Index row) const { return data + row * stride; }
    HW_INLINE FloatRows from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
};

// A cell is what one lane multiplies at once: one float, or the int8 weights of four consecutive inputs.
using Cell = std::uint32_t;

// One vector of cells that was set aside, because with it a pair of products could have saturated.
struct Spills {
    const Index* starts;  // for each vector of outputs, and one more
    const std::int32_t* steps;
    const Cell* cells;
};

// Outputs are padded with zeros to whole vectors, and cut into panels of a few vectors each: [panel][step][output].
struct Matrix {
    Index inputs, outputs, steps;
    bool is_int8;
    const Cell* cells;
    const float* bias;
    // For int8 alone:
    const float* input_scales;
    const float* scales;
    const std::int32_t* sums;  // of each output's weights
    Spills spills;
};

// out = activation(in @ matrix + bias), plus or times `other`, which may be `out` itself.
struct Product {
    const Matrix* matrix;
    Index rows, columns;  // whole panels are computed, until they cover these columns
    FloatRows in, out;
    Activation activation = Activation::none;
    FloatRows other{};
    bool multiplies = false;
    const Matrix* following = nullptr;  // is fetched as this one ends
};

struct Scaling {
    Index width;
    const float *weight, *bias;  // padded to whole vectors
    float eps;
    bool centred;
};

struct LinearKernels {
    const char* name;
    Index lanes, panel_width;
    bool saturates;  // its integer multiply adds pairs of products in 16 bits
    void (*project)(const Product&);
    void (*normalize)(const Scaling&, Index rows, FloatRows in, FloatRows out);
    void (*add_row)(const float* from, Index step, Index width, bool rounds_to_int8, float* to);
    void (*rotate)(float* head, Index size, const float* cos, const float* sin);
};

// Those of the selected instruction set, with its dot instruction where that is wanted and present.
const LinearKernels& selected_linear_kernels(bool wants_dot = true);

}  // namespace headwise
