#include "ops/sparse/lookup/cpu/choose.h"

namespace gatherops::sparse {
namespace {

bool gathers_floats(const GatherCall& call, const simd::Capabilities& /*cpu*/) {
  return simd::is_vector_dtype(call.source.dtype()) && call.source.shape()[1] > 0;
}

bool scatters_floats(const ScatterCall& call, const simd::Capabilities& /*cpu*/) {
  return simd::is_vector_dtype(call.values.upper.dtype());
}

}  // namespace

constinit const simd::Chooser<FindCall> kCpuFind{
    {GATHEROPS_KERNEL(kCpuFind, find_hash), .runs_on = simd::has_vectors},
    {GATHEROPS_KERNEL(kCpuFind, find_reference)},
};

constinit const simd::Chooser<UniqueCall, UniqueResult> kCpuUnique{
    {GATHEROPS_KERNEL(kCpuUnique, unique_hash), .runs_on = simd::has_vectors},
    {GATHEROPS_KERNEL(kCpuUnique, unique_reference)},
};

constinit const simd::Chooser<GatherCall> kCpuGather{
    {GATHEROPS_KERNEL(kCpuGather, gather_simd), .runs_on = simd::has_vectors,
     .supports = gathers_floats},
    {GATHEROPS_KERNEL(kCpuGather, gather_reference)},
};

constinit const simd::Chooser<ScatterCall> kCpuScatter{
    {GATHEROPS_KERNEL(kCpuScatter, scatter_simd), .runs_on = simd::has_vectors,
     .supports = scatters_floats},
    {GATHEROPS_KERNEL(kCpuScatter, scatter_reference)},
};

}  // namespace gatherops::sparse
