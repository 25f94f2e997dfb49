// Dropout from a hash of (seed, row, key), so that any pass can replay it in any order with no stored mask.
#pragma once

#include "attention/tiles.h"

namespace headwise::HEADWISE_ISA {

HW_INLINE float dropout_gain(const Problem& p) { return p.dropout < 1 ? float(1 / (1 - p.dropout)) : 0; }

// Each row gets 64 bits from SplitMix64. They key a two-round multiply and shift hash of the key's number.
class Dropout {
public:
    void start(const Problem& p, const Queries& queries) {
        threshold_ = std::int32_t(lesser(Index(p.dropout * 0x1p32), 0xffffffff) - 0x80000000);
        const std::uint64_t first_row = (queries.sample * p.heads + queries.head) * p.queries + queries.first;
        for (int i = 0; i < kTile; ++i) {
            std::uint64_t x = p.seed + (first_row + i) * 0x9e3779b97f4a7c15;
            x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
            x = (x ^ x >> 27) * 0x94d049bb133111eb;
            x ^= x >> 31;
            inner_[i] = std::uint32_t(x), outer_[i] = std::uint32_t(x >> 32);
        }
    }

    // All ones in the lanes whose weight for `key` is kept.
    HW_INLINE Ints keeps(Index key, Index lane) const {
        Words x = load<Words>(inner_ + lane) + std::uint32_t(key) * 0x9e3779b9;
        x = (x ^ x >> 16) * 0x7feb352d;
        x = (x ^ x >> 15 ^ load<Words>(outer_ + lane)) * 0x846ca68b;
        return Ints(x) >= threshold_;
    }

private:
    std::uint32_t inner_[kTile], outer_[kTile];
    std::int32_t threshold_;
};

// The whole mask, for the reference to replay when it takes a gradient of a gradient.
inline void dropout_mask(const Problem& p, const View& keep) {
    Dropout dropout;
    for (Index sample = 0; sample < p.batch; ++sample)
        for (Index head = 0; head < p.heads; ++head)
            for (Index first = 0; first < p.queries; first += kLanes) {
                const Queries queries{sample, head, first, lesser(kLanes, p.queries - first)};
                dropout.start(p, queries);
                for (Index key = 0; key < p.keys; ++key) {
                    const Ints kept = dropout.keeps(key, 0);
                    for (Index i = 0; i < queries.count; ++i) *keep.at<bool>(sample, head, first + i, key) = kept[i];
                }
            }
}

}  // namespace headwise::HEADWISE_ISA
