#pragma once

#include <vector>

#include "core/config.h"
#include "gatherops/context.h"
#include "ops/deform_attn/problem.h"

// How the vector kernels split their work. No choice made here changes the order of any sum, so
// these choices are free to depend on the thread count and the batch.

namespace gatherops::deform {

/// Into how many parts to cut each head so that every thread gets a like share.
Index parts_per_head(Index heads, int threads);

/// Whether threads would so often copy the same head that they had better share all the copies.
constexpr bool shares_heads(Index heads, int threads) { return threads > heads; }

double points_per_pixel(const Problem& problem);

/// For the passes that read `value`. A task is a run of one head's queries.
struct GatherPlan {
  int threads;
  Index parts;  ///< Tasks for each head.
  bool packed;  ///< Whether heads are first copied to dense float rows.
  bool shares_heads;
  Index heads;
  Index queries;

  /// With shared copies, a thread takes the same queries through several heads: their rows adjoin.
  [[nodiscard]] Index head_of(Index task) const {
    return shares_heads ? task % heads : task / parts;
  }
  [[nodiscard]] Range queries_of(Index task) const;
};

GatherPlan plan_gather(const Problem& problem, const Config& config, bool packed);

/// A run of one head's pixels, and the points whose levels reach into it.
struct Band {
  Range pixels;
  Range points;
};

/// For the value gradient. A task owns one band of one head, and adds to each pixel in the order of
/// the queries, so it needs no atomics and the bands' borders leave no trace in the result.
struct ScatterPlan {
  int threads;
  std::vector<Band> bands;
};

ScatterPlan plan_scatter(const Context& context, const Problem& problem);

/// As a Band, for the bordered kernel: whole rows of one level of one head.
struct LevelRows {
  Index head;
  Index level;
  Range rows;
  double cost;
};

std::vector<LevelRows> cut_levels(const Problem& problem, int threads);

}  // namespace gatherops::deform
