#include "linear/matrix.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "runtime/threads.h"

namespace headwise {
namespace {

constexpr Index kWidestVector = 16;
constexpr Index kMostInt8Inputs = 65536;  // 255 x 128 times this just fits in 32 bits
constexpr Index kRowsAtOnce = 64;
constexpr Index kScaleBytes = 2;  // in int4

Format format_of(Type type, const LinearKernels& kernels) {
    require(type != Type::int64 && type != Type::boolean, "a matrix holds floats, int8, or int4 in uint8");
    if (type == Type::bfloat16 && kernels.prefers_pairs()) return Format::pairs;
    return type == Type::int8 ? Format::int8 : type == Type::uint8 ? Format::int4 : Format(type);
}

// The bytes of one row of a two-axis array.
void copy_row(const View& array, Index row, char* bytes, bool into_array) {
    const Index size = bytes_of(array.type), count = array.shape[1];
    if (count == 0) return;  // such an array has no address
    char* first = static_cast<char*>(array.data) + row * array.stride[0] * size;
    const auto copy = [&](char* there, char* here, Index length) {
        into_array ? std::memcpy(there, here, length) : std::memcpy(here, there, length);
    };
    if (array.stride[1] == 1) return copy(first, bytes, count * size);
    for (Index i = 0; i < count; ++i) copy(first + i * array.stride[1] * size, bytes + i * size, size);
}

// Of one row of int4.
int integer_at(const char* plain, Index input) {
    return (std::uint8_t(plain[input / 8 * 4 + input % 4]) >> (input & 4) & 15) - 8;
}

int sum_of_group(const char* plain) {
    int sum = 0;
    for (Index i = 0; i < kGroup / 2; ++i) sum += (plain[i] & 15) + (plain[i] >> 4 & 15) - 16;
    return sum;
}

// Calls visit(row, room for its weights, room for its scales), on several threads.
template <class Visit>
void for_each_row(Index rows, Index row_bytes, Visit visit) {
    for_each_index(ceil_div(rows, kRowsAtOnce), threads_for(16 * double(rows) * double(row_bytes)), [&](Index i) {
        std::vector<char> plain(row_bytes + 1), scales(row_bytes + 1);
        for (Index row = i * kRowsAtOnce; row < lesser(rows, (i + 1) * kRowsAtOnce); ++row)
            visit(row, plain.data(), scales.data());
    });
}

}  // namespace

std::vector<float> padded_copy(const View& array, const char* name, Index size, float usual) {
    if (array.given) expect(array, name, Type::float32, {size});
    std::vector<float> copy(ceil_div(size, kWidestVector) * kWidestVector);
    for (Index i = 0; i < size; ++i) copy[i] = array.given ? *array.at<float>(i) : usual;
    return copy;
}

void check_id(Index id, Index rows) {
    if (id < 0 || id >= rows)
        throw std::out_of_range("index out of range: " + std::to_string(id) + " in an embedding table of " +
                                std::to_string(rows) + " rows");
}

Matrix::Matrix(const MatrixSpec& spec)
    : kernels_(selected_linear_kernels(spec.uses_dot_instructions)),
      type_(spec.weight.type),
      panel_width_(spec.is_table ? 1 : kernels_.panel_width) {
    const Format format = panels_.format = format_of(type_, kernels_);
    require(format != Format::int4 || spec.input_scale.given, "an int4 matrix needs its input_scale");
    require(is_integer(format) || !(spec.scale.given || spec.input_scale.given || spec.turned),
            "only integers have scales, or are turned");
    const Index outputs = panels_.outputs = spec.weight.shape[0];
    const Index inputs = panels_.inputs = format == Format::int4 ? spec.input_scale.shape[0] : spec.weight.shape[1];
    require(format != Format::int8 || inputs <= kMostInt8Inputs, "an int8 matrix has at most 65536 inputs");
    panels_.steps = ceil_div(inputs, inputs_in_step(format));
    expect_arrays(spec.weight, spec.scale);

    padded_outputs_ = spec.is_table ? outputs : ceil_div(outputs, kernels_.lanes) * kernels_.lanes;
    weights_ = Memory::on_huge_pages(padded_outputs_ * panels_.steps * bytes_in_step(format));
    panels_.weights = weights_.as<char>();
    if (is_integer(format)) {
        input_scales_ = padded_copy(spec.input_scale, "input_scale", inputs, 1);
        scales_ = padded_copy(format == Format::int8 ? spec.scale : Weight{}, "scale", outputs, 0);
        sums_.resize(format == Format::int8 ? padded_outputs_ : 0);
        panels_.input_scales = input_scales_.data(), panels_.is_turned = spec.turned;
        panels_.scales = scales_.data(), panels_.sums = sums_.data();
    }
    for_each_row(padded_outputs_, row_bytes(), [&](Index row, char* plain, char* scales) {
        std::fill_n(plain, row_bytes(), 0), std::fill_n(scales, panels_.steps * kScaleBytes, 0);
        if (row < outputs) copy_row(spec.weight, row, plain, false);
        if (row < outputs && format == Format::int4) copy_row(spec.scale, row, scales, false);
        pack_row(row, plain, scales);
    });
}

void Matrix::expect_arrays(const View& weight, const View& scale) const {
    const bool is_int4 = panels_.format == Format::int4;
    expect(weight, "weight", type_, {panels_.outputs, is_int4 ? row_bytes() : panels_.inputs});
    if (is_int4) expect(scale, "scale", Type::float16, {panels_.outputs, panels_.steps});
    if (panels_.format == Format::int8) expect(scale, "scale", Type::float32, {panels_.outputs});
}

Index Matrix::row_bytes() const {
    return panels_.steps * (bytes_in_step(panels_.format) - (panels_.format == Format::int4 ? kScaleBytes : 0));
}

Matrix::Place Matrix::place_of(Index row) const {
    const Index column = row % panel_width_, width = lesser(panel_width_, padded_outputs_ - (row - column));
    const Index step_bytes = bytes_in_step(panels_.format), piece_bytes = lesser(step_bytes, sizeof(Cell));
    char* panel = weights_.as<char>() + (row - column) * panels_.steps * step_bytes;
    return {panel + column * piece_bytes, panel + width * (kGroup / 2) + column * kScaleBytes, width * piece_bytes,
            width * step_bytes};
}

// Calls copy(a packed piece, its place among the plain weights or scales, its size, whether it is a scale).
template <class Copy>
void Matrix::for_each_piece(Index row, Copy copy) const {
    const Place place = place_of(row);
    const auto copy_all = [&](auto size, Index pieces) {
        for (Index step = 0, steps = panels_.steps; step < steps; ++step)
            for (Index i = 0; i < pieces; ++i)
                copy(place.first + step * place.step_stride + i * place.piece_stride, (step * pieces + i) * size, size,
                     false);
    };
    if (panels_.format == Format::int4) {
        copy_all(std::integral_constant<Index, sizeof(Cell)>{}, kGroupCells);
        for (Index step = 0; step < panels_.steps; ++step)
            copy(place.first_scale + step * place.step_stride, step * kScaleBytes, kScaleBytes, true);
    } else if (is_table()) {
        copy(place.first, 0, row_bytes(), false);
    } else if (bytes_in_step(panels_.format) == sizeof(Cell)) {
        copy_all(std::integral_constant<Index, sizeof(Cell)>{}, 1);
    } else {
        copy_all(std::integral_constant<Index, 2>{}, 1);
    }
}

void Matrix::flip_signs(char* plain) const {
    if (panels_.format == Format::int8 && kernels_.has_unsigned_weights)
        for (Index i = 0, bytes = row_bytes(); i < bytes; ++i) plain[i] ^= char(0x80);
}

void Matrix::pack_row(Index row, char* plain, const char* scales) {
    if (panels_.format == Format::int8) {
        const auto* integers = reinterpret_cast<const std::int8_t*>(plain);
        sums_[row] = std::accumulate(integers, integers + panels_.inputs, 0);
    } else if (panels_.format == Format::int4) {
        Scratch scratch;
        float* sizes = scratch.take(panels_.steps);
        kernels_.read_row({const_cast<char*>(scales), Type::float16, 1}, panels_.steps, sizes);
        double sum = 0;
        for (Index step = 0; step < panels_.steps; ++step)
            sum += double(sizes[step]) * sum_of_group(plain + step * (kGroup / 2));
        scales_[row] = float(sum);
    }
    flip_signs(plain);
    for_each_piece(row, [=](char* packed, Index place, auto size, bool is_scale) {
        std::memcpy(packed, (is_scale ? scales : plain) + place, size);
    });
}

void Matrix::unpack_row(Index row, char* plain, char* scales) const {
    for_each_piece(row, [=](const char* packed, Index place, auto size, bool is_scale) {
        std::memcpy((is_scale ? scales : plain) + place, packed, size);
    });
    flip_signs(plain);
}

void Matrix::unpack(const UnpackCall& call) const {
    expect_arrays(call.weight, call.scale);
    for_each_row(panels_.outputs, row_bytes(), [&](Index row, char* plain, char* scales) {
        unpack_row(row, plain, scales);
        copy_row(call.weight, row, plain, true);
        if (panels_.format == Format::int4) copy_row(call.scale, row, scales, true);
        if (panels_.format == Format::int8) *call.scale.at<float>(row) = scales_[row];
    });
}

void Matrix::expand_row(Index row, float* to) const {
    const Index inputs = panels_.inputs, steps = panels_.steps;
    Scratch scratch;
    char *plain = scratch.take<char>(row_bytes()), *scales = scratch.take<char>(steps * kScaleBytes);
    unpack_row(row, plain, scales);
    if (!is_integer(panels_.format)) return kernels_.read_row({plain, type_, 1}, inputs, to);
    if (panels_.format == Format::int8) {
        const float scale = scales_[row];
        for (Index i = 0; i < inputs; ++i) to[i] = std::int8_t(plain[i]) * scale;
    } else {
        float* sizes = scratch.take(steps);
        kernels_.read_row({scales, Type::float16, 1}, steps, sizes);
        for (Index i = 0; i < inputs; ++i) to[i] = float(integer_at(plain, i)) * sizes[i / kGroup];
    }
    if (panels_.is_turned) kernels_.turn(to, inputs);
    for (Index i = 0; i < inputs; ++i) to[i] *= input_scales_[i];
}

void Matrix::look_up(const LookupCall& call) const {
    const Index count = call.ids.shape[0];
    expect(call.ids, "ids", Type::int64, {count});
    expect(call.out, "out", Type::float32, {count, panels_.inputs});
    require_rows(call.out);
    for_each_index(count, threads_for(32 * double(count) * double(panels_.inputs)), [&](Index i) {
        const Index id = *call.ids.at<Index>(i);
        check_id(id, panels_.outputs);
        expand_row(id, call.out.at<float>(i));
    });
}

bool Matrix::reads_inputs_like(const Matrix& other) const {
    return panels_.format == other.panels_.format && panels_.is_turned == other.panels_.is_turned &&
           input_scales_ == other.input_scales_;
}

Index Matrix::bytes() const {
    const std::size_t words = scales_.size() + input_scales_.size() + sums_.size();
    return weights_.bytes() + Index(words * sizeof(Cell));
}

}  // namespace headwise
