// The forward pass, with an online softmax. An item is one group of one head.
#pragma once

#include "dropout.h"
#include "scores.h"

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

    void operator()(Index item) {
        lay_out(item, group_);
        const Index sample = group_.tiles[0].sample, kv_head = group_.tiles[0].head / p_.heads_per_kv();
        const bool looks_ahead = group_.count > 1;  // a single tile is over before a prefetch could pay
        if (looks_ahead) look_ahead(item + 1);
        for (Index i = 0; i < group_.count; ++i) tiles_[i].softmax.reset(), tiles_[i].blocks = 0;
        sweep(
            p_, group_,
            [&](Span keys, Span following) {
                if (looks_ahead) {
                    ahead_.want(0, Slice(p_.k, sample, kv_head, following));
                    ahead_.want(1, Slice(p_.v, sample, kv_head, following));
                    ahead_.spread_over(group_.steps_for(keys.size() + p_.value_dim) * 3 / 4);
                }
                k_.load(sample, kv_head, keys, group_.count > 2 && p_.k.stride[2] != p_.head_dim);
                v_.load(sample, kv_head, keys, group_.count > 1);
            },
            [&](Index i, const Visible& visible) { attend(group_.tiles[i], tiles_[i], visible); }, [](Span) {});
        for (Index i = 0; i < group_.count; ++i) finish(group_.tiles[i], tiles_[i]);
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
    };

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

    // Later queries of a causal call see more keys, so they go first and the short items fill the gaps.
    void lay_out(Index item, Group& group) const {
        const Index row = item / tiling_.groups;
        tiling_.lay_out(row / p_.heads, row % p_.heads, tiling_.groups - 1 - item % tiling_.groups, group);
    }

    // Threads claim runs of items, so the next one is most likely this thread's too.
    void look_ahead(Index next_item) {
        ahead_.want(2, group_.rows_of(arrays_.out));
        if (next_item == p_.batch * p_.heads * tiling_.groups) return;
        Group next;
        lay_out(next_item, next);
        const Index sample = next.tiles[0].sample, kv_head = next.tiles[0].head / p_.heads_per_kv();
        const Span keys = next.first_block(p_);
        ahead_.want(3, Slice(p_.k, sample, kv_head, keys));
        ahead_.want(4, Slice(p_.v, sample, kv_head, keys));
        ahead_.want(5, next.rows_of(p_.q));
    }

    void attend(const Queries& queries, Tile& tile, const Visible& visible) {
        if (tile.blocks == 0) {
            transpose_rows(Slice(p_.q, queries), tile.q, p_.scale);
            if (p_.dropout) tile.dropout.start(p_, queries);
        }
        const bool starts_run = tile.blocks % kBlocksInRun == 0;
        if (starts_run && tile.blocks > 0) end_run(queries, tile, tile.blocks == kBlocksInRun);
        const Index keys = visible.keys.size();
        float decay[kTile];
        const Staircase stairs(queries, visible);
        compute_scores(p_, queries, visible, stairs, tile.q, k_.rows(visible), ahead_, scores_);
        tile.softmax.absorb(queries, keys, scores_, decay);
        if (p_.dropout) {
            for_each_vector(queries, keys, [&, first = visible.keys.begin](Index key, Index lane) HW_LAMBDA {
                float* place = scores_ + key * kTile + lane;
                store(place, Vec(Ints(load(place)) & tile.dropout.keeps(first + key, lane)));
            });
        }
        const Rows v = v_.clean_rows(visible);
        if (!starts_run)
            product(queries.count, p_.value_dim, &stairs, ByLanes{scores_}, v, DecayAndAdd{tile.sums, stride_, decay},
                    ahead_);
        else
            product(queries.count, p_.value_dim, &stairs, ByLanes{scores_}, v, Store{tile.sums, stride_}, ahead_);
        ++tile.blocks;
    }

    void finish(const Queries& queries, Tile& tile) const {
        const bool has_runs = tile.blocks > kBlocksInRun;
        if (has_runs) end_run(queries, tile, false);
        const RunningSoftmax& whole = has_runs ? tile.earlier : tile.softmax;
        float factors[kTile];
        for (Index lane = 0; lane < queries.count; lane += kLanes) {
            const FinalSoftmax softmax(p_, queries.head, load(whole.peak + lane), load(whole.total + lane));
            store(factors + lane, softmax.factor * dropout_gain(p_));
            if (const View& saved = arrays_.softmax; saved.given) {
                float* place = saved.at<float>(queries.sample, queries.head, queries.first + lane);
                write(place, saved.stride[2], queries.count - lane, softmax.peak);
                write(place + saved.stride[3], saved.stride[2], queries.count - lane, softmax.share);
            }
        }
        write_rows(Slice(arrays_.out, queries), {has_runs ? tile.earlier_sums : tile.sums, stride_},
                   [&](Index row) HW_LAMBDA { return factors[row]; });
    }

    const Problem& p_;
    const ForwardArrays& arrays_;
    const Tiling& tiling_;
    const Index stride_;
    Scratch scratch_;
    Block k_, v_;
    float* const scores_;
    Tile* const tiles_;
    Group group_;
    Prefetcher ahead_;
};

inline void forward_in_tiles(const Problem& p, const ForwardArrays& arrays) {
    const Index threads = threads_for(work_of(p)), heads = p.batch * p.heads;
    const Index wanted = threads == 1 ? 1 : ceil_div(16 * threads, heads);
    const ForwardPlan plan{p, arrays, Tiling(p.queries, p.head_dim + p.value_dim, wanted)};
    for_each_item<ForwardWorker>(plan, heads * plan.tiling.groups, threads);
}

}  // namespace headwise::HEADWISE_ISA
