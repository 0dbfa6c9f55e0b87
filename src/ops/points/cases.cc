#include <cmath>

#include "conformance/operands.h"
#include "core/dtype.h"
#include "core/text.h"
#include "gatherops/points.h"

namespace gatherops::conformance {
namespace {

/// On a lattice, so that distances are exact in every dtype and often tie. Some crowd at one place,
/// some stray, and some are not finite.
void add_cloud(Operands& draft, const char* name, Index count) {
  Random& random = draft.random;
  const double crowded = random.pick({0.0, 0.0, 0.5});
  const double unsound = random.pick({0.0, 0.01, 0.3});
  std::vector<double> numbers;
  for (Index row = 0; row < count; ++row) {
    const Index reach = random.chance(crowded) ? 0 : random.pick({4, 32, 32, 250});
    for (int axis = 0; axis < 3; ++axis) {
      const auto step = static_cast<double>(random.integer(-reach, reach));
      numbers.push_back(random.chance(unsound) ? random.pick({kNaN, kInf, -kInf}) : step / 16);
    }
  }
  draft.add(name, draft.dtype, {count, 3}, numbers);
}

void add_cloud_offsets(Operands& draft, const char* name, Index clouds, Index rows) {
  std::vector<Index> offsets{0, rows};
  while (std::ssize(offsets) <= clouds) offsets.push_back(draft.random.integer(0, rows));
  std::ranges::sort(offsets);
  draft.add_indices(name, {clouds + 1}, offsets);
}

std::optional<DType> float64_at_times(int index) {
  return index % 10 == 9 ? std::optional(DType::kFloat64) : std::nullopt;
}

Case neighbours_case(int index) {
  Operands draft(index, float64_at_times(index));
  Random& random = draft.random;
  const Index count = random.integer(0, random.pick({3, 100, 100, 100, 600, 600}));
  const Index queries = random.integer(0, 60);
  const Index k = queries < 10 ? 140 : random.pick({1, 3, 16});
  const Index clouds = random.pick({1, 1, 3});
  const bool has_offsets = clouds > 1 || random.chance(0.2);
  add_cloud(draft, "points", count);
  add_cloud(draft, "queries", queries);
  add_cloud_offsets(draft, "point_offsets", clouds, count);
  add_cloud_offsets(draft, "query_offsets", clouds, queries);
  draft.add("rows", DType::kInt64, {queries, k});
  const bool is_ball = random.chance(0.5);
  if (!is_ball) draft.add("distances", sum_dtype(draft.dtype), {queries, k});
  const points::Ball ball{random.pick({0.25, 2.0, kInf}), random.pick({0.0, 0.0, 0.125})};
  return {concat("case ", index, " (", is_ball ? "ball" : "knn", ", ", draft.dtype, ", ", count,
                 " points, k ", k, ")"),
          std::move(draft.list), [=](const Context& context, Views views) {
            const auto batch = has_offsets ? points::Batch{views[2], views[3]} : points::Batch{};
            is_ball ? points::ball_query(context, views[0], views[1], ball, views[4], batch)
                    : points::knn(context, views[0], views[1], views[4], views[5], batch);
          }};
}

Case farthest_case(int index) {
  Operands draft(index, float64_at_times(index));
  Random& random = draft.random;
  const Index count = random.integer(0, random.pick({3, 30, 30, 100, 700}));
  const Index samples = random.integer(0, 36);
  const Index clouds = random.pick({1, 1, 3});
  add_cloud(draft, "points", count);
  add_cloud_offsets(draft, "point_offsets", clouds, count);
  draft.add("rows", DType::kInt64, clouds > 1 ? Dims{clouds, samples} : Dims{samples});
  return {concat("case ", index, " (", draft.dtype, ", ", samples, " of ", count, ")"),
          std::move(draft.list), [=](const Context& context, Views views) {
            points::farthest_points(
                context, views[0], views[2],
                clouds > 1 ? std::optional<TensorView>(views[1]) : std::nullopt);
          }};
}

}  // namespace

std::vector<Suite> points_suites() {
  return {{"neighbours", 60, neighbours_case}, {"farthest_points", 30, farthest_case}};
}

}  // namespace gatherops::conformance
