#include "linear/stack.h"

#include <algorithm>

#include "linear/attend.h"

namespace headwise {
namespace {

// Texts go through the stack in groups of about this many rows for each thread, which bounds the scratch memory.
constexpr Index kGroupRows = 576;

}  // namespace

// One group of texts, on its way through the stack.
class Stack::Pass {
public:
    Pass(const Stack& stack, const Batch& batch, Span texts) : stack_(stack), batch_(batch) {
        for (Index i = texts.begin; i < texts.end; ++i) {
            const Text& text = batch.texts[i];
            members_.push_back({&text, Index(places_.size())});
            for (const Span run : text.runs)
                for (Index slot = run.begin; slot < run.end; ++slot) places_.push_back({text.sample, slot});
            pairs_ += double(text.rows() + 16) * double(text.keys().size() + 16);
        }
        const Index rows = Index(places_.size());
        x_ = take_rows(scratch_, rows, stack.width_);
        qkv_ = take_rows(scratch_, rows, 3 * stack.widest_attention_);
        attended_ = take_rows(scratch_, rows, stack.widest_attention_);
    }

    void run() {
        const Step *step = stack_.steps_.data(), *end = step + stack_.steps_.size();
        for (;; ++step) {
            const Step* stop = std::find_if(step, end, [](const Step& s) { return s.kind == Step::attend; });
            for_each_block(Index(places_.size()), stack_.work_, [&](Span rows) {
                for (const Step* next = step; next != stop; ++next) apply(*next, rows);
            });
            if ((step = stop) == end) return;
            // With no states to give, only each text's first row is needed past the last attention.
            const bool narrows = batch_.states.empty() && step == stack_.last_attend_;
            attend_all(step->attention(), narrows);
            if (narrows) keep_first_rows();
        }
    }

private:
    struct Member {
        const Text* text;
        Index row;
    };
    struct Place {
        Index sample, slot;
    };

    void apply(const Step& step, Span rows) const {
        const Index count = rows.size();
        const FloatRows x = x_.from(rows.begin);
        switch (step.kind) {
            case Step::embed:
                return embed(rows, step.following);
            case Step::show:
                if (batch_.states.size() > 1) show(rows, batch_.states[step.block]);
                return;
            case Step::feed_forward:
                return static_cast<const FeedForward&>(*step.sublayer).apply(count, x, x, x, step.following);
            case Step::project:
                return step.attention().project(count, x, qkv_.from(rows.begin));
            case Step::close:
                return step.sublayer->close(count, attended_.from(rows.begin), x, x, step.following);
            case Step::end:
                return end(rows);
            case Step::attend:
                return;
        }
    }

    void embed(Span rows, const Matrix* following) const {
        Scratch scratch;
        const Index width = stack_.embedding_width_;
        const FloatRows x = x_.from(rows.begin), sums = stack_.widen_ ? take_rows(scratch, rows.size(), width) : x;
        const auto add_row = selected_linear_kernels().add_row;
        for (Index i = 0; i < rows.size(); ++i) {
            const Place place = places_[rows.begin + i];
            std::fill_n(sums[i], width, 0.0f);
            for (const Term& term : batch_.terms)
                add_row(term.row(place.sample, place.slot), term.step(), width, term.rounds_to_int8, sums[i]);
        }
        if (stack_.first_norm_) stack_.first_norm_->apply(rows.size(), sums, sums);
        if (stack_.widen_) stack_.widen_->apply(rows.size(), sums, x, following);
    }

    void show(Span rows, const View& state) const {
        for (Index row = rows.begin; row < rows.end; ++row)
            if (const auto [sample, slot] = places_[row]; batch_.is_shown(sample, slot))
                std::copy_n(x_[row], stack_.width_, state.at<float>(sample, slot));
    }

    void end(Span rows) const {
        if (stack_.last_norm_) stack_.last_norm_->apply(rows.size(), x_.from(rows.begin), x_.from(rows.begin));
        if (!batch_.states.empty()) show(rows, batch_.states.back());
        for (Index row = rows.begin; row < rows.end; ++row)
            if (places_[row].slot == 0)
                std::copy_n(x_[row], stack_.width_, batch_.first.at<float>(places_[row].sample));
    }

    void attend_all(const SelfAttention& attention, bool narrows) const {
        const Index heads = attention.heads, texts = Index(members_.size());
        // The kernel shares one text among the threads more finely than by heads.
        const Index threads = texts == 1 ? 1 : threads_for(2 * pairs_ * double(attention.inner_width()));
        for_each_run_of(texts * heads, heads, threads, [&](Span items) {
            for (Index i = items.begin / heads; i * heads < items.end; ++i) {
                const Span mine = overlap({0, heads}, {items.begin - i * heads, items.end - i * heads});
                const auto [text, row] = members_[i];
                attend(attention, batch_, *text, mine, narrows, qkv_.from(row), attended_.from(narrows ? i : row));
            }
        });
    }

    void keep_first_rows() {
        places_.clear();
        for (const auto [text, row] : members_) {
            if (row != Index(places_.size())) std::copy_n(x_[row], stack_.width_, x_[Index(places_.size())]);
            places_.push_back({text->sample, 0});
        }
    }

    const Stack& stack_;
    const Batch& batch_;
    std::vector<Member> members_;
    std::vector<Place> places_;  // of each row
    double pairs_ = 0;
    Scratch scratch_;
    FloatRows x_, qkv_, attended_;
};

Stack::Stack(const Recipe& recipe) {
    require(!recipe.numbers.empty() && recipe.parts.size() >= 3, "a recipe has the wrong length");
    first_norm_ = recipe.optional<Norm>(0), widen_ = recipe.optional<Projection>(1);
    last_norm_ = recipe.optional<Norm>(2);
    require(recipe.numbers[0] >= 1 && recipe.numbers[0] <= 0x1p40, "a stack needs a width");
    width_ = Index(recipe.numbers[0]), blocks_ = Index(recipe.numbers.size()) - 1;
    embedding_width_ = widen_ ? widen_->inputs() : width_;
    require((!widen_ || widen_->outputs() == width_) && (!last_norm_ || last_norm_->width() == width_) &&
                (!first_norm_ || first_norm_->width() == embedding_width_),
            "the ends of a stack do not fit its width");

    steps_ = {{Step::embed}};
    std::size_t part = 3;
    for (Index block = 0; block < blocks_; ++block) {
        steps_.push_back({Step::show, nullptr, block});
        for (double left = recipe.numbers[block + 1]; left > 0; --left) {
            require(part < recipe.parts.size(), "a block lacks a sublayer");
            const Shared<Sublayer> sublayer = recipe.required<Sublayer>(part++);
            require(sublayer->width() == width_, "a sublayer is not as wide as its stack");
            work_ += sublayer->work() / double(blocks_);
            if (const auto* attention = dynamic_cast<const SelfAttention*>(sublayer.get())) {
                for (const Step::Kind kind : {Step::project, Step::attend, Step::close})
                    steps_.push_back({kind, sublayer});
                widest_attention_ = greater(widest_attention_, attention->inner_width());
            } else {
                steps_.push_back({Step::feed_forward, sublayer});
            }
        }
    }
    steps_.push_back({Step::end});

    const Matrix* following = nullptr;
    for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
        step->following = following;
        if (step->sublayer) following = step->sublayer->first_matrix();
        if (step->kind == Step::attend && !last_attend_) last_attend_ = &*step;
    }
}

void Stack::run(const Call& call) const {
    const Batch batch(call, embedding_width_, width_);
    require(batch.states.size() <= 1 || Index(batch.states.size()) == blocks_ + 1, "expected a state for each block");
    for (const Step& step : steps_)
        if (step.kind == Step::attend) check_positions(step.attention(), batch);

    const Index texts = Index(batch.texts.size());
    Index left = 0;
    for (const Text& text : batch.texts) left += text.rows();
    const double zeros = double(texts * batch.slots - left) * double(width_) * double(batch.states.size());
    for_each_index(texts, threads_for(16 * zeros), [&](Index sample) {
        for (const View& state : batch.states)
            for (Index slot = 0; slot < batch.slots; ++slot)
                if (!batch.is_shown(sample, slot)) std::fill_n(state.at<float>(sample, slot), width_, 0.0f);
    });

    const Index most_rows = kGroupRows * threads_for(double(left) * work_);
    for (Span group{0, 0}; group.end < texts; group.begin = group.end) {
        const Index goal = left - left / ceil_div(left, most_rows);
        while (left > goal) left -= batch.texts[group.end++].rows();
        Pass(*this, batch, group).run();
    }
}

}  // namespace headwise
