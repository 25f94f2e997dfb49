// The forward pass, with an online softmax. An item is one tile, and a thread cuts those that it claims into groups.
#pragma once

#include "attention/dropout.h"
#include "attention/pairs.h"
#include "attention/scores.h"

namespace headwise::HEADWISE_ISA {

struct ForwardPlan {
    const Problem& problem;
    const ForwardArrays& arrays;
    Tiling tiling;
};

class ForwardWorker {
public:
    explicit ForwardWorker(const ForwardPlan& plan)
        : p_(plan.problem),
          arrays_(plan.arrays),
          tiling_(plan.tiling),
          stride_(padded(p_.value_dim)),
          looks_ahead_(tiling_.tiles > 1),
          in_pairs_(!arrays_.softmax.given && Pairs::suit(p_)),
          pairs_(p_, scratch_),
          k_(p_.k, scratch_),
          v_(p_.v, scratch_),
          scores_(scratch_.take(kBlock * kTile)),
          tiles_(scratch_.take<Tile>(tiling_.group_tiles)) {
        const Index each = kTile * (p_.head_dim + (p_.keys > kBlocksInRun * kBlock ? 2 : 1) * stride_);
        float* memory = scratch_.take(tiling_.group_tiles * each);
        for (Index i = 0; i < tiling_.group_tiles; ++i) {
            tiles_[i].q = memory + i * each;
            tiles_[i].sums = tiles_[i].q + kTile * p_.head_dim;
            tiles_[i].earlier_sums = tiles_[i].sums + kTile * stride_;
        }
    }

    void operator()(Span items) {
        for (; !items.empty(); items.begin += group_.count) {
            lay_out(items, group_);
            const Index next = items.begin + group_.count;
            if (looks_ahead_) look_ahead({next, next < items.end ? items.end : p_.batch * p_.heads * tiling_.tiles});
            attend_group();
        }
    }

private:
    struct Tile {
        RunningSoftmax softmax;
        Dropout dropout;
        float* q;                // [D x kTile]
        float* sums;             // [kTile x Dv]: weighted values, not yet normalised
        RunningSoftmax earlier;  // of the runs of blocks before this one
        float* earlier_sums;
        Index blocks;  // seen so far
        bool is_written;
    };

    // Rows are fetched shortly before their use: those that lie pages apart fit only a small part of the cache.
    enum Urgency { own_output, next_queries, next_keys, next_values, later_queries, later_keys, later_values };

    // Long rows are summed in three levels, which keeps their error small: a block from zero, a run of blocks, all
    // runs.
    static constexpr Index kBlocksInRun = 32;

    void end_run(const Queries& queries, Tile& tile, bool is_first) const {
        if (is_first) tile.earlier.reset(), fill(tile.earlier_sums, queries.count * stride_, 0);
        for (Index row = 0; row < queries.count; ++row) {
            const float shrink = exp(tile.earlier.peak[row] - tile.softmax.peak[row]);
            tile.earlier.peak[row] = tile.softmax.peak[row];
            tile.earlier.total[row] = tile.earlier.total[row] * shrink + tile.softmax.total[row];
            tile.softmax.total[row] = 0;
            for (Index at = row * stride_; at < (row + 1) * stride_; at += kLanes)
                store(tile.earlier_sums + at, fma(load(tile.earlier_sums + at), splat(shrink), load(tile.sums + at)));
        }
    }

    // The first group of `items`. Later queries of a causal call see more keys, so they go first.
    void lay_out(Span items, Group& group) const {
        const Index row = items.begin / tiling_.tiles, end = tiling_.tiles - items.begin % tiling_.tiles;
        const Index left = lesser(end, items.size()), count = ceil_div(left, ceil_div(left, tiling_.group_tiles));
        tiling_.lay_out(row / p_.heads, row % p_.heads, Span{end - count, end}, group);
    }

    void look_ahead(Span coming) {
        if (coming.empty()) return;
        Group next;
        lay_out(coming, next);
        const Index sample = next.tiles[0].sample, kv_head = next.tiles[0].head / p_.heads_per_kv();
        const Span keys = next.first_block(p_);
        ahead_.want(later_keys, Slice(p_.k, sample, kv_head, keys));
        ahead_.want(later_values, Slice(p_.v, sample, kv_head, keys));
        ahead_.want(later_queries, Slice(p_.q, next.tiles[0]));
    }

    void attend_group() {
        const Index sample = group_.tiles[0].sample, kv_head = group_.tiles[0].head / p_.heads_per_kv();
        for (Index i = 0; i < group_.count; ++i)
            tiles_[i].softmax.reset(), tiles_[i].blocks = 0, tiles_[i].is_written = false;
        sweep(
            p_, group_,
            [&](Span keys, Span following) {
                if (looks_ahead_) {
                    ahead_.want(next_keys, Slice(p_.k, sample, kv_head, following));
                    ahead_.want(next_values, Slice(p_.v, sample, kv_head, following));
                }
                if (in_pairs_)
                    pairs_.read_keys(sample, kv_head, keys);
                else
                    k_.load(sample, kv_head, keys, group_.count > 2 && p_.k.stride[2] != p_.head_dim);
                v_.load(sample, kv_head, keys, group_.count > 1 && crowds_cache(p_.v));
            },
            [&](Index i, const Visible& visible, bool is_last) {
                if (looks_ahead_ && is_last) ahead_.want(own_output, Slice(arrays_.out, group_.tiles[i]));
                if (tiles_[i].blocks == 0 && i + 1 < group_.count)
                    ahead_.want(next_queries, Slice(p_.q, group_.tiles[i + 1]));
                attend(group_.tiles[i], tiles_[i], visible, is_last);
            },
            [](Span) {});
        for (Index i = 0; i < group_.count; ++i)
            if (!tiles_[i].is_written) finish(group_.tiles[i], tiles_[i]);
    }

    void attend(const Queries& queries, Tile& tile, const Visible& visible, bool is_last) {
        if (tile.blocks == 0) {
            in_pairs_ ? pairs_.read_queries(queries, tile.q) : transpose_rows(Slice(p_.q, queries), tile.q, p_.scale);
            if (p_.dropout) tile.dropout.start(p_, queries);
        }
        const bool starts_run = tile.blocks % kBlocksInRun == 0;
        if (starts_run && tile.blocks > 0) end_run(queries, tile, tile.blocks == kBlocksInRun);
        const Index keys = visible.keys.size();
        float decay[kTile];
        const Staircase stairs(queries, visible);
        if (in_pairs_) {
            multiply_stairs(queries, stairs, keys, scores_, [&](Span part, Index lane, Index lanes) {
                pairs_.multiply(part.size(), lanes, pairs_.keys(visible).from(part.begin), tile.q + lane,
                                scores_ + part.begin * kTile + lane, ahead_);
            });
            adjust_scores(p_, queries, visible, scores_);
        } else {
            compute_scores(p_, queries, visible, stairs, tile.q, k_.rows(visible), ahead_, scores_);
        }
        tile.softmax.absorb(queries, stairs, keys, scores_, decay, tile.blocks == 0);
        if (p_.dropout) {
            for_each_vector(queries, keys, [&, first = visible.keys.begin](Index key, Index lane) HW_LAMBDA {
                float* place = scores_ + key * kTile + lane;
                store(place, Vec(Ints(load(place)) & tile.dropout.keeps(first + key, lane)));
            });
        }
        const Rows v = v_.clean_rows(visible);
        const auto add_values = [&](auto end) {
            product(queries.count, p_.value_dim, ByLanes{{}, scores_, v, stairs}, end, ahead_);
        };
        const DecayAndAdd to_sums{tile.sums, stride_, decay};
        ++tile.blocks;
        if (is_last && tile.blocks <= kBlocksInRun && is_packed(arrays_.out)) {
            float factors[kTile];
            end_softmax(queries, tile.softmax, factors);
            const View& out = arrays_.out;
            const ScaleAndStore to_output{out.at<float>(queries.sample, queries.head, queries.first), out.stride[2],
                                          factors};
            starts_run ? add_values(to_output) : add_values(DecayAddAndScale{to_sums, to_output});
        } else {
            starts_run ? add_values(Store{tile.sums, stride_}) : add_values(to_sums);
            if (is_last) finish(queries, tile);
        }
        tile.is_written = is_last;
    }

    // Gives each row's factor, and saves its softmax for a backward pass.
    void end_softmax(const Queries& queries, const RunningSoftmax& whole, float* factors) const {
        for (Index lane = 0; lane < queries.count; lane += kLanes) {
            const FinalSoftmax softmax(p_, queries.head, load(whole.peak + lane), load(whole.total + lane));
            store(factors + lane, softmax.factor * dropout_gain(p_));
            if (const View& saved = arrays_.softmax; saved.given) {
                float* place = saved.at<float>(queries.sample, queries.head, queries.first + lane);
                write(place, saved.stride[2], queries.count - lane, softmax.peak);
                write(place + saved.stride[3], saved.stride[2], queries.count - lane, softmax.share);
            }
        }
    }

    void finish(const Queries& queries, Tile& tile) const {
        const bool has_runs = tile.blocks > kBlocksInRun;
        if (has_runs) end_run(queries, tile, false);
        float factors[kTile];
        end_softmax(queries, has_runs ? tile.earlier : tile.softmax, factors);
        write_rows(Slice(arrays_.out, queries), {has_runs ? tile.earlier_sums : tile.sums, stride_},
                   [&](Index row) HW_LAMBDA { return factors[row]; });
    }

    const Problem& p_;
    const ForwardArrays& arrays_;
    const Tiling& tiling_;
    const Index stride_;
    const bool looks_ahead_;  // a single tile is over before a prefetch could pay
    const bool in_pairs_;     // never before a backward pass, which must get the very same scores again
    Scratch scratch_;
    Pairs pairs_;
    Block k_, v_;
    float* const scores_;
    Tile* const tiles_;
    Group group_;
    Prefetcher ahead_;
};

inline void forward_in_tiles(const Problem& p, const ForwardArrays& arrays) {
    const Index threads = threads_for(work_of(p)), heads = p.batch * p.heads;
    const ForwardPlan plan{p, arrays, Tiling(p.queries, p.head_dim + p.value_dim, 1)};
    for_each_span<ForwardWorker>(plan, heads * plan.tiling.tiles, plan.tiling.tiles, threads);
}

}  // namespace headwise::HEADWISE_ISA
