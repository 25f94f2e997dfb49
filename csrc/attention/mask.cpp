#include "attention/mask.h"

#include <algorithm>
#include <unordered_map>

#include "runtime/checks.h"

namespace headwise {
namespace {

using Byte = unsigned char;

constexpr Index kFar = Index{1} << 60;

// Offsets and reaches may each fill 64 bits; anything past kFar is equally far from every key.
Index saturated(__int128 position) {
    return static_cast<Index>(position < -kFar ? -kFar : position > kFar ? kFar : position);
}

Bits first_bits(Index count) { return count <= 0 ? 0 : count >= 64 ? ~Bits{0} : (Bits{1} << count) - 1; }

View as_booleans(const View& integers, std::vector<Byte>& booleans) {
    const Index rows = integers.shape[0], keys = integers.shape[1];
    booleans.resize(rows * keys);
    Index seen = 0;
    for (Index row = 0; row < rows; ++row)
        for (Index key = 0; key < keys; ++key) {
            const Index value = *integers.at<Index>(row, key);
            booleans[row * keys + key] = Byte(value), seen |= value;
        }
    require((seen & ~Index{1}) == 0, "padding holds a value other than 0 and 1");
    return {booleans.data(), true, Type::boolean, 2, {rows, keys, 1, 1}, {rows > 1 ? keys : 0, keys > 1, 0, 0}};
}

Span kept_keys(const View& keep, Index sample, Span keys) {
    while (!keys.empty() && !*keep.at<Byte>(sample, keys.begin)) ++keys.begin;
    while (!keys.empty() && !*keep.at<Byte>(sample, keys.end - 1)) --keys.end;
    return keys;
}

std::vector<Span> document_extents(const View& ids, Index keys) {
    std::vector<Span> extents(ids.shape[0] * keys);
    for (Index sample = 0; sample < ids.shape[0]; ++sample) {
        const auto id = [&](Index key) { return *ids.at<Index>(sample, key); };
        std::unordered_map<Index, Span> by_id;
        Span* extent = nullptr;
        for (Index key = 0; key < keys; ++key) {
            if (key == 0 || id(key) != id(key - 1)) extent = &by_id.try_emplace(id(key), Span{key, key}).first->second;
            extent->end = key + 1;
        }
        for (Index key = 0; key < keys; ++key) {
            if (key == 0 || id(key) != id(key - 1)) extent = &by_id[id(key)];
            extents[sample * keys + key] = *extent;
        }
    }
    return extents;
}

std::vector<Index> run_ends(const View& ids, Index keys) {
    std::vector<Index> ends(ids.shape[0] * keys);
    for (Index sample = 0; sample < ids.shape[0]; ++sample)
        for (Index key = keys - 1, end = keys; key >= 0; --key) {
            if (*ids.at<Index>(sample, key) != *ids.at<Index>(sample, end - 1)) end = key + 1;
            ends[sample * keys + key] = end;
        }
    return ends;
}

// Eight rows of booleans become one byte a key, which the compiler vectorises.
void gather_dense(const View& flags, const Queries& queries, Span keys, Bits* bits) {
    const Index count = keys.size(), step = flags.stride[3];
    std::fill_n(bits, count, 0);
    for (Index base = 0; base < queries.count; base += 8) {
        Byte packed[kMostKeysAtOnce] = {};
        for (Index row = base; row < lesser(base + 8, queries.count); ++row) {
            const Byte* source = flags.at<Byte>(queries.sample, queries.head, queries.first + row, keys.begin);
            const Byte bit = Byte(1 << (row - base));
            if (step == 1)
                for (Index j = 0; j < count; ++j) packed[j] |= source[j] ? bit : 0;
            else
                for (Index j = 0; j < count; ++j) packed[j] |= source[j * step] ? bit : 0;
        }
        for (Index j = 0; j < count; ++j) bits[j] |= Bits{packed[j]} << base;
    }
}

}  // namespace

Mask::Mask(const Problem& problem, const std::vector<Index>& program, const std::vector<View>& operands)
    : problem_(problem) {
    const Index count = Index(program.size()) / 3;
    require(program.size() % 3 == 0 && count <= kMostMaskNodes, "the mask program has a wrong length");
    if (count) require(parse(program, operands) == count, "the mask program has nodes left over");
}

// Reads one subtree, and returns the index after it.
Index Mask::parse(const std::vector<Index>& program, const std::vector<View>& operands) {
    const Index self = Index(nodes_.size());
    require(3 * self < Index(program.size()), "the mask program ends early");
    const Index* words = &program[3 * self];
    require(words[0] >= both && words[0] <= dense, "the mask program has an unknown node");
    Node node{Kind(words[0]), words[1], words[2]};
    if (node.kind > key_count) {
        require(node.a >= 0 && node.a < Index(operands.size()), "the mask program names a missing array");
        node.array = node.kind == dense ? with_four_axes(operands[node.a]) : operands[node.a];
    }
    const Problem& p = problem_;
    switch (node.kind) {
        case key_counts:
            if (node.array.rank == 1) node.array.rank = 2;
            expect_broadcast(node.array, "lengths", Type::int64, {p.batch, p.queries});
            break;
        case query_counts:
            expect_broadcast(node.array, "query lengths", Type::int64, {p.batch});
            break;
        case padding:
            expect_broadcast(node.array, "padding", node.array.type == Type::int64 ? Type::int64 : Type::boolean,
                             {p.batch, p.keys});
            if (node.array.type == Type::int64) node.array = as_booleans(node.array, node.booleans);
            for (Index sample = 0; sample < node.array.shape[0]; ++sample)
                node.extents.push_back(kept_keys(node.array, sample, {0, p.keys}));
            break;
        case dense:
            expect_broadcast(node.array, "mask", Type::boolean, {p.batch, p.heads, p.queries, p.keys});
            break;
        case documents:
            expect_broadcast(node.array, "documents", Type::int64, {p.batch, p.keys});
            node.extents = document_extents(node.array, p.keys);
            node.run_ends = run_ends(node.array, p.keys);
            break;
        default:
            break;
    }
    nodes_.push_back(std::move(node));
    if (nodes_[self].kind > either) return self + 1;
    const Index right = parse(program, operands);
    nodes_[self].right = right;
    return parse(program, operands);
}

bool Mask::varies_by_head() const {
    return std::any_of(nodes_.begin(), nodes_.end(),
                       [](const Node& n) { return n.kind == dense && n.array.stride[1]; });
}

// The keys in the window of the tile's first query. Each later query's window is one key further on.
Span Mask::first_window(const Node& node, const Queries& queries) const {
    const __int128 position = __int128{problem_.offset_of(queries.sample)} + queries.first;
    return {node.a < 0 ? -kFar : saturated(position - node.a), node.b < 0 ? kFar : saturated(position + node.b + 1)};
}

// Calls visit(id, extent, bits) for each run of queries in one document.
template <class Visit>
void Mask::for_each_document(const Node& node, const Queries& queries, Visit visit) const {
    const Index position = saturated(__int128{problem_.offset_of(queries.sample)} + queries.first);
    const Span placed = overlap({0, queries.count}, {-position, problem_.keys - position});
    const auto id = [&](Index query) { return *node.array.at<Index>(queries.sample, position + query); };
    const Index row = node.array.shape[0] == 1 ? 0 : queries.sample * problem_.keys;
    for (Index begin = placed.begin, end; begin < placed.end; begin = end) {
        end = lesser(node.run_ends[row + position + begin] - position, placed.end);
        visit(id(begin), node.extents[row + position + begin], first_bits(end) & ~first_bits(begin));
    }
}

Span Mask::reach(const Queries& queries, Span within) const {
    return nodes_.empty() ? within : reach(0, queries, within);
}

Span Mask::reach(Index index, const Queries& queries, Span within) const {
    if (within.empty()) return {0, 0};
    const Node& node = nodes_[index];
    Span found{0, 0};
    switch (node.kind) {
        case both:
            return reach(node.right, queries, reach(index + 1, queries, within));
        case either:
            return hull(reach(index + 1, queries, within), reach(node.right, queries, within));
        case window:
            found = first_window(node, queries);
            found.end += queries.count - 1;
            break;
        case key_count:
            found.end = node.a;
            break;
        case key_counts:
            for (Index i = 0; i < (node.array.stride[1] ? queries.count : 1); ++i)
                found.end = greater(found.end, *node.array.at<Index>(queries.sample, queries.first + i));
            break;
        case query_counts:
            return queries.first < *node.array.at<Index>(queries.sample) ? within : found;
        case padding:
            found = overlap(within, node.extents[node.extents.size() == 1 ? 0 : queries.sample]);
            found = kept_keys(node.array, queries.sample, found);
            break;
        case documents:
            for_each_document(node, queries,
                              [&](Index, Span extent, Bits) { found = hull(found, overlap(extent, within)); });
            break;
        case dense:
            return within;
    }
    found = overlap(found, within);
    return found.empty() ? Span{0, 0} : found;  // the ends of an empty one could be far outside the arrays
}

Mask::Seen Mask::fill_pair(Index index, const Queries& queries, Span keys, Bits* bits) const {
    const Node& node = nodes_[index];
    const Seen decisive = node.kind == both ? Seen::none : Seen::all;
    const Seen left = fill(index + 1, queries, keys, bits);
    if (left != Seen::some) return left == decisive ? left : fill(node.right, queries, keys, bits);
    Bits other[kMostKeysAtOnce];
    const Seen right = fill(node.right, queries, keys, other);
    if (right != Seen::some) return right == decisive ? right : left;
    for (Index j = 0; j < keys.size(); ++j) bits[j] = node.kind == both ? bits[j] & other[j] : bits[j] | other[j];
    return Seen::some;
}

Mask::Seen Mask::fill(Index index, const Queries& queries, Span keys, Bits* bits) const {
    const Node& node = nodes_[index];
    const Index count = keys.size();
    const Bits all = queries.all();
    switch (node.kind) {
        case both:
        case either:
            return fill_pair(index, queries, keys, bits);
        case window: {
            const Span first = first_window(node, queries);
            const Span shared = {first.begin + queries.count - 1, first.end};
            if (shared.begin <= keys.begin && keys.end <= shared.end) return Seen::all;
            std::fill_n(bits, count, all);
            for (Index key = keys.begin; key < lesser(keys.end, shared.begin); ++key)
                bits[key - keys.begin] &= first_bits(key - first.begin + 1);
            for (Index key = greater(keys.begin, shared.end); key < keys.end; ++key)
                bits[key - keys.begin] &= ~first_bits(key - first.end + 1);
            return Seen::some;
        }
        case key_count:
        case key_counts: {
            // Mark each query at its last key; a sweep from the right then gives it all the earlier ones.
            const bool per_query = node.array.stride[1] != 0;
            const auto length = [&](Index i) {
                return node.kind == key_count ? node.a : *node.array.at<Index>(queries.sample, queries.first + i);
            };
            if (!per_query && length(0) >= keys.end) return Seen::all;
            std::fill_n(bits, count, 0);
            for (Index i = 0; i < (per_query ? queries.count : 1); ++i)
                if (const Index end = lesser(length(i), keys.end); end > keys.begin)
                    bits[end - keys.begin - 1] |= per_query ? Bits{1} << i : all;
            for (Index j = count - 1; j > 0; --j) bits[j - 1] |= bits[j];
            return Seen::some;
        }
        case query_counts: {
            const Index rows = greater(*node.array.at<Index>(queries.sample), 0) - queries.first;
            if (rows <= 0 || rows >= queries.count) return rows <= 0 ? Seen::none : Seen::all;
            std::fill_n(bits, count, first_bits(rows));
            return Seen::some;
        }
        case padding: {
            const Byte* keep = node.array.at<Byte>(queries.sample, keys.begin);
            const Index step = node.array.stride[1];
            if (step == 1 && !__builtin_memchr(keep, 0, count)) return Seen::all;
            for (Index j = 0; j < count; ++j) bits[j] = keep[j * step] ? all : 0;
            return Seen::some;
        }
        case documents: {
            const Index* ends = &node.run_ends[node.array.shape[0] == 1 ? 0 : queries.sample * problem_.keys];
            std::fill_n(bits, count, 0);
            bool sees_all = false;
            for_each_document(node, queries, [&](Index id, Span extent, Bits members) {
                const Span span = overlap(extent, keys);
                for (Index key = span.begin; key < span.end; key = ends[key]) {
                    if (*node.array.at<Index>(queries.sample, key) != id) continue;
                    const Index end = lesser(ends[key], span.end);
                    sees_all = members == all && end - key == count;
                    for (Index j = key - keys.begin; !sees_all && j < end - keys.begin; ++j) bits[j] |= members;
                }
            });
            return sees_all ? Seen::all : Seen::some;
        }
        case dense:
            gather_dense(node.array, queries, keys, bits);
            if (node.b)
                for (Index j = 0; j < count; ++j) bits[j] ^= all;
            return Seen::some;
    }
    return Seen::none;
}

Visible Mask::visible(const Queries& queries, Span keys, Bits* bits) const {
    keys = reach(queries, keys);
    const Seen seen = keys.empty() ? Seen::none : nodes_.empty() ? Seen::all : fill(0, queries, keys, bits);
    if (seen == Seen::none) return {{0, 0}, nullptr, {0, 0}, false};
    if (seen == Seen::all) return {keys, nullptr, {0, keys.size()}, false};
    while (!keys.empty() && !bits[keys.size() - 1]) --keys.end;
    while (!keys.empty() && !*bits) ++keys.begin, ++bits;
    const Bits *const first = bits, *const end = bits + keys.size(), all = queries.all();
    const Bits* const open = std::find(first, end, all);
    const Bits* const shut = std::find_if(open, end, [=](Bits word) { return word != all; });
    const bool has_holes = std::find(first, open, 0) != open || std::find(shut, end, 0) != end;
    return {keys, shut - open == keys.size() ? nullptr : bits, {open - first, shut - first}, has_holes};
}

}  // namespace headwise
