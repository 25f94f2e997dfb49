#include "model/attend.h"

#include "attention/mask.h"
#include "model/biases.h"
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
    check_bias(attention, batch);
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
    const auto run_kernel = [&](Span heads, Span shared, Span part, const View& bias) {
        const Index row = part.begin - slots.begin;
        Problem p;
        p.batch = 1, p.heads = heads.size(), p.kv_heads = shared.size(), p.head_dim = p.value_dim = size;
        p.queries = part.size(), p.keys = text.tokens.size(), p.offset = part.begin - text.tokens.begin;
        p.q = heads_in(queries.from(row), heads, p.queries, size);
        p.k = heads_in(keys, shared, p.keys, size), p.v = heads_in(values, shared, p.keys, size);
        p.scale = attention.scale, p.softcap = attention.softcap, p.bias = bias;
        const Mask mask = mask_of(p, attention, batch, text);
        p.mask = &mask;
        selected_kernels().forward(p, {heads_in(out.from(row), heads, p.queries, size), {}});
    };
    const auto run_heads = [&](Span heads, Span shared) {
        if (attention.positions != Positions::disentangled)
            return run_kernel(heads, shared, slots, bias_of(attention, batch, text.sample, heads, slots, text.tokens));
        constexpr Index kRows = 128;  // whose biases are held at once
        const DisentangledBias bias(attention, batch, heads.begin, slots, text.tokens,
                                    keys.from(0, shared.begin * size), lesser(kRows, slots.size()));
        for (Index first = slots.begin; first < slots.end; first += kRows) {
            const Span part{first, lesser(first + kRows, slots.end)};
            run_kernel(heads, shared, part, bias.of(part, queries.from(first - slots.begin, heads.begin * size)));
        }
    };

    const Span heads = attention.heads_of(kv_heads);
    if (text.tokens.empty()) {
        for (Index row = 0; row < slots.size(); ++row)
            std::fill(out[row] + heads.begin * size, out[row] + heads.end * size, 0.0f);
        return;
    }
    if (attention.has_even_groups && attention.has_even_biases) return run_heads(heads, kv_heads);
    for (Span shared{kv_heads.begin, kv_heads.begin + 1}; shared.begin < kv_heads.end; ++shared.begin, ++shared.end) {
        const Span group = attention.heads_of(shared);
        const Index together = attention.has_even_biases ? group.size() : 1;
        for (Index head = group.begin; head < group.end; head += together) run_heads({head, head + together}, shared);
    }
}

void PagedQueries::add(const CachedText& text, Index sample, Span slots, FloatRows queries, FloatRows out) {
    const Index first_row = Index(visible_.size()), past = batch_.past;
    const Span keys = text.runs().empty() ? Span{0, 0} : text.runs()[0];
    for (Index slot = slots.begin; slot < slots.end; ++slot) {
        const Index first = attention_.window ? past + slot - *attention_.window : 0;
        const Index end = attention_.source ? batch_.source_slots : past + slot + 1;
        visible_.push_back({text.tokens_before(first), text.tokens_before(end)});
        if (const auto& heads = attention_.short_heads) {
            const Span all = visible_.back(), last{greater(all.begin, all.end - heads->last), all.end};
            short_first_.push_back({all.begin, lesser(heads->first, last.begin)}), short_last_.push_back(last);
        }
        for (Index head = 0; head < attention_.heads; ++head) {
            const View bias = bias_of(attention_, batch_, sample, {head, head + 1}, {slot, slot + 1}, keys);
            if (!bias.given) break;
            biases_.push_back(bias.at<float>(0));
        }
    }
    if (!readers_.empty()) {
        Readers& last = readers_.back();
        require(&last.text->kernels() == &text.kernels(), "the caches were made for different instruction sets");
        const bool follows = last.queries[last.rows.size()] == queries.data && last.out[last.rows.size()] == out.data;
        if (attention_.source && follows && last.text->has_pages_of(text)) return void(last.rows.end += slots.size());
    }
    readers_.push_back({&text, {first_row, first_row + slots.size()}, queries, out});
}

void PagedQueries::attend() const {
    constexpr Index kBlockRows = 48;  // which share each read of a key
    std::vector<QueryBlock> blocks;
    std::vector<const char*> pages;
    Index page_count = 0;
    for (const Readers& each : readers_) page_count += each.text->page_count() * attention_.kv_heads();
    pages.reserve(page_count);  // the blocks point into it
    for (const auto& [text, rows, queries, out] : readers_)
        for (Index kv_head = 0; kv_head < attention_.kv_heads(); ++kv_head) {
            const char* const* first_page = pages.data() + pages.size();
            for (Index i = 0; i < text->page_count(); ++i) pages.push_back(text->page(i, kv_head));
            const Span heads = attention_.heads_of({kv_head, kv_head + 1});
            const Index column = heads.begin * attention_.head_size, together = ceil_div(kBlockRows, heads.size());
            const bool is_short = attention_.short_heads && attention_.short_heads->has(kv_head);
            for (Index row = rows.begin; row < rows.end; row += together)
                blocks.push_back(
                    {queries.from(row - rows.begin, column), out.from(row - rows.begin, column),
                     lesser(together, rows.end - row), heads.size(), is_short ? &short_last_[row] : &visible_[row],
                     is_short ? &short_first_[row] : nullptr, first_page,
                     biases_.empty() ? nullptr : &biases_[row * attention_.heads + heads.begin], attention_.heads});
        }
    if (blocks.empty()) return;
    readers_[0].text->kernels().attend({blocks.data(), Index(blocks.size()), attention_.head_size, Format(type_),
                                        attention_.scale, attention_.softcap});
}

}  // namespace headwise
