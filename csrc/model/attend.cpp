#include "model/attend.h"

#include "attention/mask.h"
#include "runtime/request.h"

namespace headwise {
namespace {

View heads_in(FloatRows rows, Span heads, Index count, Index size) {
    return {rows.data + heads.begin * size, true, Type::float32, 4, {1, heads.size(), count, size},
            {0, size, rows.stride, 1}};
}

Mask mask_of(const Problem& p, const Attention& attention, const Batch& batch, const Text& text) {
    std::vector<Index> program;
    std::vector<View> operands;
    const bool has_window = attention.window || attention.causal;
    if (has_window && text.has_holes) program = {Mask::both, 0, 0};
    if (const Index reach = attention.window.value_or(-1); has_window)
        program.insert(program.end(), {Mask::window, reach, attention.causal ? 0 : reach});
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
        require(rotation.cos.shape[2] == attention.head_size && rotation.sin.shape[2] == attention.head_size,
                "a rotation is not as wide as a head");
    }
    for (const Index row : attention.bias_rows)
        require(batch.relative_bias.given && row >= 0 && row < batch.relative_bias.shape[0],
                "relative_bias lacks a head's row");
}

void rotate(const Attention& attention, const Batch& batch, Index sample, Index slot, Index heads, float* qkv) {
    if (attention.positions != Positions::rotary || heads == 0) return;
    const auto turn = selected_linear_kernels().rotate;
    const auto& [cos, sin] = batch.rotations[attention.rotation];
    for (Index head = 0; head < heads; ++head)
        turn(qkv + head * attention.head_size, attention.head_size, cos.at<float>(sample, slot),
             sin.at<float>(sample, slot));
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

}  // namespace headwise
