// The Python module headwise._core.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "model/layer.h"
#include "model/stack.h"
#include "runtime/digest.h"
#include "runtime/fingerprint.h"
#include "runtime/mersenne.h"
#include "runtime/request.h"
#include "runtime/tensors.h"

namespace nb = nanobind;
using namespace headwise;

namespace {

// Something built, as Python holds it. Only a cache is not const.
template <class T>
struct Handle {
    std::shared_ptr<T> built;
};

// Python's values as C++'s. The caller's tuples keep the tensors alive while the core reads them.
struct Reader {
    static void read(nb::handle from, View& to) { to = from.is_none() ? View{} : view_of(from); }
    static void read(nb::handle from, Weight& to) { to = from.is_none() ? Weight{} : weight_of(from); }

    template <class T>
    static void read(nb::handle from, std::shared_ptr<T>& to) {
        static PyObject* const name = PyUnicode_InternFromString("native");
        to = nb::cast<const Handle<T>&>(nb::getattr(from, name)).built;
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

// The class `name`, which is built from a Spec.
template <class T, class Spec>
nb::class_<Handle<T>> bind(nb::module_& module, const char* name) {
    return nb::class_<Handle<T>>(module, name).def("__init__", [](Handle<T>* handle, nb::handle given) {
        const auto spec = read<Spec>(given);
        const nb::gil_scoped_release released;
        new (handle) Handle<T>{std::make_shared<T>(spec)};
    });
}

// A method that takes a struct, and lets other threads run.
template <class T, class Call>
auto released(void (T::*method)(const Call&) const) {
    return [method](const Handle<const T>& handle, nb::handle given) {
        const auto call = read<Call>(given);
        const nb::gil_scoped_release released;
        (*handle.built.*method)(call);
    };
}

// These hold the GIL, so several threads may copy or read one cache.
void bind_cache(nb::module_& module) {
    using Held = const Handle<Cache>&;
    bind<Cache, CacheSpec>(module, "Cache")
        .def("slots", [](Held cache) { return cache.built->lease()->slots(); })
        .def("bytes", [](Held cache) { return cache.built->lease()->bytes(); })
        .def("crop", [](Held cache, Index slots) { cache.built->lease()->crop(slots); })
        .def("append", [](Held cache, nb::handle dense) { cache.built->lease()->append(read<CacheSlots>(dense)); })
        .def("read", [](Held cache, nb::handle dense) { cache.built->lease()->read(read<CacheSlots>(dense)); })
        .def("share", [](Held cache, nb::handle other, const std::vector<Index>& texts) {
            cache.built->lease()->share(*read<std::shared_ptr<Cache>>(other)->lease(), texts);
        });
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
    use_interrupts([] {
        const nb::gil_scoped_acquire held;
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
    });
    bind<const Matrix, MatrixSpec>(module, "Matrix")
        .def("unpack", released(&Matrix::unpack))
        .def("look_up", released(&Matrix::look_up))
        .def("bytes", [](const Handle<const Matrix>& handle) { return handle.built->bytes(); });
    bind<const Projection, ProjectionSpec>(module, "Projection").def("run", released(&Projection::run));
    bind<const FeedForward, FeedForwardSpec>(module, "FeedForward").def("run", released(&FeedForward::run));
    bind<const Layer, LayerSpec>(module, "Layer").def("run", released(&Layer::run));
    bind<const Stack, StackSpec>(module, "Stack")
        .def("run", released(&Stack::run))
        .def("project_source", released(&Stack::project_source));
    bind_cache(module);
    module.def("run", attend);
    module.def("fingerprint", fingerprint);
    module.def("has_attributes", has_attributes);
    module.def("digest", [](nb::handle tensor) {
        const Weight weight = weight_of(tensor);
        const nb::gil_scoped_release released;
        return digest(weight);
    });
    module.def("draw_words", [](nb::handle state, nb::handle out) { draw_words(view_of(state), view_of(out)); });
    module.def("use_torch", use_torch);
    module.def("instruction_sets", instruction_sets);
    module.def("select_instruction_set", select_instruction_set);
    module.def("instruction_set", [] { return selected_kernels().name; });
    module.def("projection_instruction_set", [](bool wants_dot) { return selected_linear_kernels(wants_dot).name; });
    module.def(
        "multiply_adds", [](Index rounds) { return selected_kernels().multiply_adds(rounds); },
        nb::call_guard<nb::gil_scoped_release>());
}
