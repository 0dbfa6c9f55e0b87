// The front end of conv and its backward: checks the arguments, and hands them to the
// choosers.

#include "core/views.h"
#include "frontend/dispatcher.h"
#include "ops/sparse/cpu/choose.h"
#include "ops/sparse/cuda/choose.h"
#include "ops/sparse/map_checks.h"

namespace gatherops::sparse {
namespace {

/// Returns Cout.
Index check_inputs(Checker& check, const TensorView& features, const TensorView& weight,
                   const MapData& map) {
  constexpr std::string_view kAxes = "[*kernel_size, Cin, Cout]";
  check.input({"features", features});
  check.input({"weight", weight});
  check_rows_of(check, {"features", features}, map, map.inputs);
  check.same_dtype({"weight", weight}, {"features", features});
  check.rank({"weight", weight}, map.kernel_size.size() + 2, kAxes);
  const Index channels = weight.shape()[weight.rank() - 1];
  check.shape({"weight", weight},
              with_last(with_last(map.kernel_size, features.shape()[1]), channels), kAxes);
  if (check.on_gpu() && std::max(channels, features.shape()[1]) > kMaxCudaChannels) {
    check.fail("a GPU call must have at most 2^24 channels, got weight ", weight.shape());
  }
  return channels;
}

}  // namespace

void conv(const Context& context, const TensorView& features, const TensorView& weight,
          const KernelMap& map, const MutableTensorView& output, const ConvOptions& options) {
  Checker check("sparse.conv");
  const MapData& data = check_map(check, context, map);
  const Index channels = check_inputs(check, features, weight, data);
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
  const ConvCall call{pairs_towards(data, data.outputs),
                      features,
                      weight,
                      options.bias,
                      output,
                      options.residual,
                      options.activation == Activation::kRelu};
  if (check.on_gpu()) return dispatcher.run(kCudaConv, call);
  dispatcher.run(kCpuConv, ConvProblem(call));
}

void conv_backward(const Context& context, const TensorView& features, const TensorView& weight,
                   const KernelMap& map, const TensorView& grad_output,
                   const ConvGradients& gradients) {
  Checker check("sparse.conv_backward");
  const MapData& data = check_map(check, context, map);
  const Index channels = check_inputs(check, features, weight, data);
  check.input({"grad_output", grad_output});
  check.like({"grad_output", grad_output}, {"features", features}, {map.num_out(), channels},
             "[num_out, Cout]");
  const Argument like{"features", features};
  const ConvGradients wanted{
      check.gradient("gradients.features", gradients.features, like, features.shape()),
      check.gradient("gradients.weight", gradients.weight, like, weight.shape()),
      check.gradient("gradients.bias", gradients.bias, like, {channels})};
  Dispatcher dispatcher(check, context);

  std::optional<ConvCall> for_features;
  std::optional<WeightGradientCall> for_weight;
  std::optional<BiasGradientCall> for_bias;
  if (wanted.features) {
    for_features = {pairs_towards(data, data.inputs), grad_output,
                    transposed(weight, weight.rank() - 2, weight.rank() - 1), std::nullopt,
                    *wanted.features};
  }
  if (wanted.weight) {
    for_weight = {pairs_towards(data, data.outputs), features, grad_output, *wanted.weight};
  }
  if (wanted.bias) for_bias = {grad_output, *wanted.bias};
  if (check.on_gpu()) {
    return dispatcher.run_all(Step{kCudaConv, for_features}, Step{kCudaWeightGradient, for_weight},
                              Step{kCudaBiasGradient, for_bias});
  }
  dispatcher.run_all(Step{kCpuConv, std::optional<ConvProblem>(for_features)},
                     Step{kCpuWeightGradient, std::optional<WeightGradientProblem>(for_weight)},
                     Step{kCpuBiasGradient, std::optional<BiasGradientProblem>(for_bias)});
}

}  // namespace gatherops::sparse
