#include "linear/projection.h"

#include <algorithm>

namespace headwise {

FlatRows::FlatRows(const View& array, const char* name, Index width) {
    const int last = array.rank - 1;
    bool fits = array.given && array.type == Type::float32 && last >= 0 && array.shape[last] == width;
    bool is_flat = fits && (width <= 1 || array.stride[last] == 1);
    for (int axis = last - 1; axis >= 0; --axis) {
        if (count == 1) stride = array.stride[axis];
        is_flat &= array.shape[axis] == 1 || array.stride[axis] == count * stride;
        count *= array.shape[axis];
    }
    if (!fits || !(is_flat || count * width == 0))
        throw std::invalid_argument(std::string(name) + " must be contiguous float32 rows of width " +
                                    std::to_string(width));
    data = static_cast<float*>(array.data);
    if (width == 0) stride = 0;
}

Projection::Projection(const ProjectionSpec& spec) {
    require(!spec.parts.empty(), "a projection needs at least one part");
    for (const Part& part : spec.parts) {
        const Matrix &matrix = *part.matrix, &first = *spec.parts[0].matrix;
        require(!matrix.is_table(), "a table cannot multiply");
        require(part.start >= 0 && part.start <= part.stop && part.stop <= matrix.panels().outputs,
                "a part lies outside its matrix");
        require(matrix.panels().inputs == first.panels().inputs, "the parts differ in their inputs");
        require(&matrix.kernels() == &first.kernels(), "the parts were packed for different instruction sets");
        add(part);
    }
}

void Projection::add(const Part& part) {
    const Panels& panels = part.matrix->panels();
    const Index width = part.matrix->kernels().panel_width, count = part.stop - part.start;
    // Neighbouring rows of one matrix make one stretch, or the panel between them would be computed twice.
    if (stretches_.empty() || stretches_.back().matrix != &panels || stretches_.back().rows.end != part.start) {
        const auto is_alike = [&](const Shared<Matrix>& other) { return other->reads_inputs_like(*part.matrix); };
        const Index encoding = std::find_if(matrices_.begin(), matrices_.end(), is_alike) - matrices_.begin();
        const Index item = stretches_.empty() ? 0 : stretches_.back().items.end;
        stretches_.push_back({&panels, {part.start, part.start}, {item, item}, outputs_, nullptr, encoding});
        matrices_.push_back(part.matrix), biases_.emplace_back();
    }
    Stretch& stretch = stretches_.back();
    const Index first_panel = stretch.rows.begin / width;
    stretch.rows.end = part.stop;
    stretch.items.end = stretch.items.begin + (stretch.rows.empty() ? 0 : ceil_div(part.stop, width) - first_panel);
    std::vector<float>& bias = biases_.back();
    bias.resize(stretch.items.size() * width);
    const std::vector<float> given = padded_copy(part.bias, "bias", count, 0);
    for (Index i = 0; i < count; ++i) bias[part.start - first_panel * width + i] = given[i];
    stretch.bias = bias.data();
    outputs_ += count;
    work_ += double(count) * double(cells_in_row(panels));
}

void Projection::apply_first(Index columns, Index rows, const Input& in, FloatRows out, Stretches following) const {
    const LinearKernels& kernels = matrices_[0]->kernels();
    Stretches wanted{stretches_.data(), 0};
    for (const Stretch& each : stretches_)
        if (const Index count = lesser(each.rows.size(), columns - each.first_column); count > 0)
            wanted.items =
                each.items.begin + ceil_div(each.rows.begin % kernels.panel_width + count, kernels.panel_width);
    kernels.project({wanted, rows, in, out, Activation::none, {}, following});
}

void Projection::apply_part(Span columns, Index rows, const Input& in, FloatRows out) const {
    const LinearKernels& kernels = matrices_[0]->kernels();
    const Index width = kernels.panel_width, first_panel = columns.begin / width;
    Stretch part = stretches_[0];
    part.rows = columns, part.items = {0, ceil_div(columns.end, width) - first_panel}, part.bias += first_panel * width;
    kernels.project({{&part, part.items.end}, rows, in, out});
}

void Projection::run(const ProjectionCall& call) const {
    const FlatRows in(call.x, "x", inputs()), out(call.out, "out", outputs());
    require(in.count == out.count, "x and out differ in their rows");
    apply(in.count, {in}, out, {}, {}, call.activation);
}

}  // namespace headwise
