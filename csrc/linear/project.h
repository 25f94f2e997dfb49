// A whole projection. An item is one panel for one block of rows, so a single row still spreads over all the threads.
#pragma once

#include "linear/activations.h"
#include "linear/tile.h"
#include "runtime/threads.h"

namespace headwise::HEADWISE_ISA {

constexpr Index kMostBlockRows = 144;
// Floats are summed in runs of steps, which keeps their error small and their weights in the cache.
constexpr Index kLongestRun = 512;
constexpr Index kStreamLead = 4096;  // bytes ahead, where weights are read only once

HW_INLINE Index panels_of(const Matrix& matrix) { return ceil_div(matrix.outputs, kPanelWidth); }
HW_INLINE const Cell* panel_of(const Matrix& matrix, Index panel) {
    return matrix.cells + panel * matrix.steps * kPanelWidth;
}

struct ProjectPlan {
    const Product& product;
    Index panels, blocks, threads;
};

template <class Sum>
class ProjectWorker {
public:
    ProjectWorker(const ProjectPlan& plan, Index thread)
        : plan_(plan),
          p_(plan.product),
          m_(*p_.matrix),
          thread_(thread),
          runs_(kIsInt8 ? 1 : greater(1, ceil_div(m_.steps, kLongestRun))),
          most_rows_(ceil_div(p_.rows, plan.blocks)),
          code_stride_(pitch(ceil_div(padded(m_.inputs), sizeof(Cell))) * sizeof(Cell)),
          codes_(scratch_.take<char>(kIsInt8 ? most_rows_ * code_stride_ : 0)) {}

    void operator()(Index item, bool is_last) {
        const Index block = item / plan_.panels, panel = item % plan_.panels;
        if (block != block_) start_block(block);
        const Index column = panel * kPanelWidth, width = lesser(kPanelWidth, m_.outputs - column);
        const Index vectors = ceil_div(width, kLanes), tiles = ceil_div(rows_.size(), kHeight<Sum>);
        // Sums go straight to their place, unless that lacks room for a vector or something is still to be done.
        const bool is_direct = p_.activation == Activation::none && !p_.multiplies && width % kLanes == 0;
        const FloatRows out = p_.out.from(rows_.begin, column);
        const FloatRows other = p_.other.data ? p_.other.from(rows_.begin, column) : FloatRows{};

        Tile tile;
        tile.matrix = &m_, tile.column = column;
        tile.in_stride = kIsInt8 ? code_stride_ : p_.in.stride * Index(sizeof(float));
        const char* in = kIsInt8 ? codes_ : reinterpret_cast<const char*>(p_.in[rows_.begin]);
        for (Index run = 0, first = 0; run < runs_; ++run, first += tile.steps) {
            const bool is_last_run = run == runs_ - 1;
            tile.steps = (m_.steps - first) / (runs_ - run);
            tile.weights = panel_of(m_, panel) + first * vectors * kLanes;
            tile.bias = run ? kZeros : m_.bias + column;
            const Cell* next = is_last_run ? panel_after(panel, is_last) : tile.weights + tile.steps * vectors * kLanes;
            tile.fetch = {tiles > 1 ? std::uintptr_t(next) : std::uintptr_t(tile.weights) + kStreamLead,
                          ceil_div(kRoundBytes, tiles)};
            const Index low = rows_.size() / tiles, tall_tiles = rows_.size() % tiles;
            for (Index i = 0, row = 0; i < tiles; ++i) {
                const Index height = low + (i < tall_tiles);
                tile.in = in + row * tile.in_stride + first * sizeof(Cell);
                tile.codings = codings_ + row;
                tile.out = is_direct ? out.from(row) : FloatRows{spare_, kPanelWidth}.from(runs_ > 1 ? row : 0);
                tile.addend = run ? tile.out : is_direct && other.data ? other.from(row) : FloatRows{};
                multiply<Sum>(tile, height, vectors);
                if (is_last_run && !is_direct)
                    finish(height, width, tile.out, other.data ? other.from(row) : other, out.from(row));
                tile.fetch.next += tile.fetch.pace * (tile.steps / kRound);
                row += height;
            }
        }
    }

private:
    static constexpr bool kIsInt8 = std::is_same_v<Sum, Words>;
    static constexpr float kZeros[kPanelWidth] = {};

    void start_block(Index block) {
        block_ = block;
        rows_ = {block * p_.rows / plan_.blocks, (block + 1) * p_.rows / plan_.blocks};
        if constexpr (kIsInt8)
            for (Index row = 0; row < rows_.size(); ++row)
                codings_[row] =
                    quantize(p_.in[rows_.begin + row], m_.input_scales, m_.inputs, codes_ + row * code_stride_);
    }

    const Cell* panel_after(Index panel, bool is_last) const {
        if (!is_last || !p_.following) return panel_of(m_, (panel + 1) % plan_.panels);
        return panel_of(*p_.following, plan_.blocks > 1 ? 0 : thread_ * panels_of(*p_.following) / plan_.threads);
    }

    void finish(Index height, Index width, FloatRows sums, FloatRows other, FloatRows out) const {
        with_activation(p_.activation, [&, multiplies = p_.multiplies](auto activate) HW_LAMBDA {
            for (Index row = 0; row < height; ++row)
                for_each_vector_of(width, [&](Index i, Index left, int) HW_LAMBDA {
                    Vec value = activate(load(sums[row] + i));
                    if (other.data) {
                        const Vec operand = read(other[row] + i, 1, left);
                        value = multiplies ? value * operand : value + operand;
                    }
                    write(out[row] + i, 1, left, value);
                });
        });
    }

    const ProjectPlan& plan_;
    const Product& p_;
    const Matrix& m_;
    const Index thread_, runs_, most_rows_, code_stride_;
    Scratch scratch_;
    char* const codes_;
    float* const spare_ = scratch_.take(most_rows_ * kPanelWidth);
    Coding codings_[kMostBlockRows];
    Index block_ = -1;
    Span rows_{};
};

inline void project(const Product& product) {
    const Matrix& matrix = *product.matrix;
    if (product.rows == 0 || product.columns == 0) return;
    // Reading a cell from memory takes about as long as multiplying by it eight times.
    const Index threads =
        threads_for(double(greater(product.rows, 8)) * double(matrix.steps) * double(product.columns));
    const ProjectPlan plan{product, ceil_div(product.columns, kPanelWidth), ceil_div(product.rows, kMostBlockRows),
                           threads};
    const auto run = matrix.is_int8 ? for_each_in_shares<ProjectWorker<Words>, ProjectPlan>
                                    : for_each_in_shares<ProjectWorker<Vec>, ProjectPlan>;
    run(plan, plan.blocks * plan.panels, threads);
}

}  // namespace headwise::HEADWISE_ISA
