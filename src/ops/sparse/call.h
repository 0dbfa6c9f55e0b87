#pragma once

#include <functional>
#include <optional>

#include "cuda/queue.h"
#include "ops/sparse/map_call.h"
#include "ops/sparse/voxel_call.h"

// The CUDA back end. Each call mirrors the problem of the same name, on tensors in place of rows.

namespace gatherops::sparse {

constexpr Index kMaxCudaChannels = Index{1} << 24;

void cuda_conv(cuda::Queue& queue, const Pairs& pairs, const TensorView& sources,
               const TensorView& weight, const std::optional<TensorView>& bias,
               const MutableTensorView& targets);
void cuda_weight_gradient(cuda::Queue& queue, const Pairs& pairs, const TensorView& features,
                          const TensorView& grad_output, const MutableTensorView& gradient);
void cuda_bias_gradient(cuda::Queue& queue, const TensorView& grad_output,
                        const MutableTensorView& gradient);

void cuda_pool(cuda::Queue& queue, const Pairs& pairs, bool maximum, const TensorView& features,
               const MutableTensorView& output);
void cuda_pool_gradient(cuda::Queue& queue, const Pairs& forward, const Pairs& backward,
                        const std::optional<TensorView>& max_of, const TensorView& grad_output,
                        const MutableTensorView& gradient);

// Each of the next three waits for the stream once.

/// Fills `problem.coords` from `coords`. `check_box` must throw if their box is unusable.
FoundPairs cuda_map(cuda::Queue& queue, const MapProblem& problem, const TensorView& coords,
                    const std::function<void(const Box&)>& check_box);

/// `lists` holds the input rows, output rows and taps. Nothing if one is out of range.
std::optional<MapData> cuda_from_pairs(cuda::Queue& queue, const std::array<TensorView, 3>& lists,
                                       const PairOptions& options);

/// Reads `points`, not the problem's rows.
Voxels cuda_voxels(cuda::Queue& queue, const VoxelProblem& problem, const TensorView& points);

Tensor cuda_rows_in_order(const cuda::Queue& queue, Index rows);

}  // namespace gatherops::sparse
