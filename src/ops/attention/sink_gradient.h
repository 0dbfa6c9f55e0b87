#pragma once

#include <vector>

#include "core/element.h"
#include "core/scratch.h"
#include "core/views.h"
#include "ops/attention/problem.h"

namespace gatherops::attend {

/// Each row's term of the sinks' gradient, kept until all can be added in one order.
class SinkGradient {
 public:
  SinkGradient(const Context& context, const BackwardProblem& problem)
      : problem_(problem),
        first_queries_(count_queries(problem)),
        terms_(context, first_queries_.back() * problem.heads) {}

  void set_term(Index b, Index query, Index head, double term) const {
    if (problem_.grad_sinks) terms_[(first_queries_[b] + query) * problem_.heads + head] = term;
  }

  void write() const {
    if (!problem_.grad_sinks) return;
    for (Index head = 0; head < problem_.heads; ++head) {
      double sum = 0;
      for (Index i = 0; i < first_queries_.back(); ++i) sum += terms_[i * problem_.heads + head];
      store_element(problem_.grad_sinks->dtype(), element_at(*problem_.grad_sinks, head), sum);
    }
  }

 private:
  static std::vector<Index> count_queries(const BackwardProblem& problem) {
    std::vector<Index> firsts{0};
    if (!problem.grad_sinks) return firsts;
    for (const Sequence& sequence : problem.sequences)
      firsts.push_back(firsts.back() + sequence.queries);
    return firsts;
  }

  const BackwardProblem& problem_;
  std::vector<Index> first_queries_;
  Scratch<double> terms_;
};

}  // namespace gatherops::attend
