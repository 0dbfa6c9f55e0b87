// The front end of conv and its backward: checks the arguments, and hands them to the
// choosers.

#include "core/views.h"
#include "frontend/dispatcher.h"
#include "ops/sparse/conv/cpu/choose.h"
#include "ops/sparse/conv/cuda/choose.h"
#include "ops/sparse/map_checks.h"

namespace gatherops::sparse {
namespace {

/// A tensor has room for only six of them, so with seven the first two are one.
Dims leading_axes(const Dims& kernel_size) {
  if (kernel_size.size() + 2 <= Dims::kMaxRank) return kernel_size;
  Dims merged(std::span(kernel_size.begin() + 1, kernel_size.end()));
  merged[0] *= kernel_size[0];
  return merged;
}

/// Returns Cout.
Index check_inputs(Checker& check, const TensorView& features, const TensorView& weight,
                   const MapData& map, Index groups) {
  const std::string_view axes =
      groups == 1 ? "[*kernel_size, Cin, Cout]" : "[*kernel_size, Cin / groups, Cout]";
  check.input({"features", features});
  check.input({"weight", weight});
  check_rows_of(check, {"features", features}, map, map.inputs);
  check.same_dtype({"weight", weight}, {"features", features});
  const Dims taps = leading_axes(map.kernel_size);
  check.rank({"weight", weight}, taps.size() + 2, axes);
  const Index channels = weight.shape()[weight.rank() - 1];
  const Index depth = features.shape()[1];
  if (groups < 1 || depth % groups != 0 || channels % groups != 0) {
    check.fail("groups must be positive and divide Cin and Cout, ", depth, " and ", channels,
               ", got ", groups);
  }
  check.shape({"weight", weight}, with_last(with_last(taps, depth / groups), channels), axes);
  if (check.on_gpu() && std::max(channels, features.shape()[1]) > kMaxCudaChannels) {
    check.fail("a GPU call must have at most 2^24 channels, got weight ", weight.shape());
  }
  return channels;
}

bool is_depthwise(const TensorView& features, const TensorView& weight, Index groups) {
  return groups > 1 && features.shape()[1] == groups && weight.shape()[weight.rank() - 1] == groups;
}

/// Runs of channels of the tensors of one group.
struct Group {
  Index number;
  Index count;

  template <class View>
  View operator()(const View& view) const {
    return part_of_last(view, number, count);
  }
  template <class View>
  std::optional<View> operator()(const std::optional<View>& view) const {
    return view ? std::optional((*this)(*view)) : std::nullopt;
  }
};

}  // namespace

void conv(const Context& context, const TensorView& features, const TensorView& weight,
          const KernelMap& map, const MutableTensorView& output, const ConvOptions& options) {
  Checker check("sparse.conv");
  const MapData& data = check_map(check, context, map);
  const Index channels = check_inputs(check, features, weight, data, options.groups);
  if (options.bias) {
    check.input({"bias", *options.bias});
    check.like({"bias", *options.bias}, {"features", features}, {channels}, "[Cout]");
  }
  if (options.residual) {
    check.input({"residual", *options.residual});
    check.like({"residual", *options.residual}, {"features", features}, {map.num_out(), channels},
               "[num_out, Cout]");
  }
  if (options.activation != Activation::kNone && options.activation != Activation::kRelu) {
    check.fail("activation must be none or ReLU, got ", static_cast<int>(options.activation));
  }
  check.output({"output", output});
  check.like({"output", output}, {"features", features}, {map.num_out(), channels},
             "[num_out, Cout]");
  Dispatcher dispatcher(check, context);

  if (output.empty()) return;
  const bool depthwise = is_depthwise(features, weight, options.groups);
  for (Group own{0, depthwise ? 1 : options.groups}; own.number < own.count; ++own.number) {
    const ConvCall call{pairs_towards(check, data, data.outputs),
                        own(features),
                        own(weight),
                        own(options.bias),
                        own(output),
                        own(options.residual),
                        options.activation == Activation::kRelu};
    if (check.on_gpu()) {
      dispatcher.run(depthwise ? kCudaDepthwise : kCudaConv, call);
    } else {
      dispatcher.run(depthwise ? kCpuDepthwise : kCpuConv, ConvProblem(call));
    }
  }
}

void conv_backward(const Context& context, const TensorView& features, const TensorView& weight,
                   const KernelMap& map, const TensorView& grad_output,
                   const ConvGradients& gradients) {
  Checker check("sparse.conv_backward");
  const MapData& data = check_map(check, context, map);
  const Index channels = check_inputs(check, features, weight, data, gradients.groups);
  check.input({"grad_output", grad_output});
  check.like({"grad_output", grad_output}, {"features", features}, {map.num_out(), channels},
             "[num_out, Cout]");
  const Argument like{"features", features};
  const ConvGradients wanted{
      check.gradient("gradients.features", gradients.features, like, features.shape()),
      check.gradient("gradients.weight", gradients.weight, like, weight.shape()),
      check.gradient("gradients.bias", gradients.bias, like, {channels})};
  Dispatcher dispatcher(check, context);

  if (!wanted.features && !wanted.weight && !wanted.bias) return;
  const bool depthwise = is_depthwise(features, weight, gradients.groups);
  for (Group own{0, depthwise ? 1 : gradients.groups}; own.number < own.count; ++own.number) {
    std::optional<ConvCall> for_features;
    std::optional<WeightGradientCall> for_weight;
    std::optional<BiasGradientCall> for_bias;
    if (wanted.features) {
      for_features = {
          pairs_towards(check, data, data.inputs), own(grad_output),
          depthwise ? weight : transposed(own(weight), weight.rank() - 2, weight.rank() - 1),
          std::nullopt, own(*wanted.features)};
    }
    if (wanted.weight) {
      for_weight = {pairs_towards(check, data, data.outputs), own(features), own(grad_output),
                    own(*wanted.weight)};
    }
    if (wanted.bias && own.number == 0) for_bias = {grad_output, *wanted.bias};
    if (check.on_gpu()) {
      dispatcher.run_all(Step{depthwise ? kCudaDepthwise : kCudaConv, for_features},
                         Step{depthwise ? kCudaDepthwiseGradient : kCudaWeightGradient, for_weight},
                         Step{kCudaBiasGradient, for_bias});
    } else {
      dispatcher.run_all(
          Step{depthwise ? kCpuDepthwise : kCpuConv, std::optional<ConvProblem>(for_features)},
          Step{depthwise ? kCpuDepthwiseGradient : kCpuWeightGradient,
               std::optional<WeightGradientProblem>(for_weight)},
          Step{kCpuBiasGradient, std::optional<BiasGradientProblem>(for_bias)});
    }
  }
}

}  // namespace gatherops::sparse
