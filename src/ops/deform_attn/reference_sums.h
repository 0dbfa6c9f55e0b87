#pragma once

#include "core/element.h"
#include "core/parallel.h"
#include "core/scratch.h"
#include "ops/deform_attn/problem.h"

namespace gatherops::deform {

/// The gradient of the reference points, which all heads share. Each head sums its own part, so
/// that tasks need no atomics, and the parts are then added in order.
template <class Real>
class ReferenceSums {
 public:
  ReferenceSums(const Context& context, const BackwardProblem& problem)
      : problem_(problem),
        heads_(problem.points > 0 ? problem.heads : 0),
        columns_(problem.references && problem.gradients.references ? problem.references->columns()
                                                                    : 0),
        sums_(context, problem.batch * heads_ * problem.queries * columns_, 0) {}

  [[nodiscard]] bool wanted() const { return columns_ > 0; }

  /// One head's rows, from a query on.
  [[nodiscard]] Real* at(Index head, Index query) const {
    return &sums_[(head * problem_.queries + query) * columns_];
  }

  void write(const Context& context) const {
    if (!problem_.gradients.references) return;
    const MutableHeadRows& gradient = *problem_.gradients.references;
    const Index rows = problem_.batch * problem_.queries;
    const int threads =
        useful_threads(context, static_cast<double>(rows * columns_ * (heads_ + 50)));
    parallel_ranges(context, threads, rows, task_size(256), [&](int /*worker*/, Range range) {
      for (Index row = range.begin; row < range.end; ++row) {
        const Index sample = row / problem_.queries;
        const Index query = row % problem_.queries;
        for (Index c = 0; c < columns_; ++c) {
          double sum = 0;
          for (Index head = 0; head < heads_; ++head) sum += at(sample * heads_ + head, query)[c];
          set(gradient.from(sample, query, 0), 0, c, sum);
        }
      }
    });
  }

 private:
  const BackwardProblem& problem_;
  Index heads_;
  Index columns_;
  Scratch<Real> sums_;
};

}  // namespace gatherops::deform
