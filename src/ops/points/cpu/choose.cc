#include "ops/points/cpu/choose.h"

namespace gatherops::points {
namespace {

/// Splitting a leaf pays once some tens of queries read it.
Config neighbour_leaves(const NeighbourCall& call, const simd::Capabilities& /*cpu*/) {
  const Index least = call.ball ? 128 : 32;
  return {{"leaf", std::max(least, 16 * call.points.rows() / call.queries.rows())}};
}

/// A scan in row order stops at the k-th point that it finds in a ball.
bool scan_is_short(const NeighbourCall& call, const simd::Capabilities& /*cpu*/) {
  return call.ball && call.points.rows() <= 2048 * call.points.count();
}

Config sampling_leaves(const SampleCall& /*call*/, const simd::Capabilities& /*cpu*/) {
  return {{"leaf", 256}};
}

}  // namespace

constinit const simd::Chooser<NeighbourCall> kCpuNeighbours{
    {GATHEROPS_KERNEL(kCpuNeighbours, neighbours_brute_force), .runs_on = simd::has_vectors,
     .by_default = scan_is_short},
    {GATHEROPS_KERNEL(kCpuNeighbours, neighbours_tree), .runs_on = simd::has_vectors,
     .configure = neighbour_leaves},
    {GATHEROPS_KERNEL(kCpuNeighbours, neighbours_reference)},
};

constinit const simd::Chooser<SampleCall> kCpuFarthest{
    {GATHEROPS_KERNEL(kCpuFarthest, farthest_tree), .runs_on = simd::has_vectors,
     .configure = sampling_leaves},
    {GATHEROPS_KERNEL(kCpuFarthest, farthest_reference)},
};

}  // namespace gatherops::points
