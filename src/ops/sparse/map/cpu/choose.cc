#include "ops/sparse/map/cpu/choose.h"

#include <algorithm>

#include "core/views.h"

namespace gatherops::sparse {
namespace {

using simd::Capabilities;

template <class Problem>
bool has_keys(const Problem& problem, const Capabilities& /*cpu*/) {
  return problem.layout.fits();
}

bool has_rows(const MapProblem& problem, const Capabilities& cpu) {
  return problem.rows() > 0 && has_keys(problem, cpu);
}

bool supports_list(const MapProblem& problem, const Capabilities& cpu) {
  return has_rows(problem, cpu) && !problem.submanifold && !problem.transposed &&
         std::ranges::all_of(problem.axes, [](const Axis& axis) { return axis.dilation == 1; });
}

/// Merging takes every tap for every site, but is several times faster for each.
bool has_few_pairs_for_its_taps(const MapProblem& problem, const Capabilities& /*cpu*/) {
  return element_count(problem.kernel_size) > 256 * problem.most_pairs_each();
}

}  // namespace

constinit const simd::Chooser<MapProblem, FoundPairs> kCpuMap{
    {GATHEROPS_KERNEL(kCpuMap, map_list), .runs_on = simd::has_vectors, .supports = supports_list,
     .by_default = has_few_pairs_for_its_taps},
    {GATHEROPS_KERNEL(kCpuMap, map_merge), .runs_on = simd::has_vectors, .supports = has_rows},
    {GATHEROPS_KERNEL(kCpuMap, map_wide), .runs_on = simd::has_vectors},
    {GATHEROPS_KERNEL(kCpuMap, map_reference)},
};

constinit const simd::Chooser<OntoProblem, FoundPairs> kCpuMapOnto{
    {GATHEROPS_KERNEL(kCpuMapOnto, map_onto_merge), .runs_on = simd::has_vectors,
     .supports = has_keys<OntoProblem>},
    {GATHEROPS_KERNEL(kCpuMapOnto, map_onto_wide), .runs_on = simd::has_vectors},
    {GATHEROPS_KERNEL(kCpuMapOnto, map_onto_reference)},
};

constinit const simd::Chooser<FromPairsCall, std::optional<MapData>> kCpuFromPairs{
    {GATHEROPS_KERNEL(kCpuFromPairs, from_pairs_sort)},
};

}  // namespace gatherops::sparse
