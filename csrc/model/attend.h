// The attention of a stack's texts: each over its own rows, or if it is causal or cross attention over a cache.
#pragma once

#include "model/batch.h"
#include "model/sublayers.h"

namespace headwise {

void check_positions(const Attention& attention, const Batch& batch);

// Gives one row's queries, and its keys if it has any, their norms and their rotation, in place.
void place_heads(const Attention& attention, const Batch& batch, Index sample, Index slot, bool has_keys, float* qkv);

// The queries at `slots`, which start at row 0 of `queries` and of `out`. `tokens` starts at the text's first token.
void attend(const Attention& attention, const Batch& batch, const Text& text, Span kv_heads, Span slots,
            FloatRows queries, FloatRows tokens, FloatRows out);

// Gathers the queries of a layer whose keys and values are in a cache, and then attends for all at once.
class PagedQueries {
public:
    PagedQueries(const Attention& attention, const Batch& batch, CacheType type)
        : attention_(attention), batch_(batch), type_(type) {}
    // As in `attend`.
    void add(const CachedText& text, Index sample, Span slots, FloatRows queries, FloatRows out);
    void attend() const;

private:
    // Neighbouring rows that read the same pages, as the beams of one source do.
    struct Readers {
        const CachedText* text;
        Span rows;  // of `visible_`
        FloatRows queries, out;
    };

    const Attention& attention_;
    const Batch& batch_;
    const CacheType type_;
    std::vector<Readers> readers_;
    std::vector<Span> visible_, short_first_, short_last_;  // for each row; the last two of short heads
    std::vector<const float*> biases_;                      // [row][head]
};

}  // namespace headwise
