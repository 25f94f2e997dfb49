// How a struct or an enum names its members, so that one function can fill any of them from Python.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "runtime/problem.h"

// In a struct: lists the fields that Python gives, under the same names and in the same order.
#define HW_FIELDS(...)                                       \
    static constexpr const char* kFieldNames = #__VA_ARGS__; \
    template <class Visit>                                   \
    void fields(Visit visit) {                               \
        visit(__VA_ARGS__);                                  \
    }

// An enum whose values Python gives by name.
#define HW_ENUM(Name, ...)           \
    enum class Name { __VA_ARGS__ }; \
    constexpr const char* value_names(Name) { return #__VA_ARGS__; }

namespace headwise {

// A model's weight. Unlike a View, it is read in a way that PyTorch does not take for a write.
struct Weight : View {};

// The names that one of the macros has listed.
std::vector<std::string> split_names(const char* names);
int index_of_name(const std::vector<std::string>& names, const std::string& name);

template <class Enum>
Enum enum_named(const std::string& name) {
    static const std::vector<std::string> names = split_names(value_names(Enum{}));
    return Enum(index_of_name(names, name));
}

}  // namespace headwise
