// Built once for each instruction set, with and without its dot instruction. HEADWISE_ISA names the namespace.
#include "linear/paged.h"
#include "linear/project.h"

namespace headwise::HEADWISE_ISA {

extern const LinearKernels linear_kernels;
const LinearKernels linear_kernels = {HW_NAME(HEADWISE_ISA),
                                      kLanes,
                                      kPanelWidth,
                                      kSaturates,
                                      prefers_pairs,
                                      project,
                                      attend,
                                      normalize,

                                      read_row,
                                      write_row,
                                      add_row,
                                      clamp,
                                      turn,
                                      rotate};

}  // namespace headwise::HEADWISE_ISA
