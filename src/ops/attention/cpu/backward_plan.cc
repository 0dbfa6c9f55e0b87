#include "ops/attention/cpu/backward_plan.h"

#include <algorithm>
#include <utility>

#include "core/parallel.h"

namespace gatherops::attend {
namespace {

constexpr Index kMostStripRows = 256;
// Rows times keys from which a strip is made shorter, to save memory.
constexpr Index kMostStripScores = Index{1} << 21;

// A sequence gets about this many parts over all its KV heads, if it has rows enough.
constexpr Index kPartsWanted = 64;
// Shorter parts would not repay the adding of their sums.
constexpr Index kLeastPartRows = 512;

Index rows_per_part(const Problem& problem, Index rows) {
  const Index parts =
      std::clamp<Index>(rows / kLeastPartRows, 1, ceil_div(kPartsWanted, problem.kv_heads));
  return round_up(ceil_div(std::max<Index>(rows, 1), parts), kMostStripRows);
}

/// With the clearing and writing of the keys' sums.
double backward_cost(const Problem& problem, const Sequence& sequence, Range rows) {
  auto cost = static_cast<double>(sequence.keys + 1);
  for (const Range strip : Parts(rows, kMostStripRows)) {
    cost += static_cast<double>(strip.size()) *
            static_cast<double>(keys_of_rows(problem, sequence, strip).size() + 1);
  }
  return cost;
}

void add_head(const Problem& problem, BackwardTask head, double most_cost, BackwardPlan& plan) {
  const Sequence& sequence = problem.sequences[head.sequence];
  const bool has_parts = head.rows.size() > head.part_rows;
  if (head.cost <= most_cost || !has_parts) {
    plan.tasks.push_back(head);
    plan.most_keys = std::max(plan.most_keys, sequence.keys);
    if (has_parts) plan.most_parted_keys = std::max(plan.most_parted_keys, sequence.keys);
    return;
  }
  head.first_waiting = plan.waiting_keys;
  plan.splits.push_back(head);
  for (const Range part : Parts(head.rows, head.part_rows)) {
    plan.tasks.push_back({head.sequence, head.kv_head, part, head.part_rows, plan.waiting_keys,
                          backward_cost(problem, sequence, part)});
    plan.waiting_keys += sequence.keys;
  }
}

}  // namespace

Range keys_of_rows(const Problem& problem, const Sequence& sequence, Range rows) {
  const Range seen = problem.keys_seen(
      sequence, {rows.begin / problem.group(), ceil_div(rows.end, problem.group())});
  return seen.empty() ? Range{0, 0} : seen;
}

Index strip_rows(const Problem& problem) {
  Index keys = 1;
  Index rows = 1;
  for (const Sequence& sequence : problem.sequences) {
    keys =
        std::max(keys, std::min(problem.keys_seen(sequence).size(), problem.left + problem.right));
    rows = std::max(rows, sequence.queries * problem.group());
  }
  // With wide heads, a taller strip reads K, V and their sums less often. With narrow ones, a
  // shorter strip stays in the L2 cache.
  const Index wanted =
      std::min({problem.channels + problem.value_channels, kMostStripScores / keys, rows});
  return std::clamp(round_up(wanted, kBlockRows), kBlockRows, kMostStripRows);
}

BackwardPlan plan_backward(const Problem& problem, int threads, Index strip_rows) {
  BackwardPlan plan{.strip_rows = strip_rows};
  std::vector<BackwardTask> sequences;
  double total = 0;
  for (Index b = 0; b < std::ssize(problem.sequences); ++b) {
    const Sequence& sequence = problem.sequences[b];
    const Range rows{0, sequence.queries * problem.group()};
    const BackwardTask head{b,    0,
                            rows, rows_per_part(problem, rows.size()),
                            -1,   backward_cost(problem, sequence, rows)};
    sequences.push_back(head);
    total += head.cost * static_cast<double>(problem.kv_heads);
    for (const Range part : Parts(rows, head.part_rows)) {
      for (const Range strip : Parts(part, strip_rows)) {
        plan.most_strip_keys =
            std::max(plan.most_strip_keys, keys_of_rows(problem, sequence, strip).size());
      }
    }
  }
  // Four tasks a thread even out the load.
  const double most_cost = threads == 1 ? total : 1.01 * total / (4.0 * threads);
  for (BackwardTask head : sequences) {
    for (; head.kv_head < problem.kv_heads; ++head.kv_head)
      add_head(problem, head, most_cost, plan);
  }
  for (const BackwardTask& task : plan.tasks) {
    const Range keys = keys_of_rows(problem, problem.sequences[task.sequence], task.rows);
    plan.most_task_keys = std::max(plan.most_task_keys, keys.size());
  }
  plan.tasks = deal_heaviest_first(std::move(plan.tasks), threads);
  return plan;
}

}  // namespace gatherops::attend
