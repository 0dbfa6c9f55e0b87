// The definitions of the point operators: every point against every other.

#include <limits>
#include <utility>

#include "core/config.h"
#include "ops/points/problem.h"

namespace gatherops::points {

void neighbours_reference(const Context& /*context*/, const NeighbourCall& call,
                          const Config& /*config*/) {
  const HostClouds points(call.points);
  const HostClouds queries(call.queries);
  const Matrix rows(call.rows);
  call.points.with_real([&]<class Real>(Real) {
    for (Index query = 0; query < queries.rows(); ++query) {
      const Position<Real> centre = queries.at<Real>(query);
      const Range cloud = points.rows_of(queries.cloud_of(query));
      std::vector<std::pair<Real, Index>> found;
      for (Index row = cloud.begin; row < cloud.end && is_finite(centre); ++row) {
        const Position<Real> point = points.at<Real>(row);
        const Real distance = squared_distance(point, centre);
        if (is_finite(point) && (!call.ball || Shell<Real>(*call.ball).holds(distance)))
          found.emplace_back(distance, row);
      }
      if (!call.ball) std::ranges::sort(found);
      found.resize(call.k(), {std::numeric_limits<Real>::infinity(), -1});
      for (Index slot = 0; slot < call.k(); ++slot) {
        *rows.at<Index>(query, slot) = found[slot].second;
        if (call.distances) Matrix(*call.distances).set(found[slot].first, query, slot);
      }
    }
  });
}

void farthest_reference(const Context& /*context*/, const SampleCall& call,
                        const Config& /*config*/) {
  const HostClouds points(call.points);
  const Matrix rows(call.rows);
  call.points.with_real([&]<class Real>(Real) {
    // From each point to the nearest one that is taken; -1 if it cannot be taken.
    std::vector<Real> gaps(points.rows(), -1);
    for (Index row = 0; row < points.rows(); ++row) {
      if (is_finite(points.at<Real>(row))) gaps[row] = std::numeric_limits<Real>::infinity();
    }
    for (Index cloud = 0; cloud < points.count(); ++cloud) {
      const auto [begin, end] = points.rows_of(cloud);
      for (Index slot = 0; slot < call.rows.shape()[1]; ++slot) {
        const Index best =
            std::max_element(gaps.begin() + begin, gaps.begin() + end) - gaps.begin();
        const bool is_spare = best == end || gaps[best] < 0;
        *rows.at<Index>(cloud, slot) = is_spare ? -1 : best;
        if (is_spare) continue;
        gaps[best] = -1;
        for (Index row = begin; row < end; ++row) {
          gaps[row] =
              std::min(gaps[row], squared_distance(points.at<Real>(row), points.at<Real>(best)));
        }
      }
    }
  });
}

}  // namespace gatherops::points
