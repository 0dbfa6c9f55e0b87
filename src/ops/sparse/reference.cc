// The definitions of sparse convolution and pooling.

#include <cmath>
#include <vector>

#include "core/config.h"
#include "core/element.h"
#include "ops/sparse/problem.h"

namespace gatherops::sparse {
namespace {

class Matrix {
 public:
  Matrix(Index rows, Index columns) : rows_(rows), columns_(columns), values_(rows * columns) {}
  Matrix(const Rows& from, Index rows) : Matrix(rows, from.columns) {
    for (Index i = 0; i < std::ssize(values_); ++i)
      values_[i] = get(from, i / columns_, i % columns_);
  }

  double& operator()(Index row, Index column) { return values_[row * columns_ + column]; }

  void store(const MutableRows& to) {
    for (Index row = 0; row < rows_; ++row) {
      for (Index c = 0; c < columns_; ++c) set(to, row, c, (*this)(row, c));
    }
  }

 private:
  Index rows_;
  Index columns_;
  std::vector<double> values_;
};

template <class Body>
void for_each_pair(const Pairs& pairs, Range taps, const Body& body) {
  for (Index pair = pairs.tap_starts[taps.begin]; pair < pairs.tap_starts[taps.end]; ++pair) {
    body(pairs.source_row(pair), pairs.target_row(pair));
  }
}

/// Calls `body(input, output, column, share)` for each input element that an output is made of.
template <class Body>
void for_each_share(const Pairs& pairs, const std::optional<Rows>& max_of, Index columns,
                    const Body& body) {
  const Range all{.begin = 0, .end = pairs.taps};
  if (!max_of) {
    std::vector<double> counts(pairs.num_targets);
    for_each_pair(pairs, all, [&](Index, Index out) { ++counts[out]; });
    for_each_pair(pairs, all, [&](Index in, Index out) {
      for (Index c = 0; c < columns; ++c) body(in, out, c, 1 / counts[out]);
    });
    return;
  }
  for (Index c = 0; c < columns; ++c) {
    std::vector<Index> winners(pairs.num_targets, -1);
    for_each_pair(pairs, all, [&](Index in, Index out) {
      if (winners[out] >= 0) {
        const double best = get(*max_of, winners[out], c);
        if (std::isnan(best) || get(*max_of, in, c) <= best) return;
      }
      winners[out] = in;
    });
    for (Index out = 0; out < pairs.num_targets; ++out) {
      if (winners[out] >= 0) body(winners[out], out, c, 1.0);
    }
  }
}

void convolve(const ConvProblem& problem, bool depthwise) {
  const auto& [pairs, sources, weight, bias, targets, residual, relu] = problem;
  const Index depth = sources.columns;
  const Index columns = targets.columns;
  Matrix x(sources, pairs.num_sources);
  Matrix sums(pairs.num_targets, columns);
  for (Index row = 0; row < pairs.num_targets && bias; ++row) {
    for (Index c = 0; c < columns; ++c) sums(row, c) = get(*bias, 0, c);
  }
  const TokenRows taps(weight);
  for (Index tap = 0; tap < pairs.taps; ++tap) {
    Matrix w(taps.token(tap), taps.rows());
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
  Matrix x(problem.features, pairs.num_sources);
  Matrix dy(problem.grad_output, pairs.num_targets);
  for (Index tap = 0; tap < pairs.taps; ++tap) {
    Matrix sums(depthwise ? 1 : depth, columns);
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
  Matrix sums(1, problem.gradient.columns);
  for (Index row = 0; row < problem.rows; ++row) {
    for (Index c = 0; c < problem.gradient.columns; ++c)
      sums(0, c) += get(problem.grad_output, row, c);
  }
  sums.store(problem.gradient);
}

void pool_reference(const Context& /*context*/, const PoolProblem& problem,
                    const Config& /*config*/) {
  Matrix sums(problem.pairs.num_targets, problem.output.columns);
  for_each_share(problem.pairs,
                 problem.maximum ? std::optional<Rows>(problem.features) : std::nullopt,
                 problem.output.columns, [&](Index in, Index out, Index c, double share) {
                   sums(out, c) += share * get(problem.features, in, c);
                 });
  sums.store(problem.output);
}

void pool_gradient_reference(const Context& /*context*/, const PoolGradientProblem& problem,
                             const Config& /*config*/) {
  Matrix sums(problem.forward.num_sources, problem.gradient.columns);
  for_each_share(problem.forward, problem.max_of, problem.gradient.columns,
                 [&](Index in, Index out, Index c, double share) {
                   sums(in, c) += share * get(problem.grad_output, out, c);
                 });
  sums.store(problem.gradient);
}

}  // namespace gatherops::sparse
