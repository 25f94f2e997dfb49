// A whole projection. An item is one panel for one block of rows, so a single row still spreads over all the threads.
#pragma once

#include "linear/tile.h"
#include "runtime/threads.h"

namespace headwise::HEADWISE_ISA {

constexpr Index kMostBlockRows = 144;
// Floats are summed in runs of steps, which keeps their error small and their weights in the cache.
constexpr Index kLongestRun = 512;
constexpr Index kStreamLead = 4096;  // bytes ahead, where weights are read only once

// The panel of one item.
struct Panel {
    const Stretch* stretch;
    Index first_row;  // in its matrix
    const float* bias;

    HW_INLINE Panel(Stretches all, Index item) : stretch(all.first) {
        while (item >= stretch->items.end) ++stretch;
        first_row = (stretch->rows.begin / kPanelWidth + item - stretch->items.begin) * kPanelWidth;
        bias = stretch->bias + (item - stretch->items.begin) * kPanelWidth;
    }
    HW_INLINE void fetch_factors() const {
        const Panels& matrix = *stretch->matrix;
        fetch(bias, kPanelWidth * sizeof(float));
        if (is_integer(matrix.format)) fetch(matrix.scales + first_row, kPanelWidth * sizeof(float));
        if (matrix.format == Format::int8) fetch(matrix.sums + first_row, kPanelWidth * sizeof(std::int32_t));
    }
    HW_INLINE const char* weights() const {
        const Panels& matrix = *stretch->matrix;
        return matrix.weights + first_row * matrix.steps * bytes_in_step(matrix.format);
    }
};

struct ProjectPlan {
    const Product& product;
    Index blocks, threads;
};

class ProjectWorker {
public:
    ProjectWorker(const ProjectPlan& plan, Index thread)
        : plan_(plan),
          p_(plan.product),
          thread_(thread),
          most_rows_(ceil_div(p_.rows, plan.blocks)),
          width_(coded_width(p_.stretches.first->matrix->inputs)) {}

    void operator()(Index item, bool is_last) {
        const Index block = item / p_.stretches.items, index = item % p_.stretches.items;
        const Panel panel(p_.stretches, index), after = panel_after(index, is_last);
        after.fetch_factors();
        const Stretch& stretch = *panel.stretch;
        const Panels& m = *stretch.matrix;
        const Format format = m.format;
        const Span rows{block * p_.rows / plan_.blocks, (block + 1) * p_.rows / plan_.blocks};
        if (block != block_ || stretch.encoding != encoding_) read_rows(rows, m);
        block_ = block, encoding_ = stretch.encoding;

        const Index vectors = ceil_div(lesser(kPanelWidth, m.outputs - panel.first_row), kLanes);
        const Span wanted = overlap(stretch.rows, {panel.first_row, panel.first_row + kPanelWidth});
        // Sums go straight to their place, unless some have none or something is still to be done.
        const bool is_direct = p_.activation == Activation::none && wanted.size() == vectors * kLanes;
        const Index column = stretch.first_column + wanted.begin - stretch.rows.begin;
        const FloatRows out = p_.out.from(rows.begin, column);
        const FloatRows addend = p_.addend.data ? p_.addend.from(rows.begin, column) : FloatRows{};
        const Index runs = is_integer(format) ? 1 : greater(1, ceil_div(m.steps, kLongestRun));
        const Index tiles = ceil_div(rows.size(), tallest_tile(format));

        Tile tile;
        tile.matrix = &m, tile.column = panel.first_row, tile.weights = panel.weights();
        tile.in_stride = in_stride_;
        for (Index run = 0, first = 0; run < runs; ++run, first += tile.steps) {
            const bool is_last_run = run == runs - 1;
            tile.steps = (m.steps - first) / (runs - run);
            tile.bias = run ? kZeros : panel.bias;
            const char* end = tile.weights + tile.steps * vectors * kLanes * bytes_in_step(format);
            const char* next = is_last_run ? after.weights() : end;
            tile.fetch = {tiles > 1 ? std::uintptr_t(next) : std::uintptr_t(tile.weights) + kStreamLead,
                          ceil_div(bytes_in_round(format), tiles)};
            const Index fetched = tile.fetch.pace * (tile.steps / steps_in_round(format));
            for_each_tile(rows.size(), format, [&](Span part) HW_LAMBDA {
                const Index row = part.begin;
                tile.in = in_ + row * tile.in_stride + first * sizeof(float);
                tile.codings = codings_ + row;
                tile.out = is_direct ? out.from(row) : FloatRows{spare_, kPanelWidth}.from(runs > 1 ? row : 0);
                tile.addend = run ? tile.out : is_direct && addend.data ? addend.from(row) : FloatRows{};
                // Another thread has probably read these lines since they were last written.
                for (Index r = row; r < part.end && plan_.threads > 1; ++r)
                    fetch<true>(out[r], wanted.size() * sizeof(float));
                multiply(format, tile, part.size(), vectors);
                if (is_last_run && !is_direct)
                    finish(part.size(), wanted.size(), tile.out.from(0, wanted.begin - panel.first_row),
                           addend.data ? addend.from(row) : addend, out.from(row));
                tile.fetch.next += fetched;
            });
            tile.weights = end;
        }
    }

private:
    void read_rows(Span rows, const Panels& matrix) {
        const Input& in = p_.in;
        if (matrix.format < Format::pairs && !in.norm && !in.is_gated) {
            in_ = reinterpret_cast<const char*>(in[rows.begin]), in_stride_ = in.stride * sizeof(float);
            return;
        }
        in_stride_ = pitch(is_integer(matrix.format) ? coded_bytes(matrix) / sizeof(float) : width_) * sizeof(float);
        if (room_ < most_rows_ * in_stride_) prepared_ = scratch_.take<char>(room_ = most_rows_ * in_stride_);
        in_ = prepared_;
        for (Index row = 0; row < rows.size(); ++row) {
            char* to = prepared_ + row * in_stride_;
            if (is_integer(matrix.format))
                codings_[row] = quantize(prepare(in, rows.begin + row, matrix.inputs, row_), matrix, row_, to);
            else if (matrix.format == Format::pairs)
                round_to_bfloat16(prepare(in, rows.begin + row, matrix.inputs, row_), matrix.inputs, to);
            else
                prepare(in, rows.begin + row, matrix.inputs, reinterpret_cast<float*>(to));
        }
    }

    // The panel that this thread will probably take next.
    Panel panel_after(Index index, bool is_last) const {
        const Stretches following = p_.following;
        if (!is_last || !following.items) return {p_.stretches, (index + 1) % p_.stretches.items};
        return {following, plan_.blocks > 1 ? 0 : thread_ * following.items / plan_.threads};
    }

    void finish(Index height, Index width, FloatRows sums, FloatRows addend, FloatRows out) const {
        with_activation(p_.activation, [&](auto activate) HW_LAMBDA {
            for (Index row = 0; row < height; ++row)
                for_each_vector_of(width, [&](Index i, Index left, int) HW_LAMBDA {
                    const Vec value = activate(read(sums[row] + i, 1, left));
                    write(out[row] + i, 1, left, addend.data ? value + read(addend[row] + i, 1, left) : value);
                });
        });
    }

    const ProjectPlan& plan_;
    const Product& p_;
    const Index thread_, most_rows_, width_;
    Scratch scratch_;
    float* const row_ = scratch_.take(width_);
    float* const spare_ = scratch_.take(most_rows_ * kPanelWidth);
    Coding codings_[kMostBlockRows];
    // The rows of the latest block, as its tiles read them.
    Index block_ = -1, encoding_ = -1, in_stride_ = 0, room_ = 0;
    const char* in_ = nullptr;
    char* prepared_ = nullptr;
};

inline void project(const Product& product) {
    const Index items = product.stretches.items;
    if (product.rows == 0 || items == 0) return;
    const Index cells = cells_in_row(*product.stretches.first->matrix);
    // Reading a cell from memory takes about as long as multiplying by it eight times.
    const Index threads = threads_for(double(greater(product.rows, 8)) * double(cells) * double(items * kPanelWidth));
    const ProjectPlan plan{product, ceil_div(product.rows, kMostBlockRows), threads};
    for_each_in_shares<ProjectWorker>(plan, plan.blocks * items, threads);
}

}  // namespace headwise::HEADWISE_ISA
