#pragma once

#include <functional>
#include <string>
#include <vector>

#include "node.h"

namespace gatherops::ort {

/// Each letter of `inputs` and `outputs` is one tensor:
///
///     F, C   of the floating or the index type that the operator is registered for
///     W      float32, or float64 if F is
///     i, l   int32, int64
///     b      bool
///     x, h   of any type, which the library checks; h stays on the host
///
/// The inputs from `required` on are optional.
struct Operator {
  const char* name;
  std::string inputs;
  std::size_t required;
  std::string outputs;
  std::function<Kernel(const Attributes&)> create;
};

/// Those that follow from an OpDef.
std::vector<Operator> described_operators();

/// Those that differ from their torch ops: two kinds of map share a node, and so do two
/// convolutions.
std::vector<Operator> map_and_conv_operators();

}  // namespace gatherops::ort
