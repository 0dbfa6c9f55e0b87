// The box operators' calls and choosers.

#include "frontend/kernel_list.h"
#include "frontend/op_def.h"
#include "gatherops/boxes.h"
#include "ops/boxes/cpu/choose.h"
#include "ops/boxes/cuda/choose.h"
#include "registry/operators.h"

namespace gatherops {
namespace {

void run_box_overlap(const Context& context, Frame& frame) {
  const TensorView a = frame.tensor("a");
  const TensorView b = frame.tensor("b");
  const Dims shape =
      frame.flag("aligned") ? Dims{size_at(a, 0)} : Dims{size_at(a, 0), size_at(b, 0)};
  (frame.flag("iou") ? boxes::iou : boxes::intersection)(context, a, b,
                                                         frame.result("output", shape));
}

void run_nms(const Context& context, Frame& frame) {
  const boxes::NmsOptions options{frame.optional_tensor("labels"),
                                  frame.optional<std::int64_t>("max_boxes")};
  frame.set_result("rows", boxes::nms(context, frame.tensor("boxes"), frame.tensor("scores"),
                                      frame.get<double>("threshold"), options));
}

void run_contains(const Context& context, Frame& frame) {
  const TensorView all = frame.tensor("boxes");
  const TensorView cloud = frame.tensor("points");
  boxes::contains(context, all, cloud, frame.result("output", {size_at(cloud, 0), size_at(all, 0)}),
                  frame.get<double>("margin"));
}

void run_first_containing(const Context& context, Frame& frame) {
  const TensorView cloud = frame.tensor("points");
  boxes::first_containing(context, frame.tensor("boxes"), cloud,
                          frame.result("output", {size_at(cloud, 0)}), frame.get<double>("margin"));
}

}  // namespace

std::vector<OpDef> boxes_calls() {
  using namespace param;  // NOLINT(google-build-using-namespace)
  const Parameters points_in_boxes{tensor("boxes"), tensor("points"), real("margin")};
  return {
      {"box_overlap",
       {tensor("a"), tensor("b"), flag("aligned"), flag("iou")},
       {{.name = "output", .is_widened = true}},
       run_box_overlap,
       "BoxOverlap"},
      {.name = "box_nms",
       .parameters = {tensor("boxes"), tensor("scores"), real("threshold"),
                      tensor("labels").optional(), integer("max_boxes").optional().symbolic()},
       .results = {{"rows", DType::kInt64}},
       .run = run_nms,
       .node = "BoxNms",
       .sizes_depend_on_data = true,
       .label = "boxes.nms"},
      {"box_contains", points_in_boxes, {{"output", DType::kBool}}, run_contains, "BoxContains"},
      {"box_first_containing",
       points_in_boxes,
       {{"output", DType::kInt64}},
       run_first_containing,
       "BoxFirstContaining"},
  };
}

void boxes_kernels(KernelList& list) {
  list.add("overlap", boxes::kCpuOverlap, boxes::kCudaOverlap);
  list.add("nms", boxes::kCpuNms, boxes::kCudaNms);
  list.add("contains", boxes::kCpuContains, boxes::kCudaContains);
}

}  // namespace gatherops
