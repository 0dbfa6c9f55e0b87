// The definition of attention: scalar, in double. It also serves float64 tensors.

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/config.h"
#include "core/element.h"
#include "core/parallel.h"
#include "core/scratch.h"
#include "ops/attention/merge_rows.h"
#include "ops/attention/problem.h"

namespace gatherops::attend {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();

class Reference {
 public:
  Reference(const Context& context, const Problem& problem, Index most_keys)
      : problem_(problem),
        query_(context, problem.channels),
        scores_(context, most_keys),
        sums_(context, problem.value_channels) {}

  void run(Index task) {
    const Index b = task / problem_.heads;
    for (Index query = 0; query < problem_.sequences[b].queries; ++query) {
      attend(b, query, task % problem_.heads);
    }
  }

 private:
  [[nodiscard]] double score(Index b, Index query, Index head, Index key) const {
    const Sequence& sequence = problem_.sequences[b];
    double bias = 0;
    if (problem_.mask) {
      bias = get(at_query(*problem_.mask, sequence, query, head), 0, key);
      if (problem_.mask->dtype() == DType::kBool) bias = bias != 0 ? 0 : kMasked;
      if (bias == kMasked) return kMasked;
    }
    const Rows k = problem_.from_key(problem_.k, sequence, key, head / problem_.group());
    double result = 0;
    for (Index c = 0; c < problem_.channels; ++c) result += query_[c] * get(k, 0, c);
    result *= problem_.scale;
    if (problem_.softcap) result = *problem_.softcap * std::tanh(result / *problem_.softcap);
    if (!problem_.slopes.empty()) {
      const auto distance = static_cast<double>(std::abs(query + sequence.q_offset - key));
      result -= problem_.slopes[b * problem_.heads + head] * distance;
    }
    return result + bias;
  }

  void attend(Index b, Index query, Index head) {
    const Sequence& sequence = problem_.sequences[b];
    const Rows q = at_query(problem_.q, sequence, query, head);
    for (Index c = 0; c < problem_.channels; ++c) query_[c] = get(q, 0, c);

    const Range keys = problem_.keys_seen(sequence, {.begin = query, .end = query + 1});
    const double sink = problem_.sinks.empty() ? kMasked : problem_.sinks[head];
    double row_max = sink;
    for (Index i = 0; i < keys.size(); ++i) {
      scores_[i] = score(b, query, head, keys.begin + i);
      row_max = std::max(row_max, scores_[i]);
    }
    if (row_max == kMasked) row_max = 0;

    double row_sum = std::exp(sink - row_max);
    std::fill_n(sums_.data(), problem_.value_channels, 0.0);
    for (Index i = 0; i < keys.size(); ++i) {
      if (scores_[i] == kMasked) continue;
      const double weight = std::exp(scores_[i] - row_max);
      const Rows v =
          problem_.from_key(problem_.v, sequence, keys.begin + i, head / problem_.group());
      row_sum += weight;
      for (Index c = 0; c < problem_.value_channels; ++c) sums_[c] += weight * get(v, 0, c);
    }

    const MutableRows output = at_query(problem_.output, sequence, query, head);
    for (Index c = 0; c < problem_.value_channels; ++c) {
      set(output, 0, c, row_sum == 0 ? 0 : sums_[c] / row_sum);
    }
    if (problem_.lse)
      set(at_query(*problem_.lse, sequence, query, head), 0, 0, row_max + std::log(row_sum));
  }

  const Problem& problem_;
  Scratch<double> query_;
  Scratch<double> scores_;
  Scratch<double> sums_;
};

}  // namespace

void attention_reference(const Context& context, const Problem& problem, const Config& /*config*/) {
  Index most_keys = 0;
  double work = 0;
  for (const Sequence& sequence : problem.sequences) {
    const Index keys = problem.keys_seen(sequence).size();
    most_keys = std::max(most_keys, keys);
    work += static_cast<double>(keys) *
            static_cast<double>(sequence.queries * problem.heads * problem.channels);
  }
  run_workers<Reference>(context, useful_threads(context, work),
                         std::ssize(problem.sequences) * problem.heads, context, problem,
                         most_keys);
}

void merge_reference(const Context& context, const MergeCall& call, const Config& /*config*/) {
  merge_rows(
      context, call,
      [](const Rows& a, double weight_a, const Rows& b, double weight_b, const MutableRows& out) {
        for (Index c = 0; c < out.columns; ++c) {
          set(out, 0, c, weight_a * get(a, 0, c) + weight_b * get(b, 0, c));
        }
      });
}

}  // namespace gatherops::attend
