#include "ops/sparse/pool/cpu/choose.h"

#include "ops/sparse/cpu/vector_rows.h"

namespace gatherops::sparse {
namespace {

using simd::Capabilities;

bool supports_pool(const PoolProblem& problem, const Capabilities& /*cpu*/) {
  return suits_vectors(problem.features, problem.pairs.num_sources);
}

bool supports_pool_gradient(const PoolGradientProblem& problem, const Capabilities& /*cpu*/) {
  return suits_vectors(problem.grad_output, problem.forward.num_targets);
}

}  // namespace

constinit const simd::Chooser<PoolProblem> kCpuPool{
    {GATHEROPS_KERNEL(kCpuPool, pool_simd), .runs_on = simd::has_vectors,
     .supports = supports_pool},
    {GATHEROPS_KERNEL(kCpuPool, pool_reference)},
};

constinit const simd::Chooser<PoolGradientProblem> kCpuPoolGradient{
    {GATHEROPS_KERNEL(kCpuPoolGradient, pool_gradient_simd), .runs_on = simd::has_vectors,
     .supports = supports_pool_gradient},
    {GATHEROPS_KERNEL(kCpuPoolGradient, pool_gradient_reference)},
};

}  // namespace gatherops::sparse
