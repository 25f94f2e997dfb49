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
        : p_(plan.problem), arrays_(plan.arrays), tiling_(plan.tiling), stride_(padded(p_.value_dim)),
          k_(p_.k, scratch_), v_(p_.v, scratch_), scores_(scratch_.take(kBlock * kTile)),
          tiles_(scratch_.take<Tile>(tiling_.group_tiles)) {
        const Index each = kTile * (p_.head_dim + stride_);
        float* memory = scratch_.take(tiling_.group_tiles * each);
        for (Index i = 0; i < tiling_.group_tiles; ++i) {
            tiles_[i].q = memory + i * each;
            tiles_[i].sums = tiles_[i].q + kTile * p_.head_dim;
        }
    }

    void operator()(Index item) {
        const Index row = item / tiling_.groups, sample = row / p_.heads, head = row % p_.heads;
        const Index kv_head = head / p_.heads_per_kv();
        // Later queries of a causal call see more keys, so they go first and the short items fill the gaps.
        tiling_.lay_out(sample, head, tiling_.groups - 1 - item % tiling_.groups, group_);
        for (Index i = 0; i < group_.count; ++i) tiles_[i].softmax.reset(), tiles_[i].started = false;
        sweep(
            p_, group_,
            [&](Span keys) {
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
        float* q;     // [D x kTile]
        float* sums;  // [kTile x Dv]: weighted values, not yet normalised
        bool started;
    };

    void attend(const Queries& queries, Tile& tile, const Visible& visible) {
        if (!tile.started) {
            transpose_rows(Slice(p_.q, queries), tile.q, p_.scale);
            if (p_.dropout) tile.dropout.start(p_, queries);
        }
        const Index keys = visible.keys.size();
        float decay[kTile];
        compute_scores(p_, queries, visible, tile.q, k_.rows(visible), scores_);
        tile.softmax.absorb(queries, keys, scores_, decay);
        if (p_.dropout) {
            for_each_vector(queries, keys, [&, first = visible.keys.begin](Index key, Index lane) HW_LAMBDA {
                float* place = scores_ + key * kTile + lane;
                store(place, Vec(Ints(load(place)) & tile.dropout.keeps(first + key, lane)));
            });
        }
        // Each block is summed from zero and then added, which keeps the error of long rows small.
        const Rows v = v_.clean_rows(visible);
        if (tile.started)
            product(queries.count, p_.value_dim, keys, ByLanes{scores_}, v, DecayAndAdd{tile.sums, stride_, decay});
        else
            product(queries.count, p_.value_dim, keys, ByLanes{scores_}, v, Store{tile.sums, stride_});
        tile.started = true;
    }

    void finish(const Queries& queries, const Tile& tile) const {
        float factors[kTile];
        for (Index lane = 0; lane < queries.count; lane += kLanes) {
            const FinalSoftmax softmax(p_, queries.head, load(tile.softmax.peak + lane), load(tile.softmax.total + lane));
            store(factors + lane, softmax.factor * dropout_gain(p_));
            if (const View& saved = arrays_.softmax; saved.given) {
                float* place = saved.at<float>(queries.sample, queries.head, queries.first + lane);
                write(place, saved.stride[2], queries.count - lane, softmax.peak);
                write(place + saved.stride[3], saved.stride[2], queries.count - lane, softmax.share);
            }
        }
        write_rows(Slice(arrays_.out, queries), {tile.sums, stride_}, [&](Index row) HW_LAMBDA { return factors[row]; });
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
};

inline void forward_in_tiles(const Problem& p, const ForwardArrays& arrays) {
    const Index threads = threads_for(work_of(p)), heads = p.batch * p.heads;
    const Index wanted = threads == 1 ? 1 : ceil_div(8 * threads, heads);
    const ForwardPlan plan{p, arrays, Tiling(p.queries, p.head_dim + p.value_dim, wanted)};
    for_each_item<ForwardWorker>(plan, heads * plan.tiling.groups, threads);
}

}  // namespace headwise::HEADWISE_ISA
