// The core trusts no caller: every shape that a kernel relies on is checked before it runs.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "runtime/problem.h"

namespace headwise {

inline void require(bool holds, const char* otherwise) {
    if (!holds) throw std::invalid_argument(otherwise);
}

inline void expect_shape(const View& view, const char* name, bool right_type, std::initializer_list<Index> shape,
                         bool broadcasts) {
    bool fits = view.given && right_type && view.rank == int(shape.size());
    const Index* size = view.shape;
    for (const Index wanted : shape) {
        fits = fits && (*size == wanted || (broadcasts && *size == 1));
        ++size;
    }
    if (!fits) throw std::invalid_argument(std::string(name) + " is missing, or has the wrong shape or type");
}

inline void expect(const View& view, const char* name, Type type, std::initializer_list<Index> shape) {
    expect_shape(view, name, view.type == type, shape, false);
}

inline void expect_broadcast(const View& view, const char* name, Type type, std::initializer_list<Index> shape) {
    expect_shape(view, name, view.type == type, shape, true);
}

inline void require_rows(const View& array) {
    const int last = array.rank - 1;
    require(array.stride[last] == 1 || array.shape[last] <= 1 || !array.data, "an array's rows are not contiguous");
}

// A mask or a bias of [Q, K] stands for [1, 1, Q, K].
inline View with_four_axes(const View& view) {
    if (view.rank != 2) return view;
    return {view.data,
            view.given,
            view.type,
            4,
            {1, 1, view.shape[0], view.shape[1]},
            {0, 0, view.stride[0], view.stride[1]}};
}

inline void expect_floats(const View& view, const char* name, std::initializer_list<Index> shape,
                          bool broadcasts = false) {
    expect_shape(view, name, view.type <= Type::float16, shape, broadcasts);
}

}  // namespace headwise
