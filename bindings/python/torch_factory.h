#pragma once

#include "bindings.h"
#include "gatherops/context.h"

namespace gatherops::python {

/// Makes results as torch tensors. Only empty() may be called without the GIL.
class TorchFactory final : public TensorFactory {
 public:
  [[nodiscard]] Tensor empty(DType dtype, const Dims& shape, Device device) override;

  /// The torch tensor behind one that a TorchFactory made.
  [[nodiscard]] static nb::object object_of(const Tensor& tensor);
};

}  // namespace gatherops::python
