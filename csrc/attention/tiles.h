// How the work is cut up. A tile is up to kTile queries of one head, which lie in the lanes; a block is up to kBlock
// keys; a group is the tiles that share each block while it is in the cache.
//
// Tiles and blocks lie on grids that depend on Q and K alone, so the groups and threads never change a result.
#pragma once

#include "runtime/threads.h"
#include "simd/rows.h"

namespace headwise::HEADWISE_ISA {

static_assert(kTile <= 8 * sizeof(Bits) && kBlock <= kMostKeysAtOnce);

constexpr Index kMostGroupTiles = 768 / kTile;

constexpr Bits kVectorBits = (Bits{1} << kLanes) - 1;

struct Group {
    Index count;
    Queries tiles[kMostGroupTiles];

    Slice rows_of(const View& array) const {
        return {
            array, tiles[0].sample, tiles[0].head, {tiles[0].first, tiles[count - 1].first + tiles[count - 1].count}};
    }
    Span first_block(const Problem& p) const {
        const Span keys = p.mask->reach(tiles[0], {0, p.keys});
        return overlap(keys, {0, (keys.begin / kBlock + 1) * kBlock});
    }
};

class Tiling {
public:
    // Groups are as large as `floats_per_query` of state allows, but a head gets `wanted` of them if it has the tiles.
    Tiling(Index queries, Index floats_per_query, Index wanted) : queries_(queries) {
        constexpr Index kGroupFloats = 96 * 1024;  // most of a small second-level cache
        const Index vectors = ceil_div(queries, kLanes);
        tiles = ceil_div(vectors, kTileVectors);
        narrow_ = vectors / tiles, wide_tiles_ = vectors % tiles;
        const Index most = lesser(kMostGroupTiles, greater(1, kGroupFloats / (floats_per_query * kTile)));
        group_tiles = ceil_div(tiles, greater(ceil_div(tiles, most), wanted));
        groups = ceil_div(tiles, group_tiles);
    }

    void lay_out(Index sample, Index head, Index index, Group& group) const {
        lay_out(sample, head, {index * group_tiles, lesser((index + 1) * group_tiles, tiles)}, group);
    }
    void lay_out(Index sample, Index head, Span which, Group& group) const {
        const Index first = which.begin;
        group.count = which.size();
        for (Index i = 0; i < group.count; ++i) {
            const Index begin = start(first + i);
            group.tiles[i] = {sample, head, begin, lesser(start(first + i + 1), queries_) - begin};
        }
    }

    Index tiles, groups, group_tiles;

private:
    // Tiles differ by one vector at most, since a very narrow last one would be slow.
    Index start(Index tile) const { return (tile * narrow_ + lesser(tile, wide_tiles_)) * kLanes; }

    Index queries_, narrow_, wide_tiles_;
};

// Multiply-adds in a call with no mask, plus the cost of starting each head.
inline double work_of(const Problem& p) {
    const double pairs = double(padded(p.queries)) * double(p.keys + 16);
    return double(p.batch) * double(p.heads) * pairs * double(p.head_dim + p.value_dim + 16);
}

// Walks the blocks that a group sees, and no others: begin(block, the likely next one), visit(tile number, visible,
// whether it is sure to be the tile's last) for each tile that sees part of it, then end(block).
template <class Begin, class Visit, class End>
void sweep(const Problem& p, const Group& group, Begin begin, Visit visit, End end) {
    Span ahead[kMostGroupTiles];
    Bits bits[kBlock];
    for (Index i = 0; i < group.count; ++i) ahead[i] = p.mask->reach(group.tiles[i], {0, p.keys});
    for (;;) {
        Span block{0, 0};
        for (Index i = 0; i < group.count; ++i) block = hull(block, ahead[i]);
        if (block.empty()) return;
        const Index edge = (block.begin / kBlock + 1) * kBlock;
        const Span following = overlap(block, {edge, edge + kBlock});
        block.end = lesser(block.end, edge);
        bool begun = false;
        for (Index i = 0; i < group.count; ++i) {
            if (ahead[i].empty() || ahead[i].begin >= block.end) continue;
            const Visible visible = p.mask->visible(group.tiles[i], overlap(ahead[i], block), bits);
            ahead[i].begin = block.end;
            if (!ahead[i].empty()) ahead[i] = p.mask->reach(group.tiles[i], ahead[i]);
            if (visible.keys.empty()) continue;
            if (!begun) begin(block, following);
            begun = true;
            visit(i, visible, ahead[i].empty());
        }
        if (begun) end(block);
    }
}

// The keys that each vector of a tile's queries sees, counted from the first visible one. Along the edge of a causal
// or window mask they differ, and products skip the rest.
struct Staircase {
    Span steps[kTileVectors];
    const Bits* bits = nullptr;  // null where the steps are level

    HW_INLINE Staircase(const Queries& queries, const Visible& visible) {
        for (Span& step : steps) step = {0, visible.keys.size()};
        if (!visible.bits || visible.keys.size() <= kLanes) return;
        bits = visible.bits;
        for (Index lane = 0; lane < queries.count; lane += kLanes)
            steps[lane / kLanes] = visible.keys_of(kVectorBits << lane);
    }

    HW_INLINE Span keys_of(Span rows) const {
        Span keys = steps[std::size_t(rows.begin) / kLanes];
        if (!bits) return keys;
        for (Index lane = (rows.begin | (kLanes - 1)) + 1; lane < rows.end; lane += kLanes)
            keys = hull(keys, steps[lane / kLanes]);
        return seen_by(((Bits{1} << rows.size()) - 1) << rows.begin, bits, keys);
    }
};

// One block of keys or values, in float32.
class Block {
public:
    Block(const View& array, Scratch& scratch)
        : array_(array),
          copy_(scratch.take(kBlock * pitch(array.shape[3]))),
          cleaned_(scratch.take(kBlock * pitch(array.shape[3]))) {}

    // A copy pays for itself when several tiles read it: it is compact, and does not crowd cache sets.
    void load(Index sample, Index kv_head, Span keys, bool copies) {
        const Slice slice(array_, sample, kv_head, keys);
        rows_ = copies ? copy_rows(slice, copy_) : borrow_rows(slice, copy_);
        first_ = keys.begin;
    }

    Rows rows(const Visible& visible) const { return rows_.from(visible.keys.begin - first_); }

    Rows clean_rows(const Visible& visible) const {
        if (!visible.has_holes) return rows(visible);
        return without_hidden(rows(visible), visible.keys.size(), array_.shape[3], visible.bits, cleaned_);
    }

private:
    const View& array_;
    float *copy_, *cleaned_;
    Rows rows_{};
    Index first_ = 0;
};

}  // namespace headwise::HEADWISE_ISA
