// One call, as the kernels see it. Axis letters: B samples, H query heads, G key-value heads, Q queries, K keys.
//
// The kernels include this once for each instruction set, and the linker keeps one copy of any inline function, built
// for whichever set it meets first. So what they call here is either always inlined or defined in a .cpp file.
#pragma once

#include <cstdint>

#define HW_INLINE inline __attribute__((always_inline))
#define HW_QUOTED(name) #name
#define HW_NAME(name) HW_QUOTED(name)

namespace headwise {

using Index = std::int64_t;

enum class Type { float32, bfloat16, float16, int64, boolean, int8, uint8 };

HW_INLINE Index bytes_of(Type type) {
    return type == Type::int64 ? 8 : type == Type::float32 ? 4 : type <= Type::float16 ? 2 : 1;
}

// A strided array of up to four axes. Strides count elements, and are 0 along an axis of size 1, so that it broadcasts.
struct View {
    void* data = nullptr;
    bool given = false;
    Type type = Type::float32;
    int rank = 0;
    Index shape[4] = {1, 1, 1, 1};
    Index stride[4] = {0, 0, 0, 0};

    template <class T>
    HW_INLINE T* at(Index a, Index b = 0, Index c = 0, Index d = 0) const {
        return static_cast<T*>(data) + a * stride[0] + b * stride[1] + c * stride[2] + d * stride[3];
    }
};

struct Span {
    Index begin, end;

    HW_INLINE Index size() const { return end - begin; }
    HW_INLINE bool empty() const { return end <= begin; }
};

HW_INLINE Index lesser(Index a, Index b) { return a < b ? a : b; }
HW_INLINE Index greater(Index a, Index b) { return a > b ? a : b; }
HW_INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
HW_INLINE Span overlap(Span a, Span b) { return {greater(a.begin, b.begin), lesser(a.end, b.end)}; }
HW_INLINE Span hull(Span a, Span b) {
    return a.empty() ? b : b.empty() ? a : Span{lesser(a.begin, b.begin), greater(a.end, b.end)};
}

class Mask;

struct Problem {
    View q, k, v;
    View bias;     // [B, H, Q, K]
    View alibi;    // [H]
    View sinks;    // [H]
    View weight;   // [H, D]; given for additive scores
    View offsets;  // [B]; replaces `offset` where given
    Index offset = 0;
    float scale = 1, softcap = 0;  // a cap of 0 is none
    double dropout = 0;
    std::uint64_t seed = 0;

    const Mask* mask = nullptr;
    Index batch = 0, heads = 0, kv_heads = 0, queries = 0, keys = 0, head_dim = 0, value_dim = 0;

    HW_INLINE Index offset_of(Index sample) const { return offsets.given ? *offsets.at<Index>(sample) : offset; }
    HW_INLINE Index heads_per_kv() const { return heads / kv_heads; }
};

// The softmax of a row is exp(score - peak) * share. A row that sees nothing has peak +inf and share 0.
struct ForwardArrays {
    View out;
    View softmax;  // [B, H, Q, 2]: peak and share; given when a backward pass may follow
};

// Several threads may share one head. Each such part then sums into its own copy of the arrays marked [parts x B, ...],
// which the caller adds up. That keeps the order of every sum fixed.
struct BackwardArrays {
    View out, softmax, d_out;
    View d_q;
    View d_k, d_v;  // float32 [parts x B, G, K, ...]
    View d_bias;    // float32 zeros [copies x its B, ...]; a broadcast bias gets one thread for each copy
    View d_weight;  // float32 [B, H, Q, D]: each row's term
    View d_rows;    // float32 [B, H, Q, 2]: each row's out . d_out, and its term of the alibi gradient
};

struct StatsArrays {
    View rows;        // float32 [B, H, Q, 3]: logsumexp, entropy, distance
    View top_key;     // int64 [B, H, Q]
    View key_totals;  // float32 [parts x B, H, K]
};

struct Kernels {
    const char* name;
    void (*forward)(const Problem&, const ForwardArrays&);
    void (*backward)(const Problem&, const BackwardArrays&);
    void (*stats)(const Problem&, const StatsArrays&);
    void (*dropout_mask)(const Problem&, const View& keep);
    double (*multiply_adds)(Index rounds);
};

}  // namespace headwise
