// A hash that changes when a model does, cheap enough to take before every call. In Python it would cost as much as a
// tenth of a short sentence's pass.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <cstring>
#include <vector>

#include "runtime/problem.h"

namespace headwise {

// Of which objects the `tables` (dicts) hold, and of each tensor's memory, layout, version and a few values. The
// values catch the writes that PyTorch does not count. The caller keeps the objects alive, so no address is reused.
template <View (*view_of)(PyObject*)>
std::uint64_t fingerprint(const nanobind::tuple& tables, const nanobind::tuple& tensors) {
    std::uint64_t hash = 0;
    const auto mix = [&](std::uint64_t word) { hash = ((hash << 23 | hash >> 41) ^ word) * 0x9e3779b97f4a7c15u + 1; };
    for (const nanobind::handle table : tables) {
        PyObject *key, *value;
        for (Py_ssize_t place = 0; PyDict_Next(table.ptr(), &place, &key, &value);) mix(std::uintptr_t(value));
        mix(0);
    }

    constexpr Index in_matrix = 8, in_vector = 2;  // values read, evenly along the diagonal
    static PyObject* const version_name = PyUnicode_InternFromString("_version");
    std::vector<View> views;
    views.reserve(tensors.size());
    for (const nanobind::handle tensor : tensors) {
        try {
            views.push_back(view_of(tensor.ptr()));
        } catch (const std::exception&) {
            return hash;  // nothing is packed while any tensor is out of the core's reach
        }
        const auto version = nanobind::steal(PyObject_GetAttr(tensor.ptr(), version_name));
        if (version)
            mix(PyLong_AsSsize_t(version.ptr()));
        else
            PyErr_Clear();  // inference mode's tensors have none
    }
    // In a loop of their own, the reads wait for memory together.
    for (const View& view : views) {
        mix(std::uintptr_t(view.data));
        bool has_values = view.type == Type::float32;
        for (int axis = 0; axis < view.rank; ++axis) {
            mix(view.shape[axis] ^ view.stride[axis] << 32);
            has_values &= view.shape[axis] > 0;
        }
        const bool is_matrix = view.rank > 1;
        for (Index sample = 0; has_values && sample < (is_matrix ? in_matrix : in_vector); ++sample) {
            Index offset = 0;
            for (int axis = 0; axis < view.rank; ++axis) {
                const Index reach = sample * (view.shape[axis] - 1);
                offset += (is_matrix ? reach / (in_matrix - 1) : reach / (in_vector - 1)) * view.stride[axis];
            }
            std::uint32_t bits;
            std::memcpy(&bits, static_cast<const char*>(view.data) + offset * Index{sizeof bits}, sizeof bits);
            mix(bits);
        }
    }
    return hash;
}

}  // namespace headwise
