// Summaries of the weights, from two sweeps: one finds each row's softmax, and one sums under it.
// An item is one part of one head: it takes every `parts`-th group, and alone writes its copy of the key totals.
#pragma once

#include "scores.h"

namespace headwise::HEADWISE_ISA {

struct StatsPlan {
    const Problem& problem;
    const StatsArrays& arrays;
    Tiling tiling;
    Index parts;
};

class StatsWorker {
public:
    explicit StatsWorker(const StatsPlan& plan)
        : plan_(plan),
          p_(plan.problem),
          k_(p_.k, scratch_),
          scores_(scratch_.take(kBlock * kTile)),
          key_sums_(scratch_.take(kBlock * kLanes)),
          q_(scratch_.take(plan.tiling.group_tiles * kTile * p_.head_dim)),
          tiles_(scratch_.take<Tile>(plan.tiling.group_tiles)) {}

    void operator()(Index item) {
        const Index part = item % plan_.parts, sample = item / plan_.parts / p_.heads,
                    head = item / plan_.parts % p_.heads;
        const auto total = [&](Index key) -> float& {
            return *plan_.arrays.key_totals.at<float>(part * p_.batch + sample, head, key);
        };
        for (Index key = 0; key < p_.keys; ++key) total(key) = 0;
        const auto load_keys = [&, kv_head = head / p_.heads_per_kv()](Span keys, Span following) {
            ahead_.want(0, Slice(p_.k, sample, kv_head, following));
            ahead_.spread_over(group_.steps_for(keys.size()) / 2);
            k_.load(sample, kv_head, keys, group_.count > 2 && p_.k.stride[2] != p_.head_dim);
            first_key_ = keys.begin;
        };
        for (Index index = part; index < plan_.tiling.groups; index += plan_.parts) {
            plan_.tiling.lay_out(sample, head, index, group_);
            for (Index i = 0; i < group_.count; ++i) start(i);
            sweep(
                p_, group_, load_keys, [&](Index i, const Visible& visible) { find_softmax(i, visible); }, [](Span) {});
            for (Index i = 0; i < group_.count; ++i) settle_softmax(i);
            sweep(
                p_, group_,
                [&](Span keys, Span following) {
                    load_keys(keys, following), fill(key_sums_, keys.size() * kLanes, 0);
                },
                [&](Index i, const Visible& visible) { sum_weights(i, visible); },
                [&](Span keys) {
                    for (Index key = 0; key < keys.size(); ++key)
                        total(keys.begin + key) += lane_sum(load(key_sums_ + key * kLanes));
                });
            for (Index i = 0; i < group_.count; ++i) finish(i);
        }
    }

private:
    struct Tile {
        RunningSoftmax softmax;
        float peak[kTile], share[kTile];
        float mass[kTile], log_terms[kTile], distance[kTile];  // sums of weight x 1, x (score - peak), x distance
        float top_score[kTile];
        Index top_key[kTile];
    };

    float* q_of(Index i) const { return q_ + i * kTile * p_.head_dim; }

    void start(Index i) {
        Tile& tile = tiles_[i];
        transpose_rows(Slice(p_.q, group_.tiles[i]), q_of(i), p_.scale);
        tile.softmax.reset();
        fill(tile.mass, kTile, 0), fill(tile.log_terms, kTile, 0), fill(tile.distance, kTile, 0);
        fill(tile.top_score, kTile, -kInfinity);
        for (Index& key : tile.top_key) key = -1;
    }

    void find_softmax(Index i, const Visible& visible) {
        const Queries& queries = group_.tiles[i];
        Tile& tile = tiles_[i];
        const Index keys = visible.keys.size();
        compute_scores(p_, queries, visible, Staircase(queries, visible), q_of(i), k_.rows(visible), ahead_, scores_);
        for (Index lane = 0; lane < queries.count; lane += kLanes) {
            const Vec before = load(tile.top_score + lane), top = column_peak(scores_ + lane, keys, before);
            if (lane_max(top > before ? splat(1) : Vec{}) == 0) continue;
            Ints place{};
            for (Index key = keys - 1; key >= 0; --key)
                place = load(scores_ + key * kTile + lane) == top ? Ints{} + int(key) : place;
            for (int j = 0; j < kLanes; ++j)
                if (top[j] > before[j]) tile.top_key[lane + j] = visible.keys.begin + place[j];
            store(tile.top_score + lane, top);
        }
        float decay[kTile];
        tile.softmax.absorb(queries, keys, scores_, decay);
    }

    void settle_softmax(Index i) {
        const Queries& queries = group_.tiles[i];
        Tile& tile = tiles_[i];
        for (Index lane = 0; lane < queries.count; lane += kLanes) {
            const Vec total = lane_numbers() < int(queries.count - lane) ? load(tile.softmax.total + lane) : Vec{};
            const FinalSoftmax softmax(p_, queries.head, load(tile.softmax.peak + lane), total);
            store(tile.peak + lane, softmax.peak);
            store(tile.share + lane, softmax.share);
        }
    }

    void sum_weights(Index i, const Visible& visible) {
        const Queries& queries = group_.tiles[i];
        Tile& tile = tiles_[i];
        compute_scores(p_, queries, visible, Staircase(queries, visible), q_of(i), k_.rows(visible), ahead_, scores_);
        const float first_lead = lead(p_, queries, visible.keys.begin), *scores = scores_;
        const Add add_to_key{key_sums_ + (visible.keys.begin - first_key_) * kLanes, kLanes};
        for (Index lane = 0; lane < queries.count; lane += kLanes) {
            const Vec peak = load(tile.peak + lane), share = load(tile.share + lane);
            const Ints counts = share != 0.0f;
            Vec mass{}, log_terms{}, distance{};
            for (Index key = 0, keys = visible.keys.size(); key < keys; ++key) {
                const Vec below = max(splat(-100), load(scores + key * kTile + lane) - peak);  // 0 x -inf would be NaN
                const Vec weight = Vec(Ints(exp(below) * share) & counts);
                mass += weight;
                log_terms = fma(weight, below, log_terms);
                distance = fma(weight, distances(first_lead, key, lane), distance);
                add_to_key(key, 0, weight);
            }
            Add{tile.mass, 0}(0, lane, mass), Add{tile.log_terms, 0}(0, lane, log_terms),
                Add{tile.distance, 0}(0, lane, distance);
        }
    }

    void finish(Index i) const {
        const Queries& queries = group_.tiles[i];
        const Tile& tile = tiles_[i];
        const float sink = p_.sinks.given ? *p_.sinks.at<float>(queries.head) : -kInfinity;
        for (Index j = 0; j < queries.count; ++j) {
            const auto field = [&](Index which) -> float& {
                return *plan_.arrays.rows.at<float>(queries.sample, queries.head, queries.first + j, which);
            };
            const bool empty = tile.share[j] == 0;
            const float log_total = empty ? 0 : 0 - __builtin_logf(tile.share[j]);
            field(0) = empty ? sink : tile.peak[j] + log_total;
            field(1) = empty ? 0 : log_total * tile.mass[j] - tile.log_terms[j];
            field(2) = tile.distance[j];
            *plan_.arrays.top_key.at<Index>(queries.sample, queries.head, queries.first + j) = tile.top_key[j];
        }
    }

    const StatsPlan& plan_;
    const Problem& p_;
    Scratch scratch_;
    Block k_;
    float *const scores_, *const key_sums_, *const q_;
    Tile* const tiles_;
    Group group_;
    Prefetcher ahead_;
    Index first_key_ = 0;
};

inline void stats(const Problem& p, const StatsArrays& arrays) {
    const Index parts = arrays.key_totals.shape[0] / p.batch;
    const StatsPlan plan{p, arrays, Tiling(p.queries, p.head_dim, parts == 1 ? 1 : 8 * parts), parts};
    for_each_item<StatsWorker>(plan, p.batch * p.heads * parts, threads_for(work_of(p)));
}

}  // namespace headwise::HEADWISE_ISA
