#include "model/sublayers.h"

namespace headwise {
namespace {

// One for each head of an array of [H, R, head size], which gives a head's products with its R rows.
std::vector<Shared<Projection>> projections_of(const Weight& tables, Index heads, Index head_size) {
    std::vector<Shared<Projection>> found;
    if (!tables.given) return found;
    const Index rows = tables.shape[1];
    expect(tables, "a table of positions", Type::float32, {heads, rows, head_size});
    for (Index head = 0; head < heads; ++head) {
        const Weight table{{tables.at<float>(head),
                            true,
                            Type::float32,
                            2,
                            {rows, head_size, 1, 1},
                            {tables.stride[1], tables.stride[2], 0, 0}}};
        const auto matrix = std::make_shared<Matrix>(MatrixSpec{table, {}, {}, false, false, true});
        found.push_back(std::make_shared<Projection>(ProjectionSpec{{{matrix, 0, rows, {}}}}));
    }
    return found;
}

}  // namespace

FloatRows take_rows(Scratch& scratch, Index rows, Index width) {
    const Index stride = (ceil_div(width, 16) | 1) * 16;
    return {scratch.take(rows * stride), stride};
}

Norm::Norm(const NormSpec& spec, Index width)
    : weight_(padded_copy(spec.weight, "a norm's weight", width, 1)),
      bias_(padded_copy(spec.bias, "a norm's bias", width, 0)),
      scaling_{width,
               weight_.data(),
               bias_.data(),
               float(spec.eps),
               spec.kind == NormKind::layer,
               spec.kind != NormKind::scale} {}

std::optional<Norm> norm_of(const std::optional<NormSpec>& spec, Index width) {
    return spec ? std::make_optional<Norm>(*spec, width) : std::nullopt;
}

Sublayer::Sublayer(Shared<Projection> input, Shared<Projection> output, const SublayerNorms& norms)
    : input_(std::move(input)),
      output_(std::move(output)),
      norm_before_(norm_of(norms.before, width())),
      norm_output_(norm_of(norms.output, width())),
      norm_after_(norm_of(norms.after, width())),
      work_(input_->work() + output_->work()) {
    require(output_->outputs() == width(), "a sublayer must give rows as wide as those it takes");
}

void Sublayer::close(Index rows, const Input& units, FloatRows residual, FloatRows out, Stretches following) const {
    if (norm_output_) {
        Scratch scratch;
        const FloatRows change = take_rows(scratch, rows, width());
        output_->apply(rows, units, change, following);
        norm_output_->apply(rows, change, change);
        for (Index row = 0; row < rows; ++row)
            for (Index i = 0; i < width(); ++i) out[row][i] = change[row][i] + (residual.data ? residual[row][i] : 0);
    } else {
        output_->apply(rows, units, out, following, residual);
    }
    if (norm_after_) norm_after_->apply(rows, out, out);
}

FeedForward::FeedForward(const FeedForwardSpec& spec)
    : Sublayer(spec.up, spec.down, spec.norms), activation_(spec.activation), is_gated_(spec.is_gated) {
    require(output_->inputs() * (1 + is_gated_) == input_->outputs(), "up and down differ in their units");
}

void FeedForward::apply(Index rows, FloatRows x, FloatRows residual, FloatRows out, Stretches following) const {
    Scratch scratch;
    const FloatRows up = take_rows(scratch, rows, input_->outputs());
    input_->apply(rows, normalized(x), up, output_->stretches(), {}, is_gated_ ? Activation::none : activation_);
    close(rows, {up, nullptr, is_gated_, activation_}, residual, out, following);
}

void FeedForward::run(const FeedForwardCall& call) const {
    const FlatRows in(call.x, "x", width()), out(call.out, "out", width());
    require(in.count == out.count, "x and out differ in their rows");
    if (width() == 0) return;
    for_each_block(in.count, work(),
                   [&](Span rows) { apply(rows.size(), in.from(rows.begin), {}, out.from(rows.begin), {}); });
}

HeadGroups::HeadGroups(const std::vector<Index>& kv_index) : heads(Index(kv_index.size())) {
    for (Index head = 0; head < heads; ++head) {
        if (!head || kv_index[head] != kv_index[head - 1]) first_heads_.push_back(head);
        require(kv_index[head] == Index(first_heads_.size()) - 1, "kv_index must count up from 0");
    }
    first_heads_.push_back(heads);
    for (Index i = 0; i < kv_heads(); ++i) has_even_groups &= heads_of({i, i + 1}).size() * kv_heads() == heads;
}

Attention::Attention(const AttentionSpec& spec)
    : Sublayer(spec.qkv, spec.output, spec.norms),
      HeadGroups(spec.kv_index),
      head_size(spec.head_size),
      scale(float(spec.scale)),
      softcap(float(spec.softcap)),
      causal(spec.causal),
      window(spec.window),
      positions(spec.positions),
      rotation(spec.rotation),
      bias_rows(spec.bias_rows),
      source(spec.source.value_or(nullptr)),
      short_heads(spec.short_heads) {
    const bool has_size = !heads || (head_size > 0 && head_size <= query_width());
    require(has_size && heads * head_size == query_width() &&
                qkv_width() == query_width() + (source ? 0 : 2 * key_width()) &&
                (!source || source->outputs() == 2 * key_width()),
            "the projections do not fit those heads");
    require(softcap >= 0 && window.value_or(0) >= 0, "a soft-cap or a window is negative");
    require(causal || !short_heads, "only causal attention has short heads");
    if (short_heads) short_heads->check(kv_heads());
    require(!source || !(reads_positions() || spec.key_norm), "cross attention takes no positions or key norm");
    require((positions == Positions::disentangled) == (spec.position_keys.given || spec.position_queries.given),
            "disentangled positions, and no others, need a table of positions");
    require(positions != Positions::disentangled || !(causal || softcap),
            "disentangled positions cannot be causal or soft-capped");
    require(Index(bias_rows.size()) == (positions == Positions::relative ? heads : 0),
            "relative positions, and no others, need a bias row for each head");
    if (heads) query_norm = norm_of(spec.query_norm, head_size), key_norm = norm_of(spec.key_norm, head_size);
    position_keys = projections_of(spec.position_keys, heads, head_size);
    position_queries = projections_of(spec.position_queries, heads, head_size);
    has_even_biases = positions != Positions::disentangled;
    for (std::size_t i = 1; i < bias_rows.size(); ++i) has_even_biases &= bias_rows[i] - 1 == bias_rows[i - 1];
}

void Attention::project(Index rows, FloatRows x, FloatRows qkv, bool queries_only) const {
    input_->apply_first(queries_only ? query_width() : qkv_width(), rows, normalized(x), qkv, output_->stretches());
}

}  // namespace headwise
