#pragma once

#include <string_view>
#include <vector>

#include "node.h"

namespace gatherops::ort {

/// Each letter of `inputs` and `outputs` is one tensor:
///
///     F, C   of the floating or the index type that the operator is registered for
///     i, l   int32, int64
///     x, h   of any type, which the library checks; h stays on the host
///
/// The inputs from `required` on are optional.
struct Operator {
  const char* name;
  std::string_view inputs;
  std::size_t required;
  std::string_view outputs;
  Kernel (*create)(const Attributes&);
};

std::span<const Operator> operators();

}  // namespace gatherops::ort
