#pragma once

#include <string_view>
#include <vector>

#include "frontend/op_def.h"

/// Every folder in src/ops. Its definition.cc has `NAME_calls` and `NAME_kernels`, and its cases.cc
/// has `conformance::NAME_suites`.
#define GATHEROPS_FOR_EACH_OPERATOR(X) \
  X(deform_attn) X(attention) X(rope) X(sparse) X(boxes) X(points)

namespace gatherops {

class KernelList;

#define GATHEROPS_DECLARE_OPERATOR(name) \
  std::vector<OpDef> name##_calls();     \
  void name##_kernels(KernelList& list);
GATHEROPS_FOR_EACH_OPERATOR(GATHEROPS_DECLARE_OPERATOR)
#undef GATHEROPS_DECLARE_OPERATOR

/// The calls of every operator. They live for ever.
const std::vector<OpDef>& all_calls();

}  // namespace gatherops
