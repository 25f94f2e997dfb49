#include "linear/attend.h"

#include "attention/mask.h"
#include "runtime/request.h"

namespace headwise {
namespace {

View heads_of(FloatRows rows, Span heads, Index count, Index size) {
    return {rows.data + heads.begin * size, true, Type::float32, 4, {1, heads.size(), count, size},
            {0, size, rows.stride, 1}};
}

void rotate(const SelfAttention& attention, const Rotation& rotation, const Text& text, Span heads, FloatRows qkv) {
    const auto turn = selected_linear_kernels().rotate;
    const Index size = attention.head_size;
    Index row = 0;
    for (const Span run : text.runs)
        for (Index slot = run.begin; slot < run.end; ++slot, ++row) {
            const float* cos = rotation.cos.at<float>(text.sample, slot);
            const float* sin = rotation.sin.at<float>(text.sample, slot);
            for (Index head = heads.begin; head < heads.end; ++head)
                for (const Index part : {Index{0}, attention.inner_width()})
                    turn(qkv[row] + part + head * size, size, cos, sin);
        }
}

// The queries at these slots, whose rows start at `q`.
void attend_run(const SelfAttention& attention, const Batch& batch, const Text& text, Span heads, Span slots,
                FloatRows q, FloatRows keys, FloatRows out) {
    const Index size = attention.head_size, inner = attention.inner_width();
    Problem p;
    p.batch = 1, p.heads = p.kv_heads = heads.size(), p.head_dim = p.value_dim = size;
    p.queries = slots.size(), p.keys = text.keys().size();
    p.q = heads_of(q, heads, p.queries, size);
    p.k = heads_of(keys.from(0, inner), heads, p.keys, size);
    p.v = heads_of(keys.from(0, 2 * inner), heads, p.keys, size);
    p.scale = attention.scale, p.offset = slots.begin - text.keys().begin;
    if (!attention.bias_rows.empty()) {  // then `heads` is one head
        const View& table = batch.relative_bias;
        float* corner = table.at<float>(attention.bias_rows[heads.begin], batch.slots - 1 - p.offset);
        p.bias = {corner, true, Type::float32, 4, {1, 1, p.queries, p.keys}, {0, 0, -table.stride[1], table.stride[1]}};
    }

    std::vector<Index> program;
    std::vector<View> operands;
    const bool has_window = attention.window >= 0;
    if (has_window && text.has_holes) program = {Mask::both, 0, 0};
    if (has_window) program.insert(program.end(), {Mask::window, attention.window, attention.window});
    if (text.has_holes) {
        program.insert(program.end(), {Mask::padding, 0, 0});
        void* kept = const_cast<unsigned char*>(batch.kept(text.sample) + text.keys().begin);
        operands.push_back({kept, true, Type::boolean, 2, {1, p.keys, 1, 1}, {0, 1, 0, 0}});
    }
    const Mask mask(p, program, operands);
    p.mask = &mask;
    selected_kernels().forward(p, {heads_of(out, heads, p.queries, size), {}});
}

}  // namespace

void check_positions(const SelfAttention& attention, const Batch& batch) {
    if (attention.rotation >= 0 && attention.heads > 0) {
        require(attention.rotation < Index(batch.rotations.size()), "a rotation is missing");
        const Rotation& rotation = batch.rotations[attention.rotation];
        require(rotation.cos.shape[2] == attention.head_size && rotation.sin.shape[2] == attention.head_size,
                "a rotation is not as wide as a head");
    }
    for (const Index row : attention.bias_rows)
        require(batch.relative_bias.given && row >= 0 && row < batch.relative_bias.shape[0],
                "relative_bias lacks a head's row");
}

void attend(const SelfAttention& attention, const Batch& batch, const Text& text, Span heads, bool first_row_only,
            FloatRows qkv, FloatRows out) {
    if (attention.rotation >= 0) rotate(attention, batch.rotations[attention.rotation], text, heads, qkv);
    const Index together = attention.bias_rows.empty() ? heads.size() : 1, size = attention.head_size;
    const FloatRows keys = qkv.from(text.runs[0].size());
    Index row = 0;
    for (Span slots : text.runs) {
        if (slots.empty()) continue;
        if (first_row_only) slots.end = slots.begin + 1;
        if (text.keys().empty()) {
            for (Index i = row; i < row + slots.size(); ++i)
                std::fill(out[i] + heads.begin * size, out[i] + heads.end * size, 0.0f);
        } else {
            for (Index head = heads.begin; head < heads.end; head += together)
                attend_run(attention, batch, text, {head, head + together}, slots, qkv.from(row), keys, out.from(row));
        }
        if (first_row_only) return;
        row += slots.size();
    }
}

}  // namespace headwise
