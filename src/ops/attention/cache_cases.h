#pragma once

// The conformance cases that write a KV cache, and the draws that those which read one share.

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "conformance/operands.h"
#include "gatherops/attention.h"

namespace gatherops::conformance {

struct DraftScale {
  double number = 1;
  std::optional<std::size_t> tensor{};

  /// Up to `most`, for each KV head or for all.
  static DraftScale draw(Operands& draft, std::string name, Index kv_heads, double most) {
    if (draft.random.chance(0.5))
      return {.number = static_cast<float>(draft.random.real(most / 2, most))};
    return {.tensor = draft.add(std::move(name), DType::kFloat32, {kv_heads},
                                draft.random.reals({kv_heads}, most / 2, most))};
  }

  [[nodiscard]] CacheScale among(Views views) const {
    return tensor ? CacheScale(TensorView(views[*tensor])) : CacheScale(number);
  }
};

/// One of the narrower dtypes that may hold `data`, or its own.
DType draw_cache_dtype(Random& random, DType data);

std::vector<Suite> cache_write_suites();

}  // namespace gatherops::conformance
