// Pairs by listing the windows that hold each input, and sorting. Its cost follows the pairs and
// not rows times taps, which suits a pool over a large part of the grid.

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>

#include "core/config.h"
#include "core/radix_sort.h"
#include "core/views.h"
#include "ops/sparse/map/cpu/sites.h"

namespace gatherops::sparse {
namespace {

struct ListedPair {
  Key output;  ///< Its key, and then its position.
  Row input;
  Row tap;
};

/// The taps along an undilated axis through which an input has an output: `count` of them, from
/// `first` on, a stride apart.
struct AxisTaps {
  AxisTaps() = default;
  AxisTaps(const Axis& axis, Index at) {
    at += axis.padding;
    first = (at % axis.stride + axis.stride) % axis.stride;
    Index last = axis.kernel - 1;
    if (axis.bounded) {
      first = std::max(first, at - (axis.out_size - 1) * axis.stride);
      last = std::min(last, at);
    }
    count = first > last ? 0 : (last - first) / axis.stride + 1;
  }

  Index first = 0;
  Index count = 1;
};

ListedPair* list_pairs(const MapProblem& problem, Key key, Row input, ListedPair* to) {
  std::array<AxisTaps, kMaxColumns> along{};
  Index count = 1;
  for (int column = 1; column < problem.columns; ++column) {
    along[column] = {problem.axes[column], problem.layout.coordinate(key, column)};
    count *= along[column].count;
  }
  for (Index i = 0; i < count; ++i) {
    Key output = key;
    Index tap = 0;
    Index rest = i;
    for (int column = 1; column < problem.columns; ++column) {
      const Axis& axis = problem.axes[column];
      const Index offset = along[column].first + rest % along[column].count * axis.stride;
      rest /= along[column].count;
      output -= problem.layout.step(column, offset);
      tap = tap * axis.kernel + offset;
    }
    *to++ = {output, input, static_cast<Row>(tap)};
  }
  return to;
}

/// Leaves each pair with its output's position.
Sites number_outputs(const Context& context, const MapProblem& problem,
                     std::span<ListedPair> pairs) {
  radix_sort(context, pairs, problem.layout.bits(),
             [](const ListedPair& pair) { return pair.output; });
  Index count = 0;
  for (std::size_t i = 0; i < pairs.size(); ++i)
    count += static_cast<int>(i == 0 || pairs[i].output != pairs[i - 1].output);
  check_output_count(count);
  Sites outputs(context, count);
  Index position = -1;
  for (ListedPair& pair : pairs) {
    if (position < 0 || pair.output != outputs.keys[position])
      outputs.keys[++position] = pair.output;
    pair.output = position;
  }
  return outputs;
}

}  // namespace

FoundPairs map_list(const Context& context, const MapProblem& problem, const Config& /*config*/) {
  const Tensor order = new_tensor(context, DType::kInt32, {problem.rows()});
  const Sites rows = sorted_sites(context, problem, problem.coords, false, data_of<Row>(order));
  const Scratch<ListedPair> memory(context, rows.count * problem.most_pairs_each());
  ListedPair* end = memory.data();
  for (Row i = 0; i < rows.count; ++i) {
    if (problem.keep_repeats || i == 0 || rows.keys[i] != rows.keys[i - 1])
      end = list_pairs(problem, rows.keys[i], i, end);
  }
  const std::span pairs(memory.data(), end);
  const Sites outputs = number_outputs(context, problem, pairs);

  const Index taps = element_count(problem.kernel_size);
  radix_sort(context, pairs, std::bit_width(static_cast<std::uint64_t>(taps)),
             [](const ListedPair& pair) { return Index{pair.tap}; });
  const auto [coords, out_order] = output_rows(context, problem, outputs);
  const FoundPairs found{new_tensor(context, DType::kInt64, {taps + 1}),
                         order,
                         new_tensor(context, DType::kInt32, {std::ssize(pairs)}),
                         new_tensor(context, DType::kInt32, {std::ssize(pairs)}),
                         coords,
                         out_order};
  const std::span starts(data_of<Index>(found.tap_starts), taps + 1);
  std::ranges::fill(starts, 0);
  for (Index i = 0; i < std::ssize(pairs); ++i) {
    ++starts[pairs[i].tap + 1];
    data_of<Row>(found.in_positions)[i] = pairs[i].input;
    data_of<Row>(found.out_positions)[i] = static_cast<Row>(pairs[i].output);
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  return found;
}

}  // namespace gatherops::sparse
