// A whole encoder in one call: embeddings, then every block, over the rows that are not padding.
#pragma once

#include "linear/sublayers.h"

namespace headwise {

// Recipe: numbers {width, then how many sublayers each block has}; parts {first norm, a projection that widens the
// embeddings, last norm, then the sublayers}. Its call is a Batch.
class Stack : public Part {
public:
    explicit Stack(const Recipe& recipe);
    void run(const Call& call) const override;

private:
    class Pass;

    // All steps but `attend` treat each row by itself.
    struct Step {
        enum Kind { embed, show, feed_forward, project, attend, close, end } kind;
        Shared<Sublayer> sublayer{};
        Index block = 0;
        const Matrix* following = nullptr;

        const SelfAttention& attention() const { return static_cast<const SelfAttention&>(*sublayer); }
    };

    Shared<Norm> first_norm_, last_norm_;
    Shared<Projection> widen_;
    std::vector<Step> steps_;
    Index width_, embedding_width_, blocks_, widest_attention_ = 0;
    const Step* last_attend_ = nullptr;
    double work_ = 0;  // for each row, between two attentions
};

}  // namespace headwise
