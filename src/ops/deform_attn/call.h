#pragma once

#include <optional>
#include <vector>

#include "cuda/queue.h"
#include "gatherops/deform_attn.h"

namespace gatherops::deform {

/// Each block holds the level table in shared memory, and pixels and points are counted in 32 bits.
constexpr Index kMaxCudaLevels = 512;
constexpr Index kMaxCudaCount = Index{1} << 30;

/// Arguments whose shapes are checked. Level tables on the device have not been read.
struct Checked {
  TensorView value;
  TensorView shapes;
  std::optional<TensorView> starts;
  TensorView locations;
  TensorView weights;
  std::vector<Index> point_ends;  ///< For each level, where its points end among the K.
  SamplingMode mode;

  [[nodiscard]] Index points() const { return point_ends.empty() ? 0 : point_ends.back(); }
};

void cuda_forward(cuda::Queue& queue, const Checked& checked, const MutableTensorView& output);
void cuda_backward(cuda::Queue& queue, const Checked& checked, const TensorView& grad_output,
                   const DeformAttnGradients& gradients);

}  // namespace gatherops::deform
