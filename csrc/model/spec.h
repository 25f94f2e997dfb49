// A model and a call of it, as Python describes them. backends/cpu/specs.py has the same structs, and explains them.
#pragma once

#include <optional>

#include "linear/projection.h"
#include "model/cache.h"

namespace headwise {

HW_ENUM(NormKind, layer, rms, scale)
HW_ENUM(Positions, none, rotary, relative, disentangled)

struct NormSpec {
    NormKind kind;
    Weight weight, bias;
    double eps;
    HW_FIELDS(kind, weight, bias, eps)
};

struct SublayerNorms {
    std::optional<NormSpec> before, output, after;
    HW_FIELDS(before, output, after)
};

struct AttentionSpec {
    Shared<Projection> qkv, output;
    Index head_size;
    std::vector<Index> kv_index;
    double scale, softcap;
    bool causal;
    std::optional<Index> window;
    Positions positions;
    Index rotation;
    std::vector<Index> bias_rows;
    SublayerNorms norms;
    std::optional<NormSpec> query_norm, key_norm;
    Weight position_keys, position_queries;
    std::optional<Shared<Projection>> source;
    std::optional<ShortHeads> short_heads;
    HW_FIELDS(qkv, output, head_size, kv_index, scale, softcap, causal, window, positions, rotation, bias_rows, norms,
              query_norm, key_norm, position_keys, position_queries, source, short_heads)
};

struct FeedForwardSpec {
    Shared<Projection> up, down;
    Activation activation;
    bool is_gated;
    SublayerNorms norms;
    HW_FIELDS(up, down, activation, is_gated, norms)
};

struct BlockSpec {
    AttentionSpec attention;
    FeedForwardSpec feed_forward;
    std::optional<AttentionSpec> cross_attention;
    HW_FIELDS(attention, feed_forward, cross_attention)
};

struct StackSpec {
    std::vector<BlockSpec> blocks;
    std::optional<NormSpec> first_norm;
    std::optional<Shared<Projection>> widen;
    std::optional<NormSpec> last_norm;
    CacheType cache_type;
    HW_FIELDS(blocks, first_norm, widen, last_norm, cache_type)
};

struct FeedForwardCall {
    View x, out;
    HW_FIELDS(x, out)
};

struct Embedding {
    Weight values;
    View ids;
    std::optional<Shared<Matrix>> matrix;
    double scale;
    HW_FIELDS(values, ids, matrix, scale)
};

struct Rotation {
    View cos, sin, positions;
    HW_FIELDS(cos, sin, positions)
};

struct SourceCall {
    View states, keep;
    std::vector<std::shared_ptr<Cache>> source;
    HW_FIELDS(states, keep, source)
};

struct StackCall {
    Index length;
    std::vector<Embedding> embeddings;
    View keep;
    Index padding_until, first_output;
    View out;
    std::vector<View> block_inputs;
    View relative_bias, buckets, score_bias;
    std::vector<Rotation> rotations;
    std::vector<std::shared_ptr<Cache>> cache, source;
    View source_keep, source_bias;
    std::optional<Shared<Projection>> output_layer;
    double output_scale;
    View logits;
    HW_FIELDS(length, embeddings, keep, padding_until, first_output, out, block_inputs, relative_bias, buckets,
              score_bias, rotations, cache, source, source_keep, source_bias, output_layer, output_scale, logits)
};

}  // namespace headwise
