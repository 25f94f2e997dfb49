// A hash that changes when a model's modules do, cheap enough to take before every call. In Python it would cost as
// much as a tenth of a short sentence's pass.
#pragma once

#include "runtime/checks.h"
#include "runtime/tensors.h"

namespace headwise {

// Of which objects the `tables` (dicts) hold, the class of each of `objects`, and where each weight lies and in what
// shape. The caller keeps the objects alive, so no address is reused.
inline std::uint64_t fingerprint(const nanobind::tuple& tables, const nanobind::tuple& objects,
                                 const nanobind::tuple& weights) {
    std::uint64_t hash = 0;
    const auto mix = [&](std::uint64_t word) { hash = ((hash << 23 | hash >> 41) ^ word) * 0x9e3779b97f4a7c15u + 1; };
    for (const nanobind::handle table : tables) {
#if PY_VERSION_HEX < 0x030C0000  // later versions deprecate this count of a dict's changes
        require(PyDict_Check(table.ptr()), "expected a dict");
        mix(reinterpret_cast<PyDictObject*>(table.ptr())->ma_version_tag);
#else
        PyObject *key, *value;
        for (Py_ssize_t place = 0; PyDict_Next(table.ptr(), &place, &key, &value);) mix(std::uintptr_t(value));
        mix(0);
#endif
    }
    for (const nanobind::handle object : objects) mix(std::uintptr_t(Py_TYPE(object.ptr())));
    try {
        for (const nanobind::handle tensor : weights) {
            const Weight weight = weight_of(tensor);
            mix(std::uintptr_t(Py_TYPE(tensor.ptr()))), mix(std::uintptr_t(weight.data)), mix(int(weight.type));
            for (int axis = 0; axis < weight.rank; ++axis) mix(weight.shape[axis] ^ weight.stride[axis] << 32);
        }
    } catch (const std::invalid_argument&) {
        // Nothing is packed while the core cannot read a weight, so those after it do not matter.
    }
    return hash;
}

// Whether each owner's attribute of that name still equals its value. One that is missing counts as None.
inline bool has_attributes(const nanobind::tuple& owners, const nanobind::tuple& names, const nanobind::tuple& values) {
    require(owners.size() == names.size() && names.size() == values.size(), "expected a name and a value for each");
    for (std::size_t i = 0; i < owners.size(); ++i) {
        const nanobind::object found = nanobind::getattr(owners[i], names[i], nanobind::none());
        if (!found.is(values[i]) && !found.equal(values[i])) return false;
    }
    return true;
}

}  // namespace headwise
