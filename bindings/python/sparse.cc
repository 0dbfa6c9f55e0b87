#include "gatherops/sparse.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "bindings.h"
#include "core/views.h"
#include "frontend/checker.h"
#include "gatherops/map_tensors.h"
#include "ops/sparse/map/call.h"
#include "ops/sparse/map_data.h"
#include "ops/sparse/tiles.h"
#include "tensors.h"
#include "torch_factory.h"

namespace gatherops::python {
namespace {

using sparse::MapData;
using Ints = std::vector<Index>;

template <class... Tensors>
nb::tuple objects_of(const Tensors&... tensors) {
  return nb::make_tuple(TorchFactory::object_of(tensors)...);
}

Dims dims_of(std::string_view op, std::string_view name, const Ints& values) {
  if (std::ssize(values) > sparse::kMaxAxes) {
    Checker(op).fail(name, " must have 1 to ", sparse::kMaxAxes, " axes, got ", values.size());
  }
  return Dims(values);
}

nb::tuple kernel_map(nb::handle coords, const Ints& spatial_shape, const Ints& kernel_size,
                     const Ints& stride, const Ints& padding, const Ints& dilation,
                     const Ints& output_padding, bool submanifold, bool transposed,
                     bool keep_repeats, nb::handle out_coords, nb::handle offsets, bool is_sorted) {
  constexpr std::string_view kOp = "kernel_map";
  const Borrower borrow(kOp);
  const TensorView view = borrow("coords", coords);
  const Dims shape = dims_of(kOp, "spatial_shape", spatial_shape);
  const sparse::KernelMapOptions options{Dims(kernel_size),
                                         Dims(stride),
                                         Dims(padding),
                                         Dims(dilation),
                                         Dims(output_padding),
                                         submanifold,
                                         transposed,
                                         borrow.unless_none("out_coords", out_coords),
                                         borrow.unless_none("offsets", offsets),
                                         keep_repeats};
  const auto build = is_sorted ? sparse::map_of_sorted_sites : sparse::kernel_map;
  MapData map = MapData::of(
      borrow.run([&](const Context& context) { return build(context, view, shape, options); }));
  if (submanifold) {  // An op cannot return one tensor twice.
    map.outputs.order = TorchFactory().empty(DType::kInt32, {0}, view.device());
    map.outputs.coords = TorchFactory().empty(view.dtype(), {0, view.shape()[1]}, view.device());
  }
  // NOLINTBEGIN(bugprone-unchecked-optional-access): only a map from pairs has no coordinates.
  return objects_of(map.tap_starts, map.inputs.order, map.inputs.own, map.inputs.other,
                    *map.inputs.coords, map.outputs.order, *map.outputs.coords);
  // NOLINTEND(bugprone-unchecked-optional-access)
}

nb::tuple map_from_pairs(nb::handle in_rows, nb::handle out_rows, nb::handle taps, Index num_in,
                         Index num_out, const Ints& kernel_size) {
  constexpr std::string_view kOp = "KernelMap.from_pairs";
  const Borrower borrow(kOp);
  const TensorView ins = borrow("in_rows", in_rows);
  const TensorView outs = borrow("out_rows", out_rows);
  const TensorView through = borrow("taps", taps);
  const sparse::PairOptions options{num_in, num_out, dims_of(kOp, "kernel_size", kernel_size)};
  const MapData map = MapData::of(borrow.run([&](const Context& context) {
    return sparse::KernelMap::from_pairs(context, ins, outs, through, options);
  }));
  return objects_of(map.tap_starts, map.inputs.order, map.inputs.own, map.inputs.other,
                    map.outputs.order, map.outputs.own, map.outputs.other);
}

/// The tensors do not say how the taps are arranged. A weight does.
sparse::KernelMap borrow_map(const Borrower& borrow, const nb::tuple& tensors,
                             const Dims& kernel_size) {
  const auto at = [&](std::size_t i) { return borrow("kmap", tensors[i]); };
  return sparse::map_of({at(0), at(1), at(2), at(3), at(4), at(5), at(6)}, kernel_size);
}

/// `tiles` are those of `targets`, or None.
sparse::KernelMap borrow_conv_map(const Borrower& borrow, const nb::tuple& tensors,
                                  const TensorView& weight, nb::handle tiles,
                                  sparse::Side MapData::* targets) {
  MapData map = MapData::of(
      borrow_map(borrow, tensors, weight.rank() > 2 ? without_last(weight.shape(), 2) : Dims{}));
  if (!tiles.is_none()) (map.*targets).tiles = Tensor(borrow("kmap", tiles), nullptr);
  return MapData::wrap(std::move(map));
}

nb::object tiles(const nb::tuple& kmap, const Ints& kernel_size, bool of_outputs) {
  const Borrower borrow("sparse.conv");
  const sparse::KernelMap map =
      borrow_map(borrow, kmap, dims_of("sparse.conv", "kernel_size", kernel_size));
  const auto found = borrow.run(
      [&](const Context& context) { return sparse::tiles_of(context, map, of_outputs); });
  return found ? TorchFactory::object_of(*found) : nb::none();
}

/// The ops take no such argument, as the shapes tell.
Index groups_of(const TensorView& features, const TensorView& weight) {
  if (features.rank() != 2 || weight.rank() < 2) return 1;
  const Index depth = weight.shape()[weight.rank() - 2];
  return depth > 0 ? std::max<Index>(features.shape()[1] / depth, 1) : 1;
}

void conv(nb::handle features, nb::handle weight, nb::handle bias, nb::handle residual, bool relu,
          const nb::tuple& kmap, nb::handle out_tiles, nb::handle output) {
  const Borrower borrow("sparse.conv");
  const TensorView x = borrow("features", features);
  const TensorView w = borrow("weight", weight);
  const sparse::ConvOptions options{
      .bias = borrow.unless_none("bias", bias),
      .residual = borrow.unless_none("residual", residual),
      .activation = relu ? sparse::Activation::kRelu : sparse::Activation::kNone,
      .groups = groups_of(x, w)};
  const sparse::KernelMap map = borrow_conv_map(borrow, kmap, w, out_tiles, &MapData::outputs);
  const MutableTensorView out = borrow("output", output);
  borrow.run([&](const Context& context) { sparse::conv(context, x, w, map, out, options); });
}

void conv_backward(nb::handle features, nb::handle weight, const nb::tuple& kmap,
                   nb::handle in_tiles, nb::handle grad_output, const nb::tuple& gradients) {
  const Borrower borrow("sparse.conv_backward");
  const TensorView x = borrow("features", features);
  const TensorView w = borrow("weight", weight);
  const sparse::KernelMap map = borrow_conv_map(borrow, kmap, w, in_tiles, &MapData::inputs);
  const TensorView incoming = borrow("grad_output", grad_output);
  const sparse::ConvGradients wanted{
      .features = borrow.unless_none("gradients.features", gradients[0]),
      .weight = borrow.unless_none("gradients.weight", gradients[1]),
      .bias = borrow.unless_none("gradients.bias", gradients[2]),
      .groups = groups_of(x, w)};
  borrow.run(
      [&](const Context& context) { sparse::conv_backward(context, x, w, map, incoming, wanted); });
}

}  // namespace

void bind_sparse(nb::module_& module) {
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  const auto left_out = nb::arg().none() = nb::none();
  module.def("sparse_kernel_map", kernel_map, any, any, any, any, any, any, any, any, any,
             nb::arg() = false, left_out, left_out, nb::arg("is_sorted") = false);
  module.def("sparse_map_from_pairs", map_from_pairs);
  module.def("sparse_conv", conv, any, any, optional, optional, any, any, optional, any);
  module.def("sparse_tiles", tiles);
  module.def("sparse_conv_backward", conv_backward, any, any, any, optional, any, any);
}

}  // namespace gatherops::python
