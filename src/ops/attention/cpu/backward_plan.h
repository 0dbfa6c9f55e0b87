#pragma once

#include <vector>

#include "ops/attention/problem.h"

// How the backward kernel splits its work. The gradients of K and V are sums over rows, taken block
// by block in order, so no choice made here changes a result.

namespace gatherops::attend {

/// Rows are summed this many at a time: a multiple of every target's panel width.
constexpr Index kBlockRows = 64;

/// One KV head of one sequence.
struct BackwardHead {
  Index sequence;
  Index kv_head;
  Index rows;
  double cost;
};

/// Heads that are handled alike, and what a strip of theirs must hold.
struct HeadGroup {
  std::vector<BackwardHead> heads;
  Index strip_rows = kBlockRows;
  Index most_strip_keys = 0;  ///< That the rows of one strip see.
};

struct BackwardPlan {
  HeadGroup whole;  ///< Each is one thread's task.
  /// Too heavy for that. Threads take these in rounds: first a strip each, and then some keys each.
  HeadGroup shared;
  Index round_strips = 0;
};

/// The keys that a run of one KV head's rows sees.
Range keys_of_rows(const Problem& problem, const Sequence& sequence, Range rows);

/// A multiple of kBlockRows, on which no result depends.
Index strip_rows(const Problem& problem);

BackwardPlan plan_backward(const Problem& problem, int threads, Index strip_rows);

}  // namespace gatherops::attend
