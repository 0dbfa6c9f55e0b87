#include <memory>
#include <utility>

#include "call.h"

namespace gatherops::c_api {
namespace {

void hand_over(const Call& call, sparse::KernelMap map, gatherops_kernel_map** to) {
  gatherops_kernel_map*& result = call.required("the pointer for the result", to);
  result = new gatherops_kernel_map{std::move(map)};
}

gatherops_ints ints_of(const Dims& dims) { return {dims.begin(), dims.size()}; }

}  // namespace
}  // namespace gatherops::c_api

// NOLINTBEGIN(google-build-using-namespace): C has no namespaces.
using namespace gatherops;
using namespace gatherops::c_api;
// NOLINTEND(google-build-using-namespace)

gatherops_status gatherops_kernel_map_create(const gatherops_context* context,
                                             const gatherops_kernel_map_args* given,
                                             gatherops_kernel_map** map) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const sparse::KernelMapOptions defaults;
    const sparse::KernelMapOptions options{
        .kernel_size = call.dims("args.kernel_size", args.kernel_size),
        .stride = call.dims("args.stride", args.stride, defaults.stride),
        .padding = call.dims("args.padding", args.padding, defaults.padding),
        .dilation = call.dims("args.dilation", args.dilation, defaults.dilation),
        .output_padding =
            call.dims("args.output_padding", args.output_padding, defaults.output_padding),
        .submanifold = args.submanifold != 0,
        .transposed = args.transposed != 0,
        .out_coords = GATHEROPS_OPTIONAL(args.out_coords),
        .offsets = GATHEROPS_OPTIONAL(args.offsets),
        .keep_repeats = args.keep_repeats != 0};
    const Dims shape = call.dims("args.spatial_shape", args.spatial_shape);
    hand_over(call,
              sparse::kernel_map(call.context(), GATHEROPS_TENSOR(args.coords), shape, options),
              map);
  });
}

gatherops_status gatherops_kernel_map_from_pairs(const gatherops_context* context,
                                                 const gatherops_pairs_args* given,
                                                 gatherops_kernel_map** map) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const sparse::PairOptions options{args.num_in, args.num_out,
                                      call.dims("args.kernel_size", args.kernel_size)};
    hand_over(call,
              sparse::KernelMap::from_pairs(call.context(), GATHEROPS_TENSOR(args.in_rows),
                                            GATHEROPS_TENSOR(args.out_rows),
                                            GATHEROPS_TENSOR(args.taps), options),
              map);
  });
}

gatherops_status gatherops_kernel_map_inverse(const gatherops_kernel_map* map,
                                              gatherops_kernel_map** inverse) {
  return guarded(__func__, nullptr, [&](const Call& call) {
    hand_over(call, call.required("map", map).map.inverse(), inverse);
  });
}

gatherops_status gatherops_kernel_map_tiled(const gatherops_context* context,
                                            const gatherops_kernel_map* map,
                                            gatherops_kernel_map** tiled) {
  return guarded(__func__, context, [&](const Call& call) {
    hand_over(call, call.required("map", map).map.tiled(call.context()), tiled);
  });
}

gatherops_status gatherops_kernel_map_describe(const gatherops_kernel_map* map,
                                               gatherops_kernel_map_info* info) {
  return guarded(__func__, nullptr, [&](const Call& call) {
    const sparse::KernelMap& own = call.required("map", map).map;
    const std::optional<TensorView> coords = own.out_coords();
    call.write("info",
               {0, own.num_in(), own.num_out(), own.num_pairs(), ints_of(own.kernel_size()),
                ints_of(own.out_shape()), coords ? described(*coords) : gatherops_tensor{}},
               info);
  });
}

void gatherops_kernel_map_release(gatherops_kernel_map* map) { delete map; }

gatherops_status gatherops_kernel_map_release_after(const gatherops_context* context,
                                                    gatherops_kernel_map* map) {
  return guarded(__func__, context, [&](const Call& call) {
    if (map != nullptr) std::move(map->map).release_after(call.context());
    delete map;
  });
}

gatherops_status gatherops_sparse_conv(const gatherops_context* context,
                                       const gatherops_sparse_conv_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    sparse::conv(call.context(), GATHEROPS_TENSOR(args.features), GATHEROPS_TENSOR(args.weight),
                 call.required("args.map", args.map).map, GATHEROPS_TENSOR(args.output),
                 {GATHEROPS_OPTIONAL(args.bias), GATHEROPS_OPTIONAL(args.residual),
                  args.relu != 0 ? sparse::Activation::kRelu : sparse::Activation::kNone,
                  args.groups != 0 ? args.groups : 1});
  });
}

gatherops_status gatherops_sparse_conv_backward(
    const gatherops_context* context, const gatherops_sparse_conv_args* given,
    const gatherops_sparse_conv_gradients* given_gradients) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const auto gradients = call.read("gradients", given_gradients);
    if (args.relu != 0) {
      call.fail("args.relu", "must be 0 in this call; zero gradients.output where the output is 0");
    }
    sparse::conv_backward(
        call.context(), GATHEROPS_TENSOR(args.features), GATHEROPS_TENSOR(args.weight),
        call.required("args.map", args.map).map, GATHEROPS_TENSOR(gradients.output),
        {GATHEROPS_OPTIONAL(gradients.features), GATHEROPS_OPTIONAL(gradients.weight),
         GATHEROPS_OPTIONAL(gradients.bias), args.groups != 0 ? args.groups : 1});
  });
}

gatherops_status gatherops_sparse_pool(const gatherops_context* context,
                                       const gatherops_sparse_pool_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const auto pool = args.maximum != 0 ? sparse::max_pool : sparse::avg_pool;
    pool(call.context(), GATHEROPS_TENSOR(args.features), call.required("args.map", args.map).map,
         GATHEROPS_TENSOR(args.output));
  });
}

gatherops_status gatherops_sparse_pool_backward(
    const gatherops_context* context, const gatherops_sparse_pool_args* given,
    const gatherops_sparse_pool_gradients* given_gradients) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const auto gradients = call.read("gradients", given_gradients);
    const sparse::KernelMap& map = call.required("args.map", args.map).map;
    const TensorView incoming = GATHEROPS_TENSOR(gradients.output);
    const MutableTensorView to = GATHEROPS_TENSOR(gradients.features);
    if (args.maximum == 0) return sparse::avg_pool_backward(call.context(), map, incoming, to);
    sparse::max_pool_backward(call.context(), GATHEROPS_TENSOR(args.features), map, incoming, to);
  });
}

gatherops_status gatherops_voxelize(const gatherops_context* context,
                                    const gatherops_voxelize_args* given,
                                    gatherops_voxels* voxels) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    auto owner = std::make_unique<sparse::Voxels>(
        sparse::voxelize(call.context(), GATHEROPS_TENSOR(args.points),
                         {std::to_array(args.voxel_size), std::to_array(args.point_range),
                          value_at(args.max_points), value_at(args.max_voxels)}));
    call.write("voxels",
               {0, nullptr, described(owner->features), described(owner->coords),
                described(owner->counts), described(owner->point_to_voxel)},
               voxels);
    voxels->owner = owner.release();
  });
}

void gatherops_voxels_release(gatherops_voxels* voxels) {
  if (voxels != nullptr) delete static_cast<sparse::Voxels*>(std::exchange(voxels->owner, nullptr));
}
