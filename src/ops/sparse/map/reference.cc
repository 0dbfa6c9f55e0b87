// The definition of a kernel map.

#include <map>
#include <numeric>
#include <set>
#include <vector>

#include "core/config.h"
#include "core/new_tensor.h"
#include "core/views.h"
#include "ops/sparse/map/call.h"

namespace gatherops::sparse {
namespace {

using Site = std::array<Index, kMaxColumns>;

Site site_of(const Tensor& coords, Index row) {
  Site site{};
  for (int column = 0; column < coords.shape()[1]; ++column)
    site[column] = coordinate_at(coords, row, column);
  return site;
}

/// The output that reads `site` through `tap`, if the output grid has one.
std::optional<Site> output_of(const MapProblem& problem, Site site, Index tap) {
  for (int column = problem.columns - 1; column > 0; --column) {
    const Axis& axis = problem.axes[column];
    const Index offset = tap % axis.kernel * axis.dilation;
    tap /= axis.kernel;
    Index& at = site[column];
    if (problem.transposed) {
      at = axis.origin(at) + offset;
    } else {
      at += axis.padding - offset;
      if (at % axis.stride != 0) return std::nullopt;
      at /= axis.stride;
    }
    if (axis.bounded && (at < 0 || at >= axis.out_size)) return std::nullopt;
  }
  return site;
}

/// The input that an output at `site` reads through `tap`, unless a stride passes over it.
std::optional<Site> input_of(const OntoProblem& problem, Site site, const Index tap) {
  Index rest = tap;
  for (int column = problem.columns - 1; column > 0; --column) {
    const Axis& axis = problem.axes[column];
    const Index offset = problem.offsets ? coordinate_at(*problem.offsets, tap, column - 1)
                                         : rest % axis.kernel * axis.dilation - axis.padding;
    rest /= axis.kernel;
    Index& at = site[column];
    if (problem.transposed && (at - offset) % axis.stride != 0) return std::nullopt;
    at = problem.transposed ? (at - offset) / axis.stride : at * axis.stride + offset;
  }
  return site;
}

std::vector<Row> rows_by_site(const Tensor& coords) {
  std::vector<Row> order(coords.shape()[0]);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](Row row) { return std::pair(site_of(coords, row), row); });
  return order;
}

template <class T>
Tensor tensor_of(const Context& context, const std::vector<T>& values) {
  Tensor tensor = new_tensor(context, kDTypeOf<T>, {std::ssize(values)});
  std::ranges::copy(values, data_of<T>(tensor));
  return tensor;
}

}  // namespace

FoundPairs map_reference(const Context& context, const MapProblem& problem,
                         const Config& /*config*/) {
  const Index taps = element_count(problem.kernel_size);
  const std::vector<Row> order = rows_by_site(problem.coords);

  std::vector<Site> outputs;
  std::map<Site, Row> inputs;  // Each site's first position.
  for (const Row row : order) {
    inputs.emplace(site_of(problem.coords, row), static_cast<Row>(outputs.size()));
    outputs.push_back(site_of(problem.coords, row));
  }
  std::optional<Tensor> out_coords;
  std::optional<Tensor> out_order;
  if (!problem.submanifold) {
    std::set<Site> reached;
    for (const auto& [site, position] : inputs) {
      for (Index tap = 0; tap < taps; ++tap) {
        if (const auto output = output_of(problem, site, tap)) reached.insert(*output);
      }
    }
    outputs.assign(reached.begin(), reached.end());
    out_order = rows_in_order(context, std::ssize(outputs));
    out_coords = problem.new_coords(context, std::ssize(outputs));
    for (Index i = 0; i < std::ssize(outputs) * problem.columns; ++i) {
      store_coordinate(*out_coords, i, outputs[i / problem.columns][i % problem.columns]);
    }
  }

  std::vector<Index> tap_starts{0};
  std::vector<Row> ins;
  std::vector<Row> outs;
  for (Index tap = 0; tap < taps; ++tap) {
    // Whether a pair joins every input row to the lowest output row, or the other way around.
    const bool from_every_row = problem.keep_repeats && (!problem.submanifold || tap < taps / 2);
    for (Row position = 0; position < std::ssize(order); ++position) {
      const Site site = site_of(problem.coords, order[position]);
      const std::optional<Site> output = output_of(problem, site, tap);
      if (!output || (!from_every_row && inputs[site] != position)) continue;
      for (const Site& found : std::ranges::equal_range(outputs, *output)) {
        outs.push_back(static_cast<Row>(&found - outputs.data()));
        ins.push_back(problem.submanifold && tap == taps / 2 ? outs.back() : position);
        if (from_every_row) break;
      }
    }
    tap_starts.push_back(std::ssize(ins));
  }
  return {tensor_of(context, tap_starts),
          tensor_of(context, order),
          tensor_of(context, ins),
          tensor_of(context, outs),
          out_coords,
          out_order};
}

FoundPairs map_onto_reference(const Context& context, const OntoProblem& problem,
                              const Config& /*config*/) {
  const std::vector<Row> in_order = rows_by_site(problem.coords);
  const std::vector<Row> out_order = rows_by_site(problem.out_coords);
  std::map<Site, Row> inputs;  // Each site's first position.
  for (Row position = 0; position < std::ssize(in_order); ++position)
    inputs.emplace(site_of(problem.coords, in_order[position]), position);

  std::vector<Index> tap_starts{0};
  std::vector<Row> ins;
  std::vector<Row> outs;
  for (Index tap = 0; tap < element_count(problem.kernel_size); ++tap) {
    for (Row position = 0; position < std::ssize(out_order); ++position) {
      const auto input = input_of(problem, site_of(problem.out_coords, out_order[position]), tap);
      if (!input || !inputs.contains(*input)) continue;
      ins.push_back(inputs[*input]);
      outs.push_back(position);
    }
    tap_starts.push_back(std::ssize(ins));
  }
  return {
      tensor_of(context, tap_starts), tensor_of(context, in_order), tensor_of(context, ins),
      tensor_of(context, outs),       problem.out_coords,           tensor_of(context, out_order)};
}

}  // namespace gatherops::sparse
