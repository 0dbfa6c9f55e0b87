#include "ops/sparse/map/cpu/sites.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <vector>

#include "core/parallel.h"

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
  const Index room = std::ssize(keys) * axis.kernel;
  const int threads = threads_for(context, room);
  const Index task_keys = task_size(kKeysPerTask, std::ssize(keys), threads);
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

  const Scratch<Key> memory(context, 2 * room);
  std::vector<std::span<const Key>> results(tasks);
  parallel_for(context, threads, tasks, [&](int, Index task) {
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

  std::vector<Index> starts(tasks + 1);
  for (Index task = 0; task < tasks; ++task)
    starts[task + 1] = starts[task] + std::ssize(results[task]);
  check_output_count(starts.back());
  Sites sites(context, starts.back());
  parallel_for(context, threads_for(context, sites.count / 2), tasks, [&](int, Index task) {
    std::ranges::copy(results[task], &sites.keys[starts[task]]);
  });
  return sites;
}

}  // namespace

Sites::Sites(const Context& context, Index size)
    : count(size), keys(context, size + kSentinels), positions(context, size) {
  std::fill_n(&keys[size], kSentinels, std::numeric_limits<Key>::max());
}

std::optional<Sites> without_repeats(const Context& context, const Sites& sites) {
  if (!sites.has_repeats) return std::nullopt;
  const auto is_first = [&](Index i) { return i == 0 || sites.keys[i] != sites.keys[i - 1]; };
  Index count = 0;
  for (Index i = 0; i < sites.count; ++i) count += static_cast<int>(is_first(i));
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
  return sites;
}

OutputRows output_rows(const Context& context, const MapProblem& problem, const Sites& outputs) {
  const Tensor coords = problem.new_coords(context, outputs.count);
  const Tensor order = new_tensor(context, DType::kInt32, {outputs.count});
  const int threads = threads_for(context, 3 * outputs.count);
  parallel_ranges(
      context, threads, outputs.count, task_size(kKeysPerTask, outputs.count, threads),
      [&](int, Range range) {
        for (Row* const rows : {data_of<Row>(order), outputs.positions.data()})
          std::iota(rows + range.begin, rows + range.end, static_cast<Row>(range.begin));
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
  return {coords, order};
}

}  // namespace gatherops::sparse
