#include "linear/batch.h"

#include <algorithm>

namespace headwise {
namespace {

constexpr std::size_t kFixedNumbers = 3, kFixedInputs = 2;

void require_rows(const View& array) {
    const int last = array.rank - 1;
    require(array.stride[last] == 1 || array.shape[last] <= 1 || !array.data, "an array's rows are not contiguous");
}

}  // namespace

const float* Term::row(Index sample, Index slot) const {
    if (!ids.given) return values.at<float>(sample, slot);
    const Index id = *ids.at<Index>(sample, slot);
    if (id < 0 || id >= values.shape[0])
        throw std::out_of_range("index out of range: " + std::to_string(id) + " in an embedding table of " +
                                std::to_string(values.shape[0]) + " rows");
    return values.at<float>(id);
}

Batch::Batch(const Call& call, Index embedding_width, Index width) {
    require(call.numbers.size() > kFixedNumbers && !call.outputs.empty(), "a call is malformed");
    const Index samples = call.numbers[0];
    slots = call.numbers[1], skips_padding_ = call.numbers[2];
    require(slots > 0, "a text needs at least one token");
    first = call.outputs[0], states.assign(call.outputs.begin() + 1, call.outputs.end());
    expect(first, "first", Type::float32, {samples, width});
    for (const View& state : states) expect(state, "a state", Type::float32, {samples, slots, width});
    for (const View& output : call.outputs) require_rows(output);
    read_terms(call, samples, embedding_width);

    for (std::size_t i = kFixedInputs + 2 * terms.size(); i < call.inputs.size(); i += 2) {
        rotations.push_back({call.inputs[i], call.inputs[i + 1]});
        for (const View& table : {call.inputs[i], call.inputs[i + 1]}) {
            expect_broadcast(table, "a rotation", Type::float32, {samples, slots, table.shape[2]});
            require_rows(table);
        }
    }
    relative_bias = call.inputs[1];
    if (relative_bias.given)
        expect(relative_bias, "relative_bias", Type::float32, {relative_bias.shape[0], 2 * slots - 1});

    const View& keep = call.inputs[0];
    const bool is_int64 = keep.type == Type::int64;
    if (keep.given) expect(keep, "keep", is_int64 ? Type::int64 : Type::boolean, {samples, slots});
    keep_.assign(samples * slots, 1);
    for (Index sample = 0; sample < samples; ++sample) {
        for (Index slot = 0; keep.given && slot < slots; ++slot)
            keep_[sample * slots + slot] =
                (is_int64 ? *keep.at<Index>(sample, slot) : *keep.at<char>(sample, slot)) != 0;
        texts.push_back(text_of(sample));
    }
}

void Batch::read_terms(const Call& call, Index samples, Index width) {
    const std::size_t count = call.numbers.size() - kFixedNumbers;
    require(call.inputs.size() >= kFixedInputs + 2 * count && call.inputs.size() % 2 == 0, "a call is malformed");
    for (std::size_t i = 0; i < count; ++i) {
        const View* arrays = &call.inputs[kFixedInputs + 2 * i];
        const Term& term = terms.emplace_back(Term{arrays[0], arrays[1], call.numbers[kFixedNumbers + i] != 0});
        if (!term.ids.given) {
            expect_broadcast(term.values, "embeddings", Type::float32, {samples, slots, width});
            continue;
        }
        expect(term.values, "an embedding table", Type::float32, {term.values.shape[0], width});
        expect_broadcast(term.ids, "ids", Type::int64, {samples, slots});
        // PyTorch refuses a wrong id under the padding too.
        for (Index sample = 0; sample < term.ids.shape[0]; ++sample)
            for (Index slot = 0; slot < term.ids.shape[1]; ++slot) term.row(sample, slot);
    }
}

Text Batch::text_of(Index sample) const {
    const unsigned char* keep = kept(sample);
    Span keys{0, slots};
    while (!keys.empty() && !keep[keys.begin]) ++keys.begin;
    while (!keys.empty() && !keep[keys.end - 1]) --keys.end;
    // Poolers and classifiers read slot 0 even where it is padding.
    const Span before{0, skips_padding_ ? lesser(1, keys.begin) : keys.begin};
    const Span after{keys.end, skips_padding_ ? keys.end : slots};
    return {sample, {before, keys, after}, std::count(keep + keys.begin, keep + keys.end, 0) > 0};
}

}  // namespace headwise
