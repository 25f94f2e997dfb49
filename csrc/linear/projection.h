// A matrix, packed for the instruction set that was selected when it was built.
#pragma once

#include "linear/matrix.h"
#include "runtime/checks.h"
#include "runtime/memory.h"

namespace headwise {

template <class T>
using Shared = std::shared_ptr<const T>;

// backends/cpu/specs.py has the same two structs, and explains them.
struct ProjectionSpec {
    Weight weight, bias, scale, input_scale;
    bool uses_dot_instructions;
    HW_FIELDS(weight, bias, scale, input_scale, uses_dot_instructions)
};

struct ProjectionCall {
    View x, out;
    Activation activation;
    View residual;
    HW_FIELDS(x, out, activation, residual)
};

// It never changes once it is built, so any number of threads may run it.
class Projection {
public:
    explicit Projection(const ProjectionSpec& spec);
    void run(const ProjectionCall& call) const;
    Index bytes() const;

    Index inputs() const { return matrix_.inputs; }
    Index outputs() const { return matrix_.outputs; }
    const Matrix* matrix() const { return &matrix_; }
    double work() const { return double(matrix_.steps) * double(matrix_.outputs); }  // for each row

    void apply(Index rows, FloatRows in, FloatRows out, const Matrix* following = nullptr, FloatRows other = {},
               Activation activation = Activation::none, bool multiplies = false) const {
        kernels_.project({&matrix_, rows, outputs(), in, out, activation, other, multiplies, following});
    }
    // At least the first `columns` outputs. `out` has room for all.
    void apply_first(Index columns, Index rows, FloatRows in, FloatRows out, const Matrix* following) const {
        kernels_.project({&matrix_, rows, columns, in, out, Activation::none, {}, false, following});
    }

private:
    template <class Value>
    void pack(const View& weight);
    void sum_weights(const View& weight);
    void spill_large_pairs();
    Cell* vector_at(Index step, Index column) const;

    const LinearKernels& kernels_;
    Matrix matrix_{};
    Index padded_outputs_;
    Memory cells_;
    std::vector<float> bias_, scales_, input_scales_;
    std::vector<std::int32_t> sums_, spill_steps_;
    std::vector<Index> spill_starts_;
    std::vector<Cell> spill_cells_;
};

// A copy that any kernel can read in whole vectors. An array that is not given is all `usual`.
std::vector<float> padded_copy(const View& array, const char* name, Index size, float usual);

// The rows of an array of [..., width], whose leading axes must lie as one.
struct FlatRows : FloatRows {
    FlatRows(const View& array, const char* name, Index width);
    Index count = 1;
};

}  // namespace headwise
