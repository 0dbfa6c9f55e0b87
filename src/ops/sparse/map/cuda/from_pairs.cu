// KernelMap::from_pairs: sorts by the other side, and then by tap and by each side's own.

#include "core/views.h"
#include "cuda/for_each.h"
#include "cuda/sort.h"
#include "ops/sparse/cuda/pairs.h"
#include "ops/sparse/map/cuda/choose.h"
#include "ops/sparse/map/cuda/rows_in_order.h"

namespace gatherops::sparse {
namespace {

// A key is a tap above a row, and its value is the row on the other side.
constexpr int kRowBits = 31;
constexpr int kTapBits = 24;
constexpr Index kRowMask = (Index{1} << kRowBits) - 1;

/// Sorts by tap and by the rows that were the values, keeping the order of equals.
Keyed sort_by_other_side(Queue& queue, const Keyed& items, Index count) {
  for_each(queue, count, [=] __device__(Index i) {
    const Index key = items.keys[i];
    items.keys[i] = (key & ~kRowMask) | items.values[i];
    items.values[i] = key & kRowMask;
  });
  return sort_by_key(queue, items, count, kTapBits + kRowBits);
}

Side side_of(const Queue& queue, const Keyed& items, Index count, Index rows) {
  Side side{rows_in_order(queue, rows), queue.result(DType::kInt32, {count}),
            queue.result(DType::kInt32, {count})};
  auto* const own = data_of<Row>(side.own);
  auto* const other = data_of<Row>(side.other);
  for_each(queue, count, [=] __device__(Index i) {
    own[i] = static_cast<Row>(items.keys[i] & kRowMask);
    other[i] = static_cast<Row>(items.values[i]);
  });
  return side;
}

}  // namespace

/// Waits for the stream once.
std::optional<MapData> from_pairs_cuda(Queue& queue, const FromPairsCall& call,
                                       const Config& /*config*/) {
  const auto& [lists, options] = call;
  const Index count = lists[0].shape()[0];
  const Index taps = element_count(options.kernel_size);
  const std::array<View<1>, 3> views{lists[0], lists[1], lists[2]};
  const Index num_in = options.num_in;
  const Index num_out = options.num_out;
  Keyed items{queue.scratch<Index>(count), queue.scratch<Index>(count)};
  int* const any_outside = queue.zeros<int>(1);
  for_each(queue, count, [=] __device__(Index i) {
    const Index in = views[0].index(i);
    const Index out = views[1].index(i);
    const Index tap = views[2].index(i);
    if (in < 0 || in >= num_in || out < 0 || out >= num_out || tap < 0 || tap >= taps)
      return atomic_or(any_outside, 1);
    items.keys[i] = tap << kRowBits | out;
    items.values[i] = in;
  });
  int refused = 0;
  copy_and_wait(&refused, any_outside, sizeof(refused), queue.context().stream);
  if (refused != 0) return std::nullopt;

  items = sort_by_other_side(queue, sort_by_key(queue, items, count, kRowBits), count);
  const Side inputs = side_of(queue, items, count, num_in);
  items = sort_by_other_side(queue, items, count);
  const Tensor starts = queue.result(DType::kInt64, {taps + 1});
  auto* const to = data_of<Index>(starts);
  for_each(queue, taps + 1, [=] __device__(Index tap) {
    to[tap] = first_at_least(items.keys, {0, count}, tap << kRowBits);
  });
  return MapData{options.kernel_size, starts, inputs, side_of(queue, items, count, num_out)};
}

}  // namespace gatherops::sparse
