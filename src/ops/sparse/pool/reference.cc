// The definition of sparse pooling.

#include <cmath>
#include <vector>

#include "core/config.h"
#include "ops/sparse/pool/problem.h"
#include "ops/sparse/reference_matrix.h"

namespace gatherops::sparse {
namespace {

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

}  // namespace

void pool_reference(const Context& /*context*/, const PoolProblem& problem,
                    const Config& /*config*/) {
  DoubleMatrix sums(problem.pairs.num_targets, problem.output.columns);
  for_each_share(problem.pairs,
                 problem.maximum ? std::optional<Rows>(problem.features) : std::nullopt,
                 problem.output.columns, [&](Index in, Index out, Index c, double share) {
                   sums(out, c) += share * get(problem.features, in, c);
                 });
  sums.store(problem.output);
}

void pool_gradient_reference(const Context& /*context*/, const PoolGradientProblem& problem,
                             const Config& /*config*/) {
  DoubleMatrix sums(problem.forward.num_sources, problem.gradient.columns);
  for_each_share(problem.forward, problem.max_of, problem.gradient.columns,
                 [&](Index in, Index out, Index c, double share) {
                   sums(in, c) += share * get(problem.grad_output, out, c);
                 });
  sums.store(problem.gradient);
}

}  // namespace gatherops::sparse
