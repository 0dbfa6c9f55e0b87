#include <cmath>
#include <numbers>

#include "conformance/results.h"
#include "gatherops/boxes.h"

// NOLINTBEGIN(clang-analyzer-cplusplus.NewDeleteLeaks): it misreads std::function.
namespace gatherops::conformance {
namespace {

/// Crowded into a square, with copies, quarter turns, and sizes that are not positive or finite.
void add_boxes(Operands& draft, const char* name, Index count, Index columns, double side) {
  Random& random = draft.random;
  const Index axes = columns / 2;
  std::vector<double> numbers;
  for (Index row = 0; row < count; ++row) {
    if (row > 0 && random.chance(0.1)) {
      const Index original = random.integer(0, row - 1);
      for (Index c = 0; c < columns; ++c) numbers.push_back(numbers[original * columns + c]);
      continue;
    }
    for (Index axis = 0; axis < axes; ++axis)
      numbers.push_back(random.real(0, axis < 2 ? side : 1));
    for (Index axis = 0; axis < axes; ++axis) {
      numbers.push_back(random.chance(0.03) ? random.pick({0.0, -1.0, kNaN, kInf})
                                            : random.real(0.2, 2));
    }
    numbers.push_back(random.chance(0.3) ? random.pick({0.0, std::numbers::pi / 2})
                                         : random.real(-7, 7));
  }
  draft.add(name, draft.dtype, {count, columns}, numbers);
}

Index few_or_many(Random& random) {
  return random.integer(0, random.pick({3, 60, 60, 60, 60, 300}));
}

Case box_overlap_case(int index) {
  Operands draft(index);
  Random& random = draft.random;
  const Index columns = random.pick({5, 7});
  const bool aligned = random.chance(0.3);
  const Index rows = few_or_many(random);
  const Index others = aligned ? rows : random.integer(1, rows > 60 ? 8 : 70);
  add_boxes(draft, "a", rows, columns, 3);
  add_boxes(draft, "b", others, columns, 3);
  draft.add("output", random.pick({draft.dtype, DType::kFloat32}),
            aligned ? Dims{rows} : Dims{rows, others});
  const auto call = random.pick({&boxes::iou, &boxes::intersection});
  return {concat("case ", index, " (", draft.dtype, " ", draft.list[2].shape, ")"),
          std::move(draft.list), [=](const Context& context, Views views) {
            call(context, views[0], views[1], views[2]);
          }};
}

Case nms_of(Operands& draft, Index count, std::string description) {
  Random& random = draft.random;
  add_boxes(draft, "boxes", count, random.pick({5, 7}), std::sqrt(static_cast<double>(count)) / 2);
  std::vector<double> scores = random.reals({count}, -1, 1);
  for (double& score : scores) {
    if (random.chance(0.2)) score = random.pick({0.0, -0.0, 0.5, kNaN, kInf, -kInf});
  }
  draft.add("scores", random.data_dtype(), {count}, scores);
  const bool has_labels = random.chance(0.4);
  std::vector<Index> labels(count);
  for (Index& label : labels) label = random.integer(-1, 1);
  draft.add_indices("labels", {count}, labels);
  const double threshold = random.pick({0.0, 0.01, 0.3, 0.8});
  const auto max_boxes =
      random.chance(0.3) ? std::optional(random.integer(0, count)) : std::nullopt;
  return case_of_results(draft, std::move(description), [=](const Context& context, Views views) {
    boxes::NmsOptions options{.max_boxes = max_boxes};
    if (has_labels) options.labels = views[2];
    return std::vector{boxes::nms(context, views[0], views[1], threshold, options)};
  });
}

Case nms_case(int index) {
  Operands draft(index);
  const Index count = few_or_many(draft.random);
  return nms_of(draft, count, concat("case ", index, " (", count, " boxes)"));
}

Case nms_of_two_tiles_case(int index) {
  Operands draft(index, DType::kFloat32);
  return nms_of(draft, 1100, concat("case ", index));
}

Case box_contains_case(int index) {
  Operands draft(index);
  Random& random = draft.random;
  const Index columns = random.pick({5, 7});
  const Index count = few_or_many(random);
  const Dims shape{random.integer(0, count > 60 ? 20 : 100),
                   columns == 5 ? random.pick({2, 3}) : 3};
  add_boxes(draft, "boxes", count, columns, 3);
  std::vector<double> points = random.reals(shape, 0, 3);
  for (double& number : points) number = random.chance(0.02) ? random.pick({kNaN, kInf}) : number;
  draft.add("points", random.data_dtype(), shape, points);
  const bool wants_first = random.chance(0.5);
  draft.add("output", wants_first ? DType::kInt64 : DType::kBool,
            wants_first ? Dims{shape[0]} : Dims{shape[0], count});
  const double margin = random.pick({0.0, 0.01, 0.5, -0.3});
  return {concat("case ", index, " (", count, " boxes, points ", shape, ")"), std::move(draft.list),
          [=](const Context& context, Views views) {
            (wants_first ? boxes::first_containing : boxes::contains)(context, views[0], views[1],
                                                                      views[2], margin);
          }};
}

}  // namespace

std::vector<Suite> boxes_suites() {
  return {{"box_overlap", 40, box_overlap_case},
          {"nms", 40, nms_case},
          {"nms_of_two_tiles", 2, nms_of_two_tiles_case},
          {"box_contains", 40, box_contains_case}};
}

}  // namespace gatherops::conformance
// NOLINTEND(clang-analyzer-cplusplus.NewDeleteLeaks)
