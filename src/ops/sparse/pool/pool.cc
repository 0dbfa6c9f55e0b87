// The front end of pooling: checks the arguments, and hands them to a chooser.

#include "frontend/dispatcher.h"
#include "ops/sparse/map_checks.h"
#include "ops/sparse/pool/cpu/choose.h"
#include "ops/sparse/pool/cuda/choose.h"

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
  Dispatcher dispatcher(check, context);

  if (output.empty()) return;
  const PoolCall call{pairs_towards(check, data, data.outputs), maximum, features, output};
  if (check.on_gpu()) return dispatcher.run(kCudaPool, call);
  dispatcher.run(kCpuPool, PoolProblem(call));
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
  Dispatcher dispatcher(check, context);

  if (grad_features.empty()) return;
  const PoolGradientCall call{pairs_towards(check, data, data.outputs),
                              pairs_towards(check, data, data.inputs), max_of, grad_output,
                              grad_features};
  if (check.on_gpu()) return dispatcher.run(kCudaPoolGradient, call);
  dispatcher.run(kCpuPoolGradient, PoolGradientProblem(call));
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
