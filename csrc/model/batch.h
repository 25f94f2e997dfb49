// One checked call of a stack, and which of its slots are worth computing. Axis letters: B texts, L slots, D features.
#pragma once

#include "model/spec.h"

namespace headwise {

// The slots of a text that are computed. Padding is never a key, so it needs queries alone.
struct Text {
    Index sample;
    Span tokens;  // from its first token to its last. Attention over them lies on the text's own grid
    bool has_holes;
    Span padding[2];  // before and after the tokens
    // Where all of a run of padding has the same embeddings and nothing else tells its slots apart, only the first is
    // computed. These are the slots that get a copy of it.
    Span copies[2];

    Index rows() const { return tokens.size() + padding[0].size() + padding[1].size(); }
};

// Which slots of each text hold tokens.
class Kept {
public:
    Kept(const View& keep, Index texts, Index slots);  // all, if `keep` is not given
    const unsigned char* of(Index text) const { return flags_.data() + text * slots_; }

    std::vector<Runs> runs;  // of each text

private:
    Index slots_;
    std::vector<unsigned char> flags_;
};

class Batch : public StackCall {
public:
    Batch(const StackCall& call, Index embedding_width, Index width, bool reads_positions);

    Span output_slots() const { return {first_output, first_output + out.shape[1]}; }
    const unsigned char* kept(Index sample) const { return tokens.of(sample) + past; }
    bool is_shown(Index sample, Index slot) const { return slot < padding_until || kept(sample)[slot]; }

    void add_embeddings(Index sample, Index slot, Index width, float* spare, float* sums) const;
    // The place of a slot's angles in a rotation's cos or sin.
    const float* angles(const Rotation& rotation, const View& table, Index sample, Index slot) const;

    const Index past;  // the slots that are in the cache. Those of a Text count from this call's first
    const Index source_slots;
    const Kept tokens, source_tokens;  // counting the past
    std::vector<Text> texts;

private:
    void check_embeddings(Index samples, Index width) const;
    void check_ids(const View& ids, Index samples, Index rows) const;
    void check_rotation(const Rotation& rotation, Index samples) const;
    Text text_of(Index sample, bool reads_positions) const;
    bool has_one_embedding(Index sample, Span slots) const;
};

// One slot of an array of [B, L, D].
TypedRow row_of(const View& state, Index sample, Index slot);

}  // namespace headwise
