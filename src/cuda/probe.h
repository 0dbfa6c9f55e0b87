#pragma once

namespace gatherops::cuda {

/// A kernel that does nothing, compiled as all the others are. If a card can load it, it runs them.
const void* probe_kernel();

}  // namespace gatherops::cuda
