// The sparse operators' calls and choosers. Maps and convolution have bindings of their own.

#include <algorithm>

#include "frontend/kernel_list.h"
#include "frontend/op_def.h"
#include "gatherops/map_tensors.h"
#include "ops/sparse/conv/cpu/choose.h"
#include "ops/sparse/conv/cuda/choose.h"
#include "ops/sparse/lookup/definition.h"
#include "ops/sparse/map/cpu/choose.h"
#include "ops/sparse/map/cuda/choose.h"
#include "ops/sparse/pool/cpu/choose.h"
#include "ops/sparse/pool/cuda/choose.h"
#include "ops/sparse/voxelize/cpu/choose.h"
#include "ops/sparse/voxelize/cuda/choose.h"
#include "registry/operators.h"

namespace gatherops {
namespace {

sparse::KernelMap map_in(const Frame& frame) {
  return sparse::map_of({frame.tensor("tap_starts"), frame.tensor("in_order"),
                         frame.tensor("in_own"), frame.tensor("in_other"),
                         frame.tensor("out_order"), frame.tensor("out_own"),
                         frame.tensor("out_other")});
}

void run_pool(const Context& context, Frame& frame) {
  const TensorView features = frame.tensor("features");
  const sparse::KernelMap map = map_in(frame);
  (frame.flag("maximum") ? sparse::max_pool : sparse::avg_pool)(
      context, features, map, frame.result("output", {map.num_out(), size_at(features, -1)}));
}

void run_pool_backward(const Context& context, Frame& frame) {
  const TensorView incoming = frame.tensor("grad_output");
  const sparse::KernelMap map = map_in(frame);
  const MutableTensorView gradient =
      frame.result("grad_features", {map.num_in(), size_at(incoming, -1)});
  if (const auto features = frame.optional_tensor("max_of")) {
    sparse::max_pool_backward(context, *features, map, incoming, gradient);
  } else {
    sparse::avg_pool_backward(context, map, incoming, gradient);
  }
}

void run_voxelize(const Context& context, Frame& frame) {
  sparse::VoxelizeOptions options{.max_points = frame.optional<std::int64_t>("max_points"),
                                  .max_voxels = frame.optional<std::int64_t>("max_voxels")};
  std::ranges::copy(frame.get<Frame::Reals>("voxel_size"), options.voxel_size.begin());
  std::ranges::copy(frame.get<Frame::Reals>("point_range"), options.point_range.begin());
  const sparse::Voxels voxels = sparse::voxelize(context, frame.tensor("points"), options);
  frame.set_result("features", voxels.features);
  frame.set_result("coords", voxels.coords);
  frame.set_result("counts", voxels.counts);
  frame.set_result("point_to_voxel", voxels.point_to_voxel);
}

}  // namespace

std::vector<OpDef> sparse_calls() {
  using namespace param;  // NOLINT(google-build-using-namespace)
  const Parameters map{tensor("tap_starts"), tensor("in_order"),  tensor("in_own"),
                       tensor("in_other"),   tensor("out_order"), tensor("out_own"),
                       tensor("out_other")};
  std::vector<OpDef> calls{
      {"sparse_pool",
       Parameters{tensor("features"), flag("maximum")} + map,
       {{"output"}},
       run_pool,
       "SparsePool"},
      {"sparse_pool_backward",
       Parameters{tensor("grad_output"), tensor("max_of").optional()} + map,
       {{"grad_features"}},
       run_pool_backward},
      {.name = "voxelize",
       .parameters = {tensor("points"), reals("voxel_size", 3), reals("point_range", 6),
                      integer("max_points").optional(), integer("max_voxels").optional()},
       .results = {{"features"},
                   {"coords", DType::kInt32},
                   {"counts", DType::kInt32},
                   {"point_to_voxel", DType::kInt64}},
       .run = run_voxelize,
       .node = "Voxelize",
       .sizes_depend_on_data = true},
  };
  std::ranges::move(lookup_calls(), std::back_inserter(calls));
  return calls;
}

void sparse_kernels(KernelList& list) {
  list.add("kernel_map", sparse::kCpuMap, sparse::kCudaMap);
  list.add("kernel_map_onto", sparse::kCpuMapOnto, sparse::kCudaMapOnto);
  list.add("from_pairs", sparse::kCpuFromPairs, sparse::kCudaFromPairs);
  list.add_for_gpu("tiles", sparse::kCudaTiles);
  list.add("conv", sparse::kCpuConv, sparse::kCudaConv);
  list.add("conv_weight_gradient", sparse::kCpuWeightGradient, sparse::kCudaWeightGradient);
  list.add("depthwise", sparse::kCpuDepthwise, sparse::kCudaDepthwise);
  list.add("depthwise_weight_gradient", sparse::kCpuDepthwiseGradient,
           sparse::kCudaDepthwiseGradient);
  list.add("conv_bias_gradient", sparse::kCpuBiasGradient, sparse::kCudaBiasGradient);
  list.add("pool", sparse::kCpuPool, sparse::kCudaPool);
  list.add("pool_gradient", sparse::kCpuPoolGradient, sparse::kCudaPoolGradient);
  list.add("voxelize", sparse::kCpuVoxelize, sparse::kCudaVoxelize);
  lookup_kernels(list);
}

}  // namespace gatherops
