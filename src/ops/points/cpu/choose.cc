#include "ops/points/cpu/choose.h"

namespace gatherops::points {
namespace {

/// Splitting a leaf pays once some tens of queries read it. A root is in row order, so its scan can
/// stop at a ball's k-th point.
Config neighbour_leaves(const NeighbourCall& call, const simd::Capabilities& /*cpu*/) {
  const Index least = call.ball ? 128 : 32;
  const Index leaf = std::max(least, 16 * call.points.rows() / call.queries.rows());
  return {{"leaf", leaf}, {"root", std::max<Index>(leaf, call.ball ? 2048 : 0)}};
}

Config sampling_leaves(const SampleCall& /*call*/, const simd::Capabilities& /*cpu*/) {
  return {{"leaf", 256}};
}

}  // namespace

constinit const simd::Chooser<NeighbourCall> kCpuNeighbours{
    {GATHEROPS_KERNEL(kCpuNeighbours, neighbours_tree), .runs_on = simd::has_vectors,
     .configure = neighbour_leaves},
    {GATHEROPS_KERNEL(kCpuNeighbours, neighbours_brute_force), .runs_on = simd::has_vectors,
     .by_default = kOffByDefault},
    {GATHEROPS_KERNEL(kCpuNeighbours, neighbours_reference)},
};

constinit const simd::Chooser<SampleCall> kCpuFarthest{
    {GATHEROPS_KERNEL(kCpuFarthest, farthest_tree), .runs_on = simd::has_vectors,
     .configure = sampling_leaves},
    {GATHEROPS_KERNEL(kCpuFarthest, farthest_reference)},
};

}  // namespace gatherops::points
