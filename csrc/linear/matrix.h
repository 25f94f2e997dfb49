// A weight, packed for the instruction set that was selected when it was built.
#pragma once

#include "linear/kernels.h"
#include "runtime/checks.h"
#include "runtime/memory.h"

namespace headwise {

// backends/cpu/specs.py has the same structs, and explains them.
struct MatrixSpec {
    Weight weight, scale, input_scale;
    bool turned, is_table, uses_dot_instructions;
    HW_FIELDS(weight, scale, input_scale, turned, is_table, uses_dot_instructions)
};

struct UnpackCall {
    View weight, scale;
    HW_FIELDS(weight, scale)
};

struct LookupCall {
    View ids, out;
    HW_FIELDS(ids, out)
};

// It never changes once it is built, so any number of threads may read it.
class Matrix {
public:
    explicit Matrix(const MatrixSpec& spec);
    Matrix(const Matrix&) = delete;
    void unpack(const UnpackCall& call) const;
    void look_up(const LookupCall& call) const;
    void expand_row(Index row, float* to) const;
    Index bytes() const;

    const Panels& panels() const { return panels_; }
    const LinearKernels& kernels() const { return kernels_; }
    bool is_table() const { return panel_width_ == 1; }
    bool reads_inputs_like(const Matrix& other) const;

private:
    // Where one output's weights lie: each step has `pieces` of them, and in int4 a scale too.
    struct Place {
        char *first, *first_scale;
        Index piece_stride, step_stride;
    };

    void expect_arrays(const View& weight, const View& scale) const;
    Place place_of(Index row) const;
    template <class Copy>
    void for_each_piece(Index row, Copy copy) const;
    void pack_row(Index row, char* plain, const char* scales);
    void unpack_row(Index row, char* plain, char* scales) const;
    void flip_signs(char* plain) const;
    Index row_bytes() const;  // unpacked, and padded to whole steps

    const LinearKernels& kernels_;
    const Type type_;
    const Index panel_width_;
    Panels panels_{};
    Index padded_outputs_;
    Memory weights_;
    std::vector<float> scales_, input_scales_;
    std::vector<std::int32_t> sums_;
};

// A copy that any kernel can read in whole vectors. An array that is not given is all `usual`.
std::vector<float> padded_copy(const View& array, const char* name, Index size, float usual);

void check_id(Index id, Index rows);

}  // namespace headwise
