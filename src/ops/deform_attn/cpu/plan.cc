#include "ops/deform_attn/cpu/plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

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

/// When whole levels are scattered, which finds most pixels in the cache.
double level_cost(const Level& level, Index queries) {
  return static_cast<double>(3 * level.area() + queries * level.points);
}

/// Into how many parts to cut a level. Each reads all the queries again, so a part may cost well
/// over a thread's share.
Index parts_of_level(const Problem& problem, const Level& level, int threads) {
  double head = 0;
  for (const Level& each : problem.levels) head += level_cost(each, problem.queries);
  const double share = head * static_cast<double>(problem.all_heads()) / threads;
  return std::max<Index>(static_cast<Index>(level_cost(level, problem.queries) / share), 1);
}

/// A cut between levels repeats no work.
std::vector<Band> bands_by_level(const Problem& problem, int threads) {
  std::vector<Band> bands;
  for (const Level& level : problem.levels) {
    const Range whole{level.first_pixel, level.first_pixel + level.area()};
    for (const Range pixels :
         Parts(whole, ceil_div(level.area(), parts_of_level(problem, level, threads))))
      bands.push_back({.pixels = pixels, .points = points_reaching(problem, pixels)});
  }
  return bands;
}

}  // namespace

std::vector<LevelRows> cut_levels(const Problem& problem, int threads) {
  std::vector<LevelRows> tasks;
  for (Index l = 0; l < std::ssize(problem.levels); ++l) {
    const Level& level = problem.levels[l];
    const Index parts = parts_of_level(problem, level, threads);
    const double cost = level_cost(level, problem.queries) / static_cast<double>(parts);
    for (const Range rows : Parts({0, level.height}, ceil_div(level.height, parts))) {
      for (Index head = 0; head < problem.all_heads(); ++head)
        tasks.push_back({head, l, rows, cost});
    }
  }
  return deal_heaviest_first(std::move(tasks), threads);
}

Index parts_per_head(Index heads, int threads) {
  const bool balanced_enough = heads >= Index{8} * threads;
  return balanced_enough ? 1 : threads / std::gcd<Index>(heads, threads);
}

double points_per_pixel(const Problem& problem) {
  return static_cast<double>(problem.queries * problem.points) /
         static_cast<double>(problem.pixels);
}

Range GatherPlan::queries_of(Index task) const {
  return nth_range(shares_heads ? task / heads : task % parts, ceil_div(queries, parts), queries);
}

GatherPlan plan_gather(const Problem& problem, const Config& config, bool packed) {
  return {.threads = static_cast<int>(config["threads"]),
          .parts = config["parts"],
          .packed = packed,
          .shares_heads = shares_heads(problem.all_heads(), static_cast<int>(config["threads"])),
          .heads = problem.all_heads(),
          .queries = problem.queries};
}

ScatterPlan plan_scatter(const Context& context, const Problem& problem) {
  const auto elements =
      static_cast<double>(problem.all_heads() * problem.pixels * problem.channels);
  const int threads = useful_threads(context, problem.multiply_adds() + elements);
  // Each band places all the points of its levels, so there are no more than the threads need.
  Index parts = std::min(parts_per_head(problem.all_heads(), threads),
                         ceil_div(Index{2} * threads, problem.all_heads()));
  if (parts > 2 && problem.levels_fill_pixels() && points_per_pixel(problem) >= 1)
    return {.threads = threads, .bands = bands_by_level(problem, threads)};
  // With few points the time goes to clearing and writing, and placing them once a band is cheap.
  if (points_per_pixel(problem) < 1) {
    parts = round_up(ceil_div(problem.pixels * problem.channels, kCachedSums), parts);
  }
  return {.threads = threads, .bands = cut_bands(problem, parts)};
}

}  // namespace gatherops::deform
