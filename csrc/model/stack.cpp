#include "model/stack.h"

#include <algorithm>
#include <array>

#include "model/attend.h"

namespace headwise {
namespace {

// Texts go through the stack in groups of about this many rows for each thread, which bounds the scratch memory.
constexpr Index kGroupRows = 576;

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

// The output layer reads and gives values of the type of `out`, so it gives the bits that it would give by itself.
void write_logits(const Batch& batch) {
    const Projection& output_layer = **batch.output_layer;
    const FlatRows logits(batch.logits, "logits", output_layer.outputs());
    const LinearKernels& kernels = selected_linear_kernels();
    const Index slots = batch.out.shape[1];
    for_each_block(logits.count, output_layer.work(), [&](Span rows) {
        Scratch scratch;
        const FloatRows states = take_rows(scratch, rows.size(), output_layer.inputs());
        for (Index row = rows.begin; row < rows.end; ++row)
            kernels.read_row(row_of(batch.out, row / slots, row % slots), output_layer.inputs(),
                             states[row - rows.begin]);
        output_layer.apply(rows.size(), {states}, logits.from(rows.begin));
        if (batch.out.type == Type::float32) return;
        for_each_index(rows.size(), threads_for(4 * double(rows.size() * output_layer.outputs())), [&](Index i) {
            Scratch narrow;
            const TypedRow rounded{narrow.take(output_layer.outputs()), batch.out.type, 1};
            kernels.write_row(logits[rows.begin + i], output_layer.outputs(), rounded);
            kernels.read_row(rounded, output_layer.outputs(), logits[rows.begin + i]);
        });
    });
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

    // All that lies between two attentions treats each row by itself, and so runs on one block of rows at a time.
    void run() {
        const std::size_t blocks = stack_.blocks_.size();
        for (std::size_t next = 0;; ++next) {
            if (next < blocks && stack_.blocks_[next].attention.causal) find_cache(next);
            for_each_block(layout_.rows(), stack_.work_, [&](Span rows) {
                next == 0 ? embed(rows) : close_block(next - 1, rows);
                next == blocks ? finish(rows) : open_block(next, rows);
            });
            if (next == blocks) return;
            const Attention& attention = stack_.blocks_[next].attention;
            if (next + 1 < blocks || batch_.output_slots().size() == batch_.length) {
                attend_all(attention, layout_);
            } else {  // past the last attention, only the rows of the output matter
                Layout outputs = layout_within(batch_.output_slots());
                attend_all(attention, outputs);
                move_rows(std::move(outputs));
            }
        }
    }

private:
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

    Stretches first_weights_of(std::size_t block) const {
        if (block < stack_.blocks_.size()) return stack_.blocks_[block].attention.first_weights();
        return batch_.output_layer ? (*batch_.output_layer)->stretches() : Stretches{};
    }

    // Where the caller keeps no cache, one lasts for just this block.
    void find_cache(std::size_t block) {
        if (!batch_.cache.empty()) {
            cached_ = batch_.cache[block]->texts() + texts_[0].sample;
            return;
        }
        own_cache_.assign(text_count_, CachedText(stack_.cache_spec(block, text_count_)));
        for (Index i = 0; i < text_count_; ++i) own_cache_[i].extend(batch_.runs[texts_[i].sample], 0);
        cached_ = own_cache_.data();
    }

    void embed(Span rows) const {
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
        if (stack_.widen_) stack_.widen_->apply(rows.size(), {sums}, x, first_weights_of(0));
    }

    void open_block(std::size_t block, Span rows) const {
        if (!batch_.block_inputs.empty()) store(rows, batch_.block_inputs[block], 0);
        const Attention& attention = stack_.blocks_[block].attention;
        for (const bool is_padding : {false, true}) {
            const Span part = overlap(rows, is_padding ? Span{token_rows_, rows.end} : Span{0, token_rows_});
            if (part.empty()) continue;
            attention.project(part.size(), x_.from(part.begin), qkv_.from(part.begin), is_padding);
            if (!attention.causal && !attention.reads_positions() && !attention.query_norm && !attention.key_norm)
                continue;
            for_each_index(part.size(), threads_for(64 * double(part.size() - 1) * double(attention.qkv_width())),
                           [&](Index i) {
                               const Index row = part.begin + i;
                               const auto [sample, slot] = layout_.slots[row];
                               place_heads(attention, batch_, sample, slot, !is_padding, qkv_[row]);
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
        if (attention.causal) {
            CausalQueries all(attention, batch_, stack_.cache_type_, outputs.rows());
            for (Index i = 0; i < text_count_; ++i)
                for_each_run(i, outputs, [&](Span slots, FloatRows queries, FloatRows out) {
                    all.add(cached_[i], slots, queries, out);
                });
            return all.attend();
        }
        const Index groups = attention.kv_heads();
        // The kernel shares one text among the threads more finely than by heads.
        const Index threads = text_count_ == 1 ? 1 : threads_for(2 * pairs_ * double(attention.query_width()));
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

    void close_block(std::size_t block, Span rows) const {
        const auto& [attention, feed_forward] = stack_.blocks_[block];
        const FloatRows x = x_.from(rows.begin);
        attention.close(rows.size(), {attended_.from(rows.begin)}, x, x, feed_forward.first_weights());
        feed_forward.apply(rows.size(), x, x, x, first_weights_of(block + 1));
    }

    void finish(Span rows) const {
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
    const CachedText* cached_ = nullptr;  // for each text, in the block that is running
    std::vector<CachedText> own_cache_;
    Scratch scratch_;
    FloatRows x_, qkv_, attended_;
};

Stack::Stack(const StackSpec& spec) : cache_type_(spec.cache_type), widen_(spec.widen.value_or(nullptr)) {
    require(!spec.blocks.empty(), "a stack needs at least one block");
    for (const BlockSpec& block : spec.blocks)
        blocks_.push_back({Attention(block.attention), FeedForward(block.feed_forward)});
    width_ = blocks_[0].attention.width(), embedding_width_ = widen_ ? widen_->inputs() : width_;
    require(width_ > 0 && (!widen_ || widen_->outputs() == width_), "the embeddings do not fit the stack's width");
    first_norm_ = norm_of(spec.first_norm, embedding_width_), last_norm_ = norm_of(spec.last_norm, width_);
    for (const auto& [attention, feed_forward] : blocks_) {
        require(attention.width() == width_ && feed_forward.width() == width_, "a block is not as wide as its stack");
        work_ += (attention.work() + feed_forward.work()) / double(blocks_.size());
        widest_qkv_ = greater(widest_qkv_, attention.qkv_width());
        widest_queries_ = greater(widest_queries_, attention.query_width());
        reads_positions_ |= attention.reads_positions();
    }
}

CacheSpec Stack::cache_spec(std::size_t block, Index texts) const {
    const Attention& attention = blocks_[block].attention;
    return {texts, attention.kv_heads(), attention.head_size, cache_type_, attention.window};
}

void Stack::check_cache(const Batch& batch) const {
    require(batch.cache.empty() || batch.cache.size() == blocks_.size(), "the cache needs one layer for each block");
    for (std::size_t i = 0; i < batch.cache.size(); ++i) {
        const Cache& cache = *batch.cache[i];
        require(blocks_[i].attention.causal, "only causal attention takes a cache");
        require(cache.spec.texts == Index(batch.texts.size()), "the cache holds another number of texts");
        require(can_stand_for(cache.spec, cache_spec(i, 0)), "the cache was made for other layers");
        require(cache.slots() == batch.past, "the cache's layers differ in their lengths");
        cache.check_extension(batch.runs);
    }
}

void Stack::run(const StackCall& call) const {
    std::vector<Cache::Lease> leases;
    for (const auto& cache : call.cache) leases.push_back(cache->lease());
    const Batch batch(call, embedding_width_, width_, reads_positions_);
    require(batch.block_inputs.empty() || batch.block_inputs.size() == blocks_.size(),
            "block_inputs needs one array for each block");
    require(batch.block_inputs.empty() || batch.first_output == 0, "with block_inputs, out starts at the first slot");
    for (const Block& block : blocks_) check_positions(block.attention, batch);
    check_cache(batch);
    if (batch.output_layer) {
        require((*batch.output_layer)->inputs() == width_, "the output layer does not fit the stack's width");
        expect(batch.logits, "logits", Type::float32,
               {batch.out.shape[0], batch.out.shape[1], (*batch.output_layer)->outputs()});
    }

    try {
        for (const auto& cache : batch.cache) cache->extend(batch.runs, batch.length);
        with_team(double(greater(8, batch.out.shape[0] * batch.length)) * work_, [&] {
            run_texts(batch);
            if (batch.output_layer) write_logits(batch);
        });
    } catch (...) {
        for (const auto& cache : batch.cache) cache->crop(batch.past);
        throw;
    }
}

void Stack::run_texts(const Batch& batch) const {
    const Index texts = Index(batch.texts.size());
    Index rows = 0;
    for (const Text& text : batch.texts) rows += text.rows();
    const Index most_rows = kGroupRows * threads_for(double(rows) * work_);
    Span group{0, 0};
    for (Index left = rows; left > 0; group.begin = group.end) {
        const Index goal = left - left / ceil_div(left, most_rows);
        while (left > goal) left -= batch.texts[group.end++].rows();
        Pass(*this, batch, group).run();
    }

    const double states = double(batch.block_inputs.size()) + double(batch.out.shape[1]) / double(batch.length);
    const double uncomputed = double(texts * batch.length - rows) * double(width_) * states;
    for_each_index(texts, threads_for(16 * uncomputed), [&](Index i) {
        for (const View& state : batch.block_inputs) fill_uncomputed(batch, batch.texts[i], state, 0);
        fill_uncomputed(batch, batch.texts[i], batch.out, batch.first_output);
    });
}

}  // namespace headwise
