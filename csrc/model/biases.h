// What is added to an attention's scores: relative or disentangled positions, or an array of the caller's.
#pragma once

#include "model/batch.h"
#include "model/sublayers.h"

namespace headwise {

void check_bias(const Attention& attention, const Batch& batch);

// [1, heads, slots, keys], or not given if there is none or it is disentangled. Keys count from the cache's first slot.
View bias_of(const Attention& attention, const Batch& batch, Index sample, Span heads, Span slots, Span keys);

// One head's products of queries with the keys of their distances, and of keys with the queries of their distances.
class DisentangledBias {
public:
    // `keys` holds the head's key for each of `key_slots`. No call has more than `most_rows` of the `slots`.
    DisentangledBias(const Attention& attention, const Batch& batch, Index head, Span slots, Span key_slots,
                     FloatRows keys, Index most_rows);
    // As in `bias_of`. It lasts until the next call.
    View of(Span slots, FloatRows queries) const;

private:
    const Attention& attention_;
    const Index head_;
    const Span key_slots_;
    const Index* const buckets_;  // at key - query
    Span used_;                   // of the buckets
    Scratch scratch_;
    FloatRows of_queries_, of_keys_, bias_;
};

}  // namespace headwise
