// The definition of attention: scalar, in double. It also serves float64 tensors.

#include <algorithm>

#include "core/config.h"
#include "core/workers.h"
#include "ops/attention/merge_rows.h"
#include "ops/attention/reference_row.h"
#include "ops/attention/written_rows.h"

namespace gatherops::attend {
namespace {

class Reference {
 public:
  Reference(const Context& context, const Problem& problem)
      : problem_(problem), row_(context, problem), sums_(context, problem.value_channels) {}

  void run(Index task) {
    const Index b = task / problem_.heads;
    for (Index query = 0; query < problem_.sequences[b].queries; ++query) {
      attend(b, query, task % problem_.heads);
    }
  }

 private:
  void attend(Index b, Index query, Index head) {
    const Sequence& sequence = problem_.sequences[b];
    row_.open(b, query, head);
    std::fill_n(sums_.data(), problem_.value_channels, 0.0);
    for (const ReferenceRow::Key& key : row_.keys()) {
      const Rows v = problem_.from_key(problem_.v, sequence, key.number, head / problem_.group());
      const double weight =
          key.weight * key.dropout *
          problem_.token_scale_of(problem_.v_scale, sequence, key.number, head / problem_.group());
      for (Index c = 0; c < problem_.value_channels; ++c) sums_[c] += weight * get(v, 0, c);
    }

    const MutableRows output = at_query(problem_.output, sequence, query, head);
    for (Index c = 0; c < problem_.value_channels; ++c) {
      set(output, 0, c,
          row_.row_sum() == 0 ? 0 : sums_[c] / row_.row_sum() * problem_.value_scale_of(head));
    }
    if (problem_.lse) set(at_query(*problem_.lse, sequence, query, head), 0, 0, row_.lse());
  }

  const Problem& problem_;
  ReferenceRow row_;
  Scratch<double> sums_;
};

float choose_scale(const Rows& row, DType stored) {
  float largest = 0;
  for (Index c = 0; c < row.columns; ++c) {
    const double value = get(row, 0, c);
    if (std::isfinite(value)) largest = std::max(largest, std::abs(static_cast<float>(value)));
  }
  return token_scale(largest, static_cast<float>(bounds_of(stored).highest));
}

}  // namespace

void attention_reference(const Context& context, const Problem& problem, const Config& /*config*/) {
  run_workers<Reference>(context, useful_threads(context, ReferenceRow::work(problem)),
                         std::ssize(problem.sequences) * problem.heads, problem);
}

void write_kv_cache_reference(const Context& context, const CacheWriteProblem& problem,
                              const Config& config) {
  for_each_written_row(
      context, problem, config,
      [](int /*worker*/, const Rows& from, const MutableRows& to, double scale, float* chosen) {
        if (chosen != nullptr) scale = *chosen = choose_scale(from, to.dtype);
        for (Index c = 0; c < from.columns; ++c) {
          const double value = get(from, 0, c);
          const double quotient = to.dtype == DType::kFloat64
                                      ? value / scale
                                      : static_cast<float>(value) / static_cast<float>(scale);
          const bool is_lost = is_quantized(to.dtype) && !std::isfinite(value);
          set(to, 0, c, is_lost ? std::nan("") : quotient);
        }
      });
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
