#include "linear/sublayers.h"

namespace headwise {
namespace {

Index whole(double number) {
    require(number >= -1 && number <= 0x1p40, "a size is out of range");
    return Index(number);
}

}  // namespace

FloatRows take_rows(Scratch& scratch, Index rows, Index width) {
    const Index stride = (ceil_div(width, 16) | 1) * 16;
    return {scratch.take(rows * stride), stride};
}

Norm::Norm(const Recipe& recipe) {
    recipe.expect_counts(3, 2, 0);
    const Index width = whole(recipe.numbers[0]);
    require(width >= 0, "a norm needs a width");
    weight_ = padded_copy(recipe.arrays[0], "a norm's weight", width, 1);
    bias_ = padded_copy(recipe.arrays[1], "a norm's bias", width, 0);
    scaling_ = {width, weight_.data(), bias_.data(), float(recipe.numbers[1]), recipe.numbers[2] != 0};
}

Sublayer::Sublayer(const Recipe& recipe) {
    require(recipe.parts.size() >= 4, "a sublayer has too few parts");
    input_ = recipe.required<Projection>(0), output_ = recipe.required<Projection>(1);
    norm_before_ = recipe.optional<Norm>(2), norm_after_ = recipe.optional<Norm>(3);
    require(output_->outputs() == width(), "a sublayer must give rows as wide as those it takes");
    for (const auto& norm : {norm_before_, norm_after_})
        require(!norm || norm->width() == width(), "a norm is not as wide as its sublayer");
}

FloatRows Sublayer::normalized(Index rows, FloatRows x, Scratch& scratch) const {
    if (!norm_before_) return x;
    const FloatRows result = take_rows(scratch, rows, width());
    norm_before_->apply(rows, x, result);
    return result;
}

void Sublayer::close(Index rows, FloatRows units, FloatRows residual, FloatRows out, const Matrix* following) const {
    output_->apply(rows, units, out, following, residual);
    if (norm_after_) norm_after_->apply(rows, out, out);
}

FeedForward::FeedForward(const Recipe& recipe) : Sublayer(recipe) {
    recipe.expect_counts(1, 0, 5);
    gate_ = recipe.optional<Projection>(4), activation_ = checked_activation(recipe.numbers[0]);
    require(output_->inputs() == input_->outputs(), "up and down differ in their units");
    require(!gate_ || (gate_->inputs() == width() && gate_->outputs() == input_->outputs()), "gate and up differ");
}

void FeedForward::apply(Index rows, FloatRows x, FloatRows residual, FloatRows out, const Matrix* following) const {
    Scratch scratch;
    const FloatRows in = normalized(rows, x, scratch), units = take_rows(scratch, rows, input_->outputs());
    if (gate_) {
        input_->apply(rows, in, units, gate_->matrix());
        gate_->apply(rows, in, units, last_matrix(), units, activation_, true);
    } else {
        input_->apply(rows, in, units, last_matrix(), {}, activation_);
    }
    close(rows, units, residual, out, following);
}

void FeedForward::run(const Call& call) const {
    require(call.inputs.size() == 1 && call.outputs.size() == 1, "a call is malformed");
    const FlatRows in(call.inputs[0], "x", width()), out(call.outputs[0], "out", width());
    require(in.count == out.count, "x and out differ in their rows");
    if (width() == 0) return;
    for_each_block(in.count, work(),
                   [&](Span rows) { apply(rows.size(), in.from(rows.begin), {}, out.from(rows.begin), nullptr); });
}

SelfAttention::SelfAttention(const Recipe& recipe) : Sublayer(recipe) {
    recipe.expect_counts(4, 1, 4);
    heads = whole(recipe.numbers[0]), scale = float(recipe.numbers[1]);
    window = whole(recipe.numbers[2]), rotation = whole(recipe.numbers[3]);
    head_size = heads > 0 ? inner_width() / heads : 0;
    require(heads * head_size == inner_width() && input_->outputs() == 3 * inner_width() && (head_size > 0 || !heads),
            "qkv and out do not fit that many heads");
    require(rotation < 0 || head_size % 2 == 0, "a rotated head needs an even size");
    if (const View& rows = recipe.arrays[0]; rows.given) {
        expect(rows, "bias_heads", Type::int64, {heads});
        for (Index head = 0; head < heads; ++head) bias_rows.push_back(*rows.at<Index>(head));
    }
}

void SelfAttention::project(Index rows, FloatRows x, FloatRows qkv) const {
    Scratch scratch;
    input_->apply(rows, normalized(rows, x, scratch), qkv, last_matrix());
}

}  // namespace headwise
