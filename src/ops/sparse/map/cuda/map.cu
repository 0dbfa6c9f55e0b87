// Kernel maps, with the same contents as the CPU's. Each tap and position gets a flag for whether
// it has a pair, and a scan of the flags places the pairs. All that the host needs, the sizes and
// the coordinates' box, comes back in one read, so the keys are laid out on the device.

#include "core/views.h"
#include "cuda/for_each.h"
#include "cuda/sort.h"
#include "ops/sparse/cuda/pairs.h"
#include "ops/sparse/map/cuda/bounding_box.h"
#include "ops/sparse/map/cuda/choose.h"
#include "ops/sparse/map/cuda/rows_in_order.h"

namespace gatherops::sparse {
namespace {

constexpr Key kNoKey = Key{1} << kMaxKeyBits;  // It sorts after all others.

/// What the device finds out.
struct Survey {
  Bounds bounds;
  KeyLayout layout;
  bool usable;
  Index outputs;
  Index pairs;
};

/// What kernels see of a MapProblem, and of the work so far.
struct Builder {
  std::array<Axis, kMaxColumns> axes;
  int columns;
  bool submanifold;
  bool transposed;
  bool keep_repeats;
  Index rows;
  Index taps;
  View<2> given;
  View<2> coords;
  Survey* survey;
  Keyed sorted;   ///< The inputs' keys and rows.
  Index* places;  ///< [taps, rows], and the total: at first flags, then their sums.

  /// Whether a tap takes the opposite one's pairs, turned around.
  [[nodiscard]] GATHEROPS_DEVICE bool is_mirrored(Index tap) const {
    return submanifold && keep_repeats && tap < taps / 2;
  }

  /// The key on the other side of the pair of a tap and position, or kNoKey if there is no pair.
  /// The position is the input's, but the output's in a submanifold tap that is not mirrored.
  [[nodiscard]] GATHEROPS_DEVICE Key partner(Index slot) const {
    const Index position = slot % rows;
    const Key key = sorted.keys[position];
    const bool is_repeat = position > 0 && sorted.keys[position - 1] == key;
    if (!survey->usable || (is_repeat && !submanifold && !keep_repeats)) return kNoKey;
    const KeyLayout& layout = survey->layout;
    Key other = key;
    Index tap = slot / rows;
    if (is_mirrored(tap)) tap = taps - 1 - tap;
    for (int column = columns - 1; column > 0; --column) {
      const Axis& axis = axes[column];
      const Index offset = tap % axis.kernel * axis.dilation;
      tap /= axis.kernel;
      const Index distance = submanifold ? offset - axis.padding : transposed ? offset : -offset;
      other += layout.step(column, distance);
      if (!submanifold &&
          !axis.has_output_at(layout.coordinate(key, column) + distance, transposed))
        return kNoKey;
    }
    if (!submanifold) return other;
    const Index found = first_at_least(sorted.keys, {0, rows}, other);
    return found < rows && sorted.keys[found] == other ? other : kNoKey;
  }
};

__global__ void copy_and_measure_kernel(const __grid_constant__ Builder b) {
  copy_and_measure(b.given, b.coords, global_thread(), b.rows, b.columns, b.survey->bounds);
}

void sort_inputs(Queue& queue, Builder& builder) {
  const Builder b = builder;
  fill(b.survey, Bounds::kStart, sizeof(Survey), queue.context().stream);
  queue.launch(copy_and_measure_kernel, threads_for(b.rows), b);
  for_each(queue, b.rows > 0 ? 1 : 0, [=] __device__(Index) {
    Survey& survey = *b.survey;
    Box box;
    survey.usable = true;
    for (int column = 0; column < b.columns && survey.usable; ++column) {
      const Extent extent = survey.bounds.extent(column);
      survey.usable = b.axes[column].holds(extent, b.axes[column].in_size);
      if (survey.usable)
        box[column] = b.axes[column].fine_extent(extent, b.submanifold, b.transposed);
    }
    if (survey.usable) survey.layout = KeyLayout({box.data(), static_cast<std::size_t>(b.columns)});
    survey.usable = survey.usable && survey.layout.fits();
  });
  const Keyed items{queue.scratch<Index>(b.rows), queue.scratch<Index>(b.rows)};
  for_each(queue, b.rows, [=] __device__(Index row) {
    Key key = 0;
    for (int column = 0; column < b.columns && b.survey->usable; ++column) {
      const Index at = b.coords.index(row, column);
      key += b.survey->layout.part(column, b.transposed ? b.axes[column].origin(at) : at);
    }
    items.keys[row] = key;
    items.values[row] = row;
  });
  builder.sorted = sort_by_key(queue, items, b.rows, kMaxKeyBits);
}

void place_pairs(Queue& queue, const Builder& b) {
  const Index slots = b.taps * b.rows;
  for_each(queue, slots + 1, [=] __device__(Index slot) {
    b.places[slot] = slot < slots && b.partner(slot) != kNoKey ? 1 : 0;
  });
  exclusive_sum(queue, b.places, slots + 1);
}

/// The outputs' keys in order, in room for `most` of them.
const Key* find_outputs(Queue& queue, const Builder& b, Index most) {
  const Keyed reached{queue.scratch<Index>(most), queue.zeros<Index>(most)};
  const Index slots = b.taps * b.rows;
  for_each(queue, slots, [=] __device__(Index slot) {
    if (b.places[slot + 1] > b.places[slot]) reached.keys[b.places[slot]] = b.partner(slot);
    if (slot < most && slot >= b.places[slots]) reached.keys[slot] = kNoKey;
  });
  const Key* const sorted = sort_by_key(queue, reached, most, kMaxKeyBits + 1).keys;
  auto* const numbers = queue.scratch<Index>(most + 1);
  for_each(queue, most + 1, [=] __device__(Index i) {
    numbers[i] = i < most && sorted[i] != kNoKey && (i == 0 || sorted[i] != sorted[i - 1]) ? 1 : 0;
  });
  exclusive_sum(queue, numbers, most + 1);
  for_each(queue, most + 1, [=] __device__(Index i) {
    if (i == most) {
      b.survey->outputs = numbers[most];
    } else if (numbers[i + 1] > numbers[i]) {
      reached.keys[numbers[i]] = sorted[i];
    }
  });
  return reached.keys;
}

Survey read_survey(const Queue& queue, const Builder& b) {
  for_each(queue, 1, [=] __device__(Index) { b.survey->pairs = b.places[b.taps * b.rows]; });
  Survey survey{};
  copy_and_wait(&survey, b.survey, sizeof(survey), queue.context().stream);
  return survey;
}

void write_pairs(const Queue& queue, const Builder& b, const Key* outputs, Index count,
                 const FoundPairs& found) {
  auto* const starts = data_of<Index>(found.tap_starts);
  auto* const order = data_of<Row>(found.in_order);
  auto* const ins = data_of<Row>(found.in_positions);
  auto* const outs = data_of<Row>(found.out_positions);
  for_each(queue, std::max(b.taps * b.rows, b.taps + 1), [=] __device__(Index slot) {
    if (slot <= b.taps) starts[slot] = b.places[slot * b.rows];
    if (slot < b.rows) order[slot] = static_cast<Row>(b.sorted.values[slot]);
    if (slot >= b.taps * b.rows || b.places[slot + 1] == b.places[slot]) return;
    const auto own = static_cast<Row>(slot % b.rows);
    const auto other = static_cast<Row>(first_at_least(outputs, {0, count}, b.partner(slot)));
    const Index tap = slot / b.rows;
    const bool is_output = b.submanifold && !b.is_mirrored(tap);
    ins[b.places[slot]] = is_output && tap != b.taps / 2 ? other : own;
    outs[b.places[slot]] = is_output ? own : other;
  });
}

void write_coords(const Queue& queue, const Builder& b, const Key* outputs, const Tensor& coords) {
  const View<2> to = MutableTensorView(coords);
  for_each(queue, element_count(coords.shape()), [=] __device__(Index i) {
    const auto column = static_cast<int>(i % b.columns);
    const Index at = b.survey->layout.coordinate(outputs[i / b.columns], column);
    store_index(to, i / b.columns, column,
                b.transposed ? at : (at + b.axes[column].padding) / b.axes[column].stride);
  });
}

}  // namespace

/// Waits for the stream once.
FoundPairs map_cuda(Queue& queue, const MapCall& call, const Config& /*config*/) {
  const auto& [problem, coords, check_box, is_sorted] = call;
  const Index rows = problem.rows();
  const Index taps = element_count(problem.kernel_size);
  Builder b{problem.axes,
            problem.columns,
            problem.submanifold,
            problem.transposed,
            problem.keep_repeats,
            rows,
            taps,
            coords,
            MutableTensorView(problem.coords),
            queue.scratch<Survey>(1),
            {},
            queue.scratch<Index>(taps * rows + 1)};
  sort_inputs(queue, b);
  place_pairs(queue, b);
  const Key* const outputs =
      b.submanifold ? b.sorted.keys : find_outputs(queue, b, rows * problem.most_pairs_each());

  const Survey survey = read_survey(queue, b);
  if (rows > 0) check_box(survey.bounds.box(b.columns));
  const Index count = b.submanifold ? rows : survey.outputs;
  check_output_count(count);

  FoundPairs found{queue.result(DType::kInt64, {taps + 1}), queue.result(DType::kInt32, {rows}),
                   queue.result(DType::kInt32, {survey.pairs}),
                   queue.result(DType::kInt32, {survey.pairs})};
  write_pairs(queue, b, outputs, count, found);
  if (b.submanifold) return found;
  write_coords(queue, b, outputs,
               found.out_coords.emplace(queue.result(coords.dtype(), {count, b.columns})));
  found.out_order = rows_in_order(queue, count);
  return found;
}

}  // namespace gatherops::sparse
