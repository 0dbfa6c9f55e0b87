// For a CUDA build that has no sm_90. Nothing calls this, as Hopper's kernels then run nowhere.

#include <stdexcept>

#include "cuda/sm90/probe.h"

namespace gatherops::cuda::sm90 {

std::vector<std::string> probe() { throw std::logic_error("gatherops was built without sm_90"); }

}  // namespace gatherops::cuda::sm90
