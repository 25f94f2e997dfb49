// The Python module headwise._core.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "model/stack.h"
#include "runtime/digest.h"
#include "runtime/fingerprint.h"
#include "runtime/request.h"
#include "runtime/tensors.h"

namespace nb = nanobind;
using namespace headwise;

namespace {

// Something built, as Python holds it.
template <class T>
struct Handle {
    Shared<T> built;
};

// Python's values as C++'s. The caller's tuples keep the tensors alive while the core reads them.
struct Reader {
    static void read(nb::handle from, View& to) { to = from.is_none() ? View{} : view_of(from); }
    static void read(nb::handle from, Weight& to) { to = from.is_none() ? Weight{} : weight_of(from); }

    static void read(nb::handle from, Shared<Projection>& to) {
        to = nb::cast<const Handle<Projection>&>(from.attr("native")).built;
    }

    template <class T>
    static void read(nb::handle from, std::optional<T>& to) {
        if (!from.is_none()) read(from, to.emplace());
    }

    template <class T>
    static void read(nb::handle from, std::vector<T>& to) {
        to.reserve(nb::len(from));
        for (const nb::handle item : nb::cast<nb::tuple>(from, false)) read(item, to.emplace_back());
    }

    template <class T>
    static void read(nb::handle from, T& to) {
        if constexpr (std::is_enum_v<T>) {
            to = enum_named<T>(nb::cast<std::string>(from));
        } else if constexpr (std::is_arithmetic_v<T>) {
            if (!nb::try_cast(from, to)) throw nb::type_error("a number has the wrong type, or is out of range");
        } else {
            // A named tuple must have just the struct's fields. That is checked once for its class.
            static PyObject* checked = nullptr;
            if (from.type().ptr() != checked) {
                const auto names = nb::cast<std::vector<std::string>>(from.attr("_fields"));
                if (!PyTuple_Check(from.ptr()) || names != split_names(T::kFieldNames))
                    throw nb::type_error((std::string("expected a named tuple of ") + T::kFieldNames).c_str());
                checked = from.type().inc_ref().ptr();
            }
            std::size_t index = 0;
            to.fields([&](auto&... fields) { (read(from[index++], fields), ...); });
        }
    }
};

template <class T>
T read(nb::handle from) {
    T to{};
    Reader::read(from, to);
    return to;
}

// The class `name`, which is built from a Spec and runs a Call.
template <class T, class Spec, class Call>
nb::class_<Handle<T>> bind(nb::module_& module, const char* name) {
    const auto build = [](Handle<T>* handle, nb::handle given) {
        const auto spec = read<Spec>(given);
        const nb::gil_scoped_release released;
        new (handle) Handle<T>{std::make_shared<const T>(spec)};
    };
    const auto run = [](const Handle<T>& handle, nb::handle given) {
        const auto call = read<Call>(given);
        const nb::gil_scoped_release released;
        handle.built->run(call);
    };
    return nb::class_<Handle<T>>(module, name).def("__init__", build).def("run", run);
}

void attend(int task, const nb::tuple& inputs, std::vector<Index> mask_program, const nb::tuple& mask_operands,
            Index offset, double scale, double softcap, double dropout, std::uint64_t seed, const nb::tuple& arrays) {
    const auto views = read<std::vector<View>>;
    const Request request{
        Task(task), views(inputs), std::move(mask_program), views(mask_operands), offset, scale, softcap, dropout,
        seed,       views(arrays)};
    const nb::gil_scoped_release released;
    execute(request);
}

}  // namespace

NB_MODULE(_core, module) {
    nb::set_leak_warnings(false);  // models often outlive the interpreter
    bind<Projection, ProjectionSpec, ProjectionCall>(module, "Projection")
        .def("bytes", [](const Handle<Projection>& handle) { return handle.built->bytes(); });
    bind<FeedForward, FeedForwardSpec, FeedForwardCall>(module, "FeedForward");
    bind<Stack, StackSpec, StackCall>(module, "Stack");
    module.def("run", attend);
    module.def("fingerprint", fingerprint);
    module.def("digest", [](nb::handle tensor) {
        const Weight weight = weight_of(tensor);
        const nb::gil_scoped_release released;
        return digest(weight);
    });
    module.def("use_torch", use_torch);
    module.def("instruction_sets", instruction_sets);
    module.def("select_instruction_set", select_instruction_set);
    module.def("instruction_set", [] { return selected_kernels().name; });
    module.def("projection_instruction_set", [](bool wants_dot) { return selected_linear_kernels(wants_dot).name; });
    module.def(
        "multiply_adds", [](Index rounds) { return selected_kernels().multiply_adds(rounds); },
        nb::call_guard<nb::gil_scoped_release>());
}
