// A whole transformer stack in one call: embeddings, then every block, over the rows that are needed.
#pragma once

#include "model/sublayers.h"

namespace headwise {

class Batch;

// It never changes once it is built, so any number of threads may run it.
class Stack {
public:
    explicit Stack(const StackSpec& spec);
    void run(const StackCall& call) const;

private:
    class Pass;
    struct Block {
        Attention attention;
        FeedForward feed_forward;
    };

    CacheSpec cache_spec(std::size_t block, Index texts) const;
    void check_cache(const Batch& batch) const;
    void run_texts(const Batch& batch) const;

    std::vector<Block> blocks_;
    CacheType cache_type_;
    std::optional<Norm> first_norm_, last_norm_;
    Shared<Projection> widen_;
    Index width_, embedding_width_, widest_qkv_ = 0, widest_queries_ = 0;
    bool reads_positions_ = false;
    double work_ = 0;  // for each row, between two attentions
};

}  // namespace headwise
