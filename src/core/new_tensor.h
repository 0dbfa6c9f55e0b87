#pragma once

#include "core/arithmetic.h"
#include "gatherops/context.h"
#include "gatherops/tensor.h"

namespace gatherops {

/// The size of a contiguous tensor. Throws std::bad_alloc if it overflows.
Index checked_bytes(DType dtype, const Dims& shape);

/// An uninitialised, contiguous CPU result from the context's factory. For the calling thread only.
Tensor new_tensor(const Context& context, DType dtype, const Dims& shape);

template <class T>
T* data_of(const MutableTensorView& view) {
  return static_cast<T*>(view.data());
}

}  // namespace gatherops
