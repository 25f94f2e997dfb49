// The scores of one tile against one block, as [keys x kTile], and the end of a row's softmax.
#pragma once

#include "attention/tiles.h"
#include "gemm/product.h"

namespace headwise::HEADWISE_ISA {

// Calls visit(key, lane) for each vector of a tile's scores, counting keys from the first visible one.
template <class Visit>
HW_INLINE void for_each_vector(const Queries& queries, Index keys, Visit visit) {
    for (Index lane = 0, lanes = queries.count; lane < lanes; lane += kLanes)
        for (Index key = 0; key < keys; ++key) visit(key, lane);
}

// position - key, for a tile's first query. Doubles hold it well enough even for a 64-bit offset.
HW_INLINE float lead(const Problem& p, const Queries& queries, Index key) {
    return float(double(p.offset_of(queries.sample)) + double(queries.first - key));
}

// |position - key| for the vector at (key, lane), given the lead over key 0.
HW_INLINE Vec distances(float first_lead, Index key, Index lane) {
    return abs(first_lead + to_floats(lane_numbers() + int(lane - key)));
}

HW_INLINE void clear_column(float* column, Span keys) {
    for (Index key = keys.begin; key < keys.end; ++key) store(column + key * kTile, Vec{});
}

// Calls multiply_part(keys, first lane, lanes) to fill a tile's scores for `count` keys. What the staircase skips is
// zero.
template <class Multiply>
HW_INLINE void multiply_stairs(const Queries& queries, const Staircase& stairs, Index count, float* scores,
                               Multiply multiply_part) {
    if (!stairs.bits) return multiply_part({0, count}, 0, queries.count);
    // Each run of keys is done at once for all the vectors that see it, since a narrow product is a slow one.
    for (Span keys{0, count}; !keys.empty(); keys = {keys.end, count}) {
        Span lanes{0, 0};
        for (Index lane = 0; lane < queries.count; lane += kLanes) {
            const Span step = stairs.steps[lane / kLanes];
            if (step.empty() || step.end <= keys.begin) continue;
            if (step.begin <= keys.begin) lanes = hull(lanes, {lane, lane + kLanes});
            keys.end = lesser(keys.end, step.begin <= keys.begin ? step.end : step.begin);
        }
        multiply_part(keys, lanes.begin, lanes.size());
        for (Index lane = 0; lane < queries.count; lane += kLanes)
            if (lane < lanes.begin || lane >= lanes.end) clear_column(scores + lane, keys);
    }
}

// Each key's row times each query of `tile`, which is [width x kTile].
inline void multiply_tile(const Queries& queries, const Staircase& stairs, Index count, Rows rows, const float* tile,
                          Index width, Prefetcher& ahead, float* scores) {
    multiply_stairs(queries, stairs, count, scores, [&](Span keys, Index lane, Index lanes) {
        const Store to{scores + keys.begin * kTile + lane, kTile};
        product(keys.size(), lanes, ByRows{{}, rows.from(keys.begin), {tile + lane, kTile}, width}, to, ahead);
    });
}

inline void additive_scores(const Problem& p, const Queries& queries, const float* q, Rows k, Index keys,
                            float* scores) {
    const float* weight = p.weight.at<float>(queries.head);
    const Index width = p.head_dim, step = p.weight.stride[1];
    for_each_vector(queries, keys, [=](Index key, Index lane) HW_LAMBDA {
        const float* row = k.from(key).data;
        Vec sum{};
        HW_UNROLL_BY(4) for (Index d = 0; d < width; ++d)
            sum = fma(tanh(load(q + d * kTile + lane) + row[d]), splat(weight[d * step]), sum);
        store(scores + key * kTile + lane, sum);
    });
}

inline void hide(const Queries& queries, const Visible& visible, float* scores) {
    const Bits* bits = visible.bits;
    const Span edges[] = {{0, visible.open.begin}, {visible.open.end, visible.keys.size()}};
    for (Index lane = 0, lanes = queries.count; lane < lanes; lane += kLanes) {
        const Words lane_bits = Words(1 << lane_numbers()) << lane % 32;
        const char* words = reinterpret_cast<const char*>(bits) + lane / 32 * 4;  // the half that has these lanes
        for (const Span edge : edges)
            for (Index key = edge.begin; key < edge.end; ++key) {
                float* place = scores + key * kTile + lane;
                const Ints hidden = (lane_bits & load<std::uint32_t>(words + key * sizeof(Bits))) == 0;
                store(place, hidden ? splat(-kInfinity) : load(place));
            }
    }
}

// The steps after the product. `cap_slopes`, if given, gets the derivative of the soft cap.
HW_INLINE void adjust_scores(const Problem& p, const Queries& queries, const Visible& visible, float* scores,
                             float* cap_slopes = nullptr) {
    const Index keys = visible.keys.size();
    if (const float cap = p.softcap) {
        for_each_vector(queries, keys, [=](Index key, Index lane) HW_LAMBDA {
            const Index at = key * kTile + lane;
            const Vec t = tanh(load(scores + at) * (1 / cap));
            store(scores + at, t * cap);
            if (cap_slopes) store(cap_slopes + at, fma(-t, t, splat(1)));
        });
    }
    const auto add = [=](Index key, Index lane, Vec term) HW_LAMBDA { add_to(scores + key * kTile + lane, term); };
    if (p.bias.given)
        for_each_column(
            Slice(p.bias, queries.sample, queries.head, {queries.first, queries.first + queries.count}, visible.keys),
            add);
    if (p.alibi.given) {
        const float slope = *p.alibi.at<float>(queries.head), first_lead = lead(p, queries, visible.keys.begin);
        for_each_vector(queries, keys, [=](Index key, Index lane) HW_LAMBDA {
            add(key, lane, distances(first_lead, key, lane) * -slope);
        });
    }
    if (visible.bits) hide(queries, visible, scores);
}

// `q` is [D x kTile], already scaled. Every tiled pass calls this one copy, so that they all get the same bits.
__attribute__((noinline)) inline void compute_scores(const Problem& p, const Queries& queries, const Visible& visible,
                                                     const Staircase& stairs, const float* q, Rows k, Prefetcher& ahead,
                                                     float* scores, float* cap_slopes = nullptr) {
    if (p.weight.given)
        additive_scores(p, queries, q, k, visible.keys.size(), scores);
    else
        multiply_tile(queries, stairs, visible.keys.size(), k, q, p.head_dim, ahead, scores);
    adjust_scores(p, queries, visible, scores, cap_slopes);
}

// The largest of `peak` and one vector's scores. NaN is passed over here, and spreads through exp later.
HW_INLINE Vec column_peak(const float* scores, Index keys, Vec peak) {
    Vec peaks[4] = {peak, peak, peak, peak};
    Index key = 0;
    for (; key + 4 <= keys; key += 4) {
        HW_UNROLL for (int i = 0; i < 4; ++i)
            peaks[i] = max(load(scores + (key + i) * kTile), peaks[i]);
    }
    for (; key < keys; ++key) peaks[0] = max(load(scores + key * kTile), peaks[0]);
    return max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]));
}

// Turns one vector's scores into exp(score - peak), and gives their sum.
__attribute__((noinline)) inline Vec exponentiate(float* scores, Index keys, Vec peak) {
    Vec sum{};
    for_each_exp(
        keys, [=](Index key) HW_LAMBDA { return load(scores + key * kTile) - peak; },
        [&](Index key, Vec term) HW_LAMBDA { store(scores + key * kTile, term), sum += term; });
    return sum;
}

// The softmax of a tile's rows so far: the largest score, and the sum of exp(score - peak).
struct RunningSoftmax {
    float peak[kTile], total[kTile];

    void reset() {
        fill(peak, kTile, -FLT_MAX);  // not -inf, which would make NaN of a hidden score
        fill(total, kTile, 0);
    }

    // Turns scores into exp(score - peak), and gives the factor by which each row's earlier terms shrink.
    void absorb(const Queries& queries, const Staircase& stairs, Index keys, float* scores, float* decay,
                bool is_first) {
        for (Index lane = 0; lane < queries.count; lane += kLanes) {
            const Span step = stairs.steps[lane / kLanes];
            clear_column(scores + lane, {0, step.begin}), clear_column(scores + lane, {step.end, keys});
            float* column = scores + step.begin * kTile + lane;
            const Vec before = load(peak + lane), now = column_peak(column, step.size(), before);
            const Vec shrink = is_first ? Vec{} : exp(before - now);
            const Vec sum = exponentiate(column, step.size(), now);
            store(peak + lane, now);
            store(total + lane, fma(load(total + lane), shrink, sum));
            store(decay + lane, shrink);
        }
    }
};

// Weights are exp(score - peak) * share; terms summed under the earlier peak need `factor` in place of `share`.
struct FinalSoftmax {
    Vec peak, share, factor;

    HW_INLINE FinalSoftmax(const Problem& p, Index head, Vec running_peak, Vec total) : peak(running_peak) {
        const Ints empty = total == 0.0f;  // false for NaN, which must reach the output
        Vec shrink = splat(1);
        if (p.sinks.given) {
            const Vec sink = splat(*p.sinks.at<float>(head));
            peak = max(sink, running_peak);
            shrink = exp(running_peak - peak);
            total = fma(total, shrink, exp(sink - peak));
        }
        peak = empty ? splat(kInfinity) : peak;
        share = empty ? Vec{} : 1.0f / total;
        factor = empty ? Vec{} : share * (shrink + FLT_MIN);  // a factor of zero would erase a NaN in the values
    }
};

}  // namespace headwise::HEADWISE_ISA
