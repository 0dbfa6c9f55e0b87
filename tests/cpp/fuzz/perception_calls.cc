// A sound call of each box, point and lookup operator, for Arguments to spoil.

#include "perception_calls.h"

#include <array>

#include "core/dtype.h"

namespace gatherops::fuzz {

bool compare_boxes(Arguments& draw) {
  const auto [count, others] = std::array{draw.size(), draw.size()};
  const Index columns = draw.pick({5, 7});
  const TensorView all = draw.tensor(draw.floating(), {count, columns});
  const Context context = draw.context();
  const Index which = draw.below(3);
  if (which == 0) {
    const bool aligned = draw.flag();
    const TensorView b = draw.tensor(draw.floating(), {aligned ? count : others, columns});
    const auto output = draw.tensor(draw.floating(), aligned ? Dims{count} : Dims{count, others});
    const auto call = draw.pick({&boxes::iou, &boxes::intersection});
    return draw.attempt([&] { call(context, all, b, output); });
  }
  if (which == 1) {
    const TensorView scores = draw.tensor(draw.floating(), {count});
    const boxes::NmsOptions options{
        draw.maybe([&] { return draw.indices({count}, [](Index i) { return i % 2; }); }),
        draw.maybe([&] { return draw.integer(3); })};
    const double threshold = draw.real(0.3);
    return draw.attempt([&] { (void)boxes::nms(context, all, scores, threshold, options); });
  }
  const bool first = draw.flag();
  const TensorView cloud = draw.tensor(draw.floating(), {others, 3});
  const auto output =
      first ? draw.tensor(DType::kInt64, {others}) : draw.tensor(DType::kBool, {others, count});
  const double margin = draw.real(0.01);
  return draw.attempt([&] {
    (first ? boxes::first_containing : boxes::contains)(context, all, cloud, output, margin);
  });
}

bool search_points(Arguments& draw) {
  const DType dtype = draw.floating();
  const auto [count, asked, k] = std::array{draw.size(), draw.size(), draw.size()};
  const auto halves = [&](Index rows) {
    return draw.indices({3}, [=](Index i) { return i == 2 ? rows : i * (rows / 2); });
  };
  const TensorView cloud = draw.tensor(dtype, {count, 3});
  const auto batch = draw.flag() ? points::Batch{halves(count), halves(asked)} : points::Batch{};
  const Context context = draw.context();
  const Index which = draw.below(3);
  if (which == 0) {
    const auto rows = draw.tensor(DType::kInt64, batch.point_offsets ? Dims{2, k} : Dims{k});
    return draw.attempt(
        [&] { points::farthest_points(context, cloud, rows, batch.point_offsets); });
  }
  const TensorView queries = draw.tensor(dtype, {asked, 3});
  const auto rows = draw.tensor(DType::kInt64, {asked, k});
  if (which == 1) {
    const points::Ball ball{draw.real(1), draw.real(0.1)};
    return draw.attempt([&] { points::ball_query(context, cloud, queries, ball, rows, batch); });
  }
  const auto distances = draw.tensor(sum_dtype(dtype), {asked, k});
  return draw.attempt([&] { points::knn(context, cloud, queries, rows, distances, batch); });
}

bool number_sites(Arguments& draw) {
  const auto [count, asked, channels] = std::array{draw.size(), draw.size(), draw.size()};
  const Index columns = 1 + draw.below(5);
  const auto sites = [&](Index rows) {
    return draw.indices({rows, columns}, [](Index i) { return i % 7; });
  };
  const TensorView coords = sites(count);
  const Context context = draw.context();
  const Index which = draw.below(3);
  if (which == 0) return draw.attempt([&] { (void)sparse::unique(context, coords); });
  if (which == 1) {
    const TensorView queries = sites(asked);
    const auto rows = draw.tensor(DType::kInt64, {asked});
    return draw.attempt([&] { sparse::find(context, coords, queries, rows); });
  }
  const sparse::Addend first{draw.tensor(draw.floating(), {count, channels}), coords};
  const auto second = draw.maybe([&] { return first; });
  return draw.attempt([&] { (void)sparse::add(context, first, second); });
}

bool link_rows(Arguments& draw) {
  const DType dtype = draw.floating();
  const auto [count, targets, channels] = std::array{draw.size(), draw.size(), draw.size()};
  const Index which = draw.below(4);
  const Dims entries = which == 3 || draw.flag() ? Dims{count} : Dims{count, draw.size()};
  const sparse::Links links{
      draw.indices(entries, [n = targets](Index i) { return n > 0 ? i % n : -1; }),
      draw.maybe([&] { return draw.tensor(dtype, entries); })};
  const auto values = draw.tensor(dtype, {count, channels});
  const auto table = draw.tensor(dtype, {targets, channels});
  const auto reduce = static_cast<sparse::Reduction>(draw.integer(draw.below(4)));
  sparse::ScatterGradients gradients;
  if (which == 2) {
    gradients.values =
        draw.maybe([&, shape = Dims{count, channels}] { return draw.tensor(dtype, shape); });
    if (links.weights) gradients.weights = draw.tensor(dtype, entries);
  }
  const Context context = draw.context();
  return draw.attempt([&] {
    if (which == 0) return sparse::gather(context, table, links, values);
    if (which == 1) return sparse::scatter(context, values, links, table, reduce);
    if (which == 2)
      return sparse::scatter_backward(context, values, links, table, gradients, reduce);
    sparse::global_pool(context, values, links.rows, table, reduce);
  });
}

}  // namespace gatherops::fuzz
