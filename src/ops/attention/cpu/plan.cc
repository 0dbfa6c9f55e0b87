#include "ops/attention/cpu/plan.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/parallel.h"

namespace gatherops::attend {
namespace {

// A multiple of every target's panel width.
constexpr Index kRowStep = 64;
// A prefill task's queries and sums, in floats: what the L2 cache holds beside the tiles. More rows
// spread the cost of loading K and V further.
constexpr Index kTaskFloats = Index{128} << 10;

constexpr Index kMostParts = 64;
// Shorter parts would not repay their merging.
constexpr Index kLeastPartKeys = 512;
// A sequence with this many rows over all heads has tasks enough without cutting its keys.
constexpr Index kPlentyOfRows = 4096;

// What reading a key costs, in rows of arithmetic on it.
constexpr double kReadCost = 8;
constexpr double kSmallCost = 1 << 22;

Index count_parts(const Problem& problem, const Sequence& sequence) {
  const Index most = std::min(kMostParts, kPlentyOfRows / (sequence.queries * problem.heads));
  return std::max<Index>(std::min(most, problem.keys_seen(sequence).size() / kLeastPartKeys), 1);
}

double cost_of(const Problem& problem, Index kv_heads, Index rows, Index keys) {
  return static_cast<double>(kv_heads * (problem.channels + problem.value_channels)) *
         (static_cast<double>(rows) + kReadCost) * static_cast<double>(keys + 1);
}

/// Cuts one part of a sequence by heads and rows, into tasks that cost about `most_cost` at most.
void add_tasks(const Problem& problem, Task task, double most_cost, Plan& plan) {
  const Sequence& sequence = problem.sequences[task.sequence];
  const Index rows = sequence.queries * problem.group();
  const double whole = cost_of(problem, problem.kv_heads, rows, task.keys.size());
  const auto pieces = static_cast<Index>(std::ceil(whole / most_cost));
  // Decoding keeps heads together while it can: a page is then read from end to end.
  const Index head_step = task.decodes ? ceil_div(problem.kv_heads, pieces) : 1;
  const Index cached_rows = kTaskFloats / (problem.channels + problem.value_channels) + 1;
  const Index blocks = std::max(ceil_div(rows, cached_rows), ceil_div(pieces, problem.kv_heads));
  const Index row_step = round_up(ceil_div(rows, blocks), kRowStep);

  for (const Range kv_heads : Parts({0, problem.kv_heads}, head_step)) {
    task.kv_heads = kv_heads;
    for (const Range task_rows : Parts({0, rows}, row_step)) {
      task.rows = task_rows;
      const Range queries{.begin = task_rows.begin / problem.group(),
                          .end = ceil_div(task_rows.end, problem.group())};
      const Range keys = intersect(task.keys, problem.keys_seen(sequence, queries));
      task.cost = cost_of(problem, task.kv_heads.size(), task.rows.size(), keys.size());
      plan.tasks.push_back(task);
      Index& most_rows = task.decodes ? plan.most_decode_rows : plan.most_prefill_rows;
      most_rows = std::max(most_rows, task.kv_heads.size() * task.rows.size());
    }
  }
}

}  // namespace

double total_cost(const Problem& problem) {
  double total = 0;
  for (const Sequence& sequence : problem.sequences) {
    total += cost_of(problem, problem.kv_heads, sequence.queries * problem.group(),
                     problem.keys_seen(sequence).size());
  }
  return total;
}

Plan make_plan(const Problem& problem, int threads, Index decode_rows) {
  Plan plan;
  plan.threads = threads;
  // Several tasks a thread even out the load, unless they would be too small to repay their set-up.
  const double share = 1.01 * total_cost(problem) / plan.threads;
  const double most_cost =
      plan.threads == 1 ? share : std::max(share / 3, std::min(share, kSmallCost));

  for (Index b = 0; b < std::ssize(problem.sequences); ++b) {
    const Sequence& sequence = problem.sequences[b];
    if (sequence.queries == 0) continue;
    const Range seen = problem.keys_seen(sequence);
    const Index parts = count_parts(problem, sequence);
    const Index part_keys = round_up(ceil_div(seen.size(), parts), 32);
    if (parts > 1)
      plan.splits.push_back({.sequence = b, .parts = parts, .first_partial = plan.partials});
    for (Index part = 0; part < parts; ++part) {
      const Index begin = seen.begin + part * part_keys;
      add_tasks(problem,
                {.sequence = b,
                 .kv_heads = {},
                 .rows = {},
                 .keys = intersect({.begin = begin, .end = begin + part_keys}, seen),
                 .decodes = sequence.queries * problem.group() <= decode_rows,
                 .first_partial = parts > 1 ? plan.partials : -1,
                 .cost = 0},
                most_cost, plan);
      if (parts > 1) plan.partials += sequence.queries * problem.heads;
    }
  }
  plan.tasks = deal_heaviest_first(std::move(plan.tasks), plan.threads);
  return plan;
}

}  // namespace gatherops::attend
