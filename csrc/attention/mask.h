// Which keys a tile of queries sees. A mask arrives as a tree in prefix order, three integers a node.
#pragma once

#include <vector>

#include "runtime/problem.h"

namespace headwise {

using Bits = std::uint64_t;  // bit i stands for query i of a tile

constexpr Index kMostKeysAtOnce = 256;
constexpr Index kMostMaskNodes = 255;

// Up to 64 consecutive queries of one head.
struct Queries {
    Index sample, head, first, count;

    HW_INLINE Bits all() const { return ~Bits{0} >> (64 - count); }
};

// From the first to the last of `keys` that one of `members` sees.
HW_INLINE Span seen_by(Bits members, const Bits* bits, Span keys) {
    while (!keys.empty() && !(bits[keys.end - 1] & members)) --keys.end;
    while (!keys.empty() && !(bits[keys.begin] & members)) ++keys.begin;
    return keys;
}

// The keys from the first to the last that some query sees.
struct Visible {
    Span keys;
    const Bits* bits;  // one word a key from keys.begin on; null where every query sees every key
    Span open;         // a run of keys, counted from keys.begin, that every query sees
    bool has_holes;    // some key in between is hidden from all the queries

    // Counted from keys.begin.
    HW_INLINE Span keys_of(Bits members) const {
        return bits ? seen_by(members, bits, {0, keys.size()}) : Span{0, keys.size()};
    }
};

class Mask {
public:
    // Two integers follow each kind. An array is named by its place among the operands.
    enum Kind : Index {
        both,          // two nodes follow
        either,        // two nodes follow
        window,        // keys before and after the position; -1 is unbounded
        key_count,     // the count
        key_counts,    // array [B, Q] or [B]
        query_counts,  // array [B]
        padding,       // array [B, K] of booleans, or of integers that are 0 or 1
        documents,     // array [B, K]
        dense,         // array [B, H, Q, K], and 1 where true hides
    };

    Mask(const Problem& problem, const std::vector<Index>& program, const std::vector<View>& operands);

    // A cheap bound: the queries see no key of `within` outside the result.
    Span reach(const Queries& queries, Span within) const;
    // The exact answer for up to kMostKeysAtOnce keys, kept in `buffer`.
    Visible visible(const Queries& queries, Span keys, Bits* buffer) const;
    bool varies_by_head() const;

private:
    enum class Seen { none, some, all };  // only `some` fills in bits
    struct Node {
        Kind kind;
        Index a, b;
        Index right = 0;  // the left child is the next node
        View array{};
        // From the first to the last key that has each key's id, or that each sample's padding keeps.
        std::vector<Span> extents{};
        std::vector<Index> run_ends{};          // for each key, the next one with another id
        std::vector<unsigned char> booleans{};  // `array`, for padding that came as integers
    };

    Index parse(const std::vector<Index>& program, const std::vector<View>& operands);
    Span reach(Index node, const Queries& queries, Span within) const;
    Seen fill(Index node, const Queries& queries, Span keys, Bits* bits) const;
    Seen fill_pair(Index node, const Queries& queries, Span keys, Bits* bits) const;
    Span first_window(const Node& node, const Queries& queries) const;
    template <class Visit>
    void for_each_document(const Node& node, const Queries& queries, Visit visit) const;

    const Problem& problem_;
    std::vector<Node> nodes_;
};

}  // namespace headwise
