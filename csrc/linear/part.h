// The entry point for packed weights. A part is built once and never changes, so any number of threads may run it.
#pragma once

#include <memory>
#include <vector>

#include "linear/matrix.h"
#include "runtime/checks.h"

namespace headwise {

class Part;
template <class T>
using Shared = std::shared_ptr<const T>;

// What each kind of part expects in these is written at its class.
struct Recipe {
    std::vector<double> numbers;
    std::vector<View> arrays;
    std::vector<Shared<Part>> parts;

    void expect_counts(std::size_t number_count, std::size_t array_count, std::size_t part_count) const {
        require(numbers.size() == number_count && arrays.size() == array_count && parts.size() == part_count,
                "a recipe has the wrong length");
    }

    template <class T>
    Shared<T> optional(std::size_t index) const {
        Shared<T> part = std::dynamic_pointer_cast<const T>(parts[index]);
        require(part || !parts[index], "a part is of the wrong kind");
        return part;
    }

    template <class T>
    Shared<T> required(std::size_t index) const {
        require(parts[index] != nullptr, "a part is missing");
        return optional<T>(index);
    }
};

struct Call {
    std::vector<Index> numbers;
    std::vector<View> inputs, outputs;
};

class Part {
public:
    enum Kind { projection, norm, feed_forward, self_attention, stack };

    virtual ~Part() = default;
    virtual void run(const Call&) const { require(false, "this part runs only within a stack"); }
    virtual Index bytes() const { return 0; }  // of packed weights that it holds itself
};

Shared<Part> build_part(int kind, const Recipe& recipe);

// Those of the selected instruction set, with its dot instruction where that is wanted and present.
const LinearKernels& selected_linear_kernels(bool wants_dot = true);

}  // namespace headwise
