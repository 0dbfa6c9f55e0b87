// The definition of attention's gradients: scalar, in double. With weights P, their gradients dP,
// and delta = sum(P dP) - dLSE, a score's gradient is P (dP - delta).

#include <algorithm>

#include "core/config.h"
#include "core/workers.h"
#include "ops/attention/merge_rows.h"
#include "ops/attention/reference_row.h"
#include "ops/attention/sink_gradient.h"

namespace gatherops::attend {
namespace {

/// A task is one KV head of one sequence.
class BackwardReference {
 public:
  BackwardReference(const Context& context, const BackwardProblem& problem,
                    const SinkGradient& sinks, Index most_keys)
      : problem_(problem),
        sinks_(sinks),
        row_(context, problem),
        incoming_(context, problem.value_channels),
        grad_weights_(context, most_keys),
        grad_q_(context, problem.channels),
        grad_k_(context, most_keys * problem.channels),
        grad_v_(context, most_keys * problem.value_channels) {}

  void run(Index task) {
    const Index b = task / problem_.kv_heads;
    const Index kv_head = task % problem_.kv_heads;
    const Sequence& sequence = problem_.sequences[b];
    std::fill_n(grad_k_.data(), sequence.keys * problem_.channels, 0.0);
    std::fill_n(grad_v_.data(), sequence.keys * problem_.value_channels, 0.0);
    for (Index query = 0; query < sequence.queries; ++query) {
      for (Index i = 0; i < problem_.group(); ++i)
        add_row(b, query, kv_head * problem_.group() + i);
    }
    const auto write_keys = [&](const std::optional<MutableHeadRows>& to, const double* sums) {
      if (to) write(sums, to->from(sequence.sample, sequence.first_key, kv_head), sequence.keys);
    };
    write_keys(problem_.grad_k, grad_k_.data());
    write_keys(problem_.grad_v, grad_v_.data());
  }

 private:
  static void write(const double* sums, const MutableRows& to, Index rows) {
    for (Index row = 0; row < rows; ++row) {
      for (Index c = 0; c < to.columns; ++c) set(to, row, c, *sums++);
    }
  }

  void add_row(Index b, Index query, Index head) {
    const Sequence& sequence = problem_.sequences[b];
    const Index kv_head = head / problem_.group();
    const Index channels = problem_.channels;
    const Index value_channels = problem_.value_channels;
    row_.open(b, query, head);
    const Rows incoming = at_query(problem_.grad_output, sequence, query, head);
    for (Index c = 0; c < value_channels; ++c) incoming_[c] = get(incoming, 0, c);

    const double grad_lse =
        problem_.grad_lse ? get(at_query(*problem_.grad_lse, sequence, query, head), 0, 0) : 0;
    double delta = 0;
    for (const ReferenceRow::Key& key : row_.keys()) {
      const Rows v = problem_.from_key(problem_.v, sequence, key.number, kv_head);
      double dot = 0;
      for (Index c = 0; c < value_channels; ++c) dot += incoming_[c] * get(v, 0, c);
      grad_weights_[key.number] = dot * key.dropout;
      delta += key.weight / row_.row_sum() * grad_weights_[key.number];
    }

    std::fill_n(grad_q_.data(), channels, 0.0);
    for (const ReferenceRow::Key& key : row_.keys()) {
      const double weight = key.weight / row_.row_sum();
      const double grad_dot = weight * (grad_weights_[key.number] - delta + grad_lse) * key.slope;
      const Rows k = problem_.from_key(problem_.k, sequence, key.number, kv_head);
      for (Index c = 0; c < channels; ++c) {
        grad_q_[c] += grad_dot * get(k, 0, c);
        grad_k_[key.number * channels + c] += grad_dot * row_.query()[c];
      }
      for (Index c = 0; c < value_channels; ++c)
        grad_v_[key.number * value_channels + c] += weight * key.dropout * incoming_[c];
    }
    if (problem_.grad_q)
      write(grad_q_.data(), at_query(*problem_.grad_q, sequence, query, head), 1);
    sinks_.set_term(
        b, query, head,
        row_.row_sum() == 0 ? 0 : row_.sink_weight() / row_.row_sum() * (grad_lse - delta));
  }

  const BackwardProblem& problem_;
  const SinkGradient& sinks_;
  ReferenceRow row_;
  Scratch<double> incoming_;
  Scratch<double> grad_weights_;
  Scratch<double> grad_q_;
  Scratch<double> grad_k_;
  Scratch<double> grad_v_;
};

double split_row(const Rows& incoming, const std::array<Rows, 2>& outs,
                 const std::array<double, 2>& shares, const std::array<MutableRows, 2>& gradients) {
  double dot = 0;
  for (Index c = 0; c < incoming.columns; ++c) {
    const double gradient = get(incoming, 0, c);
    dot += gradient * (get(outs[0], 0, c) - get(outs[1], 0, c));
    for (int i = 0; i < 2; ++i) set(gradients[i], 0, c, shares[i] * gradient);
  }
  return dot;
}

}  // namespace

void attention_backward_reference(const Context& context, const BackwardProblem& problem,
                                  const Config& /*config*/) {
  Index most_keys = 0;
  for (const Sequence& sequence : problem.sequences) most_keys = std::max(most_keys, sequence.keys);
  const SinkGradient sinks(context, problem);
  run_workers<BackwardReference>(context, useful_threads(context, ReferenceRow::work(problem)),
                                 std::ssize(problem.sequences) * problem.kv_heads, problem, sinks,
                                 most_keys);
  sinks.write();
}

void merge_backward_reference(const Context& context, const MergeBackwardCall& call,
                              const Config& /*config*/) {
  merge_rows_backward(context, call, split_row);
}

}  // namespace gatherops::attend
