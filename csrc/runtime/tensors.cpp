#include "runtime/tensors.h"

#include <nanobind/ndarray.h>

#include <algorithm>

#include "runtime/checks.h"
#include "runtime/threads.h"

namespace nb = nanobind;

namespace headwise {
namespace {

// The start of DLPackExchangeAPI, whose layout is fixed for version 1.
struct Exchange {
    std::uint32_t major, minor;
    const void* unused[4];
    int (*describe)(void* tensor, nb::dlpack::dltensor* description);
};

constexpr const char* kTypeNames[] = {"float32", "bfloat16", "float16", "int64",
                                      "bool",    "int8",     "uint8"};  // as in Type

// A getter of the stable ABI. It takes the address of an at::Tensor, which is one pointer to a TensorImpl.
template <class Result>
struct Getter {
    std::int32_t (*function)(const std::uintptr_t* tensor, Result* result);

    Result operator()(std::uintptr_t tensor) const {
        Result result{};
        require(function(&tensor, &result) == 0, "PyTorch cannot describe a weight");
        return result;
    }
};

struct {
    PyTypeObject* tensor_type;
    const Exchange* exchange;
    Getter<std::int32_t> layout, device_type, dtype;
    Getter<Index> rank;
    Getter<const Index*> shape, strides;
    Getter<void*> data;
    std::int32_t strided, cpu;
    std::int32_t dtypes[std::size(kTypeNames)];
} torch;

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
    if (is(Code::UInt, 8)) return Type::uint8;
    require(is(Code::Bool, 8), "an array has a dtype that the core does not take");
    return Type::boolean;
}

void require_tensor(nb::handle tensor) {
    require(torch.tensor_type && PyObject_TypeCheck(tensor.ptr(), torch.tensor_type), "expected a tensor or None");
}

View checked_view(nb::handle tensor, void* data, Type type, Index rank, const Index* shape, const Index* strides) {
    require(rank <= 4, "an array has more than four axes");
    View view{data, true, type, int(rank)};
    bool is_empty = false;
    for (int axis = 0; axis < view.rank; ++axis) {
        view.shape[axis] = shape[axis];
        view.stride[axis] = shape[axis] == 1 ? 0 : strides[axis];
        is_empty |= shape[axis] == 0;
    }
    // A view of freed storage, as FSDP leaves them, points at its own offset. Only low addresses need the question.
    const auto address = std::uintptr_t(data);
    const bool is_freed = address < std::uintptr_t{1} << 40 &&
                          address == nb::cast<std::uintptr_t>(tensor.attr("storage_offset")()) * bytes_of(type);
    require((data && !is_freed) || is_empty, "a tensor has no memory behind it");
    return view;
}

}  // namespace

void use_torch(nb::type_object tensor_type, nb::callable find) {
    const auto* exchange =
        static_cast<const Exchange*>(nb::cast<nb::capsule>(tensor_type.attr("__dlpack_c_exchange_api__")).data());
    if (exchange->major != 1 || !exchange->describe) throw nb::import_error("this PyTorch has no DLPack 1 interface");
    const auto address = [&](const char* name) { return nb::cast<std::uintptr_t>(find(name)); };
    const auto bind = [&](auto& getter, const char* name) {
        getter.function = reinterpret_cast<decltype(getter.function)>(address(name));
    };
    const auto constant = [&](const char* name) { return reinterpret_cast<std::int32_t (*)()>(address(name))(); };
    bind(torch.layout, "aoti_torch_get_layout"), torch.strided = constant("aoti_torch_layout_strided");
    bind(torch.device_type, "aoti_torch_get_device_type"), torch.cpu = constant("aoti_torch_device_type_cpu");
    bind(torch.dtype, "aoti_torch_get_dtype");
    for (std::size_t i = 0; i < std::size(kTypeNames); ++i)
        torch.dtypes[i] = constant(("aoti_torch_dtype_" + std::string(kTypeNames[i])).c_str());
    bind(torch.rank, "aoti_torch_get_dim"), bind(torch.shape, "aoti_torch_get_sizes");
    bind(torch.strides, "aoti_torch_get_strides"), bind(torch.data, "torch_get_const_data_ptr");
    borrow_threads(address("torch_parallel_for"), address("torch_get_num_threads"));
    torch.exchange = exchange, torch.tensor_type = reinterpret_cast<PyTypeObject*>(tensor_type.release().ptr());
}

View view_of(nb::handle tensor) {
    require_tensor(tensor);
    nb::dlpack::dltensor array;
    if (torch.exchange->describe(tensor.ptr(), &array) != 0) throw nb::python_error();
    require(array.device.device_type == nb::device::cpu::value, "a tensor is not on the CPU");
    void* data = array.data ? static_cast<char*>(array.data) + array.byte_offset : nullptr;
    return checked_view(tensor, data, type_of(array.dtype), array.ndim, array.shape, array.strides);
}

Weight weight_of(nb::handle tensor) {
    require_tensor(tensor);
    static PyObject* const name = PyUnicode_InternFromString("_cdata");
    const auto impl = nb::cast<std::uintptr_t>(nb::getattr(tensor, name));
    require(torch.layout(impl) == torch.strided && torch.device_type(impl) == torch.cpu,
            "a weight is not a dense tensor on the CPU");
    const auto* found = std::find(std::begin(torch.dtypes), std::end(torch.dtypes), torch.dtype(impl));
    require(found != std::end(torch.dtypes), "a weight has a dtype that the core does not take");
    const Type type = Type(found - torch.dtypes);
    return {checked_view(tensor, torch.data(impl), type, torch.rank(impl), torch.shape(impl), torch.strides(impl))};
}

}  // namespace headwise
