// The Python module headwise._core. It reads tensors through DLPack's C interface, and so does not link against
// PyTorch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "attention/mask.h"
#include "linear/part.h"
#include "runtime/checks.h"
#include "runtime/fingerprint.h"
#include "runtime/request.h"
#include "runtime/threads.h"

namespace nb = nanobind;
using namespace headwise;

namespace {

// The start of DLPackExchangeAPI, whose layout is fixed for version 1.
struct Exchange {
    std::uint32_t major, minor;
    const void* unused[4];
    int (*describe)(void* tensor, nb::dlpack::dltensor* description);
};

PyTypeObject* tensor_type = nullptr;
const Exchange* exchange = nullptr;

void use_tensor_type(nb::type_object type) {
    const auto* found =
        static_cast<const Exchange*>(nb::cast<nb::capsule>(type.attr("__dlpack_c_exchange_api__")).data());
    if (found->major != 1 || !found->describe) throw nb::import_error("this PyTorch has no DLPack 1 interface");
    tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr()), exchange = found;
}

Type type_of(nb::dlpack::dtype dtype) {
    using Code = nb::dlpack::dtype_code;
    const auto is = [&](Code code, int bits) {
        return dtype.code == std::uint8_t(code) && dtype.bits == bits && dtype.lanes == 1;
    };
    if (is(Code::Float, 32)) return Type::float32;
    if (is(Code::Bfloat, 16)) return Type::bfloat16;
    if (is(Code::Float, 16)) return Type::float16;
    if (is(Code::Int, 64)) return Type::int64;
    if (is(Code::Int, 8)) return Type::int8;
    require(is(Code::Bool, 8), "an array has a dtype that the core does not take");
    return Type::boolean;
}

View view_of(PyObject* tensor) {
    require(tensor_type && PyObject_TypeCheck(tensor, tensor_type), "expected a tensor or None");
    nb::dlpack::dltensor array;
    if (exchange->describe(tensor, &array) != 0) throw nb::python_error();
    require(array.device.device_type == nb::device::cpu::value, "a tensor is not on the CPU");
    require(array.ndim <= 4, "an array has more than four axes");
    View view{array.data ? static_cast<char*>(array.data) + array.byte_offset : nullptr, true, type_of(array.dtype),
              array.ndim};
    bool is_empty = false;
    for (int axis = 0; axis < view.rank; ++axis) {
        view.shape[axis] = array.shape[axis];
        view.stride[axis] = view.shape[axis] == 1 ? 0 : array.strides[axis];
        is_empty |= view.shape[axis] == 0;
    }
    // A view of freed storage, as FSDP leaves them, points at its own offset. Only low addresses need the question.
    const auto address = std::uintptr_t(view.data);
    const bool is_freed =
        address < std::uintptr_t{1} << 40 &&
        address == nb::cast<std::uintptr_t>(nb::handle(tensor).attr("storage_offset")()) * (array.dtype.bits / 8);
    require((view.data && !is_freed) || is_empty, "a tensor has no memory behind it");
    return view;
}

// A tuple cannot lose a tensor while the core reads it.
std::vector<View> views(const nb::tuple& tensors) {
    std::vector<View> result;
    result.reserve(tensors.size());
    for (const nb::handle tensor : tensors) result.push_back(tensor.is_none() ? View{} : view_of(tensor.ptr()));
    return result;
}

void run(int task, const nb::tuple& inputs, std::vector<Index> mask_program, const nb::tuple& mask_operands,
         Index offset, double scale, double softcap, double dropout, std::uint64_t seed, const nb::tuple& arrays) {
    const Request request{
        Task(task), views(inputs), std::move(mask_program), views(mask_operands), offset, scale, softcap, dropout,
        seed,       views(arrays)};
    const nb::gil_scoped_release released;
    execute(request);
}

struct Handle {
    Shared<Part> part;
};

Handle build(int kind, std::vector<double> numbers, const nb::tuple& arrays, const nb::tuple& parts) {
    Recipe recipe{std::move(numbers), views(arrays), {}};
    for (const nb::handle part : parts) recipe.parts.push_back(part.is_none() ? nullptr : nb::cast<Handle>(part).part);
    const nb::gil_scoped_release released;
    return {build_part(kind, recipe)};
}

void run_part(const Handle& handle, std::vector<Index> numbers, const nb::tuple& inputs, const nb::tuple& outputs) {
    const Call call{std::move(numbers), views(inputs), views(outputs)};
    const nb::gil_scoped_release released;
    handle.part->run(call);
}

}  // namespace

NB_MODULE(_core, module) {
    nb::set_leak_warnings(false);  // models often outlive the interpreter
    nb::class_<Handle>(module, "Part").def("run", run_part).def("bytes", [](const Handle& handle) {
        return handle.part->bytes();
    });
    module.def("build", build);
    module.def("fingerprint", fingerprint<view_of>);
    module.def("projection_instruction_set", [](bool wants_dot) { return selected_linear_kernels(wants_dot).name; });
    module.def("run", run);
    module.def("use_tensor_type", use_tensor_type);
    module.def("borrow_threads", borrow_threads);
    module.def("instruction_sets", instruction_sets);
    module.def("select_instruction_set", select_instruction_set);
    module.def("instruction_set", [] { return selected_kernels().name; });
    module.def(
        "multiply_adds", [](Index rounds) { return selected_kernels().multiply_adds(rounds); },
        nb::call_guard<nb::gil_scoped_release>());
}
