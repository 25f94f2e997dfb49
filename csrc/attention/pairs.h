// Scores from bfloat16, two terms an instruction. The products are exact, and they are summed in float32.
#pragma once

#include "attention/tiles.h"
#include "gemm/product.h"

namespace headwise::HEADWISE_ISA {

// Each float of `a` and `b` holds two neighbouring bfloat16 values.
struct ByPairs : ByRows {
    static HW_INLINE void add_term(Vec& sum, Vec a, Vec b) { accumulate_pairs(sum, a, b); }
};

class Pairs {
public:
    static bool suit(const Problem& p) {
        return p.q.type == Type::bfloat16 && p.k.type == Type::bfloat16 && p.head_dim % 2 == 0 && !p.weight.given &&
               has_fast_pairs();
    }

    Pairs(const Problem& p, Scratch& scratch) : p_(p), stride_(pitch(p.head_dim / 2)) {
        keys_ = scratch.take(kBlock * stride_);
        int exponent = 0;
        late_scale_ = 2 * __builtin_frexpf(p.scale, &exponent);
        early_scale_ = __builtin_ldexpf(1, exponent - 1);
    }

    // To [D / 2 x kTile], in room for [D x kTile].
    void read_queries(const Queries& queries, float* to) const {
        transpose_rows(Slice(p_.q, queries), to, early_scale_);
        for (Index pair = 0; pair < p_.head_dim / 2; ++pair)
            for (Index lane = 0; lane < queries.count; lane += kLanes) {
                const float* even = to + 2 * pair * kTile + lane;
                const Words both = load<Words>(even) >> 16 | (load<Words>(even + kTile) & 0xffff0000);
                store(to + pair * kTile + lane, Vec(both));
            }
    }

    void read_keys(Index sample, Index kv_head, Span keys) {
        constexpr Index kAtOnce = sizeof(Vec) / sizeof(Bfloat16);
        const Index width = p_.head_dim, step = p_.k.stride[3];
        first_ = keys.begin;
        for (Index key = keys.begin; key < keys.end; ++key) {
            const Bfloat16* from = p_.k.at<Bfloat16>(sample, kv_head, key);
            float* to = keys_ + (key - first_) * stride_;
            Index d = 0;
            for (; step == 1 && d + kAtOnce <= width; d += kAtOnce) store(to + d / 2, load(from + d));
            for (; d < width; ++d) __builtin_memcpy(reinterpret_cast<char*>(to) + 2 * d, from + d * step, 2);
        }
    }

    Rows keys(const Visible& visible) const { return Rows{keys_, stride_}.from(visible.keys.begin - first_); }

    void multiply(Index keys, Index lanes, Rows k, const float* q, float* scores, Prefetcher& ahead) const {
        product(keys, lanes, ByPairs{{{}, k, {q, kTile}, p_.head_dim / 2}}, StoreTimes{scores, late_scale_}, ahead);
    }

private:
    struct StoreTimes {
        float* to;
        float factor;
        HW_INLINE auto row(Index r) const {
            return [place = to + r * kTile, by = splat(factor)](Index column, Vec sum)
                       HW_LAMBDA { store(place + column, sum * by); };
        }
    };

    const Problem& p_;
    const Index stride_;
    float* keys_;
    Index first_ = 0;
    float early_scale_;  // a power of two, which keeps the queries exact and the sums from overflowing
    float late_scale_;
};

}  // namespace headwise::HEADWISE_ISA
