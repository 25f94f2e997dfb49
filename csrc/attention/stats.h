// Summaries of the weights. A tile's terms are kept for all its keys, since a key's total needs each row's final
// softmax. An item is one part of one head: it takes every `parts`-th tile, and alone writes its copy of the key
// totals.
#pragma once

#include "attention/scores.h"

namespace headwise::HEADWISE_ISA {

struct StatsPlan {
    const Problem& problem;
    const StatsArrays& arrays;
    Tiling tiling;  // a group is one tile
    Index parts;
};

class StatsWorker {
public:
    explicit StatsWorker(const StatsPlan& plan)
        : plan_(plan),
          p_(plan.problem),
          k_(p_.k, scratch_),
          q_(scratch_.take(kTile * p_.head_dim)),
          terms_(scratch_.take((p_.keys + kLanes) * kTile)),
          seen_(scratch_.take<Seen>(ceil_div(p_.keys, kBlock))) {}

    void operator()(Index item) {
        const Index part = item % plan_.parts, unit = item / plan_.parts;
        const Index sample = unit / p_.heads, head = unit % p_.heads, kv_head = head / p_.heads_per_kv();
        const View& view = plan_.arrays.key_totals;
        float* const totals = view.at<float>(part * p_.batch + sample, head);
        for (Index key = 0; key < p_.keys; ++key) totals[key * view.stride[2]] = 0;
        for (Index index = part; index < plan_.tiling.groups; index += plan_.parts) {
            Group group;
            plan_.tiling.lay_out(sample, head, index, group);
            const Queries& queries = group.tiles[0];
            start(queries);
            sweep(
                p_, group,
                [&](Span keys, Span following) {
                    ahead_.want(0, Slice(p_.k, sample, kv_head, following));
                    k_.load(sample, kv_head, keys, false);
                },
                [&](Index, const Visible& visible, bool) { add_block(queries, visible); }, [](Span) {});
            finish_rows(queries);
            for (Index i = 0; i < blocks_; ++i) add_to_keys(queries, seen_[i], totals, view.stride[2]);
        }
    }

private:
    struct Seen {
        Span keys;
        float peak[kTile];  // under which these keys' terms were taken
    };

    // x - peak, where 0 times it must not be NaN.
    HW_INLINE static Vec below(Vec x, Vec peak) { return max(splat(-100), x - peak); }

    void start(const Queries& queries) {
        transpose_rows(Slice(p_.q, queries), q_, p_.scale);
        softmax_.reset();
        fill(log_terms_, kTile, 0), fill(distance_, kTile, 0), fill(top_score_, kTile, -kInfinity);
        for (Index& key : top_key_) key = -1;
        blocks_ = 0;
    }

    void add_block(const Queries& queries, const Visible& visible) {
        const Index keys = visible.keys.size();
        float* const scores = terms_ + visible.keys.begin * kTile;
        compute_scores(p_, queries, visible, Staircase(queries, visible), q_, k_.rows(visible), ahead_, scores);
        Seen& seen = seen_[blocks_++];
        seen.keys = visible.keys;
        const float first_lead = lead(p_, queries, visible.keys.begin);
        for (Index lane = 0; lane < queries.count; lane += kLanes) {
            float* const column = scores + lane;
            const Vec before = load(softmax_.peak + lane), peak = max(find_top(column, visible.keys, lane), before);
            Vec total{}, log_terms{}, distance{}, gaps = first_lead + to_floats(lane_numbers() + int(lane));
            for_each_exp(
                keys, [=](Index key) HW_LAMBDA { return load(column + key * kTile) - peak; },
                [&](Index key, Vec term) HW_LAMBDA {
                    total += term;
                    log_terms = fma(term, below(load(column + key * kTile), peak), log_terms);
                    distance = fma(term, abs(gaps), distance), gaps -= 1.0f;
                    store(column + key * kTile, term);
                });
            const Vec shrink = exp(before - peak), earlier_total = load(softmax_.total + lane);
            const Vec earlier_log_terms = fma(earlier_total, below(before, peak), load(log_terms_ + lane));
            store(softmax_.peak + lane, peak), store(seen.peak + lane, peak);
            store(softmax_.total + lane, fma(earlier_total, shrink, total));
            store(log_terms_ + lane, fma(earlier_log_terms, shrink, log_terms));
            store(distance_ + lane, fma(load(distance_ + lane), shrink, distance));
        }
    }

    // Notes the first key with each row's largest score so far, and gives those scores.
    Vec find_top(const float* column, Span keys, Index lane) {
        const Vec before = load(top_score_ + lane), top = column_peak(column, keys.size(), before);
        if (lane_max(top > before ? splat(1) : Vec{}) == 0) return top;
        Ints place{}, found{};
        HW_UNROLL_BY(4) for (Index key = 0; key < keys.size(); ++key)
            found |= load(column + key * kTile) == top, place += found;  // counts down from the first match on
        for (int j = 0; j < kLanes; ++j)
            if (top[j] > before[j]) top_key_[lane + j] = keys.end + place[j];
        store(top_score_ + lane, top);
        return top;
    }

    void finish_rows(const Queries& queries) {
        const float sink = p_.sinks.given ? *p_.sinks.at<float>(queries.head) : -kInfinity;
        for (Index lane = 0; lane < queries.count; lane += kLanes) {
            const Vec peak = load(softmax_.peak + lane);
            const Vec total = lane_numbers() < int(queries.count - lane) ? load(softmax_.total + lane) : Vec{};
            const FinalSoftmax softmax(p_, queries.head, peak, total);
            const Vec mass = total * softmax.factor, distance = load(distance_ + lane) * softmax.factor;
            const Vec log_terms = fma(total, below(peak, softmax.peak), load(log_terms_ + lane)) * softmax.factor;
            store(factors_ + lane, softmax.factor);
            for (Index j = 0; j < lesser(kLanes, queries.count - lane); ++j) {
                const Index query = queries.first + lane + j;
                const auto field = [&](Index which) -> float& {
                    return *plan_.arrays.rows.at<float>(queries.sample, queries.head, query, which);
                };
                const bool empty = total[j] == 0;
                const float log_total = empty ? 0 : 0 - __builtin_logf(softmax.share[j]);
                field(0) = empty ? sink : softmax.peak[j] + log_total;
                field(1) = empty ? 0 : log_total * mass[j] - log_terms[j];
                field(2) = distance[j];
                *plan_.arrays.top_key.at<Index>(queries.sample, queries.head, query) = top_key_[lane + j];
            }
        }
    }

    void add_to_keys(const Queries& queries, const Seen& seen, float* totals, Index step) const {
        float factors[kTile];
        for (Index lane = 0; lane < queries.count; lane += kLanes)
            store(factors + lane,
                  scaled(exp(load(seen.peak + lane) - load(softmax_.peak + lane)), load(factors_ + lane)));
        for (Index key = seen.keys.begin; key < seen.keys.end; key += kLanes) {
            Vec sums[kLanes] = {};
            for (Index lane = 0; lane < queries.count; lane += kLanes) {
                HW_UNROLL for (int i = 0; i < kLanes; ++i)
                    sums[i] += scaled(load(terms_ + (key + i) * kTile + lane), load(factors + lane));
            }
            const Index left = seen.keys.end - key;  // the sums of keys past the end are dropped
            write(totals + key * step, step, left, read(totals + key * step, step, left) + lane_sums(sums));
        }
    }

    const StatsPlan& plan_;
    const Problem& p_;
    Scratch scratch_;
    Block k_;
    float *const q_, *const terms_;  // [D x kTile] and [K x kTile]
    Seen* const seen_;
    Index blocks_ = 0;
    RunningSoftmax softmax_;
    float log_terms_[kTile], distance_[kTile];  // sums of term x (score - peak) and of term x distance
    float top_score_[kTile], factors_[kTile];
    Index top_key_[kTile];
    Prefetcher ahead_;
};

inline void stats(const Problem& p, const StatsArrays& arrays) {
    const Index parts = arrays.key_totals.shape[0] / p.batch;
    const StatsPlan plan{p, arrays, Tiling(p.queries, p.head_dim, p.queries), parts};
    for_each_item<StatsWorker>(plan, p.batch * p.heads * parts, threads_for(work_of(p)));
}

}  // namespace headwise::HEADWISE_ISA
