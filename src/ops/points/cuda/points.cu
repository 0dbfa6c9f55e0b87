// Brute force: a thread for each query, and a block for each cloud that is sampled.

#include "cuda/for_each.h"
#include "cuda/views.h"
#include "ops/points/cuda/choose.h"

namespace gatherops::points {

using namespace cuda;  // NOLINT(google-build-using-namespace)

namespace {

/// Whatever the offsets hold, no range leaves the rows.
struct DeviceClouds {
  View<2> points;
  View<1> offsets;
  Index rows;
  Index count;

  [[nodiscard]] GATHEROPS_DEVICE Range rows_of(Index cloud) const {
    if (!offsets.present()) return {0, rows};
    if (cloud >= count) return {0, 0};
    return intersect({offsets.index(cloud), offsets.index(cloud + 1)}, {0, rows});
  }

  [[nodiscard]] GATHEROPS_DEVICE Index cloud_of(Index row) const {
    Range clouds{0, count};
    while (clouds.size() > 1) {
      const Index middle = (clouds.begin + clouds.end) / 2;
      clouds =
          offsets.index(middle) <= row ? Range{middle, clouds.end} : Range{clouds.begin, middle};
    }
    return clouds.begin;
  }
};

DeviceClouds with_checked_offsets(const Queue& queue, const Clouds& given) {
  const DeviceClouds clouds{given.points, given.offsets, given.rows(), given.count()};
  if (!given.offsets) return clouds;
  const Alarm alarm = queue.alarm();
  for_each(queue, clouds.count + 1, [=] __device__(Index i) {
    const Index offset = clouds.offsets.index(i);
    const bool is_sound =
        i < clouds.count ? offset <= clouds.offsets.index(i + 1) : offset == clouds.rows;
    if (!is_sound || (i == 0 && offset != 0)) alarm.raise(Rule::kCloudOffsets);
  });
  return clouds;
}

template <class Real>
void find_neighbours(const Queue& queue, const NeighbourCall& call) {
  const DeviceClouds points = with_checked_offsets(queue, call.points);
  const DeviceClouds queries = with_checked_offsets(queue, call.queries);
  const View<2> rows = call.rows;
  const View<2> distances = call.distances;
  const Shell<Real> shell(call.ball.value_or(Ball{}));
  const Index k = call.k();
  for_each(queue, queries.rows, [=] __device__(Index query) {
    const Position<Real> centre = position_at<Real>(queries.points, query);
    const Range cloud = is_finite(centre) ? points.rows_of(queries.cloud_of(query)) : Range{0, 0};
    Index found = 0;
    Real worst = kInfinity<Real>;
    for (Index row = cloud.begin; row < cloud.end; ++row) {
      const Position<Real> point = position_at<Real>(points.points, row);
      const Real distance = squared_distance(point, centre);
      if (!distances.present()) {
        if (shell.holds(distance)) *rows.at<Index>(query, found++) = row;
        if (found == k) break;
      } else if (found < k ? is_finite(point) : distance < worst) {
        Index slot = found < k ? found++ : k - 1;
        for (; slot > 0 && *distances.at<Real>(query, slot - 1) > distance; --slot) {
          *distances.at<Real>(query, slot) = *distances.at<Real>(query, slot - 1);
          *rows.at<Index>(query, slot) = *rows.at<Index>(query, slot - 1);
        }
        *distances.at<Real>(query, slot) = distance;
        *rows.at<Index>(query, slot) = row;
        worst = *distances.at<Real>(query, found - 1);
      }
    }
    for (; found < k; ++found) {
      *rows.at<Index>(query, found) = -1;
      if (distances.present()) *distances.at<Real>(query, found) = kInfinity<Real>;
    }
  });
}

template <class Real>
struct Sampling {
  DeviceClouds clouds;
  View<2> rows;
  Index count;
  Real* gaps;  ///< From each point to the nearest one taken, squared; -1 if it cannot be taken.
};

template <class Real>
struct Farthest {
  Real gap;
  int row;

  GATHEROPS_DEVICE void include(const Farthest& other) {
    if (other.gap > gap || (other.gap == gap && other.row < row)) *this = other;
  }
};

constexpr int kSamplingWarps = 16;

template <class Real>
__global__ void sample_cloud(const __grid_constant__ Sampling<Real> sampling) {
  const Index cloud = block_index();
  const Range own = sampling.clouds.rows_of(cloud);
  // Slots take turns with two rows of these, so that one barrier each is enough.
  auto* const of_warps = reinterpret_cast<Farthest<Real>*>(shared_memory());
  Index taken = -1;
  for (Index slot = 0; slot < sampling.count; ++slot) {
    const View<2>& points = sampling.clouds.points;
    const Position<Real> sample = taken >= 0 ? position_at<Real>(points, taken) : Position<Real>{};
    Farthest<Real> best{-1, -1};
    for (Index i = thread_index(); i < own.size(); i += Index{kSamplingWarps} * kWarp) {
      const Index row = own.begin + i;
      const Position<Real> point = position_at<Real>(points, row);
      Real gap = is_finite(point) && row != taken ? kInfinity<Real> : -1;
      if (slot > 0 && gap > 0) gap = std::min(sampling.gaps[row], squared_distance(point, sample));
      sampling.gaps[row] = gap;
      best.include({gap, static_cast<int>(row)});
    }
    for (int mask = kWarp / 2; mask > 0; mask /= 2) {
      best.include({shuffle_xor(best.gap, mask), shuffle_xor(best.row, mask)});
    }
    Farthest<Real>* const shared = of_warps + slot % 2 * kSamplingWarps;
    if (thread_index() % kWarp == 0) shared[thread_index() / kWarp] = best;
    sync_block();
    for (int warp = 0; warp < kSamplingWarps; ++warp) best.include(shared[warp]);
    taken = best.row;
    if (thread_index() == 0) *sampling.rows.template at<Index>(cloud, slot) = taken;
  }
}

}  // namespace

void neighbours_cuda(Queue& queue, const NeighbourCall& call, const Config& /*config*/) {
  call.points.with_real([&]<class Real>(Real) { find_neighbours<Real>(queue, call); });
}

void farthest_cuda(Queue& queue, const SampleCall& call, const Config& /*config*/) {
  const DeviceClouds clouds = with_checked_offsets(queue, call.points);
  call.points.with_real([&]<class Real>(Real) {
    queue.launch(
        sample_cloud<Real>,
        {clouds.count, kSamplingWarps * kWarp, sizeof(Farthest<Real>) * 2 * kSamplingWarps},
        {clouds, call.rows, call.rows.shape()[1], queue.scratch<Real>(clouds.rows)});
  });
}

}  // namespace gatherops::points
