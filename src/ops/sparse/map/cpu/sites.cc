#include "ops/sparse/map/cpu/sites.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <vector>

#include "core/parallel.h"
#include "core/radix_sort.h"

namespace gatherops::sparse {
namespace {

constexpr Index kKeysPerTask = 4096;

int threads_for(const Context& context, Index keys) {
  return useful_threads(context, 16.0 * static_cast<double>(keys));
}

/// Merges two ascending lists, keeping one of each key. Whichever is next is a coin toss, so there
/// is no branch on it.
Key* unite(const Key* a, const Key* a_end, const Key* b, const Key* b_end, Key* to) {
  while (a != a_end && b != b_end) {
    const Key x = *a;
    const Key y = *b;
    *to++ = std::min(x, y);
    a += static_cast<int>(x <= y);
    b += static_cast<int>(y <= x);
  }
  return std::copy(b, b_end, std::copy(a, a_end, to));
}

/// Moves keys by `distance` along a column, and keeps those that land on an output.
Key* move_along(const MapProblem& problem, int column, Index distance, std::span<const Key> keys,
                Key* to) {
  const KeyLayout layout = problem.layout;
  const Axis axis = problem.axes[column];
  const Key step = layout.step(column, distance);
  const bool transposed = problem.transposed;
  for (const Key key : keys) {
    *to = key + step;
    to +=
        static_cast<int>(axis.has_output_at(layout.coordinate(key, column) + distance, transposed));
  }
  return to;
}

/// Unites the lists that `make(tap, to)` writes, by halves: one by one, the time would grow as the
/// square of the taps. `to` and `spare` each have room for all the lists.
template <class Make>
Key* unite_taps(Range taps, Key* to, Key* spare, const Make& make) {  // NOLINT(misc-no-recursion)
  if (taps.size() == 1) return make(taps.begin, to);
  const Index middle = taps.begin + taps.size() / 2;
  Key* const second = unite_taps({.begin = taps.begin, .end = middle}, spare, to, make);
  const Key* const end = unite_taps({.begin = middle, .end = taps.end}, second, to, make);
  return unite(spare, second, second, end, to);
}

/// Applies the window along one column. A box is separable, so doing that for each column in turn
/// finds the outputs by merges alone, where listing all taps at once would need a sort.
Sites spread_along(const Context& context, const MapProblem& problem, int column,
                   std::span<const Key> keys) {
  const Axis& axis = problem.axes[column];
  const Index task_keys = task_size(kKeysPerTask);
  const Index tasks = ceil_div(std::ssize(keys), task_keys);
  const auto distance = [&](Index tap) {
    return (problem.transposed ? tap : -tap) * axis.dilation;
  };
  // A task makes the results from one of the keys up to the next task's.
  const auto first_key = [&](Index task, Index tap) -> Index {
    if (task == 0 || task == tasks) return task == 0 ? 0 : std::ssize(keys);
    const Key bound = keys[task * task_keys] - problem.layout.step(column, distance(tap));
    return std::ranges::lower_bound(keys, bound) - keys.begin();
  };

  const Index room = std::ssize(keys) * axis.kernel;
  const Scratch<Key> memory(context, 2 * room);
  std::vector<std::span<const Key>> results(tasks);
  parallel_for(context, threads_for(context, room), tasks, [&](int, Index task) {
    Index offset = 0;
    for (Index tap = 0; tap < axis.kernel; ++tap) offset += first_key(task, tap);
    const auto move = [&](Index tap, Key* to) {
      const std::span own(keys.data() + first_key(task, tap),
                          keys.data() + first_key(task + 1, tap));
      return move_along(problem, column, distance(tap), own, to);
    };
    Key* const united = memory.data() + offset;
    results[task] = {united,
                     unite_taps({.begin = 0, .end = axis.kernel}, united, united + room, move)};
  });

  Index count = 0;
  for (const auto& result : results) count += std::ssize(result);
  check_output_count(count);
  Sites sites(context, count);
  Key* to = sites.keys.data();
  for (const auto& result : results) to = std::ranges::copy(result, to).out;
  return sites;
}

}  // namespace

Sites::Sites(const Context& context, Index size)
    : count(size), keys(context, size + kSentinels), positions(context, size) {
  std::fill_n(&keys[size], kSentinels, std::numeric_limits<Key>::max());
}

Sites sorted_sites(const Context& context, const MapProblem& problem, const Tensor& coords,
                   bool coarse, Row* order) {
  const Index rows = coords.shape()[0];
  const int threads = threads_for(context, rows);
  const Scratch<KeyedRow> keyed(context, rows);
  parallel_ranges(context, threads, rows, task_size(kKeysPerTask), [&](int, Range range) {
    const KeyLayout layout = problem.layout;
    for (Index row = range.begin; row < range.end; ++row) {
      Key key = 0;
      for (int column = 0; column < problem.columns; ++column) {
        const Index at = coordinate_at(coords, row, column);
        key += layout.part(column, coarse ? problem.axes[column].origin(at) : at);
      }
      keyed[row] = {.key = key, .row = row};
    }
  });
  radix_sort(context, std::span(keyed.data(), rows), problem.layout.bits(),
             [](const KeyedRow& item) { return item.key; });
  Sites sites(context, rows);
  parallel_ranges(context, threads, rows, task_size(kKeysPerTask), [&](int, Range range) {
    for (Index position = range.begin; position < range.end; ++position) {
      sites.keys[position] = keyed[position].key;
      sites.positions[position] = static_cast<Row>(position);
      order[position] = static_cast<Row>(keyed[position].row);
    }
  });
  return sites;
}

std::optional<Sites> without_repeats(const Context& context, const Sites& sites) {
  const auto is_first = [&](Index i) { return i == 0 || sites.keys[i] != sites.keys[i - 1]; };
  Index count = 0;
  for (Index i = 0; i < sites.count; ++i) count += static_cast<int>(is_first(i));
  if (count == sites.count) return std::nullopt;
  Sites unique(context, count);
  for (Index i = 0, kept = 0; i < sites.count; ++i) {
    if (!is_first(i)) continue;
    unique.keys[kept] = sites.keys[i];
    unique.positions[kept++] = sites.positions[i];
  }
  return unique;
}

Sites reached_outputs(const Context& context, const MapProblem& problem, const Sites& inputs) {
  Sites sites = spread_along(context, problem, 1, inputs.list());
  for (int column = 2; column < problem.columns; ++column) {
    sites = spread_along(context, problem, column, sites.list());
  }
  std::iota(sites.positions.data(), sites.positions.data() + sites.count, 0);
  return sites;
}

Tensor output_coords(const Context& context, const MapProblem& problem, const Sites& outputs) {
  Tensor coords = problem.new_coords(context, outputs.count);
  const int threads = threads_for(context, outputs.count);
  parallel_ranges(context, threads, outputs.count, task_size(kKeysPerTask), [&](int, Range range) {
    for (int column = 0; column < problem.columns; ++column) {
      const Axis axis = problem.axes[column];
      const auto stride = static_cast<std::uint64_t>(axis.stride);
      for (Index row = range.begin; row < range.end; ++row) {
        Index at = problem.layout.coordinate(outputs.keys[row], column);
        if (!problem.transposed) {
          at += axis.padding;
          at = std::has_single_bit(stride) ? at >> std::countr_zero(stride) : at / axis.stride;
        }
        store_coordinate(coords, row * problem.columns + column, at);
      }
    }
  });
  return coords;
}

}  // namespace gatherops::sparse
