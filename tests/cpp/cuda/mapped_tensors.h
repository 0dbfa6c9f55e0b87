#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "core/views.h"
#include "gatherops/tensor.h"

namespace gatherops {

constexpr Device kGpu{.type = DeviceType::kCuda};

/// GPU tensors in pinned host memory, which a test can read once it has waited.
class MappedTensors {
 public:
  /// `values` repeat to fill it.
  template <class T>
  MutableTensorView tensor(const Dims& shape, const std::vector<T>& values, DType dtype) {
    void* memory = nullptr;
    cudaMallocHost(&memory, element_count(shape) * sizeof(T));
    owners_.emplace_back(memory, cudaFreeHost);
    for (Index i = 0; i < element_count(shape); ++i)
      static_cast<T*>(memory)[i] = values[i % values.size()];
    return {memory, dtype, shape, contiguous_strides(shape), kGpu};
  }

  template <class T>
  MutableTensorView tensor(const Dims& shape, const std::vector<T>& values) {
    return tensor(shape, values, kDTypeOf<T>);
  }

 private:
  std::vector<std::shared_ptr<void>> owners_;
};

}  // namespace gatherops
