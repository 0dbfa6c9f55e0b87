#pragma once

#include <vector>

#include "frontend/kernel_list.h"
#include "frontend/op_def.h"

namespace gatherops {

std::vector<OpDef> lookup_calls();
void lookup_kernels(KernelList& list);

}  // namespace gatherops
