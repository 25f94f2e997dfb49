// The core's one entry point, free of Python so that a plain program can drive it too.
#pragma once

#include <string>
#include <vector>

#include "runtime/problem.h"

namespace headwise {

enum class Task { forward, backward, stats, dropout_mask };

struct Request {
    Task task;
    std::vector<View> inputs;  // q, k, v, bias, alibi, sinks, weight, offsets
    std::vector<Index> mask_program;
    std::vector<View> mask_operands;
    Index offset;
    double scale, softcap, dropout;
    std::uint64_t seed;
    std::vector<View> arrays;  // the fields of the task's struct in problem.h, in order
};

void execute(const Request& request);

// Those that this processor can run, the fastest first.
std::vector<std::string> instruction_sets();
void select_instruction_set(const std::string& name);
const Kernels& selected_kernels();

}  // namespace headwise
