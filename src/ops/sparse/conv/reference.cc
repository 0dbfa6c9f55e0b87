// The definition of sparse convolution.

#include <vector>

#include "core/config.h"
#include "core/element.h"
#include "ops/sparse/conv/problem.h"
#include "ops/sparse/reference_matrix.h"

namespace gatherops::sparse {
namespace {

void convolve(const ConvProblem& problem, bool depthwise) {
  const auto& [pairs, sources, weight, bias, targets, residual, relu] = problem;
  const Index depth = sources.columns;
  const Index columns = targets.columns;
  DoubleMatrix x(sources, pairs.num_sources);
  DoubleMatrix sums(pairs.num_targets, columns);
  for (Index row = 0; row < pairs.num_targets && bias; ++row) {
    for (Index c = 0; c < columns; ++c) sums(row, c) = get(*bias, 0, c);
  }
  const TokenRows taps(weight);
  for (Index tap = 0; tap < pairs.taps; ++tap) {
    DoubleMatrix w(taps.token(tap), taps.rows());
    for_each_pair(pairs, {tap, tap + 1}, [&](Index source, Index target) {
      for (Index k = 0; k < depth; ++k) {
        const double element = x(source, k);
        if (depthwise) sums(target, k) += element * w(0, k);
        for (Index c = 0; !depthwise && c < columns; ++c) sums(target, c) += element * w(k, c);
      }
    });
  }
  for (Index row = 0; row < pairs.num_targets; ++row) {
    for (Index c = 0; c < columns; ++c) {
      if (residual) sums(row, c) += get(*residual, row, c);
      if (relu && sums(row, c) < 0) sums(row, c) = 0;
    }
  }
  sums.store(targets);
}

void differentiate_weight(const WeightGradientProblem& problem, bool depthwise) {
  const Pairs& pairs = problem.pairs;
  const Index depth = problem.features.columns;
  const Index columns = problem.grad_output.columns;
  DoubleMatrix x(problem.features, pairs.num_sources);
  DoubleMatrix dy(problem.grad_output, pairs.num_targets);
  for (Index tap = 0; tap < pairs.taps; ++tap) {
    DoubleMatrix sums(depthwise ? 1 : depth, columns);
    for_each_pair(pairs, {tap, tap + 1}, [&](Index in, Index out) {
      for (Index k = 0; k < depth; ++k) {
        const double element = x(in, k);
        if (depthwise) sums(0, k) += element * dy(out, k);
        for (Index c = 0; !depthwise && c < columns; ++c) sums(k, c) += element * dy(out, c);
      }
    });
    sums.store(problem.gradient.token(tap));
  }
}

}  // namespace

void conv_reference(const Context& /*context*/, const ConvProblem& problem,
                    const Config& /*config*/) {
  convolve(problem, false);
}

void depthwise_reference(const Context& /*context*/, const ConvProblem& problem,
                         const Config& /*config*/) {
  convolve(problem, true);
}

void weight_gradient_reference(const Context& /*context*/, const WeightGradientProblem& problem,
                               const Config& /*config*/) {
  differentiate_weight(problem, false);
}

void depthwise_gradient_reference(const Context& /*context*/, const WeightGradientProblem& problem,
                                  const Config& /*config*/) {
  differentiate_weight(problem, true);
}

void bias_gradient_reference(const Context& /*context*/, const BiasGradientProblem& problem,
                             const Config& /*config*/) {
  DoubleMatrix sums(1, problem.gradient.columns);
  for (Index row = 0; row < problem.rows; ++row) {
    for (Index c = 0; c < problem.gradient.columns; ++c)
      sums(0, c) += get(problem.grad_output, row, c);
  }
  sums.store(problem.gradient);
}

}  // namespace gatherops::sparse
