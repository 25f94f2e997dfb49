// The backward pass, which computes the weights again tile by tile. An item is one part of one key-value head: it
// takes every `parts`-th group of that head's queries, and alone writes its copy of d_k and d_v.
#pragma once

#include "attention/dropout.h"
#include "attention/scores.h"

namespace headwise::HEADWISE_ISA {

struct BackwardPlan {
    const Problem& problem;
    const BackwardArrays& arrays;
    Tiling tiling;
    Index parts, items;
    Index turns;  // items that are this far apart run one after another, and may share a copy of d_bias
    Index bias_copies;
};

class BackwardWorker {
public:
    explicit BackwardWorker(const BackwardPlan& plan)
        : plan_(plan),
          p_(plan.problem),
          a_(plan.arrays),
          k_stride_(pitch(p_.head_dim)),
          v_stride_(pitch(p_.value_dim)),
          k_(p_.k, scratch_),
          v_(p_.v, scratch_),
          cap_slopes_(p_.softcap ? scratch_.take(kBlock * kTile) : nullptr),
          key_sums_(scratch_.take(kBlock * greater(k_stride_, v_stride_))),
          tiles_(scratch_.take<Tile>(plan.tiling.group_tiles)) {
        const Index each = kTile * floats_per_query(p_);
        float* memory = scratch_.take(plan.tiling.group_tiles * each);
        for (Index i = 0; i < plan.tiling.group_tiles; ++i) {
            Tile& tile = tiles_[i];
            tile.weights = memory + i * each;
            tile.d_scores = tile.weights + kTile * kBlock;
            tile.q = tile.d_scores + kTile * kBlock;
            tile.d_out = tile.q + kTile * p_.head_dim;
            tile.d_out_rows = tile.d_out + kTile * p_.value_dim;
            tile.q_rows = tile.d_out_rows + kTile * v_stride_;
            tile.d_q = tile.q_rows + kTile * k_stride_;
            tile.d_weight = tile.d_q + kTile * k_stride_;
        }
    }

    static Index floats_per_query(const Problem& p) {
        return 2 * kBlock + p.head_dim + p.value_dim + pitch(p.value_dim) +
               (p.weight.given ? 3 : 2) * pitch(p.head_dim);
    }

    void operator()(Index turn) {
        bias_copy_ = turn % plan_.bias_copies;
        for (Index item = turn; item < plan_.items; item += plan_.turns) {
            const Index unit = item / plan_.parts;
            run_part(unit / p_.kv_heads, unit % p_.kv_heads, item % plan_.parts);
        }
    }

private:
    // What the gradient of alibi needs of each row. Its terms are far larger than their sum.
    struct RowSums {
        double d_scores[kTile], d_scores_by_distance[kTile], weights[kTile], weights_by_distance[kTile];
    };

    struct Tile {
        float peak[kTile], share[kTile];
        float expected[kTile];  // out . d_out, the mean of d_weights under the weights
        RowSums sums;
        Dropout dropout;
        float *weights, *d_scores;                    // [kBlock x kTile]
        float *q, *d_out;                             // [D x kTile]
        float *q_rows, *d_out_rows, *d_q, *d_weight;  // [kTile x D]
    };

    void lay_out(Index sample, Index kv_head, Index turn, Group& group) const {
        const Index groups = plan_.tiling.groups;
        plan_.tiling.lay_out(sample, kv_head * p_.heads_per_kv() + turn / groups, turn % groups, group);
    }

    // After a head's last group, this thread most likely goes on to the next head.
    void look_ahead(Index sample, Index kv_head, Index turn) {
        ahead_.want(4, group_.rows_of(a_.d_q));
        if (turn >= p_.heads_per_kv() * plan_.tiling.groups) turn = 0, ++kv_head;
        if (kv_head == p_.kv_heads) kv_head = 0, ++sample;
        if (sample == p_.batch) return;
        Group next;
        lay_out(sample, kv_head, turn, next);
        ahead_.want(5, next.rows_of(p_.q));
        ahead_.want(6, next.rows_of(a_.d_out));
        ahead_.want(7, next.rows_of(a_.out));
        ahead_.want(8, Slice(p_.k, sample, kv_head, next.first_block(p_)));
        ahead_.want(9, Slice(p_.v, sample, kv_head, next.first_block(p_)));
    }

    void run_part(Index sample, Index kv_head, Index part) {
        const Index copy = part * p_.batch + sample, groups = plan_.tiling.groups;
        written_ = 0;
        for (Index turn = part; turn < p_.heads_per_kv() * groups; turn += plan_.parts) {
            lay_out(sample, kv_head, turn, group_);
            for (Index i = 0; i < group_.count; ++i) start(group_.tiles[i], tiles_[i]);
            look_ahead(sample, kv_head, turn + plan_.parts);
            sweep(
                p_, group_,
                [&](Span keys, Span following) {
                    ahead_.want(0, Slice(a_.d_k, copy, kv_head, keys));
                    ahead_.want(1, Slice(a_.d_v, copy, kv_head, keys));
                    ahead_.want(2, Slice(p_.k, sample, kv_head, following));
                    ahead_.want(3, Slice(p_.v, sample, kv_head, following));
                    k_.load(sample, kv_head, keys, group_.count > 1 && crowds_cache(p_.k));
                    v_.load(sample, kv_head, keys, group_.count > 2 && p_.v.stride[2] != p_.value_dim);
                    if (p_.weight.given) fill(key_sums_, keys.size() * k_stride_, 0);
                    block_ = keys, layers_ = 0;
                },
                [&](Index i, const Visible& visible, bool) { differentiate(group_.tiles[i], tiles_[i], visible); },
                [&](Span keys) { sum_over_queries(copy, kv_head, keys); });
            for (Index i = 0; i < group_.count; ++i) finish(group_.tiles[i], tiles_[i]);
        }
        clear(copy, kv_head, p_.keys);
    }

    // Keys from `written_` on hold nothing yet.
    void clear(Index copy, Index kv_head, Index end) {
        if (end <= written_) return;
        for (const View* view : {&a_.d_k, &a_.d_v})
            write_rows(Slice(*view, copy, kv_head, {written_, end}), {key_sums_, 0}, [](Index) { return 0.0f; });
        written_ = end;
    }

    // A block's d_k and d_v are summed over a whole group at once: one tile is too shallow a product to run at speed.
    void sum_over_queries(Index copy, Index kv_head, Span keys) {
        const bool is_fresh = written_ <= keys.begin;
        clear(copy, kv_head, is_fresh ? keys.begin : keys.end);
        const auto add_scratch = [&](const View& view) {
            const Index width = view.shape[3], stride = pitch(width), step = view.stride[3];
            for (Index key = 0; key < keys.size(); ++key)
                for (Index d = 0; d < width; d += kLanes) {
                    float* place = view.at<float>(copy, kv_head, keys.begin + key, d);
                    const Vec sum = load(key_sums_ + key * stride + d);
                    write(place, step, width - d, is_fresh ? sum : read(place, step, width - d) + sum);
                }
        };
        const auto add_product = [&](const View& view, const OverTiles::Layer* layers) {
            const auto multiply = [&](auto finish) {
                product<kTileVectors>(keys.size(), view.shape[3], OverTiles{{}, layers, layers + layers_}, finish,
                                      ahead_);
            };
            float* const first = view.at<float>(copy, kv_head, keys.begin);
            if (!is_packed(view))
                multiply(Store{key_sums_, pitch(view.shape[3])}), add_scratch(view);
            else
                is_fresh ? multiply(Store{first, view.stride[2]}) : multiply(Add{first, view.stride[2]});
        };
        p_.weight.given ? add_scratch(a_.d_k) : add_product(a_.d_k, d_k_layers_);  // see through_tanh
        add_product(a_.d_v, d_v_layers_);
        written_ = greater(written_, keys.end);
    }

    void start(const Queries& queries, Tile& tile) const {
        transpose_rows(Slice(p_.q, queries), tile.q, p_.scale);
        copy_rows(Slice(p_.q, queries), tile.q_rows, p_.scale);
        transpose_rows(Slice(a_.d_out, queries), tile.d_out);
        copy_rows(Slice(a_.d_out, queries), tile.d_out_rows);
        fill(tile.d_q, queries.count * k_stride_, 0);
        if (p_.weight.given) fill(tile.d_weight, queries.count * k_stride_, 0);
        if (p_.dropout) tile.dropout.start(p_, queries);
        if (p_.alibi.given) tile.sums = {};

        // Summed in the order of d_weights, so that the two cancel exactly where one key has all the weight.
        fill(tile.expected, kTile, 0);
        for_each_column(Slice(a_.out, queries), [&](Index d, Index lane, Vec out) HW_LAMBDA {
            store(tile.expected + lane, fma(out, load(tile.d_out + d * kTile + lane), load(tile.expected + lane)));
        });
        for (Index i = 0; i < padded(queries.count); ++i) {
            const float* saved =
                i < queries.count ? a_.softmax.at<float>(queries.sample, queries.head, queries.first + i) : nullptr;
            tile.peak[i] = saved ? saved[0] : kInfinity;
            tile.share[i] = saved ? saved[a_.softmax.stride[3]] : 0;
            if (saved && tile.share[i] == 0) clear_row(tile, i);
        }
    }

    // A row that sees nothing may hold anything, and must add nothing to any gradient.
    void clear_row(Tile& tile, Index row) const {
        tile.expected[row] = 0;
        fill(tile.q_rows + row * k_stride_, k_stride_, 0);
        fill(tile.d_out_rows + row * v_stride_, v_stride_, 0);
        for (Index d = 0; d < p_.head_dim; ++d) tile.q[d * kTile + row] = 0;
        for (Index d = 0; d < p_.value_dim; ++d) tile.d_out[d * kTile + row] = 0;
    }

    // Points weights_ and d_scores_ at the tile's own, and lists them for sum_over_queries.
    void add_layer(const Queries& queries, const Tile& tile, Span keys) {
        for (float* scores : {tile.weights, tile.d_scores}) {
            const Index before = lesser(kTallest - 1, keys.begin),
                        after = lesser(kTallest - 1, block_.size() - keys.end);
            fill(scores + (keys.begin - before) * kTile, before * kTile, 0);
            fill(scores + keys.end * kTile, after * kTile, 0);
        }
        weights_ = tile.weights + keys.begin * kTile, d_scores_ = tile.d_scores + keys.begin * kTile;
        d_v_layers_[layers_] = {tile.weights, {tile.d_out_rows, v_stride_}, queries.count, keys};
        d_k_layers_[layers_++] = {tile.d_scores, {tile.q_rows, k_stride_}, queries.count, keys};
    }

    void differentiate(const Queries& queries, Tile& tile, const Visible& visible) {
        const Index keys = visible.keys.size(), skipped = visible.keys.begin - block_.begin;
        add_layer(queries, tile, {skipped, skipped + keys});
        const Rows k = k_.clean_rows(visible);
        const Staircase stairs(queries, visible);
        compute_scores(p_, queries, visible, stairs, tile.q, k, ahead_, weights_, cap_slopes_);
        multiply_tile(queries, stairs, keys, v_.clean_rows(visible), tile.d_out, p_.value_dim, ahead_, d_scores_);
        p_.dropout ? through_softmax<true>(queries, tile, visible.keys)
                   : through_softmax<false>(queries, tile, visible.keys);

        if (a_.d_bias.given && p_.bias.shape[3] > 1) add_to_bias(queries, visible.keys);
        if (p_.alibi.given) add_to_alibi(queries, tile, visible.keys);
        if (cap_slopes_) {
            for_each_vector(queries, keys, [&](Index key, Index lane) HW_LAMBDA {
                const Index at = key * kTile + lane;
                store(d_scores_ + at, load(d_scores_ + at) * load(cap_slopes_ + at));
            });
        }
        if (p_.weight.given) return through_tanh(queries, tile, k, keys, key_sums_ + skipped * k_stride_);
        product(queries.count, p_.head_dim, ByLanes{{}, d_scores_, k, stairs}, Add{tile.d_q, k_stride_}, ahead_);
    }

    // Scores become the weights after dropout, and the gradients of those become the gradients of the scores.
    template <bool drops>
    __attribute__((noinline)) void through_softmax(const Queries& queries, const Tile& tile, Span keys) const {
        const float gain = dropout_gain(p_);
        for (Index lane = 0; lane < queries.count; lane += kLanes) {
            const Vec peak = load(tile.peak + lane), share = load(tile.share + lane),
                      expected = load(tile.expected + lane);
            float *weights = weights_ + lane, *d_scores = d_scores_ + lane;
            for_each_exp(
                keys.size(), [=](Index key) HW_LAMBDA { return load(weights + key * kTile) - peak; },
                [=, &tile](Index key, Vec term) HW_LAMBDA {
                    const Vec weight = term * share;
                    const Vec kept =
                        drops ? Vec(tile.dropout.keeps(keys.begin + key, lane) & Ints(splat(gain))) : splat(1);
                    store(weights + key * kTile, weight * kept);
                    store(d_scores + key * kTile, weight * (load(d_scores + key * kTile) * kept - expected));
                });
        }
    }

    void through_tanh(const Queries& queries, Tile& tile, Rows k, Index keys, float* d_k) const {
        const Index step = p_.weight.stride[1], stride = k_stride_;
        for (Index d = 0; d < p_.head_dim; d += kLanes) {
            const Vec weight = read(p_.weight.at<float>(queries.head, d), step, p_.head_dim - d);
            for (Index row = 0; row < queries.count; ++row) {
                const Vec q = load(tile.q_rows + row * stride + d);
                const float* d_scores = d_scores_ + row;
                Vec d_q{}, d_weight{};
                HW_UNROLL_BY(2) for (Index key = 0; key < keys; ++key) {
                    const Vec t = tanh(q + load(k.from(key).data + d)), d_score = splat(d_scores[key * kTile]);
                    const Vec weighted = d_score * t, inner = fma(-weighted, t, d_score) * weight;
                    d_weight += weighted, d_q += inner;
                    add_to(d_k + key * stride + d, inner);
                }
                add_to(tile.d_q + row * stride + d, d_q);
                add_to(tile.d_weight + row * stride + d, d_weight);
            }
        }
    }

    float* d_bias_at(const Queries& queries, Index key) const {
        const Index samples = p_.bias.shape[0];
        return a_.d_bias.at<float>(bias_copy_ * samples + queries.sample % samples, queries.head, queries.first, key);
    }

    void add_to_bias(const Queries& queries, Span keys) const {
        const Index down = a_.d_bias.stride[2], across = a_.d_bias.stride[3];
        float* corner = d_bias_at(queries, keys.begin);
        // A tile's terms are summed before they join a total that the bias shares along an axis.
        if (down == 0) {
            for (Index key = 0; key < keys.size(); ++key) {
                float sum = 0;
                for (Index row = 0; row < queries.count; ++row) sum += d_scores_[key * kTile + row];
                corner[key * across] += sum;
            }
            return;
        }
        for (Index row = 0; row < queries.count; ++row)
            for (Index key = 0; key < keys.size(); ++key)
                corner[row * down + key * across] += d_scores_[key * kTile + row];
    }

    void add_to_alibi(const Queries& queries, Tile& tile, Span keys) const {
        const double first_lead = lead(p_, queries, keys.begin);
        const int rows = int(queries.count);
        RowSums& sums = tile.sums;
        for (Index key = 0; key < keys.size(); ++key) {
            const float *d_scores = d_scores_ + key * kTile, *weights = weights_ + key * kTile;
            for (int row = 0; row < rows; ++row) {
                const double distance = __builtin_fabs(first_lead - double(key) + row);
                sums.d_scores[row] += d_scores[row], sums.d_scores_by_distance[row] += d_scores[row] * distance;
                sums.weights[row] += weights[row], sums.weights_by_distance[row] += weights[row] * distance;
            }
        }
    }

    float sink_weight(const Queries& queries, const Tile& tile, Index row) const {
        return p_.sinks.given ? exp(*p_.sinks.at<float>(queries.head) - tile.peak[row]) * tile.share[row] : 0;
    }

    // With the sink's, a row's d_scores should add up to zero. What rounding leaves would count once for each step of
    // the row's mean distance, so it is taken out.
    static float d_alibi(const Tile& tile, Index row, double sink) {
        const RowSums& sums = tile.sums;
        const double excess = sums.d_scores[row] - sink * tile.expected[row];
        const double mean = sums.weights[row] > 0 ? sums.weights_by_distance[row] / sums.weights[row] : 0;
        return float(excess * (1 - sink) * mean - sums.d_scores_by_distance[row]);
    }

    void finish(const Queries& queries, const Tile& tile) const {
        const auto unless_empty = [&](float factor) {
            return [&, factor](Index row) { return tile.share[row] == 0 ? 0 : factor; };
        };
        write_rows(Slice(a_.d_q, queries), {tile.d_q, k_stride_}, unless_empty(p_.scale));
        if (p_.weight.given) write_rows(Slice(a_.d_weight, queries), {tile.d_weight, k_stride_}, unless_empty(1));
        // A bias that is the same for all of a row's keys only moves weight between them and the sink.
        for (Index i = 0; a_.d_bias.given && p_.bias.shape[3] == 1 && i < queries.count; ++i)
            d_bias_at(queries, 0)[i * a_.d_bias.stride[2]] += sink_weight(queries, tile, i) * tile.expected[i];
        for (Index i = 0; a_.d_rows.given && i < queries.count; ++i) {
            *a_.d_rows.at<float>(queries.sample, queries.head, queries.first + i, 0) = tile.expected[i];
            *a_.d_rows.at<float>(queries.sample, queries.head, queries.first + i, 1) =
                p_.alibi.given ? d_alibi(tile, i, sink_weight(queries, tile, i)) : 0;
        }
    }

    const BackwardPlan& plan_;
    const Problem& p_;
    const BackwardArrays& a_;
    const Index k_stride_, v_stride_;
    Scratch scratch_;
    Block k_, v_;
    float* const cap_slopes_;  // [kBlock x kTile]
    float* const key_sums_;    // a block's d_k or d_v, where they cannot be summed in place
    Tile* const tiles_;
    Group group_;
    Prefetcher ahead_;
    Span block_{};
    float *weights_ = nullptr, *d_scores_ = nullptr;  // of the tile at hand, from its first visible key
    OverTiles::Layer d_k_layers_[kMostGroupTiles], d_v_layers_[kMostGroupTiles];
    Index layers_ = 0, written_ = 0, bias_copy_ = 0;
};

inline void backward(const Problem& p, const BackwardArrays& arrays) {
    const Index parts = arrays.d_k.shape[0] / p.batch, items = p.batch * p.kv_heads * parts;
    const Index wanted = parts == 1 ? 1 : ceil_div(8 * parts, p.heads_per_kv());
    const View& bias = p.bias;
    const bool shares_bias =
        arrays.d_bias.given && (bias.shape[0] < p.batch || bias.shape[1] < p.heads || bias.shape[2] < p.queries);
    const Index copies = shares_bias ? arrays.d_bias.shape[0] / bias.shape[0] : 1;
    const BackwardPlan plan{p,     arrays, Tiling(p.queries, BackwardWorker::floats_per_query(p), wanted),
                            parts, items,  shares_bias ? copies : items,
                            copies};
    for_each_item<BackwardWorker>(plan, plan.turns, threads_for(2.5 * work_of(p)));
}

}  // namespace headwise::HEADWISE_ISA
