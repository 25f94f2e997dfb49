// A packed matrix and the jobs of a model, as the kernels see them. Like problem.h, this is included once for each
// instruction set. Axis letters: M rows of input, K inputs, N outputs.
#pragma once

#include "runtime/fields.h"

namespace headwise {

HW_ENUM(Activation, none, gelu, gelu_tanh, quick_gelu, relu, sigmoid, silu, tanh)

// The first three are those of Type. `pairs` is bfloat16 for an instruction that takes two inputs, in bfloat16 too.
enum class Format { float32, bfloat16, float16, pairs, int8, int4 };

struct FloatRows {
    float* data = nullptr;
    Index stride = 0;

    HW_INLINE float* operator[](Index row) const { return data + row * stride; }
    HW_INLINE FloatRows from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
};

// What one lane multiplies at once: the weights of consecutive inputs: a pair, four in int8 or eight in int4.
using Cell = std::uint32_t;

constexpr Index kGroup = 32;  // inputs that share an int4 scale
constexpr Index kTurn = 64;   // inputs that are turned together
constexpr Index kGroupCells = kGroup / 8;

// A step is one input for floats, one cell for pairs and int8, and for int4 a group's cells and its float16 scale.
HW_INLINE constexpr Index inputs_in_step(Format format) {
    return format == Format::int4 ? kGroup : format == Format::int8 ? 4 : format == Format::pairs ? 2 : 1;
}
HW_INLINE constexpr Index bytes_in_step(Format format) {  // for each output
    return format == Format::int4 ? kGroup / 2 + 2 : format == Format::bfloat16 || format == Format::float16 ? 2 : 4;
}
HW_INLINE constexpr bool is_integer(Format format) { return format >= Format::int8; }

// Outputs are padded with zeros to whole vectors, and cut into panels of a few vectors each: [panel][step][output].
struct Panels {
    Index inputs, outputs, steps;
    Format format;
    const char* weights;
    // For integers alone:
    const float* input_scales;
    bool is_turned;
    const float* scales;       // in int8, each output's; in int4, the sum of its weights
    const std::int32_t* sums;  // in int8, of each output's integers
};

// How many multiplies one output takes.
HW_INLINE Index cells_in_row(const Panels& matrix) {
    return matrix.steps * (matrix.format == Format::int4 ? kGroup / 4 : 1);
}

// Some rows of a matrix, among the outputs of a projection. Its items are the panels that hold those rows.
struct Stretch {
    const Panels* matrix;
    Span rows, items;
    Index first_column;
    const float* bias;  // for every output of those panels
    Index encoding;     // stretches with the same number read their inputs alike
};

// The stretches of a projection, in order.
struct Stretches {
    const Stretch* first = nullptr;
    Index items = 0;
};

struct Scaling {
    Index width;
    const float *weight, *bias;  // padded to whole vectors
    float eps;
    bool centred, is_normalized;
};

// The rows that a projection reads. Each thread prepares them for itself, which is quicker than passing them on.
struct Input : FloatRows {
    const Scaling* norm = nullptr;
    // If gated, a row holds the gates and then the units, and stands for gate(gates) * units.
    bool is_gated = false;
    Activation gate = Activation::none;
};

// out = activation(in @ matrices + bias) + addend, which may be `out` itself.
struct Product {
    Stretches stretches;
    Index rows;
    Input in;
    FloatRows out;
    Activation activation = Activation::none;
    FloatRows addend{};
    Stretches following{};  // is fetched as this one ends
};

// A page of a cache is two matrices for one head: its tokens' keys as outputs, and then their values as inputs.
constexpr Index kPageTokens = 64;
constexpr Index kChunk = 4 * kPageTokens;  // tokens that share a softmax

// The queries of a few slots that read one key-value head of one text. A row holds one slot's heads side by side.
struct QueryBlock {
    FloatRows queries, out;
    Index slots, heads;
    const Span* visible;        // for each slot, the tokens that it sees. Both ends rise from slot to slot
    const Span* first_visible;  // none, or for each slot some tokens before those, all in the text's first chunk
    const char* const* pages;   // from the text's first token
    // None, or for each slot and head what is added to its scores, from the text's first token.
    const float* const* biases;
    Index bias_stride;  // from slot to slot
};

struct PagedAttention {
    const QueryBlock* blocks;
    Index count, head_size;
    Format format;
    float scale, softcap;
};

// A row of any float type.
struct TypedRow {
    void* data;
    Type type;
    Index step;
};

struct LinearKernels {
    const char* name;
    Index lanes, panel_width;
    bool has_unsigned_weights;  // it takes int8 weights plus 128
    bool (*prefers_pairs)();
    void (*project)(const Product&);
    void (*attend)(const PagedAttention&);
    void (*normalize)(const Scaling&, Index rows, FloatRows in, FloatRows out);
    void (*read_row)(TypedRow from, Index width, float* to);
    void (*write_row)(const float* from, Index width, TypedRow to);
    void (*add_row)(const float* from, float factor, Index width, float* to);
    void (*clamp)(float* row, Index width, float largest);
    void (*turn)(float* row, Index width);
    void (*rotate)(float* head, Index size, const float* cos, const float* sin);
};

// Those of the selected instruction set, with its dot instruction where that is wanted and present.
const LinearKernels& selected_linear_kernels(bool wants_dot = true);

}  // namespace headwise
