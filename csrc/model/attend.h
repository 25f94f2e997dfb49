// The attention of a stack's texts: each over its own rows, or if it is causal over a cache.
#pragma once

#include <deque>

#include "model/batch.h"
#include "model/sublayers.h"

namespace headwise {

void check_positions(const Attention& attention, const Batch& batch);

// Gives one row's queries, and its keys if it has any, their norms and their rotation, in place.
void place_heads(const Attention& attention, const Batch& batch, Index sample, Index slot, bool has_keys, float* qkv);

// The queries at `slots`, which start at row 0 of `queries` and of `out`. `tokens` starts at the text's first token.
void attend(const Attention& attention, const Batch& batch, const Text& text, Span kv_heads, Span slots,
            FloatRows queries, FloatRows tokens, FloatRows out);

// Gathers the queries of a causal layer, whose keys and values are in a cache, and then attends for all at once.
class CausalQueries {
public:
    CausalQueries(const Attention& attention, const Batch& batch, CacheType type, Index most_slots);
    // As in `attend`.
    void add(const CachedText& text, Span slots, FloatRows queries, FloatRows out);
    void attend() const;

private:
    const Attention& attention_;
    const Batch& batch_;
    const CacheType type_;
    const LinearKernels* kernels_ = nullptr;
    std::vector<QueryBlock> blocks_;
    std::vector<Span> visible_;
    std::deque<std::vector<const char*>> pages_;
};

}  // namespace headwise
