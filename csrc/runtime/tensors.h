// PyTorch's tensors as Views, through two of its C interfaces, so that the core does not link against it.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/fields.h"

namespace headwise {

// `find` gives the address of a function in PyTorch's library, by name.
void use_torch(nanobind::type_object tensor_type, nanobind::callable find);

// Through DLPack. PyTorch takes this for a write, and clears the storage's copy-on-write flag.
View view_of(nanobind::handle tensor);
// Through the stable ABI, which can ask to read only.
Weight weight_of(nanobind::handle tensor);

}  // namespace headwise
