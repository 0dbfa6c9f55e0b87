#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/sparse/lookup/cpu/gather.cc"
#include <hwy/foreach_target.h>

#include "core/config.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "core/scratch.h"
#include "ops/sparse/lookup/call.h"
#include "ops/sparse/lookup/cpu/float_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::sparse::HWY_NAMESPACE {
namespace {

class Gather {
 public:
  /// A worker's rows of floats.
  enum Stage : std::uint8_t { kSource, kPartner, kPiece, kOutput, kStages };

  explicit Gather(const GatherCall& call)
      : source_(call.source),
        partner_(call.partner.value_or(call.source)),
        rows_(call.links.rows),
        weights_(call.links.weights),
        dots_(call.dots),
        tallies_(call.tallies),
        is_mean_(call.reduce == Reduction::kMean),
        width_(call.width()),
        channels_(call.source.shape()[1]),
        floats_(round_up(channels_, kLanes)) {
    if (call.output) output_.emplace(*call.output);
  }

  void run(Range range, float* stages) const {
    const Index ahead = ceil_div(kTermsAhead, std::max<Index>(width_, 1));
    for (Index m = range.begin; m < range.end; ++m) {
      for (Index k = 0; m + ahead < range.end && k < std::min(width_, 2 * kTermsAhead); ++k) {
        if (const Index row = rows_.index(m + ahead, k); row >= 0) source_.prefetch(row);
      }
      if (output_ && m + ahead < range.end) output_->prefetch(m + ahead);
      const float* const partner = dots_ ? partner_.read(m, stages + kPartner * floats_) : nullptr;
      float* const total = output_ ? output_->start(m, stages + kOutput * floats_) : nullptr;
      sum_entries(m, {0, std::min(width_, kPieceTerms)}, total, partner, stages);
      for (const Range entries : Parts({kPieceTerms, width_}, kPieceTerms)) {
        float* const piece = output_ ? stages + kPiece * floats_ : nullptr;
        sum_entries(m, entries, piece, partner, stages);
        for (Index c = 0; output_ && c < floats_; c += kLanes)
          store(hn::Add(load(total + c), load(piece + c)), total + c);
      }
      if (output_) output_->finish(m, total);
    }
  }

 private:
  /// `sums` is null if only the dots are wanted.
  HWY_INLINE void sum_entries(Index m, Range entries, float* sums, const float* partner,
                              float* stages) const {
    const Index floats = floats_;
    bool is_first = true;
    for (Index k = entries.begin; k < entries.end; ++k) {
      const Index row = rows_.index(m, k);
      if (row < 0) {
        if (dots_) dots_->set(0, m, k);
        continue;
      }
      const float* const from = source_.read(row, stages + kSource * floats);
      const float share =
          tallies_ && is_mean_ ? 1 / static_cast<float>(*tallies_->at<Row>(row)) : 1;
      const Floats weight = hn::Set(kFloats, share * (weights_ ? weights_->get<float>(m, k) : 1));
      // Calls `body(c, times)`, where `times(factor)` is the entry's share of a product.
      const auto for_each_vector = [&](const auto& body) HWY_ATTR {
        if (!tallies_ || is_mean_) {
          for (Index c = 0; c < floats; c += kLanes)
            body(c, [&](Floats factor) HWY_ATTR { return hn::Mul(load(from + c), factor); });
          return;
        }
        const Row* const winners = tallies_->at<Row>(row);
        const Ints own = hn::Set(kInts, static_cast<Row>(m * width_ + k));
        for (Index c = 0; c < floats; c += kLanes) {
          const Ints some = c + kLanes <= channels_ ? hn::LoadU(kInts, winners + c)
                                                    : hn::LoadN(kInts, winners + c, channels_ - c);
          body(c, [&](Floats factor) HWY_ATTR {
            return hn::IfThenElseZero(hn::RebindMask(kFloats, hn::Eq(some, own)),
                                      hn::Mul(load(from + c), factor));
          });
        }
      };
      if (sums != nullptr) {
        for_each_vector([&](Index c, const auto& times) HWY_ATTR {
          store(is_first ? times(weight) : hn::Add(load(sums + c), times(weight)), sums + c);
        });
        is_first = false;
      }
      if (dots_) {
        Floats dot = hn::Zero(kFloats);
        for_each_vector([&](Index c, const auto& times)
                            HWY_ATTR { dot = hn::Add(dot, times(load(partner + c))); });
        dots_->set(share * hn::ReduceSum(kFloats, dot), m, k);
      }
    }
    for (Index c = 0; sums != nullptr && is_first && c < floats; c += kLanes)
      store(hn::Zero(kFloats), sums + c);
  }

  FloatRows source_;
  FloatRows partner_;
  std::optional<MutableFloatRows> output_;
  Matrix rows_;
  std::optional<Matrix> weights_;
  std::optional<Matrix> dots_;
  std::optional<Matrix> tallies_;
  bool is_mean_;
  Index width_;
  Index channels_;
  Index floats_;
};

void gather_entries(const Context& context, const GatherCall& call) {
  const Gather gather(call);
  const Index count = call.links.rows.shape()[0];
  const Index stride = round_up(call.source.shape()[1], 16);
  const double work = static_cast<double>(stride) * static_cast<double>(1 + call.width());
  const int threads = useful_threads(context, 2 * work * static_cast<double>(count));
  const Scratch<float> stages(context, stride * Gather::kStages * threads);
  parallel_ranges(context, threads, count, task_size(1 + static_cast<Index>(0x1p16 / work)),
                  [&](int worker, Range range)
                      HWY_ATTR { gather.run(range, &stages[stride * Gather::kStages * worker]); });
}

}  // namespace
}  // namespace gatherops::sparse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::sparse {

void gather_simd(const Context& context, const GatherCall& call, const Config& /*config*/) {
  GATHEROPS_DISPATCH(context.cpu_backend, gather_entries)(context, call);
}

}  // namespace gatherops::sparse
#endif
