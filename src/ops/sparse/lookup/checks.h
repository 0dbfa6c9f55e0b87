#pragma once

#include <string_view>

#include "frontend/checker.h"

namespace gatherops::sparse {

/// Admits a floating matrix as an input.
inline void check_feature_rows(Checker& check, const Argument& rows, std::string_view axes) {
  check.input(rows);
  check.floating(rows);
  check.rank(rows, 2, axes);
}

}  // namespace gatherops::sparse
