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
    void project_source(const SourceCall& call) const;

private:
    class Pass;
    // An attention, and what follows it before the next. A block with cross attention has two.
    struct Stage {
        Attention attention;
        std::optional<FeedForward> feed_forward;
        std::size_t block;
    };
    using Caches = std::vector<std::shared_ptr<Cache>>;

    CacheSpec cache_spec(const Attention& attention, Index texts) const;
    void check_caches(const Caches& caches, bool of_source, Index texts, Index slots) const;
    void run_texts(const Batch& batch) const;

    std::vector<Stage> stages_;
    std::size_t depth_;
    bool has_source_ = false;
    CacheType cache_type_;
    std::optional<Norm> first_norm_, last_norm_;
    Shared<Projection> widen_;
    Index width_, embedding_width_, widest_qkv_ = 0, widest_queries_ = 0;
    bool reads_positions_ = false;
    double work_ = 0;  // for each row, between two attentions
};

}  // namespace headwise
