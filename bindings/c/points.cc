#include "call.h"

// NOLINTBEGIN(google-build-using-namespace): C has no namespaces.
using namespace gatherops;
using namespace gatherops::c_api;
// NOLINTEND(google-build-using-namespace)

gatherops_status gatherops_points_knn(const gatherops_context* context,
                                      const gatherops_points_knn_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    points::knn(call.context(), GATHEROPS_TENSOR(args.points), GATHEROPS_TENSOR(args.queries),
                GATHEROPS_TENSOR(args.rows), GATHEROPS_TENSOR(args.distances),
                {GATHEROPS_OPTIONAL(args.point_offsets), GATHEROPS_OPTIONAL(args.query_offsets)});
  });
}

gatherops_status gatherops_points_ball_query(const gatherops_context* context,
                                             const gatherops_points_ball_query_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    points::ball_query(
        call.context(), GATHEROPS_TENSOR(args.points), GATHEROPS_TENSOR(args.queries),
        {args.radius, args.min_radius}, GATHEROPS_TENSOR(args.rows),
        {GATHEROPS_OPTIONAL(args.point_offsets), GATHEROPS_OPTIONAL(args.query_offsets)});
  });
}

gatherops_status gatherops_farthest_points(const gatherops_context* context,
                                           const gatherops_farthest_points_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    points::farthest_points(call.context(), GATHEROPS_TENSOR(args.points),
                            GATHEROPS_TENSOR(args.rows), GATHEROPS_OPTIONAL(args.point_offsets));
  });
}
