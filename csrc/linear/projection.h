// Parts of packed matrices side by side, with their biases.
#pragma once

#include "linear/matrix.h"

namespace headwise {

template <class T>
using Shared = std::shared_ptr<const T>;

// backends/cpu/specs.py has the same structs, and explains them.
struct Part {
    Shared<Matrix> matrix;
    Index start, stop;
    Weight bias;
    HW_FIELDS(matrix, start, stop, bias)
};

struct ProjectionSpec {
    std::vector<Part> parts;
    HW_FIELDS(parts)
};

struct ProjectionCall {
    View x, out;
    Activation activation;
    HW_FIELDS(x, out, activation)
};

// It never changes once it is built, so any number of threads may run it.
class Projection {
public:
    explicit Projection(const ProjectionSpec& spec);
    Projection(const Projection&) = delete;
    void run(const ProjectionCall& call) const;

    Index inputs() const { return matrices_[0]->panels().inputs; }
    Index outputs() const { return outputs_; }
    double work() const { return work_; }  // for each row
    Stretches stretches() const { return {stretches_.data(), stretches_.back().items.end}; }

    void apply(Index rows, const Input& in, FloatRows out, Stretches following = {}, FloatRows addend = {},
               Activation activation = Activation::none) const {
        matrices_[0]->kernels().project({stretches(), rows, in, out, activation, addend, following});
    }
    // At least the first `columns` outputs. `out` has room for all.
    void apply_first(Index columns, Index rows, const Input& in, FloatRows out, Stretches following) const;
    // Just these outputs, of a projection that is one whole matrix.
    void apply_part(Span columns, Index rows, const Input& in, FloatRows out) const;

private:
    void add(const Part& part);

    std::vector<Shared<Matrix>> matrices_;  // of each stretch, as are the biases
    std::vector<std::vector<float>> biases_;
    std::vector<Stretch> stretches_;
    Index outputs_ = 0;
    double work_ = 0;
};

// The rows of an array of [..., width], whose leading axes must lie as one.
struct FlatRows : FloatRows {
    FlatRows(const View& array, const char* name, Index width);
    Index count = 1;
};

}  // namespace headwise
