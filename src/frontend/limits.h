#pragma once

#include <string_view>

#include "frontend/checker.h"

namespace gatherops {

inline void check_row_count(const Checker& check, std::string_view name, Index rows) {
  if (rows < 0 || rows > kMaxRows) check.fail(name, " must count 0 to 2^31 - 1 rows, got ", rows);
}

/// For what a GPU sorts or scans: CUB counts in an int in the older toolkits.
inline void check_gpu_items(const Checker& check, std::string_view name, Index count) {
  // A scan has one more item, for the total.
  if (count >= kMaxRows) check.fail(name, " must be below 2^31 - 1 on a GPU, got ", count);
}

}  // namespace gatherops
