#include "model/batch.h"

#include <algorithm>

namespace headwise {
namespace {

void require_rows(const View& array) {
    const int last = array.rank - 1;
    require(array.stride[last] == 1 || array.shape[last] <= 1 || !array.data, "an array's rows are not contiguous");
}

}  // namespace

const float* row_of(const Embedding& embedding, Index sample, Index slot) {
    const View& values = embedding.values;
    if (!embedding.ids.given) return values.at<float>(sample, slot);
    const Index id = *embedding.ids.at<Index>(sample, slot);
    if (id < 0 || id >= values.shape[0])
        throw std::out_of_range("index out of range: " + std::to_string(id) + " in an embedding table of " +
                                std::to_string(values.shape[0]) + " rows");
    return values.at<float>(id);
}

Batch::Batch(const StackCall& call, Index embedding_width, Index width, bool reads_positions) : StackCall(call) {
    const Index samples = out.shape[0];
    require(length > 0, "a text needs at least one token");
    require(padding_until >= 0 && padding_until <= length, "padding_until lies outside the texts");
    require(first_output >= 0 && first_output <= length - out.shape[1], "out lies outside the texts");
    expect(out, "out", Type::float32, {samples, out.shape[1], width});
    require_rows(out);
    for (const View& state : block_inputs) {
        expect(state, "a block's input", Type::float32, {samples, length, width});
        require_rows(state);
    }
    check_embeddings(samples, embedding_width);
    for (const Rotation& rotation : rotations)
        for (const View& table : {rotation.cos, rotation.sin}) {
            expect_broadcast(table, "a rotation", Type::float32, {samples, length, table.shape[2]});
            require_rows(table);
        }
    if (relative_bias.given)
        expect(relative_bias, "relative_bias", Type::float32, {relative_bias.shape[0], 2 * length - 1});

    const bool is_int64 = keep.type == Type::int64;
    if (keep.given) expect(keep, "keep", is_int64 ? Type::int64 : Type::boolean, {samples, length});
    keep_.assign(samples * length, 1);
    for (Index sample = 0; sample < samples; ++sample) {
        for (Index slot = 0; keep.given && slot < length; ++slot)
            keep_[sample * length + slot] =
                (is_int64 ? *keep.at<Index>(sample, slot) : *keep.at<char>(sample, slot)) != 0;
        texts.push_back(text_of(sample, reads_positions));
    }
}

void Batch::check_embeddings(Index samples, Index width) const {
    for (const Embedding& embedding : embeddings) {
        const auto& [values, ids, rounds_to_int8] = embedding;
        if (!ids.given) {
            expect_broadcast(values, "embeddings", Type::float32, {samples, length, width});
            continue;
        }
        expect(values, "an embedding table", Type::float32, {values.shape[0], width});
        expect_broadcast(ids, "ids", Type::int64, {samples, length});
        // PyTorch refuses a wrong id under the padding too.
        for (Index sample = 0; sample < ids.shape[0]; ++sample)
            for (Index slot = 0; slot < ids.shape[1]; ++slot) row_of(embedding, sample, slot);
    }
}

Text Batch::text_of(Index sample, bool reads_positions) const {
    const unsigned char* is_kept = kept(sample);
    Span tokens{0, length};
    while (!tokens.empty() && !is_kept[tokens.begin]) ++tokens.begin;
    while (!tokens.empty() && !is_kept[tokens.end - 1]) --tokens.end;
    Text text{sample,
              tokens,
              std::count(is_kept + tokens.begin, is_kept + tokens.end, 0) > 0,
              {{0, lesser(padding_until, tokens.begin)}, {tokens.end, greater(padding_until, tokens.end)}},
              {}};
    for (int side = 0; side < 2; ++side) {
        Span& padding = text.padding[side];
        // Padding has no effect on other slots, so only what is given back is computed.
        if (block_inputs.empty()) padding = overlap(padding, output_slots());
        padding.end = greater(padding.begin, padding.end);
        if (padding.size() > 1 && !reads_positions && has_one_embedding(sample, padding)) {
            text.copies[side] = {padding.begin + 1, padding.end};
            padding.end = padding.begin + 1;
        }
    }
    return text;
}

bool Batch::has_one_embedding(Index sample, Span slots) const {
    for (const Embedding& embedding : embeddings)
        for (Index slot = slots.begin + 1; slot < slots.end; ++slot)
            if (row_of(embedding, sample, slot) != row_of(embedding, sample, slots.begin)) return false;
    return true;
}

}  // namespace headwise
