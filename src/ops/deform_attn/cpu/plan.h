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

double points_per_pixel(const Problem& problem);

/// For the passes that read `value`. A task is a run of one head's queries.
struct GatherPlan {
  int threads;
  Index parts;  ///< Tasks for each head.
  /// Whether a thread first copies its head to dense float rows. In place, a head's pixels lie M *
  /// D elements apart and use only a few of the cache's sets.
  bool packed;
  Index queries;

  [[nodiscard]] Index head_of(Index task) const { return task / parts; }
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

}  // namespace gatherops::deform
