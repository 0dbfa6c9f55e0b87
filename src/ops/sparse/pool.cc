// The front end of pooling: checks the arguments, builds a problem and picks the back end.

#include "ops/sparse/call.h"
#include "ops/sparse/map_checks.h"
#include "ops/sparse/problem.h"

namespace gatherops::sparse {
namespace {

void pool(std::string_view op, bool maximum, const Context& context, const TensorView& features,
          const KernelMap& map, const MutableTensorView& output) {
  Checker check(op);
  const MapData& data = check_map(check, context, map);
  check.input({"features", features});
  check_rows_of(check, {"features", features}, data, data.inputs);
  check.output({"output", output});
  check.like({"output", output}, {"features", features}, {map.num_out(), features.shape()[1]},
             "[num_out, C]");
  const CpuBackend backend = check.cpu_backend(context);

  if (output.empty()) return;
  if (check.on_gpu()) {
    cuda::Queue queue(context, check.device());
    return cuda_pool(queue, pairs_towards(data, data.outputs), maximum, features, output);
  }

  const Solver solve(context, backend, features.dtype(), features.empty());
  solve(PoolProblem{.pairs = pairs_towards(data, data.outputs),
                    .maximum = maximum,
                    .features = TokenRows(features).token(0),
                    .output = MutableTokenRows(output).token(0)});
}

void pool_backward(std::string_view op, const std::optional<TensorView>& max_of,
                   const Context& context, const KernelMap& map, const TensorView& grad_output,
                   const MutableTensorView& grad_features) {
  Checker check(op);
  const MapData& data = check_map(check, context, map);
  check.input({"grad_output", grad_output});
  check_rows_of(check, {"grad_output", grad_output}, data, data.outputs);
  const auto check_input_rows = [&](const Argument& argument) {
    check.like(argument, {"grad_output", grad_output}, {map.num_in(), grad_output.shape()[1]},
               "[num_in, C]");
  };
  if (max_of) {
    check.input({"features", *max_of});
    check_input_rows({"features", *max_of});
  }
  check.output({"grad_features", grad_features});
  check_input_rows({"grad_features", grad_features});
  const CpuBackend backend = check.cpu_backend(context);

  if (grad_features.empty()) return;
  if (check.on_gpu()) {
    cuda::Queue queue(context, check.device());
    return cuda_pool_gradient(queue, pairs_towards(data, data.outputs),
                              pairs_towards(data, data.inputs), max_of, grad_output, grad_features);
  }

  const std::optional<TokenRows> features(max_of);
  const Solver solve(context, backend, grad_output.dtype(), grad_output.empty());
  solve(PoolGradientProblem{.forward = pairs_towards(data, data.outputs),
                            .backward = pairs_towards(data, data.inputs),
                            .max_of = features ? std::optional(features->token(0)) : std::nullopt,
                            .grad_output = TokenRows(grad_output).token(0),
                            .gradient = MutableTokenRows(grad_features).token(0)});
}

}  // namespace

void max_pool(const Context& context, const TensorView& features, const KernelMap& map,
              const MutableTensorView& output) {
  pool("sparse.max_pool", true, context, features, map, output);
}

void avg_pool(const Context& context, const TensorView& features, const KernelMap& map,
              const MutableTensorView& output) {
  pool("sparse.avg_pool", false, context, features, map, output);
}

void max_pool_backward(const Context& context, const TensorView& features, const KernelMap& map,
                       const TensorView& grad_output, const MutableTensorView& grad_features) {
  pool_backward("sparse.max_pool_backward", features, context, map, grad_output, grad_features);
}

void avg_pool_backward(const Context& context, const KernelMap& map, const TensorView& grad_output,
                       const MutableTensorView& grad_features) {
  pool_backward("sparse.avg_pool_backward", std::nullopt, context, map, grad_output, grad_features);
}

}  // namespace gatherops::sparse
