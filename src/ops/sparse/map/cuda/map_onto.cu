// Kernel maps onto given outputs, with the same contents as the CPU's. Both sides are sorted, and
// each tap and output looks its input up. As in map.cu, the host reads all that it needs at once.

#include "core/views.h"
#include "cuda/for_each.h"
#include "cuda/sort.h"
#include "ops/sparse/cuda/pairs.h"
#include "ops/sparse/map/cuda/bounding_box.h"
#include "ops/sparse/map/cuda/choose.h"

namespace gatherops::sparse {
namespace {

struct OntoSurvey {
  std::array<Bounds, 3> bounds;  ///< As OntoBoxes.
  KeyLayout layout;
  bool usable;
  Index pairs;

  [[nodiscard]] constexpr OntoBoxes boxes(int columns) const {
    return {bounds[0].box(columns), bounds[1].box(columns), bounds[2].box(columns - 1)};
  }
};

struct Measuring {
  View<2> from;
  View<2> to;
  Index rows;
  int columns;
  Bounds* bounds;
};

__global__ void measure_kernel(const __grid_constant__ Measuring m) {
  copy_and_measure(m.from, m.to, global_thread(), m.rows, m.columns, *m.bounds);
}

/// What kernels see of an OntoProblem, and of the work so far.
struct Lookup {
  std::array<Axis, kMaxColumns> axes;
  int columns;
  bool transposed;
  Index in_rows;
  Index out_rows;
  View<2> offsets;
  OntoSurvey* survey;
  Keyed inputs;
  Keyed outputs;

  /// The position of the input for a slot of [taps, outputs], or -1.
  [[nodiscard]] GATHEROPS_DEVICE Index input_of(Index slot) const {
    if (!survey->usable) return -1;
    const Index tap = slot / out_rows;
    Key key = outputs.keys[slot % out_rows];
    Index rest = tap;
    for (int column = columns - 1; column > 0; --column) {
      const Axis& axis = axes[column];
      const Index offset =
          offsets.present() ? offsets.index(tap, column - 1) : rest % axis.kernel * axis.dilation;
      rest /= axis.kernel;
      key += survey->layout.step(column, transposed ? -offset : offset);
    }
    const Index found = first_at_least(inputs.keys, {0, in_rows}, key);
    return found < in_rows && inputs.keys[found] == key ? found : -1;
  }
};

void lay_out_keys(const Queue& queue, const Lookup& l) {
  for_each(queue, 1, [=] __device__(Index) {
    OntoSurvey& survey = *l.survey;
    const OntoBoxes boxes = survey.boxes(l.columns);
    survey.usable = true;
    for (int column = 0; column < l.columns; ++column) {
      const Axis& axis = l.axes[column];
      survey.usable = survey.usable && axis.holds(boxes[0][column], axis.in_size) &&
                      axis.holds(boxes[1][column], axis.out_size) &&
                      boxes[2][column].low >= -kMaxSetting && boxes[2][column].high <= kMaxSetting;
    }
    if (survey.usable) survey.layout = joint_layout(l.axes, l.columns, l.transposed, boxes);
    survey.usable = survey.usable && survey.layout.fits();
  });
}

Keyed sort_side(Queue& queue, const Lookup& l, const Tensor& copy, bool coarse) {
  const View<2> coords = TensorView(copy);
  const Index rows = copy.shape()[0];
  const Keyed items{queue.scratch<Index>(rows), queue.scratch<Index>(rows)};
  for_each(queue, rows, [=] __device__(Index row) {
    Key key = 0;
    for (int column = 0; column < l.columns && l.survey->usable; ++column) {
      const Index at = coords.index(row, column);
      key += l.survey->layout.part(column, coarse ? l.axes[column].origin(at) : at);
    }
    items.keys[row] = key;
    items.values[row] = row;
  });
  return sort_by_key(queue, items, rows, kMaxKeyBits);
}

Tensor order_of(const Queue& queue, const Keyed& sorted, Index rows) {
  Tensor order = queue.result(DType::kInt32, {rows});
  auto* const to = data_of<Row>(order);
  for_each(queue, rows, [=] __device__(Index i) { to[i] = static_cast<Row>(sorted.values[i]); });
  return order;
}

}  // namespace

/// Waits for the stream once.
FoundPairs map_onto_cuda(Queue& queue, const OntoCall& call, const Config& /*config*/) {
  const OntoProblem& problem = call.problem;
  const Index taps = element_count(problem.kernel_size);
  Lookup l{problem.axes,
           problem.columns,
           problem.transposed,
           problem.rows(),
           problem.out_coords.shape()[0],
           problem.offsets,
           queue.scratch<OntoSurvey>(1),
           {},
           {}};
  fill(l.survey, Bounds::kStart, sizeof(OntoSurvey), queue.context().stream);
  const std::array<std::optional<Tensor>, 3> copies{problem.coords, problem.out_coords,
                                                    problem.offsets};
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const auto& copy = copies[i];
    if (!copy) continue;
    const Measuring m{call.given[i], MutableTensorView(*copy), copy->shape()[0],
                      static_cast<int>(copy->shape()[1]), &l.survey->bounds[i]};
    queue.launch(measure_kernel, threads_for(m.rows), m);
  }
  lay_out_keys(queue, l);
  l.inputs = sort_side(queue, l, problem.coords, problem.transposed);
  l.outputs = sort_side(queue, l, problem.out_coords, !problem.transposed);

  const Index slots = taps * l.out_rows;
  auto* const places = queue.scratch<Index>(slots + 1);
  for_each(queue, slots + 1, [=] __device__(Index slot) {
    places[slot] = slot < slots && l.input_of(slot) >= 0 ? 1 : 0;
  });
  exclusive_sum(queue, places, slots + 1);
  for_each(queue, 1, [=] __device__(Index) { l.survey->pairs = places[slots]; });
  OntoSurvey survey{};
  copy_and_wait(&survey, l.survey, sizeof(survey), queue.context().stream);
  call.check_boxes(survey.boxes(l.columns));

  FoundPairs found{queue.result(DType::kInt64, {taps + 1}),
                   order_of(queue, l.inputs, l.in_rows),
                   queue.result(DType::kInt32, {survey.pairs}),
                   queue.result(DType::kInt32, {survey.pairs}),
                   problem.out_coords,
                   order_of(queue, l.outputs, l.out_rows)};
  auto* const starts = data_of<Index>(found.tap_starts);
  auto* const ins = data_of<Row>(found.in_positions);
  auto* const outs = data_of<Row>(found.out_positions);
  for_each(queue, std::max(slots, taps + 1), [=] __device__(Index slot) {
    if (slot <= taps) starts[slot] = places[slot * l.out_rows];
    if (slot >= slots || places[slot + 1] == places[slot]) return;
    ins[places[slot]] = static_cast<Row>(l.input_of(slot));
    outs[places[slot]] = static_cast<Row>(slot % l.out_rows);
  });
  return found;
}

}  // namespace gatherops::sparse
