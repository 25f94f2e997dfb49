#include "model/cache.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <unordered_set>

#include "runtime/threads.h"

namespace headwise {
namespace {

constexpr Index kCacheLine = 64, kMostCount = Index{1} << 24;

Runs before(Runs runs, Index slot) {
    while (!runs.empty() && runs.back().begin >= slot) runs.pop_back();
    if (!runs.empty()) runs.back().end = lesser(runs.back().end, slot);
    return runs;
}

Index tokens_in(const Runs& runs, Index until) {
    Index tokens = 0;
    for (const Span run : runs) tokens += greater(0, lesser(run.end, until) - run.begin);
    return tokens;
}

TypedRow row_of(const View& dense, Index text, Index head, Index slot) {
    const Index offset = text * dense.stride[0] + head * dense.stride[1] + slot * dense.stride[2];
    return {static_cast<char*>(dense.data) + offset * bytes_of(dense.type), dense.type, dense.stride[3]};
}

// Calls visit(text, head, room for a key, room for a value), on several threads.
template <class Visit>
void for_each_head(const CacheSpec& spec, Index slots, Visit visit) {
    const Index items = spec.texts * spec.kv_heads;
    for_each_index(items, threads_for(64 * double(items) * double(slots) * double(spec.head_size)), [&](Index i) {
        std::vector<float> key(spec.head_size), value(spec.head_size);
        visit(i / spec.kv_heads, i % spec.kv_heads, key.data(), value.data());
    });
}

}  // namespace

void ShortHeads::check(Index all_kv_heads) const {
    require(first >= 0 && first <= kChunk && last > 0, "a short head holds at most 256 first tokens, and a last one");
    for (const Index head : kv_heads) require(head >= 0 && head < all_kv_heads, "a short head does not exist");
}

bool ShortHeads::has(Index kv_head) const { return std::count(kv_heads.begin(), kv_heads.end(), kv_head) > 0; }

CachedText::CachedText(const CacheSpec& spec)
    : kv_heads_(spec.kv_heads), head_size_(spec.head_size), type_(Type(spec.type)) {}

Index CachedText::page_bytes() const { return kPageTokens * (head_size_ + padded_size()) * bytes_of(type_); }
Index CachedText::tokens_before(Index slot) const { return tokens_in(runs_, slot); }

void CachedText::extend(const Runs& runs, Index past, const ShortHeads* short_heads) {
    if (tokens_in(runs, past) != tokens_) keep_only(before(runs, past));
    if (short_heads) shorten(*short_heads);
    grow(tokens_in(runs, INT64_MAX));
    runs_ = runs;
}

void CachedText::grow(Index tokens) {
    if (tokens == tokens_) return;
    pages_.resize(ceil_div(tokens, kPageTokens) * kv_heads_);
    for (auto page = pages_.begin() + tokens_ / kPageTokens * kv_heads_; page < pages_.end(); ++page) {
        if (page->use_count() == 1) continue;
        char* fresh = static_cast<char*>(std::aligned_alloc(kCacheLine, page_bytes()));
        if (!fresh) throw std::bad_alloc();
        *page ? copy_page(page->get(), tokens_ % kPageTokens, fresh) : void(std::memset(fresh, 0, page_bytes()));
        page->reset(fresh, std::free);
    }
    std::atomic_thread_fence(std::memory_order_acquire);  // a page's last other holder may have just copied it
    tokens_ = tokens;
}

// Values past the last token are never read. Keys are, in whole panels, though their scores are then hidden.
void CachedText::copy_page(const char* from, Index tokens, char* to) const {
    const Index panel = kernels_->panel_width, size = bytes_of(type_);
    const auto copy = [&](Index first, Index count) {
        std::memcpy(to + first * size, from + first * size, count * size);
    };
    copy(0, kPageTokens * head_size_);
    for (Index first = 0; first < head_size_; first += panel)
        copy(kPageTokens * (head_size_ + first), tokens * lesser(panel, padded_size() - first));
}

void CachedText::shorten(const ShortHeads& heads) {
    const Span pages{ceil_div(heads.first, kPageTokens), (tokens_ + 1 - heads.last) / kPageTokens};
    if (pages.empty() || heads.kv_heads.empty()) return;
    for (Index i = greater(pages.begin, dropped_.end / kPageTokens); i < pages.end; ++i)
        for (const Index head : heads.kv_heads) pages_[i * kv_heads_ + head].reset();
    dropped_ = hull(dropped_, {pages.begin * kPageTokens, pages.end * kPageTokens});
}

void CachedText::keep_only(const Runs& runs) {
    CachedText kept = *this;
    kept.tokens_ = kept.lost_tokens_ = 0, kept.pages_.clear(), kept.runs_ = runs;
    kept.grow(tokens_in(runs, INT64_MAX));
    std::vector<float> key(head_size_), value(head_size_);
    Index to = 0;
    for (const Span run : runs)
        for (Index from = tokens_before(run.begin), end = from + run.size(); from < end; ++from, ++to) {
            if (!holds(from)) kept.lost_tokens_ = to + 1;
            for (Index head = 0; holds(from) && head < kv_heads_; ++head)
                read(from, head, key.data(), value.data()), kept.write(to, head, key.data(), value.data());
        }
    *this = std::move(kept);
}

// Calls visit(a place in the page, whether it is of the value, the first feature that lies there, how many do).
template <class Visit>
void CachedText::for_each_part(Index token, Index head, Visit visit) const {
    const Index panel = kernels_->panel_width, place = token % kPageTokens;
    char* page = pages_[token / kPageTokens * kv_heads_ + head].get();
    const auto at = [&](Index offset, Index step) { return TypedRow{page + offset * bytes_of(type_), type_, step}; };
    visit(at((place - place % panel) * head_size_ + place % panel, panel), false, 0, head_size_);
    for (Index first = 0; first < head_size_; first += panel)
        visit(at(kPageTokens * (head_size_ + first) + place * lesser(panel, padded_size() - first), 1), true, first,
              lesser(panel, head_size_ - first));
}

void CachedText::write(Index token, Index head, float* key, float* value) const {
    constexpr float kLargestHalf = 65504;
    if (type_ == Type::float16)
        kernels_->clamp(key, head_size_, kLargestHalf), kernels_->clamp(value, head_size_, kLargestHalf);
    for_each_part(token, head, [&](TypedRow to, bool is_value, Index first, Index count) {
        kernels_->write_row((is_value ? value : key) + first, count, to);
    });
}

void CachedText::read(Index token, Index head, float* key, float* value) const {
    for_each_part(token, head, [&](TypedRow from, bool is_value, Index first, Index count) {
        kernels_->read_row(from, count, (is_value ? value : key) + first);
    });
}

void CachedText::crop(Index slots) {
    tokens_ = tokens_before(slots), runs_ = before(runs_, slots);
    lost_tokens_ = lesser(lost_tokens_, tokens_);
    dropped_ = tokens_ <= dropped_.begin ? Span{0, 0} : overlap(dropped_, {0, tokens_});
    pages_.resize(page_count() * kv_heads_);
}

void CachedText::free_before(Index slot) {
    const Index pages = tokens_before(slot) / kPageTokens;
    for (Index i = lost_tokens_ / kPageTokens * kv_heads_; i < pages * kv_heads_; ++i) pages_[i].reset();
    lost_tokens_ = greater(lost_tokens_, pages * kPageTokens);
}

Cache::Cache(const CacheSpec& given) : spec(given) {
    require(spec.texts >= 0 && spec.kv_heads >= 0 && spec.head_size > 0 && spec.window.value_or(0) >= 0 &&
                greater(spec.texts, greater(spec.kv_heads, spec.head_size)) <= kMostCount,
            "a cache's sizes are out of range");
    if (spec.short_heads) spec.short_heads->check(spec.kv_heads);
    texts_.assign(spec.texts, CachedText(spec));
}

Cache::Lease Cache::lease() {
    if (is_leased_.exchange(true)) throw std::runtime_error("a cache is in use by another thread: give each a copy");
    return {this, [](Cache* cache) { cache->is_leased_ = false; }};
}

Index Cache::checked_slots(const CacheSlots& dense) const {
    const Index slots = dense.keys.shape[2];
    expect_floats(dense.keys, "keys", {spec.texts, spec.kv_heads, slots, spec.head_size});
    expect_floats(dense.values, "values", {spec.texts, spec.kv_heads, slots, spec.head_size});
    return slots;
}

void Cache::append(const CacheSlots& dense) {
    const Index length = checked_slots(dense), past = slots_;
    if (length == 0) return;
    std::vector<Runs> runs;
    for (const CachedText& text : texts_) {
        Runs& longer = runs.emplace_back(text.runs());
        if (longer.empty() || longer.back().end < past) longer.push_back({past, past});
        longer.back().end += length;
    }
    extend(runs, length, false);  // which slots are tokens is not known yet
    for_each_head(spec, length, [&](Index i, Index head, float* key, float* value) {
        const CachedText& text = texts_[i];
        for (Index slot = 0, first = text.tokens_before(past); slot < length; ++slot) {
            text.kernels().read_row(row_of(dense.keys, i, head, slot), spec.head_size, key);
            text.kernels().read_row(row_of(dense.values, i, head, slot), spec.head_size, value);
            text.write(first + slot, head, key, value);
        }
    });
}

void Cache::read(const CacheSlots& dense) const {
    const Index first = slots_ - checked_slots(dense);
    require(first >= 0, "the cache has fewer slots than that");
    for_each_head(spec, slots_ - first, [&](Index i, Index head, float* key, float* value) {
        const CachedText& text = texts_[i];
        for (Index slot = first; slot < slots_; ++slot) {
            const Index token = text.tokens_before(slot);
            if (token < text.tokens_before(slot + 1) && text.holds(token) && text.page(token / kPageTokens, head))
                text.read(token, head, key, value);
            else
                std::fill_n(key, spec.head_size, 0.0f), std::fill_n(value, spec.head_size, 0.0f);
            text.kernels().write_row(key, spec.head_size, row_of(dense.keys, i, head, slot - first));
            text.kernels().write_row(value, spec.head_size, row_of(dense.values, i, head, slot - first));
        }
    });
}

void Cache::crop(Index slots) {
    require(slots >= 0 && slots <= slots_, "the cache has fewer slots than that");
    for (const CachedText& text : texts_) {
        const Index first_seen = text.tokens_before(slots - spec.window.value_or(slots));
        require(first_seen == text.tokens_before(slots) || text.holds(first_seen),
                "cannot crop the cache that far: it has freed the keys that its sliding window had passed");
        const Index tokens = text.tokens_before(slots);
        // The page that it would add to is needed too.
        const Span needed{
            lesser(tokens + 1 - (spec.short_heads ? spec.short_heads->last : 0), tokens / kPageTokens * kPageTokens),
            tokens};
        require(overlap(needed, text.dropped()).empty(),
                "cannot crop the cache that far: the next token would see keys that a short head has dropped");
    }
    for (CachedText& text : texts_) text.crop(slots);
    slots_ = slots;
}

void Cache::share(const Cache& other, const std::vector<Index>& texts) {
    require(Index(texts.size()) == spec.texts && can_stand_for(other.spec, spec), "the caches differ in their shapes");
    std::vector<CachedText> chosen;
    for (const Index text : texts) {
        if (text < 0 || text >= other.spec.texts) throw std::out_of_range("the cache has no such text");
        chosen.push_back(other.texts_[text]);
    }
    texts_ = std::move(chosen), slots_ = other.slots_;
}

Index Cache::bytes() const {
    std::unordered_set<const char*> pages;
    for (const CachedText& text : texts_)
        for (Index index = 0; index < text.page_count(); ++index)
            for (Index head = 0; head < spec.kv_heads; ++head) pages.insert(text.page(index, head));
    pages.erase(nullptr);
    return pages.empty() ? 0 : Index(pages.size()) * texts_[0].page_bytes();
}

void Cache::check_extension(const std::vector<Runs>& runs) const {
    for (Index i = 0; i < spec.texts; ++i) {
        if (!texts_[i].dropped().empty() && tokens_in(runs[i], slots_) < texts_[i].tokens_before(slots_))
            throw std::runtime_error(
                "the attention mask hides cached tokens, which would bring into sight others that a short head has "
                "dropped");
        for (const Span run : runs[i]) {
            const Span past = overlap(run, {0, slots_});
            // This is no refusal of an argument: another path could not give the right answer either.
            if (!past.empty() && texts_[i].tokens_before(past.end) - texts_[i].tokens_before(past.begin) != past.size())
                throw std::runtime_error(
                    "the attention mask shows slots that were padding when they were cached: pass a mask that hides "
                    "them");
        }
    }
}

void Cache::extend(const std::vector<Runs>& runs, Index length, bool shortens) {
    try {
        for (Index i = 0; i < spec.texts; ++i) {
            if (spec.window) texts_[i].free_before(slots_ - *spec.window);
            texts_[i].extend(runs[i], slots_, shortens && spec.short_heads ? &*spec.short_heads : nullptr);
        }
    } catch (const std::bad_alloc&) {
        crop(slots_);
        throw;
    }
    slots_ += length;
}

}  // namespace headwise
