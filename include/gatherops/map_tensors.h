#pragma once

#include <array>

#include "gatherops/sparse.h"

// A kernel map as plain tensors, for runtimes that can pass nothing else from one node to the next.

#pragma GCC visibility push(default)
namespace gatherops::sparse {

/// One int64 vector that belongs to the whole map, three int32 vectors of its inputs, and three of
/// its outputs. The first of a side's three has one element for each row. Exchanging the sides
/// inverts the map. What the vectors hold may differ between releases, so do not store them.
using MapTensors = std::array<TensorView, 7>;

/// They live as long as the map does.
[[nodiscard]] MapTensors tensors_of(const KernelMap& map);

/// A map that borrows `tensors`, and has no coordinates. Each call on it checks them first, except
/// on a GPU, where that takes Context::check_indices. Pooling needs no `kernel_size`.
[[nodiscard]] KernelMap map_of(const MapTensors& tensors, const Dims& kernel_size = {});

}  // namespace gatherops::sparse
#pragma GCC visibility pop
