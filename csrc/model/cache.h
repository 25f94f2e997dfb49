// The keys and values of one causal or cross attention layer. Slots count as in a dense cache, but only tokens take
// memory.
#pragma once

#include <atomic>
#include <optional>

#include "linear/matrix.h"

namespace headwise {

HW_ENUM(CacheType, float32, bfloat16, float16)

// backends/cpu/specs.py has the same structs, and explains them.
struct ShortHeads {
    std::vector<Index> kv_heads;
    Index first, last;
    HW_FIELDS(kv_heads, first, last)

    void check(Index all_kv_heads) const;
    bool has(Index kv_head) const;
    bool operator==(const ShortHeads& b) const { return kv_heads == b.kv_heads && first == b.first && last == b.last; }
};

struct CacheSpec {
    Index texts, kv_heads, head_size;
    CacheType type;
    std::optional<Index> window;
    std::optional<ShortHeads> short_heads;
    HW_FIELDS(texts, kv_heads, head_size, type, window, short_heads)
};

// Whether it holds all that the other would, whatever their texts.
inline bool can_stand_for(const CacheSpec& a, const CacheSpec& b) {
    return a.kv_heads == b.kv_heads && a.head_size == b.head_size && a.type == b.type &&
           (!a.window || a.window == b.window) && (!a.short_heads || a.short_heads == b.short_heads);
}

struct CacheSlots {
    View keys, values;
    HW_FIELDS(keys, values)
};

// The slots of a text that hold tokens, in rising order. No two runs touch.
using Runs = std::vector<Span>;

// One text in one layer. A copy shares its pages, until either of the two writes to one.
class CachedText {
public:
    explicit CachedText(const CacheSpec& spec);

    // Makes room for the tokens of `runs` from the slot `past` on. Earlier tokens that `runs` leaves out are dropped.
    // Those that `short_heads` can no longer see are freed.
    void extend(const Runs& runs, Index past, const ShortHeads* short_heads = nullptr);
    void write(Index token, Index head, float* key, float* value) const;  // which it may clamp
    void read(Index token, Index head, float* key, float* value) const;
    void crop(Index slots);
    void free_before(Index slot);

    const Runs& runs() const { return runs_; }
    Index tokens_before(Index slot) const;
    bool holds(Index token) const { return token >= lost_tokens_; }
    Span dropped() const { return dropped_; }  // by the short heads
    const char* page(Index index, Index head) const { return pages_[index * kv_heads_ + head].get(); }
    bool has_pages_of(const CachedText& other) const { return tokens_ == other.tokens_ && pages_ == other.pages_; }
    Index page_count() const { return ceil_div(tokens_, kPageTokens); }
    Index page_bytes() const;
    const LinearKernels& kernels() const { return *kernels_; }

private:
    void grow(Index tokens);
    void copy_page(const char* from, Index tokens, char* to) const;
    void keep_only(const Runs& runs);
    void shorten(const ShortHeads& heads);
    template <class Visit>
    void for_each_part(Index token, Index head, Visit visit) const;
    Index padded_size() const { return ceil_div(head_size_, kernels_->lanes) * kernels_->lanes; }

    const LinearKernels* kernels_ = &selected_linear_kernels();
    Index kv_heads_, head_size_;
    Type type_;
    Runs runs_;
    Index tokens_ = 0, lost_tokens_ = 0;  // the first are lost once a window has passed them
    Span dropped_{0, 0};
    std::vector<std::shared_ptr<char>> pages_;  // [page][head]
};

class Cache {
public:
    // Holds a cache for one job, and refuses one that another job holds.
    using Lease = std::unique_ptr<Cache, void (*)(Cache*)>;

    explicit Cache(const CacheSpec& spec);
    Lease lease();

    void append(const CacheSlots& dense);
    void read(const CacheSlots& dense) const;
    void crop(Index slots);
    void share(const Cache& other, const std::vector<Index>& texts);
    Index slots() const { return slots_; }
    Index bytes() const;

    // For a stack: frees what no new query can see, and makes room for `length` more slots.
    void check_extension(const std::vector<Runs>& runs) const;
    void extend(const std::vector<Runs>& runs, Index length, bool shortens = true);
    const CachedText* texts() const { return texts_.data(); }

    const CacheSpec spec;

private:
    Index checked_slots(const CacheSlots& dense) const;

    std::vector<CachedText> texts_;
    Index slots_ = 0;
    std::atomic<bool> is_leased_{false};
};

}  // namespace headwise
