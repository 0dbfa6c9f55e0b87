#include "ops/deform_attn/cpu/choose.h"

#include <algorithm>

#include "core/parallel.h"
#include "ops/deform_attn/cpu/head_layout.h"
#include "ops/deform_attn/cpu/plan.h"

namespace gatherops::deform {
namespace {

using simd::Capabilities;

// Pixel coordinates up to twice a side, in halves, must be exact in float32.
constexpr Index kMaxSide = Index{1} << 21;
// Pixel numbers, of corners well outside the map too, and point numbers must fit int32.
constexpr Index kMaxCount = Index{1} << 28;

// Points for each pixel from which a dense copy of a head repays its cost.
constexpr double kPackFrom = 0.55;

// Each function below serves both passes, and so is a template.

template <class Pass>
bool supports_packed(const Pass& problem, const Capabilities& /*cpu*/) {
  const bool degenerate = problem.all_heads() == 0 || problem.pixels == 0 ||
                          problem.channels == 0 || problem.queries == 0 || problem.points == 0;
  return simd::is_vector_dtype(problem.value.dtype()) && !degenerate &&
         problem.pixels <= kMaxCount && problem.points <= kMaxCount &&
         std::ranges::all_of(problem.levels, [](const Level& level) {
           return std::max(level.height, level.width) <= kMaxSide;
         });
}

template <class Pass>
bool supports_in_place(const Pass& problem, const Capabilities& cpu) {
  return supports_packed(problem, cpu) && problem.value.contiguous_columns();
}

template <class Pass>
Config gather_config(const Pass& problem, const Capabilities& cpu) {
  const int threads = useful_threads(cpu.threads, problem.multiply_adds());
  const Index heads = problem.all_heads();
  Index parts = parts_per_head(heads, threads);
  // With shared copies, a thread can take several parts at no cost.
  if (shares_heads(heads, threads)) {
    const Index tasks = std::max(Index{4} * threads, std::min(Index{8} * threads, Index{64}));
    parts = std::max(ceil_div(threads, heads),
                     std::min(tasks / heads, problem.queries / task_size(128)));
  }
  return {{"threads", threads}, {"parts", std::min(parts, problem.queries)}};
}

template <class Pass>
bool samples_sparsely(const Pass& problem, const Capabilities& /*cpu*/) {
  return points_per_pixel(problem) < kPackFrom;
}

template <class Pass>
bool supports_bordered(const Pass& problem, const Capabilities& cpu) {
  // With their borders, pixels must be counted exactly in float32, and their bytes in int32.
  constexpr Index kMostPixels = Index{1} << 20;
  return supports_packed(problem, cpu) && problem.mode == SamplingMode::kBilinear &&
         problem.channels == kBorderedChannels && problem.points <= kBorderedPoints &&
         problem.pixels <= kMostPixels && problem.levels_fill_pixels() &&
         std::ranges::all_of(problem.levels, [](const Level& level) {
           return level.area() > 0 && level.points > 0 && level.points % kBorderedGroup == 0;
         });
}

/// Its sums have another order, so only a sample's own shape may decide.
template <class Pass>
bool samples_densely(const Pass& problem, const Capabilities& cpu) {
  return !samples_sparsely(problem, cpu);
}

}  // namespace

constinit const simd::Chooser<ForwardProblem> kCpuForward{
    {GATHEROPS_KERNEL(kCpuForward, deform_bordered), .runs_on = simd::has_vectors,
     .supports = supports_bordered, .by_default = samples_densely, .configure = gather_config},
    {GATHEROPS_KERNEL(kCpuForward, deform_in_place), .runs_on = simd::has_vectors,
     .supports = supports_in_place, .by_default = samples_sparsely, .configure = gather_config},
    {GATHEROPS_KERNEL(kCpuForward, deform_packed), .runs_on = simd::has_vectors,
     .supports = supports_packed, .configure = gather_config},
    {GATHEROPS_KERNEL(kCpuForward, deform_reference)},
};

constinit const simd::Chooser<BackwardProblem> kCpuBackward{
    {GATHEROPS_KERNEL(kCpuBackward, deform_backward_bordered), .runs_on = simd::has_vectors,
     .supports = supports_bordered, .by_default = samples_densely, .configure = gather_config},
    {GATHEROPS_KERNEL(kCpuBackward, deform_backward_in_place), .runs_on = simd::has_vectors,
     .supports = supports_in_place, .by_default = samples_sparsely, .configure = gather_config},
    {GATHEROPS_KERNEL(kCpuBackward, deform_backward_packed), .runs_on = simd::has_vectors,
     .supports = supports_packed, .configure = gather_config},
    {GATHEROPS_KERNEL(kCpuBackward, deform_backward_reference)},
};

}  // namespace gatherops::deform
