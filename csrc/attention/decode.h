// The forward pass for a few queries, where reading K and V is the cost. Keys lie in the lanes, and all the query
// heads of one key-value head share each read. An item is one chunk of keys; whoever ends a head's last chunk merges.
#pragma once

#include "attention/scores.h"

namespace headwise::HEADWISE_ISA {

constexpr Index kMostDecodeQueries = kLanes / 2;
constexpr Index kChunk = kMostKeysAtOnce;  // fixed, so that the thread count cannot change a result
// About what the caches can be expected to keep. Prefetching what is there already only takes time.
constexpr double kNearCacheElements = 256 << 10, kLastCacheElements = 2 << 20;

struct DecodePlan {
    const Problem& problem;
    const View& out;
    Index rows;       // queries of all the heads that share a key-value head
    Index first_key;  // of the first chunk that any query may see
    Index chunks;     // for each key-value head
    Index stride;     // of a partial result: a row's weighted values, then a vector with its peak and total
    float* partials;  // [B x G x chunks x rows]; null where there is one chunk
    Index* finished;  // chunks done, for each key-value head
};

template <bool prefetches>
class DecodeWorker {
public:
    explicit DecodeWorker(const DecodePlan& plan)
        : plan_(plan),
          p_(plan.problem),
          rows_(plan.rows),
          totals_at_(plan.stride - kLanes),
          step_(greater(16, lesser(kLongestStep, 2048 / totals_at_))),
          masks_(p_.mask->varies_by_head() ? p_.heads_per_kv() : 1),
          q_(scratch_.take(rows_ * pitch(p_.head_dim))),
          scores_(scratch_.take(rows_ * kScoreStride)),
          own_partials_(scratch_.take(rows_ * plan.stride)),
          spare_(scratch_.take(step_ * greater(pitch(p_.head_dim), pitch(p_.value_dim)))),
          visible_(scratch_.take<Visible>(masks_)),
          bits_(scratch_.take<Bits>(masks_ * kChunk)) {}

    void operator()(Index item) {
        const Index unit = item / plan_.chunks, first = plan_.first_key + item % plan_.chunks * kChunk;
        sample_ = unit / p_.kv_heads, kv_head_ = unit % p_.kv_heads;
        float* partials = plan_.partials ? plan_.partials + item * rows_ * plan_.stride : own_partials_;
        attend({first, lesser(first + kChunk, p_.keys)}, partials);
        if (!plan_.partials)
            merge(partials);
        else if (__atomic_add_fetch(plan_.finished + unit, 1, __ATOMIC_ACQ_REL) == plan_.chunks)
            merge(plan_.partials + unit * plan_.chunks * rows_ * plan_.stride);
    }

private:
    static constexpr Index kLongestStep = 64;
    static constexpr Index kLead = 32;
    static constexpr Index kScoreStride = kChunk + 16;

    struct Streamed : ByRows {
        static constexpr bool kReadsOnce = prefetches;
    };

    Queries queries_of(Index member) const { return {sample_, kv_head_ * p_.heads_per_kv() + member, 0, p_.queries}; }

    static Bits bits_at(const Visible& visible, Index key) {
        if (key < visible.keys.begin || key >= visible.keys.end) return 0;
        return visible.bits ? visible.bits[key - visible.keys.begin] : ~Bits{0};
    }

    void attend(Span chunk, float* partials) {
        Span keys{0, 0};
        for (Index i = 0; i < masks_; ++i) {
            visible_[i] = p_.mask->visible(queries_of(i), chunk, bits_ + i * kChunk);
            keys = hull(keys, visible_[i].keys);
        }
        for (Index row = 0; row < rows_; ++row) {
            float* partial = partials + row * plan_.stride;
            fill(partial + (keys.empty() ? totals_at_ : 0), keys.empty() ? kLanes : plan_.stride, 0);
            partial[totals_at_] = kInfinity;  // marks a chunk that was skipped
        }
        if (keys.empty()) return;
        if constexpr (prefetches) {
            // One stream, which stays kLead keys ahead of the reading: keys, values, then the next chunk's keys.
            const Index readings = ceil_div(rows_, 4);
            ahead_.want(0, Slice(p_.k, sample_, kv_head_, {keys.begin + kLead, keys.end}), readings);
            ahead_.want(1, Slice(p_.v, sample_, kv_head_, keys), readings);
            ahead_.want(2, Slice(p_.k, sample_, kv_head_, {keys.end, lesser(keys.end + kLead, p_.keys)}), readings);
        }
        multiply_keys(keys);
        for (Index member = 0, row = 0; row < rows_; ++member)
            for (Index query = 0; query < p_.queries; ++query, ++row) {
                float* scores = scores_ + row * kScoreStride;
                adjust(member, query, keys, scores);
                exponentiate(scores, keys.size(), partials + row * plan_.stride + totals_at_);
            }
        add_values(keys, partials, false);
        // Hidden values are seldom NaN, so they are zeroed only once one has spoilt a sum.
        if ((masks_ > 1 || visible_[0].has_holes) && has_nan(partials)) {
            for (Index row = 0; row < rows_; ++row) fill(partials + row * plan_.stride, totals_at_, 0);
            add_values(keys, partials, true);
        }
    }

    bool has_nan(const float* partials) const {
        Vec found{};
        for (Index row = 0; row < rows_; ++row)
            for (Index d = 0; d < totals_at_; d += kLanes) found += load(partials + row * plan_.stride + d) * 0.0f;
        return lane_sum(found) != 0;
    }

    void multiply_keys(Span keys) {
        const Index width = p_.head_dim, q_stride = pitch(width);
        for (Index member = 0; member < p_.heads_per_kv(); ++member)
            copy_rows(Slice(p_.q, queries_of(member)), q_ + member * p_.queries * q_stride, p_.scale);
        for (Index first = keys.begin; first < keys.end; first += kLanes) {
            first = greater(keys.begin, lesser(first, keys.end - kLanes));  // the last step may go over some keys again
            const Slice slice(p_.k, sample_, kv_head_, {first, lesser(first + kLanes, keys.end)});
            const bool whole = slice.rows.size() == kLanes;
            if (!whole) fill(spare_, kLanes * q_stride, 0);
            const Rows k = whole ? borrow_rows(slice, spare_) : copy_rows(slice, spare_);
            float* const scores = scores_ + (first - keys.begin);
            Index row = 0;
            for (; row + 4 <= rows_; row += 4) multiply<4>(k, row, scores);
            if (row + 2 <= rows_) multiply<2>(k, row, scores), row += 2;
            if (row < rows_) multiply<1>(k, row, scores);
        }
    }

    // A few rows times kLanes keys. The more rows, the fewer keys at a time, whose loads they share.
    template <int height>
    HW_INLINE void multiply(Rows k, Index first_row, float* scores) {
        constexpr int kKeys = kLanes / height;
        const Index width = p_.head_dim, q_stride = pitch(width);
        const float* q = q_ + first_row * q_stride;
        HW_UNROLL_BY(1) for (int first = 0; first < kLanes; first += kKeys) {
            Vec sums[kLanes] = {};
            const auto add = [&](Index d, Ints inside, Stream& stream) HW_LAMBDA {
                HW_UNROLL for (int i = 0; i < kKeys; ++i) {
                    if (prefetches && i % Stream::kVectorsAFetch == 0) stream.fetch();
                    const Vec key = Vec(load<Ints>(k.from(first + i).data + d) & inside);
                    HW_UNROLL for (int row = 0; row < height; ++row)
                        accumulate(sums[row * kKeys + i], load(q + row * q_stride + d), key);
                }
            };
            ahead_.alongside([&](Stream& stream) HW_LAMBDA {
                for (Index d = 0; d + kLanes <= width; d += kLanes) add(d, ~Ints{}, stream);
                if (const int rest = width % kLanes) add(width - rest, lane_numbers() < rest, stream);
            });
            store_in_parts<height>(scores + first_row * kScoreStride + first, kScoreStride, lane_sums(sums));
        }
    }

    // The steps of adjust_scores, along one row.
    void adjust(Index member, Index query, Span keys, float* scores) const {
        const Queries queries = queries_of(member);
        const Index count = keys.size();
        const auto change = [=](auto changed) HW_LAMBDA {
            for (Index key = 0; key < count; key += kLanes) store(scores + key, changed(key, load(scores + key)));
        };
        if (const float cap = p_.softcap)
            change([=](Index, Vec score) HW_LAMBDA { return tanh(score * (1 / cap)) * cap; });
        if (p_.bias.given)
            Slice(p_.bias, sample_, queries.head, {query, query + 1}, keys)
                .typed([=](const auto* bias, Index, auto step) {
                    change([=](Index key, Vec score)
                               HW_LAMBDA { return score + read(bias + key * step, step, count - key); });
                });
        if (p_.alibi.given) {
            const float slope = *p_.alibi.at<float>(queries.head), behind = -lead(p_, queries, keys.begin);
            change([=](Index key, Vec score) HW_LAMBDA { return score - distances(behind, query, key) * slope; });
        }
        const Visible& visible = visible_[masks_ > 1 ? member : 0];
        const Span seen =
            visible.keys.empty() ? Span{0, 0} : Span{visible.keys.begin - keys.begin, visible.keys.end - keys.begin};
        for (Index key = 0; key < seen.begin; ++key) scores[key] = -kInfinity;
        for (Index key = seen.end; key < padded(count); ++key) scores[key] = -kInfinity;
        for (Index key = seen.begin; visible.bits && key < seen.end; ++key) {
            const float either[] = {-kInfinity, scores[key]};  // a branch would often be mispredicted
            scores[key] = either[visible.bits[key - seen.begin] >> query & 1];
        }
    }

    static void exponentiate(float* scores, Index count, float* peak_and_total) {
        Vec peaks = splat(-FLT_MAX), totals{};
        for (Index key = 0; key < count; key += kLanes) peaks = max(load(scores + key), peaks);
        // An infinite score still gives NaN under a finite peak, and cannot be taken for the mark of a skipped chunk.
        const float peak = lane_max(min(peaks, splat(FLT_MAX)));
        for (Index key = 0; key < count; key += kLanes) {
            const Vec term = exp(load(scores + key) - peak);
            store(scores + key, term);
            totals += term;
        }
        peak_and_total[0] = peak, peak_and_total[1] = lane_sum(totals);
    }

    void add_values(Span keys, float* partials, bool zeroes_hidden) {
        for (Index first = keys.begin, count; first < keys.end; first += count) {
            count = lesser(step_, keys.end - first);
            // The very last row cannot be read in place past its end, so it is copied alone.
            if (p_.value_dim % kLanes && first + count == p_.keys && count > 1) --count;
            Rows v = borrow_rows(Slice(p_.v, sample_, kv_head_, {first, first + count}), spare_);
            if (zeroes_hidden) {
                Bits seen[kLongestStep] = {};
                for (Index i = 0; i < masks_; ++i)
                    for (Index key = 0; key < count; ++key) seen[key] |= bits_at(visible_[i], first + key);
                v = without_hidden(v, count, p_.value_dim, seen, spare_);
            }
            const Streamed operands{{{}, {scores_ + (first - keys.begin), kScoreStride}, v, count}};
            const Add add{partials, plan_.stride};
            if (rows_ == 1)
                product<8>(1, p_.value_dim, operands, add, ahead_);
            else
                product<kTileVectors>(rows_, p_.value_dim, operands, add, ahead_);
        }
    }

    void merge(const float* partials) const {
        const Index step = rows_ * plan_.stride;
        for (Index row = 0; row < rows_; ++row, partials += plan_.stride) {
            float peak = -FLT_MAX;
            for (Index chunk = 0; chunk < plan_.chunks; ++chunk)
                if (const float found = partials[chunk * step + totals_at_]; found > peak && found != kInfinity)
                    peak = found;
            double total = 0;
            float* lost = spare_ + totals_at_;  // by rounding, and carried into the next term (Kahan)
            fill(spare_, 2 * totals_at_, 0);
            for (Index chunk = 0; chunk < plan_.chunks; ++chunk) {
                const float* partial = partials + chunk * step;
                if (partial[totals_at_] == kInfinity) continue;
                const float shrink = exp(partial[totals_at_] - peak);
                total += double(partial[totals_at_ + 1]) * shrink;
                for (Index d = 0; d < totals_at_; d += kLanes) {
                    const Vec before = load(spare_ + d), term = fma(load(partial + d), splat(shrink), load(lost + d));
                    const Vec sum = before + term, error = term - (sum - before);
                    store(spare_ + d, sum), store(lost + d, error == error ? error : Vec{});  // infinity stays infinity
                }
            }
            const Index head = queries_of(row / p_.queries).head, query = row % p_.queries;
            const float factor = FinalSoftmax(p_, head, splat(peak), splat(float(total))).factor[0];
            write_rows(Slice(plan_.out, sample_, head, {query, query + 1}), {spare_, 0}, [=](Index) { return factor; });
        }
    }

    const DecodePlan& plan_;
    const Problem& p_;
    const Index rows_, totals_at_;
    const Index step_;  // values that stay in the first-level cache while every row reads them
    const Index masks_;
    Scratch scratch_;
    float *const q_, *const scores_, *const own_partials_, *const spare_;
    Visible* const visible_;
    Bits* const bits_;
    Prefetcher ahead_;
    Index sample_ = 0, kv_head_ = 0;
};

inline void decode(const Problem& p, const View& out) {
    Span keys{0, 0};
    for (Index sample = 0; sample < p.batch; ++sample)
        keys = hull(keys, p.mask->reach({sample, 0, 0, p.queries}, {0, p.keys}));
    const Index units = p.batch * p.kv_heads, rows = p.heads_per_kv() * p.queries;
    const Index first_key = keys.begin / kChunk * kChunk, chunks = greater(1, ceil_div(keys.end - first_key, kChunk));
    DecodePlan plan{p, out, rows, first_key, chunks, padded(p.value_dim) + kLanes, nullptr, nullptr};
    // With one row a head, the hardware alone streams compact keys out of the cache faster.
    const bool compact = p.k.stride[2] == p.head_dim && p.v.stride[2] == p.value_dim;
    const double elements = double(units) * double(keys.size()) * double(p.head_dim + p.value_dim);
    const bool prefetches = elements > (plan.rows == 1 && compact ? kLastCacheElements : kNearCacheElements);
    Scratch scratch;
    if (plan.chunks > 1) {
        plan.partials = scratch.take(units * plan.chunks * plan.rows * plan.stride);
        plan.finished = scratch.take<Index>(units);
        __builtin_memset(plan.finished, 0, units * sizeof(Index));
    }
    // Reading an element from memory takes as long as several multiply-adds.
    const double work =
        double(units) * double(keys.size() + 16) * double(p.head_dim + p.value_dim) * double(plan.rows + 3);
    const auto run =
        prefetches ? for_each_item<DecodeWorker<true>, DecodePlan> : for_each_item<DecodeWorker<false>, DecodePlan>;
    run(plan, units * plan.chunks, threads_for(work), 1);
}

}  // namespace headwise::HEADWISE_ISA
