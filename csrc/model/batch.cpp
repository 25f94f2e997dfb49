#include "model/batch.h"

#include <algorithm>

namespace headwise {

TypedRow row_of(const View& state, Index sample, Index slot) {
    const Index offset = sample * state.stride[0] + slot * state.stride[1];
    return {static_cast<char*>(state.data) + offset * bytes_of(state.type), state.type, state.stride[state.rank - 1]};
}

Kept::Kept(const View& keep, Index texts, Index slots) : runs(texts), slots_(slots) {
    require(slots >= 0, "a text needs at least one token");
    const bool is_int64 = keep.type == Type::int64;
    if (keep.given) expect(keep, "keep", is_int64 ? Type::int64 : Type::boolean, {texts, slots});
    flags_.assign(texts * slots, 1);
    for (Index text = 0; text < texts; ++text) {
        for (Index slot = 0; keep.given && slot < slots; ++slot)
            flags_[text * slots + slot] = (is_int64 ? *keep.at<Index>(text, slot) : *keep.at<char>(text, slot)) != 0;
        const unsigned char *first = of(text), *last = first + slots;
        for (const unsigned char *end = first, *begin; (begin = std::find(end, last, 1)) < last;) {
            end = std::find(begin, last, 0);
            runs[text].push_back({begin - first, end - first});
        }
    }
}

Batch::Batch(const StackCall& call, Index embedding_width, Index width, bool reads_positions)
    : StackCall(call),
      past(cache.empty() ? 0 : cache[0]->slots()),
      source_slots(source.empty() ? 0 : source[0]->slots()),
      tokens(keep, out.shape[0], past + length),
      source_tokens(source_keep, out.shape[0], source_slots) {
    const Index samples = out.shape[0];
    require(length > 0, "a text needs at least one token");
    require(padding_until >= 0 && padding_until <= length, "padding_until lies outside the texts");
    require(first_output >= 0 && first_output <= length - out.shape[1], "out lies outside the texts");
    expect_floats(out, "out", {samples, out.shape[1], width});
    require_rows(out);
    for (const View& state : block_inputs) {
        expect_floats(state, "a block's input", {samples, length, width});
        require_rows(state);
    }
    check_embeddings(samples, embedding_width);
    for (const Rotation& rotation : rotations) check_rotation(rotation, samples);
    for (Index sample = 0; sample < samples; ++sample)
        texts.push_back(text_of(sample, reads_positions || score_bias.given || source_bias.given));
}

void Batch::check_embeddings(Index samples, Index width) const {
    for (const auto& [values, ids, matrix, scale] : embeddings) {
        if (!ids.given && !matrix) {
            expect_floats(values, "embeddings", {samples, length, width}, true);
            continue;
        }
        if (matrix)
            require((*matrix)->panels().inputs == width, "an embedding table has the wrong width");
        else
            expect_floats(values, "an embedding table", {values.shape[0], width});
        // PyTorch refuses a wrong id under the padding too.
        check_ids(ids, samples, matrix ? (*matrix)->panels().outputs : values.shape[0]);
    }
}

void Batch::check_ids(const View& ids, Index samples, Index rows) const {
    expect_broadcast(ids, "ids", Type::int64, {samples, length});
    for (Index sample = 0; sample < ids.shape[0]; ++sample)
        for (Index slot = 0; slot < ids.shape[1]; ++slot) check_id(*ids.at<Index>(sample, slot), rows);
}

void Batch::check_rotation(const Rotation& rotation, Index samples) const {
    const auto& [cos, sin, positions] = rotation;
    for (const View& table : {cos, sin}) {
        if (positions.given)
            expect(table, "a rotation", Type::float32, {cos.shape[0], cos.shape[1]});
        else
            expect_broadcast(table, "a rotation", Type::float32, {samples, length, table.shape[2]});
        require_rows(table);
    }
    if (positions.given) check_ids(positions, samples, cos.shape[0]);
}

void Batch::add_embeddings(Index sample, Index slot, Index width, float* spare, float* sums) const {
    const LinearKernels& kernels = selected_linear_kernels();
    for (const auto& [values, ids, matrix, scale] : embeddings) {
        const Index id = ids.given ? *ids.at<Index>(sample, slot) : 0;
        if (matrix)
            (*matrix)->expand_row(id, spare);
        else
            kernels.read_row(ids.given ? row_of(values, id, 0) : row_of(values, sample, slot), width, spare);
        kernels.add_row(spare, float(scale), width, sums);
    }
}

const float* Batch::angles(const Rotation& rotation, const View& table, Index sample, Index slot) const {
    const View& positions = rotation.positions;
    return positions.given ? table.at<float>(*positions.at<Index>(sample, slot)) : table.at<float>(sample, slot);
}

Text Batch::text_of(Index sample, bool reads_positions) const {
    const unsigned char* is_kept = kept(sample);
    Span slots{0, length};
    while (!slots.empty() && !is_kept[slots.begin]) ++slots.begin;
    while (!slots.empty() && !is_kept[slots.end - 1]) --slots.end;
    Text text{sample,
              slots,
              std::count(is_kept + slots.begin, is_kept + slots.end, 0) > 0,
              {{0, lesser(padding_until, slots.begin)}, {slots.end, greater(padding_until, slots.end)}},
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
    for (const auto& [values, ids, matrix, scale] : embeddings)
        for (Index slot = slots.begin + 1; slot < slots.end; ++slot)
            if (ids.given ? *ids.at<Index>(sample, slot) != *ids.at<Index>(sample, slots.begin) : values.stride[1] != 0)
                return false;
    return true;
}

}  // namespace headwise
