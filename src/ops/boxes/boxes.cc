// The front end of the box operators: checks the arguments, and hands them to a chooser.

#include "gatherops/boxes.h"

#include <cmath>

#include "core/views.h"
#include "frontend/dispatcher.h"
#include "frontend/limits.h"
#include "ops/boxes/cpu/choose.h"
#include "ops/boxes/cuda/choose.h"

namespace gatherops::boxes {
namespace {

BoxFormat check_boxes(Checker& check, const Argument& boxes) {
  check.input(boxes);
  check.floating(boxes);
  const Dims& shape = boxes.view.shape();
  if (shape.size() != 2 || (shape[1] != 5 && shape[1] != 7)) {
    check.fail(boxes.name, " must have shape [N, 5] or [N, 7], got ", shape);
  }
  check_row_count(check, boxes.name, shape[0]);
  return {.has_seven_columns = shape[1] == 7, .has_height = shape[1] == 7};
}

void overlap(Checker& check, const Context& context, const TensorView& a, const TensorView& b,
             const MutableTensorView& output, bool divides_by_union) {
  const BoxFormat format = check_boxes(check, {"a", a});
  check_boxes(check, {"b", b});
  check.output({"output", output});
  check.floating({"output", output});
  const bool is_aligned = output.rank() == 1;
  const Index rows = a.shape()[0];
  if (is_aligned) {
    check.shape({"b", b}, a.shape(), "[N, columns]");
    check.shape({"output", output}, {rows}, "[N]");
  } else {
    check.shape({"b", b}, {b.shape()[0], a.shape()[1]}, "[M, columns]");
    check.shape({"output", output}, {rows, b.shape()[0]}, "[N, M]");
  }
  Dispatcher dispatcher(check, context);
  if (output.empty()) return;
  const OverlapCall call{.a = a,
                         .b = b,
                         .output = is_aligned ? with_unit_axis(output, 1) : output,
                         .format = format,
                         .is_aligned = is_aligned,
                         .divides_by_union = divides_by_union};
  check.on_gpu() ? dispatcher.run(kCudaOverlap, call) : dispatcher.run(kCpuOverlap, call);
}

void locate(Checker& check, const Context& context, const TensorView& boxes,
            const TensorView& points, const MutableTensorView& output, double margin,
            bool wants_first) {
  const BoxFormat format = check_boxes(check, {"boxes", boxes});
  check.input({"points", points});
  check.floating({"points", points});
  const Index columns = points.rank() == 2 ? points.shape()[1] : 0;
  if (columns != 3 && (columns != 2 || format.has_height)) {
    check.fail("points must have shape ", format.has_height ? "[M, 3]" : "[M, 2] or [M, 3]",
               ", got ", points.shape());
  }
  if (!std::isfinite(margin)) check.fail("margin must be finite, got ", margin);
  check.output({"output", output});
  check.dtype({"output", output}, wants_first ? DType::kInt64 : DType::kBool);
  if (wants_first) {
    check.shape({"output", output}, {points.shape()[0]}, "[M]");
  } else {
    check.shape({"output", output}, {points.shape()[0], boxes.shape()[0]}, "[M, N]");
  }
  Dispatcher dispatcher(check, context);
  if (output.empty()) return;
  const ContainsCall call{boxes, points, wants_first ? with_unit_axis(output, 1) : output, format,
                          margin};
  check.on_gpu() ? dispatcher.run(kCudaContains, call) : dispatcher.run(kCpuContains, call);
}

}  // namespace

void intersection(const Context& context, const TensorView& a, const TensorView& b,
                  const MutableTensorView& output) {
  Checker check("boxes.intersection");
  overlap(check, context, a, b, output, false);
}

void iou(const Context& context, const TensorView& a, const TensorView& b,
         const MutableTensorView& output) {
  Checker check("boxes.iou");
  overlap(check, context, a, b, output, true);
}

Tensor nms(const Context& context, const TensorView& boxes, const TensorView& scores,
           double threshold, const NmsOptions& options) {
  Checker check("boxes.nms");
  BoxFormat format = check_boxes(check, {"boxes", boxes});
  format.has_height = false;
  const Index count = boxes.shape()[0];
  check.input({"scores", scores});
  check.floating({"scores", scores});
  check.shape({"scores", scores}, {count}, "[N]");
  if (options.labels) {
    check.index_vector({"labels", *options.labels}, "[N]");
    check.shape({"labels", *options.labels}, {count}, "[N]");
  }
  if (!(threshold >= 0)) check.fail("threshold must be at least 0, got ", threshold);
  const Index max_boxes = options.max_boxes.value_or(count);
  if (max_boxes < 0) check.fail("max_boxes must not be negative, got ", max_boxes);
  if (check.on_gpu()) check_gpu_items(check, "boxes", count);

  const NmsCall call{boxes, scores, options.labels, format, threshold, std::min(max_boxes, count)};
  Dispatcher dispatcher(check, context);
  return check.on_gpu() ? dispatcher.run(kCudaNms, call) : dispatcher.run(kCpuNms, call);
}

void contains(const Context& context, const TensorView& boxes, const TensorView& points,
              const MutableTensorView& output, double margin) {
  Checker check("boxes.contains");
  locate(check, context, boxes, points, output, margin, false);
}

void first_containing(const Context& context, const TensorView& boxes, const TensorView& points,
                      const MutableTensorView& output, double margin) {
  Checker check("boxes.first_containing");
  locate(check, context, boxes, points, output, margin, true);
}

}  // namespace gatherops::boxes
