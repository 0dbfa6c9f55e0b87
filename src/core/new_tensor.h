#pragma once

#include "gatherops/context.h"
#include "gatherops/tensor.h"

namespace gatherops {

/// An uninitialised, contiguous result from the context's factory. For the calling thread only.
Tensor new_tensor(const Context& context, DType dtype, const Dims& shape, Device device = {});

template <class T>
T* data_of(const MutableTensorView& view) {
  return static_cast<T*>(view.data());
}

}  // namespace gatherops
