// Stands in for the CUDA back end in a build without it. The checks refuse every CUDA tensor, so
// nothing else here is reached.

#include <stdexcept>

#include "cuda/runtime.h"
#include "ops/attention/call.h"
#include "ops/deform_attn/call.h"
#include "ops/rope/call.h"
#include "ops/sparse/call.h"

namespace gatherops {
namespace {

[[noreturn]] void absent() { throw std::logic_error("gatherops: this build has no CUDA back end"); }

}  // namespace

std::string cuda::architectures() { return {}; }  // NOLINT(modernize-use-string-view)

std::optional<std::string> cuda::refusal(int /*device*/) {
  return "this build has no CUDA back end, because " GATHEROPS_WHY_NO_CUDA;
}

bool cuda::is_capturing(int, void*) { absent(); }
std::optional<void*> cuda::DeviceScope::enter(int) { absent(); }
void cuda::DeviceScope::leave(void*) noexcept {}
void* cuda::allocate(std::size_t, void*) { absent(); }
void cuda::release(void*, int, std::optional<void*>) noexcept {}
void cuda::fill(void*, int, std::size_t, void*) { absent(); }
void cuda::copy_and_wait(void*, const void*, std::size_t, void*) { absent(); }
void cuda::launch(const Launch&) { absent(); }

void deform::cuda_forward(cuda::Queue&, const Checked&, const MutableTensorView&) { absent(); }
void deform::cuda_backward(cuda::Queue&, const Checked&, const TensorView&,
                           const DeformAttnGradients&) {
  absent();
}
void rotary::cuda_rotate(cuda::Queue&, const Checked&) { absent(); }
void rotary::cuda_table(cuda::Queue&, const MutableTensorView&, const RopeTableOptions&) {
  absent();
}
void attend::cuda_attend(cuda::Queue&, const Checked&) { absent(); }
void attend::cuda_write(cuda::Queue&, const CacheWrite&) { absent(); }
void attend::cuda_merge(cuda::Queue&, const Merge&) { absent(); }

namespace sparse {

using cuda::Queue;
using In = const TensorView&;
using Maybe = const std::optional<TensorView>&;
using Out = const MutableTensorView&;

void cuda_conv(Queue&, const Pairs&, In, In, Maybe, Out) { absent(); }
void cuda_weight_gradient(Queue&, const Pairs&, In, In, Out) { absent(); }
void cuda_bias_gradient(Queue&, In, Out) { absent(); }
void cuda_pool(Queue&, const Pairs&, bool, In, Out) { absent(); }
void cuda_pool_gradient(Queue&, const Pairs&, const Pairs&, Maybe, In, Out) { absent(); }
FoundPairs cuda_map(Queue&, const MapProblem&, In, const std::function<void(const Box&)>&) {
  absent();
}
std::optional<MapData> cuda_from_pairs(Queue&, const std::array<TensorView, 3>&,
                                       const PairOptions&) {
  absent();
}
Voxels cuda_voxels(Queue&, const VoxelProblem&, In) { absent(); }
Tensor cuda_rows_in_order(const Queue&, Index) { absent(); }

}  // namespace sparse
}  // namespace gatherops
