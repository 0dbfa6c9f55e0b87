// One thread for each pair. NMS takes the ranked boxes a tile at a time, so that its table of
// suppressions has a fixed size.

#include "core/new_tensor.h"
#include "cuda/for_each.h"
#include "cuda/sort.h"
#include "cuda/views.h"
#include "ops/boxes/cuda/choose.h"

namespace gatherops::boxes {

using namespace cuda;  // NOLINT(google-build-using-namespace)

namespace {

/// Each lane of one warp holds a word of a tile's bits.
constexpr Index kNmsTile = Index{kWarp} * kWarp;

/// With their sines and cosines, and in the order of `rows` if that is given.
const Box* prepared(Queue& queue, const TensorView& view, BoxFormat format,
                    const Index* rows = nullptr) {
  const View<2> table = view;
  auto* const boxes = queue.scratch<Box>(view.shape()[0]);
  for_each(queue, view.shape()[0], [=] __device__(Index i) {
    boxes[i] = box_at(table, rows != nullptr ? rows[i] : i, format);
  });
  return boxes;
}

/// Boxes are named by their ranks.
struct Suppression {
  const Box* boxes;
  const Index* rows;
  View<1> labels;
  double threshold;
  Index max_boxes;
  Index* kept;
  Index* counts;  ///< How many were kept before each tile.
  bool* is_suppressed;
  unsigned* table;  ///< For each box of a tile, a bit for each worse one that it would suppress.
  Index tile;
  Index size;  ///< Of this tile.

  [[nodiscard]] GATHEROPS_DEVICE Index first() const { return tile * kNmsTile; }

  [[nodiscard]] GATHEROPS_DEVICE bool suppresses(Index better, Index worse) const {
    return (!labels.present() || labels.index(rows[better]) == labels.index(rows[worse])) &&
           iou_of(boxes[better], boxes[worse]) > threshold;
  }

  /// Those of the 32 boxes of the tile from `32 * word` on that pass a test.
  template <class Test>
  [[nodiscard]] GATHEROPS_DEVICE unsigned bits_where(Index word, const Test& test) const {
    unsigned bits = 0;
    GATHEROPS_NO_UNROLL
    for (int bit = 0; bit < kWarp && word * kWarp + bit < size; ++bit) {
      if (test(first() + word * kWarp + bit)) bits |= 1U << bit;
    }
    return bits;
  }
};

__global__ void settle_tile(const __grid_constant__ Suppression nms) {
  const int lane = thread_index();
  unsigned alive = nms.bits_where(lane, [&](Index rank) { return !nms.is_suppressed[rank]; });
  Index count = nms.counts[nms.tile];
  for (; count < nms.max_boxes; ++count) {
    const unsigned lanes = ballot(alive != 0);
    if (lanes == 0) break;
    const int word = lowest_bit(lanes);
    const Index best = word * kWarp + lowest_bit(shuffle(alive, word));
    if (lane == word) {
      nms.kept[count] = nms.first() + best;
      alive &= alive - 1;
    }
    alive &= ~nms.table[best * kWarp + lane];
  }
  if (lane == 0) nms.counts[nms.tile + 1] = count;
}

}  // namespace

void box_overlap_cuda(Queue& queue, const OverlapCall& call, const Config& /*config*/) {
  const Box* const a = prepared(queue, call.a, call.format);
  const Box* const b = prepared(queue, call.b, call.format);
  const View<2> output = call.output;
  const Index columns = call.output.shape()[1];
  const bool is_aligned = call.is_aligned;
  const bool divides = call.divides_by_union;
  for_each(queue, call.output.shape()[0] * columns, [=] __device__(Index pair) {
    const Index i = pair / columns;
    const Index j = pair % columns;
    output.set(overlap_of(a[i], b[is_aligned ? i : j], divides), i, j);
  });
}

/// Waits for the stream once.
Tensor nms_cuda(Queue& queue, const NmsCall& call, const Config& /*config*/) {
  const Index count = call.boxes.shape()[0];
  const View<1> scores = call.scores;
  const int key_bits = call.key_bits();
  const Keyed items{queue.scratch<Index>(count), queue.scratch<Index>(count)};
  for_each(queue, count, [=] __device__(Index row) {
    // The sort takes signed keys.
    const std::uint64_t sign = key_bits == 64 ? std::uint64_t{1} << 63 : 0;
    items.keys[row] = static_cast<Index>(rank_key(scores.get<double>(row), key_bits) ^ sign);
    items.values[row] = row;
  });
  const Index* const rows = sort_by_key(queue, items, count, key_bits).values;

  const Index tiles = ceil_div(count, kNmsTile);
  Suppression nms{.boxes = prepared(queue, call.boxes, call.format, rows),
                  .rows = rows,
                  .labels = call.labels,
                  .threshold = call.threshold,
                  .max_boxes = call.max_boxes,
                  .kept = queue.scratch<Index>(call.max_boxes),
                  .counts = queue.zeros<Index>(tiles + 1),
                  .is_suppressed = queue.zeros<bool>(count),
                  .table = queue.scratch<unsigned>(kNmsTile * kWarp),
                  .tile = 0,
                  .size = 0};
  for (; nms.tile < tiles; ++nms.tile) {
    const Range ranks = nth_range(nms.tile, kNmsTile, count);
    nms.size = ranks.size();
    for_each(queue, ranks.size() * kWarp, [=] __device__(Index word) {
      const Index better = nms.first() + word / kWarp;
      if (nms.counts[nms.tile] == nms.max_boxes || nms.is_suppressed[better]) return;
      nms.table[word] = nms.bits_where(word % kWarp, [&](Index worse) {
        return worse > better && !nms.is_suppressed[worse] && nms.suppresses(better, worse);
      });
    });
    queue.launch(settle_tile, {1, kWarp}, nms);
    for_each(queue, count - ranks.end, [=] __device__(Index later) {
      const Index worse = ranks.end + later;
      const Index end = nms.counts[nms.tile + 1];
      if (end == nms.max_boxes) return;
      for (Index i = nms.counts[nms.tile]; i < end && !nms.is_suppressed[worse]; ++i) {
        if (nms.suppresses(nms.kept[i], worse)) nms.is_suppressed[worse] = true;
      }
    });
  }

  Index found = 0;
  copy_and_wait(&found, nms.counts + tiles, sizeof(found), queue.context().stream);
  Tensor result = queue.result(DType::kInt64, {found});
  auto* const best = data_of<Index>(result);
  const Index* const kept = nms.kept;
  for_each(queue, found, [=] __device__(Index i) { best[i] = rows[kept[i]]; });
  return result;
}

void box_contains_cuda(Queue& queue, const ContainsCall& call, const Config& /*config*/) {
  const Box* const boxes = prepared(queue, call.boxes, call.format);
  const View<2> points = call.points;
  const View<2> output = call.output;
  const Index count = call.boxes.shape()[0];
  const BoxFormat format = call.format;
  const double margin = call.margin;
  if (call.wants_first()) {
    return for_each(queue, call.points.shape()[0], [=] __device__(Index point) {
      Index box = 0;
      while (box < count && !holds_point(boxes[box], points, point, format, margin)) ++box;
      *output.at<Index>(point) = box < count ? box : -1;
    });
  }
  for_each(queue, call.points.shape()[0] * count, [=] __device__(Index pair) {
    *output.at<bool>(pair / count, pair % count) =
        holds_point(boxes[pair % count], points, pair / count, format, margin);
  });
}

}  // namespace gatherops::boxes
