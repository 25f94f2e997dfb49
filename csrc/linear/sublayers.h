// The sublayers of a transformer, over packed projections.
#pragma once

#include "linear/projection.h"
#include "runtime/threads.h"

namespace headwise {

// Rows in scratch memory. They are never a multiple of 256 bytes apart, or a column would crowd a few cache sets.
FloatRows take_rows(Scratch& scratch, Index rows, Index width);

// Calls visit(rows) for blocks that cover `rows`. Where there are enough, each thread takes its own blocks through
// all of `visit` while they are in its cache. Fewer rows make one block, and the threads share each projection.
template <class Visit>
void for_each_block(Index rows, double work_per_row, Visit visit) {
    constexpr Index kFewest = 48, kMost = 96;
    const Index threads = threads_for(double(rows) * work_per_row);
    if (rows < kFewest * threads) return visit(Span{0, rows});
    const Index blocks = ceil_div(rows, kMost * threads) * threads;
    for_each_index(blocks, threads, [&](Index i) { visit(Span{i * rows / blocks, (i + 1) * rows / blocks}); });
}

// Recipe: numbers {width, eps, centred}; arrays {weight, bias}.
class Norm : public Part {
public:
    explicit Norm(const Recipe& recipe);
    Index width() const { return scaling_.width; }
    void apply(Index rows, FloatRows in, FloatRows out) const { kernels_.normalize(scaling_, rows, in, out); }

private:
    const LinearKernels& kernels_ = selected_linear_kernels();
    std::vector<float> weight_, bias_;
    Scaling scaling_;
};

// x becomes norm_after(x + output(units(input(norm_before(x))))). Its recipe's parts start with those four.
class Sublayer : public Part {
public:
    Index width() const { return input_->inputs(); }
    const Matrix* first_matrix() const { return input_->matrix(); }
    const Matrix* last_matrix() const { return output_->matrix(); }
    virtual double work() const { return input_->work() + output_->work(); }
    // From the units to the new x.
    void close(Index rows, FloatRows units, FloatRows residual, FloatRows out, const Matrix* following) const;

protected:
    explicit Sublayer(const Recipe& recipe);
    FloatRows normalized(Index rows, FloatRows x, Scratch& scratch) const;

    Shared<Projection> input_, output_;
    Shared<Norm> norm_before_, norm_after_;
};

// Recipe: numbers {activation}; a fifth part, the gate. Call, with no residual: inputs {x}; outputs {out}.
class FeedForward : public Sublayer {
public:
    explicit FeedForward(const Recipe& recipe);
    void run(const Call& call) const override;
    double work() const override { return Sublayer::work() + (gate_ ? gate_->work() : 0); }
    void apply(Index rows, FloatRows x, FloatRows residual, FloatRows out, const Matrix* following) const;

private:
    Shared<Projection> gate_;
    Activation activation_;
};

// Recipe: numbers {heads, scale, window, rotation}, where -1 is none; arrays {each head's row of the relative bias}.
class SelfAttention : public Sublayer {
public:
    explicit SelfAttention(const Recipe& recipe);
    // To all queries, then all keys, then all values.
    void project(Index rows, FloatRows x, FloatRows qkv) const;
    Index inner_width() const { return output_->inputs(); }

    Index heads, head_size, window, rotation;
    float scale;
    std::vector<Index> bias_rows;
};

}  // namespace headwise
