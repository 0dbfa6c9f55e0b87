#include "ops/attention/cpu/backward_plan.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

#include "core/parallel.h"

namespace gatherops::attend {
namespace {

constexpr Index kMostStripRows = 256;
// Rows times keys from which a strip is made shorter, to save memory.
constexpr Index kMostStripScores = Index{1} << 21;

// The strips of a round take this much if they can, as larger ones gain little.
constexpr double kRoundBytes = 32e6;
constexpr double kRoundBytesPerThread = 3e6;

/// With the clearing and writing of the keys' sums.
double backward_cost(const Problem& problem, const Sequence& sequence, Range rows) {
  auto cost = static_cast<double>(sequence.keys + 1);
  for (const Range strip : Parts(rows, kMostStripRows)) {
    cost += static_cast<double>(strip.size()) *
            static_cast<double>(keys_of_rows(problem, sequence, strip).size() + 1);
  }
  return cost;
}

/// Whether the threads would end at about the same time, each taking the heaviest head that is
/// left.
bool is_balanced(std::vector<BackwardHead> heads, double total, int threads) {
  std::ranges::sort(heads, std::ranges::greater(), &BackwardHead::cost);
  std::priority_queue loads{std::greater<>(), std::vector<double>(threads)};
  for (const BackwardHead& head : heads) {
    const double load = loads.top() + head.cost;
    if (load > 1.15 * total / threads) return false;
    loads.pop();
    loads.push(load);
  }
  return true;
}

void set_strips(const Problem& problem, Index strip_rows, HeadGroup& group) {
  group.strip_rows = strip_rows;
  group.most_strip_keys = 0;
  Index measured = -1;
  for (const BackwardHead& head : group.heads) {
    if (std::exchange(measured, head.sequence) == head.sequence) continue;
    for (const Range strip : Parts({0, head.rows}, strip_rows)) {
      group.most_strip_keys =
          std::max(group.most_strip_keys,
                   keys_of_rows(problem, problem.sequences[head.sequence], strip).size());
    }
  }
}

/// Roughly: the weights and their gradients, and five copies of each row.
double strip_bytes(const Problem& problem, const HeadGroup& group) {
  const Index row_floats = (problem.softcap ? 3 : 2) * (group.most_strip_keys + 192) +
                           5 * (std::max(problem.channels, problem.value_channels) + 16);
  return 4.0 * static_cast<double>(group.strip_rows * row_floats);
}

/// Twice the call's tensors and 2 MB a thread, less the shared heads' float keys and sums.
double bytes_for_strips(const Problem& problem, const HeadGroup& shared, int threads) {
  const Index channels = problem.channels + problem.value_channels;
  Index elements = 0;
  for (const Sequence& sequence : problem.sequences)
    elements += sequence.queries * problem.heads * (problem.channels + channels) +
                2 * sequence.keys * problem.kv_heads * channels;
  Index floats = 0;
  for (const BackwardHead& head : shared.heads)
    floats += problem.sequences[head.sequence].keys *
              (channels + 3 * (std::max(problem.channels, problem.value_channels) + 16));
  return static_cast<double>(2 * elements * size_of(problem.q.dtype()) - 4 * floats) +
         2e6 * threads;
}

void plan_rounds(const Problem& problem, int threads, Index strip_rows, BackwardPlan& plan) {
  HeadGroup& shared = plan.shared;
  const double allowed = bytes_for_strips(problem, shared, threads);
  const double wanted = std::min(allowed, std::max(kRoundBytes, kRoundBytesPerThread * threads));
  const auto count_strips = [&] {
    Index strips = 0;
    for (const BackwardHead& head : shared.heads) strips += ceil_div(head.rows, shared.strip_rows);
    return strips;
  };
  // Two strips a thread even out the load.
  const auto fits = [&] { return 2 * threads * strip_bytes(problem, shared) <= wanted; };
  set_strips(problem, strip_rows, shared);
  while (shared.strip_rows > kBlockRows && (!fits() || count_strips() < Index{8} * threads))
    set_strips(problem, shared.strip_rows - kBlockRows, shared);
  const auto most =
      static_cast<Index>(std::clamp<double>(allowed / strip_bytes(problem, shared), 2, threads));
  plan.round_strips = std::min(fits() ? Index{2} * threads : most, count_strips());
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
  std::vector<BackwardHead> heads;
  double total = 0;
  for (Index b = 0; b < std::ssize(problem.sequences); ++b) {
    const Index rows = problem.sequences[b].queries * problem.group();
    const double cost = backward_cost(problem, problem.sequences[b], {0, rows});
    for (Index kv_head = 0; kv_head < problem.kv_heads; ++kv_head)
      heads.push_back({b, kv_head, rows, cost});
    total += cost * static_cast<double>(problem.kv_heads);
  }
  BackwardPlan plan;
  const bool balanced = threads == 1 || is_balanced(heads, total, threads);
  for (const BackwardHead& head : heads) {
    const bool is_heavy =
        !balanced && head.cost > total / (4.0 * threads) && head.rows > task_size(4 * kBlockRows);
    (is_heavy ? plan.shared : plan.whole).heads.push_back(head);
  }
  set_strips(problem, strip_rows, plan.whole);
  plan.whole.heads = deal_heaviest_first(std::move(plan.whole.heads), threads);
  if (!plan.shared.heads.empty()) plan_rounds(problem, threads, strip_rows, plan);
  return plan;
}

}  // namespace gatherops::attend
