// Causal and cross attention over the pages of a cache, on the micro-kernel of the projections.
//
// A text's tokens are cut into chunks on a fixed grid. A query takes a softmax over each chunk by itself, and merges
// them in order. So it gets the same bits in a prompt or in a step, whichever threads take its chunks.
#pragma once

#include "linear/tile.h"
#include "runtime/threads.h"

namespace headwise::HEADWISE_ISA {

// What a query has of some chunks: its greatest score, the total of its weights, and the sum of the weighted values.
struct Partial {
    float* row;

    HW_INLINE float& peak() const { return row[0]; }
    HW_INLINE float& total() const { return row[1]; }  // 0 until it has seen a key
    HW_INLINE float* values() const { return row + kLanes; }
};

HW_INLINE void merge(Partial into, Partial next, Index width) {
    if (next.total() == 0) return;
    if (into.total() == 0) {
        for (Index i = 0; i < kLanes + width; i += kLanes) store(into.row + i, load(next.row + i));
        return;
    }
    const float peak = next.peak() > into.peak() ? next.peak() : into.peak();
    const Vec old_share = exp(splat(into.peak() - peak)), new_share = exp(splat(next.peak() - peak));
    into.peak() = peak, into.total() = into.total() * old_share[0] + next.total() * new_share[0];
    for (Index i = 0; i < width; i += kLanes)
        store(into.values() + i, fma(load(into.values() + i), old_share, load(next.values() + i) * new_share));
}

HW_INLINE Span tokens_seen_by(const Span* visible, Span slots) {
    return {visible[slots.begin].begin, visible[slots.end - 1].end};
}

// A short head's first tokens count as one more chunk, before the others.
HW_INLINE Span chunks_of(const QueryBlock& block) {
    const Span tokens = tokens_seen_by(block.visible, {0, block.slots});
    if (tokens.empty()) return {0, 0};
    return {tokens.begin / kChunk - bool(block.first_visible), ceil_div(tokens.end, kChunk)};
}

// One block of queries, with a row for each head of each slot.
class PagedRows {
public:
    PagedRows(const PagedAttention& job, const QueryBlock& block)
        : job_(job), block_(block), rows_(block.slots * block.heads), width_(padded(job.head_size)) {}

    Index floats() const { return rows_ * (kLanes + width_); }  // of a Partial for each row
    FloatRows partials_in(float* floats) const { return {floats, kLanes + width_}; }

    void attend(Span chunks, FloatRows partials) const {
        Scratch scratch;
        const FloatRows queries{scratch.take(rows_ * pitch(width_)), pitch(width_)};
        const FloatRows scores{scratch.take(kAccumulators * pitch(kChunk)), pitch(kChunk)};
        const FloatRows fresh = partials_in(scratch.take(kAccumulators * (kLanes + width_)));
        const Span first = overlap(tokens_seen_by(block_.visible, {0, block_.slots}),
                                   {chunks.begin * kChunk, (chunks.begin + 1) * kChunk});
        for (Index token = first.begin; token < first.end; token += kPageTokens)
            fetch(keys_of(token), bytes(kPageTokens * job_.head_size));
        for (Index row = 0; row < rows_; ++row) {
            const float* query = head_in(block_.queries, row);
            for (Index i = 0; i < width_; i += kLanes)
                store(queries[row] + i, read(query + i, 1, job_.head_size - i) * job_.scale);
            Partial{partials[row]}.total() = 0;
        }
        for (Index chunk = chunks.begin; chunk < chunks.end; ++chunk) {
            const bool is_of_first = block_.first_visible && chunk == chunks_of(block_).begin;
            const Span* visible = is_of_first ? block_.first_visible : block_.visible;
            const Index start = is_of_first ? 0 : chunk * kChunk;
            for_each_tile(rows_, job_.format, [&](Span rows) HW_LAMBDA {
                const Span slots{rows.begin / block_.heads, ceil_div(rows.end, block_.heads)};
                const Span tokens = overlap(tokens_seen_by(visible, slots), {start, start + kChunk});
                if (tokens.empty()) return;
                const Span covered{tokens.begin / kPageTokens * kPageTokens, tokens.end};
                score(queries.from(rows.begin), rows.size(), covered, scores, rows.begin == 0);
                for (Index i = 0; i < rows.size(); ++i) weigh(scores[i], covered, visible, rows.begin + i, {fresh[i]});
                add_values(scores, rows.size(), covered, fresh.from(0, kLanes), rows.begin == 0);
                for (Index i = 0; i < rows.size(); ++i) merge({partials[rows.begin + i]}, {fresh[i]}, width_);
            });
        }
    }

    void merge_all(FloatRows into, FloatRows next) const {
        for (Index row = 0; row < rows_; ++row) merge({into[row]}, {next[row]}, width_);
    }

    void finish(FloatRows partials) const {
        for (Index row = 0; row < rows_; ++row) {
            const Partial sums{partials[row]};
            for (Index i = 0; i < width_; i += kLanes)
                write(head_in(block_.out, row) + i, 1, job_.head_size - i,
                      sums.total() == 0 ? Vec{} : load(sums.values() + i) * (1 / sums.total()));
        }
    }

private:
    float* head_in(FloatRows slots, Index row) const {
        return slots[row / block_.heads] + row % block_.heads * job_.head_size;
    }
    Index bytes(Index values) const { return values * bytes_in_step(job_.format); }
    const char* keys_of(Index token) const { return block_.pages[token / kPageTokens]; }
    const char* values_of(Index token) const { return keys_of(token) + bytes(kPageTokens * job_.head_size); }

    Fetch fetching(const char* next, bool is_first_tile) const {
        return {std::uintptr_t(next), is_first_tile ? bytes_in_round(job_.format) : 0};
    }

    // A page's values are fetched while its keys are read, and the next chunk's keys while its values are.
    void score(FloatRows queries, Index height, Span tokens, FloatRows scores, bool is_first_tile) const {
        Tile tile{};
        tile.in = reinterpret_cast<const char*>(queries.data), tile.in_stride = queries.stride * sizeof(float);
        tile.steps = job_.head_size, tile.bias = kZeros;
        for (Index token = tokens.begin; token < tokens.end; token += kPanelWidth) {
            const Index offset = bytes(token % kPageTokens * job_.head_size);
            tile.weights = keys_of(token) + offset, tile.out = scores.from(0, token - tokens.begin);
            tile.fetch = fetching(values_of(token) + offset, is_first_tile);
            multiply(job_.format, tile, height, kPanel);
        }
    }

    void add_values(FloatRows weights, Index height, Span tokens, FloatRows sums, bool is_first_tile) const {
        const Span held = tokens_seen_by(block_.visible, {0, block_.slots});
        Tile tile{};
        tile.in_stride = weights.stride * sizeof(float), tile.bias = kZeros;
        for (Index token = tokens.begin; token < tokens.end; token += kPageTokens)
            for (Index column = 0; column < width_; column += kPanelWidth) {
                const Index offset = bytes(column * kPageTokens);
                tile.in = reinterpret_cast<const char*>(weights.data + token - tokens.begin);
                tile.weights = values_of(token) + offset, tile.steps = lesser(kPageTokens, tokens.end - token);
                tile.out = sums.from(0, column), tile.addend = token == tokens.begin ? FloatRows{} : tile.out;
                const Index next = lesser(greater(token + kChunk, held.begin), held.end - 1);
                tile.fetch = fetching(keys_of(next) + offset, is_first_tile);
                multiply(job_.format, tile, height, lesser(kPanelWidth, width_ - column) / kLanes);
            }
    }

    // Turns one row's scores for `tokens`, which start on a page, into weights.
    void weigh(float* scores, Span tokens, const Span* all_visible, Index row, Partial partial) const {
        const Index count = padded(tokens.size()), slot = row / block_.heads;
        const Span visible = all_visible[slot];
        const Span seen = overlap({visible.begin - tokens.begin, visible.end - tokens.begin}, {0, tokens.size()});
        partial.total() = 0;
        if (seen.empty()) return fill(scores, count, 0);
        if (const float cap = job_.softcap)
            for (Index i = 0; i < count; i += kLanes) store(scores + i, tanh(load(scores + i) * (1 / cap)) * cap);
        if (block_.biases) {
            const float* bias = block_.biases[slot * block_.bias_stride + row % block_.heads] + tokens.begin;
            for (Index i = 0; i < seen.end; i += kLanes) add_to(scores + i, read(bias + i, 1, seen.end - i));
        }
        const auto hide = [&](Index i) HW_LAMBDA {
            const Ints token = lane_numbers() + int(i);
            const Ints is_seen = (token >= int(seen.begin)) & (token < int(seen.end));
            store(scores + i, is_seen ? load(scores + i) : splat(-kInfinity));
        };
        for (Index i = 0; i < seen.begin; i += kLanes) hide(i);
        for (Index i = seen.end / kLanes * kLanes; i < count; i += kLanes) hide(i);

        Vec peaks[kChains], sum{};
        for (Vec& peak : peaks) peak = splat(-FLT_MAX);  // not -inf, which would make NaN of a hidden score
        for_each_vector_of(count, [&](Index i, Index, int c) HW_LAMBDA { peaks[c] = max(load(scores + i), peaks[c]); });
        const Vec peak = splat(partial.peak() = largest(peaks));
        for_each_exp(
            count / kLanes, [&](Index i) HW_LAMBDA { return load(scores + i * kLanes) - peak; },
            [&](Index i, Vec weights) HW_LAMBDA { store(scores + i * kLanes, weights), sum += weights; });
        partial.total() = lane_sum(sum);
    }

    const PagedAttention& job_;
    const QueryBlock& block_;
    const Index rows_, width_;
};

// With few blocks, as in one text's step, an item is one chunk of one block.
inline void attend_by_chunks(const PagedAttention& job, Index most_chunks, Index threads) {
    Index floats = 0;
    for (Index i = 0; i < job.count; ++i) floats = greater(floats, PagedRows(job, job.blocks[i]).floats());
    Scratch scratch;
    float* partials = scratch.take(job.count * most_chunks * floats);
    for_each_index(job.count * most_chunks, threads, [&](Index item) {
        const QueryBlock& block = job.blocks[item / most_chunks];
        const PagedRows rows(job, block);
        const Span all = chunks_of(block);
        const Index chunk = all.begin + item % most_chunks;
        rows.attend({chunk, lesser(chunk + 1, all.end)}, rows.partials_in(partials + item * floats));
    });
    for (Index i = 0; i < job.count; ++i) {
        const PagedRows rows(job, job.blocks[i]);
        const auto part = [&](Index chunk) { return rows.partials_in(partials + (i * most_chunks + chunk) * floats); };
        for (Index chunk = 1; chunk < most_chunks; ++chunk) rows.merge_all(part(0), part(chunk));
        rows.finish(part(0));
    }
}

inline void attend(const PagedAttention& job) {
    double work = 0;
    Index most_chunks = 0;
    for (Index i = 0; i < job.count; ++i) {
        const QueryBlock& block = job.blocks[i];
        const Index tokens = greater(kPageTokens, tokens_seen_by(block.visible, {0, block.slots}).size());
        work += 2 * double(greater(block.slots * block.heads, 8)) * double(tokens) * double(job.head_size);
        most_chunks = greater(most_chunks, chunks_of(block).size());
    }
    const Index threads = threads_for(work);
    if (threads > 1 && most_chunks > 1 && job.count < 4 * threads) return attend_by_chunks(job, most_chunks, threads);
    for_each_index(job.count, threads, [&](Index i) {
        const PagedRows rows(job, job.blocks[i]);
        Scratch scratch;
        const FloatRows partials = rows.partials_in(scratch.take(rows.floats()));
        rows.attend(chunks_of(job.blocks[i]), partials);
        rows.finish(partials);
    });
}

}  // namespace headwise::HEADWISE_ISA
