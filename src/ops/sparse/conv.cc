// The front end of conv and its backward: checks the arguments, builds problems and picks the back
// end.

#include "core/views.h"
#include "ops/sparse/cuda_problem.h"
#include "ops/sparse/map_checks.h"
#include "ops/sparse/problem.h"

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

void check_like(const Checker& check, const Argument& argument, const TensorView& features,
                const Dims& shape, std::string_view axes) {
  check.same_dtype(argument, {"features", features});
  check.shape(argument, shape, axes);
}

}  // namespace

void conv(const Context& context, const TensorView& features, const TensorView& weight,
          const KernelMap& map, const MutableTensorView& output, const ConvOptions& options) {
  Checker check("sparse.conv");
  const MapData& data = check_map(check, context, map);
  const Index channels = check_inputs(check, features, weight, data);
  if (options.bias) {
    check.input({"bias", *options.bias});
    check_like(check, {"bias", *options.bias}, features, {channels}, "[Cout]");
  }
  check.output({"output", output});
  check_like(check, {"output", output}, features, {map.num_out(), channels}, "[num_out, Cout]");
  if (check.on_gpu()) {
    cuda::Queue queue(context, check.device());
    return cuda_conv(queue, pairs_towards(data, data.outputs), features, weight, options.bias,
                     output);
  }

  std::optional<TokenRows> bias;
  if (options.bias) bias.emplace(*options.bias, 0);
  const Solver solve(context, check.cpu_backend(context), features.dtype(),
                     features.empty() || output.empty());
  solve(ConvProblem{.pairs = pairs_towards(data, data.outputs),
                    .sources = TokenRows(features).token(0),
                    .weight = weight,
                    .bias = bias ? std::optional(bias->token(0)) : std::nullopt,
                    .targets = MutableTokenRows(output).token(0)});
}

void conv_backward(const Context& context, const TensorView& features, const TensorView& weight,
                   const KernelMap& map, const TensorView& grad_output,
                   const ConvGradients& gradients) {
  Checker check("sparse.conv_backward");
  const MapData& data = check_map(check, context, map);
  const Index channels = check_inputs(check, features, weight, data);
  check.input({"grad_output", grad_output});
  check_like(check, {"grad_output", grad_output}, features, {map.num_out(), channels},
             "[num_out, Cout]");
  const auto check_gradient = [&](std::string_view name,
                                  const std::optional<MutableTensorView>& gradient,
                                  const Dims& shape) {
    if (!gradient) return;
    check.output({name, *gradient});
    check_like(check, {name, *gradient}, features, shape, "that of its input");
  };
  check_gradient("gradients.features", gradients.features, features.shape());
  check_gradient("gradients.weight", gradients.weight, weight.shape());
  check_gradient("gradients.bias", gradients.bias, {channels});
  const Pairs forward = pairs_towards(data, data.outputs);
  const Pairs backward = pairs_towards(data, data.inputs);
  const TensorView backward_weight = transposed(weight, weight.rank() - 2, weight.rank() - 1);
  if (check.on_gpu()) {
    cuda::Queue queue(context, check.device());
    if (gradients.features)
      cuda_conv(queue, backward, grad_output, backward_weight, std::nullopt, *gradients.features);
    if (gradients.weight)
      cuda_weight_gradient(queue, forward, features, grad_output, *gradients.weight);
    if (gradients.bias) cuda_bias_gradient(queue, grad_output, *gradients.bias);
    return;
  }

  const Solver solve(context, check.cpu_backend(context), features.dtype(),
                     features.empty() || grad_output.empty());
  const TokenRows incoming(grad_output);
  if (gradients.features) {
    solve(ConvProblem{.pairs = backward,
                      .sources = incoming.token(0),
                      .weight = backward_weight,
                      .bias = std::nullopt,
                      .targets = MutableTokenRows(*gradients.features).token(0)});
  }
  if (gradients.weight) {
    solve(WeightGradientProblem{.pairs = forward,
                                .features = TokenRows(features).token(0),
                                .grad_output = incoming.token(0),
                                .gradient = MutableTokenRows(*gradients.weight)});
  }
  if (gradients.bias) {
    solve(BiasGradientProblem{.rows = map.num_out(),
                              .grad_output = incoming.token(0),
                              .gradient = MutableTokenRows(*gradients.bias, 0).token(0)});
  }
}

}  // namespace gatherops::sparse
