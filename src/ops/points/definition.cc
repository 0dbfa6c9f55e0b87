// The point operators' calls and choosers.

#include <algorithm>

#include "frontend/kernel_list.h"
#include "frontend/op_def.h"
#include "gatherops/points.h"
#include "ops/points/cpu/choose.h"
#include "ops/points/cuda/choose.h"
#include "registry/operators.h"

namespace gatherops {
namespace {

points::Batch batch_in(const Frame& frame) {
  return {frame.optional_tensor("point_offsets"), frame.optional_tensor("query_offsets")};
}

void run_knn(const Context& context, Frame& frame) {
  const TensorView queries = frame.tensor("queries");
  const Dims shape{size_at(queries, 0), frame.size("k")};
  const MutableTensorView rows = frame.result("rows", shape);
  points::knn(context, frame.tensor("points"), queries, rows, frame.result("distances", shape),
              batch_in(frame));
}

void run_ball_query(const Context& context, Frame& frame) {
  const TensorView queries = frame.tensor("queries");
  points::ball_query(context, frame.tensor("points"), queries,
                     {frame.get<double>("radius"), frame.get<double>("min_radius")},
                     frame.result("rows", {size_at(queries, 0), frame.size("k")}), batch_in(frame));
}

void run_farthest_points(const Context& context, Frame& frame) {
  const auto offsets = frame.optional_tensor("point_offsets");
  const Index count = frame.size("count");
  const Dims shape =
      offsets ? Dims{std::max<Index>(size_at(*offsets, 0) - 1, 0), count} : Dims{count};
  points::farthest_points(context, frame.tensor("points"), frame.result("rows", shape), offsets);
}

}  // namespace

std::vector<OpDef> points_calls() {
  using namespace param;  // NOLINT(google-build-using-namespace)
  const Parameters batch{tensor("point_offsets").optional(), tensor("query_offsets").optional()};
  const Result rows{"rows", DType::kInt64};
  return {
      {.name = "knn",
       .parameters =
           Parameters{tensor("points"), tensor("queries"), integer("k").symbolic()} + batch,
       .results = {rows, {.name = "distances", .is_widened = true}},
       .run = run_knn,
       .node = "Knn",
       .label = "points.knn"},
      {.name = "ball_query",
       .parameters = Parameters{tensor("points"), tensor("queries"), real("radius"),
                                integer("k").symbolic(), real("min_radius")} +
                     batch,
       .results = {rows},
       .run = run_ball_query,
       .node = "BallQuery",
       .label = "points.ball_query"},
      {.name = "farthest_points",
       .parameters = {tensor("points"), integer("count").symbolic(), batch[0]},
       .results = {rows},
       .run = run_farthest_points,
       .node = "FarthestPoints",
       .label = "points.farthest_points"},
  };
}

void points_kernels(KernelList& list) {
  list.add("neighbours", points::kCpuNeighbours, points::kCudaNeighbours);
  list.add("farthest_points", points::kCpuFarthest, points::kCudaFarthest);
}

}  // namespace gatherops
