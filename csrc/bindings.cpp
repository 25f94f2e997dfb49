// The Python module headwise._core. Tensors arrive as DLPack capsules, so it does not link against PyTorch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "checks.h"
#include "mask.h"
#include "request.h"
#include "threads.h"

namespace nb = nanobind;
using namespace headwise;

namespace {

using Arrays = std::vector<std::optional<nb::ndarray<nb::device::cpu>>>;

Type type_of(nb::dlpack::dtype dtype) {
    using Code = nb::dlpack::dtype_code;
    const auto is = [&](Code code, int bits) {
        return dtype.code == std::uint8_t(code) && dtype.bits == bits && dtype.lanes == 1;
    };
    if (is(Code::Float, 32)) return Type::float32;
    if (is(Code::Bfloat, 16)) return Type::bfloat16;
    if (is(Code::Float, 16)) return Type::float16;
    if (is(Code::Int, 64)) return Type::int64;
    require(is(Code::Bool, 8), "an array has a dtype that the core does not take");
    return Type::boolean;
}

std::vector<View> views(const Arrays& arrays) {
    std::vector<View> result(arrays.size());
    for (std::size_t i = 0; i < arrays.size(); ++i) {
        if (!arrays[i]) continue;
        const auto& array = *arrays[i];
        require(array.ndim() <= 4, "an array has more than four axes");
        require(array.data() || array.size() == 0, "a tensor has no memory behind it");
        View& view = result[i] = {array.data(), true, type_of(array.dtype()), int(array.ndim())};
        for (int axis = 0; axis < view.rank; ++axis) {
            view.shape[axis] = Index(array.shape(axis));
            view.stride[axis] = view.shape[axis] == 1 ? 0 : array.stride(axis);
        }
    }
    return result;
}

void run(int task, const Arrays& inputs, std::vector<Index> mask_program, const Arrays& mask_operands, Index offset,
         double scale, double softcap, double dropout, std::uint64_t seed, const Arrays& arrays) {
    const Request request{
        Task(task), views(inputs), std::move(mask_program), views(mask_operands), offset, scale, softcap, dropout,
        seed,       views(arrays)};
    const nb::gil_scoped_release released;
    execute(request);
}

}  // namespace

NB_MODULE(_core, module) {
    module.def("run", run, nb::arg("task"), nb::arg("inputs").noconvert(), nb::arg("mask_program"),
               nb::arg("mask_operands").noconvert(), nb::arg("offset"), nb::arg("scale"), nb::arg("softcap"),
               nb::arg("dropout"), nb::arg("seed"), nb::arg("arrays").noconvert());
    module.def("borrow_threads", borrow_threads);
    module.def("instruction_sets", instruction_sets);
    module.def("select_instruction_set", select_instruction_set);
    module.def("instruction_set", [] { return selected_kernels().name; });
    module.def(
        "multiply_adds", [](Index rounds) { return selected_kernels().multiply_adds(rounds); },
        nb::call_guard<nb::gil_scoped_release>());
}
