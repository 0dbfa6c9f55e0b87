#include "ops/boxes/cpu/choose.h"

namespace gatherops::boxes {

constinit const simd::Chooser<OverlapCall> kCpuOverlap{
    {GATHEROPS_KERNEL(kCpuOverlap, box_overlap_simd), .runs_on = simd::has_vectors},
    {GATHEROPS_KERNEL(kCpuOverlap, box_overlap_reference)},
};

constinit const simd::Chooser<NmsCall, Tensor> kCpuNms{
    {GATHEROPS_KERNEL(kCpuNms, nms_simd), .runs_on = simd::has_vectors},
    {GATHEROPS_KERNEL(kCpuNms, nms_reference)},
};

constinit const simd::Chooser<ContainsCall> kCpuContains{
    {GATHEROPS_KERNEL(kCpuContains, box_contains_simd), .runs_on = simd::has_vectors},
    {GATHEROPS_KERNEL(kCpuContains, box_contains_reference)},
};

}  // namespace gatherops::boxes
