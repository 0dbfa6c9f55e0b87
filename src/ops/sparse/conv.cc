// The front end of conv and its backward: checks the arguments, builds problems and picks the back
// end.

#include "core/views.h"
#include "ops/sparse/call.h"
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
  check.output({"output", output});
  check.like({"output", output}, {"features", features}, {map.num_out(), channels},
             "[num_out, Cout]");
  const CpuBackend backend = check.cpu_backend(context);

  if (output.empty()) return;
  if (check.on_gpu()) {
    cuda::Queue queue(context, check.device());
    return cuda_conv(queue, pairs_towards(data, data.outputs), features, weight, options.bias,
                     output);
  }

  std::optional<TokenRows> bias;
  if (options.bias) bias.emplace(*options.bias, 0);
  const Solver solve(context, backend, features.dtype(), features.empty());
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
  check.like({"grad_output", grad_output}, {"features", features}, {map.num_out(), channels},
             "[num_out, Cout]");
  const Argument like{"features", features};
  const ConvGradients wanted{
      check.gradient("gradients.features", gradients.features, like, features.shape()),
      check.gradient("gradients.weight", gradients.weight, like, weight.shape()),
      check.gradient("gradients.bias", gradients.bias, like, {channels})};
  const CpuBackend backend = check.cpu_backend(context);

  const Pairs forward = pairs_towards(data, data.outputs);
  const Pairs backward = pairs_towards(data, data.inputs);
  const TensorView backward_weight = transposed(weight, weight.rank() - 2, weight.rank() - 1);
  if (check.on_gpu()) {
    cuda::Queue queue(context, check.device());
    if (wanted.features)
      cuda_conv(queue, backward, grad_output, backward_weight, std::nullopt, *wanted.features);
    if (wanted.weight) cuda_weight_gradient(queue, forward, features, grad_output, *wanted.weight);
    if (wanted.bias) cuda_bias_gradient(queue, grad_output, *wanted.bias);
    return;
  }

  const Solver solve(context, backend, features.dtype(), features.empty() || grad_output.empty());
  const TokenRows incoming(grad_output);
  if (wanted.features) {
    solve(ConvProblem{.pairs = backward,
                      .sources = incoming.token(0),
                      .weight = backward_weight,
                      .bias = std::nullopt,
                      .targets = MutableTokenRows(*wanted.features).token(0)});
  }
  if (wanted.weight) {
    solve(WeightGradientProblem{.pairs = forward,
                                .features = TokenRows(features).token(0),
                                .grad_output = incoming.token(0),
                                .gradient = MutableTokenRows(*wanted.weight)});
  }
  if (wanted.bias) {
    solve(BiasGradientProblem{.rows = map.num_out(),
                              .grad_output = incoming.token(0),
                              .gradient = MutableTokenRows(*wanted.bias, 0).token(0)});
  }
}

}  // namespace gatherops::sparse
