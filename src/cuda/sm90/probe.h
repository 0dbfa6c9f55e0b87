#pragma once

#include <string>
#include <vector>

namespace gatherops::cuda::sm90 {

/// Runs each form of wgmma that the kernels use, and an mbarrier, on the first GPU, which must be
/// sm_90. Returns where it differs from the rules that the kernels rely on. It cannot hang.
std::vector<std::string> probe();

}  // namespace gatherops::cuda::sm90
