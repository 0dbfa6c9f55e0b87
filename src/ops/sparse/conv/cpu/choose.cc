#include "ops/sparse/conv/cpu/choose.h"

#include <algorithm>

#include "core/parallel.h"
#include "ops/sparse/cpu/vector_rows.h"

namespace gatherops::sparse {
namespace {

using simd::Capabilities;

bool supports_conv(const ConvProblem& problem, const Capabilities& /*cpu*/) {
  return suits_vectors(problem.sources, problem.pairs.num_sources);
}

bool supports_bf16_conv(const ConvProblem& problem, const Capabilities& cpu) {
  return supports_conv(problem, cpu) && problem.sources.dtype == DType::kBFloat16 &&
         problem.weight.dtype() == DType::kBFloat16;
}

// Floats that stay in the second-level cache beside the rows that pass through it.
constexpr Index kCachedFloats = 32768;
// Shorter blocks leave the register tiles half empty, and narrower ones read their rows too often.
constexpr Index kLeastBlockRows = 96;
constexpr Index kLeastBlockColumns = 16;

Config conv_config(const ConvProblem& problem, const Capabilities& cpu) {
  const Index rows = problem.pairs.num_targets;
  const Index columns = problem.targets.columns;
  const int threads =
      useful_threads(cpu.threads, static_cast<double>(problem.pairs.count + rows) *
                                      static_cast<double>(problem.sources.columns * columns));
  const auto config = [&](Index blocks, Index strips) -> Config {
    return {{"threads", threads},
            {"block_rows", ceil_div(rows, blocks)},
            {"block_columns", ceil_div(columns, strips)}};
  };
  const Index most_strips = std::max<Index>(columns / task_size(kLeastBlockColumns), 1);
  // Few rows take one block, so that no thread packs a weight that it does not use at once.
  const Index cached_strips = ceil_div(problem.sources.columns * columns, kCachedFloats);
  if (rows <= task_size(1024) && 2 * most_strips >= threads)
    return config(1, std::min(round_up(cached_strips, threads), most_strips));

  // Larger blocks fetch the weights less often. But blocks of equal rows differ twofold in pairs,
  // so each of many threads needs several.
  const Index fitting =
      problem.pairs.block_rows(std::clamp<Index>(kCachedFloats / columns, 384, 1024));
  const Index tasks = threads > 2 ? Index{5} * threads : threads;
  const Index blocks =
      std::max(round_up(ceil_div(rows, fitting), std::min(threads, 2)),
               std::min(tasks, rows / problem.pairs.block_rows(task_size(kLeastBlockRows))));
  return config(blocks, std::clamp<Index>((tasks + blocks / 2) / blocks, 1, most_strips));
}

bool supports_weight_gradient(const WeightGradientProblem& problem, const Capabilities& /*cpu*/) {
  return suits_vectors(problem.features, problem.pairs.num_sources) &&
         suits_vectors(problem.grad_output, problem.pairs.num_targets);
}

Config weight_gradient_config(const WeightGradientProblem& problem, const Capabilities& cpu) {
  const Index rows = problem.features.columns;
  const Index columns = problem.grad_output.columns;
  const double work =
      static_cast<double>(problem.pairs.count) * static_cast<double>(rows * columns);
  // For wide rows, larger blocks keep all the sums together smaller than the features.
  return {{"threads", useful_threads(cpu.threads, work)},
          {"block_rows", std::max<Index>(4096, 2 * problem.pairs.taps * std::min(rows, columns))}};
}

Config depthwise_config(const Pairs& pairs, Index channels, int threads, Index block_rows) {
  return {{"threads",
           useful_threads(threads,
                          8.0 * static_cast<double>((pairs.count + pairs.num_targets) * channels))},
          {"block_rows", pairs.block_rows(block_rows)}};
}

Config depthwise_conv_config(const ConvProblem& problem, const Capabilities& cpu) {
  return depthwise_config(problem.pairs, problem.sources.columns, cpu.threads, task_size(512));
}

/// Here the blocks decide the order of the sums, so their size follows from the map alone.
Config depthwise_gradient_config(const WeightGradientProblem& problem, const Capabilities& cpu) {
  return depthwise_config(problem.pairs, problem.features.columns, cpu.threads, 512);
}

bool supports_bias_gradient(const BiasGradientProblem& problem, const Capabilities& /*cpu*/) {
  return suits_vectors(problem.grad_output, problem.rows);
}

}  // namespace

constinit const simd::Chooser<ConvProblem> kCpuConv{
    {GATHEROPS_KERNEL(kCpuConv, conv_bf16), .runs_on = simd::has_bfloat16,
     .supports = supports_bf16_conv, .by_default = simd::has_fast_bfloat16,
     .configure = conv_config},
    {GATHEROPS_KERNEL(kCpuConv, conv_simd), .runs_on = simd::has_vectors, .supports = supports_conv,
     .configure = conv_config},
    {GATHEROPS_KERNEL(kCpuConv, conv_reference)},
};

constinit const simd::Chooser<WeightGradientProblem> kCpuWeightGradient{
    {GATHEROPS_KERNEL(kCpuWeightGradient, weight_gradient_simd), .runs_on = simd::has_vectors,
     .supports = supports_weight_gradient, .configure = weight_gradient_config},
    {GATHEROPS_KERNEL(kCpuWeightGradient, weight_gradient_reference)},
};

constinit const simd::Chooser<ConvProblem> kCpuDepthwise{
    {GATHEROPS_KERNEL(kCpuDepthwise, depthwise_simd), .runs_on = simd::has_vectors,
     .supports = supports_conv, .configure = depthwise_conv_config},
    {GATHEROPS_KERNEL(kCpuDepthwise, depthwise_reference)},
};

constinit const simd::Chooser<WeightGradientProblem> kCpuDepthwiseGradient{
    {GATHEROPS_KERNEL(kCpuDepthwiseGradient, depthwise_gradient_simd), .runs_on = simd::has_vectors,
     .supports = supports_weight_gradient, .configure = depthwise_gradient_config},
    {GATHEROPS_KERNEL(kCpuDepthwiseGradient, depthwise_gradient_reference)},
};

constinit const simd::Chooser<BiasGradientProblem> kCpuBiasGradient{
    {GATHEROPS_KERNEL(kCpuBiasGradient, bias_gradient_simd), .runs_on = simd::has_vectors,
     .supports = supports_bias_gradient},
    {GATHEROPS_KERNEL(kCpuBiasGradient, bias_gradient_reference)},
};

}  // namespace gatherops::sparse
