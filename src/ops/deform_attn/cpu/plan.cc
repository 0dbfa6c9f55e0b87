#include "ops/deform_attn/cpu/plan.h"

#include <algorithm>
#include <numeric>

#include "core/parallel.h"

namespace gatherops::deform {
namespace {

// Float sums that stay in a core's L2 cache from their clearing to their write.
constexpr Index kCachedSums = Index{128} << 10;

// What scattering one point costs, against clearing and writing one pixel.
constexpr double kPointCost = 2.0;

/// The cost of the pixels before `end`, if each level's points spread evenly over it.
double cost_before(const Problem& problem, Index end) {
  auto cost = static_cast<double>(end);
  for (const Level& level : problem.levels) {
    if (level.area() == 0) continue;
    const Index covered = std::clamp<Index>(end - level.first_pixel, 0, level.area());
    cost += kPointCost * static_cast<double>(problem.queries * level.points) *
            static_cast<double>(covered) / static_cast<double>(level.area());
  }
  return cost;
}

Range points_reaching(const Problem& problem, Range pixels) {
  Range points{.begin = 0, .end = 0};
  for (const Level& level : problem.levels) {
    if (level.first_pixel >= pixels.end || level.first_pixel + level.area() <= pixels.begin) {
      continue;
    }
    if (points.empty()) points.begin = level.first_point;
    points.end = level.first_point + level.points;
  }
  return points;
}

std::vector<Band> cut_bands(const Problem& problem, Index parts) {
  const double total = cost_before(problem, problem.pixels);
  std::vector<Band> bands;
  Range pixels{.begin = 0, .end = 0};
  for (Index part = 1; pixels.end < problem.pixels; ++part) {
    const double target = total * static_cast<double>(part) / static_cast<double>(parts);
    // Bisects for the first end at which the cost reaches the target.
    pixels = {.begin = pixels.end, .end = problem.pixels};
    for (Index low = pixels.begin + 1; low < pixels.end && part < parts;) {
      const Index middle = std::midpoint(low, pixels.end);
      if (cost_before(problem, middle) < target) {
        low = middle + 1;
      } else {
        pixels.end = middle;
      }
    }
    bands.push_back({.pixels = pixels, .points = points_reaching(problem, pixels)});
  }
  return bands;
}

}  // namespace

Index parts_per_head(Index heads, int threads) {
  const bool balanced_enough = heads >= Index{8} * threads;
  return balanced_enough ? 1 : threads / std::gcd<Index>(heads, threads);
}

double points_per_pixel(const Problem& problem) {
  return static_cast<double>(problem.queries * problem.points) /
         static_cast<double>(problem.pixels);
}

Range GatherPlan::queries_of(Index task) const {
  return nth_range(task % parts, ceil_div(queries, parts), queries);
}

GatherPlan plan_gather(const Problem& problem, const Config& config, bool packed) {
  return {.threads = static_cast<int>(config["threads"]),
          .parts = config["parts"],
          .packed = packed,
          .queries = problem.queries};
}

ScatterPlan plan_scatter(const Context& context, const Problem& problem) {
  const auto elements =
      static_cast<double>(problem.all_heads() * problem.pixels * problem.channels);
  const int threads = useful_threads(context, problem.multiply_adds() + elements);
  Index parts = parts_per_head(problem.all_heads(), threads);
  // With few points the time goes to clearing and writing, and placing them once a band is cheap.
  if (points_per_pixel(problem) < 1) {
    parts = round_up(ceil_div(problem.pixels * problem.channels, kCachedSums), parts);
  }
  return {.threads = threads, .bands = cut_bands(problem, parts)};
}

}  // namespace gatherops::deform
