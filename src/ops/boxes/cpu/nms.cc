// Boxes come in batches, best first. All threads test a batch against the boxes that were kept
// before it, and one thread then settles the survivors among themselves.

#include <span>

#include "core/config.h"
#include "core/matrix.h"
#include "core/new_tensor.h"
#include "core/radix_sort.h"
#include "ops/boxes/call.h"
#include "ops/boxes/cpu/envelopes.h"

namespace gatherops::boxes {
namespace {

struct Ranked {
  std::uint64_t key;
  Index row;
};

struct Detection {
  Box box;
  Envelope envelope;
  Index label;
  Index row;
  bool is_suppressed;
};

/// Rules out a pair whose envelopes share too little, for a fraction of the geometry's cost.
bool may_pass(const Detection& a, const Detection& b, double threshold) {
  const double width = double{std::min(a.envelope.high_x, b.envelope.high_x)} -
                       std::max(a.envelope.low_x, b.envelope.low_x);
  const double height = double{std::min(a.envelope.high_y, b.envelope.high_y)} -
                        std::max(a.envelope.low_y, b.envelope.low_y);
  return !(width * height * (1 + threshold) < threshold * (a.box.volume + b.box.volume));
}

class KeptBoxes {
 public:
  KeptBoxes(const Context& context, const NmsCall& call)
      : threshold_(call.threshold),
        detections_(context, call.max_boxes),
        envelopes_(context, call.max_boxes) {}

  [[nodiscard]] Index count() const { return count_; }
  [[nodiscard]] Index row(Index i) const { return detections_[i].row; }

  void add(const Detection& detection) {
    envelopes_.set(count_, detection.envelope);
    detections_[count_++] = detection;
  }

  /// Whether any from number `first` on does.
  [[nodiscard]] bool suppress(const Detection& worse, Index first) const {
    return envelopes_.any_meeting(worse.envelope, {first, count_}, [&](Index i) {
      const Detection& better = detections_[i];
      return better.label == worse.label && may_pass(better, worse, threshold_) &&
             iou_of(better.box, worse.box) > threshold_;
    });
  }

 private:
  double threshold_;
  Scratch<Detection> detections_;
  Envelopes envelopes_;
  Index count_ = 0;
};

}  // namespace

Tensor nms_simd(const Context& context, const NmsCall& call, const Config& /*config*/) {
  const Index count = call.boxes.shape()[0];
  const Matrix boxes(call.boxes);
  const Matrix scores(call.scores);
  const std::optional<Matrix> labels(call.labels);
  const Scratch<Ranked> ranked(context, count);
  for (Index row = 0; row < count; ++row) {
    ranked[row] = {rank_key(scores.get<double>(row), call.key_bits()), row};
  }
  radix_sort(context, std::span(ranked.data(), count), call.key_bits(),
             [](const Ranked& item) { return item.key; });

  const Index batch_size = task_size(256);
  const Scratch<Detection> batch(context, batch_size);
  KeptBoxes kept(context, call);
  for (const Range ranks : Parts({0, count}, batch_size)) {
    const Index earlier = kept.count();
    if (earlier == call.max_boxes) break;
    const int threads =
        useful_threads(context, static_cast<double>(ranks.size() * (512 + 4 * earlier)));
    parallel_ranges(context, threads, ranks.size(), ceil_div(batch_size, 32), [&](int, Range own) {
      for (Index i = own.begin; i < own.end; ++i) {
        const Index row = ranked[ranks.begin + i].row;
        const Box box = box_at(boxes, row, call.format);
        batch[i] = {box, envelope_of(box), labels ? labels->index(row) : 0, row, false};
        batch[i].is_suppressed = kept.suppress(batch[i], 0);
      }
    });
    for (Index i = 0; i < ranks.size() && kept.count() < call.max_boxes; ++i) {
      if (!batch[i].is_suppressed && !kept.suppress(batch[i], earlier)) kept.add(batch[i]);
    }
  }

  Tensor rows = new_tensor(context, DType::kInt64, {kept.count()});
  for (Index i = 0; i < kept.count(); ++i) data_of<Index>(rows)[i] = kept.row(i);
  return rows;
}

}  // namespace gatherops::boxes
