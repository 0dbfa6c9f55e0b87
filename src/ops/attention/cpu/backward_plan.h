#pragma once

#include <vector>

#include "ops/attention/problem.h"

// How the backward kernel splits its work. The gradients of K and V are sums over rows. Each part
// of a sequence's rows is summed by itself, and the parts are then added in order. Parts depend on
// the sequence alone; whether they are separate tasks follows the thread count.

namespace gatherops::attend {

/// Rows are summed this many at a time: a multiple of every target's panel width.
constexpr Index kBlockRows = 64;

/// One KV head of one sequence, or one part of its rows.
struct BackwardTask {
  Index sequence;
  Index kv_head;
  Range rows;
  Index part_rows;
  /// For a part: where its sums wait, counted in keys. For a whole head, -1.
  Index first_waiting;
  double cost;
};

struct BackwardPlan {
  Index strip_rows;
  std::vector<BackwardTask> tasks{};
  /// The heads whose parts are separate tasks. The parts' sums wait one after another.
  std::vector<BackwardTask> splits{};
  Index waiting_keys = 0;
  Index most_keys = 0;         ///< Of a whole head's task.
  Index most_parted_keys = 0;  ///< Likewise, among those with several parts.
  Index most_task_keys = 0;    ///< That the rows of one task see.
  Index most_strip_keys = 0;   ///< That the rows of one strip see.
};

/// The keys that a run of one KV head's rows sees.
Range keys_of_rows(const Problem& problem, const Sequence& sequence, Range rows);

/// A multiple of kBlockRows, on which no result depends.
Index strip_rows(const Problem& problem);

BackwardPlan plan_backward(const Problem& problem, int threads, Index strip_rows);

}  // namespace gatherops::attend
