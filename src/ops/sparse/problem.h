#pragma once

#include <optional>

#include "core/token_rows.h"
#include "gatherops/context.h"
#include "ops/sparse/map_data.h"

// Checked arguments of convolution and pooling: all that a kernel sees.

namespace gatherops::sparse {

/// targets = bias + the sum over pairs of sources * weight[tap]. The forward pass, and with the
/// pairs reversed and the weight transposed, the gradient of the features.
struct ConvProblem {
  Pairs pairs;
  Rows sources;       ///< [num_sources, depth]
  TensorView weight;  ///< [*kernel_size, depth, columns]
  std::optional<Rows> bias;
  MutableRows targets;  ///< [num_targets, columns]
};

struct WeightGradientProblem {
  Pairs pairs;  ///< Towards the outputs.
  Rows features;
  Rows grad_output;
  MutableTokenRows gradient;  ///< [Cin, Cout] for each tap.
};

struct BiasGradientProblem {
  Index rows;
  Rows grad_output;
  MutableRows gradient;  ///< One row.
};

struct PoolProblem {
  Pairs pairs;  ///< Towards the outputs.
  bool maximum;
  Rows features;
  MutableRows output;
};

struct PoolGradientProblem {
  Pairs forward;
  Pairs backward;
  std::optional<Rows> max_of;  ///< A max pool's features.
  Rows grad_output;
  MutableRows gradient;
};

void reference(const ConvProblem& problem);
void reference(const WeightGradientProblem& problem);
void reference(const BiasGradientProblem& problem);
void reference(const PoolProblem& problem);
void reference(const PoolGradientProblem& problem);

// These need float32 or 16-bit data, and no size of zero.
void cpu(CpuBackend backend, const Context& context, const ConvProblem& problem);
void cpu(CpuBackend backend, const Context& context, const WeightGradientProblem& problem);
void cpu(CpuBackend backend, const Context& context, const BiasGradientProblem& problem);
void cpu(CpuBackend backend, const Context& context, const PoolProblem& problem);
void cpu(CpuBackend backend, const Context& context, const PoolGradientProblem& problem);

/// Runs problems on one call's back end.
class Solver {
 public:
  /// `any_empty` tells whether any of the call's tensors has no elements.
  Solver(const Context& context, CpuBackend backend, DType dtype, bool any_empty)
      : context_(context),
        backend_(dtype == DType::kFloat64 || any_empty ? CpuBackend::kReference : backend) {}

  template <class Problem>
  void operator()(const Problem& problem) const {
    backend_ == CpuBackend::kReference ? reference(problem) : cpu(backend_, context_, problem);
  }

 private:
  const Context& context_;
  CpuBackend backend_;
};

}  // namespace gatherops::sparse
