#include "call.h"

// NOLINTBEGIN(google-build-using-namespace): C has no namespaces.
using namespace gatherops;
using namespace gatherops::c_api;
// NOLINTEND(google-build-using-namespace)

gatherops_status gatherops_boxes_intersection(const gatherops_context* context,
                                              const gatherops_boxes_overlap_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    boxes::intersection(call.context(), GATHEROPS_TENSOR(args.a), GATHEROPS_TENSOR(args.b),
                        GATHEROPS_TENSOR(args.output));
  });
}

gatherops_status gatherops_boxes_iou(const gatherops_context* context,
                                     const gatherops_boxes_overlap_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    boxes::iou(call.context(), GATHEROPS_TENSOR(args.a), GATHEROPS_TENSOR(args.b),
               GATHEROPS_TENSOR(args.output));
  });
}

gatherops_status gatherops_boxes_nms(const gatherops_context* context,
                                     const gatherops_boxes_nms_args* given,
                                     gatherops_results* results) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const Tensor rows =
        boxes::nms(call.context(), GATHEROPS_TENSOR(args.boxes), GATHEROPS_TENSOR(args.scores),
                   args.threshold, {GATHEROPS_OPTIONAL(args.labels), value_at(args.max_boxes)});
    hand_over(call, {rows}, results);
  });
}

gatherops_status gatherops_boxes_contains(const gatherops_context* context,
                                          const gatherops_boxes_contains_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    boxes::contains(call.context(), GATHEROPS_TENSOR(args.boxes), GATHEROPS_TENSOR(args.points),
                    GATHEROPS_TENSOR(args.output), args.margin);
  });
}

gatherops_status gatherops_boxes_first_containing(const gatherops_context* context,
                                                  const gatherops_boxes_contains_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    boxes::first_containing(call.context(), GATHEROPS_TENSOR(args.boxes),
                            GATHEROPS_TENSOR(args.points), GATHEROPS_TENSOR(args.output),
                            args.margin);
  });
}
