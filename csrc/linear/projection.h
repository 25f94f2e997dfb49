// A matrix, packed for the instruction set that was selected when it was built.
#pragma once

#include "linear/part.h"
#include "runtime/memory.h"

namespace headwise {

// Recipe: numbers {may use a dot instruction}; arrays {weight [N, K], bias, and for int8 scales [N], input scales [K]}.
// Call: numbers {activation}; inputs {x [..., K], residual [..., N]}; outputs {[..., N]}.
class Projection : public Part {
public:
    explicit Projection(const Recipe& recipe);
    void run(const Call& call) const override;
    Index bytes() const override;

    Index inputs() const { return matrix_.inputs; }
    Index outputs() const { return matrix_.outputs; }
    const Matrix* matrix() const { return &matrix_; }
    double work() const { return double(matrix_.steps) * double(matrix_.outputs); }  // for each row

    void apply(Index rows, FloatRows in, FloatRows out, const Matrix* following = nullptr, FloatRows other = {},
               Activation activation = Activation::none, bool multiplies = false) const {
        kernels_.project({&matrix_, rows, in, out, activation, other, multiplies, following});
    }

private:
    template <class Weight>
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

Activation checked_activation(double number);
// A copy that any kernel can read in whole vectors. An array that is not given is all `usual`.
std::vector<float> padded_copy(const View& array, const char* name, Index size, float usual);

// The rows of an array of [..., width], whose leading axes must lie as one.
struct FlatRows : FloatRows {
    FlatRows(const View& array, const char* name, Index width);
    Index count = 1;
};

}  // namespace headwise
