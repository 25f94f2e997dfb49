// One attention layer in one call: projections, head norms, rotation, a dense cache, any mask, the gate and the output.
// backends/cpu/specs.py has the same structs, and explains them.
#pragma once

#include "model/sublayers.h"

namespace headwise {

struct LayerSpec {
    Shared<Projection> query, key, value, output;
    std::optional<Shared<Projection>> qkv, gate;
    Index head_size, value_size;
    std::vector<Index> kv_index;
    double scale, softcap;
    Weight alibi, score_weight;
    std::optional<NormSpec> query_norm, key_norm;
    bool interleaved, batch_first;
    HW_FIELDS(query, key, value, output, qkv, gate, head_size, value_size, kv_index, scale, softcap, alibi,
              score_weight, query_norm, key_norm, interleaved, batch_first)
};

struct Angles {
    View cos, sin;
    Index first;
    HW_FIELDS(cos, sin, first)
};

struct DenseCache {
    View keys, values;
    bool grows;
    HW_FIELDS(keys, values, grows)
};

struct LayerCall {
    View out;
    Weight query, key, value;
    std::vector<Index> mask_program;
    std::vector<View> mask_operands;
    Weight score_bias;
    Index offset;
    View offsets;
    std::optional<Angles> query_angles, key_angles;
    std::optional<DenseCache> cache;
    HW_FIELDS(out, query, key, value, mask_program, mask_operands, score_bias, offset, offsets, query_angles,
              key_angles, cache)
};

// It never changes once it is built, so any number of threads may run it.
class Layer {
public:
    explicit Layer(const LayerSpec& spec);
    void run(const LayerCall& call) const;

private:
    class Pass;

    const Shared<Projection> query_, key_, value_, output_, qkv_, gate_;
    const Index head_size_, value_size_;
    const HeadGroups groups_;
    const double scale_, softcap_;
    const bool interleaved_, batch_first_;
    std::vector<float> alibi_, score_weight_;
    std::optional<Norm> query_norm_, key_norm_;
};

}  // namespace headwise
