#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "core/element.h"
#include "core/scratch.h"
#include "ops/attention/problem.h"

namespace gatherops::attend {

/// The softmax of one query of one head, as both passes of the reference define it.
class ReferenceRow {
 public:
  ReferenceRow(const Context& context, const Problem& problem)
      : problem_(problem),
        query_(context, problem.channels),
        keys_(context, most_keys_seen(problem)) {}

  void open(Index b, Index query, Index head) {
    const Sequence& sequence = problem_.sequences[b];
    const Rows q = at_query(problem_.q, sequence, query, head);
    for (Index c = 0; c < problem_.channels; ++c) query_[c] = get(q, 0, c);

    const Range seen = problem_.keys_seen(sequence, {.begin = query, .end = query + 1});
    const double sink = problem_.sinks.empty() ? kMaskedScore : problem_.sinks[head];
    double row_max = sink;
    count_ = 0;
    for (Index key = seen.begin; key < seen.end; ++key) {
      keys_[count_] = score(b, query, head, key);
      row_max = std::max(row_max, keys_[count_].weight);
      if (keys_[count_].weight != kMaskedScore) ++count_;
    }
    if (row_max == kMaskedScore) row_max = 0;

    sink_weight_ = std::exp(sink - row_max);
    row_sum_ = sink_weight_;
    for (Index i = 0; i < count_; ++i) {
      keys_[i].weight = std::exp(keys_[i].weight - row_max);
      row_sum_ += keys_[i].weight;
    }
    lse_ = row_max + std::log(row_sum_);
  }

  struct Key {
    Index number;
    double weight;   ///< Before the division by row_sum().
    double dropout;  ///< What dropout multiplies it by.
    double slope;    ///< Of the score, against the dot product.
  };

  /// Those that are not masked.
  [[nodiscard]] std::span<const Key> keys() const { return {keys_.data(), keys_.data() + count_}; }
  [[nodiscard]] const double* query() const { return query_.data(); }
  [[nodiscard]] double sink_weight() const { return sink_weight_; }
  [[nodiscard]] double row_sum() const { return row_sum_; }
  [[nodiscard]] double lse() const { return lse_; }

  /// The multiply-adds of one product.
  static double work(const Problem& problem) {
    double total = 0;
    for (const Sequence& sequence : problem.sequences) {
      total += static_cast<double>(problem.keys_seen(sequence).size()) *
               static_cast<double>(sequence.queries * problem.heads * problem.channels);
    }
    return total;
  }

 private:
  static constexpr double kMaskedScore = -std::numeric_limits<double>::infinity();

  static Index most_keys_seen(const Problem& problem) {
    Index most = 0;
    for (const Sequence& sequence : problem.sequences)
      most = std::max(most, problem.keys_seen(sequence).size());
    return most;
  }

  /// With the score in place of the weight.
  [[nodiscard]] Key score(Index b, Index query, Index head, Index key) const {
    const Sequence& sequence = problem_.sequences[b];
    double bias = 0;
    if (problem_.mask) {
      bias = get(at_query(*problem_.mask, sequence, query, head), 0, key);
      if (problem_.mask->dtype() == DType::kBool) bias = bias != 0 ? 0 : kMaskedScore;
      if (bias == kMaskedScore) return {key, kMaskedScore, 0, 0};
    }
    const Rows k = problem_.from_key(problem_.k, sequence, key, head / problem_.group());
    double result = 0;
    for (Index c = 0; c < problem_.channels; ++c) result += query_[c] * get(k, 0, c);
    double slope = problem_.scale_of(head) * problem_.token_scale_of(problem_.k_scale, sequence,
                                                                     key, head / problem_.group());
    result *= slope;
    if (problem_.softcap) {
      const double ratio = std::tanh(result / *problem_.softcap);
      result = *problem_.softcap * ratio;
      slope *= 1 - ratio * ratio;
    }
    if (!problem_.slopes.empty()) {
      const auto distance = static_cast<double>(std::abs(query + sequence.q_offset - key));
      result -= problem_.slopes[b * problem_.heads + head] * distance;
    }
    const Dropout& dropout = problem_.dropout;
    const bool kept =
        !dropout.active() || dropout.keeps(row_seed(problem_.seed, b, head, query), key);
    return {key, result + bias, kept ? dropout.keep_scale : 0, slope};
  }

  const Problem& problem_;
  Scratch<double> query_;
  Scratch<Key> keys_;
  Index count_ = 0;
  double sink_weight_ = 0;
  double row_sum_ = 0;
  double lse_ = 0;
};

}  // namespace gatherops::attend
