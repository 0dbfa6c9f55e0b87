#pragma once

#include <optional>

#include "core/token_rows.h"
#include "ops/sparse/conv/call.h"

// The calls of call.h as the host reads them.

namespace gatherops::sparse {

struct ConvProblem {
  explicit ConvProblem(const ConvCall& call)
      : pairs(call.pairs),
        sources(call.sources),
        weight(call.weight),
        bias(call.bias),
        targets(call.targets),
        residual(call.residual),
        relu(call.relu) {}

  Pairs pairs;
  TensorRows sources;
  TensorView weight;
  std::optional<TensorRows> bias;
  MutableTensorRows targets;
  std::optional<TensorRows> residual;
  bool relu;
};

struct WeightGradientProblem {
  explicit WeightGradientProblem(const WeightGradientCall& call)
      : pairs(call.pairs),
        features(call.features),
        grad_output(call.grad_output),
        gradient(call.gradient) {}

  Pairs pairs;
  TensorRows features;
  TensorRows grad_output;
  MutableTokenRows gradient;
};

struct BiasGradientProblem {
  explicit BiasGradientProblem(const BiasGradientCall& call)
      : rows(call.grad_output.shape()[0]), grad_output(call.grad_output), gradient(call.gradient) {}

  Index rows;
  TensorRows grad_output;
  MutableTensorRows gradient;
};

}  // namespace gatherops::sparse
