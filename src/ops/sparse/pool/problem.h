#pragma once

#include <optional>

#include "core/token_rows.h"
#include "ops/sparse/pool/call.h"

// The calls of call.h as the host reads them.

namespace gatherops::sparse {

struct PoolProblem {
  explicit PoolProblem(const PoolCall& call)
      : pairs(call.pairs), maximum(call.maximum), features(call.features), output(call.output) {}

  Pairs pairs;
  bool maximum;
  TensorRows features;
  MutableTensorRows output;
};

struct PoolGradientProblem {
  explicit PoolGradientProblem(const PoolGradientCall& call)
      : forward(call.forward),
        backward(call.backward),
        max_of(call.max_of),
        grad_output(call.grad_output),
        gradient(call.gradient) {}

  Pairs forward;
  Pairs backward;
  std::optional<TensorRows> max_of;
  TensorRows grad_output;
  MutableTensorRows gradient;
};

}  // namespace gatherops::sparse
