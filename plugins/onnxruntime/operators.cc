// docs/deploy/onnx_operators.md lists each operator's inputs and attributes. Stored graphs depend
// on them, so only ever add optional ones.

#include "operators.h"

#include <algorithm>

#include "frontend/op_def.h"

namespace gatherops::ort {
namespace {

Dims dims_of(const Attributes& attributes, const char* name, const Dims& fallback = {}) {
  const auto values = attributes.integers(name);
  return values ? Dims(*values) : fallback;
}

/// The same rows of nothing: a submanifold map's outputs are its inputs.
TensorView without_rows(const TensorView& view) {
  Dims shape = view.shape();
  shape[0] = 0;
  return {view.data(), view.dtype(), shape, view.strides(), view.device()};
}

Kernel kernel_map_node(const Attributes& attributes) {
  sparse::KernelMapOptions window;
  window.kernel_size = dims_of(attributes, "kernel_size");
  window.stride = dims_of(attributes, "stride", window.stride);
  window.padding = dims_of(attributes, "padding", window.padding);
  window.dilation = dims_of(attributes, "dilation", window.dilation);
  window.output_padding = dims_of(attributes, "output_padding", window.output_padding);
  window.submanifold = attributes.flag("submanifold");
  window.transposed = attributes.flag("transposed");
  window.keep_repeats = attributes.flag("keep_repeats");
  return [window](const Run& run) {
    sparse::KernelMapOptions options = window;
    options.out_coords = run.optional_input(2);
    options.offsets = run.optional_input(3);
    const TensorView coords = run.input(0);
    const sparse::KernelMap map =
        sparse::kernel_map(run.context(), coords, Dims(run.numbers<std::int64_t>(1)), options);
    const sparse::MapTensors tensors = sparse::tensors_of(map);
    const TensorView out_coords = map.out_coords().value_or(coords);
    // The outputs' two lists of pairs are those of the inputs, exchanged.
    for (int i = 0; i < 4; ++i) run.copy_to_output(i, tensors[i]);
    run.copy_to_output(4, coords);
    run.copy_to_output(5, window.submanifold ? without_rows(tensors[4]) : tensors[4]);
    run.copy_to_output(6, window.submanifold ? without_rows(out_coords) : out_coords);
  };
}

Kernel map_from_pairs_node(const Attributes& attributes) {
  return [kernel_size = dims_of(attributes, "kernel_size")](const Run& run) {
    const auto rows = run.numbers<std::int64_t>(3, 2);
    const sparse::KernelMap map = sparse::KernelMap::from_pairs(
        run.context(), run.input(0), run.input(1), run.input(2), {rows[0], rows[1], kernel_size});
    const sparse::MapTensors tensors = sparse::tensors_of(map);
    for (std::size_t i = 0; i < tensors.size(); ++i) run.copy_to_output(i, tensors[i]);
  };
}

sparse::KernelMap map_at(const Run& run, std::size_t first, const Dims& kernel_size) {
  const auto at = [&](std::size_t i) { return run.input(first + i); };
  return sparse::map_of({at(0), at(1), at(2), at(3), at(4), at(5), at(6)}, kernel_size);
}

Kernel conv_node(const Attributes& attributes) {
  const auto activation =
      attributes.flag("relu") ? sparse::Activation::kRelu : sparse::Activation::kNone;
  return [activation, groups = attributes.integer("groups").value_or(1)](const Run& run) {
    const TensorView weight = run.input(1);
    const std::span taps(weight.shape().begin(), std::max(weight.rank() - 2, 0));
    const sparse::KernelMap map = map_at(run, 2, Dims(taps));
    sparse::conv(run.context(), run.input(0), weight, map,
                 run.output(0, {map.num_out(), size_at(weight, -1)}),
                 {run.optional_input(9), run.optional_input(10), activation, groups});
  };
}

}  // namespace

std::vector<Operator> map_and_conv_operators() {
  return {{"KernelMap", "Chxx", 2, "liiiCiC", kernel_map_node},
          {"MapFromPairs", "Cxxh", 4, "liiiiii", map_from_pairs_node},
          {"SparseConv", "Fxliiiiiixx", 9, "F", conv_node}};
}

}  // namespace gatherops::ort
