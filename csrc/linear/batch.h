// One checked call of a stack, and which of its slots are worth computing. Axis letters: B texts, L slots, D features.
#pragma once

#include "linear/part.h"

namespace headwise {

// A text's rows are three runs of its slots: some of the padding before it, everything from its first token to its
// last, and some of the padding after it. Attention over the middle run lies on that text's own grid.
struct Text {
    Index sample;
    Span runs[3];
    bool has_holes;

    const Span& keys() const { return runs[1]; }
    Index rows() const { return runs[0].size() + runs[1].size() + runs[2].size(); }
};

// One term of the embeddings: rows of a table [V, D] chosen by ids [B, L], or with no ids an array [B, L, D].
struct Term {
    View values, ids;
    bool rounds_to_int8;

    const float* row(Index sample, Index slot) const;
    Index step() const { return values.stride[values.rank - 1]; }
};

struct Rotation {
    View cos, sin;  // [B, L, head size]
};

// Call: numbers {B, L, skips padding, then whether each term is rounded}; inputs {keep [B, L], relative bias
// [H, 2L - 1], then each term's values and ids, then each rotation's cos and sin}; outputs {first [B, D], then the
// states [B, L, D]: none, the last, or all}.
class Batch {
public:
    Batch(const Call& call, Index embedding_width, Index width);

    const unsigned char* kept(Index sample) const { return &keep_[sample * slots]; }
    bool is_shown(Index sample, Index slot) const { return !skips_padding_ || kept(sample)[slot]; }

    Index slots;
    std::vector<Text> texts;
    std::vector<Term> terms;
    std::vector<Rotation> rotations;
    View relative_bias, first;
    std::vector<View> states;

private:
    void read_terms(const Call& call, Index samples, Index width);
    Text text_of(Index sample) const;

    bool skips_padding_;
    std::vector<unsigned char> keep_;
};

}  // namespace headwise
