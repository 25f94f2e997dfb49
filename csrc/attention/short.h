// The forward pass for heads of a few queries and a few keys, where setting up a tiled product would cost more than its
// sums. An item is one head. The heads of a sample share one walk of the mask, and each row reads its own keys only.
#pragma once

#include "attention/scores.h"

namespace headwise::HEADWISE_ISA {

static_assert(kShort <= kTile && kShort <= kBlock);

inline bool is_short(const Problem& p) {
    return p.queries <= kShort && p.keys <= kShort && p.head_dim % kLanes == 0 && p.value_dim % kLanes == 0;
}

struct ShortPlan {
    const Problem& problem;
    const View& out;
};

class ShortWorker {
public:
    explicit ShortWorker(const ShortPlan& plan)
        : p_(plan.problem),
          out_(plan.out),
          varies_by_head_(p_.mask->varies_by_head()),
          k_(p_.k, scratch_),
          v_(p_.v, scratch_),
          q_(scratch_.take(kShort * pitch(p_.head_dim))) {}

    void operator()(Index item) {
        const Queries queries{item / p_.heads, item % p_.heads, 0, p_.queries};
        if (queries.sample != masked_sample_ || varies_by_head_) walk_mask(queries);
        const Index kv_head = queries.head / p_.heads_per_kv();
        k_.load(queries.sample, kv_head, visible_.keys, false);
        v_.load(queries.sample, kv_head, visible_.keys, copies_values_);
        if (p_.k.stride[2] != p_.head_dim) look_ahead(item + 2);
        multiply_keys(queries);
        adjust_scores(p_, queries, visible_, scores_);
        float factors[kTile];
        for (Index lane = 0; lane < queries.count; lane += kLanes) {
            const Span keys = vector_keys_[lane / kLanes];
            float* column = scores_ + keys.begin * kTile + lane;
            const Vec peak = column_peak(column, keys.size(), splat(-FLT_MAX));
            store(factors + lane, FinalSoftmax(p_, queries.head, peak, exponentiate(column, keys.size(), peak)).factor);
        }
        const Rows v = v_.clean_rows(visible_);
        Slice(out_, queries).typed([&](auto* out, Index down, auto across) HW_LAMBDA {
            add_values<8>(v, factors, out, down, across, 0);
        });
    }

private:
    static constexpr int kPatchRows = 4, kPatchKeys = kLanes / kPatchRows;

    void walk_mask(const Queries& queries) {
        masked_sample_ = queries.sample;
        visible_ = p_.mask->visible(queries, {0, p_.keys}, bits_);
        Index pairs = 0;
        for (Index row = 0; row < queries.count; ++row) {
            row_keys_[row] = visible_.keys_of(Bits{1} << row);
            pairs += row_keys_[row].size();
        }
        // Rows that are a multiple of 2 KB apart share their cache sets, each of which holds eight.
        copies_values_ = p_.v.stride[2] % 512 == 0 && pairs > 8 * queries.count;
        for (Index lane = 0; lane < queries.count; lane += kLanes)
            vector_keys_[lane / kLanes] = visible_.keys_of(kVectorBits << lane);
        for (Index row = 0; row < queries.count; row += kPatchRows)
            patch_keys_[row / kPatchRows] = visible_.keys_of(((Bits{1} << kPatchRows) - 1) << row);
    }

    // The hardware follows compact heads by itself.
    void look_ahead(Index item) {
        const Index sample = item / p_.heads, head = item % p_.heads, kv_head = head / p_.heads_per_kv();
        if (sample >= p_.batch) return;
        prefetch(Slice(p_.q, sample, head, {0, p_.queries})), prefetch(Slice(out_, sample, head, {0, p_.queries}));
        prefetch(Slice(p_.k, sample, kv_head, visible_.keys)), prefetch(Slice(p_.v, sample, kv_head, visible_.keys));
    }

    // Plain dot products, which need no transposed queries, in patches that give one vector of scores each.
    void multiply_keys(const Queries& queries) {
        const Rows q = borrow_rows(Slice(p_.q, queries), q_), k = k_.rows(visible_);
        const Index width = p_.head_dim;
        const Vec scale = splat(p_.scale);  // before the sum, which might overflow without it
        for (Index first = 0; first < queries.count; first += kPatchRows) {
            const float* rows[kPatchRows];
            HW_UNROLL for (int i = 0; i < kPatchRows; ++i)
                rows[i] = q.from(lesser(first + i, queries.count - 1)).data;
            for (Span keys = patch_keys_[first / kPatchRows]; !keys.empty(); keys.begin += kPatchKeys) {
                Vec sums[kLanes] = {};
                HW_UNROLL_BY(1) for (Index d = 0; d < width; d += kLanes) {
                    HW_UNROLL for (int j = 0; j < kPatchKeys; ++j) {
                        const Vec key = load(k.from(lesser(keys.begin + j, keys.end - 1)).data + d) * scale;
                        HW_UNROLL for (int i = 0; i < kPatchRows; ++i)
                            accumulate(sums[j * kPatchRows + i], load(rows[i] + d), key);
                    }
                }
                store_in_parts<kPatchKeys>(scores_ + keys.begin * kTile + first, kTile, lane_sums(sums));
            }
        }
    }

    // Does the columns from `first` on in panels of `vectors`, and what is left in narrower ones.
    template <int vectors, class T, class Step>
    HW_INLINE void add_values(Rows v, const float* factors, T* out, Index down, Step across, Index first) const {
        const Index width = p_.value_dim, rows = p_.queries;
        for (; first + vectors * kLanes <= width; first += vectors * kLanes)
            for (Index row = 0; row < rows; ++row) {
                Vec sums[vectors] = {};
                const Span keys = row_keys_[row];
                HW_UNROLL_BY(1) for (Index key = keys.begin; key < keys.end; ++key) {
                    const Vec weight = splat(scores_[key * kTile + row]);
                    HW_UNROLL for (int c = 0; c < vectors; ++c)
                        sums[c] = fma(load(v.from(key).data + first + c * kLanes), weight, sums[c]);
                }
                const Vec factor = splat(factors[row]);
                HW_UNROLL for (int c = 0; c < vectors; ++c)
                    write(out + row * down + (first + c * kLanes) * across, across, kLanes, scaled(sums[c], factor));
            }
        if constexpr (vectors > 1) add_values<vectors / 2>(v, factors, out, down, across, first);
    }

    const Problem& p_;
    const View& out_;
    const bool varies_by_head_;
    Scratch scratch_;
    Block k_, v_;
    float* const q_;
    alignas(64) float scores_[(kShort + kPatchKeys) * kTile] = {};
    Index masked_sample_ = -1;
    bool copies_values_ = false;
    Visible visible_{};
    Bits bits_[kShort];
    Span row_keys_[kShort], patch_keys_[kShort / kPatchRows], vector_keys_[kTileVectors];
};

inline void forward_short(const Problem& p, const View& out) {
    for_each_item<ShortWorker>(ShortPlan{p, out}, p.batch * p.heads, threads_for(work_of(p)), p.heads);
}

}  // namespace headwise::HEADWISE_ISA
