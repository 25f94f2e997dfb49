// Built once for each instruction set, with and without its dot instruction. HEADWISE_ISA names the namespace.
#include "linear/project.h"

namespace headwise::HEADWISE_ISA {

extern const LinearKernels linear_kernels;
const LinearKernels linear_kernels = {
    HW_NAME(HEADWISE_ISA), kLanes, kPanelWidth, kSaturates, project, normalize, add_row, rotate};

}  // namespace headwise::HEADWISE_ISA
