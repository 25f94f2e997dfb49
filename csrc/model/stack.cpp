#include "model/stack.h"

#include <algorithm>
#include <array>

#include "model/attend.h"

namespace headwise {
namespace {

// Texts go through the stack in groups of about this many rows for each thread, which bounds the scratch memory.
constexpr Index kGroupRows = 576;
// The threads stay together for a call of up to this many multiply-adds. A longer one hears Ctrl-C between blocks.
constexpr double kMostTeamWork = 1e10;

// Gives the slots of `state` that were not computed their value: a copy of the same padding, or zeros.
void fill_uncomputed(const Batch& batch, const Text& text, const View& state, Index first_slot) {
    const Index bytes = state.shape[2] * bytes_of(state.type);
    const auto row = [&](Index slot) { return static_cast<char*>(row_of(state, text.sample, slot - first_slot).data); };
    for (const Span copies : text.copies)
        for (Index slot = copies.begin; slot < copies.end; ++slot)
            if (slot >= first_slot && slot < first_slot + state.shape[1])
                std::copy_n(row(copies.begin - 1), bytes, row(slot));
    for (Index slot = first_slot; slot < first_slot + state.shape[1]; ++slot)
        if (!batch.is_shown(text.sample, slot)) std::fill_n(row(slot), bytes, 0);
}

std::vector<Cache::Lease> lease_all(const std::vector<std::shared_ptr<Cache>>& caches) {
    std::vector<Cache::Lease> leases;
    for (const auto& cache : caches) leases.push_back(cache->lease());
    return leases;
}

void round_to(Type type, float* row, Index width) {
    Scratch scratch;
    const TypedRow rounded{scratch.take(width), type, 1};
    selected_linear_kernels().write_row(row, width, rounded);
    selected_linear_kernels().read_row(rounded, width, row);
}

// The output layer reads and gives values of the type of `out`, so it gives the bits that it would give by itself.
void write_logits(const Batch& batch) {
    const Projection& output_layer = **batch.output_layer;
    const Index slots = batch.out.shape[1], width = output_layer.inputs(), outputs = output_layer.outputs();
    const FlatRows logits(batch.logits, "logits", outputs);
    const auto is_shown = [&](Index row) { return batch.is_shown(row / slots, batch.first_output + row % slots); };
    std::vector<Index> shown;
    for (Index row = 0; row < logits.count; ++row)
        if (is_shown(row)) shown.push_back(row);
    for_each_block(Index(shown.size()), output_layer.work(), [&](Span rows) {
        Scratch scratch;
        const FloatRows states = take_rows(scratch, rows.size(), width);
        for (Index i = rows.begin; i < rows.end; ++i) {
            float* state = states[i - rows.begin];
            selected_linear_kernels().read_row(row_of(batch.out, shown[i] / slots, shown[i] % slots), width, state);
            if (batch.output_scale == 1) continue;
            for (Index column = 0; column < width; ++column) state[column] *= float(batch.output_scale);
            round_to(batch.out.type, state, width);
        }
        output_layer.apply(rows.size(), {states}, logits.from(rows.begin));
        if (batch.out.type == Type::float32) return;
        for_each_index(rows.size(), threads_for(4 * double(rows.size() * outputs)),
                       [&](Index i) { round_to(batch.out.type, logits[rows.begin + i], outputs); });
    });
    // The rows that were computed lie together at the start.
    for (Index row = logits.count - 1, from = Index(shown.size()) - 1; row > from; --row)
        is_shown(row) ? std::copy_n(logits[from--], outputs, logits[row]) : std::fill_n(logits[row], outputs, 0.0f);
}

}  // namespace

// One group of texts, on its way through the stack. The rows of all their tokens come first, then those of padding.
class Stack::Pass {
public:
    Pass(const Stack& stack, const Batch& batch, Span texts)
        : stack_(stack), batch_(batch), texts_(&batch.texts[texts.begin]), text_count_(texts.size()) {
        for (Index i = 0; i < text_count_; ++i) {
            token_rows_ += texts_[i].tokens.size();
            pairs_ += double(texts_[i].rows() + 16) * double(texts_[i].tokens.size() + 16);
        }
        layout_ = layout_within({0, batch.length});
        const Index rows = layout_.rows();
        x_ = take_rows(scratch_, rows, stack.width_);
        qkv_ = take_rows(scratch_, rows, stack.widest_qkv_);
        attended_ = take_rows(scratch_, rows, stack.widest_queries_);
    }

    void run(Interrupts& interrupts) {
        for (std::size_t i = 0; i <= stack_.stages_.size(); ++i) {
            with_team(double(greater(8, layout_.rows())) * stack_.work_,
                      [&] { run_through(stack_.stages_.data() + i); });
            interrupts.check();
        }
    }

private:
    // From the attention before to the end of this one, or of the stack. All that lies between two attentions treats
    // each row by itself, and so runs on one block of rows at a time.
    void run_through(const Stage* next) {
        const Stage *const first = stack_.stages_.data(), *const end = first + stack_.stages_.size();
        if (next < end && next->attention.is_paged()) find_cache(*next);
        const Stretches following = next < end            ? next->attention.first_weights()
                                    : batch_.output_layer ? (*batch_.output_layer)->stretches()
                                                          : Stretches{};
        for_each_block(layout_.rows(), stack_.work_, [&](Span rows) {
            next == first ? embed(rows, following) : close(next[-1], rows, following);
            next == end ? finish(rows) : open(*next, rows);
        });
        if (next == end) return;
        const Attention& attention = next->attention;
        if (next->block + 1 < stack_.depth_ || attention.source || batch_.output_slots().size() == batch_.length)
            return attend_all(attention, layout_);
        // Past the last self-attention, only the rows of the output matter.
        Layout outputs = layout_within(batch_.output_slots());
        attend_all(attention, outputs);
        move_rows(std::move(outputs));
    }

    static constexpr int kRuns = 3;  // of each text: its tokens, and the padding on either side
    struct Run {
        Span slots;
        Index first_row;

        Index row_of(Index slot) const { return first_row + slot - slots.begin; }
    };
    struct Slot {
        Index sample, slot;
    };
    struct Layout {
        std::vector<std::array<Run, kRuns>> runs;  // of each text
        std::vector<Slot> slots;                   // of each row

        Index rows() const { return Index(slots.size()); }
    };

    Layout layout_within(Span wanted) const {
        Layout layout;
        layout.runs.resize(text_count_);
        for (int run = 0; run < kRuns; ++run)
            for (Index i = 0; i < text_count_; ++i) {
                const Span slots = overlap(run ? texts_[i].padding[run - 1] : texts_[i].tokens, wanted);
                layout.runs[i][run] = {slots, layout.rows()};
                for (Index slot = slots.begin; slot < slots.end; ++slot)
                    layout.slots.push_back({texts_[i].sample, slot});
            }
        return layout;
    }

    // Both layouts have their rows in the same order, so no row is overwritten before it is read.
    void move_rows(Layout fewer) {
        for (int run = 0; run < kRuns; ++run)
            for (Index i = 0; i < text_count_; ++i) {
                const Run from = layout_.runs[i][run], to = fewer.runs[i][run];
                for (Index slot = to.slots.begin; slot < to.slots.end; ++slot)
                    if (from.row_of(slot) != to.row_of(slot))
                        std::copy_n(x_[from.row_of(slot)], stack_.width_, x_[to.row_of(slot)]);
            }
        layout_ = std::move(fewer);
    }

    // Where the caller keeps no cache, one lasts for just this block.
    void find_cache(const Stage& stage) {
        if (const Caches& caches = stage.attention.source ? batch_.source : batch_.cache; !caches.empty()) {
            cached_ = caches[stage.block]->texts() + texts_[0].sample;
            return;
        }
        own_cache_.assign(text_count_, CachedText(stack_.cache_spec(stage.attention, text_count_)));
        for (Index i = 0; i < text_count_; ++i) own_cache_[i].extend(batch_.tokens.runs[texts_[i].sample], 0);
        cached_ = own_cache_.data();
    }

    void embed(Span rows, Stretches following) const {
        Scratch scratch;
        const Index width = stack_.embedding_width_;
        const FloatRows x = x_.from(rows.begin), sums = stack_.widen_ ? take_rows(scratch, rows.size(), width) : x;
        float* spare = scratch.take(width);
        for (Index i = 0; i < rows.size(); ++i) {
            const auto [sample, slot] = layout_.slots[rows.begin + i];
            std::fill_n(sums[i], width, 0.0f);
            batch_.add_embeddings(sample, slot, width, spare, sums[i]);
        }
        if (stack_.first_norm_) stack_.first_norm_->apply(rows.size(), sums, sums);
        if (stack_.widen_) stack_.widen_->apply(rows.size(), {sums}, x, following);
    }

    void open(const Stage& stage, Span rows) const {
        const Attention& attention = stage.attention;
        if (!batch_.block_inputs.empty() && !attention.source) store(rows, batch_.block_inputs[stage.block], 0);
        const Index key_rows = attention.source ? 0 : token_rows_;
        for (const bool has_keys : {true, false}) {
            const Span part = overlap(rows, has_keys ? Span{0, key_rows} : Span{key_rows, rows.end});
            if (part.empty()) continue;
            attention.project(part.size(), x_.from(part.begin), qkv_.from(part.begin), !has_keys);
            if (!attention.causal && attention.positions != Positions::rotary && !attention.query_norm &&
                !attention.key_norm)
                continue;
            for_each_index(part.size(), threads_for(64 * double(part.size() - 1) * double(attention.qkv_width())),
                           [&](Index i) {
                               const Index row = part.begin + i;
                               const auto [sample, slot] = layout_.slots[row];
                               place_heads(attention, batch_, sample, slot, has_keys, qkv_[row]);
                               if (attention.causal && batch_.kept(sample)[slot]) cache_row(attention, row);
                           });
        }
    }

    void cache_row(const Attention& attention, Index row) const {
        const auto [sample, slot] = layout_.slots[row];
        const CachedText& text = cached_[sample - texts_[0].sample];
        const FloatRows keys{qkv_[row] + attention.query_width(), attention.head_size};
        const Index token = text.tokens_before(batch_.past + slot);
        for (Index head = 0; head < attention.kv_heads(); ++head)
            text.write(token, head, keys[head], keys[attention.kv_heads() + head]);
    }

    // Calls visit(slots, their queries, where their answers go) for each run of a text that has outputs.
    template <class Visit>
    void for_each_run(Index text, const Layout& outputs, Visit visit) const {
        for (int run = 0; run < kRuns; ++run)
            if (const auto [slots, row] = outputs.runs[text][run]; !slots.empty())
                visit(slots, qkv_.from(layout_.runs[text][run].row_of(slots.begin)), attended_.from(row));
    }

    void attend_all(const Attention& attention, const Layout& outputs) const {
        if (attention.is_paged()) {
            PagedQueries all(attention, batch_, stack_.cache_type_);
            for (Index i = 0; i < text_count_; ++i)
                for_each_run(i, outputs, [&](Span slots, FloatRows queries, FloatRows out) {
                    all.add(cached_[i], texts_[i].sample, slots, queries, out);
                });
            return all.attend();
        }
        const Index groups = attention.kv_heads();
        // The kernel shares one text among the threads more finely than by heads.
        const bool is_one_job = text_count_ == 1 && attention.has_even_biases;
        const Index threads = is_one_job ? 1 : threads_for(2 * pairs_ * double(attention.query_width()));
        for_each_run_of(text_count_ * groups, groups, threads, [&](Span items) {
            for (Index i = items.begin / groups; i * groups < items.end; ++i) {
                const Span mine = overlap({0, groups}, {items.begin - i * groups, items.end - i * groups});
                const FloatRows tokens = qkv_.from(layout_.runs[i][0].first_row);
                for_each_run(i, outputs, [&](Span slots, FloatRows queries, FloatRows out) {
                    attend(attention, batch_, texts_[i], mine, slots, queries, tokens, out);
                });
            }
        });
    }

    void close(const Stage& stage, Span rows, Stretches following) const {
        const auto& [attention, feed_forward, block] = stage;
        const FloatRows x = x_.from(rows.begin);
        attention.close(rows.size(), {attended_.from(rows.begin)}, x, x,
                        feed_forward ? feed_forward->first_weights() : following);
        if (feed_forward) feed_forward->apply(rows.size(), x, x, x, following);
    }

    void finish(Span rows) const {
        if (batch_.block_inputs.size() > stack_.depth_) store(rows, batch_.block_inputs.back(), 0);
        if (stack_.last_norm_) stack_.last_norm_->apply(rows.size(), x_.from(rows.begin), x_.from(rows.begin));
        store(rows, batch_.out, batch_.first_output);
    }

    void store(Span rows, const View& state, Index first_slot) const {
        for (Index row = rows.begin; row < rows.end; ++row) {
            const auto [sample, slot] = layout_.slots[row];
            selected_linear_kernels().write_row(x_[row], stack_.width_, row_of(state, sample, slot - first_slot));
        }
    }

    const Stack& stack_;
    const Batch& batch_;
    const Text* const texts_;
    const Index text_count_;
    Index token_rows_ = 0;
    double pairs_ = 0;
    Layout layout_;
    const CachedText* cached_ = nullptr;  // for each text, in the stage that is running
    std::vector<CachedText> own_cache_;
    Scratch scratch_;
    FloatRows x_, qkv_, attended_;
};

Stack::Stack(const StackSpec& spec)
    : depth_(spec.blocks.size()), cache_type_(spec.cache_type), widen_(spec.widen.value_or(nullptr)) {
    require(depth_ > 0, "a stack needs at least one block");
    has_source_ = spec.blocks[0].cross_attention.has_value();
    for (std::size_t i = 0; i < depth_; ++i) {
        const auto& [attention, feed_forward, cross] = spec.blocks[i];
        require(!attention.source && cross.has_value() == has_source_ && (!cross || cross->source),
                "every block's cross attention, or none, needs a source");
        stages_.push_back({Attention(attention), std::nullopt, i});
        if (cross) stages_.push_back({Attention(*cross), std::nullopt, i});
        stages_.back().feed_forward.emplace(feed_forward);
    }
    width_ = stages_[0].attention.width(), embedding_width_ = widen_ ? widen_->inputs() : width_;
    require(width_ > 0 && (!widen_ || widen_->outputs() == width_), "the embeddings do not fit the stack's width");
    first_norm_ = norm_of(spec.first_norm, embedding_width_), last_norm_ = norm_of(spec.last_norm, width_);
    for (const auto& [attention, feed_forward, block] : stages_) {
        require(attention.width() == width_ && (!feed_forward || feed_forward->width() == width_),
                "a block is not as wide as its stack");
        work_ += (attention.work() + (feed_forward ? feed_forward->work() : 0)) / double(stages_.size());
        widest_qkv_ = greater(widest_qkv_, attention.qkv_width());
        widest_queries_ = greater(widest_queries_, attention.query_width());
        reads_positions_ |= attention.reads_positions();
    }
}

CacheSpec Stack::cache_spec(const Attention& attention, Index texts) const {
    return {texts, attention.kv_heads(), attention.head_size, cache_type_, attention.window, attention.short_heads};
}

void Stack::check_caches(const Caches& caches, bool of_source, Index texts, Index slots) const {
    if (of_source) require(caches.empty() != has_source_, "cross attention, and nothing else, needs a source");
    if (caches.empty()) return;
    require(caches.size() == depth_, "the cache needs one layer for each block");
    for (const auto& [attention, feed_forward, block] : stages_) {
        if (bool(attention.source) != of_source) continue;
        const Cache& cache = *caches[block];
        require(attention.is_paged(), "only causal attention takes a cache");
        require(cache.spec.texts == texts, "the cache holds another number of texts");
        require(can_stand_for(cache.spec, cache_spec(attention, 0)), "the cache was made for other layers");
        require(cache.slots() == slots, "the cache's layers differ in their lengths");
    }
}

void Stack::run(const StackCall& call) const {
    const auto leases = lease_all(call.cache), source_leases = lease_all(call.source);
    const Batch batch(call, embedding_width_, width_, reads_positions_);
    const Index texts = Index(batch.texts.size());
    require(batch.block_inputs.empty() || batch.block_inputs.size() - depth_ <= 1,
            "block_inputs needs one array for each block, or one more");
    require(batch.block_inputs.empty() || batch.first_output == 0, "with block_inputs, out starts at the first slot");
    require(batch.block_inputs.size() <= depth_ || batch.out.shape[1] == batch.length,
            "with the last block's output, out has every slot");
    check_caches(batch.cache, false, texts, batch.past), check_caches(batch.source, true, texts, batch.source_slots);
    for (const Stage& stage : stages_) check_positions(stage.attention, batch);
    for (const auto& cache : batch.cache) cache->check_extension(batch.tokens.runs);
    for (const auto& cache : batch.source) cache->check_extension(batch.source_tokens.runs);
    if (batch.output_layer) {
        require((*batch.output_layer)->inputs() == width_, "the output layer does not fit the stack's width");
        expect(batch.logits, "logits", Type::float32, {texts, batch.out.shape[1], (*batch.output_layer)->outputs()});
    }

    const double work = double(greater(8, texts * batch.length)) * work_;
    const auto run_all = [&] {
        for (const auto& cache : batch.source) cache->extend(batch.source_tokens.runs, 0);
        // Beams that have just parted copy their last pages.
        for_each_index(Index(batch.cache.size()), texts > 1 ? threads_for(work) : 1,
                       [&](Index i) { batch.cache[i]->extend(batch.tokens.runs, batch.length); });
        run_texts(batch);
        if (batch.output_layer) write_logits(batch);
    };
    try {
        work* double(stages_.size()) < kMostTeamWork ? with_team(work, run_all) : run_all();
    } catch (...) {
        for (const auto& cache : batch.cache) cache->crop(batch.past);
        throw;
    }
}

void Stack::project_source(const SourceCall& call) const {
    const auto leases = lease_all(call.source);
    const Index texts = call.states.shape[0], length = call.states.shape[1];
    require(has_source_, "the stack has no cross attention");
    check_caches(call.source, true, texts, 0);
    const Index width = stages_[1].attention.source->inputs();
    expect_floats(call.states, "states", {texts, length, width});
    const Kept kept(call.keep, texts, length);
    struct Token {
        Index text, slot, number;
    };
    std::vector<Token> tokens;
    for (Index text = 0; text < texts; ++text)
        for (Index slot = 0, number = 0; slot < length; ++slot)
            if (kept.of(text)[slot]) tokens.push_back({text, slot, number++});
    double work = 0;
    for (const Stage& stage : stages_)
        if (const auto& source = stage.attention.source) {
            require(source->inputs() == width, "the blocks differ in the width of their source");
            work += source->work();
        }

    const auto project = [&](Span rows) {
        Scratch scratch;
        const Token* first = tokens.data() + rows.begin;
        const FloatRows states = take_rows(scratch, rows.size(), width);
        const FloatRows heads = take_rows(scratch, rows.size(), 2 * widest_queries_);
        for (Index i = 0; i < rows.size(); ++i)
            selected_linear_kernels().read_row(row_of(call.states, first[i].text, first[i].slot), width, states[i]);
        for (const Stage& stage : stages_) {
            const Attention& attention = stage.attention;
            if (!attention.source) continue;
            attention.source->apply(rows.size(), {states}, heads);
            const CachedText* cached = call.source[stage.block]->texts();
            for_each_index(
                attention.kv_heads(), threads_for(128 * double(rows.size() * attention.key_width())), [&](Index head) {
                    const FloatRows keys = heads.from(0, head * attention.head_size);
                    for (Index i = 0; i < rows.size(); ++i)
                        cached[first[i].text].write(first[i].number, head, keys[i], keys[i] + attention.key_width());
                });
        }
    };
    try {
        for (const auto& cache : call.source) cache->extend(kept.runs, length);
        const Index rows = Index(tokens.size());
        with_team(double(greater(8, rows)) * work, [&] { for_each_block(rows, work, project); });
    } catch (...) {
        for (const auto& cache : call.source) cache->crop(0);
        throw;
    }
}

void Stack::run_texts(const Batch& batch) const {
    const Index texts = Index(batch.texts.size());
    Index rows = 0;
    for (const Text& text : batch.texts) rows += text.rows();
    const Index most_rows = kGroupRows * threads_for(double(rows) * work_);
    Span group{0, 0};
    Interrupts interrupts;
    for (Index left = rows; left > 0; group.begin = group.end) {
        const Index goal = left - left / ceil_div(left, most_rows);
        while (left > goal) left -= batch.texts[group.end++].rows();
        Pass(*this, batch, group).run(interrupts);
    }

    const double states = double(batch.block_inputs.size()) + double(batch.out.shape[1]) / double(batch.length);
    const double uncomputed = double(texts * batch.length - rows) * double(width_) * states;
    for_each_index(texts, threads_for(16 * uncomputed), [&](Index i) {
        for (const View& state : batch.block_inputs) fill_uncomputed(batch, batch.texts[i], state, 0);
        fill_uncomputed(batch, batch.texts[i], batch.out, batch.first_output);
    });
}

}  // namespace headwise
