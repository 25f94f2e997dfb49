#include "model/biases.h"

#include <algorithm>

namespace headwise {
namespace {

const View& given_bias(const Attention& attention, const Batch& batch) {
    return attention.source ? batch.source_bias : batch.score_bias;
}

void check_buckets(const Attention& attention, const Batch& batch) {
    expect(batch.buckets, "buckets", Type::int64, {2 * batch.length - 1});
    require_rows(batch.buckets);
    const Index* first = batch.buckets.at<Index>(0);
    const auto [least, most] = std::minmax_element(first, first + batch.buckets.shape[0]);
    for (const auto* tables : {&attention.position_keys, &attention.position_queries})
        require(tables->empty() || (*least >= 0 && *most < tables->front()->outputs()),
                "a bucket lies outside the table of positions");
}

}  // namespace

void check_bias(const Attention& attention, const Batch& batch) {
    if (attention.heads == 0) return;
    const Index keys = attention.source ? batch.source_slots : batch.past + batch.length;
    const View& given = given_bias(attention, batch);
    if (attention.positions >= Positions::relative)
        require(!given.given, "score_bias cannot be added to relative or disentangled positions");
    if (attention.positions == Positions::disentangled) return check_buckets(attention, batch);
    if (attention.positions == Positions::relative) {
        const View& table = batch.relative_bias;
        expect(table, "relative_bias", Type::float32, {table.shape[0], table.shape[1] | 1});
        require(table.shape[1] / 2 >= keys - 1, "relative_bias is too narrow");
        for (const Index row : attention.bias_rows)
            require(row >= 0 && row < table.shape[0], "relative_bias lacks a head's row");
        require_rows(table);
    } else if (given.given) {
        const char* name = attention.source ? "source_bias" : "score_bias";
        expect_broadcast(given, name, Type::float32, {Index(batch.texts.size()), attention.heads, batch.length, keys});
        require(given.shape[3] == keys, "a bias needs a column for each key");
        require_rows(given);
    } else {
        return;
    }
    // A cache holds no padding, so a hole would shift the later keys against their columns.
    for (const Runs& runs : (attention.source ? batch.source_tokens : batch.tokens).runs)
        require(!attention.is_paged() || runs.size() <= 1, "a text with a bias on its scores has padding inside it");
}

View bias_of(const Attention& attention, const Batch& batch, Index sample, Span heads, Span slots, Span keys) {
    View bias = given_bias(attention, batch);
    if (attention.positions == Positions::relative) {
        const View& table = batch.relative_bias;
        const Index column = table.shape[1] / 2 + keys.begin - batch.past - slots.begin;
        bias = {table.at<float>(attention.bias_rows[heads.begin], column),
                true,
                Type::float32,
                4,
                {},
                {0, table.stride[0], -1, 1}};
    } else if (bias.given) {
        bias.data = bias.at<float>(sample, heads.begin, slots.begin, keys.begin);
    }
    bias.shape[0] = 1, bias.shape[1] = heads.size(), bias.shape[2] = slots.size(), bias.shape[3] = keys.size();
    return bias;
}

DisentangledBias::DisentangledBias(const Attention& attention, const Batch& batch, Index head, Span slots,
                                   Span key_slots, FloatRows keys, Index most_rows)
    : attention_(attention), head_(head), key_slots_(key_slots), buckets_(batch.buckets.at<Index>(batch.length - 1)) {
    const auto [least, most] =
        std::minmax_element(buckets_ + key_slots.begin - (slots.end - 1), buckets_ + key_slots.end - slots.begin);
    used_ = {*least, *most + 1};
    of_queries_ = take_rows(scratch_, most_rows, used_.size());
    of_keys_ = take_rows(scratch_, key_slots.size(), used_.size());
    bias_ = take_rows(scratch_, most_rows, key_slots.size());
    // Where a table is absent, every row is the same row of zeros.
    if (attention.position_keys.empty()) std::fill_n(of_queries_.data, used_.size(), 0.0f), of_queries_.stride = 0;
    if (attention.position_queries.empty())
        std::fill_n(of_keys_.data, used_.size(), 0.0f), of_keys_.stride = 0;
    else
        attention.position_queries[head]->apply_part(used_, key_slots.size(), {keys}, of_keys_);
}

View DisentangledBias::of(Span slots, FloatRows queries) const {
    if (!attention_.position_keys.empty())
        attention_.position_keys[head_]->apply_part(used_, slots.size(), {queries}, of_queries_);
    const Index keys = key_slots_.size(), first = used_.begin;
    const float scale = attention_.scale;
    const FloatRows of_keys = of_keys_;
    for (Index row = 0; row < slots.size(); ++row) {
        const Index* buckets = buckets_ + key_slots_.begin - slots.begin - row;
        const float* of_query = of_queries_[row];
        float* bias = bias_[row];
        for (Index key = 0; key < keys; ++key)
            bias[key] = (of_query[buckets[key] - first] + of_keys[key][buckets[key] - first]) * scale;
    }
    return {bias_.data, true, Type::float32, 4, {1, 1, slots.size(), keys}, {0, 0, bias_.stride, 1}};
}

}  // namespace headwise
