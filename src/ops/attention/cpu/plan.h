#pragma once

#include <cstdint>
#include <vector>

#include "ops/attention/problem.h"

// How the vector kernels split their work. Cutting keys into parts changes the order of sums, so it
// depends on the sequence alone. Cutting rows and heads changes nothing, and follows the thread
// count.

namespace gatherops::attend {

/// A row is one query of one head. The rows that share a KV head are numbered query * group + head.
/// The decode kernel takes a sequence of up to this many.
constexpr Index kMostDecodeRows = 24;

/// Which products take bfloat16 dot products, and not float32 multiply-adds.
enum class Packing : std::uint8_t {
  kNone,
  kScores,  ///< Those whose factors are the call's own data, so nothing is rounded.
  kAll,     ///< Also that of the weights, which are rounded for it.
};

struct Task {
  Index sequence;
  Range kv_heads;  ///< One for the prefill kernel.
  Range rows;
  Range keys;
  bool decodes;
  /// The first of this part's [queries, H] partial results, or -1 if the keys were not cut.
  Index first_partial;
  double cost;
};

/// A sequence whose keys were cut. Its parts' partial results lie one after another.
struct Split {
  Index sequence;
  Index parts;
  Index first_partial;
};

struct Plan {
  int threads = 1;
  std::vector<Task> tasks;
  std::vector<Split> splits;
  Index partials = 0;
  Index most_decode_rows = 0;  ///< Of one task, over all its KV heads.
  Index most_prefill_rows = 0;
};

/// In multiply-adds.
double total_cost(const Problem& problem);

/// A sequence of up to `decode_rows` rows gets decode tasks.
Plan make_plan(const Problem& problem, int threads, Index decode_rows);

}  // namespace gatherops::attend
