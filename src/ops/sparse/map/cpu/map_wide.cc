// Maps of coordinates whose box is too large for a key. Sites are compared column by column. A tap
// still moves all of them alike, so one sweep of the two sorted sides finds its pairs, in order.

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/config.h"
#include "core/new_tensor.h"
#include "core/parallel.h"
#include "core/views.h"
#include "ops/sparse/map/cpu/choose.h"

namespace gatherops::sparse {
namespace {
namespace wide {

/// Fine coordinates. A coarse site stands at its window's first cell.
using Site = std::array<Index, kMaxColumns>;

struct Links {
  std::vector<Row> seekers;
  std::vector<Row> candidates;
};

/// Fills `order` with the row at each position.
std::vector<Site> sorted_sites(const MapProblem& problem, const Tensor& coords, bool coarse,
                               const Tensor& order) {
  std::vector<Site> sites(coords.shape()[0]);
  for (Index row = 0; row < std::ssize(sites); ++row) {
    for (int column = 0; column < problem.columns; ++column) {
      const Index at = coordinate_at(coords, row, column);
      sites[row][column] = coarse ? problem.axes[column].origin(at) : at;
    }
  }
  const std::span rows(data_of<Row>(order), sites.size());
  const auto site_of = [&](Row row) -> const Site& { return sites[row]; };
  std::iota(rows.begin(), rows.end(), 0);
  std::ranges::stable_sort(rows, {}, site_of);
  std::vector<Site> sorted(sites.size());
  std::ranges::transform(rows, sorted.begin(), site_of);
  return sorted;
}

/// A box is separable, so the window can be applied along each column in turn.
std::vector<Site> reached_sites(const MapProblem& problem, std::vector<Site> sites) {
  for (int column = 1; column < problem.columns; ++column) {
    const Axis& axis = problem.axes[column];
    std::vector<Site> moved;
    for (Site site : sites) {
      for (Index tap = 0; tap < axis.kernel; ++tap) {
        if (axis.has_output_at(site[column], problem.transposed)) moved.push_back(site);
        site[column] += problem.transposed ? axis.dilation : -axis.dilation;
      }
    }
    std::ranges::sort(moved);
    moved.erase(std::ranges::unique(moved).begin(), moved.end());
    check_output_count(std::ssize(moved));
    sites = std::move(moved);
  }
  return sites;
}

/// From a coarse site to the fine one that a tap joins it to, times `sign`.
Site step_of(const MapProblem& problem, const Tensor* offsets, Index tap, Index sign) {
  Site step{};
  Index rest = tap;
  for (int column = problem.columns - 1; column > 0; --column) {
    const Axis& axis = problem.axes[column];
    const Index in_window =
        rest % axis.kernel * axis.dilation - (problem.submanifold ? axis.padding : 0);
    step[column] = sign * (offsets ? coordinate_at(*offsets, tap, column - 1) : in_window);
    rest /= axis.kernel;
  }
  return step;
}

/// Joins each seeker to the first candidate that lies `step` away.
Links sweep(std::span<const Site> seekers, std::span<const Site> candidates, const Site& step,
            bool skips_repeats) {
  Links links;
  auto candidate = candidates.begin();
  for (Index position = 0; position < std::ssize(seekers); ++position) {
    if (skips_repeats && position > 0 && seekers[position] == seekers[position - 1]) continue;
    Site wanted;
    std::ranges::transform(seekers[position], step, wanted.begin(), std::plus());
    while (candidate != candidates.end() && *candidate < wanted) ++candidate;
    if (candidate == candidates.end() || *candidate != wanted) continue;
    links.seekers.push_back(static_cast<Row>(position));
    links.candidates.push_back(static_cast<Row>(candidate - candidates.begin()));
  }
  return links;
}

/// Returns the tap starts, and the pairs' positions among the seekers and the candidates.
template <class Find>
std::array<Tensor, 3> links_of_taps(const Context& context, const MapProblem& problem,
                                    const Find& find) {
  const Index taps = element_count(problem.kernel_size);
  std::vector<Links> links(taps);
  const int threads = useful_threads(context, 32.0 * static_cast<double>(problem.rows() * taps));
  parallel_for(context, threads, taps, [&](int, Index tap) { links[tap] = find(tap); });

  const Tensor tap_starts = new_tensor(context, DType::kInt64, {taps + 1});
  auto* const starts = data_of<Index>(tap_starts);
  starts[0] = 0;
  for (Index tap = 0; tap < taps; ++tap)
    starts[tap + 1] = starts[tap] + std::ssize(links[tap].seekers);
  const Tensor seekers = new_tensor(context, DType::kInt32, {starts[taps]});
  const Tensor candidates = new_tensor(context, DType::kInt32, {starts[taps]});
  for (Index tap = 0; tap < taps; ++tap) {
    std::ranges::copy(links[tap].seekers, data_of<Row>(seekers) + starts[tap]);
    std::ranges::copy(links[tap].candidates, data_of<Row>(candidates) + starts[tap]);
  }
  return {tap_starts, seekers, candidates};
}

Links submanifold_links(const MapProblem& problem, std::span<const Site> sites, Index tap) {
  const Index centre = element_count(problem.kernel_size) / 2;
  const bool is_mirrored = problem.keep_repeats && tap < centre;
  Links links = sweep(sites, sites, step_of(problem, nullptr, tap, is_mirrored ? -1 : 1), false);
  if (is_mirrored) std::swap(links.seekers, links.candidates);
  if (tap == centre) links.candidates = links.seekers;
  return links;
}

}  // namespace wide
}  // namespace

FoundPairs map_wide(const Context& context, const MapProblem& problem, const Config& /*config*/) {
  const Tensor order = new_tensor(context, DType::kInt32, {problem.rows()});
  const auto inputs = wide::sorted_sites(problem, problem.coords, problem.transposed, order);
  if (problem.submanifold) {
    const auto [starts, outs, ins] = wide::links_of_taps(
        context, problem, [&](Index tap) { return wide::submanifold_links(problem, inputs, tap); });
    return {starts, order, ins, outs};
  }
  const auto outputs = wide::reached_sites(problem, inputs);
  const Tensor coords = problem.new_coords(context, std::ssize(outputs));
  for (Index row = 0; row < std::ssize(outputs); ++row) {
    for (int column = 0; column < problem.columns; ++column) {
      const Axis& axis = problem.axes[column];
      const Index at = outputs[row][column];
      store_coordinate(coords, row * problem.columns + column,
                       problem.transposed ? at : (at + axis.padding) / axis.stride);
    }
  }
  const auto [starts, ins, outs] = wide::links_of_taps(context, problem, [&](Index tap) {
    const auto step = wide::step_of(problem, nullptr, tap, problem.transposed ? 1 : -1);
    return wide::sweep(inputs, outputs, step, !problem.keep_repeats);
  });
  return {starts, order, ins, outs, coords, rows_in_order(context, std::ssize(outputs))};
}

FoundPairs map_onto_wide(const Context& context, const OntoProblem& problem,
                         const Config& /*config*/) {
  const Tensor in_order = new_tensor(context, DType::kInt32, {problem.rows()});
  const Tensor out_order = new_tensor(context, DType::kInt32, {problem.out_coords.shape()[0]});
  const auto inputs = wide::sorted_sites(problem, problem.coords, problem.transposed, in_order);
  const auto outputs =
      wide::sorted_sites(problem, problem.out_coords, !problem.transposed, out_order);
  const Tensor* const offsets = problem.offsets ? &*problem.offsets : nullptr;
  const auto [starts, outs, ins] = wide::links_of_taps(context, problem, [&](Index tap) {
    const auto step = wide::step_of(problem, offsets, tap, problem.transposed ? -1 : 1);
    return wide::sweep(outputs, inputs, step, false);
  });
  return {starts, in_order, ins, outs, problem.out_coords, out_order};
}

}  // namespace gatherops::sparse
