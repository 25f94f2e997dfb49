#include "linear/projection.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "runtime/threads.h"

namespace headwise {
namespace {

constexpr Index kWidestVector = 16;
constexpr Index kMostInt8Inputs = 65536;  // 255 x 128 times this just fits in 32 bits
constexpr int kLargestPair = 128;         // and 255 times this in 16

}  // namespace

std::vector<float> padded_copy(const View& array, const char* name, Index size, float usual) {
    if (array.given) expect(array, name, Type::float32, {size});
    std::vector<float> copy(ceil_div(size, kWidestVector) * kWidestVector);
    for (Index i = 0; i < size; ++i) copy[i] = array.given ? *array.at<float>(i) : usual;
    return copy;
}

FlatRows::FlatRows(const View& array, const char* name, Index width) {
    const int last = array.rank - 1;
    bool fits = array.given && array.type == Type::float32 && last >= 0 && array.shape[last] == width;
    bool is_flat = fits && (width <= 1 || array.stride[last] == 1);
    for (int axis = last - 1; axis >= 0; --axis) {
        if (count == 1) stride = array.stride[axis];
        is_flat &= array.shape[axis] == 1 || array.stride[axis] == count * stride;
        count *= array.shape[axis];
    }
    if (!fits || !(is_flat || count * width == 0))
        throw std::invalid_argument(std::string(name) + " must be contiguous float32 rows of width " +
                                    std::to_string(width));
    data = static_cast<float*>(array.data);
    if (width == 0) stride = 0;
}

Projection::Projection(const ProjectionSpec& spec) : kernels_(selected_linear_kernels(spec.uses_dot_instructions)) {
    const View& weight = spec.weight;
    const Index outputs = weight.shape[0], inputs = weight.shape[1];
    const bool is_int8 = weight.type == Type::int8;
    expect(weight, "weight", is_int8 ? Type::int8 : Type::float32, {outputs, inputs});
    require(!is_int8 || inputs <= kMostInt8Inputs, "an int8 projection has at most 65536 inputs");
    matrix_.inputs = inputs, matrix_.outputs = outputs, matrix_.is_int8 = is_int8;
    matrix_.steps = is_int8 ? ceil_div(inputs, sizeof(Cell)) : inputs;
    padded_outputs_ = ceil_div(outputs, kernels_.lanes) * kernels_.lanes;

    matrix_.bias = (bias_ = padded_copy(spec.bias, "bias", outputs, 0)).data();
    cells_ = Memory::on_huge_pages(padded_outputs_ * matrix_.steps * sizeof(Cell));
    matrix_.cells = cells_.as<Cell>();
    if (!is_int8) {
        pack<float>(weight);
        return;
    }
    matrix_.scales = (scales_ = padded_copy(spec.scale, "scale", outputs, 1)).data();
    matrix_.input_scales = (input_scales_ = padded_copy(spec.input_scale, "input_scale", inputs, 1)).data();
    pack<std::int8_t>(weight);
    sum_weights(weight);
    if (kernels_.saturates) spill_large_pairs();
}

Cell* Projection::vector_at(Index step, Index column) const {
    const Index first = column / kernels_.panel_width * kernels_.panel_width;
    const Index width = lesser(kernels_.panel_width, padded_outputs_ - first);
    return cells_.as<Cell>() + first * matrix_.steps + step * width + column - first;
}

template <class Value>
void Projection::pack(const View& weight) {
    constexpr Index kInCell = sizeof(Cell) / sizeof(Value), kSquare = 16;
    const Index steps = matrix_.steps, panel_width = kernels_.panel_width;
    const Index panels = ceil_div(padded_outputs_, panel_width);
    for_each_index(panels, threads_for(16 * work()), [&](Index panel) {
        const Index first = panel * panel_width, width = lesser(panel_width, padded_outputs_ - first);
        Cell* cells = vector_at(0, first);
        for (Index top = 0; top < steps; top += kSquare)
            for (Index column = 0; column < width; ++column)
                for (Index step = top; step < lesser(top + kSquare, steps); ++step) {
                    Value cell[kInCell] = {};
                    const Index count = first + column < outputs() ? lesser(kInCell, inputs() - step * kInCell) : 0;
                    for (Index i = 0; i < count; ++i) cell[i] = *weight.at<Value>(first + column, step * kInCell + i);
                    std::memcpy(cells + step * width + column, cell, sizeof cell);
                }
    });
}

void Projection::sum_weights(const View& weight) {
    sums_.resize(padded_outputs_);
    for (Index output = 0; output < outputs(); ++output) {
        std::int32_t sum = 0;
        for (Index input = 0; input < inputs(); ++input) sum += *weight.at<std::int8_t>(output, input);
        sums_[output] = sum;
    }
    matrix_.sums = sums_.data();
}

// Few pairs are too large, so setting one weight of each aside keeps the sums exact for about a tenth more work.
void Projection::spill_large_pairs() {
    const Index lanes = kernels_.lanes, weights = lanes * sizeof(Cell);
    spill_starts_ = {0};
    for (Index column = 0; column < padded_outputs_; column += lanes) {
        for (Index step = 0; step < matrix_.steps; ++step) {
            std::int8_t* kept = reinterpret_cast<std::int8_t*>(vector_at(step, column));
            const auto is_large = [&](Index i) { return std::abs(kept[i] + kept[i + 1]) > kLargestPair; };
            int large = 0;
            for (Index i = 0; i < weights; i += 2) large += is_large(i);
            if (!large) continue;
            spill_steps_.push_back(std::int32_t(step));
            spill_cells_.resize(spill_cells_.size() + lanes);
            std::int8_t* spilled = reinterpret_cast<std::int8_t*>(&spill_cells_.back() + 1 - lanes);
            for (Index i = 0; i < weights; i += 2)
                if (is_large(i)) std::swap(kept[i], spilled[i]);
        }
        spill_starts_.push_back(Index(spill_steps_.size()));
    }
    spill_cells_.shrink_to_fit();
    matrix_.spills = {spill_starts_.data(), spill_steps_.data(), spill_cells_.data()};
}

Index Projection::bytes() const {
    const std::size_t words =
        bias_.size() + scales_.size() + input_scales_.size() + sums_.size() + spill_steps_.size() + spill_cells_.size();
    return cells_.bytes() + Index(words * sizeof(Cell));
}

void Projection::run(const ProjectionCall& call) const {
    const FlatRows in(call.x, "x", inputs()), out(call.out, "out", outputs());
    const FlatRows residual = call.residual.given ? FlatRows(call.residual, "residual", outputs()) : out;
    require(in.count == out.count && residual.count == out.count, "x, residual and out differ in their rows");
    apply(in.count, in, out, nullptr, call.residual.given ? FloatRows(residual) : FloatRows{}, call.activation);
}

}  // namespace headwise
