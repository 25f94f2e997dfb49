#include "model/attend.h"

#include "attention/mask.h"
#include "runtime/request.h"

namespace headwise {
namespace {

View heads_in(FloatRows rows, Span heads, Index count, Index size) {
    return {rows.data + heads.begin * size, true, Type::float32, 4, {1, heads.size(), count, size},
            {0, size, rows.stride, 1}};
}

Index width_of(const View& angles) { return angles.shape[angles.rank - 1]; }

Mask mask_of(const Problem& p, const Attention& attention, const Batch& batch, const Text& text) {
    std::vector<Index> program;
    std::vector<View> operands;
    if (attention.window && text.has_holes) program = {Mask::both, 0, 0};
    if (attention.window) program.insert(program.end(), {Mask::window, *attention.window, *attention.window});
    if (text.has_holes) {
        program.insert(program.end(), {Mask::padding, 0, 0});
        void* kept = const_cast<unsigned char*>(batch.kept(text.sample) + text.tokens.begin);
        operands.push_back({kept, true, Type::boolean, 2, {1, p.keys, 1, 1}, {0, 1, 0, 0}});
    }
    return Mask(p, program, operands);
}

}  // namespace

void check_positions(const Attention& attention, const Batch& batch) {
    if (attention.positions == Positions::rotary && attention.heads > 0) {
        require(attention.rotation >= 0 && attention.rotation < Index(batch.rotations.size()), "a rotation is missing");
        const Rotation& rotation = batch.rotations[attention.rotation];
        const Index width = width_of(rotation.cos);
        require(width == width_of(rotation.sin) && width <= attention.head_size && width % 2 == 0,
                "a rotation must have an even width, and be no wider than a head");
    }
    for (const Index row : attention.bias_rows)
        require(batch.relative_bias.given && row >= 0 && row < batch.relative_bias.shape[0],
                "relative_bias lacks a head's row");
}

void place_heads(const Attention& attention, const Batch& batch, Index sample, Index slot, bool has_keys, float* qkv) {
    const FloatRows heads{qkv, attention.head_size}, keys = heads.from(attention.heads);
    const Index kv_heads = has_keys ? attention.kv_heads() : 0;
    if (attention.query_norm) attention.query_norm->apply(attention.heads, heads, heads);
    if (attention.key_norm) attention.key_norm->apply(kv_heads, keys, keys);
    if (attention.positions != Positions::rotary || attention.heads == 0) return;
    const Rotation& rotation = batch.rotations[attention.rotation];
    const float* cos = batch.angles(rotation, rotation.cos, sample, slot);
    const float* sin = batch.angles(rotation, rotation.sin, sample, slot);
    const auto rotate = selected_linear_kernels().rotate;
    for (Index head = 0; head < attention.heads + kv_heads; ++head)
        rotate(heads[head], width_of(rotation.cos), cos, sin);
}

void attend(const Attention& attention, const Batch& batch, const Text& text, Span kv_heads, Span slots,
            FloatRows queries, FloatRows tokens, FloatRows out) {
    const Index size = attention.head_size;
    const FloatRows keys = tokens.from(0, attention.query_width()), values = keys.from(0, attention.key_width());
    const auto run_kernel = [&](Span heads, Span shared) {
        Problem p;
        p.batch = 1, p.heads = heads.size(), p.kv_heads = shared.size(), p.head_dim = p.value_dim = size;
        p.queries = slots.size(), p.keys = text.tokens.size(), p.offset = slots.begin - text.tokens.begin;
        p.q = heads_in(queries, heads, p.queries, size);
        p.k = heads_in(keys, shared, p.keys, size), p.v = heads_in(values, shared, p.keys, size);
        p.scale = attention.scale, p.softcap = attention.softcap;
        if (attention.positions == Positions::relative) {
            const View& table = batch.relative_bias;
            const Index step = table.stride[1];
            float* corner = table.at<float>(attention.bias_rows[heads.begin], batch.length - 1 - p.offset);
            p.bias = {corner, true, Type::float32, 4, {1, 1, p.queries, p.keys}, {0, 0, -step, step}};
        }
        const Mask mask = mask_of(p, attention, batch, text);
        p.mask = &mask;
        selected_kernels().forward(p, {heads_in(out, heads, p.queries, size), {}});
    };

    const Span heads = attention.heads_of(kv_heads);
    if (text.tokens.empty()) {
        for (Index row = 0; row < slots.size(); ++row)
            std::fill(out[row] + heads.begin * size, out[row] + heads.end * size, 0.0f);
        return;
    }
    // The kernel takes even groups, and one stride between the heads' biases.
    const bool is_relative = attention.positions == Positions::relative;
    if (attention.has_even_groups && !is_relative) return run_kernel(heads, kv_heads);
    for (Span shared{kv_heads.begin, kv_heads.begin + 1}; shared.begin < kv_heads.end; ++shared.begin, ++shared.end) {
        const Span group = attention.heads_of(shared);
        const Index together = is_relative ? 1 : group.size();
        for (Index head = group.begin; head < group.end; head += together) run_kernel({head, head + together}, shared);
    }
}

CausalQueries::CausalQueries(const Attention& attention, const Batch& batch, CacheType type, Index most_slots)
    : attention_(attention), batch_(batch), type_(type) {
    visible_.reserve(most_slots);  // the blocks point into it
}

void CausalQueries::add(const CachedText& text, Span slots, FloatRows queries, FloatRows out) {
    constexpr Index kBlockRows = 48;  // which share each read of a key
    require(!kernels_ || kernels_ == &text.kernels(), "the caches were made for different instruction sets");
    kernels_ = &text.kernels();
    const Span* visible = visible_.data() + visible_.size();
    for (Index slot = batch_.past + slots.begin; slot < batch_.past + slots.end; ++slot)
        visible_.push_back({text.tokens_before(slot - attention_.window.value_or(slot)), text.tokens_before(slot + 1)});
    for (Index kv_head = 0; kv_head < attention_.kv_heads(); ++kv_head) {
        std::vector<const char*>& pages = pages_.emplace_back(text.page_count());
        for (Index i = 0; i < text.page_count(); ++i) pages[i] = text.page(i, kv_head);
        const Span heads = attention_.heads_of({kv_head, kv_head + 1});
        const Index column = heads.begin * attention_.head_size, together = ceil_div(kBlockRows, heads.size());
        for (Index row = 0; row < slots.size(); row += together)
            blocks_.push_back({queries.from(row, column), out.from(row, column), lesser(together, slots.size() - row),
                               heads.size(), visible + row, pages.data()});
    }
}

void CausalQueries::attend() const {
    if (blocks_.empty()) return;
    kernels_->attend({blocks_.data(), Index(blocks_.size()), attention_.head_size, Format(type_), attention_.scale,
                      attention_.softcap});
}

}  // namespace headwise
