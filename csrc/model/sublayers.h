// The sublayers of a transformer, over packed projections.
#pragma once

#include "model/spec.h"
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

class Norm {
public:
    Norm(const NormSpec& spec, Index width);
    Norm(Norm&&) = default;  // a copy's scaling would point into the original
    Norm& operator=(Norm&&) = default;
    void apply(Index rows, FloatRows in, FloatRows out) const { kernels_->normalize(scaling_, rows, in, out); }
    const Scaling* scaling() const { return &scaling_; }

private:
    const LinearKernels* kernels_ = &selected_linear_kernels();
    std::vector<float> weight_, bias_;
    Scaling scaling_;
};

std::optional<Norm> norm_of(const std::optional<NormSpec>& spec, Index width);

// x becomes norm_after(x + norm_output(output(units(input(norm_before(x)))))).
class Sublayer {
public:
    Index width() const { return input_->inputs(); }
    Stretches first_weights() const { return input_->stretches(); }
    double work() const { return work_; }  // for each row
    // From the units to the new x.
    void close(Index rows, const Input& units, FloatRows residual, FloatRows out, Stretches following) const;

protected:
    Sublayer(Shared<Projection> input, Shared<Projection> output, const SublayerNorms& norms);
    Input normalized(FloatRows x) const { return {x, norm_before_ ? norm_before_->scaling() : nullptr}; }

    Shared<Projection> input_, output_;
    std::optional<Norm> norm_before_, norm_output_, norm_after_;
    double work_;
};

class FeedForward : public Sublayer {
public:
    explicit FeedForward(const FeedForwardSpec& spec);
    void run(const FeedForwardCall& call) const;  // with no residual
    void apply(Index rows, FloatRows x, FloatRows residual, FloatRows out, Stretches following) const;

private:
    Activation activation_;
    bool is_gated_;
};

// The query heads that read each key-value head.
class HeadGroups {
public:
    explicit HeadGroups(const std::vector<Index>& kv_index);
    Index kv_heads() const { return Index(first_heads_.size()) - 1; }
    Span heads_of(Span kv_heads) const { return {first_heads_[kv_heads.begin], first_heads_[kv_heads.end]}; }

    Index heads;
    bool has_even_groups = true;  // the attention kernel takes no others at once

private:
    std::vector<Index> first_heads_;  // of each key-value head, and then the number of heads
};

class Attention : public Sublayer, public HeadGroups {
public:
    explicit Attention(const AttentionSpec& spec);
    // To all queries, then all keys, then all values. Cross attention's keys and values come from `source`.
    void project(Index rows, FloatRows x, FloatRows qkv, bool queries_only) const;

    Index query_width() const { return output_->inputs(); }
    Index key_width() const { return kv_heads() * head_size; }
    Index qkv_width() const { return input_->outputs(); }
    // Whether a query's answer depends on where it stands.
    bool reads_positions() const { return causal || window || positions != Positions::none; }
    bool is_paged() const { return causal || source; }

    Index head_size;
    bool has_even_biases;  // the attention kernel takes several heads at once only if those are one stride apart
    float scale, softcap;
    bool causal;
    std::optional<Index> window;
    Positions positions;
    Index rotation;
    std::vector<Index> bias_rows;
    std::optional<Norm> query_norm, key_norm;
    std::vector<Shared<Projection>> position_keys, position_queries;  // none, or one for each head
    Shared<Projection> source;
    std::optional<ShortHeads> short_heads;
};

}  // namespace headwise
