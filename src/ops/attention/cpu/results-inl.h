// Turns the softmax state of a row into its output, directly or by way of partial results.

#if defined(GATHEROPS_ATTENTION_CPU_RESULTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_ATTENTION_CPU_RESULTS_INL_H
#undef GATHEROPS_ATTENTION_CPU_RESULTS_INL_H
#else
#define GATHEROPS_ATTENTION_CPU_RESULTS_INL_H
#endif

#include <algorithm>
#include <cmath>

#include "core/element.h"
#include "core/scratch.h"
#include "ops/attention/cpu/common-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

/// Attention over some keys, before the division. Two states can be merged.
struct SoftmaxState {
  float row_max;  ///< The largest score.
  float row_sum;  ///< The sum of e^(score - row_max).
  float* sums;    ///< [Dv, padded to whole vectors]: V, weighted likewise.
};

class Results {
 public:
  Results(const Context& context, const Problem& problem, const Plan& plan)
      : problem_(problem),
        stride_(round_up(problem.value_channels, kLanes)),
        sums_(context, plan.partials * stride_),
        states_(context, plan.partials) {}

  /// Dv, padded to whole vectors.
  [[nodiscard]] Index stride() const { return stride_; }

  /// May overwrite the state's sums.
  void deliver(const Task& task, Row row, const SoftmaxState& state) const {
    if (task.first_partial < 0) return finish(problem_.sequences[task.sequence], row, state);
    const Index slot = task.first_partial + row.query * problem_.heads + row.head;
    states_[slot] = {
        .row_max = state.row_max, .row_sum = state.row_sum, .sums = &sums_[slot * stride_]};
    std::copy_n(state.sums, stride_, states_[slot].sums);
  }

  /// Joins one head's parts, in their order, once all are delivered.
  void merge(const Split& split, Index head) const {
    const Sequence& sequence = problem_.sequences[split.sequence];
    const Index part_stride = sequence.queries * problem_.heads;
    for (Index query = 0; query < sequence.queries; ++query) {
      const SoftmaxState* parts = &states_[split.first_partial + query * problem_.heads + head];
      SoftmaxState all{.row_max = kMasked, .row_sum = 0, .sums = parts->sums};
      for (Index i = 0; i < split.parts; ++i)
        all.row_max = std::max(all.row_max, parts[i * part_stride].row_max);
      for (Index i = 0; i < split.parts; ++i) {
        const SoftmaxState& part = parts[i * part_stride];
        const float weight = part.row_max == kMasked ? 0 : std::exp(part.row_max - all.row_max);
        all.row_sum += weight * part.row_sum;
        for (Index c = 0; c < stride_; c += kLanes) {
          const Floats before = i == 0 ? hn::Zero(kFloats) : load(all.sums + c);
          store(hn::MulAdd(hn::Set(kFloats, weight), load(part.sums + c), before), all.sums + c);
        }
      }
      finish(sequence, {.query = query, .head = head}, all);
    }
  }

 private:
  void finish(const Sequence& sequence, Row row, const SoftmaxState& state) const {
    double row_max = state.row_max;
    double row_sum = state.row_sum;
    double share = 1;  // Of the keys, against the sink.
    if (!problem_.sinks.empty() && problem_.sinks[row.head] != kMasked) {
      row_max = std::max(row_max, problem_.sinks[row.head]);
      share = std::exp(state.row_max - row_max);
      row_sum = row_sum * share + std::exp(problem_.sinks[row.head] - row_max);
    }
    share *= problem_.dropout.keep_scale * problem_.value_scale_of(row.head) *
             vector_unit(problem_.v.dtype());
    const Floats factor = hn::Set(kFloats, row_sum == 0 ? 0 : static_cast<float>(share / row_sum));
    for (Index c = 0; c < stride_; c += kLanes)
      store(hn::Mul(load(state.sums + c), factor), state.sums + c);
    narrow_rows(state.sums, 0, at_query(problem_.output, sequence, row.query, row.head), 1, 0);
    if (problem_.lse) {
      set(at_query(*problem_.lse, sequence, row.query, row.head), 0, 0,
          row_max + std::log(row_sum));
    }
  }

  const Problem& problem_;
  Index stride_;
  Scratch<float> sums_;
  Scratch<SoftmaxState> states_;
};

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
