// The definitions of the box operators: every box against every other.

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/config.h"
#include "core/matrix.h"
#include "core/new_tensor.h"
#include "ops/boxes/call.h"

namespace gatherops::boxes {
namespace {

std::vector<Box> all_boxes(const TensorView& view, BoxFormat format) {
  std::vector<Box> boxes(view.shape()[0]);
  for (Index row = 0; row < std::ssize(boxes); ++row)
    boxes[row] = box_at(Matrix(view), row, format);
  return boxes;
}

}  // namespace

void box_overlap_reference(const Context& /*context*/, const OverlapCall& call,
                           const Config& /*config*/) {
  const std::vector<Box> a = all_boxes(call.a, call.format);
  const std::vector<Box> b = all_boxes(call.b, call.format);
  const Matrix output(call.output);
  for (Index i = 0; i < call.output.shape()[0]; ++i) {
    for (Index j = 0; j < call.output.shape()[1]; ++j) {
      output.set(overlap_of(a[i], b[call.is_aligned ? i : j], call.divides_by_union), i, j);
    }
  }
}

Tensor nms_reference(const Context& context, const NmsCall& call, const Config& /*config*/) {
  const std::vector<Box> boxes = all_boxes(call.boxes, call.format);
  const std::vector<double> scores = load_numbers(call.scores);
  const std::vector<Index> labels =
      call.labels ? load_indices(*call.labels) : std::vector<Index>(boxes.size());
  std::vector<Index> order(boxes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](Index a, Index b) {
    if (std::isnan(scores[a]) != std::isnan(scores[b])) return std::isnan(scores[a]);
    return scores[a] > scores[b] || (!(scores[a] < scores[b]) && a < b);
  });

  std::vector<Index> kept;
  for (const Index row : order) {
    const auto suppresses = [&](Index better) {
      return labels[better] == labels[row] && iou_of(boxes[better], boxes[row]) > call.threshold;
    };
    if (std::ssize(kept) < call.max_boxes && std::ranges::none_of(kept, suppresses))
      kept.push_back(row);
  }
  Tensor result = new_tensor(context, DType::kInt64, {std::ssize(kept)});
  std::ranges::copy(kept, data_of<Index>(result));
  return result;
}

void box_contains_reference(const Context& /*context*/, const ContainsCall& call,
                            const Config& /*config*/) {
  const std::vector<Box> boxes = all_boxes(call.boxes, call.format);
  const Matrix points(call.points);
  const Matrix output(call.output);
  for (Index point = 0; point < call.output.shape()[0]; ++point) {
    Index first = -1;
    for (Index box = std::ssize(boxes) - 1; box >= 0; --box) {
      const bool is_inside = holds_point(boxes[box], points, point, call.format, call.margin);
      if (is_inside) first = box;
      if (!call.wants_first()) *output.at<bool>(point, box) = is_inside;
    }
    if (call.wants_first()) *output.at<Index>(point) = first;
  }
}

}  // namespace gatherops::boxes
