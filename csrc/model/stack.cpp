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
    const Index width = state.shape[2];
    const auto row = [&](Index slot) { return state.at<float>(text.sample, slot - first_slot); };
    for (const Span copies : text.copies)
        for (Index slot = copies.begin; slot < copies.end; ++slot)
            if (slot >= first_slot && slot < first_slot + state.shape[1])
                std::copy_n(row(copies.begin - 1), width, row(slot));
    for (Index slot = first_slot; slot < first_slot + state.shape[1]; ++slot)
        if (!batch.is_shown(text.sample, slot)) std::fill_n(row(slot), width, 0.0f);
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

    const Matrix* first_matrix_of(std::size_t block) const {
        return block < stack_.blocks_.size() ? stack_.blocks_[block].attention.first_matrix() : nullptr;
    }

    void embed(Span rows) const {
        Scratch scratch;
        const Index width = stack_.embedding_width_;
        const FloatRows x = x_.from(rows.begin), sums = stack_.widen_ ? take_rows(scratch, rows.size(), width) : x;
        const auto add_row = selected_linear_kernels().add_row;
        for (Index i = 0; i < rows.size(); ++i) {
            const auto [sample, slot] = layout_.slots[rows.begin + i];
            std::fill_n(sums[i], width, 0.0f);
            for (const Embedding& each : batch_.embeddings)
                add_row(row_of(each, sample, slot), each.values.stride[each.values.rank - 1], width,
                        each.rounds_to_int8, sums[i]);
        }
        if (stack_.first_norm_) stack_.first_norm_->apply(rows.size(), sums, sums);
        if (stack_.widen_) stack_.widen_->apply(rows.size(), sums, x, first_matrix_of(0));
    }

    void open_block(std::size_t block, Span rows) const {
        if (!batch_.block_inputs.empty()) store(rows, batch_.block_inputs[block], 0);
        const Attention& attention = stack_.blocks_[block].attention;
        for (const bool is_padding : {false, true}) {
            const Span part = overlap(rows, is_padding ? Span{token_rows_, rows.end} : Span{0, token_rows_});
            if (part.empty()) continue;
            attention.project(part.size(), x_.from(part.begin), qkv_.from(part.begin), is_padding);
            const Index turned = attention.heads + (is_padding ? 0 : attention.kv_heads());
            for (Index row = part.begin; row < part.end; ++row)
                rotate(attention, batch_, layout_.slots[row].sample, layout_.slots[row].slot, turned, qkv_[row]);
        }
    }

    void attend_all(const Attention& attention, const Layout& outputs) const {
        const Index groups = attention.kv_heads();
        // The kernel shares one text among the threads more finely than by heads.
        const Index threads = text_count_ == 1 ? 1 : threads_for(2 * pairs_ * double(attention.query_width()));
        for_each_run_of(text_count_ * groups, groups, threads, [&](Span items) {
            for (Index i = items.begin / groups; i * groups < items.end; ++i) {
                const Span mine = overlap({0, groups}, {items.begin - i * groups, items.end - i * groups});
                const FloatRows tokens = qkv_.from(layout_.runs[i][0].first_row);
                for (int run = 0; run < kRuns; ++run)
                    if (const auto [slots, row] = outputs.runs[i][run]; !slots.empty())
                        attend(attention, batch_, texts_[i], mine, slots,
                               qkv_.from(layout_.runs[i][run].row_of(slots.begin)), tokens, attended_.from(row));
            }
        });
    }

    void close_block(std::size_t block, Span rows) const {
        const auto& [attention, feed_forward] = stack_.blocks_[block];
        const FloatRows x = x_.from(rows.begin);
        attention.close(rows.size(), attended_.from(rows.begin), x, x, feed_forward.first_matrix());
        feed_forward.apply(rows.size(), x, x, x, first_matrix_of(block + 1));
    }

    void finish(Span rows) const {
        if (stack_.last_norm_) stack_.last_norm_->apply(rows.size(), x_.from(rows.begin), x_.from(rows.begin));
        store(rows, batch_.out, batch_.first_output);
    }

    void store(Span rows, const View& state, Index first_slot) const {
        for (Index row = rows.begin; row < rows.end; ++row) {
            const auto [sample, slot] = layout_.slots[row];
            std::copy_n(x_[row], stack_.width_, state.at<float>(sample, slot - first_slot));
        }
    }

    const Stack& stack_;
    const Batch& batch_;
    const Text* const texts_;
    const Index text_count_;
    Index token_rows_ = 0;
    double pairs_ = 0;
    Layout layout_;
    Scratch scratch_;
    FloatRows x_, qkv_, attended_;
};

Stack::Stack(const StackSpec& spec) : widen_(spec.widen.value_or(nullptr)) {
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

void Stack::run(const StackCall& call) const {
    const Batch batch(call, embedding_width_, width_, reads_positions_);
    require(batch.block_inputs.empty() || batch.block_inputs.size() == blocks_.size(),
            "block_inputs needs one array for each block");
    require(batch.block_inputs.empty() || batch.first_output == 0, "with block_inputs, out starts at the first slot");
    for (const Block& block : blocks_) check_positions(block.attention, batch);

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
