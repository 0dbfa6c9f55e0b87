// The front end of the point operators: checks the arguments, and hands them to a chooser.

#include "gatherops/points.h"

#include "core/element.h"
#include "core/views.h"
#include "frontend/dispatcher.h"
#include "frontend/limits.h"
#include "ops/points/cpu/choose.h"
#include "ops/points/cuda/choose.h"

namespace gatherops::points {
namespace {

Clouds check_clouds(Checker& check, const Context& context, const Argument& points,
                    std::string_view offsets_name, const std::optional<TensorView>& offsets) {
  check.input(points);
  check.floating(points);
  if (points.view.rank() != 2 || points.view.shape()[1] != 3) {
    check.fail(points.name, " must have shape [N, 3], got ", points.view.shape());
  }
  const Clouds clouds{points.view, offsets};
  check_row_count(check, points.name, clouds.rows());
  if (!offsets) return clouds;

  check.index_vector({offsets_name, *offsets}, "[B + 1]");
  if (offsets->empty()) check.fail(offsets_name, " must have shape [B + 1], got [0]");
  check_row_count(check, offsets_name, clouds.count());
  if (!check.reads_indices(context)) return clouds;
  const std::vector<Index> values = load_indices(cuda::on_host(context, *offsets));
  if (values.front() != 0 || values.back() != clouds.rows()) {
    check.fail(offsets_name, " must run from 0 to the ", clouds.rows(), " rows of ", points.name,
               ", got ", values.front(), " to ", values.back());
  }
  if (const auto fall = std::ranges::is_sorted_until(values); fall != values.end()) {
    check.fail(offsets_name, " must not decrease, got ", fall[-1], " before ", *fall);
  }
  return clouds;
}

NeighbourCall check_search(Checker& check, const Context& context, const TensorView& points,
                           const TensorView& queries, const MutableTensorView& rows,
                           const Batch& batch) {
  const NeighbourCall call{
      check_clouds(check, context, {"points", points}, "point_offsets", batch.point_offsets),
      check_clouds(check, context, {"queries", queries}, "query_offsets", batch.query_offsets),
      rows,
      {},
      {}};
  if (sum_dtype(points.dtype()) != sum_dtype(queries.dtype())) {
    check.same_dtype({"queries", queries}, {"points", points});
  }
  if (batch.point_offsets.has_value() != batch.query_offsets.has_value()) {
    check.fail("point_offsets and query_offsets must be given together, got only ",
               batch.point_offsets ? "point_offsets" : "query_offsets");
  }
  if (batch.query_offsets) {
    check.shape({"query_offsets", *batch.query_offsets}, {call.points.count() + 1}, "[B + 1]");
  }
  check.output({"rows", rows});
  check.dtype({"rows", rows}, DType::kInt64);
  check.rank({"rows", rows}, 2, "[M, k]");
  check.shape({"rows", rows}, {call.queries.rows(), call.k()}, "[M, k]");
  return call;
}

void search(const Checker& check, const Context& context, const NeighbourCall& call) {
  Dispatcher dispatcher(check, context);
  if (call.rows.empty()) return;
  check.on_gpu() ? dispatcher.run(kCudaNeighbours, call) : dispatcher.run(kCpuNeighbours, call);
}

}  // namespace

void knn(const Context& context, const TensorView& points, const TensorView& queries,
         const MutableTensorView& rows, const MutableTensorView& distances, const Batch& batch) {
  Checker check("points.knn");
  NeighbourCall call = check_search(check, context, points, queries, rows, batch);
  check.output({"distances", distances});
  check.dtype({"distances", distances}, sum_dtype(points.dtype()));
  check.shape({"distances", distances}, rows.shape(), "[M, k]");
  call.distances = distances;
  search(check, context, call);
}

void ball_query(const Context& context, const TensorView& points, const TensorView& queries,
                const Ball& ball, const MutableTensorView& rows, const Batch& batch) {
  Checker check("points.ball_query");
  NeighbourCall call = check_search(check, context, points, queries, rows, batch);
  if (!(ball.radius >= 0)) check.fail("radius must be at least 0, got ", ball.radius);
  if (!(ball.min_radius >= 0 && ball.min_radius <= ball.radius)) {
    check.fail("min_radius must be from 0 to radius, ", ball.radius, ", got ", ball.min_radius);
  }
  call.ball = ball;
  search(check, context, call);
}

void farthest_points(const Context& context, const TensorView& points,
                     const MutableTensorView& rows,
                     const std::optional<TensorView>& point_offsets) {
  Checker check("points.farthest_points");
  const Clouds clouds =
      check_clouds(check, context, {"points", points}, "point_offsets", point_offsets);
  check.output({"rows", rows});
  check.dtype({"rows", rows}, DType::kInt64);
  check.rank({"rows", rows}, point_offsets ? 2 : 1, point_offsets ? "[B, count]" : "[count]");
  if (point_offsets) check.shape({"rows", rows}, {clouds.count(), rows.shape()[1]}, "[B, count]");
  Dispatcher dispatcher(check, context);
  if (rows.empty()) return;
  const SampleCall call{clouds, point_offsets ? rows : as_one_sample(rows)};
  check.on_gpu() ? dispatcher.run(kCudaFarthest, call) : dispatcher.run(kCpuFarthest, call);
}

}  // namespace gatherops::points
